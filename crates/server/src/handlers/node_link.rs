//! Serves a client's own requests: registering, heartbeats, its assignment and its reports.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use waggon_model::storage::NodeMount;
use waggon_model::{ALL_POOLS, DNS_LABEL, Epoch, NodeId, NodeInfo, NodeStatus};
use waggon_protocol::node_link::{
    Assignment, Heartbeat, IdentifyClient, Lease, RegisterNode, Registered, ReportAllocs,
    ReportClock, WatchAssignment,
};
use waggon_protocol::recent_jobs::SentJobs;
use waggon_protocol::{Allowed, Caller, Error, ErrorKind, Items, Router, Service};
use waggon_state::{ADMISSION_LEVEL, Command, STORAGE_LEVEL, State, StorageEdit};

use crate::Server;
use crate::store::assignments::{assignments, stamp, wait_for_room};

/// How long a node that lost its power waits for its own old connection to stay silent.
const ORIGINAL_ANSWERS: Duration = Duration::from_secs(2);

pub(crate) fn route(router: &mut Router<Server>) {
    router.on(register);
    router.on(heartbeat);
    router.on_stream(watch);
    router.on(report);
    router.on(name_clock);
}

async fn register(
    server: Arc<Server>,
    request: Allowed<RegisterNode>,
) -> Result<Registered, Error> {
    let RegisterNode { mut info, secret, holds_work_of, join_token, mounts } = request.request;
    info.check_size().map_err(Error::invalid)?;
    server.cluster.read_barrier().await?;
    let state = server.raise_feature_level().await?;
    let ours = state.identity().map(|identity| identity.cluster);
    if let Some((theirs, ours)) = holds_work_of.zip(ours).filter(|(theirs, ours)| theirs != ours) {
        let message = format!("the node has work of cluster {theirs}, and this is cluster {ours}");
        return Err(Error::new(ErrorKind::Conflict, message));
    }
    if info.pool == ALL_POOLS {
        return Err(Error::invalid(
            "a node cannot be in the pool \"all\", which stands for every pool",
        ));
    }
    // A server of an earlier release would not store it, and all must agree.
    if !info.storage.is_empty() && !state.has_reached(STORAGE_LEVEL) {
        Arc::make_mut(&mut info).storage = Default::default();
    }
    let id = info.id;
    server.check_introduction(&info, &secret, join_token).await?;
    let mut adoption = adoption(&state, id, mounts);
    // The node's stored row has what its plugins said of it, which a restarted agent lacks so far.
    if let Some(edit) = adoption.take_if(|_| state.is_node_secret(id, &secret)) {
        server.edit_storage(edit).await?;
    }
    let is_known =
        state.node(id).is_some_and(|node| node.status == NodeStatus::Ready && node.info == info);
    if !is_known || !state.is_node_secret(id, &secret) {
        if state.is_node_secret(id, &secret) {
            refuse_copy(&server, &state, &info).await?;
        }
        let secret = if state.has_reached(ADMISSION_LEVEL) { secret.hashed() } else { secret };
        server.commit(Command::RegisterNode { info, secret }).await?;
    }
    if let Some(edit) = adoption {
        server.edit_storage(edit).await?;
    }
    let state = server.state();
    let stamp = stamp(&state).ok_or_else(|| Error::unavailable("No cluster leader"))?;
    let dns_label = state.node(id).and_then(|node| node.info.attributes.get(DNS_LABEL)).cloned();
    Ok(Registered {
        stamp,
        lease: server.grant_lease(id),
        dns_label,
        uses_acls: server.uses_acls(),
    })
}

/// Gives the edit that tells a restored state of a node's mounts, if it needs one.
fn adoption(
    state: &State,
    node: NodeId,
    told: Option<(Epoch, Vec<NodeMount>)>,
) -> Option<StorageEdit> {
    let (epoch, mounts) = told.filter(|_| state.has_reached(STORAGE_LEVEL))?;
    let had_plugins = state.node(node).is_some_and(|node| !node.info.storage.is_empty());
    let is_restored = state.identity()?.epoch != epoch;
    (is_restored && (had_plugins || !mounts.is_empty()))
        .then_some(StorageEdit::Adopt { node, mounts })
}

/// A node that has restarted or moved looks just like a copy of its data directory, but for one
/// thing: beside a copy, the original still answers.
async fn refuse_copy(server: &Server, state: &State, claimant: &NodeInfo) -> Result<(), Error> {
    let holder = state
        .node(claimant.id)
        .filter(|node| node.status == NodeStatus::Ready && node.info.run != claimant.run);
    let Some(holder) = holder.map(|node| &node.info) else { return Ok(()) };
    let asked = (server as &dyn Service).ask(IdentifyClient(claimant.id));
    match tokio::time::timeout(ORIGINAL_ANSWERS, asked).await {
        Ok(Ok(run)) if run != claimant.run => Err(Error::new(
            ErrorKind::Denied,
            format!(
                "node {} is running as {:?}{}, so this data directory is a copy of its own. Stop \
                 this agent and empty its data directory, and it will join as a new node",
                holder.id,
                holder.name,
                holder.http.map(|http| format!(" at {http}")).unwrap_or_default(),
            ),
        )),
        _ => Ok(()),
    }
}

async fn heartbeat(server: Arc<Server>, request: Allowed<Heartbeat>) -> Result<Lease, Error> {
    match server.state().node(request.node).map(|node| node.status) {
        Some(NodeStatus::Ready) => Ok(server.grant_lease(request.node)),
        _ => Err(Error::new(
            ErrorKind::NotFound,
            "the node was marked down, and must register again",
        )),
    }
}

async fn name_clock(server: Arc<Server>, request: Allowed<ReportClock>) -> Result<(), Error> {
    let (state, ReportClock { node, offset, .. }) = (server.state(), request.request);
    let name = &state.node(node).ok_or_else(|| Error::not_found("node"))?.info.name;
    tracing::warn!(%node, "the clock of node {name:?} is {offset} the servers'");
    Ok(())
}

async fn watch(
    server: Arc<Server>,
    request: Allowed<WatchAssignment>,
) -> Result<((), Items<Assignment>), Error> {
    let callback = match &request.caller {
        Caller::Client { back, .. } => Some(server.callbacks.add(request.node, back.clone())),
        Caller::Local | Caller::Server | Caller::Relayed => None,
    };
    crate::silence::watch(server.clone(), request.node, &request.caller);
    let mut sent = SentJobs::new(&request.options);
    let stream = assignments(server.store.clone(), request.node).map(move |mut assignment| {
        // The way back lasts as long as the stream.
        let _ = &callback;
        sent.leave_out(&mut assignment.jobs);
        (server.store.clone(), assignment)
    });
    let stream = stream.then(|(store, assignment)| async move {
        wait_for_room(&store, &assignment).await;
        Ok(assignment)
    });
    Ok(((), stream.boxed()))
}

async fn report(server: Arc<Server>, request: Allowed<ReportAllocs>) -> Result<(), Error> {
    let ReportAllocs { node, mut reports, .. } = request.request;
    // A client sends all that it has whenever it connects, and mostly nothing is new.
    server.cluster.read_barrier().await?;
    let state = server.state();
    reports.retain(|(id, report)| {
        state
            .alloc(*id)
            .is_some_and(|alloc| alloc.absence.is_some() || alloc.report.as_ref() != Some(report))
    });
    drop(state);
    if !reports.is_empty() {
        server.commit(Command::ReportAllocs { node, reports }).await?;
    }
    Ok(())
}

impl Server {
    fn grant_lease(&self, node: NodeId) -> Lease {
        let ttl = self.heartbeats.renew(node, &self.config, self.platform());
        let servers = self.cluster.servers().iter().map(|server| server.profile.rpc).collect();
        let has_storage = self.state().has_reached(STORAGE_LEVEL);
        Lease {
            ttl,
            servers,
            time: Some(self.platform().now()),
            uses_acls: self.uses_acls(),
            has_storage,
        }
    }
}
