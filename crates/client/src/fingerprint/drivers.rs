//! The health of the node's drivers, at the start and from then on.

use std::sync::Arc;
use std::time::Duration;

use waggon_drivers::{Driver, Isolation};

use crate::allocs::Resident;
use crate::lifecycle::events;
use crate::node::{self, Node};
use crate::setting::Setting;

/// Longer than a container engine takes to restart or to start with its host.
const PATIENCE: Duration = Duration::from_secs(120);
/// An engine answers in milliseconds. One that hangs must not keep the node out of its cluster.
const FIRST_LOOK: Duration = Duration::from_secs(5);

/// A node registers with its container engines, so that a job finds them as soon as it is ready.
/// Any other driver that is slow to answer is added later. But a node with work waits for it, so
/// that the servers never see that work on a node without its driver.
pub(crate) async fn detect(node: &Arc<Node>) {
    // The proxies' driver is not offered, so that no job can ask for it.
    let offered = node.drivers.iter().filter(|it| it.name() != waggon_model::job::PROXY_DRIVER);
    for driver in offered.filter(|it| node::is_driver_allowed(&node.config, it.name())) {
        let uses_it = |resident: &Arc<Resident>| {
            !resident.has_ended()
                && resident.assigned().group().tasks.iter().any(|task| task.driver == driver.name())
        };
        let is_due = !driver.is_slow_to_detect() || node.allocs.all().iter().any(uses_it);
        let is_healthy = match (is_due, driver.isolation()) {
            (true, _) => Some(look(node, &**driver).await),
            (false, Isolation::Image) => {
                tokio::time::timeout(FIRST_LOOK, look(node, &**driver)).await.ok()
            }
            (false, _) => None,
        };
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

/// Holds a container back while its engine is away, so that this uses up none of its restarts.
pub(crate) async fn wait_for_engine(setting: &Setting, resident: &Resident, is_restart: bool) {
    let (node, task) = (&setting.node, setting.task());
    let driver = node.driver(&task.driver).filter(|it| it.isolation() == Isolation::Image);
    // An engine that is stopping ends its containers well before it closes its connections.
    if let Some(driver) = driver.filter(|_| is_restart)
        && !look(node, &**driver).await
    {
        resident.note(Some(&task.name), events::driver(format!("Waiting for {}", task.driver)));
        let is_back = async {
            while !look(node, &**driver).await {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        };
        let _ = tokio::time::timeout(PATIENCE, is_back).await;
    }
}
