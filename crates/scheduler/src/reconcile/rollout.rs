//! How fast a group may move to its new version, and when a deployment starts and ends.

use std::collections::BTreeMap;

use waggon_model::job::UpdateStrategy;
use waggon_model::{Alloc, DeploymentId, DeploymentStatus, JobRecord, Rollout};
use waggon_state::{Ids, RolloutStep, State};

use super::standing::{Age, Member, Standing};
use super::{GroupContext, GroupWanted};

/// What a group's reconciling tells the deployment.
#[derive(Default)]
pub(super) struct Progress {
    /// The group's part in a deployment that should start now.
    opening: Option<Rollout>,
    is_finished: bool,
    healthy_canaries: u32,
    has_unhealthy: bool,
}

/// The rules that a group is under for now.
pub(super) struct RolloutRules<'a> {
    strategy: Option<&'a UpdateStrategy>,
    /// The deployment of the current version, if the group is part of it.
    deployment: Option<(DeploymentId, DeploymentStatus)>,
    /// The current version has had neither a deployment nor an allocation of this group.
    is_opening: bool,
    /// How many canaries should run; none once they are promoted.
    pub(super) canaries: u32,
}

impl<'a> RolloutRules<'a> {
    /// `canaries` turns the strategy's `canary` into a number of allocations.
    pub(super) fn of(
        scene: GroupContext<'a>,
        members: &[Member<'_>],
        canaries: impl Fn(u32) -> u32,
    ) -> Self {
        let group = scene.spec.group;
        let strategy = group
            .update
            .as_ref()
            .filter(|strategy| strategy.max_parallel > 0 && !scene.spec.job.kind.is_batch());
        let current = scene.state.current_deployment(&scene.eval.job);
        let rollout = current.and_then(|deployment| deployment.groups.get(&group.name));
        let is_opening = strategy.is_some()
            && current.is_none()
            && !members.iter().any(|member| scene.record.is_current(member.alloc));
        // The canaries of an earlier deployment are withdrawn, so they are nothing to replace.
        let replaces = members.iter().any(|member| member.is_obsolete() && !member.alloc.canary);
        let canaries = match (rollout, strategy) {
            (Some(rollout), _) if rollout.awaits_promotion() => rollout.desired_canaries,
            (None, Some(strategy)) if is_opening && replaces && !is_rollback(scene) => {
                canaries(strategy.canary)
            }
            _ => 0,
        };
        let deployment = rollout.and(current).map(|deployment| (deployment.id, deployment.status));
        Self { strategy, deployment, is_opening, canaries }
    }

    fn status(&self) -> Option<DeploymentStatus> {
        self.deployment.map(|(_, status)| status)
    }

    pub(super) fn has_failed(&self) -> bool {
        self.status() == Some(DeploymentStatus::Failed)
    }

    /// Whether the deployment is paused or has failed.
    pub(super) fn is_halted(&self) -> bool {
        self.has_failed() || self.status() == Some(DeploymentStatus::Paused)
    }

    /// Whether the new version may not spread: what is lost is replaced by its own version.
    pub(super) fn is_holding(&self) -> bool {
        self.canaries > 0 || self.is_halted()
    }

    /// How many allocations may be changing to the current version at a time.
    pub(super) fn max_parallel(&self) -> usize {
        let is_rolling = self.is_opening || self.status() == Some(DeploymentStatus::Running);
        self.strategy
            .filter(|_| is_rolling)
            .map_or(usize::MAX, |strategy| strategy.max_parallel as usize)
    }

    pub(super) fn includes(&self, alloc: &Alloc) -> bool {
        self.deployment.is_some_and(|(id, _)| alloc.deployment == Some(id))
    }

    /// Whether an allocation is part of the rollout and has yet to prove itself.
    pub(super) fn is_on_trial(&self, alloc: &Alloc) -> bool {
        self.includes(alloc)
            && self.status().is_some_and(DeploymentStatus::is_active)
            && !alloc.is_healthy()
    }

    fn is_unhealthy(&self, member: &Member<'_>) -> bool {
        let was_judged_so = member.alloc.health().is_some_and(|health| !health.healthy);
        self.includes(member.alloc) && (was_judged_so || member.standing == Standing::Failed)
    }

    /// How many obsolete allocations may be replaced now, while `placing` others are placed.
    pub(super) fn allowance(&self, occupants: &[Member<'_>], placing: usize) -> usize {
        match self.max_parallel() {
            _ if self.is_halted() => 0,
            usize::MAX => usize::MAX,
            _ if occupants.iter().any(|member| self.is_unhealthy(member)) => 0,
            at_once => {
                let on_trial = occupants.iter().filter(|member| self.is_on_trial(member.alloc));
                at_once.saturating_sub(on_trial.count() + placing)
            }
        }
    }

    /// Records where the group stands. `occupants` includes its canaries, and `total` is how many
    /// allocations it should have.
    pub(super) fn sum_up(
        &self,
        wanted: &mut GroupWanted<'_>,
        occupants: &[Member<'_>],
        total: u32,
    ) {
        let is_proven = |member: &&Member<'_>| match member.standing {
            Standing::Running(Age::Current) => member.alloc.is_healthy(),
            _ => false,
        };
        let proven = occupants.iter().filter(is_proven);
        let is_idle = wanted.slots.is_empty() && wanted.updates.is_empty() && wanted.deferred == 0;
        let is_awaited = |member: &Member<'_>| self.includes(member.alloc) && !is_proven(&member);
        let strategy = self.strategy.filter(|_| self.is_opening && total > 0);
        wanted.progress = Progress {
            opening: strategy.map(|strategy| Rollout {
                auto_promote: strategy.auto_promote,
                auto_revert: strategy.auto_revert,
                desired_canaries: self.canaries,
                desired_total: total,
                progress_deadline: strategy.progress_deadline,
                ..Rollout::default()
            }),
            is_finished: is_idle && self.canaries == 0 && !occupants.iter().any(is_awaited),
            healthy_canaries: proven.filter(|member| member.alloc.canary).count() as u32,
            has_unhealthy: occupants.iter().any(|member| self.is_unhealthy(member)),
        };
    }
}

/// Whether `auto_revert` made the current version, which it does in the command that fails a
/// deployment. That version has proven itself, so it needs no canaries and nobody to promote them.
fn is_rollback(scene: GroupContext<'_>) -> bool {
    scene.state.deployments_of(&scene.eval.job).next().is_some_and(|last| {
        last.status == DeploymentStatus::Failed && last.modify_index == scene.record.current.index
    })
}

/// Decides the deployment's next step, and tells each group which deployment its new allocations
/// join.
pub(super) fn next_step(
    state: &State,
    record: &JobRecord,
    groups: &mut [GroupWanted<'_>],
    ids: &mut Ids,
) -> Option<RolloutStep> {
    let Some(deployment) = state.current_deployment(&record.key) else {
        let id = ids.id();
        let mut parts = BTreeMap::new();
        for wanted in groups {
            if let Some(rollout) = wanted.progress.opening.take() {
                wanted.deployment = Some(id);
                parts.insert(wanted.spec.group.name.clone(), rollout);
            }
        }
        return (!parts.is_empty()).then_some(RolloutStep::Start { id, groups: parts });
    };
    let mut parts = Vec::new();
    for wanted in groups.iter_mut().filter(|_| deployment.status.is_active()) {
        if let Some(rollout) = deployment.groups.get(&wanted.spec.group.name) {
            wanted.deployment = Some(deployment.id);
            parts.push((rollout, &wanted.progress));
        }
    }
    let mut unpromoted = parts.iter().filter(|(rollout, _)| rollout.awaits_promotion()).peekable();
    if deployment.status != DeploymentStatus::Running {
        None
    } else if parts
        .iter()
        .any(|(rollout, progress)| progress.has_unhealthy && rollout.progress_deadline.is_zero())
    {
        Some(RolloutStep::Fail)
    } else if parts.iter().all(|(_, progress)| progress.is_finished) {
        Some(RolloutStep::Succeed)
    } else {
        let promotes = unpromoted.peek().is_some()
            && unpromoted.all(|(rollout, progress)| {
                rollout.auto_promote && progress.healthy_canaries >= rollout.desired_canaries
            });
        promotes.then_some(RolloutStep::Promote)
    }
}
