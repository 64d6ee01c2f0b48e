//! System and sysbatch groups: one place on each node that suits the group.
//!
//! A node has room for one copy, so a canary replaces the old version instead of running beside it.

use std::collections::BTreeMap;

use waggon_model::job::JobType;
use waggon_model::{Alloc, NodeId, StopReason, Trigger};

use super::rollout::RolloutRules;
use super::standing::{Age, Leave, Member, Standing, classify, must_leave};
use super::{GroupContext, GroupWanted, Slot};
use crate::budget::cost;
use crate::feasibility::Requirements;
use crate::fleet::Fleet;

pub(super) fn reconcile<'a>(
    scene: GroupContext<'a>,
    fleet: &Fleet,
    allocs: &[&'a Alloc],
) -> GroupWanted<'a> {
    let group = scene.spec.group;
    let mut wanted = GroupWanted::new(scene.spec);
    let mut requirements = Requirements::of(scene.budget, scene.state, scene.spec.job, group);
    let hosts = fleet.hosts().filter(|host| group.count > 0 && requirements.admit(host));
    // Each node that can take an allocation now, with the last to have left it.
    let mut open: BTreeMap<NodeId, Option<&Alloc>> =
        hosts.map(|host| (host.info().id, None)).collect();
    let total = open.len() as u32;
    scene.budget.spend(cost::TEST * open.len());
    let members = classify(scene, allocs);
    let pace = RolloutRules::of(scene, &members, |percent| {
        total.saturating_mul(percent.min(100)).div_ceil(100)
    });

    let mut occupants = Vec::new();
    for member in members {
        let alloc = member.alloc;
        let suits =
            || scene.state.node(alloc.node).is_some_and(|node| requirements.still_suit(&node.info));
        let stop = match member.standing {
            Standing::Running(_) if group.count == 0 => Some(StopReason::NotNeeded),
            Standing::Running(_) if must_leave(scene, alloc) == Leave::Now => {
                Some(StopReason::Drained)
            }
            Standing::Running(_) if !suits() => Some(StopReason::NodeUnfit),
            _ => None,
        };
        let is_unwanted = |reason| matches!(reason, StopReason::NotNeeded | StopReason::NodeUnfit);
        let may_return = !matches!(member.standing, Standing::Settled | Standing::History);
        if alloc.disk.is_some() && may_return && !stop.or(alloc.stop).is_some_and(is_unwanted) {
            wanted.awaiting_heir.push(alloc.id);
        }
        if let Some(reason) = stop {
            wanted.stops.push((alloc, reason));
        } else if keeps_its_node(scene, &member) {
            occupants.push(member);
        } else if member.standing != Standing::History {
            open.entry(alloc.node).and_modify(|last| *last = Some(alloc));
        }
    }
    wanted.suits_no_node = group.count > 0 && total == 0 && occupants.is_empty();

    let is_replaceable =
        |member: &&Member<'_>| member.is_obsolete() && open.contains_key(&member.alloc.node);
    let obsolete: Vec<_> =
        occupants.iter().filter(is_replaceable).map(|member| member.alloc).collect();
    for member in &occupants {
        open.remove(&member.alloc.node);
    }
    let canaries = occupants
        .iter()
        .filter(|member| member.alloc.canary && pace.includes(member.alloc))
        .count();
    let mut canaries_wanted = (pace.canaries as usize).saturating_sub(canaries);
    // No count bounds a system job, so this bounds what its allocations will take of the servers.
    scene.budget.hold(open.len() * group.footprint() as usize);
    for (node, previous) in open {
        let canary = canaries_wanted > 0 && obsolete.is_empty() && !pace.is_halted();
        canaries_wanted -= usize::from(canary);
        // While the new version is held back, a node still gets the one that the others run.
        let proven = obsolete
            .first()
            .filter(|_| pace.is_holding())
            .and_then(|member| scene.fallback_for(member));
        let slot = Slot::new(proven.unwrap_or(scene.spec), 0);
        let stops_previous = previous.map(|previous| match previous.has_lost_address() {
            true => StopReason::AddressLost,
            false => StopReason::Rescheduled,
        });
        wanted.slots.push(Slot { node: Some(node), previous, stops_previous, canary, ..slot });
    }

    let mut allowance = pace.allowance(&occupants, 0).min(obsolete.len());
    if pace.canaries > 0 {
        allowance = allowance.min(canaries_wanted);
    }
    for alloc in &obsolete[..allowance] {
        let slot = Slot::replacing(alloc, scene.spec, Some(StopReason::Updated));
        wanted.slots.push(Slot { node: Some(alloc.node), canary: pace.canaries > 0, ..slot });
    }
    wanted.deferred = (obsolete.len() - allowance) as u32;
    let updatable =
        occupants.iter().filter(|member| member.standing == Standing::Running(Age::Updatable));
    wanted.updates = updatable.map(|member| member.alloc).collect();
    wanted.kept = (occupants.len() - allowance - wanted.updates.len()) as u32;
    pace.sum_up(&mut wanted, &occupants, total);
    wanted
}

fn keeps_its_node(scene: GroupContext<'_>, member: &Member<'_>) -> bool {
    // There is no reschedule delay, so an end must not by itself cause a new start.
    let is_own_doing =
        matches!(scene.eval.trigger, Trigger::AllocFailure | Trigger::DeploymentWatcher);
    let is_current = scene.record.is_current(member.alloc);
    match member.standing {
        Standing::Running(_) => !member.is_stranded(),
        Standing::Settled => true,
        Standing::Failed if scene.eval.trigger == Trigger::ForceReschedule => false,
        Standing::Failed => {
            is_current && (is_own_doing || scene.spec.job.kind == JobType::SysBatch)
        }
        // A disconnected node that has just come back has yet to report.
        Standing::Vacated if member.alloc.is_live() => true,
        Standing::Vacated if member.alloc.has_lost_address() => false,
        Standing::Vacated => is_current && is_own_doing && member.alloc.stop.is_none(),
        Standing::History => false,
    }
}
