//! What applying a command did, row by row. Everything that reacts to the state hangs on this.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use waggon_model::acl::AccessRecord;
use waggon_model::{Alloc, Deployment, Eval, JobKey, JobRecord, Node, NodePool, RootKey, Variable};

#[derive(Clone, Debug)]
pub enum Change {
    Job(Delta<JobRecord>),
    Summary(JobKey),
    Alloc(Delta<Alloc>),
    Eval(Delta<Eval>),
    Deployment(Delta<Deployment>),
    Node(Delta<Node>),
    Pool(Delta<NodePool>),
    Access(Delta<AccessRecord>),
    Variable(Delta<Variable>),
    RootKey(Delta<RootKey>),
    Service(Delta<waggon_model::Instance>),
    Server(Delta<waggon_model::ListedServer>),
    /// The agents' own service of this name.
    AgentService(smol_str::SmolStr),
    /// The scheduler's settings, the intentions, or the region's identity or leader.
    Settings,
}

#[derive(Clone, Debug)]
pub enum Delta<Row> {
    Added(Arc<Row>),
    Changed { old: Arc<Row>, new: Arc<Row> },
    Removed(Arc<Row>),
}

impl<Row> Delta<Row> {
    pub(crate) fn stored(old: Option<Arc<Row>>, new: Arc<Row>) -> Self {
        match old {
            Some(old) => Self::Changed { old, new },
            None => Self::Added(new),
        }
    }

    pub fn before(&self) -> Option<&Arc<Row>> {
        match self {
            Self::Changed { old, .. } | Self::Removed(old) => Some(old),
            Self::Added(_) => None,
        }
    }

    pub fn after(&self) -> Option<&Arc<Row>> {
        match self {
            Self::Changed { new, .. } | Self::Added(new) => Some(new),
            Self::Removed(_) => None,
        }
    }

    /// The row as it is, or as it last was.
    pub fn row(&self) -> &Arc<Row> {
        match self {
            Self::Added(row) | Self::Changed { new: row, .. } | Self::Removed(row) => row,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Table {
    /// With their summaries.
    Jobs,
    Allocs,
    Evals,
    Deployments,
    Nodes,
    Pools,
    /// Namespaces, quotas and all of access control.
    Access,
    Variables,
    RootKeys,
    Services,
    Settings,
}

impl Change {
    pub(crate) fn is_removal(&self) -> bool {
        matches!(
            self,
            Self::Job(Delta::Removed(_))
                | Self::Alloc(Delta::Removed(_))
                | Self::Eval(Delta::Removed(_))
                | Self::Deployment(Delta::Removed(_))
                | Self::Node(Delta::Removed(_))
                | Self::Service(Delta::Removed(_))
                | Self::Pool(Delta::Removed(_))
                | Self::Variable(Delta::Removed(_))
        )
    }

    pub fn table(&self) -> Table {
        match self {
            Self::Job(_) | Self::Summary(_) => Table::Jobs,
            Self::Alloc(_) => Table::Allocs,
            Self::Eval(_) => Table::Evals,
            Self::Deployment(_) => Table::Deployments,
            Self::Node(_) | Self::Server(_) => Table::Nodes,
            Self::Service(_) | Self::AgentService(_) => Table::Services,
            Self::Pool(_) => Table::Pools,
            Self::Access(_) => Table::Access,
            Self::Variable(_) => Table::Variables,
            Self::RootKey(_) => Table::RootKeys,
            Self::Settings => Table::Settings,
        }
    }
}
