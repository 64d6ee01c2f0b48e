//! The steps of an allocation's set-up. Each is one type, which says all that is done for it.
//!
//! ```text
//! before each start:    build -> prepare -> configure -> (the driver starts the task) -> watch
//! in the next agent:    recover, and for each task that still runs: build -> watch
//! after the last task:  release, in reverse order, until it succeeds
//! ```
//!
//! Promise: every allocation that has ended is owed the `release` of every step, until its journal
//! says that this has succeeded. Its files and its journal stay for that long.

mod artifacts;
mod credentials;
mod csi_plugin;
mod csi_volumes;
mod dynamic_volumes;
mod erased;
mod mesh;
mod network;
mod payload;
mod task_dir;
mod templates;
mod volumes;

use std::error::Error;
use std::path::PathBuf;
use std::sync::Arc;

use futures::stream::BoxStream;
use waggon_drivers::{Handle, TaskSpec};
use waggon_model::job::TextMap;
use waggon_model::storage::Claim;
use waggon_task::{Failure, TaskContext, TaskEnv};
use waggon_task_templates::{Change, Rendered};

pub(crate) use self::artifacts::ArtifactStep;
pub(crate) use self::credentials::CredentialStep;
pub(crate) use self::csi_plugin::CsiPluginStep;
pub(crate) use self::csi_volumes::CsiVolumeStep;
pub(crate) use self::dynamic_volumes::DynamicVolumeStep;
pub(crate) use self::erased::AnyStep;
pub(crate) use self::mesh::MeshStep;
pub(crate) use self::network::{NetworkStep, served_alloc};
pub(crate) use self::payload::PayloadStep;
pub(crate) use self::task_dir::TaskDirStep;
pub(crate) use self::templates::TemplateStep;
pub(crate) use self::volumes::VolumeStep;
use crate::allocs::LocalAlloc;
use crate::lifecycle::task::{Event, Task};

/// One thing that tasks need. No method has a default, so a step cannot forget one.
///
/// Every method may be called again after a crash at any point, and must then do no harm. A node
/// calls each step for each allocation, so a step returns at once where it has nothing to do.
pub(crate) trait Step: Send + Sync + 'static {
    /// Journals name the step by this, so it never changes.
    const NAME: &'static str;

    /// Does quick work on a thread that may block. The runner waits for it, so nothing that it
    /// mounts can come after `release`.
    fn build(&self, task: &TaskContext) -> Result<(), Failure>;

    /// Gets what the task needs, which may take long. The future is dropped if the task is stopped.
    fn prepare(&self, start: &mut Preparation) -> impl Future<Output = Result<(), Failure>> + Send;

    /// Adds to what the driver is given. Every step has prepared by now, so `env` is final.
    fn configure(
        &self,
        start: &Preparation,
        env: &TaskEnv,
        spec: &mut TaskSpec,
    ) -> impl Future<Output = Result<(), Failure>> + Send;

    /// Returns what the step does beside a running task. The stream is dropped when the run ends.
    fn watch(&self, run: &Run<'_>) -> Option<Updates>;

    /// Takes up what an earlier agent left, before the allocation's tasks are taken back.
    fn recover(&self, alloc: &LocalAlloc) -> impl Future<Output = ()> + Send;

    /// Undoes the step once no task of the allocation is left, even if none was ever prepared.
    ///
    /// The end of the allocation is reported after the first try. A failure is tried again with
    /// back-off, also by the next agent.
    fn release(&self, alloc: &LocalAlloc) -> impl Future<Output = Result<(), ReleaseError>> + Send;
}

/// One start of one task, while its steps prepare it.
pub(crate) struct Preparation {
    pub task: Arc<TaskContext>,
    pub alloc: Arc<LocalAlloc>,
    /// What earlier starts of the task have done.
    pub history: Task,
    /// The variables that steps have added to the task's environment.
    pub variables: TextMap,
    /// What the task's templates have written, which the runner stores.
    pub rendered: Vec<Rendered>,
    /// The group's CSI volumes and dynamic host volumes, each with its path on the host.
    pub claimed: Vec<(Claim, PathBuf)>,
}

impl Preparation {
    /// Builds the task's environment as the steps so far have left it.
    pub(crate) fn env(&self) -> TaskEnv {
        let mut env = self.task.env();
        env.variables.extend(self.variables.clone());
        env
    }
}

/// A task that has just started, or has been taken back.
pub(crate) struct Run<'a> {
    pub task: &'a Arc<TaskContext>,
    pub handle: &'a Arc<dyn Handle>,
    /// What is stored about the task.
    pub history: &'a Task,
    /// An earlier agent started it, so anything may have changed since.
    pub is_recovered: bool,
}

/// What a step tells the runner while a task runs.
pub(crate) enum Update {
    /// The task is to restart or to fail, for example.
    Event(Event),
    /// Templates were written anew, and the runner must store that.
    Rendered(Change),
}

pub(crate) type Updates = BoxStream<'static, Update>;

/// Why a step could not be undone this time.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {cause}")]
pub(crate) struct ReleaseError {
    action: &'static str,
    cause: Box<dyn Error + Send + Sync>,
}

impl ReleaseError {
    /// `action` completes "cannot ...", as "remove its network" does.
    pub(crate) fn new(
        action: &'static str,
        cause: impl Into<Box<dyn Error + Send + Sync>>,
    ) -> Self {
        Self { action, cause: cause.into() }
    }
}
