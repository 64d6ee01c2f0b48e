//! What comes of a command: its changes, and what its caller learns.

use std::sync::Arc;

use smol_str::SmolStr;
use waggon_model::admission::{AgentRole, JOIN_CURES, JoinTokenEnd};
use waggon_model::job::{JobType, PayloadRule};
use waggon_model::{
    AllocId, DeploymentStatus, EvalId, GroupName, JobKey, JoinTokenId, NodeId, Variable,
};

use crate::Change;

/// All that came of one command. A refused command has no changes.
pub struct Applied {
    pub changes: Vec<Change>,
    pub outcome: Outcome,
}

/// What the proposer of a command is told.
pub type Outcome = Result<Receipt, Refusal>;

/// What the caller of a command learns.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Receipt {
    /// The state's index afterwards.
    pub index: u64,
    /// The evaluations that the command caused.
    pub evals: Vec<EvalId>,
    /// The job that it wrote or found, with its `JobModifyIndex`.
    pub job: Option<(JobKey, u64)>,
    /// The version that a failed deployment went back to.
    pub reverted_to: Option<u64>,
    /// The variable that it wrote.
    pub variable: Option<Arc<Variable>>,
}

/// Why a machine is not admitted. Both it and the server log the text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AdmissionRefusal {
    #[error("this node is unknown, and has no join token. {JOIN_CURES}")]
    NoToken,
    #[error("this region has no such join token: it is wrong, or long expired. {JOIN_CURES}")]
    UnknownToken,
    #[error("join token {} is {end}. {JOIN_CURES}", id.short())]
    Ended { id: JoinTokenId, end: JoinTokenEnd },
    #[error("join token {} is for a {role}, and this agent is not one. {JOIN_CURES}", id.short())]
    Role { id: JoinTokenId, role: AgentRole },
    #[error("the node's join token is for the {what} {allowed:?}, not {claimed:?}")]
    Restricted { what: &'static str, allowed: SmolStr, claimed: SmolStr },
    #[error("node {0} was purged, and needs a join token that was made since. {JOIN_CURES}")]
    Purged(NodeId),
    #[error("node {0} is enrolled with another secret")]
    OtherSecret(NodeId),
}

/// Why the state did not take a command. Tools search for several of these phrases.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("{0} not found")]
    NotFound(&'static str),
    #[error("Enforcing job modify index 0: job already exists")]
    JobExists,
    #[error("Enforcing job modify index {0}: job does not exist")]
    JobAbsent(u64),
    #[error(
        "Enforcing job modify index {expected}: job exists with conflicting job modify index: {actual}"
    )]
    JobMoved { expected: u64, actual: u64 },
    #[error("cannot update job from type \"{from}\" to \"{to}\"; purge it first")]
    TypeChange { from: JobType, to: JobType },
    #[error("cannot change whether a job is periodic or parameterized; purge it first")]
    LauncherChange,
    #[error("a periodic or parameterized job has no allocations to evaluate")]
    NothingToEvaluate,
    #[error("the job is not a {0} job")]
    NotA(&'static str),
    #[error("the job is stopped")]
    JobStopped,
    #[error("a payload is {0} by the parameterized job")]
    Payload(PayloadRule),
    #[error("the parameterized job does not allow the meta keys {0:?}")]
    UnknownMeta(Vec<String>),
    #[error("the parameterized job requires the meta keys {0:?}")]
    MissingMeta(Vec<String>),
    #[error("the job is at version {current}, not {expected}")]
    VersionMoved { expected: u64, current: u64 },
    #[error("can't revert to current version")]
    RevertToCurrent,
    #[error("the tag {name:?} is already on version {version}")]
    TagTaken { name: String, version: u64 },
    #[error("the job has no group {0:?}")]
    NoSuchGroup(GroupName),
    #[error("the group's count must be from {min} to {max}, not {count}")]
    OutOfBounds { count: u32, min: u32, max: u32 },
    #[error("job scaling blocked due to active deployment")]
    ScalingDuringDeployment,
    #[error(
        "node pool {0:?} does not exist; it appears with its first node or by `node pool apply`"
    )]
    NoSuchPool(SmolStr),
    #[error("nonexistent namespace {0:?}; `namespace apply` makes one")]
    NoSuchNamespace(SmolStr),
    #[error("{what} is not allowed in namespace {namespace:?}")]
    Forbidden { what: String, namespace: SmolStr },
    #[error("cannot find {0} {1:?}")]
    Dangling(&'static str, SmolStr),
    #[error("{0} {1:?} already exists")]
    Taken(&'static str, SmolStr),
    #[error("cannot delete {noun} {name:?}: {why}")]
    InUse { noun: &'static str, name: SmolStr, why: String },
    #[error("ACL bootstrap already done (reset index: {0})")]
    Bootstrapped(u64),
    #[error("node pool {0:?} is built in and cannot be changed")]
    BuiltInPool(SmolStr),
    #[error("node pool {0:?} has nodes")]
    PoolHasNodes(SmolStr),
    #[error("node pool {0:?} has non-terminal jobs")]
    PoolHasJobs(SmolStr),
    #[error("the variable has check index {0}")]
    VariableMoved(u64),
    #[error("the variable is locked")]
    VariableLocked,
    #[error("the lock is not held with that ID")]
    LockNotHeld,
    #[error("the active root key cannot be removed; rotate it first")]
    RootKeyActive,
    #[error("the root key still seals {0} variables; rotate with -full first")]
    RootKeyInUse(usize),
    #[error("node {0} is registered with another secret")]
    WrongSecret(NodeId),
    #[error(transparent)]
    Admission(#[from] AdmissionRefusal),
    #[error("the root key still seals ACL tokens or other secrets; try again in a moment")]
    RootKeySealsTokens,
    #[error("{0}")]
    Volume(String),
    #[error("a draining node cannot be made eligible; cancel its drain first")]
    Draining,
    #[error("the deployment is over: its status is {0}")]
    DeploymentOver(DeploymentStatus),
    #[error("no canaries to promote")]
    NoCanaries,
    #[error("group {group:?} has {healthy}/{wanted} healthy canaries")]
    CanariesNotHealthy { group: GroupName, healthy: u32, wanted: u32 },
    #[error("allocation {0} is not part of this deployment")]
    NotInDeployment(AllocId),
    #[error("the scheduler configuration was changed at index {0}")]
    SchedulerMoved(u64),
    #[error("evaluations can be deleted only while the scheduler is paused")]
    NotPaused,
}
