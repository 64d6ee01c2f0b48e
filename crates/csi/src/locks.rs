//! A lock for each key, which exists only while somebody holds it or waits for it.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use futures::future::{BoxFuture, FutureExt};
use tokio::sync::{Mutex, OwnedMutexGuard, oneshot};
use waggon_node::Background;

use crate::error::CsiError;

/// Those who wait get the lock in the order in which they came.
#[derive(Default)]
pub(crate) struct Locks(parking_lot::Mutex<BTreeMap<String, Weak<Mutex<()>>>>);

pub(crate) struct Held(
    #[expect(dead_code, reason = "it unlocks when dropped")] OwnedMutexGuard<()>,
);

impl Locks {
    pub(crate) async fn lock(&self, key: String) -> Held {
        let lock = {
            let mut all = self.0.lock();
            all.retain(|_, lock| lock.strong_count() > 0);
            let known = all.entry(key).or_default();
            let lock = known.upgrade().unwrap_or_default();
            *known = Arc::downgrade(&lock);
            lock
        };
        Held(lock.lock_owned().await)
    }
}

impl Held {
    /// Runs `work` to its end under the lock, even if the caller is dropped.
    pub(crate) async fn finish<T: Send + 'static>(
        self,
        background: &Background,
        work: BoxFuture<'static, Result<T, CsiError>>,
    ) -> Result<T, CsiError> {
        let (done, outcome) = oneshot::channel();
        let work = work.map(move |outcome| drop((self, done.send(outcome))));
        background.spawn(work.boxed());
        outcome.await.unwrap_or_else(|_| Err(CsiError::local("the agent is shutting down")))
    }
}
