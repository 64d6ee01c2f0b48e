//! The thin loop round one allocation's [`Lifecycle`]: wait, step, store, act, report.
//!
//! Promise: the state is stored before any action on it, and an end is reported only after each
//! set-up step has been released or has failed to be. Dropping the loop leaves the tasks running.

mod addresses;
mod arrival;
mod commands;
mod prepare;
mod recovery;
mod release;
mod services;
mod watches;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{AbortHandle, Abortable, BoxFuture, FutureExt, OptionFuture};
use futures::stream::{FuturesUnordered, StreamExt};
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;
use waggon_drivers::{Driver, Found, Handle, Signal, TaskSpec, Usage};
use waggon_host::Sampler;
use waggon_host::networks::OwnAddresses;
use waggon_model::{NetworkStatus, TaskName, Timestamp};
use waggon_node::{Background, Clock, ServerLink};
use waggon_services::NodeConsul;
use waggon_task::{Failure, NodeEnv, TaskContext};
use waggon_task_dns::{ServedTask, TaskDns};

use self::arrival::ArrivalError;
use self::prepare::Prepared;
use crate::allocs::{Allocs, Command, Desired, LocalAlloc, NewAlloc, runs_of};
use crate::drivers::Drivers;
use crate::lifecycle::task::{Action, Event};
use crate::lifecycle::{Actions, Context, Lifecycle};
use crate::outbox::Outbox;
use crate::platform::Disk;
use crate::steps::{AnyStep, Preparation, Update, served_alloc};
use crate::sticky_disks::{Inheritance, StickyDisks};
use crate::store::{Journal, Store};
use crate::users::UserPolicy;

/// A group of so many tasks is steered, stored and reported in microseconds.
const FEW_TASKS: usize = 8;
/// Each round of a runner handles all of its tasks. So a larger group's rounds are this far apart for
/// each task, and take a fixed part of a core however many events there are.
const GATHERING_PER_TASK: Duration = Duration::from_millis(1);

/// What the runners of a node share. Nothing outside this module reads it.
pub(crate) struct Runners {
    /// The set-up steps, in the order in which they prepare a task.
    pub steps: Vec<Box<dyn AnyStep>>,
    pub drivers: Arc<Drivers>,
    pub users: UserPolicy,
    pub max_kill_timeout: Duration,
    /// How many processes and threads a task may have, unless its driver is told otherwise.
    pub max_processes: Option<u64>,
    pub node: Arc<NodeEnv>,
    pub addresses: watch::Receiver<OwnAddresses>,
    pub allocs: Arc<Allocs>,
    pub sticky_disks: Arc<StickyDisks>,
    pub store: Arc<Store>,
    pub outbox: Arc<Outbox>,
    pub link: Arc<ServerLink>,
    pub consul: Arc<NodeConsul>,
    pub dns: Arc<TaskDns>,
    pub clock: Arc<dyn Clock>,
    pub disk: Arc<dyn Disk>,
    /// The name of this boot of the host, if it is known.
    pub boot: Option<String>,
    pub background: Background,
}

impl Runners {
    /// Starts a runner for each allocation.
    pub(crate) fn start(self: &Arc<Self>, allocs: Vec<NewAlloc>) {
        for alloc in allocs {
            self.background.spawn(run(self.clone(), alloc));
        }
    }

    fn now(&self) -> Timestamp {
        self.clock.now()
    }

    fn lifecycle_context<'a>(&self, Desired { assigned, wanted }: &'a Desired) -> Context<'a> {
        Context {
            alloc: &assigned.alloc,
            job: &assigned.job,
            group: assigned.group(),
            wanted: *wanted,
            max_kill_timeout: self.max_kill_timeout,
            now: self.now(),
            random: rand::random(),
        }
    }
}

/// The result of something that was done in the background.
enum Outcome {
    Arrived(Result<Option<Inheritance>, ArrivalError>),
    /// A driver has at last been able to tell what became of a task.
    Found(TaskName, Found),
    Prepared(TaskName, Box<Prepared>),
    Started(TaskName, Arc<dyn Handle>, ServedTask),
    Watched(TaskName, Option<Update>, watches::Watch),
    Event(TaskName, Event),
}

/// What the runner holds for a task between its preparation and its end. None of it is stored.
#[derive(Default)]
struct Live {
    /// The task's preparation, while that goes on.
    work: Option<Work>,
    spec: Option<TaskSpec>,
    /// The steps' watches over its run, by the names of the steps.
    watches: BTreeMap<&'static str, Work>,
    context: Option<Arc<TaskContext>>,
    handle: Option<Arc<dyn Handle>>,
    sampler: Arc<Sampler<Usage>>,
}

/// Background work that ends when this is dropped.
struct Work(AbortHandle);

impl Drop for Work {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Has `work` wake itself once after each of its steps. `FuturesUnordered` gives the thread back only
/// for that, and would otherwise run a step of each of a thousand tasks ahead of a heartbeat.
fn giving_way<T: 'static>(mut work: BoxFuture<'static, T>) -> BoxFuture<'static, T> {
    let mut woke_itself = false;
    Box::pin(std::future::poll_fn(move |context| {
        let polled = work.poll_unpin(context);
        woke_itself = polled.is_pending() && !woke_itself;
        if woke_itself {
            context.waker().wake_by_ref();
        }
        polled
    }))
}

struct Runner {
    runners: Arc<Runners>,
    local: Arc<LocalAlloc>,
    desired: Desired,
    life: Lifecycle,
    journal: Journal,
    is_newly_assigned: bool,
    /// What the journal holds.
    stored: Option<Lifecycle>,
    due: Actions,
    live: BTreeMap<TaskName, Live>,
    offered: Option<Box<services::OfferedServices>>,
    address_missing_since: Option<Instant>,
    restarts: Vec<commands::PendingRestart>,
    background: FuturesUnordered<BoxFuture<'static, Option<Outcome>>>,
}

async fn run(runners: Arc<Runners>, alloc: NewAlloc) {
    let NewAlloc { local, lifecycle: life, mut commands, is_restored } = alloc;
    let mut desired_changes = local.desired.subscribe();
    let desired = desired_changes.borrow_and_update().clone();
    let mut runner = Box::new(Runner {
        journal: runners.store.journal(local.id),
        is_newly_assigned: !is_restored,
        stored: is_restored.then(|| life.clone()),
        runners,
        local,
        desired,
        life,
        due: Actions::new(),
        live: BTreeMap::new(),
        offered: None,
        address_missing_since: None,
        restarts: Vec::new(),
        background: FuturesUnordered::new(),
    });
    if is_restored {
        runner.recover().boxed().await;
    }
    if !runner.life.arrived {
        let arrival = arrival::arrive(runner.runners.clone(), runner.local.clone());
        runner.background.push(arrival.map(|result| Some(Outcome::Arrived(result))).boxed());
    }
    let mut networks = runner.local.network.subscribe();
    let mut addresses = runner.runners.addresses.clone();
    loop {
        let pause = runner.advance().await;
        runner.publish_runs();
        if runner.life.has_ended() {
            return runner.finish(commands).boxed().await;
        }
        runner.report();
        runner.answer_restarts();
        let round_ended = Instant::now();
        tokio::select! {
            Some(outcome) = runner.background.next() => {
                runner.take_outcome(outcome, &mut commands).await;
            }
            Some(command) = commands.recv() => runner.handle_command(command).await,
            news = services::news(&mut runner.offered, &runner.life, runner.desired.assigned.group()) => {
                runner.handle_service_news(news);
            }
            // A group's services wait for its network.
            Ok(()) = networks.changed() => {}
            Ok(()) = addresses.changed() => {}
            Ok(()) = desired_changes.changed() => {
                let desired = desired_changes.borrow_and_update().clone();
                runner.is_newly_assigned |= desired.assigned != runner.desired.assigned;
                runner.desired = desired;
            }
            Some(()) = OptionFuture::from(pause.map(tokio::time::sleep)) => {}
        }
        if runner.life.tasks.len() > FEW_TASKS {
            runner.gather(round_ended, &mut commands).boxed().await;
        }
    }
}

impl Runner {
    fn step(&mut self, task: &TaskName, event: Event) {
        self.due.extend(self.life.step(
            task,
            event,
            &self.runners.lifecycle_context(&self.desired),
        ));
    }

    async fn take_outcome(
        &mut self,
        outcome: Option<Outcome>,
        commands: &mut mpsc::Receiver<Command>,
    ) {
        let Some(outcome) = outcome else { return };
        // What the work noted on its way belongs before its outcome in the task's story.
        for command in Vec::from_iter(std::iter::from_fn(|| commands.try_recv().ok())) {
            self.handle_command(command).await;
        }
        self.absorb(outcome).boxed().await;
    }

    /// Takes in what else happens until the next round is due, so that one round serves it all.
    async fn gather(&mut self, round_ended: Instant, commands: &mut mpsc::Receiver<Command>) {
        let due = round_ended + GATHERING_PER_TASK * self.life.tasks.len() as u32;
        loop {
            tokio::select! {
                biased;
                () = tokio::time::sleep_until(due) => return,
                Some(command) = commands.recv() => self.handle_command(command).await,
                Some(outcome) = self.background.next() => self.take_outcome(outcome, commands).await,
            }
        }
    }

    /// Does all that is due, and says how long it is until something else is.
    async fn advance(&mut self) -> Option<Duration> {
        self.note_boot();
        loop {
            self.sync_services();
            self.due.extend(self.life.steer(&self.runners.lifecycle_context(&self.desired)));
            self.sync_services();
            let had_ended = self.stored.as_ref().is_some_and(Lifecycle::has_ended);
            let grace_period = if had_ended { None } else { self.judge_addresses() };
            let context = self.runners.lifecycle_context(&self.desired);
            let pause = self.life.deadline(&context).map(|deadline| deadline.since(context.now));
            let pause = pause.into_iter().chain(grace_period).min();
            self.save().await;
            if self.due.is_empty() {
                return pause;
            }
            for (task, action) in std::mem::take(&mut self.due) {
                self.act(task, action).await;
            }
        }
    }

    async fn save(&mut self) {
        if !self.is_newly_assigned && self.stored.as_ref() == Some(&self.life) {
            return;
        }
        let (mut journal, life) = (self.journal.clone(), self.life.clone());
        let is_new = self.is_newly_assigned;
        let is_quick = !is_new && life.tasks.len() <= FEW_TASKS && !journal.is_due_for_rewrite();
        let assigned = self.desired.assigned.clone();
        let save = move || journal.save(&assigned, is_new, &life).map(|()| (journal, life));
        let saved = if is_quick { save() } else { self.runners.disk.blocking(save).await };
        match saved {
            Ok((journal, life)) => {
                self.journal = journal;
                self.stored = Some(life);
                self.is_newly_assigned = false;
            }
            // Tasks must still stop on a full disk. A start that went unrecorded is swept up later.
            Err(error) => {
                self.journal.distrust();
                tracing::error!(alloc = %self.local.id, "cannot store its state: {error}");
            }
        }
    }

    /// A start is background work, so its run is published before it has a process.
    fn publish_runs(&self) {
        let now = runs_of(&self.life, |task| self.handle(task));
        self.local.runs.send_if_modified(|runs| std::mem::replace(runs, now) != *runs);
    }

    fn report(&self) {
        let last = || self.local.report.borrow().network.clone();
        let network = self.network_status().or_else(last);
        let report = Arc::new(waggon_model::Report {
            network,
            ..self.life.report(self.desired.assigned.group())
        });
        if *self.local.report.borrow() != report {
            tracing::debug!(alloc = %self.local.id, status = ?report.status, "allocation changed");
            self.local.report.send_replace(report.clone());
            self.runners.outbox.post(self.local.id, report);
        }
    }

    fn network_status(&self) -> Option<NetworkStatus> {
        let network = self.local.network.borrow().clone()?;
        Some(NetworkStatus {
            interface: network.interface.as_str().into(),
            address: network.address?,
        })
    }

    fn driver(&self, task: &TaskName) -> Option<Arc<dyn Driver>> {
        self.runners
            .drivers
            .get(&self.desired.assigned.group().task(task.as_str())?.driver)
            .cloned()
    }

    fn handle(&self, task: &TaskName) -> Option<Arc<dyn Handle>> {
        self.live.get(task)?.handle.clone()
    }

    fn in_background(&mut self, work: impl Future<Output = Outcome> + Send + 'static) -> Work {
        let (handle, registration) = AbortHandle::new_pair();
        let work = Abortable::new(work, registration).map(Result::ok).boxed();
        let is_crowded = self.life.tasks.len() > FEW_TASKS;
        self.background.push(if is_crowded { giving_way(work) } else { work });
        Work(handle)
    }

    async fn act(&mut self, task: TaskName, action: Action) {
        match action {
            Action::Prepare => self.prepare(task).await,
            Action::AbandonPreparation => drop(self.live.remove(&task)),
            Action::Start => self.start(task),
            Action::SendStopSignal => {
                self.await_withdrawal().await;
                let context = self.live.get(&task).and_then(|live| live.context.as_ref());
                match (context.and_then(|context| context.stop_signal), self.handle(&task)) {
                    (None, Some(handle)) => handle.ask_to_stop().await,
                    (Some(signal), _) => self.signal(&task, signal).await,
                    (None, None) => {}
                }
            }
            Action::Kill => self.signal(&task, Signal::KILL).await,
            Action::Forget(run) => {
                self.live.remove(&task);
                self.driver(&task).inspect(|driver| driver.forget(&run));
            }
        }
    }

    fn signal(&self, task: &TaskName, signal: Signal) -> impl Future<Output = ()> + use<> {
        let handle = self.handle(task);
        async move {
            if let Some(handle) = handle {
                handle.signal(signal).await;
            }
        }
    }

    /// Building blocks on the user database and the disk, so it runs on another thread. The runner
    /// waits, because a mount that finished after the allocation's end would stay.
    async fn build(&mut self, task: &TaskName) -> Result<Arc<TaskContext>, Failure> {
        let runners = self.runners.clone();
        let assigned = self.desired.assigned.clone();
        let name = task.clone();
        let events = self.local.events.clone();
        let built = self.runners.disk.blocking(move || Ok(runners.build(assigned, &name, events)));
        let context = Arc::new(built.await.map_err(Failure::transient)??);
        self.live.entry(task.clone()).or_default().context = Some(context.clone());
        Ok(context)
    }

    async fn prepare(&mut self, task: TaskName) {
        let context = match self.build(&task).await {
            Ok(context) => context,
            Err(failure) => return self.step(&task, Event::Failed(failure)),
        };
        let start = Preparation {
            task: context,
            alloc: self.local.clone(),
            history: self.life.tasks.get(&task).cloned().unwrap_or_default(),
            variables: Default::default(),
            rendered: Vec::new(),
            claimed: Vec::new(),
        };
        let runners = self.runners.clone();
        let name = task.clone();
        let work = self.in_background(async move {
            match runners.prepare(start).await {
                Ok(prepared) => Outcome::Prepared(name, Box::new(prepared)),
                Err(failure) => Outcome::Event(name, Event::Failed(failure)),
            }
        });
        self.live.entry(task).or_default().work = Some(work);
    }

    fn start(&mut self, task: TaskName) {
        let spec = self.live.get_mut(&task).and_then(|live| live.spec.take());
        let Some((spec, driver)) = spec.zip(self.driver(&task)) else {
            return self.step(&task, Event::NeverStarted);
        };
        let dns = self.runners.dns.clone();
        let alloc = served_alloc(&self.local);
        let start = async move {
            match dns.start_served(&alloc, &*driver, spec).await {
                Ok((handle, served)) => Outcome::Started(task, handle, served),
                Err(error) => Outcome::Event(task, Event::Failed(prepare::not_started(error))),
            }
        };
        self.background.push(start.map(Some).boxed());
    }

    async fn absorb(&mut self, outcome: Outcome) {
        match outcome {
            Outcome::Arrived(Ok(None)) => self.life.arrived = true,
            Outcome::Arrived(Ok(Some(inheritance))) => self.take_disk(inheritance).await,
            Outcome::Arrived(Err(error)) => self.life.fail(&error.to_string(), self.runners.now()),
            Outcome::Found(task, found) => self.take_back(task, found).await,
            Outcome::Prepared(task, prepared) => {
                let Prepared { spec, rendered } = *prepared;
                if let Some(stored) = self.life.tasks.get_mut(&task) {
                    stored.has_artifacts = true;
                    stored.rendered = rendered;
                }
                self.step(&task, Event::Prepared(spec.run.clone()));
                self.live.entry(task).or_default().spec = Some(spec);
            }
            Outcome::Started(task, handle, served) => self.attach(task, handle, Some(served)),
            Outcome::Watched(task, update, watch) => self.take_update(&task, update, watch),
            Outcome::Event(task, event) => self.step(&task, event),
        }
    }

    /// Follows a run to its end. `served` is `None` for a run that an earlier agent started.
    fn attach(&mut self, task: TaskName, handle: Arc<dyn Handle>, served: Option<ServedTask>) {
        self.step(&task, Event::Started(handle.started_at().into()));
        self.live.entry(task.clone()).or_default().handle = Some(handle.clone());
        self.start_watches(&task, served.is_none());
        let dns = self.runners.dns.clone();
        let local = self.local.clone();
        let exit = async move {
            let served = match served {
                Some(served) => served,
                None => dns.serve_task(&served_alloc(&local), &*handle).boxed().await,
            };
            let exit = dns.serve_until_exit(&*handle, served).await;
            Some(Outcome::Event(task, Event::Exited(exit)))
        };
        self.background.push(exit.boxed());
    }
}
