//! Reads of volumes, their users and their plugins.

use std::ops::RangeInclusive;
use std::sync::Arc;

use imbl::OrdMap;
use smol_str::SmolStr;
use waggon_model::job::VolumeType;
use waggon_model::storage::{
    Attachment, CsiVolume, DynamicVolume, StickyClaim, StickyKey, VolumeKey, VolumeUse, VolumeUser,
};
use waggon_model::{Alloc, AllocId, JobId, JobKey, Namespace, Node, NodeId, NodeStatus};

use crate::tables::UserKey;
use crate::{Claims, State};

/// Gives a key that is before every volume's.
pub(super) fn least_key() -> VolumeKey {
    VolumeKey::new(Namespace::new(""), "")
}

/// Gives the keys of a volume's users on one node, or on all.
pub(super) fn user_keys(volume: &VolumeKey, node: Option<NodeId>) -> RangeInclusive<UserKey> {
    let first = (volume.clone(), node.unwrap_or(NodeId::MIN), AllocId::MIN);
    first..=(volume.clone(), node.unwrap_or(NodeId::MAX), AllocId::MAX)
}

fn within<'a, R>(
    table: &'a OrdMap<VolumeKey, Arc<R>>,
    only: Option<&Namespace>,
) -> impl Iterator<Item = &'a Arc<R>> + use<'a, R> {
    let only = only.cloned();
    let first = only.clone().map_or_else(least_key, |namespace| VolumeKey::new(namespace, ""));
    let rows = table.range(first..);
    rows.take_while(move |(key, _)| only.as_ref().is_none_or(|only| key.namespace == *only))
        .map(|(_, row)| row)
}

impl State {
    /// Looks up a CSI volume, whether it is usable or not.
    pub fn csi_volume(&self, key: &VolumeKey) -> Option<&Arc<CsiVolume>> {
        self.csi_volumes.get(key)
    }

    /// Lists the CSI volumes of one namespace, or of all, in the order of their keys.
    pub fn csi_volumes(
        &self,
        only: Option<&Namespace>,
    ) -> impl Iterator<Item = &Arc<CsiVolume>> + use<'_> {
        within(&self.csi_volumes, only)
    }

    /// Lists the volumes, of any namespace, that stand for this volume of a plugin.
    pub fn csi_volumes_known_as<'a>(
        &'a self,
        plugin: &'a str,
        external_id: &'a str,
    ) -> impl Iterator<Item = &'a Arc<CsiVolume>> {
        let first = (plugin.into(), external_id.into(), least_key());
        let entries = self.indexes.storage.by_external_id.range(first..);
        let entries = entries.take_while(move |entry| entry.0 == plugin && entry.1 == external_id);
        entries.map(|(.., key)| &self.csi_volumes[key])
    }

    /// Looks up a dynamic host volume, whether it is usable or not.
    pub fn host_volume(&self, key: &VolumeKey) -> Option<&Arc<DynamicVolume>> {
        self.host_volumes.get(key)
    }

    /// Lists the dynamic host volumes of one namespace, or of all, in the order of their keys.
    pub fn host_volumes(
        &self,
        only: Option<&Namespace>,
    ) -> impl Iterator<Item = &Arc<DynamicVolume>> + use<'_> {
        within(&self.host_volumes, only)
    }

    /// Lists a node's dynamic host volumes by their names.
    pub fn host_volumes_on(&self, node: NodeId) -> impl Iterator<Item = &Arc<DynamicVolume>> {
        let names = self.indexes.storage.host_names.range((node, SmolStr::default())..);
        names.take_while(move |((own, _), _)| *own == node).map(|(_, key)| &self.host_volumes[key])
    }

    /// Finds the dynamic host volume of any namespace that has this name on a node.
    pub fn host_volume_named(&self, node: NodeId, name: &str) -> Option<&Arc<DynamicVolume>> {
        self.host_volume(self.indexes.storage.host_names.get(&(node, name.into()))?)
    }

    /// Says why a host volume that exists cannot be used now, if it cannot.
    pub fn host_volume_trouble(&self, volume: &DynamicVolume) -> Option<String> {
        match self.node(volume.node) {
            None => Some("its node is no longer known".into()),
            Some(node) if node.status != NodeStatus::Ready => {
                Some(format!("its node is {}", node.status))
            }
            Some(node) => {
                node.info.storage.broken_volumes.get(&volume.key.id).map(SmolStr::to_string)
            }
        }
    }

    /// Gives the claims of all allocations that hold their resources.
    pub fn claims(&self) -> &Claims {
        &self.indexes.storage.claims
    }

    /// Lists the allocations that hold a volume.
    pub fn claimants(
        &self,
        kind: VolumeType,
        key: &VolumeKey,
    ) -> impl Iterator<Item = (&Arc<Alloc>, VolumeUse)> + use<'_> {
        let users = self.claims().users.of(&(kind, key.clone()));
        users.map(|((_, alloc), usage)| (&self.allocs[&alloc], usage))
    }

    /// Looks up a CSI volume's attachment to one node.
    pub fn attachment(&self, volume: &VolumeKey, node: NodeId) -> Option<&Arc<Attachment>> {
        self.attachments.get(&(volume.clone(), node))
    }

    /// Lists a CSI volume's attachments, in whatever phase.
    pub fn attachments_of(
        &self,
        volume: &VolumeKey,
    ) -> impl Iterator<Item = &Arc<Attachment>> + use<'_> {
        let keys = (volume.clone(), NodeId::MIN)..=(volume.clone(), NodeId::MAX);
        self.attachments.range(keys).map(|(_, row)| row)
    }

    /// Lists a node's attachments, in whatever phase.
    pub fn attachments_on(&self, node: NodeId) -> impl Iterator<Item = &Arc<Attachment>> {
        let entries = self.indexes.storage.attachments_on.range((node, least_key())..);
        let entries = entries.take_while(move |(own, _)| *own == node);
        entries.filter_map(|(node, volume)| self.attachment(volume, *node))
    }

    /// Lists the allocations that want the volume on the attachment's node, or may have it mounted.
    pub fn users_of(
        &self,
        attachment: &Attachment,
    ) -> impl Iterator<Item = &Arc<VolumeUser>> + use<'_> {
        let keys = user_keys(&attachment.volume, Some(attachment.node));
        self.volume_users.range(keys).map(|(_, row)| row)
    }

    /// Looks up one allocation's part in an attachment.
    pub fn volume_user(
        &self,
        volume: &VolumeKey,
        node: NodeId,
        alloc: AllocId,
    ) -> Option<&Arc<VolumeUser>> {
        self.volume_users.get(&(volume.clone(), node, alloc))
    }

    /// Lists the sticky claims of one namespace, or of all, in the order of their keys.
    pub fn sticky_claims(
        &self,
        only: Option<&Namespace>,
    ) -> impl Iterator<Item = &Arc<StickyClaim>> + use<'_> {
        let only = only.cloned();
        let job = JobKey::new(only.clone().unwrap_or(least_key().namespace), JobId::default());
        self.sticky_claims_from(job).take_while(move |claim| {
            only.as_ref().is_none_or(|only| claim.key.job.namespace == *only)
        })
    }

    pub(super) fn sticky_claims_from(
        &self,
        job: JobKey,
    ) -> impl Iterator<Item = &Arc<StickyClaim>> {
        let first = StickyKey { job, group: <_>::default(), name: <_>::default(), index: 0 };
        self.sticky_claims.range(first..).map(|(_, claim)| claim)
    }

    /// Lists the ID of each CSI plugin that some node reports, in order.
    pub fn plugin_ids(&self) -> impl Iterator<Item = &SmolStr> {
        let index = &self.indexes.storage.plugin_nodes;
        let next = |(last, _): &&(SmolStr, NodeId)| {
            index.range((last.clone(), NodeId::MAX)..).find(|(id, _)| id != last)
        };
        std::iter::successors(index.get_min(), next).map(|(id, _)| id)
    }

    /// Lists the nodes that report a node plugin or a controller with this ID, ready or not.
    pub fn plugin_nodes(&self, plugin: &str) -> impl Iterator<Item = &Arc<Node>> + use<'_> {
        let keys = (SmolStr::new(plugin), NodeId::MIN)..=(SmolStr::new(plugin), NodeId::MAX);
        self.indexes.storage.plugin_nodes.range(keys).map(|(_, node)| &self.nodes[node])
    }
}
