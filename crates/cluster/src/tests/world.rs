//! Simulated hosts, and a way to run code on them from a plain test.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, FutureExt};
use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::sync::{mpsc, oneshot};
use waggon_model::{PeerAddr, Region, RpcAddr};
use waggon_protocol::{Error, Service};

use super::toy::{Ask, List, Toy, ToyServer};
use crate::platform::MemoryDisk;
use crate::{Cluster, Config, Link, LinkConfig, Platform, Seed, Tuning};

type Errand = Box<dyn FnOnce() -> BoxFuture<'static, ()> + Send>;

pub(super) const PATIENCE: Duration = Duration::from_secs(90);

pub(super) struct Host {
    pub(super) disk: Arc<MemoryDisk>,
    /// A restart takes what is here.
    pub(super) config: Config,
    running: Option<ToyServer>,
    errands: Option<mpsc::UnboundedSender<Errand>>,
}

/// Host `n` is at 192.168.0.n. Host 0 runs no server.
pub(super) struct World {
    pub(super) sim: turmoil::Sim<'static>,
    pub(super) rng: SmallRng,
    pub(super) seed: u64,
    hosts: BTreeMap<u8, Arc<Mutex<Host>>>,
}

pub(super) fn ip(n: u8) -> IpAddr {
    [192, 168, 0, n].into()
}

pub(super) fn config(n: u8, expect: u32) -> Config {
    let mut profile = super::server(n).profile;
    profile.rpc = RpcAddr::new(SocketAddr::new(ip(n), 4647));
    profile.peer = PeerAddr::new(SocketAddr::new(ip(n), 4648));
    profile.bootstrap_expect = expect;
    // Small, so that every test compacts its log and catches up by snapshot.
    let tuning = Tuning { snapshot_threshold: 20, trailing_logs: 5, ..Tuning::default() };
    Config { dir: Some("server".into()), tuning, ..Config::new(profile) }
}

impl World {
    pub(super) fn new(seed: u64) -> Self {
        if std::env::var_os("SIMULATION_LOG").is_some() {
            use tracing_subscriber::prelude::*;
            let ours = tracing_subscriber::filter::Targets::new()
                .with_target("waggon_cluster", tracing::Level::DEBUG)
                .with_target("turmoil", tracing::Level::INFO);
            let lines = tracing_subscriber::fmt::layer().with_test_writer().without_time();
            let _ = tracing_subscriber::registry().with(lines).with(ours).try_init();
        }
        let sim = turmoil::Builder::new()
            .rng_seed(seed)
            .epoch(std::time::UNIX_EPOCH + Duration::from_secs(1_800_000_000))
            .simulation_duration(Duration::from_secs(3600))
            .tick_duration(Duration::from_millis(2))
            .max_message_latency(Duration::from_millis(15))
            .tcp_capacity(4096)
            .udp_capacity(1024)
            .build();
        let mut world =
            Self { sim, rng: SmallRng::seed_from_u64(seed), seed, hosts: BTreeMap::new() };
        world.add(0, config(0, 0), &[]);
        world
    }

    /// Servers 1 to `size`, with a leader.
    pub(super) fn cluster(seed: u64, size: u8) -> Self {
        let mut world = Self::new(seed);
        for n in 1..=size {
            world.add(n, config(n, size.into()), &[1]);
        }
        world.leader();
        world
    }

    pub(super) fn add(&mut self, n: u8, config: Config, join: &[u8]) {
        let host = Host { disk: Arc::default(), config, running: None, errands: None };
        let host = Arc::new(Mutex::new(host));
        self.hosts.insert(n, host.clone());
        let seeds: Vec<_> = join.iter().map(|n| Seed::new(ip(*n), "the test")).collect();
        let rng = Mutex::new(SmallRng::seed_from_u64(self.rng.random()));
        self.sim.host(ip(n), move || {
            let (host, seeds, seed) = (host.clone(), seeds.clone(), rng.lock().random());
            async move {
                let (sender, mut errands) = mpsc::unbounded_channel();
                if n > 0 {
                    boot(&host, seed, seeds).await?;
                }
                host.lock().errands = Some(sender);
                while let Some(errand) = errands.recv().await {
                    tokio::spawn(errand());
                }
                std::future::pending().await
            }
        });
    }

    pub(super) fn host(&self, n: u8) -> parking_lot::MutexGuard<'_, Host> {
        self.hosts[&n].lock()
    }

    pub(super) fn running(&self) -> Vec<(u8, ToyServer)> {
        self.hosts.iter().filter_map(|(n, it)| Some((*n, it.lock().running.clone()?))).collect()
    }

    pub(super) fn server(&mut self, n: u8) -> ToyServer {
        self.until("start", |world| world.host(n).running.clone())
    }

    pub(super) fn list(&mut self, n: u8) -> List {
        self.server(n).list.lock().clone()
    }

    /// Cuts the power. Each write that was not synced is kept or lost at random.
    pub(super) fn crash(&mut self, n: u8) {
        let mut host = self.hosts[&n].lock();
        host.disk = Arc::new(host.disk.crash(|| self.rng.random()));
        let gone = (host.running.take(), host.errands.take());
        drop(host);
        self.sim.crash(ip(n));
        drop(gone);
    }

    pub(super) fn restart(&mut self, n: u8) {
        self.sim.bounce(ip(n));
    }

    pub(super) fn isolate(&mut self, n: u8) {
        self.hosts.keys().filter(|it| **it != n).for_each(|it| self.sim.partition(ip(n), ip(*it)));
    }

    pub(super) fn heal(&mut self) {
        for a in self.hosts.keys() {
            self.hosts.keys().filter(|b| a < *b).for_each(|b| self.sim.repair(ip(*a), ip(*b)));
        }
    }

    pub(super) fn pass(&mut self, time: Duration) {
        let end = self.sim.elapsed() + time;
        while self.sim.elapsed() < end {
            self.step();
        }
    }

    fn step(&mut self) {
        if let Err(error) = self.sim.step() {
            panic!("{error}, with seed {}", self.seed);
        }
    }

    #[track_caller]
    pub(super) fn until<T>(&mut self, what: &str, mut probe: impl FnMut(&Self) -> Option<T>) -> T {
        let deadline = self.sim.elapsed() + PATIENCE;
        loop {
            if let Some(found) = probe(self) {
                return found;
            }
            assert!(self.sim.elapsed() < deadline, "no {what}, with seed {}", self.seed);
            self.step();
        }
    }

    #[track_caller]
    pub(super) fn wait(&mut self, what: &str, mut holds: impl FnMut(&Self) -> bool) {
        self.until(what, |world| holds(world).then_some(()));
    }

    #[track_caller]
    pub(super) fn leader(&mut self) -> u8 {
        self.until("leader", |world| {
            world.running().iter().find(|(_, it)| it.cluster.is_leader()).map(|(n, _)| *n)
        })
    }

    /// Starts `work` on host `n`.
    pub(super) fn start<F>(
        &mut self,
        n: u8,
        work: impl FnOnce() -> F + Send + 'static,
    ) -> oneshot::Receiver<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let (done, result) = oneshot::channel();
        let errand: Errand = Box::new(|| work().map(|output| drop(done.send(output))).boxed());
        assert!(self.until("boot", |world| world.host(n).errands.clone()).send(errand).is_ok());
        result
    }

    #[track_caller]
    pub(super) fn run<F>(&mut self, n: u8, work: F) -> F::Output
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let mut result = self.start(n, || work);
        self.until("result", |_| result.try_recv().ok())
    }

    /// Runs `work` on host `n` with that host's cluster.
    #[track_caller]
    pub(super) fn on<F>(&mut self, n: u8, work: impl FnOnce(Arc<Cluster>) -> F) -> F::Output
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let work = work(self.server(n).cluster);
        self.run(n, work)
    }

    #[track_caller]
    pub(super) fn ask(&mut self, n: u8, ask: Ask) -> Result<usize, Error> {
        let server: Arc<dyn Service> = Arc::new(self.server(n));
        self.run(n, async move { server.ask(ask).await })
    }

    /// A client on host 0 that knows these addresses.
    pub(super) fn link(&mut self, region: Region, addresses: &[&str]) -> Arc<Link> {
        let seeds = addresses.iter().map(|it| Seed::new(it, "client.servers")).collect();
        let config =
            LinkConfig { region, tls: None, seeds, retry_interval: Duration::from_secs(1) };
        let platform = Platform::simulated(self.rng.random(), Arc::default());
        self.run(0, async move { Link::new(platform, config) })
    }
}

async fn boot(host: &Mutex<Host>, seed: u64, seeds: Vec<Seed>) -> turmoil::Result {
    let (disk, config) = {
        let host = host.lock();
        (host.disk.clone(), host.config.clone())
    };
    let toy = Toy::default();
    let list = toy.published.clone();
    let cluster = Cluster::start(Platform::simulated(seed, disk), config, Box::new(toy)).await?;
    let server = ToyServer { cluster: cluster.clone(), list, hanging: Arc::default() };
    cluster.serve(Arc::new(server.clone()));
    host.lock().running = Some(server);
    tokio::spawn(async move { cluster.retry_join(&seeds, Duration::from_secs(1), None).await });
    Ok(())
}
