//! Keeps one namespace from another's CSI volumes.
//!
//! A plugin knows no namespaces, so whoever can name its ID of a volume could reach the data.
//! Promise: a caller names the ID of a registered volume only with the right to that volume.

use waggon_model::job::{Job, VolumeType};
use waggon_protocol::{Capability, Error, Grants, Need};
use waggon_state::State;

use crate::server::guard::denied;

pub(super) fn check_plugins_readable(grants: &Grants) -> Result<(), Error> {
    match Need::ReadPlugins.is_met_by(grants, None) {
        true => Ok(()),
        false => Err(denied("the token lacks `plugin { policy = \"read\" }`")),
    }
}

/// Refuses a job that runs a CSI plugin or mounts a CSI volume, if its submitter may not.
pub(crate) fn check_csi_use(grants: &Grants, job: &Job) -> Result<(), Error> {
    let require = |capability, what: &str| match grants.allows(&job.namespace, capability) {
        true => Ok(()),
        false => Err(denied(format!("the job {what}, which needs the capability {capability}"))),
    };
    for group in &job.groups {
        if group.tasks.iter().any(|task| task.csi_plugin.is_some()) {
            require(Capability::CsiRegisterPlugin, "runs a CSI plugin")?;
        }
        if group.volumes.values().any(|volume| volume.kind == VolumeType::Csi) {
            require(Capability::CsiMountVolume, "mounts a CSI volume")?;
            check_plugins_readable(grants)?;
        }
    }
    Ok(())
}

/// Tells whether a plugin's volume is registered in a namespace where the caller lacks a capability.
pub(super) fn is_foreign(
    state: &State,
    grants: &Grants,
    capability: Capability,
    (plugin, external_id): (&str, &str),
) -> bool {
    let mut registered = state.csi_volumes_known_as(plugin, external_id);
    !external_id.is_empty()
        && registered.any(|volume| !grants.allows(&volume.spec.key.namespace, capability))
}

/// Refuses a plugin's ID of a volume that the caller may not write. `key` is where it was given.
pub(super) fn check_not_foreign(
    state: &State,
    grants: &Grants,
    key: &str,
    id: (&str, &str),
) -> Result<(), Error> {
    match is_foreign(state, grants, Capability::CsiWriteVolume, id) {
        true => Err(denied(format!("{key} belongs to a volume of another namespace"))),
        false => Ok(()),
    }
}

/// Tells whether the plugin has any volume that the caller may not write.
pub(super) fn has_foreign_volumes(state: &State, grants: &Grants, plugin: &str) -> bool {
    let namespaces = state.namespaces().into_iter().map(|spec| &spec.name);
    let closed = namespaces.filter(|name| !grants.allows(name, Capability::CsiWriteVolume));
    closed.flat_map(|name| state.csi_volumes(Some(name))).any(|it| it.spec.plugin == plugin)
}
