//! The state as a sequence of records, for snapshots. Indexes are left out and rebuilt.
//!
//! These types are the snapshot's format.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use waggon_model::acl::AccessRecord;
use waggon_model::job::Job;
use waggon_model::{
    Alloc, Deployment, Epoch, Eval, JobRecord, JobSummary, Node, NodePool, RevisionId, Secret,
};

use crate::State;
use crate::tables::{Header, Revision};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Header(Header),
    Pool(Arc<NodePool>),
    Access(Arc<AccessRecord>),
    RootKey(Arc<waggon_model::RootKey>),
    Variable(Arc<waggon_model::Variable>),
    Node { node: Arc<Node>, secret: Secret },
    Revision { id: RevisionId, job: Arc<Job> },
    Job(Arc<JobRecord>),
    Summary(Arc<JobSummary>),
    Deployment(Arc<Deployment>),
    Service(Arc<waggon_model::Instance>),
    VirtualAddress(Arc<waggon_model::mesh::VirtualAddress>),
    Eval(Arc<Eval>),
    Alloc(Arc<Alloc>),
}

impl State {
    /// A revision comes before all that refers to it.
    pub fn records(&self) -> impl Iterator<Item = Record> {
        let nodes = self.nodes.values().zip(self.node_secrets.values());
        let revisions = self.revisions.iter();
        std::iter::once(Record::Header(self.header.clone()))
            .chain(self.pools.values().cloned().map(Record::Pool))
            .chain(self.access_records().cloned().map(Record::Access))
            .chain(self.root_keys.values().cloned().map(Record::RootKey))
            .chain(self.variables.values().cloned().map(Record::Variable))
            .chain(
                nodes.map(|(node, secret)| Record::Node {
                    node: node.clone(),
                    secret: secret.clone(),
                }),
            )
            .chain(revisions.map(|(id, it)| Record::Revision { id: *id, job: it.job.clone() }))
            .chain(self.jobs.values().cloned().map(Record::Job))
            .chain(self.summaries.values().cloned().map(Record::Summary))
            .chain(self.deployments.values().cloned().map(Record::Deployment))
            .chain(self.services.values().cloned().map(Record::Service))
            .chain(self.virtual_addresses.values().cloned().map(Record::VirtualAddress))
            .chain(self.evals.values().cloned().map(Record::Eval))
            .chain(self.allocs.values().cloned().map(Record::Alloc))
    }

    /// Puts a saved state in this one's place. The index goes on from the higher of the two, the
    /// epoch is replaced, and plans that are under way are dropped.
    pub fn replace_with(&mut self, mut saved: State, epoch: Epoch) {
        saved.header.commits = saved.header.commits.max(self.header.commits) + 1;
        saved.header.revisions = saved.header.revisions.max(self.header.revisions);
        let index = saved.index();
        saved.header.reign = index;
        let tables = saved.header.table_indexes.keys().chain(self.header.table_indexes.keys());
        saved.header.table_indexes = Arc::new(tables.map(|table| (*table, index)).collect());
        saved.header.restore_index = index;
        *self = saved;
        self.renew_epoch(epoch);
    }

    /// Tells clients that history was rewritten.
    pub fn renew_epoch(&mut self, epoch: Epoch) {
        if let Some(identity) = &mut self.header.identity {
            identity.epoch = epoch;
        }
    }
}

/// Builds a state from its records, in the order of [`State::records`].
#[derive(Default)]
pub struct Restorer(State);

impl Restorer {
    pub fn add(&mut self, record: Record) {
        let state = &mut self.0;
        match record {
            Record::Header(header) => state.header = header,
            Record::Pool(pool) => drop(state.pools.insert(pool.name.clone(), pool)),
            Record::RootKey(key) => drop(state.root_keys.insert(key.id, key)),
            Record::Variable(it) => drop(state.store_variable(&it.key, Some(&it))),
            Record::Access(record) => drop(state.access.store(&record.key(), Some(&record))),
            Record::Node { node, secret } => {
                state.node_secrets.insert(node.info.id, secret);
                state.store_node(node.info.id, Some(&node));
            }
            Record::Revision { id, job } => {
                drop(state.revisions.insert(id, Revision { job, users: 0 }))
            }
            Record::Job(job) => drop(state.store_job(&job.key, Some(&job))),
            Record::Summary(summary) => drop(state.summaries.insert(summary.job.clone(), summary)),
            Record::Deployment(it) => drop(state.store_deployment(it.id, Some(&it))),
            Record::Service(it) => drop(state.services.insert(it.key(), it)),
            Record::VirtualAddress(it) => state.store_virtual_address(&it.service, Some(&it)),
            Record::Eval(eval) => drop(state.store_eval(eval.id, Some(&eval))),
            Record::Alloc(alloc) => drop(state.store_alloc(alloc.id, Some(&alloc))),
        }
    }

    pub fn finish(self) -> State {
        self.0
    }
}
