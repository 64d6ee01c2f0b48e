//! An allocation's claim on a volume, and which claims may stand together.

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::VolumeKey;
use crate::job::{AccessMode, AttachmentMode, Volume, VolumeType};
use crate::{AllocId, ClaimId, GroupName, JobKey};

/// One way in which a volume can be used: a `capability` block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct VolumeCapability {
    pub access: AccessMode,
    pub attachment: AttachmentMode,
}

impl VolumeCapability {
    /// Tells whether a volume that is used in this way can be on one node only.
    pub fn is_single_node(self) -> bool {
        use AccessMode::*;
        !matches!(self.access, MultiNodeReaderOnly | MultiNodeSingleWriter | MultiNodeMultiWriter)
    }

    /// Tells whether the access mode allows no writer.
    pub fn is_reader_only(self) -> bool {
        matches!(self.access, AccessMode::SingleNodeReaderOnly | AccessMode::MultiNodeReaderOnly)
    }

    fn has_single_writer(self) -> bool {
        use AccessMode::*;
        matches!(self.access, SingleNodeSingleWriter | MultiNodeSingleWriter)
    }
}

impl std::fmt::Display for VolumeCapability {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.access, self.attachment)
    }
}

/// How one allocation uses a volume.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct VolumeUse {
    pub capability: VolumeCapability,
    pub read_only: bool,
}

impl VolumeUse {
    /// Reads a group's `volume` block. Only a host volume may leave its modes unset.
    pub fn of(block: &Volume) -> Self {
        let access = match block.access_mode {
            AccessMode::Unset if block.read_only => AccessMode::SingleNodeReaderOnly,
            AccessMode::Unset => AccessMode::SingleNodeWriter,
            set => set,
        };
        let attachment = match block.attachment_mode {
            AttachmentMode::Unset => AttachmentMode::FileSystem,
            set => set,
        };
        let capability = VolumeCapability { access, attachment };
        Self { capability, read_only: block.read_only || capability.is_reader_only() }
    }

    /// Tells whether this use must wait while another allocation has the `earlier` one.
    pub fn conflicts_with(self, earlier: Self, kind: VolumeType, is_same_node: bool) -> bool {
        use AccessMode::{SingleNodeMultiWriter, SingleNodeSingleWriter};
        let (ours, theirs) = (self.capability, earlier.capability);
        let either = |test: fn(VolumeCapability) -> bool| test(ours) || test(theirs);
        let both_write = !self.read_only && !earlier.read_only;
        if kind == VolumeType::Host {
            return both_write && either(|it| it.access == SingleNodeSingleWriter);
        }
        // A node's attachment keeps the mode of its first user.
        let is_attached_for_reading = is_same_node && theirs.is_reader_only();
        ours.attachment != theirs.attachment
            || either(|it| it.is_single_node() && it.access != SingleNodeMultiWriter)
            || (!is_same_node && either(VolumeCapability::is_single_node))
            || (both_write && either(VolumeCapability::has_single_writer))
            || (!self.read_only && is_attached_for_reading)
    }
}

/// What provides a claimed volume.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Csi { plugin: SmolStr },
    Host,
}

/// The volume that one `volume` block stands for in one allocation. A volume from a node's
/// configuration has no claim.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    /// The block's label.
    pub label: SmolStr,
    /// The volume's ID, in the allocation's namespace.
    pub volume: SmolStr,
    pub source: Source,
    pub usage: VolumeUse,
}

impl Claim {
    /// Gives the kind of its volume.
    pub fn kind(&self) -> VolumeType {
        match self.source {
            Source::Csi { .. } => VolumeType::Csi,
            Source::Host => VolumeType::Host,
        }
    }

    /// Gives its volume's key, if the claim is of an allocation of this job.
    pub fn key(&self, job: &JobKey) -> VolumeKey {
        VolumeKey::new(job.namespace.clone(), self.volume.clone())
    }
}

/// One `sticky` volume block of one place in a group.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StickyKey {
    pub job: JobKey,
    pub group: GroupName,
    /// The name of the host volumes that the block asks for.
    pub name: SmolStr,
    pub index: u32,
}

/// Keeps every occupant of a place on the host volume that the first one had.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StickyClaim {
    pub id: ClaimId,
    pub key: StickyKey,
    /// The volume's ID, in the job's namespace.
    pub volume: SmolStr,
    /// The latest occupant.
    pub alloc: AllocId,
    pub create_index: u64,
    pub modify_index: u64,
}

#[cfg(test)]
mod tests {
    use super::AccessMode::*;
    use super::*;

    fn usage(access: AccessMode, read_only: bool) -> VolumeUse {
        VolumeUse::of(&Volume { access_mode: access, read_only, ..Volume::default() })
    }

    #[test]
    fn each_csi_mode_admits_the_second_user_that_its_name_promises() {
        // Whether a second writer and a reader conflict with a writer: on its node, and on another.
        for (mode, expected) in [
            (SingleNodeWriter, [true, true, true, true]),
            (SingleNodeSingleWriter, [true, true, true, true]),
            (SingleNodeReaderOnly, [true, true, true, true]),
            (SingleNodeMultiWriter, [false, false, true, true]),
            (MultiNodeReaderOnly, [false, false, false, false]),
            (MultiNodeSingleWriter, [true, false, true, false]),
            (MultiNodeMultiWriter, [false, false, false, false]),
        ] {
            let found = [(false, true), (true, true), (false, false), (true, false)].map(|it| {
                usage(mode, it.0).conflicts_with(usage(mode, false), VolumeType::Csi, it.1)
            });
            assert_eq!(found, expected, "{mode}");
            let block = Volume { kind: VolumeType::Csi, access_mode: mode, ..Volume::default() };
            assert_eq!(block.admits_one(), expected[0], "{mode}");
        }
    }

    #[test]
    fn the_stricter_of_two_modes_holds() {
        let (strict, lax) =
            (usage(MultiNodeSingleWriter, false), usage(MultiNodeMultiWriter, false));
        assert!(strict.conflicts_with(lax, VolumeType::Csi, false));
        assert!(lax.conflicts_with(strict, VolumeType::Csi, false));
    }

    #[test]
    fn only_single_writer_limits_a_host_volume() {
        let conflicts = |mode, read_only| {
            usage(mode, read_only).conflicts_with(usage(mode, false), VolumeType::Host, true)
        };
        assert!(conflicts(SingleNodeSingleWriter, false));
        assert!(!conflicts(SingleNodeSingleWriter, true));
        assert!(!conflicts(Unset, false) && !conflicts(SingleNodeMultiWriter, false));
    }
}
