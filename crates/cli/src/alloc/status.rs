//! Implements `alloc status`.

use anyhow::Result;
use waggon_api::endpoints::{GET_ALLOC, GET_ALLOC_STATS, LIST_ALLOCS};
use waggon_model::job::VolumeType;
use waggon_model::{ClientStatus, TaskName, TaskState};
use waggon_protocol::usage::AllocStats;
use waggon_protocol::views::{AllocView, PortView};

use crate::command::{Command, Exit};
use crate::connection::Connection;
use crate::format::Format;
use crate::output::{self, Detail};

#[derive(Default, clap::Args)]
pub(crate) struct Status {
    /// The start of its ID. With -json and none, every allocation is listed
    #[arg(required_unless_present_any = ["json", "go_template"])]
    alloc: Option<String>,
    /// Show one line for each task
    #[arg(long)]
    short: bool,
    /// Show more of what the tasks use
    #[arg(long)]
    stats: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    detail: Detail,
}

impl Command for Status {
    fn run(self, agent: &Connection) -> Result<Exit> {
        let call = match &self.alloc {
            Some(prefix) => agent.call(GET_ALLOC, [&agent.find_alloc(prefix)?.id]),
            None => agent.call(LIST_ALLOCS, []).expecting(),
        };
        if self.format.is_data() {
            return self.format.print(&call.read_value()?).map(|()| Exit::OK);
        }
        let alloc: AllocView = call.read()?;
        self.show_facts(&alloc);
        show_addresses(&alloc);
        let tasks = &alloc.stub.task_states;
        if self.short {
            output::heading("Tasks");
            let rows = tasks.iter().map(|(name, task)| {
                let last = task.events.last();
                row![
                    name,
                    task.state,
                    last.map_or("", |event| &event.kind),
                    output::time_or_none(last.map(|event| event.time))
                ]
            });
            output::table("Name|State|Last Event|Time", rows);
            return Ok(Exit::OK);
        }
        let stats = (alloc.stub.client_status == ClientStatus::Running).then(|| {
            let stats = agent.ask(GET_ALLOC_STATS, [&alloc.stub.id]);
            stats.inspect_err(|error| complain!("\nCouldn't retrieve stats: {error:#}")).ok()
        });
        for (name, task) in tasks {
            output::heading(format_args!("Task {name:?} is {:?}", task.state.as_str()));
            self.show_resources(&alloc, name, stats.as_ref().and_then(Option::as_ref));
            show_volumes(&alloc, name);
            show_events(task);
        }
        Ok(Exit::OK)
    }
}

impl Status {
    pub(crate) fn of(alloc: String, detail: Detail) -> Self {
        Self { alloc: Some(alloc), detail, ..Self::default() }
    }

    fn show_facts(&self, view: &AllocView) {
        let (alloc, detail) = (&view.stub, self.detail);
        let mut facts = vec![
            row!["ID", alloc.id],
            row!["Eval ID", detail.id(alloc.eval)],
            row!["Name", alloc.name],
            row!["Node ID", detail.id(alloc.node)],
            row!["Node Name", alloc.node_name],
            row!["Job ID", alloc.job_id],
            row!["Job Version", alloc.job_version],
            row!["Client Status", alloc.client_status],
            row!["Client Description", alloc.client_description],
            row!["Desired Status", alloc.desired_status],
            row!["Desired Description", alloc.desired_description],
            row!["Created", detail.age(alloc.create_time)],
            row!["Modified", detail.age(alloc.modify_time)],
        ];
        let own = &view.network_status;
        facts.extend(
            own.address.map(|ip| row!["Own Address", format!("{ip} on {}", own.interface_name)]),
        );
        if let Some(deployment) = view.deployment {
            let verdict = alloc.deployment_status.as_ref();
            let health = verdict
                .and_then(|verdict| verdict.healthy)
                .map_or("unset", |is| if is { "healthy" } else { "unhealthy" });
            facts.extend([
                row!["Deployment ID", detail.id(deployment)],
                row!["Deployment Health", health],
            ]);
            facts.extend(verdict.filter(|verdict| verdict.canary).map(|_| row!["Canary", true]));
        }
        facts.extend(
            alloc
                .reschedule_tracker
                .as_ref()
                .map(|tracker| row!["Reschedule Attempts", tracker.events.len()]),
        );
        facts.extend(view.previous_allocation.map(|id| row!["Previous Alloc ID", detail.id(id)]));
        facts.extend(alloc.next_allocation.map(|id| row!["Replacement Alloc ID", detail.id(id)]));
        facts.extend(alloc.preempted_by_allocation.map(|id| row!["Preempted By", detail.id(id)]));
        facts.extend(detail.verbose.then(|| row!["Evaluated Nodes", view.metrics.nodes_evaluated]));
        output::facts(facts);
    }

    fn show_resources(&self, alloc: &AllocView, task: &TaskName, stats: Option<&AllocStats>) {
        let Some(allowed) = alloc.task_resources.get(task) else { return };
        let used = stats.and_then(|stats| stats.tasks.get(task)).map(|task| &task.resource_usage);
        let cpu =
            used.map(|usage| format!("{:.0}/", usage.cpu_stats.total_ticks)).unwrap_or_default();
        let memory = used
            .map(|usage| format!("{}/", output::bytes(usage.memory_stats.rss)))
            .unwrap_or_default();
        say!("Task Resources:");
        let amounts = row![
            format!("{cpu}{}", allowed.cpu),
            format!("{memory}{}", allowed.memory),
            alloc.shared_resources.disk
        ];
        output::table("CPU|Memory|Disk", [amounts]);
        if let Some(used) = used.filter(|_| self.stats) {
            let (cpu, memory) = (&used.cpu_stats, &used.memory_stats);
            output::heading("Memory Stats");
            output::table(
                "RSS|Cache|Swap|Usage|Max Usage",
                [[memory.rss, memory.cache, memory.swap, memory.usage, memory.max_usage]
                    .map(output::bytes)
                    .into()],
            );
            output::heading("CPU Stats");
            output::table(
                "Percent|User Mode|System Mode",
                [[cpu.percent, cpu.user_mode, cpu.system_mode]
                    .map(|percent| format!("{percent:.2}%"))
                    .into()],
            );
        }
    }
}

fn show_addresses(alloc: &AllocView) {
    let Some(resources) = alloc
        .stub
        .allocated_resources
        .as_ref()
        .filter(|resources| resources.ports().next().is_some())
    else {
        return;
    };
    let is_dynamic = |port: &PortView| {
        resources
            .networks()
            .flat_map(|network| &network.dynamic_ports)
            .any(|dynamic| dynamic.host() == port.host())
    };
    let rows = resources.ports().map(|port| {
        let inside = if port.to == 0 { String::new() } else { format!(" -> {}", port.to) };
        row![
            port.label,
            if is_dynamic(port) { "yes" } else { "no" },
            format!("{}{inside}", port.host())
        ]
    });
    output::heading("Allocation Addresses:");
    output::table("Label|Dynamic|Address", rows);
}

fn show_volumes(alloc: &AllocView, task: &TaskName) {
    let group = alloc.job.as_ref().and_then(|job| job.body.group(alloc.stub.task_group.as_str()));
    let Some(group) = group else { return };
    let task = group.tasks.iter().find(|own| own.name == *task);
    for (kind, title) in [(VolumeType::Host, "Host Volumes:"), (VolumeType::Csi, "CSI Volumes:")] {
        let mounts = task.into_iter().flat_map(|task| &task.volume_mounts);
        let rows = Vec::from_iter(mounts.filter_map(|mount| {
            let volume = group.volumes.get(&mount.volume).filter(|volume| volume.kind == kind)?;
            let claimed = alloc.claimed_volumes.get(mount.volume.as_str());
            let id = claimed.map_or(volume.source.as_str(), |id| id.as_str());
            Some(row![mount.volume, id, mount.destination, mount.read_only || volume.read_only])
        }));
        if !rows.is_empty() {
            output::heading(title);
            output::table("Name|ID|Destination|Read Only", rows);
        }
    }
}

fn show_events(task: &TaskState) {
    output::heading("Task Events:");
    output::facts([
        row!["Started At", output::time_or_none(task.started_at)],
        row!["Finished At", output::time_or_none(task.finished_at)],
        row!["Total Restarts", task.restarts],
        row!["Last Restart", output::time_or_none(task.last_restart)],
    ]);
    output::heading("Recent Events:");
    let rows = task
        .events
        .iter()
        .rev()
        .map(|event| row![output::time(event.time), event.kind, event.display_message]);
    output::table("Time|Type|Description", rows);
}
