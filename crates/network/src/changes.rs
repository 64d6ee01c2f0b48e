//! Tells when an interface or an address has come, gone or changed.

use std::io;
use std::time::Duration;

use futures::{FutureExt, Stream, StreamExt};
use rtnetlink::MulticastGroup;

/// Changes come in bursts, as when an interface goes with all its addresses.
const SETTLE: Duration = Duration::from_millis(100);

/// One item for each burst of changes since this call. It ends if the kernel's socket fails.
pub fn changes() -> io::Result<impl Stream<Item = ()> + Send> {
    let groups = [MulticastGroup::Link, MulticastGroup::Ipv4Ifaddr, MulticastGroup::Ipv6Ifaddr];
    let (connection, handle, messages) = rtnetlink::new_multicast_connection(&groups)?;
    // The connection moves messages only while it is polled, and ends with its last handle.
    let messages = Box::pin(messages.take_until(connection.map(move |()| drop(handle))));
    Ok(futures::stream::unfold(messages, |mut messages| async move {
        messages.next().await?;
        let swallow = async { while messages.next().await.is_some() {} };
        let _ = tokio::time::timeout(SETTLE, swallow).await;
        Some(((), messages))
    }))
}
