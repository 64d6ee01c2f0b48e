//! What is finished and may be forgotten, so that the state does not grow without bound.
//!
//! Nothing is garbage while the scheduler would act differently without it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use waggon_model::{
    Alloc, AllocId, DeploymentId, EvalId, JobKey, JobRecord, JobStatus, NodeId, NodeStatus,
    Timestamp,
};

use crate::State;
use crate::txn::Txn;

/// Things of each kind that last changed before its cutoff may go.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Cutoffs {
    pub jobs: Timestamp,
    /// Evaluations and allocations.
    pub evals: Timestamp,
    pub batch_evals: Timestamp,
    pub deployments: Timestamp,
    pub nodes: Timestamp,
}

#[derive(Default)]
struct Garbage {
    job: bool,
    allocs: Vec<AllocId>,
    evals: Vec<EvalId>,
    deployments: Vec<DeploymentId>,
}

impl State {
    /// The jobs and the nodes that have something to collect. This scans, so it runs rarely.
    pub fn find_garbage(&self, cutoffs: Cutoffs) -> (Vec<JobKey>, Vec<NodeId>) {
        let purged = self.indexes.work.keys().filter(|key| !self.jobs.contains_key(*key));
        let jobs = self.jobs.keys().chain(purged).filter(|key| {
            let Garbage { job, allocs, evals, deployments } = self.garbage_of(key, cutoffs);
            job || !allocs.is_empty() || !evals.is_empty() || !deployments.is_empty()
        });
        let nodes = self.nodes.keys().filter(|id| self.is_garbage_node(**id, cutoffs));
        (jobs.cloned().collect(), nodes.copied().collect())
    }

    fn is_garbage_node(&self, id: NodeId, cutoffs: Cutoffs) -> bool {
        let is_old = |since| since <= cutoffs.nodes;
        self.node(id)
            .is_some_and(|node| node.status == NodeStatus::Down && is_old(node.status_time))
            && self.usage(id).is_none()
    }

    fn is_garbage_job(&self, record: &JobRecord, cutoffs: Cutoffs) -> bool {
        let is_batch =
            self.revision(record.current.revision).is_some_and(|job| job.kind.is_batch());
        let is_old = |time| time <= cutoffs.jobs;
        record.status == JobStatus::Dead
            && (record.current.stop || is_batch)
            && is_old(record.current.submit_time)
            && record.versions().all(|version| version.tag.is_none())
            && self.open_evals_of(&record.key).next().is_none()
            && self
                .allocs_of(&record.key)
                .all(|alloc| !alloc.is_holding() && is_old(alloc.modify_time))
    }

    fn garbage_of(&self, key: &JobKey, cutoffs: Cutoffs) -> Garbage {
        let record = self.job(key);
        let job = record.is_some_and(|record| self.is_garbage_job(record, cutoffs));
        let is_batch = self.current_job(key).is_some_and(|(_, job)| job.kind.is_batch());
        let cutoff = if is_batch { cutoffs.batch_evals } else { cutoffs.evals };
        let running = record.filter(|record| !record.current.stop);
        // An allocation that ended by itself keeps its place until another has taken it.
        let keeps_its_place = |alloc: &Alloc| {
            let is_current = running.is_some_and(|record| record.is_current(alloc));
            is_current && alloc.next.is_none() && (is_batch || alloc.stop.is_none())
        };
        // A system job's place goes with its node.
        let is_system = self.current_job(key).is_some_and(|(_, job)| job.kind.is_system());
        let awaits_heir = |alloc: &Alloc| {
            alloc.is_disk_needed() && !(is_system && self.node(alloc.node).is_none())
        };
        let (allocs, kept): (Vec<_>, Vec<_>) = self.allocs_of(key).partition(|alloc| {
            let is_spent = !alloc.is_holding() && alloc.modify_time <= cutoff;
            job || (is_spent && !keeps_its_place(alloc) && !awaits_heir(alloc))
        });
        let cited_evals: BTreeSet<_> = kept.iter().map(|alloc| alloc.eval).collect();
        let cited_deployments: BTreeSet<_> =
            kept.iter().filter_map(|alloc| alloc.deployment).collect();
        let evals = self.evals_of(key).filter(|eval| {
            let is_spent = !eval.status.is_open() && eval.modify_time <= cutoff;
            job || (is_spent && !cited_evals.contains(&eval.id))
        });
        let current = self.current_deployment(key).map(|deployment| deployment.id);
        let deployments = self.deployments_of(key).filter(|deployment| {
            let is_spent =
                Some(deployment.id) != current && deployment.modify_time <= cutoffs.deployments;
            job || (is_spent && !cited_deployments.contains(&deployment.id))
        });
        Garbage {
            job,
            allocs: allocs.iter().map(|alloc| alloc.id).collect(),
            evals: evals.map(|eval| eval.id).collect(),
            deployments: deployments.map(|deployment| deployment.id).collect(),
        }
    }
}

impl Txn<'_> {
    pub(crate) fn collect(&mut self, jobs: &[JobKey], nodes: &[NodeId], cutoffs: Cutoffs) {
        for key in jobs {
            let garbage = self.state.garbage_of(key, cutoffs);
            garbage.allocs.into_iter().for_each(|id| self.remove_alloc(id));
            garbage.evals.into_iter().for_each(|id| self.remove_eval(id));
            garbage.deployments.into_iter().for_each(|id| self.remove_deployment(id));
            if garbage.job {
                // A launched job's ID never returns, so nothing would use its claims again.
                if self.state.current_job(key).is_some_and(|(_, job)| job.parent_key().is_some()) {
                    self.unbind_job(key);
                }
                self.remove_job(key);
            }
        }
        for id in nodes {
            if self.state.is_garbage_node(*id, cutoffs) {
                self.collect_volumes_on(*id);
                self.remove_node(*id);
            }
        }
    }
}
