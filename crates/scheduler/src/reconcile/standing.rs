//! The few kinds of allocation that the reconciler tells apart.

use std::collections::BTreeMap;

use waggon_model::job::JobType;
use waggon_model::{Alloc, ClientStatus, DrainPhase, NodeStatus, StopReason};

use super::reschedule::has_attempt_left;
use super::{GroupContext, needs_new_tasks};
use crate::feasibility::Requirements;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    /// The allocation is wanted, and is pending or running on a node that is in touch.
    Running(Age),
    /// It keeps its place, and nothing is to be done about it: batch work that is finished, or
    /// work on a disconnected node that must not be replaced.
    Settled,
    /// It keeps its place until its reschedule policy replaces it.
    Failed,
    /// The allocation's place is free, and whatever takes that is its successor.
    Vacated,
    /// It has a successor, or was simply not needed.
    History,
}

/// How a running allocation relates to the job's current version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Age {
    Current,
    /// The current version would run the same tasks on this node.
    Updatable,
    Obsolete,
}

#[derive(Clone, Copy)]
pub(super) struct Member<'a> {
    pub(super) alloc: &'a Alloc,
    pub(super) standing: Standing,
    lacks_address: bool,
}

impl Member<'_> {
    pub(super) fn keeps_its_place(&self) -> bool {
        matches!(self.standing, Standing::Running(_) | Standing::Settled | Standing::Failed)
    }

    /// It would run, but on an address that its node no longer has.
    pub(super) fn is_stranded(&self) -> bool {
        matches!(self.standing, Standing::Running(_)) && self.lacks_address
    }

    pub(super) fn is_obsolete(&self) -> bool {
        self.standing == Standing::Running(Age::Obsolete)
    }
}

pub(super) fn classify<'a>(scene: GroupContext<'a>, allocs: &[&'a Alloc]) -> Vec<Member<'a>> {
    let mut requirements = None;
    let mut differs = BTreeMap::new();
    let mut age_of = |alloc: &Alloc| {
        if scene.record.is_current(alloc) {
            return Age::Current;
        }
        let (job, group) = (scene.spec.job, scene.spec.group);
        let has_other_tasks = *differs.entry(alloc.revision).or_insert_with(|| {
            scene.budget.read(job, group);
            scene
                .spec_of(alloc)
                .is_none_or(|old| needs_new_tasks((old.job, old.group), (job, group)))
        });
        let requirements = requirements
            .get_or_insert_with(|| Requirements::of(scene.budget, scene.state, job, group));
        let suits = scene
            .state
            .node(alloc.node)
            .is_some_and(|node| requirements.allow_update_on(&node.info));
        if has_other_tasks || !suits { Age::Obsolete } else { Age::Updatable }
    };
    let member = |alloc: &&'a Alloc| Member {
        alloc,
        standing: standing_of(scene, alloc, &mut age_of),
        lacks_address: scene.state.is_stranded(alloc),
    };
    allocs.iter().map(member).collect()
}

fn standing_of(
    scene: GroupContext<'_>,
    alloc: &Alloc,
    age_of: impl FnOnce(&Alloc) -> Age,
) -> Standing {
    use {ClientStatus as Is, StopReason as Why};
    let is_this_batch = scene.spec.job.kind.is_batch() && scene.record.is_current(alloc);
    match (alloc.stop, alloc.status()) {
        _ if alloc.next.is_some() => Standing::History,
        (None, Is::Pending | Is::Running) => Standing::Running(age_of(alloc)),
        (None, Is::Unknown) if may_be_copied(scene, alloc) => Standing::Vacated,
        (None, Is::Unknown) => Standing::Settled,
        (None, Is::Complete) | (Some(Why::Drained), _) if is_this_batch => Standing::Settled,
        (None, Is::Complete) if scene.spec.job.kind.is_batch() => Standing::History,
        // The fault was its node's, so its reschedule policy has no say.
        (None, Is::Failed) if alloc.has_lost_address() => Standing::Vacated,
        (None, Is::Failed) => Standing::Failed,
        (None, Is::Complete | Is::Lost) => Standing::Vacated,
        (Some(Why::NodeLost | Why::Requested | Why::Drained | Why::PreemptedBy(_)), _) => {
            Standing::Vacated
        }
        (Some(Why::AddressLost), _) => Standing::Vacated,
        // It may still hold a port that its successor needs.
        (Some(_), Is::Pending | Is::Running) => Standing::Vacated,
        // It was superseded while it waited for its own predecessor, so its place is still to fill.
        (Some(Why::Updated), _)
            if !alloc.report.as_ref().is_some_and(|report| report.has_started()) =>
        {
            Standing::Vacated
        }
        // Whatever next takes its place inherits its disk.
        (Some(Why::JobStopped | Why::NotNeeded | Why::NodeUnfit), _) if alloc.disk.is_some() => {
            Standing::Vacated
        }
        (Some(Why::Updated), _) if alloc.is_disk_needed() => Standing::Vacated,
        (Some(_), _) => Standing::History,
    }
}

/// Whether work that may still run on a disconnected node gets a second copy meanwhile.
fn may_be_copied(scene: GroupContext<'_>, alloc: &Alloc) -> bool {
    let group = scene.spec.group;
    group.disconnect_policy().replace
        && group.reschedule.as_ref().is_none_or(|policy| has_attempt_left(policy, alloc, scene.now))
}

/// A node that returns is ready a moment before it says what still runs on it. A replacement made
/// in that moment could land beside the original.
pub(super) fn is_about_to_report(scene: GroupContext<'_>, alloc: &Alloc) -> bool {
    alloc.stop.is_none()
        && alloc.status() == ClientStatus::Unknown
        && scene.state.node(alloc.node).is_some_and(|node| node.status == NodeStatus::Ready)
}

/// When a running allocation has to leave its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Leave {
    Never,
    /// It leaves at the pace of its `migrate` block.
    InTurn,
    Now,
}

pub(super) fn must_leave(scene: GroupContext<'_>, alloc: &Alloc) -> Leave {
    let drain = scene.state.node(alloc.node).and_then(|node| node.active_drain());
    match (drain.map(|drain| drain.phase), scene.spec.job.kind) {
        (Some(_), _) if scene.state.is_needed_plugin(alloc) => Leave::Never,
        (Some(DrainPhase::Migrating), JobType::Service) => Leave::InTurn,
        (None | Some(DrainPhase::Migrating), _) => Leave::Never,
        (Some(DrainPhase::Forced), JobType::System) => Leave::Never,
        (Some(_), _) => Leave::Now,
    }
}
