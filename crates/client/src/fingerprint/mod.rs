//! Describes the node to the servers: its attributes, capacity, addresses, drivers and metadata.
//!
//! Promise: the first fingerprint reads only local files and netlink, and takes a few milliseconds.
//! Each submodule then keeps one part of the description current.

pub(crate) mod cloud;
pub(crate) mod consul;
pub(crate) mod drivers;
pub(crate) mod meta;
pub(crate) mod network;

use std::collections::BTreeSet;
use std::fs;

use smol_str::ToSmolStr;
use waggon_drivers::Cgroups;
use waggon_host::stats;
use waggon_model::{Capacity, DriverStatus, Id, NodeId, NodeInfo, NodeNetworks};

use crate::config::Config;
use crate::error::StartError;
use crate::platform::{Interface, Platform};

const MB: u64 = 1024 * 1024;

/// Returns the host networks that a client would offer if it started now for the first time.
pub fn host_networks(config: &Config, interfaces: &[Interface]) -> NodeNetworks {
    waggon_host::networks::host_networks(&config.networks(), interfaces)
}

/// Describes everything but the drivers, which `set_driver` adds, the networks and the metadata.
pub(crate) fn fingerprint(
    config: &Config,
    platform: &Platform,
    id: NodeId,
    cgroups: Option<&Cgroups>,
    interfaces: &[Interface],
) -> Result<NodeInfo, StartError> {
    for (name, volume) in &config.host_volumes {
        fs::metadata(&volume.path).map_err(|cause| StartError::HostVolume {
            name: name.clone(),
            path: volume.path.clone(),
            cause,
        })?;
    }
    if let Some(name) = config
        .network_interface
        .clone()
        .filter(|name| interfaces.iter().all(|interface| interface.name != *name))
    {
        let present: Vec<_> = interfaces.iter().map(|interface| interface.name.as_str()).collect();
        return Err(StartError::NoSuchInterface { name, present: present.join(", ") });
    }
    let mut attributes = waggon_host::system_attributes(cgroups);
    if let Some(http) = config.http {
        let keys = ["nomad.advertise.address", "unique.advertise.address"];
        attributes.extend(keys.map(|key| (key.into(), http.to_smolstr())));
    }
    config.agent_service.write_to(&mut attributes);
    let mut set = |key: &str, value: &dyn std::fmt::Display| {
        attributes.insert(key.into(), value.to_smolstr());
    };

    let cpu = platform.machine.cpu();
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

    let memory = config.memory_total_mb.map_or(stats::memory().total, |mb| mb.0 * MB);
    set("memory.totalbytes", &memory);

    let disk = platform.disk.usage(&config.alloc_dir).map_err(StartError::at(&config.alloc_dir))?;
    let disk_total = config.disk_total_mb.map_or(disk.size, |mb| mb.0 * MB);
    let disk_free = config.disk_free_mb.map_or(disk.available.min(disk_total), |mb| mb.0 * MB);
    set("unique.storage.volume", &stats::device_of(&config.alloc_dir));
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
        storage: Default::default(),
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
