//! What should exist: compares a job with its allocations, and says nothing about where.
//!
//! Each allocation gets one [`standing::Standing`]. `counted` then handles service and batch groups,
//! and `per_node` system and sysbatch groups. Both keep to the pace that `rollout` allows.

mod compare;
mod counted;
mod disks;
mod per_node;
mod reschedule;
mod rollout;
mod standing;

use std::collections::BTreeMap;

use waggon_model::job::{Group, Job};
use waggon_model::{
    Alloc, AllocId, DeploymentId, DeploymentStatus, DiskClaim, Eval, JobRecord, NodeId, Reschedule,
    RevisionId, StopReason, Timestamp,
};
use waggon_state::{Ids, RolloutStep, State};

pub use self::compare::needs_new_tasks;
use self::rollout::Progress;
use crate::budget::{Budget, cost};
use crate::fleet::Fleet;
use crate::volumes::Seeker;

#[derive(Default)]
pub(crate) struct Wanted<'a> {
    /// All of the job's allocations.
    pub(crate) allocs: Vec<&'a Alloc>,
    pub(crate) groups: Vec<GroupWanted<'a>>,
    /// Allocations of a job or a group that is no longer to run.
    pub(crate) orphans: Vec<(&'a Alloc, StopReason)>,
    pub(crate) rollout: Option<RolloutStep>,
    /// The claims on sticky disks that are to change.
    pub(crate) disk_claims: Vec<(AllocId, Option<DiskClaim>)>,
}

pub(crate) struct GroupWanted<'a> {
    /// The current version.
    pub(crate) spec: Spec<'a>,
    pub(crate) stops: Vec<(&'a Alloc, StopReason)>,
    /// The allocations to update in place.
    pub(crate) updates: Vec<&'a Alloc>,
    /// Failed allocations, by the time at which they are to be replaced.
    pub(crate) delays: BTreeMap<Timestamp, Vec<AllocId>>,
    pub(crate) slots: Vec<Slot<'a>>,
    /// Allocations that need replacing, and wait for their turn in a rollout.
    pub(crate) deferred: u32,
    /// Allocations that stay as they are.
    pub(crate) kept: u32,
    /// The deployment that allocations of the current version join.
    pub(crate) deployment: Option<DeploymentId>,
    /// It should run on every node that suits it, and none does.
    pub(crate) suits_no_node: bool,
    /// Allocations that will be replaced, though not by one of `slots`.
    awaiting_heir: Vec<AllocId>,
    /// Failed allocations that only an operator's action will replace.
    parked: Vec<AllocId>,
    progress: Progress,
}

/// One version of a job, and one of its groups.
#[derive(Clone, Copy)]
pub(crate) struct Spec<'a> {
    pub(crate) revision: RevisionId,
    pub(crate) version: u64,
    pub(crate) job: &'a Job,
    pub(crate) group: &'a Group,
    /// Where the group stands among that version's.
    pub(crate) position: usize,
}

/// An allocation that is to be placed.
pub(crate) struct Slot<'a> {
    pub(crate) spec: Spec<'a>,
    pub(crate) index: u32,
    /// This is set if only one node will do.
    pub(crate) node: Option<NodeId>,
    pub(crate) previous: Option<&'a Alloc>,
    /// This is set if the predecessor is to stop only once the new allocation is placed.
    pub(crate) stops_previous: Option<StopReason>,
    pub(crate) canary: bool,
    pub(crate) migrated: bool,
    pub(crate) reschedules: Vec<Reschedule>,
}

impl<'a> Slot<'a> {
    fn new(spec: Spec<'a>, index: u32) -> Self {
        Self {
            spec,
            index,
            node: None,
            previous: None,
            stops_previous: None,
            canary: false,
            migrated: false,
            reschedules: Vec::new(),
        }
    }

    pub(crate) fn seeker(&self) -> Seeker {
        let is_leaving =
            |previous: &&Alloc| self.migrated || previous.stop.or(self.stops_previous).is_some();
        Seeker { index: self.index, leaving: self.previous.filter(is_leaving).map(|it| it.id) }
    }

    fn replacing(previous: &'a Alloc, spec: Spec<'a>, stop: Option<StopReason>) -> Self {
        Self { previous: Some(previous), stops_previous: stop, ..Self::new(spec, previous.index) }
    }
}

impl<'a> GroupWanted<'a> {
    fn new(spec: Spec<'a>) -> Self {
        Self {
            spec,
            stops: Vec::new(),
            updates: Vec::new(),
            delays: BTreeMap::new(),
            slots: Vec::new(),
            deferred: 0,
            kept: 0,
            deployment: None,
            suits_no_node: false,
            awaiting_heir: Vec::new(),
            parked: Vec::new(),
            progress: Progress::default(),
        }
    }
}

/// What the reconciling of one group may look at.
#[derive(Clone, Copy)]
struct GroupContext<'a> {
    budget: &'a Budget,
    state: &'a State,
    eval: &'a Eval,
    now: Timestamp,
    record: &'a JobRecord,
    /// The current version.
    spec: Spec<'a>,
}

impl<'a> GroupContext<'a> {
    /// The version that an allocation runs.
    fn spec_of(&self, alloc: &Alloc) -> Option<Spec<'a>> {
        self.spec_in(alloc.revision, alloc.job_version)
    }

    /// This group, in another version of the job.
    fn spec_in(&self, revision: RevisionId, version: u64) -> Option<Spec<'a>> {
        let (job, name) = (self.state.revision(revision)?, &self.spec.group.name);
        // Groups seldom move between versions, so a job of many is seldom searched.
        let is_this = |group: &Group| group.name == *name;
        let unmoved =
            Some(self.spec.position).filter(|at| job.groups.get(*at).is_some_and(is_this));
        let position = unmoved.or_else(|| {
            self.budget.spend(cost::ITEM / 4 * job.groups.len());
            job.groups.iter().position(is_this)
        })?;
        Some(Spec { revision, version, job, group: &job.groups[position], position })
    }

    /// The version that takes an allocation's place while the current one may not spread. That is
    /// its own, unless its own has failed and been superseded: then it is the newest stable one.
    fn fallback_for(&self, alloc: &Alloc) -> Option<Spec<'a>> {
        let has_failed = !self.record.is_current(alloc)
            && self.state.deployments_of(&alloc.job).any(|deployment| {
                self.budget.spend(cost::TEST);
                deployment.status == DeploymentStatus::Failed
                    && deployment.job_version == alloc.job_version
                    && deployment.job_create_index == self.record.create_index
            });
        let stable = || {
            let version = self.record.versions().find(|version| version.stable)?;
            self.spec_in(version.revision, version.number)
        };
        has_failed.then(stable).flatten().or_else(|| self.spec_of(alloc))
    }
}

pub(crate) fn reconcile<'a>(
    budget: &'a Budget,
    state: &'a State,
    fleet: &Fleet,
    eval: &'a Eval,
    now: Timestamp,
    ids: &mut Ids,
) -> Wanted<'a> {
    budget.spend(cost::ALLOC * state.count_allocs_of(&eval.job));
    let mut by_group: BTreeMap<_, Vec<&Alloc>> = BTreeMap::new();
    let mut wanted = Wanted::default();
    wanted.allocs.extend(state.allocs_of(&eval.job).map(|alloc| &**alloc));
    for &alloc in &wanted.allocs {
        by_group.entry(&alloc.group).or_default().push(alloc);
    }
    let current = state.current_job(&eval.job).filter(|(record, _)| !record.current.stop);
    if let Some((record, job)) = current.filter(|(_, job)| !job.is_launcher()) {
        let (revision, version) = (record.current.revision, record.current.number);
        for (position, group) in job.groups.iter().enumerate() {
            budget.spend(cost::BLOCK);
            let spec = Spec { revision, version, job, group, position };
            let scene = GroupContext { budget, state, eval, now, record, spec };
            let mut allocs = by_group.remove(&group.name).unwrap_or_default();
            // What a purged job of this name has finished with is not this job's history.
            allocs.retain(|alloc| alloc.is_holding() || alloc.create_index > record.create_index);
            allocs.sort_by_cached_key(|alloc| (alloc.index, alloc.create_index));
            wanted.groups.push(match job.kind.is_system() {
                true => per_node::reconcile(scene, fleet, &allocs),
                false => counted::reconcile(scene, &allocs),
            });
        }
        wanted.rollout = rollout::next_step(state, record, &mut wanted.groups, ids);
    }
    let reason = if current.is_some() { StopReason::NotNeeded } else { StopReason::JobStopped };
    let orphans = by_group.into_values().flatten().filter(|alloc| alloc.is_live());
    wanted.orphans = orphans.map(|alloc| (alloc, reason)).collect();
    wanted.disk_claims = disks::claims(state, &wanted);
    wanted
}
