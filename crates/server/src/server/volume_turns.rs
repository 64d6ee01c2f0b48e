//! Lets one task at a time work on a volume.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use waggon_model::storage::VolumeKey;

type Queues = Mutex<BTreeMap<VolumeKey, Weak<tokio::sync::Mutex<Queue>>>>;

/// The queue of each volume that somebody works on, or waits for.
#[derive(Default)]
pub(crate) struct VolumeTurns(Arc<Queues>);

struct Queue {
    key: VolumeKey,
    all: Arc<Queues>,
}

/// The right to work on one volume.
pub(crate) struct Turn(OwnedMutexGuard<Queue>);

impl Turn {
    pub(crate) fn key(&self) -> &VolumeKey {
        &self.0.key
    }
}

impl VolumeTurns {
    pub(crate) async fn take(&self, key: &VolumeKey) -> Turn {
        let queue = {
            let mut all = self.0.lock();
            all.get(key).and_then(Weak::upgrade).unwrap_or_else(|| {
                let new = Arc::new(Queue { key: key.clone(), all: self.0.clone() }.into());
                all.insert(key.clone(), Arc::downgrade(&new));
                new
            })
        };
        Turn(queue.lock_owned().await)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let mut all = self.all.lock();
        // A new queue may have taken this one's place.
        if all.get(&self.key).is_some_and(|queue| queue.strong_count() == 0) {
            all.remove(&self.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_turn_holds_up_its_own_volume_alone_and_leaves_nothing_behind() {
        let turns = VolumeTurns::default();
        let [a, b] = ["a", "b"].map(|id| VolumeKey::new(<_>::default(), id));
        let first = turns.take(&a).await;
        assert!(turns.take(&a).now_or_never().is_none());
        assert!(turns.take(&b).now_or_never().is_some());
        drop(first);
        assert!(turns.take(&a).now_or_never().is_some());
        assert!(turns.0.lock().is_empty());
    }
}
