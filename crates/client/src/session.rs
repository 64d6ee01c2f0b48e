//! Keeps the node registered: heartbeats and reports go up, assignments come down.
//!
//! Promise: when anything fails it starts over, and the tasks do not notice. It acts on no
//! assignment that is older than one it has seen, and on none from another cluster while it has
//! work.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use smol_str::SmolStr;
use tokio::time::{Instant, sleep};
use waggon_model::{ClusterId, DNS_LABEL, NodeInfo};
use waggon_protocol::node_link::{
    Assignment, Heartbeat, Lease, RegisterNode, Registered, ReportAllocs, Stamp, WatchAssignment,
};
use waggon_protocol::{Error, ErrorKind, Items, Options};

use crate::blocking;
use crate::guard::follow_servers;
use crate::lifecycle::Wanted;
use crate::node::Node;

/// Short at first, because a server in the same process is ready within milliseconds.
const FIRST_PAUSE: Duration = Duration::from_millis(5);
/// Well inside the servers' grace for a missed heartbeat.
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// Elections and restarts pass within this time, and are not worth a warning.
const QUIET_OUTAGE: Duration = Duration::from_secs(2);
/// Longer than an election, so that a call is not given up while it can still succeed.
const CALL_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
enum Break {
    #[error("cannot {step}: {cause}")]
    Call { step: &'static str, cause: Error },
    #[error(
        "the servers belong to another cluster than {0}, whose tasks run on here. Point this client \
         at that cluster's servers, or restore its snapshot. To join the new cluster instead, stop \
         the agent and delete the files in client/allocs below its data directory; the old tasks \
         are stopped when it starts again"
    )]
    OtherCluster(ClusterId),
    #[error(
        "the servers are at index {theirs} and this client has seen {ours}, so their data is stale \
         or was copied back from a backup. Its tasks run on; `operator snapshot restore` makes \
         clients accept older data"
    )]
    Behind { ours: u64, theirs: u64 },
    #[error("the servers' history was replaced")]
    NewEpoch,
    #[error("cannot store the client's state: {0}")]
    Store(#[from] std::io::Error),
}

pub(crate) async fn keep_connected(node: Arc<Node>) {
    let (mut pause, mut down_since, mut last_said) = (FIRST_PAUSE, Instant::now(), String::new());
    loop {
        let began = Instant::now();
        let Err(reason) = session(&node).await;
        // A session that breaks as soon as it is up must not be retried at full speed for ever.
        if node.connected.send_replace(false) && began.elapsed() > LONGEST_PAUSE {
            (pause, down_since, last_said) = (FIRST_PAUSE, Instant::now(), String::new());
        }
        let may_pass = matches!(reason, Break::Call { .. } | Break::NewEpoch);
        let text = reason.to_string();
        if text != last_said && !(may_pass && down_since.elapsed() < QUIET_OUTAGE) {
            tracing::warn!("not connected to the servers: {text}");
            last_said = text;
        }
        sleep(jitter(pause)).await;
        pause = pause.mul_f64(1.5).min(LONGEST_PAUSE);
    }
}

/// Stops each allocation whose group limits how long it may run with no word from the servers.
pub(crate) async fn stop_work_when_cut_off(node: Arc<Node>) {
    let mut contacts = node.lease_end.subscribe();
    loop {
        let since = *contacts.borrow_and_update();
        let mut doomed: Vec<_> = (node.allocs.all().into_iter())
            .filter_map(|resident| {
                Some((
                    resident.assigned().group().disconnect_policy().stop_on_client_after?,
                    resident,
                ))
            })
            .collect();
        doomed.sort_by_key(|(limit, _)| *limit);
        let stop_in_turn = async {
            for (limit, resident) in doomed
                .into_iter()
                .filter(|(limit, resident)| !limit.is_zero() && !resident.has_ended())
            {
                tokio::time::sleep_until(since + limit.to_std()).await;
                tracing::warn!(alloc = %resident.id, "stopping it after {limit} with no word from the servers");
                resident.want(Wanted::Stopped);
            }
            std::future::pending::<()>().await;
        };
        tokio::select! { () = stop_in_turn => {}, _ = contacts.changed() => {} }
    }
}

fn jitter(duration: Duration) -> Duration {
    duration.mul_f64(rand::random_range(0.5..1.0))
}

async fn call<T>(
    step: &'static str,
    call: impl Future<Output = Result<T, Error>>,
) -> Result<T, Break> {
    let late = |_| Err(Error::interrupted(format!("no answer within {CALL_TIMEOUT:?}")));
    let answer = tokio::time::timeout(CALL_TIMEOUT, call).await.unwrap_or_else(late);
    answer.map_err(|cause| Break::Call { step, cause })
}

async fn session(node: &Arc<Node>) -> Result<Infallible, Break> {
    let mut infos = node.info.subscribe();
    let info = infos.borrow_and_update().clone();
    let asked = Instant::now();
    let Registered { stamp, lease, dns_label, uses_acls } = register(node, info).await?;
    lease.time.into_iter().for_each(|time| node.clock.set(time, asked));
    follow_servers(node, uses_acls).await;
    let mut seen = adopt(node, stamp, dns_label).await?;

    let request = WatchAssignment { node: node.id, secret: node.secret.clone() };
    let options = Options { min_index: stamp.index, ..Options::default() };
    let follow = async {
        let ((), mut assignments) =
            call("watch its assignment", node.servers.open(request, options)).await?;
        apply_next(node, &mut assignments, &mut seen).await?;
        node.connected.send_replace(true);
        tracing::info!(node = %node.id, "node registered");
        let rest = async {
            loop {
                apply_next(node, &mut assignments, &mut seen).await?;
            }
        };
        tokio::select! { broken = rest => broken, broken = send_reports(node) => broken }
    };
    let announce_changes = async {
        loop {
            // The node holds the sender, so this cannot fail.
            let _ = infos.changed().await;
            let info = infos.borrow_and_update().clone();
            register(node, info).await?;
        }
    };
    tokio::select! {
        broken = follow => broken,
        broken = announce_changes => broken,
        broken = send_heartbeats(node, lease) => broken,
    }
}

fn cluster_of_work(node: &Node) -> Option<ClusterId> {
    node.store.stamp().map(|stamp| stamp.cluster).filter(|_| node.allocs.has_work())
}

async fn register(node: &Node, info: Arc<NodeInfo>) -> Result<Registered, Break> {
    let holds_work_of = cluster_of_work(node);
    let request = RegisterNode { info, secret: node.secret.clone(), holds_work_of };
    match (call("register", node.servers.ask(request)).await, holds_work_of) {
        (Err(Break::Call { cause, .. }), Some(ours)) if cause.kind == ErrorKind::Conflict => {
            Err(Break::OtherCluster(ours))
        }
        (Ok(registered), Some(ours)) if registered.stamp.cluster != ours => {
            Err(Break::OtherCluster(ours))
        }
        (outcome, _) => outcome,
    }
}

/// Takes the leader's word for the cluster, the epoch and the node's DNS label. Returns the least
/// stamp to accept.
async fn adopt(node: &Arc<Node>, leaders: Stamp, label: Option<SmolStr>) -> Result<Stamp, Break> {
    let is_same_history =
        |ours: &Stamp| (ours.cluster, ours.epoch) == (leaders.cluster, leaders.epoch);
    let ours = node.store.stamp().filter(is_same_history);
    ours.map_or(Ok(()), |ours| check(ours, leaders))?;
    node.change_info(|info| info.attributes.extend(label.clone().map(|it| (DNS_LABEL.into(), it))));
    if ours.is_none() || node.store.node().dns_label != label {
        let node = node.clone();
        blocking(move || node.store.join(leaders.cluster, leaders.epoch, label)).await?;
    }
    Ok(leaders)
}

fn check(ours: Stamp, theirs: Stamp) -> Result<(), Break> {
    if (ours.cluster, ours.epoch) != (theirs.cluster, theirs.epoch) {
        Err(Break::NewEpoch)
    } else if theirs.index < ours.index {
        Err(Break::Behind { ours: ours.index, theirs: theirs.index })
    } else {
        Ok(())
    }
}

async fn apply_next(
    node: &Arc<Node>,
    assignments: &mut Items<Assignment>,
    seen: &mut Stamp,
) -> Result<(), Break> {
    let next =
        assignments.next().await.unwrap_or_else(|| Err(Error::unavailable("the stream ended")));
    let broken = |cause| Break::Call { step: "watch its assignment", cause };
    let assignment = next.map_err(broken)?;
    let jobs = assignment.jobs.iter().map(|(revision, job)| Ok((*revision, job.open()?)));
    let jobs = jobs.collect::<Result<_, Error>>().map_err(broken)?;
    check(*seen, assignment.stamp)?;
    *seen = assignment.stamp;
    // A full disk must not keep the node from stopping tasks, which is what frees it.
    if let Err(error) = node.store.set_index(seen.index) {
        tracing::error!("cannot store the assignment's index: {error}");
    }
    node.allocs.apply(node, &assignment, &jobs);
    if jobs
        .values()
        .flat_map(|job| &job.groups)
        .any(|it| it.disconnect_policy().stop_on_client_after.is_some())
    {
        node.lease_end.send_modify(|_| ());
    }
    node.garbage.notify_one();
    Ok(())
}

async fn send_heartbeats(node: &Arc<Node>, mut lease: Lease) -> Result<Infallible, Break> {
    loop {
        node.lease_end.send_replace(Instant::now() + lease.ttl);
        sleep(jitter(lease.ttl.mul_f64(0.6))).await;
        let request = Heartbeat { node: node.id, secret: node.secret.clone() };
        let asked = Instant::now();
        lease = call("send a heartbeat", node.servers.ask(request)).await?;
        lease.time.into_iter().for_each(|time| node.clock.set(time, asked));
        if lease.uses_acls {
            follow_servers(node, true).await;
        }
    }
}

async fn send_reports(node: &Node) -> Result<Infallible, Break> {
    loop {
        let reports = node.outbox.next_batch().await;
        let ended = reports.iter().filter(|(_, report)| report.status.has_ended());
        let ended: Vec<_> = ended.filter_map(|(id, _)| node.allocs.get(*id).ok()).collect();
        let request = ReportAllocs { node: node.id, secret: node.secret.clone(), reports };
        call("report on its allocations", node.servers.ask(request)).await?;
        for resident in ended {
            resident.set_settled(true);
            node.garbage.notify_one();
        }
    }
}
