//! What comes before an allocation's first task: waiting for those that it replaces, and its
//! directory.

use std::sync::Arc;

use crate::allocs::Resident;
use crate::blocking;
use crate::lifecycle::Wanted;
use crate::node::Node;

pub(super) async fn arrive(node: Arc<Node>, resident: Arc<Resident>) -> Result<(), String> {
    // One that was stopped before it got here needs no directory, and its runner ends without this.
    let _ = resident.orders.subscribe().wait_for(|orders| orders.wanted == Wanted::Running).await;
    let alloc = resident.assigned().alloc;
    let here = |id: &_| node.allocs.get(*id).ok();
    // A predecessor that the servers leave running is not in the way.
    let previous = alloc.previous.as_ref().and_then(here);
    let leaving =
        previous.clone().filter(|resident| resident.orders.borrow().wanted == Wanted::Stopped);
    for other in alloc.awaits.iter().filter_map(here).chain(leaving) {
        other.ended().await;
    }
    let (dir, id) = (resident.dir.clone(), node.id);
    let built = blocking(move || dir.build(id)).await;
    built.map_err(|error| format!("cannot build {}: {error}", resident.dir.path().display()))
}
