//! Turns a task into the request that makes its container, within what the node allows.
//!
//! Promise: a port is published with the two sides that the task's environment shows, and only on
//! its own host address.

use std::collections::HashMap;

use bollard::models::{
    ContainerCreateBody, EndpointSettings, HostConfigLogConfig, NetworkingConfig, PortBinding,
};
use rustix::thread::CapabilitySet;

use super::resolver::Resolver;
use super::task::TaskConfig;
use super::volumes::{self, Volumes};
use super::{ContainerOptions, Flavor, holder, seccomp};
use crate::wildcard::matches;
use crate::{Dns, Mount, Names, Propagation, StartError, TaskSpec, capabilities, names};

pub(super) const NODE_LABEL: &str = "waggon.node_id";
pub(super) const RUN_LABEL: &str = "waggon.run";
/// Log shippers and dashboards look for Nomad's label.
pub(super) const ALLOC_LABEL: &str = "com.hashicorp.nomad.alloc_id";

/// What a request needs to know of the node.
pub(super) struct RequestBuilder<'a> {
    pub options: &'a ContainerOptions,
    pub node_id: &'a str,
    pub core_mhz: f64,
    pub default_runtime: String,
}

/// Names a container as Nomad does, so that `docker ps` reads the same and tasks can name each
/// other's containers.
pub(super) fn container_name(task: &str, alloc: &str) -> String {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "_.-".contains(letter);
    let name = format!("{}-{alloc}", task.replace(|letter| !is_allowed(letter), "_"));
    name.trim_start_matches(['_', '.', '-']).to_owned()
}

impl RequestBuilder<'_> {
    fn refuse(&self, key: &str, why: impl std::fmt::Display) -> StartError {
        StartError::Config(format!("`{key}` in the {} config {why}", self.options.flavor.name()))
    }

    /// It writes the task's `resolv.conf` and `hosts`, where the engine would not.
    pub(super) fn request(
        &self,
        mut config: TaskConfig,
        task: &TaskSpec,
    ) -> Result<ContainerCreateBody, StartError> {
        self.check_rights(&mut config, task)?;
        self.add_limits(&mut config, task)?;
        let files = self.add_network(&mut config, task)?;
        self.add_mounts(&mut config, task, files)?;
        let TaskConfig { mut body, mut host, image, .. } = config;
        for option in host.security_opt.iter_mut().flatten() {
            let resolved = seccomp::resolve(option, self.options.flavor, task);
            *option = resolved.map_err(|why| self.refuse("security_opt", why))?;
        }
        let labels = body.labels.get_or_insert_default();
        labels.extend(self.labels(&task.names));
        labels.insert(RUN_LABEL.to_owned(), task.run.to_string());
        let logging = host.log_config.take().or_else(|| self.options.logging.clone());
        host.log_config = logging.or_else(|| self.default_logging());
        Ok(ContainerCreateBody {
            image: Some(image.name),
            user: task.user_name.clone(),
            env: Some(task.env.iter().map(|(name, value)| format!("{name}={value}")).collect()),
            host_config: Some(host),
            // An engine that shuts down goes by these. It knows no signal 0.
            stop_signal: task
                .stop
                .signal
                .filter(|signal| signal.number() != 0)
                .map(|signal| signal.to_string()),
            stop_timeout: Some(task.stop.timeout.as_secs_f64().ceil() as i64),
            ..body
        })
    }

    /// The engine's own copy serves `docker logs`, and must not fill the disk.
    fn default_logging(&self) -> Option<HostConfigLogConfig> {
        let (kind, limits) = match self.options.flavor {
            Flavor::Docker => ("json-file", &[("max-file", "2"), ("max-size", "2m")][..]),
            Flavor::Podman => ("k8s-file", &[("max-size", "4m")][..]),
        };
        let config = limits.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        Some(HostConfigLogConfig { typ: Some(kind.to_owned()), config: Some(config) })
    }

    pub(super) fn labels(&self, names: &Names) -> HashMap<String, String> {
        let extra = [
            ("job_name", names.job_name.as_str()),
            ("job_id", &names.job_id),
            ("parent_job_id", &names.parent_job_id),
            ("task_group_name", &names.group),
            ("task_name", &names.task),
            ("namespace", &names.namespace),
            ("node_name", &names.node_name),
            ("node_id", self.node_id),
        ];
        let is_wanted = |(key, value): &(&str, &str)| {
            !value.is_empty() && self.options.extra_labels.iter().any(|glob| matches(glob, key))
        };
        let extra = extra.into_iter().filter(is_wanted);
        let extra = extra.map(|(key, value)| (format!("com.hashicorp.nomad.{key}"), value.into()));
        let own = [(ALLOC_LABEL, names.alloc.as_str()), (NODE_LABEL, self.node_id)];
        extra.chain(own.map(|(key, value)| (key.into(), value.into()))).collect()
    }

    fn check_rights(&self, config: &mut TaskConfig, task: &TaskSpec) -> Result<(), StartError> {
        let (options, host) = (self.options, &mut config.host);
        let is_privileged = host.privileged == Some(true);
        if is_privileged && !options.allows_privileged {
            return Err(
                self.refuse("privileged", "needs allow_privileged in this node's plugin config")
            );
        }
        if !is_privileged
            && task.mounts.iter().any(|mount| mount.propagation == Propagation::Bidirectional)
        {
            return Err(self.refuse("privileged", "must be true for a bidirectional volume_mount"));
        }
        if let Some(runtime) =
            host.runtime.as_ref().filter(|runtime| !options.allowed_runtimes.contains(runtime))
        {
            return Err(
                self.refuse("runtime", format!("asks for {runtime}, beyond allow_runtimes"))
            );
        }
        if let Some(name) = config.socket.as_ref().filter(|name| **name != options.socket_name) {
            let known = &options.socket_name;
            return Err(self.refuse("socket", format!("is {name:?}, and this node's is {known:?}")));
        }
        let [added, dropped] =
            [config.cap_add, config.cap_drop].map(|set| set.unwrap_or(CapabilitySet::empty()));
        let forbidden = added - options.allowed_caps;
        if !forbidden.is_empty() {
            let names = capabilities::names(forbidden);
            return Err(self.refuse("cap_add", format!("asks for {names}, beyond allow_caps")));
        }
        // An engine refuses the name of a capability that is newer than itself.
        let is_all = |set: CapabilitySet| set.contains(capabilities::available());
        let list = |set: CapabilitySet| match is_all(set) {
            true => vec!["ALL".to_owned()],
            false => set.iter_names().map(|(name, _)| name.into()).collect(),
        };
        // Docker's defaults are the usual ones and `net_raw`. Podman has its own, and keeps them.
        let unallowed =
            (capabilities::default_set() | CapabilitySet::NET_RAW) - options.allowed_caps;
        let dropped = match is_all(added) || is_all(dropped) {
            true => dropped,
            false => (dropped | unallowed) - added,
        };
        (host.cap_add, host.cap_drop) = (Some(list(added)), Some(list(dropped)));
        Ok(())
    }

    fn add_limits(&self, config: &mut TaskConfig, task: &TaskSpec) -> Result<(), StartError> {
        let (host, limits) = (&mut config.host, &task.limits);
        let most = limits.memory_max_bytes.map(u64::cast_signed);
        let reserved = limits.memory_reserved_bytes.map(u64::cast_signed);
        // With `memory_hard_limit`, what the job reserves is a soft limit.
        let soft = if host.memory.is_some() { reserved.or(most) } else { reserved };
        host.memory_reservation = host.memory_reservation.or(soft);
        host.memory = most.map(|most| most.max(host.memory.unwrap_or(0))).or(host.memory);
        host.memory_swap = host.memory_swap.or(host.memory);
        // The range that the kernel takes.
        host.cpu_shares = Some(limits.cpu_shares.clamp(2, 262_144).cast_signed());
        if let Some(period) = config.cpu_hard_limit {
            let quota = limits.cpu_shares as f64 / self.core_mhz * period as f64;
            (host.cpu_period, host.cpu_quota) = (Some(period), Some((quota as i64).max(1000)));
        }
        host.oom_score_adj = host.oom_score_adj.or(self.options.oom_score_adj);
        match (host.pids_limit, self.options.pids_limit) {
            (Some(own), Some(most)) if !(1..=most).contains(&own) => {
                return Err(self.refuse("pids_limit", format!("is beyond this node's {most}")));
            }
            (own, most) => {
                host.pids_limit = own.or(most).or(limits.max_processes.map(u64::cast_signed));
            }
        }
        Ok(())
    }

    /// Returns the files to mount in place of the engine's.
    fn add_network(
        &self,
        config: &mut TaskConfig,
        task: &TaskSpec,
    ) -> Result<Vec<Mount>, StartError> {
        let resolver = self.resolver(config, task);
        let published = self.published(config, task)?;
        let (host, alloc) = (&mut config.host, &task.names.alloc);
        if let Some(other) = host.network_mode.as_ref().and_then(|mode| mode.strip_prefix("task:"))
        {
            host.network_mode = Some(format!("container:{}", container_name(other, alloc)));
        }
        let mut files = Vec::new();
        if let (Some(network), None) = (&task.network, &host.network_mode) {
            let shared = holder::hostname(alloc, network.hostname.as_deref().unwrap_or_default());
            let hostname = config.body.hostname.take().unwrap_or(shared.to_owned());
            host.network_mode = Some(match self.options.flavor {
                Flavor::Docker if hostname != shared => {
                    let why =
                        "cannot be set in a shared network; set it in the group's network block";
                    return Err(self.refuse("hostname", why));
                }
                Flavor::Docker => format!("container:{}", holder::name(alloc)),
                Flavor::Podman => {
                    config.body.hostname = Some(hostname.clone());
                    format!("ns:{}", network.namespace.display())
                }
            });
            let extra = host.extra_hosts.take().unwrap_or_default();
            let extra = extra.iter().filter_map(|host| host.split_once(':'));
            let extra = extra.map(|(name, written)| {
                let address = match written {
                    "host-gateway" => network.gateway,
                    _ => written.trim_matches(['[', ']']).parse().ok(),
                };
                let why =
                    format!("gives {name:?} {written:?}, which is no address in this network");
                address.map(|ip| (name, ip)).ok_or_else(|| self.refuse("extra_hosts", why))
            });
            let extra = extra.collect::<Result<Vec<_>, _>>()?;
            files.push(names::hosts(task, &hostname, &extra)?);
        }
        let mode = host.network_mode.clone().unwrap_or("default".to_owned());
        let is_joined = mode.starts_with("container:") || mode.starts_with("ns:");
        let (engines, file) = match resolver {
            Resolver::Engines(dns) => (dns, None),
            Resolver::File(dns) => (Dns::default(), Some(names::resolv_conf(task, &dns)?)),
            Resolver::Shared(file) => (Dns::default(), Some(file)),
            Resolver::Leased { otherwise, engines, .. } => {
                (engines, Some(names::resolv_conf(task, &otherwise)?))
            }
        };
        let read_only = host.readonly_rootfs == Some(true);
        files.extend(file.map(|file| Mount { read_only, ..file }));
        if engines != Dns::default() {
            (host.dns, host.dns_search) = (Some(engines.servers), Some(engines.searches));
            host.dns_options = Some(engines.options);
        }
        if !is_joined && task.network.is_none() && !["host", "none"].contains(&mode.as_str()) {
            config.body.exposed_ports = Some(published.keys().cloned().collect());
            host.port_bindings = Some(published);
        }
        if config.endpoint != EndpointSettings::default() {
            let endpoints_config = Some(HashMap::from([(mode, config.endpoint.clone())]));
            config.body.networking_config = Some(NetworkingConfig { endpoints_config });
        }
        Ok(files)
    }

    /// The task's own ports, and those of its group that it names.
    fn published(
        &self,
        config: &TaskConfig,
        task: &TaskSpec,
    ) -> Result<HashMap<String, Option<Vec<PortBinding>>>, StartError> {
        let is_known = |label: &&String| task.ports.iter().any(|port| port.label == **label);
        if let Some(label) = config.ports.iter().find(|label| !is_known(label)) {
            return Err(
                self.refuse("ports", format!("has {label:?}, and the group has no such port"))
            );
        }
        let mut published = HashMap::<_, Option<Vec<_>>>::new();
        for port in &task.ports {
            let mapped = config.port_map.get(&port.label);
            if mapped.is_some_and(|to| to != "0" && to.parse() != Ok(port.to)) {
                let why = format!(
                    "must give {:?} one number for the whole group, from the job, its meta or the node",
                    port.label
                );
                return Err(self.refuse("port_map", why));
            }
            if port.is_own || mapped.is_some() || config.ports.contains(&port.label) {
                let (ip, number) = (port.host.ip().to_string(), port.host.port().to_string());
                let binding = PortBinding { host_ip: Some(ip), host_port: Some(number) };
                for protocol in ["tcp", "udp"] {
                    let all = published.entry(format!("{}/{protocol}", port.to)).or_default();
                    all.get_or_insert_default().push(binding.clone());
                }
            }
        }
        Ok(published)
    }

    fn add_mounts(
        &self,
        config: &mut TaskConfig,
        task: &TaskSpec,
        mut files: Vec<Mount>,
    ) -> Result<(), StartError> {
        let may_mount = config.host.privileged == Some(true)
            || config.cap_add.is_some_and(|added| added.contains(CapabilitySet::SYS_ADMIN));
        let plugin_dir = task.plugin_mount(may_mount);
        files.extend(plugin_dir.as_ref().filter(|_| may_mount).map(|_| volumes::host_devices()));
        for device in &task.block_devices {
            config.host.devices.get_or_insert_default().push(volumes::block_device(device));
        }
        let volumes = Volumes { options: self.options, task };
        let binds = volumes.binds(&config.volumes, config.host.volume_driver.is_some());
        let mut binds = binds.map_err(|why| self.refuse("volumes", why))?;
        let plain = task.mounts.iter().filter(|mount| mount.selinux_label.is_none());
        let mut mounts: Vec<_> = plain.chain(&plugin_dir).map(volumes::bind).collect();
        binds.extend(task.mounts.iter().filter_map(volumes::relabelled));
        for mount in config.mounts.drain(..) {
            mounts.push(volumes.mount(mount).map_err(|why| self.refuse("mount", why))?);
        }
        let target = |bind: &String| bind.split(':').nth(1).map(String::from);
        binds.retain(|bind| mounts.iter().all(|mount| mount.target != target(bind)));
        for file in &files {
            let (relabelled, file) = (volumes::relabelled(file), volumes::bind(file));
            let mut taken =
                binds.iter().map(target).chain(mounts.iter().map(|mount| mount.target.clone()));
            if !taken.any(|target| target == file.target) {
                match relabelled {
                    Some(bind) => binds.push(bind),
                    None => mounts.push(file),
                }
            }
        }
        (config.host.binds, config.host.mounts) = (Some(binds), Some(mounts));
        Ok(())
    }
}
