//! Jobs that wait for room, in lines of jobs that need the same.
//!
//! When room appears the heads of the lines are tried in turn, until that room is used up. The next
//! in a line is tried only if its head got somewhere. So freeing one slot costs a plan or two,
//! however many jobs wait.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use waggon_model::job::{Group, Job, Operator};
use waggon_model::{Capacity, Eval, JobKey, NodeId};
use waggon_state::State;

use crate::demand::{Demand, ports_of};
use crate::feasibility::own_constraints;
use crate::fleet::Fleet;

/// Jobs with equal needs fit on exactly the same nodes.
type Needs = Arc<str>;
/// Higher priority first, then the earlier submission.
type Place = (Reverse<u32>, u64, JobKey);

/// Stands for "anything may fit now".
const BOUNDLESS: Capacity = Capacity::new(u64::MAX, u64::MAX, u64::MAX);

#[derive(Default)]
struct Line {
    /// A node with less than this free is of no use to it.
    least: Capacity,
    jobs: BTreeSet<Place>,
}

/// One pass over the heads of the lines, for room that has appeared.
#[derive(Default)]
struct Sweep {
    /// Where the room is.
    nodes: BTreeSet<NodeId>,
    /// No less than any of those nodes has free.
    free: Capacity,
    /// Whether work was placed since `free` was measured.
    is_stale: bool,
    reached: Option<Place>,
}

#[derive(Default)]
pub(crate) struct Waiting {
    lines: BTreeMap<Needs, Line>,
    /// The first of each line, with the line's `least`.
    heads: BTreeMap<Place, Capacity>,
    places: BTreeMap<JobKey, (Needs, Place)>,
    sweep: Option<Sweep>,
}

fn most_free(fleet: &Fleet, nodes: &BTreeSet<NodeId>) -> Option<Capacity> {
    let hosts = nodes.iter().filter_map(|node| fleet.host(*node));
    hosts.map(|host| host.free()).reduce(|a, b| a.zip(b, u64::max))
}

impl Waiting {
    /// If the job thereby leaves another line, returns the job that then heads that one.
    pub(crate) fn add(&mut self, state: &State, blocked: &Eval) -> Option<JobKey> {
        let earlier = self.places.get(&blocked.job).cloned();
        let next_in_line = self.remove(&blocked.job);
        let Some((record, job)) = state.current_job(&blocked.job) else { return next_in_line };
        let (needs, least) = line_of(state, blocked, job);
        let place = (Reverse(job.priority), record.current.index, blocked.job.clone());
        self.edit_line(&needs, |line| {
            line.least = least;
            line.jobs.insert(place.clone());
        });
        let seat = (needs, place);
        let has_moved = earlier.as_ref() != Some(&seat);
        self.places.insert(blocked.job.clone(), seat);
        next_in_line.filter(|_| has_moved)
    }

    /// Returns the job that then heads its line.
    pub(crate) fn remove(&mut self, job: &JobKey) -> Option<JobKey> {
        let (needs, place) = self.places.remove(job)?;
        self.edit_line(&needs, |line| _ = line.jobs.remove(&place));
        self.lines.get(&needs)?.jobs.first().map(|(.., job)| job.clone())
    }

    fn edit_line(&mut self, needs: &Needs, edit: impl FnOnce(&mut Line)) {
        let line = self.lines.entry(needs.clone()).or_default();
        line.jobs.first().and_then(|head| self.heads.remove(head));
        edit(line);
        match line.jobs.first() {
            Some(head) => drop(self.heads.insert(head.clone(), line.least)),
            None => drop(self.lines.remove(needs)),
        }
    }

    /// Starts a pass from the first head. Returns false if none of the nodes is open.
    pub(crate) fn wake_for(&mut self, fleet: &Fleet, roomier: BTreeSet<NodeId>) -> bool {
        let Some(free) = most_free(fleet, &roomier) else { return false };
        if let Some(sweep) = self.restart_sweep(free) {
            sweep.nodes.extend(roomier);
        }
        true
    }

    pub(crate) fn wake_all(&mut self) {
        self.restart_sweep(BOUNDLESS);
    }

    fn restart_sweep(&mut self, free: Capacity) -> Option<&mut Sweep> {
        if self.heads.is_empty() {
            return None;
        }
        let sweep = self.sweep.get_or_insert_default();
        (sweep.free, sweep.reached) = (sweep.free.zip(free, u64::max), None);
        Some(sweep)
    }

    pub(crate) fn is_awake(&self) -> bool {
        self.sweep.is_some()
    }

    /// The next head that the room might help.
    pub(crate) fn next_hopeful(&mut self) -> Option<JobKey> {
        let mut sweep = self.sweep.take()?;
        let start = sweep.reached.as_ref().map_or(Bound::Unbounded, Bound::Excluded);
        let mut rest = self.heads.range((start, Bound::Unbounded));
        let (place, _) = rest.find(|(_, least)| least.fits(sweep.free))?;
        sweep.reached = Some(place.clone());
        self.sweep = Some(sweep);
        Some(place.2.clone())
    }

    pub(crate) fn note_placement(&mut self) {
        self.sweep.iter_mut().for_each(|sweep| sweep.is_stale = true);
    }

    /// The room is measured again only when a job has not fitted, since that visits many nodes.
    pub(crate) fn note_misfit(&mut self, fleet: &Fleet) {
        if let Some(sweep) = self.sweep.as_mut().filter(|it| it.is_stale && it.free != BOUNDLESS) {
            sweep.free = most_free(fleet, &sweep.nodes).unwrap_or_default();
            sweep.is_stale = false;
        }
    }
}

/// What the job has in common with all of its line, and the least room that is of use to them.
fn line_of(state: &State, blocked: &Eval, job: &Job) -> (Needs, Capacity) {
    let alone = || blocked.job.to_string().into();
    // A job with allocations may take their resources, or have to keep away from them.
    if state.allocs_of(&blocked.job).any(|alloc| alloc.is_holding()) {
        return (alone(), Capacity::default());
    }
    let groups: Vec<_> =
        blocked.failures.keys().filter_map(|name| job.group(name.as_str())).collect();
    let preempts = state.scheduler_config().preemption.allows(job.kind);
    let asks = groups.iter().map(|group| Demand::of(group).least).filter(|_| !preempts);
    let least = asks.reduce(|a, b| a.zip(b, u64::min)).unwrap_or_default();
    if groups.is_empty() || !groups.iter().all(|group| is_ordinary(job, group)) {
        return (alone(), least);
    }
    let needs: Vec<_> = groups.iter().map(|group| needs_of(job, group)).collect();
    // One that waits for its quota must not hold up the jobs of other namespaces.
    let quota = Some(&blocked.job.namespace).filter(|it| state.has_quota(it));
    let priority = preempts.then_some(job.priority);
    (serde_json::json!([needs, quota, priority]).to_string().into(), least)
}

/// Whether `needs_of` tells all about where it fits.
fn is_ordinary(job: &Job, group: &Group) -> bool {
    let mut constraints = job.constraints.iter().chain(own_constraints(group));
    !job.kind.is_system()
        && job.absent_features().iter().all(|absent| !absent.blocks(&group.name))
        && group.volumes.values().all(|volume| !volume.per_alloc)
        && constraints.all(|constraint| constraint.operator != Operator::DistinctProperty)
}

fn needs_of(job: &Job, group: &Group) -> serde_json::Value {
    let constraints: Vec<_> = job.constraints.iter().chain(own_constraints(group)).collect();
    let tasks: Vec<_> = group
        .tasks
        .iter()
        .map(|task| (&task.driver, task.resources.cores, task.vault.is_some()))
        .collect();
    let ports: Vec<_> = ports_of(group).map(|(_, port)| port).collect();
    let nodes =
        (&job.node_pool, &job.datacenters, constraints, group.network_mode(), &group.volumes);
    serde_json::json!([Demand::of(group).least, tasks, ports, nodes])
}
