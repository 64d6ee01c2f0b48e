//! The leader's scheduler: which evaluation is next, against what view.
//!
//! It plans ahead of the log. What an uncommitted plan places is reserved in the fleet, so other
//! jobs need not wait for the disk. One job has one uncommitted plan at most, so reconciling always
//! sees the job's own allocations as they really are.
//!
//! Promise: no batch takes long. A job that cannot be planned quickly is handed out as a
//! [`CostlyPlanning`], for another thread, and holds up only other such jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use waggon_model::acl::AccessKind;
use waggon_model::{Eval, EvalId, EvalStatus, IdPrefix, JobKey, NodeId, Timestamp};
use waggon_state::{Change, Conclusion, EvalStage, Ids, Plan, State};

use crate::agenda::Rests;
use crate::budget::{Effort, Overrun, QUICK_EFFORT, SLICE_EFFORT};
use crate::costly::{CostlyJobs, CostlyPlan, CostlyPlanning};
use crate::fleet::Fleet;
use crate::planner::{Planned, given_up, plan};
use crate::slice::{SLICE_BYTES, SLICE_STEPS, size_of_plan};
use crate::turns::Turns;
use crate::waiting::Waiting;

/// Evaluations looked at for one batch, so that the first of them is soon committed.
const EVALS_PER_BATCH: usize = 256;
/// No further job is begun in a batch that has taken this much.
const BATCH_EFFORT: Effort = 5_000_000;
/// What a turn costs beside its plan.
const TURN: Effort = 10_000;

/// Plans to commit as one command. Hand `evals` to [`Scheduler::settle`] once that is applied.
#[derive(Default)]
pub struct Batch {
    pub plans: Vec<Plan>,
    pub evals: Vec<EvalId>,
    /// Waiting jobs that were tried, and still do not fit.
    pub misfits: usize,
    /// The work that went into it. One is about a nanosecond of a release build.
    pub effort: usize,
    steps: usize,
    bytes: usize,
}

impl Batch {
    fn has_room(&self) -> bool {
        self.steps < SLICE_STEPS && self.bytes < SLICE_BYTES
    }

    fn add(&mut self, plan: Plan) {
        self.steps += plan.steps.len().max(1);
        self.bytes += size_of_plan(&plan);
        self.evals.push(plan.eval);
        self.plans.push(plan);
    }
}

/// Follows the state, queues the jobs that have open evaluations, and plans them in batches.
pub struct Scheduler {
    state: State,
    fleet: Fleet,
    ids: Ids,
    ready: Turns,
    costly: CostlyJobs,
    rests: Rests,
    /// The effort that went into waiting jobs in vain, less what other jobs have had since.
    wasted: Effort,
    delayed: BTreeSet<(Timestamp, JobKey)>,
    waiting: Waiting,
    /// The last job that was taken from those that wait.
    swept: Option<JobKey>,
    /// Evaluations with an uncommitted plan: the job, and `gains` when it was made.
    in_flight: BTreeMap<EvalId, (JobKey, u64)>,
    busy: BTreeSet<JobKey>,
    /// How often room has appeared.
    gains: u64,
}

impl Scheduler {
    /// Rebuilds the queues from the state, as a new leader must.
    pub fn new(state: State, seed: [u64; 2]) -> Self {
        let mut scheduler = Self {
            fleet: Fleet::of(&state),
            state: state.clone(),
            ids: Ids::new(seed),
            ready: Turns::default(),
            costly: CostlyJobs::default(),
            rests: Rests::default(),
            wasted: 0,
            delayed: BTreeSet::new(),
            waiting: Waiting::default(),
            swept: None,
            in_flight: BTreeMap::new(),
            busy: BTreeSet::new(),
            gains: 0,
        };
        let mut open: Vec<_> =
            state.evals(&IdPrefix::default()).filter(|eval| eval.status.is_open()).collect();
        open.sort_by_key(|eval| eval.create_index);
        open.into_iter().for_each(|eval| scheduler.take_up(eval));
        scheduler.wake_all();
        scheduler
    }

    /// Moves on to a newer state. `changes` are all that lead there.
    pub fn absorb<'a>(&mut self, state: State, changes: impl IntoIterator<Item = &'a Change>) {
        self.state = state;
        let (mut changed, mut roomier) = (BTreeSet::new(), BTreeSet::new());
        let (mut rules_changed, mut quota_freed) = (false, false);
        // The namespaces in which a volume may have come, or come free.
        let mut volumes_changed = BTreeSet::new();
        for change in changes {
            match change {
                Change::Alloc(delta) => {
                    let held = |alloc: Option<&Arc<waggon_model::Alloc>>| {
                        alloc.is_some_and(|alloc| alloc.is_holding())
                    };
                    quota_freed |= delta.before().is_some_and(|alloc| alloc.is_live())
                        && !delta.after().is_some_and(|alloc| alloc.is_live())
                        && self.state.has_quota(&delta.row().job.namespace);
                    match (held(delta.before()), held(delta.after())) {
                        (true, false) => {
                            if !delta.row().held.volumes.is_empty() {
                                volumes_changed.insert(&delta.row().job.namespace);
                            }
                            // It may have kept its own job from other nodes than this one.
                            self.waiting.wake(&delta.row().job);
                            self.gains += u64::from(self.busy.contains(&delta.row().job));
                            roomier.insert(delta.row().node)
                        }
                        (false, true) => changed.insert(delta.row().node),
                        _ => false,
                    };
                }
                Change::Node(delta) => drop(roomier.insert(delta.row().info.id)),
                Change::Service(_) | Change::Server(_) | Change::AgentService(_) => {}
                Change::Eval(delta) => self.follow(delta.row()),
                Change::Access(delta) => {
                    rules_changed |=
                        matches!(delta.row().key().0, AccessKind::Quota | AccessKind::Namespace);
                }
                Change::Settings | Change::Pool(_) => rules_changed = true,
                Change::Variable(_) | Change::RootKey(_) | Change::Intention(_) => {}
                Change::JoinToken(_) | Change::Enrolment(_) => {}
                Change::CsiVolume(delta) => {
                    _ = volumes_changed.insert(&delta.row().spec.key.namespace)
                }
                Change::HostVolume(delta) => _ = volumes_changed.insert(&delta.row().key.namespace),
                Change::StickyClaim(delta) => {
                    volumes_changed
                        .extend(delta.after().is_none().then_some(&delta.row().key.job.namespace));
                }
                Change::Attachment(_) | Change::VolumeUser(_) | Change::Claims(_) => {}
                Change::Job(delta) => self.follow_job(&delta.row().key),
                Change::Summary(_) | Change::Deployment(_) => {}
            }
        }
        changed.union(&roomier).for_each(|node| self.fleet.refresh(&self.state, *node));
        self.wake_for(roomier, quota_freed);
        for namespace in volumes_changed {
            self.waiting.wake_volume_users(namespace);
            self.gains += 1;
        }
        if rules_changed {
            self.wake_all();
        }
    }

    /// When `next_batch` will have work that it has not now.
    pub fn next_due(&self) -> Option<Timestamp> {
        self.delayed.first().map(|(time, _)| *time)
    }

    /// Whether any job is ready to be planned, and the scheduler is not paused.
    pub fn has_work(&self) -> bool {
        (!self.ready.is_empty() || self.waiting.is_awake()) && !self.state.scheduler_config().paused
    }

    /// Plans the next jobs in the queue, up to a limit of effort.
    pub fn next_batch(&mut self, now: Timestamp) -> Batch {
        while let Some((_, job)) = self.delayed.first().filter(|(time, _)| *time <= now).cloned() {
            self.delayed.pop_first();
            self.enqueue(&job, false);
        }
        let (mut batch, mut effort) = (Batch::default(), 0);
        for _ in 0..EVALS_PER_BATCH {
            let has_room = self.has_work() && effort < BATCH_EFFORT && batch.has_room();
            let Some(job) = has_room.then(|| self.next_job(&mut effort)).flatten() else { break };
            let Some(eval) = self.next_eval(&job, now) else { continue };
            let (outcome, spent) = match self.costly.has(&job) {
                true => (Err(Overrun::Time), 0),
                false => {
                    let Self { state, fleet, rests, ids, .. } = self;
                    plan(state, fleet, &eval, rests.take(&job), now, ids, QUICK_EFFORT)
                }
            };
            effort += TURN + spent;
            self.ready.charge(&job, TURN + spent);
            if outcome.is_err() {
                self.fleet.release(&self.state, eval.id);
            }
            if matches!(outcome, Err(Overrun::Time)) {
                self.costly.add(&self.state, &eval);
                self.busy.insert(job);
                continue;
            }
            let Planned { plan, rest } =
                outcome.unwrap_or_else(|overrun| given_up(&self.state, &eval, overrun));
            self.rests.keep(&self.state, &job, rest);
            self.wasted = match eval.status == EvalStatus::Blocked && is_still_blocked(&eval, &plan)
            {
                true => self.wasted + TURN + spent,
                false => self.wasted.saturating_sub(TURN + spent),
            };
            self.add_plan(&mut batch, &eval, plan, self.gains);
        }
        Batch { effort, ..batch }
    }

    /// Hands out the next job that is too costly for a batch. One at a time bounds their memory.
    pub fn next_costly(&mut self, now: Timestamp) -> Option<CostlyPlanning> {
        while !self.state.scheduler_config().paused {
            let job = self.costly.take_next()?;
            let Some(eval) = self.next_eval(&job, now) else {
                self.resume(&job);
                continue;
            };
            let (state, fleet, gains) = (self.state.clone(), self.fleet.clone(), self.gains);
            let ids = Ids::new([self.ids.number(), self.ids.number()]);
            let rest = self.rests.take(&job);
            return Some(CostlyPlanning { state, fleet, eval, rest, now, ids, gains });
        }
        None
    }

    /// Returns what there is to commit for a costly job.
    pub fn finish_costly(&mut self, mut planned: CostlyPlan) -> Batch {
        self.costly.finish(&self.state, &mut planned);
        let CostlyPlan { eval, plan, rest, gains, effort } = planned;
        self.rests.keep(&self.state, &eval.job, rest);
        let mut batch = Batch { effort, ..Batch::default() };
        self.add_plan(&mut batch, &eval, plan, gains);
        if batch.plans.is_empty() {
            self.resume(&eval.job);
            // It may have missed room that appeared meanwhile.
            if gains != self.gains {
                self.enqueue(&eval.job, true);
            }
        }
        batch
    }

    /// `gains` is from when the plan was begun.
    fn add_plan(&mut self, batch: &mut Batch, eval: &Eval, plan: Plan, gains: u64) {
        if eval.status == EvalStatus::Blocked {
            if is_still_blocked(eval, &plan) {
                batch.misfits += 1;
                self.waiting.note_misfit();
                // Under new rules the job may no longer be like those behind it.
                return self.follow(eval);
            }
            let next_in_line = self.waiting.remove(&eval.job);
            next_in_line.into_iter().for_each(|next| self.enqueue(&next, true));
        }
        self.waiting.note_placement();
        self.busy.insert(eval.job.clone());
        self.in_flight.insert(eval.id, (eval.job.clone(), gains));
        // A plan that changes nothing would be the same for each evaluation with the same cause.
        let is_idle = plan.steps.is_empty() && plan.rollout.is_none();
        let is_final = !matches!(plan.conclusion, Conclusion::Failed { .. });
        let model = (is_idle && is_final).then(|| plan.clone());
        batch.add(plan);
        let Some(model) = model else { return };
        let alike = self.state.evals_in(&eval.job, EvalStage::Due).filter(|other| {
            other.id != eval.id && other.trigger == eval.trigger && other.modify_index <= model.seen
        });
        for other in alike {
            if !batch.has_room() {
                break;
            }
            batch.add(Plan { eval: other.id, ..model.clone() });
        }
    }

    /// The plans of these evaluations were applied or dropped, and that state has been absorbed.
    pub fn settle(&mut self, evals: &[EvalId]) {
        for id in evals {
            let Some((job, gains)) = self.in_flight.remove(id) else { continue };
            let freed = self.fleet.release(&self.state, *id);
            self.resume(&job);
            // It may have missed room that appeared meanwhile, or its plan was a slice.
            let blocked = self.state.evals_in(&job, EvalStage::Blocked).next();
            if blocked.is_some_and(|eval| gains != self.gains || eval.id == *id) {
                self.enqueue(&job, true);
            }
            let quota_freed = !freed.is_empty() && self.state.has_quota(&job.namespace);
            self.wake_for(freed.into_iter().collect(), quota_freed);
        }
    }

    fn follow_job(&mut self, job: &JobKey) {
        if self.costly.forget_if_changed(&self.state, job) {
            self.resume(job);
            self.enqueue(job, true);
        }
    }

    /// Takes up the evaluations of a job that was busy.
    fn resume(&mut self, job: &JobKey) {
        self.busy.remove(job);
        for eval in self.state.open_evals_of(job).cloned().collect::<Vec<_>>() {
            self.take_up(&eval);
        }
    }

    /// The sweep keeps one job among the ready ones, where priority decides. Room may keep appearing
    /// that is of use to no waiting job, so a sweep that has wasted much lets the ready jobs go first.
    fn next_job(&mut self, effort: &mut Effort) -> Option<JobKey> {
        if self.ready.is_empty() {
            self.wasted = 0;
        }
        while self.wasted < SLICE_EFFORT
            && !self.swept.as_ref().is_some_and(|job| self.ready.has(job))
        {
            let before = *effort;
            self.swept = self.waiting.next_hopeful(&self.state, &self.fleet, effort);
            self.wasted += *effort - before;
            let Some(job) = self.swept.clone() else { break };
            self.enqueue(&job, true);
        }
        self.ready.take_next()
    }

    /// The oldest that is due, or else the blocked one.
    fn next_eval(&self, job: &JobKey, now: Timestamp) -> Option<Arc<Eval>> {
        let due = self
            .state
            .open_evals_of(job)
            .filter(|eval| eval.wait_until.is_none_or(|time| time <= now));
        due.min_by_key(|eval| (eval.status == EvalStatus::Blocked, eval.create_index)).cloned()
    }

    fn follow(&mut self, changed: &Eval) {
        self.rests.forget_if_closed(&self.state, &changed.job);
        match self.state.eval(changed.id).filter(|eval| eval.status.is_open()).cloned() {
            Some(eval) => self.take_up(&eval),
            None if self.state.evals_in(&changed.job, EvalStage::Blocked).next().is_some() => {}
            None => {
                // It may have been woken as the head of its line, so the next takes that turn.
                let next_in_line = self.waiting.remove(&changed.job);
                next_in_line.into_iter().for_each(|next| self.enqueue(&next, true));
            }
        }
    }

    fn take_up(&mut self, eval: &Eval) {
        match (eval.status, eval.wait_until) {
            (EvalStatus::Blocked, _) => {
                let next_in_line = self.waiting.add(&self.state, eval);
                next_in_line.into_iter().for_each(|next| self.enqueue(&next, true));
            }
            (_, Some(time)) => drop(self.delayed.insert((time, eval.job.clone()))),
            (_, None) if self.busy.contains(&eval.job) => {}
            (_, None) => self.ready.add(&eval.job, eval.priority, false),
        }
    }

    fn enqueue(&mut self, job: &JobKey, was_waiting: bool) {
        let priority = self.state.open_evals_of(job).map(|eval| eval.priority).max();
        let Some(priority) = priority else { return };
        if self.busy.contains(job) {
            // Settling takes it up again, and must see that it missed a turn.
            self.gains += u64::from(was_waiting);
            return;
        }
        self.ready.add(job, priority, was_waiting);
    }

    fn wake_for(&mut self, roomier: BTreeSet<NodeId>, quota_freed: bool) {
        if self.waiting.wake_for(&self.fleet, roomier, quota_freed) {
            (self.gains, self.swept) = (self.gains + 1, None);
        }
    }

    fn wake_all(&mut self) {
        self.waiting.wake_all();
        (self.gains, self.swept) = (self.gains + 1, None);
    }
}

/// Whether the plan leaves its job blocked as it was. Such a plan is not worth a write.
fn is_still_blocked(blocked: &Eval, plan: &Plan) -> bool {
    let Conclusion::Complete { failures } = &plan.conclusion else { return false };
    // Earlier slices may have placed some of what it waited for.
    let [was, is] = [&blocked.failures, failures]
        .map(|failures| failures.iter().map(|(group, failure)| (group, failure.unplaced)));
    let fails = !failures.is_empty() && was.eq(is);
    fails && plan.steps.is_empty() && plan.rollout.is_none()
}
