//! A task on this node: its user, its directory and its environment.
//!
//! Templates, credentials, the network and the runner all read a task through this.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use waggon_allocdir::{AllocDir, TaskPaths};
use waggon_drivers::{Isolation, Names, Signal, User};
use waggon_model::job::{Task, TextMap};
use waggon_model::{TaskEvent, TaskName};
use waggon_network::{Attachment, Networks};
use waggon_node::NodeDescription;

use crate::assigned::Assigned;
use crate::env::{EnvConfig, EnvInputs, ExposedSecrets, TaskEnv};

const CSI_ENDPOINT: &str = "CSI_ENDPOINT";

/// What the node adds to the environment of each of its tasks.
pub struct NodeEnv {
    pub config: EnvConfig,
    /// The agent's own variables that tasks get too.
    pub inherited: TextMap,
    pub description: NodeDescription,
    pub networks: Arc<Networks>,
}

/// Gives a task's tokens and secrets as they are now.
pub trait SecretSource: Send + Sync {
    fn exposed(&self) -> ExposedSecrets;
}

/// Takes events for the tasks of one allocation.
pub trait EventSink: Send + Sync {
    /// Adds an event to one task, or with `None` to every task. A busy runner may miss it.
    fn note(&self, task: Option<&TaskName>, event: TaskEvent);
}

/// One task of one allocation, from before one start until that run ends.
pub struct TaskContext {
    pub node: Arc<NodeEnv>,
    pub assigned: Assigned,
    pub dir: AllocDir,
    pub isolation: Isolation,
    /// The user that the task runs as. `None` means the agent's own, or the image's.
    pub user: Option<User>,
    /// The signal that stops the task. `None` leaves it to the driver.
    pub stop_signal: Option<Signal>,
    events: Arc<dyn EventSink>,
    secrets: OnceLock<Arc<dyn SecretSource>>,
    csi_endpoint: OnceLock<String>,
    /// The task's position in its group.
    index: usize,
}

impl TaskContext {
    /// Makes the context of the task at `index` in its group, with no user or signal yet.
    pub fn new(
        node: Arc<NodeEnv>,
        assigned: Assigned,
        index: usize,
        isolation: Isolation,
        events: Arc<dyn EventSink>,
    ) -> Self {
        Self {
            dir: AllocDir::new(&node.config.alloc_dir, assigned.alloc.id),
            node,
            assigned,
            isolation,
            user: None,
            stop_signal: None,
            events,
            secrets: OnceLock::new(),
            csi_endpoint: OnceLock::new(),
            index,
        }
    }

    /// Returns the task as the job has it, with its references unresolved.
    pub fn task(&self) -> &Task {
        &self.assigned.group().tasks[self.index]
    }

    /// Adds an event to this task.
    pub fn note(&self, event: TaskEvent) {
        self.events.note(Some(&self.task().name), event);
    }

    /// Has [`Self::env`] include these secrets from now on. Only the first call counts.
    pub fn expose(&self, secrets: Arc<dyn SecretSource>) {
        let _ = self.secrets.set(secrets);
    }

    /// Has [`Self::env`] name the socket of the task's storage plugin, unless the job does that itself.
    pub fn set_csi_socket(&self, socket: &Path) {
        if !self.task().env.contains_key(CSI_ENDPOINT) {
            let _ = self.csi_endpoint.set(format!("unix://{}", socket.display()));
        }
    }

    /// Builds the environment. It is not kept, because it is most of what a task would cost here.
    pub fn env(&self) -> TaskEnv {
        let mut env = TaskEnv::build(&EnvInputs {
            config: &self.node.config,
            inherited: &self.node.inherited,
            node: &self.node.description.get(),
            alloc: &self.assigned.alloc,
            job: &self.assigned.job,
            group: self.assigned.group(),
            task: self.task(),
            network: self.network().as_ref(),
            isolation: self.isolation,
            user: self.user.as_ref().filter(|_| !self.task().user.is_empty()),
        });
        env.variables.extend(self.csi_endpoint.get().map(|it| (CSI_ENDPOINT.into(), it.clone())));
        if let Some(secrets) = self.secrets.get() {
            env.add_secrets(self.task(), secrets.exposed());
        }
        env
    }

    /// Returns the allocation's own network, while that is ready.
    pub fn network(&self) -> Option<Attachment> {
        self.node.networks.get(&self.assigned.alloc.id.to_string())
    }

    /// Returns the resolver of the paths that this task's job names.
    pub fn paths(&self) -> TaskPaths {
        TaskPaths {
            alloc: self.dir.clone(),
            task: self.task().name.clone(),
            isolation: self.isolation,
        }
    }

    /// Returns what the task belongs to, as its driver is told.
    pub fn names(&self) -> Names {
        let Assigned { alloc, job, .. } = &self.assigned;
        Names {
            node_name: self.node.description.get().name.to_string(),
            namespace: alloc.job.namespace.to_string(),
            job_id: job.id.to_string(),
            job_name: (*job.name).to_owned(),
            parent_job_id: job.parent_id.to_string(),
            group: alloc.group.to_string(),
            alloc: alloc.id.to_string(),
            task: self.task().name.to_string(),
        }
    }
}
