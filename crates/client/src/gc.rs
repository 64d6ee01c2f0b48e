//! Deletes the files of allocations that have ended: at once if the servers have collected them, and
//! else oldest first, when there are too many or the disk is filling.
//!
//! Promise: nothing goes before the servers know of its end, or while an heir is to get its disk.
//! The journal goes last, so a crash midway is finished later.

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use waggon_model::{AllocId, ClientStatus, DiskClaim};
use waggon_protocol::{Error, ErrorKind};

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
        let mut is_filling = is_disk_filling(&node);
        if is_filling || count > node.config.gc.max_allocs {
            collect_strays(&node).await;
        }
        for resident in collectable(&node).iter().filter(|it| !it.is_orphaned()) {
            // A stopped job's disk is worth more than a round number of directories.
            let is_surplus = count > node.config.gc.max_allocs && resident.disk_claim().is_none();
            if resident.is_forgotten() || is_filling || is_surplus {
                count -= usize::from(collect_or_warn(&node, resident).await);
                is_filling = is_filling && is_disk_filling(&node);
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

/// In the order in which they go.
fn collectable(node: &Node) -> Vec<Arc<Resident>> {
    let mut all = node.allocs.all();
    let mut wanted = BTreeSet::<AllocId>::new();
    for heir in all.iter().filter(|it| it.report.borrow().status == ClientStatus::Pending) {
        wanted.extend(heir.assigned().alloc.disk_sources());
    }
    all.retain(|it| it.is_collectable() && !awaits_heir(it) && !wanted.contains(&it.id));
    all.sort_by_cached_key(|resident| {
        let finished = resident.report.borrow().tasks.values().map(|task| task.finished_at).max();
        (!resident.is_forgotten(), resident.disk_claim().is_some(), finished)
    });
    all
}

fn awaits_heir(resident: &Resident) -> bool {
    resident.disk_claim().is_some_and(DiskClaim::is_firm)
}

pub(crate) async fn collect_all(node: &Arc<Node>) {
    collect_strays(node).await;
    for resident in collectable(node) {
        collect_or_warn(node, &resident).await;
    }
}

async fn collect_or_warn(node: &Arc<Node>, resident: &Arc<Resident>) -> bool {
    let warn =
        |error: &Error| tracing::warn!("cannot delete {}: {error}", resident.dir.path().display());
    collect(node, resident).await.inspect_err(warn).is_ok()
}

pub(crate) async fn collect(node: &Arc<Node>, resident: &Arc<Resident>) -> Result<(), Error> {
    let turn = resident.files_turn.clone().try_write_owned().ok();
    let Some(turn) = turn.filter(|_| !awaits_heir(resident)) else {
        let why = "its sticky disk is kept for its replacement; stop the job to let it go";
        return Err(Error::new(ErrorKind::Conflict, why));
    };
    let (node, resident) = (node.clone(), resident.clone());
    let deleted = blocking(move || {
        let _turn = turn;
        resident.dir.destroy()?;
        node.store.journal(resident.id).remove()?;
        resident.set_orphaned(&node, false);
        node.allocs.remove(&resident);
        Ok(())
    });
    deleted.await.map_err(Error::internal)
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
