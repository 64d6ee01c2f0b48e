//! The thin loop round one allocation's [`Lifecycle`]: wait, step, store, act, report.
//!
//! Promise: the state is stored before any action on it, and an end is reported only after the
//! allocation's secrets are gone. Dropping the loop leaves the tasks running.

mod addresses;
mod arrival;
mod commands;
mod prepare;
mod recovery;
mod services;
mod templates;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::{AbortHandle, Abortable, BoxFuture, FutureExt, OptionFuture};
use futures::stream::{FuturesUnordered, StreamExt};
use tokio::sync::mpsc;
use waggon_drivers::{Driver, Found, Handle, Signal, TaskSpec, Usage};
use waggon_model::TaskName;

pub(crate) use self::commands::{Command, RunningTask};
use self::prepare::Prepared;
use crate::allocs::{Orders, Resident};
use crate::blocking;
use crate::dns::Served;
use crate::lifecycle::task::{Action, Event, Failure};
use crate::lifecycle::{Actions, Context, Lifecycle};
use crate::node::Node;
use crate::sampler::Sampler;
use crate::setting::{Setting, passing};
use crate::store::Journal;

/// The result of something that was done in the background.
enum Outcome {
    Arrived(Result<Option<arrival::Inheritance>, String>),
    /// A driver has at last been able to tell what became of a task.
    Found(TaskName, Found),
    Prepared(TaskName, Box<Prepared>),
    Started(TaskName, Arc<dyn Handle>, Served),
    Rendered(TaskName, templates::Rendering),
    Event(TaskName, Event),
}

/// What the runner holds for a task between its preparation and its end. None of it is stored.
#[derive(Default)]
struct Live {
    /// Its preparation, while that goes on.
    work: Option<Work>,
    spec: Option<TaskSpec>,
    template_watches: templates::Watches,
    credentials_watch: Option<Work>,
    /// For a proxy.
    mesh_watch: Option<Work>,
    setting: Option<Arc<Setting>>,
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

struct Runner {
    node: Arc<Node>,
    resident: Arc<Resident>,
    orders: Orders,
    life: Lifecycle,
    journal: Journal,
    is_newly_assigned: bool,
    /// What the journal holds.
    stored: Option<Lifecycle>,
    due: Actions,
    live: BTreeMap<TaskName, Live>,
    offering: Option<Box<services::Offering>>,
    address_missing_since: Option<tokio::time::Instant>,
    restarts: Vec<commands::PendingRestart>,
    background: FuturesUnordered<BoxFuture<'static, Option<Outcome>>>,
}

pub(crate) async fn run(
    node: Arc<Node>,
    resident: Arc<Resident>,
    life: Lifecycle,
    mut commands: mpsc::Receiver<Command>,
    is_restored: bool,
) {
    let mut new_orders = resident.orders.subscribe();
    let orders = new_orders.borrow_and_update().clone();
    let mut runner = Box::new(Runner {
        journal: node.store.journal(resident.id),
        is_newly_assigned: !is_restored,
        stored: is_restored.then(|| life.clone()),
        node,
        resident,
        orders,
        life,
        due: Actions::new(),
        live: BTreeMap::new(),
        offering: None,
        address_missing_since: None,
        restarts: Vec::new(),
        background: FuturesUnordered::new(),
    });
    if is_restored {
        runner.recover().boxed().await;
    }
    if !runner.life.arrived {
        let arrival = arrival::arrive(runner.node.clone(), runner.resident.clone());
        runner.background.push(arrival.map(|result| Some(Outcome::Arrived(result))).boxed());
    }
    let mut networks = runner.resident.network.subscribe();
    let mut addresses = runner.node.addresses.subscribe();
    loop {
        let pause = runner.advance().await;
        if runner.life.has_ended() {
            return runner.finish().await;
        }
        runner.report();
        runner.answer_restarts();
        tokio::select! {
            Some(outcome) = runner.background.next() => {
                let Some(outcome) = outcome else { continue };
                // What the work noted on its way belongs before its outcome in the task's story.
                for command in Vec::from_iter(std::iter::from_fn(|| commands.try_recv().ok())) {
                    runner.obey(command).await;
                }
                runner.absorb(outcome).boxed().await;
            }
            Some(command) = commands.recv() => runner.obey(command).await,
            news = services::news(&mut runner.offering, &runner.life, runner.orders.assigned.group()) => {
                runner.hear(news);
            }
            // A group's services wait for its network.
            Ok(()) = networks.changed() => {}
            Ok(()) = addresses.changed() => {}
            Ok(()) = new_orders.changed() => {
                let orders = new_orders.borrow_and_update().clone();
                runner.is_newly_assigned |= orders.assigned != runner.orders.assigned;
                runner.orders = orders;
            }
            Some(()) = OptionFuture::from(pause.map(tokio::time::sleep)) => {}
        }
    }
}

fn context<'a>(node: &Node, Orders { assigned, wanted }: &'a Orders) -> Context<'a> {
    Context {
        alloc: &assigned.alloc,
        job: &assigned.job,
        group: assigned.group(),
        wanted: *wanted,
        max_kill_timeout: node.config.max_kill_timeout,
        now: crate::now(),
        random: rand::random(),
    }
}

impl Runner {
    fn step(&mut self, task: &TaskName, event: Event) {
        self.due.extend(self.life.step(task, event, &context(&self.node, &self.orders)));
    }

    /// Does all that is due, and says how long it is until something else is.
    async fn advance(&mut self) -> Option<std::time::Duration> {
        self.note_boot();
        loop {
            self.sync_services();
            self.due.extend(self.life.steer(&context(&self.node, &self.orders)));
            self.sync_services();
            let had_ended = self.stored.as_ref().is_some_and(Lifecycle::has_ended);
            let patience = if had_ended { None } else { self.judge_addresses() };
            let context = context(&self.node, &self.orders);
            let pause = self.life.deadline(&context).map(|deadline| deadline.since(context.now));
            let pause = pause.into_iter().chain(patience).min();
            self.save();
            if self.due.is_empty() {
                return pause;
            }
            for (task, action) in std::mem::take(&mut self.due) {
                self.act(task, action).await;
            }
        }
    }

    fn save(&mut self) {
        if self.is_newly_assigned || self.stored.as_ref() != Some(&self.life) {
            // Tasks must still stop on a full disk. A start that went unrecorded is swept up later.
            match self.journal.save(&self.orders.assigned, self.is_newly_assigned, &self.life) {
                Ok(()) => (self.stored, self.is_newly_assigned) = (Some(self.life.clone()), false),
                Err(error) => {
                    tracing::error!(alloc = %self.resident.id, "cannot store its state: {error}")
                }
            }
        }
    }

    fn report(&self) {
        let last = || self.resident.report.borrow().network.clone();
        let network = crate::network::status(&self.resident).or_else(last);
        let report = Arc::new(waggon_model::Report {
            network,
            ..self.life.report(self.orders.assigned.group())
        });
        if *self.resident.report.borrow() != report {
            tracing::debug!(alloc = %self.resident.id, status = ?report.status, "allocation changed");
            self.resident.report.send_replace(report.clone());
            self.node.outbox.post(self.resident.id, report);
        }
    }

    async fn finish(&mut self) {
        self.background.clear();
        self.node.keyring.close(&self.node, self.resident.id);
        crate::network::release(&self.node, &self.resident).boxed().await;
        let dir = self.resident.dir.clone();
        let _ = tokio::task::spawn_blocking(move || dir.drop_secrets()).await;
        self.report();
    }

    fn driver(&self, task: &TaskName) -> Option<Arc<dyn Driver>> {
        self.node.driver(&self.orders.assigned.group().task(task.as_str())?.driver).cloned()
    }

    fn handle(&self, task: &TaskName) -> Option<Arc<dyn Handle>> {
        self.live.get(task)?.handle.clone()
    }

    fn in_background(&mut self, work: impl Future<Output = Outcome> + Send + 'static) -> Work {
        let (handle, registration) = AbortHandle::new_pair();
        self.background.push(Abortable::new(work, registration).map(Result::ok).boxed());
        Work(handle)
    }

    async fn act(&mut self, task: TaskName, action: Action) {
        match action {
            Action::Prepare => self.prepare(task).await,
            Action::AbandonPreparation => drop(self.live.remove(&task)),
            Action::Start => self.start(task),
            Action::SendStopSignal => {
                self.await_withdrawal().await;
                let setting = self.live.get(&task).and_then(|live| live.setting.as_ref());
                match (setting.and_then(|setting| setting.stop_signal), self.handle(&task)) {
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

    /// Blocks on the user database and the disk, so it runs on another thread. The runner waits,
    /// because a mount that finished after the allocation's end would stay.
    async fn set_up(&mut self, task: &TaskName) -> Result<Arc<Setting>, Failure> {
        let (node, assigned, name) =
            (self.node.clone(), self.orders.assigned.clone(), task.clone());
        let made = blocking(move || Ok(Setting::set_up(node, assigned, &name))).await;
        let setting = Arc::new(made.map_err(passing)??);
        self.live.entry(task.clone()).or_default().setting = Some(setting.clone());
        Ok(setting)
    }

    async fn prepare(&mut self, task: TaskName) {
        let setting = match self.set_up(&task).await {
            Ok(setting) => setting,
            Err(failure) => return self.step(&task, Event::Failed(failure)),
        };
        let (name, resident) = (task.clone(), self.resident.clone());
        let before = self.life.tasks.get(&task).cloned().unwrap_or_default();
        let work = self.in_background(async move {
            match setting.prepare(resident, before).await {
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
        let (node, resident) = (self.node.clone(), self.resident.clone());
        let start = async move {
            match crate::dns::start_served(&node, &resident, &*driver, spec).await {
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
            Outcome::Found(task, found) => self.take_back(task, found).await,
            Outcome::Arrived(Err(why)) => self.life.fail(&why, crate::now()),
            Outcome::Prepared(task, prepared) => {
                let Prepared { spec, rendered } = *prepared;
                self.life
                    .tasks
                    .entry(task.clone())
                    .and_modify(|task| (task.has_artifacts, task.rendered) = (true, rendered));
                self.step(&task, Event::Prepared(spec.run.clone()));
                self.live.entry(task).or_default().spec = Some(spec);
            }
            Outcome::Started(task, handle, served) => {
                self.attach(task.clone(), handle, Some(served));
                self.watch_templates_from_start(&task);
            }
            Outcome::Rendered(task, rendering) => self.take_rendering(&task, rendering),
            Outcome::Event(task, event) => self.step(&task, event),
        }
    }

    fn attach(&mut self, task: TaskName, handle: Arc<dyn Handle>, served: Option<Served>) {
        self.step(&task, Event::Started(handle.started_at().into()));
        self.live.entry(task.clone()).or_default().handle = Some(handle.clone());
        self.watch_credentials(&task, handle.clone());
        self.watch_mesh(&task);
        let exit =
            crate::dns::serve_until_exit(self.node.clone(), self.resident.clone(), handle, served);
        let exit = exit.map(|exit| Some(Outcome::Event(task, Event::Exited(exit))));
        self.background.push(exit.boxed());
    }

    fn watch_mesh(&mut self, task: &TaskName) {
        let setting = self.live.get(task).and_then(|it| it.setting.clone());
        let Some(setting) = setting.filter(|it| crate::mesh::is_proxy(it)) else { return };
        let (name, kept) = (task.clone(), crate::mesh::keep_current(setting));
        let work = self.in_background(kept.map(|event| Outcome::Event(name, event)));
        self.live.entry(task.clone()).or_default().mesh_watch = Some(work);
    }

    fn watch_credentials(&mut self, task: &TaskName, handle: Arc<dyn Handle>) {
        let credentials =
            self.live.get(task).and_then(|it| it.setting.as_ref()?.credentials.clone());
        let Some(credentials) = credentials.filter(|it| it.can_change()) else { return };
        let (name, resident) = (task.clone(), self.resident.clone());
        let work = self.in_background(async move {
            Outcome::Event(
                name,
                Event::Restart(credentials.next_restart(&*handle, &resident).await),
            )
        });
        self.live.entry(task.clone()).or_default().credentials_watch = Some(work);
    }
}
