//! A client without processes. It speaks the real protocol, and its tasks are entries in a table
//! that start, turn healthy, fail and stop after random pauses.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{sleep, timeout};
use waggon_cluster::simulation::ip;
use waggon_model::{
    Alloc, AllocId, Capacity, ClientStatus, DriverStatus, Health, HostAddress, NetworkRule, NodeId,
    NodeInfo, Report, Secret,
};
use waggon_protocol::node_link::{
    Assignment, Heartbeat, RegisterNode, ReportAllocs, WatchAssignment,
};
use waggon_protocol::storage_link::{AwaitMount, CallController, MountVerdict, UnmountVolume};
use waggon_protocol::{Answer, Call, Error, ErrorKind, Options, Request, Service};

use super::storage::{Array, plugin_on};
use crate::World;

const TICK: Duration = Duration::from_millis(50);
/// As the real client's.
const CALL_TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) struct Machine {
    info: Arc<NodeInfo>,
    memory: Mutex<Memory>,
    array: Arc<Array>,
}

#[derive(Default)]
struct Memory {
    tasks: BTreeMap<AllocId, Task>,
    /// The index of the newest assignment.
    seen: u64,
    is_reliable: bool,
}

struct Task {
    alloc: Arc<Alloc>,
    is_batch: bool,
    is_wanted: bool,
    /// The servers gave it up while the node was down, so they may have given its room away.
    was_lost: bool,
    /// Its volume is mounted, and was attached at this index.
    mount: Option<u64>,
    report: Report,
}

pub(crate) fn node_id(host: u8) -> NodeId {
    NodeId::from_u128(host.into())
}

async fn in_time<T>(call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    timeout(CALL_TIMEOUT, call).await.map_err(Error::interrupted)?
}

impl Machine {
    pub(crate) fn add(world: &mut World, host: u8, array: Arc<Array>) -> Arc<Self> {
        let mut info = NodeInfo::bare(node_id(host), &format!("c{host}"));
        info.total = Capacity::new(1000, 1000, 1_000_000);
        let driver = DriverStatus { healthy: true, ..DriverStatus::default() };
        info.drivers.insert("raw_exec".into(), driver);
        let rule = NetworkRule { network: "default".into(), ..NetworkRule::default() };
        let (interface, mac) = ("eth0".into(), Default::default());
        info.networks.addresses.push(HostAddress { ip: ip(host), interface, mac, rule });
        info.storage = plugin_on(&info.name);
        let machine = Arc::new(Self { info: Arc::new(info), memory: Mutex::default(), array });
        let booted = machine.clone();
        world.add_client(host, move |link, seed| {
            link.serve(booted.clone());
            booted.clone().boot(link, seed)
        });
        machine
    }

    pub(crate) fn stop_failing(&self) {
        self.memory.lock().is_reliable = true;
    }

    pub(crate) fn running(&self) -> Vec<AllocId> {
        self.memory.lock().running().map(|task| task.alloc.id).collect()
    }

    /// A controller must not take a volume from under a task that the servers believe in.
    pub(crate) fn assert_has_its_volumes(&self) {
        for claim in self.memory.lock().running().flat_map(|task| &task.alloc.held.volumes) {
            assert!(self.array.is_attached(&claim.volume, &self.info.name), "{claim:?} was taken");
        }
    }

    async fn mount_volumes(&self, servers: &dyn Service) {
        let waiting = Vec::from_iter(self.memory.lock().tasks.values().filter_map(|task| {
            let claim = task.alloc.held.volumes.first()?;
            let waits = task.mount.is_none() && !task.report.status.has_ended();
            waits.then(|| (task.alloc.id, claim.key(&task.alloc.job)))
        }));
        for (alloc, volume) in waiting {
            let (node, secret, id) = (self.info.id, Secret::new("secret"), volume.id.clone());
            let request = AwaitMount { node, secret, alloc, volume, known_reason: None };
            if let Ok(Ok(MountVerdict::Mount(grant))) =
                timeout(10 * TICK, servers.ask(request)).await
                && self.array.is_attached(&id, &self.info.name)
            {
                self.memory.lock().mount(alloc, &id, grant.attached_at);
            }
        }
    }

    async fn boot(self: Arc<Self>, servers: Arc<dyn Service>, seed: u64) {
        let mut rng = SmallRng::seed_from_u64(seed);
        // Tasks outlive their agent. A power cut takes them, and their unsynced journals too.
        if rng.random() {
            self.memory.lock().tasks.clear();
        }
        let work = async {
            loop {
                sleep(TICK).await;
                self.memory.lock().advance(&mut rng, &self.info);
            }
        };
        let stay_connected = async {
            loop {
                let Err(_) = self.session(&*servers).await;
                sleep(4 * TICK).await;
            }
        };
        let mounts = async {
            loop {
                sleep(TICK).await;
                self.mount_volumes(&*servers).await;
            }
        };
        tokio::select! { biased; () = work => {}, () = stay_connected => {}, () = mounts => {} }
    }

    async fn session(&self, servers: &dyn Service) -> Result<Infallible, Error> {
        let (node, secret) = (self.info.id, || Secret::new("secret"));
        let request = RegisterNode {
            info: self.info.clone(),
            secret: secret(),
            holds_work_of: None,
            join_token: None,
            mounts: None,
        };
        let registered = in_time(servers.ask(request)).await?;
        self.memory.lock().hear(registered.stamp.index);
        let heartbeats = async {
            let mut lease = registered.lease;
            loop {
                sleep(lease.ttl / 2).await;
                lease = in_time(servers.ask(Heartbeat { node, secret: secret() })).await?;
            }
        };
        let follow = async {
            let options = Options { min_index: registered.stamp.index, ..Options::default() };
            let watch = WatchAssignment { node, secret: secret() };
            let ((), mut stream) = in_time(servers.open(watch, options)).await?;
            let ended = || Error::unavailable("the stream ended");
            let first = stream.next().await.ok_or_else(ended)??;
            self.memory.lock().take(first);
            let rest = async {
                loop {
                    let next = stream.next().await.ok_or_else(ended)??;
                    self.memory.lock().take(next);
                }
            };
            tokio::select! { biased; end = rest => end, end = self.report(servers, secret()) => end }
        };
        tokio::select! { biased; end = heartbeats => end, end = follow => end }
    }

    async fn report(&self, servers: &dyn Service, secret: Secret) -> Result<Infallible, Error> {
        let mut sent = BTreeMap::<AllocId, Arc<Report>>::new();
        loop {
            let reports: Vec<_> = (self.memory.lock().tasks.iter())
                .filter(|(id, task)| sent.get(*id).is_none_or(|it| **it != task.report))
                .map(|(id, task)| (*id, Arc::new(task.report.clone())))
                .collect();
            if !reports.is_empty() {
                sent.extend(reports.clone());
                let request = ReportAllocs { node: self.info.id, secret: secret.clone(), reports };
                in_time(servers.ask(request)).await?;
            }
            sleep(TICK).await;
        }
    }
}

impl Service for Machine {
    fn call(&self, call: Call) -> BoxFuture<'_, Result<Answer, Error>> {
        Box::pin(async move {
            if call.name == CallController::NAME {
                let request: CallController = call.body.take()?;
                return self.array.answer(request.call).await.map(Answer::new);
            } else if call.name != UnmountVolume::NAME {
                return Err(Error::new(ErrorKind::Unsupported, call.name));
            }
            let UnmountVolume { allocs, .. } = call.body.take()?;
            let memory = self.memory.lock();
            let mut tasks = allocs.iter().filter_map(|id| memory.tasks.get(id));
            match tasks.all(|task| task.report.status.has_ended()) {
                true => Ok(Answer::new(())),
                false => Err(Error::unavailable("a task still has the volume")),
            }
        })
    }
}

impl Memory {
    /// As the real client does, it first waits for what was mounted before the volume was away.
    fn mount(&mut self, alloc: AllocId, volume: &str, attached_at: u64) {
        let is_user = |task: &&Task| {
            task.alloc.held.volumes.iter().any(|claim| claim.volume == volume)
                && !task.report.status.has_ended()
        };
        let other = self.tasks.values().filter(is_user).find_map(|task| task.mount);
        assert_ne!(other, Some(attached_at), "two writers have {volume}");
        if let Some(task) = self.tasks.get_mut(&alloc).filter(|_| other.is_none()) {
            task.mount = Some(attached_at);
        }
    }

    fn running(&self) -> impl Iterator<Item = &Task> {
        self.tasks.values().filter(|task| task.report.status == ClientStatus::Running)
    }

    /// The real client refuses servers that are behind it, so it would never come back.
    fn hear(&mut self, index: u64) {
        assert!(index >= self.seen, "a client was told of index {index} after {}", self.seen);
        self.seen = index;
    }

    fn take(&mut self, assignment: Assignment) {
        self.hear(assignment.stamp.index);
        for (id, task) in &mut self.tasks {
            let is_unlisted = assignment.whole && assignment.allocs.iter().all(|it| it.id != *id);
            if is_unlisted || assignment.removed.contains(id) {
                (task.is_wanted, task.was_lost) = (false, true);
            }
        }
        for alloc in assignment.allocs {
            let task = self.tasks.entry(alloc.id).or_insert_with(|| Task {
                alloc: alloc.clone(),
                is_batch: assignment.jobs[&alloc.revision].open().unwrap().kind.is_batch(),
                is_wanted: true,
                was_lost: false,
                mount: None,
                report: (alloc.report.as_deref().filter(|it| it.status.has_ended()).cloned())
                    .unwrap_or_default(),
            });
            task.is_wanted &= alloc.is_live();
            task.was_lost |= alloc.status() == ClientStatus::Lost;
            task.alloc = alloc;
        }
    }

    fn advance(&mut self, rng: &mut SmallRng, node: &NodeInfo) {
        let unended = self.tasks.iter().filter(|(_, task)| !task.report.status.has_ended());
        let unended: BTreeSet<_> = unended.map(|(id, _)| *id).collect();
        for task in self.tasks.values_mut().filter(|task| unended.contains(&task.alloc.id)) {
            if rng.random_ratio(1, 4) {
                let waits = task.alloc.awaits.iter().any(|id| unended.contains(id))
                    || (task.mount.is_none() && !task.alloc.held.volumes.is_empty());
                task.advance(waits, !self.is_reliable && rng.random_ratio(1, 150));
            }
        }
        self.assert_fits(node);
    }

    fn assert_fits(&self, node: &NodeInfo) {
        let held = || self.running().filter(|task| !task.was_lost).map(|task| &task.alloc.held);
        let used: Capacity = held().map(|held| held.capacity).sum();
        assert!(used.fits(node.usable()), "{} runs more than it has: {used:?}", node.name);
        let mut taken = BTreeSet::new();
        for port in held().flat_map(|held| &held.ports) {
            assert!(taken.insert(port.host()), "two running tasks have {}", port.host());
        }
    }
}

impl Task {
    fn advance(&mut self, waits: bool, fails: bool) {
        let (report, deployment) = (&mut self.report, self.alloc.deployment);
        let is_on_trial = (deployment.is_some() || self.alloc.migrated)
            && report.health.is_none_or(|it| it.deployment != deployment);
        let verdict = |healthy| Some(Health { deployment, healthy, time: self.alloc.modify_time });
        match report.status {
            _ if !self.is_wanted => {
                (report.status, report.was_stopped) = (ClientStatus::Complete, true)
            }
            ClientStatus::Pending if waits => {}
            ClientStatus::Pending => report.status = ClientStatus::Running,
            _ if fails => {
                report.status = ClientStatus::Failed;
                report.health = if is_on_trial { verdict(false) } else { report.health };
            }
            _ if self.is_batch => report.status = ClientStatus::Complete,
            _ if is_on_trial => report.health = verdict(true),
            _ => {}
        }
    }
}
