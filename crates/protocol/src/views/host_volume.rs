//! A dynamic host volume: what a caller writes of it, a stub for lists, and the whole. Also the
//! sticky claims on it.

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use waggon_model::job::Constraint;
use waggon_model::serde_forms::empty_if_none;
use waggon_model::storage::{DynamicVolume, HostSpec, Parameters, SizeRange, StickyClaim};
use waggon_model::{AllocId, ClaimId, GroupName, JobId, Namespace, NodeId, Timestamp};

use super::{AllocStub, CapabilityView};

/// The members of a host volume that a caller can write.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct HostDefinition {
    /// This is empty for a new volume.
    #[serde(rename = "ID")]
    pub id: SmolStr,
    pub name: SmolStr,
    /// If this is empty, the volume is in the namespace of the request.
    pub namespace: SmolStr,
    #[serde(rename = "PluginID")]
    pub plugin: SmolStr,
    #[serde(rename = "NodeID", with = "empty_if_none")]
    pub node: Option<NodeId>,
    pub node_pool: SmolStr,
    pub constraints: Vec<Constraint>,
    pub requested_capabilities: Vec<CapabilityView>,
    pub requested_capacity_min_bytes: u64,
    pub requested_capacity_max_bytes: u64,
    pub capacity_bytes: u64,
    pub parameters: Parameters,
    pub host_path: String,
}

impl HostDefinition {
    /// Describes what a volume's file asks for, but for its ID and its place.
    pub fn asking(spec: &HostSpec) -> Self {
        Self {
            name: spec.name.clone(),
            plugin: spec.plugin.clone(),
            node_pool: spec.pool.clone(),
            constraints: spec.constraints.clone(),
            requested_capabilities: spec.capabilities.iter().map(Into::into).collect(),
            requested_capacity_min_bytes: spec.size.min,
            requested_capacity_max_bytes: spec.size.max,
            parameters: spec.parameters.clone(),
            ..Self::default()
        }
    }

    /// Describes a stored volume.
    pub fn of(volume: &DynamicVolume) -> Self {
        Self {
            id: volume.key.id.clone(),
            namespace: volume.key.namespace.as_str().into(),
            node: Some(volume.node),
            capacity_bytes: volume.capacity,
            host_path: volume.path.clone(),
            ..Self::asking(&volume.spec)
        }
    }

    /// Gives what this asks for.
    pub fn spec(&self) -> HostSpec {
        let (min, max) = (self.requested_capacity_min_bytes, self.requested_capacity_max_bytes);
        HostSpec {
            name: self.name.clone(),
            plugin: self.plugin.clone(),
            pool: self.node_pool.clone(),
            constraints: self.constraints.clone(),
            capabilities: self.requested_capabilities.iter().map(Into::into).collect(),
            size: SizeRange { min, max },
            parameters: self.parameters.clone(),
        }
    }
}

waggon_model::words!(HostState { Pending = "pending", Ready = "ready", Unavailable = "unavailable" });

/// How a host volume is doing.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct HostStatus {
    pub state: HostState,
    /// Why it is not ready. Nomad has no such member.
    #[serde(default)]
    pub state_description: String,
    pub create_index: u64,
    pub modify_index: u64,
    pub create_time: Timestamp,
    pub modify_time: Timestamp,
}

/// A host volume as a listing shows it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct HostVolumeStub {
    #[serde(rename = "ID")]
    pub id: SmolStr,
    pub name: SmolStr,
    pub namespace: Namespace,
    #[serde(rename = "PluginID")]
    pub plugin: SmolStr,
    #[serde(rename = "NodeID")]
    pub node: NodeId,
    pub node_pool: SmolStr,
    pub capacity_bytes: u64,
    #[serde(flatten)]
    pub status: HostStatus,
}

/// A host volume in full.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct HostVolumeView {
    #[serde(flatten)]
    pub definition: HostDefinition,
    #[serde(flatten)]
    pub status: HostStatus,
    /// The allocations that hold it, if the caller may read their jobs.
    pub allocations: Vec<AllocStub>,
}

/// What keeps one place of a group on one host volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ClaimView {
    #[serde(rename = "ID")]
    pub id: ClaimId,
    pub namespace: Namespace,
    #[serde(rename = "JobID")]
    pub job: JobId,
    pub task_group_name: GroupName,
    #[serde(rename = "AllocID")]
    pub alloc: AllocId,
    #[serde(rename = "VolumeID")]
    pub volume: SmolStr,
    pub volume_name: SmolStr,
    pub create_index: u64,
    pub modify_index: u64,
}

impl ClaimView {
    /// Describes a sticky claim.
    pub fn of(claim: &StickyClaim) -> Self {
        Self {
            id: claim.id,
            namespace: claim.key.job.namespace.clone(),
            job: claim.key.job.id.clone(),
            task_group_name: claim.key.group.clone(),
            alloc: claim.alloc,
            volume: claim.volume.clone(),
            volume_name: claim.key.name.clone(),
            create_index: claim.create_index,
            modify_index: claim.modify_index,
        }
    }
}
