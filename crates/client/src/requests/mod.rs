//! The requests that a client serves.

mod csi;
mod exec;
mod host_volumes;
pub(crate) mod stats;

use std::sync::Arc;

use futures::future::BoxFuture;
use waggon_allocdir::Watcher;
use waggon_allocdir::files::{self, Follow};
use waggon_host::stats::HostMeter;
use waggon_node::{Background, NodeDescription};
use waggon_protocol::alloc_control::{
    ApplyNodeMeta, CollectAlloc, CollectEndedAllocs, ExportDisk, NodeMeta, RestartAlloc,
    SignalAlloc,
};
use waggon_protocol::alloc_fs::{Chunk, ListFiles, ReadFile, ReadLogs, StatFile};
use waggon_protocol::node_link::IdentifyClient;
use waggon_protocol::usage::{GetAllocChecks, GetHostStats};
use waggon_protocol::{
    Allowed, Caller, Capability, Error, ErrorKind, Grants, Guard, Items, Need, Options, Router,
};

use crate::allocs::{Allocs, Command, LocalAlloc};
use crate::drivers::Drivers;
use crate::fingerprint::meta::Metadata;
use crate::gc::Collector;
use crate::guard::{Permit, TokenGuard};
use crate::lifecycle::task::Delays;
use crate::sticky_disks::StickyDisks;

/// What the handlers of requests read and act on.
pub(crate) struct Handlers {
    pub guard: Arc<TokenGuard>,
    pub allocs: Arc<Allocs>,
    pub drivers: Arc<Drivers>,
    pub collector: Arc<Collector>,
    pub sticky_disks: Arc<StickyDisks>,
    pub description: NodeDescription,
    pub metadata: Metadata,
    pub host: HostMeter,
    pub watcher: Arc<Watcher>,
    pub background: Background,
    pub csi_plugins: Arc<waggon_csi::Plugins>,
    pub csi_volumes: Arc<waggon_csi::Volumes>,
    pub host_volumes: Arc<waggon_host_volumes::HostVolumes>,
    pub servers_have_storage: Arc<std::sync::atomic::AtomicBool>,
    pub disable_remote_exec: bool,
}

impl Guard for Handlers {
    fn check<'a>(
        &'a self,
        need: Need<'a>,
        options: &'a Options,
        caller: &'a Caller,
    ) -> BoxFuture<'a, Result<Arc<Grants>, Error>> {
        self.guard.check(need, options, caller)
    }
}

pub(crate) fn router() -> Router<Handlers> {
    let mut router = Router::<Handlers>::default();
    router.on(|client, allowed: Allowed<ListFiles>| async move {
        let local = client.allocs.get(allowed.alloc)?;
        off_thread(move || files::list(&local.dir, &allowed.path)).await
    });
    router.on(|client, allowed: Allowed<StatFile>| async move {
        let local = client.allocs.get(allowed.alloc)?;
        off_thread(move || files::stat(&local.dir, &allowed.path)).await
    });
    router.on(|client, _: Allowed<IdentifyClient>| async move { Ok(client.description.get().run) });
    router.on_stream(read_file);
    router.on_stream(read_logs);
    router.on(stats::alloc_stats);
    router.on(|client, _: Allowed<GetHostStats>| async move {
        client.host.read(client.description.core_mhz()).await.map_err(Error::internal)
    });
    router.on(|client, allowed: Allowed<GetAllocChecks>| async move {
        // An allocation that has ended has no runner to ask, and no checks.
        Ok(client.allocs.get(allowed.alloc)?.ask(Command::Checks).await.unwrap_or_default())
    });
    router.on(|client, allowed: Allowed<SignalAlloc>| async move {
        let signal = allowed.signal.parse().map_err(Error::invalid)?;
        client
            .allocs
            .get(allowed.alloc)?
            .ask(|reply| Command::Signal(allowed.request.task, signal, reply))
            .await
    });
    router.on(|client, allowed: Allowed<RestartAlloc>| async move {
        let RestartAlloc { alloc, tasks, no_shutdown_delay } = allowed.request;
        let delays = if no_shutdown_delay { Delays::Skipped } else { Delays::GroupAndTask };
        client.allocs.get(alloc)?.ask(|reply| Command::Restart(tasks, delays, reply)).await
    });
    router.on_stream(exec::exec_in_task);
    router.on_stream(|client, allowed: Allowed<ExportDisk>| async move {
        Ok(((), client.sticky_disks.export(allowed.alloc).await?))
    });
    router.on(collect_alloc);
    router.on(|client, _: Allowed<CollectEndedAllocs>| async move {
        client.collector.collect_all().await;
        Ok(())
    });
    router.on(apply_meta);
    csi::route(&mut router);
    host_volumes::route(&mut router);
    router
}

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(Error::internal)?
}

fn follow(client: &Handlers, local: &LocalAlloc) -> Follow {
    Follow { watcher: client.watcher.clone(), ended: local.ended() }
}

fn permit(client: &Handlers, of: &LocalAlloc, options: &Options, capability: Capability) -> Permit {
    let namespace = of.assigned().alloc.job.namespace.clone();
    Permit { guard: client.guard.clone(), options: options.clone(), namespace, capability }
}

async fn read_file(
    client: Arc<Handlers>,
    allowed: Allowed<ReadFile>,
) -> Result<((), Items<Chunk>), Error> {
    let local = client.allocs.get(allowed.alloc)?;
    let follow = allowed.follow.then(|| follow(&client, &local));
    let permit = permit(&client, &local, &allowed.options, Capability::ReadFs);
    let chunks = off_thread(move || files::read_file(&local.dir, &allowed, follow)).await?;
    Ok(((), permit.limit(chunks)))
}

async fn read_logs(
    client: Arc<Handlers>,
    allowed: Allowed<ReadLogs>,
) -> Result<((), Items<Chunk>), Error> {
    let local = client.allocs.get(allowed.alloc)?;
    local.check_task(&allowed.task)?;
    if local.assigned().group().task(allowed.task.as_str()).is_some_and(|task| task.logs.disabled) {
        return Err(Error::invalid(format!(
            "the job disables the logs of task {:?}",
            allowed.task
        )));
    }
    if allowed.follow {
        // Until a task has begun, there may be no directory to watch.
        let mut reports = local.report.subscribe();
        let has_begun =
            |task: &waggon_model::TaskState| task.started_at.or(task.finished_at).is_some();
        let _ = reports.wait_for(|report| report.tasks.values().any(has_begun)).await;
    }
    let follow = allowed.follow.then(|| follow(&client, &local));
    let permit = permit(&client, &local, &allowed.options, Capability::ReadLogs);
    let chunks = off_thread(move || files::read_logs(&local.dir, &allowed, follow)).await?;
    Ok(((), permit.limit(chunks)))
}

async fn collect_alloc(client: Arc<Handlers>, allowed: Allowed<CollectAlloc>) -> Result<(), Error> {
    let local = client.allocs.get(allowed.alloc)?;
    if !local.has_ended() {
        return Err(Error::new(
            ErrorKind::Conflict,
            "the allocation has not ended, so its files stay",
        ));
    }
    client.collector.collect(&local).await
}

async fn apply_meta(
    client: Arc<Handlers>,
    allowed: Allowed<ApplyNodeMeta>,
) -> Result<NodeMeta, Error> {
    let changes = allowed.request.changes;
    let is_word = |word: &str| {
        !word.is_empty()
            && word.chars().all(|letter| letter.is_alphanumeric() || "_-".contains(letter))
    };
    if let Some(key) = changes.keys().find(|key| !key.split('.').all(is_word)) {
        let why = "is not a valid key: use letters, digits, `_` and `-`, in parts between dots";
        return Err(Error::invalid(format!("{key:?} {why}")));
    }
    if !changes.is_empty() {
        client.metadata.store(changes).await?;
    }
    Ok(client.metadata.publish())
}
