//! A CSI volume's presence on one node: the servers' journal of the steps towards it.

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::{Parameters, StepErrors, VolumeCapability, VolumeKey, VolumeUse};
use crate::{AllocId, NodeId};

/// It exists from the placement of a volume's first user on a node until the volume has left it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub volume: VolumeKey,
    pub node: NodeId,
    pub plugin: SmolStr,
    /// What the plugin calls the node. It is kept here because the node may be gone by the detach.
    pub external_node: SmolStr,
    /// The plugin has a controller, which is asked to attach the volume.
    pub needs_controller: bool,
    /// The volume is attached for this use.
    pub capability: VolumeCapability,
    pub phase: AttachmentPhase,
    /// The volume has grown, and the node has yet to grow its file system.
    #[serde(default)]
    pub must_expand: bool,
    /// A mount has failed, so the controller is asked once more to attach the volume.
    #[serde(default)]
    pub must_attach_again: bool,
    #[serde(default)]
    pub errors: StepErrors,
    pub create_index: u64,
    pub modify_index: u64,
}

impl Attachment {
    /// Drops the steps that only an attached volume can take.
    pub fn at_rest(self) -> Self {
        Self { must_expand: false, must_attach_again: false, ..self }
    }

    /// Tells whether a plugin has yet to do something, whatever the users do.
    pub fn is_unfinished(&self) -> bool {
        self.must_expand
            || self.must_attach_again
            || matches!(self.phase, AttachmentPhase::Attaching | AttachmentPhase::Detaching)
    }
}

/// How far an attachment has come. Each phase is stored before its call is made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AttachmentPhase {
    /// The volume must first leave another node. No plugin has been called.
    Waiting,
    Attaching,
    Attached {
        /// What the controller gave for the node's calls.
        context: Parameters,
        /// A controller did attach it, and so can take it from a node that does not answer.
        is_by_controller: bool,
        /// The index at which it was attached.
        since: u64,
    },
    Detaching,
}

impl AttachmentPhase {
    /// Gives the word that operators see.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Attaching => "attaching",
            Self::Attached { .. } => "attached",
            Self::Detaching => "detaching",
        }
    }
}

/// An allocation that wants a volume on its node, or may still have it mounted. `State::users_of`
/// lists those of an attachment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeUser {
    pub volume: VolumeKey,
    pub node: NodeId,
    pub alloc: AllocId,
    /// The allocation's name. The allocation itself may be collected before its user is removed.
    pub name: SmolStr,
    pub usage: VolumeUse,
    /// It has been allowed to mount the volume. From then on it counts as having it mounted, until
    /// its node says otherwise or the volume is detached.
    pub may_mount: bool,
    /// The allocation has ended, or was lost with its node.
    pub has_ended: bool,
}

/// A volume that a node has mounted for an allocation, or has begun to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeMount {
    pub volume: VolumeKey,
    pub alloc: AllocId,
    pub usage: VolumeUse,
}
