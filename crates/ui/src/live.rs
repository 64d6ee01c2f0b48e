//! Sends a page again whenever something that it was made of has changed.

use std::time::Duration;

use futures::stream::{self, FuturesUnordered, StreamExt};
use tokio::time::{sleep, timeout};

use crate::reply::{self, Response};
use crate::visit::{Sources, Visit};
use crate::{frame, pages};

/// However busy the cluster is, a page is rendered no more often than this.
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
/// For what gives no news, such as a task's use of memory.
pub(crate) const POLL: Duration = Duration::from_secs(2);
/// Keeps ages right, and notices a visitor who has gone or whose token is revoked.
const LONGEST_PAUSE: Duration = Duration::from_secs(20);

pub(crate) fn follow(visit: Visit) -> Response {
    reply::events(stream::unfold((visit, None), |(visit, sent): (_, Option<String>)| async move {
        if sent.is_some() {
            wait_for_change(&visit).await;
        }
        let page =
            pages::render(&visit).await.unwrap_or_else(|error| pages::failure(&visit, &error));
        let html = frame::content(&page).into_string();
        let event = if sent.as_ref() == Some(&html) {
            ("same", String::new())
        } else {
            ("page", html.clone())
        };
        Some((event, (visit, Some(html))))
    }))
}

async fn wait_for_change(visit: &Visit) {
    let Sources { watches, is_polled } = std::mem::take(&mut *visit.sources.lock());
    sleep(SHORTEST_PAUSE).await;
    let patience = if is_polled || watches.is_empty() { POLL } else { LONGEST_PAUSE };
    let mut changes: FuturesUnordered<_> =
        watches.into_iter().map(|call| visit.service.call(call)).collect();
    let first = async {
        if changes.next().await.is_none() {
            std::future::pending().await
        }
    };
    let _ = timeout(patience - SHORTEST_PAUSE, first).await;
}
