//! One try at staging and publishing a volume, and growing its file system.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::FutureExt;
use prost::Message;
use waggon_model::storage::{SizeRange, VolumeSecrets, VolumeUse};
use waggon_protocol::Error;
use waggon_protocol::storage_link::{MountGrant, VolumeHandle};

use super::journal::{FORMAT, Publication, Record};
use super::{MountRequest, Volumes, host, in_task};
use crate::error::CsiError;
use crate::grpc::Method;
use crate::plugins::{Plugin, Service};
use crate::{layout, messages as csi};

const STAGE: Method = Method::action("/csi.v1.Node/NodeStageVolume");
const PUBLISH: Method = Method::action("/csi.v1.Node/NodePublishVolume");
const EXPAND: Method = Method::action("/csi.v1.Node/NodeExpandVolume");

impl Volumes {
    /// The caller holds the volume's lock. Gives the path, and why the volume has not grown.
    pub(super) async fn mount_now(
        &self,
        request: &MountRequest,
        grant: &MountGrant,
    ) -> Result<(PathBuf, Option<CsiError>), CsiError> {
        // Another task of the allocation may have been first.
        if let Some(path) = self.mounted(request).await {
            return Ok((path, None));
        }
        // The servers may send an allocation again that a power cut made the node forget.
        self.ended.lock().get_mut(&request.volume).map(|ended| ended.remove(&request.alloc));
        let plugin = self.plugins.healthy(&request.plugin, Service::Node)?;
        let is_staged = self.clear_the_way(&plugin, request, grant).boxed().await?;

        let mut record = self.plan(&plugin, request, grant);
        self.save_ahead(&record).await?;
        let volume = with_options(&grant.volume, request);
        let call = Call { volumes: self, plugin: &plugin, volume: &volume, record: &record };
        if !is_staged {
            call.stage(request, grant).await?;
        }
        let path = call.publish(request, grant).await?;
        if let Err(why) = host::check(path.clone(), &request.volume).await {
            // A plugin that believes in its mount would never make it again.
            let _ = self.undo(record, &|it| it.alloc == request.alloc && !it.is_done).boxed().await;
            return Err(CsiError::local(format_args!("the plugin has published it, but {why}")));
        }
        let mut own = Publication { alloc: request.alloc, usage: request.usage, is_done: false };
        let must_expand = grant.must_expand && !request.usage.read_only;
        let warning = if must_expand { call.expand(own).await.err() } else { None };
        record.publications.retain(|other| *other != own);
        own.is_done = true;
        record.publications.push(own);
        self.save_progress(&record);
        Ok((path, warning))
    }

    /// Undoes what is stale or no longer works, as after a reboot. Returns whether the volume is
    /// staged and in use.
    async fn clear_the_way(
        &self,
        plugin: &Plugin,
        request: &MountRequest,
        grant: &MountGrant,
    ) -> Result<bool, CsiError> {
        let Some(record) = self.record(&request.volume) else { return Ok(false) };
        let is_current = (&record.plugin, &record.external_id, record.attached_at)
            == (&request.plugin, &grant.volume.provisioned.external_id, grant.attached_at);
        let is_own = |it: &Publication| (it.alloc, it.usage) == (request.alloc, request.usage);
        let is_in_use = is_current && self.working(&record, |it| !is_own(it)).await.is_some();
        if is_in_use && record.kind != plugin.task.kind {
            let why = format_args!("it is in use under a plugin of type {}", record.kind);
            return Err(CsiError::local(why));
        }
        // The last try is simply repeated.
        let is_retry = is_current
            && (record.kind, &record.boot) == (plugin.task.kind, &self.boot)
            && record.staging.is_none_or(|usage| usage.capability == request.usage.capability)
            && record.publications.iter().all(|it| !it.is_done);
        let is_stale = |it: &Publication| !is_in_use || (is_own(it) && it.is_done);
        if is_retry || (is_in_use && !record.publications.iter().any(is_stale)) {
            return Ok(is_in_use);
        }
        match self.undo(record, &is_stale).await {
            // After a reboot, some plugins refuse to undo what they no longer know.
            Err(error) if error.is_refusal() && !is_in_use => {
                if !host::mounts_of(&self.layout, &request.volume).await?.is_empty() {
                    return Err(error);
                }
                self.records.lock().remove(&request.volume);
                Ok(false)
            }
            undone => undone.map(|()| is_in_use),
        }
    }

    /// Finds a publication that passes `test`, and whose mount works.
    async fn working(
        &self,
        record: &Record,
        test: impl Fn(&Publication) -> bool,
    ) -> Option<Publication> {
        let dir = self.layout.plugin_dir(record.kind, &record.plugin);
        for publication in record.publications.iter().filter(|it| it.is_done && test(it)) {
            let target = layout::target(&record.volume, publication.alloc, publication.usage);
            if host::check(dir.join(target), &record.volume).await.is_ok() {
                return Some(*publication);
            }
        }
        None
    }

    /// Returns the volume's record with the steps of this mount.
    fn plan(&self, plugin: &Plugin, request: &MountRequest, grant: &MountGrant) -> Record {
        let earlier = self.record(&request.volume);
        let (staging, mut publications) =
            earlier.map(|record| (record.staging, record.publications)).unwrap_or_default();
        publications.retain(|it| (it.alloc, it.usage) != (request.alloc, request.usage));
        publications.push(Publication {
            alloc: request.alloc,
            usage: request.usage,
            is_done: false,
        });
        let stages = plugin.facts.node.capabilities.contains("STAGE_UNSTAGE_VOLUME");
        Record {
            format: FORMAT,
            volume: request.volume.clone(),
            plugin: request.plugin.clone(),
            kind: plugin.task.kind,
            external_id: grant.volume.provisioned.external_id.clone(),
            attached_at: grant.attached_at,
            boot: self.boot.clone(),
            // CSI allows a volume one staging path on a node, so its first user names that.
            staging: staging.or(stages.then_some(request.usage)),
            publications,
        }
    }

    /// Grows a volume's file system. Returns false if the volume is not mounted for writing here.
    pub async fn expand(self: &Arc<Self>, volume: VolumeHandle) -> Result<bool, Error> {
        let held = self.lock(&volume.spec.key).await;
        let volumes = self.clone();
        let work = async move {
            let Some(record) = volumes.record(&volume.spec.key) else { return Ok(false) };
            let writer = volumes.working(&record, |it| !it.usage.read_only).await;
            let Some(writer) = writer else { return Ok(false) };
            let plugin = volumes.plugins.healthy(&record.plugin, Service::Node)?;
            let call =
                Call { volumes: &volumes, plugin: &plugin, volume: &volume, record: &record };
            call.expand(writer).await.map(|()| true)
        };
        Ok(held.finish(&self.plugins.background, work.boxed()).await?)
    }
}

/// Returns the volume with the group's `mount_options` in place of its own.
fn with_options(
    volume: &VolumeHandle,
    MountRequest { options, .. }: &MountRequest,
) -> VolumeHandle {
    let mut volume = volume.clone();
    if !options.fs_type.is_empty() {
        volume.spec.fs_type.clone_from(&options.fs_type);
    }
    if !options.mount_flags.is_empty() {
        volume.secrets.mount_flags.clone_from(&options.mount_flags);
    }
    volume
}

/// What the calls about one volume share.
struct Call<'a> {
    volumes: &'a Volumes,
    plugin: &'a Plugin,
    volume: &'a VolumeHandle,
    record: &'a Record,
}

impl Call<'_> {
    async fn stage(&self, request: &MountRequest, grant: &MountGrant) -> Result<(), CsiError> {
        let Some(usage) = self.record.staging else { return Ok(()) };
        host::make_dir(self.dir(), layout::staging(&request.volume, usage).into()).await?;
        let stage = csi::NodeStage {
            volume_id: self.record.external_id.clone(),
            publish_context: grant.publish_context.clone(),
            staging_target_path: self.staging_path(),
            volume_capability: self.capability(request.usage),
            secrets: self.volume.secrets.secrets.clone(),
            volume_context: self.volume.provisioned.context.clone(),
        };
        self.send(STAGE, stage.encode_to_vec()).await
    }

    /// Gives the host's path of the mount.
    async fn publish(
        &self,
        request: &MountRequest,
        grant: &MountGrant,
    ) -> Result<PathBuf, CsiError> {
        let target = layout::target(&request.volume, request.alloc, request.usage);
        // The plugin makes the mount point itself, as a directory or as a file.
        let parent = Path::new(&target).parent().map(Path::to_owned).unwrap_or_default();
        host::make_dir(self.dir(), parent).await?;
        let publish = csi::NodePublish {
            volume_id: self.record.external_id.clone(),
            publish_context: grant.publish_context.clone(),
            staging_target_path: self.staging_path(),
            target_path: in_task(self.plugin, &target),
            volume_capability: self.capability(request.usage),
            readonly: request.usage.read_only,
            secrets: self.volume.secrets.secrets.clone(),
            volume_context: self.volume.provisioned.context.clone(),
        };
        self.send(PUBLISH, publish.encode_to_vec()).await?;
        Ok(self.dir().join(target))
    }

    async fn expand(&self, at: Publication) -> Result<(), CsiError> {
        if !self.plugin.facts.node.capabilities.contains("EXPAND_VOLUME") {
            return Ok(());
        }
        // A controller may have rounded the size up, even past what was asked for at most.
        let SizeRange { min, max } = self.volume.spec.size;
        let min = min.max(self.volume.provisioned.capacity);
        let size = SizeRange { min, max: if max < min { 0 } else { max } };
        let target = layout::target(&self.record.volume, at.alloc, at.usage);
        let expand = csi::NodeExpand {
            volume_id: self.record.external_id.clone(),
            volume_path: in_task(self.plugin, &target),
            capacity_range: csi::CapacityRange::new(size),
            staging_target_path: self.staging_path(),
            volume_capability: self.capability(at.usage),
            secrets: self.volume.secrets.secrets.clone(),
        };
        self.send(EXPAND, expand.encode_to_vec()).await
    }

    fn dir(&self) -> PathBuf {
        self.volumes.layout.plugin_dir(self.record.kind, &self.record.plugin)
    }

    fn staging_path(&self) -> String {
        let path = |usage| in_task(self.plugin, &layout::staging(&self.record.volume, usage));
        self.record.staging.map(path).unwrap_or_default()
    }

    fn capability(&self, usage: VolumeUse) -> Option<csi::VolumeCapability> {
        let VolumeSecrets { mount_flags, .. } = &self.volume.secrets;
        let (fs_type, offered) = (&self.volume.spec.fs_type, &self.plugin.facts.node.capabilities);
        Some(csi::VolumeCapability::new(usage.capability, fs_type, mount_flags, offered))
    }

    async fn send(&self, method: Method, request: Vec<u8>) -> Result<(), CsiError> {
        let (id, hidden) = (&self.record.external_id, &self.volume.secrets);
        self.volumes.plugins.call(self.plugin, id, method, request, hidden).boxed().await.map(drop)
    }
}
