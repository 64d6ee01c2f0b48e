//! An evaluation: the record that a job needs the scheduler's attention, and what came of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::job::JobType;
use crate::{DeploymentId, EvalId, Failure, GroupName, JobKey, NodeId, Timestamp};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Eval {
    pub id: EvalId,
    pub job: JobKey,
    pub job_type: JobType,
    pub job_modify_index: u64,
    pub priority: u32,
    pub trigger: Trigger,
    pub status: EvalStatus,
    /// Why it failed or was cancelled.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub description: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<NodeId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deployment: Option<DeploymentId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wait_until: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous: Option<EvalId>,
    /// The evaluation that waits with what this one could not place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocked: Option<EvalId>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub failures: BTreeMap<GroupName, Failure>,
    /// The open nodes of each datacenter that the job could use, when it placed something.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reach: Option<crate::Reach>,
    pub create_index: u64,
    /// Also moves when a new cause joins a pending evaluation.
    pub modify_index: u64,
    pub create_time: Timestamp,
    pub modify_time: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EvalStatus {
    Pending,
    /// It waits for room.
    Blocked,
    Complete,
    Failed,
    Canceled,
}

impl EvalStatus {
    pub fn is_open(self) -> bool {
        matches!(self, Self::Pending | Self::Blocked)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Trigger {
    JobRegister,
    JobDeregister,
    JobScaling,
    PeriodicJob,
    NodeUpdate,
    NodeDrain,
    AllocStop,
    AllocFailure,
    DeploymentWatcher,
    QueuedAllocs,
    FailedFollowUp,
    Preemption,
    MaxDisconnectTimeout,
    Reconnect,
    /// `job eval -force-reschedule`: failed allocations are replaced whatever their policy says.
    ForceReschedule,
}
