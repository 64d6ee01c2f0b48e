//! Takes a task of the job through the set-up steps, to what its driver starts.
//!
//! Promise: every step runs again before each start, so that a task comes back whole after a reboot.

use std::sync::Arc;

use futures::FutureExt;
use waggon_allocdir::SHARED;
use waggon_drivers::{Isolation, Limits, Logs, RunId, StartError, Stop, TaskSpec};
use waggon_model::TaskName;
use waggon_model::job::MemoryMax;
use waggon_task::{Assigned, EventSink, Failure, TaskContext, TaskEnv, env, events};
use waggon_task_templates::Rendered;

use super::Runners;
use super::addresses::wait_for_lease;
use crate::fingerprint::drivers::wait_for_engine;
use crate::steps::Preparation;

const MB: u64 = 1024 * 1024;

/// A task that is ready for its driver.
pub(super) struct Prepared {
    pub spec: TaskSpec,
    pub rendered: Vec<Rendered>,
}

pub(super) fn not_started(error: StartError) -> Failure {
    let is_transient = matches!(error, StartError::Supervisor(_) | StartError::Engine(_));
    match error {
        StartError::Config(_) => Failure::permanent(error),
        _ => Failure { event: events::driver_failure(error).into(), is_transient },
    }
}

impl Runners {
    /// Finds the task's driver and user, and has each step build its part. It blocks.
    pub(super) fn build(
        &self,
        assigned: Assigned,
        name: &TaskName,
        events: Arc<dyn EventSink>,
    ) -> Result<TaskContext, Failure> {
        let index = assigned.group().tasks.iter().position(|task| task.name == *name);
        let index = index.ok_or_else(|| Failure::permanent("the job no longer has this task"))?;
        let wanted = &assigned.group().tasks[index].driver;
        let driver = self.drivers.get(wanted).filter(|_| self.drivers.allows(wanted));
        let driver = driver
            .ok_or_else(|| Failure::permanent(format!("this node has no driver {wanted:?}")))?;
        let mut task =
            TaskContext::new(self.node.clone(), assigned, index, driver.isolation(), events);

        let env = task.env();
        let signal = env.resolved(&task.task().kill_signal);
        if !signal.is_empty() {
            let invalid = |why| Failure::permanent(format!("kill_signal: {why}"));
            task.stop_signal = Some(signal.parse().map_err(invalid)?);
        }
        let user = env.resolved(&task.task().user);
        let user = Some(user.as_str()).filter(|user| !user.is_empty()).or(driver.default_user());
        match task.isolation {
            Isolation::Image => self.users.check_in_image(driver.name(), user.unwrap_or("root"))?,
            _ => task.user = user.map(|name| self.users.find(driver.name(), name)).transpose()?,
        }

        self.steps.iter().try_for_each(|step| step.build(&task))?;
        Ok(task)
    }

    /// Waits for what the node may briefly lack, runs the steps, and has the driver fetch its part.
    pub(super) async fn prepare(&self, mut start: Preparation) -> Result<Prepared, Failure> {
        let task = start.task.clone();
        let driver = self.drivers.get(&task.task().driver);
        wait_for_lease(&task, self.addresses.clone()).await;
        if let Some(driver) = driver {
            wait_for_engine(&task, &**driver, start.history.state.restarts > 0).boxed().await;
        }
        for step in &self.steps {
            step.prepare(&mut start).await?;
        }
        let env = start.env();
        let mut spec = self.spec(&task, &env);
        for step in &self.steps {
            step.configure(&start, &env, &mut spec).await?;
        }
        env.check_size()?;
        drop(env);
        if let Some(driver) = driver {
            let progress = |text| task.note(events::driver(text));
            driver.fetch(&spec, &progress).await.map_err(not_started)?;
        }
        Ok(Prepared { spec, rendered: start.rendered })
    }

    /// Returns what every task has. The steps add its network and its mounts.
    fn spec(&self, context: &TaskContext, env: &TaskEnv) -> TaskSpec {
        let task = env.resolved(context.task());
        let logs = Logs {
            task: task.name.to_string(),
            max_files: task.logs.max_files.into(),
            max_file_bytes: u64::from(task.logs.max_file_size) * MB,
        };
        TaskSpec {
            run: RunId::new(context.assigned.alloc.id, rand::random()),
            names: context.names(),
            ports: Vec::new(),
            resolvers: Default::default(),
            network: None,
            mounts: Vec::new(),
            block_devices: Vec::new(),
            plugin_dir: None,
            limits: limits(context, self.max_processes),
            stop: Stop {
                signal: context.stop_signal,
                timeout: task.kill_timeout.to_std().min(self.max_kill_timeout),
            },
            user: context.user.clone(),
            user_name: Some(task.user.clone()).filter(|name| !name.is_empty()),
            task_dir: context.dir.task_path(&task.name),
            shared_dir: context.dir.path().join(SHARED),
            logs: (!task.logs.disabled).then_some(logs),
            config: task.config.into_iter().collect(),
            env: env.variables.clone(),
        }
    }
}

fn limits(context: &TaskContext, max_processes: Option<u64>) -> Limits {
    let alloc = &context.assigned.alloc;
    let task = context.task();
    let memory = Some(task.resources.memory.0 * MB);
    let (memory_max_bytes, memory_reserved_bytes) = match env::memory_max(alloc, task) {
        MemoryMax::Unset => (memory, None),
        MemoryMax::Unlimited => (None, memory),
        MemoryMax::Limit(most) => (Some(most.0 * MB), memory),
    };
    Limits {
        cpu_shares: env::cpu_mhz(&context.node.description.get(), task),
        cores: alloc.held.cores.get(&task.name).cloned().unwrap_or_default(),
        memory_max_bytes,
        memory_reserved_bytes,
        max_processes,
    }
}
