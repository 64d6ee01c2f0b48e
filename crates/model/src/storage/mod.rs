//! Volumes that are made while the cluster runs: CSI volumes and dynamic host volumes.
//!
//! An allocation has a [`Claim`] on each volume of its group from its placement to its end. A CSI
//! volume also has an [`Attachment`] to each node on which it may be mounted.

mod attachment;
mod claim;
mod csi;
mod host;
mod plugin;

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

pub use self::attachment::{Attachment, AttachmentPhase, NodeMount, VolumeUser};
pub use self::claim::{Claim, Source, StickyClaim, StickyKey, VolumeCapability, VolumeUse};
pub use self::csi::{CsiSpec, CsiVolume, Provisioned, Topology, TopologyRequest, VolumeSecrets};
pub use self::host::{
    DynamicVolume, HostSpec, MKDIR_PLUGIN, host_plugin_attribute, is_plugin_name,
};
pub use self::plugin::{ControllerService, NodeService, NodeStorage, PluginInstance};
use crate::schema::MAX_NAME;
use crate::{Namespace, Timestamp};

/// A node has this attribute if its release can run CSI plugins. The value is the version of CSI.
pub const CSI_ATTRIBUTE: &str = "plugins.csi.version";
/// A node has this attribute if its host volumes are to be forgotten when it is collected.
pub const GC_VOLUMES_ATTRIBUTE: &str = "waggon.gc_volumes_on_node_gc";

/// CSI allows each map 4 KiB, and a plugin may ask for more. Certificates are the largest values.
pub const MAX_VOLUME_BYTES: usize = 256 << 10;
/// A plugin's error is cut to this length before it is stored.
const MAX_ERROR_BYTES: usize = 2_000;

/// Text that a plugin takes or gives, by key.
pub type Parameters = BTreeMap<String, String>;

/// What identifies a volume in a region. A host volume's ID is a UUID.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct VolumeKey {
    pub namespace: Namespace,
    pub id: SmolStr,
}

impl VolumeKey {
    /// Pairs a volume's ID with its namespace, without checking it.
    pub fn new(namespace: Namespace, id: impl Into<SmolStr>) -> Self {
        Self { namespace, id: id.into() }
    }
}

impl fmt::Display for VolumeKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} in namespace {:?}", self.id, self.namespace)
    }
}

/// The size that is asked of a plugin, in bytes. Zero leaves a bound open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SizeRange {
    pub min: u64,
    pub max: u64,
}

/// What a volume's plugin has yet to do. It is stored before the plugin is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Create,
    /// The volume grows to this size. It stays usable meanwhile.
    Expand(SizeRange),
    Delete,
}

crate::words!(
    /// One step towards a plugin.
    VolumeStep {
        Create = "create",
        Expand = "expand",
        Delete = "delete",
        Attach = "attach",
        Mount = "mount",
        Unmount = "unmount",
        Detach = "detach",
    }
);

impl From<Operation> for VolumeStep {
    fn from(operation: Operation) -> Self {
        match operation {
            Operation::Create => Self::Create,
            Operation::Expand(_) => Self::Expand,
            Operation::Delete => Self::Delete,
        }
    }
}

/// The last failure of a step.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepError {
    pub message: SmolStr,
    /// When it first failed with this message.
    pub time: Timestamp,
}

impl StepError {
    /// Cuts a message to the length that is stored.
    pub fn shorten(message: &str) -> &str {
        &message[..message.floor_char_boundary(MAX_ERROR_BYTES)]
    }
}

/// The steps whose last try failed.
pub type StepErrors = BTreeMap<VolumeStep, StepError>;

/// Why the description of a volume is refused. `key` is the key of a volume file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{key}` {why}")]
pub struct BadVolume {
    pub key: &'static str,
    pub why: String,
}

fn refuse(key: &'static str, is_bad: bool, why: impl fmt::Display) -> Result<(), BadVolume> {
    if is_bad { Err(BadVolume { key, why: why.to_string() }) } else { Ok(()) }
}

fn check_name(key: &'static str, name: &str) -> Result<(), BadVolume> {
    refuse(key, name.is_empty(), "is required")?;
    refuse(key, name.len() > MAX_NAME, format_args!("has at most {MAX_NAME} bytes"))?;
    refuse(key, name.chars().any(char::is_control), "cannot hold a control character")
}

fn check_size(size: SizeRange) -> Result<(), BadVolume> {
    // CSI has signed sizes.
    let is_huge = |bytes| i64::try_from(bytes).is_err();
    refuse("capacity_min", is_huge(size.min), "must be less than 8 EiB")?;
    refuse("capacity_max", is_huge(size.max), "must be less than 8 EiB")?;
    refuse("capacity_max", size.max != 0 && size.max < size.min, "is less than `capacity_min`")
}

fn check_weight(value: &impl Serialize) -> Result<(), BadVolume> {
    let is_heavy = crate::weight::is_heavier_than(value, MAX_VOLUME_BYTES);
    let why = format_args!("and the volume's other keys have at most {MAX_VOLUME_BYTES} bytes");
    refuse("parameters", is_heavy, why)
}
