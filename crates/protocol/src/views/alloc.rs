//! An allocation: a stub for lists, and the whole with its job.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use waggon_model::job::JobType;
use waggon_model::serde_forms::{empty_if_none, null_if_empty, rfc3339};
use waggon_model::{
    Alloc, AllocId, ClientStatus, DeploymentId, Duration, EvalId, GroupName, JobId, Namespace,
    NodeId, StopReason, TaskName, TaskState, Timestamp,
};

use super::{AllocatedResources, FlatResources, JobView, Metrics};

/// An allocation as a listing shows it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct AllocStub {
    #[serde(rename = "ID")]
    pub id: AllocId,
    #[serde(rename = "EvalID")]
    pub eval: EvalId,
    pub name: String,
    pub namespace: Namespace,
    #[serde(rename = "NodeID")]
    pub node: NodeId,
    pub node_name: SmolStr,
    #[serde(rename = "JobID")]
    pub job_id: JobId,
    #[serde(default)]
    pub job_type: JobType,
    #[serde(default)]
    pub job_version: u64,
    pub task_group: GroupName,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allocated_resources: Option<AllocatedResources>,
    pub desired_status: DesiredStatus,
    #[serde(default)]
    pub desired_description: SmolStr,
    #[serde(default)]
    pub desired_transition: DesiredTransition,
    pub client_status: ClientStatus,
    #[serde(default)]
    pub client_description: SmolStr,
    #[serde(default, with = "null_if_empty")]
    pub task_states: BTreeMap<TaskName, TaskState>,
    pub deployment_status: Option<DeploymentVerdict>,
    #[serde(rename = "FollowupEvalID", default, with = "empty_if_none")]
    pub followup: Option<EvalId>,
    #[serde(default, with = "empty_if_none")]
    pub next_allocation: Option<AllocId>,
    pub reschedule_tracker: Option<RescheduleTracker>,
    #[serde(default, with = "null_if_empty")]
    pub preempted_allocations: Vec<AllocId>,
    #[serde(default, with = "empty_if_none")]
    pub preempted_by_allocation: Option<AllocId>,
    pub create_index: u64,
    pub modify_index: u64,
    pub create_time: Timestamp,
    pub modify_time: Timestamp,
}

waggon_model::words!(DesiredStatus { Run = "run", Stop = "stop", Evict = "evict" });

/// What the servers want to happen to an allocation.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct DesiredTransition {
    pub migrate: Option<bool>,
    pub reschedule: Option<bool>,
    pub force_reschedule: Option<bool>,
    pub no_shutdown_delay: Option<bool>,
}

/// Whether an allocation counts as healthy in its deployment.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct DeploymentVerdict {
    pub healthy: Option<bool>,
    #[serde(with = "rfc3339")]
    pub timestamp: Option<Timestamp>,
    pub canary: bool,
    pub modify_index: u64,
}

/// The earlier failures that an allocation follows.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct RescheduleTracker {
    pub events: Vec<RescheduleEvent>,
}

/// One earlier failure, and the delay that followed it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct RescheduleEvent {
    pub reschedule_time: Timestamp,
    #[serde(rename = "PrevAllocID")]
    pub alloc: AllocId,
    #[serde(rename = "PrevNodeID")]
    pub node: NodeId,
    pub delay: Duration,
}

impl AllocStub {
    /// Describes an allocation. Resources and task states are added only if a caller asks.
    pub fn of(alloc: &Alloc, job_type: JobType, node_name: SmolStr) -> Self {
        let (desired_status, preempted_by_allocation) = match alloc.stop {
            None => (DesiredStatus::Run, None),
            Some(StopReason::PreemptedBy(other)) => (DesiredStatus::Evict, Some(other)),
            Some(_) => (DesiredStatus::Stop, None),
        };
        let health = alloc.health();
        let events = alloc.reschedules.iter().map(|reschedule| RescheduleEvent {
            reschedule_time: reschedule.time,
            alloc: reschedule.alloc,
            node: reschedule.node,
            delay: reschedule.delay,
        });
        let client_description = match (&alloc.report, alloc.absence) {
            (_, Some(_)) => "its node is out of touch".into(),
            (Some(report), None) => report.description.clone(),
            (None, None) if alloc.held_back => "waiting for the previous allocation to exit".into(),
            (None, None) => SmolStr::default(),
        };
        Self {
            id: alloc.id,
            eval: alloc.eval,
            name: alloc.name(),
            namespace: alloc.job.namespace.clone(),
            node: alloc.node,
            node_name,
            job_id: alloc.job.id.clone(),
            job_type,
            job_version: alloc.job_version,
            task_group: alloc.group.clone(),
            allocated_resources: None,
            desired_status,
            desired_description: SmolStr::new_static(
                alloc.stop.map_or("", StopReason::description),
            ),
            desired_transition: DesiredTransition {
                migrate: matches!(alloc.stop, Some(StopReason::Drained | StopReason::Requested))
                    .then_some(true),
                no_shutdown_delay: alloc.no_shutdown_delay.then_some(true),
                ..DesiredTransition::default()
            },
            client_status: alloc.status(),
            client_description,
            task_states: BTreeMap::new(),
            deployment_status: (health.is_some() || alloc.canary).then(|| DeploymentVerdict {
                healthy: health.map(|health| health.healthy),
                timestamp: Some(health.map_or(alloc.create_time, |health| health.time)),
                canary: alloc.canary,
                modify_index: alloc.modify_index,
            }),
            followup: alloc.followup,
            next_allocation: alloc.next,
            reschedule_tracker: (events.len() > 0)
                .then(|| RescheduleTracker { events: events.collect() }),
            preempted_allocations: alloc
                .awaits
                .iter()
                .copied()
                .filter(|id| Some(*id) != alloc.previous)
                .collect(),
            preempted_by_allocation,
            create_index: alloc.create_index,
            modify_index: alloc.modify_index,
            create_time: alloc.create_time,
            modify_time: alloc.modify_time,
        }
    }
}

/// An allocation in full, with its job.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct AllocView {
    #[serde(flatten)]
    pub stub: AllocStub,
    pub job: Option<JobView>,
    pub resources: FlatResources,
    pub shared_resources: FlatResources,
    pub task_resources: BTreeMap<TaskName, FlatResources>,
    pub metrics: Metrics,
    #[serde(rename = "DeploymentID", default, with = "empty_if_none")]
    pub deployment: Option<DeploymentId>,
    #[serde(default, with = "empty_if_none")]
    pub previous_allocation: Option<AllocId>,
    #[serde(default)]
    pub network_status: NetworkStatusView,
    /// The ID of each CSI volume and dynamic host volume that it has, by the label of its block.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub claimed_volumes: BTreeMap<SmolStr, SmolStr>,
    pub alloc_modify_index: u64,
}

/// The address of an allocation that has its own network namespace.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct NetworkStatusView {
    pub interface_name: SmolStr,
    #[serde(with = "empty_if_none")]
    pub address: Option<IpAddr>,
    #[serde(rename = "DNS")]
    pub dns: (),
}

impl AllocView {
    /// `stub` is the allocation's own, with its resources.
    pub fn of(alloc: &Alloc, stub: AllocStub, job: Option<JobView>, metrics: Metrics) -> Self {
        let allocated = stub.allocated_resources.iter();
        let tasks = allocated.clone().flat_map(|resources| &resources.tasks);
        let networks: Vec<_> =
            allocated.flat_map(|resources| resources.shared.networks.clone()).collect();
        let inside = alloc.report.as_ref().and_then(|report| report.network.as_ref());
        Self {
            job,
            resources: FlatResources { networks: networks.clone(), ..alloc.held.capacity.into() },
            shared_resources: FlatResources {
                disk: alloc.held.capacity.disk,
                networks,
                ..FlatResources::default()
            },
            task_resources: tasks.map(|(name, task)| (name.clone(), task.into())).collect(),
            metrics,
            deployment: alloc.deployment,
            previous_allocation: alloc.previous,
            network_status: NetworkStatusView {
                interface_name: inside.map(|network| network.interface.clone()).unwrap_or_default(),
                address: inside.map(|network| network.address),
                dns: (),
            },
            claimed_volumes: (alloc.held.volumes.iter())
                .map(|claim| (claim.label.clone(), claim.volume.clone()))
                .collect(),
            alloc_modify_index: alloc.assign_index,
            stub,
        }
    }
}
