//! How much of a job's work goes into one plan.
//!
//! Promise: a plan fits in the log, and holds up the commands behind it only briefly. A larger job
//! takes several plans, and other jobs go between them.

use std::collections::BTreeMap;

use waggon_model::storage::Source;
use waggon_model::{Failure, GroupName, Reach, Rejected};
use waggon_state::{Conclusion, Plan, RolloutStep, Step};

use crate::budget::{Budget, Effort, Overrun, QUICK_EFFORT, SLICE_EFFORT};

pub(crate) const SLICE_STEPS: usize = 1000;
pub(crate) const SLICE_BYTES: usize = 4 << 20;
/// While something keeps happening to a job, each slice starts by reading all of its allocations. So that
/// this does not cost their square, a slice may have one step for every so many.
const ALLOCS_PER_STEP: usize = 8;
/// The effort of a large job's slice. It leaves room for one dear step within the quick budget.
const LONGEST_SLICE: Effort = QUICK_EFFORT / 4 * 3;
/// What cannot be cut may be this large: about 20,000 plain allocations with `all_at_once`.
const MAX_PLAN: usize = 16 << 20;
/// Why groups do not fit is told for each class of nodes, and stored in two evaluations.
const MAX_FAILURES: usize = 1 << 20;

/// No step that names one allocation takes more in the log.
const STEP: usize = 128;
const PLAN: usize = 512;
const PLACEMENT: usize = 768;
const CLAIM: usize = 200;
const PORT: usize = 256;

/// How far a plan has been filled.
pub(crate) struct Slice<'a> {
    budget: &'a Budget,
    extent: Extent,
    most_steps: usize,
    /// A large job's slices are longer, since each wakes every node that it touches.
    usual_effort: Effort,
    steps: usize,
    bytes: usize,
    failure_bytes: usize,
    /// The effort at which it ends. It is set by the first step, so that every slice gets somewhere.
    ends_at: Effort,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Extent {
    Slice,
    /// All of the work, in one command.
    AtOnce,
    /// All of the work, only to be looked at.
    Preview,
}

impl<'a> Slice<'a> {
    /// `allocs` is how many its job has.
    pub(crate) fn new(budget: &'a Budget, extent: Extent, allocs: usize) -> Self {
        let most_steps = SLICE_STEPS.max(allocs / ALLOCS_PER_STEP);
        Self {
            budget,
            extent,
            most_steps,
            usual_effort: (SLICE_EFFORT / SLICE_STEPS * most_steps).min(LONGEST_SLICE),
            steps: 0,
            bytes: 0,
            failure_bytes: 0,
            ends_at: Effort::MAX,
        }
    }

    /// How many more steps it may take.
    pub(crate) fn room(&self) -> usize {
        match self.extent {
            Extent::AtOnce | Extent::Preview => usize::MAX,
            Extent::Slice if self.budget.spent() > self.ends_at => 0,
            Extent::Slice if self.steps > 0 && self.bytes >= SLICE_BYTES => 0,
            Extent::Slice => self.most_steps.saturating_sub(self.steps),
        }
    }

    pub(crate) fn add(&mut self, step: &Step) {
        if self.steps == 0 {
            // The next slice may repeat what led up to this step, so a slice goes on for as long again.
            let spent = self.budget.spent();
            self.ends_at = self.usual_effort.max(spent + spent.min(self.budget.left() / 2));
        }
        self.steps += 1;
        self.add_bytes(size_of_step(step));
    }

    /// Once a plan has many reasons, a further failure keeps only its commonest one.
    pub(crate) fn add_failure(&mut self, failure: &mut Failure) {
        if self.failure_bytes + size_of_failure(failure) > MAX_FAILURES {
            let short = failure.rejections.drain(..).filter(|it| size_of_rejection(it) <= 2 * PLAN);
            failure.rejections =
                short.max_by_key(|rejection| rejection.nodes).into_iter().collect();
            failure.reach.by_datacenter.clear();
        }
        self.failure_bytes += size_of_failure(failure);
        self.add_bytes(size_of_failure(failure));
    }

    fn add_bytes(&mut self, bytes: usize) {
        self.bytes += bytes;
        if self.bytes > MAX_PLAN && self.extent != Extent::Preview {
            self.budget.give_up(Overrun::PlanSize(MAX_PLAN));
        }
        // The fleet has a copy of each placement.
        self.budget.hold(2 * bytes);
    }
}

/// No less than the plan takes in the log.
pub fn size_of_plan(plan: &Plan) -> usize {
    let of_names = |name: &GroupName| name.as_str().len();
    let rollout = match &plan.rollout {
        Some(RolloutStep::Start { groups, .. }) => {
            groups.keys().map(|name| PLAN + of_names(name)).sum()
        }
        _ => 0,
    };
    let none = BTreeMap::new();
    let failures = match &plan.conclusion {
        Conclusion::Complete { failures } => failures,
        _ => &none,
    };
    PLAN + rollout
        + plan.reach.as_ref().map_or(0, size_of_reach)
        + plan.steps.iter().map(size_of_step).sum::<usize>()
        + failures
            .iter()
            .map(|(name, failure)| of_names(name) + size_of_failure(failure))
            .sum::<usize>()
}

fn size_of_step(step: &Step) -> usize {
    let Step::Place(placement) = step else {
        return STEP + if let Step::Delay { allocs, .. } = step { 40 * allocs.len() } else { 0 };
    };
    let alloc = &placement.alloc;
    let names = [alloc.job.namespace.as_str(), alloc.job.id.as_str(), alloc.group.as_str()];
    let ports = alloc.held.ports.iter().map(|port| {
        let origin =
            port.origin.as_ref().map_or(0, |origin| origin.rule.len() + origin.range.len());
        let task = port.task.as_ref().map_or(0, |task| task.as_str().len());
        PORT + port.label.len() + port.network.len() + task + origin
    });
    let cores =
        alloc.held.cores.iter().map(|(task, cores)| 8 + task.as_str().len() + 3 * cores.len());
    let volumes = alloc.held.volumes.iter().map(|claim| {
        let plugin = if let Source::Csi { plugin } = &claim.source { plugin.len() } else { 0 };
        CLAIM + claim.label.len() + claim.volume.len() + plugin
    });
    let others = placement.stops.len() + alloc.awaits.len() + alloc.reschedules.len();
    PLACEMENT
        + names.map(str::len).into_iter().chain(ports).chain(cores).chain(volumes).sum::<usize>()
        + STEP * others
}

fn size_of_failure(failure: &Failure) -> usize {
    let rejections = failure.rejections.iter().map(size_of_rejection);
    PLAN + size_of_reach(&failure.reach) + rejections.sum::<usize>()
}

fn size_of_rejection(rejected: &Rejected) -> usize {
    STEP + rejected.node_class.len() + rejected.reason.to_string().len()
}

fn size_of_reach(reach: &Reach) -> usize {
    reach.by_datacenter.keys().map(|name| 8 + name.len()).sum()
}
