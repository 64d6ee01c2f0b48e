//! Takes up the mounts that a restored snapshot does not know of.
//!
//! A restore takes the servers back in time, and not the nodes. So each node tells of its mounts when it
//! first registers afterwards. They become users that have ended, and leave as any other does.

use std::sync::Arc;

use waggon_model::storage::{Attachment, AttachmentPhase, NodeMount, Parameters, VolumeUser};
use waggon_model::{Node, NodeId, NodeStatus};

use crate::txn::Txn;
use crate::{Refusal, State};

impl State {
    /// Finds a node with this plugin that is ready, and has yet to tell of its mounts after a restore.
    pub fn node_unheard_since_restore(&self, plugin: &str) -> Option<&Arc<Node>> {
        let restored = Some(self.header.restore_index).filter(|index| *index > 0)?;
        self.plugin_nodes(plugin)
            .find(|node| node.status == NodeStatus::Ready && node.modify_index <= restored)
    }
}

impl Txn<'_> {
    pub(super) fn adopt_mounts(
        &mut self,
        id: NodeId,
        mounts: Vec<NodeMount>,
    ) -> Result<(), Refusal> {
        let mut node = (**self.state.node(id).ok_or(Refusal::NotFound("node"))?).clone();
        let adopted = mounts.into_iter().filter(|mount| self.adopt(id, mount)).count();
        let message =
            format!("The servers were restored, and did not know of {adopted} of its mounts");
        self.add_event(&mut node, "Storage", &message);
        self.put_node(node);
        Ok(())
    }

    fn adopt(&mut self, node: NodeId, mount: &NodeMount) -> bool {
        let NodeMount { volume, alloc, usage } = mount.clone();
        let Some(plugin) = self.state.csi_volume(&volume).map(|it| it.spec.plugin.clone()) else {
            return false;
        };
        let known = self.state.volume_user(&volume, node, alloc).cloned();
        if known.as_ref().is_some_and(|user| user.may_mount) {
            return false;
        }
        let mut attachment = match self.state.attachment(&volume, node) {
            Some(old) => (**old).clone(),
            None => self.new_attachment(volume.clone(), node, &plugin, usage.capability),
        };
        if !matches!(attachment.phase, AttachmentPhase::Attached { .. }) {
            // The controller is asked again for the context that a later mount needs.
            attachment.must_attach_again = attachment.needs_controller;
            let phase = self.attached(attachment.needs_controller.then(Parameters::new));
            self.put_attachment(Attachment { phase, capability: usage.capability, ..attachment });
        }
        self.put(&Arc::new(match known {
            Some(user) => VolumeUser { may_mount: true, ..(*user).clone() },
            None => {
                let (name, volume) = ("from before the restore".into(), volume.clone());
                VolumeUser { volume, node, alloc, name, usage, may_mount: true, has_ended: true }
            }
        }));
        self.touched_volumes.insert((volume, Some(node)));
        true
    }
}
