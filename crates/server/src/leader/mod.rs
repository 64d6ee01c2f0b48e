//! What a server does while it leads. All of it is rebuilt from the state when it takes over.
//!
//! Promise: a loop that fails is started again alone. No two runs of one loop ever overlap.

// A loop that is written and left out of `LOOPS` is dead code.
#![deny(dead_code)]

mod feature_level;
mod garbage;
mod heartbeats;
mod launches;
mod planning;
mod replication;
mod root_keys;
pub(crate) mod servers;
mod supervisor;
mod timers;
mod volumes;

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use waggon_cluster::Leadership;
use waggon_protocol::Error;
use waggon_state::Command;

use self::supervisor::Loop;
use crate::Server;

/// Jobs choose how long this computes, so it has a thread to itself.
const PLANNING: &[Loop<Server>] =
    &[Loop { name: "planning", run: |server, start| planning::run(server, start).boxed() }];

const LOOPS: &[Loop<Server>] = &[
    Loop { name: "heartbeats", run: |server, _| heartbeats::run(server).boxed() },
    Loop { name: "servers", run: |server, _| servers::run(server).boxed() },
    Loop { name: "timers", run: |server, _| timers::run(server).boxed() },
    Loop { name: "launches", run: |server, _| launches::run(server).boxed() },
    Loop { name: "volumes", run: |server, _| volumes::run(server).boxed() },
    Loop { name: "root keys", run: |server, _| root_keys::run(server).boxed() },
    Loop { name: "garbage", run: |server, _| garbage::run(server).boxed() },
    Loop { name: "replication", run: |server, _| replication::run(server).boxed() },
    Loop { name: "feature level", run: |server, _| feature_level::run(server).boxed() },
];

/// The pause between two attempts to take over, so that a lasting failure does not spin.
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// The time of day can jump, so a long wait for it is checked this often.
const LONGEST_NAP: Duration = Duration::from_secs(30);

/// Runs the loops whenever this server leads.
pub(crate) async fn run(server: Arc<Server>) {
    let mut changes = server.cluster.leadership();
    let is_leading =
        |now: &Option<Leadership>| now.as_ref().is_some_and(|now| !now.ended.is_cancelled());
    loop {
        let leadership = changes.wait_for(is_leading).await.ok().and_then(|now| now.clone());
        let Some(leadership) = leadership else { return };
        match lead(&server, &leadership).await {
            _ if leadership.ended.is_cancelled() => {
                tracing::info!(term = leadership.term, "this server no longer leads");
            }
            Ok(()) => tracing::info!("the leader starts over from the newest state"),
            Err(error) => {
                tracing::warn!(%error, "the leader's work was interrupted");
                tokio::time::sleep(server.platform().jitter(RETRY_PAUSE)).await;
            }
        }
    }
}

/// Returns when the lead is lost, or when a restore has replaced the state that every loop knew.
async fn lead(server: &Arc<Server>, leadership: &Leadership) -> Result<(), Error> {
    let mut replacements = server.store.watch_replacements();
    let Some(taken) = leadership.ended.run_until_cancelled(take_over(server)).await else {
        return Ok(());
    };
    taken?;
    tracing::info!("this server now leads its region");
    let (mut loops, platform) = (JoinSet::new(), server.platform());
    supervisor::spawn(PLANNING, server, platform, &platform.threads.planning(), &mut loops);
    supervisor::spawn(LOOPS, server, platform, &Handle::current(), &mut loops);
    leadership.ended.run_until_cancelled(replacements.changed()).await;
    loops.shutdown().await;
    Ok(())
}

/// Commits a leader's first command, after which the state drops every plan that was made before it.
async fn take_over(server: &Server) -> Result<(), Error> {
    let scheduler = server.config.scheduler;
    let tracked_versions = server.config.job_tracked_versions;
    let outcome = server.propose(Command::Lead { scheduler, tracked_versions }).await?;
    outcome.map(drop).map_err(Error::internal)
}
