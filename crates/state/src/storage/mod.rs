//! CSI volumes and dynamic host volumes, with the claims on them.
//!
//! No command makes or ends a claim: an allocation has its claims for as long as it holds its other
//! resources. What takes time at a plugin is journalled in rows that say which step is next.

mod adoption;
mod attachments;
mod fit;
pub(crate) mod invariants;
mod read;
mod sticky;
mod volumes;

use serde::{Deserialize, Serialize};
use waggon_model::storage::{CsiVolume, DynamicVolume, NodeMount, VolumeKey};
use waggon_model::{ClaimId, Namespace, NodeId};

pub use self::attachments::{AttachmentEvent, AttachmentStep, Obstacle};
pub use self::fit::Claimant;
use crate::Refusal;
use crate::txn::Txn;

/// A change to volumes. The state sets a row's indexes and times.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StorageEdit {
    /// The row's `modify_index` is that of the row which it replaces, or zero if it is new.
    PutCsi(Box<CsiVolume>),
    /// With `force`, the volume's attachments are forgotten too.
    RemoveCsi {
        key: VolumeKey,
        force: bool,
    },
    /// The row's `modify_index` is that of the row which it replaces, or zero if it is new.
    PutHost(Box<DynamicVolume>),
    RemoveHost(VolumeKey),
    /// `created` is the attachment's `create_index`, so that news of one never reaches the next.
    Attachment {
        volume: VolumeKey,
        node: NodeId,
        created: u64,
        event: AttachmentEvent,
    },
    /// All that a node has mounted, at its first registration after a restore.
    Adopt {
        node: NodeId,
        mounts: Vec<NodeMount>,
    },
    DeleteStickyClaim {
        namespace: Namespace,
        id: ClaimId,
    },
}

impl Txn<'_> {
    pub(crate) fn edit_storage(&mut self, edit: StorageEdit) -> Result<(), Refusal> {
        match edit {
            StorageEdit::PutCsi(volume) => self.put_csi_volume(*volume),
            StorageEdit::RemoveCsi { key, force } => self.remove_csi_volume(&key, force),
            StorageEdit::PutHost(volume) => self.put_host_volume(*volume),
            StorageEdit::RemoveHost(key) => self.remove_host_volume(&key),
            StorageEdit::Attachment { volume, node, created, event } => {
                self.advance_attachment(&volume, node, created, event)
            }
            StorageEdit::Adopt { node, mounts } => self.adopt_mounts(node, mounts),
            StorageEdit::DeleteStickyClaim { namespace, id } => {
                self.delete_sticky_claim(&namespace, id)
            }
        }
    }
}
