//! The CSI volumes that are mounted on this node.
//!
//! ```text
//! mount:  a healthy plugin -> the servers' leave -> journal -> stage -> publish -> see the mount
//! undo:   unpublish for each allocation that has ended -> unstage after the last
//! ```
//!
//! Promise: one mount or undo at a time runs for a volume, and runs to its end. A path is handed to
//! a task only while the kernel shows a mount there, and an undo succeeds only once it shows none.

mod host;
pub(crate) mod journal;
mod mounting;
mod undoing;
mod waiting;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use smol_str::SmolStr;
use waggon_model::AllocId;
use waggon_model::job::MountOptions;
use waggon_model::storage::{NodeMount, VolumeKey, VolumeUse};
use waggon_node::ServerLink;

use self::journal::Record;
use crate::error::CsiError;
use crate::layout::{self, Layout};
use crate::locks::{Held, Locks};
use crate::plugins::{Plugin, Plugins};

/// One allocation's wish for one volume.
#[derive(Clone)]
pub struct MountRequest {
    pub alloc: AllocId,
    pub volume: VolumeKey,
    pub plugin: SmolStr,
    pub usage: VolumeUse,
    /// The group's own, which replace the volume's where they are set.
    pub options: MountOptions,
}

/// Mounts volumes and unmounts them.
pub struct Volumes {
    layout: Layout,
    plugins: Arc<Plugins>,
    link: Arc<ServerLink>,
    boot: Option<SmolStr>,
    locks: Locks,
    /// What the journals hold. Only the holder of a volume's lock changes its record.
    records: Mutex<BTreeMap<VolumeKey, Record>>,
    /// The allocations that have ended, and whose mounts of a volume are still to be undone.
    ended: Mutex<BTreeMap<VolumeKey, BTreeSet<AllocId>>>,
    /// The volumes whose undo is being retried in the background.
    retried: Mutex<BTreeSet<VolumeKey>>,
}

impl Volumes {
    /// Reads what earlier agents have left. `boot` names this boot of the host.
    pub fn open(
        layout: Layout,
        plugins: Arc<Plugins>,
        link: Arc<ServerLink>,
        boot: Option<SmolStr>,
    ) -> io::Result<Self> {
        let records = journal::read_all(&layout.journals())?.into_iter();
        let records = Mutex::new(records.map(|record| (record.volume.clone(), record)).collect());
        let (locks, ended, retried) = Default::default();
        Ok(Self { layout, plugins, link, boot, locks, records, ended, retried })
    }

    /// Lists what is mounted, or may be.
    pub fn mounts(&self) -> Vec<NodeMount> {
        let records = self.records.lock();
        let all = records.values().flat_map(|record| {
            let volume = || record.volume.clone();
            (record.publications.iter()).map(move |it| NodeMount {
                volume: volume(),
                alloc: it.alloc,
                usage: it.usage,
            })
        });
        all.collect()
    }

    async fn lock(&self, volume: &VolumeKey) -> Held {
        self.locks.lock(layout::volume_dir(volume)).await
    }

    fn record(&self, volume: &VolumeKey) -> Option<Record> {
        self.records.lock().get(volume).cloned()
    }

    /// No call follows unless this succeeds.
    async fn save_ahead(&self, record: &Record) -> Result<(), CsiError> {
        let (path, copy) = (self.layout.journal(&record.volume), record.clone());
        let saved = waggon_allocdir::blocking(move || copy.save_ahead(&path)).await;
        saved.map_err(|why| CsiError::local(format_args!("cannot write its journal: {why}")))?;
        self.records.lock().insert(record.volume.clone(), record.clone());
        Ok(())
    }

    /// A volume must leave a node whose disk is full, so a failure is only logged.
    fn save_progress(&self, record: &Record) {
        if let Err(error) = record.save_progress(&self.layout.journal(&record.volume)) {
            tracing::warn!("cannot write the journal of volume {}: {error}", record.volume);
        }
        let mut records = self.records.lock();
        match record.is_empty() {
            true => records.remove(&record.volume),
            false => records.insert(record.volume.clone(), record.clone()),
        };
    }
}

/// Returns a path below a plugin's directory as its task sees it.
fn in_task(plugin: &Plugin, path: &str) -> String {
    plugin.task.dir_in_task.join(path).to_string_lossy().into_owned()
}
