//! Takes every volume's open steps, and retries them until they succeed.
//!
//! Each volume and each attachment has its own worker. So a controller that hangs holds up only the
//! volume of that call, and a node that hangs only its own attachment.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::Notify;
use waggon_model::storage::{Attachment, VolumeKey};
use waggon_model::{Node, NodeId};
use waggon_protocol::Error;
use waggon_state::{Change, Delta, State};
use waggon_support::Backoff;

use crate::Server;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A volume moves within this time of its storage's recovery.
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

/// A volume's attachment to a node, or with no node the operation on the volume itself.
type Work = (VolumeKey, Option<NodeId>);

/// Returns if it has missed some of the feed, and is then started again.
pub(super) async fn run(server: &Server) -> Result<(), Error> {
    let (state, mut feed) = server.store.follow();
    // A signal ends its worker's pause.
    let mut signals = BTreeMap::<Work, Arc<Notify>>::new();
    let mut workers = FuturesUnordered::new();
    let mut due = open_work(&state);
    drop(state);
    loop {
        for work in due.drain(..) {
            if let Some(signal) = signals.get(&work) {
                signal.notify_one();
            } else if is_due(&server.state(), &work) {
                let signal = signals.entry(work.clone()).or_default().clone();
                workers.push(work_on(server, work, signal));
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
            Some(work) = workers.next() => {
                signals.remove(&work);
                due.push(work);
            }
        }
    }
}

fn open_work(state: &State) -> Vec<Work> {
    let csi = state.csi_volumes(None).filter(|it| it.operation.is_some()).map(|it| &it.spec.key);
    let host = state.host_volumes(None).filter(|it| it.operation.is_some()).map(|it| &it.key);
    let attachments = state.attachments_in_motion().map(|(key, node)| (key.clone(), Some(node)));
    csi.chain(host).map(|key| (key.clone(), None)).chain(attachments).collect()
}

/// Tells whether there is a step that can be tried now.
fn is_due(state: &State, (key, node): &Work) -> bool {
    match node {
        Some(node) => state.attachment(key, *node).is_some_and(|it| state.next_step(it).is_some()),
        None => {
            state.csi_volume(key).is_some_and(|volume| volume.operation.is_some())
                || state.host_volume(key).is_some_and(|volume| volume.operation.is_some())
        }
    }
}

/// Adds the work whose next try may go otherwise than the last. An error that was stored is not
/// such a change, or a plugin with a new message each time would be called without a pause.
fn add_affected(
    due: &mut Vec<Work>,
    state: &State,
    change: &Change,
    working: &BTreeMap<Work, Arc<Notify>>,
) {
    let work_of = |it: &Arc<Attachment>| (it.volume.clone(), Some(it.node));
    match change {
        Change::CsiVolume(Delta::Changed { old, new }) if old.errors != new.errors => {}
        Change::HostVolume(Delta::Changed { old, new }) if old.errors != new.errors => {}
        Change::Attachment(Delta::Changed { old, new })
            if (&old.phase, old.is_unfinished()) == (&new.phase, new.is_unfinished()) => {}
        Change::CsiVolume(delta) => due.push((delta.row().spec.key.clone(), None)),
        Change::HostVolume(delta) => due.push((delta.row().key.clone(), None)),
        Change::Attachment(delta) => due.push(work_of(delta.row())),
        Change::VolumeUser(delta) if delta.row().has_ended => {
            due.push((delta.row().volume.clone(), Some(delta.row().node)));
        }
        Change::Node(delta) => {
            let view =
                |node: Option<&Arc<Node>>| node.map(|it| (it.status, it.info.storage.clone()));
            let node = &delta.row().info;
            if view(delta.before()) != view(delta.after()) {
                due.extend(state.attachments_on(node.id).map(work_of));
                let is_served = |(key, _): &&Work| {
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

async fn work_on(server: &Server, work: Work, signal: Arc<Notify>) -> Work {
    let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
    while is_due(&server.state(), &work) {
        let outcome = match &work {
            (key, Some(node)) => server.advance_attachment(key, *node, None).await,
            (key, None) => server.finish_operation(key).await,
        };
        if let Err(error) = outcome {
            tracing::debug!("volume {} is tried again: {error}", work.0);
            let pause = backoff.next_jittered_by(server.platform().random_u64());
            let _ = tokio::time::timeout(pause, signal.notified()).await;
        }
    }
    work
}
