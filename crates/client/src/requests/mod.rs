//! The requests that a client serves.

mod exec;
pub(crate) mod stats;

use std::sync::Arc;

use waggon_protocol::alloc_control::{
    ApplyNodeMeta, CollectAlloc, CollectEndedAllocs, NodeMeta, RestartAlloc, SignalAlloc,
};
use waggon_protocol::alloc_fs::{Chunk, ListFiles, ReadFile, ReadLogs, StatFile};
use waggon_protocol::node_link::IdentifyClient;
use waggon_protocol::usage::{GetAllocChecks, GetHostStats};
use waggon_protocol::{Allowed, Capability, Error, ErrorKind, Items, Options, Router};

use crate::allocs::Resident;
use crate::files::{self, Follow};
use crate::guard::Permit;
use crate::lifecycle::task::Delays;
use crate::node::Node;
use crate::runner::Command;
use crate::{blocking, gc, host_stats};

pub(crate) fn router() -> Router<Node> {
    let mut router = Router::<Node>::default();
    router.on(|node, it: Allowed<ListFiles>| async move {
        let resident = node.allocs.get(it.alloc)?;
        off_thread(move || files::list(&resident.dir, &it.path)).await
    });
    router.on(|node, it: Allowed<StatFile>| async move {
        let resident = node.allocs.get(it.alloc)?;
        off_thread(move || files::stat(&resident.dir, &it.path)).await
    });
    router.on(|node, _: Allowed<IdentifyClient>| async move { Ok(node.info().run) });
    router.on_stream(read_file);
    router.on_stream(read_logs);
    router.on(stats::alloc_stats);
    router.on(|node, _: Allowed<GetHostStats>| async move {
        let stats =
            host_stats::host_stats(&node.cpu_sampler, &node.config.alloc_dir, node.core_mhz());
        stats.await.map_err(Error::internal)
    });
    router.on(|node, it: Allowed<GetAllocChecks>| async move {
        // An allocation that has ended has no runner to ask, and no checks.
        Ok(node.allocs.get(it.alloc)?.ask(Command::Checks).await.unwrap_or_default())
    });
    router.on(|node, it: Allowed<SignalAlloc>| async move {
        let signal = it.signal.parse().map_err(Error::invalid)?;
        node.allocs
            .get(it.alloc)?
            .ask(|reply| Command::Signal(it.request.task, signal, reply))
            .await
    });
    router.on(|node, it: Allowed<RestartAlloc>| async move {
        let RestartAlloc { alloc, tasks, no_shutdown_delay } = it.request;
        let delays = if no_shutdown_delay { Delays::Skipped } else { Delays::GroupAndTask };
        node.allocs.get(alloc)?.ask(|reply| Command::Restart(tasks, delays, reply)).await
    });
    router.on_stream(exec::exec_in_task);
    router.on_stream(crate::disk::transfer::export);
    router.on(collect_alloc);
    router.on(|node, _: Allowed<CollectEndedAllocs>| async move {
        gc::collect_all(&node).await;
        Ok(())
    });
    router.on(apply_meta);
    router
}

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(Error::internal)?
}

fn follow(node: &Node, resident: &Resident) -> Follow {
    Follow { watcher: node.watcher.clone(), ended: resident.ended() }
}

fn permit(node: &Arc<Node>, of: &Resident, options: &Options, capability: Capability) -> Permit {
    let namespace = of.assigned().alloc.job.namespace.clone();
    Permit { node: node.clone(), options: options.clone(), namespace, capability }
}

async fn read_file(node: Arc<Node>, it: Allowed<ReadFile>) -> Result<((), Items<Chunk>), Error> {
    let resident = node.allocs.get(it.alloc)?;
    let follow = it.follow.then(|| follow(&node, &resident));
    let permit = permit(&node, &resident, &it.options, Capability::ReadFs);
    let chunks = off_thread(move || files::read_file(&resident.dir, &it, follow)).await?;
    Ok(((), permit.limit(chunks)))
}

async fn read_logs(node: Arc<Node>, it: Allowed<ReadLogs>) -> Result<((), Items<Chunk>), Error> {
    let resident = node.allocs.get(it.alloc)?;
    resident.check_task(&it.task)?;
    if resident.assigned().group().task(it.task.as_str()).is_some_and(|task| task.logs.disabled) {
        return Err(Error::invalid(format!("the job disables the logs of task {:?}", it.task)));
    }
    if it.follow {
        // Until then there may be no directory to watch.
        let mut reports = resident.report.subscribe();
        let has_begun =
            |task: &waggon_model::TaskState| task.started_at.or(task.finished_at).is_some();
        let _ = reports.wait_for(|report| report.tasks.values().any(has_begun)).await;
    }
    let follow = it.follow.then(|| follow(&node, &resident));
    let permit = permit(&node, &resident, &it.options, Capability::ReadLogs);
    let chunks = off_thread(move || files::read_logs(&resident.dir, &it, follow)).await?;
    Ok(((), permit.limit(chunks)))
}

async fn collect_alloc(node: Arc<Node>, it: Allowed<CollectAlloc>) -> Result<(), Error> {
    let resident = node.allocs.get(it.alloc)?;
    if !resident.has_ended() {
        return Err(Error::new(
            ErrorKind::Conflict,
            "the allocation has not ended, so its files stay",
        ));
    }
    gc::collect(&node, &resident).await
}

async fn apply_meta(node: Arc<Node>, it: Allowed<ApplyNodeMeta>) -> Result<NodeMeta, Error> {
    let changes = it.request.changes;
    let is_word = |word: &str| {
        !word.is_empty() && word.chars().all(|it| it.is_alphanumeric() || "_-".contains(it))
    };
    if let Some(key) = changes.keys().find(|key| !key.split('.').all(is_word)) {
        let why = "is not a valid key: use letters, digits, `_` and `-`, in parts between dots";
        return Err(Error::invalid(format!("{key:?} {why}")));
    }
    if !changes.is_empty() {
        let node = node.clone();
        let stored = blocking(move || {
            node.store.change_node(|file| {
                file.meta.extend(changes);
                file.meta.retain(|key, value| {
                    value.is_some() || node.config.meta.contains_key(key.as_str())
                });
            })
        });
        stored.await.map_err(Error::internal)?;
    }
    Ok(node.publish_meta())
}
