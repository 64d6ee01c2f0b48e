//! A client's settings, with every default applied and every text parsed.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use smol_str::SmolStr;
use waggon_artifacts::ArtifactConfig;
use waggon_credentials::VaultConfig;
use waggon_drivers::ConfiguredDrivers;
use waggon_host::cloud::CloudConfig;
use waggon_host::networks::NetworkConfig;
use waggon_model::{
    Attributes, Capacity, CpuMhz, DiskMb, HostVolume, HttpAddr, MemoryMb, NetworkRule,
    NodeNetworks, PortSet, Region,
};
use waggon_network::{BridgeConfig, CniConfig};
use waggon_task_templates::TemplateConfig;

/// Fields are named after their keys in the agent's config.
#[derive(Clone, Debug)]
pub struct Config {
    pub state_dir: PathBuf,
    pub alloc_dir: PathBuf,
    /// The node's name. `None` means the host's.
    pub name: Option<SmolStr>,
    pub region: Region,
    pub datacenter: SmolStr,
    pub node_class: SmolStr,
    pub node_pool: SmolStr,
    pub meta: Attributes,
    /// The advertised address.
    pub http: Option<HttpAddr>,
    pub https: bool,
    /// Where `ports.dns` listens.
    pub dns_bind: Vec<std::net::SocketAddr>,
    pub dns_other_hosts: waggon_mesh::dns::OtherHosts,

    /// Each of these four replaces what is measured.
    pub cpu_total_compute: Option<CpuMhz>,
    pub memory_total_mb: Option<MemoryMb>,
    pub disk_total_mb: Option<DiskMb>,
    pub disk_free_mb: Option<DiskMb>,
    pub reserved: Capacity,
    pub reserved_cores: BTreeSet<u16>,
    /// The cores that tasks may reserve. `None` means every core of the cgroup parent.
    pub reservable_cores: Option<BTreeSet<u16>>,
    pub reserved_ports: PortSet,
    pub dynamic_ports: RangeInclusive<u16>,
    /// The default network's interface. `None` means the one with the default route.
    pub network_interface: Option<String>,
    /// Whether the configuration has `preferred_address_family = "ipv6"`.
    pub prefer_ipv6: bool,
    pub host_networks: Vec<NetworkRule>,
    pub bridge: BridgeConfig,
    pub cni: CniConfig,
    /// The value of `bind_wildcard_default_host_network`, which is off by default, unlike on Nomad.
    pub bind_wildcard: bool,
    pub cloud: Option<CloudConfig>,
    /// The file and line of settings, by their keys, for `explain`.
    pub origins: Attributes,
    pub host_volumes: BTreeMap<SmolStr, HostVolume>,
    /// Where plugins make dynamic host volumes.
    pub host_volumes_dir: PathBuf,
    pub host_volume_plugin_dir: PathBuf,
    /// The servers forget the node's dynamic host volumes when they collect the node.
    pub gc_volumes_on_node_gc: bool,

    /// The cgroup that holds tasks' cgroups. `None` runs tasks with no cgroups, and so with no
    /// limits.
    pub cgroup_parent: Option<String>,
    /// The processes and threads that a task may have. 0 is no limit, and `None` suits the host.
    pub task_pids_limit: Option<u32>,
    /// Whether an allocation past its `ephemeral_disk` size is stopped when the disk is nearly full.
    pub enforce_ephemeral_disk: bool,
    pub max_kill_timeout: Duration,
    pub disable_remote_exec: bool,
    pub uses_acls: bool,
    pub vault: Option<VaultConfig>,
    /// How to reach Consul. With `None`, the client never looks for one.
    pub consul: Option<ConsulConfig>,
    /// Whether the client's agent has `ports.consul`.
    pub serves_consul_api: bool,
    /// The token to register with, in a cluster that has no authority of its own to enrol with.
    pub join_token: Option<waggon_model::admission::JoinToken>,
    /// How the catalog lists this agent.
    pub agent_service: waggon_model::AgentService,
    pub chroot_env: BTreeMap<PathBuf, PathBuf>,
    /// Files and directories of the agent, which no isolated task sees.
    pub private_paths: Vec<PathBuf>,
    /// The `client.options` block, with the allow and deny lists of drivers, users and variables.
    pub options: BTreeMap<String, String>,
    /// The drivers, each with its `plugin` block read.
    pub drivers: ConfiguredDrivers,
    pub gc: GcConfig,
    pub artifact: ArtifactConfig,
    pub template: TemplateConfig,
}

/// When the files of allocations that have ended are deleted.
#[derive(Clone, Debug)]
pub struct GcConfig {
    pub interval: Duration,
    pub max_allocs: usize,
    /// Both thresholds are in percent.
    pub disk_usage_threshold: f64,
    pub inode_usage_threshold: f64,
}

/// Where the node looks for a real Consul.
#[derive(Clone, Debug)]
pub struct ConsulConfig {
    pub api: waggon_consul::ConsulApi,
    /// The agent's config says that the node has one, so it counts even before it answers.
    pub is_configured: bool,
}

impl Config {
    /// The defaults, with every directory below `data_dir`.
    pub fn new(data_dir: &Path) -> Self {
        Self {
            state_dir: data_dir.join("client"),
            alloc_dir: data_dir.join("alloc"),
            name: None,
            region: Region::default(),
            datacenter: "dc1".into(),
            node_class: SmolStr::default(),
            node_pool: "default".into(),
            meta: Attributes::new(),
            http: None,
            https: false,
            dns_bind: Vec::new(),
            dns_other_hosts: Default::default(),
            cpu_total_compute: None,
            memory_total_mb: None,
            disk_total_mb: None,
            disk_free_mb: None,
            reserved: Capacity::default(),
            reserved_cores: BTreeSet::new(),
            reservable_cores: None,
            reserved_ports: PortSet::default(),
            dynamic_ports: NodeNetworks::default().dynamic_ports,
            network_interface: None,
            prefer_ipv6: false,
            host_networks: Vec::new(),
            bridge: BridgeConfig::default(),
            cni: CniConfig::default(),
            bind_wildcard: false,
            cloud: None,
            origins: Attributes::new(),
            host_volumes: BTreeMap::new(),
            host_volumes_dir: data_dir.join("host_volumes"),
            host_volume_plugin_dir: data_dir.join("host_volume_plugins"),
            gc_volumes_on_node_gc: false,
            cgroup_parent: Some("waggon.slice".to_owned()),
            task_pids_limit: None,
            enforce_ephemeral_disk: true,
            max_kill_timeout: Duration::from_secs(30),
            disable_remote_exec: false,
            uses_acls: false,
            vault: None,
            consul: None,
            serves_consul_api: false,
            join_token: None,
            agent_service: waggon_model::AgentService::of_clients(),
            chroot_env: waggon_drivers::default_chroot_env(),
            private_paths: Vec::new(),
            options: BTreeMap::new(),
            drivers: ConfiguredDrivers::default(),
            artifact: ArtifactConfig::default(),
            template: TemplateConfig::default(),
            gc: GcConfig {
                interval: Duration::from_secs(60),
                max_allocs: 50,
                disk_usage_threshold: 80.0,
                inode_usage_threshold: 70.0,
            },
        }
    }

    /// Returns the settings that decide which addresses the node offers.
    pub(crate) fn networks(&self) -> NetworkConfig {
        NetworkConfig {
            host_networks: self.host_networks.clone(),
            network_interface: self.network_interface.clone(),
            interface_origin: self.origin_of("network_interface"),
            prefer_ipv6: self.prefer_ipv6,
            reserved_ports: self.reserved_ports.clone(),
            dynamic_ports: self.dynamic_ports.clone(),
        }
    }

    /// Returns how many processes and threads a task may have.
    pub(crate) fn max_processes(&self) -> Option<u64> {
        let limit = self.task_pids_limit.map_or_else(default_max_processes, u64::from);
        (limit > 0).then_some(limit)
    }

    fn origin_of(&self, key: &str) -> SmolStr {
        self.origins.get(key).map_or_else(|| key.into(), |place| format!("{key} at {place}").into())
    }

    /// The items of a list in `options`, under its name or its older one.
    pub(crate) fn option_list<'a>(&'a self, key: &str, default: &'a str) -> Vec<&'a str> {
        let older = key.replace("allowlist", "whitelist").replace("denylist", "blacklist");
        let text = self.options.get(key).or(self.options.get(&older)).map_or(default, |text| text);
        text.split(',').map(str::trim).filter(|item| !item.is_empty()).collect()
    }
}

/// A task may take a quarter of what the kernel allows, so that the host can still fork.
fn default_max_processes() -> u64 {
    /// The largest JVMs and databases have some thousands of threads.
    const MOST: u64 = 32_768;
    let read = |name| {
        let text = std::fs::read_to_string(Path::new("/proc/sys/kernel").join(name)).ok()?;
        text.trim().parse::<u64>().ok()
    };
    ["pid_max", "threads-max"].into_iter().filter_map(read).map(|all| all / 4).fold(MOST, u64::min)
}
