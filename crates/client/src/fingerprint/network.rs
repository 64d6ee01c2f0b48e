//! Chooses the addresses of the `default` host network.

use waggon_model::{DEFAULT_HOST_NETWORK, HostAddress, NodeNetworks, PortSet};
use waggon_network::Interface;

use crate::{Config, StartError};

pub(super) fn default_network(
    config: &Config,
    interfaces: &[Interface],
) -> Result<NodeNetworks, StartError> {
    let chosen = match &config.network_interface {
        Some(name) => Some(interfaces.iter().find(|it| it.name == *name).ok_or_else(|| {
            let present: Vec<_> = interfaces.iter().map(|it| it.name.as_str()).collect();
            StartError::NoSuchInterface { name: name.clone(), present: present.join(", ") }
        })?),
        None => {
            let usable = interfaces.iter().filter(|it| it.is_up && it.routable_ips().count() > 0);
            usable.min_by_key(|it| (!it.is_default, it.is_loopback))
        }
    };
    let mut addresses = Vec::new();
    if let Some(interface) = chosen {
        addresses.extend(interface.routable_ips().map(|ip| HostAddress {
            network: DEFAULT_HOST_NETWORK.into(),
            ip,
            interface: interface.name.as_str().into(),
            mac: interface.mac.as_str().into(),
            reserved_ports: PortSet::default(),
        }));
    }
    addresses.sort_by_key(|address| address.ip.is_ipv6() != config.prefer_ipv6);
    Ok(NodeNetworks {
        addresses,
        reserved_ports: config.reserved_ports.clone(),
        dynamic_ports: config.dynamic_ports.clone(),
        ..NodeNetworks::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(change: impl Fn(&mut Config)) -> Result<String, String> {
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
        let found = default_network(&config, &interfaces).map_err(|error| error.to_string())?;
        Ok(found.addresses.iter().map(|it| it.ip.to_string()).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn the_default_route_decides_unless_the_config_does() {
        assert_eq!(chosen(|_| ()).unwrap(), "10.0.1.2 fd00::2");
        assert_eq!(chosen(|it| it.prefer_ipv6 = true).unwrap(), "fd00::2 10.0.1.2");
        assert_eq!(chosen(|it| it.network_interface = Some("eth0".into())).unwrap(), "10.0.0.1");
        assert_eq!(
            chosen(|it| it.network_interface = Some("eth9".into())).unwrap_err(),
            "network_interface is \"eth9\", but this host has only eth0, eth1"
        );
    }
}
