//! A CSI volume: what a caller writes of it, a stub for lists, and the whole. Also its snapshots.
//!
//! Promise: nothing here is made from a volume's secrets or mount flags, so no reply holds them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use waggon_model::job::{AccessMode, AttachmentMode};
use waggon_model::serde_forms::null_if_empty;
use waggon_model::storage::{
    CsiSpec, CsiVolume, Operation, Parameters, SizeRange, Topology, TopologyRequest,
    VolumeCapability, VolumeKey,
};
use waggon_model::{AllocId, Namespace, NodeId, Secret, Timestamp};

use super::{AllocStub, PluginCounts};
use crate::storage_link::{ExternalSnapshot, ExternalVolume};

/// Replies show this in place of a volume's mount flags. Written back, it keeps them.
pub const REDACTED_FLAGS: &str = "[REDACTED]";

/// Text for a plugin that is never logged, by key.
pub type PluginSecrets = BTreeMap<String, Secret>;

/// The members of a CSI volume that a caller can write.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct CsiDefinition {
    #[serde(rename = "ID")]
    pub id: SmolStr,
    pub name: SmolStr,
    /// If this is empty, the volume is in the namespace of the request.
    pub namespace: SmolStr,
    #[serde(rename = "PluginID")]
    pub plugin: SmolStr,
    #[serde(rename = "ExternalID")]
    pub external_id: String,
    pub requested_capabilities: Vec<CapabilityView>,
    pub requested_capacity_min: u64,
    pub requested_capacity_max: u64,
    pub capacity: u64,
    pub mount_options: Option<MountOptionsView>,
    /// If this is unset, a volume that exists keeps the secrets that it has.
    pub secrets: Option<PluginSecrets>,
    pub parameters: Parameters,
    pub context: Parameters,
    pub requested_topologies: Option<TopologyRequestView>,
    pub topologies: Vec<TopologyView>,
    #[serde(rename = "SnapshotID")]
    pub snapshot_id: String,
    #[serde(rename = "CloneID")]
    pub clone_id: String,
}

/// One way in which a volume can be used.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct CapabilityView {
    pub access_mode: AccessMode,
    pub attachment_mode: AttachmentMode,
}

/// How a volume is mounted.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct MountOptionsView {
    #[serde(rename = "FSType")]
    pub fs_type: String,
    #[serde(with = "null_if_empty")]
    pub mount_flags: Vec<Secret>,
}

/// Where a volume was asked to be.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct TopologyRequestView {
    #[serde(with = "null_if_empty")]
    pub required: Vec<TopologyView>,
    #[serde(with = "null_if_empty")]
    pub preferred: Vec<TopologyView>,
}

/// A place in a plugin's own terms.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct TopologyView {
    pub segments: Topology,
}

impl From<&VolumeCapability> for CapabilityView {
    fn from(it: &VolumeCapability) -> Self {
        Self { access_mode: it.access, attachment_mode: it.attachment }
    }
}

impl From<&CapabilityView> for VolumeCapability {
    fn from(it: &CapabilityView) -> Self {
        Self { access: it.access_mode, attachment: it.attachment_mode }
    }
}

impl TopologyView {
    /// Describes each place.
    pub fn of_each(places: &[Topology]) -> Vec<Self> {
        places.iter().map(|segments| Self { segments: segments.clone() }).collect()
    }

    /// Gives the places that these describe.
    pub fn places(views: &[Self]) -> Vec<Topology> {
        views.iter().map(|view| view.segments.clone()).collect()
    }
}

impl CsiDefinition {
    /// Describes what a volume's file asks for, but for its secrets.
    pub fn asking(spec: &CsiSpec, mount_flags: Vec<Secret>) -> Self {
        let has_topology = spec.topology != TopologyRequest::default();
        Self {
            id: spec.key.id.clone(),
            name: spec.name.clone(),
            namespace: spec.key.namespace.as_str().into(),
            plugin: spec.plugin.clone(),
            requested_capabilities: spec.capabilities.iter().map(Into::into).collect(),
            requested_capacity_min: spec.size.min,
            requested_capacity_max: spec.size.max,
            mount_options: Some(MountOptionsView { fs_type: spec.fs_type.clone(), mount_flags }),
            parameters: spec.parameters.clone(),
            requested_topologies: has_topology.then(|| TopologyRequestView {
                required: TopologyView::of_each(&spec.topology.required),
                preferred: TopologyView::of_each(&spec.topology.preferred),
            }),
            snapshot_id: spec.snapshot_id.clone(),
            clone_id: spec.clone_id.clone(),
            ..Self::default()
        }
    }

    /// Describes a stored volume.
    pub fn of(volume: &CsiVolume) -> Self {
        let flags = volume.has_mount_flags.then(|| Secret::new(REDACTED_FLAGS));
        Self {
            external_id: volume.provisioned.external_id.clone(),
            capacity: volume.provisioned.capacity,
            context: volume.provisioned.context.clone(),
            topologies: TopologyView::of_each(&volume.provisioned.topologies),
            ..Self::asking(&volume.spec, Vec::from_iter(flags))
        }
    }

    /// Gives what this asks for. `namespace` is that of the request.
    pub fn spec(&self, namespace: &Namespace) -> CsiSpec {
        let own = (!self.namespace.is_empty()).then(|| Namespace::new(&self.namespace));
        let topology = self.requested_topologies.as_ref().map(|asked| TopologyRequest {
            required: TopologyView::places(&asked.required),
            preferred: TopologyView::places(&asked.preferred),
        });
        CsiSpec {
            key: VolumeKey::new(own.unwrap_or_else(|| namespace.clone()), self.id.clone()),
            name: if self.name.is_empty() { &self.id } else { &self.name }.clone(),
            plugin: self.plugin.clone(),
            capabilities: self.requested_capabilities.iter().map(Into::into).collect(),
            fs_type: self.mount_options.as_ref().map(|it| it.fs_type.clone()).unwrap_or_default(),
            parameters: self.parameters.clone(),
            size: SizeRange { min: self.requested_capacity_min, max: self.requested_capacity_max },
            topology: topology.unwrap_or_default(),
            snapshot_id: self.snapshot_id.clone(),
            clone_id: self.clone_id.clone(),
        }
    }
}

waggon_model::words!(
    /// What a CSI volume's plugin has yet to do. Nomad has no such member.
    CsiState { Ready = "ready", Creating = "creating", Expanding = "expanding", Deleting = "deleting" }
);

impl CsiState {
    /// Gives a volume's state.
    pub fn of(volume: &CsiVolume) -> Self {
        match volume.operation {
            None => Self::Ready,
            Some(Operation::Create) => Self::Creating,
            Some(Operation::Expand(_)) => Self::Expanding,
            Some(Operation::Delete) => Self::Deleting,
        }
    }
}

/// How a CSI volume and its plugin are doing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct CsiStatus {
    pub state: CsiState,
    pub schedulable: bool,
    /// The modes of its present use. They are empty while nothing holds it.
    #[serde(flatten)]
    pub usage: CapabilityView,
    #[serde(flatten)]
    pub plugin: PluginCounts,
    pub resource_exhausted: (),
    pub create_index: u64,
    pub modify_index: u64,
    pub create_time: Timestamp,
    pub modify_time: Timestamp,
}

/// A CSI volume as a listing shows it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct CsiVolumeStub {
    #[serde(rename = "ID")]
    pub id: SmolStr,
    pub name: SmolStr,
    pub namespace: Namespace,
    #[serde(rename = "PluginID")]
    pub plugin: SmolStr,
    #[serde(rename = "ExternalID")]
    pub external_id: String,
    pub topologies: Vec<TopologyView>,
    pub current_readers: usize,
    pub current_writers: usize,
    #[serde(flatten)]
    pub status: CsiStatus,
}

/// A CSI volume in full.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct CsiVolumeView {
    #[serde(flatten)]
    pub definition: CsiDefinition,
    #[serde(flatten)]
    pub status: CsiStatus,
    pub provider_version: SmolStr,
    /// The allocations that have it, or may still have it mounted. Each value is `null`.
    pub read_allocs: BTreeMap<AllocId, ()>,
    pub write_allocs: BTreeMap<AllocId, ()>,
    /// Those of them that still exist, if the caller may read their jobs.
    pub allocations: Vec<AllocStub>,
    /// Nomad has no such member.
    #[serde(default)]
    pub attachments: Vec<AttachmentView>,
}

/// A node to which a volume is attached, or is on its way to or from.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct AttachmentView {
    #[serde(rename = "NodeID")]
    pub node: NodeId,
    pub node_name: SmolStr,
    pub phase: SmolStr,
    /// The last failure of each step that has not succeeded since, by the step's name.
    pub errors: BTreeMap<SmolStr, SmolStr>,
}

/// A volume that a plugin lists.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ExternalVolumeView {
    #[serde(rename = "ExternalID")]
    pub external_id: String,
    pub capacity_bytes: u64,
    #[serde(with = "null_if_empty")]
    pub volume_context: Parameters,
    #[serde(rename = "SnapshotID")]
    pub snapshot_id: String,
    #[serde(rename = "CloneID")]
    pub clone_id: String,
    #[serde(rename = "PublishedExternalNodeIDs", with = "null_if_empty")]
    pub nodes: Vec<String>,
    pub is_abnormal: bool,
    pub status: String,
}

impl From<ExternalVolume> for ExternalVolumeView {
    fn from(volume: ExternalVolume) -> Self {
        Self {
            external_id: volume.provisioned.external_id,
            capacity_bytes: volume.provisioned.capacity,
            volume_context: volume.provisioned.context,
            snapshot_id: volume.snapshot_id,
            clone_id: volume.clone_id,
            nodes: volume.external_nodes,
            is_abnormal: volume.is_abnormal,
            status: volume.condition,
        }
    }
}

/// A snapshot of a CSI volume, as it is asked for and as it is shown.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct SnapshotView {
    #[serde(rename = "ID")]
    pub id: String,
    pub name: String,
    #[serde(rename = "PluginID")]
    pub plugin: SmolStr,
    #[serde(rename = "SourceVolumeID")]
    pub source: SmolStr,
    #[serde(rename = "ExternalSourceVolumeID")]
    pub external_source: String,
    pub size_bytes: u64,
    /// This is in seconds since 1970.
    pub create_time: i64,
    pub is_ready: bool,
    #[serde(with = "null_if_empty")]
    pub parameters: Parameters,
    #[serde(with = "null_if_empty")]
    pub secrets: PluginSecrets,
}

impl SnapshotView {
    /// Describes what a plugin has said of a snapshot.
    pub fn of(plugin: &SmolStr, snapshot: ExternalSnapshot) -> Self {
        Self {
            id: snapshot.id,
            plugin: plugin.clone(),
            external_source: snapshot.source,
            size_bytes: snapshot.size,
            create_time: snapshot.create_time.as_seconds(),
            is_ready: snapshot.is_ready,
            ..Self::default()
        }
    }
}
