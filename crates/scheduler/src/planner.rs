//! Turns one evaluation into one plan: reconcile, then place.

use std::collections::BTreeMap;

use waggon_model::{
    Alloc, Allowance, Capacity, DeploymentId, Eval, Failure, GroupChanges, GroupName, PortOrigin,
    StopReason, Timestamp,
};
use waggon_state::{
    ADDRESS_LEVEL, BUDGET_LEVEL, Claims, Conclusion, Ids, Placement, Plan, State, Step,
};

use crate::budget::{Budget, Effort, MAX_EFFORT, Overrun, cost};
use crate::fleet::Fleet;
use crate::place::{Choice, CopiesByNode, Placer};
use crate::reconcile::{GroupWanted, Slot, Spec, Wanted, reconcile};
use crate::slice::{Extent, Slice};
use crate::volumes::Seeker;

/// A plan that does nothing but conclude an evaluation.
pub(crate) fn empty_plan(state: &State, eval: &Eval, conclusion: Conclusion) -> Plan {
    let current = state.current_job(&eval.job);
    Plan {
        eval: eval.id,
        leader_index: state.leader_index(),
        seen: state.index(),
        job_index: current.map(|(record, _)| record.current.index),
        deployment: state
            .current_deployment(&eval.job)
            .map(|deployment| (deployment.id, deployment.status)),
        all_at_once: current.is_some_and(|(_, job)| job.all_at_once),
        rollout: None,
        steps: Vec::new(),
        reach: None,
        conclusion,
    }
}

/// The plan that ends an evaluation which could not be planned.
pub(crate) fn given_up(state: &State, eval: &Eval, overrun: Overrun) -> Plan {
    let cause = overrun.to_string();
    let is_lasting = overrun != Overrun::Bug && state.has_reached(BUDGET_LEVEL);
    let conclusion =
        if is_lasting { Conclusion::Refused { cause } } else { Conclusion::Failed { cause } };
    empty_plan(state, eval, conclusion)
}

/// What it places stays reserved in the fleet until the evaluation is released, even if it is given up.
pub(crate) fn plan(
    state: &State,
    fleet: &mut Fleet,
    eval: &Eval,
    now: Timestamp,
    ids: &mut Ids,
    limit: Effort,
) -> (Result<Plan, Overrun>, Effort) {
    Budget::run(limit, |budget| {
        let wanted = reconcile(budget, state, fleet, eval, now, ids);
        Planner::new(budget, state, fleet, eval, ids, Extent::Slice).run(wanted)
    })
}

/// What an evaluation would do.
pub struct Preview {
    pub changes: BTreeMap<GroupName, GroupChanges>,
    pub plan: Plan,
}

/// Plans on a snapshot, whole, with no effect on the scheduler.
pub fn preview(
    state: &State,
    eval: &Eval,
    now: Timestamp,
    ids: &mut Ids,
) -> Result<Preview, Overrun> {
    Budget::run(MAX_EFFORT, |budget| preview_within(budget, state, eval, now, ids)).0
}

fn preview_within(
    budget: &Budget,
    state: &State,
    eval: &Eval,
    now: Timestamp,
    ids: &mut Ids,
) -> Preview {
    let mut fleet = Fleet::of(state);
    let wanted = reconcile(budget, state, &fleet, eval, now, ids);
    let mut changes: BTreeMap<_, _> = wanted
        .groups
        .iter()
        .map(|wanted| (wanted.group.name.clone(), count_changes(wanted)))
        .collect();
    for (alloc, _) in &wanted.orphans {
        changes.entry(alloc.group.clone()).or_default().stop += 1;
    }
    let plan = Planner::new(budget, state, &mut fleet, eval, ids, Extent::Preview).run(wanted);
    for step in &plan.steps {
        if let Step::Place(placement) = step {
            let victims =
                placement.stops.iter().filter(|(_, why)| matches!(why, StopReason::PreemptedBy(_)));
            changes.entry(placement.alloc.group.clone()).or_default().preemptions +=
                victims.count() as u32;
        }
    }
    Preview { changes, plan }
}

fn count_changes(wanted: &GroupWanted<'_>) -> GroupChanges {
    let mut changes = GroupChanges {
        ignore: wanted.kept,
        in_place: wanted.updates.len() as u32,
        ..Default::default()
    };
    for slot in &wanted.slots {
        let replaces_running =
            slot.stops_previous.is_some() && slot.previous.is_some_and(Alloc::is_live);
        *match slot {
            Slot { canary: true, .. } => &mut changes.canary,
            Slot { migrated: true, .. } => &mut changes.migrate,
            _ if replaces_running => &mut changes.destructive,
            _ => &mut changes.place,
        } += 1;
    }
    changes.stop = (wanted.stops.len() as u32).saturating_sub(changes.migrate);
    changes
}

fn freed_by(leaving: Option<&Alloc>) -> Capacity {
    leaving.filter(|alloc| alloc.is_live()).map(|alloc| alloc.held.capacity).unwrap_or_default()
}

struct Planner<'a> {
    state: &'a State,
    fleet: &'a mut Fleet,
    eval: &'a Eval,
    ids: &'a mut Ids,
    budget: &'a Budget,
    slice: Slice<'a>,
    presence: CopiesByNode,
    /// The claims on volumes, with those of this plan. Those of other plans are checked by the state.
    claims: Claims,
    /// The quota's allowance, with what this plan has placed and stopped so far.
    allowance: Option<Allowance>,
    failures: BTreeMap<GroupName, Failure>,
    plan: Plan,
}

impl<'a> Planner<'a> {
    fn new(
        budget: &'a Budget,
        state: &'a State,
        fleet: &'a mut Fleet,
        eval: &'a Eval,
        ids: &'a mut Ids,
        extent: Extent,
    ) -> Self {
        let plan = empty_plan(state, eval, Conclusion::Unfinished);
        let is_stopped = state.job(&eval.job).is_none_or(|record| record.current.stop);
        let extent = if plan.all_at_once && !is_stopped { Extent::AtOnce } else { extent };
        let allowance = fleet.allowance(state, &eval.job);
        Self {
            state,
            fleet,
            eval,
            ids,
            budget,
            slice: Slice::new(budget, extent, state.count_allocs_of(&eval.job)),
            presence: CopiesByNode::default(),
            claims: state.claims().clone(),
            allowance,
            failures: BTreeMap::new(),
            plan,
        }
    }

    fn run(mut self, mut wanted: Wanted<'a>) -> Plan {
        // What is replaced goes first, so that it does not depend on how the other groups fare.
        wanted
            .groups
            .sort_by_cached_key(|group| group.slots.iter().all(|slot| slot.previous.is_none()));
        self.plan.rollout = wanted.rollout;
        if wanted.groups.iter().any(|group| !group.slots.is_empty()) {
            self.state
                .allocs_of(&self.eval.job)
                .filter(|alloc| alloc.is_live())
                .for_each(|alloc| self.presence.add(alloc, 1));
            self.plan.reach = self
                .state
                .current_job(&self.eval.job)
                .map(|(_, job)| self.fleet.reach_of(self.budget, job));
        }
        let stops = wanted.groups.iter().flat_map(|group| &group.stops);
        let claims = wanted.disk_claims.into_iter();
        let is_whole =
            wanted.orphans.iter().chain(stops).all(|(alloc, why)| self.stop(alloc, *why))
                && self.take_all(claims.map(|(alloc, claim)| Step::ClaimDisk { alloc, claim }))
                && wanted.groups.into_iter().all(|group| self.plan_group(group));
        if is_whole {
            self.plan.conclusion = Conclusion::Complete { failures: self.failures };
        }
        self.plan
    }

    /// Returns false if the slice was full first, as the functions below do.
    fn take_all(&mut self, steps: impl IntoIterator<Item = Step>) -> bool {
        steps.into_iter().all(|step| {
            let has_room = self.slice.room() > 0;
            if has_room {
                self.take(step);
            }
            has_room
        })
    }

    fn take(&mut self, step: Step) {
        self.slice.add(&step);
        self.plan.steps.push(step);
    }

    fn stop(&mut self, alloc: &Alloc, reason: StopReason) -> bool {
        self.leave(alloc);
        self.take_all([Step::Stop { alloc: alloc.id, reason }])
    }

    fn leave(&mut self, alloc: &Alloc) {
        self.presence.add(alloc, -i32::from(alloc.is_live()));
        self.claim(Capacity::default(), Some(alloc));
    }

    fn fail(&mut self, group: &GroupName, mut failure: Failure) {
        self.slice.add_failure(&mut failure);
        self.failures.insert(group.clone(), failure);
    }

    fn claim(&mut self, taken: Capacity, leaving: Option<&Alloc>) {
        if let Some(allowance) = &mut self.allowance {
            allowance.used = allowance.used - freed_by(leaving) + taken;
        }
    }

    fn shortfall(&self, slot: &Slot<'a>, wanted: impl FnOnce() -> Capacity) -> Option<String> {
        let replaced = slot.previous.filter(|_| slot.stops_previous.is_some());
        self.allowance?.shortfall(wanted(), freed_by(replaced))
    }

    fn plan_group(&mut self, wanted: GroupWanted<'a>) -> bool {
        let GroupWanted { group, updates, delays, mut slots, deployment, suits_no_node, .. } =
            wanted;
        let updates = updates.into_iter().map(|alloc| Step::Update { alloc, deployment });
        let delays = delays.into_iter().map(|(until, allocs)| Step::Delay { allocs, until });
        if !self.take_all(updates.chain(delays)) {
            return false;
        }
        let Some((record, job)) = self.state.current_job(&self.eval.job) else { return true };
        if suits_no_node {
            let spec = Spec {
                revision: record.current.revision,
                version: record.current.number,
                job,
                group,
            };
            let placer = Placer::new(self.budget, self.state, spec, &self.presence);
            self.fail(
                &group.name,
                placer.failure(self.fleet, Seeker { index: 0, leaving: None }, &[], 0),
            );
        }
        slots.sort_by_key(|slot| slot.spec.version);
        slots.chunk_by(|a, b| a.spec.version == b.spec.version).all(|slots| {
            let is_current = slots[0].spec.version == record.current.number;
            self.place_all(slots, deployment.filter(|_| is_current))
        })
    }

    /// The slots are of one version of one group.
    fn place_all(&mut self, slots: &[Slot<'a>], deployment: Option<DeploymentId>) -> bool {
        let mut placer = Placer::new(self.budget, self.state, slots[0].spec, &self.presence);
        placer.claims = self.claims.clone();
        let (mut unplaced, mut quota) = (Vec::new(), None);
        for (done, slot) in slots.iter().enumerate() {
            let remaining = (slots.len() - done).min(self.slice.room());
            if remaining == 0 {
                return false;
            }
            let short = self.shortfall(slot, || placer.least());
            let choice = short
                .is_none()
                .then(|| placer.place(self.fleet, slot, remaining, self.ids))
                .flatten();
            // What whole cores come to depends on the node.
            let short = short.or_else(|| {
                let held = choice.as_ref()?.held.capacity;
                self.shortfall(slot, || held)
            });
            match choice.filter(|_| short.is_none()) {
                Some(choice) => {
                    let has_claims = !choice.held.volumes.is_empty();
                    self.add(slot, choice, deployment);
                    if has_claims {
                        placer.claims = self.claims.clone();
                    }
                }
                None => unplaced.push(slot),
            }
            quota = quota.or(short);
        }
        if let Some(first) = unplaced.first() {
            let nodes: Vec<_> = unplaced.iter().filter_map(|slot| slot.node).collect();
            let name = first.spec.group.name.clone();
            let count = unplaced.len() as u32
                + self.failures.get(&name).map_or(0, |failure| failure.unplaced);
            let failure = placer.failure(self.fleet, first.seeker(), &nodes, count);
            self.fail(&name, Failure { quota, ..failure });
        }
        true
    }

    fn add(&mut self, slot: &Slot<'a>, mut choice: Choice<'a>, deployment: Option<DeploymentId>) {
        let host = self.fleet.host(choice.node).filter(|_| self.state.has_reached(ADDRESS_LEVEL));
        for port in &mut choice.held.ports {
            port.origin = host.and_then(|host| PortOrigin::of(port, host.info())).map(Box::new);
        }
        let id = self.ids.id();
        let victims = choice.victims.iter().map(|victim| victim.id);
        let alloc = Alloc {
            id,
            job: self.eval.job.clone(),
            revision: slot.spec.revision,
            job_version: slot.spec.version,
            group: slot.spec.group.name.clone(),
            index: slot.index,
            node: choice.node,
            eval: self.eval.id,
            held: choice.held,
            search: choice.search,
            stop: None,
            deployment,
            canary: slot.canary,
            migrated: slot.migrated,
            paused: false,
            held_back: false,
            no_shutdown_delay: false,
            previous: slot.previous.map(|previous| previous.id),
            next: None,
            awaits: choice.inherits.into_iter().chain(victims.clone()).collect(),
            disk: None,
            reschedules: slot.reschedules.clone(),
            followup: None,
            report: None,
            status_time: None,
            verdict: None,
            absence: None,
            create_index: 0,
            modify_index: 0,
            assign_index: 0,
            create_time: Timestamp::default(),
            modify_time: Timestamp::default(),
        };
        let mut stops: Vec<_> =
            victims.map(|victim| (victim, StopReason::PreemptedBy(id))).collect();
        if let Some((previous, reason)) = slot.previous.zip(slot.stops_previous) {
            self.leave(previous);
            stops.push((previous.id, reason));
        }
        self.claim(alloc.held.capacity, None);
        self.presence.add(&alloc, 1);
        self.claims.add(&alloc);
        self.budget.spend(cost::PLACEMENT);
        self.fleet.reserve(&alloc);
        self.take(Step::Place(Box::new(Placement { alloc, stops })));
    }
}
