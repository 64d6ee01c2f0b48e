//! How a task finds names: its `resolv.conf` and its `hosts`.
//!
//! Promise: both files lie beside the task's directory, where no task can swap them for a link.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::{Mount, Propagation, TaskSpec};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dns {
    pub servers: Vec<String>,
    pub searches: Vec<String>,
    pub options: Vec<String>,
}

/// What a driver makes a task's `resolv.conf` from, once it knows which network the task is in.
#[derive(Clone, Debug, Default)]
pub struct Resolvers {
    /// The host's own settings.
    pub host: Dns,
    /// The host's servers that can be reached from another network.
    pub reachable: Vec<String>,
    /// What the CNI plugins of the group's network gave.
    pub of_plugins: Dns,
    /// The group's `dns` block.
    pub written: Dns,
    /// Where the agent answers this task on the host's network.
    pub on_host: Option<Ipv4Addr>,
    /// Whether the agent answers at [`Dns::AGENT`] in the group's network.
    pub in_group: bool,
    /// Whether it will answer there in a network that an engine makes.
    pub in_container: bool,
}

impl Resolvers {
    /// For a task in a network that is not the host's. Nothing stands beside the agent's server,
    /// because musl asks all servers at once, and believes the first that denies a name.
    pub(crate) fn isolated(&self, server: Option<Ipv4Addr>) -> Dns {
        let servers = server.map_or(self.reachable.clone(), |server| vec![server.to_string()]);
        Dns { servers, ..self.host.clone() }
    }

    pub(crate) fn in_group(&self) -> Dns {
        let mut dns = self.isolated(self.in_group.then_some(Dns::AGENT));
        dns.overlay(&self.of_plugins);
        dns.overlay(&self.written);
        dns
    }

    /// `None` if the host's own file will do.
    pub(crate) fn on_host(&self) -> Option<Dns> {
        let mut dns = self.host.clone();
        dns.servers = self.on_host.map_or(dns.servers, |server| vec![server.to_string()]);
        dns.overlay(&self.written);
        Some(dns).filter(|dns| *dns != self.host)
    }
}

impl Dns {
    /// Where the agent answers, inside a task's network. Docker has 127.0.0.11, and systemd .53.
    pub const AGENT: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 153);

    pub fn parse(resolv_conf: &str) -> Self {
        let mut dns = Self::default();
        for line in resolv_conf.lines() {
            let mut words = line.split_whitespace().map(String::from);
            match words.next().as_deref() {
                Some("nameserver") => dns.servers.extend(words.next()),
                Some("search" | "domain") => dns.searches = words.collect(),
                Some("options") => dns.options.extend(words),
                _ => {}
            }
        }
        dns
    }

    /// Each list that `other` has replaces this one's.
    pub fn overlay(&mut self, other: &Self) {
        let Self { servers, searches, options } = self;
        let pairs =
            [(servers, &other.servers), (searches, &other.searches), (options, &other.options)];
        for (own, theirs) in pairs.into_iter().filter(|(_, theirs)| !theirs.is_empty()) {
            own.clone_from(theirs);
        }
    }

    pub(crate) fn resolv_conf(&self) -> String {
        let words = |list: &[String]| list.join(" ").replace(char::is_control, " ");
        let mut text = String::new();
        for server in words(&self.servers).split_whitespace() {
            let _ = writeln!(text, "nameserver {server}");
        }
        for (keyword, list) in [("search", &self.searches), ("options", &self.options)] {
            if !list.is_empty() {
                let _ = writeln!(text, "{keyword} {}", words(list));
            }
        }
        text
    }

    pub(crate) fn mount(&self, task: &TaskSpec) -> io::Result<Mount> {
        provide(task, RESOLV_CONF, &self.resolv_conf())
    }
}

pub(crate) const RESOLV_CONF: &str = "resolv.conf";

/// `extra` holds pairs of name and address.
pub(crate) fn hosts(
    task: &TaskSpec,
    hostname: &str,
    extra: &[(&str, IpAddr)],
) -> io::Result<Mount> {
    let mut text = "127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n".to_owned();
    let address = task.network.as_ref().and_then(|network| network.address);
    let address = address.unwrap_or(IpAddr::from([127, 0, 1, 1]));
    for (name, address) in [(hostname, address)].iter().chain(extra) {
        text.push_str(&format!("{address} {name}").replace(char::is_control, " "));
        text.push('\n');
    }
    provide(task, "hosts", &text)
}

fn provide(task: &TaskSpec, name: &str, text: &str) -> io::Result<Mount> {
    let mount = mount_of(task, &task.names.task, name);
    // A new file, because one that another container has open could not be leased.
    let _ = fs::remove_file(&mount.host_path);
    fs::write(&mount.host_path, text)?;
    fs::set_permissions(&mount.host_path, fs::Permissions::from_mode(0o644))?;
    Ok(mount)
}

/// The file `name` of `owner`, which is `task` or another task of its allocation.
pub(crate) fn mount_of(task: &TaskSpec, owner: &str, name: &str) -> Mount {
    Mount {
        host_path: task.task_dir.with_file_name(format!(".{}.{name}", owner.replace('/', "_"))),
        task_path: format!("/etc/{name}").into(),
        read_only: false,
        propagation: Propagation::Private,
        selinux_label: Path::new("/sys/fs/selinux/enforce").exists().then(|| "z".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jobs_lists_replace_the_hosts_one_by_one_and_add_no_line() {
        let mut dns =
            Dns::parse("# note\r\nnameserver 10.0.0.2\r\nsearch a b\r\noptions ndots:2\r\n");
        dns.overlay(&Dns { searches: vec!["c\nnameserver".into()], ..Dns::default() });
        assert_eq!(
            dns.resolv_conf(),
            "nameserver 10.0.0.2\nsearch c nameserver\noptions ndots:2\n"
        );
    }
}
