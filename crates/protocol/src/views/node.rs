//! A node: a stub for lists, and the whole.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use waggon_model::serde_forms::{empty_if_none, null_if_empty, rfc3339};
use waggon_model::{
    Attributes, CpuMhz, DEFAULT_HOST_NETWORK, DiskMb, Drain, DrainPhase, DriverStatus, Eligibility,
    HostAddress, MemoryMb, Node, NodeId, NodeInfo, NodeStatus, PortSet, Timestamp,
};

use super::{FlatResources, NetworkView, PluginOnNode};

/// A node as a listing shows it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct NodeStub {
    #[serde(rename = "ID")]
    pub id: NodeId,
    #[serde(default, with = "empty_if_none")]
    pub address: Option<IpAddr>,
    pub name: SmolStr,
    pub datacenter: SmolStr,
    pub node_class: SmolStr,
    pub node_pool: SmolStr,
    #[serde(default)]
    pub version: SmolStr,
    pub drain: bool,
    pub scheduling_eligibility: Eligibility,
    pub status: NodeStatus,
    pub status_description: String,
    pub drivers: BTreeMap<SmolStr, DriverStatus>,
    #[serde(with = "null_if_empty")]
    pub host_volumes: BTreeMap<SmolStr, NodeVolume>,
    pub last_drain: Option<LastDrain>,
    #[serde(default, with = "null_if_empty")]
    pub attributes: Attributes,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_resources: Option<NodeResources>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reserved_resources: Option<NodeResources>,
    pub create_index: u64,
    pub modify_index: u64,
}

/// A host volume of a node: one from its configuration, or a dynamic one.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct NodeVolume {
    pub path: String,
    pub read_only: bool,
    /// Only a dynamic volume has an ID.
    #[serde(rename = "ID", default, skip_serializing_if = "str::is_empty")]
    pub id: SmolStr,
}

/// A node in full.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct NodeView {
    #[serde(flatten)]
    pub stub: NodeStub,
    /// This is always empty: a node's secret is never shown.
    #[serde(rename = "SecretID")]
    pub secret: String,
    #[serde(rename = "HTTPAddr")]
    pub http: String,
    #[serde(rename = "TLSEnabled")]
    pub https: bool,
    pub meta: Attributes,
    pub resources: FlatResources,
    pub reserved: FlatResources,
    #[serde(with = "null_if_empty")]
    pub host_networks: BTreeMap<SmolStr, HostNetworkView>,
    #[serde(default, with = "null_if_empty")]
    pub unmatched_host_networks: Vec<UnmatchedNetworkView>,
    #[serde(rename = "CSIControllerPlugins", default, with = "null_if_empty")]
    pub controllers: BTreeMap<SmolStr, PluginOnNode>,
    #[serde(rename = "CSINodePlugins", default, with = "null_if_empty")]
    pub node_plugins: BTreeMap<SmolStr, PluginOnNode>,
    pub drain_strategy: Option<DrainStrategy>,
    /// When the status last changed, in seconds since 1970.
    pub status_updated_at: i64,
    pub events: Vec<NodeEventView>,
}

/// One entry in a node's history.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct NodeEventView {
    pub message: SmolStr,
    pub subsystem: SmolStr,
    pub details: Option<Attributes>,
    #[serde(with = "rfc3339")]
    pub timestamp: Option<Timestamp>,
}

/// A drain that is under way, as the API shows it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct DrainStrategy {
    /// The drain's deadline in nanoseconds: 0 for none, and -1 for now.
    pub deadline: i64,
    pub ignore_system_jobs: bool,
    #[serde(with = "rfc3339")]
    pub force_deadline: Option<Timestamp>,
    #[serde(with = "rfc3339")]
    pub started_at: Option<Timestamp>,
}

/// The node's latest drain.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct LastDrain {
    pub status: SmolStr,
    #[serde(with = "null_if_empty")]
    pub meta: BTreeMap<String, String>,
    #[serde(with = "rfc3339")]
    pub started_at: Option<Timestamp>,
    #[serde(with = "rfc3339")]
    pub updated_at: Option<Timestamp>,
}

/// A host network that was found.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct HostNetworkView {
    pub name: SmolStr,
    #[serde(rename = "CIDR")]
    pub cidr: String,
    /// Several are joined by commas.
    pub interface: String,
    pub addresses: Vec<IpAddr>,
    /// The ports that none of the network's addresses will give out.
    pub reserved_ports: PortSet,
}

/// A `host_network` block that found nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct UnmatchedNetworkView {
    pub name: SmolStr,
    pub reason: String,
    pub origin: SmolStr,
}

/// What a node has, or what it keeps from tasks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct NodeResources {
    pub cpu: NodeCpu,
    pub memory: NodeMemory,
    pub disk: NodeDisk,
    pub networks: NodeNetworkList,
    #[serde(with = "null_if_empty")]
    pub node_networks: Vec<NodeNetwork>,
    pub devices: (),
    pub min_dynamic_port: u16,
    pub max_dynamic_port: u16,
}

/// The two shapes that `Networks` has: among a node's resources, and among its reserved ones.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged, rename_all_fields = "PascalCase")]
pub enum NodeNetworkList {
    Offered(Vec<NetworkView>),
    Reserved { reserved_host_ports: PortSet },
}

impl Default for NodeNetworkList {
    fn default() -> Self {
        Self::Offered(Vec::new())
    }
}

/// A node's CPU.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct NodeCpu {
    pub cpu_shares: CpuMhz,
    pub total_cpu_cores: u16,
    #[serde(with = "null_if_empty")]
    pub reservable_cpu_cores: Vec<u16>,
    pub reserved_cpu_cores: (),
}

/// A node's memory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeMemory {
    #[serde(rename = "MemoryMB")]
    pub size: MemoryMb,
}

/// A node's disk.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeDisk {
    #[serde(rename = "DiskMB")]
    pub size: DiskMb,
}

/// One interface of a node, with its addresses.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct NodeNetwork {
    pub mode: SmolStr,
    pub device: SmolStr,
    pub mac_address: SmolStr,
    pub speed: u32,
    #[serde(with = "null_if_empty")]
    pub addresses: Vec<NodeAddress>,
}

/// One address of a node, with the host network that it belongs to.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct NodeAddress {
    pub family: SmolStr,
    pub alias: SmolStr,
    pub address: IpAddr,
    /// The network's own and the whole node's.
    pub reserved_ports: PortSet,
}

impl NodeStub {
    /// Describes a node. Attributes and resources are added only if a caller asks.
    pub fn of(node: &Node) -> Self {
        let info = &node.info;
        let default_ip =
            || info.networks.addresses_of(DEFAULT_HOST_NETWORK).next().map(|address| address.ip);
        let volumes = info.host_volumes.iter().map(|(name, it)| {
            let (path, id) = (it.path.clone(), SmolStr::default());
            (name.clone(), NodeVolume { path, read_only: it.read_only, id })
        });
        Self {
            id: info.id,
            address: info.http.map(|http| http.socket().ip()).or_else(default_ip),
            name: info.name.clone(),
            datacenter: info.datacenter.clone(),
            node_class: info.class.clone(),
            node_pool: info.pool.clone(),
            version: info.attributes.get("nomad.version").cloned().unwrap_or_default(),
            drain: node.active_drain().is_some(),
            scheduling_eligibility: node.eligibility,
            status: node.status,
            status_description: String::new(),
            drivers: info.drivers.clone(),
            host_volumes: volumes.collect(),
            last_drain: node.drain.as_ref().map(last_drain),
            attributes: Attributes::new(),
            node_resources: None,
            reserved_resources: None,
            create_index: node.create_index,
            modify_index: node.modify_index,
        }
    }

    /// Adds the node's resources.
    pub fn with_resources(self, info: &NodeInfo) -> Self {
        let amounts = |capacity: waggon_model::Capacity| NodeResources {
            cpu: NodeCpu { cpu_shares: capacity.cpu, ..NodeCpu::default() },
            memory: NodeMemory { size: capacity.memory },
            disk: NodeDisk { size: capacity.disk },
            ..NodeResources::default()
        };
        let (mut total, mut reserved) = (amounts(info.total), amounts(info.reserved));
        total.cpu.total_cpu_cores = info.core_count;
        total.cpu.reservable_cpu_cores = info.reservable_cores.clone();
        total.networks = NodeNetworkList::Offered(default_networks(info));
        total.node_networks = node_networks(info);
        (total.min_dynamic_port, total.max_dynamic_port) =
            info.networks.dynamic_ports.clone().into_inner();
        reserved.networks =
            NodeNetworkList::Reserved { reserved_host_ports: info.networks.reserved_ports.clone() };
        Self { node_resources: Some(total), reserved_resources: Some(reserved), ..self }
    }
}

impl NodeView {
    /// Describes a node in full.
    pub fn of(node: &Node) -> Self {
        let info = &node.info;
        let unmatched = info.networks.unmatched.iter().map(|unmatched| UnmatchedNetworkView {
            name: unmatched.rule.network.clone(),
            reason: unmatched.to_string(),
            origin: unmatched.rule.origin.clone(),
        });
        let events = node.events.iter().map(|event| NodeEventView {
            message: event.message.clone(),
            subsystem: event.subsystem.clone(),
            details: None,
            timestamp: Some(event.time),
        });
        Self {
            stub: NodeStub {
                attributes: info.attributes.clone(),
                ..NodeStub::of(node).with_resources(info)
            },
            secret: String::new(),
            http: info.http.map(|http| http.to_string()).unwrap_or_default(),
            https: info.https,
            meta: info.meta.clone(),
            resources: FlatResources { networks: default_networks(info), ..info.total.into() },
            reserved: info.reserved.into(),
            host_networks: host_networks(info),
            unmatched_host_networks: unmatched.collect(),
            controllers: (info.storage.controllers.iter())
                .map(|(id, it)| (id.clone(), PluginOnNode::controller(node, id, it)))
                .collect(),
            node_plugins: (info.storage.nodes.iter())
                .map(|(id, it)| (id.clone(), PluginOnNode::node(node, id, it)))
                .collect(),
            drain_strategy: node.active_drain().map(drain_strategy),
            status_updated_at: node.status_time.as_seconds(),
            events: events.collect(),
        }
    }
}

fn last_drain(drain: &Drain) -> LastDrain {
    let status = match drain.phase {
        DrainPhase::Migrating | DrainPhase::Forced | DrainPhase::SystemJobs => "draining",
        DrainPhase::Complete => "complete",
        DrainPhase::Cancelled => "canceled",
    };
    let (started_at, updated_at) = (Some(drain.started), Some(drain.updated));
    LastDrain { status: status.into(), meta: drain.meta.clone(), started_at, updated_at }
}

fn drain_strategy(drain: &Drain) -> DrainStrategy {
    let allowed = drain.deadline.map(|deadline| deadline.as_nanos() - drain.started.as_nanos());
    DrainStrategy {
        deadline: allowed.map_or(0, |nanos| if nanos > 0 { nanos } else { -1 }),
        ignore_system_jobs: drain.ignore_system_jobs,
        force_deadline: drain.deadline,
        started_at: Some(drain.started),
    }
}

fn default_networks(info: &NodeInfo) -> Vec<NetworkView> {
    let view = |address: &HostAddress| NetworkView {
        mode: "host".into(),
        device: address.interface.clone(),
        cidr: format!("{}/{}", address.ip, if address.ip.is_ipv4() { 32 } else { 128 }),
        ip: Some(address.ip),
        ..NetworkView::default()
    };
    info.networks.addresses_of(DEFAULT_HOST_NETWORK).map(view).collect()
}

fn node_networks(info: &NodeInfo) -> Vec<NodeNetwork> {
    let mut by_interface: BTreeMap<&str, NodeNetwork> = BTreeMap::new();
    for address in &info.networks.addresses {
        let network = by_interface.entry(&address.interface).or_insert_with(|| NodeNetwork {
            mode: "host".into(),
            device: address.interface.clone(),
            mac_address: address.mac.clone(),
            ..NodeNetwork::default()
        });
        network.addresses.push(NodeAddress {
            family: if address.ip.is_ipv4() { "ipv4" } else { "ipv6" }.into(),
            alias: address.rule.network.clone(),
            address: address.ip,
            reserved_ports: info.networks.reserved_on(address.ip),
        });
    }
    let modes = info
        .networks
        .modes
        .iter()
        .map(|mode| NodeNetwork { mode: mode.clone(), ..NodeNetwork::default() });
    modes.chain(by_interface.into_values()).collect()
}

fn host_networks(info: &NodeInfo) -> BTreeMap<SmolStr, HostNetworkView> {
    let view = |name: &SmolStr| {
        let (mut addresses, mut interfaces, mut cidrs) =
            (Vec::new(), BTreeSet::new(), BTreeSet::new());
        for address in info.networks.addresses_of(name) {
            addresses.extend((!addresses.contains(&address.ip)).then_some(address.ip));
            interfaces.insert(address.interface.as_str());
            cidrs.extend(address.rule.cidr.map(|cidr| cidr.to_string()));
        }
        let reserved = addresses.iter().map(|ip| info.networks.reserved_on(*ip));
        HostNetworkView {
            name: name.clone(),
            cidr: Vec::from_iter(cidrs).join(","),
            interface: Vec::from_iter(interfaces).join(","),
            reserved_ports: reserved.reduce(|a, b| a.intersection(&b)).unwrap_or_default(),
            addresses,
        }
    };
    let names: BTreeSet<_> =
        info.networks.addresses.iter().map(|address| &address.rule.network).collect();
    names.into_iter().map(|name| (name.clone(), view(name))).collect()
}
