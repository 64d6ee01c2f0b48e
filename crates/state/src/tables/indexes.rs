//! Declares the indexes. None of them is stored: `rows.rs` keeps each in line as rows come, change
//! and go.

use std::cmp::Reverse;
use std::net::Ipv4Addr;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use smol_str::SmolStr;
use waggon_model::{
    AccessorId, AllocId, Capacity, DeploymentId, Eval, EvalId, EvalStatus, JobKey, Namespace,
    NodeId, RevisionId, Timestamp,
};
use waggon_resources::Usage;

use super::storage::StorageIndexes;
use super::timers::{Timed, Timer};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Indexes {
    pub(crate) work: OrdMap<JobKey, Work>,
    /// How many versions and allocations refer to each revision.
    pub(crate) revision_users: OrdMap<RevisionId, u32>,
    /// Roughly how many bytes each revision has.
    pub(crate) revision_weights: OrdMap<RevisionId, usize>,
    pub(crate) allocs_by_age: ByAge<AllocId>,
    pub(crate) evals_by_age: ByAge<EvalId>,
    pub(crate) deployments_by_age: ByAge<DeploymentId>,
    pub(crate) nodes_by_age: OrdSet<(Reverse<u64>, NodeId)>,
    pub(crate) tokens_by_age: OrdSet<(u64, Option<AccessorId>)>,
    pub(crate) node_allocs: OrdMap<NodeId, OrdSet<AllocId>>,
    pub(crate) usage: OrdMap<NodeId, Arc<Usage>>,
    /// The jobs that follow the nodes.
    pub(crate) system_jobs: OrdSet<JobKey>,
    /// The nodes whose agents are listed, by the name of that service.
    pub(crate) client_agents: OrdSet<(SmolStr, NodeId)>,
    /// The dispatched jobs, by their parent and their idempotency token.
    pub(crate) dispatches: OrdMap<(JobKey, String), JobKey>,
    pub(crate) dns_labels: OrdMap<SmolStr, NodeId>,
    pub(crate) taken_virtual_addresses: OrdSet<(Ipv4Addr, Namespace)>,
    pub(crate) timers: OrdSet<(Timestamp, Timer)>,
    /// The accessor of each token, by the digest of its secret.
    pub(crate) tokens_by_secret: OrdMap<[u8; 32], SmolStr>,
    /// The policies for workloads: their namespace, their job or `""`, and their own name.
    pub(crate) workload_policies: OrdSet<(SmolStr, SmolStr, SmolStr)>,
    /// What each namespace's live allocations hold.
    pub(crate) namespace_usage: OrdMap<Namespace, Capacity>,
    pub(crate) storage: StorageIndexes,
}

/// Each namespace's rows, by the index of their creation and then by their ID.
pub(crate) type ByAge<Id> = OrdMap<Namespace, OrdSet<(u64, Id)>>;

/// Moves a row in such an index. Each side is the row's namespace and its place, if it exists.
pub(super) fn reorder<Id: Ord + Clone>(
    index: &mut ByAge<Id>,
    [old, new]: [Option<(&Namespace, (u64, Id))>; 2],
) {
    if old == new {
        return;
    }
    if let Some((namespace, place)) = old
        && let Some(places) = index.get_mut(namespace)
    {
        places.remove(&place);
        if places.is_empty() {
            index.remove(namespace);
        }
    }
    if let Some((namespace, place)) = new {
        index.entry(namespace.clone()).or_default().insert(place);
    }
}

/// What exists because of one job. It outlives a purge until all of it is collected.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Work {
    pub(crate) allocs: OrdSet<AllocId>,
    pub(crate) live_allocs: u32,
    pub(crate) evals: OrdSet<EvalId>,
    pub(crate) open_evals: OrdSet<(EvalStage, EvalId)>,
    /// The deployments, by the index of their creation.
    pub(crate) deployments: OrdMap<u64, DeploymentId>,
}

/// What an open evaluation waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EvalStage {
    /// It waits only for the scheduler.
    Due,
    /// It has a time, which may have passed.
    Delayed,
    /// It waits for room.
    Blocked,
}

impl EvalStage {
    pub(super) fn of(eval: &Eval) -> Option<Self> {
        match (eval.status, eval.wait_until) {
            (EvalStatus::Pending, None) => Some(Self::Due),
            (EvalStatus::Pending, Some(_)) => Some(Self::Delayed),
            (EvalStatus::Blocked, _) => Some(Self::Blocked),
            (EvalStatus::Complete | EvalStatus::Failed | EvalStatus::Canceled, _) => None,
        }
    }
}

impl Indexes {
    pub(super) fn edit_work(&mut self, job: &JobKey, edit: impl FnOnce(&mut Work)) {
        let work = self.work.entry(job.clone()).or_default();
        edit(work);
        if work.allocs.is_empty() && work.evals.is_empty() && work.deployments.is_empty() {
            self.work.remove(job);
        }
    }

    pub(super) fn edit_usage(&mut self, node: NodeId, edit: impl FnOnce(&mut Usage)) {
        let usage = Arc::make_mut(self.usage.entry(node).or_default());
        edit(usage);
        if usage.is_empty() {
            self.usage.remove(&node);
        }
    }

    pub(super) fn recount_namespace(
        &mut self,
        name: &Namespace,
        before: Capacity,
        after: Capacity,
    ) {
        if before != after {
            let used = self.namespace_usage.entry(name.clone()).or_default();
            *used = *used - before + after;
            if *used == Capacity::default() {
                self.namespace_usage.remove(name);
            }
        }
    }

    pub(super) fn retime<R: Timed>(&mut self, old: Option<&Arc<R>>, new: Option<&Arc<R>>) {
        let (old, new) = (old.and_then(|row| row.timer()), new.and_then(|row| row.timer()));
        if old != new {
            old.and_then(|timer| self.timers.remove(&timer));
            self.timers.extend(new);
        }
    }
}
