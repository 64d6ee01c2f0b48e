//! What the rest of the client may ask of a runner.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::oneshot;
use waggon_drivers::{Handle, RunId, Signal, Usage};
use waggon_model::{TaskEvent, TaskName};
use waggon_protocol::alloc_control::RestartTasks;
use waggon_protocol::usage::CheckResult;
use waggon_protocol::{Error, ErrorKind};

use super::Runner;
use crate::allocs::Resident;
use crate::lifecycle::events;
use crate::lifecycle::task::{Delays, Event, Phase, Task};
use crate::sampler::Sampler;
use crate::setting::Setting;

const NO_RUNNING_TASK: &str = "the allocation has no running task";

type Reply<T> = oneshot::Sender<Result<T, Error>>;

/// Where no task is named, all are meant.
pub(crate) enum Command {
    Signal(Option<TaskName>, Signal, Reply<()>),
    Note(Option<TaskName>, TaskEvent),
    Restart(RestartTasks, Delays, Reply<()>),
    Checks(Reply<BTreeMap<String, CheckResult>>),
    Running(Option<TaskName>, Reply<Vec<RunningTask>>),
}

/// A request to restart, which is answered once these runs have ended.
pub(super) struct PendingRestart {
    runs: Vec<RunId>,
    reply: Reply<()>,
}

pub(crate) struct RunningTask {
    pub name: TaskName,
    pub handle: Arc<dyn Handle>,
    pub sampler: Arc<Sampler<Usage>>,
    pub setting: Option<Arc<Setting>>,
}

fn not_running(what: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Conflict, format!("Task not running: {what}"))
}

impl Resident {
    pub(crate) async fn ask<T>(
        &self,
        command: impl FnOnce(Reply<T>) -> Command,
    ) -> Result<T, Error> {
        let (reply, answer) = oneshot::channel();
        // If the runner has ended, the reply is dropped with the command.
        let _ = self.commands.send(command(reply)).await;
        answer.await.unwrap_or_else(|_| Err(not_running("the allocation has ended")))
    }

    /// Adds an event to one task's story, or to every task's. A busy runner may miss it.
    pub(crate) fn note(&self, task: Option<&TaskName>, event: TaskEvent) {
        let _ = self.commands.try_send(Command::Note(task.cloned(), event));
    }

    pub(crate) fn check_task(&self, task: &TaskName) -> Result<(), Error> {
        let report = self.report.borrow();
        if report.tasks.contains_key(task) {
            return Ok(());
        }
        let names: Vec<_> = report.tasks.keys().map(TaskName::as_str).collect();
        Err(Error::invalid(format!(
            "unknown task name {task:?}; the allocation has {}",
            names.join(", ")
        )))
    }
}

impl Runner {
    pub(super) async fn obey(&mut self, command: Command) {
        // A caller that has gone needs no answer.
        match command {
            Command::Note(Some(task), event) => self.step(&task, Event::Note(event)),
            Command::Note(None, event) => self.life.note_for_all(&event, crate::now()),
            Command::Running(task, reply) => drop(reply.send(self.running(task.as_ref()))),
            Command::Checks(reply) => {
                let name = self.orders.assigned.alloc.name();
                let results = self.offering.as_ref().map(|it| it.services.results(&name));
                let _ = reply.send(Ok(results.unwrap_or_default()));
            }
            Command::Restart(tasks, delays, reply) => match self.restart(tasks, delays) {
                Ok(runs) => self.restarts.push(PendingRestart { runs, reply }),
                Err(error) => drop(reply.send(Err(error))),
            },
            Command::Signal(task, signal, reply) => {
                let tasks = self.some_running(task.as_ref());
                for RunningTask { name, handle, .. } in tasks.iter().flatten() {
                    self.step(name, Event::Note(events::signaling(signal, "requested by a user")));
                    handle.signal(signal).await;
                }
                let _ = reply.send(tasks.map(drop));
            }
        }
    }

    /// Returns the runs that are to end.
    fn restart(&mut self, which: RestartTasks, delays: Delays) -> Result<Vec<RunId>, Error> {
        let only = match &which {
            _ if self.life.is_ending() => return Err(not_running("the allocation is stopping")),
            RestartTasks::One(task) => Some(task),
            RestartTasks::Running => None,
            RestartTasks::All => {
                self.life.restart_all(delays);
                return Ok(self.life.tasks.values().filter_map(Task::run).cloned().collect());
            }
        };
        only.map(|task| self.resident.check_task(task)).transpose()?;
        let (mut names, mut runs) = (Vec::new(), Vec::new());
        for (name, task) in &self.life.tasks {
            let can_restart = task.is_running() || matches!(task.phase, Phase::Resting { .. });
            if can_restart && only.is_none_or(|only| only == name) {
                names.push(name.clone());
                runs.extend(task.run().cloned());
            }
        }
        match only {
            Some(task) if names.is_empty() => return Err(not_running(task)),
            None if names.is_empty() => return Err(not_running(NO_RUNNING_TASK)),
            _ => {}
        }
        let context = super::context(&self.node, &self.orders);
        self.due.extend(self.life.restart(&names, delays, &context));
        Ok(runs)
    }

    /// A caller that restarts one allocation after another must not get ahead of them.
    pub(super) fn answer_restarts(&mut self) {
        let is_over = |run: &RunId| self.life.tasks.values().all(|task| task.run() != Some(run));
        let is_due = |it: &mut PendingRestart| it.reply.is_closed() || it.runs.iter().all(is_over);
        for PendingRestart { reply, .. } in self.restarts.extract_if(.., is_due) {
            let _ = reply.send(Ok(()));
        }
    }

    fn running(&self, only: Option<&TaskName>) -> Result<Vec<RunningTask>, Error> {
        only.map(|task| self.resident.check_task(task)).transpose()?;
        let wanted = self.live.iter().filter(|(name, _)| only.is_none_or(|only| only == *name));
        let running = wanted.filter_map(|(name, live)| {
            let (name, handle) = (name.clone(), live.handle.clone()?);
            Some(RunningTask {
                name,
                handle,
                sampler: live.sampler.clone(),
                setting: live.setting.clone(),
            })
        });
        Ok(running.collect())
    }

    fn some_running(&self, only: Option<&TaskName>) -> Result<Vec<RunningTask>, Error> {
        match (self.running(only)?, only) {
            (tasks, Some(task)) if tasks.is_empty() => Err(not_running(task)),
            (tasks, None) if tasks.is_empty() => Err(not_running(NO_RUNNING_TASK)),
            (tasks, _) => Ok(tasks),
        }
    }
}
