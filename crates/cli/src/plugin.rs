//! Implements `plugin status`.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use smol_str::SmolStr;
use waggon_api::endpoints::{GET_PLUGIN, LIST_PLUGINS};
use waggon_model::NodeId;
use waggon_protocol::views::{
    CONTROLLER_CAPABILITIES, CapabilityFlags, NODE_CAPABILITIES, PluginOnNode, PluginStub,
    PluginView, TopologyView,
};

use crate::alloc;
use crate::command::{Command, Exit};
use crate::connection::{Call, Connection};
use crate::format::{Format, Paging};
use crate::output::{self, Detail};

#[derive(clap::Subcommand)]
pub(crate) enum PluginCommand {
    /// List the CSI plugins, or show one
    Status(Status),
}

#[derive(Default, clap::Args)]
pub(crate) struct Status {
    /// A plugin's ID, or the start of it
    plugin: Option<String>,
    #[arg(long = "type", value_parser = ["csi"])]
    kind: Option<String>,
    /// Show the plugin's own facts only
    #[arg(long)]
    short: bool,
    #[command(flatten)]
    paging: Paging,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    detail: Detail,
}

fn listing(agent: &Connection) -> Call<'_, Vec<PluginStub>> {
    agent.call(LIST_PLUGINS, []).with("type", "csi")
}

fn table(plugins: &[PluginStub]) -> String {
    let rows = plugins.iter().map(|PluginStub { id, counts, .. }| {
        let controllers = format!("{}/{}", counts.controllers_healthy, counts.controllers_expected);
        let nodes = format!("{}/{}", counts.nodes_healthy, counts.nodes_expected);
        row![id, counts.provider, controllers, nodes]
    });
    output::table_text("ID|Provider|Controllers Healthy/Expected|Nodes Healthy/Expected", rows)
}

/// A whole ID wins over longer ones that start with it.
pub(crate) fn find(agent: &Connection, prefix: &str) -> Result<SmolStr> {
    let found = listing(agent).with("prefix", prefix).read()?;
    match &found[..] {
        [] => bail!("No plugin(s) with prefix or ID {prefix:?} found"),
        [first, rest @ ..] if rest.is_empty() || first.id == prefix => Ok(first.id.clone()),
        all => bail!("Prefix {prefix:?} matched multiple plugins\n\n{}", table(all)),
    }
}

/// Lists the plugins that have a healthy controller with this capability.
pub(crate) fn with_capability(agent: &Connection, member: &str) -> Result<Vec<SmolStr>> {
    let mut able = Vec::new();
    for plugin in listing(agent).read()? {
        let controllers = agent.ask(GET_PLUGIN, [&plugin.id])?.controllers.into_values();
        let mut healthy = controllers.filter(|it| it.healthy).filter_map(|it| it.controller_info);
        able.extend(healthy.any(|flags| flags.get(member) == Some(&true)).then_some(plugin.id));
    }
    Ok(able)
}

impl Command for PluginCommand {
    fn run(self, agent: &Connection) -> Result<Exit> {
        let Self::Status(status) = self;
        status.show(agent).map(|()| Exit::OK)
    }
}

impl Status {
    pub(crate) fn of(plugin: String, detail: Detail) -> Self {
        Self { plugin: Some(plugin), detail, ..Self::default() }
    }

    pub(crate) fn show(self, agent: &Connection) -> Result<()> {
        let Some(prefix) = &self.plugin else {
            return self.format.or(self.paging.fetch(listing(agent))?, |all| {
                match all.is_empty() {
                    true => say!("No CSI plugins"),
                    false => say!("Container Storage Interface\n{}", table(&all)),
                }
            });
        };
        let call = agent.call(GET_PLUGIN, [&find(agent, prefix)?]);
        self.format.or(self.paging.fetch(call)?, |plugin| self.show_one(plugin))
    }

    fn show_one(&self, PluginView { stub, controllers, nodes, allocations, .. }: PluginView) {
        output::facts([
            row!["ID", stub.id],
            row!["Provider", stub.counts.provider],
            row!["Version", stub.version],
            row!["Controllers Healthy", stub.counts.controllers_healthy],
            row!["Controllers Expected", stub.counts.controllers_expected],
            row!["Nodes Healthy", stub.counts.nodes_healthy],
            row!["Nodes Expected", stub.counts.nodes_expected],
        ]);
        if self.short {
            return;
        }
        if self.detail.verbose {
            let flags = controllers.values().filter_map(|it| it.controller_info.as_ref());
            show_capabilities("Controller", &CONTROLLER_CAPABILITIES, flags.collect());
            let flags = nodes.values().filter_map(|it| Some(&it.node_info.as_ref()?.capabilities));
            show_capabilities("Node", &NODE_CAPABILITIES, flags.collect());
            show_topologies(&nodes, self.detail);
        }
        let copies = [("controller", &controllers), ("node", &nodes)].into_iter();
        let unhealthy = Vec::from_iter(copies.flat_map(|(part, all)| {
            let unhealthy = all.iter().filter(|(_, it)| !it.healthy);
            unhealthy
                .map(move |(node, it)| row![self.detail.id(*node), part, it.health_description])
        }));
        if !unhealthy.is_empty() {
            output::heading("Unhealthy");
            output::table("Node ID|Type|Description", unhealthy);
        }
        output::heading("Allocations");
        alloc::show_list(allocations, self.detail);
    }
}

fn show_capabilities(part: &str, names: &[(&str, &str)], copies: Vec<&CapabilityFlags>) {
    let has = |member: &str| copies.iter().any(|flags| flags.get(member) == Some(&true));
    if !copies.is_empty() {
        output::heading(format_args!("{part} Capabilities"));
        names.iter().filter(|(member, _)| has(member)).for_each(|(_, name)| say!("  {name}"));
    }
}

pub(crate) fn segments(place: &TopologyView) -> String {
    Vec::from_iter(place.segments.iter().map(|(key, value)| format!("{key}={value}"))).join(", ")
}

fn show_topologies(nodes: &BTreeMap<NodeId, PluginOnNode>, detail: Detail) {
    let rows = Vec::from_iter(nodes.iter().filter_map(|(node, it)| {
        Some(row![detail.id(*node), segments(it.node_info.as_ref()?.accessible_topology.as_ref()?)])
    }));
    if !rows.is_empty() {
        output::heading("Accessible Topologies");
        output::table("Node ID|Accessible Topology", rows);
    }
}
