//! Every way to change the state. These types are the log's format.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use waggon_model::job::{JobType, PayloadRule};
use waggon_model::mesh::{Intention, ServiceName};
use waggon_model::{
    AllocId, DeploymentAction, DeploymentId, DeploymentStatus, Eligibility, EvalId, GroupName,
    JobKey, NodeId, NodeInfo, NodePool, Report, ScalingOrder, SchedulerConfig, Secret, Timestamp,
    VersionEdit,
};

use waggon_model::{RootKeyId, Variable, VariableKey};

use crate::txn::Txn;
use crate::{AccessEdit, Change, Cutoffs, Dispatch, DrainOrder, Plan, Registration, State};
use crate::{RootKeyEdit, VariableEdit};

/// A command with all that makes applying it deterministic.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub time: Timestamp,
    /// Gives the ids of whatever the command creates.
    pub seed: [u64; 2],
    pub command: Command,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    /// A leader's first command. The first of all also founds the region with `scheduler`.
    Lead {
        scheduler: SchedulerConfig,
        /// How many versions of each job are kept from now on.
        tracked_versions: u32,
    },
    RaiseFeatureLevel(u32),
    /// Fires the timers that are due.
    Tick,
    RegisterJob(Registration),
    StopJob {
        job: JobKey,
        purge: bool,
        no_shutdown_delay: bool,
        eval_priority: Option<u32>,
    },
    EvaluateJob {
        job: JobKey,
        force_reschedule: bool,
    },
    /// `from` is the version that must be the current one.
    RevertJob {
        job: JobKey,
        to: u64,
        from: Option<u64>,
    },
    EditVersion {
        job: JobKey,
        edit: VersionEdit,
    },
    ScaleJob {
        job: JobKey,
        order: ScalingOrder,
    },
    Dispatch(Dispatch),
    LaunchOnTime {
        job: JobKey,
        job_index: u64,
        time: Timestamp,
    },
    LaunchNow(JobKey),
    ApplyPlans(Vec<Plan>),
    ReportAllocs {
        node: NodeId,
        reports: Vec<(AllocId, Arc<Report>)>,
    },
    StopAlloc {
        alloc: AllocId,
        no_shutdown_delay: bool,
    },
    DeleteInstance(waggon_model::InstanceKey),
    ControlDeployment {
        deployment: DeploymentId,
        action: DeploymentAction,
    },
    RegisterNode {
        info: Arc<NodeInfo>,
        secret: Secret,
    },
    MarkNodesDown(Vec<NodeId>),
    SetSilence {
        node: NodeId,
        is_silent: bool,
    },
    /// Replaces the catalog's list of servers.
    ListServers(Vec<Arc<waggon_model::ListedServer>>),
    SetEligibility {
        node: NodeId,
        eligibility: Eligibility,
    },
    Drain {
        node: NodeId,
        order: DrainOrder,
    },
    EvaluateNode(NodeId),
    PurgeNode(NodeId),
    SetScheduler {
        config: SchedulerConfig,
        check_index: Option<u64>,
    },
    PutPool(NodePool),
    DeletePool(SmolStr),
    Access(AccessEdit),
    EditVariable {
        key: VariableKey,
        check_index: Option<u64>,
        edit: VariableEdit,
    },
    EditRootKey {
        id: RootKeyId,
        edit: RootKeyEdit,
    },
    PutIntention {
        intention: Intention,
        replace: bool,
    },
    DeleteIntention {
        source: ServiceName,
        destination: ServiceName,
    },
    DeleteEvals(Vec<EvalId>),
    /// Removes what is finished and older than the cutoffs, of these jobs and nodes.
    Collect {
        jobs: Vec<JobKey>,
        nodes: Vec<NodeId>,
        cutoffs: Cutoffs,
    },
}

pub struct Applied {
    pub changes: Vec<Change>,
    pub outcome: Outcome,
}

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

/// Tools search for several of these phrases.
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

impl State {
    pub fn apply(&mut self, entry: Entry) -> Applied {
        let mut txn = Txn::begin(self, entry.time, entry.seed);
        let result = txn.run(entry.command);
        txn.finish(result)
    }
}

impl Txn<'_> {
    /// Each arm checks all of its conditions before it writes.
    fn run(&mut self, command: Command) -> Result<(), Refusal> {
        match command {
            Command::Lead { scheduler, tracked_versions } => self.lead(scheduler, tracked_versions),
            Command::RaiseFeatureLevel(level) => self.raise_feature_level(level),
            Command::Tick => self.fire_timers(),
            Command::RegisterJob(registration) => self.register_job(registration)?,
            Command::StopJob { job, purge, no_shutdown_delay, eval_priority } => {
                self.stop_job(&job, purge, no_shutdown_delay, eval_priority)?;
            }
            Command::EvaluateJob { job, force_reschedule } => {
                self.evaluate_job(&job, force_reschedule)?;
            }
            Command::RevertJob { job, to, from } => self.revert_job(&job, to, from)?,
            Command::EditVersion { job, edit } => self.edit_version(&job, edit)?,
            Command::ScaleJob { job, order } => self.scale_job(&job, order)?,
            Command::Dispatch(dispatch) => self.dispatch(dispatch)?,
            Command::LaunchOnTime { job, job_index, time } => {
                self.launch_on_time(&job, job_index, time)
            }
            Command::LaunchNow(job) => self.launch_now(&job)?,
            Command::ApplyPlans(plans) => plans.into_iter().for_each(|plan| self.apply_plan(plan)),
            Command::ReportAllocs { node, reports } => self.take_reports(node, reports),
            Command::StopAlloc { alloc, no_shutdown_delay } => {
                self.stop_alloc_on_request(alloc, no_shutdown_delay)?;
            }
            Command::DeleteInstance(key) => self.delete_instance(&key)?,
            Command::ControlDeployment { deployment, action } => {
                self.control_deployment(deployment, action)?;
            }
            Command::RegisterNode { info, secret } => self.register_node(info, secret)?,
            Command::MarkNodesDown(nodes) => nodes.into_iter().for_each(|id| self.mark_down(id)),
            Command::SetSilence { node, is_silent } => self.set_silence(node, is_silent),
            Command::ListServers(servers) => self.list_servers(servers),
            Command::SetEligibility { node, eligibility } => {
                self.set_eligibility(node, eligibility)?;
            }
            Command::Drain { node, order } => self.order_drain(node, order)?,
            Command::EvaluateNode(node) => self.evaluate_node(node)?,
            Command::PurgeNode(node) => self.purge_node(node)?,
            Command::SetScheduler { config, check_index } => {
                self.set_scheduler(config, check_index)?;
            }
            Command::PutPool(pool) => self.put_pool(pool)?,
            Command::DeletePool(name) => self.delete_pool(name)?,
            Command::EditVariable { key, check_index, edit } => {
                self.edit_variable(key, check_index, edit)?
            }
            Command::EditRootKey { id, edit } => self.edit_root_key(id, edit)?,
            Command::Access(edit) => self.edit_access(edit)?,
            Command::PutIntention { intention, replace } => {
                self.put_intention(intention, replace)?
            }
            Command::DeleteIntention { source, destination } => {
                self.delete_intention(&source, &destination)?
            }
            Command::DeleteEvals(evals) => self.delete_evals(evals)?,
            Command::Collect { jobs, nodes, cutoffs } => self.collect(&jobs, &nodes, cutoffs),
        }
        Ok(())
    }
}
