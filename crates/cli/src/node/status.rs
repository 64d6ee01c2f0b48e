//! Implements `node status`.

use anyhow::Result;
use waggon_api::endpoints::{GET_HOST_STATS, GET_NODE, LIST_NODES};
use waggon_model::{Attributes, Capacity, Namespace, NodeId, NodeStatus};
use waggon_protocol::usage::HostStats;
use waggon_protocol::views::{AllocView, FlatResources, NodeStub, NodeView};

use super::NodeSelector;
use crate::alloc;
use crate::command::{Command, Exit};
use crate::connection::{Body, Connection};
use crate::format::{Format, Paging};
use crate::listings;
use crate::output::{self, Detail};
use crate::volume::find::if_allowed;
use crate::volume::status::list_csi;

#[derive(Default, clap::Args)]
pub(crate) struct Status {
    #[command(flatten)]
    which: NodeSelector,
    /// Show the node's own facts only
    #[arg(long)]
    short: bool,
    /// Show more of what the host uses
    #[arg(long)]
    stats: bool,
    /// In the list, count each node's running allocations
    #[arg(long)]
    allocs: bool,
    /// List only the IDs
    #[arg(long)]
    quiet: bool,
    /// In the list, show each node's operating system
    #[arg(long)]
    os: bool,
    #[command(flatten)]
    paging: Paging,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    detail: Detail,
}

impl Command for Status {
    fn run(self, agent: &Connection) -> Result<Exit> {
        match self.which.find(agent)? {
            Some(id) if self.format.is_data() => {
                self.format.print(&agent.call(GET_NODE, [&id]).read_value()?)?
            }
            Some(id) => self.show(agent, id)?,
            None if self.format.is_data() => self.format.print(&self.nodes(agent)?.value()?)?,
            None => self.list(agent)?,
        }
        Ok(Exit::OK)
    }
}

impl Status {
    pub(crate) fn of(node: String, detail: Detail) -> Self {
        Self { which: NodeSelector { node: Some(node), own: false }, detail, ..Self::default() }
    }

    fn nodes(&self, agent: &Connection) -> Result<Body<Vec<NodeStub>>> {
        self.paging.fetch(agent.call(LIST_NODES, []).with("os", self.os))
    }

    fn list(&self, agent: &Connection) -> Result<()> {
        let nodes = self.nodes(agent)?.decode()?;
        if self.quiet {
            nodes.iter().for_each(|node| say!("{}", node.id));
        } else if nodes.is_empty() {
            say!("No nodes registered");
        } else {
            let rows =
                nodes.iter().map(|node| self.row(agent, node)).collect::<Result<Vec<_>>>()?;
            let (os, allocs) = (
                if self.os { "|OS" } else { "" },
                if self.allocs { "|Running Allocs" } else { "" },
            );
            output::table(&format!("{}{os}{allocs}", listings::node_titles(self.detail)), rows);
        }
        Ok(())
    }

    fn row(&self, agent: &Connection, node: &NodeStub) -> Result<output::Row> {
        let mut row = listings::node_row(node, self.detail);
        if self.os {
            row.push(node.attributes.get("os.name").map(ToString::to_string).unwrap_or_default());
        }
        if self.allocs {
            let allocs = super::allocs_without_jobs(agent, node.id).read()?;
            let running = allocs
                .iter()
                .filter(|alloc| alloc.stub.client_status == waggon_model::ClientStatus::Running);
            row.push(running.count().to_string());
        }
        Ok(row)
    }

    fn show(&self, agent: &Connection, id: NodeId) -> Result<()> {
        let node: NodeView = agent.ask(GET_NODE, [&id])?;
        let stub = &node.stub;
        let healthy =
            stub.drivers.iter().filter(|(_, driver)| driver.healthy).map(|(name, _)| name.as_str());
        let drain = node.drain_strategy.as_ref().map(|drain| match drain.force_deadline {
            Some(deadline) => format!("true; {} deadline", output::time(deadline)),
            None => "true; no deadline".to_owned(),
        });
        // Only a node with a node plugin can have a CSI volume.
        let listing = agent.in_namespace(&Namespace::new("*"));
        let listed = (!node.node_plugins.is_empty())
            .then(|| if_allowed(listing.csi_volumes().with("node_id", id).read()));
        let volumes = listed.transpose()?.flatten().unwrap_or_default();
        output::facts([
            row!["ID", stub.id],
            row!["Name", stub.name],
            row!["Node Pool", stub.node_pool],
            row!["Class", stub.node_class],
            row!["DC", stub.datacenter],
            row!["Drain", drain.as_deref().unwrap_or("false")],
            row!["Eligibility", stub.scheduling_eligibility],
            row!["Status", stub.status],
            row!["CSI Controllers", Vec::from_iter(node.controllers.keys().cloned()).join(",")],
            row!["CSI Drivers", Vec::from_iter(node.node_plugins.keys().cloned()).join(",")],
            row!["CSI Volumes", Vec::from_iter(volumes.iter().map(|it| &*it.id)).join(",")],
            row!["Host Volumes", stub.host_volumes.keys().cloned().collect::<Vec<_>>().join(",")],
            row!["Host Networks", node.host_networks.keys().cloned().collect::<Vec<_>>().join(",")],
            row!["Driver Status", healthy.collect::<Vec<_>>().join(",")],
        ]);
        if self.short {
            return Ok(());
        }
        if self.detail.verbose {
            if !volumes.is_empty() {
                output::heading("CSI Volumes");
                list_csi(&volumes);
            }
            show_setup(&node);
        }
        output::heading("Node Events");
        output::table(
            "Time|Subsystem|Message",
            node.events.iter().rev().map(|event| {
                row![output::time_or_none(event.timestamp), event.subsystem, event.message]
            }),
        );
        let allocs = super::allocs_without_jobs(agent, id).read()?;
        show_allocated(&node, &allocs);
        if stub.status == NodeStatus::Ready {
            match agent.call(GET_HOST_STATS, []).with("node_id", id).read() {
                Ok(host) => self.show_host(&node, &host),
                Err(error) => complain!("\nCouldn't retrieve stats: {error:#}"),
            }
        }
        output::heading("Allocations");
        alloc::show_list(allocs.into_iter().map(|alloc| alloc.stub).collect(), self.detail);
        if self.detail.verbose {
            show_pairs("Attributes", &stub.attributes);
            show_pairs("Meta", &node.meta);
        }
        Ok(())
    }

    fn show_host(&self, node: &NodeView, host: &HostStats) {
        let of = |used, total| format!("{}/{}", output::bytes(used), output::bytes(total));
        let cpu = format!("{:.0}/{}", host.cpu_ticks_consumed, node.resources.cpu);
        output::heading("Host Resource Utilization");
        let (memory, disk) = (&host.memory, &host.alloc_dir_stats);
        output::table(
            "CPU|Memory|Disk",
            [row![cpu, of(memory.used, memory.total), of(disk.used, disk.size)]],
        );
        if self.stats {
            output::heading("CPU Stats");
            let percent = |share: f64| format!("{share:.2}%");
            output::table(
                "CPU|User|System|Idle",
                host.cores.iter().map(|core| {
                    row![core.name, percent(core.user), percent(core.system), percent(core.idle)]
                }),
            );
            output::heading("Disk Stats");
            output::table(
                "Device|Mount Point|Used",
                host.disk_stats
                    .iter()
                    .map(|disk| row![disk.device, disk.mountpoint, of(disk.used, disk.size)]),
            );
        }
    }
}

fn show_setup(node: &NodeView) {
    if !node.stub.host_volumes.is_empty() {
        output::heading("Host Volumes");
        output::table(
            "Name|ReadOnly|Source",
            node.stub
                .host_volumes
                .iter()
                .map(|(name, volume)| row![name, volume.read_only, volume.path]),
        );
    }
    output::heading("Host Networks");
    let found = node.host_networks.values().map(|network| {
        let addresses: Vec<_> = network.addresses.iter().map(ToString::to_string).collect();
        row![
            network.name,
            network.cidr,
            network.interface,
            addresses.join(","),
            network.reserved_ports
        ]
    });
    output::table("Name|CIDR|Interface|Addresses|ReservedPorts", found);
    if !node.unmatched_host_networks.is_empty() {
        output::heading("Unmatched Host Networks");
        output::table(
            "Name|Reason|Origin",
            node.unmatched_host_networks
                .iter()
                .map(|rule| row![rule.name, rule.reason, rule.origin]),
        );
    }
    output::heading("Drivers");
    let drivers = node.stub.drivers.iter().map(|(name, driver)| {
        row![name, driver.detected, driver.healthy, driver.health_description]
    });
    output::table("Driver|Detected|Healthy|Message", drivers);
}

fn show_allocated(node: &NodeView, allocs: &[AllocView]) {
    let capacity = |resources: &FlatResources| Capacity {
        cpu: resources.cpu,
        memory: resources.memory,
        disk: resources.disk,
    };
    let holding = allocs.iter().filter(|alloc| !alloc.stub.client_status.has_ended());
    let used: Capacity = holding.map(|alloc| capacity(&alloc.resources)).sum();
    let usable = capacity(&node.resources) - capacity(&node.reserved);
    output::heading("Allocated Resources");
    let amounts = [
        format!("{}/{}", used.cpu.0, usable.cpu),
        format!("{}/{}", used.memory.0, usable.memory),
        format!("{}/{}", used.disk.0, usable.disk),
    ];
    output::table("CPU|Memory|Disk", [amounts.into()]);
}

fn show_pairs(title: &str, pairs: &Attributes) {
    if !pairs.is_empty() {
        output::heading(title);
        output::facts(pairs.iter().map(|(key, value)| row![key, value]));
    }
}
