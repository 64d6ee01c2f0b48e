//! Notices within seconds that a node has gone silent, so that its instances are not given out.
//!
//! ```text
//! quiet for 1.5 s -> a ping, 1.5 s -> a round of probes by all servers, 1 s -> `SetSilence`
//! ```
//!
//! Promise: this never marks a node down. Each server watches the nodes that are connected to it,
//! and only a change is written to the log. The leader watches the servers, and so their own nodes
//! and those that a lost server had.

pub(crate) mod orphans;
pub(crate) mod probes;
pub(crate) mod verdict;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use waggon_cluster::ClientConnection;
use waggon_model::{NodeId, NodeStatus};
use waggon_protocol::{
    Allowed, Call, Caller, Error, Need, Options, Request, Router, Served, Service, request,
};
use waggon_state::{ADDRESS_LEVEL, Command};

use self::probes::{ProbeHost, ROUND};
use self::verdict::{Inquiry, Probe, Round, Verdict};
use crate::Server;
use crate::reads::Subject;

/// A node that has sent nothing for this long is pinged.
const QUIET: Duration = Duration::from_millis(1500);
/// Enough for TCP to send a lost ping three more times on a LAN.
const PING_PATIENCE: Duration = Duration::from_millis(1500);
/// How often a node's port is tried while the node is heard, as a firewall may have changed.
const PORT_CHECK: Duration = Duration::from_secs(10);
/// A server with more nodes pings each less often, and so sends 670 pings a second at most.
const NODES_AT_FULL_PACE: f64 = 1000.0;

#[derive(Clone, Serialize, Deserialize)]
struct ReportSilence {
    node: NodeId,
    is_silent: bool,
}

request!(ReportSilence -> (), |_| Served::Leader, Need::BeServer);

pub(crate) fn route(peers: &mut Router<Server>) {
    probes::route(peers);
    orphans::route(peers);
    peers.on(|server: Arc<Server>, it: Allowed<ReportSilence>| async move {
        set_silence(&server, it.node, it.is_silent).await
    });
}

pub(crate) async fn set_silence(
    server: &Server,
    node: NodeId,
    is_silent: bool,
) -> Result<(), Error> {
    let state = server.state();
    let differs =
        |it: &waggon_model::Node| it.status == NodeStatus::Ready && it.is_silent != is_silent;
    if state.has_reached(ADDRESS_LEVEL) && state.node(node).is_some_and(|it| differs(it)) {
        server.commit(Command::SetSilence { node, is_silent }).await?;
        match is_silent {
            true => tracing::warn!(%node, "a node is silent, so its services are withheld"),
            false => tracing::info!(%node, "a silent node is heard again"),
        }
    }
    Ok(())
}

/// The server that is asked may be this one, which must still see a server as the caller.
pub(crate) async fn ask_as_server<R: Request>(
    peer: &dyn Service,
    request: R,
) -> Result<R::Reply, Error> {
    let call = Call { caller: Caller::Server, ..Call::new(request, Options::default()) };
    peer.call(call).await?.body.take()
}

/// Whether the leader has taken it. A report is not held back for a leader, as it would go stale.
async fn report(server: &Server, node: NodeId, is_silent: bool) -> bool {
    let (leader, request) = (server.cluster.to_leader(), ReportSilence { node, is_silent });
    matches!(timeout(ROUND, ask_as_server(&leader, request)).await, Ok(Ok(())))
}

/// Any server that hears a node may say so, whichever found it silent.
async fn report_heard(server: &Server, node: NodeId) {
    if server.state().node(node).is_some_and(|it| it.is_silent) {
        report(server, node, false).await;
    }
}

/// The nodes whose last connection, as far as this server knows, was to it.
#[derive(Default)]
pub(crate) struct Watches {
    all: Mutex<BTreeMap<NodeId, Watch>>,
    pub(crate) own_node_found: Notify,
}

struct Watch {
    /// None for the node of this server's own agent.
    connection: Option<ClientConnection>,
    ended: CancellationToken,
    /// The port that answered when the node was last known to live.
    port: Option<SocketAddr>,
}

impl Watches {
    fn last_heard(&self, node: NodeId) -> Option<Instant> {
        let all = self.all.lock();
        Some(all.get(&node)?.connection.as_ref().map_or_else(Instant::now, |it| it.last_heard()))
    }

    pub(crate) fn own_node(&self) -> Option<NodeId> {
        self.all.lock().iter().find(|(_, it)| it.connection.is_none()).map(|(node, _)| *node)
    }

    fn port(&self, node: NodeId) -> Option<SocketAddr> {
        self.all.lock().get(&node)?.port
    }

    fn ports(&self) -> BTreeMap<NodeId, SocketAddr> {
        self.all.lock().iter().filter_map(|(node, it)| Some((*node, it.port?))).collect()
    }

    fn paced(&self, interval: Duration) -> Duration {
        interval.mul_f64((self.all.lock().len() as f64 / NODES_AT_FULL_PACE).max(1.0))
    }
}

/// Watches the node from now on, until it is down or has moved to another connection.
pub(crate) fn watch(server: Arc<Server>, node: NodeId, caller: &Caller) {
    let &Caller::Client { addr, .. } = caller else { return };
    let remote = server.cluster.client_connection(addr).map(|connection| (connection, addr));
    // The client in this process has no connection, and calls from the server's own address.
    if remote.is_none() && addr != server.cluster.me().profile.rpc.socket() {
        return;
    }
    let (ended, connection) = (server.stopped.child_token(), remote.clone().map(|it| it.0));
    let earlier = server
        .watches
        .all
        .lock()
        .insert(node, Watch { connection, ended: ended.clone(), port: None });
    earlier.inspect(|it| it.ended.cancel());
    tokio::spawn(ended.clone().run_until_cancelled_owned(async move {
        match remote {
            Some((connection, from)) => tokio::select! {
                biased;
                () = watch_connection(&server, node, &connection) => {}
                () = follow_port(&server, node, &connection, from) => {}
            },
            None => vouch_for_own_node(&server, node).await,
        }
        let mut all = server.watches.all.lock();
        if !ended.is_cancelled() {
            all.remove(&node);
        }
    }));
}

async fn vouch_for_own_node(server: &Server, node: NodeId) {
    server.watches.own_node_found.notify_one();
    let subject = Subject::Node(node);
    loop {
        let state = server.state();
        let (index, row) = (subject.index(&state), state.node(node).cloned());
        drop(state);
        if row.is_some_and(|it| it.is_silent) {
            join(report(server, node, false), sleep(ROUND)).await;
        } else {
            server.store.wait_past(&subject, index, Duration::MAX).await;
        }
    }
}

fn is_ready(server: &Server, node: NodeId) -> bool {
    server.state().node(node).is_some_and(|it| it.status == NodeStatus::Ready)
}

async fn watch_connection(server: &Server, node: NodeId, connection: &ClientConnection) {
    report_heard(server, node).await;
    while is_ready(server, node) {
        let (heard, quiet) = (connection.last_heard(), server.watches.paced(QUIET));
        // A closed connection is looked into at once, which leaves time for three rounds.
        let _ = timeout(quiet.saturating_sub(heard.elapsed()), connection.closed()).await;
        if connection.last_heard() == heard {
            connection.ping(PING_PATIENCE).await;
        }
        if connection.last_heard() > heard {
            report_heard(server, node).await;
        } else if Box::pin(inquire(server, node, connection)).await.is_break() {
            return;
        }
    }
}

/// A port that does not answer while the node is known to live says nothing by its silence later.
async fn follow_port(
    server: &Server,
    node: NodeId,
    connection: &ClientConnection,
    from: SocketAddr,
) {
    loop {
        let port = answering_port(server, node, from).await;
        let tried = Instant::now();
        if port.is_none() {
            connection.ping(PING_PATIENCE).await;
        }
        if (port.is_some() || connection.last_heard() > tried)
            && let Some(watch) = server.watches.all.lock().get_mut(&node)
        {
            watch.port = port;
        }
        sleep(server.watches.paced(PORT_CHECK)).await;
    }
}

/// The host is the connection's own, so a node cannot send the servers to another.
async fn answering_port(server: &Server, node: NodeId, from: SocketAddr) -> Option<SocketAddr> {
    let mut address = from;
    address.set_port(server.state().node(node)?.info.http?.socket().port());
    for _ in 0..2 {
        if probes::probe(server, Some(address)).await > Probe::Unanswered {
            return Some(address);
        }
    }
    None
}

/// Goes on until the node is heard again, or is no longer this server's to watch.
async fn inquire(server: &Server, node: NodeId, connection: &ClientConnection) -> ControlFlow<()> {
    let heard = connection.last_heard();
    let (mut inquiry, mut wanted, mut reported) = (Inquiry::default(), None, None);
    while is_ready(server, node) {
        let address = server.watches.port(node);
        let request = ProbeHost { address, unheard: Some((node, heard.elapsed())) };
        let (round, ()) = join(probes::round(server, request), connection.ping(ROUND)).await;
        if connection.last_heard() > heard {
            report_heard(server, node).await;
            return ControlFlow::Continue(());
        }
        let Some(round) = round else { break };
        match inquiry.judge(Round { is_connection_open: !connection.is_closed(), ..round }) {
            Verdict::Silent => wanted = Some(true),
            Verdict::Back => wanted = Some(false),
            Verdict::Open => {}
        }
        if let Some(is_silent) = wanted.filter(|_| wanted != reported && round.is_sound)
            && report(server, node, is_silent).await
        {
            reported = wanted;
        }
    }
    ControlFlow::Break(())
}
