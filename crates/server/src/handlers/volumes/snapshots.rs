//! Serves what only a plugin keeps a record of: its snapshots, and the volumes that it lists.

use std::sync::Arc;

use smol_str::SmolStr;
use waggon_model::storage::{VolumeKey, VolumeSecrets};
use waggon_protocol::storage_link::{ControllerCall, ControllerReply, ExternalSnapshot};
use waggon_protocol::views::{PluginSecrets, SnapshotView};
use waggon_protocol::volumes::*;
use waggon_protocol::{Allowed, Capability, Error, Grants, Router};

use super::exposed;
use super::tenants::{check_not_foreign, check_plugins_readable, has_foreign_volumes, is_foreign};
use crate::Server;
use crate::server::guard::denied;

/// The search for a snapshot's source ends after this many pages, since a plugin's may never end.
const MOST_PAGES: usize = 200;
/// Cloud plugins give at most this many snapshots at once.
const PAGE_SIZE: u32 = 500;

pub(super) fn route(router: &mut Router<Server>) {
    router.on(list_volumes);
    router.on(list_snapshots);
    router.on(create);
    router.on(|server: Arc<Server>, request: Allowed<DeleteVolumeSnapshot>| async move {
        check_plugins_readable(&request.grants)?;
        let secrets = only(&request.secrets);
        check_owner(&server, &request.grants, &request.plugin, &request.id, &secrets).await?;
        let call = ControllerCall::DeleteSnapshot { id: request.id.clone(), secrets };
        server.call_controller(&request.plugin, call).await.map(drop)
    });
}

fn only(secrets: &PluginSecrets) -> VolumeSecrets {
    VolumeSecrets { secrets: exposed(secrets), mount_flags: Vec::new() }
}

fn other_answer() -> Error {
    Error::internal("the controller's node gave the answer to another call")
}

async fn list_volumes(
    server: Arc<Server>,
    request: Allowed<ListExternalVolumes>,
) -> Result<ExternalVolumes, Error> {
    check_plugins_readable(&request.grants)?;
    let PluginPage { plugin, per_page, next_token, .. } = request.request.0;
    let call = ControllerCall::ListVolumes { per_page, next_token };
    let ControllerReply::Volumes { mut volumes, next_token } =
        server.call_controller(&plugin, call).await?
    else {
        return Err(other_answer());
    };
    let state = server.state();
    volumes.retain(|volume| {
        let id = (&*plugin, &*volume.provisioned.external_id);
        !is_foreign(&state, &request.grants, Capability::CsiListVolume, id)
    });
    Ok(ExternalVolumes { volumes: volumes.into_iter().map(Into::into).collect(), next_token })
}

async fn page(
    server: &Arc<Server>,
    plugin: &SmolStr,
    (per_page, next_token): (u32, String),
    secrets: VolumeSecrets,
) -> Result<(Vec<ExternalSnapshot>, String), Error> {
    let call = ControllerCall::ListSnapshots { per_page, next_token, secrets };
    match server.call_controller(plugin, call).await? {
        ControllerReply::Snapshots { snapshots, next_token } => Ok((snapshots, next_token)),
        _ => Err(other_answer()),
    }
}

async fn list_snapshots(
    server: Arc<Server>,
    request: Allowed<ListVolumeSnapshots>,
) -> Result<Snapshots, Error> {
    check_plugins_readable(&request.grants)?;
    let PluginPage { plugin, per_page, next_token, .. } = request.page.clone();
    let (mut all, next_token) =
        page(&server, &plugin, (per_page, next_token), only(&request.secrets)).await?;
    let (state, capability) = (server.state(), Capability::CsiListVolume);
    all.retain(|it| !is_foreign(&state, &request.grants, capability, (&plugin, &it.source)));
    let snapshots = all.into_iter().map(|snapshot| SnapshotView::of(&plugin, snapshot)).collect();
    Ok(Snapshots { snapshots, next_token })
}

async fn create(
    server: Arc<Server>,
    request: Allowed<CreateVolumeSnapshots>,
) -> Result<Snapshots, Error> {
    check_plugins_readable(&request.grants)?;
    let (state, mut snapshots) = (server.state(), Vec::new());
    for asked in &request.snapshots {
        let key = VolumeKey::new(request.namespace.clone(), asked.source.clone());
        let plugin = &state.csi_volume(&key).ok_or_else(|| Error::not_found("volume"))?.spec.plugin;
        if !asked.plugin.is_empty() && asked.plugin != *plugin {
            return Err(Error::invalid(format!("the volume {key} is of the plugin {plugin:?}")));
        }
        let (name, parameters) = (asked.name.clone(), asked.parameters.clone());
        let made = server.snapshot_volume(key, name, parameters, exposed(&asked.secrets)).await?;
        // A plugin may answer with an earlier snapshot that has this name.
        check_not_foreign(&state, &request.grants, "the snapshot's name", (plugin, &made.source))?;
        let (name, source) = (asked.name.clone(), asked.source.clone());
        snapshots.push(SnapshotView { name, source, ..SnapshotView::of(plugin, made) });
    }
    Ok(Snapshots { snapshots, next_token: String::new() })
}

/// Refuses a snapshot of a volume that the caller may not write. Only the plugin knows a snapshot's
/// source, so one that cannot list its snapshots leaves that open.
pub(super) async fn check_owner(
    server: &Arc<Server>,
    grants: &Grants,
    plugin: &SmolStr,
    id: &str,
    secrets: &VolumeSecrets,
) -> Result<(), Error> {
    let state = server.state();
    let mut controllers =
        state.plugin_nodes(plugin).filter_map(|node| node.info.storage.controllers.get(plugin));
    let can_list = controllers.any(|it| it.service.capabilities.contains("LIST_SNAPSHOTS"));
    if id.is_empty() || !can_list || !has_foreign_volumes(&state, grants, plugin) {
        return Ok(());
    }
    let mut token = String::new();
    for _ in 0..MOST_PAGES {
        let (snapshots, next) = page(server, plugin, (PAGE_SIZE, token), secrets.clone()).await?;
        if let Some(found) = snapshots.iter().find(|snapshot| snapshot.id == id) {
            return check_not_foreign(&state, grants, "the snapshot", (plugin, &found.source));
        }
        if next.is_empty() {
            return Ok(());
        }
        token = next;
    }
    Err(denied(format!(
        "the snapshot is not in the first {MOST_PAGES} pages of the plugin's list, so only a token \
         that may write all of the plugin's volumes can name it"
    )))
}
