//! What comes before an allocation's first task: waiting for those that it replaces, its
//! directory, and the disk that it inherits.

use std::sync::Arc;
use std::time::Duration;

use waggon_model::{Alloc, Binding, Capacity};
use waggon_protocol::ErrorKind;

use crate::allocs::Resident;
use crate::lifecycle::{Wanted, events};
use crate::node::Node;
use crate::{blocking, disk};

/// Half a minute in all outlasts an election or the restart of the other node's agent.
const MIGRATION_TRIES: u32 = 10;
const MIGRATION_PAUSE: Duration = Duration::from_secs(3);

pub(super) async fn arrive(node: Arc<Node>, resident: Arc<Resident>) -> Result<(), String> {
    // One that was stopped before it got here needs no directory, and its runner ends without this.
    let _ = resident.orders.subscribe().wait_for(|orders| orders.wanted == Wanted::Running).await;
    let assigned = resident.assigned();
    let here = |id: &_| node.allocs.get(*id).ok();
    for other in node.allocs.all() {
        if is_in_the_way(&other, &assigned.alloc) || (other.is_given_up() && is_overfull(&node)) {
            other.ended().await;
        }
    }
    let (dir, id) = (resident.dir.clone(), node.id);
    let built = blocking(move || dir.build(id)).await;
    built.map_err(|error| format!("cannot build {}: {error}", resident.dir.path().display()))?;

    let wanted = assigned.group().ephemeral_disk.clone();
    let Some(previous) = assigned.alloc.previous.filter(|_| wanted.sticky || wanted.migrate) else {
        return Ok(());
    };
    // The disk is a cache that jobs must be able to lose, so the allocation runs without it.
    let (dir, short) = (resident.dir.clone(), previous.short());
    let note = |outcome: &str, why: &dyn std::fmt::Display| {
        resident
            .note(None, events::setup(format!("Starting {outcome} the disk of {short}: {why}")));
    };
    match here(&previous) {
        // A predecessor that the servers leave running keeps its files.
        Some(old) if !old.has_ended() && old.orders.borrow().wanted != Wanted::Stopped => {}
        Some(old) => {
            old.ended().await;
            // What was moved before a failure is whole, and is the only copy, so it stays.
            if let Err(error) =
                blocking(move || disk::take_over(&old.dir, &dir, assigned.group())).await
            {
                note("without all of", &error);
            }
        }
        None if wanted.migrate => {
            if let Err(why) = migrate(&node, &resident).await {
                note("without", &why);
                let emptied = blocking(move || dir.destroy().and_then(|()| dir.build(id))).await;
                emptied.map_err(|error| format!("cannot clear a half-copied disk: {error}"))?;
            }
        }
        None => {}
    }
    Ok(())
}

/// The servers name most of those to wait for. They take the room of one that they have lost or
/// forgotten for free, though, and it may only now be stopping.
fn is_in_the_way(other: &Resident, new: &Alloc) -> bool {
    let orders = other.orders.borrow();
    let shares_a_port = || {
        let held = |ports: &[Binding]| -> Vec<_> {
            ports.iter().filter(|it| !it.shared).map(Binding::host).collect()
        };
        let theirs = held(&orders.assigned.alloc.held.ports);
        held(&new.held.ports).iter().any(|port| theirs.contains(port))
    };
    let is_leaving = orders.wanted == Wanted::Stopped && other.id != new.id;
    new.awaits.contains(&other.id)
        || (is_leaving && (new.previous == Some(other.id) || shares_a_port()))
}

fn is_overfull(node: &Node) -> bool {
    let unended = node.allocs.all().into_iter().filter(|it| !it.has_ended());
    let held: Capacity = unended.map(|it| it.orders.borrow().assigned.alloc.held.capacity).sum();
    !held.fits(node.info().usable())
}

async fn migrate(node: &Node, resident: &Resident) -> Result<(), String> {
    resident.note(None, events::setup("Fetching the previous allocation's disk from its node"));
    let mut tries = 1;
    loop {
        match disk::fetch(node, resident).await {
            Err(error)
                if tries < MIGRATION_TRIES
                    && matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Interrupted) =>
            {
                tries += 1;
                tokio::time::sleep(MIGRATION_PAUSE.mul_f64(rand::random_range(0.5..1.5))).await;
            }
            outcome => return outcome.map_err(|error| error.message),
        }
    }
}
