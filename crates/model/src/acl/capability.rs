//! The words of a policy.

use crate::words;

words!(
    /// What a policy can grant in a namespace.
    Capability {
        /// Beats whatever else is granted there.
        Deny = "deny",
        ListJobs = "list-jobs",
        ParseJob = "parse-job",
        ReadJob = "read-job",
        SubmitJob = "submit-job",
        DispatchJob = "dispatch-job",
        ScaleJob = "scale-job",
        ReadJobScaling = "read-job-scaling",
        ListScalingPolicies = "list-scaling-policies",
        ReadScalingPolicy = "read-scaling-policy",
        ReadLogs = "read-logs",
        ReadFs = "read-fs",
        AllocExec = "alloc-exec",
        /// Entering a task that has no isolation from its node.
        AllocNodeExec = "alloc-node-exec",
        AllocLifecycle = "alloc-lifecycle",
        // These two guard features that waggon lacks. Policies that name them still apply.
        SentinelOverride = "sentinel-override",
        SubmitRecommendation = "submit-recommendation",
        CsiRegisterPlugin = "csi-register-plugin",
        CsiWriteVolume = "csi-write-volume",
        CsiReadVolume = "csi-read-volume",
        CsiListVolume = "csi-list-volume",
        CsiMountVolume = "csi-mount-volume",
        HostVolumeCreate = "host-volume-create",
        HostVolumeRegister = "host-volume-register",
        HostVolumeRead = "host-volume-read",
        HostVolumeWrite = "host-volume-write",
        HostVolumeDelete = "host-volume-delete",
    }
);

words!(
    /// What a policy can grant on a variable's path.
    VariableAccess { Deny = "deny", List = "list", Read = "read", Write = "write", Destroy = "destroy" }
);

words!(PoolAccess { Deny = "deny", Read = "read", Write = "write", Delete = "delete" });

words!(VolumeAccess { Deny = "deny", ReadOnly = "mount-readonly", ReadWrite = "mount-readwrite" });

words!(
    /// What is granted as a whole, and not by name.
    Area { Node = "node", Agent = "agent", Operator = "operator", Quota = "quota", Plugin = "plugin" }
);

words!(
    /// A rule's `policy`. If two rules name one area, the level that is later in this list counts.
    Level { List = "list", Scale = "scale", Read = "read", Write = "write", Deny = "deny" }
);

/// Whether a caller wants to look at something or to change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

impl Capability {
    /// Gives the capabilities that `policy = level` stands for in a namespace, if it means anything
    /// there.
    pub fn of_level(level: Level) -> Option<Vec<Self>> {
        use Capability::*;
        let scaling = [ListScalingPolicies, ReadScalingPolicy, ReadJobScaling];
        let volumes = [CsiListVolume, CsiReadVolume, HostVolumeRead];
        let read = [&scaling[..], &[ListJobs, ParseJob, ReadJob], &volumes].concat();
        let write = [SubmitJob, DispatchJob, ScaleJob, ReadLogs, ReadFs, AllocExec, AllocLifecycle];
        // To register a host volume is to choose any path of a node, so no level includes it.
        let storage = [CsiMountVolume, CsiWriteVolume, HostVolumeCreate, HostVolumeDelete];
        match level {
            Level::Deny => Some(vec![Deny]),
            Level::Scale => Some([&scaling[..], &[ScaleJob]].concat()),
            Level::Read => Some(read),
            Level::Write => Some([&read[..], &write, &storage].concat()),
            Level::List => None,
        }
    }

    /// The wider capabilities, each of which also opens all that this one does.
    pub(super) fn wider(self) -> &'static [Self] {
        use Capability::*;
        match self {
            ReadLogs => &[ReadFs],
            ScaleJob | ParseJob => &[SubmitJob],
            ReadJobScaling | ListScalingPolicies | ReadScalingPolicy => &[ReadJob],
            CsiListVolume => &[CsiReadVolume, CsiMountVolume, CsiWriteVolume, ListJobs, ReadJob],
            CsiReadVolume => &[CsiMountVolume, CsiWriteVolume, ReadJob],
            HostVolumeRead => &[HostVolumeCreate, HostVolumeRegister, HostVolumeWrite],
            HostVolumeCreate => &[HostVolumeRegister, HostVolumeWrite],
            HostVolumeRegister | HostVolumeDelete => &[HostVolumeWrite],
            _ => &[],
        }
    }
}

impl PoolAccess {
    /// Gives the rights that `policy = level` stands for in a node pool, if it means anything
    /// there.
    pub fn of_level(level: Level) -> Option<Vec<Self>> {
        match level {
            Level::Deny => Some(vec![Self::Deny]),
            Level::Read => Some(vec![Self::Read]),
            Level::Write => Some(vec![Self::Read, Self::Write, Self::Delete]),
            Level::List | Level::Scale => None,
        }
    }
}

impl VolumeAccess {
    /// Gives the rights that `policy = level` stands for on a host volume, if it means anything
    /// there.
    pub fn of_level(level: Level) -> Option<Vec<Self>> {
        match level {
            Level::Deny => Some(vec![Self::Deny]),
            Level::Read => Some(vec![Self::ReadOnly]),
            Level::Write => Some(vec![Self::ReadOnly, Self::ReadWrite]),
            Level::List | Level::Scale => None,
        }
    }
}
