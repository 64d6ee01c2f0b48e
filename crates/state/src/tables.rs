//! The tables, and the indexes that are derived from them.
//!
//! Invariant: an index is a function of the tables alone, so a server that replayed a log and one
//! that loaded a snapshot agree. Only the `store_*` functions here write an indexed table.

use std::collections::BTreeMap;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use waggon_model::job::Job;
use waggon_model::mesh::{ServiceName, VirtualAddress};
use waggon_model::{
    Alloc, AllocId, ClusterId, DNS_LABEL, Deployment, DeploymentId, Epoch, Eval, EvalId, JobKey,
    JobRecord, JobSummary, Node, NodeId, NodePool, RevisionId, SchedulerConfig, Secret, Timestamp,
};
use waggon_model::{RootKey, RootKeyId, Variable, VariableKey};

use crate::access::AccessTables;
use crate::agents::agent_key;
use crate::timers::{Timed, Timer};
use crate::{Table, Usage};

/// The highest feature level that this release can apply. A release that adds a command or a
/// stored field raises it, and uses the addition only once the state has reached that level.
pub const FEATURE_LEVEL: u32 = ADDRESS_LEVEL;

/// From this level on, sticky disks have claims, and a place has one copy through any chain of
/// replacements. Below it, commands must have the effect that they had when they were logged.
pub const SUCCESSION_LEVEL: u32 = 2;

/// From this level on, ports and virtual addresses are given by the rules in docs/networks.md.
pub const ADDRESS_LEVEL: u32 = 3;

#[derive(Clone, Default)]
pub struct State {
    pub(crate) header: Header,
    pub(crate) jobs: OrdMap<JobKey, Arc<JobRecord>>,
    pub(crate) revisions: OrdMap<RevisionId, Revision>,
    pub(crate) summaries: OrdMap<JobKey, Arc<JobSummary>>,
    pub(crate) allocs: OrdMap<AllocId, Arc<Alloc>>,
    pub(crate) evals: OrdMap<EvalId, Arc<Eval>>,
    pub(crate) deployments: OrdMap<DeploymentId, Arc<Deployment>>,
    pub(crate) nodes: OrdMap<NodeId, Arc<Node>>,
    pub(crate) services: OrdMap<waggon_model::InstanceKey, Arc<waggon_model::Instance>>,
    pub(crate) node_secrets: OrdMap<NodeId, Secret>,
    pub(crate) pools: OrdMap<SmolStr, Arc<NodePool>>,
    pub(crate) access: AccessTables,
    pub(crate) variables: OrdMap<VariableKey, Arc<Variable>>,
    pub(crate) root_keys: OrdMap<RootKeyId, Arc<RootKey>>,
    pub(crate) virtual_addresses: OrdMap<ServiceName, Arc<VirtualAddress>>,

    pub(crate) work: OrdMap<JobKey, Work>,
    pub(crate) node_allocs: OrdMap<NodeId, OrdSet<AllocId>>,
    pub(crate) usage: OrdMap<NodeId, Arc<Usage>>,
    /// Jobs that follow the nodes.
    pub(crate) system_jobs: OrdSet<JobKey>,
    /// The nodes whose agents are listed, by the name of that service.
    pub(crate) client_agents: OrdSet<(SmolStr, NodeId)>,
    /// Dispatched jobs, by their parent and their idempotency token.
    pub(crate) dispatches: OrdMap<(JobKey, String), JobKey>,
    pub(crate) dns_labels: OrdMap<SmolStr, NodeId>,
    pub(crate) taken_virtual_addresses: OrdSet<(std::net::Ipv4Addr, waggon_model::Namespace)>,
    pub(crate) timers: OrdSet<(Timestamp, Timer)>,
}

/// All that is not a row of a table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
    /// Commands that changed something. The API's index is one more, so it is never 0.
    pub(crate) commits: u64,
    /// Revisions ever made, so that no id is used twice.
    pub(crate) revisions: u64,
    pub(crate) identity: Option<Identity>,
    pub(crate) feature_level: u32,
    /// The index at which the present leader took over. Plans of an earlier reign are dropped.
    pub(crate) reign: u64,
    /// The index at which a saved state last replaced this one.
    pub(crate) restore_index: u64,
    /// The index at which a row of any table was last removed.
    pub(crate) removal_index: u64,
    /// Of each job. Tagged versions, and the newest stable one, are kept besides.
    pub(crate) tracked_versions: u32,
    pub(crate) scheduler: SchedulerConfig,
    /// The index at which access control was last bootstrapped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) bootstrap_index: Option<u64>,
    /// The index at which the state reached [`ADDRESS_LEVEL`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) address_level_index: Option<u64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) intentions: Arc<Vec<waggon_model::mesh::Intention>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) servers: Arc<Vec<Arc<waggon_model::ListedServer>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) agents_index: Option<u64>,
    pub(crate) table_indexes: Arc<BTreeMap<Table, u64>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub cluster: ClusterId,
    pub epoch: Epoch,
}

#[derive(Clone)]
pub(crate) struct Revision {
    pub(crate) job: Arc<Job>,
    /// The versions and allocations that refer to it. It goes with the last.
    pub(crate) users: u32,
}

/// What exists because of one job. It outlives a purge until all of it is collected.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Work {
    pub(crate) allocs: OrdSet<AllocId>,
    pub(crate) live_allocs: u32,
    pub(crate) evals: OrdSet<EvalId>,
    pub(crate) open_evals: OrdSet<EvalId>,
    /// By creation index.
    pub(crate) deployments: OrdMap<u64, DeploymentId>,
}

fn set_member<T: Ord + Clone>(set: &mut OrdSet<T>, item: &T, was: bool, is: bool) {
    match (was, is) {
        (false, true) => drop(set.insert(item.clone())),
        (true, false) => drop(set.remove(item)),
        (true, true) | (false, false) => {}
    }
}

pub(crate) fn replace<K: Ord + Clone, V: Clone>(
    table: &mut OrdMap<K, V>,
    key: K,
    new: Option<&V>,
) -> Option<V> {
    match new {
        Some(row) => table.insert(key, row.clone()),
        None => table.remove(&key),
    }
}

/// Each of these replaces or removes a row, and returns the old one.
impl State {
    pub(crate) fn store_job(
        &mut self,
        key: &JobKey,
        new: Option<&Arc<JobRecord>>,
    ) -> Option<Arc<JobRecord>> {
        let old = replace(&mut self.jobs, key.clone(), new);
        let follows_nodes = |record: Option<&Arc<JobRecord>>| {
            let running = record.filter(|record| !record.current.stop);
            let job = running.and_then(|record| self.revision(record.current.revision));
            job.is_some_and(|job| job.kind.is_system() && !job.is_launcher())
        };
        let (was, is) = (follows_nodes(old.as_ref()), follows_nodes(new));
        let token = |record: Option<&Arc<JobRecord>>| {
            let job = self.revision(record?.current.revision)?;
            let token =
                Some(job.dispatch_idempotency_token.0.clone()).filter(|it| !it.is_empty())?;
            Some((job.parent_key().filter(|_| job.parameterized.is_some())?, token))
        };
        let (old_token, new_token) = (token(old.as_ref()), token(new));
        set_member(&mut self.system_jobs, key, was, is);
        old_token.and_then(|token| self.dispatches.remove(&token));
        self.dispatches.extend(new_token.map(|token| (token, key.clone())));
        for version in new.iter().flat_map(|record| record.versions()) {
            self.retain(version.revision);
        }
        for version in old.iter().flat_map(|record| record.versions()) {
            self.release(version.revision);
        }
        old
    }

    pub(crate) fn store_alloc(
        &mut self,
        id: AllocId,
        new: Option<&Arc<Alloc>>,
    ) -> Option<Arc<Alloc>> {
        let replaced = replace(&mut self.allocs, id, new);
        let old = replaced.as_ref();
        let either = new.or(old)?;
        let (was_live, is_live) =
            (old.is_some_and(|a| a.is_live()), new.is_some_and(|a| a.is_live()));
        if old.is_some() != new.is_some() || was_live != is_live {
            self.edit_work(&either.job, |work| {
                set_member(&mut work.allocs, &id, old.is_some(), new.is_some());
                work.live_allocs = work.live_allocs + u32::from(is_live) - u32::from(was_live);
            });
        }
        if old.is_some() != new.is_some() {
            let on_node = self.node_allocs.entry(either.node).or_default();
            set_member(on_node, &id, old.is_some(), new.is_some());
            if on_node.is_empty() {
                self.node_allocs.remove(&either.node);
            }
        }
        match (old.filter(|a| a.is_holding()), new.filter(|a| a.is_holding())) {
            (None, Some(taker)) => self.edit_usage(taker.node, |usage| usage.add(taker)),
            (Some(leaver), None) => self.edit_usage(leaver.node, |usage| usage.remove(leaver)),
            (Some(_), Some(_)) | (None, None) => {}
        }
        let claim = |it: Option<&Arc<Alloc>>| {
            it.filter(|it| it.is_live()).map(|it| it.held.capacity).unwrap_or_default()
        };
        self.access.reclaim(&either.job.namespace, claim(old), claim(new));
        let (before, after) = (old.map(|a| a.revision), new.map(|a| a.revision));
        if before != after {
            after.into_iter().for_each(|revision| self.retain(revision));
            before.into_iter().for_each(|revision| self.release(revision));
        }
        self.retime(old, new);
        replaced
    }

    pub(crate) fn store_eval(&mut self, id: EvalId, new: Option<&Arc<Eval>>) -> Option<Arc<Eval>> {
        let old = replace(&mut self.evals, id, new);
        let is_open = |eval: Option<&Arc<Eval>>| eval.is_some_and(|eval| eval.status.is_open());
        self.edit_work(&new.or(old.as_ref())?.job, |work| {
            set_member(&mut work.evals, &id, old.is_some(), new.is_some());
            set_member(&mut work.open_evals, &id, is_open(old.as_ref()), is_open(new));
        });
        old
    }

    pub(crate) fn store_deployment(
        &mut self,
        id: DeploymentId,
        new: Option<&Arc<Deployment>>,
    ) -> Option<Arc<Deployment>> {
        let old = replace(&mut self.deployments, id, new);
        let either = new.or(old.as_ref())?;
        if old.is_some() != new.is_some() {
            self.edit_work(&either.job, |work| {
                replace(&mut work.deployments, either.create_index, new.map(|_| &id));
            });
        }
        self.retime(old.as_ref(), new);
        old
    }

    pub(crate) fn store_node(&mut self, id: NodeId, new: Option<&Arc<Node>>) -> Option<Arc<Node>> {
        let old = replace(&mut self.nodes, id, new);
        let label = |node: &Arc<Node>| node.info.attributes.get(DNS_LABEL).cloned();
        old.as_ref().and_then(label).and_then(|label| self.dns_labels.remove(&label));
        self.dns_labels.extend(new.and_then(label).map(|label| (label, id)));
        old.as_ref().and_then(agent_key).and_then(|key| self.client_agents.remove(&key));
        self.client_agents.extend(new.and_then(agent_key));
        self.retime(old.as_ref(), new);
        old
    }

    fn edit_work(&mut self, job: &JobKey, edit: impl FnOnce(&mut Work)) {
        let work = self.work.entry(job.clone()).or_default();
        edit(work);
        if work.allocs.is_empty() && work.evals.is_empty() && work.deployments.is_empty() {
            self.work.remove(job);
        }
    }

    fn edit_usage(&mut self, node: NodeId, edit: impl FnOnce(&mut Usage)) {
        let usage = Arc::make_mut(self.usage.entry(node).or_default());
        edit(usage);
        if usage.is_empty() {
            self.usage.remove(&node);
        }
    }

    fn retain(&mut self, id: RevisionId) {
        if let Some(revision) = self.revisions.get_mut(&id) {
            revision.users += 1;
        }
    }

    fn release(&mut self, id: RevisionId) {
        if let Some(revision) = self.revisions.get_mut(&id) {
            revision.users -= 1;
            if revision.users == 0 {
                self.revisions.remove(&id);
            }
        }
    }

    pub(crate) fn retime<T: Timed>(&mut self, old: Option<&Arc<T>>, new: Option<&Arc<T>>) {
        let (old, new) = (old.and_then(|row| row.timer()), new.and_then(|row| row.timer()));
        if old != new {
            old.and_then(|timer| self.timers.remove(&timer));
            self.timers.extend(new);
        }
    }
}
