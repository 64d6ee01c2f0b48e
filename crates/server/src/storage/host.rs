//! Creating, registering, changing and deleting dynamic host volumes.

use std::sync::Arc;

use waggon_model::storage::{
    DynamicVolume, HostSpec, MKDIR_PLUGIN, Operation, StepErrors, VolumeKey, VolumeStep,
    host_plugin_attribute,
};
use waggon_model::{ALL_POOLS, ClaimId, HostVolumeId, Namespace, Node, NodeId, NodeStatus};
use waggon_protocol::Error;
use waggon_protocol::storage_link::{MadeHostVolume, MakeHostVolume, RemoveHostVolume};
use waggon_state::{State, StorageEdit};

use super::{Try, is_refusal, still_open};
use crate::Server;
use crate::server::volume_turns::Turn;

/// An operator's description of a host volume. With a plugin it is created, and else registered.
pub(crate) struct HostVolumeOrder {
    pub(crate) namespace: Namespace,
    /// This is set to change a volume that exists.
    pub(crate) id: Option<smol_str::SmolStr>,
    pub(crate) node: Option<NodeId>,
    pub(crate) spec: HostSpec,
    /// The path and the size in bytes of a volume that is registered.
    pub(crate) path: String,
    pub(crate) capacity: u64,
}

/// Says why a node cannot be given a new volume, apart from the volume's constraints.
fn objection(state: &State, node: &Node, order: &HostVolumeOrder) -> Option<String> {
    let (info, spec) = (&node.info, &order.spec);
    // A release that can register a volume has the built-in plugin.
    let plugin = if spec.plugin.is_empty() { MKDIR_PLUGIN } else { &spec.plugin };
    if node.status != NodeStatus::Ready {
        Some(format!("it is {}", node.status))
    } else if order.node.is_none() && !node.is_open() {
        Some("it is ineligible".into())
    } else if !["", ALL_POOLS, &info.pool].contains(&&*spec.pool) {
        Some(format!("it is not in node pool {:?}", spec.pool))
    } else if !info.attributes.contains_key(&host_plugin_attribute(plugin)) {
        Some(format!("it lacks the plugin {plugin:?}"))
    } else {
        let is_taken = info.host_volumes.contains_key(&spec.name)
            || state.host_volume_named(info.id, &spec.name).is_some();
        is_taken.then(|| format!("it has a host volume {:?} already", spec.name))
    }
}

/// Chooses, of the nodes that suit a new volume, the one with the fewest volumes.
fn choose_node(state: &State, order: &HostVolumeOrder) -> Result<Arc<Node>, Error> {
    let verdicts = waggon_scheduler::try_constraints(state, &order.spec.constraints);
    let mut reasons = std::collections::BTreeMap::<_, u32>::new();
    let suited = verdicts.map_err(Error::invalid)?.into_iter().filter_map(|(id, failed)| {
        let node = state.node(id).filter(|_| order.node.is_none_or(|wanted| wanted == id))?;
        let failed = failed.map(|constraint| format!("it fails the constraint {constraint}"));
        let Some(reason) = objection(state, node, order).or(failed) else { return Some(node) };
        *reasons.entry(reason).or_default() += 1;
        None
    });
    let best = suited.min_by_key(|node| state.host_volumes_on(node.info.id).count()).cloned();
    best.ok_or_else(|| {
        let reasons = reasons.iter().map(|(reason, nodes)| format!("{reason} ({nodes})"));
        match reasons.collect::<Vec<_>>().join("; ") {
            none if none.is_empty() => Error::not_found("node"),
            all => Error::invalid(format!("no node can take the volume: {all}")),
        }
    })
}

/// Gives the row of a volume that an order changes.
fn changed_row(old: &DynamicVolume, order: HostVolumeOrder) -> Result<DynamicVolume, Error> {
    let (was, spec) = (&old.spec, order.spec);
    let fixed = [
        ("name", was.name != spec.name),
        ("plugin_id", was.plugin != spec.plugin),
        ("node_id", order.node.is_some_and(|node| node != old.node)),
        ("node_pool", !["", ALL_POOLS, &was.pool].contains(&&*spec.pool)),
        ("host_path", spec.plugin.is_empty() && order.path != old.path),
    ];
    if let Some((key, _)) = fixed.into_iter().find(|(_, differs)| *differs) {
        return Err(Error::invalid(format!("`{key}` of a volume that exists cannot be changed")));
    } else if !old.is_usable() {
        return Err(Error::invalid("the volume is being created or deleted"));
    } else if spec.size.max != 0 && spec.size.max < old.capacity {
        let why = format!("`capacity_max` is less than the volume's {} bytes", old.capacity);
        return Err(Error::invalid(why + "; it cannot shrink"));
    }
    let capacity = if spec.plugin.is_empty() { order.capacity } else { old.capacity };
    // The plugin is always called, since its parameters may have changed, or its work been lost.
    let operation = Some(Operation::Expand(spec.size));
    let spec = HostSpec { pool: was.pool.clone(), size: was.size, ..spec };
    Ok(DynamicVolume { spec, capacity, operation, ..old.clone() })
}

impl Server {
    /// Makes, registers or changes a host volume, and returns once its node has it.
    pub(crate) async fn put_host_volume(
        &self,
        order: HostVolumeOrder,
    ) -> Result<Arc<DynamicVolume>, Error> {
        order.spec.check().map_err(Error::invalid)?;
        if order.spec.plugin.is_empty() && order.id.is_none() && order.node.is_none() {
            return Err(Error::invalid("`node_id` is required to register a volume"));
        } else if order.spec.plugin.is_empty() && !order.path.starts_with('/') {
            return Err(Error::invalid("`host_path` must be an absolute path"));
        }
        let new_id = || (self.platform().new_id() as HostVolumeId).to_string().into();
        let key = VolumeKey::new(order.namespace.clone(), order.id.clone().unwrap_or_else(new_id));
        let (turn, state) = self.begin_order(&key).await?;
        let before = state.host_volume(&key).cloned();
        let row = match (&before, &order.id) {
            (Some(old), _) => changed_row(old, order)?,
            (None, Some(_)) => return Err(Error::not_found("volume")),
            (None, None) => self.new_host_row(state.clone(), key.clone(), order).await?,
        };
        drop(state);
        self.put_host_row(row).await?;
        let outcome = self.finish_host_operation(&turn, Try::First).await;
        let after = self.state().host_volume(&key).cloned();
        if let (Err(error), Some(old), Some(new)) = (&outcome, before, &after)
            && is_refusal(error)
        {
            self.put_host_row(DynamicVolume { spec: old.spec.clone(), ..(**new).clone() }).await?;
        }
        outcome.map_err(still_open)?;
        after.ok_or_else(|| Error::not_found("volume"))
    }

    async fn new_host_row(
        &self,
        state: Arc<State>,
        key: VolumeKey,
        order: HostVolumeOrder,
    ) -> Result<DynamicVolume, Error> {
        // Its constraints are a user's, and may take long on many nodes.
        let choice = async move { (choose_node(&state, &order), order) };
        let chosen = self.lanes.large_jobs.run(key.namespace.as_str(), choice).await;
        let (node, order) = chosen.map_err(Error::interrupted)?;
        let (node, now) = (node?, self.platform().now());
        Ok(DynamicVolume {
            key,
            spec: HostSpec { pool: node.info.pool.clone(), ..order.spec },
            node: node.info.id,
            path: order.path,
            capacity: order.capacity,
            operation: Some(Operation::Create),
            errors: StepErrors::new(),
            create_index: 0,
            modify_index: 0,
            create_time: now,
            modify_time: now,
        })
    }

    async fn put_host_row(&self, row: DynamicVolume) -> Result<(), Error> {
        self.edit_storage(StorageEdit::PutHost(Box::new(row))).await
    }

    /// Has a volume's node delete it. With `force`, a node that is down is not waited for, and
    /// keeps the data.
    pub(crate) async fn delete_host_volume(
        &self,
        key: VolumeKey,
        force: bool,
    ) -> Result<(), Error> {
        let (turn, state) = self.begin_order(&key).await?;
        let old = state.host_volume(&key).cloned().ok_or_else(|| Error::not_found("volume"))?;
        let is_up = state.node(old.node).is_some_and(|node| node.status == NodeStatus::Ready);
        drop(state);
        if !is_up && !force {
            let node = old.node.short();
            return Err(Error::invalid(format!(
                "node {node} is down; `volume delete -type=host -force` forgets the volume, and \
                 leaves its data there"
            )));
        } else if is_up {
            let operation = Some(Operation::Delete);
            self.put_host_row(DynamicVolume { operation, ..(*old).clone() }).await?;
            return self
                .finish_host_operation(&turn, Try::after(old.operation))
                .await
                .map_err(still_open);
        }
        self.edit_storage(StorageEdit::RemoveHost(key)).await
    }

    pub(crate) async fn delete_sticky_claim(
        &self,
        namespace: Namespace,
        id: ClaimId,
    ) -> Result<(), Error> {
        self.edit_storage(StorageEdit::DeleteStickyClaim { namespace, id }).await
    }

    /// Tries the operation that the volume's row names.
    pub(super) async fn finish_host_operation(&self, turn: &Turn, which: Try) -> Result<(), Error> {
        let key = turn.key().clone();
        let Some(row) = self.state().host_volume(&key).cloned() else { return Ok(()) };
        let Some(operation) = row.operation else { return Ok(()) };
        let (mut row, step) = ((*row).clone(), VolumeStep::from(operation));
        let (node, mut spec, path) = (row.node, row.spec.clone(), row.path.clone());
        if let Operation::Expand(size) = operation {
            spec.size = size;
        }
        let outcome = match operation {
            Operation::Delete => self
                .ask_node(node, RemoveHostVolume { node, key: key.clone() })
                .await
                .map(|()| None),
            Operation::Create | Operation::Expand(_) => {
                let request = MakeHostVolume { node, key: key.clone(), spec: spec.clone(), path };
                self.ask_node(node, request).await.map(Some)
            }
        };
        let error = match outcome {
            Ok(None) => return self.edit_storage(StorageEdit::RemoveHost(key)).await,
            Ok(Some(MadeHostVolume { path, bytes })) => {
                row.errors.remove(&step);
                let capacity = if spec.plugin.is_empty() { row.capacity } else { bytes };
                let done = DynamicVolume { spec, path, capacity, operation: None, ..row };
                return self.put_host_row(done).await;
            }
            Err(error) if operation == Operation::Delete => which.judge(error),
            Err(error) => error,
        };
        // The node has undone a first creation that its plugin refused.
        if is_refusal(&error) && operation == Operation::Create {
            self.edit_storage(StorageEdit::RemoveHost(key)).await?;
        } else if self.note_error(&mut row.errors, step, &error) | is_refusal(&error) {
            row.operation.take_if(|_| is_refusal(&error));
            self.put_host_row(row).await?;
        }
        Err(error)
    }
}
