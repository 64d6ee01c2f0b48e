//! Where each allocation goes.
//!
//! A [`Placer`] serves one version of one group. It draws a short list from the fleet's index of
//! free capacity, and scores only that. Only a failure looks at every node, to count its reasons.

mod neighbours;
mod preempt;
mod shortlist;
mod tally;

use std::collections::BTreeMap;

use waggon_model::{
    Algorithm, Alloc, AllocId, Capacity, Failure, Held, NodeId, NodeInfo, Rejected, Rejection,
    Search,
};
use waggon_resources::Demand;
use waggon_state::{Claims, Ids, State, Usage};

use self::neighbours::Neighbours;
pub(crate) use self::neighbours::{CopiesByNode, Readings};
pub(crate) use self::preempt::evictable_on;
use self::shortlist::Shortlist;
use crate::budget::{Budget, cost};
use crate::feasibility::Requirements;
use crate::fleet::{Fleet, Host};
use crate::reconcile::{Slot, Spec};
use crate::volumes::Seeker;

/// Outweighs all other scores together.
const DECISIVE: f32 = 100.0;

/// A node for one allocation.
pub(crate) struct Choice<'a> {
    pub(crate) node: NodeId,
    pub(crate) held: Held,
    pub(crate) search: Search,
    /// The predecessor, if its resources are taken.
    pub(crate) inherits: Option<AllocId>,
    pub(crate) victims: Vec<&'a Alloc>,
}

pub(crate) struct Placer<'a> {
    budget: &'a Budget,
    state: &'a State,
    spec: Spec<'a>,
    algorithm: Algorithm,
    may_burst: bool,
    may_preempt: bool,
    requirements: Requirements<'a>,
    demand: Demand<'a>,
    neighbours: Neighbours<'a>,
    /// The claims on volumes, with those of the plan so far.
    pub(crate) claims: Claims,
    shortlist: Shortlist,
    /// A search of all nodes found none, so only a predecessor's node can still do.
    is_exhausted: bool,
    /// The last short list had no node but a slot's own.
    drew_nothing: bool,
}

impl<'a> Placer<'a> {
    pub(crate) fn new(
        budget: &'a Budget,
        state: &'a State,
        spec: Spec<'a>,
        presence: &CopiesByNode,
    ) -> Self {
        Self::resume(budget, state, spec, presence, Readings::default())
    }

    /// `readings` are from the last slice's placer of this same `spec`.
    pub(crate) fn resume(
        budget: &'a Budget,
        state: &'a State,
        spec: Spec<'a>,
        presence: &CopiesByNode,
        readings: Readings,
    ) -> Self {
        let config = state.scheduler_config();
        let pool =
            state.pool(&spec.job.node_pool).and_then(|pool| pool.scheduler).unwrap_or_default();
        Self {
            budget,
            state,
            spec,
            algorithm: pool.algorithm.unwrap_or(config.algorithm),
            may_burst: pool.memory_oversubscription.unwrap_or(config.memory_oversubscription),
            may_preempt: config.preemption.allows(spec.job.kind),
            requirements: Requirements::of(budget, state, spec.job, spec.group),
            demand: Demand::of(spec.group),
            neighbours: Neighbours::new(budget, state, spec, presence, readings),
            claims: state.claims().clone(),
            shortlist: Shortlist::default(),
            is_exhausted: false,
            drew_nothing: false,
        }
    }

    /// `remaining` counts this slot and those that follow it.
    pub(crate) fn place(
        &mut self,
        fleet: &Fleet,
        slot: &Slot<'a>,
        remaining: usize,
        ids: &mut Ids,
    ) -> Option<Choice<'a>> {
        if self.requirements.volumes.rule_out_all_nodes(&self.claims, slot.seeker()) {
            return None;
        }
        // A predecessor that stops for this allocation is no neighbour of it.
        let leaving =
            slot.previous.filter(|alloc| alloc.is_live() && slot.stops_previous.is_some());
        leaving.into_iter().for_each(|alloc| self.count_copies(alloc.node, -1));
        let luck = ids.number();
        let mut choice = match self.only_node(slot) {
            Some(node) => self.try_node(fleet, slot, node, luck),
            None => self.search(fleet, slot, remaining, luck),
        };
        if choice.is_none() && self.may_preempt && !self.is_exhausted {
            choice = self.preempt(fleet, slot, luck);
        }
        self.is_exhausted |= choice.is_none() && slot.node.is_none() && !self.varies_by_index();
        let stays = choice.as_ref().map(|choice| choice.node).or(leaving.map(|alloc| alloc.node));
        stays.into_iter().for_each(|node| self.count_copies(node, 1));
        choice.map(|choice| Choice {
            held: Held { may_burst: self.may_burst, ..choice.held },
            ..choice
        })
    }

    pub(crate) fn into_readings(self) -> Readings {
        self.neighbours.into_readings(self.state)
    }

    /// The capacity that an allocation needs on any node.
    pub(crate) fn least(&self) -> Capacity {
        self.demand.least()
    }

    fn count_copies(&mut self, node: NodeId, copies: i32) {
        if let Some(changed) = self.neighbours.add(self.state, node, copies) {
            self.shortlist.regroup(&self.neighbours, &changed);
        }
    }

    fn only_node(&self, slot: &Slot<'a>) -> Option<NodeId> {
        slot.node.or_else(|| self.requirements.volumes.bound_node(slot.seeker(), slot.previous))
    }

    fn varies_by_index(&self) -> bool {
        self.requirements.volumes.vary_by_allocation()
    }

    fn search(
        &mut self,
        fleet: &Fleet,
        slot: &Slot<'a>,
        remaining: usize,
        luck: u64,
    ) -> Option<Choice<'a>> {
        // These are scored apart, since this slot sees them differently from the next.
        let mut special: Vec<_> = slot.reschedules.iter().map(|attempt| attempt.node).collect();
        special.extend(slot.previous.map(|previous| previous.node));
        special.extend(self.disk_node(slot).filter(|node| !special.contains(node)));
        let mut listed = self.best_listed(fleet, slot, &special, luck);
        let choices = special.iter().filter_map(|node| self.try_node(fleet, slot, *node, luck));
        let choices: Vec<_> = choices.collect();
        // On a full fleet each heir takes its predecessor's place, and need not search all nodes again.
        let is_futile = self.is_exhausted || (self.drew_nothing && !choices.is_empty());
        if listed.is_none() && !is_futile {
            self.draw_shortlist(fleet, slot, remaining + special.len());
            listed = self.best_listed(fleet, slot, &special, luck);
            self.drew_nothing = listed.is_none() && !self.varies_by_index();
        }
        let best = choices
            .into_iter()
            .chain(listed)
            .max_by(|a, b| a.search.score.total_cmp(&b.search.score))?;
        let evaluated = (self.shortlist.drawn + special.len()) as u32;
        Some(Choice { search: Search { evaluated, ..best.search }, ..best })
    }

    /// The node that has the sticky disk which the slot inherits.
    fn disk_node(&self, slot: &Slot<'a>) -> Option<NodeId> {
        let previous = slot.previous.filter(|_| self.spec.group.ephemeral_disk.is_sticky())?;
        // One that is being replaced before it has started will not fetch the disk now.
        let holders = self.state.disk_holders(previous);
        Some(holders.last().map_or(previous.node, |holder| holder.node))
    }

    /// The predecessor on this node whose resources the slot may take.
    fn inheritance(&self, slot: &Slot<'a>, host: &Host) -> Option<&'a Alloc> {
        let is_stopping = |previous: &&Alloc| previous.is_present();
        slot.previous.filter(is_stopping).filter(|previous| host.usage.can_hand_over(previous.id))
    }

    fn try_node(
        &mut self,
        fleet: &Fleet,
        slot: &Slot<'a>,
        node: NodeId,
        luck: u64,
    ) -> Option<Choice<'a>> {
        let host = fleet.host(node).filter(|host| self.requirements.admit(host))?;
        let inherits = self.inheritance(slot, host);
        let rest = inherits.map(|previous| {
            self.budget.spend(cost::FIT * (1 + previous.held.ports.len()));
            host.usage.beside_heir([previous])
        });
        let usage = rest.as_ref().unwrap_or(&host.usage);
        let held = self.fit(host.info(), usage, slot.seeker(), luck).ok()?;
        let mut score = self.node_score(host.info(), usage) + self.neighbours.bonus_on(host.info());
        if slot.reschedules.iter().any(|failed| failed.node == node) {
            score -= DECISIVE;
        }
        if self.disk_node(slot) == Some(node) {
            score += 2.0 * DECISIVE;
        }
        let (search, inherits) = (Search { evaluated: 1, score }, inherits.map(|alloc| alloc.id));
        Some(Choice { node, held, search, inherits, victims: Vec::new() })
    }

    /// All that can keep an allocation from a node that suits its group.
    fn fit(
        &self,
        node: &NodeInfo,
        usage: &Usage,
        seeker: Seeker,
        luck: u64,
    ) -> Result<Held, Rejection> {
        let volumes = self.requirements.volumes.claim(&self.claims, seeker, node)?;
        match self.neighbours.objections(node).next() {
            Some(reason) => Err(reason),
            None => {
                let held = self.demand.meet(node, usage, luck);
                self.spend_on_fit(node, held.as_ref().err());
                held.map(|held| Held { volumes, ..held })
            }
        }
    }

    fn spend_on_fit(&self, node: &NodeInfo, refusal: Option<&Rejection>) {
        let numbers = match refusal {
            Some(Rejection::Exhausted { .. }) => return self.budget.spend(cost::TEST),
            Some(Rejection::NoDynamicPort { .. }) => node.networks.dynamic_ports.len(),
            _ => 0,
        };
        let tasks = self.spec.group.tasks.len();
        self.budget
            .spend(cost::FIT * (1 + self.demand.port_count()) + cost::ITEM * (numbers + tasks));
    }

    /// The same checks as `Requirements::admit` and `fit`, with none left out.
    pub(crate) fn every_reason(
        &self,
        node: &NodeInfo,
        usage: &Usage,
        index: u32,
    ) -> Vec<Rejection> {
        let mut unsuited = Vec::from_iter(self.requirements.rejections(node));
        let seeker = Seeker { index, leaving: None };
        let unclaimed = self.requirements.volumes.claim(&self.claims, seeker, node).err();
        unsuited.extend(unclaimed.filter(|reason| !unsuited.contains(reason)));
        let shortfalls = self.demand.shortfalls(node, usage);
        self.spend_on_fit(node, None);
        shortfalls.iter().for_each(|reason| self.spend_on_fit(node, Some(reason)));
        unsuited.into_iter().chain(self.neighbours.objections(node)).chain(shortfalls).collect()
    }

    /// Scores from -0.5 to 1 how well the node would be filled, and less if it has the group
    /// already.
    fn node_score(&self, node: &NodeInfo, usage: &Usage) -> f32 {
        let usable = node.usable();
        let free: Capacity = usable - usage.used() - self.demand.capacity_on(node);
        let emptiness = |free: u64, of: u64| 10_f32.powf(free as f32 / of.max(1) as f32);
        let emptiness =
            emptiness(free.cpu.0, usable.cpu.0) + emptiness(free.memory.0, usable.memory.0);
        let fit = match self.algorithm {
            Algorithm::Binpack => (20.0 - emptiness) / 18.0,
            Algorithm::Spread => (emptiness - 2.0) / 18.0,
        };
        match self.neighbours.copies_on(node.id) {
            0 => fit,
            copies => (fit - ((copies + 1) as f32 / self.spec.group.count as f32).min(1.0)) / 2.0,
        }
    }

    /// Why the nodes cannot take this allocation: all of them, or only those given.
    pub(crate) fn failure(
        &self,
        fleet: &Fleet,
        seeker: Seeker,
        only: &[NodeId],
        unplaced: u32,
    ) -> Failure {
        let hosts: Vec<&Host> = match only {
            [] => fleet.hosts().collect(),
            nodes => nodes.iter().filter_map(|node| fleet.host(*node)).collect(),
        };
        self.budget.spend(cost::TEST * hosts.len());
        let mut counts: BTreeMap<_, u32> = BTreeMap::new();
        let mut classes = BTreeMap::new();
        for host in hosts {
            let (is_reached, of_class) = classes.entry(host.class).or_insert_with(|| {
                let is_reached = !only.is_empty() || self.requirements.reaches(host.info());
                (is_reached, self.requirements.class_rejections(host.info()).next())
            });
            if !*is_reached {
                continue;
            }
            let unsuited =
                of_class.clone().or_else(|| self.requirements.node_rejections(host.info()).next());
            if let Some(reason) =
                unsuited.or_else(|| self.fit(host.info(), &host.usage, seeker, 0).err())
            {
                *counts.entry((reason, &host.info().class)).or_default() += 1;
            }
        }
        let rejections = counts.into_iter().map(|((reason, class), nodes)| Rejected {
            reason,
            node_class: class.clone(),
            nodes,
        });
        Failure {
            unplaced,
            reach: fleet.reach_of(self.budget, self.spec.job),
            rejections: rejections.collect(),
            quota: None,
        }
    }
}
