//! The rules for making, changing and removing volumes of both kinds.
//!
//! Promise: a volume that an allocation holds is never deleted, and never loses the capability by
//! which it is held.

use std::sync::Arc;

use smol_str::SmolStr;
use waggon_model::job::{AccessMode, VolumeType};
use waggon_model::storage::{
    Attachment, AttachmentPhase, CsiVolume, DynamicVolume, GC_VOLUMES_ATTRIBUTE, Operation,
    VolumeCapability, VolumeKey,
};
use waggon_model::{Namespace, NodeId, Trigger};

use super::read::least_key;
use crate::txn::Txn;
use crate::{Refusal, State};

fn in_use(key: &VolumeKey, why: String) -> Refusal {
    Refusal::InUse { noun: "volume", name: key.id.clone(), why }
}

impl State {
    fn check_unclaimed(&self, kind: VolumeType, key: &VolumeKey) -> Result<(), Refusal> {
        let mut users = self.claimants(kind, key);
        let Some((first, _)) = users.next() else { return Ok(()) };
        let more = Some(users.count()).filter(|more| *more > 0);
        let more = more.map(|more| format!(" and {more} more")).unwrap_or_default();
        let (id, name) = (first.id.short(), first.name());
        Err(in_use(key, format!("it is in use by allocation {id} ({name}){more}")))
    }

    fn check_detached(&self, key: &VolumeKey) -> Result<(), Refusal> {
        let Some(attachment) = self.attachments_of(key).next() else { return Ok(()) };
        let node = attachment.node.short();
        let why = format!("it has yet to leave node {node}; `explain volume` says why");
        Err(in_use(key, why))
    }

    fn check_capabilities_kept(
        &self,
        kind: VolumeType,
        key: &VolumeKey,
        allows: impl Fn(VolumeCapability) -> bool,
    ) -> Result<(), Refusal> {
        match self.claimants(kind, key).find(|(_, usage)| !allows(usage.capability)) {
            None => Ok(()),
            Some((alloc, usage)) => Err(Refusal::Volume(format!(
                "the capability {} cannot be removed while allocation {} ({}) uses it",
                usage.capability,
                alloc.id.short(),
                alloc.name()
            ))),
        }
    }

    fn check_writable(
        &self,
        namespace: &Namespace,
        seen: u64,
        current: Option<u64>,
    ) -> Result<(), Refusal> {
        if current.is_none() && self.namespace(namespace).is_none() {
            return Err(Refusal::NoSuchNamespace(namespace.as_str().into()));
        }
        let moved = || Refusal::Volume("the volume was changed meanwhile; try again".into());
        (seen == current.unwrap_or(0)).then_some(()).ok_or_else(moved)
    }

    /// A plugin gives one volume for each name, so a second row would share the first one's data.
    fn check_name_free(&self, volume: &CsiVolume) -> Result<(), Refusal> {
        let (plugin, name) = (&volume.spec.plugin, &volume.spec.name);
        let mut named =
            self.indexes.storage.by_name.range((plugin.clone(), name.clone(), least_key())..);
        match named.next().filter(|other| other.0 == *plugin && other.1 == *name) {
            None => Ok(()),
            Some(_) => Err(Refusal::Volume(format!(
                "plugin {plugin:?} already has a volume with the name {name:?}; choose another `name`"
            ))),
        }
    }

    /// Claims are counted for each row, so only a volume that limits no writers may have two rows.
    fn check_no_rival_row(&self, volume: &CsiVolume) -> Result<(), Refusal> {
        use AccessMode::{MultiNodeMultiWriter, MultiNodeReaderOnly};
        let is_shared = |volume: &CsiVolume| {
            let mut modes = volume.spec.capabilities.iter().map(|capability| capability.access);
            modes.all(|mode| matches!(mode, MultiNodeMultiWriter | MultiNodeReaderOnly))
        };
        match self.twins_of(volume).any(|twin| !is_shared(twin) || !is_shared(volume)) {
            false => Ok(()),
            true => Err(Refusal::Volume(format!(
                "the external ID {:?} is registered as another volume already, and one of the two \
                 limits its writers",
                volume.provisioned.external_id
            ))),
        }
    }

    fn twins_of<'a>(&'a self, volume: &'a CsiVolume) -> impl Iterator<Item = &'a Arc<CsiVolume>> {
        let all = self.csi_volumes_known_as(&volume.spec.plugin, &volume.provisioned.external_id);
        all.filter(|other| other.spec.key != volume.spec.key)
    }

    /// Names a volume that keeps its namespace from being deleted.
    pub(crate) fn any_volume_in(&self, namespace: &Namespace) -> Option<&SmolStr> {
        let csi = self.csi_volumes(Some(namespace)).map(|volume| &volume.spec.key.id);
        csi.chain(self.host_volumes(Some(namespace)).map(|volume| &volume.spec.name)).next()
    }
}

impl Txn<'_> {
    pub(super) fn put_csi_volume(&mut self, mut new: CsiVolume) -> Result<(), Refusal> {
        let (state, key) = (&*self.state, new.spec.key.clone());
        let old = state.csi_volume(&key).cloned();
        state.check_writable(
            &key.namespace,
            new.modify_index,
            old.as_ref().map(|it| it.modify_index),
        )?;
        if let Some(sealed) = &new.secrets {
            state.root_keys.get(&sealed.root_key).ok_or(Refusal::NotFound("root key"))?;
        }
        let was_created = old.as_ref().is_some_and(|old| old.operation == Some(Operation::Create));
        match new.operation {
            Some(Operation::Create) if old.is_none() => state.check_name_free(&new)?,
            Some(Operation::Delete) => {
                state.check_unclaimed(VolumeType::Csi, &key)?;
                state.check_detached(&key)?;
                if state.twins_of(&new).next().is_some() {
                    let why = "it is registered under another ID too; use `volume deregister`";
                    return Err(in_use(&key, why.into()));
                }
            }
            // The plugin has given a volume that it had, which may be another namespace's.
            None if was_created && state.twins_of(&new).next().is_some() => {
                return Err(Refusal::Volume(format!(
                    "the plugin's volume with the name {:?} is registered already; choose another `name`",
                    new.spec.name
                )));
            }
            _ if old.is_none() => state.check_no_rival_row(&new)?,
            _ if old.as_ref().is_some_and(|old| old.spec != new.spec) => {
                state.check_no_rival_row(&new)?
            }
            _ => {}
        }
        let allows = |capability| new.spec.capabilities.contains(&capability);
        state.check_capabilities_kept(VolumeType::Csi, &key, allows)?;

        (new.create_index, new.create_time) =
            old.as_ref().map_or((self.index, self.now), |old| (old.create_index, old.create_time));
        (new.modify_index, new.modify_time) = (self.index, self.now);
        let capacity = new.provisioned.capacity;
        if new.expands_on_nodes
            && old.as_ref().is_some_and(|old| old.provisioned.capacity < capacity)
        {
            self.expand_attachments(&key);
        }
        let is_news = old.is_none_or(|old| !old.is_usable() || old.spec != new.spec);
        if is_news && new.is_usable() {
            self.reconsider_system_users(&key.namespace);
        }
        self.put(&Arc::new(new));
        Ok(())
    }

    fn expand_attachments(&mut self, key: &VolumeKey) {
        let is_attached =
            |it: &&Arc<Attachment>| matches!(it.phase, AttachmentPhase::Attached { .. });
        for old in Vec::from_iter(self.state.attachments_of(key).filter(is_attached).cloned()) {
            self.put_attachment(Attachment { must_expand: true, ..(*old).clone() });
        }
    }

    pub(super) fn remove_csi_volume(
        &mut self,
        key: &VolumeKey,
        force: bool,
    ) -> Result<(), Refusal> {
        self.state.csi_volume(key).ok_or(Refusal::NotFound("volume"))?;
        self.state.check_unclaimed(VolumeType::Csi, key)?;
        if !force {
            self.state.check_detached(key)?;
        }
        for attachment in Vec::from_iter(self.state.attachments_of(key).cloned()) {
            self.end_attachment(&attachment);
        }
        self.remove::<CsiVolume>(key);
        Ok(())
    }

    pub(super) fn put_host_volume(&mut self, mut new: DynamicVolume) -> Result<(), Refusal> {
        let (state, key) = (&*self.state, new.key.clone());
        let old = state.host_volume(&key).cloned();
        state.check_writable(
            &key.namespace,
            new.modify_index,
            old.as_ref().map(|it| it.modify_index),
        )?;
        let name = &new.spec.name;
        let is_configured =
            || state.node(new.node).is_some_and(|node| node.info.host_volumes.contains_key(name));
        if state.host_volume_named(new.node, name).map_or_else(is_configured, |it| it.key != key) {
            let node = new.node.short();
            return Err(Refusal::Volume(format!("node {node} has a host volume {name:?} already")));
        }
        if new.operation == Some(Operation::Delete) {
            state.check_unclaimed(VolumeType::Host, &key)?;
        }
        state.check_capabilities_kept(VolumeType::Host, &key, |it| new.spec.allows(it))?;

        (new.create_index, new.create_time) =
            old.as_ref().map_or((self.index, self.now), |old| (old.create_index, old.create_time));
        (new.modify_index, new.modify_time) = (self.index, self.now);
        if new.is_usable() && old.is_none_or(|old| !old.is_usable() || old.spec != new.spec) {
            self.reconsider_system_users(&key.namespace);
        }
        self.put(&Arc::new(new));
        Ok(())
    }

    pub(super) fn remove_host_volume(&mut self, key: &VolumeKey) -> Result<(), Refusal> {
        self.state.host_volume(key).ok_or(Refusal::NotFound("volume"))?;
        self.state.check_unclaimed(VolumeType::Host, key)?;
        self.forget_host_volume(key);
        Ok(())
    }

    fn forget_host_volume(&mut self, key: &VolumeKey) {
        self.unbind(self.state.sticky_claims_on(key).cloned().collect());
        self.remove::<DynamicVolume>(key);
    }

    /// Forgets the host volumes of a node that is collected, if its configuration asks for that.
    pub(crate) fn collect_volumes_on(&mut self, id: NodeId) {
        let node = self.state.node(id);
        if node.is_some_and(|node| node.info.attributes.contains_key(GC_VOLUMES_ATTRIBUTE)) {
            let keys = Vec::from_iter(self.state.host_volumes_on(id).map(|it| it.key.clone()));
            keys.iter().for_each(|key| self.forget_host_volume(key));
        }
    }

    /// A system job does not wait for a node that lacks its volume, so it has to be told of one.
    fn reconsider_system_users(&mut self, namespace: &Namespace) {
        let has_volumes = |key: &&_| {
            let job = self.state.current_job(key);
            job.is_some_and(|(_, job)| job.groups.iter().any(|group| !group.volumes.is_empty()))
        };
        let jobs = self.state.indexes.system_jobs.iter().filter(|key| key.namespace == *namespace);
        for job in Vec::from_iter(jobs.filter(has_volumes).cloned()) {
            self.reconsider(&job, Trigger::NodeUpdate, None);
        }
    }
}
