//! What reconciling has found to do, in a form that outlasts the state that it was found in.
//!
//! Reconciling reads all of a job's allocations, so doing it for each slice would cost their square.
//! The next slice instead goes on with the [`Rest`] of the agenda, while nothing has happened to the job
//! but its own plans. That is no more stale than a plan that races with other commands, because
//! whatever may change what should run writes an evaluation. The end of a drain does not, and is looked for.
//!
//! Promise: an evaluation is concluded only by a slice that has reconciled.

use std::collections::{BTreeMap, VecDeque};

use waggon_model::{
    Alloc, AllocId, DeploymentId, DeploymentStatus, Eval, EvalId, JobKey, NodeId, Reschedule,
    RevisionId, StopReason,
};
use waggon_state::{EvalStage, Plan, RolloutStep, State, Step};

use crate::budget::{Budget, cost};
use crate::place::{CopiesByNode, Readings};
use crate::reconcile::{GroupWanted, Slot, Spec, Wanted};
use crate::slice::SLICE_STEPS;

/// About the bytes that all jobs together may have left over, which is about a million steps. A job that finds
/// no room here is reconciled again.
const MAX_KEPT: usize = 128 << 20;
/// About what one step or one count takes.
const ITEM_BYTES: usize = 128;

pub(crate) struct Agenda {
    pub(crate) chores: VecDeque<Chore>,
    /// Where the job's allocations are, once the chores before these are done.
    pub(crate) presence: CopiesByNode,
}

pub(crate) enum Chore {
    /// This is any step but a placement.
    Step(Step),
    /// The group should run on every node that suits it, and the evaluation must say why none does.
    SuitsNoNode(Box<GroupRef>),
    Place(Box<Places>),
}

/// Names a [`Spec`].
pub(crate) struct GroupRef {
    revision: RevisionId,
    version: u64,
    position: usize,
}

/// The allocations to place for one version of one group.
pub(crate) struct Places {
    pub(crate) group: GroupRef,
    pub(crate) deployment: Option<DeploymentId>,
    pub(crate) readings: Readings,
    slots: std::vec::IntoIter<SlotRef>,
}

/// Names a [`Slot`].
struct SlotRef {
    index: u32,
    node: Option<NodeId>,
    previous: Option<AllocId>,
    stops_previous: Option<StopReason>,
    canary: bool,
    migrated: bool,
    reschedules: Vec<Reschedule>,
}

impl Agenda {
    pub(crate) fn of(mut wanted: Wanted<'_>) -> Self {
        let mut presence = CopiesByNode::default();
        if wanted.groups.iter().any(|group| !group.slots.is_empty()) {
            let live = wanted.allocs.iter().filter(|alloc| alloc.is_live());
            live.for_each(|alloc| presence.add(alloc, 1));
        }
        // What is replaced goes first, so that it does not depend on how the other groups fare.
        wanted
            .groups
            .sort_by_cached_key(|group| group.slots.iter().all(|slot| slot.previous.is_none()));
        let stops = wanted.orphans.iter().chain(wanted.groups.iter().flat_map(|it| &it.stops));
        let mut stops = Vec::from_iter(stops.copied());
        gather_by_node(&mut stops, |(alloc, _)| Some(alloc));
        let stops = stops.into_iter().map(|(alloc, reason)| Step::Stop { alloc: alloc.id, reason });
        let claims = wanted.disk_claims.into_iter();
        let claims = claims.map(|(alloc, claim)| Step::ClaimDisk { alloc, claim });
        let mut agenda = Self { chores: stops.chain(claims).map(Chore::Step).collect(), presence };
        wanted.groups.into_iter().for_each(|group| agenda.add_group(group));
        agenda
    }

    fn add_group(&mut self, wanted: GroupWanted<'_>) {
        let GroupWanted { spec, mut updates, delays, mut slots, deployment, suits_no_node, .. } =
            wanted;
        gather_by_node(&mut updates, |alloc| Some(alloc));
        let updates = updates.into_iter().map(|alloc| Step::Update { alloc: alloc.id, deployment });
        let delays = delays.into_iter().map(|(until, allocs)| Step::Delay { allocs, until });
        self.chores.extend(updates.chain(delays).map(Chore::Step));
        self.chores.extend(suits_no_node.then(|| Chore::SuitsNoNode(GroupRef::of(spec).into())));
        // Other slots keep their order, which says who gets the last room.
        let is_update = |slot: &Slot<'_>| slot.stops_previous == Some(StopReason::Updated);
        for alike in slots.chunk_by_mut(|a, b| is_update(a) && is_update(b)) {
            gather_by_node(alike, |slot| slot.previous);
        }
        slots.sort_by_key(|slot| slot.spec.version);
        for slots in slots.chunk_by_mut(|a, b| a.spec.version == b.spec.version) {
            self.chores.push_back(Chore::Place(Box::new(Places {
                group: GroupRef::of(slots[0].spec),
                deployment: deployment.filter(|_| slots[0].spec.version == spec.version),
                readings: Readings::default(),
                slots: Vec::from_iter(slots.iter_mut().map(SlotRef::of)).into_iter(),
            })));
        }
    }

    /// Tells whether each allocation that it stops for a drain is still on a draining node.
    fn drains_go_on(&self, budget: &Budget, state: &State) -> bool {
        self.chores.iter().all(|chore| {
            let Chore::Step(Step::Stop { alloc, reason: StopReason::Drained }) = chore else {
                return true;
            };
            budget.spend(cost::ITEM);
            let node = state.alloc(*alloc).and_then(|alloc| state.node(alloc.node));
            node.is_some_and(|node| node.active_drain().is_some())
        })
    }

    fn count_steps(&self) -> usize {
        let steps_of =
            |chore: &Chore| if let Chore::Place(places) = chore { places.len() } else { 1 };
        self.chores.iter().map(steps_of).sum()
    }
}

/// Orders the work of several slices by node. A node then gets one message and sends one report for
/// all of its allocations, and not one for each slice.
fn gather_by_node<T>(work: &mut [T], alloc_of: impl Fn(&T) -> Option<&Alloc>) {
    if work.len() > SLICE_STEPS {
        work.sort_by_cached_key(|item| alloc_of(item).map(|alloc| alloc.node));
    }
}

impl GroupRef {
    fn of(Spec { revision, version, position, .. }: Spec<'_>) -> Self {
        Self { revision, version, position }
    }

    /// Returns `None` if that version is gone.
    pub(crate) fn find<'a>(&self, state: &'a State) -> Option<Spec<'a>> {
        let Self { revision, version, position } = *self;
        let job = state.revision(revision)?;
        Some(Spec { revision, version, job, group: job.groups.get(position)?, position })
    }
}

impl SlotRef {
    fn of(slot: &mut Slot<'_>) -> Self {
        let Slot {
            spec: _,
            index,
            node,
            previous,
            stops_previous,
            canary,
            migrated,
            ref mut reschedules,
        } = *slot;
        let (previous, reschedules) = (previous.map(|alloc| alloc.id), std::mem::take(reschedules));
        Self { index, node, previous, stops_previous, canary, migrated, reschedules }
    }
}

impl Places {
    pub(crate) fn len(&self) -> usize {
        self.slots.len()
    }

    /// Returns `None` for a slot whose predecessor has been collected, which is left to reconciling.
    pub(crate) fn take_next<'a>(&mut self, state: &'a State, spec: Spec<'a>) -> Option<Slot<'a>> {
        let SlotRef { index, node, previous, stops_previous, canary, migrated, reschedules } =
            self.slots.next()?;
        let previous = match previous {
            Some(id) => Some(&**state.alloc(id)?),
            None => None,
        };
        Some(Slot { spec, index, node, previous, stops_previous, canary, migrated, reschedules })
    }
}

/// What a slice has left of its agenda, and what must be true for the next to go on with it.
pub(crate) struct Rest {
    agenda: Agenda,
    weight: usize,
    eval: EvalId,
    /// The index of the state that the slice was made on.
    seen: u64,
    leader_index: u64,
    job_index: Option<u64>,
    deployment: Option<(DeploymentId, DeploymentStatus)>,
    placed: Vec<(AllocId, NodeId)>,
}

impl Rest {
    /// Returns `None` if the next slice is likely to be the last, which has to reconcile in any case.
    pub(crate) fn after(plan: &Plan, agenda: Agenda) -> Option<Self> {
        let steps = agenda.count_steps();
        if steps <= plan.steps.len() {
            return None;
        }
        let placed = plan.steps.iter().filter_map(|step| match step {
            Step::Place(placement) => Some((placement.alloc.id, placement.alloc.node)),
            _ => None,
        });
        let deployment = match &plan.rollout {
            Some(RolloutStep::Start { id, .. }) => Some((*id, DeploymentStatus::Running)),
            _ => plan.deployment,
        };
        let Plan { eval, seen, leader_index, job_index, .. } = *plan;
        let readings = match agenda.chores.front() {
            Some(Chore::Place(places)) => places.readings.size(),
            _ => 0,
        };
        let weight = ITEM_BYTES * (steps + agenda.presence.len()) + readings;
        let placed = placed.collect();
        Some(Self { agenda, weight, eval, seen, leader_index, job_index, deployment, placed })
    }

    /// Returns the agenda, if the slice before was applied whole and the job has had no other news.
    pub(crate) fn resume(self, budget: &Budget, state: &State, eval: &Eval) -> Option<Agenda> {
        budget.spend(cost::TEST * self.placed.len());
        let deployment = state.current_deployment(&eval.job).map(|it| (it.id, it.status));
        let holds = self.eval == eval.id
            && self.leader_index == state.leader_index()
            && self.job_index == state.job(&eval.job).map(|record| record.current.index)
            && self.deployment == deployment
            && state.evals_in(&eval.job, EvalStage::Due).all(|due| due.modify_index <= self.seen)
            && self.placed.iter().all(|(alloc, node)| state.is_on(*alloc, *node))
            && self.agenda.drains_go_on(budget, state);
        holds.then_some(self.agenda)
    }

    fn is_open(&self, state: &State) -> bool {
        state.eval(self.eval).is_some_and(|eval| eval.status.is_open())
    }
}

/// The jobs that are between two slices. Every plan of a job takes its rest, so no other plan can
/// come between a slice and the one that goes on from it.
#[derive(Default)]
pub(crate) struct Rests {
    by_job: BTreeMap<JobKey, Rest>,
    weight: usize,
}

impl Rests {
    pub(crate) fn take(&mut self, job: &JobKey) -> Option<Rest> {
        self.by_job.remove(job).inspect(|rest| self.weight -= rest.weight)
    }

    pub(crate) fn keep(&mut self, state: &State, job: &JobKey, rest: Option<Rest>) {
        self.take(job);
        let fits = |rest: &Rest| self.weight + rest.weight <= MAX_KEPT;
        if let Some(rest) = rest.filter(|rest| fits(rest) && rest.is_open(state)) {
            self.weight += rest.weight;
            self.by_job.insert(job.clone(), rest);
        }
    }

    pub(crate) fn forget_if_closed(&mut self, state: &State, job: &JobKey) {
        if self.by_job.get(job).is_some_and(|rest| !rest.is_open(state)) {
            self.take(job);
        }
    }
}
