//! Tries to mount a volume until that succeeds, and says meanwhile what is in the way.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::time::{Instant, sleep, timeout};
use waggon_protocol::storage_link::{AwaitMount, MountGrant, MountVerdict, ReportMount};
use waggon_support::Backoff;

use super::{MountRequest, Volumes, host};
use crate::error::CsiError;
use crate::layout;
use crate::plugins::Service;

/// A plugin that comes back ends a pause at once, so these are for a plugin that says no.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(15));
/// The servers answer sooner than this even when they have no news.
const SERVERS_TIMEOUT: Duration = Duration::from_secs(60);
/// The least time between two questions that have brought no news.
const SHORTEST_WAIT: Duration = Duration::from_millis(50);
/// The servers take a volume from a node only after it has been silent for longer than this.
const GRANT_LIFETIME: Duration = Duration::from_secs(2);
/// The servers' copy of an error is for `explain`, and a mount does not wait longer for it.
const REPORT_TIMEOUT: Duration = Duration::from_secs(5);

/// Takes a sentence for the task's events.
type Tell<'a> = &'a (dyn Fn(String) + Sync);

/// Passes on each reason to wait once, for as long as it stays the same.
struct Reasons<'a> {
    tell: Tell<'a>,
    volume: &'a str,
    of_servers: Option<String>,
    of_node: Option<String>,
    are_servers_away: bool,
}

impl Reasons<'_> {
    fn say(&self, why: &str) {
        (self.tell)(format!("Waiting for volume {:?}: {why}", self.volume));
    }
}

impl Volumes {
    /// Mounts a volume unless it is mounted, and returns its path on the host. This may take for ever,
    /// and holds nothing that another volume needs.
    pub async fn mount(self: &Arc<Self>, request: &MountRequest, tell: Tell<'_>) -> PathBuf {
        let volume = &request.volume.id;
        let mut reasons =
            Reasons { tell, volume, of_servers: None, of_node: None, are_servers_away: false };
        let mut backoff = BACKOFF;
        loop {
            if let Some(path) = self.mounted(request).await {
                return path;
            }
            let plugin_change = self.plugins.next_change();
            let why = match self.try_mount(request, &mut reasons).boxed().await {
                Ok(Some(path)) => return path,
                Ok(None) => continue,
                Err(error) => error.to_string(),
            };
            if reasons.of_node.as_ref() != Some(&why) {
                reasons.say(&why);
                reasons.of_node = Some(why);
                self.report(request, reasons.of_node.clone()).await;
            }
            let _ = timeout(backoff.next_jittered(), plugin_change).await;
        }
    }

    /// Returns the volume's path on the host if it is mounted for this request. It asks nobody.
    pub async fn mounted(&self, request: &MountRequest) -> Option<PathBuf> {
        let MountRequest { alloc, volume, usage, .. } = request;
        let record = self.record(volume)?;
        let mut publications = record.publications.iter();
        publications.find(|it| (it.alloc, it.usage, it.is_done) == (*alloc, *usage, true))?;
        let dir = self.layout.plugin_dir(record.kind, &record.plugin);
        let path = dir.join(layout::target(volume, *alloc, *usage));
        host::check(path.clone(), volume).await.ok().map(|()| path)
    }

    /// Gives `None` if the servers' leave has grown old while another call held the volume.
    async fn try_mount(
        self: &Arc<Self>,
        request: &MountRequest,
        reasons: &mut Reasons<'_>,
    ) -> Result<Option<PathBuf>, CsiError> {
        self.plugins.healthy(&request.plugin, Service::Node)?;
        let grant = self.await_grant(request, reasons).await;
        let granted = Instant::now();
        let held = self.lock(&request.volume).await;
        if granted.elapsed() > GRANT_LIFETIME {
            return Ok(None);
        }
        let (volumes, own) = (self.clone(), request.clone());
        let work = async move { volumes.mount_now(&own, &grant).await };
        let (path, warning) = held.finish(&self.plugins.background, work.boxed()).await?;
        if let Some(why) = warning {
            (reasons.tell)(format!("Volume {:?} has not grown here: {why}", reasons.volume));
        }
        self.plugins.background.spawn(self.report(request, None));
        Ok(Some(path))
    }

    async fn await_grant(&self, request: &MountRequest, reasons: &mut Reasons<'_>) -> MountGrant {
        let mut backoff = BACKOFF;
        loop {
            let question = AwaitMount {
                node: self.link.node,
                secret: self.link.secret.clone(),
                alloc: request.alloc,
                volume: request.volume.clone(),
                known_reason: reasons.of_servers.clone(),
            };
            let asked = Instant::now();
            let late = |_| Err(waggon_protocol::Error::interrupted("they do not answer"));
            let answer = timeout(SERVERS_TIMEOUT, self.link.servers.ask(question)).await;
            let were_away = std::mem::take(&mut reasons.are_servers_away);
            match answer.unwrap_or_else(late) {
                Ok(MountVerdict::Mount(grant)) => return *grant,
                Ok(MountVerdict::Wait(why)) if why == reasons.of_servers => {
                    tokio::time::sleep_until(asked + SHORTEST_WAIT).await;
                }
                Ok(MountVerdict::Wait(why)) => {
                    why.iter().for_each(|why| reasons.say(why));
                    reasons.of_servers = why;
                }
                Err(error) => {
                    if !were_away {
                        reasons.say(&format!("cannot ask the servers: {error}"));
                    }
                    reasons.are_servers_away = true;
                    let pause = backoff.next_jittered();
                    let is_connected = *self.link.connected.borrow();
                    match is_connected {
                        true => sleep(pause).await,
                        false => drop(timeout(pause, self.link.until_connected()).await),
                    }
                }
            }
        }
    }

    fn report(
        &self,
        request: &MountRequest,
        error: Option<String>,
    ) -> futures::future::BoxFuture<'static, ()> {
        let (link, volume) = (self.link.clone(), request.volume.clone());
        let report = ReportMount { node: link.node, secret: link.secret.clone(), volume, error };
        async move { drop(timeout(REPORT_TIMEOUT, link.servers.ask(report)).await) }.boxed()
    }
}
