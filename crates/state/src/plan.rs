//! A plan, and the check that it passes as it is applied.
//!
//! The scheduler planned on an older state, and other commands have raced with it. A step that no
//! longer holds is dropped and the evaluation stays open, so the scheduler plans again.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use waggon_model::{
    Alloc, AllocId, Capacity, DeploymentId, DeploymentStatus, DiskClaim, Eval, EvalId, EvalStatus,
    Failure, GroupName, JobKey, Reach, Rollout, StopReason, Timestamp, Trigger,
};

use crate::txn::Txn;
use crate::{ADDRESS_LEVEL, Claims, EvalStage, SUCCESSION_LEVEL, State, Usage};

/// How long after a failed evaluation its job is looked at again.
const RETRY_AFTER_FAILURE: std::time::Duration = std::time::Duration::from_secs(60);

/// The changes that the scheduler proposes for one evaluation. The state checks them as it applies
/// them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub eval: EvalId,
    /// When the leader that made it took over. A later leader's state drops the plan.
    #[serde(rename = "reign")]
    pub leader_index: u64,
    /// The index of the state that it was made on.
    pub seen: u64,
    /// The job's `JobModifyIndex` then; None if the job was gone.
    pub job_index: Option<u64>,
    /// The deployment of that version then.
    pub deployment: Option<(DeploymentId, DeploymentStatus)>,
    pub all_at_once: bool,
    pub rollout: Option<RolloutStep>,
    pub steps: Vec<Step>,
    pub reach: Option<Reach>,
    pub conclusion: Conclusion,
}

/// One change of a plan.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    Place(Box<Placement>),
    Stop {
        alloc: AllocId,
        reason: StopReason,
    },
    /// Moves a running allocation to the job's current version.
    Update {
        alloc: AllocId,
        deployment: Option<DeploymentId>,
    },
    /// Has failed allocations looked at again once their reschedule delay has passed.
    Delay {
        allocs: Vec<AllocId>,
        until: Timestamp,
    },
    /// Says whether an heir is expected for the sticky disk of a place's last allocation.
    ClaimDisk {
        alloc: AllocId,
        claim: Option<DiskClaim>,
    },
}

/// A new allocation, with the allocations that stop if it is placed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Placement {
    pub alloc: Alloc,
    /// Allocations that stop only if this one is placed: its predecessor and those it preempts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stops: Vec<(AllocId, StopReason)>,
}

/// What a plan does to its job's deployment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RolloutStep {
    Start { id: DeploymentId, groups: BTreeMap<GroupName, Rollout> },
    Promote,
    Succeed,
    Fail,
}

/// How a plan leaves its evaluation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Conclusion {
    /// This is a slice, and more follow.
    Unfinished,
    Complete {
        failures: BTreeMap<GroupName, Failure>,
    },
    /// The scheduler could not plan at all.
    Failed {
        cause: String,
    },
    /// Planning passed a limit, as it would again. Unlike a failure, this is not retried.
    Refused {
        cause: String,
    },
}

/// What a step places, and which of its job's own allocations it stops.
type Effects<'a> = (Option<&'a Alloc>, Option<AllocId>);

impl Plan {
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(self.conclusion, Conclusion::Refused { .. })
    }
}

impl Placement {
    fn effects(&self) -> Effects<'_> {
        let is_stopped = |id: &AllocId| self.stops.iter().any(|(stopped, _)| stopped == id);
        (Some(&self.alloc), self.alloc.previous.filter(is_stopped))
    }
}

impl Step {
    fn effects(&self) -> Effects<'_> {
        match self {
            Self::Place(placement) => placement.effects(),
            Self::Stop { alloc, .. } => (None, Some(*alloc)),
            Self::Update { .. } | Self::Delay { .. } | Self::ClaimDisk { .. } => (None, None),
        }
    }
}

impl State {
    /// Whether its client has reported a lost address, and its node still lacks one. An address
    /// that returns is in the node's registration before it is in a report.
    pub fn is_stranded(&self, alloc: &Alloc) -> bool {
        let is_offered = |ip| {
            let node = self.node(alloc.node);
            node.is_some_and(|node| {
                node.info.networks.addresses.iter().any(|address| address.ip == ip)
            })
        };
        alloc.has_lost_address() && !alloc.held.ports.iter().all(|port| is_offered(port.host_ip))
    }

    fn still_holds(&self, plan: &Plan, job: &JobKey) -> bool {
        let deployment =
            self.current_deployment(job).map(|deployment| (deployment.id, deployment.status));
        plan.leader_index == self.leader_index()
            && plan.job_index == self.job(job).map(|record| record.current.index)
            && plan.deployment == deployment
    }

    /// `usage` is that of the placement's node.
    fn admits(&self, placement: &Placement, usage: Option<&Usage>, claims: &Claims) -> bool {
        let alloc = &placement.alloc;
        let Some(node) = self.node(alloc.node).filter(|node| node.is_open()) else { return false };
        let previous = alloc.previous.and_then(|id| self.alloc(id));
        let has_its_address_back = |previous: &Alloc| {
            placement.stops.contains(&(previous.id, StopReason::AddressLost))
                && previous.is_live()
                && !self.is_stranded(previous)
        };
        if previous
            .is_some_and(|previous| previous.next.is_some() || has_its_address_back(previous))
            || self.revision(alloc.revision).is_none()
            || self.alloc(alloc.id).is_some()
        {
            return false;
        }
        let is_leaving = |previous: &&Arc<Alloc>| {
            previous.stop.is_some() || alloc.migrated || placement.effects().1 == Some(previous.id)
        };
        let leaving = previous.filter(is_leaving).map(|previous| previous.id);
        if !self.admits_claims(claims, alloc, leaving, &node.info) {
            return false;
        }
        let usage = match usage {
            Some(usage) => usage,
            None => &Usage::default(),
        };
        let fits_beside = |usage: &Usage| {
            usage.admits(&node.info, &alloc.held)
                && (!self.has_reached(ADDRESS_LEVEL)
                    || usage.admits_on_networks(&node.info, &alloc.held))
        };
        if alloc.awaits.is_empty() {
            return fits_beside(usage);
        }
        let awaited = alloc.awaits.iter().filter_map(|id| self.alloc(*id)).map(Arc::as_ref);
        let mut holders = awaited.clone().filter(|awaited| awaited.is_holding());
        holders.all(|awaited| usage.can_hand_over(awaited.id))
            && fits_beside(&usage.beside_heir(awaited))
    }

    /// Whether the quota has room for these steps of one job, taken together.
    fn quota_admits<'a>(&self, job: &JobKey, steps: impl Iterator<Item = Effects<'a>>) -> bool {
        let Some(allowance) = self.allowance(job) else { return true };
        let (mut wanted, mut freed) = (Capacity::default(), Capacity::default());
        for (placed, stopped) in steps {
            let leaving = stopped.and_then(|id| self.alloc(id)).filter(|alloc| alloc.is_live());
            wanted = wanted + placed.map(|alloc| alloc.held.capacity).unwrap_or_default();
            freed = freed + leaving.map(|alloc| alloc.held.capacity).unwrap_or_default();
        }
        wanted == Capacity::default() || allowance.shortfall(wanted, freed).is_none()
    }

    fn admits_all(&self, steps: &[Step]) -> bool {
        let (mut trial, mut claims) = (BTreeMap::new(), self.claims().clone());
        steps.iter().all(|step| {
            let Step::Place(placement) = step else { return true };
            let node = placement.alloc.node;
            let so_far = || self.usage(node).map(|usage| (**usage).clone()).unwrap_or_default();
            let usage: &mut Usage = trial.entry(node).or_insert_with(so_far);
            let fits = self.admits(placement, Some(usage), &claims);
            claims.add(&placement.alloc);
            usage.add(&placement.alloc);
            fits
        })
    }
}

impl Txn<'_> {
    pub(crate) fn apply_plan(&mut self, plan: Plan) {
        let open = self.state.eval(plan.eval).filter(|eval| eval.status.is_open());
        let Some(eval) = open.filter(|eval| self.state.still_holds(&plan, &eval.job)).cloned()
        else {
            return;
        };
        let fits_quota =
            || self.state.quota_admits(&eval.job, plan.steps.iter().map(Step::effects));
        if plan.all_at_once && !(self.state.admits_all(&plan.steps) && fits_quota()) {
            return;
        }
        if let Some(RolloutStep::Start { id, groups }) = &plan.rollout {
            self.start_deployment(*id, &eval.job, groups.clone());
        }
        let mut is_whole = true;
        self.for_many(plan.steps, |txn, step| is_whole &= txn.take_step(&eval, step));
        let active = self
            .state
            .current_deployment(&eval.job)
            .filter(|deployment| deployment.status.is_active());
        let deployment = active.map(|deployment| deployment.id);
        if !is_whole || plan.conclusion == Conclusion::Unfinished {
            return;
        }
        // Submitting a version whose rollout has failed must not look like a success.
        let failed = plan.deployment.filter(|(_, status)| {
            *status == DeploymentStatus::Failed && eval.trigger == Trigger::JobRegister
        });
        let named = deployment.or(failed.map(|(id, _)| id));
        self.conclude(
            Eval { deployment: named, reach: plan.reach, ..(*eval).clone() },
            plan.conclusion,
        );
        if eval.modify_index > plan.seen {
            self.reconsider(&eval.job, eval.trigger, eval.node);
        }
        match (plan.rollout, deployment) {
            (Some(RolloutStep::Succeed), Some(id)) => self.complete_deployment(id, &eval.job),
            (Some(RolloutStep::Fail), Some(id)) => {
                self.fail_deployment(id, "due to unhealthy allocations");
            }
            // A canary may have failed since, and that has caused its own evaluation.
            (Some(RolloutStep::Promote), Some(id)) if self.promote(id, &[]).is_ok() => {
                self.reconsider(&eval.job, Trigger::DeploymentWatcher, None);
            }
            _ => {}
        }
    }

    /// Returns false if the step no longer holds.
    fn take_step(&mut self, eval: &Eval, step: Step) -> bool {
        match step {
            Step::Place(placement) => return self.place(*placement),
            Step::Stop { alloc, reason } => self.stop_alloc(alloc, reason),
            Step::Update { alloc, deployment } => {
                let is_live = self.state.alloc(alloc).is_some_and(|alloc| alloc.is_live());
                let version = self.state.job(&eval.job).map(|record| record.current.clone());
                let Some(version) = version.filter(|_| is_live) else { return false };
                let keeps_pace = self.state.has_reached(SUCCESSION_LEVEL);
                self.assign(alloc, |alloc| {
                    // A drain goes on waiting for one that has moved and is not yet healthy.
                    alloc.migrated &= keeps_pace && !alloc.is_healthy();
                    (alloc.revision, alloc.job_version) = (version.revision, version.number);
                    (alloc.eval, alloc.deployment) = (eval.id, deployment);
                    (alloc.canary, alloc.paused) = (false, false);
                });
            }
            Step::ClaimDisk { alloc, claim } => self.claim_place(alloc, claim),
            Step::Delay { allocs, until } => {
                let followup = self.follow_up(eval, Trigger::AllocFailure, until);
                for alloc in allocs {
                    self.assign(alloc, |alloc| alloc.followup = Some(followup));
                }
            }
        }
        true
    }

    fn place(&mut self, placement: Placement) -> bool {
        let usage = self.state.usage(placement.alloc.node).map(Arc::as_ref);
        let effects = std::iter::once(placement.effects());
        if !self.state.admits(&placement, usage, self.state.claims())
            || !self.state.quota_admits(&placement.alloc.job, effects)
        {
            return false;
        }
        let Placement { mut alloc, stops } = placement;
        self.inherit_disk(&mut alloc);
        for (id, reason) in stops {
            self.stop_alloc(id, reason);
            if let (StopReason::PreemptedBy(_), Some(victim)) = (reason, self.state.alloc(id)) {
                self.reconsider(&victim.job.clone(), Trigger::Preemption, None);
            }
        }
        if let Some(previous) = alloc.previous.and_then(|id| self.state.alloc(id)) {
            alloc.held_back = previous.stop.is_some()
                && previous.is_present()
                && !alloc.awaits.contains(&previous.id);
            self.put_alloc(Alloc { next: Some(alloc.id), ..(**previous).clone() });
        }
        (alloc.create_index, alloc.assign_index) = (self.index, self.index);
        alloc.create_time = self.now;
        if let Some((job, node)) =
            self.state.revision(alloc.revision).zip(self.state.node(alloc.node))
        {
            alloc.settle_references(job, &node.info);
        }
        self.put_alloc(alloc);
        true
    }

    fn follow_up(&mut self, eval: &Eval, trigger: Trigger, time: Timestamp) -> EvalId {
        let draft = self.draft_eval(&eval.job, trigger);
        let id = draft.id;
        self.put_eval(Eval { wait_until: Some(time), previous: Some(eval.id), ..draft });
        id
    }

    fn conclude(&mut self, mut eval: Eval, conclusion: Conclusion) {
        match conclusion {
            Conclusion::Unfinished => {}
            Conclusion::Failed { cause } => {
                self.follow_up(&eval, Trigger::FailedFollowUp, self.now + RETRY_AFTER_FAILURE);
                self.put_eval(Eval { status: EvalStatus::Failed, description: cause, ..eval });
            }
            Conclusion::Refused { cause } => {
                self.cancel_superseded(&eval);
                self.put_eval(Eval { status: EvalStatus::Failed, description: cause, ..eval });
            }
            Conclusion::Complete { failures } => {
                self.cancel_superseded(&eval);
                self.count_queued(&eval.job, &failures);
                if !failures.is_empty() {
                    let draft = self.draft_eval(&eval.job, Trigger::QueuedAllocs);
                    eval.blocked = Some(draft.id);
                    let (status, previous) = (EvalStatus::Blocked, Some(eval.id));
                    self.put_eval(Eval { status, previous, failures: failures.clone(), ..draft });
                }
                self.put_eval(Eval { status: EvalStatus::Complete, failures, ..eval });
            }
        }
    }

    /// A job has one blocked evaluation at most, and a stopped job waits for nothing.
    fn cancel_superseded(&mut self, by: &Eval) {
        let is_stopped = self.state.job(&by.job).is_none_or(|record| record.current.stop);
        let delayed = self.state.evals_in(&by.job, EvalStage::Delayed).take_while(|_| is_stopped);
        let waiting = self.state.evals_in(&by.job, EvalStage::Blocked).chain(delayed);
        let superseded = waiting.filter(|eval| eval.id != by.id);
        for eval in superseded.cloned().collect::<Vec<_>>() {
            let description = format!("superseded by evaluation {}", by.id);
            self.put_eval(Eval { status: EvalStatus::Canceled, description, ..(*eval).clone() });
        }
    }

    fn count_queued(&mut self, job: &JobKey, failures: &BTreeMap<GroupName, Failure>) {
        let queued = |group: &GroupName| failures.get(group).map_or(0, |failure| failure.unplaced);
        let mut groups = self.state.summary(job).into_iter().flat_map(|summary| &summary.groups);
        if groups.any(|(name, group)| group.queued != queued(name)) {
            self.edit_summary(job, |summary| {
                summary.groups.iter_mut().for_each(|(name, group)| group.queued = queued(name));
            });
        }
    }
}
