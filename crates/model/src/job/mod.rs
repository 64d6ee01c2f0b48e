//! A job, as submitted ([`JobDraft`]) and complete ([`Job`]).
//!
//! Each key is declared once, as a field of a `#[block]`. [`JobDraft::complete`] is the only way
//! from the first form to the second, for HCL and JSON alike. A complete job is an immutable body:
//! its version, status and indexes are kept beside it.

mod absent;
mod complete;
mod connect;
mod cron;
mod draft;
mod drivers;
mod group;
mod launches;
mod limits;
mod network;
mod placement;
mod policies;
mod problem;
mod references;
mod resources;
mod service;
mod sidecar;
mod task;
mod template;
#[cfg(test)]
mod tests;
mod validate;

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use waggon_derive::block;

pub use self::absent::*;
pub use self::complete::*;
pub use self::connect::*;
pub use self::draft::*;
pub use self::drivers::*;
pub use self::group::*;
pub use self::network::*;
pub use self::placement::*;
pub use self::policies::*;
pub use self::problem::*;
pub(crate) use self::references::cleaned;
pub use self::resources::*;
pub use self::service::*;
pub use self::sidecar::*;
pub use self::task::*;
pub use self::template::*;
pub use self::validate::check_constraint;
use crate::interpolation::Literal;
use crate::schema::{Kind, Typed};
use crate::{JobId, JobKey, Namespace, Region, not_interpolated, words};

/// Names and values, as in `meta` and `env`.
pub type TextMap = BTreeMap<String, String>;

/// A complete and valid job, with every default filled in.
#[block]
pub struct Job {
    #[key(label, json = "ID")]
    pub id: JobId,
    pub name: Literal,
    #[key(default = Region::new("global"))]
    pub region: Region,
    #[key(default = Namespace::new("default"))]
    pub namespace: Namespace,
    #[key(hcl = "type", json = "Type")]
    pub kind: JobType,
    #[key(default = 50)]
    pub priority: u32,
    pub all_at_once: bool,
    /// Patterns, in which `*` stands for any text.
    #[key(default = vec!["*".into()])]
    pub datacenters: Vec<String>,
    #[key(default = "default".into())]
    pub node_pool: String,
    #[key(hcl = "constraint")]
    pub constraints: Vec<Constraint>,
    #[key(hcl = "affinity")]
    pub affinities: Vec<Affinity>,
    #[key(hcl = "spread")]
    pub spreads: Vec<Spread>,
    #[key(hcl = "group", json = "TaskGroups")]
    pub groups: Vec<Group>,
    /// This is already merged into each group's own strategy, which is the one to act on.
    pub update: Option<UpdateStrategy>,
    pub multiregion: Option<Multiregion>,
    pub periodic: Option<Periodic>,
    #[key(json = "ParameterizedJob")]
    pub parameterized: Option<Parameterized>,
    pub meta: TextMap,
    #[key(since = "1.8")]
    pub ui: Option<Ui>,
    #[key(hcl = "secret", since = "1.11")]
    pub secrets: Vec<Secret>,
    pub consul_token: Withheld,
    pub vault_token: Withheld,

    /// The periodic or parameterized job that launched this one, or empty.
    #[key(json_only, json = "ParentID")]
    pub parent_id: JobId,
    #[key(json_only, zeroed)]
    pub dispatched: bool,
    #[key(json_only)]
    pub dispatch_idempotency_token: Literal,
    /// What a dispatched job was handed, in base64.
    #[key(json_only)]
    pub payload: Option<Literal>,
    #[key(json_only)]
    pub consul_namespace: Literal,
    #[key(json_only)]
    pub vault_namespace: Literal,
    #[key(json_only, json = "NomadTokenID")]
    pub nomad_token_id: Withheld,

    #[key(submitted)]
    pub reschedule: ReschedulePolicy,
    #[key(submitted)]
    pub migrate: MigrateStrategy,
    #[key(shorthand)]
    pub vault: Vault,
    #[key(shorthand, hcl = "task")]
    pub tasks: Vec<Task>,

    // The API shows these beside the body, and tools send them back.
    #[key(submitted, json_only)]
    pub stop: bool,
    #[key(submitted, json_only)]
    pub status: String,
    #[key(submitted, json_only)]
    pub status_description: String,
    #[key(submitted, json_only)]
    pub stable: bool,
    #[key(submitted, json_only)]
    pub version: u64,
    #[key(submitted, json_only, since = "1.9")]
    pub version_tag: crate::schema::FreeForm,
    #[key(submitted, json_only)]
    pub submit_time: i64,
    #[key(submitted, json_only)]
    pub create_index: u64,
    #[key(submitted, json_only)]
    pub modify_index: u64,
    #[key(submitted, json_only)]
    pub job_modify_index: u64,
}

impl Job {
    /// Gives the namespace and ID that identify the job.
    pub fn key(&self) -> JobKey {
        JobKey::new(self.namespace.clone(), self.id.clone())
    }

    /// The job that launched this one.
    pub fn parent_key(&self) -> Option<JobKey> {
        let has_parent = !self.parent_id.as_str().is_empty();
        has_parent.then(|| JobKey::new(self.namespace.clone(), self.parent_id.clone()))
    }

    /// Finds a task group by its name.
    pub fn group(&self, name: &str) -> Option<&Group> {
        self.groups.iter().find(|group| group.name.as_str() == name)
    }

    /// The meta that a task sees: the job's, then its group's, then its own.
    pub fn meta_of(&self, group: &Group, task: &Task) -> TextMap {
        let layers = self.meta.iter().chain(&group.meta).chain(&task.meta);
        layers.map(|(name, value)| (name.clone(), value.clone())).collect()
    }

    /// Whether it only launches other jobs, and has no allocations of its own.
    pub fn is_launcher(&self) -> bool {
        self.periodic.is_some() || (self.parameterized.is_some() && !self.dispatched)
    }
}

words!(JobType { Service = "service", Batch = "batch", System = "system", SysBatch = "sysbatch" });

impl JobType {
    /// Whether its tasks are meant to end.
    pub fn is_batch(self) -> bool {
        matches!(self, Self::Batch | Self::SysBatch)
    }

    /// Whether it runs on every node that suits it.
    pub fn is_system(self) -> bool {
        matches!(self, Self::System | Self::SysBatch)
    }
}

/// The `periodic` block, which launches a job on a schedule.
#[block]
pub struct Periodic {
    #[key(default = true)]
    pub enabled: bool,
    #[key(json = "Spec")]
    pub cron: Literal,
    #[key(json = "Specs")]
    pub crons: Vec<Literal>,
    #[key(json_only)]
    pub spec_type: SpecType,
    pub prohibit_overlap: bool,
    #[key(default = Literal("UTC".into()))]
    pub time_zone: Literal,
}

words!(SpecType { Cron = "cron" });

/// The `parameterized` block, which makes a job a template for `job dispatch`.
#[block(zeroed)]
pub struct Parameterized {
    pub payload: PayloadRule,
    pub meta_required: Vec<String>,
    pub meta_optional: Vec<String>,
}

words!(PayloadRule { Optional = "optional", Required = "required", Forbidden = "forbidden" });

/// The `multiregion` block, which spreads a job over regions.
#[block]
pub struct Multiregion {
    pub strategy: Option<MultiregionStrategy>,
    #[key(hcl = "region")]
    pub regions: Vec<MultiregionRegion>,
}

/// How an update goes through the regions.
#[block]
pub struct MultiregionStrategy {
    pub max_parallel: u32,
    pub on_failure: OnRegionFailure,
}

words!(OnRegionFailure { FailRemaining = "", FailAll = "fail_all", FailLocal = "fail_local" });

/// One region of a multiregion job, with what differs there.
#[block(zeroed)]
pub struct MultiregionRegion {
    #[key(label)]
    pub name: Region,
    #[key(nullable, default = 1)]
    pub count: u32,
    pub datacenters: Vec<String>,
    pub node_pool: String,
    pub meta: TextMap,
}

/// The `ui` block: what the web UI shows about a job.
#[block(zeroed)]
pub struct Ui {
    pub description: String,
    #[key(hcl = "link")]
    pub links: Vec<UiLink>,
}

/// A link on a job's page.
#[block(zeroed)]
pub struct UiLink {
    pub label: String,
    pub url: String,
}

/// A credential that may be submitted, and is neither stored nor shown: it always reads as `""`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Withheld;

impl Serialize for Withheld {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str("")
    }
}

impl<'de> Deserialize<'de> for Withheld {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        IgnoredAny::deserialize(deserializer).map(|_| Self)
    }
}

impl Typed for Withheld {
    const KIND: Kind = Kind::Text;
}

not_interpolated!(Withheld);
