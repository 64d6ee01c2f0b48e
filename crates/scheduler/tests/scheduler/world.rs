//! A region in one value: its state, its scheduler and its clock. Invariants hold after each command.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use waggon_model::job::{Job, JobDraft};
use waggon_model::*;
use waggon_scheduler::{Batch, Scheduler};
use waggon_state::invariants::assert_sound;
use waggon_state::{Command, Entry, FEATURE_LEVEL, Ids, Outcome, Registration, State};

pub(crate) struct World {
    pub(crate) state: State,
    pub(crate) now: Timestamp,
    pub(crate) ids: Ids,
    pub(crate) scheduler: Scheduler,
    /// The checks are slow, so a test of many allocations runs them once.
    pub(crate) checks_each_command: bool,
    /// How often a job has been planned, with or without a result.
    pub(crate) attempts: usize,
    /// The work that went into the batches which were committed.
    pub(crate) effort: usize,
}

pub(crate) fn key(name: &str) -> JobKey {
    JobKey::new(Namespace::default(), JobId::new(name))
}

/// A job of one group "g" of one task with 100 MHz and 100 MB. `job`, `group` and `task` add keys.
pub(crate) fn job(name: &str, job: Value, group: Value, task: Value) -> Job {
    let with = |mut base: Value, extra: Value| {
        extra.as_object().into_iter().flatten().for_each(|(key, value)| base[key] = value.clone());
        base
    };
    let resources = json!({"CPU": 100, "MemoryMB": 100});
    let task = with(
        json!({"Name": "t", "Driver": "raw_exec", "Config": {"command": "a"}, "Resources": resources}),
        task,
    );
    let group = with(json!({"Name": "g", "Tasks": [task]}), group);
    let draft = JobDraft::try_from(with(json!({"ID": name, "TaskGroups": [group]}), job)).unwrap();
    draft.complete().unwrap().job
}

pub(crate) fn memory(megabytes: u64) -> Value {
    json!({"Resources": {"CPU": 100, "MemoryMB": megabytes}})
}

pub(crate) const NONE: Value = Value::Null;

impl World {
    /// Each node has 1,000 MHz, 1,000 MB and one address, and is named by a letter from "a" on.
    pub(crate) fn new(seed: u64, nodes: u8) -> Self {
        let mut world = Self::at_level_1(seed, nodes);
        world.apply(Command::RaiseFeatureLevel(FEATURE_LEVEL)).unwrap();
        world
    }

    pub(crate) fn at_level_1(seed: u64, nodes: u8) -> Self {
        let (state, ids) = (State::default(), Ids::new([seed, !seed]));
        let scheduler = Scheduler::new(state.clone(), [seed + 1, seed + 2]);
        let mut world = Self {
            state,
            now: Timestamp::from_nanos(1),
            ids,
            scheduler,
            checks_each_command: true,
            attempts: 0,
            effort: 0,
        };
        world.change_leader();
        (0..nodes).for_each(|number| world.add_node(number, |_| {}));
        world
    }

    pub(crate) fn change_leader(&mut self) {
        self.apply(Command::Lead { scheduler: SchedulerConfig::default(), tracked_versions: 6 })
            .unwrap();
        self.scheduler = Scheduler::new(self.state.clone(), [self.ids.number(), self.ids.number()]);
    }

    pub(crate) fn node_id(number: u8) -> NodeId {
        NodeId::from_u128(number.into())
    }

    pub(crate) fn add_node(&mut self, number: u8, edit: impl FnOnce(&mut NodeInfo)) {
        let mut info = NodeInfo::bare(
            Self::node_id(number),
            &char::from(b'a'.wrapping_add(number)).to_string(),
        );
        info.total = Capacity::new(1000, 1000, 1_000_000);
        info.drivers
            .insert("raw_exec".into(), DriverStatus { healthy: true, ..DriverStatus::default() });
        info.networks.addresses.push(address("default", number));
        edit(&mut info);
        self.apply(Command::RegisterNode { info: Arc::new(info), secret: Secret::new("s") })
            .unwrap();
    }

    pub(crate) fn apply(&mut self, command: Command) -> Outcome {
        let seed = [self.ids.number(), self.ids.number()];
        let applied = self.state.apply(Entry { time: self.now, seed, command });
        if self.checks_each_command {
            assert_sound(&self.state);
        }
        self.scheduler.absorb(self.state.clone(), &applied.changes);
        applied.outcome
    }

    pub(crate) fn register(&mut self, job: Job) {
        self.apply(Command::RegisterJob(Registration::of(Arc::new(job)))).unwrap();
    }

    /// Registers and schedules.
    pub(crate) fn submit(&mut self, job: Job) {
        self.register(job);
        self.schedule();
    }

    pub(crate) fn stop(&mut self, name: &str, purge: bool) -> Outcome {
        self.apply(Command::StopJob {
            job: key(name),
            purge,
            no_shutdown_delay: false,
            eval_priority: None,
        })
    }

    /// Plans without committing, so that other commands can race.
    pub(crate) fn plan(&mut self) -> Batch {
        let batch = self.scheduler.next_batch(self.now);
        self.attempts += batch.plans.len() + batch.misfits;
        batch
    }

    pub(crate) fn commit(&mut self, batch: Batch) {
        self.effort += batch.effort;
        self.apply(Command::ApplyPlans(batch.plans)).unwrap();
        self.scheduler.settle(&batch.evals);
    }

    /// Runs the scheduler until it is idle. Returns how many plans that took.
    pub(crate) fn schedule(&mut self) -> usize {
        let mut plans = 0;
        for _ in 0..1000 {
            let mut batch = self.plan();
            if batch.plans.is_empty() && !self.scheduler.has_work() {
                let Some(costly) = self.scheduler.next_costly(self.now) else { return plans };
                batch = self.scheduler.finish_costly(costly.run());
                self.attempts += 1;
            }
            plans += batch.plans.len();
            self.commit(batch);
        }
        panic!("the scheduler never comes to rest");
    }

    pub(crate) fn pass(&mut self, seconds: u64) {
        self.now = self.now + Duration::from_secs(seconds);
        self.apply(Command::Tick).unwrap();
    }

    pub(crate) fn report(&mut self, alloc: &Alloc, status: ClientStatus, healthy: Option<bool>) {
        let health =
            healthy.map(|healthy| Health { deployment: alloc.deployment, healthy, time: self.now });
        let finished_at = status.has_ended().then_some(self.now);
        let is_cancelled = status == ClientStatus::Complete
            && alloc.stop.is_some()
            && !alloc.report.as_ref().is_some_and(|report| report.has_started());
        let started_at = (!is_cancelled).then_some(alloc.create_time);
        let task = TaskState { started_at, finished_at, ..TaskState::default() };
        let report = Report {
            status,
            health,
            took_disk: Some(!is_cancelled),
            tasks: [(TaskName::new("t"), task)].into(),
            ..Report::default()
        };
        self.apply(Command::ReportAllocs {
            node: alloc.node,
            reports: vec![(alloc.id, Arc::new(report))],
        })
        .unwrap();
    }

    /// What a good client would report next about an allocation, if anything.
    pub(crate) fn next_report(
        &self,
        alloc: &Alloc,
        judges: bool,
    ) -> Option<(ClientStatus, Option<bool>)> {
        let is_ready =
            self.state.node(alloc.node).is_some_and(|node| node.status == NodeStatus::Ready);
        let waits = alloc
            .awaits
            .iter()
            .any(|id| self.state.alloc(*id).is_some_and(|awaited| awaited.is_holding()));
        let verdict = alloc.health().map(|health| health.healthy);
        match alloc.status() {
            _ if !is_ready || alloc.held_back || !alloc.is_holding() => None,
            _ if alloc.stop.is_some() => Some((ClientStatus::Complete, verdict)),
            _ if waits => None,
            ClientStatus::Pending | ClientStatus::Unknown => Some((ClientStatus::Running, verdict)),
            _ if judges && verdict.is_none() && (alloc.deployment.is_some() || alloc.migrated) => {
                Some((ClientStatus::Running, Some(true)))
            }
            _ => None,
        }
    }

    /// Lets clients and the scheduler work until neither has more to do. Without `judges`, nothing
    /// turns healthy.
    pub(crate) fn run(&mut self, judges: bool) {
        for _ in 0..1000 {
            self.schedule();
            let all = self.state.allocs(&IdPrefix::default());
            let due: Vec<_> = all
                .filter_map(|alloc| Some((alloc.clone(), self.next_report(alloc, judges)?)))
                .collect();
            if due.is_empty() {
                return;
            }
            due.into_iter()
                .for_each(|(alloc, (status, healthy))| self.report(&alloc, status, healthy));
        }
        panic!("the region never comes to rest");
    }

    /// Lists the job's live allocations by index, then by version.
    pub(crate) fn live(&self, name: &str) -> Vec<Arc<Alloc>> {
        let mut live: Vec<_> =
            self.state.allocs_of(&key(name)).filter(|alloc| alloc.is_live()).cloned().collect();
        live.sort_by_key(|alloc| (alloc.index, alloc.job_version, alloc.node));
        live
    }

    /// The names of the nodes with a job's live allocations, sorted.
    pub(crate) fn nodes_of(&self, name: &str) -> String {
        let mut names: Vec<_> = self
            .live(name)
            .iter()
            .map(|alloc| self.state.node(alloc.node).unwrap().info.name.to_string())
            .collect();
        names.sort();
        names.concat()
    }

    /// The versions of a job's live allocations, as digits.
    pub(crate) fn versions(&self, name: &str) -> String {
        self.live(name).iter().map(|alloc| alloc.job_version.to_string()).collect()
    }

    /// Why a job waits, as "NODES REASON" for each reason.
    pub(crate) fn blocked(&self, name: &str) -> Vec<String> {
        let blocked =
            self.state.open_evals_of(&key(name)).filter(|eval| eval.status == EvalStatus::Blocked);
        let rejections =
            blocked.flat_map(|eval| eval.failures.values()).flat_map(|failure| &failure.rejections);
        rejections.map(|rejection| format!("{} {}", rejection.nodes, rejection.reason)).collect()
    }

    pub(crate) fn deployment(&self, name: &str) -> Arc<Deployment> {
        self.state.deployments_of(&key(name)).next().unwrap().clone()
    }

    pub(crate) fn steer(&mut self, name: &str, action: DeploymentAction) -> Outcome {
        self.apply(Command::ControlDeployment { deployment: self.deployment(name).id, action })
    }
}

pub(crate) fn address(network: &str, last: u8) -> HostAddress {
    let rule = NetworkRule { network: network.into(), ..NetworkRule::default() };
    HostAddress {
        ip: [10, 0, 0, last].into(),
        interface: "eth0".into(),
        mac: Default::default(),
        rule,
    }
}
