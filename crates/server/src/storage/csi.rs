//! Creating, registering, changing and deleting CSI volumes.

use std::sync::Arc;

use waggon_model::storage::{
    CsiSpec, CsiVolume, Operation, Parameters, Provisioned, SizeRange, StepErrors, VolumeKey,
    VolumeSecrets, VolumeStep,
};
use waggon_protocol::Error;
use waggon_protocol::storage_link::{
    ControllerCall, ControllerReply, ExternalSnapshot, VolumeHandle,
};
use waggon_state::{State, StorageEdit};

use super::calls::unexpected;
use super::{Try, is_refusal, still_open};
use crate::Server;
use crate::server::volume_turns::Turn;

fn usable<'a>(state: &'a State, key: &VolumeKey) -> Result<&'a Arc<CsiVolume>, Error> {
    let volume = state.csi_volume(key).ok_or_else(|| Error::not_found("volume"))?;
    match volume.operation {
        Some(Operation::Create) => {
            Err(Error::invalid(format!("volume {key} is still being created")))
        }
        Some(Operation::Delete) => Err(Error::invalid(format!("volume {key} is being deleted"))),
        Some(Operation::Expand(_)) | None => Ok(volume),
    }
}

/// Refuses a change that no plugin can make, and gives the growth that a change asks for.
fn growth_of(old: &CsiVolume, new: &CsiSpec) -> Result<Option<SizeRange>, Error> {
    let was = &old.spec;
    let fixed = [
        ("plugin_id", was.plugin != new.plugin),
        ("name", was.name != new.name),
        ("parameters", was.parameters != new.parameters),
        ("topology_request", was.topology != new.topology),
        ("snapshot_id", was.snapshot_id != new.snapshot_id),
        ("clone_id", was.clone_id != new.clone_id),
    ];
    if let Some((key, _)) = fixed.into_iter().find(|(_, differs)| *differs) {
        return Err(Error::invalid(format!("`{key}` of a volume that exists cannot be changed")));
    }
    // A plugin need not say how large a volume is.
    let capacity = old.provisioned.capacity.max(was.size.min);
    if new.size != was.size && new.size.max != 0 && new.size.max < capacity {
        let why =
            format!("`capacity_max` is less than the volume's {capacity} bytes; it cannot shrink");
        return Err(Error::invalid(why));
    }
    Ok((new.size.min > capacity).then_some(new.size))
}

impl Server {
    /// Has a plugin make a volume. One that exists is changed, and grows if its `size` says so.
    pub(crate) async fn create_csi_volume(
        &self,
        spec: CsiSpec,
        secrets: VolumeSecrets,
    ) -> Result<Arc<CsiVolume>, Error> {
        spec.check(&secrets).map_err(Error::invalid)?;
        let (turn, state) = self.begin_order(&spec.key).await?;
        let row = match state.csi_volume(&spec.key) {
            // The first order's answer was lost, or its plugin was away.
            Some(old) if old.operation == Some(Operation::Create) && old.spec == spec => {
                (**old).clone()
            }
            Some(_) => self.changed_row(usable(&state, &spec.key)?, spec, None)?,
            None => {
                self.check_controller(&spec.plugin)?;
                self.new_row(spec, Provisioned::default(), Some(Operation::Create))
            }
        };
        drop(state);
        self.order_csi_volume(&turn, row, &secrets).await
    }

    /// Takes up a volume that exists already, once its plugin has confirmed its capabilities.
    pub(crate) async fn register_csi_volume(
        &self,
        spec: CsiSpec,
        secrets: VolumeSecrets,
        provisioned: Provisioned,
    ) -> Result<Arc<CsiVolume>, Error> {
        spec.check(&secrets).and_then(|()| provisioned.check()).map_err(Error::invalid)?;
        let (state, plugin) = (self.state(), spec.plugin.clone());
        let needs_controller = state.plugin_nodes(&plugin).any(|node| {
            node.info.storage.nodes.get(&plugin).is_none_or(|instance| instance.needs_controller)
        });
        if needs_controller || state.plugin_nodes(&plugin).next().is_none() {
            let _turn = self.volume_turns.take(&spec.key).await;
            let (spec, provisioned, secrets) = (spec.clone(), provisioned.clone(), secrets.clone());
            let call =
                ControllerCall::Validate(Box::new(VolumeHandle { spec, provisioned, secrets }));
            self.call_controller(&plugin, call).await?;
        }
        self.import_csi_volume(spec, secrets, provisioned).await
    }

    /// Registers a volume without asking its plugin, which need not run yet.
    pub(crate) async fn import_csi_volume(
        &self,
        spec: CsiSpec,
        secrets: VolumeSecrets,
        provisioned: Provisioned,
    ) -> Result<Arc<CsiVolume>, Error> {
        spec.check(&secrets).and_then(|()| provisioned.check()).map_err(Error::invalid)?;
        let (turn, state) = self.begin_order(&spec.key).await?;
        let row = match state.csi_volume(&spec.key) {
            Some(_) => self.changed_row(usable(&state, &spec.key)?, spec, Some(provisioned))?,
            None => self.new_row(spec, provisioned, None),
        };
        drop(state);
        self.order_csi_volume(&turn, row, &secrets).await
    }

    fn new_row(
        &self,
        spec: CsiSpec,
        provisioned: Provisioned,
        operation: Option<Operation>,
    ) -> CsiVolume {
        let now = self.platform().now();
        CsiVolume {
            spec,
            provisioned,
            secrets: None,
            has_mount_flags: false,
            operation,
            expands_on_nodes: false,
            errors: StepErrors::new(),
            create_index: 0,
            modify_index: 0,
            create_time: now,
            modify_time: now,
        }
    }

    fn changed_row(
        &self,
        old: &CsiVolume,
        spec: CsiSpec,
        given: Option<Provisioned>,
    ) -> Result<CsiVolume, Error> {
        let mut new = old.clone();
        if let Some(given) = given {
            if given.external_id != old.provisioned.external_id {
                return Err(Error::invalid(
                    "`external_id` of a volume that exists cannot be changed",
                ));
            }
            // A file that was written for `volume create` has none, and must not erase the plugin's.
            if !given.context.is_empty() {
                new.provisioned.context = given.context;
            }
            if !given.topologies.is_empty() {
                new.provisioned.topologies = given.topologies;
            }
            new.provisioned.capacity = new.provisioned.capacity.max(given.capacity);
        }
        match growth_of(old, &spec)? {
            // The size is stored as the volume's only once the plugin has agreed to it.
            Some(size) => {
                self.check_controller(&spec.plugin)?;
                new.operation = Some(Operation::Expand(size));
                new.spec = CsiSpec { size: old.spec.size, ..spec };
            }
            None => (new.spec, new.operation) = (spec, None),
        }
        Ok(new)
    }

    async fn order_csi_volume(
        &self,
        turn: &Turn,
        mut row: CsiVolume,
        secrets: &VolumeSecrets,
    ) -> Result<Arc<CsiVolume>, Error> {
        row.secrets = self.seal_volume_secrets(turn.key(), secrets).await?;
        row.has_mount_flags = !secrets.mount_flags.is_empty();
        let grows = matches!(row.operation, Some(Operation::Expand(_)));
        let before = self.state().csi_volume(turn.key()).and_then(|old| old.operation);
        let which = Try::after(before.filter(|before| Some(*before) == row.operation));
        self.put_csi_row(row).await?;
        self.finish_csi_operation(turn, which).await.map_err(still_open)?;
        if grows {
            let on_nodes = self.advance_attachments(turn).await;
            on_nodes.map_err(|error| still_open(Error::interrupted(error)))?;
        }
        usable(&self.state(), turn.key()).cloned()
    }

    async fn put_csi_row(&self, row: CsiVolume) -> Result<(), Error> {
        self.edit_storage(StorageEdit::PutCsi(Box::new(row))).await
    }

    /// Has the plugin delete a volume and its data. `more` adds to the volume's secrets.
    pub(crate) async fn delete_csi_volume(
        &self,
        key: VolumeKey,
        more: Parameters,
    ) -> Result<(), Error> {
        let (turn, state) = self.begin_order(&key).await?;
        let old = state.csi_volume(&key).cloned().ok_or_else(|| Error::not_found("volume"))?;
        drop(state);
        // The volume may be on its way out of a node. If that fails, the state refuses the order.
        let _ = self.advance_attachments(&turn).await;
        self.check_controller(&old.spec.plugin)?;
        if old.operation == Some(Operation::Create) {
            // Only the plugin's answer tells what there is to delete.
            self.finish_csi_operation(&turn, Try::Again).await?;
        }
        let old =
            self.state().csi_volume(&key).cloned().ok_or_else(|| Error::not_found("volume"))?;
        let mut secrets = self.open_volume_secrets(&old).await?;
        secrets.secrets.extend(more);
        let (secrets, operation) =
            (self.seal_volume_secrets(&key, &secrets).await?, Some(Operation::Delete));
        self.put_csi_row(CsiVolume { secrets, operation, ..(*old).clone() }).await?;
        let which = Try::after(old.operation.filter(|before| *before == Operation::Delete));
        let outcome = self.finish_csi_operation(&turn, which).await;
        let kept = self.state().csi_volume(&key).filter(|kept| kept.operation.is_none()).cloned();
        if let Some(kept) = kept {
            self.put_csi_row(CsiVolume { secrets: old.secrets.clone(), ..(*kept).clone() }).await?;
        }
        outcome.map_err(still_open)
    }

    /// Forgets a volume, and leaves its data. With `force`, it need not have left every node.
    pub(crate) async fn deregister_csi_volume(
        &self,
        key: VolumeKey,
        force: bool,
    ) -> Result<(), Error> {
        if force {
            return self.edit_storage(StorageEdit::RemoveCsi { key, force }).await;
        }
        let (turn, _) = self.begin_order(&key).await?;
        // The volume may be on its way out of a node. If that fails, the state refuses the order.
        let _ = self.advance_attachments(&turn).await;
        self.edit_storage(StorageEdit::RemoveCsi { key, force }).await
    }

    /// Has the plugin take a snapshot. `more` adds to the volume's secrets.
    pub(crate) async fn snapshot_volume(
        &self,
        key: VolumeKey,
        name: String,
        parameters: Parameters,
        more: Parameters,
    ) -> Result<ExternalSnapshot, Error> {
        let (_turn, state) = self.begin_order(&key).await?;
        let volume = usable(&state, &key)?.clone();
        drop(state);
        let mut secrets = self.open_volume_secrets(&volume).await?;
        secrets.secrets.extend(more);
        let source = volume.provisioned.external_id.clone();
        let call = ControllerCall::CreateSnapshot { source, name, parameters, secrets };
        match self.call_controller(&volume.spec.plugin, call).await? {
            ControllerReply::Snapshots { mut snapshots, .. } if snapshots.len() == 1 => {
                Ok(snapshots.remove(0))
            }
            other => Err(unexpected(&other)),
        }
    }

    /// Tries the operation that the volume's row names.
    pub(super) async fn finish_csi_operation(&self, turn: &Turn, which: Try) -> Result<(), Error> {
        let key = turn.key().clone();
        let Some(row) = self.state().csi_volume(&key).cloned() else { return Ok(()) };
        let Some(operation) = row.operation else { return Ok(()) };
        let (mut row, step) = ((*row).clone(), VolumeStep::from(operation));
        let remove = StorageEdit::RemoveCsi { key, force: false };
        let error = match self.operate(&row, operation).await {
            Ok(None) => return self.edit_storage(remove).await,
            Ok(Some(mut done)) => {
                done.operation = None;
                done.errors.remove(&step);
                // The state refuses a volume that another row stands for already.
                match self.put_csi_row(done).await {
                    Err(error) if is_refusal(&error) => error,
                    outcome => return outcome,
                }
            }
            Err(error) => which.judge(error),
        };
        if is_refusal(&error) && operation == Operation::Create {
            self.edit_storage(remove).await?;
        } else if self.note_error(&mut row.errors, step, &error) | is_refusal(&error) {
            row.operation.take_if(|_| is_refusal(&error));
            self.put_csi_row(row).await?;
        }
        Err(error)
    }

    /// Makes an operation's call, and gives the volume's row afterwards, if it still has one.
    async fn operate(
        &self,
        row: &CsiVolume,
        operation: Operation,
    ) -> Result<Option<CsiVolume>, Error> {
        let volume = self.volume_handle(row).await?;
        let call = match operation {
            Operation::Create => {
                ControllerCall::Create { spec: Box::new(volume.spec), secrets: volume.secrets }
            }
            Operation::Expand(size) => ControllerCall::Expand { volume: Box::new(volume), size },
            Operation::Delete => {
                let external_id = volume.provisioned.external_id;
                ControllerCall::Delete { external_id, secrets: volume.secrets }
            }
        };
        let mut row = row.clone();
        match (operation, self.call_controller_near(&row.spec.plugin, None, call).await?) {
            (Operation::Create, ControllerReply::Created(provisioned)) => {
                let unfit = |why| Error::invalid(format!("the plugin's answer is unfit: {why}"));
                provisioned.check().map_err(unfit)?;
                row.provisioned = provisioned;
            }
            (Operation::Expand(size), ControllerReply::Expanded { capacity, needs_nodes }) => {
                (row.spec.size, row.provisioned.capacity) = (size, capacity.max(size.min));
                row.expands_on_nodes |= needs_nodes;
            }
            (Operation::Delete, _) => return Ok(None),
            (_, other) => return Err(unexpected(&other)),
        }
        Ok(Some(row))
    }
}
