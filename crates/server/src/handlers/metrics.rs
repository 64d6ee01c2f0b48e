//! A server's figures, read from its state when someone asks. Only the leader tells of the work,
//! so that a sum over all servers counts it once.

use waggon_model::{EvalStatus, IdPrefix, JobRecord, JobStatus, NodeStatus};
use waggon_protocol::metrics::{Labels, Metrics, labels};
use waggon_state::State;

use crate::Server;

impl Server {
    /// It reads every job, so it is work for a thread that may block.
    pub fn measure(&self, metrics: &mut Metrics, with_dispatched_jobs: bool) {
        let (raft, none, state) = (self.cluster.raft_stats(), Labels::new(), self.state());
        metrics.gauge(
            "nomad.raft",
            &none,
            [
                ("appliedIndex", raft.applied_index as f64),
                ("commitIndex", raft.commit_index as f64),
                ("lastIndex", raft.last_log_index as f64),
                ("peers", self.cluster.view().members.len() as f64),
            ],
        );
        let is_leader = self.cluster.is_leader();
        metrics.gauge(
            "waggon.raft",
            &none,
            [("leader", is_leader.into()), ("term", raft.term as f64)],
        );
        let Some(group) = self.cluster.health().ok().filter(|_| is_leader) else { return };
        let voters = group.iter().filter(|server| server.voter);
        let spare = voters
            .clone()
            .filter(|server| server.healthy)
            .count()
            .saturating_sub(voters.count() / 2 + 1);
        let healthy = group.iter().all(|server| server.healthy);
        metrics.gauge(
            "nomad.nomad.autopilot",
            &none,
            [("healthy", healthy.into()), ("failure_tolerance", spare as f64)],
        );
        let ready = state
            .nodes(&IdPrefix::default())
            .filter(|node| node.status == NodeStatus::Ready)
            .count();
        metrics.gauge("nomad.nomad.heartbeat", &none, [("active", ready as f64)]);
        measure_work(&state, metrics);
        measure_storage(&state, metrics);
        state.jobs().for_each(|job| measure_job(&state, job, metrics, with_dispatched_jobs));
    }
}

fn measure_work(state: &State, metrics: &mut Metrics) {
    let none = Labels::new();
    let jobs = |status| state.jobs().filter(|record| record.status == status).count() as f64;
    metrics.gauge(
        "nomad.nomad.job_status",
        &none,
        [
            ("pending", jobs(JobStatus::Pending)),
            ("running", jobs(JobStatus::Running)),
            ("dead", jobs(JobStatus::Dead)),
        ],
    );
    let open = || state.jobs().flat_map(|job| state.open_evals_of(&job.key));
    let blocked = open().filter(|eval| eval.status == EvalStatus::Blocked).count();
    let waiting = open()
        .filter(|eval| eval.status != EvalStatus::Blocked && eval.wait_until.is_some())
        .count();
    let ready = open().count() - blocked - waiting;
    metrics.gauge("nomad.nomad.blocked_evals", &none, [("total_blocked", blocked as f64)]);
    metrics.gauge(
        "nomad.nomad.broker",
        &none,
        [("total_ready", ready as f64), ("total_waiting", waiting as f64)],
    );
}

fn measure_storage(state: &State, metrics: &mut Metrics) {
    for id in state.plugin_ids() {
        let counts = crate::handlers::volumes::plugin_stub(state, id).counts;
        metrics.gauge(
            "waggon.csi_plugin",
            &labels([("plugin", id)]),
            [
                ("controllers_healthy", counts.controllers_healthy.into()),
                ("controllers_expected", counts.controllers_expected.into()),
                ("nodes_healthy", counts.nodes_healthy.into()),
                ("nodes_expected", counts.nodes_expected.into()),
            ],
        );
    }
    let failing_csi = state.csi_volumes(None).filter(|volume| {
        let mut attachments = state.attachments_of(&volume.spec.key);
        !volume.errors.is_empty() || attachments.any(|attachment| !attachment.errors.is_empty())
    });
    let failing_host = (state.host_volumes(None))
        .filter(|volume| !volume.errors.is_empty() || state.host_volume_trouble(volume).is_some());
    for (kind, total, failing) in [
        ("csi", state.csi_volumes(None).count(), failing_csi.count()),
        ("host", state.host_volumes(None).count(), failing_host.count()),
    ] {
        let counts = [("total", total as f64), ("failing", failing as f64)];
        metrics.gauge("waggon.volumes", &labels([("type", &kind)]), counts);
    }
}

fn measure_job(state: &State, record: &JobRecord, metrics: &mut Metrics, with_dispatched: bool) {
    let Some((summary, job)) =
        state.summary(&record.key).zip(state.revision(record.current.revision))
    else {
        return;
    };
    let mut of_job = labels([("job", &record.key.id), ("namespace", &record.key.namespace)]);
    if let Some(parent) = job.parent_key() {
        if job.parameterized.is_some() && !with_dispatched {
            return;
        }
        let kind = if job.parameterized.is_some() { "dispatch" } else { "periodic" };
        let own =
            record.key.id.as_str().rsplit_once(&format!("/{kind}-")).map_or("", |parts| parts.1);
        of_job.extend(labels([("parent_id", &parent.id), (&format!("{kind}_id"), &own)]));
    }
    let (mut cpu, mut memory) = (0.0, 0.0);
    for (name, it) in &summary.groups {
        let mut of_group = of_job.clone();
        of_group.insert("task_group".into(), name.to_string());
        let counts = [
            ("queued", it.queued),
            ("starting", it.starting),
            ("running", it.running),
            ("complete", it.complete),
            ("failed", it.failed),
            ("lost", it.lost),
            ("unknown", it.unknown),
        ];
        metrics.gauge(
            "nomad.nomad.job_summary",
            &of_group,
            counts.map(|(name, count)| (name, count.into())),
        );
        for task in job.group(name.as_str()).into_iter().flat_map(|group| &group.tasks) {
            cpu += f64::from(it.queued) * task.resources.cpu.0 as f64;
            memory += f64::from(it.queued) * task.resources.memory.0 as f64;
        }
    }
    if state.open_evals_of(&record.key).any(|eval| eval.status == EvalStatus::Blocked) {
        metrics.gauge("nomad.nomad.blocked_evals.job", &of_job, [("cpu", cpu), ("memory", memory)]);
    }
}
