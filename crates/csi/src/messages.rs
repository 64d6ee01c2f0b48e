//! The messages of CSI's `csi.proto`, as far as they are used.
//!
//! Messages of one shape share a type, and the arms of a `oneof` are optional fields, which is the
//! same on the wire. None has `Debug`, because several hold secrets.

use std::collections::BTreeSet;

use prost::Message;
use smol_str::SmolStr;
use waggon_model::job::{AccessMode, AttachmentMode};
use waggon_model::storage::{self, Parameters, SizeRange};

/// The version of the specification that these follow.
pub(crate) const CSI_VERSION: &str = "1.12.0";

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct Empty {}

/// A message whose one field is an enum or a boolean.
#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct Number {
    #[prost(int32, tag = 1)]
    pub value: i32,
}

/// A message whose one field is an ID.
#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct Id {
    #[prost(string, tag = 1)]
    pub id: String,
}

// Volumes and their uses.

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct VolumeCapability {
    #[prost(message, optional, tag = 1)]
    pub block: Option<Empty>,
    #[prost(message, optional, tag = 2)]
    pub mount: Option<MountVolume>,
    #[prost(message, optional, tag = 3)]
    pub access_mode: Option<Number>,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct MountVolume {
    #[prost(string, tag = 1)]
    pub fs_type: String,
    #[prost(string, repeated, tag = 2)]
    pub mount_flags: Vec<String>,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct CapacityRange {
    #[prost(int64, tag = 1)]
    pub required_bytes: i64,
    #[prost(int64, tag = 2)]
    pub limit_bytes: i64,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct Volume {
    #[prost(int64, tag = 1)]
    pub capacity_bytes: i64,
    #[prost(string, tag = 2)]
    pub volume_id: String,
    #[prost(btree_map = "string, string", tag = 3)]
    pub volume_context: Parameters,
    #[prost(message, optional, tag = 4)]
    pub content_source: Option<ContentSource>,
    #[prost(message, repeated, tag = 5)]
    pub accessible_topology: Vec<Topology>,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct ContentSource {
    #[prost(message, optional, tag = 1)]
    pub snapshot: Option<Id>,
    #[prost(message, optional, tag = 2)]
    pub volume: Option<Id>,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct Topology {
    #[prost(btree_map = "string, string", tag = 1)]
    pub segments: Parameters,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct TopologyRequirement {
    #[prost(message, repeated, tag = 1)]
    pub requisite: Vec<Topology>,
    #[prost(message, repeated, tag = 2)]
    pub preferred: Vec<Topology>,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct Snapshot {
    #[prost(int64, tag = 1)]
    pub size_bytes: i64,
    #[prost(string, tag = 2)]
    pub snapshot_id: String,
    #[prost(string, tag = 3)]
    pub source_volume_id: String,
    #[prost(message, optional, tag = 4)]
    pub creation_time: Option<Time>,
    #[prost(bool, tag = 5)]
    pub ready_to_use: bool,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct Time {
    #[prost(int64, tag = 1)]
    pub seconds: i64,
    #[prost(int32, tag = 2)]
    pub nanos: i32,
}

// What a plugin says of itself.

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct PluginInfo {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, tag = 2)]
    pub vendor_version: String,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct Probed {
    #[prost(message, optional, tag = 1)]
    pub ready: Option<Number>,
}

/// The reply of all three services. A plugin's own capabilities of another kind are left out.
#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct Capabilities {
    #[prost(message, repeated, tag = 1)]
    pub capabilities: Vec<Capability>,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct Capability {
    #[prost(message, optional, tag = 1)]
    pub kind: Option<Number>,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct NodeInfo {
    #[prost(string, tag = 1)]
    pub node_id: String,
    #[prost(int64, tag = 2)]
    pub max_volumes_per_node: i64,
    #[prost(message, optional, tag = 3)]
    pub accessible_topology: Option<Topology>,
}

// The controller's service.

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct CreateVolume {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(message, optional, tag = 2)]
    pub capacity_range: Option<CapacityRange>,
    #[prost(message, repeated, tag = 3)]
    pub volume_capabilities: Vec<VolumeCapability>,
    #[prost(btree_map = "string, string", tag = 4)]
    pub parameters: Parameters,
    #[prost(btree_map = "string, string", tag = 5)]
    pub secrets: Parameters,
    #[prost(message, optional, tag = 6)]
    pub volume_content_source: Option<ContentSource>,
    #[prost(message, optional, tag = 7)]
    pub accessibility_requirements: Option<TopologyRequirement>,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct Created {
    #[prost(message, optional, tag = 1)]
    pub volume: Option<Volume>,
}

/// `DeleteVolumeRequest` and `DeleteSnapshotRequest`.
#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct Delete {
    #[prost(string, tag = 1)]
    pub id: String,
    #[prost(btree_map = "string, string", tag = 2)]
    pub secrets: Parameters,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct ControllerPublish {
    #[prost(string, tag = 1)]
    pub volume_id: String,
    #[prost(string, tag = 2)]
    pub node_id: String,
    #[prost(message, optional, tag = 3)]
    pub volume_capability: Option<VolumeCapability>,
    #[prost(bool, tag = 4)]
    pub readonly: bool,
    #[prost(btree_map = "string, string", tag = 5)]
    pub secrets: Parameters,
    #[prost(btree_map = "string, string", tag = 6)]
    pub volume_context: Parameters,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct Published {
    #[prost(btree_map = "string, string", tag = 1)]
    pub publish_context: Parameters,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct ControllerUnpublish {
    #[prost(string, tag = 1)]
    pub volume_id: String,
    #[prost(string, tag = 2)]
    pub node_id: String,
    #[prost(btree_map = "string, string", tag = 3)]
    pub secrets: Parameters,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct Validate {
    #[prost(string, tag = 1)]
    pub volume_id: String,
    #[prost(btree_map = "string, string", tag = 2)]
    pub volume_context: Parameters,
    #[prost(message, repeated, tag = 3)]
    pub volume_capabilities: Vec<VolumeCapability>,
    #[prost(btree_map = "string, string", tag = 4)]
    pub parameters: Parameters,
    #[prost(btree_map = "string, string", tag = 5)]
    pub secrets: Parameters,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct Validated {
    #[prost(message, optional, tag = 1)]
    pub confirmed: Option<Empty>,
    #[prost(string, tag = 2)]
    pub message: String,
}

/// `ListSnapshotsRequest`, and without its secrets `ListVolumesRequest`.
#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct List {
    #[prost(int32, tag = 1)]
    pub max_entries: i32,
    #[prost(string, tag = 2)]
    pub starting_token: String,
    #[prost(btree_map = "string, string", tag = 5)]
    pub secrets: Parameters,
}

/// Either list, read only to count its entries.
#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct Entries {
    #[prost(message, repeated, tag = 1)]
    pub entries: Vec<Empty>,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct VolumeList {
    #[prost(message, repeated, tag = 1)]
    pub entries: Vec<VolumeEntry>,
    #[prost(string, tag = 2)]
    pub next_token: String,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct VolumeEntry {
    #[prost(message, optional, tag = 1)]
    pub volume: Option<Volume>,
    #[prost(message, optional, tag = 2)]
    pub status: Option<VolumeStatus>,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct VolumeStatus {
    #[prost(string, repeated, tag = 1)]
    pub published_node_ids: Vec<String>,
    #[prost(message, optional, tag = 2)]
    pub volume_condition: Option<VolumeCondition>,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct VolumeCondition {
    #[prost(bool, tag = 1)]
    pub abnormal: bool,
    #[prost(string, tag = 2)]
    pub message: String,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct CreateSnapshot {
    #[prost(string, tag = 1)]
    pub source_volume_id: String,
    #[prost(string, tag = 2)]
    pub name: String,
    #[prost(btree_map = "string, string", tag = 3)]
    pub secrets: Parameters,
    #[prost(btree_map = "string, string", tag = 4)]
    pub parameters: Parameters,
}

/// An entry of a list, and `CreateSnapshotResponse`.
#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct SnapshotEntry {
    #[prost(message, optional, tag = 1)]
    pub snapshot: Option<Snapshot>,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct SnapshotList {
    #[prost(message, repeated, tag = 1)]
    pub entries: Vec<SnapshotEntry>,
    #[prost(string, tag = 2)]
    pub next_token: String,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct ControllerExpand {
    #[prost(string, tag = 1)]
    pub volume_id: String,
    #[prost(message, optional, tag = 2)]
    pub capacity_range: Option<CapacityRange>,
    #[prost(btree_map = "string, string", tag = 3)]
    pub secrets: Parameters,
    #[prost(message, optional, tag = 4)]
    pub volume_capability: Option<VolumeCapability>,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct Expanded {
    #[prost(int64, tag = 1)]
    pub capacity_bytes: i64,
    #[prost(bool, tag = 2)]
    pub node_expansion_required: bool,
}

// The node's service.

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct NodeStage {
    #[prost(string, tag = 1)]
    pub volume_id: String,
    #[prost(btree_map = "string, string", tag = 2)]
    pub publish_context: Parameters,
    #[prost(string, tag = 3)]
    pub staging_target_path: String,
    #[prost(message, optional, tag = 4)]
    pub volume_capability: Option<VolumeCapability>,
    #[prost(btree_map = "string, string", tag = 5)]
    pub secrets: Parameters,
    #[prost(btree_map = "string, string", tag = 6)]
    pub volume_context: Parameters,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct NodePublish {
    #[prost(string, tag = 1)]
    pub volume_id: String,
    #[prost(btree_map = "string, string", tag = 2)]
    pub publish_context: Parameters,
    #[prost(string, tag = 3)]
    pub staging_target_path: String,
    #[prost(string, tag = 4)]
    pub target_path: String,
    #[prost(message, optional, tag = 5)]
    pub volume_capability: Option<VolumeCapability>,
    #[prost(bool, tag = 6)]
    pub readonly: bool,
    #[prost(btree_map = "string, string", tag = 7)]
    pub secrets: Parameters,
    #[prost(btree_map = "string, string", tag = 8)]
    pub volume_context: Parameters,
}

/// `NodeUnpublishVolumeRequest` and `NodeUnstageVolumeRequest`.
#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct NodeUndo {
    #[prost(string, tag = 1)]
    pub volume_id: String,
    #[prost(string, tag = 2)]
    pub path: String,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct NodeExpand {
    #[prost(string, tag = 1)]
    pub volume_id: String,
    #[prost(string, tag = 2)]
    pub volume_path: String,
    #[prost(message, optional, tag = 3)]
    pub capacity_range: Option<CapacityRange>,
    #[prost(string, tag = 4)]
    pub staging_target_path: String,
    #[prost(message, optional, tag = 5)]
    pub volume_capability: Option<VolumeCapability>,
    #[prost(btree_map = "string, string", tag = 6)]
    pub secrets: Parameters,
}

/// The names of each service's capabilities, in the order of their numbers from 1.
pub(crate) const OF_PLUGIN: &[&str] = &["CONTROLLER_SERVICE", "VOLUME_ACCESSIBILITY_CONSTRAINTS"];
pub(crate) const OF_CONTROLLER: &[&str] = &[
    "CREATE_DELETE_VOLUME",
    "PUBLISH_UNPUBLISH_VOLUME",
    "LIST_VOLUMES",
    "GET_CAPACITY",
    "CREATE_DELETE_SNAPSHOT",
    "LIST_SNAPSHOTS",
    "CLONE_VOLUME",
    "PUBLISH_READONLY",
    "EXPAND_VOLUME",
    "LIST_VOLUMES_PUBLISHED_NODES",
    "VOLUME_CONDITION",
    "GET_VOLUME",
    "SINGLE_NODE_MULTI_WRITER",
    "MODIFY_VOLUME",
    "GET_SNAPSHOT",
];
pub(crate) const OF_NODE: &[&str] = &[
    "STAGE_UNSTAGE_VOLUME",
    "GET_VOLUME_STATS",
    "EXPAND_VOLUME",
    "VOLUME_CONDITION",
    "SINGLE_NODE_MULTI_WRITER",
    "VOLUME_MOUNT_GROUP",
];

impl Capabilities {
    /// Leaves out those that `names` lacks.
    pub(crate) fn named(&self, names: &[&'static str]) -> BTreeSet<SmolStr> {
        let name = |capability: &Capability| {
            let number = usize::try_from(capability.kind.as_ref()?.value).ok()?;
            names.get(number.checked_sub(1)?).copied().map(SmolStr::new_static)
        };
        self.capabilities.iter().filter_map(name).collect()
    }
}

impl VolumeCapability {
    /// `offered` are the capabilities of the service that is called.
    pub(crate) fn new(
        wanted: storage::VolumeCapability,
        fs_type: &str,
        mount_flags: &[String],
        offered: &BTreeSet<SmolStr>,
    ) -> Self {
        // An older plugin knows only one mode for writers on one node.
        let is_exact = offered.contains("SINGLE_NODE_MULTI_WRITER");
        let value = match wanted.access {
            AccessMode::SingleNodeSingleWriter if is_exact => 6,
            AccessMode::SingleNodeMultiWriter if is_exact => 7,
            AccessMode::Unset
            | AccessMode::SingleNodeWriter
            | AccessMode::SingleNodeSingleWriter
            | AccessMode::SingleNodeMultiWriter => 1,
            AccessMode::SingleNodeReaderOnly => 2,
            AccessMode::MultiNodeReaderOnly => 3,
            AccessMode::MultiNodeSingleWriter => 4,
            AccessMode::MultiNodeMultiWriter => 5,
        };
        let is_block = wanted.attachment == AttachmentMode::BlockDevice;
        let mount =
            || MountVolume { fs_type: fs_type.to_owned(), mount_flags: mount_flags.to_vec() };
        Self {
            block: is_block.then_some(Empty {}),
            mount: (!is_block).then(mount),
            access_mode: Some(Number { value }),
        }
    }
}

impl CapacityRange {
    /// CSI wants no range in place of one with two open bounds.
    pub(crate) fn new(size: SizeRange) -> Option<Self> {
        let signed = |bytes| i64::try_from(bytes).unwrap_or(i64::MAX);
        let range = Self { required_bytes: signed(size.min), limit_bytes: signed(size.max) };
        (size != SizeRange::default()).then_some(range)
    }
}

/// Reads a size or a count. One below zero is unknown.
pub(crate) fn unsigned(number: i64) -> u64 {
    number.try_into().unwrap_or(0)
}
