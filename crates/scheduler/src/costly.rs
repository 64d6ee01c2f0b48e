//! The jobs that cannot be planned quickly, which take turns on a thread of their own.
//!
//! Their plans are made on a copy of the fleet and reserve nothing. So other jobs may take the same
//! room meanwhile, and the steps that the state then drops are planned again.

use std::collections::BTreeMap;
use std::sync::Arc;

use waggon_model::{Eval, EvalId, JobKey, Timestamp};
use waggon_state::{Conclusion, Ids, Plan, State};

use crate::agenda::Rest;
use crate::budget::{Effort, MAX_EFFORT, QUICK_EFFORT};
use crate::fleet::Fleet;
use crate::planner::{Planned, empty_plan, given_up, plan};
use crate::turns::Turns;

/// An `all_at_once` plan is dropped whole, so on a busy fleet a slow one might be made for ever.
const MAX_ATTEMPTS_AT_ONCE: u32 = 3;

/// The planning of one costly job, with its own copy of all that it reads.
pub struct CostlyPlanning {
    pub(crate) state: State,
    pub(crate) fleet: Fleet,
    pub(crate) eval: Arc<Eval>,
    pub(crate) rest: Option<Rest>,
    pub(crate) now: Timestamp,
    pub(crate) ids: Ids,
    /// How often room had appeared when the copy was made.
    pub(crate) gains: u64,
}

/// What a [`CostlyPlanning`] came to. Hand it to [`Scheduler::finish_costly`](crate::Scheduler::finish_costly).
pub struct CostlyPlan {
    pub(crate) eval: Arc<Eval>,
    pub(crate) plan: Plan,
    pub(crate) rest: Option<Rest>,
    pub(crate) gains: u64,
    pub(crate) effort: Effort,
}

impl CostlyPlanning {
    /// This may take seconds.
    pub fn run(self) -> CostlyPlan {
        let Self { state, mut fleet, eval, rest, now, mut ids, gains } = self;
        let (outcome, effort) = plan(&state, &mut fleet, &eval, rest, now, &mut ids, MAX_EFFORT);
        let Planned { plan, rest } =
            outcome.unwrap_or_else(|overrun| given_up(&state, &eval, overrun));
        CostlyPlan { eval, plan, rest, gains, effort }
    }
}

#[derive(Default)]
struct Known {
    /// The index of the version that was found costly.
    version: u64,
    /// Its last plan did nothing.
    was_idle: bool,
    /// The evaluation that was last planned all at once, and how often.
    attempts: Option<(EvalId, u32)>,
}

#[derive(Default)]
pub(crate) struct CostlyJobs {
    known: BTreeMap<JobKey, Known>,
    ready: Turns,
}

fn version_of(state: &State, job: &JobKey) -> u64 {
    state.job(job).map_or(0, |record| record.current.index)
}

impl CostlyJobs {
    pub(crate) fn has(&self, job: &JobKey) -> bool {
        self.known.contains_key(job)
    }

    pub(crate) fn add(&mut self, state: &State, eval: &Eval) {
        let new = || Known { version: version_of(state, &eval.job), ..Known::default() };
        let known = self.known.entry(eval.job.clone()).or_insert_with(new);
        // One that keeps being woken in vain must not keep the others from their turn.
        self.ready.add(&eval.job, if known.was_idle { 0 } else { eval.priority }, false);
    }

    pub(crate) fn take_next(&mut self) -> Option<JobKey> {
        self.ready.take_next()
    }

    /// Another version may be cheap, and stopping a job always is. Returns true if it lost a turn.
    pub(crate) fn forget_if_changed(&mut self, state: &State, job: &JobKey) -> bool {
        let has_changed =
            self.known.get(job).is_some_and(|known| known.version != version_of(state, job));
        has_changed && self.known.remove(job).is_some() && self.ready.remove(job)
    }

    /// Takes note of a finished plan, and has its evaluation fail if too many like it were dropped.
    pub(crate) fn finish(&mut self, state: &State, planned: &mut CostlyPlan) {
        let CostlyPlan { eval, plan, effort, .. } = planned;
        self.ready.charge(&eval.job, *effort);
        if *effort < QUICK_EFFORT / 2 || state.job(&eval.job).is_none() {
            self.known.remove(&eval.job);
        }
        let Some(known) = self.known.get_mut(&eval.job) else { return };
        known.was_idle = plan.steps.is_empty();
        let earlier = known.attempts.filter(|(id, _)| *id == eval.id).map_or(0, |(_, count)| count);
        let is_whole = plan.all_at_once && plan.conclusion != Conclusion::Unfinished;
        known.attempts = (is_whole && !known.was_idle).then_some((eval.id, earlier + 1));
        if known.attempts.is_some() && earlier == MAX_ATTEMPTS_AT_ONCE {
            let cause = format!(
                "other jobs took this job's room while it was planned, {earlier} times; remove \
                 all_at_once, or split the job"
            );
            *plan = empty_plan(state, eval, Conclusion::Failed { cause });
        }
    }
}
