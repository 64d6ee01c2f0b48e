//! `job restart`: restarts or replaces a job's allocations, in batches.

use anyhow::{Context, Result, bail, ensure};
use reqwest::Method;
use serde_json::json;
use waggon_model::{ClientStatus, Duration};
use waggon_protocol::views::{AllocStub, AllocView, DesiredStatus};

use crate::cli::connection::Connection;
use crate::cli::{Command, Exit, confirm, report};
use crate::output::Detail;

#[derive(clap::Args)]
pub(in crate::cli) struct Restart {
    /// The job's ID, or the start of it
    job: String,
    /// Only this group's allocations
    #[arg(long)]
    group: Vec<String>,
    /// Only this task
    #[arg(long, conflicts_with_all = ["all_tasks", "reschedule"])]
    task: Vec<String>,
    /// Also run the tasks that have ended, such as prestart hooks
    #[arg(long, conflicts_with = "reschedule")]
    all_tasks: bool,
    /// Replace each allocation, instead of restarting it where it is
    #[arg(long)]
    reschedule: bool,
    /// How many at once: a number, or a percentage such as 25%
    #[arg(long, value_name = "SIZE", default_value = "1")]
    batch_size: String,
    /// How long to wait between batches, or `ask`
    #[arg(long, value_name = "DURATION", default_value = "0s")]
    batch_wait: String,
    /// What to do when one cannot be restarted
    #[arg(long, value_parser = ["ask", "fail"], default_value = "ask")]
    on_error: String,
    /// Signal the tasks without waiting for their shutdown_delay
    #[arg(long, requires = "reschedule")]
    no_shutdown_delay: bool,
    /// Answer yes to every question
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    detail: Detail,
}

impl Command for Restart {
    fn run(self, agent: &Connection) -> Result<Exit> {
        let pause = (self.batch_wait != "ask")
            .then(|| self.batch_wait.parse::<Duration>())
            .transpose()
            .context("-batch-wait")?;
        let job = agent.find_job(&self.job)?;
        let allocs = self.choose(job.get("/allocations")?)?;
        let mut exit = Exit::OK;
        for (number, batch) in allocs.chunks(self.batch_size(allocs.len())?).enumerate() {
            match pause {
                _ if number == 0 => {}
                Some(pause) => std::thread::sleep(pause.to_std()),
                None => ensure!(
                    self.yes || confirm("Go on with the next batch?")?,
                    "the restart was cancelled"
                ),
            }
            let errors: Vec<_> = std::thread::scope(|scope| {
                let begin = |alloc| {
                    let (this, agent) = (&self, job.agent.clone());
                    scope.spawn(move || this.restart(&agent, alloc))
                };
                let running: Vec<_> = batch.iter().map(begin).collect();
                running.into_iter().filter_map(|thread| thread.join().ok()?.err()).collect()
            });
            errors.iter().for_each(|error| exit = report(error, Exit::FAILED));
            if !errors.is_empty()
                && (self.on_error == "fail" || !(self.yes || confirm("Go on in spite of that?")?))
            {
                return Ok(exit);
            }
        }
        say!("{} allocation(s) of job {:?} were dealt with", allocs.len(), job.stub.id);
        Ok(exit)
    }
}

impl Restart {
    fn choose(&self, mut allocs: Vec<AllocStub>) -> Result<Vec<AllocStub>> {
        allocs.retain(|it| {
            it.client_status == ClientStatus::Running && it.desired_status == DesiredStatus::Run
        });
        for group in &self.group {
            ensure!(
                allocs.iter().any(|it| it.task_group.as_str() == group),
                "no allocation of group {group:?} is running"
            );
        }
        allocs.retain(|it| {
            self.group.is_empty() || self.group.iter().any(|name| name == it.task_group.as_str())
        });
        for task in &self.task {
            ensure!(
                allocs.iter().any(|it| it.task_states.contains_key(task.as_str())),
                "no running allocation has the task {task:?}"
            );
        }
        allocs.retain(|it| {
            self.task.is_empty()
                || self.task.iter().any(|name| it.task_states.contains_key(name.as_str()))
        });
        allocs.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(allocs)
    }

    fn batch_size(&self, total: usize) -> Result<usize> {
        let size = match self.batch_size.strip_suffix('%') {
            Some(percent) => percent
                .parse::<usize>()
                .ok()
                .filter(|it| *it <= 100)
                .map(|it| (total.max(1) * it).div_ceil(100)),
            None => self.batch_size.parse().ok(),
        };
        size.filter(|size| *size > 0).with_context(|| {
            format!("-batch-size {:?} is not a number or a percentage above 0", self.batch_size)
        })
    }

    fn restart(&self, agent: &Connection, alloc: &AllocStub) -> Result<()> {
        say!("Restarting allocation {:?} ({})", self.detail.id(alloc.id), alloc.name);
        if self.reschedule {
            return self.replace(agent, alloc);
        }
        let named = self
            .task
            .iter()
            .map(String::as_str)
            .filter(|name| alloc.task_states.contains_key(*name));
        for task in named.chain(self.task.is_empty().then_some("")) {
            let body = json!({"TaskName": task, "AllTasks": self.all_tasks});
            agent
                .request(Method::PUT, format!("client/allocation/{}/restart", alloc.id))
                .json(&body)?
                .send()?;
        }
        Ok(())
    }

    /// Returns when the replacement runs.
    fn replace(&self, agent: &Connection, alloc: &AllocStub) -> Result<()> {
        agent
            .request(Method::PUT, format!("allocation/{}/stop", alloc.id))
            .with("no_shutdown_delay", self.no_shutdown_delay)
            .send()?;
        let (mut id, mut index) = (alloc.id, 0);
        loop {
            let AllocView { stub, .. } =
                agent.query(format!("allocation/{id}")).read_past(&mut index)?;
            match (stub.next_allocation, stub.client_status) {
                (Some(next), _) => (id, index) = (next, 0),
                (None, status) if id == alloc.id && status.has_ended() => {
                    bail!("allocation {} has no replacement yet; see `job status`", id.short())
                }
                (None, _) if id == alloc.id => {}
                (None, ClientStatus::Running | ClientStatus::Complete) => return Ok(()),
                (None, ClientStatus::Pending) => {}
                (None, status) => bail!("the replacement {} is {status}", id.short()),
            }
        }
    }
}
