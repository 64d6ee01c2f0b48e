//! What a node reports of its storage. The servers keep no other record of a plugin, so none can be
//! out of date.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::Topology;
use crate::{AllocId, TaskName};

/// A node's part in storage.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeStorage {
    /// The CSI node plugins that run here, by their ID. A monolith is in both maps.
    pub nodes: BTreeMap<SmolStr, PluginInstance<NodeService>>,
    pub controllers: BTreeMap<SmolStr, PluginInstance<ControllerService>>,
    /// The host volumes that could not be set up after the agent's start, by their ID, with why.
    pub broken_volumes: BTreeMap<SmolStr, SmolStr>,
}

impl NodeStorage {
    /// Tells whether there is nothing to report.
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty() && self.controllers.is_empty() && self.broken_volumes.is_empty()
    }
}

/// The task that serves a CSI plugin on a node. It is listed from its start, healthy or not.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PluginInstance<Service> {
    pub alloc: AllocId,
    pub task: TaskName,
    pub healthy: bool,
    pub health_description: SmolStr,
    /// The plugin's own name and version. These and the rest are empty until it has answered.
    pub provider: SmolStr,
    pub version: SmolStr,
    /// The plugin says that it has a controller service.
    pub needs_controller: bool,
    pub has_topology: bool,
    pub service: Service,
}

/// What a node plugin says of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeService {
    /// What the plugin calls this node.
    pub external_id: SmolStr,
    /// How many of the plugin's volumes the node can have. Zero is no limit.
    pub max_volumes: u64,
    pub topology: Topology,
    /// CSI's names of its capabilities, such as `STAGE_UNSTAGE_VOLUME`.
    pub capabilities: BTreeSet<SmolStr>,
}

/// What a controller says of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ControllerService {
    /// CSI's names of its capabilities, such as `CREATE_DELETE_VOLUME`.
    pub capabilities: BTreeSet<SmolStr>,
}
