//! Hands out host ports.
//!
//! Invariant: a port has one owner at most on an address, whichever names that has. It also has one
//! at most on a host network, since a task may listen on every address; a pool is the exception.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use serde_json::{Value, json};
use smol_str::SmolStr;
use waggon_model::job::{Group, Port};
use waggon_model::{Alloc, Binding, Held, HostAddress, NodeInfo, Rejection, TaskName};

use crate::operand::Operand;
use crate::resource::Resource;
use crate::sorted::Sorted;

/// Returns every port of a group, with its task if it is in that task's `resources`.
pub fn ports_of(group: &Group) -> impl Iterator<Item = (Option<&TaskName>, &Port)> {
    let of_tasks = group.tasks.iter().flat_map(|task| {
        let ports = task.resources.networks.iter().flat_map(|network| network.ports());
        ports.map(|port| (Some(&task.name), port))
    });
    group.ports().map(|port| (None, port)).chain(of_tasks)
}

/// The ports that are held. A port is listed twice while it is being handed over.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ports {
    held: Arc<Sorted<HeldPort>>,
    /// Those of `held` that do not count, because an heir is being tried in their place.
    leaving: Sorted<HeldPort>,
}

/// A number, its address, and the host network that gave that.
type HeldPort = (u16, IpAddr, SmolStr);

fn own_ports(held: &Held) -> impl Iterator<Item = HeldPort> {
    let own = held.ports.iter().filter(|port| !port.shared);
    own.map(|port| (port.host_port, port.host_ip, port.network.clone()))
}

fn with_number(ports: &Sorted<HeldPort>, port: u16) -> impl Iterator<Item = &HeldPort> {
    ports.after(move |held| held.0 < port).take_while(move |held| held.0 == port)
}

/// Says whether a task on this address could collide with one that holds that port.
fn collides(address: &HostAddress, (_, ip, network): &HeldPort) -> bool {
    address.may_collide_with(*ip, network)
}

impl Resource for Ports {
    /// Static ports come first, so that no dynamic port takes the number of one.
    type Ask<'a> = Vec<PortAsk<'a>>;

    fn ask(group: &Group) -> Self::Ask<'_> {
        let written = ports_of(group).map(|(task, port)| PortAsk {
            task,
            port: Cow::Borrowed(port),
            network: Operand::new(&port.host_network),
        });
        let of_sidecars = group.sidecar_ports().into_iter().map(|port| PortAsk {
            task: None,
            port: Cow::Owned(port),
            network: Operand::new(waggon_model::DEFAULT_HOST_NETWORK),
        });
        let mut asks: Vec<_> = written.chain(of_sidecars).collect();
        asks.sort_by_key(|ask| ask.port.fixed().is_none());
        asks
    }

    fn key(group: &Group) -> Value {
        let ports: Vec<_> = ports_of(group).map(|(_, port)| port).collect();
        json!([ports, group.sidecar_ports().len()])
    }

    fn fit(
        &self,
        asks: &Self::Ask<'_>,
        node: &NodeInfo,
        luck: u64,
        held: &mut Held,
    ) -> Result<(), Rejection> {
        held.ports.reserve_exact(asks.len());
        let mut binder = Binder { node, taken: self, own: Sorted::default(), luck };
        for ask in asks {
            held.ports.last().into_iter().for_each(|earlier| binder.note(earlier));
            held.ports.push(binder.bind(ask)?);
        }
        Ok(())
    }

    fn explain(&self, asks: &Self::Ask<'_>, node: &NodeInfo, reasons: &mut Vec<Rejection>) {
        // A missing network is a reason of its own, which the scheduler's feasibility check gives.
        let has_network =
            |ask: &&PortAsk<'_>| node.networks.addresses_of(&ask.network_on(node)).next().is_some();
        let mut binder = Binder { node, taken: self, own: Sorted::default(), luck: 0 };
        // To find that a network has no dynamic port left takes a search of its whole range.
        let mut used_up = BTreeSet::new();
        for ask in asks.iter().filter(has_network) {
            let dynamic = ask.port.fixed().is_none().then(|| ask.network_on(node));
            if dynamic.as_ref().is_some_and(|network| used_up.contains(network)) {
                reasons.push(Rejection::NoDynamicPort { label: ask.port.label.as_str().into() });
                continue;
            }
            match binder.bind(ask) {
                Ok(binding) => binder.note(&binding),
                Err(reason) => {
                    used_up.extend(dynamic);
                    reasons.push(reason);
                }
            }
        }
    }

    fn admits(&self, node: &NodeInfo, held: &Held) -> bool {
        let networks = &node.networks;
        own_ports(held).all(|(port, ip, _)| {
            networks.addresses.iter().any(|address| address.ip == ip)
                && !networks.is_reserved(ip, port)
                && self.holders_of(port).all(|(_, holder, _)| *holder != ip)
        })
    }

    fn hold(&mut self, alloc: &Alloc) {
        own_ports(&alloc.held).for_each(|port| Arc::make_mut(&mut self.held).insert(port));
    }

    fn release(&mut self, alloc: &Alloc) {
        own_ports(&alloc.held).for_each(|port| Arc::make_mut(&mut self.held).remove(&port));
    }
}

impl Ports {
    pub(crate) fn count(&self) -> usize {
        self.held.len()
    }

    /// Gives the ports as they would be without these holders, and copies no other port.
    pub(crate) fn beside_heir<'a>(&self, holders: impl Iterator<Item = &'a Alloc>) -> Self {
        let mut rest = self.clone();
        holders.flat_map(|alloc| own_ports(&alloc.held)).for_each(|port| rest.leaving.insert(port));
        rest
    }

    /// Returns each address on which a port is held, with the host network that gave it.
    fn holders_of(&self, port: u16) -> impl Iterator<Item = &HeldPort> {
        let mut leaving = with_number(&self.leaving, port).peekable();
        with_number(&self.held, port).filter(move |held| leaving.next_if_eq(held).is_none())
    }

    /// Says whether a task that is given this port could collide with one that holds it.
    fn contests(&self, address: &HostAddress, port: u16) -> bool {
        self.holders_of(port).any(|held| collides(address, held))
    }

    /// Says whether each port is on an address of its host network, and could collide with no other.
    pub(crate) fn admits_on_networks(&self, node: &NodeInfo, held: &Held) -> bool {
        let is_free = |port: &Binding| {
            node.networks.addresses_of(&port.network).any(|address| {
                address.ip == port.host_ip
                    && (port.shared || !self.contests(address, port.host_port))
            })
        };
        held.ports.iter().all(is_free)
    }
}

/// One port that an allocation asks for.
pub(crate) struct PortAsk<'a> {
    task: Option<&'a TaskName>,
    port: Cow<'a, Port>,
    network: Operand<'a>,
}

impl PortAsk<'_> {
    fn network_on<'a>(&'a self, node: &'a NodeInfo) -> Cow<'a, str> {
        self.network.on(node).unwrap_or(self.network.text().into())
    }
}

/// Chooses the ports of one allocation on one node.
struct Binder<'a> {
    node: &'a NodeInfo,
    taken: &'a Ports,
    /// The allocation's earlier ports.
    own: Sorted<HeldPort>,
    /// Where in the range the search for the next dynamic port starts.
    luck: u64,
}

impl Binder<'_> {
    fn note(&mut self, binding: &Binding) {
        self.own.insert((binding.host_port, binding.host_ip, binding.network.clone()));
    }

    fn bind(&mut self, ask: &PortAsk<'_>) -> Result<Binding, Rejection> {
        let Self { node, taken, own, luck } = &*self;
        let (port, network) = (&*ask.port, ask.network_on(node));
        let range = &node.networks.dynamic_ports;
        let may_take = |address: &HostAddress, number| {
            !node.networks.is_reserved(address.ip, number)
                && !taken.contests(address, number)
                && !with_number(own, number).any(|held| collides(address, held))
        };
        // Such a number is safe even between tasks of two networks that listen on every address.
        let is_unused = |number| {
            taken.holders_of(number).chain(with_number(own, number)).next().is_none()
                && !node
                    .networks
                    .addresses
                    .iter()
                    .any(|address| address.rule.reserved_ports.contains(number))
        };
        let number_on = |address: &HostAddress| match port.fixed() {
            Some(number) if port.ignore_collision => {
                (!node.networks.is_reserved(address.ip, number)).then_some(number)
            }
            Some(number) => may_take(address, number).then_some(number),
            None => {
                let first = range.clone().nth(*luck as usize % range.len().max(1))?;
                let numbers = (first..=*range.end()).chain(*range.start()..first);
                let mut free = numbers.filter(|number| may_take(address, *number)).peekable();
                let any = *free.peek()?;
                Some(free.find(|number| is_unused(*number)).unwrap_or(any))
            }
        };
        let found = node
            .networks
            .port_addresses(&network)
            .find_map(|address| Some((address.ip, number_on(address)?)));
        if let Some((_, number)) = found.filter(|_| port.fixed().is_none()) {
            // The numbers that this search passed are of no use to the next.
            self.luck = u64::from(number - range.start()) + 1;
        }
        let label = port.label.as_str().into();
        match (found, port.fixed()) {
            (Some((host_ip, host_port)), fixed) => Ok(Binding {
                label,
                network: network.into(),
                host_ip,
                host_port,
                to: port.mapped_to(),
                task: ask.task.cloned(),
                shared: port.ignore_collision && fixed.is_some(),
                origin: None,
            }),
            (None, Some(port)) => Err(Rejection::PortTaken { label, port }),
            (None, None) => Err(Rejection::NoDynamicPort { label }),
        }
    }
}
