//! The node's host networks: what its rules find on its interfaces, now and after each change.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use waggon_model::{DEFAULT_HOST_NETWORK, Link, NetworkRule, NodeInfo, NodeNetworks, is_routable};
use waggon_network::Interface;

use crate::Config;
use crate::node::Node;

const MAIN_ADDRESS: &str = "unique.network.ip-address";
const RETRY: Duration = Duration::from_secs(2);

/// The rule for `default`, where no `host_network` block has that name.
fn default_rule(config: &Config, interfaces: &[Interface]) -> NetworkRule {
    let usable = interfaces
        .iter()
        .filter(|it| it.is_up && it.addresses.iter().any(|net| is_routable(&net.addr())));
    let (interface, origin) =
        match (&config.network_interface, usable.min_by_key(|it| (!it.is_default, it.is_loopback)))
        {
            (Some(name), _) => (Some(name), config.origin_of("network_interface")),
            (None, Some(best)) if best.is_default => {
                (Some(&best.name), "the interface with the default route".into())
            }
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

/// The one place where a client's rules meet its interfaces.
pub fn host_networks(config: &Config, interfaces: &[Interface]) -> NodeNetworks {
    let link = |it: &Interface| Link {
        name: it.name.as_str().into(),
        mac: it.mac.as_str().into(),
        is_up: it.is_up,
        ips: it.addresses.iter().map(|net| net.addr()).collect(),
    };
    let is_written = config.host_networks.iter().any(|rule| rule.network == DEFAULT_HOST_NETWORK);
    let implicit = (!is_written).then(|| default_rule(config, interfaces));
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
    let found = host_networks(config, interfaces);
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
