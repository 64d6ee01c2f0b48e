//! Someone who keeps changing jobs and draining nodes while the faults last, and then tidies up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tokio::time::sleep;
use waggon_cluster::simulation::ip;
use waggon_model::storage::VolumeKey;
use waggon_model::{ClientStatus, DeploymentStatus, Eligibility, JobId, JobKey, Namespace, Region};
use waggon_protocol::jobs::{RegisterJob, StopJob};
use waggon_protocol::nodes::{NodeAction, UpdateNode};
use waggon_protocol::volumes::{CsiWrite, DeleteCsiVolume, PutCsiVolumes};
use waggon_protocol::{Error, Service};
use waggon_state::State;

use super::CLIENTS;
use super::client::node_id;
use super::storage::PLUGIN;
use crate::World;

/// The first five always fit together. The last fills the nodes, so that the others have to wait.
const JOBS: [&str; 6] = ["web", "edge", SYSTEM, "report", "db", FILLER];
/// The job "db" has the first two. The last is only made and deleted.
const VOLUMES: [&str; 3] = ["db[0]", "db[1]", "scratch"];
const SYSTEM: &str = "agent";
const FILLER: &str = "filler";

#[derive(Clone)]
pub(crate) struct Operator(Arc<Mutex<Notes>>);

#[derive(Default)]
struct Notes {
    /// The `JobModifyIndex` of each job's last acknowledged change.
    acknowledged: BTreeMap<&'static str, u64>,
    is_tidying: bool,
    /// No request of the time of faults is on its way.
    has_stopped_meddling: bool,
    chore: Option<Chore>,
}

/// What no scheduler would do by itself.
#[derive(Clone, Copy, Debug)]
enum Chore {
    StopFiller,
    CreateVolume(&'static str),
    EndDrain(u8),
    /// A deployment that has failed waits for a new submission, and so does a system job's task.
    Release(&'static str),
}

fn key(name: &str) -> JobKey {
    JobKey::new(Namespace::default(), JobId::new(name))
}

fn volume(id: &str) -> VolumeKey {
    VolumeKey::new(Namespace::default(), id)
}

fn job(name: &str, rng: &mut SmallRng) -> Value {
    const SECOND: u64 = 1_000_000_000;
    let retry = json!({"Delay": 5 * SECOND, "DelayFunction": "constant", "Unlimited": true,
        "Attempts": 0, "Interval": 0});
    let (kind, priority, megabytes, mut group) = match name {
        "web" => {
            let canaries = rng.random_range(0..2);
            let update = json!({"MaxParallel": 2, "Canary": canaries, "AutoPromote": canaries > 0});
            let networks = json!([{"DynamicPorts": [{"Label": "http"}]}]);
            let count = rng.random_range(1..=4);
            ("service", 50, 200, json!({"Count": count, "Update": update, "Networks": networks}))
        }
        "edge" => {
            let networks = json!([{"ReservedPorts": [{"Label": "http", "Value": 80}]}]);
            let disconnect = json!({"LostAfter": rng.random_range(0..2) * 4 * SECOND});
            let count = rng.random_range(1..=2);
            let group = json!({"Count": count, "Networks": networks, "Disconnect": disconnect});
            ("service", 50, 200, group)
        }
        "db" => {
            let volume = json!({"Type": "csi", "Source": "db", "PerAlloc": true,
                "AccessMode": "single-node-writer", "AttachmentMode": "file-system"});
            ("service", 50, 50, json!({"Count": 2, "Volumes": {"data": volume}}))
        }
        SYSTEM => ("system", 80, 100, json!({})),
        "report" => ("batch", 50, 100, json!({"Count": 2})),
        _ => ("service", 20, 300, json!({"Count": rng.random_range(0..14)})),
    };
    if kind != "system" {
        group["ReschedulePolicy"] = retry;
    }
    group["Name"] = "main".into();
    group["Tasks"] = json!([{"Name": "main", "Driver": "raw_exec", "Config": {"command": "true"},
        "Env": {"RELEASE": rng.random_range(0..3).to_string()},
        "Resources": {"CPU": 50, "MemoryMB": megabytes}}]);
    json!({"ID": name, "Type": kind, "Priority": priority, "TaskGroups": [group]})
}

impl Operator {
    /// Every job is registered when this returns.
    pub(crate) fn start(world: &mut World) -> Self {
        let operator = Self(Arc::default());
        let link = world.link(Region::default(), None, &[&ip(1).to_string()]);
        let (own, rng) = (operator.clone(), SmallRng::seed_from_u64(world.rng.random()));
        world.start(0, move || own.work(link, rng));
        world.wait("first jobs", |_| operator.0.lock().acknowledged.len() == JOBS.len());
        operator
    }

    pub(crate) fn tidy_up(&self) {
        self.0.lock().is_tidying = true;
    }

    /// Has the next chore done, and tells whether there is any left.
    pub(crate) fn is_busy(&self, state: &State) -> bool {
        let has_failed = |name: &&str| {
            let deployment = state.current_deployment(&key(name));
            deployment.is_some_and(|it| it.status == DeploymentStatus::Failed)
        };
        let agents: Vec<_> = state.allocs_of(&key(SYSTEM)).collect();
        let lacks_an_agent = agents.iter().any(|failed| {
            let is_replaced = agents.iter().any(|it| it.node == failed.node && it.is_holding());
            failed.status() == ClientStatus::Failed && !is_replaced
        }) && state.job(&key(SYSTEM)).is_some_and(|job| !job.current.stop);
        let is_closed = |host: &u8| {
            state.node(node_id(*host)).is_some_and(|it| it.eligibility != Eligibility::Eligible)
        };
        let fills = state.job(&key(FILLER)).is_some_and(|job| !job.current.stop);
        let is_missing = |id: &&str| state.csi_volume(&volume(id)).is_none();
        let mut notes = self.0.lock();
        notes.chore = (fills.then_some(Chore::StopFiller))
            .or(VOLUMES[..2].iter().copied().find(is_missing).map(Chore::CreateVolume))
            .or(CLIENTS.into_iter().find(is_closed).map(Chore::EndDrain))
            .or(JOBS[..5].iter().copied().find(has_failed).map(Chore::Release))
            .or(lacks_an_agent.then_some(Chore::Release(SYSTEM)));
        notes.chore.is_some() || !notes.has_stopped_meddling
    }

    pub(crate) fn assert_kept(&self, state: &State) {
        for (name, index) in &self.0.lock().acknowledged {
            let stored = state.job(&key(name)).map(|job| job.current.index);
            assert!(stored >= Some(*index), "job {name} lost its change of index {index}");
        }
    }

    async fn work(self, servers: Arc<dyn Service>, mut rng: SmallRng) {
        for name in JOBS {
            self.register(&*servers, name, &mut rng).await.unwrap();
        }
        for id in &VOLUMES[..2] {
            let _ = create_volume(&*servers, id).await;
        }
        while !self.0.lock().is_tidying {
            sleep(Duration::from_millis(rng.random_range(0..1200))).await;
            let _ = self.meddle(&*servers, &mut rng).await;
        }
        self.0.lock().has_stopped_meddling = true;
        loop {
            // Long enough for `is_busy` to see what the last chore did.
            sleep(Duration::from_millis(500)).await;
            let chore = self.0.lock().chore.take();
            let _ = match chore {
                Some(Chore::StopFiller) => self.stop(&*servers, FILLER).await,
                Some(Chore::CreateVolume(id)) => create_volume(&*servers, id).await,
                Some(Chore::EndDrain(host)) => end_drain(&*servers, host).await,
                Some(Chore::Release(name)) => self.register(&*servers, name, &mut rng).await,
                None => Ok(()),
            };
        }
    }

    async fn meddle(&self, servers: &dyn Service, rng: &mut SmallRng) -> Result<(), Error> {
        let (name, host) = (*JOBS.choose(rng).unwrap(), *CLIENTS.choose(rng).unwrap());
        let id = *VOLUMES.choose(rng).unwrap();
        match rng.random_range(0..13) {
            0 => self.stop(servers, name).await,
            1 => {
                let deadline = Some(waggon_model::Duration::from_secs(rng.random_range(0..5)));
                let meta = BTreeMap::new();
                let action = NodeAction::Drain { deadline, ignore_system_jobs: false, meta };
                servers.ask(UpdateNode { node: node_id(host), action }).await.map(drop)
            }
            2 | 3 => end_drain(servers, host).await,
            4 | 5 => create_volume(servers, id).await,
            6 => {
                let request = DeleteCsiVolume { volume: volume(id), secrets: Default::default() };
                servers.ask(request).await.map(drop)
            }
            _ => self.register(servers, name, rng).await,
        }
    }

    async fn register(
        &self,
        servers: &dyn Service,
        name: &'static str,
        rng: &mut SmallRng,
    ) -> Result<(), Error> {
        let request = RegisterJob {
            namespace: Namespace::default(),
            job: serde_json::from_value(job(name, rng)).unwrap(),
            submission: None,
            check_index: None,
            preserve_counts: false,
            preserve_resources: false,
            eval_priority: None,
        };
        let index = servers.ask(request).await?.job_modify_index;
        self.0.lock().acknowledged.insert(name, index);
        Ok(())
    }

    async fn stop(&self, servers: &dyn Service, name: &'static str) -> Result<(), Error> {
        let request =
            StopJob { job: key(name), purge: false, no_shutdown_delay: false, eval_priority: None };
        let index = servers.ask(request).await?.job_modify_index;
        self.0.lock().acknowledged.insert(name, index);
        Ok(())
    }
}

async fn end_drain(servers: &dyn Service, host: u8) -> Result<(), Error> {
    let action = NodeAction::CancelDrain { mark_eligible: true, meta: BTreeMap::new() };
    servers.ask(UpdateNode { node: node_id(host), action }).await.map(drop)
}

async fn create_volume(servers: &dyn Service, id: &str) -> Result<(), Error> {
    let capability = json!({"AccessMode": "single-node-writer", "AttachmentMode": "file-system"});
    let definition = json!({"ID": id, "Name": id, "PluginID": PLUGIN,
        "RequestedCapabilities": [capability], "Secrets": {"key": "sesame"}});
    let volumes = vec![serde_json::from_value(definition).unwrap()];
    let request = PutCsiVolumes { namespace: Namespace::default(), how: CsiWrite::Create, volumes };
    servers.ask(request).await.map(drop)
}
