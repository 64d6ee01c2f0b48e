//! Deletes the files of allocations that have ended, oldest first, when there are too many or the
//! disk is filling.
//!
//! Promise: nothing goes before the servers know of its end, or while its successor here may still
//! want its disk. The journal goes last, so a crash midway is finished later.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use waggon_model::{AllocId, ClientStatus};

use crate::alloc_dir::AllocDir;
use crate::allocs::Resident;
use crate::node::Node;
use crate::{blocking, host_stats};

/// Each pass looks at every allocation, so a burst of changes shares one.
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);

pub(crate) async fn keep_collecting(node: Arc<Node>) {
    // Until then no allocation counts as settled, and a directory may be about to be claimed.
    let _ = node.connected.subscribe().wait_for(|&connected| connected).await;
    loop {
        tokio::time::sleep(SHORTEST_PAUSE).await;
        let mut count = node.allocs.all().iter().filter(|it| !it.is_orphaned()).count();
        let is_needed = |count| count > node.config.gc.max_allocs || is_disk_filling(&node);
        if is_needed(count) {
            collect_strays(&node).await;
            for resident in collectable(&node) {
                if !resident.is_orphaned() && is_needed(count) {
                    count -= usize::from(collect_or_warn(&node, &resident).await);
                }
            }
        }
        let _ = tokio::time::timeout(node.config.gc.interval, node.garbage.notified()).await;
    }
}

fn is_disk_filling(node: &Node) -> bool {
    let gc = &node.config.gc;
    host_stats::disk(&node.config.alloc_dir).is_ok_and(|disk| {
        disk.used_percent > gc.disk_usage_threshold
            || disk.inodes_used_percent > gc.inode_usage_threshold
    })
}

fn collectable(node: &Node) -> Vec<Arc<Resident>> {
    let mut all = node.allocs.all();
    let arriving =
        all.iter().filter(|resident| resident.report.borrow().status == ClientStatus::Pending);
    let wanted: BTreeSet<_> =
        arriving.filter_map(|resident| resident.assigned().alloc.previous).collect();
    all.retain(|resident| resident.is_collectable() && !wanted.contains(&resident.id));
    all.sort_by_cached_key(|resident| {
        resident.report.borrow().tasks.values().map(|task| task.finished_at).max()
    });
    all
}

pub(crate) async fn collect_all(node: &Arc<Node>) {
    collect_strays(node).await;
    for resident in collectable(node) {
        collect_or_warn(node, &resident).await;
    }
}

async fn collect_or_warn(node: &Arc<Node>, resident: &Arc<Resident>) -> bool {
    let warn = |error: &io::Error| {
        tracing::warn!("cannot delete {}: {error}", resident.dir.path().display())
    };
    collect(node, resident).await.inspect_err(warn).is_ok()
}

pub(crate) async fn collect(node: &Arc<Node>, resident: &Arc<Resident>) -> io::Result<()> {
    let (node, resident) = (node.clone(), resident.clone());
    blocking(move || {
        resident.dir.destroy()?;
        node.store.journal(resident.id).remove()?;
        resident.set_orphaned(&node, false);
        node.allocs.remove(&resident);
        Ok(())
    })
    .await
}

/// A stray is a directory that this node made and whose journal is lost.
async fn collect_strays(node: &Arc<Node>) {
    let node = node.clone();
    let swept = blocking(move || {
        for entry in fs::read_dir(&node.config.alloc_dir)? {
            let Ok(id) = entry?.file_name().to_string_lossy().parse::<AllocId>() else { continue };
            let dir = AllocDir::new(&node.config.alloc_dir, id);
            if node.allocs.get(id).is_err() && dir.is_marked_for(node.id) {
                dir.destroy()?;
            }
        }
        Ok(())
    });
    if let Err(error) = swept.await {
        tracing::warn!("cannot delete a stray allocation directory: {error}");
    }
}
