//! Unpublishes and unstages the volumes of allocations that have ended, until that succeeds.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use prost::Message;
use waggon_model::AllocId;
use waggon_model::storage::{VolumeKey, VolumeSecrets};
use waggon_protocol::Error;
use waggon_support::Backoff;

use super::journal::{Publication, Record};
use super::{Volumes, host, in_task};
use crate::error::{CsiError, unless_gone};
use crate::grpc::Method;
use crate::plugins::{Plugin, Service};
use crate::{layout, messages as csi};

const UNPUBLISH: Method = Method::action("/csi.v1.Node/NodeUnpublishVolume");
const UNSTAGE: Method = Method::action("/csi.v1.Node/NodeUnstageVolume");

/// A plugin that comes back ends a pause at once, so these are for a plugin that says no.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(30));

/// Picks the publications to undo.
type Picker<'a> = &'a (dyn Fn(&Publication) -> bool + Sync);

impl Volumes {
    /// Unmounts a volume for allocations that have no task left, and unstages it if no other has it.
    /// If this fails or is dropped, the node goes on trying.
    pub async fn unmount(
        self: &Arc<Self>,
        volume: &VolumeKey,
        of: &[AllocId],
    ) -> Result<(), Error> {
        self.ended.lock().entry(volume.clone()).or_default().extend(of);
        self.retry_in_background(volume);
        Ok(self.undo_ended(volume).await?)
    }

    /// Begins to undo what earlier agents have mounted for allocations that are no longer live.
    pub fn sweep(self: &Arc<Self>, is_live: impl Fn(AllocId) -> bool) {
        for record in Vec::from_iter(self.records.lock().values().cloned()) {
            let allocs = record.publications.iter().map(|publication| publication.alloc);
            let ended = BTreeSet::from_iter(allocs.filter(|alloc| !is_live(*alloc)));
            if !ended.is_empty() || record.publications.is_empty() {
                self.ended.lock().entry(record.volume.clone()).or_default().extend(ended);
                self.retry_in_background(&record.volume);
            }
        }
    }

    /// Keeps one loop going for as long as the volume is in `ended`.
    fn retry_in_background(self: &Arc<Self>, volume: &VolumeKey) {
        if !self.retried.lock().insert(volume.clone()) {
            return;
        }
        let (volumes, volume) = (self.clone(), volume.clone());
        let retry = async move {
            let mut backoff = BACKOFF;
            let mut plugin_change = volumes.plugins.next_change();
            loop {
                let _ = tokio::time::timeout(backoff.next_jittered(), plugin_change).await;
                plugin_change = volumes.plugins.next_change();
                {
                    let mut retried = volumes.retried.lock();
                    if !volumes.ended.lock().contains_key(&volume) {
                        retried.remove(&volume);
                        return;
                    }
                }
                if let Err(error) = volumes.undo_ended(&volume).await {
                    tracing::debug!("cannot unmount volume {volume}: {error}");
                }
            }
        };
        self.plugins.background.spawn(retry.boxed());
    }

    async fn undo_ended(self: &Arc<Self>, volume: &VolumeKey) -> Result<(), CsiError> {
        let held = self.lock(volume).await;
        let (volumes, volume) = (self.clone(), volume.clone());
        let work = async move { volumes.undo_ended_now(&volume).await };
        held.finish(&self.plugins.background, work.boxed()).await
    }

    async fn undo_ended_now(&self, volume: &VolumeKey) -> Result<(), CsiError> {
        let Some(ended) = self.ended.lock().get(volume).cloned() else { return Ok(()) };
        if let Some(record) = self.record(volume) {
            match self.undo(record, &|it| ended.contains(&it.alloc)).await {
                // The plugin may never return, as to a node that is ineligible, and the volume must be
                // able to leave. The plugin is still told if it does return.
                Err(CsiError::Absent(_)) => {
                    return self.unmount_leftovers(volume, &ended).await;
                }
                undone => undone?,
            }
        }
        self.unmount_leftovers(volume, &ended).await?;
        let mut all = self.ended.lock();
        let rest = all.remove(volume).map(|now| &now - &ended).filter(|rest| !rest.is_empty());
        all.extend(rest.map(|rest| (volume.clone(), rest)));
        Ok(())
    }

    /// The caller holds the volume's lock.
    pub(super) async fn undo(&self, mut record: Record, picks: Picker<'_>) -> Result<(), CsiError> {
        while let Some(at) = record.publications.iter().position(picks) {
            let plugin = self.plugins.healthy(&record.plugin, Service::Node)?;
            let Publication { alloc, usage, is_done } = record.publications[at];
            if is_done {
                record.publications[at].is_done = false;
                self.save_progress(&record);
            }
            let target = layout::target(&record.volume, alloc, usage);
            self.undo_step(&plugin, &record, UNPUBLISH, target).await?;
            record.publications.remove(at);
            self.save_progress(&record);
        }
        if let Some(usage) = record.staging.filter(|_| record.publications.is_empty()) {
            let plugin = self.plugins.healthy(&record.plugin, Service::Node)?;
            self.undo_step(&plugin, &record, UNSTAGE, layout::staging(&record.volume, usage))
                .await?;
            record.staging = None;
            self.save_progress(&record);
        }
        Ok(())
    }

    async fn undo_step(
        &self,
        plugin: &Plugin,
        record: &Record,
        method: Method,
        path: String,
    ) -> Result<(), CsiError> {
        let id = &record.external_id;
        let request = csi::NodeUndo { volume_id: id.clone(), path: in_task(plugin, &path) };
        let hidden = VolumeSecrets::default();
        let call = self.plugins.call(plugin, id, method, request.encode_to_vec(), &hidden);
        unless_gone(call.boxed().await)?;
        let dir = self.layout.plugin_dir(record.kind, &record.plugin);
        // A plugin that has changed its type no longer sees these mounts, and says that all is well.
        for left in host::mounts_of(&self.layout, &record.volume).await? {
            if left.path.starts_with(dir.join(&path)) {
                left.unmount().await?;
            }
        }
        host::remove_mount_point(dir, path).await;
        Ok(())
    }

    /// Unmounts what no journal names, as after damage to one.
    async fn unmount_leftovers(
        &self,
        volume: &VolumeKey,
        ended: &BTreeSet<AllocId>,
    ) -> Result<(), CsiError> {
        let mut found = host::mounts_of(&self.layout, volume).await?;
        let is_live = |alloc: AllocId| !ended.contains(&alloc);
        let recorded = self.record(volume).map(|record| record.publications).unwrap_or_default();
        let mounted = found.iter().filter_map(|mount| mount.alloc);
        let is_in_use = mounted.chain(recorded.iter().map(|it| it.alloc)).any(is_live);
        found.retain(|mount| !mount.alloc.map_or(is_in_use, is_live));
        for mount in found {
            mount.unmount().await?;
        }
        Ok(())
    }
}
