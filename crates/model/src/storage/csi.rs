//! A CSI volume: what its operator asked for, and what its plugin made of that.

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::{
    BadVolume, Operation, Parameters, SizeRange, StepErrors, VolumeCapability, VolumeKey,
    check_name, check_size, check_weight, refuse,
};
use crate::job::{AccessMode, AttachmentMode};
use crate::{Sealed, Timestamp};

/// A place in a plugin's own terms, such as a zone or a rack.
pub type Topology = Parameters;

/// Where a new volume must be usable, and where it had best be.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopologyRequest {
    pub required: Vec<Topology>,
    pub preferred: Vec<Topology>,
}

/// All of a volume file that is not secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CsiSpec {
    pub key: VolumeKey,
    /// The plugin makes one volume for each name.
    pub name: SmolStr,
    pub plugin: SmolStr,
    pub capabilities: Vec<VolumeCapability>,
    pub fs_type: String,
    pub parameters: Parameters,
    pub size: SizeRange,
    pub topology: TopologyRequest,
    /// The plugin's ID of the snapshot to start from, or nothing.
    pub snapshot_id: String,
    /// The plugin's ID of the volume to copy, or nothing.
    pub clone_id: String,
}

/// The part of a volume file that only plugins see. Mount flags often hold passwords.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeSecrets {
    pub secrets: Parameters,
    pub mount_flags: Vec<String>,
}

impl std::fmt::Debug for VolumeSecrets {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("<redacted>")
    }
}

/// A volume as its plugin knows it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Provisioned {
    pub external_id: String,
    /// The plugin gets this back with each call.
    pub context: Parameters,
    /// The size in bytes, or zero if it is unknown.
    pub capacity: u64,
    /// The volume can be used in each of these places. With none, it can be used anywhere.
    pub topologies: Vec<Topology>,
}

/// A CSI volume as the servers store it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CsiVolume {
    pub spec: CsiSpec,
    /// This is empty until the volume has been created.
    pub provisioned: Provisioned,
    /// The [`VolumeSecrets`], if there are any.
    pub secrets: Option<Sealed>,
    /// Replies show that there are mount flags, and never what they are.
    pub has_mount_flags: bool,
    pub operation: Option<Operation>,
    /// The volume has grown, and its plugin wants each node that mounts it to grow it too.
    pub expands_on_nodes: bool,
    pub errors: StepErrors,
    pub create_index: u64,
    pub modify_index: u64,
    pub create_time: Timestamp,
    pub modify_time: Timestamp,
}

impl CsiSpec {
    /// Finds the first key that is missing or wrong.
    pub fn check(&self, secrets: &VolumeSecrets) -> Result<(), BadVolume> {
        check_name("id", &self.key.id)?;
        check_name("name", &self.name)?;
        check_name("plugin_id", &self.plugin)?;
        refuse("capability", self.capabilities.is_empty(), "is required")?;
        for capability in &self.capabilities {
            refuse("access_mode", capability.access == AccessMode::Unset, "is required")?;
            let is_unset = capability.attachment == AttachmentMode::Unset;
            refuse("attachment_mode", is_unset, "is required")?;
        }
        let has_both = !self.snapshot_id.is_empty() && !self.clone_id.is_empty();
        refuse("clone_id", has_both, "cannot be used with `snapshot_id`")?;
        check_size(self.size)?;
        check_weight(&(self, secrets))
    }
}

impl Provisioned {
    /// Refuses what is too large to store, and a volume that its plugin could not find again.
    pub fn check(&self) -> Result<(), BadVolume> {
        refuse("external_id", self.external_id.is_empty(), "is required")?;
        check_weight(self)
    }

    /// Tells whether a node in this place can use the volume.
    pub fn is_reachable_from(&self, node: &Topology) -> bool {
        // CSI's keys have no letter case, and a node may name its place more exactly than a volume.
        let has = |(key, value): (&String, &String)| {
            node.iter().any(|(own, place)| own.eq_ignore_ascii_case(key) && place == value)
        };
        self.topologies.is_empty() || self.topologies.iter().any(|place| place.iter().all(has))
    }
}

impl CsiVolume {
    /// Tells whether it exists in its plugin, and is not being deleted.
    pub fn is_usable(&self) -> bool {
        matches!(self.operation, None | Some(Operation::Expand(_)))
    }
}
