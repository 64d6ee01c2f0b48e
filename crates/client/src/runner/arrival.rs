//! What comes before an allocation's first task: waiting for those that it replaces, its
//! directory, and the disk that it inherits.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OwnedRwLockReadGuard;
use waggon_model::{Alloc, AllocId, Binding, Capacity};
use waggon_protocol::ErrorKind;

use super::Runner;
use crate::allocs::Resident;
use crate::blocking;
use crate::disk::{self, Origin};
use crate::lifecycle::{Wanted, events};
use crate::node::Node;

/// Between two tries to fetch a disk. They go on for as long as its node counts as ready.
const MIGRATION_PAUSE: Duration = Duration::from_secs(2);

/// The disk that an allocation is about to take.
pub(super) struct Inheritance {
    origin: Origin,
    /// Keeps the collector from a predecessor on this node.
    _in_use: Option<OwnedRwLockReadGuard<()>>,
}

impl From<Origin> for Inheritance {
    fn from(origin: Origin) -> Self {
        Self { origin, _in_use: None }
    }
}

/// Gives no inheritance for a group whose disk is not sticky.
pub(super) async fn arrive(
    node: Arc<Node>,
    resident: Arc<Resident>,
) -> Result<Option<Inheritance>, String> {
    // One that was stopped before it got here needs no directory, and its runner ends without this.
    let _ = resident.orders.subscribe().wait_for(|orders| orders.wanted == Wanted::Running).await;
    let assigned = resident.assigned();
    for other in node.allocs.all() {
        if is_in_the_way(&other, &assigned.alloc) || (other.is_given_up() && is_overfull(&node)) {
            other.ended().await;
        }
    }
    let (dir, id) = (resident.dir.clone(), node.id);
    let built = blocking(move || dir.build(id)).await;
    built.map_err(|error| format!("cannot build {}: {error}", resident.dir.path().display()))?;
    match assigned.group().ephemeral_disk.is_sticky() {
        true => find_disk(&node, &resident).await.map(Some),
        false => Ok(None),
    }
}

/// An allocation starts empty only if no live node can give it the disk. Any other trouble fails
/// it, and the disk stays where it is for the next heir.
async fn find_disk(node: &Node, heir: &Resident) -> Result<Inheritance, String> {
    let assigned = heir.assigned();
    let mut last_miss = None;
    for &source in assigned.alloc.disk_sources() {
        let why = match node.allocs.get(source) {
            Ok(local) => {
                local.ended().await;
                if let Some((owner, in_use)) = disk::hold(node, local).await {
                    let origin = Origin::Local(owner.dir.clone());
                    return Ok(Inheritance { origin, _in_use: Some(in_use) });
                }
                "it has none".to_owned()
            }
            Err(_) if assigned.group().ephemeral_disk.migrate => {
                match migrate(node, heir, source).await {
                    Ok(()) => return Ok(Origin::Fetched.into()),
                    Err(error) if error.kind == ErrorKind::NotFound => error.message,
                    Err(error) => {
                        return Err(format!(
                            "cannot fetch the disk of {}: {error}",
                            source.short()
                        ));
                    }
                }
            }
            Err(_) => "it is not on this node, and the job does not set migrate".to_owned(),
        };
        last_miss = Some(format!("Starting without the disk of {}: {why}", source.short()));
    }
    last_miss.into_iter().for_each(|miss| heir.note(None, events::setup(miss)));
    Ok(Origin::Empty.into())
}

async fn migrate(
    node: &Node,
    heir: &Resident,
    source: AllocId,
) -> Result<(), waggon_protocol::Error> {
    heir.note(None, events::setup("Fetching the previous allocation's disk from its node"));
    let mut last_said = String::new();
    loop {
        match disk::transfer::fetch(node, heir, source).await {
            Err(error) if matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Interrupted) => {
                let waiting = format!("Waiting for the disk of {}: {error}", source.short());
                if waiting != last_said {
                    heir.note(None, events::setup(&waiting));
                    last_said = waiting;
                }
                tokio::time::sleep(MIGRATION_PAUSE.mul_f64(rand::random_range(0.5..1.5))).await;
            }
            outcome => return outcome,
        }
    }
}

impl Runner {
    /// The runner waits for this, so that its last report says truly whether it has the disk.
    pub(super) async fn take_disk(&mut self, inheritance: Inheritance) {
        let (dir, assigned) = (self.resident.dir.clone(), self.orders.assigned.clone());
        let journal = self.node.store.journal(self.resident.id);
        let taken = blocking(move || {
            let inheritance = inheritance;
            // After a power cut, a disk whose owner has no journal would be a stray.
            journal.sync()?;
            disk::take(&inheritance.origin, &dir, assigned.group())
        });
        let taken = taken.await;
        self.finish_arrival(taken);
    }

    /// The agent may have died after the disk had changed hands, and before that was stored.
    pub(super) async fn resume_taking_disk(&mut self) {
        if !self.life.arrived && disk::is_taken(&self.resident.dir) {
            let (dir, assigned) = (self.resident.dir.clone(), self.orders.assigned.clone());
            let placed = blocking(move || disk::put_in_place(&dir, assigned.group())).await;
            self.finish_arrival(placed);
        }
    }

    fn finish_arrival(&mut self, taken: std::io::Result<()>) {
        self.life.arrived = taken.is_ok() || disk::is_taken(&self.resident.dir);
        if let Err(error) = taken {
            self.life.fail(&format!("cannot take over the sticky disk: {error}"), crate::now());
        }
    }
}

/// The servers name most of those to wait for. They take the room of one that they have lost or
/// forgotten for free, though, and it may only now be stopping.
fn is_in_the_way(other: &Resident, new: &Alloc) -> bool {
    let orders = other.orders.borrow();
    // A task may listen on every address, so only the numbers count.
    let shares_a_port = || {
        let held = |ports: &[Binding]| -> Vec<_> {
            ports.iter().filter(|it| !it.shared).map(|it| it.host_port).collect()
        };
        let theirs = held(&orders.assigned.alloc.held.ports);
        held(&new.held.ports).iter().any(|port| theirs.contains(port))
    };
    let had_its_place = orders.assigned.shares_place_with(new);
    let is_leaving = orders.wanted == Wanted::Stopped && other.id != new.id;
    new.awaits.contains(&other.id)
        || (is_leaving && (new.previous == Some(other.id) || had_its_place || shares_a_port()))
}

fn is_overfull(node: &Node) -> bool {
    let unended = node.allocs.all().into_iter().filter(|it| !it.has_ended());
    let held: Capacity = unended.map(|it| it.orders.borrow().assigned.alloc.held.capacity).sum();
    !held.fits(node.info().usable())
}
