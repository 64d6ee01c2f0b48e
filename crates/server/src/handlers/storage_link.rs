//! Serves a node's own requests about volumes.
//!
//! Promise: a node gets a volume's secrets only for an allocation of its own that may mount it.

use std::sync::Arc;
use std::time::Duration;

use waggon_model::storage::{AttachmentPhase, VolumeStep};
use waggon_protocol::storage_link::{AwaitMount, MountGrant, MountVerdict, ReportMount};
use waggon_protocol::{Allowed, Error, Router};

use crate::Server;
use crate::storage::explain::{doubt_after_restore, reason_to_wait};
use crate::store::Subject;

/// This is well within the time that a node gives a call.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

pub(crate) fn route(router: &mut Router<Server>) {
    router.on(await_mount);
    router.on(|server: Arc<Server>, asked: Allowed<ReportMount>| async move {
        let attachment = server.state().attachment(&asked.volume, asked.node).cloned();
        let Some(attachment) = attachment else { return Ok(()) };
        server.note_try(&attachment, VolumeStep::Mount, asked.error.as_deref()).await
    });
}

async fn await_mount(
    server: Arc<Server>,
    asked: Allowed<AwaitMount>,
) -> Result<MountVerdict, Error> {
    let AwaitMount { node, alloc, volume: key, known_reason, .. } = &asked.request;
    let (subject, end) = (Subject::Volume(key.clone()), tokio::time::Instant::now() + LONGEST_WAIT);
    loop {
        let state = server.state();
        let user = state.volume_user(key, *node, *alloc).filter(|user| !user.has_ended);
        let doubt = user.and_then(|user| doubt_after_restore(&state, user));
        let phase = state.attachment(key, *node).map(|attachment| &attachment.phase);
        if let (Some(AttachmentPhase::Attached { context, since, .. }), Some(volume)) =
            (phase, state.csi_volume(key))
            && user.is_some_and(|user| user.may_mount)
            && doubt.is_none()
        {
            // A leader that has been replaced may not know that the volume has moved on.
            server.cluster.read_barrier().await?;
            if server.state().volume_user(key, *node, *alloc) != user {
                continue;
            }
            return Ok(MountVerdict::Mount(Box::new(MountGrant {
                volume: server.volume_handle(volume).await?,
                publish_context: context.clone(),
                attached_at: *since,
                must_expand: volume.expands_on_nodes,
            })));
        }
        let reason = match user {
            Some(user) if user.may_mount => doubt.clone(),
            Some(user) => reason_to_wait(&state, user),
            None => Some("it is no longer this allocation's".into()),
        };
        let left = end.saturating_duration_since(tokio::time::Instant::now());
        if reason != *known_reason || left.is_zero() {
            return Ok(MountVerdict::Wait(reason));
        }
        // A node that registers changes no volume.
        let subject = if doubt.is_some() { &Subject::Everything } else { &subject };
        let index = subject.index(&state);
        drop(state);
        server.store.wait_past(subject, index, left).await;
    }
}
