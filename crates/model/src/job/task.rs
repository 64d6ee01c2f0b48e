//! A task: one process or container, and what it is given before it starts.

use waggon_derive::block;

use super::{
    Affinity, Constraint, Consul, Resources, RestartPolicy, Scaling, Service, Template, TextMap,
};
use crate::duration::Duration;
use crate::interpolation::Literal;
use crate::schema::FreeForm;
use crate::{TaskName, words};

pub(super) const DEFAULT_KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// A `task` block: one program, and the driver that runs it.
#[block(zeroed)]
pub struct Task {
    #[key(label)]
    pub name: TaskName,
    pub driver: String,
    pub user: String,
    pub lifecycle: Option<Lifecycle>,
    /// The driver's own settings. A nested block is a list of one map.
    pub config: FreeForm,
    #[key(hcl = "constraint")]
    pub constraints: Vec<Constraint>,
    #[key(hcl = "affinity")]
    pub affinities: Vec<Affinity>,
    pub env: TextMap,
    #[key(hcl = "service")]
    pub services: Vec<Service>,
    pub resources: Resources,
    #[key(json = "RestartPolicy")]
    pub restart: RestartPolicy,
    pub meta: TextMap,
    #[key(nullable, default = DEFAULT_KILL_TIMEOUT)]
    pub kill_timeout: Duration,
    #[key(json = "LogConfig")]
    pub logs: LogConfig,
    #[key(hcl = "artifact")]
    pub artifacts: Vec<Artifact>,
    pub vault: Option<Vault>,
    #[key(hcl = "template")]
    pub templates: Vec<Template>,
    pub dispatch_payload: Option<DispatchPayload>,
    #[key(hcl = "volume_mount")]
    pub volume_mounts: Vec<VolumeMount>,
    #[key(json = "CSIPluginConfig")]
    pub csi_plugin: Option<CsiPlugin>,
    pub leader: bool,
    pub shutdown_delay: Duration,
    /// The signal that asks the task to stop. If it is empty, the driver chooses.
    pub kill_signal: String,
    /// Marks a task that serves the mesh, as in `connect-proxy:web`.
    pub kind: String,
    #[key(hcl = "scaling")]
    pub scaling_policies: Vec<Scaling>,
    /// The identity that has no name of its own. A file's named `identity` blocks go to the next key.
    #[key(json_only)]
    pub identity: Option<Identity>,
    #[key(hcl = "identity")]
    pub identities: Vec<Identity>,
    #[key(hcl = "action", since = "1.7")]
    pub actions: Vec<Action>,
    #[key(since = "1.7")]
    pub consul: Option<Consul>,
    #[key(since = "1.8")]
    pub schedule: Option<Schedule>,
    #[key(hcl = "secret", since = "1.11")]
    pub secrets: Vec<Secret>,
}

/// The `lifecycle` block, which runs a task before or after the main tasks.
#[block(zeroed)]
pub struct Lifecycle {
    pub hook: LifecycleHook,
    pub sidecar: bool,
}

words!(LifecycleHook { Prestart = "prestart", Poststart = "poststart", Poststop = "poststop" });

/// The `logs` block: how a task's output is rotated.
#[block]
pub struct LogConfig {
    #[key(default = 10)]
    pub max_files: u32,
    /// The size of one log file, in mebibytes.
    #[key(json = "MaxFileSizeMB", default = 10)]
    pub max_file_size: u32,
    pub disabled: bool,
    /// The opposite of `disabled`, which replaced it.
    #[key(submitted)]
    pub enabled: bool,
}

/// An `artifact` block: a download that precedes the task's start.
#[block]
pub struct Artifact {
    #[key(json = "GetterSource")]
    pub source: String,
    #[key(json = "GetterOptions")]
    pub options: TextMap,
    #[key(json = "GetterHeaders")]
    pub headers: TextMap,
    #[key(json = "GetterMode")]
    pub mode: ArtifactMode,
    #[key(json = "RelativeDest")]
    pub destination: String,
    #[key(json = "GetterInsecure", since = "1.8")]
    pub insecure: bool,
    #[key(since = "1.9")]
    pub chown: bool,
}

words!(ArtifactMode { Any = "any", File = "file", Dir = "dir" });

/// The `vault` block, which gives a task a Vault token.
#[block]
pub struct Vault {
    pub policies: Vec<String>,
    pub namespace: String,
    #[key(default = true)]
    pub env: bool,
    pub disable_file: bool,
    pub change_mode: super::ChangeMode,
    #[key(default = "SIGHUP".into())]
    pub change_signal: String,
    #[key(since = "1.7")]
    pub role: String,
    #[key(since = "1.7")]
    pub cluster: String,
    #[key(since = "1.7")]
    pub allow_token_expiration: bool,
}

impl Vault {
    /// The attribute of the nodes that can give a task a Vault token.
    pub const NODE_ATTRIBUTE: &str = "vault.enabled";
}

/// The `dispatch_payload` block: where a task finds what it was dispatched with.
#[block(zeroed)]
pub struct DispatchPayload {
    pub file: String,
}

/// A `volume_mount` block: where a task sees one of its group's volumes.
#[block]
pub struct VolumeMount {
    pub volume: String,
    pub destination: String,
    pub read_only: bool,
    pub propagation_mode: PropagationMode,
    #[key(json = "SELinuxLabel", since = "1.8")]
    pub selinux_label: String,
}

words!(PropagationMode {
    Private = "private",
    HostToTask = "host-to-task",
    Bidirectional = "bidirectional",
});

/// The `csi_plugin` block, which marks a task as a storage plugin.
#[block(zeroed)]
pub struct CsiPlugin {
    #[key(json = "ID")]
    pub id: String,
    #[key(hcl = "type", json = "Type")]
    pub kind: CsiPluginType,
    #[key(default = "/csi".into())]
    pub mount_dir: String,
    #[key(default = CsiPlugin::BASE_DIR.into())]
    pub stage_publish_base_dir: String,
    #[key(default = CsiPlugin::TIME_TO_BECOME_HEALTHY)]
    pub health_timeout: Duration,
}

impl CsiPlugin {
    /// The default of `stage_publish_base_dir`.
    pub const BASE_DIR: &str = "/local/csi";
    const TIME_TO_BECOME_HEALTHY: Duration = Duration::from_secs(30);

    /// Returns the time in which the plugin must become healthy. Zero stands for the default.
    pub fn time_to_become_healthy(&self) -> Duration {
        if self.health_timeout > Duration::default() {
            self.health_timeout
        } else {
            Self::TIME_TO_BECOME_HEALTHY
        }
    }
}

words!(CsiPluginType { Monolith = "monolith", Node = "node", Controller = "controller" });

/// A signed token that says which workload holds it.
#[block(zeroed)]
pub struct Identity {
    pub env: bool,
    pub file: bool,
    #[key(since = "1.7")]
    pub name: String,
    #[key(hcl = "aud", since = "1.7")]
    pub audience: Vec<String>,
    #[key(json = "TTL", since = "1.7")]
    pub ttl: Duration,
    #[key(since = "1.7")]
    pub change_mode: IdentityChangeMode,
    #[key(since = "1.7")]
    pub change_signal: String,
    #[key(since = "1.7")]
    pub service_name: String,
    #[key(since = "1.9")]
    pub filepath: String,
    #[key(since = "2.0")]
    pub extra_claims: TextMap,
}

impl Identity {
    /// The name of the one with which a task logs in to Vault.
    pub const FOR_VAULT: &str = "vault_default";
}

words!(IdentityChangeMode { Noop = "" | "noop", Restart = "restart", Signal = "signal" });

/// A command that an operator can run in the task by its name.
#[block(zeroed)]
pub struct Action {
    #[key(label)]
    pub name: Literal,
    pub command: String,
    pub args: Vec<String>,
}

/// The `schedule` block: the hours in which a task runs.
#[block]
pub struct Schedule {
    pub cron: Option<ScheduleCron>,
}

/// When a task's hours start and end.
#[block(zeroed)]
pub struct ScheduleCron {
    pub start: String,
    pub end: String,
    pub timezone: String,
}

/// Values that a task reads as `${secret.NAME.KEY}`.
#[block(zeroed)]
pub struct Secret {
    #[key(label)]
    pub name: Literal,
    pub provider: String,
    pub path: String,
    pub config: FreeForm,
    pub env: TextMap,
}

impl Secret {
    /// The `provider` of a `secret` block that reads from Vault.
    pub const FROM_VAULT: &str = "vault";

    /// Any other provider is a plugin.
    pub(super) fn is_built_in(&self) -> bool {
        [Self::FROM_VAULT, "nomad"].contains(&self.provider.as_str())
    }
}
