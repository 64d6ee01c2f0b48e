//! Decides which name servers a task with a root of its own asks.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use waggon_drivers::Dns;
use waggon_model::job::Network;
use waggon_network::Attachment;

const HOSTS_OWN: &str = "/etc/resolv.conf";
/// The servers that systemd's resolver on the loopback address itself asks.
const BEHIND_SYSTEMD: &str = "/run/systemd/resolve/resolv.conf";

/// `block` is the group's `network`, resolved. With `None`, a task has what its driver gives it.
pub(crate) fn resolver(
    block: Option<&Network>,
    network: Option<&Attachment>,
    has_listener: bool,
) -> Option<Dns> {
    let written = block.and_then(|block| block.dns.clone());
    if written.is_none() && network.is_none() {
        return None;
    }
    let mut dns = host_resolver(network.is_some());
    if has_listener {
        put_listener_first(&mut dns);
    }
    if let Some(network) = network {
        dns.overlay(&Dns {
            servers: network.name_servers.clone(),
            searches: network.search_domains.clone(),
            options: network.resolver_options.clone(),
        });
    }
    if let Some(written) = written {
        let (servers, searches, options) = (written.servers, written.searches, written.options);
        dns.overlay(&Dns { servers, searches, options });
    }
    Some(dns)
}

/// For a container whose network its engine makes.
pub(crate) fn with_listener() -> Vec<String> {
    let mut dns = host_resolver(true);
    put_listener_first(&mut dns);
    dns.servers
}

/// The others stay, for when the agent is down.
fn put_listener_first(dns: &mut Dns) {
    dns.servers.insert(0, Dns::AGENT.to_string());
    dns.options.retain(|option| option != "rotate");
}

/// Where the agent sends a task's other names. With no server named, resolvers ask the host itself.
pub(crate) fn upstream() -> Vec<SocketAddr> {
    let named = Dns::parse(&fs::read_to_string(HOSTS_OWN).unwrap_or_default()).servers;
    let mut servers: Vec<IpAddr> = named.iter().filter_map(|server| server.parse().ok()).collect();
    if servers.is_empty() {
        servers.push(Ipv4Addr::LOCALHOST.into());
    }
    servers.into_iter().map(|ip| SocketAddr::new(ip, crate::dns::PORT)).collect()
}

/// From another namespace, a server on the host's loopback address is out of reach.
fn host_resolver(is_isolated: bool) -> Dns {
    let read = |path| {
        let mut dns = Dns::parse(&fs::read_to_string(path).unwrap_or_default());
        let is_local = |server: &String| server.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        dns.servers.retain(|server| !(is_isolated && is_local(server)));
        dns
    };
    let own = read(HOSTS_OWN);
    if own.servers.is_empty() { Dns { servers: read(BEHIND_SYSTEMD).servers, ..own } } else { own }
}
