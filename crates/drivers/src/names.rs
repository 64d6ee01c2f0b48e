//! How a task finds names: its `resolv.conf` and its `hosts`.
//!
//! Promise: both files lie beside the task's directory, where no task can swap them for a link.

use std::fmt::Write;
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::{fs, io};

use crate::{Mount, Propagation, TaskSpec};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Dns {
    pub servers: Vec<String>,
    pub searches: Vec<String>,
    pub options: Vec<String>,
}

impl Dns {
    /// Where the agent answers, inside a task's network. Docker has 127.0.0.11, and systemd .53.
    pub const AGENT: std::net::Ipv4Addr = std::net::Ipv4Addr::new(127, 0, 0, 153);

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

    fn resolv_conf(&self) -> String {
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
        provide(task, "resolv.conf", &self.resolv_conf())
    }
}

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
    let host_path = task.task_dir.with_file_name(format!(".{}.{name}", task.names.task));
    fs::write(&host_path, text)?;
    fs::set_permissions(&host_path, fs::Permissions::from_mode(0o644))?;
    let task_path = format!("/etc/{name}").into();
    Ok(Mount {
        host_path,
        task_path,
        read_only: false,
        propagation: Propagation::Private,
        selinux_label: None,
    })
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
