//! Turns one evaluation into one plan: reconcile, then work through the agenda that this gives.

use std::collections::BTreeMap;

use waggon_model::{
    Alloc, Allowance, Capacity, DeploymentId, Eval, Failure, GroupChanges, GroupName, PortOrigin,
    StopReason, Timestamp,
};
use waggon_state::{
    ADDRESS_LEVEL, BUDGET_LEVEL, Claims, Conclusion, Ids, Placement, Plan, State, Step,
};

use crate::agenda::{Agenda, Chore, Places, Rest};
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
pub(crate) fn given_up(state: &State, eval: &Eval, overrun: Overrun) -> Planned {
    let cause = overrun.to_string();
    let is_lasting = overrun != Overrun::Bug && state.has_reached(BUDGET_LEVEL);
    let conclusion =
        if is_lasting { Conclusion::Refused { cause } } else { Conclusion::Failed { cause } };
    Planned { plan: empty_plan(state, eval, conclusion), rest: None }
}

/// One slice, and what a large job has left to do after it.
pub(crate) struct Planned {
    pub(crate) plan: Plan,
    pub(crate) rest: Option<Rest>,
}

/// What it places stays reserved in the fleet until the evaluation is released, even if it is given up.
/// `rest` is what the job's last slice left.
pub(crate) fn plan(
    state: &State,
    fleet: &mut Fleet,
    eval: &Eval,
    rest: Option<Rest>,
    now: Timestamp,
    ids: &mut Ids,
    limit: Effort,
) -> (Result<Planned, Overrun>, Effort) {
    Budget::run(limit, |budget| {
        if let Some(agenda) = rest.and_then(|rest| rest.resume(budget, state, eval)) {
            let planned =
                Planner::new(budget, state, fleet, eval, ids, Extent::Slice).go_on(agenda);
            if !planned.plan.steps.is_empty() {
                return planned;
            }
        }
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
        .map(|wanted| (wanted.spec.group.name.clone(), count_changes(wanted)))
        .collect();
    for (alloc, _) in &wanted.orphans {
        changes.entry(alloc.group.clone()).or_default().stop += 1;
    }
    let Planned { plan, .. } =
        Planner::new(budget, state, &mut fleet, eval, ids, Extent::Preview).run(wanted);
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

    fn run(mut self, mut wanted: Wanted<'_>) -> Planned {
        self.plan.rollout = wanted.rollout.take();
        if wanted.groups.iter().any(|group| !group.slots.is_empty()) {
            self.plan.reach = self
                .state
                .current_job(&self.eval.job)
                .map(|(_, job)| self.fleet.reach_of(self.budget, job));
        }
        let left = self.work_through(Agenda::of(wanted));
        if left.chores.is_empty() {
            self.plan.conclusion = Conclusion::Complete { failures: self.failures };
        }
        Planned { rest: Rest::after(&self.plan, left), plan: self.plan }
    }

    /// This never concludes the evaluation, since only reconciling can tell that nothing is left.
    fn go_on(mut self, agenda: Agenda) -> Planned {
        let left = self.work_through(agenda);
        Planned { rest: Rest::after(&self.plan, left), plan: self.plan }
    }

    /// Returns what the slice had no room for.
    fn work_through(&mut self, Agenda { mut chores, presence }: Agenda) -> Agenda {
        self.presence = presence;
        while let Some(chore) = chores.pop_front() {
            if let Some(left) = self.try_chore(chore) {
                chores.push_front(left);
                break;
            }
        }
        Agenda { chores, presence: std::mem::take(&mut self.presence) }
    }

    /// Returns what is left of it, if the slice was full first.
    fn try_chore(&mut self, chore: Chore) -> Option<Chore> {
        match chore {
            Chore::Step(_) if self.slice.room() == 0 => return Some(chore),
            Chore::Step(step) => {
                if let Step::Stop { alloc, .. } = &step {
                    self.state.alloc(*alloc).into_iter().for_each(|alloc| self.leave(alloc));
                }
                self.take(step);
            }
            Chore::SuitsNoNode(group) => {
                let spec = group.find(self.state)?;
                let placer = Placer::new(self.budget, self.state, spec, &self.presence);
                let seeker = Seeker { index: 0, leaving: None };
                self.fail(&spec.group.name, placer.failure(self.fleet, seeker, &[], 0));
            }
            Chore::Place(mut places) => {
                let spec = places.group.find(self.state)?;
                if !self.place_all(spec, &mut places) {
                    return Some(Chore::Place(places));
                }
            }
        }
        None
    }

    fn take(&mut self, step: Step) {
        self.slice.add(&step);
        self.plan.steps.push(step);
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

    /// Returns false if the slice was full first.
    fn place_all(&mut self, spec: Spec<'a>, places: &mut Places) -> bool {
        if self.slice.room() == 0 {
            return false;
        }
        let readings = std::mem::take(&mut places.readings);
        let mut placer = Placer::resume(self.budget, self.state, spec, &self.presence, readings);
        placer.claims = self.claims.clone();
        let (mut unplaced, mut quota) = (Vec::new(), None);
        while places.len() > 0 {
            let remaining = places.len().min(self.slice.room());
            if remaining == 0 {
                places.readings = placer.into_readings();
                return false;
            }
            let Some(slot) = &places.take_next(self.state, spec) else { continue };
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
                    self.add(slot, choice, places.deployment);
                    if has_claims {
                        placer.claims = self.claims.clone();
                    }
                }
                None => unplaced.push((slot.seeker(), slot.node)),
            }
            quota = quota.or(short);
        }
        if let Some((seeker, _)) = unplaced.first() {
            let nodes: Vec<_> = unplaced.iter().filter_map(|(_, node)| *node).collect();
            let name = spec.group.name.clone();
            let count = unplaced.len() as u32
                + self.failures.get(&name).map_or(0, |failure| failure.unplaced);
            let failure = placer.failure(self.fleet, *seeker, &nodes, count);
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
