//! Follows the host to a new address while the agent runs.
//!
//! An agent's addresses are in its sockets, in gossip, in Raft and in Consul, and a start sets them
//! all. So an agent whose address has been replaced starts anew, which no task notices.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::unix::process::CommandExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use waggon_cluster::Link;
use waggon_network::Interface;
use waggon_spec::agent::Addresses;

use super::Settings;

const RETRY: Duration = Duration::from_secs(2);

/// What the agent listens on and advertises.
fn in_use(at: &Addresses) -> BTreeSet<IpAddr> {
    let rpc = at.rpc.into_iter().flat_map(|(bind, rpc)| [bind, rpc.socket()]);
    let peer = at.peer.into_iter().flat_map(|(bind, peer)| [bind, peer.socket()]);
    let bound = [&at.http_bind, &at.dns_bind, &at.consul_bind].into_iter().flatten().copied();
    let all = bound.chain([at.http.socket()]).chain(rpc).chain(peer);
    all.map(|socket| socket.ip()).filter(|ip| !ip.is_unspecified()).collect()
}

fn holder(interfaces: &[Interface], ip: IpAddr) -> Option<&Interface> {
    interfaces.iter().find(|it| it.addresses.iter().any(|net| net.addr() == ip))
}

/// The agent's addresses, and the host as it was when they were chosen.
pub(super) struct Home {
    addresses: BTreeSet<IpAddr>,
    interfaces: Vec<Interface>,
}

impl Home {
    pub(super) fn of(settings: &Settings) -> Self {
        Self { addresses: in_use(&settings.addresses), interfaces: settings.interfaces.clone() }
    }

    /// An address is gone, or was chosen before the host had a lease and so a default route.
    fn is_outdated(&self, now: &[Interface]) -> bool {
        let has_route = |interfaces: &[Interface]| interfaces.iter().any(|it| it.is_default);
        let is_gone =
            |ip: &IpAddr| holder(&self.interfaces, *ip).is_some() && holder(now, *ip).is_none();
        self.addresses.iter().any(is_gone) || (!has_route(&self.interfaces) && has_route(now))
    }

    /// A bridge's address, which is all that is left between two leases, is no successor.
    fn is_succeeded_by(&self, chosen: &BTreeSet<IpAddr>, now: &[Interface]) -> bool {
        let was_home = |link: &Interface| {
            let homes = self.addresses.iter().filter_map(|ip| holder(&self.interfaces, *ip));
            homes.into_iter().any(|home| home.name == link.name)
        };
        let is_fit = |ip: &IpAddr| holder(now, *ip).is_none_or(|it| it.is_default || was_home(it));
        let new: Vec<_> = chosen.difference(&self.addresses).collect();
        !new.is_empty() && new.into_iter().all(is_fit)
    }
}

/// Calls `look` now and after each change of the interfaces, until it returns true.
async fn watch_interfaces(mut look: impl AsyncFnMut(Vec<Interface>) -> bool) {
    loop {
        let watched = async {
            let mut changes = futures::stream::iter([()]).chain(waggon_network::changes()?).boxed();
            while changes.next().await.is_some() {
                if look(waggon_network::interfaces().await?).await {
                    return Ok(true);
                }
            }
            std::io::Result::Ok(false)
        };
        match watched.await {
            Ok(true) => return,
            Ok(false) => {}
            Err(error) => tracing::warn!("cannot follow the agent's own addresses: {error}"),
        }
        tokio::time::sleep(RETRY).await;
    }
}

/// Returns when the configuration, which `load` reads again, gives the agent other addresses.
pub(super) async fn until_moved(home: Home, load: impl AsyncFn() -> Result<Settings>) {
    watch_interfaces(async |now| {
        if !home.is_outdated(&now) {
            return false;
        }
        match load().await.map(|settings| in_use(&settings.addresses)) {
            Ok(chosen) if home.is_succeeded_by(&chosen, &now) => {
                tracing::warn!(
                    "starting anew, as its addresses {:?} are now {chosen:?}",
                    home.addresses
                );
                return true;
            }
            Ok(_) => {}
            Err(error) => tracing::warn!("cannot choose the agent's addresses anew: {error:#}"),
        }
        false
    })
    .await;
}

/// Replaces the process with a new agent. It returns only if that fails.
pub(super) fn start_anew() -> std::io::Error {
    // After an upgrade of the package, the running program has no path.
    let path = std::env::current_exe().ok().filter(|path| path.exists());
    let mut arguments = std::env::args_os();
    super::umask::restore();
    std::process::Command::new(path.unwrap_or_else(|| "/proc/self/exe".into()))
        .arg0(arguments.next().unwrap_or_default())
        .args(arguments)
        .exec()
}

/// The address from which the kernel would reach a server. No packet is sent.
fn source_for(server: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(server).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// A connection from an address that is gone only falls silent. The servers must hear of the change
/// at once, so it is given up as soon as another address can reach them.
pub(super) async fn redial_from_new_address(link: Arc<Link>) {
    link.connected().await;
    let mut last = BTreeSet::new();
    watch_interfaces(async |now| {
        let servers = link.servers().into_iter().filter_map(|server| server.parse().ok());
        let sources: BTreeSet<_> = servers.filter_map(source_for).collect();
        if !sources.is_empty() {
            let earlier = std::mem::replace(&mut last, sources);
            if earlier.difference(&last).any(|ip| holder(&now, *ip).is_none()) {
                link.redial("this host's address has changed");
            }
        }
        false
    })
    .await;
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The host has a bridge, and a default route while it has a lease.
    fn moves(first_lease: &str, lease: &str, (from, to): (&str, &str)) -> bool {
        let interface = |name: &str, address: &str| Interface {
            name: name.into(),
            is_default: name == "eth0" && !address.is_empty(),
            addresses: format!("{address}/24").parse().into_iter().collect(),
            ..Interface::default()
        };
        let host = |lease| vec![interface("docker0", "172.17.0.1"), interface("eth0", lease)];
        let home =
            Home { addresses: [from.parse().unwrap()].into(), interfaces: host(first_lease) };
        home.is_outdated(&host(lease))
            && home.is_succeeded_by(&[to.parse().unwrap()].into(), &host(lease))
    }

    #[test]
    fn an_agent_moves_to_a_new_lease_and_never_to_a_bridge() {
        assert!(moves("10.0.0.1", "10.0.0.2", ("10.0.0.1", "10.0.0.2")));
        assert!(moves("", "10.0.0.2", ("172.17.0.1", "10.0.0.2")), "the first lease came late");
        assert!(!moves("10.0.0.1", "", ("10.0.0.1", "172.17.0.1")));
        assert!(!moves("10.0.0.1", "10.0.0.2", ("10.0.0.1", "10.0.0.1")), "it is written out");
        assert!(!moves("10.0.0.1", "10.0.0.2", ("203.0.113.1", "203.0.113.1")), "behind NAT");
    }
}
