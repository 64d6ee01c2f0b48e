//! Every way to change the state. These types are the log's format.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use waggon_model::mesh::{Intention, ServiceName};
use waggon_model::{
    AllocId, DeploymentAction, DeploymentId, Eligibility, EvalId, JobKey, NodeId, NodeInfo,
    NodePool, Report, RootKeyId, ScalingOrder, SchedulerConfig, Secret, Timestamp, VariableKey,
    VersionEdit,
};

use crate::levels::{ADDRESS_LEVEL, ADMISSION_LEVEL, BUDGET_LEVEL, FIRST_LEVEL, STORAGE_LEVEL};
use crate::{
    AccessEdit, AdmissionEdit, Cutoffs, Dispatch, DrainOrder, Plan, Registration, RootKeyEdit,
    State, StorageEdit, VariableEdit,
};

/// A command with all that makes applying it deterministic.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub time: Timestamp,
    /// Gives the ids of whatever the command creates.
    pub seed: [u64; 2],
    pub command: Command,
}

/// One change to the state, whose conditions are checked as it is applied.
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
    Admission(AdmissionEdit),
    Storage(StorageEdit),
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

impl Command {
    /// Returns the feature level from which every server can apply it. A server that cannot read a
    /// command stops, so a new variant takes a new level.
    pub fn level(&self) -> u32 {
        match self {
            // This founds the region, which has no level before it.
            Self::Lead { .. } => 0,
            Self::Admission(_) | Self::Access(AccessEdit::Reseal(_)) => ADMISSION_LEVEL,
            Self::Storage(_) => STORAGE_LEVEL,
            Self::ApplyPlans(plans) if plans.iter().any(Plan::is_refusal) => BUDGET_LEVEL,
            Self::RaiseFeatureLevel(_)
            | Self::Tick
            | Self::RegisterJob(_)
            | Self::StopJob { .. }
            | Self::EvaluateJob { .. }
            | Self::RevertJob { .. }
            | Self::EditVersion { .. }
            | Self::ScaleJob { .. }
            | Self::Dispatch(_)
            | Self::LaunchOnTime { .. }
            | Self::LaunchNow(_)
            | Self::ApplyPlans(_)
            | Self::ReportAllocs { .. }
            | Self::StopAlloc { .. }
            | Self::DeleteInstance(_)
            | Self::ControlDeployment { .. }
            | Self::RegisterNode { .. }
            | Self::MarkNodesDown(_)
            | Self::SetEligibility { .. }
            | Self::Drain { .. }
            | Self::EvaluateNode(_)
            | Self::PurgeNode(_)
            | Self::SetScheduler { .. }
            | Self::PutPool(_)
            | Self::DeletePool(_)
            | Self::Access(_)
            | Self::EditVariable { .. }
            | Self::EditRootKey { .. }
            | Self::PutIntention { .. }
            | Self::DeleteIntention { .. }
            | Self::DeleteEvals(_)
            | Self::Collect { .. } => FIRST_LEVEL,
            Self::SetSilence { .. } | Self::ListServers(_) => ADDRESS_LEVEL,
        }
    }
}

/// A command must not enter the log yet, because some server of the region could not apply it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "this needs feature level {needed}, and the region is at level {reached}; upgrade all of its \
     servers first"
)]
pub struct LevelNotReached {
    pub needed: u32,
    pub reached: u32,
}

impl State {
    /// Checks a command before it is proposed. What is in a log already is applied whatever its level.
    pub fn check_level(&self, command: &Command) -> Result<(), LevelNotReached> {
        let (needed, reached) = (command.level(), self.feature_level());
        if needed <= reached { Ok(()) } else { Err(LevelNotReached { needed, reached }) }
    }
}
