//! What people and tools ask about CSI volumes, their plugins and snapshots, and host volumes.
//!
//! A request that names a CSI plugin also needs `plugin { policy = "read" }`. Its handler checks that.

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use waggon_model::storage::VolumeKey;
use waggon_model::{ClaimId, GroupName, IdPrefix, JobId, Namespace, NodeId};

use crate::Capability::{
    CsiListVolume, CsiReadVolume, CsiWriteVolume, HostVolumeCreate, HostVolumeDelete,
    HostVolumeRead, HostVolumeRegister,
};
use crate::Served::{Leader, Reader};
use crate::views::{
    ClaimView, CsiDefinition, CsiVolumeStub, CsiVolumeView, ExternalVolumeView, HostDefinition,
    HostVolumeStub, HostVolumeView, PluginSecrets, PluginStub, PluginView, SnapshotView,
};
use crate::{Need, Scope, Written, request};

/// Which volumes a listing shows. An empty or unset part leaves none out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeChoice {
    pub scope: Scope,
    #[serde(default)]
    pub prefix: String,
    #[serde(default)]
    pub plugin: SmolStr,
    /// The start of the ID of a node that has the volume.
    #[serde(default)]
    pub node: Option<IdPrefix>,
    #[serde(default)]
    pub pool: SmolStr,
}

impl VolumeChoice {
    /// Chooses every volume of these namespaces.
    pub fn all(scope: Scope) -> Self {
        let (prefix, plugin, pool) = Default::default();
        Self { scope, prefix, plugin, node: None, pool }
    }
}

/// Lists CSI volumes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListCsiVolumes(pub VolumeChoice);

request!(ListCsiVolumes -> Vec<CsiVolumeStub>, |it| Reader, Need::Listing(&it.0.scope, CsiListVolume));

/// Reads a CSI volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GetCsiVolume(pub VolumeKey);

request!(GetCsiVolume -> CsiVolumeView, |it| Reader, Need::Namespace(&it.0.namespace, CsiReadVolume));

waggon_model::words!(
    /// How a CSI volume comes to be known.
    CsiWrite {
        /// Its plugin makes it.
        Create = "create",
        /// It exists, and its plugin confirms that.
        Register = "register",
        /// It exists, and its plugin need not be running.
        Import = "import",
    }
);

/// Makes, registers or changes CSI volumes, one after another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PutCsiVolumes {
    /// The handler checks the permission for each volume that names another namespace.
    pub namespace: Namespace,
    #[serde(default)]
    pub how: CsiWrite,
    pub volumes: Vec<CsiDefinition>,
}

/// The CSI volumes that were written.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct CsiVolumesWritten {
    pub volumes: Vec<CsiVolumeView>,
    pub index: u64,
}

request!(PutCsiVolumes -> CsiVolumesWritten, |it| Leader, Need::Namespace(&it.namespace, CsiWriteVolume));

/// Forgets a CSI volume, and leaves its data.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeregisterCsiVolume {
    pub volume: VolumeKey,
    pub force: bool,
}

request!(DeregisterCsiVolume -> Written, |it| Leader, Need::Namespace(&it.volume.namespace, CsiWriteVolume));

/// Has a CSI volume's plugin destroy it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeleteCsiVolume {
    pub volume: VolumeKey,
    /// The plugin gets these as well as the volume's own.
    pub secrets: PluginSecrets,
}

request!(DeleteCsiVolume -> Written, |it| Leader, Need::Namespace(&it.volume.namespace, CsiWriteVolume));

/// Takes a CSI volume from a node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DetachCsiVolume {
    pub volume: VolumeKey,
    pub node: NodeId,
    /// The attachment is forgotten, whatever the node and the controller say.
    pub force: bool,
}

request!(DetachCsiVolume -> Written, |it| Leader, Need::Namespace(&it.volume.namespace, CsiWriteVolume));

/// One page of what a plugin lists.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PluginPage {
    /// The caller's permission is checked in this namespace.
    pub namespace: Namespace,
    pub plugin: SmolStr,
    #[serde(default)]
    pub per_page: u32,
    #[serde(default)]
    pub next_token: String,
}

/// Lists the volumes that a plugin has, registered or not.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListExternalVolumes(pub PluginPage);

/// A page of a plugin's volumes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ExternalVolumes {
    pub volumes: Vec<ExternalVolumeView>,
    pub next_token: String,
}

request!(ListExternalVolumes -> ExternalVolumes, |it| Leader, Need::Namespace(&it.0.namespace, CsiListVolume));

/// Lists a plugin's snapshots.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListVolumeSnapshots {
    pub page: PluginPage,
    pub secrets: PluginSecrets,
}

/// A page of snapshots, or those that were just made.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Snapshots {
    pub snapshots: Vec<SnapshotView>,
    pub next_token: String,
}

request!(ListVolumeSnapshots -> Snapshots, |it| Leader, Need::Namespace(&it.page.namespace, CsiListVolume));

/// Makes snapshots of volumes of one namespace.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CreateVolumeSnapshots {
    pub namespace: Namespace,
    pub snapshots: Vec<SnapshotView>,
}

request!(CreateVolumeSnapshots -> Snapshots, |it| Leader, Need::Namespace(&it.namespace, CsiWriteVolume));

/// Has a plugin destroy a snapshot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeleteVolumeSnapshot {
    pub namespace: Namespace,
    pub plugin: SmolStr,
    pub id: String,
    pub secrets: PluginSecrets,
}

request!(DeleteVolumeSnapshot -> (), |it| Leader, Need::Namespace(&it.namespace, CsiWriteVolume));

/// Lists CSI plugins.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListPlugins {
    pub prefix: String,
}

request!(ListPlugins -> Vec<PluginStub>, |_| Reader, Need::ListPlugins);

/// Reads a CSI plugin by its ID.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GetPlugin(pub SmolStr);

request!(GetPlugin -> PluginView, |_| Reader, Need::ReadPlugins);

/// Lists dynamic host volumes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListHostVolumes(pub VolumeChoice);

request!(ListHostVolumes -> Vec<HostVolumeStub>, |it| Reader, Need::Listing(&it.0.scope, HostVolumeRead));

/// Reads a dynamic host volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GetHostVolume(pub VolumeKey);

request!(GetHostVolume -> HostVolumeView, |it| Reader, Need::Namespace(&it.0.namespace, HostVolumeRead));

/// Has a plugin make or change a host volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CreateHostVolume {
    pub namespace: Namespace,
    pub volume: HostDefinition,
}

/// The host volume that was written.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct HostVolumeWritten {
    pub volume: HostVolumeView,
    pub warnings: String,
    pub index: u64,
}

request!(CreateHostVolume -> HostVolumeWritten, |it| Leader, Need::Namespace(&it.namespace, HostVolumeCreate));

/// Makes a host volume of a path that exists. That can be any path of the node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RegisterHostVolume {
    pub namespace: Namespace,
    pub volume: HostDefinition,
}

request!(RegisterHostVolume -> HostVolumeWritten, |it| Leader, Need::Namespace(&it.namespace, HostVolumeRegister));

/// Deletes a host volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeleteHostVolume {
    pub volume: VolumeKey,
    /// The volume is forgotten even if its node cannot delete it.
    pub force: bool,
}

request!(DeleteHostVolume -> Written, |it| Leader, Need::Namespace(&it.volume.namespace, HostVolumeDelete));

/// Lists the sticky claims on host volumes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListStickyClaims {
    pub scope: Scope,
    #[serde(default)]
    pub prefix: IdPrefix,
    pub job: Option<JobId>,
    pub group: Option<GroupName>,
    pub volume_name: Option<SmolStr>,
}

request!(ListStickyClaims -> Vec<ClaimView>, |it| Reader, Need::Listing(&it.scope, HostVolumeRead));

/// Lets the next allocation of a place have another host volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeleteStickyClaim {
    pub namespace: Namespace,
    pub id: ClaimId,
}

request!(DeleteStickyClaim -> Written, |it| Leader, Need::Namespace(&it.namespace, HostVolumeDelete));
