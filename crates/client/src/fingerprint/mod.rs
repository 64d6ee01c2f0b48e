//! Finds out what the host has: its attributes, capacity, addresses and drivers.
//!
//! Promise: it reads only local files and netlink, and takes a few milliseconds.

pub(crate) mod cpu;
pub(crate) mod drivers;
pub(crate) mod leases;
pub(crate) mod network;

use std::collections::BTreeSet;
use std::fs;

use smol_str::{SmolStr, ToSmolStr};
use waggon_drivers::{CgroupVersion, Cgroups, Signal};
use waggon_model::{
    Attributes, Capacity, DriverStatus, Id, NOMAD_VERSION, NodeId, NodeInfo, VERSION,
};

use crate::{Config, StartError, host_stats};

pub(crate) const MB: u64 = 1024 * 1024;

/// Everything but the drivers, which `set_driver` adds, the networks and the metadata.
pub(crate) fn fingerprint(
    config: &Config,
    id: NodeId,
    cgroups: Option<&Cgroups>,
    interfaces: &[waggon_network::Interface],
) -> Result<NodeInfo, StartError> {
    for (name, volume) in &config.host_volumes {
        fs::metadata(&volume.path).map_err(|cause| StartError::HostVolume {
            name: name.clone(),
            path: volume.path.clone(),
            cause,
        })?;
    }
    if let Some(name) =
        config.network_interface.clone().filter(|name| interfaces.iter().all(|it| it.name != *name))
    {
        let present: Vec<_> = interfaces.iter().map(|it| it.name.as_str()).collect();
        return Err(StartError::NoSuchInterface { name, present: present.join(", ") });
    }
    let mut attributes = system_attributes(config, cgroups);
    config.agent_service.write_to(&mut attributes);
    let mut set = |key: &str, value: &dyn std::fmt::Display| {
        attributes.insert(key.into(), value.to_smolstr());
    };

    let cpu = cpu::Cpu::of_host();
    let core_count = cpu.cores.len() as u64;
    let compute = config.cpu_total_compute.map_or(cpu.mhz * core_count, |mhz| mhz.0);
    // Only a cgroup can keep other tasks off a core.
    let offered = cgroups.and_then(|cgroups| cgroups.cores().ok()).unwrap_or_default();
    let wanted = config.reservable_cores.as_ref().unwrap_or(&offered);
    let reservable: BTreeSet<u16> = &(&offered & wanted) - &config.reserved_cores;
    set("cpu.numcores", &core_count);
    set("cpu.reservablecores", &reservable.len());
    set("cpu.frequency", &cpu.mhz);
    set("cpu.totalcompute", &compute);
    cpu.model.inspect(|model| set("cpu.modelname", model));

    let memory = config.memory_total_mb.map_or(host_stats::memory().total, |mb| mb.0 * MB);
    set("memory.totalbytes", &memory);

    let disk = host_stats::disk(&config.alloc_dir).map_err(StartError::at(&config.alloc_dir))?;
    let disk_total = config.disk_total_mb.map_or(disk.size, |mb| mb.0 * MB);
    let disk_free = config.disk_free_mb.map_or(disk.available.min(disk_total), |mb| mb.0 * MB);
    set("unique.storage.volume", &host_stats::device_of(&config.alloc_dir));
    set("unique.storage.bytestotal", &disk_total);
    set("unique.storage.bytesfree", &disk_free);

    let mut reserved = config.reserved;
    if !config.reserved_cores.is_empty() {
        reserved.cpu.0 = config.reserved_cores.len() as u64 * compute / core_count;
    }
    let name = config.name.clone().unwrap_or_else(|| attributes["unique.hostname"].clone());
    Ok(NodeInfo {
        datacenter: config.datacenter.clone(),
        class: config.node_class.clone(),
        pool: config.node_pool.clone(),
        http: config.http,
        https: config.https,
        attributes,
        total: Capacity::new(compute, memory / MB, disk_free / MB),
        reserved,
        core_count: core_count as u16,
        reservable_cores: reservable.into_iter().collect(),
        origins: config.origins.clone(),
        run: Some(Id::from_u128(rand::random())),
        host_volumes: config.host_volumes.clone(),
        ..NodeInfo::bare(id, &name)
    })
}

pub(crate) fn set_driver(node: &mut NodeInfo, name: &str, status: waggon_drivers::DriverStatus) {
    let attributes = status.attributes.into_iter();
    node.attributes.extend(attributes.map(|(key, value)| (key.into(), value.into())));
    let (detected, healthy) = (status.detected, status.healthy);
    let health_description = status.description.into();
    node.drivers.insert(name.into(), DriverStatus { detected, healthy, health_description });
}

fn system_attributes(config: &Config, cgroups: Option<&Cgroups>) -> Attributes {
    let system = rustix::system::uname();
    let text = |field: &std::ffi::CStr| SmolStr::new(field.to_string_lossy());
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let (os_name, os_version) = distribution(&release);
    let mut found = vec![
        ("kernel.name", "linux".into()),
        ("kernel.version", text(system.release())),
        ("kernel.arch", text(system.machine())),
        ("unique.hostname", text(system.nodename())),
        ("cpu.arch", cpu::go_architecture().into()),
        ("os.name", os_name),
        ("os.version", os_version),
        ("os.signals", Signal::names().collect::<Vec<_>>().join(",").into()),
        ("nomad.version", NOMAD_VERSION.into()),
        ("waggon.version", VERSION.into()),
    ];
    if let Some(http) = config.http {
        let keys = ["nomad.advertise.address", "unique.advertise.address"];
        found.extend(keys.map(|key| (key, http.to_smolstr())));
    }
    if let Some(cgroups) = cgroups {
        let (number, name) = match cgroups.version() {
            CgroupVersion::V1 => ("1", "v1"),
            CgroupVersion::V2 => ("2", "v2"),
        };
        found.extend([
            ("os.cgroups.version", number.into()),
            ("unique.cgroup.version", name.into()),
        ]);
        found.push(("unique.cgroup.mountpoint", crate::CGROUP_ROOT.into()));
    }
    found.into_iter().map(|(key, value)| (key.into(), value)).collect()
}

/// The name and the version as Nomad gives them, since constraints compare against those.
fn distribution(os_release: &str) -> (SmolStr, SmolStr) {
    let field = |key: &str| {
        let value = os_release.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
        value.unwrap_or_default().trim_matches(['"', '\'', '\r'])
    };
    let version = field("VERSION_ID");
    match field("ID") {
        "" => ("linux".into(), version.into()),
        "debian" => {
            let exact = fs::read_to_string("/etc/debian_version");
            ("debian".into(), exact.as_deref().map_or(version, str::trim).into())
        }
        "amzn" => ("amazon".into(), version.into()),
        "ol" => ("oracle".into(), version.into()),
        "rhel" => ("redhat".into(), version.into()),
        name => (name.into(), version.into()),
    }
}
