//! What the allocations on one node hold.
//!
//! An allocation holds its resources until its client reports its end. An heir, which replaces or
//! preempts it, may take them early and starts only after it has exited, so the two are charged
//! whichever is more. A port is held on its address, and on its whole host network.

use std::net::IpAddr;

use smol_str::SmolStr;
use waggon_model::{Alloc, AllocId, Binding, Capacity, Held, HostAddress, NodeInfo};

/// The lists are sorted. A port or a core is listed twice while it is being handed over.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    holders: Vec<(AllocId, Capacity)>,
    /// Each heir, and one allocation that it awaits.
    handovers: Vec<(AllocId, AllocId)>,
    sum: Capacity,
    ports: Vec<HeldPort>,
    cores: Vec<u16>,
}

/// A number, its address, and the host network that gave that.
type HeldPort = (u16, IpAddr, SmolStr);

fn insert<T: Ord>(sorted: &mut Vec<T>, item: T) {
    sorted.insert(sorted.partition_point(|other| *other < item), item);
}

fn remove<T: Ord>(sorted: &mut Vec<T>, item: &T) {
    if let Ok(position) = sorted.binary_search(item) {
        sorted.remove(position);
    }
}

fn own_ports(held: &Held) -> impl Iterator<Item = HeldPort> {
    let own = held.ports.iter().filter(|port| !port.shared);
    own.map(|port| (port.host_port, port.host_ip, port.network.clone()))
}

impl Usage {
    pub fn is_empty(&self) -> bool {
        self.holders.is_empty()
    }

    pub fn add(&mut self, alloc: &Alloc) {
        let Err(position) = self.position(alloc.id) else { return };
        self.holders.insert(position, (alloc.id, alloc.held.capacity));
        self.sum = self.sum + alloc.held.capacity;
        alloc.awaits.iter().for_each(|awaited| insert(&mut self.handovers, (alloc.id, *awaited)));
        own_ports(&alloc.held).for_each(|port| insert(&mut self.ports, port));
        alloc.held.cores.values().flatten().for_each(|core| insert(&mut self.cores, *core));
    }

    pub fn remove(&mut self, alloc: &Alloc) {
        let Ok(position) = self.position(alloc.id) else { return };
        self.holders.remove(position);
        self.sum = self.sum - alloc.held.capacity;
        self.handovers.retain(|(heir, _)| *heir != alloc.id);
        own_ports(&alloc.held).for_each(|port| remove(&mut self.ports, &port));
        alloc.held.cores.values().flatten().for_each(|core| remove(&mut self.cores, core));
    }

    /// The usage that an heir of these allocations has to fit beside.
    pub fn without<'a>(&self, leaving: impl IntoIterator<Item = &'a Alloc>) -> Self {
        let mut rest = self.clone();
        leaving.into_iter().for_each(|alloc| rest.remove(alloc));
        rest
    }

    pub fn used(&self) -> Capacity {
        let shared_by_heir = self.handovers.chunk_by(|a, b| a.0 == b.0).map(|handovers| {
            let awaited: Capacity = handovers.iter().map(|(_, from)| self.held_by(*from)).sum();
            self.held_by(handovers[0].0).zip(awaited, u64::min)
        });
        self.sum - shared_by_heir.sum()
    }

    /// Whether another allocation may take what this one holds. Nothing is handed over twice.
    pub fn can_hand_over(&self, id: AllocId) -> bool {
        let is_involved = |(heir, from): &(AllocId, AllocId)| {
            *from == id || (*heir == id && self.position(*from).is_ok())
        };
        self.position(id).is_ok() && !self.handovers.iter().any(is_involved)
    }

    /// Each address on which a port is held, with the host network that gave it.
    pub fn holders_of(&self, port: u16) -> impl Iterator<Item = (IpAddr, &str)> {
        let rest = self.ports[self.ports.partition_point(|held| held.0 < port)..].iter();
        rest.take_while(move |held| held.0 == port).map(|(_, ip, network)| (*ip, network.as_str()))
    }

    /// Whether a task that is given this port could collide with one that holds it.
    pub fn contests(&self, address: &HostAddress, port: u16) -> bool {
        self.holders_of(port).any(|(ip, network)| address.may_collide_with(ip, network))
    }

    /// Whether each port is on an address of its host network, and could collide with no other.
    pub fn admits_on_networks(&self, node: &NodeInfo, held: &Held) -> bool {
        let is_free = |port: &Binding| {
            let mut addresses = node.networks.addresses_of(&port.network);
            addresses.any(|it| {
                it.ip == port.host_ip && (port.shared || !self.contests(it, port.host_port))
            })
        };
        held.ports.iter().all(is_free)
    }

    pub fn holds_core(&self, core: u16) -> bool {
        self.cores.binary_search(&core).is_ok()
    }

    /// Whether `node` has the room, the addresses, the ports and the cores for `held`.
    pub fn admits(&self, node: &NodeInfo, held: &Held) -> bool {
        let networks = &node.networks;
        let port_is_free = |(port, ip, _): HeldPort| {
            networks.addresses.iter().any(|address| address.ip == ip)
                && !networks.is_reserved(ip, port)
                && self.holders_of(port).all(|(holder, _)| holder != ip)
        };
        let core_is_free =
            |core: &u16| node.reservable_cores.contains(core) && !self.holds_core(*core);
        held.capacity.fits(node.usable() - self.used())
            && own_ports(held).all(port_is_free)
            && held.cores.values().flatten().all(core_is_free)
    }

    fn position(&self, id: AllocId) -> Result<usize, usize> {
        self.holders.binary_search_by_key(&id, |(holder, _)| *holder)
    }

    fn held_by(&self, id: AllocId) -> Capacity {
        self.position(id).map(|position| self.holders[position].1).unwrap_or_default()
    }
}
