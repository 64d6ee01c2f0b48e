//! Routes for CSI volumes, their plugins and snapshots, and dynamic host volumes.

use waggon_model::Namespace;
use waggon_model::Secret;
use waggon_model::job::VolumeType;
use waggon_model::storage::VolumeKey;
use waggon_protocol::explain::ExplainVolume;
use waggon_protocol::views::{CsiDefinition, HostDefinition, PluginSecrets, SnapshotView};
use waggon_protocol::volumes::*;
use waggon_protocol::{Call, Error, Options, Page, Payload, Request};

use crate::endpoints::*;
use crate::exchange::Exchange;
use crate::reply::Response;
use crate::table::Table;

pub(super) fn add(table: &mut Table) {
    table.handle(LIST_VOLUMES, list_volumes).is_listing = true;
    table.handle(LIST_PLUGINS, list_plugins).is_listing = true;
    table.json(GET_PLUGIN, |http| Ok(GetPlugin(http.path(0)?)));
    add_csi(table);
    add_host(table);
}

fn add_csi(table: &mut Table) {
    table.json(GET_CSI_VOLUME, |http| volume(http).map(GetCsiVolume));
    table.json(EXPLAIN_CSI_VOLUME, |http| volume(http).map(ExplainVolume));
    table.json(CREATE_CSI_VOLUME, |http| put_csi(http, CsiWrite::Create));
    table.json(REGISTER_CSI_VOLUME, |http| {
        put_csi(http, if http.flag("import")? { CsiWrite::Import } else { CsiWrite::Register })
    });
    table.json(DEREGISTER_CSI_VOLUME, |http| {
        Ok(DeregisterCsiVolume { volume: volume(http)?, force: http.flag("force")? })
    });
    table.json(DELETE_CSI_VOLUME, |http| {
        Ok(DeleteCsiVolume { volume: volume(http)?, secrets: secrets(http)? })
    });
    table.json(DETACH_CSI_VOLUME, |http| {
        let (node, force) = (http.required("node")?, http.flag("force")?);
        Ok(DetachCsiVolume { volume: volume(http)?, node, force })
    });
    table.json(LIST_EXTERNAL_VOLUMES, |http| plugin_page(http).map(ListExternalVolumes));
    table.json(LIST_VOLUME_SNAPSHOTS, |http| {
        Ok(ListVolumeSnapshots { page: plugin_page(http)?, secrets: secrets(http)? })
    });
    table.json(CREATE_VOLUME_SNAPSHOTS, |http| {
        let mut snapshots: Vec<SnapshotView> = http.required_member("Snapshots")?;
        let secrets = secrets(http)?;
        snapshots.iter_mut().for_each(|snapshot| snapshot.secrets.extend(secrets.clone()));
        Ok(CreateVolumeSnapshots { namespace: http.namespace(), snapshots })
    });
    table.json(DELETE_VOLUME_SNAPSHOT, |http| {
        let (plugin, id) = (http.required("plugin_id")?, http.required("snapshot_id")?);
        Ok(DeleteVolumeSnapshot {
            namespace: http.namespace(),
            plugin,
            id,
            secrets: secrets(http)?,
        })
    });
}

fn add_host(table: &mut Table) {
    table.json(GET_HOST_VOLUME, |http| volume(http).map(GetHostVolume));
    table.json(EXPLAIN_HOST_VOLUME, |http| volume(http).map(ExplainVolume));
    table.json(CREATE_HOST_VOLUME, |http| {
        let volume: HostDefinition = http.required_member("Volume")?;
        Ok(CreateHostVolume { namespace: own_namespace(http, &volume.namespace), volume })
    });
    table.json(REGISTER_HOST_VOLUME, |http| {
        let volume: HostDefinition = http.required_member("Volume")?;
        Ok(RegisterHostVolume { namespace: own_namespace(http, &volume.namespace), volume })
    });
    for endpoint in [DELETE_HOST_VOLUME, DELETE_HOST_VOLUME_ALIAS] {
        table.json(endpoint, |http| {
            Ok(DeleteHostVolume { volume: volume(http)?, force: http.flag("force")? })
        });
    }
    table.list(LIST_STICKY_CLAIMS, |http| {
        Ok(ListStickyClaims {
            scope: http.scope(),
            prefix: http.query("claim_id")?.map_or_else(|| http.id_prefix(), Ok)?,
            job: http.text("job_id").map(waggon_model::JobId::new),
            group: http.text("task_group").map(waggon_model::GroupName::new),
            volume_name: http.query("volume_name")?,
        })
    });
    table.json(DELETE_STICKY_CLAIM, |http| {
        Ok(DeleteStickyClaim { namespace: http.namespace(), id: http.path(0)? })
    });
}

fn volume(http: &Exchange) -> Result<VolumeKey, Error> {
    Ok(VolumeKey { namespace: http.namespace(), id: http.path(0)? })
}

/// The namespace in a body counts before that in the query.
fn own_namespace(http: &Exchange, written: &str) -> Namespace {
    if written.is_empty() { http.namespace() } else { Namespace::new(written) }
}

fn put_csi(http: &mut Exchange, how: CsiWrite) -> Result<PutCsiVolumes, Error> {
    let mut volumes: Vec<CsiDefinition> = http.required_member("Volumes")?;
    let id: String = http.path(0)?;
    for volume in &mut volumes {
        volume.namespace = own_namespace(http, &volume.namespace).as_str().into();
    }
    let named = volumes.iter().find(|volume| volume.id == id);
    let named = named.ok_or_else(|| Error::invalid("no volume has the ID that is in the path"))?;
    Ok(PutCsiVolumes { namespace: Namespace::new(&named.namespace), how, volumes })
}

fn plugin_page(http: &Exchange) -> Result<PluginPage, Error> {
    Ok(PluginPage {
        namespace: http.namespace(),
        plugin: http.required("plugin_id")?,
        per_page: http.query("per_page")?.unwrap_or(0),
        next_token: http.query("next_token")?.unwrap_or_default(),
    })
}

/// Reads the secrets for a plugin from their header, as `a=1,b=2`, or from a body's `Secrets`. Only
/// the body can carry a value with a comma.
fn secrets(http: &mut Exchange) -> Result<PluginSecrets, Error> {
    let mut secrets: PluginSecrets = http.member_or_default("Secrets")?;
    let unreadable = || Error::invalid("X-Nomad-CSI-Secrets must be pairs such as a=1,b=2");
    for header in http.parts.headers.get_all("x-nomad-csi-secrets") {
        let text = str::from_utf8(header.as_bytes()).map_err(|_| unreadable())?;
        for pair in text.split(',').filter(|pair| !pair.is_empty()) {
            let (key, value) = pair.split_once('=').ok_or_else(unreadable)?;
            secrets.insert(key.to_owned(), Secret::new(value));
        }
    }
    Ok(secrets)
}

/// With no `type`, a listing is empty, as in Nomad.
async fn list_volumes(http: Exchange) -> Result<Response, Error> {
    let choice = VolumeChoice {
        scope: http.scope(),
        prefix: http.prefix(),
        plugin: http.query("plugin_id")?.unwrap_or_default(),
        node: http.query("node_id")?,
        pool: http.query("node_pool")?.unwrap_or_default(),
    };
    match http.word("type")? {
        Some(VolumeType::Csi) => listing(http, ListCsiVolumes(choice)).await,
        Some(VolumeType::Host) => listing(http, ListHostVolumes(choice)).await,
        None => http.json(&[(); 0], None),
    }
}

async fn list_plugins(http: Exchange) -> Result<Response, Error> {
    let request = ListPlugins { prefix: http.prefix() };
    match http.word("type")? {
        Some(VolumeType::Csi) => listing(http, request).await,
        Some(VolumeType::Host) => Err(Error::invalid("only plugins of the type csi are listed")),
        None => http.json(&[(); 0], None),
    }
}

async fn listing<R: Request>(http: Exchange, request: R) -> Result<Response, Error> {
    let options =
        Options { page: Page { in_pieces: true, ..http.page()? }, ..http.options.clone() };
    let answer = http.service.call(Call::new(request, options)).await?;
    http.answer(Payload::to_json::<R::Reply>, answer).await
}
