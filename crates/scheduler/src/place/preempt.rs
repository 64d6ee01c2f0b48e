//! Makes room by evicting work of a lower priority, and no more of it than is needed.

use std::cmp::Reverse;

use waggon_model::job::Job;
use waggon_model::{Alloc, Capacity, Search};
use waggon_state::State;

use super::{Choice, Placer};
use crate::budget::cost;
use crate::fleet::{Fleet, Host};
use crate::reconcile::Slot;

/// Jobs of nearly equal priority leave each other alone, so that evictions do not cascade.
const PRIORITY_GAP: u32 = 10;
/// How many nodes on which eviction would work are compared.
const NODES_COMPARED: usize = 16;

/// A job's priority now, and not when the allocation was placed.
fn priority_of(state: &State, alloc: &Alloc) -> u32 {
    state.current_job(&alloc.job).map_or(0, |(_, job)| job.priority)
}

fn yields_to(state: &State, alloc: &Alloc, job: &Job) -> bool {
    alloc.is_live()
        && priority_of(state, alloc) + PRIORITY_GAP <= job.priority
        && !is_plugin(state, alloc)
}

/// A CSI plugin is never evicted, since volumes of any priority depend on it.
fn is_plugin(state: &State, alloc: &Alloc) -> bool {
    state.node(alloc.node).is_some_and(|node| {
        let storage = &node.info.storage;
        storage.nodes.values().any(|plugin| plugin.alloc == alloc.id)
            || storage.controllers.values().any(|plugin| plugin.alloc == alloc.id)
    })
}

/// No less than the job could gain on the host by eviction.
pub(crate) fn evictable_on(state: &State, host: &Host, job: &Job) -> Capacity {
    let lesser = state.allocs_on(host.info().id).filter(|alloc| yields_to(state, alloc, job));
    lesser.map(|alloc| alloc.held.capacity).sum()
}

impl<'a> Placer<'a> {
    pub(super) fn preempt(&self, fleet: &Fleet, slot: &Slot<'a>, luck: u64) -> Option<Choice<'a>> {
        let hosts: Box<dyn Iterator<Item = &Host>> = match self.only_node(slot) {
            Some(node) => Box::new(fleet.host(node).into_iter()),
            None => Box::new(fleet.hosts()),
        };
        let suited = hosts.filter(|host| self.requirements.are_met_by(host.info()));
        let choices =
            suited.filter_map(|host| self.evict_on(host, slot, luck)).take(NODES_COMPARED);
        choices.min_by_key(|choice| {
            (
                choice.victims.iter().map(|victim| priority_of(self.state, victim)).max(),
                choice.victims.len(),
            )
        })
    }

    fn evict_on(&self, host: &Host, slot: &Slot<'a>, luck: u64) -> Option<Choice<'a>> {
        let node = host.info();
        self.budget.spend(cost::ALLOC * host.usage.entries());
        let own = self.spec.job.key();
        let is_expendable = |alloc: &&Alloc| {
            alloc.job != own
                && yields_to(self.state, alloc, self.spec.job)
                && host.usage.can_hand_over(alloc.id)
        };
        let mut victims: Vec<_> =
            self.state.allocs_on(node.id).map(AsRef::as_ref).filter(is_expendable).collect();
        let inherits = self.inheritance(slot, host);
        let mut usage = host.usage.without(victims.iter().copied().chain(inherits));
        let mut held = self.fit(node, &usage, slot.seeker(), luck).ok()?;
        // Spare all that can be spared: the most important first, and among equals the largest.
        victims.sort_by_key(|alloc| {
            Reverse((
                priority_of(self.state, alloc),
                alloc.held.capacity.memory,
                alloc.held.capacity.cpu,
            ))
        });
        victims.retain(|victim| {
            usage.add(victim);
            let beside = self.fit(node, &usage, slot.seeker(), luck);
            let is_in_the_way = beside.map(|beside| held = beside).is_err();
            if is_in_the_way {
                usage.remove(victim);
            }
            is_in_the_way
        });
        let search = Search { evaluated: 1, score: self.node_score(node, &usage) };
        Some(Choice {
            node: node.id,
            held,
            search,
            inherits: inherits.map(|alloc| alloc.id),
            victims,
        })
    }
}
