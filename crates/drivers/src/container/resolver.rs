//! Which name servers a container asks.
//!
//! A network that the engine makes exists only once the container runs, so the agent cannot listen
//! there ahead of it. Every resolver opens `resolv.conf` before its first lookup, so the agent holds
//! a lease on that file until it listens.
//!
//! Promise: a container whose only server is the agent's gets the host's if the agent cannot listen.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use super::Flavor;
use super::request::Site;
use super::task::TaskConfig;
use crate::names::{self, RESOLV_CONF};
use crate::{Dns, Mount, Resolvers, TaskSpec, sys};

/// On a named network, Docker serves the other containers' names here.
const DOCKERS_SERVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 11);
/// These bring a network stack of their own, from which the namespace's loopback is out of reach.
const SANDBOXES: [&str; 6] = ["runsc", "gvisor", "kata", "krun", "firecracker", "wasm"];

pub(super) enum Resolver {
    /// The engine writes the file, from these settings.
    Engines(Dns),
    File(Dns),
    /// The file of the task whose network it joins.
    Shared(Mount),
    /// A file whose server is not there yet. `otherwise` replaces it if that never comes.
    Leased {
        file: Dns,
        otherwise: Dns,
        engines: Dns,
    },
}

impl Site<'_> {
    pub(super) fn resolver(&self, config: &TaskConfig, task: &TaskSpec) -> Resolver {
        let runtime = config.host.runtime.as_deref().unwrap_or(&self.default_runtime);
        let mut offered = task.resolvers.clone();
        if SANDBOXES.iter().any(|sandbox| runtime.contains(sandbox)) {
            offered = Resolvers { on_host: None, in_group: false, in_container: false, ..offered };
        }
        let mut named = Dns { servers: self.options.dns_servers.clone(), ..Dns::default() };
        named.overlay(&offered.written);
        named.overlay(&config.dns);
        let with_named = |mut dns: Dns| {
            dns.overlay(&named);
            dns
        };
        let mode = config.host.network_mode.as_deref();
        if mode.is_none() && task.network.is_some() {
            return Resolver::File(with_named(offered.in_group()));
        }
        let mode = mode.unwrap_or("default");
        let shared = mode.strip_prefix("task:").map(|it| names::mount_of(task, it, RESOLV_CONF));
        let is_joined = ["task:", "container:", "ns:"].iter().any(|it| mode.starts_with(it));
        match shared.filter(|file| file.host_path.exists()) {
            Some(file) if named.servers.is_empty() && config.dns == Dns::default() => {
                Resolver::Shared(file)
            }
            _ if is_joined && named == Dns::default() => Resolver::Engines(named),
            _ if is_joined => Resolver::File(with_named(offered.isolated(None))),
            _ if mode == "host" => {
                let servers = offered.on_host.iter().map(Ipv4Addr::to_string).collect();
                Resolver::Engines(with_named(Dns { servers, ..Dns::default() }))
            }
            _ if mode == "none" || !named.servers.is_empty() || !offered.in_container => {
                Resolver::Engines(named)
            }
            _ if self.options.flavor == Flavor::Docker
                && !["default", "bridge"].contains(&mode) =>
            {
                let mut file = with_named(offered.isolated(Some(DOCKERS_SERVER)));
                // As in Docker's own file, a container's name comes before the search domains.
                if !named.options.iter().any(|option| option.starts_with("ndots:")) {
                    file.options.push("ndots:0".to_owned());
                }
                // Docker's server asks these in turn, from inside the network.
                let servers = [vec![Dns::AGENT.to_string()], offered.reachable].concat();
                Resolver::Leased {
                    otherwise: file.clone(),
                    file,
                    engines: Dns { servers, ..named },
                }
            }
            _ => Resolver::Leased {
                file: with_named(offered.isolated(Some(Dns::AGENT))),
                otherwise: with_named(offered.isolated(None)),
                engines: Dns::default(),
            },
        }
    }
}

/// Holds back a container's lookups until it is dropped, or for the kernel's `lease-break-time`.
pub(super) struct Lease {
    file: File,
    otherwise: Dns,
}

impl Lease {
    pub(super) fn take(task: &TaskSpec, otherwise: Dns) -> io::Result<Self> {
        let path = names::mount_of(task, &task.names.task, RESOLV_CONF).host_path;
        let file = File::options().write(true).open(&path)?;
        if let Err(error) = sys::lease(file.as_fd()) {
            tracing::warn!("cannot lease {}, so a first lookup may fail: {error}", path.display());
        }
        Ok(Self { file, otherwise })
    }

    /// Ends the lease on a file that does not rely on the agent.
    pub(super) fn give_up(self) -> io::Result<()> {
        self.file.set_len(0)?;
        self.file.write_all_at(self.otherwise.resolv_conf().as_bytes(), 0)
    }
}
