//! What the scheduler and the state ask of a node's usage and a group's demand, beyond what every
//! kind of resource answers.
//!
//! An allocation holds its resources until its client reports its end.

use std::collections::BTreeMap;

use waggon_model::{Alloc, AllocId, Capacity, Held, NodeInfo};

use crate::kinds::{Demand, Usage};
use crate::resource::Resource;

impl Usage {
    /// Says whether no allocation is counted.
    pub fn is_empty(&self) -> bool {
        self.amounts.is_empty()
    }

    /// Says how many allocations and ports it lists.
    pub fn entries(&self) -> usize {
        self.amounts.count() + self.ports.count()
    }

    /// Counts what an allocation holds, unless it is counted already.
    pub fn add(&mut self, alloc: &Alloc) {
        if !self.amounts.has_holder(alloc.id) {
            self.hold_each(alloc);
        }
    }

    /// Frees what an allocation holds, if it is counted.
    pub fn remove(&mut self, alloc: &Alloc) {
        if self.amounts.has_holder(alloc.id) {
            self.release_each(alloc);
        }
    }

    /// Returns the usage that an heir of these allocations has to fit beside. It lists no allocation, so
    /// it is quick to make on a crowded node, and serves only to try a fit.
    pub fn beside_heir<'a>(&self, leaving: impl IntoIterator<Item = &'a Alloc>) -> Self {
        let counted = leaving.into_iter().filter(|alloc| self.amounts.has_holder(alloc.id));
        let leaving: BTreeMap<_, _> = counted.map(|alloc| (alloc.id, alloc)).collect();
        let amounts = self.amounts.totals_without(&leaving.keys().copied().collect());
        let ports = self.ports.beside_heir(leaving.values().copied());
        let mut cores = self.cores.clone();
        leaving.into_values().for_each(|alloc| cores.release(alloc));
        Self { amounts, cores, ports }
    }

    /// Returns a whole copy that does not count these allocations.
    pub fn without<'a>(&self, leaving: impl IntoIterator<Item = &'a Alloc>) -> Self {
        let mut rest = self.clone();
        leaving.into_iter().for_each(|alloc| rest.remove(alloc));
        rest
    }

    /// Returns the CPU, memory and disk that are held.
    pub fn used(&self) -> Capacity {
        self.amounts.used()
    }

    /// Says whether another allocation may take what this one holds. Nothing is handed over twice.
    pub fn can_hand_over(&self, id: AllocId) -> bool {
        self.amounts.can_hand_over(id)
    }

    /// Says whether each port is on an address of its host network, and could collide with no other.
    /// It is apart from `admits` because logs of an earlier feature level replay without it.
    pub fn admits_on_networks(&self, node: &NodeInfo, held: &Held) -> bool {
        self.ports.admits_on_networks(node, held)
    }
}

impl Demand<'_> {
    /// Says how many ports an allocation needs.
    pub fn port_count(&self) -> usize {
        self.ports.len()
    }

    /// Returns the capacity that an allocation needs on any node.
    pub fn least(&self) -> Capacity {
        self.amounts.least
    }

    /// Returns the capacity that it needs on this node, whose whole cores have their own speed.
    pub fn capacity_on(&self, node: &NodeInfo) -> Capacity {
        self.amounts.on(node)
    }
}
