//! What a client asks of the servers. Each request proves the node by its secret.
//!
//! A connection starts with [`RegisterNode`], then [`WatchAssignment`] and a [`ReportAllocs`] of
//! everything that the client has. When a call fails or the stream ends, it starts over.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use waggon_model::job::Job;
use waggon_model::storage::NodeMount;
use waggon_model::{
    Alloc, AllocId, ClockOffset, ClusterId, Epoch, NodeId, NodeInfo, Report, RevisionId, RpcAddr,
    RunningClientId, Secret, Timestamp,
};

use crate::{Need, Packed, Served, request, streaming};

/// A point in one cluster's history. Indexes compare only within one epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub cluster: ClusterId,
    pub epoch: Epoch,
    pub index: u64,
}

/// Adds a node, brings it back, or changes what is known about it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RegisterNode {
    pub info: Arc<NodeInfo>,
    pub secret: Secret,
    /// The cluster whose work the client holds, if it holds any. Another cluster refuses the node
    /// with `ErrorKind::Conflict`.
    pub holds_work_of: Option<ClusterId>,
    /// This is for `client_introduction`, where the cluster has no authority of its own to enrol with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub join_token: Option<waggon_model::admission::JoinToken>,
    /// The history that the client last followed, and the CSI volumes that it has mounted. Servers
    /// with another history take those up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mounts: Option<(Epoch, Vec<NodeMount>)>,
}

/// The reply to a node's registration. Only the leader gives it, so its epoch may be taken.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Registered {
    pub stamp: Stamp,
    pub lease: Lease,
    /// The one that the servers have given the node.
    #[serde(default)]
    pub dns_label: Option<SmolStr>,
    /// Whether the servers check tokens, so that the client must too.
    #[serde(default)]
    pub uses_acls: bool,
}

/// The reply to a heartbeat: how long the node counts as alive, and which servers exist.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lease {
    /// The next heartbeat is due within this time.
    pub ttl: Duration,
    pub servers: Vec<RpcAddr>,
    /// The servers' time as the lease was granted.
    #[serde(default)]
    pub time: Option<Timestamp>,
    /// This repeats [`Registered`], for a region that takes up ACLs later.
    #[serde(default)]
    pub uses_acls: bool,
    /// Every server knows of volumes, so none passes a user's call on as its own.
    #[serde(default)]
    pub has_storage: bool,
}

// The state checks the secret as it applies the command: of two first callers, one wins.
request!(RegisterNode -> Registered, |_| Served::Leader, Need::Nothing);

/// Fails for a node that is unknown or down, which must register again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Heartbeat {
    pub node: NodeId,
    pub secret: Secret,
}

request!(Heartbeat -> Lease, |it| Served::Leader, Need::BeNode(it.node, &it.secret));

/// A node has found its clock to be off, and has that named in the leader's log too.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReportClock {
    pub node: NodeId,
    pub secret: Secret,
    pub offset: ClockOffset,
}

request!(ReportClock -> (), |it| Served::Leader, Need::BeNode(it.node, &it.secret));

/// Streams the node's allocations, and lets the server call the client back on this connection.
///
/// Send the index from [`Registered`] as `Options::min_index`: a server that lags behind it
/// catches up first. The stream ends when the epoch changes or the node is marked down.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WatchAssignment {
    pub node: NodeId,
    pub secret: Secret,
}

request!(WatchAssignment -> (), |it| Served::Server, Need::BeNode(it.node, &it.secret));

streaming!(WatchAssignment -> Assignment);

/// The first item of a stream is whole. Later ones hold only what the servers changed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub stamp: Stamp,
    /// If set, the servers know of no other allocation on this node.
    pub whole: bool,
    /// Stopped and ended ones too, until they are collected.
    pub allocs: Vec<Arc<Alloc>>,
    /// The revisions that `allocs` refer to.
    pub jobs: BTreeMap<RevisionId, Arc<Packed<Job>>>,
    /// Allocations that the servers have collected.
    pub removed: Vec<AllocId>,
}

/// Reports about allocations that are unknown or on another node are dropped.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReportAllocs {
    pub node: NodeId,
    pub secret: Secret,
    pub reports: Vec<(AllocId, Arc<Report>)>,
}

request!(ReportAllocs -> (), |it| Served::Leader, Need::BeNode(it.node, &it.secret));

/// Asked of a connected node when another process claims its id.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IdentifyClient(pub NodeId);

request!(IdentifyClient -> Option<RunningClientId>, |it| Served::Node(it.0), Need::Nothing);
