//! A node: what its client reports, and what the servers know about it.
//!
//! A node is its id. Its name is free text, may change, and is never used to look it up.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::job::Resources;
use crate::storage::NodeStorage;
use crate::{Capacity, CpuMhz, HttpAddr, NodeId, NodeNetworks, RunningClientId, Timestamp};

/// The Nomad release whose behaviour waggon matches: `attr.nomad.version`.
pub const NOMAD_VERSION: &str = "1.6.3";
/// `attr.waggon.version`.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

crate::words!(CloudProvider { Openstack = "openstack", Aws = "aws", Gce = "gce", Azure = "azure" });

/// What a node says about itself, by key.
pub type Attributes = BTreeMap<SmolStr, SmolStr>;

/// What a client finds out about its host, and what its config adds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeInfo {
    pub id: NodeId,
    pub name: SmolStr,
    pub datacenter: SmolStr,
    #[serde(default)]
    pub class: SmolStr,
    pub pool: SmolStr,
    /// The address of the agent's HTTP API, if it serves one.
    #[serde(default)]
    pub http: Option<HttpAddr>,
    #[serde(default)]
    pub https: bool,
    #[serde(default)]
    pub attributes: Attributes,
    #[serde(default)]
    pub meta: Attributes,
    #[serde(default)]
    pub drivers: BTreeMap<SmolStr, DriverStatus>,
    pub total: Capacity,
    /// The resources that are kept from tasks.
    #[serde(default)]
    pub reserved: Capacity,
    #[serde(default)]
    pub core_count: u16,
    /// The cores that tasks may have to themselves.
    #[serde(default)]
    pub reservable_cores: Vec<u16>,
    #[serde(default)]
    pub networks: NodeNetworks,
    #[serde(default)]
    pub host_volumes: BTreeMap<SmolStr, HostVolume>,
    #[serde(default, skip_serializing_if = "NodeStorage::is_empty")]
    pub storage: NodeStorage,
    /// Where its settings came from, by their keys.
    #[serde(default)]
    pub origins: Attributes,
    /// Tells a node from a copy of its data directory.
    #[serde(default)]
    pub run: Option<RunningClientId>,
}

/// Whether a node has a driver, and whether that works.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct DriverStatus {
    pub detected: bool,
    pub healthy: bool,
    pub health_description: SmolStr,
}

/// A directory of the host that a node offers to jobs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct HostVolume {
    pub path: String,
    pub read_only: bool,
}

impl NodeInfo {
    /// A node with no resources, drivers or addresses, in the default datacenter and pool.
    pub fn bare(id: NodeId, name: &str) -> Self {
        Self {
            id,
            name: name.into(),
            datacenter: "dc1".into(),
            class: SmolStr::default(),
            pool: "default".into(),
            http: None,
            https: false,
            attributes: Attributes::new(),
            meta: Attributes::new(),
            drivers: BTreeMap::new(),
            total: Capacity::default(),
            reserved: Capacity::default(),
            core_count: 0,
            reservable_cores: Vec::new(),
            networks: NodeNetworks::default(),
            host_volumes: BTreeMap::new(),
            storage: NodeStorage::default(),
            origins: Attributes::new(),
            run: None,
        }
    }

    /// Says where the value of a setting came from, for `explain`.
    pub fn origin_of(&self, key: &str) -> &str {
        self.origins.get(key).map_or("the default", SmolStr::as_str)
    }

    /// The first address of its default network.
    pub fn main_address(&self) -> Option<std::net::IpAddr> {
        self.networks.addresses_of(crate::DEFAULT_HOST_NETWORK).next().map(|address| address.ip)
    }

    /// What allocations may hold.
    pub fn usable(&self) -> Capacity {
        self.total - self.reserved
    }

    /// A task's share of the processor. Whole cores are worth what they are on this node.
    pub fn cpu_for(&self, resources: &Resources) -> CpuMhz {
        let per_core = self.total.cpu.0 / u64::from(self.core_count.max(1));
        resources.cpu + CpuMhz(per_core.saturating_mul(resources.cores.into()))
    }

    /// The value of a reference such as `attr.kernel.name`, `meta.rack` or `node.class`.
    pub fn lookup(&self, name: &str) -> Option<Cow<'_, str>> {
        let found = match name.split_once('.')? {
            ("attr", key) => self.attributes.get(key)?,
            ("meta", key) => self.meta.get(key)?,
            ("node", "unique.id") => return Some(self.id.to_string().into()),
            ("node", "unique.name") => &self.name,
            ("node", "datacenter") => &self.datacenter,
            ("node", "class") => &self.class,
            ("node", "pool") => &self.pool,
            _ => return None,
        };
        Some(found.as_str().into())
    }
}

crate::words!(NodeStatus {
    Ready = "ready",
    /// It missed its heartbeats.
    Down = "down",
    /// It missed its heartbeats, and some of its work is expected to carry on.
    Disconnected = "disconnected",
});

crate::words!(Eligibility {
    Eligible = "eligible",
    Ineligible = "ineligible",
});

/// Something that happened to a node, as `node status` lists it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeEvent {
    pub subsystem: SmolStr,
    pub message: SmolStr,
    pub time: Timestamp,
}

/// The emptying of a node, whether it is under way or over.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drain {
    pub phase: DrainPhase,
    /// When what is left is stopped at once.
    pub deadline: Option<Timestamp>,
    pub ignore_system_jobs: bool,
    pub meta: BTreeMap<String, String>,
    pub started: Timestamp,
    pub updated: Timestamp,
}

/// How far a drain has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DrainPhase {
    /// Services move at the pace of their `migrate` blocks, and batch work runs on.
    Migrating,
    /// The deadline has passed, so all but system jobs stops now.
    Forced,
    /// Only system jobs are left, and they stop now.
    SystemJobs,
    Complete,
    Cancelled,
}

/// A node as the servers store it. Its secret is kept elsewhere, so no reply can hold it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub info: Arc<NodeInfo>,
    pub status: NodeStatus,
    pub status_time: Timestamp,
    pub eligibility: Eligibility,
    /// The drain in progress, or else the last one.
    #[serde(default)]
    pub drain: Option<Drain>,
    /// The newest few, oldest first.
    pub events: Vec<NodeEvent>,
    /// It is ready, but has not answered for some seconds.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_silent: bool,
    pub create_index: u64,
    pub modify_index: u64,
}

impl Node {
    /// Gives the drain that is under way, if one is.
    pub fn active_drain(&self) -> Option<&Drain> {
        let is_over =
            |drain: &Drain| matches!(drain.phase, DrainPhase::Complete | DrainPhase::Cancelled);
        self.drain.as_ref().filter(|drain| !is_over(drain))
    }

    /// Whether it takes new allocations.
    pub fn is_open(&self) -> bool {
        self.status == NodeStatus::Ready && self.eligibility == Eligibility::Eligible
    }
}
