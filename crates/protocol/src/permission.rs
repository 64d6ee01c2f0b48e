//! What a caller must hold for a request, and the proof that it was checked.

use std::ops::Deref;

use serde::{Deserialize, Serialize};
use waggon_model::{AllocId, DeploymentId, EvalId, Namespace, NodeId, Secret};

use crate::{Caller, Error, Frames, Options};

#[derive(Clone, Copy, Debug)]
pub enum Need<'a> {
    Nothing,
    Namespace(&'a Namespace, Capability),
    /// A listing. It shows only the namespaces where the caller has the capability.
    Listing(&'a Scope, Capability),
    /// The capability in the namespace of this allocation.
    Alloc(AllocId, Capability),
    Eval(EvalId, Capability),
    Deployment(DeploymentId, Capability),
    Nodes(Access),
    Agent(Access),
    Operator(Access),
    Management,
    /// The caller is this node, and proves it by its secret.
    BeNode(NodeId, &'a Secret),
    /// The caller is a server.
    BeServer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// What a policy can grant in a namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Capability {
    ListJobs,
    ParseJob,
    ReadJob,
    SubmitJob,
    DispatchJob,
    ScaleJob,
    ReadLogs,
    ReadFs,
    AllocExec,
    AllocLifecycle,
}

/// The namespaces that a listing covers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    One(Namespace),
    All,
}

impl Scope {
    pub fn covers(&self, namespace: &Namespace) -> bool {
        match self {
            Self::One(only) => only == namespace,
            Self::All => true,
        }
    }
}

/// Decides whether a caller meets a need.
pub trait Guard: Send + Sync + 'static {
    fn check(&self, need: Need<'_>, options: &Options, caller: &Caller) -> Result<(), Error>;
}

/// A request that has passed its guard. Only a router can make one, so no handler runs unchecked.
#[non_exhaustive]
pub struct Allowed<R> {
    pub request: R,
    pub options: Options,
    pub caller: Caller,
    pub input: Option<Frames>,
}

impl<R> Deref for Allowed<R> {
    type Target = R;

    fn deref(&self) -> &R {
        &self.request
    }
}
