//! A CSI plugin: a stub for lists, the whole, and each of its copies on a node.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use waggon_model::serde_forms::rfc3339;
use waggon_model::storage::{ControllerService, NodeService, PluginInstance};
use waggon_model::{AllocId, JobId, Namespace, Node, NodeId, NodeStatus, Timestamp};

use super::{AllocStub, TopologyView};

/// Nomad's member for each capability of a controller, with CSI's name of it.
pub const CONTROLLER_CAPABILITIES: [(&str, &str); 12] = [
    ("SupportsReadOnlyAttach", "PUBLISH_READONLY"),
    ("SupportsClone", "CLONE_VOLUME"),
    ("SupportsAttachDetach", "PUBLISH_UNPUBLISH_VOLUME"),
    ("SupportsCreateDeleteSnapshot", "CREATE_DELETE_SNAPSHOT"),
    ("SupportsCreateDelete", "CREATE_DELETE_VOLUME"),
    ("SupportsExpand", "EXPAND_VOLUME"),
    ("SupportsGetCapacity", "GET_CAPACITY"),
    ("SupportsGet", "GET_VOLUME"),
    ("SupportsListSnapshots", "LIST_SNAPSHOTS"),
    ("SupportsListVolumes", "LIST_VOLUMES"),
    ("SupportsListVolumesAttachedNodes", "LIST_VOLUMES_PUBLISHED_NODES"),
    ("SupportsCondition", "VOLUME_CONDITION"),
];

/// Nomad's member for each capability of a node plugin, with CSI's name of it.
pub const NODE_CAPABILITIES: [(&str, &str); 4] = [
    ("SupportsExpand", "EXPAND_VOLUME"),
    ("SupportsStats", "GET_VOLUME_STATS"),
    ("RequiresNodeStageVolume", "STAGE_UNSTAGE_VOLUME"),
    ("SupportsCondition", "VOLUME_CONDITION"),
];

/// Whether a plugin has each capability, by Nomad's member for it.
pub type CapabilityFlags = BTreeMap<SmolStr, bool>;

/// How many copies of a plugin should run, and how many of them work.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct PluginCounts {
    pub provider: SmolStr,
    pub controller_required: bool,
    pub controllers_healthy: u32,
    pub controllers_expected: u32,
    pub nodes_healthy: u32,
    pub nodes_expected: u32,
}

impl PluginCounts {
    /// Tells whether enough of the plugin works to mount a volume.
    pub fn can_mount(&self) -> bool {
        self.nodes_healthy > 0 && (!self.controller_required || self.controllers_healthy > 0)
    }
}

/// A plugin as a listing shows it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct PluginStub {
    #[serde(rename = "ID")]
    pub id: SmolStr,
    pub version: SmolStr,
    #[serde(flatten)]
    pub counts: PluginCounts,
    pub create_index: u64,
    pub modify_index: u64,
}

/// A plugin in full. It has only the allocations and jobs that the caller may read.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct PluginView {
    #[serde(flatten)]
    pub stub: PluginStub,
    pub controllers: BTreeMap<NodeId, PluginOnNode>,
    pub nodes: BTreeMap<NodeId, PluginOnNode>,
    pub allocations: Vec<AllocStub>,
    pub controller_jobs: PluginJobs,
    pub node_jobs: PluginJobs,
}

/// The jobs that run a plugin, by namespace and ID.
pub type PluginJobs = BTreeMap<Namespace, BTreeMap<JobId, PluginJob>>;

/// A job that runs a plugin, with how many copies of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct PluginJob {
    #[serde(rename = "ID")]
    pub id: JobId,
    pub namespace: Namespace,
    pub expected: u32,
}

/// A controller or a node plugin on one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct PluginOnNode {
    #[serde(rename = "PluginID")]
    pub plugin: SmolStr,
    #[serde(rename = "AllocID")]
    pub alloc: AllocId,
    pub healthy: bool,
    pub health_description: SmolStr,
    #[serde(with = "rfc3339")]
    pub update_time: Option<Timestamp>,
    pub provider: SmolStr,
    pub provider_version: SmolStr,
    pub requires_controller_plugin: bool,
    pub requires_topologies: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub controller_info: Option<CapabilityFlags>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_info: Option<PluginNodeInfo>,
}

/// What a node plugin says of its node.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct PluginNodeInfo {
    #[serde(rename = "ID")]
    pub id: SmolStr,
    pub max_volumes: i64,
    pub accessible_topology: Option<TopologyView>,
    #[serde(flatten)]
    pub capabilities: CapabilityFlags,
}

fn flags(all: &[(&'static str, &str)], has: impl Fn(&str) -> bool) -> CapabilityFlags {
    all.iter().map(|(member, name)| (SmolStr::new_static(member), has(name))).collect()
}

impl PluginOnNode {
    /// What a node that is not ready last said of a plugin does not make that healthy.
    fn of<Service>(node: &Node, plugin: &SmolStr, instance: &PluginInstance<Service>) -> Self {
        let is_ready = node.status == NodeStatus::Ready;
        Self {
            plugin: plugin.clone(),
            alloc: instance.alloc,
            healthy: instance.healthy && is_ready,
            health_description: match is_ready {
                true => instance.health_description.clone(),
                false => smol_str::format_smolstr!("its node is {}", node.status),
            },
            update_time: Some(node.status_time),
            provider: instance.provider.clone(),
            provider_version: instance.version.clone(),
            requires_controller_plugin: instance.needs_controller,
            requires_topologies: instance.has_topology,
            controller_info: None,
            node_info: None,
        }
    }

    /// Describes a controller.
    pub fn controller(node: &Node, id: &SmolStr, it: &PluginInstance<ControllerService>) -> Self {
        let info = flags(&CONTROLLER_CAPABILITIES, |name| it.service.capabilities.contains(name));
        Self { controller_info: Some(info), ..Self::of(node, id, it) }
    }

    /// Describes a node plugin.
    pub fn node(node: &Node, id: &SmolStr, it: &PluginInstance<NodeService>) -> Self {
        let NodeService { external_id, max_volumes, topology, capabilities } = &it.service;
        let info = PluginNodeInfo {
            id: external_id.clone(),
            max_volumes: i64::try_from(*max_volumes)
                .ok()
                .filter(|max| *max > 0)
                .unwrap_or(i64::MAX),
            accessible_topology: (!topology.is_empty())
                .then(|| TopologyView { segments: topology.clone() }),
            capabilities: flags(&NODE_CAPABILITIES, |name| capabilities.contains(name)),
        };
        Self { node_info: Some(info), ..Self::of(node, id, it) }
    }
}
