//! Jobs that wait for room, in lines of jobs that need the same.
//!
//! When room appears only the head of a line is tried, and the next only if that one got somewhere.
//! So freeing one slot costs work for each kind of job, and not for each job.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use waggon_model::job::{Group, Job, Operator};
use waggon_model::{Capacity, Eval, JobKey};
use waggon_state::State;

use crate::demand::{Demand, ports_of};
use crate::feasibility::own_constraints;

/// Jobs with equal needs fit on exactly the same nodes.
type Needs = Arc<str>;
/// Higher priority first, then the earlier submission.
type Place = (Reverse<u32>, u64, JobKey);

#[derive(Default)]
struct Line {
    /// A node with less than this free is of no use to it.
    least: Capacity,
    jobs: BTreeSet<Place>,
}

#[derive(Default)]
pub(crate) struct Waiting {
    lines: BTreeMap<Needs, Line>,
    places: BTreeMap<JobKey, (Needs, Place)>,
}

impl Waiting {
    pub(crate) fn add(&mut self, state: &State, blocked: &Eval) {
        self.remove(&blocked.job);
        let Some((record, job)) = state.current_job(&blocked.job) else { return };
        let groups: Vec<_> =
            blocked.failures.keys().filter_map(|name| job.group(name.as_str())).collect();
        let preempts = state.scheduler_config().preemption.allows(job.kind);
        // A job with allocations may take their resources, or have to keep away from them.
        // One under a quota may wait for that, and must not hold up the jobs of other namespaces.
        let is_plain = !preempts
            && !state.has_quota(&blocked.job.namespace)
            && state.allocs_of(&blocked.job).all(|alloc| !alloc.is_holding());
        let needs: Needs = match groups.as_slice() {
            [group] if is_plain && is_ordinary(job, group) => needs_of(job, group).into(),
            _ => blocked.job.to_string().into(),
        };
        let asks = groups.iter().map(|group| Demand::of(group).least).filter(|_| is_plain);
        let place = (Reverse(job.priority), record.current.index, blocked.job.clone());
        let line = self.lines.entry(needs.clone()).or_default();
        line.least = asks.reduce(|a, b| a.zip(b, u64::min)).unwrap_or_default();
        line.jobs.insert(place.clone());
        self.places.insert(blocked.job.clone(), (needs, place));
    }

    /// Returns the job that then heads its line.
    pub(crate) fn remove(&mut self, job: &JobKey) -> Option<JobKey> {
        let (needs, place) = self.places.remove(job)?;
        let line = self.lines.get_mut(&needs)?;
        line.jobs.remove(&place);
        let head = line.jobs.first().map(|(.., job)| job.clone());
        if head.is_none() {
            self.lines.remove(&needs);
        }
        head
    }

    /// The head of each line that a node with this much free might help.
    pub(crate) fn heads(&self, free: Capacity) -> impl Iterator<Item = &JobKey> {
        let hopeful = self.lines.values().filter(move |line| line.least.fits(free));
        hopeful.filter_map(|line| line.jobs.first()).map(|(.., job)| job)
    }
}

/// Whether `needs_of` tells all about where it fits.
fn is_ordinary(job: &Job, group: &Group) -> bool {
    let mut constraints = job.constraints.iter().chain(own_constraints(group));
    !job.kind.is_system()
        && job.absent_features().iter().all(|absent| !absent.blocks(&group.name))
        && group.volumes.values().all(|volume| !volume.per_alloc)
        && constraints.all(|constraint| constraint.operator != Operator::DistinctProperty)
}

fn needs_of(job: &Job, group: &Group) -> String {
    let constraints: Vec<_> = job.constraints.iter().chain(own_constraints(group)).collect();
    let tasks: Vec<_> = group
        .tasks
        .iter()
        .map(|task| (&task.driver, task.resources.cores, task.vault.is_some()))
        .collect();
    let ports: Vec<_> = ports_of(group).map(|(_, port)| port).collect();
    let nodes =
        (&job.node_pool, &job.datacenters, constraints, group.network_mode(), &group.volumes);
    serde_json::json!([Demand::of(group).least, tasks, ports, nodes]).to_string()
}
