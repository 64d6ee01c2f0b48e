//! Every reason that each node cannot take a group, and not only the first.
//!
//! These are the scheduler's own checks, so an explanation cannot disagree with a placement.

use waggon_model::job::Group;
use waggon_model::{IdPrefix, JobKey, Node, NodeId, NodeStatus, Rejection};
use waggon_state::State;

use crate::budget::{Budget, MAX_EFFORT, Overrun, cost};
use crate::place::{CopiesByNode, Placer};
use crate::reach::{uses_datacenter, uses_pool};
use crate::reconcile::Spec;

/// What a reason takes in a reply, once it is put into words.
const REASON: usize = 1024;

/// Each node, with why it would refuse a group's next allocation. A node with no reason has room.
pub type Verdicts = Vec<(NodeId, Vec<Rejection>)>;

/// Explains groups of the job's current version in turn, until the verdicts have more than
/// `most_lines` nodes and reasons.
pub fn explain(
    state: &State,
    key: &JobKey,
    groups: &[&Group],
    most_lines: usize,
) -> Result<Vec<Verdicts>, Overrun> {
    let each = |budget: &Budget| {
        let mut lines = 0;
        let next = |group: &&Group| {
            let verdicts = (lines <= most_lines).then(|| reasons(budget, state, key, group))?;
            lines += verdicts.iter().map(|(_, reasons)| 1 + reasons.len()).sum::<usize>();
            Some(verdicts)
        };
        groups.iter().map_while(next).collect()
    };
    Budget::run(MAX_EFFORT, each).0
}

fn reasons(budget: &Budget, state: &State, key: &JobKey, group: &Group) -> Verdicts {
    budget.spend(cost::ALLOC * state.count_allocs_of(key));
    let Some((record, job)) = state.current_job(key) else { return Vec::new() };
    let (mut presence, mut taken) = (CopiesByNode::default(), std::collections::BTreeSet::new());
    for alloc in state.allocs_of(key).filter(|alloc| alloc.is_live()) {
        presence.add(alloc, 1);
        taken.extend((alloc.group == group.name).then_some(alloc.index));
    }
    let index = (0..).find(|index| !taken.contains(index)).unwrap_or(0);
    let (revision, version) = (record.current.revision, record.current.number);
    budget.spend(cost::ITEM / 4 * job.groups.len());
    let position = job.groups.iter().position(|other| other.name == group.name).unwrap_or(0);
    let spec = Spec { revision, version, job, group, position };
    let (placer, unused) = (Placer::new(budget, state, spec, &presence), Default::default());
    let reasons = |node: &Node| {
        let info = &node.info;
        let closed = [
            (node.status != NodeStatus::Ready, Rejection::NotReady),
            (node.eligibility == waggon_model::Eligibility::Ineligible, Rejection::Ineligible),
            (!uses_pool(job, &info.pool), Rejection::Pool { name: info.pool.clone() }),
            (
                !uses_datacenter(budget, job, &info.datacenter),
                Rejection::Datacenter { name: info.datacenter.clone() },
            ),
        ];
        let closed = closed.into_iter().filter_map(|(applies, reason)| applies.then_some(reason));
        closed
            .chain(placer.every_reason(info, state.usage(info.id).unwrap_or(&unused), index))
            .inspect(|_| budget.hold(REASON))
            .collect()
    };
    state.nodes(&IdPrefix::default()).map(|node| (node.info.id, reasons(node))).collect()
}
