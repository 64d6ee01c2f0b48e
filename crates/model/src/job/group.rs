//! A group: the tasks that are placed together, and what they share.

use std::collections::BTreeMap;

use waggon_derive::block;

use super::{
    Affinity, Constraint, Disconnect, MigrateStrategy, Network, NetworkMode, Port,
    ReschedulePolicy, RestartPolicy, Secret, Service, Spread, Task, TextMap, UpdateStrategy, Vault,
};
use crate::duration::Duration;
use crate::interpolation::Literal;
use crate::schema::FreeForm;
use crate::units::DiskMb;
use crate::{GroupName, words};

/// A task group: tasks that are placed together on one node, `count` times.
#[block]
pub struct Group {
    #[key(label)]
    pub name: GroupName,
    #[key(default = 1)]
    pub count: u32,
    #[key(hcl = "constraint")]
    pub constraints: Vec<Constraint>,
    #[key(hcl = "affinity")]
    pub affinities: Vec<Affinity>,
    #[key(hcl = "spread")]
    pub spreads: Vec<Spread>,
    #[key(hcl = "task")]
    pub tasks: Vec<Task>,
    #[key(hcl = "volume")]
    pub volumes: BTreeMap<String, Volume>,
    /// This is already merged into each task's own policy, which is the one to act on.
    #[key(json = "RestartPolicy")]
    pub restart: RestartPolicy,
    /// System and sysbatch jobs have none.
    #[key(json = "ReschedulePolicy")]
    pub reschedule: Option<ReschedulePolicy>,
    pub ephemeral_disk: EphemeralDisk,
    pub update: Option<UpdateStrategy>,
    /// How a drain moves the group. Only service jobs have this.
    pub migrate: Option<MigrateStrategy>,
    /// The first sets the mode.
    #[key(hcl = "network")]
    pub networks: Vec<Network>,
    pub meta: TextMap,
    #[key(hcl = "service")]
    pub services: Vec<Service>,
    pub shutdown_delay: Option<Duration>,
    pub stop_after_client_disconnect: Option<Duration>,
    pub max_client_disconnect: Option<Duration>,
    pub scaling: Option<Scaling>,
    #[key(default = Some(Consul::default()))]
    pub consul: Option<Consul>,
    #[key(since = "1.7")]
    pub prevent_reschedule_on_lost: bool,
    #[key(since = "1.8")]
    pub disconnect: Option<Disconnect>,
    #[key(hcl = "secret", since = "1.11")]
    pub secrets: Vec<Secret>,
    #[key(since = "2.0")]
    pub max_run_duration: Option<Duration>,
    #[key(shorthand)]
    pub vault: Vault,
}

impl Group {
    /// Tells whether the group or any of its tasks offers a service.
    pub fn has_services(&self) -> bool {
        !self.services.is_empty() || self.tasks.iter().any(|task| !task.services.is_empty())
    }

    /// Finds a task by its name.
    pub fn task(&self, name: &str) -> Option<&Task> {
        self.tasks.iter().find(|task| task.name.as_str() == name)
    }

    /// The `disconnect` block, or what its older spellings say.
    pub fn disconnect_policy(&self) -> Disconnect {
        self.disconnect.clone().unwrap_or_else(|| Disconnect {
            lost_after: self.max_client_disconnect.unwrap_or_default(),
            replace: !self.prevent_reschedule_on_lost,
            stop_on_client_after: self.stop_after_client_disconnect,
            ..Disconnect::default()
        })
    }

    /// Gives the mode of the group's network, which is `host` if it has none.
    pub fn network_mode(&self) -> &NetworkMode {
        self.networks.first().map_or(&NetworkMode::Host, |network| &network.mode)
    }

    /// The group's own ports, without those of the older `resources { network {} }` in its tasks.
    pub fn ports(&self) -> impl Iterator<Item = &Port> {
        self.networks.iter().flat_map(Network::ports)
    }
}

/// The `ephemeral_disk` block: the size of an allocation's directory, and whether its data is kept.
#[block]
pub struct EphemeralDisk {
    pub sticky: bool,
    pub migrate: bool,
    #[key(json = "SizeMB", default = DiskMb(300))]
    pub size: DiskMb,
}

impl EphemeralDisk {
    /// Whether a replacement inherits it. `migrate` implies `sticky`.
    pub fn is_sticky(&self) -> bool {
        self.sticky || self.migrate
    }
}

/// A `volume` block: storage that a group asks for.
#[block(zeroed)]
pub struct Volume {
    #[key(label)]
    pub name: String,
    #[key(hcl = "type", json = "Type")]
    pub kind: VolumeType,
    pub source: String,
    pub read_only: bool,
    pub access_mode: AccessMode,
    pub attachment_mode: AttachmentMode,
    pub mount_options: Option<MountOptions>,
    pub per_alloc: bool,
    #[key(since = "1.10")]
    pub sticky: bool,
}

impl Volume {
    /// Tells whether two allocations with this block cannot have one volume at the same time.
    pub fn admits_one(&self) -> bool {
        use AccessMode::*;
        match (self.kind, self.access_mode) {
            (VolumeType::Csi, SingleNodeReaderOnly | SingleNodeWriter | SingleNodeSingleWriter) => {
                true
            }
            (_, SingleNodeSingleWriter | MultiNodeSingleWriter) => !self.read_only,
            _ => false,
        }
    }
}

words!(VolumeType { Host = "host", Csi = "csi" });

words!(AccessMode {
    Unset = "",
    SingleNodeReaderOnly = "single-node-reader-only",
    SingleNodeWriter = "single-node-writer",
    SingleNodeSingleWriter = "single-node-single-writer",
    SingleNodeMultiWriter = "single-node-multi-writer",
    MultiNodeReaderOnly = "multi-node-reader-only",
    MultiNodeSingleWriter = "multi-node-single-writer",
    MultiNodeMultiWriter = "multi-node-multi-writer",
});

words!(AttachmentMode { Unset = "", FileSystem = "file-system", BlockDevice = "block-device" });

/// How a CSI volume is to be mounted.
#[block(zeroed)]
pub struct MountOptions {
    #[key(json = "FSType")]
    pub fs_type: String,
    pub mount_flags: Vec<String>,
}

/// The bounds of a group's count, or of a task's resources, and the policy for an autoscaler.
#[block(zeroed)]
pub struct Scaling {
    #[key(nullable)]
    pub min: u32,
    #[key(nullable)]
    pub max: u32,
    pub policy: FreeForm,
    #[key(nullable, default = true)]
    pub enabled: bool,
    #[key(hcl = "type", json = "Type")]
    pub kind: ScalingType,
    #[key(json_only)]
    pub target: BTreeMap<String, Literal>,
    #[key(submitted, json_only, json = "ID")]
    pub id: String,
    #[key(submitted, json_only)]
    pub namespace: String,
    #[key(submitted, json_only)]
    pub create_index: u64,
    #[key(submitted, json_only)]
    pub modify_index: u64,
}

words!(ScalingType { Horizontal = "horizontal", Cpu = "vertical_cpu", Memory = "vertical_mem" });

/// The `consul` block: which part of which Consul the work uses.
#[block(zeroed)]
pub struct Consul {
    pub namespace: String,
    #[key(since = "1.7")]
    pub cluster: String,
    #[key(since = "1.7")]
    pub partition: String,
}
