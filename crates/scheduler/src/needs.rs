//! What a waiting job needs, in a form that says which jobs are alike and what room is of use.

use std::sync::Arc;

use serde_json::{Value, json};
use waggon_model::job::{Group, Job, Operator};
use waggon_model::{Alloc, Capacity, Dimension, Eval, GroupName, JobKey, Rejection};
use waggon_resources::Demand;
use waggon_state::State;

use crate::budget::{Budget, Effort, cost};
use crate::feasibility::{Requirements, own_constraints};
use crate::fleet::{Fleet, Host};
use crate::place::evictable_on;
use crate::volumes::may_await_volumes;

/// Stands for "anything may fit".
pub(crate) const BOUNDLESS: Capacity = Capacity::new(u64::MAX, u64::MAX, u64::MAX);

/// Comparing jobs and measuring room spare plans. Past this effort, making the plans is cheaper.
pub(crate) const SHORTCUT: Effort = 10_000_000;

pub(crate) type Key = Arc<str>;

pub(crate) struct Needs {
    /// This key is equal for jobs that the same nodes suit, whatever their size.
    pub(crate) kind: Key,
    /// This key is equal for jobs of one kind that fit on exactly the same nodes.
    pub(crate) line: Key,
    /// Less room than this is of no use.
    pub(crate) least: Capacity,
    /// A job to measure room with, or `None` if only a plan can tell what is of use.
    pub(crate) example: Option<Example>,
}

/// One job that stands for all of its kind.
pub(crate) struct Example {
    job: Arc<Job>,
    groups: Vec<GroupName>,
    preempts: bool,
    pub(crate) has_quota: bool,
}

impl Needs {
    pub(crate) fn of(state: &State, blocked: &Eval, job: &Arc<Job>) -> Self {
        let (needs, _) = Budget::run(SHORTCUT, |budget| Self::alike(budget, state, blocked, job));
        needs.ok().flatten().unwrap_or_else(|| {
            let alone: Key = blocked.job.to_string().into();
            Self { kind: alone.clone(), line: alone, least: Capacity::default(), example: None }
        })
    }

    /// Returns `None` if only a plan can tell what room is of use.
    fn alike(budget: &Budget, state: &State, blocked: &Eval, job: &Arc<Job>) -> Option<Self> {
        let alone: Key = blocked.job.to_string().into();
        let groups = job.groups.iter().filter(|group| blocked.failures.contains_key(&group.name));
        let groups: Vec<_> = groups.inspect(|group| budget.read(job, group)).collect();
        let is_ordinary = groups.iter().all(|group| is_ordinary(job, group));
        // A job with allocations may have to keep away from them.
        let has_allocs = state.allocs_of(&blocked.job).any(|alloc| alloc.is_holding());
        if groups.iter().any(|group| may_await_volumes(state, job, group)) {
            return None;
        }
        if groups.is_empty() || (has_allocs && !is_ordinary) || is_changing(state, &blocked.job) {
            return None;
        }
        let preempts = state.scheduler_config().preemption.allows(job.kind);
        // One that waits for its quota must not hold up the jobs of other namespaces.
        let quota = Some(&blocked.job.namespace).filter(|namespace| state.has_quota(namespace));
        budget.spend(10 * cost::BLOCK * groups.len());
        let kinds: Vec<_> = groups.iter().map(|group| kind_of(job, group)).collect();
        let sizes: Vec<_> = groups.iter().map(|group| Demand::of(group).least()).collect();
        let names = groups.iter().map(|group| group.name.clone()).collect();
        let has_quota = quota.is_some();
        Some(Self {
            kind: json!([kinds, quota, preempts.then_some(job.priority)]).to_string().into(),
            line: if is_ordinary && !has_allocs { json!(sizes).to_string().into() } else { alone },
            least: sizes.into_iter().reduce(|a, b| a.zip(b, u64::min)).unwrap_or_default(),
            example: Some(Example { job: job.clone(), groups: names, preempts, has_quota }),
        })
    }
}

impl Example {
    /// Returns no less than a job of this kind can have on any of these hosts, or `None` if they
    /// cannot even give it `floor`.
    pub(crate) fn room_on<'a>(
        &self,
        budget: &Budget,
        state: &State,
        hosts: impl Iterator<Item = &'a Host>,
        floor: Capacity,
    ) -> Option<Capacity> {
        let groups = self.groups.iter().filter_map(|name| self.job.group(name.as_str()));
        let mut groups: Vec<_> = groups
            .map(|group| (Requirements::of(budget, state, &self.job, group), Demand::of(group)))
            .collect();
        let depends_on_size = |reason: &Rejection| {
            use Dimension::{Cpu, Disk, Memory};
            matches!(reason, Rejection::Exhausted { dimension: Cpu | Memory | Disk })
        };
        let mut most: Option<Capacity> = None;
        for host in hosts {
            let evictable = self.preempts.then(|| evictable_on(state, host, &self.job));
            let room = host.free() + evictable.unwrap_or_default();
            if !floor.fits(room) || most.is_some_and(|most| room.fits(most)) {
                continue;
            }
            let is_of_use = groups.iter_mut().any(|(requirements, demand)| {
                let shortfalls = || {
                    budget.spend(cost::FIT * (1 + demand.port_count()) + host.usage.entries());
                    demand.shortfalls(host.info(), &host.usage)
                };
                requirements.admit(host)
                    && (self.preempts || shortfalls().iter().all(depends_on_size))
            });
            if is_of_use {
                most = Some(most.unwrap_or_default().zip(room, u64::max));
            }
        }
        most
    }

    /// What the quota of this kind has left. `member` is any of its jobs.
    pub(crate) fn quota_left(&self, state: &State, fleet: &Fleet, member: &JobKey) -> Capacity {
        let allowance = self.has_quota.then(|| fleet.allowance(state, member)).flatten();
        allowance.map_or(BOUNDLESS, |allowance| allowance.limit - allowance.used)
    }
}

/// Whether a new allocation may take an old one's resources, or be of an earlier version.
fn is_changing(state: &State, job: &JobKey) -> bool {
    let revision = state.job(job).map(|record| record.current.revision);
    let has_deployment = state.current_deployment(job).is_some();
    let is_old = |alloc: &Alloc| Some(alloc.revision) != revision;
    state.allocs_of(job).any(|alloc| match alloc.is_holding() {
        true => is_old(alloc) || !alloc.is_live() || alloc.has_lost_address(),
        false => is_old(alloc) && has_deployment && alloc.next.is_none(),
    })
}

/// Whether its kind and its size tell all about where it fits.
fn is_ordinary(job: &Job, group: &Group) -> bool {
    let mut constraints = job.constraints.iter().chain(own_constraints(group));
    !job.kind.is_system()
        && group.volumes.values().all(|volume| !volume.per_alloc)
        && constraints.all(|constraint| constraint.operator != Operator::DistinctProperty)
}

fn kind_of(job: &Job, group: &Group) -> Value {
    Value::Array(vec![Requirements::key_of(job, group), Demand::key_of(group)])
}
