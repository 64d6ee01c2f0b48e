//! Takes the steps that the state asks for at each attachment, and reports what came of them.

use std::collections::BTreeSet;

use waggon_model::storage::{Attachment, VolumeKey, VolumeStep};
use waggon_model::{NodeId, NodeStatus};
use waggon_protocol::storage_link::{
    ControllerCall, ControllerReply, ExpandMountedVolume, UnmountVolume, VolumeHandle,
};
use waggon_protocol::{Error, ErrorKind};
use waggon_state::{AttachmentEvent, AttachmentStep, StorageEdit};

use super::calls::unexpected;
use super::{news_of, still_open};
use crate::Server;
use crate::server::volume_turns::Turn;

impl Server {
    /// Takes each attachment as far as it goes, so that an order finds the volume at rest.
    pub(super) async fn advance_attachments(&self, turn: &Turn) -> Result<(), Error> {
        let mut outcome = Ok(());
        for node in BTreeSet::from_iter(self.state().nodes_in_motion(turn.key())) {
            outcome = outcome.and(self.advance_attachment(turn.key(), node, Some(turn)).await);
        }
        outcome
    }

    /// Takes an attachment as far as it goes. It waits for the volume's turn before a call to a
    /// controller, unless the caller has that.
    pub(crate) async fn advance_attachment(
        &self,
        key: &VolumeKey,
        node: NodeId,
        held: Option<&Turn>,
    ) -> Result<(), Error> {
        let mut turn = None;
        loop {
            let state = self.state();
            let Some(attachment) = state.attachment(key, node).cloned() else { return Ok(()) };
            let Some(step) = state.next_step(&attachment) else { return Ok(()) };
            drop(state);
            if !matches!(step, AttachmentStep::Attach | AttachmentStep::Detach) {
                turn = None;
            } else if held.is_none() && turn.is_none() {
                // The step may be another by then.
                turn = Some(self.volume_turns.take(key).await);
                continue;
            }
            let name = match step {
                AttachmentStep::Attach => VolumeStep::Attach,
                AttachmentStep::Unmount(_) => VolumeStep::Unmount,
                AttachmentStep::Expand => VolumeStep::Expand,
                AttachmentStep::Detach => VolumeStep::Detach,
            };
            match self.take_step(&attachment, step).await {
                Ok(event) => self.tell_of(&attachment, event).await?,
                // A task is still stopping there, which is no fault and needs no operator.
                Err(error) if error.kind == ErrorKind::Conflict => return Err(error),
                Err(error) => {
                    self.note_try(&attachment, name, Some(&error.message)).await?;
                    return Err(error);
                }
            }
        }
    }

    async fn handle_of(&self, key: &VolumeKey) -> Result<VolumeHandle, Error> {
        let volume = self.state().csi_volume(key).cloned();
        self.volume_handle(&*volume.ok_or_else(|| Error::not_found("volume"))?).await
    }

    async fn take_step(
        &self,
        attachment: &Attachment,
        step: AttachmentStep,
    ) -> Result<AttachmentEvent, Error> {
        let &Attachment { node, capability, ref plugin, volume: ref key, .. } = attachment;
        let external_node = attachment.external_node.clone();
        match step {
            AttachmentStep::Attach => {
                let volume = Box::new(self.handle_of(key).await?);
                let call = ControllerCall::Attach { volume, external_node, capability };
                match self.call_controller_near(plugin, Some(node), call).await? {
                    ControllerReply::Attached { context } => {
                        Ok(AttachmentEvent::Attached(Some(context)))
                    }
                    ControllerReply::Done => Ok(AttachmentEvent::Attached(None)),
                    other => Err(unexpected(&other)),
                }
            }
            AttachmentStep::Unmount(allocs) => {
                let request = UnmountVolume { node, volume: key.clone(), allocs: allocs.clone() };
                self.ask_node(node, request).await?;
                Ok(AttachmentEvent::Unmounted(allocs))
            }
            AttachmentStep::Expand => {
                let volume = self.handle_of(key).await?;
                let capacity = volume.provisioned.capacity;
                // A node that has yet to mount the volume grows it as it does so.
                self.ask_node(node, ExpandMountedVolume { node, volume }).await?;
                Ok(AttachmentEvent::Expanded(capacity))
            }
            AttachmentStep::Detach => {
                let VolumeHandle { provisioned, secrets, .. } = self.handle_of(key).await?;
                let external_id = provisioned.external_id;
                let call = ControllerCall::Detach { external_id, external_node, secrets };
                self.call_controller_near(plugin, Some(node), call).await?;
                Ok(AttachmentEvent::Detached)
            }
        }
    }

    async fn tell_of(&self, attachment: &Attachment, event: AttachmentEvent) -> Result<(), Error> {
        let (volume, node) = (attachment.volume.clone(), attachment.node);
        let edit =
            StorageEdit::Attachment { volume, node, created: attachment.create_index, event };
        match self.edit_storage(edit).await {
            // The attachment has ended meanwhile, so nothing is left to do for it.
            Err(error) if error.kind == ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    /// Stores how a step's last try went, if that is news.
    pub(crate) async fn note_try(
        &self,
        attachment: &Attachment,
        step: VolumeStep,
        error: Option<&str>,
    ) -> Result<(), Error> {
        let news = match error {
            Some(error) => news_of(&attachment.errors, step, error).map(Some),
            None => attachment.errors.contains_key(&step).then_some(None),
        };
        let Some(error) = news else { return Ok(()) };
        if let Some(error) = &error {
            let (volume, node) = (&attachment.volume, attachment.node);
            tracing::warn!(%node, "cannot {step} volume {volume}: {error}");
        }
        self.tell_of(attachment, AttachmentEvent::Tried { step, error }).await
    }

    /// Takes a volume from a node now. The caller vouches that a node which is down does not use
    /// it, and with `force` that the volume is detached whatever the node and the controller say.
    pub(crate) async fn detach_volume(
        &self,
        key: VolumeKey,
        node: NodeId,
        force: bool,
    ) -> Result<(), Error> {
        // The turn is not awaited yet, since a call that hangs may be the reason for this order.
        self.cluster.read_barrier().await?;
        let state = self.state();
        state.csi_volume(&key).ok_or_else(|| Error::not_found("volume"))?;
        let Some(attachment) = state.attachment(&key, node).cloned() else {
            return self.detach_unknown(&key, node).await;
        };
        let is_up = state.node(node).is_some_and(|node| node.status == NodeStatus::Ready);
        state.check_unused_on(&attachment).map_err(Error::invalid)?;
        drop(state);
        if force {
            return self.tell_of(&attachment, AttachmentEvent::Forgotten).await;
        } else if !is_up {
            self.tell_of(&attachment, AttachmentEvent::Abandoned).await?;
        }
        let outcome = self.advance_attachment(&key, node, None).await;
        outcome.map_err(|error| still_open(Error::interrupted(error)))
    }

    /// Has a controller undo an attachment of which the servers have no record, as after a restore.
    async fn detach_unknown(&self, key: &VolumeKey, node: NodeId) -> Result<(), Error> {
        let (_turn, state) = self.begin_order(key).await?;
        if state.attachment(key, node).is_some() {
            return Err(Error::invalid("an allocation on that node has just claimed the volume"));
        }
        let VolumeHandle { spec, provisioned, secrets } = self.handle_of(key).await?;
        let info = &state.node(node).ok_or_else(|| Error::not_found("node"))?.info;
        let instance = info.storage.nodes.get(&spec.plugin).filter(|it| !it.provider.is_empty());
        let instance = instance.ok_or_else(|| {
            Error::invalid(format!(
                "the volume is not known to be on that node, which has no CSI plugin {:?} to say \
                 what its controller calls the node",
                spec.plugin
            ))
        })?;
        if instance.needs_controller {
            let (external_id, external_node) =
                (provisioned.external_id, instance.service.external_id.clone());
            let call = ControllerCall::Detach { external_id, external_node, secrets };
            self.call_controller(&spec.plugin, call).await?;
        }
        Ok(())
    }
}
