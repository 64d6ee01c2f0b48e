//! Serves dynamic host volumes, and the sticky claims on them.

use std::sync::Arc;

use waggon_model::job::VolumeType;
use waggon_model::storage::{DynamicVolume, MKDIR_PLUGIN, Operation, VolumeKey};
use waggon_model::{ALL_POOLS, Namespace};
use waggon_protocol::views::{
    ClaimView, HostDefinition, HostState, HostStatus, HostVolumeStub, HostVolumeView, NodeStub,
    NodeVolume,
};
use waggon_protocol::volumes::*;
use waggon_protocol::{Allowed, Capability, Error, Grants, Page, Router};
use waggon_state::{State, Table};

use super::{readable, written};
use crate::Server;
use crate::server::listing::{Listing, Rows, walk_of};
use crate::server::reads::ReadRoutes;
use crate::storage::HostVolumeOrder;
use crate::store::Subject;

/// Roughly the JSON of a volume's stub, or of a claim.
const ROW_BYTES: usize = 500;

pub(super) fn route(router: &mut Router<Server>) {
    router.rows(|_| Subject::Storage, list);
    router.scan(
        |_| Subject::Storage,
        |state, request: &GetHostVolume, grants| {
            let volume = state.host_volume(&request.0).ok_or_else(|| Error::not_found("volume"))?;
            Ok(view(state, grants, volume))
        },
    );
    router.on(create);
    router.on(register);
    router.on(|server: Arc<Server>, request: Allowed<DeleteHostVolume>| async move {
        server.delete_host_volume(request.volume.clone(), request.force).await?;
        Ok(written(&server))
    });
    router.rows(|_| Subject::Table(Table::Volumes), list_claims);
    router.on(|server: Arc<Server>, request: Allowed<DeleteStickyClaim>| async move {
        server.delete_sticky_claim(request.namespace.clone(), request.id).await?;
        Ok(written(&server))
    });
}

fn status(state: &State, volume: &DynamicVolume) -> HostStatus {
    let (word, state_description) = match (volume.operation, state.host_volume_trouble(volume)) {
        (Some(Operation::Create), _) => (HostState::Pending, "it is being created".into()),
        (Some(Operation::Delete), _) => (HostState::Unavailable, "it is being deleted".into()),
        (_, Some(trouble)) => (HostState::Unavailable, trouble),
        (_, None) => (HostState::Ready, String::new()),
    };
    HostStatus {
        state: word,
        state_description,
        create_index: volume.create_index,
        modify_index: volume.modify_index,
        create_time: volume.create_time,
        modify_time: volume.modify_time,
    }
}

fn stub(state: &State, volume: &DynamicVolume) -> HostVolumeStub {
    HostVolumeStub {
        id: volume.key.id.clone(),
        name: volume.spec.name.clone(),
        namespace: volume.key.namespace.clone(),
        plugin: volume.spec.plugin.clone(),
        node: volume.node,
        node_pool: volume.spec.pool.clone(),
        capacity_bytes: volume.capacity,
        status: status(state, volume),
    }
}

pub(crate) fn view(state: &State, grants: &Grants, volume: &DynamicVolume) -> HostVolumeView {
    let holders = state.claimants(VolumeType::Host, &volume.key).map(|(alloc, _)| alloc);
    HostVolumeView {
        definition: HostDefinition::of(volume),
        status: status(state, volume),
        allocations: readable(state, grants, holders),
    }
}

/// Adds to a node's host volumes the dynamic ones that the caller may read.
pub(crate) fn add_dynamic_volumes(state: &State, grants: &Grants, node: &mut NodeStub) {
    for volume in state.host_volumes_on(node.id).filter(|volume| volume.is_usable()) {
        if grants.allows(&volume.key.namespace, Capability::HostVolumeRead) {
            let (path, id) = (volume.path.clone(), volume.key.id.clone());
            let shown = NodeVolume { path, read_only: false, id };
            node.host_volumes.entry(volume.spec.name.clone()).or_insert(shown);
        }
    }
}

fn list<'a>(
    state: &'a State,
    ListHostVolumes(choice): &'a ListHostVolumes,
    grants: &'a Grants,
    page: &'a Page,
) -> Result<Listing<'a, Vec<HostVolumeStub>>, Error> {
    let only = choice.scope.only().map(|namespace| (namespace, &*choice.prefix));
    let nodes = choice.node.clone().unwrap_or_default().range();
    let is_any_pool = choice.pool.is_empty() || choice.pool == ALL_POOLS;
    let rows = Rows::new(state.walk_host_volumes(only, &walk_of(page)?), |_| ROW_BYTES);
    let rows = rows.only(move |volume| {
        volume.key.id.starts_with(&choice.prefix)
            && volume.spec.plugin.starts_with(&*choice.plugin)
            && nodes.contains(&volume.node)
            && (is_any_pool || volume.spec.pool == choice.pool)
            && grants.allows(&volume.key.namespace, Capability::HostVolumeRead)
    });
    let rows = rows.paged(
        |volume| &volume.key,
        |volume, fields| {
            fields.take(&HostDefinition::of(volume));
            fields.take(&status(state, volume));
        },
    );
    Ok(rows.shown_as(|volume| Some(stub(state, volume))))
}

fn list_claims<'a>(
    state: &'a State,
    request: &'a ListStickyClaims,
    grants: &'a Grants,
    page: &'a Page,
) -> Result<Listing<'a, Vec<ClaimView>>, Error> {
    let ids = request.prefix.range();
    let rows =
        Rows::new(state.walk_sticky_claims(&walk_of(page)?), |_| ROW_BYTES).only(move |claim| {
            let key = &claim.key;
            ids.contains(&claim.id)
                && request.job.as_ref().is_none_or(|job| *job == key.job.id)
                && request.group.as_ref().is_none_or(|group| *group == key.group)
                && request.volume_name.as_ref().is_none_or(|name| *name == key.name)
                && request.scope.shows(grants, Capability::HostVolumeRead, &key.job.namespace)
        });
    let rows = rows.paged(|claim| &claim.key, |claim, fields| fields.take(&ClaimView::of(claim)));
    Ok(rows.shown_as(|claim| Some(ClaimView::of(claim))))
}

fn order(namespace: &Namespace, asked: &HostDefinition) -> HostVolumeOrder {
    HostVolumeOrder {
        namespace: namespace.clone(),
        id: Some(asked.id.clone()).filter(|id| !id.is_empty()),
        node: asked.node,
        spec: asked.spec(),
        path: asked.host_path.clone(),
        capacity: asked.capacity_bytes,
    }
}

async fn put(
    server: &Arc<Server>,
    grants: &Grants,
    order: HostVolumeOrder,
    warnings: &str,
) -> Result<HostVolumeWritten, Error> {
    let volume = server.put_host_volume(order).await?;
    let (volume, index) = (view(&server.state(), grants, &volume), written(server).index);
    Ok(HostVolumeWritten { volume, warnings: warnings.to_owned(), index })
}

/// The order always names a plugin and never a path, which only a caller who may register chooses.
async fn create(
    server: Arc<Server>,
    request: Allowed<CreateHostVolume>,
) -> Result<HostVolumeWritten, Error> {
    let (state, mut order) = (server.state(), order(&request.namespace, &request.volume));
    let old =
        state.host_volume(&VolumeKey::new(order.namespace.clone(), request.volume.id.clone()));
    if old.is_some_and(|old| old.spec.plugin.is_empty()) {
        return Err(Error::invalid("the volume was registered; change it with `volume register`"));
    }
    // A volume that is read and written back has both.
    let is_own_path = order.path.is_empty() || old.is_some_and(|old| old.path == order.path);
    if !is_own_path || (old.is_none() && order.capacity > 0) {
        let key = if is_own_path { "capacity" } else { "host_path" };
        return Err(Error::invalid(format!(
            "`{key}` describes a volume that exists; use `volume register`, or remove the key"
        )));
    }
    (order.path, order.capacity) = Default::default();
    if order.spec.plugin.is_empty() {
        order.spec.plugin = old.map_or(MKDIR_PLUGIN.into(), |old| old.spec.plugin.clone());
    }
    put(&server, &request.grants, order, "").await
}

async fn register(
    server: Arc<Server>,
    request: Allowed<RegisterHostVolume>,
) -> Result<HostVolumeWritten, Error> {
    let mut order = order(&request.namespace, &request.volume);
    let warning = match std::mem::take(&mut order.spec.plugin).is_empty() {
        true => "",
        false => "`plugin_id` has no effect: no plugin grows or deletes a path that is registered",
    };
    put(&server, &request.grants, order, warning).await
}
