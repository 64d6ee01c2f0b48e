//! Serves CSI volumes.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use smol_str::SmolStr;
use waggon_model::job::VolumeType;
use waggon_model::storage::{
    Attachment, CsiSpec, CsiVolume, Provisioned, VolumeSecrets, VolumeUse,
};
use waggon_model::weight::weight_of;
use waggon_model::{AllocId, Namespace};
use waggon_protocol::views::{
    AttachmentView, CapabilityView, CsiDefinition, CsiState, CsiStatus, CsiVolumeStub,
    CsiVolumeView, PluginCounts, REDACTED_FLAGS, TopologyView,
};
use waggon_protocol::volumes::*;
use waggon_protocol::{Allowed, Capability, Error, Grants, Page, Router};
use waggon_state::State;

use super::tenants::{check_not_foreign, check_plugins_readable};
use super::{exposed, plugins, readable, snapshots, written};
use crate::Server;
use crate::server::listing::{Listing, Rows, walk_of};
use crate::server::reads::ReadRoutes;
use crate::store::Subject;

/// Roughly the JSON of a volume's stub, without its topologies.
const STUB_BYTES: usize = 700;

pub(super) fn route(router: &mut Router<Server>) {
    router.rows(|_| Subject::Storage, list);
    router.scan(
        |_| Subject::Storage,
        |state, request: &GetCsiVolume, grants| {
            let volume = state.csi_volume(&request.0).ok_or_else(|| Error::not_found("volume"))?;
            Ok(view(state, grants, volume))
        },
    );
    router.on(put_all);
    router.on(|server: Arc<Server>, request: Allowed<DeregisterCsiVolume>| async move {
        server.deregister_csi_volume(request.volume.clone(), request.force).await?;
        Ok(written(&server))
    });
    router.on(|server: Arc<Server>, request: Allowed<DeleteCsiVolume>| async move {
        check_plugins_readable(&request.grants)?;
        let state = server.state();
        if let Some(volume) = state.csi_volume(&request.volume) {
            let id = (&*volume.spec.plugin, &*volume.provisioned.external_id);
            check_not_foreign(&state, &request.grants, "its external ID also", id)?;
        }
        server.delete_csi_volume(request.volume.clone(), exposed(&request.secrets)).await?;
        Ok(written(&server))
    });
    router.on(|server: Arc<Server>, request: Allowed<DetachCsiVolume>| async move {
        check_plugins_readable(&request.grants)?;
        server.detach_volume(request.volume.clone(), request.node, request.force).await?;
        Ok(written(&server))
    });
}

/// Gives the allocations that hold a volume, or may still have it mounted.
fn users(state: &State, volume: &CsiVolume) -> BTreeMap<AllocId, VolumeUse> {
    let key = &volume.spec.key;
    let attached = state.attachments_of(key).flat_map(|attachment| state.users_of(attachment));
    let holding = state.claimants(VolumeType::Csi, key).map(|(alloc, usage)| (alloc.id, usage));
    attached.map(|user| (user.alloc, user.usage)).chain(holding).collect()
}

fn status(
    volume: &CsiVolume,
    users: &BTreeMap<AllocId, VolumeUse>,
    plugin: PluginCounts,
) -> CsiStatus {
    let strongest = users.values().min_by_key(|usage| usage.read_only);
    CsiStatus {
        state: CsiState::of(volume),
        schedulable: volume.is_usable() && plugin.can_mount(),
        usage: strongest.map(|usage| CapabilityView::from(&usage.capability)).unwrap_or_default(),
        plugin,
        resource_exhausted: (),
        create_index: volume.create_index,
        modify_index: volume.modify_index,
        create_time: volume.create_time,
        modify_time: volume.modify_time,
    }
}

fn stub(state: &State, volume: &CsiVolume, plugin: PluginCounts) -> CsiVolumeStub {
    let users = users(state, volume);
    let current_readers = users.values().filter(|usage| usage.read_only).count();
    CsiVolumeStub {
        id: volume.spec.key.id.clone(),
        name: volume.spec.name.clone(),
        namespace: volume.spec.key.namespace.clone(),
        plugin: volume.spec.plugin.clone(),
        external_id: volume.provisioned.external_id.clone(),
        topologies: TopologyView::of_each(&volume.provisioned.topologies),
        current_readers,
        current_writers: users.len() - current_readers,
        status: status(volume, &users, plugin),
    }
}

pub(crate) fn view(state: &State, grants: &Grants, volume: &CsiVolume) -> CsiVolumeView {
    let (users, plugin) = (users(state, volume), plugins::stub(state, &volume.spec.plugin));
    let ids = |read_only| {
        users
            .iter()
            .filter(|user| user.1.read_only == read_only)
            .map(|user| (*user.0, ()))
            .collect()
    };
    let attachment = |it: &Arc<Attachment>| AttachmentView {
        node: it.node,
        node_name: state.node(it.node).map(|node| node.info.name.clone()).unwrap_or_default(),
        phase: it.phase.name().into(),
        errors: (it.errors.iter())
            .map(|(step, error)| (step.as_str().into(), error.message.clone()))
            .collect(),
    };
    CsiVolumeView {
        definition: CsiDefinition::of(volume),
        status: status(volume, &users, plugin.counts),
        provider_version: plugin.version,
        read_allocs: ids(true),
        write_allocs: ids(false),
        allocations: readable(state, grants, users.keys().filter_map(|id| state.alloc(*id))),
        attachments: state.attachments_of(&volume.spec.key).map(attachment).collect(),
    }
}

fn list<'a>(
    state: &'a State,
    ListCsiVolumes(choice): &'a ListCsiVolumes,
    grants: &'a Grants,
    page: &'a Page,
) -> Result<Listing<'a, Vec<CsiVolumeStub>>, Error> {
    if !choice.pool.is_empty() {
        return Err(Error::invalid("node_pool chooses only among host volumes"));
    }
    // Counting a plugin goes through its nodes, so each is counted once.
    let counted = Arc::new(Mutex::new(BTreeMap::<SmolStr, PluginCounts>::new()));
    let stub_of = move |volume: &CsiVolume| {
        let (plugin, mut counted) = (&volume.spec.plugin, counted.lock());
        let counts = counted.entry(plugin.clone());
        stub(state, volume, counts.or_insert_with(|| plugins::stub(state, plugin).counts).clone())
    };
    let (offered, nodes) = (stub_of.clone(), choice.node.as_ref().map(|prefix| prefix.range()));
    let only = choice.scope.only().map(|namespace| (namespace, &*choice.prefix));
    let volumes = state.walk_csi_volumes(only, &walk_of(page)?);
    let rows = Rows::new(volumes, |it| STUB_BYTES + weight_of(&it.provisioned.topologies));
    let rows = rows.only(move |volume| {
        let CsiSpec { key, plugin, .. } = &volume.spec;
        key.id.starts_with(&choice.prefix)
            && plugin.starts_with(&*choice.plugin)
            && grants.allows(&key.namespace, Capability::CsiListVolume)
            && (nodes.as_ref())
                .is_none_or(|ids| state.attachments_of(key).any(|it| ids.contains(&it.node)))
    });
    let rows = rows.paged(
        |volume| &volume.spec.key,
        move |volume, fields| {
            fields.take(&offered(volume));
            if fields.lacks_any()
                && grants.allows(&volume.spec.key.namespace, Capability::CsiReadVolume)
            {
                fields.take(&CsiDefinition::of(volume));
            }
        },
    );
    Ok(rows.shown_as(move |volume| Some(stub_of(volume))))
}

async fn put_all(
    server: Arc<Server>,
    request: Allowed<PutCsiVolumes>,
) -> Result<CsiVolumesWritten, Error> {
    let grants = &request.grants;
    let specs = Vec::from_iter(request.volumes.iter().map(|it| it.spec(&request.namespace)));
    let may_write = |namespace: &Namespace| grants.allows(namespace, Capability::CsiWriteVolume);
    if !specs.iter().all(|spec| may_write(&spec.key.namespace)) {
        return Err(Error::denied());
    }
    check_plugins_readable(grants)?;
    let mut volumes = Vec::new();
    for (spec, asked) in specs.into_iter().zip(&request.volumes) {
        let volume = put(&server, grants, request.how, spec, asked).await?;
        volumes.push(view(&server.state(), grants, &volume));
    }
    Ok(CsiVolumesWritten { volumes, index: written(&server).index })
}

async fn put(
    server: &Arc<Server>,
    grants: &Grants,
    how: CsiWrite,
    spec: CsiSpec,
    asked: &CsiDefinition,
) -> Result<Arc<CsiVolume>, Error> {
    let state = server.founded().await?;
    // What was stored for one plugin never goes to another.
    let old = state.csi_volume(&spec.key).filter(|old| old.spec.plugin == spec.plugin);
    let stored = match old {
        Some(old) => server.open_volume_secrets(old).await?,
        None => VolumeSecrets::default(),
    };
    let secrets = merged_secrets(asked, stored)?;
    let provisioned = merged_provision(asked, &spec, old.map(|old| &old.provisioned));
    if how == CsiWrite::Create {
        check_unchanged(&provisioned, old.map(|old| &old.provisioned))?;
        if old.is_none() {
            check_not_foreign(&state, grants, "`clone_id`", (&spec.plugin, &spec.clone_id))?;
            snapshots::check_owner(server, grants, &spec.plugin, &spec.snapshot_id, &secrets)
                .await?;
        }
        return server.create_csi_volume(spec, secrets).await;
    }
    if old.is_none_or(|old| old.provisioned.external_id != provisioned.external_id) {
        check_not_foreign(
            &state,
            grants,
            "`external_id`",
            (&spec.plugin, &provisioned.external_id),
        )?;
    }
    match how {
        CsiWrite::Import => server.import_csi_volume(spec, secrets, provisioned).await,
        _ => server.register_csi_volume(spec, secrets, provisioned).await,
    }
}

/// Replies hide secrets and mount flags, so a volume that is read and written back keeps its own.
fn merged_secrets(asked: &CsiDefinition, stored: VolumeSecrets) -> Result<VolumeSecrets, Error> {
    let flags = asked.mount_options.iter().flat_map(|options| &options.mount_flags);
    let flags = Vec::from_iter(flags.map(|flag| flag.expose().to_owned()));
    let mount_flags = match flags.iter().any(|flag| flag == REDACTED_FLAGS) {
        false => flags,
        true if flags.len() == 1 && !stored.mount_flags.is_empty() => stored.mount_flags,
        true => {
            return Err(Error::invalid(format!(
                "`mount_flags` has {REDACTED_FLAGS}, which replies show in place of a volume's \
                 flags; give the flags themselves"
            )));
        }
    };
    Ok(VolumeSecrets {
        secrets: asked.secrets.as_ref().map_or(stored.secrets, exposed),
        mount_flags,
    })
}

/// What a plugin said when it made a volume is in no file, so it stays unless the caller gives it.
fn merged_provision(
    asked: &CsiDefinition,
    spec: &CsiSpec,
    old: Option<&Provisioned>,
) -> Provisioned {
    let is_same = |old: &&Provisioned| ["", &old.external_id].contains(&&*asked.external_id);
    let mut merged = old.filter(is_same).cloned().unwrap_or_else(|| Provisioned {
        external_id: asked.external_id.clone(),
        topologies: spec.topology.required.clone(),
        ..Provisioned::default()
    });
    if !asked.context.is_empty() {
        merged.context = asked.context.clone();
    }
    if !asked.topologies.is_empty() {
        merged.topologies = TopologyView::places(&asked.topologies);
    }
    merged.capacity = merged.capacity.max(asked.capacity);
    merged
}

/// To ignore these keys would give an empty volume to someone who meant one that exists.
fn check_unchanged(asked: &Provisioned, old: Option<&Provisioned>) -> Result<(), Error> {
    let none = Provisioned::default();
    let old = old.unwrap_or(&none);
    let key = match (asked.external_id == old.external_id, asked.context == old.context) {
        (true, true) => return Ok(()),
        (false, _) => "external_id",
        (_, false) => "context",
    };
    Err(Error::invalid(format!(
        "`{key}` describes a volume that exists; use `volume register`, or remove the key"
    )))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn asked(json: Value) -> CsiDefinition {
        serde_json::from_value(json).unwrap()
    }

    #[test]
    fn what_a_reply_hides_is_kept_when_it_is_written_back() {
        let stored = VolumeSecrets {
            secrets: [("key".into(), "sesame".into())].into(),
            mount_flags: vec!["password=x".into()],
        };
        let read = json!({"Secrets": null, "MountOptions": {"MountFlags": [REDACTED_FLAGS]}});
        assert_eq!(merged_secrets(&asked(read.clone()), stored.clone()), Ok(stored.clone()));
        assert!(merged_secrets(&asked(read), VolumeSecrets::default()).is_err());
        let emptied = merged_secrets(&asked(json!({"Secrets": {}})), stored);
        assert_eq!(emptied, Ok(VolumeSecrets::default()));
    }

    #[test]
    fn what_the_plugin_said_stays_only_with_its_own_volume() {
        let old = Provisioned {
            external_id: "disk-1".into(),
            context: [("pool".into(), "a".into())].into(),
            capacity: 7,
            topologies: Vec::new(),
        };
        let merged = |json| {
            let asked = asked(json);
            merged_provision(&asked, &asked.spec(&Namespace::default()), Some(&old))
        };
        assert_eq!(merged(json!({})), old);
        assert_eq!(merged(json!({"ExternalID": "disk-1"})), old);
        let other = merged(json!({"ExternalID": "disk-2"}));
        assert!(other.context.is_empty() && other.capacity == 0);
        assert!(check_unchanged(&old, Some(&old)).is_ok());
        assert!(
            check_unchanged(&other, Some(&old)).is_err() && check_unchanged(&old, None).is_err()
        );
    }
}
