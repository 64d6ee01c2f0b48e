//! The health of the node's drivers, at the start and from then on.

use std::sync::Arc;

use waggon_drivers::Driver;

use crate::allocs::Resident;
use crate::node::{self, Node};

/// A driver that is slow to answer is added after the node has registered. But a node with work
/// waits for it, so that the servers never see that work on a node without its driver.
pub(crate) async fn detect(node: &Arc<Node>) {
    for driver in node.drivers.iter().filter(|it| node::is_driver_allowed(&node.config, it.name()))
    {
        let uses_it = |resident: &Arc<Resident>| {
            !resident.has_ended()
                && resident.assigned().group().tasks.iter().any(|task| task.driver == driver.name())
        };
        let is_due = !driver.is_slow_to_detect() || node.allocs.all().iter().any(uses_it);
        let is_healthy = if is_due { Some(look(node, &**driver).await) } else { None };
        node.spawn(follow(node.clone(), driver.clone(), is_healthy));
    }
}

async fn follow(node: Arc<Node>, driver: Arc<dyn Driver>, is_healthy: Option<bool>) {
    let mut is_healthy = match is_healthy {
        Some(known) => known,
        None => {
            let _ = node.connected.subscribe().wait_for(|&connected| connected).await;
            look(&node, &*driver).await
        }
    };
    let is_live = |alloc: &str| {
        alloc.parse().is_ok_and(|id| node.allocs.get(id).is_ok_and(|found| !found.has_ended()))
    };
    loop {
        if is_healthy {
            driver.tidy(&is_live).await;
        }
        driver.may_have_changed().await;
        let was_healthy = std::mem::replace(&mut is_healthy, look(&node, &*driver).await);
        match (was_healthy, is_healthy) {
            (true, false) => tracing::warn!(driver = driver.name(), "the driver is unhealthy"),
            (false, true) => tracing::info!(driver = driver.name(), "the driver is healthy"),
            _ => {}
        }
    }
}

/// Tells the servers, and returns whether it is healthy.
async fn look(node: &Node, driver: &dyn Driver) -> bool {
    let status = driver.status().await;
    let is_healthy = status.healthy;
    tracing::trace!(driver = driver.name(), is_healthy, "{}", status.description);
    node.change_info(|info| super::set_driver(info, driver.name(), status));
    is_healthy
}
