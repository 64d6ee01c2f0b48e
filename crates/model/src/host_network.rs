//! The addresses that a node really has. Configured is not found.
//!
//! The scheduler, the API and the CLI all read this one result.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::PortSet;

/// The host network of a port that names none.
pub const DEFAULT_HOST_NETWORK: &str = "default";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeNetworks {
    /// In order of preference. One IP appears once for each network that names it.
    pub addresses: Vec<HostAddress>,
    /// Reserved on every address.
    pub reserved_ports: PortSet,
    pub dynamic_ports: RangeInclusive<u16>,
    /// The network modes that the node offers besides `host`, such as `bridge` or `cni/NAME`.
    pub modes: BTreeSet<SmolStr>,
}

impl Default for NodeNetworks {
    fn default() -> Self {
        Self {
            addresses: Vec::new(),
            reserved_ports: PortSet::default(),
            dynamic_ports: 20000..=32000,
            modes: BTreeSet::new(),
        }
    }
}

/// An address that was found on an interface, under the name of one host network.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostAddress {
    pub network: SmolStr,
    pub ip: IpAddr,
    pub interface: SmolStr,
    #[serde(default)]
    pub mac: SmolStr,
    /// Reserved by this network's rule.
    #[serde(default)]
    pub reserved_ports: PortSet,
}

impl NodeNetworks {
    pub fn addresses_of<'a>(&'a self, network: &'a str) -> impl Iterator<Item = &'a HostAddress> {
        self.addresses.iter().filter(move |address| address.network == network)
    }

    /// Ports belong to an address, so one that any of its names reserves is reserved for all.
    pub fn is_reserved(&self, ip: IpAddr, port: u16) -> bool {
        self.reserved_ports.contains(port)
            || self.addresses.iter().any(|it| it.ip == ip && it.reserved_ports.contains(port))
    }
}
