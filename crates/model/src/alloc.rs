//! An allocation: one copy of a group on one node.
//!
//! It refers to a revision of its job and holds only what is its own. The servers write what they
//! want of it, its client writes the [`Report`], and neither overwrites the other.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Not;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::storage::Claim;
use crate::{
    AllocId, Binding, Capacity, DeploymentId, EvalId, GroupName, JobKey, NodeId, TaskName,
    TaskState, Timestamp,
};

/// Names one immutable body of a job. It is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RevisionId(pub u64);

/// An allocation: one instance of a task group, placed on one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Alloc {
    pub id: AllocId,
    pub job: JobKey,
    pub revision: RevisionId,
    pub job_version: u64,
    pub group: GroupName,
    /// The allocation's number within its group, which tasks see as `NOMAD_ALLOC_INDEX`.
    pub index: u32,
    pub node: NodeId,
    /// The evaluation that placed it or last updated it.
    pub eval: EvalId,
    pub held: Held,
    #[serde(default)]
    pub search: Search,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop: Option<StopReason>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deployment: Option<DeploymentId>,
    /// A canary that is not yet promoted.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub canary: bool,
    /// It took over from one on a draining node. Outside a deployment, its client judges its health
    /// by the group's `migrate` block.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub migrated: bool,
    /// The allocation's deployment is paused, so it has no deadline to become healthy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub paused: bool,
    /// The allocation is kept from its client until the one that it replaces has exited on another
    /// node.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub held_back: bool,
    /// The tasks are signalled without their `shutdown_delay`.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub no_shutdown_delay: bool,
    /// The allocation that it replaces.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous: Option<AllocId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<AllocId>,
    /// Allocations on its node whose resources it took. It starts once they have exited.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub awaits: Vec<AllocId>,
    /// This is set while the allocation's `sticky` or `migrate` disk may still be wanted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk: Option<Box<StickyDisk>>,
    /// The failures that led to it, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reschedules: Vec<Reschedule>,
    /// The evaluation that will replace it once its reschedule delay has passed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub followup: Option<EvalId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub report: Option<Arc<Report>>,
    /// When the servers learnt that it started, restarted or ended. The times in its report are
    /// by its client's clock, so no decision uses those.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status_time: Option<Timestamp>,
    /// An operator's verdict, which outranks its client's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Box<Health>>,
    /// This is set while the allocation's node is down.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub absence: Option<Absence>,
    pub create_index: u64,
    pub modify_index: u64,
    /// When the servers last changed it. A client's own reports do not move this.
    pub assign_index: u64,
    pub create_time: Timestamp,
    pub modify_time: Timestamp,
}

/// What an allocation keeps from others, until its client reports its end.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Held {
    pub capacity: Capacity,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<Binding>,
    /// Whole cores, for the tasks that ask for `cores`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub cores: BTreeMap<TaskName, Vec<u16>>,
    /// Whether its tasks' `memory_max` counts: the scheduler allowed oversubscription.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub may_burst: bool,
    /// What the references in its `connect` services stood for when it was placed.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub facts: BTreeMap<String, String>,
    /// The CSI volumes and dynamic host volumes that its group's `volume` blocks stand for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<Claim>,
}

/// An allocation's part in the disk that passes from each occupant of a place to the next.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StickyDisk {
    pub claim: DiskClaim,
    /// The earlier allocations that may have the disk, newest first, until this one has it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<AllocId>,
}

/// Why a disk is kept after its allocation has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DiskClaim {
    /// No heir is expected, as while the job is stopped. One that comes in time gets the disk.
    Spare,
    /// The job wants its place filled, but no heir will come until an operator acts.
    Parked,
    /// The job wants its place filled, so an heir will come.
    Needed,
    /// An heir has been placed, and has yet to take the disk.
    Leaving,
}

impl DiskClaim {
    /// Whether it holds against every collection.
    pub fn is_firm(self) -> bool {
        self != Self::Spare
    }
}

/// How many nodes the scheduler looked at for a placement, and the winner's score.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Search {
    pub evaluated: u32,
    pub score: f32,
}

/// One past replacement of a failed allocation, which counts against `reschedule.attempts`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reschedule {
    pub time: Timestamp,
    pub alloc: AllocId,
    pub node: NodeId,
    pub delay: crate::Duration,
}

/// Why the servers no longer want an allocation to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StopReason {
    JobStopped,
    /// The allocation's group is gone or smaller.
    NotNeeded,
    Updated,
    NodeLost,
    Rescheduled,
    /// `alloc stop`.
    Requested,
    /// The allocation's node is draining.
    Drained,
    /// The node no longer suits a job that runs on every suitable node.
    NodeUnfit,
    /// A canary whose deployment failed or was superseded.
    CanaryWithdrawn,
    /// It came back from a disconnected node, or replaced one that did, and the other is kept.
    Reconnected,
    /// The node no longer has the address of one of the allocation's ports.
    AddressLost,
    PreemptedBy(AllocId),
}

/// What the servers assume about an allocation whose node is down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Absence {
    /// It may still run, and is given up at `until`.
    Unknown {
        until: Timestamp,
    },
    Lost,
}

impl StopReason {
    /// Gives the text that the API shows as the allocation's `DesiredDescription`.
    pub fn description(self) -> &'static str {
        match self {
            Self::JobStopped => "alloc not needed as job is stopped",
            Self::NotNeeded => "alloc not needed due to job update",
            Self::Updated => "alloc is being updated due to job update",
            Self::NodeLost => "alloc is lost since its node is down",
            Self::Rescheduled => "alloc was rescheduled because it failed",
            Self::Requested => "alloc was stopped by request",
            Self::Drained => "alloc is being migrated",
            Self::NodeUnfit => "alloc not needed as node no longer suits the job",
            Self::CanaryWithdrawn => "canary not needed as its deployment has ended",
            Self::Reconnected => "alloc not needed due to disconnected client reconnect",
            Self::AddressLost => "alloc is being replaced since its node lost its address",
            Self::PreemptedBy(_) => "alloc was preempted by one of a higher priority",
        }
    }
}

crate::words!(ClientStatus {
    Pending = "pending",
    Running = "running",
    Complete = "complete",
    Failed = "failed",
    /// Only the servers set this status and `Unknown`.
    Lost = "lost",
    Unknown = "unknown",
});

impl ClientStatus {
    /// Tells whether the status is final.
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Complete | Self::Failed | Self::Lost)
    }
}

/// All that a client says about an allocation. A new report replaces the last.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub status: ClientStatus,
    pub description: SmolStr,
    pub tasks: BTreeMap<TaskName, TaskState>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub health: Option<Health>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkStatus>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<Arc<crate::ServiceRegistration>>,
    /// The client stopped the allocation, which did not end by itself.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_stopped: bool,
    /// Whether the allocation took its sticky disk from the one before it, or began a new one. It
    /// is unset if the disk is not sticky, or if the client's release does not report it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub took_disk: Option<bool>,
    /// The address of one of its ports, which its node has been without for more than a moment, or
    /// was without when a task failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lost_address: Option<IpAddr>,
}

impl Report {
    /// Tells whether any task has ever started.
    pub fn has_started(&self) -> bool {
        self.tasks.values().any(|task| task.started_at.is_some())
    }

    /// Whether its own directory has the newest data of its place.
    pub fn has_disk(&self) -> bool {
        self.took_disk == Some(true) || self.has_started()
    }

    /// Counts the restarts of all tasks.
    pub fn restarts(&self) -> u64 {
        self.tasks.values().map(|task| task.restarts).sum()
    }
}

/// A client's verdict on an allocation for one deployment. It counts for no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    /// The deployment that the verdict is for. The verdict on a migration has none.
    pub deployment: Option<DeploymentId>,
    pub healthy: bool,
    pub time: Timestamp,
}

/// The inside of an allocation's own network namespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetworkStatus {
    pub interface: SmolStr,
    pub address: IpAddr,
}

impl Alloc {
    /// Gives the allocation's name, as in `shop.web[2]`.
    pub fn name(&self) -> String {
        format!("{}.{}[{}]", self.job.id, self.group, self.index)
    }

    /// Gives the status that users see: the client's last report, unless its node is down.
    pub fn status(&self) -> ClientStatus {
        let reported = self.report.as_ref().map(|report| report.status).unwrap_or_default();
        match self.absence {
            Some(Absence::Lost) if !reported.has_ended() => ClientStatus::Lost,
            Some(Absence::Unknown { .. }) if !reported.has_ended() => ClientStatus::Unknown,
            _ => reported,
        }
    }

    /// Whether it still holds its resources.
    pub fn is_holding(&self) -> bool {
        !self.status().has_ended()
    }

    /// Whether its node is in touch and has not reported its end.
    pub fn is_present(&self) -> bool {
        matches!(self.status(), ClientStatus::Pending | ClientStatus::Running)
    }

    /// Whether it is wanted and has not ended.
    pub fn is_live(&self) -> bool {
        self.stop.is_none() && self.is_holding()
    }

    /// Whether its client has said that it needs a replacement on an address that exists.
    pub fn has_lost_address(&self) -> bool {
        self.report.as_ref().is_some_and(|report| report.lost_address.is_some())
    }

    /// Gives the allocation's claim on a sticky disk, if it has such a disk.
    pub fn disk_claim(&self) -> Option<DiskClaim> {
        self.disk.as_ref().map(|disk| disk.claim)
    }

    /// Whether an heir is to get its disk, so that neither it nor its files may be collected.
    pub fn is_disk_needed(&self) -> bool {
        self.disk_claim().is_some_and(DiskClaim::is_firm)
    }

    /// Whether its client has said that it has the disk.
    pub fn has_disk(&self) -> bool {
        self.report.as_ref().is_some_and(|report| report.has_disk())
    }

    /// Tells whether the allocation may hold the sticky disk. Only its client's last report rules
    /// that out.
    pub fn may_have_disk(&self) -> bool {
        !self
            .report
            .as_ref()
            .is_some_and(|report| report.took_disk == Some(false) && report.status.has_ended())
    }

    /// Where an allocation of a sticky group looks for its disk, newest first.
    pub fn disk_sources(&self) -> &[AllocId] {
        self.disk.as_ref().map_or(self.previous.as_slice(), |disk| &disk.sources)
    }

    /// The verdict for the deployment that it is part of now.
    pub fn health(&self) -> Option<Health> {
        let reported = self.report.as_ref().and_then(|report| report.health);
        let mut verdicts = self.verdict.as_deref().copied().into_iter().chain(reported);
        verdicts.find(|health| health.deployment == self.deployment)
    }

    /// Tells whether the allocation has been judged healthy.
    pub fn is_healthy(&self) -> bool {
        self.health().is_some_and(|health| health.healthy)
    }
}
