//! The keys of the tables of storage, and what their rows put into the indexes.

use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use smol_str::SmolStr;
use waggon_model::job::VolumeType;
use waggon_model::storage::{
    Attachment, CsiVolume, DynamicVolume, StickyClaim, StickyKey, VolumeKey, VolumeUser,
};
use waggon_model::{AllocId, Node, NodeId};

use super::claims::{Claims, Users};
use super::{Row, State};

pub(crate) type UserKey = (VolumeKey, NodeId, AllocId);

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct StorageIndexes {
    pub(crate) claims: Claims,
    /// The users that have been allowed to mount a CSI volume.
    pub(crate) mounts: Users,
    /// The users that have not.
    pub(crate) waiting: OrdSet<UserKey>,
    /// The users whose allocations have ended, and whose nodes have yet to confirm the unmount.
    pub(crate) ended: OrdSet<UserKey>,
    pub(crate) attachments_on: OrdSet<(NodeId, VolumeKey)>,
    /// The attachments whose own row calls for a step.
    pub(crate) unfinished: OrdSet<(VolumeKey, NodeId)>,
    /// CSI volumes by their plugin and their name, and by their plugin and their external ID.
    pub(crate) by_name: OrdSet<(SmolStr, SmolStr, VolumeKey)>,
    pub(crate) by_external_id: OrdSet<(SmolStr, SmolStr, VolumeKey)>,
    /// Host volumes by their node and their name.
    pub(crate) host_names: OrdMap<(NodeId, SmolStr), VolumeKey>,
    /// The places that are bound to each host volume.
    pub(crate) sticky_places: OrdMap<VolumeKey, OrdSet<StickyKey>>,
    pub(crate) plugin_nodes: OrdSet<(SmolStr, NodeId)>,
}

/// Replaces a row's entry in an index.
fn swap<R, T: Ord + Clone>(
    index: &mut OrdSet<T>,
    [old, new]: [Option<&Arc<R>>; 2],
    entry: impl Fn(&R) -> Option<T>,
) {
    old.and_then(|row| entry(row)).and_then(|entry| index.remove(&entry));
    index.extend(new.and_then(|row| entry(row)));
}

impl StorageIndexes {
    pub(crate) fn relist_plugins(&mut self, old: Option<&Arc<Node>>, new: Option<&Arc<Node>>) {
        fn plugins(node: &Arc<Node>) -> impl Iterator<Item = (SmolStr, NodeId)> {
            let storage = &node.info.storage;
            let ids = storage.nodes.keys().chain(storage.controllers.keys());
            ids.map(|plugin| (plugin.clone(), node.info.id))
        }
        for entry in old.into_iter().flat_map(plugins) {
            self.plugin_nodes.remove(&entry);
        }
        self.plugin_nodes.extend(new.into_iter().flat_map(plugins));
    }
}

impl Row for CsiVolume {
    type Key = VolumeKey;

    fn key(&self) -> Self::Key {
        self.spec.key.clone()
    }

    fn reindex(state: &mut State, old: Option<&Arc<Self>>, new: Option<&Arc<Self>>) {
        let indexes = &mut state.indexes.storage;
        swap(&mut indexes.by_name, [old, new], |row| {
            Some((row.spec.plugin.clone(), row.spec.name.clone(), row.key()))
        });
        swap(&mut indexes.by_external_id, [old, new], |row| {
            let id = Some(&row.provisioned.external_id).filter(|id| !id.is_empty())?;
            Some((row.spec.plugin.clone(), id.into(), row.key()))
        });
    }
}

impl Row for DynamicVolume {
    type Key = VolumeKey;

    fn key(&self) -> Self::Key {
        self.key.clone()
    }

    fn reindex(state: &mut State, old: Option<&Arc<Self>>, new: Option<&Arc<Self>>) {
        let names = &mut state.indexes.storage.host_names;
        old.and_then(|row| names.remove(&(row.node, row.spec.name.clone())));
        names.extend(new.map(|row| ((row.node, row.spec.name.clone()), row.key.clone())));
    }
}

impl Row for Attachment {
    type Key = (VolumeKey, NodeId);

    fn key(&self) -> Self::Key {
        (self.volume.clone(), self.node)
    }

    fn reindex(state: &mut State, old: Option<&Arc<Self>>, new: Option<&Arc<Self>>) {
        let indexes = &mut state.indexes.storage;
        swap(&mut indexes.attachments_on, [old, new], |row| Some((row.node, row.volume.clone())));
        swap(&mut indexes.unfinished, [old, new], |row| row.is_unfinished().then(|| row.key()));
    }
}

impl Row for VolumeUser {
    type Key = UserKey;

    fn key(&self) -> Self::Key {
        (self.volume.clone(), self.node, self.alloc)
    }

    fn reindex(state: &mut State, old: Option<&Arc<Self>>, new: Option<&Arc<Self>>) {
        let indexes = &mut state.indexes.storage;
        swap(&mut indexes.waiting, [old, new], |row| (!row.may_mount).then(|| row.key()));
        swap(&mut indexes.ended, [old, new], |row| row.has_ended.then(|| row.key()));
        let volume = |row: &Self| (VolumeType::Csi, row.volume.clone());
        if let Some(old) = old.filter(|row| row.may_mount) {
            indexes.mounts.remove(&volume(old), old.usage, (old.node, old.alloc));
        }
        if let Some(new) = new.filter(|row| row.may_mount) {
            indexes.mounts.add(volume(new), new.usage, (new.node, new.alloc));
        }
    }
}

impl Row for StickyClaim {
    type Key = StickyKey;

    fn key(&self) -> Self::Key {
        self.key.clone()
    }

    fn reindex(state: &mut State, old: Option<&Arc<Self>>, new: Option<&Arc<Self>>) {
        let index = &mut state.indexes.storage.sticky_places;
        let volume = |row: &Self| VolumeKey::new(row.key.job.namespace.clone(), row.volume.clone());
        if let Some(old) = old
            && let Some(places) = index.get_mut(&volume(old))
            && places.remove(&old.key).is_some()
            && places.is_empty()
        {
            index.remove(&volume(old));
        }
        if let Some(new) = new {
            index.entry(volume(new)).or_default().insert(new.key.clone());
        }
    }
}
