//! The allocations that this node has, and how an assignment changes them.
//!
//! Promise: an assignment starts and stops tasks, and leaves their files to the collector. An
//! allocation that has ended is never run again, whatever a server remembers.

mod commands;
mod revisions;
mod runs;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::{BoxFuture, FutureExt};
use parking_lot::Mutex;
use tokio::sync::{Notify, RwLock, mpsc, watch};
use waggon_allocdir::AllocDir;
use waggon_model::storage::{Source, VolumeKey, VolumeUse};
use waggon_model::{Alloc, AllocId, ClientStatus, DiskClaim, Report};
use waggon_network::Networks;
use waggon_node::Clock;
use waggon_protocol::Error;
use waggon_protocol::node_link::Assignment;
use waggon_task::{Assigned, EventSink};

use self::commands::EventSender;
pub(crate) use self::commands::{Command, Reply, RunningTask, not_running};
pub(crate) use self::revisions::{Jobs, Revisions};
pub(crate) use self::runs::{Run, runs_of};
use crate::lifecycle::{Lifecycle, Wanted};
use crate::outbox::Outbox;
use crate::store::{Store, Stored};

/// Commands come from people and are answered at once, so a longer queue means a flood.
const QUEUED_COMMANDS: usize = 16;

/// What the servers last said of an allocation, and whether it is to run.
#[derive(Clone)]
pub(crate) struct Desired {
    pub assigned: Assigned,
    pub wanted: Wanted,
}

/// An allocation on this node, as all but its runner see it.
pub(crate) struct LocalAlloc {
    pub id: AllocId,
    pub dir: AllocDir,
    pub desired: watch::Sender<Desired>,
    pub report: watch::Sender<Arc<Report>>,
    /// The runs that may have a process now.
    pub runs: watch::Sender<Vec<Run>>,
    commands: mpsc::Sender<Command>,
    pub events: Arc<dyn EventSink>,
    /// The allocation's own network, while that is ready.
    pub network: watch::Sender<Option<Arc<waggon_network::Attachment>>>,
    /// This is held by whoever makes or removes that network.
    pub network_lock: Arc<tokio::sync::Mutex<()>>,
    /// An heir that reads its disk shares this, and the collector takes it alone.
    pub files_lock: Arc<RwLock<()>>,
    /// The servers have collected it, so nobody can ask for its files any more.
    forgotten: AtomicBool,
    /// The servers know of its end, or no longer know it at all.
    settled: AtomicBool,
    /// The servers lost it while it ran or kept a disk, so its files go only when an operator asks.
    orphaned: AtomicBool,
    /// Every step of its set-up has been undone, and its runner writes nothing more.
    released: AtomicBool,
}

impl LocalAlloc {
    pub(crate) fn assigned(&self) -> Assigned {
        self.desired.borrow().assigned.clone()
    }

    pub(crate) fn has_csi_plugin(&self) -> bool {
        self.desired.borrow().assigned.group().tasks.iter().any(|task| task.csi_plugin.is_some())
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.report.borrow().status.has_ended()
    }

    pub(crate) fn ended(&self) -> BoxFuture<'static, ()> {
        let mut reports = self.report.subscribe();
        async move { drop(reports.wait_for(|report| report.status.has_ended()).await) }.boxed()
    }

    pub(crate) fn want(&self, wanted: Wanted) {
        self.desired.send_modify(|desired| desired.wanted = wanted);
    }

    pub(crate) fn set_settled(&self, settled: bool) {
        self.settled.store(settled, Ordering::Relaxed);
    }

    pub(crate) fn is_forgotten(&self) -> bool {
        self.forgotten.load(Ordering::Relaxed)
    }

    pub(crate) fn set_forgotten(&self) {
        self.forgotten.store(true, Ordering::Relaxed);
        self.set_settled(true);
    }

    /// Why the servers want its sticky disk kept, if they do and it has one.
    pub(crate) fn disk_claim(&self) -> Option<DiskClaim> {
        let is_void = self.is_forgotten() || self.is_orphaned() || !self.report.borrow().has_disk();
        self.desired.borrow().assigned.alloc.disk_claim().filter(|_| !is_void)
    }

    pub(crate) fn is_orphaned(&self) -> bool {
        self.orphaned.load(Ordering::Relaxed)
    }

    pub(crate) fn set_orphaned(&self, store: &Store, orphaned: bool) {
        if self.orphaned.swap(orphaned, Ordering::Relaxed) != orphaned {
            let mark = store.orphan_mark(self.id);
            let stored = if orphaned { fs::write(&mark, "") } else { fs::remove_file(&mark) };
            if let Err(error) = stored {
                tracing::warn!("cannot change {}: {error}", mark.display());
            }
        }
    }

    /// It has not ended, but the servers have lost or forgotten it and count its room as free.
    pub(crate) fn is_given_up(&self) -> bool {
        let is_lost = self.desired.borrow().assigned.alloc.status() == ClientStatus::Lost;
        !self.has_ended() && (is_lost || self.settled.load(Ordering::Relaxed))
    }

    pub(crate) fn is_released(&self) -> bool {
        self.released.load(Ordering::Relaxed)
    }

    pub(crate) fn set_released(&self) {
        self.released.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_collectable(&self) -> bool {
        self.has_ended() && self.is_released() && self.settled.load(Ordering::Relaxed)
    }
}

/// An allocation that has just been added, and needs a runner.
pub(crate) struct NewAlloc {
    pub local: Arc<LocalAlloc>,
    pub lifecycle: Lifecycle,
    pub commands: mpsc::Receiver<Command>,
    /// It comes from the journal of an earlier agent.
    pub is_restored: bool,
}

/// All allocations that have files on this node.
pub(crate) struct Allocs {
    table: Mutex<Table>,
    store: Arc<Store>,
    outbox: Arc<Outbox>,
    networks: Arc<Networks>,
    clock: Arc<dyn Clock>,
    alloc_dir: PathBuf,
    /// This is notified when an allocation may have become garbage.
    pub garbage: Notify,
    pub revisions: Revisions,
}

#[derive(Default)]
struct Table {
    present: BTreeMap<AllocId, Arc<LocalAlloc>>,
    /// How collected allocations ended, for as long as the servers list them.
    collected: BTreeMap<AllocId, ClientStatus>,
}

impl Allocs {
    pub(crate) fn new(
        store: Arc<Store>,
        outbox: Arc<Outbox>,
        networks: Arc<Networks>,
        clock: Arc<dyn Clock>,
        alloc_dir: PathBuf,
    ) -> Self {
        let table = Mutex::default();
        let (garbage, revisions) = Default::default();
        Self { table, store, outbox, networks, clock, alloc_dir, garbage, revisions }
    }

    /// Says whether the allocation is here and has not ended.
    pub(crate) fn is_live(&self, id: AllocId) -> bool {
        self.get(id).is_ok_and(|local| !local.has_ended())
    }

    pub(crate) fn get(&self, id: AllocId) -> Result<Arc<LocalAlloc>, Error> {
        self.table.lock().present.get(&id).cloned().ok_or_else(|| Error::not_found("allocation"))
    }

    pub(crate) fn all(&self) -> Vec<Arc<LocalAlloc>> {
        self.table.lock().present.values().cloned().collect()
    }

    /// Lists the allocations that have a claim on a host volume and have not ended.
    pub(crate) fn users_of_host_volume(
        &self,
        key: &VolumeKey,
    ) -> Vec<(Arc<LocalAlloc>, VolumeUse)> {
        let usage_of = |local: &LocalAlloc| {
            let alloc = local.assigned().alloc;
            let mut claims = alloc.held.volumes.iter().filter(|claim| claim.source == Source::Host);
            claims.find(|claim| claim.key(&alloc.job) == *key).map(|claim| claim.usage)
        };
        let running = self.all().into_iter().filter(|local| !local.has_ended());
        running.filter_map(|local| usage_of(&local).map(|usage| (local, usage))).collect()
    }

    pub(crate) fn has_work(&self) -> bool {
        self.table.lock().present.values().any(|local| !local.has_ended())
    }

    /// Adds the allocations of an earlier agent.
    pub(crate) fn restore(&self, stored: Vec<Stored>) -> Vec<NewAlloc> {
        let mut table = self.table.lock();
        let restore = |Stored { assigned, lifecycle }| {
            let wanted =
                if assigned.alloc.is_live() { Wanted::Unconfirmed } else { Wanted::Stopped };
            self.add(&mut table, Desired { assigned, wanted }, lifecycle, true)
        };
        stored.into_iter().map(restore).collect()
    }

    /// Applies an assignment, and returns the allocations that are new in it.
    ///
    /// Runners look each other up under the same lock, so each sees the whole assignment applied.
    pub(crate) fn apply(&self, assignment: &Assignment, jobs: &Jobs) -> Vec<NewAlloc> {
        let mut table = self.table.lock();
        let mut new = Vec::new();
        for alloc in &assignment.allocs {
            let job = jobs.get(&alloc.revision);
            match job.and_then(|job| Assigned::new(alloc, job, Some(assignment.stamp.epoch))) {
                Some(assigned) => {
                    new.extend(self.assign(&mut table, alloc, assigned, assignment.whole))
                }
                None => {
                    tracing::error!(alloc = %alloc.id, "the servers sent an allocation without its group")
                }
            }
        }
        let mut unknown = assignment.removed.clone();
        if assignment.whole {
            let listed: BTreeSet<AllocId> =
                assignment.allocs.iter().map(|alloc| alloc.id).collect();
            unknown.extend(
                table
                    .present
                    .keys()
                    .chain(table.collected.keys())
                    .filter(|id| !listed.contains(id)),
            );
        }
        for id in unknown {
            table.collected.remove(&id);
            if let Some(local) = table.present.get(&id) {
                let assigned = local.assigned();
                let is_collected = assigned.epoch == Some(assignment.stamp.epoch);
                if !local.has_ended() {
                    tracing::warn!(alloc = %id, "stopping an allocation that the servers do not know");
                }
                if !assignment.whole || (is_collected && local.has_ended()) {
                    local.set_forgotten();
                } else if !local.has_ended() || assigned.alloc.is_disk_needed() {
                    local.set_orphaned(&self.store, true);
                }
                local.want(Wanted::Stopped);
                local.set_settled(true);
            }
        }
        new
    }

    pub(crate) fn remove(&self, local: &LocalAlloc) {
        let mut table = self.table.lock();
        table.present.remove(&local.id);
        if !local.is_forgotten() {
            table.collected.insert(local.id, local.report.borrow().status);
        }
    }

    fn assign(
        &self,
        table: &mut Table,
        alloc: &Alloc,
        assigned: Assigned,
        is_whole: bool,
    ) -> Option<NewAlloc> {
        let wanted = if alloc.is_live() { Wanted::Running } else { Wanted::Stopped };
        if let Some(local) = table.present.get(&alloc.id) {
            local.desired.send_replace(Desired { assigned, wanted });
            local.set_orphaned(&self.store, false);
            local.forgotten.store(false, Ordering::Relaxed);
            if is_whole {
                // The borrow is held across the post, so that a newer report cannot be overtaken by
                // this one.
                let report = local.report.borrow();
                let is_known = alloc.report.as_ref() == Some(&report);
                local.set_settled(is_known && report.status.has_ended());
                // Only a report ends an absence, even one that says nothing new.
                if !is_known || alloc.absence.is_some() {
                    self.outbox.post(alloc.id, report.clone());
                }
            }
        } else if let Some(&status) = table.collected.get(&alloc.id) {
            if is_whole && alloc.is_holding() {
                self.outbox.post(alloc.id, Arc::new(Report { status, ..Report::default() }));
            }
        } else if alloc.is_holding() {
            let lifecycle = Lifecycle::new(assigned.group(), self.clock.now());
            return Some(self.add(table, Desired { assigned, wanted }, lifecycle, false));
        }
        None
    }

    fn add(
        &self,
        table: &mut Table,
        desired: Desired,
        lifecycle: Lifecycle,
        is_restored: bool,
    ) -> NewAlloc {
        let id = desired.assigned.alloc.id;
        let (commands, inbox) = mpsc::channel(QUEUED_COMMANDS);
        let local = Arc::new(LocalAlloc {
            id,
            dir: AllocDir::new(&self.alloc_dir, id),
            report: watch::Sender::new(Arc::new(lifecycle.report(desired.assigned.group()))),
            runs: watch::Sender::new(runs_of(&lifecycle, |_| None)),
            desired: watch::Sender::new(desired),
            events: Arc::new(EventSender(commands.clone())),
            commands,
            released: AtomicBool::new(false),
            network: watch::Sender::new(self.networks.get(&id.to_string()).map(Arc::new)),
            network_lock: Arc::default(),
            files_lock: Arc::default(),
            forgotten: AtomicBool::new(false),
            settled: AtomicBool::new(false),
            orphaned: AtomicBool::new(is_restored && self.store.orphan_mark(id).exists()),
        });
        table.present.insert(id, local.clone());
        NewAlloc { local, lifecycle, commands: inbox, is_restored }
    }
}
