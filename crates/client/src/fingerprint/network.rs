//! The node's host networks: what its rules find on its interfaces, now and after each change.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use waggon_model::{DEFAULT_HOST_NETWORK, Link, NetworkRule, NodeInfo, NodeNetworks, is_routable};
use waggon_network::Interface;

use crate::Config;
use crate::node::Node;

const MAIN_ADDRESS: &str = "unique.network.ip-address";
const HAS_ROUTE: &str = "the interface with the default route";
const HAD_ROUTE: &str = "the interface that last had the default route";
const RETRY: Duration = Duration::from_secs(2);

/// The addresses that work on this node can use.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct OwnAddresses {
    pub main: Option<IpAddr>,
    /// Also those that no rule finds any more, since what runs on them is still reached there.
    pub all: BTreeSet<IpAddr>,
}

impl OwnAddresses {
    /// Loopback never goes away, so it counts only while a rule finds it.
    pub(crate) fn of(info: &NodeInfo, interfaces: &[Interface]) -> Self {
        let up = interfaces.iter().filter(|it| it.is_up).flat_map(|it| &it.addresses);
        let on_links = up.map(|net| net.addr()).filter(|ip| !ip.is_loopback() && is_routable(ip));
        let offered = info.networks.addresses.iter().map(|address| address.ip);
        Self { main: info.main_address(), all: on_links.chain(offered).collect() }
    }

    /// The addresses of an allocation's ports that the node lacks.
    pub(crate) fn missing(&self, alloc: &waggon_model::Alloc) -> BTreeSet<IpAddr> {
        let held = alloc.held.ports.iter().map(|port| port.host_ip);
        held.filter(|ip| !self.all.contains(ip)).collect()
    }
}

/// The rule for `default`, where no `host_network` block has that name. `before` is its last one.
fn default_rule(
    config: &Config,
    interfaces: &[Interface],
    before: Option<&NetworkRule>,
) -> NetworkRule {
    // A link loses its routes with its lease. Work must not move to loopback or a bridge meanwhile.
    let had_route = before.filter(|rule| [HAS_ROUTE, HAD_ROUTE].contains(&rule.origin.as_str()));
    let had_route = had_route.and_then(|rule| {
        interfaces.iter().find(|it| rule.interface.as_deref() == Some(it.name.as_str()))
    });
    let usable = interfaces
        .iter()
        .filter(|it| it.is_up && it.addresses.iter().any(|net| is_routable(&net.addr())));
    let (interface, origin) =
        match (&config.network_interface, usable.min_by_key(|it| (!it.is_default, it.is_loopback)))
        {
            (Some(name), _) => (Some(name), config.origin_of("network_interface")),
            (None, Some(best)) if best.is_default => (Some(&best.name), HAS_ROUTE.into()),
            (None, _) if had_route.is_some() => (had_route.map(|it| &it.name), HAD_ROUTE.into()),
            (None, best) => (
                best.map(|it| &it.name),
                "the first usable interface, as none has a default route".into(),
            ),
        };
    NetworkRule {
        network: DEFAULT_HOST_NETWORK.into(),
        interface: interface.map(Into::into),
        origin,
        ..NetworkRule::default()
    }
}

/// What a client that starts now would find.
pub fn host_networks(config: &Config, interfaces: &[Interface]) -> NodeNetworks {
    find_networks(config, interfaces, &NodeNetworks::default())
}

/// The one place where a client's rules meet its interfaces.
fn find_networks(config: &Config, interfaces: &[Interface], before: &NodeNetworks) -> NodeNetworks {
    let link = |it: &Interface| Link {
        name: it.name.as_str().into(),
        mac: it.mac.as_str().into(),
        is_up: it.is_up,
        ips: it.addresses.iter().map(|net| net.addr()).collect(),
    };
    let is_written = config.host_networks.iter().any(|rule| rule.network == DEFAULT_HOST_NETWORK);
    let matched = before.addresses.iter().map(|it| &it.rule);
    let mut earlier = matched.chain(before.unmatched.iter().map(|it| &it.rule));
    let earlier = earlier.find(|rule| rule.network == DEFAULT_HOST_NETWORK);
    let implicit = (!is_written).then(|| default_rule(config, interfaces, earlier));
    let rules: Vec<_> = implicit.into_iter().chain(config.host_networks.iter().cloned()).collect();
    let mut networks = NodeNetworks {
        reserved_ports: config.reserved_ports.clone(),
        dynamic_ports: config.dynamic_ports.clone(),
        ..NodeNetworks::default()
    };
    networks.resolve(&rules, &interfaces.iter().map(link).collect::<Vec<_>>(), config.prefer_ipv6);
    networks
}

pub(super) fn set_networks(info: &mut NodeInfo, config: &Config, interfaces: &[Interface]) {
    let found = find_networks(config, interfaces, &info.networks);
    for unmatched in found.unmatched.iter().filter(|it| !info.networks.unmatched.contains(it)) {
        let NetworkRule { network, origin, .. } = &unmatched.rule;
        tracing::warn!("the host network {network:?} ({origin}) is not offered: {unmatched}");
    }
    info.attributes.remove(MAIN_ADDRESS);
    let main = found.addresses_of(DEFAULT_HOST_NETWORK).next();
    info.attributes
        .extend(main.map(|address| (MAIN_ADDRESS.into(), address.ip.to_string().into())));
    info.networks = NodeNetworks { modes: std::mem::take(&mut info.networks.modes), ..found };
}

pub(crate) async fn follow_interfaces(node: Arc<Node>) {
    loop {
        if let Err(error) = follow(&node).await {
            tracing::warn!("cannot follow the network interfaces: {error}");
        }
        tokio::time::sleep(RETRY).await;
    }
}

async fn follow(node: &Node) -> std::io::Result<()> {
    // The first look catches what changed before the subscription.
    let mut changes = futures::stream::iter([()]).chain(waggon_network::changes()?).boxed();
    while changes.next().await.is_some() {
        let interfaces = waggon_network::interfaces().await?;
        node.change_info(|info| set_networks(info, &node.config, &interfaces));
        let own = OwnAddresses::of(&node.info(), &interfaces);
        node.addresses.send_if_modified(|last| std::mem::replace(last, own) != *last);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(change: impl Fn(&mut Config)) -> String {
        let interface = |name: &str, addresses: &[&str]| Interface {
            name: name.into(),
            is_up: true,
            is_default: name == "eth1",
            addresses: addresses.iter().map(|address| address.parse().unwrap()).collect(),
            ..Interface::default()
        };
        let interfaces = [
            interface("eth0", &["10.0.0.1/24"]),
            interface("eth1", &["fe80::1/64", "fd00::2/64", "10.0.1.2/24"]),
        ];
        let mut config = Config::new("/data".as_ref());
        change(&mut config);
        let found = host_networks(&config, &interfaces);
        found
            .addresses_of(DEFAULT_HOST_NETWORK)
            .map(|it| it.ip.to_string())
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[test]
    fn the_default_network_waits_for_a_link_that_has_lost_its_lease() {
        let interface = |name: &str, address: &str, is_default| Interface {
            name: name.into(),
            is_up: true,
            is_default,
            addresses: address.parse().into_iter().collect(),
            ..Interface::default()
        };
        let config = Config::new("/data".as_ref());
        let mut info = NodeInfo::bare(waggon_model::NodeId::MIN, "node");
        for lease in ["10.0.0.1/24", "", "", "10.0.0.2/24"] {
            let interfaces = [
                interface("lo", "127.0.0.1/8", false),
                interface("docker0", "172.17.0.1/16", false),
                interface("eth0", lease, !lease.is_empty()),
            ];
            set_networks(&mut info, &config, &interfaces);
            let own = OwnAddresses::of(&info, &interfaces);
            assert_eq!(own.main, interfaces[2].addresses.first().map(|net| net.addr()));
            assert_eq!(own.all, own.main.into_iter().chain([[172, 17, 0, 1].into()]).collect());
        }
    }

    #[test]
    fn the_default_route_decides_unless_the_config_does() {
        assert_eq!(chosen(|_| ()), "10.0.1.2 fd00::2");
        assert_eq!(chosen(|it| it.prefer_ipv6 = true), "fd00::2 10.0.1.2");
        assert_eq!(chosen(|it| it.network_interface = Some("eth0".into())), "10.0.0.1");
        let rule = NetworkRule {
            network: DEFAULT_HOST_NETWORK.into(),
            cidr: "fd00::/8".parse().ok(),
            ..NetworkRule::default()
        };
        assert_eq!(chosen(|it| it.host_networks = vec![rule.clone()]), "fd00::2");
    }
}
