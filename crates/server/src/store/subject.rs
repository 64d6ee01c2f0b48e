//! What a blocking query can wait for, and which changes wake it.

use waggon_model::storage::VolumeKey;
use waggon_model::weight::is_heavier_than;
use waggon_model::{AllocId, DeploymentId, EvalId, JobKey, NodeId};
use waggon_state::{Change, State, Table};

/// A reply of this weight is built and encoded in about a millisecond, so it needs no lane.
pub(crate) const SMALL_BYTES: usize = 256 << 10;
/// Looking at this many rows takes a tenth of a millisecond or so.
const FEW_ROWS: usize = 256;

/// What a read is about. A blocking query wakes for changes to its subject alone.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Subject {
    Everything,
    Table(Table),
    Job(JobKey),
    Summary(JobKey),
    AllocsOf(JobKey),
    EvalsOf(JobKey),
    DeploymentsOf(JobKey),
    Alloc(AllocId),
    Service(waggon_model::Namespace, smol_str::SmolStr),
    Eval(EvalId),
    Deployment(DeploymentId),
    Node(NodeId),
    AllocsOn(NodeId),
    Variable(waggon_model::VariableKey),
    /// A volume of either kind, with its claims and attachments.
    Volume(VolumeKey),
    /// All volumes, and the nodes, on which their health and their plugins depend.
    Storage,
}

impl Subject {
    pub(crate) fn index(&self, state: &State) -> u64 {
        match self {
            Self::Everything => state.index(),
            Self::Volume(_) => state.table_index(Table::Volumes),
            Self::Storage => state.table_index(Table::Volumes).max(state.table_index(Table::Nodes)),
            Self::Table(table) => state.table_index(*table),
            Self::Job(job) => state.index_of_row(state.job(job).map(|record| record.modify_index)),
            Self::Summary(job) => {
                state.index_of_row(state.summary(job).map(|summary| summary.modify_index))
            }
            Self::AllocsOf(job) => {
                state.index_of_rows(state.allocs_of(job).map(|alloc| alloc.modify_index))
            }
            Self::EvalsOf(job) => {
                state.index_of_rows(state.evals_of(job).map(|eval| eval.modify_index))
            }
            Self::DeploymentsOf(job) => state
                .index_of_rows(state.deployments_of(job).map(|deployment| deployment.modify_index)),
            Self::Alloc(id) => state.index_of_row(state.alloc(*id).map(|alloc| alloc.modify_index)),
            Self::Service(namespace, name) => state
                .index_of_rows(
                    state.instances_named(namespace, name).map(|instance| instance.modify_index),
                )
                .max(state.agents_index()),
            Self::Eval(id) => state.index_of_row(state.eval(*id).map(|eval| eval.modify_index)),
            Self::Deployment(id) => {
                state.index_of_row(state.deployment(*id).map(|deployment| deployment.modify_index))
            }
            Self::Node(id) => state.index_of_row(state.node(*id).map(|node| node.modify_index)),
            Self::Variable(key) => {
                state.index_of_row(state.variable(key).map(|variable| variable.modify_index))
            }
            Self::AllocsOn(id) => {
                state.index_of_rows(state.allocs_on(*id).map(|alloc| alloc.modify_index))
            }
        }
    }

    /// Says whether [`Self::index`] has to look at more than a few rows.
    pub(crate) fn has_many_rows(&self, state: &State) -> bool {
        match self {
            Self::AllocsOf(job) | Self::EvalsOf(job) | Self::DeploymentsOf(job) => {
                state.count_work_of(job) > FEW_ROWS
            }
            Self::AllocsOn(node) => state.count_allocs_on(*node) > FEW_ROWS,
            Self::Service(namespace, name) => {
                state.instances_named(namespace, name).nth(FEW_ROWS).is_some()
            }
            Self::Everything | Self::Table(_) | Self::Job(_) | Self::Summary(_) => false,
            Self::Alloc(_) | Self::Eval(_) | Self::Deployment(_) => false,
            Self::Node(_) | Self::Variable(_) | Self::Volume(_) | Self::Storage => false,
        }
    }

    /// Says whether a reply about it is sure to be small. What is not found is small.
    pub(crate) fn is_small(&self, state: &State) -> bool {
        let is_light = |revision| state.revision_weight(revision) <= SMALL_BYTES;
        let has_light_job = |job| state.job(job).is_none_or(|job| is_light(job.current.revision));
        match self {
            Self::Everything | Self::Table(_) | Self::Volume(_) | Self::Storage => false,
            Self::Job(job) | Self::Summary(job) => has_light_job(job),
            Self::AllocsOf(job) | Self::EvalsOf(job) | Self::DeploymentsOf(job) => {
                has_light_job(job) && !self.has_many_rows(state)
            }
            Self::AllocsOn(_) | Self::Service(..) => !self.has_many_rows(state),
            Self::Alloc(id) => state.alloc(*id).is_none_or(|alloc| is_light(alloc.revision)),
            Self::Eval(id) => state.eval(*id).is_none_or(|eval| has_light_job(&eval.job)),
            Self::Deployment(id) => state.deployment(*id).is_none_or(|row| has_light_job(&row.job)),
            Self::Node(id) => {
                state.node(*id).is_none_or(|node| !is_heavier_than(node, SMALL_BYTES))
            }
            Self::Variable(_) => true,
        }
    }

    pub(crate) fn each_touched_by(change: &Change, mut each: impl FnMut(Self)) {
        each(Self::Everything);
        each(Self::Table(change.table()));
        if matches!(change.table(), Table::Volumes | Table::Nodes) {
            each(Self::Storage);
        }
        match change {
            Change::Job(delta) => {
                let job = &delta.row().key;
                [Self::Job(job.clone()), Self::Summary(job.clone())].into_iter().for_each(each);
            }
            Change::Summary(job) => each(Self::Summary(job.clone())),
            Change::Alloc(delta) => {
                let alloc = delta.row();
                let job = Self::AllocsOf(alloc.job.clone());
                [Self::Alloc(alloc.id), Self::AllocsOn(alloc.node), job].into_iter().for_each(each);
            }
            Change::Service(delta) => {
                let key = delta.row().key();
                each(Self::Service(key.namespace, key.name));
            }
            Change::Eval(delta) => {
                let eval = delta.row();
                [Self::Eval(eval.id), Self::EvalsOf(eval.job.clone())].into_iter().for_each(each);
            }
            Change::Deployment(delta) => {
                let job = Self::DeploymentsOf(delta.row().job.clone());
                [Self::Deployment(delta.row().id), job].into_iter().for_each(each);
            }
            Change::Node(delta) => each(Self::Node(delta.row().info.id)),
            Change::Variable(delta) => each(Self::Variable(delta.row().key.clone())),
            Change::CsiVolume(delta) => each(Self::Volume(delta.row().spec.key.clone())),
            Change::HostVolume(delta) => each(Self::Volume(delta.row().key.clone())),
            Change::Attachment(delta) => each(Self::Volume(delta.row().volume.clone())),
            Change::VolumeUser(delta) => each(Self::Volume(delta.row().volume.clone())),
            Change::Claims(volume) => each(Self::Volume(volume.clone())),
            Change::StickyClaim(_) => {}
            Change::RootKey(_) | Change::Server(_) | Change::AgentService(_) => {}
            Change::JoinToken(_) | Change::Enrolment(_) => {}
            Change::Pool(_) | Change::Access(_) | Change::Intention(_) | Change::Settings => {}
        }
    }
}
