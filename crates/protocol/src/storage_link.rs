//! What servers and nodes ask of each other about volumes. Every request may be repeated.
//!
//! The leader decides, and a node only does what it is asked:
//!
//! ```text
//! leader: Attach (at a controller)                        UnmountVolume -> Detach (at a controller)
//! node:             AwaitMount -> stage -> publish -> ... -> unpublish -> unstage
//! ```
//!
//! A node gives [`ErrorKind::Invalid`](crate::ErrorKind) only when a plugin has answered with a
//! refusal, which has the plugin's words. Any other kind leaves open whether the call took effect.

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use waggon_model::storage::{
    CsiSpec, HostSpec, Parameters, Provisioned, SizeRange, VolumeCapability, VolumeKey,
    VolumeSecrets,
};
use waggon_model::{AllocId, NodeId, Secret, Timestamp};

use crate::{Need, Served, request};

/// All that a plugin is told about a volume that exists.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeHandle {
    pub spec: CsiSpec,
    pub provisioned: Provisioned,
    pub secrets: VolumeSecrets,
}

/// Asks for leave to mount one of an allocation's CSI volumes. A node asks before each mount, also
/// after a reboot, and stores no secret. The answer comes as soon as the mount is allowed or the
/// reason to wait differs from `known_reason`, and after some seconds at the latest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AwaitMount {
    pub node: NodeId,
    pub secret: Secret,
    pub alloc: AllocId,
    pub volume: VolumeKey,
    pub known_reason: Option<String>,
}

request!(AwaitMount -> MountVerdict, |it| Served::Leader, Need::BeNode(it.node, &it.secret));

/// Whether an allocation may mount a volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum MountVerdict {
    Mount(Box<MountGrant>),
    /// The node is to ask again. The text is a sentence for the task's events. It is `None` while
    /// all goes as it should.
    Wait(Option<String>),
}

/// What a node needs to stage and publish a volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MountGrant {
    pub volume: VolumeHandle,
    pub publish_context: Parameters,
    /// This differs each time that the volume is attached. What was staged under another value is
    /// stale, since the volume has been away, and must be unstaged first.
    pub attached_at: u64,
    /// The node calls `NodeExpandVolume` once the volume is mounted, since it may have grown.
    pub must_expand: bool,
}

/// Tells the servers why a node cannot mount a volume, or that it now has, for `explain`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReportMount {
    pub node: NodeId,
    pub secret: Secret,
    pub volume: VolumeKey,
    pub error: Option<String>,
}

request!(ReportMount -> (), |it| Served::Leader, Need::BeNode(it.node, &it.secret));

/// Asks a node to confirm that these allocations, which have ended, have the volume mounted no
/// longer and never will again. The node unmounts what is left, and unstages the volume if nothing
/// else uses it. It fails while one of them still has a task. It succeeds for one that it does not
/// know.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UnmountVolume {
    pub node: NodeId,
    pub volume: VolumeKey,
    pub allocs: Vec<AllocId>,
}

request!(UnmountVolume -> (), |it| Served::Node(it.node), Need::BeServer);

/// Has a node grow a volume's file system. The reply is false if the volume is not mounted there.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExpandMountedVolume {
    pub node: NodeId,
    pub volume: VolumeHandle,
}

request!(ExpandMountedVolume -> bool, |it| Served::Node(it.node), Need::BeServer);

/// Has a node call the controller of this plugin that runs on it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CallController {
    pub node: NodeId,
    pub plugin: SmolStr,
    pub call: ControllerCall,
}

request!(CallController -> ControllerReply, |it| Served::Node(it.node), Need::BeServer);

/// A call of CSI's controller service. One that the controller lacks is refused by name, unless its
/// comment says otherwise.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ControllerCall {
    /// Gives [`ControllerReply::Created`].
    Create {
        spec: Box<CsiSpec>,
        secrets: VolumeSecrets,
    },
    /// Checks the capabilities of a volume that is being registered. It succeeds if the plugin does
    /// not say.
    Validate(Box<VolumeHandle>),
    /// Gives [`ControllerReply::Expanded`].
    Expand {
        volume: Box<VolumeHandle>,
        size: SizeRange,
    },
    /// It succeeds if the volume is gone already.
    Delete {
        external_id: String,
        secrets: VolumeSecrets,
    },
    /// Gives [`ControllerReply::Attached`], or `Done` if this controller attaches nothing.
    Attach {
        volume: Box<VolumeHandle>,
        external_node: SmolStr,
        capability: VolumeCapability,
    },
    /// It succeeds if the controller attaches nothing, or does not know the volume or the node.
    Detach {
        external_id: String,
        external_node: SmolStr,
        secrets: VolumeSecrets,
    },
    /// Gives [`ControllerReply::Volumes`].
    ListVolumes {
        per_page: u32,
        next_token: String,
    },
    /// Gives [`ControllerReply::Snapshots`], with one snapshot.
    CreateSnapshot {
        source: String,
        name: String,
        parameters: Parameters,
        secrets: VolumeSecrets,
    },
    DeleteSnapshot {
        id: String,
        secrets: VolumeSecrets,
    },
    /// Gives [`ControllerReply::Snapshots`].
    ListSnapshots {
        per_page: u32,
        next_token: String,
        secrets: VolumeSecrets,
    },
}

/// What a controller has answered.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ControllerReply {
    Done,
    Created(Provisioned),
    Expanded { capacity: u64, needs_nodes: bool },
    Attached { context: Parameters },
    Volumes { volumes: Vec<ExternalVolume>, next_token: String },
    Snapshots { snapshots: Vec<ExternalSnapshot>, next_token: String },
}

/// A volume that a plugin lists, registered or not.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ExternalVolume {
    pub provisioned: Provisioned,
    pub snapshot_id: String,
    pub clone_id: String,
    /// The plugin's names of the nodes to which it is attached.
    pub external_nodes: Vec<String>,
    pub is_abnormal: bool,
    pub condition: String,
}

/// A snapshot, of which only its plugin keeps a record.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ExternalSnapshot {
    pub id: String,
    /// The plugin's ID of the volume that it was taken of.
    pub source: String,
    pub size: u64,
    pub create_time: Timestamp,
    pub is_ready: bool,
}

/// Has a node make or change a host volume, or take up the path of one that has no plugin.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MakeHostVolume {
    pub node: NodeId,
    pub key: VolumeKey,
    pub spec: HostSpec,
    /// The path of a volume that has no plugin.
    pub path: String,
}

request!(MakeHostVolume -> MadeHostVolume, |it| Served::Node(it.node), Need::BeServer);

/// Where a host volume is, and its size in bytes if its plugin knows that.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MadeHostVolume {
    pub path: String,
    #[serde(default)]
    pub bytes: u64,
}

/// Has a node delete a host volume. It succeeds if the node has no such volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RemoveHostVolume {
    pub node: NodeId,
    pub key: VolumeKey,
}

request!(RemoveHostVolume -> (), |it| Served::Node(it.node), Need::BeServer);
