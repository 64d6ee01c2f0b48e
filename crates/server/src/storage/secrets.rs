//! Keeps a volume's secrets and mount flags out of the log and of snapshots.

use futures::FutureExt;
use waggon_model::Sealed;
use waggon_model::storage::{CsiVolume, VolumeKey, VolumeSecrets};
use waggon_protocol::storage_link::VolumeHandle;
use waggon_protocol::{Error, encoding};
use waggon_state::StorageEdit;

use crate::Server;

fn context(key: &VolumeKey) -> String {
    format!("volume {}@{}", key.id, key.namespace)
}

impl Server {
    pub(super) async fn seal_volume_secrets(
        &self,
        key: &VolumeKey,
        secrets: &VolumeSecrets,
    ) -> Result<Option<Sealed>, Error> {
        if *secrets == VolumeSecrets::default() {
            return Ok(None);
        }
        let text = encoding::to_vec(secrets).map_err(Error::internal)?;
        let root_key = self.active_root_key().await?;
        let sealed = root_key.seal(self.platform().random_bytes(), &context(key), text);
        sealed.map(Some).ok_or_else(|| Error::internal(format!("cannot seal volume {key}")))
    }

    pub(crate) async fn open_volume_secrets(
        &self,
        volume: &CsiVolume,
    ) -> Result<VolumeSecrets, Error> {
        let Some(sealed) = &volume.secrets else { return Ok(VolumeSecrets::default()) };
        let text = self.root_key(sealed.root_key).await?.open(&context(&volume.spec.key), sealed);
        text.and_then(|text| encoding::from_slice(&text).ok()).ok_or_else(|| {
            let (key, root_key) = (&volume.spec.key, sealed.root_key);
            Error::internal(format!(
                "the secrets of volume {key} do not open with root key {root_key}"
            ))
        })
    }

    /// Gives all that a plugin is told about a volume.
    pub(crate) async fn volume_handle(&self, volume: &CsiVolume) -> Result<VolumeHandle, Error> {
        let secrets = self.open_volume_secrets(volume).await?;
        Ok(VolumeHandle {
            spec: volume.spec.clone(),
            provisioned: volume.provisioned.clone(),
            secrets,
        })
    }

    /// Seals under the active root key the secrets that are under an older one. A volume whose
    /// plugin is busy is passed over, so that it holds up nothing else.
    pub(crate) async fn reseal_volumes(&self) -> Result<(), Error> {
        let state = self.state();
        let active = state.active_root_key().map(|key| key.id);
        let is_due =
            |it: &CsiVolume| it.secrets.as_ref().is_some_and(|it| Some(it.root_key) != active);
        for key in state.csi_volumes(None).filter(|it| is_due(it)).map(|it| &it.spec.key) {
            let Some(_turn) = self.volume_turns.take(key).now_or_never() else { continue };
            let Some(volume) = self.state().csi_volume(key).cloned() else { continue };
            let secrets = self.open_volume_secrets(&volume).await?;
            let secrets = self.seal_volume_secrets(key, &secrets).await?;
            let volume = Box::new(CsiVolume { secrets, ..(*volume).clone() });
            self.edit_storage(StorageEdit::PutCsi(volume)).await?;
        }
        Ok(())
    }
}
