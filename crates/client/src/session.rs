//! Keeps the node registered: heartbeats and reports go up, assignments come down.
//!
//! Promise: when anything fails it starts over, and the tasks do not notice. It acts on no
//! assignment that is older than one it has seen, and on none from another cluster while it has
//! work.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::StreamExt;
use smol_str::SmolStr;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use waggon_model::admission::JoinToken;
use waggon_model::{ClockOffset, ClusterId, DNS_LABEL, NodeInfo};
use waggon_node::{NodeDescription, ServerLink};
use waggon_protocol::node_link::{
    Assignment, Heartbeat, Lease, RegisterNode, Registered, ReportAllocs, ReportClock, Stamp,
    WatchAssignment,
};
use waggon_protocol::{Error, ErrorKind, Items, Options};
use waggon_support::Backoff;
use waggon_support::backoff::jitter;

use crate::allocs::{Allocs, Jobs, Revisions};
use crate::lifecycle::Wanted;
use crate::outbox::Outbox;
use crate::runner::Runners;
use crate::store::Store;

/// The pause is short at first, because a server in the same process is ready within milliseconds.
const FIRST_PAUSE: Duration = Duration::from_millis(5);
/// This is well inside the servers' grace for a missed heartbeat.
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// Elections and restarts pass within this time, and are not worth a warning.
const QUIET_OUTAGE: Duration = Duration::from_secs(2);
/// This is longer than an election, so that a call is not given up while it can still succeed.
const CALL_TIMEOUT: Duration = Duration::from_secs(20);
/// The time that a restarted agent has to reach the servers before it counts as cut off.
pub(crate) const FIRST_LEASE: Duration = Duration::from_secs(10);
/// A clock that stays wrong is named again after this.
const REMINDER: Duration = Duration::from_secs(3600);

/// The node's standing with its servers.
pub(crate) struct Session {
    pub link: Arc<ServerLink>,
    pub description: NodeDescription,
    pub store: Arc<Store>,
    pub allocs: Arc<Allocs>,
    pub outbox: Arc<Outbox>,
    pub runners: Arc<Runners>,
    /// When the last lease ends, which is when the node begins to count as cut off.
    pub lease_end: watch::Sender<Instant>,
    /// The agent's own config turns ACLs on, whatever the servers do.
    pub has_own_acls: bool,
    pub join_token: Option<JoinToken>,
    /// What the servers last said of themselves.
    pub servers_use_acls: Arc<AtomicBool>,
    pub csi_volumes: Arc<waggon_csi::Volumes>,
    pub servers_have_storage: Arc<AtomicBool>,
}

/// Why a session has ended.
#[derive(Debug, thiserror::Error)]
enum SessionError {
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

pub(crate) async fn keep_connected(session: Arc<Session>) {
    let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE).growing_by(1.5);
    let mut down_since = Instant::now();
    let mut last_said = String::new();
    loop {
        let began = Instant::now();
        let Err(reason) = connect(&session).await;
        // A session that breaks as soon as it is up must not be retried at full speed for ever.
        if session.link.connected.send_replace(false) && began.elapsed() > LONGEST_PAUSE {
            backoff.reset();
            down_since = Instant::now();
            last_said.clear();
        }
        let may_pass = matches!(reason, SessionError::Call { .. } | SessionError::NewEpoch);
        let text = reason.to_string();
        if text != last_said && !(may_pass && down_since.elapsed() < QUIET_OUTAGE) {
            tracing::warn!("not connected to the servers: {text}");
            last_said = text;
        }
        sleep(backoff.next_jittered()).await;
    }
}

/// Stops each allocation whose group limits how long it may run with no word from the servers.
pub(crate) async fn stop_work_when_cut_off(session: Arc<Session>) {
    let mut contacts = session.lease_end.subscribe();
    loop {
        let since = *contacts.borrow_and_update();
        let mut doomed: Vec<_> = (session.allocs.all().into_iter())
            .filter_map(|local| {
                Some((local.assigned().group().disconnect_policy().stop_on_client_after?, local))
            })
            .collect();
        doomed.sort_by_key(|(limit, _)| *limit);
        let stop_in_turn = async {
            for (limit, local) in
                doomed.into_iter().filter(|(limit, local)| !limit.is_zero() && !local.has_ended())
            {
                tokio::time::sleep_until(since + limit.to_std()).await;
                tracing::warn!(alloc = %local.id, "stopping it after {limit} with no word from the servers");
                local.want(Wanted::Stopped);
            }
            std::future::pending::<()>().await;
        };
        tokio::select! { () = stop_in_turn => {}, _ = contacts.changed() => {} }
    }
}

/// Says in this log, and in the leader's, when the host's clock is wrong.
pub(crate) async fn keep_reporting_clock(link: Arc<ServerLink>) {
    let mut said = ClockOffset::default();
    loop {
        let _ = timeout(REMINDER, link.clock.moved_from(said)).await;
        let offset = link.clock.offset().unwrap_or_default();
        if offset.is_wrong() {
            tracing::warn!(
                "this host's clock is {offset} the servers'. Its tasks and their logs see the \
                 wrong time; synchronise it, as with NTP"
            );
            let report = ReportClock { node: link.node, secret: link.secret.clone(), offset };
            if let Err(error) = link.servers.ask(report).await {
                tracing::debug!("cannot tell the servers of the clock: {error}");
            }
        } else if said.is_wrong() {
            tracing::info!("this host's clock is in step with the servers' again");
        }
        said = offset;
    }
}

/// A client whose own configuration lacks `acl` must not be a way round the servers', so it does
/// as they do, also after a restart while they are away.
async fn follow_acls(session: &Session, uses_acls: bool) {
    session.link.uses_acls.store(uses_acls || session.has_own_acls, Ordering::Relaxed);
    if session.servers_use_acls.swap(uses_acls, Ordering::Relaxed) == uses_acls {
        return;
    }
    if uses_acls && !session.has_own_acls {
        tracing::warn!(
            "the servers use ACLs, so this client checks tokens too; set acl.enabled here"
        );
    }
    let stored = session.store.update_node(move |file| file.uses_acls = uses_acls);
    if let Err(error) = stored.await {
        tracing::error!("cannot store whether the servers use ACLs: {error}");
    }
}

async fn call<T>(
    step: &'static str,
    call: impl Future<Output = Result<T, Error>>,
) -> Result<T, SessionError> {
    let late = |_| Err(Error::interrupted(format!("no answer within {CALL_TIMEOUT:?}")));
    let answer = timeout(CALL_TIMEOUT, call).await.unwrap_or_else(late);
    answer.map_err(|cause| SessionError::Call { step, cause })
}

async fn connect(session: &Session) -> Result<Infallible, SessionError> {
    let mut infos = session.description.subscribe();
    let info = infos.borrow_and_update().clone();
    let asked = Instant::now();
    let Registered { stamp, lease, dns_label, uses_acls } = register(session, info).await?;
    lease.time.into_iter().for_each(|time| session.link.clock.set(time, asked));
    session.servers_have_storage.store(lease.has_storage, Ordering::Relaxed);
    follow_acls(session, uses_acls).await;
    let mut seen = adopt(session, stamp, dns_label).await?;

    let request = WatchAssignment { node: session.link.node, secret: session.link.secret.clone() };
    let options = Options { min_index: stamp.index, ..Options::default() };
    let follow = async {
        let ((), mut assignments) =
            call("watch its assignment", session.link.servers.open(request, options)).await?;
        apply_next(session, &mut assignments, &mut seen).await?;
        session.link.connected.send_replace(true);
        tracing::info!(node = %session.link.node, "node registered");
        let rest = async {
            loop {
                apply_next(session, &mut assignments, &mut seen).await?;
            }
        };
        tokio::select! { broken = rest => broken, broken = send_reports(session) => broken }
    };
    let announce_changes = async {
        loop {
            // The session holds the sender, so this cannot fail.
            let _ = infos.changed().await;
            let info = infos.borrow_and_update().clone();
            register(session, info).await?;
        }
    };
    tokio::select! {
        broken = follow => broken,
        broken = announce_changes => broken,
        broken = send_heartbeats(session, lease) => broken,
    }
}

fn cluster_of_work(session: &Session) -> Option<ClusterId> {
    session.store.stamp().map(|stamp| stamp.cluster).filter(|_| session.allocs.has_work())
}

async fn register(session: &Session, info: Arc<NodeInfo>) -> Result<Registered, SessionError> {
    let holds_work_of = cluster_of_work(session);
    let (secret, join_token) = (session.link.secret.clone(), session.join_token);
    let mounts = session.store.stamp().map(|stamp| (stamp.epoch, session.csi_volumes.mounts()));
    let request = RegisterNode { info, secret, holds_work_of, join_token, mounts };
    match (call("register", session.link.servers.ask(request)).await, holds_work_of) {
        (Err(SessionError::Call { cause, .. }), Some(ours))
            if cause.kind == ErrorKind::Conflict =>
        {
            Err(SessionError::OtherCluster(ours))
        }
        (Ok(registered), Some(ours)) if registered.stamp.cluster != ours => {
            Err(SessionError::OtherCluster(ours))
        }
        (outcome, _) => outcome,
    }
}

/// Takes the leader's word for the cluster, the epoch and the node's DNS label. Returns the least
/// stamp to accept.
async fn adopt(
    session: &Session,
    leaders: Stamp,
    label: Option<SmolStr>,
) -> Result<Stamp, SessionError> {
    let is_same_history =
        |ours: &Stamp| (ours.cluster, ours.epoch) == (leaders.cluster, leaders.epoch);
    let ours = session.store.stamp().filter(is_same_history);
    ours.map_or(Ok(()), |ours| check(ours, leaders))?;
    session.description.change(|info| {
        info.attributes.extend(label.clone().map(|label| (DNS_LABEL.into(), label)))
    });
    if ours.is_none() || session.store.node().dns_label != label {
        session
            .store
            .off_thread(move |store| store.join(leaders.cluster, leaders.epoch, label))
            .await?;
    }
    Ok(leaders)
}

fn check(ours: Stamp, theirs: Stamp) -> Result<(), SessionError> {
    if (ours.cluster, ours.epoch) != (theirs.cluster, theirs.epoch) {
        Err(SessionError::NewEpoch)
    } else if theirs.index < ours.index {
        Err(SessionError::Behind { ours: ours.index, theirs: theirs.index })
    } else {
        Ok(())
    }
}

async fn apply_next(
    session: &Session,
    assignments: &mut Items<Assignment>,
    seen: &mut Stamp,
) -> Result<(), SessionError> {
    let next =
        assignments.next().await.unwrap_or_else(|| Err(Error::unavailable("the stream ended")));
    let broken = |cause| SessionError::Call { step: "watch its assignment", cause };
    let assignment = next.map_err(broken)?;
    let (assignment, jobs) = open_jobs(session, assignment).await?;
    let jobs = jobs.map_err(broken)?;
    check(*seen, assignment.stamp)?;
    *seen = assignment.stamp;
    // A full disk must not keep the node from stopping tasks, which is what frees it.
    if let Err(error) = session.store.set_index(seen.index) {
        tracing::error!("cannot store the assignment's index: {error}");
    }
    session.runners.start(session.allocs.apply(&assignment, &jobs));
    if jobs
        .values()
        .flat_map(|job| &job.groups)
        .any(|group| group.disconnect_policy().stop_on_client_after.is_some())
    {
        session.lease_end.send_modify(|_| ());
    }
    session.allocs.garbage.notify_one();
    Ok(())
}

/// Heartbeats share the session's task, so large jobs are decoded on another thread.
async fn open_jobs(
    session: &Session,
    assignment: Assignment,
) -> std::io::Result<(Assignment, Result<Jobs, Error>)> {
    let (is_quick, allocs) = (Revisions::is_quick(&assignment), session.allocs.clone());
    let open = move || {
        let jobs = allocs.revisions.open(&assignment);
        Ok((assignment, jobs))
    };
    if is_quick { open() } else { session.runners.disk.blocking(open).await }
}

async fn send_heartbeats(session: &Session, mut lease: Lease) -> Result<Infallible, SessionError> {
    loop {
        session.servers_have_storage.store(lease.has_storage, Ordering::Relaxed);
        session.lease_end.send_replace(Instant::now() + lease.ttl);
        sleep(jitter(lease.ttl.mul_f64(0.6))).await;
        let request = Heartbeat { node: session.link.node, secret: session.link.secret.clone() };
        let asked = Instant::now();
        lease = call("send a heartbeat", session.link.servers.ask(request)).await?;
        lease.time.into_iter().for_each(|time| session.link.clock.set(time, asked));
        if lease.uses_acls {
            follow_acls(session, true).await;
        }
    }
}

async fn send_reports(session: &Session) -> Result<Infallible, SessionError> {
    loop {
        let reports = session.outbox.next_batch().await;
        let ended = reports.iter().filter(|(_, report)| report.status.has_ended());
        let ended: Vec<_> = ended.filter_map(|(id, _)| session.allocs.get(*id).ok()).collect();
        let request =
            ReportAllocs { node: session.link.node, secret: session.link.secret.clone(), reports };
        call("report on its allocations", session.link.servers.ask(request)).await?;
        for local in ended {
            local.set_settled(true);
            session.allocs.garbage.notify_one();
        }
    }
}
