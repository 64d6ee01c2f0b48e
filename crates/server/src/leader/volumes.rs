//! Takes every volume's open steps, and retries them until they succeed.
//!
//! Each volume has its own worker, so a plugin that hangs holds up only its own volumes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::Notify;
use waggon_model::Node;
use waggon_model::storage::VolumeKey;
use waggon_protocol::Error;
use waggon_state::{Change, Delta, State};
use waggon_support::Backoff;

use crate::Server;
use crate::storage::has_work;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A volume moves within this time of its storage's recovery.
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

/// Returns if it has missed some of the feed, and is then started again.
pub(super) async fn run(server: &Server) -> Result<(), Error> {
    let (state, mut feed) = server.store.follow();
    // A signal ends its worker's pause.
    let mut signals = BTreeMap::<VolumeKey, Arc<Notify>>::new();
    let mut workers = FuturesUnordered::new();
    let mut due = open_volumes(&state);
    drop(state);
    loop {
        for key in due.drain(..) {
            if let Some(signal) = signals.get(&key) {
                signal.notify_one();
            } else if has_work(&server.state(), &key) {
                let signal = signals.entry(key.clone()).or_default().clone();
                workers.push(work_on(server, key, signal));
            }
        }
        tokio::select! {
            biased;
            update = feed.recv() => {
                let Some(update) = update.ok().filter(|update| update.commits.is_some()) else { return Ok(()) };
                for change in update.changes() {
                    add_affected(&mut due, &update.state, change, &signals);
                }
            }
            Some(key) = workers.next() => {
                signals.remove(&key);
                due.push(key);
            }
        }
    }
}

fn open_volumes(state: &State) -> Vec<VolumeKey> {
    let csi = state.csi_volumes(None).filter(|it| it.operation.is_some()).map(|it| &it.spec.key);
    let host = state.host_volumes(None).filter(|it| it.operation.is_some()).map(|it| &it.key);
    csi.chain(host).chain(state.volumes_in_motion()).cloned().collect()
}

/// Adds the volumes whose next try may go otherwise than the last. An error that was stored is not
/// such a change, or a plugin with a new message each time would be called without a pause.
fn add_affected(
    due: &mut Vec<VolumeKey>,
    state: &State,
    change: &Change,
    working: &BTreeMap<VolumeKey, Arc<Notify>>,
) {
    match change {
        Change::CsiVolume(Delta::Changed { old, new }) if old.errors != new.errors => {}
        Change::HostVolume(Delta::Changed { old, new }) if old.errors != new.errors => {}
        Change::Attachment(Delta::Changed { old, new })
            if (&old.phase, old.must_expand) == (&new.phase, new.must_expand) => {}
        Change::CsiVolume(delta) => due.push(delta.row().spec.key.clone()),
        Change::HostVolume(delta) => due.push(delta.row().key.clone()),
        Change::Attachment(delta) => due.push(delta.row().volume.clone()),
        Change::VolumeUser(delta) if delta.row().has_ended => due.push(delta.row().volume.clone()),
        Change::Node(delta) => {
            let view =
                |node: Option<&Arc<Node>>| node.map(|it| (it.status, it.info.storage.clone()));
            let node = &delta.row().info;
            if view(delta.before()) != view(delta.after()) {
                due.extend(state.attachments_on(node.id).map(|it| it.volume.clone()));
                let is_served = |key: &&VolumeKey| {
                    let plugin = state.csi_volume(key).map(|volume| &volume.spec.plugin);
                    plugin.is_some_and(|plugin| node.storage.controllers.contains_key(plugin))
                        || state.host_volume(key).is_some_and(|volume| volume.node == node.id)
                };
                due.extend(working.keys().filter(is_served).cloned());
            }
        }
        _ => {}
    }
}

async fn work_on(server: &Server, key: VolumeKey, signal: Arc<Notify>) -> VolumeKey {
    let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
    while has_work(&server.state(), &key) {
        if let Err(error) = server.advance_volume(&key).await {
            tracing::debug!("volume {key} is tried again: {error}");
            let pause = backoff.next_jittered_by(server.platform().random_u64());
            let _ = tokio::time::timeout(pause, signal.notified()).await;
        }
    }
    key
}
