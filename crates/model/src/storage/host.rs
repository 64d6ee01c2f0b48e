//! A dynamic host volume: a directory or a device that a plugin makes on one node.

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::{
    BadVolume, Operation, Parameters, SizeRange, StepErrors, VolumeCapability, VolumeKey,
    check_name, check_size, check_weight, refuse,
};
use crate::job::{AccessMode, AttachmentMode, Constraint, Operator};
use crate::{NodeId, Timestamp};

/// The plugin that every node has.
pub const MKDIR_PLUGIN: &str = "mkdir";

/// Gives the attribute by which a node says that it has a plugin. The value is the plugin's version.
pub fn host_plugin_attribute(plugin: &str) -> SmolStr {
    smol_str::format_smolstr!("plugins.host_volume.{plugin}.version")
}

/// Tells whether a name can only be that of a file in the directory of plugins.
pub fn is_plugin_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !name.starts_with('.') && name.chars().all(is_plain)
}

/// What a volume file asks of a host volume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostSpec {
    /// Jobs ask for the volume by this name, which is unique on its node.
    pub name: SmolStr,
    /// This is empty for a path that was registered, which no plugin makes or deletes.
    pub plugin: SmolStr,
    pub pool: SmolStr,
    pub constraints: Vec<Constraint>,
    pub capabilities: Vec<VolumeCapability>,
    pub size: SizeRange,
    pub parameters: Parameters,
}

/// A dynamic host volume as the servers store it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DynamicVolume {
    pub key: VolumeKey,
    pub spec: HostSpec,
    pub node: NodeId,
    /// This is empty until the volume has been created, unless it was registered.
    pub path: String,
    /// The size in bytes, or zero if it is unknown.
    pub capacity: u64,
    pub operation: Option<Operation>,
    pub errors: StepErrors,
    pub create_index: u64,
    pub modify_index: u64,
    pub create_time: Timestamp,
    pub modify_time: Timestamp,
}

impl HostSpec {
    /// Finds the first key that is missing or wrong.
    pub fn check(&self) -> Result<(), BadVolume> {
        check_name("name", &self.name)?;
        let is_path = !self.plugin.is_empty() && !is_plugin_name(&self.plugin);
        refuse("plugin_id", is_path, "must be a file's name of letters, digits and -_.")?;
        for capability in &self.capabilities {
            refuse("access_mode", capability.access == AccessMode::Unset, "is required")?;
            refuse("access_mode", !capability.is_single_node(), "must be a single-node mode")?;
            let is_unset = capability.attachment == AttachmentMode::Unset;
            refuse("attachment_mode", is_unset, "is required")?;
        }
        let is_distinct = |constraint: &Constraint| {
            matches!(constraint.operator, Operator::DistinctHosts | Operator::DistinctProperty)
        };
        let why = "of a volume cannot be distinct_hosts or distinct_property";
        refuse("constraint", self.constraints.iter().any(is_distinct), why)?;
        check_size(self.size)?;
        check_weight(self)
    }

    /// Tells whether a group may use the volume in this way. With no `capability` block, a volume
    /// is a file system with `single-node-writer`.
    pub fn allows(&self, wanted: VolumeCapability) -> bool {
        let default = VolumeCapability {
            access: AccessMode::SingleNodeWriter,
            attachment: AttachmentMode::FileSystem,
        };
        let mut own =
            self.capabilities.iter().chain(self.capabilities.is_empty().then_some(&default));
        // A group that only reads asks less than any mode allows.
        own.any(|own| {
            own.attachment == wanted.attachment
                && (own.access == wanted.access || wanted.is_reader_only())
        })
    }
}

impl DynamicVolume {
    /// Tells whether it exists on its node, and is not being deleted.
    pub fn is_usable(&self) -> bool {
        matches!(self.operation, None | Some(Operation::Expand(_)))
    }
}
