//! Each table's key, and what its rows put into the indexes.

use std::cmp::Reverse;
use std::sync::Arc;

use imbl::OrdSet;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use waggon_model::acl::{AccessKey, AccessRecord, Policy, Recorded, Token};
use waggon_model::admission::{Enrolment, JoinTokenRecord};
use waggon_model::job::Job;
use waggon_model::mesh::{Intention, ServiceName, VirtualAddress};
use waggon_model::weight::weight_of;
use waggon_model::{
    Alloc, AllocId, DNS_LABEL, Deployment, DeploymentId, Eval, EvalId, Instance, InstanceKey,
    JobKey, JobRecord, JobSummary, JoinTokenId, Node, NodeId, NodePool, RevisionId, RootKey,
    RootKeyId, Variable, VariableKey,
};

use super::indexes::{EvalStage, reorder};
use super::{Row, State};

/// The body of a job, which is stored once however many versions and allocations have it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Revision {
    pub(crate) id: RevisionId,
    pub(crate) job: Arc<Job>,
}

impl Row for NodePool {
    type Key = SmolStr;

    fn key(&self) -> Self::Key {
        self.name.clone()
    }

    fn reindex(_: &mut State, _: Option<&Arc<Self>>, _: Option<&Arc<Self>>) {}
}

impl Row for AccessRecord {
    type Key = AccessKey;

    fn key(&self) -> Self::Key {
        AccessRecord::key(self)
    }

    fn reindex(state: &mut State, old: Option<&Arc<Self>>, new: Option<&Arc<Self>>) {
        let indexes = &mut state.indexes;
        let secret =
            |record: &Arc<Self>| Some((Token::within(record)?.secret_digest()?, record.key().1));
        old.and_then(secret).and_then(|(digest, _)| indexes.tokens_by_secret.remove(&digest));
        indexes.tokens_by_secret.extend(new.and_then(secret));
        let place = |record: &Arc<Self>| {
            Token::within(record).map(|token| (token.create_index, token.accessor))
        };
        old.and_then(place).and_then(|place| indexes.tokens_by_age.remove(&place));
        indexes.tokens_by_age.extend(new.and_then(place));
        let target = |record: &Arc<Self>| {
            let workloads = Policy::within(record)?.written.workloads.as_ref()?;
            Some((workloads.namespace.clone(), workloads.job.clone(), record.key().1))
        };
        old.and_then(target).and_then(|target| indexes.workload_policies.remove(&target));
        indexes.workload_policies.extend(new.and_then(target));
    }
}

impl Row for RootKey {
    type Key = RootKeyId;

    fn key(&self) -> Self::Key {
        self.id
    }

    fn reindex(_: &mut State, _: Option<&Arc<Self>>, _: Option<&Arc<Self>>) {}
}

impl Row for JoinTokenRecord {
    type Key = JoinTokenId;

    fn key(&self) -> Self::Key {
        self.id
    }

    fn reindex(_: &mut State, _: Option<&Arc<Self>>, _: Option<&Arc<Self>>) {}
}

impl Row for Enrolment {
    type Key = NodeId;

    fn key(&self) -> Self::Key {
        self.node
    }

    fn reindex(_: &mut State, _: Option<&Arc<Self>>, _: Option<&Arc<Self>>) {}
}

impl Row for Variable {
    type Key = VariableKey;

    fn key(&self) -> Self::Key {
        self.key.clone()
    }

    fn reindex(state: &mut State, old: Option<&Arc<Self>>, new: Option<&Arc<Self>>) {
        state.indexes.retime(old, new);
    }
}

impl Row for Node {
    type Key = NodeId;

    fn key(&self) -> Self::Key {
        self.info.id
    }

    fn reindex(state: &mut State, old: Option<&Arc<Self>>, new: Option<&Arc<Self>>) {
        let indexes = &mut state.indexes;
        let label =
            |node: &Arc<Self>| Some((node.info.attributes.get(DNS_LABEL)?.clone(), node.info.id));
        old.and_then(label).and_then(|(label, _)| indexes.dns_labels.remove(&label));
        indexes.dns_labels.extend(new.and_then(label));
        let agent =
            |node: &Arc<Self>| Some((node.agent_instance()?.service.name.clone(), node.info.id));
        old.and_then(agent).and_then(|agent| indexes.client_agents.remove(&agent));
        indexes.client_agents.extend(new.and_then(agent));
        indexes.storage.relist_plugins(old, new);
        let [was, is] =
            [old, new].map(|node| node.map(|node| (Reverse(node.create_index), node.info.id)));
        if was != is {
            was.and_then(|place| indexes.nodes_by_age.remove(&place));
            indexes.nodes_by_age.extend(is);
        }
        indexes.retime(old, new);
    }
}

impl Row for Revision {
    type Key = RevisionId;

    fn key(&self) -> Self::Key {
        self.id
    }

    fn reindex(state: &mut State, old: Option<&Arc<Self>>, new: Option<&Arc<Self>>) {
        let users = &mut state.indexes.revision_users;
        old.and_then(|revision| users.remove(&revision.id));
        users.extend(new.map(|revision| (revision.id, 0_u32)));
        let weights = &mut state.indexes.revision_weights;
        old.and_then(|revision| weights.remove(&revision.id));
        weights.extend(new.map(|revision| (revision.id, weight_of(&revision.job))));
    }
}

impl Row for JobRecord {
    type Key = JobKey;

    fn key(&self) -> Self::Key {
        self.key.clone()
    }

    fn reindex(state: &mut State, old: Option<&Arc<Self>>, new: Option<&Arc<Self>>) {
        let Some(key) = new.or(old).map(|record| &record.key) else { return };
        let follows_nodes = |record: Option<&Arc<Self>>| {
            let running = record.filter(|record| !record.current.stop);
            let job = running.and_then(|record| state.revision(record.current.revision));
            job.is_some_and(|job| job.kind.is_system() && !job.is_launcher())
        };
        let (was, is) = (follows_nodes(old), follows_nodes(new));
        let token = |record: Option<&Arc<Self>>| {
            let job = state.revision(record?.current.revision)?;
            let token =
                Some(job.dispatch_idempotency_token.0.clone()).filter(|token| !token.is_empty())?;
            Some((job.parent_key().filter(|_| job.parameterized.is_some())?, token))
        };
        let (old_token, new_token) = (token(old), token(new));
        set_member(&mut state.indexes.system_jobs, key, was, is);
        old_token.and_then(|token| state.indexes.dispatches.remove(&token));
        state.indexes.dispatches.extend(new_token.map(|token| (token, key.clone())));
        for version in new.iter().flat_map(|record| record.versions()) {
            state.retain_revision(version.revision);
        }
        for version in old.iter().flat_map(|record| record.versions()) {
            state.release_revision(version.revision);
        }
    }
}

impl Row for JobSummary {
    type Key = JobKey;

    fn key(&self) -> Self::Key {
        self.job.clone()
    }

    fn reindex(_: &mut State, _: Option<&Arc<Self>>, _: Option<&Arc<Self>>) {}
}

impl Row for Deployment {
    type Key = DeploymentId;

    fn key(&self) -> Self::Key {
        self.id
    }

    fn reindex(state: &mut State, old: Option<&Arc<Self>>, new: Option<&Arc<Self>>) {
        let Some(either) = new.or(old) else { return };
        let places =
            [old, new].map(|row| row.map(|row| (&row.job.namespace, (row.create_index, row.id))));
        reorder(&mut state.indexes.deployments_by_age, places);
        if old.is_some() != new.is_some() {
            state.indexes.edit_work(&either.job, |work| {
                match new {
                    Some(_) => work.deployments.insert(either.create_index, either.id),
                    None => work.deployments.remove(&either.create_index),
                };
            });
        }
        state.indexes.retime(old, new);
    }
}

impl Row for Instance {
    type Key = InstanceKey;

    fn key(&self) -> Self::Key {
        Instance::key(self)
    }

    fn reindex(_: &mut State, _: Option<&Arc<Self>>, _: Option<&Arc<Self>>) {}
}

impl Row for VirtualAddress {
    type Key = ServiceName;

    fn key(&self) -> Self::Key {
        self.service.clone()
    }

    fn reindex(state: &mut State, old: Option<&Arc<Self>>, new: Option<&Arc<Self>>) {
        let taken = &mut state.indexes.taken_virtual_addresses;
        let entry = |row: &Arc<Self>| (row.address, row.service.namespace.clone());
        old.and_then(|old| taken.remove(&entry(old)));
        taken.extend(new.map(entry));
        state.indexes.retime(old, new);
    }
}

impl Row for Eval {
    type Key = EvalId;

    fn key(&self) -> Self::Key {
        self.id
    }

    fn reindex(state: &mut State, old: Option<&Arc<Self>>, new: Option<&Arc<Self>>) {
        let Some(either) = new.or(old) else { return };
        let entry = |eval: &Arc<Self>| Some((EvalStage::of(eval)?, eval.id));
        let places =
            [old, new].map(|row| row.map(|row| (&row.job.namespace, (row.create_index, row.id))));
        reorder(&mut state.indexes.evals_by_age, places);
        state.indexes.edit_work(&either.job, |work| {
            set_member(&mut work.evals, &either.id, old.is_some(), new.is_some());
            old.and_then(entry).and_then(|entry| work.open_evals.remove(&entry));
            work.open_evals.extend(new.and_then(entry));
        });
    }
}

impl Row for Alloc {
    type Key = AllocId;

    fn key(&self) -> Self::Key {
        self.id
    }

    fn reindex(state: &mut State, old: Option<&Arc<Self>>, new: Option<&Arc<Self>>) {
        let Some(either) = new.or(old) else { return };
        let places =
            [old, new].map(|row| row.map(|row| (&row.job.namespace, (row.create_index, row.id))));
        reorder(&mut state.indexes.allocs_by_age, places);
        let indexes = &mut state.indexes;
        let is_live = |alloc: Option<&Arc<Self>>| alloc.is_some_and(|alloc| alloc.is_live());
        let (was_live, is_live) = (is_live(old), is_live(new));
        if old.is_some() != new.is_some() || was_live != is_live {
            indexes.edit_work(&either.job, |work| {
                set_member(&mut work.allocs, &either.id, old.is_some(), new.is_some());
                work.live_allocs = work.live_allocs + u32::from(is_live) - u32::from(was_live);
            });
        }
        if old.is_some() != new.is_some() {
            let on_node = indexes.node_allocs.entry(either.node).or_default();
            set_member(on_node, &either.id, old.is_some(), new.is_some());
            if on_node.is_empty() {
                indexes.node_allocs.remove(&either.node);
            }
        }
        match (old.filter(|alloc| alloc.is_holding()), new.filter(|alloc| alloc.is_holding())) {
            (None, Some(taker)) => {
                indexes.edit_usage(taker.node, |usage| usage.add(taker));
                indexes.storage.claims.add(taker);
            }
            (Some(leaver), None) => {
                indexes.edit_usage(leaver.node, |usage| usage.remove(leaver));
                indexes.storage.claims.remove(leaver);
            }
            (Some(_), Some(_)) | (None, None) => {}
        }
        let claim = |alloc: Option<&Arc<Self>>| {
            alloc
                .filter(|alloc| alloc.is_live())
                .map(|alloc| alloc.held.capacity)
                .unwrap_or_default()
        };
        indexes.recount_namespace(&either.job.namespace, claim(old), claim(new));
        indexes.retime(old, new);
        let (before, after) = (old.map(|alloc| alloc.revision), new.map(|alloc| alloc.revision));
        if before != after {
            after.into_iter().for_each(|revision| state.retain_revision(revision));
            before.into_iter().for_each(|revision| state.release_revision(revision));
        }
    }
}

impl Row for Intention {
    /// The destination comes before the source.
    type Key = (ServiceName, ServiceName);

    fn key(&self) -> Self::Key {
        (self.destination.clone(), self.source.clone())
    }

    fn reindex(_: &mut State, _: Option<&Arc<Self>>, _: Option<&Arc<Self>>) {}
}

impl State {
    fn retain_revision(&mut self, id: RevisionId) {
        if let Some(users) = self.indexes.revision_users.get_mut(&id) {
            *users += 1;
        }
    }

    fn release_revision(&mut self, id: RevisionId) {
        if let Some(users) = self.indexes.revision_users.get_mut(&id) {
            *users -= 1;
            if *users == 0 {
                self.discard::<Revision>(&id);
            }
        }
    }
}

fn set_member<T: Ord + Clone>(set: &mut OrdSet<T>, item: &T, was: bool, is: bool) {
    match (was, is) {
        (false, true) => drop(set.insert(item.clone())),
        (true, false) => drop(set.remove(item)),
        (true, true) | (false, false) => {}
    }
}
