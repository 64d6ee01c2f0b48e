//! Moves a CSI volume between nodes: `Waiting -> Attaching -> Attached -> Detaching -> gone`.
//!
//! Promise: two users whose uses conflict are never both allowed to mount. A user keeps that leave
//! until its node confirms the unmount, a controller has detached the volume, or an operator says so.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use waggon_model::job::VolumeType;
use waggon_model::storage::{
    Attachment, AttachmentPhase as Phase, Claim, Parameters, Source, StepError, StepErrors,
    VolumeCapability, VolumeKey, VolumeStep, VolumeUser,
};
use waggon_model::{Alloc, AllocId, NodeId, NodeStatus, Trigger};

use super::read::user_keys;
use crate::tables::Row;
use crate::txn::Txn;
use crate::{Change, Refusal, State};

/// What has happened to an attachment.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AttachmentEvent {
    /// The controller has answered. One that attaches nothing gives no context.
    Attached(Option<Parameters>),
    /// The node has confirmed that these allocations do not have the volume mounted.
    Unmounted(Vec<AllocId>),
    /// The node has grown its file system to this capacity.
    Expanded(u64),
    Detached,
    /// A step's last try has failed, or has succeeded if there is no error.
    Tried {
        step: VolumeStep,
        error: Option<SmolStr>,
    },
    /// An operator vouches that the node does not use the volume. A controller still detaches it.
    Abandoned,
    /// An operator vouches that the volume is detached too.
    Forgotten,
}

/// What the leader has to do next for an attachment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AttachmentStep {
    Attach,
    Unmount(Vec<AllocId>),
    Expand,
    Detach,
}

/// What a user waits for, apart from its own attachment's steps.
#[derive(Clone, Copy, Debug)]
pub enum Obstacle<'a> {
    /// The allocation that it replaces has yet to end.
    Predecessor(&'a Alloc),
    /// Another allocation may have the volume mounted.
    Mount(&'a VolumeUser),
    /// The volume has yet to leave another node.
    Attachment(&'a Attachment),
}

impl State {
    /// Lists the attachments that may have a step to take. Some are listed more than once.
    pub fn attachments_in_motion(&self) -> impl Iterator<Item = (&VolumeKey, NodeId)> {
        let indexes = &self.indexes.storage;
        let ended = indexes.ended.iter().map(|(volume, node, _)| (volume, *node));
        indexes.unfinished.iter().map(|(volume, node)| (volume, *node)).chain(ended)
    }

    /// Lists the nodes on which a volume may have a step to take. Some are listed more than once.
    pub fn nodes_in_motion(&self, volume: &VolumeKey) -> impl Iterator<Item = NodeId> + use<'_> {
        let indexes = &self.indexes.storage;
        let keys = (volume.clone(), NodeId::MIN)..=(volume.clone(), NodeId::MAX);
        let ended = indexes.ended.range(user_keys(volume, None)).map(|entry| entry.1);
        indexes.unfinished.range(keys).map(|entry| entry.1).chain(ended)
    }

    /// Gives the step that can be taken now, if there is one.
    pub fn next_step(&self, attachment: &Attachment) -> Option<AttachmentStep> {
        match attachment.phase {
            Phase::Waiting => None,
            Phase::Attaching => Some(AttachmentStep::Attach),
            Phase::Detaching => Some(AttachmentStep::Detach),
            Phase::Attached { .. } if !self.is_ready(attachment.node) => None,
            Phase::Attached { .. } => {
                let keys = user_keys(&attachment.volume, Some(attachment.node));
                let ended = Vec::from_iter(self.indexes.storage.ended.range(keys).map(|it| it.2));
                match ended.is_empty() {
                    true if attachment.must_attach_again => Some(AttachmentStep::Attach),
                    true => attachment.must_expand.then_some(AttachmentStep::Expand),
                    false => Some(AttachmentStep::Unmount(ended)),
                }
            }
        }
    }

    /// Finds what keeps a user that may not mount yet from its turn.
    pub fn obstacle_of(&self, user: &VolumeUser) -> Option<Obstacle<'_>> {
        let volume = (VolumeType::Csi, user.volume.clone());
        let mounts = &self.indexes.storage.mounts;
        if let Some((node, alloc)) = mounts.rival(&volume, user.usage, Some(user.node), None) {
            return Some(Obstacle::Mount(self.volume_user(&user.volume, node, alloc)?));
        }
        // The predecessor goes first, since the user's start waits for its end.
        let previous = self.alloc(user.alloc).and_then(|alloc| self.alloc(alloc.previous?));
        let is_rival = |previous: &&Arc<Alloc>| {
            self.volume_user(&user.volume, previous.node, previous.id).is_some_and(|other| {
                user.usage.conflicts_with(other.usage, VolumeType::Csi, other.node == user.node)
            })
        };
        if let Some(previous) = previous.filter(is_rival) {
            return Some(Obstacle::Predecessor(previous));
        }
        // An attachment for one node has no other beside it, so the first one tells.
        let mut others = self.attachments_of(&user.volume);
        let other =
            others.find(|other| other.node != user.node && other.phase != Phase::Waiting)?;
        let is_alone = other.capability.is_single_node() || user.usage.capability.is_single_node();
        is_alone.then_some(Obstacle::Attachment(other))
    }

    /// Finds a mount that a restore had forgotten, and that conflicts with a user that may mount.
    pub fn forgotten_rival_of(&self, user: &VolumeUser) -> Option<&VolumeUser> {
        let (volume, mounts) =
            ((VolumeType::Csi, user.volume.clone()), &self.indexes.storage.mounts);
        let (node, alloc) = mounts.rival(&volume, user.usage, Some(user.node), Some(user.alloc))?;
        self.volume_user(&user.volume, node, alloc).map(AsRef::as_ref).filter(|it| it.has_ended)
    }

    /// Tells whether a draining node must keep this allocation, because it is a plugin that the
    /// node's volumes still need. One that uses volumes itself cannot wait for them.
    pub fn is_needed_plugin(&self, alloc: &Alloc) -> bool {
        let is_user = alloc.held.volumes.iter().any(|claim| claim.kind() == VolumeType::Csi);
        if is_user || self.attachments_on(alloc.node).next().is_none() {
            return false;
        }
        let group = self.revision(alloc.revision).and_then(|job| job.group(alloc.group.as_str()));
        let tasks = group.into_iter().flat_map(|group| &group.tasks);
        tasks.filter_map(|task| task.csi_plugin.as_ref()).any(|plugin| {
            // An ID with a reference could be any plugin's.
            plugin.id.contains("${")
                || self.attachments_on(alloc.node).any(|it| it.plugin == plugin.id)
        })
    }

    /// Refuses to take a volume from a node on which an allocation may be using it.
    pub fn check_unused_on(&self, attachment: &Attachment) -> Result<(), Refusal> {
        match self.users_of(attachment).find(|user| user.may_mount && !user.has_ended) {
            None => Ok(()),
            Some(user) => Err(Refusal::Volume(format!(
                "allocation {} ({}) uses the volume on that node; stop it first",
                user.alloc.short(),
                user.name
            ))),
        }
    }

    pub(crate) fn is_ready(&self, node: NodeId) -> bool {
        self.node(node).is_some_and(|node| node.status == NodeStatus::Ready)
    }

    fn waiting_users(&self, volume: &VolumeKey, node: Option<NodeId>) -> Vec<Arc<VolumeUser>> {
        let keys = self.indexes.storage.waiting.range(user_keys(volume, node));
        keys.map(|key| self.volume_users[key].clone()).collect()
    }
}

impl Txn<'_> {
    /// Follows an allocation that has just been placed, or has just ended.
    pub(crate) fn follow_claims(&mut self, alloc: &Alloc) {
        for claim in &alloc.held.volumes {
            let volume = claim.key(&alloc.job);
            self.changes.push(Change::Claims(volume.clone()));
            match (&claim.source, alloc.is_holding()) {
                (Source::Host, true) => self.bind_if_sticky(alloc, claim),
                (Source::Host, false) => {}
                (Source::Csi { plugin }, true) => self.add_user(alloc, claim, plugin),
                (Source::Csi { .. }, false) => self.end_user(volume, alloc),
            }
        }
    }

    pub(super) fn new_attachment(
        &self,
        volume: VolumeKey,
        node: NodeId,
        plugin: &SmolStr,
        capability: VolumeCapability,
    ) -> Attachment {
        let instance = self.state.node(node).and_then(|it| it.info.storage.nodes.get(plugin));
        Attachment {
            volume,
            node,
            plugin: plugin.clone(),
            external_node: instance.map(|it| it.service.external_id.clone()).unwrap_or_default(),
            needs_controller: instance.is_some_and(|it| it.needs_controller),
            capability,
            phase: Phase::Waiting,
            must_expand: false,
            must_attach_again: false,
            errors: StepErrors::new(),
            create_index: self.index,
            modify_index: self.index,
        }
    }

    fn add_user(&mut self, alloc: &Alloc, claim: &Claim, plugin: &SmolStr) {
        let (volume, node) = (claim.key(&alloc.job), alloc.node);
        if self.state.attachment(&volume, node).is_none() {
            let new = self.new_attachment(volume.clone(), node, plugin, claim.usage.capability);
            self.put_attachment(new);
        }
        // Of two blocks with one volume, the one that writes counts.
        if self.state.volume_user(&volume, node, alloc.id).is_none_or(|it| it.usage.read_only) {
            self.put(&Arc::new(VolumeUser {
                volume: volume.clone(),
                node,
                alloc: alloc.id,
                name: alloc.name().into(),
                usage: claim.usage,
                may_mount: false,
                has_ended: false,
            }));
        }
        self.touched_volumes.insert((volume, Some(node)));
    }

    fn end_user(&mut self, volume: VolumeKey, alloc: &Alloc) {
        let Some(user) = self.state.volume_user(&volume, alloc.node, alloc.id).cloned() else {
            return;
        };
        if user.may_mount {
            self.put(&Arc::new(VolumeUser { has_ended: true, ..(*user).clone() }));
            self.touched_volumes.insert((volume, Some(alloc.node)));
        } else {
            self.remove_user(&user);
        }
    }

    fn remove_user(&mut self, user: &VolumeUser) {
        self.remove::<VolumeUser>(&user.key());
        self.touched_volumes.extend([Some(user.node), None].map(|it| (user.volume.clone(), it)));
    }

    /// Looks again at the attachments of a node that has gone down, or has been removed.
    pub(crate) fn touch_attachments_on(&mut self, node: NodeId) {
        self.emptier_nodes.extend(self.state.attachments_on(node).next().map(|_| node));
        let attachments = self.state.attachments_on(node);
        self.touched_volumes.extend(attachments.map(|it| (it.volume.clone(), Some(node))));
    }

    pub(super) fn advance_attachment(
        &mut self,
        volume: &VolumeKey,
        node: NodeId,
        created: u64,
        event: AttachmentEvent,
    ) -> Result<(), Refusal> {
        use AttachmentEvent::*;
        let old = self.state.attachment(volume, node).filter(|it| it.create_index == created);
        let mut attachment = (**old.ok_or(Refusal::NotFound("attachment"))?).clone();
        self.touched_volumes.insert((volume.clone(), Some(node)));
        let done = match (event, &attachment.phase) {
            (Attached(context), Phase::Attaching) => {
                attachment.phase = self.attached(context);
                VolumeStep::Attach
            }
            (Attached(new), &Phase::Attached { is_by_controller, since, .. }) => {
                let context = new.unwrap_or_default();
                attachment.phase = Phase::Attached { context, is_by_controller, since };
                attachment.must_attach_again = false;
                VolumeStep::Attach
            }
            (Unmounted(allocs), _) => {
                let users =
                    allocs.iter().filter_map(|id| self.state.volume_user(volume, node, *id));
                for user in Vec::from_iter(users.filter(|user| user.has_ended).cloned()) {
                    self.remove_user(&user);
                }
                VolumeStep::Unmount
            }
            (Expanded(capacity), _) => {
                let volume = self.state.csi_volume(volume);
                attachment.must_expand &=
                    volume.is_some_and(|it| it.provisioned.capacity > capacity);
                VolumeStep::Expand
            }
            (Tried { step, error: None }, _) => step,
            (Tried { step, error: Some(message) }, _) => {
                // The storage may have dropped the attachment, as some do when a host reboots.
                attachment.must_attach_again |= step == VolumeStep::Mount
                    && matches!(attachment.phase, Phase::Attached { is_by_controller: true, .. });
                attachment.errors.insert(step, StepError { message, time: self.now });
                self.put_attachment(attachment);
                return Ok(());
            }
            (Detached, Phase::Detaching) => {
                self.end_attachment(&attachment);
                return Ok(());
            }
            (order @ (Abandoned | Forgotten), _) => {
                return self.give_up_attachment(attachment, matches!(order, Forgotten));
            }
            // The last user left while the controller was attaching, so the undo is next.
            (Attached(_) | Detached, _) => return Ok(()),
        };
        attachment.errors.remove(&done);
        if self.state.attachment(volume, node).is_some_and(|old| **old != attachment) {
            self.put_attachment(attachment);
        }
        Ok(())
    }

    fn give_up_attachment(&mut self, attachment: Attachment, forget: bool) -> Result<(), Refusal> {
        self.state.check_unused_on(&attachment)?;
        match attachment.phase {
            _ if forget => self.end_attachment(&attachment),
            Phase::Attached { .. } => self.begin_detach(attachment),
            Phase::Waiting | Phase::Attaching | Phase::Detaching => {}
        }
        Ok(())
    }

    pub(super) fn attached(&self, context: Option<Parameters>) -> Phase {
        let is_by_controller = context.is_some();
        Phase::Attached {
            context: context.unwrap_or_default(),
            is_by_controller,
            since: self.index,
        }
    }

    /// Takes the steps that need no plugin: on one node, or on each where a user waits.
    pub(crate) fn settle_volume(&mut self, volume: &VolumeKey, node: Option<NodeId>) {
        let Some(node) = node else {
            let nodes = self.state.waiting_users(volume, None).into_iter().map(|user| user.node);
            return self.touched_volumes.extend(nodes.map(|node| (volume.clone(), Some(node))));
        };
        let Some(attachment) = self.state.attachment(volume, node).cloned() else { return };
        let is_unwanted = self.state.users_of(&attachment).next().is_none();
        match attachment.phase {
            Phase::Waiting if is_unwanted => self.end_attachment(&attachment),
            Phase::Waiting => self.begin_attach(&attachment),
            Phase::Attaching if is_unwanted => self.begin_detach((*attachment).clone()),
            Phase::Attached { is_by_controller, .. } => {
                let is_mounted = self.admit_users(&attachment);
                let is_deserted = || {
                    !self.state.is_ready(node) && self.state.check_unused_on(&attachment).is_ok()
                };
                // Only a controller can take a volume from a node that may still be writing.
                if !is_mounted || (is_by_controller && is_deserted()) {
                    self.begin_detach((*attachment).clone());
                }
            }
            Phase::Attaching | Phase::Detaching => {}
        }
    }

    fn begin_attach(&mut self, old: &Attachment) {
        let waiting = self.state.waiting_users(&old.volume, Some(old.node));
        let Some(first) = waiting.iter().find(|user| self.state.obstacle_of(user).is_none()) else {
            return;
        };
        let phase = if old.needs_controller { Phase::Attaching } else { self.attached(None) };
        self.put_attachment(Attachment {
            phase,
            capability: first.usage.capability,
            ..old.clone()
        });
        self.touched_volumes.insert((old.volume.clone(), Some(old.node)));
    }

    /// Lets each user mount that can, and tells whether any user may.
    fn admit_users(&mut self, attachment: &Attachment) -> bool {
        let mut is_mounted = self.state.users_of(attachment).any(|user| user.may_mount);
        let mut waiting = self.state.waiting_users(&attachment.volume, Some(attachment.node));
        // A user with another mode can join the one for which it was attached, and cannot be first.
        waiting.sort_by_key(|user| user.usage.capability != attachment.capability);
        for user in waiting {
            let suits = is_mounted || user.usage.capability == attachment.capability;
            if suits && self.state.obstacle_of(&user).is_none() {
                self.put(&Arc::new(VolumeUser { may_mount: true, ..(*user).clone() }));
                is_mounted = true;
            }
        }
        is_mounted
    }

    fn begin_detach(&mut self, attachment: Attachment) {
        match attachment.phase {
            Phase::Attached { is_by_controller: false, .. } => self.end_attachment(&attachment),
            _ => {
                let phase = Phase::Detaching;
                self.put_attachment(Attachment { phase, ..attachment.at_rest() });
            }
        }
    }

    /// The volume has left the node. Users that have come meanwhile start over.
    pub(super) fn end_attachment(&mut self, old: &Attachment) {
        for user in Vec::from_iter(self.state.users_of(old).filter(|it| it.may_mount).cloned()) {
            self.remove_user(&user);
        }
        self.touched_volumes.insert((old.volume.clone(), None));
        if self.state.users_of(old).next().is_some() {
            let (phase, errors, create_index) = (Phase::Waiting, StepErrors::new(), self.index);
            let anew = Attachment { phase, errors, create_index, ..old.clone().at_rest() };
            return self.put_attachment(anew);
        }
        self.remove::<Attachment>(&old.key());
        if self.state.node(old.node).is_some_and(|node| node.active_drain().is_some()) {
            self.emptier_nodes.insert(old.node);
            if !self.state.attachments_on(old.node).any(|other| other.plugin == old.plugin) {
                self.reconsider_work_on(old.node, Trigger::NodeDrain);
            }
        }
    }

    pub(super) fn put_attachment(&mut self, attachment: Attachment) {
        self.put(&Arc::new(Attachment { modify_index: self.index, ..attachment }));
    }
}
