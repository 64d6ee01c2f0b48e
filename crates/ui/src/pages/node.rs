//! The list of nodes, and one node with the addresses and ports that it really has.

use maud::{Markup, html};
use waggon_model::{Eligibility, IdPrefix, NodeStatus};
use waggon_protocol::Error;
use waggon_protocol::explain::ExplainNode;
use waggon_protocol::nodes::{GetNode, ListNodeAllocs, ListNodes};
use waggon_protocol::usage::GetHostStats;
use waggon_protocol::views::{AllocView, NodeStub, NodeView};

use super::{Rendered, explain};
use crate::PageContext;
use crate::charts;
use crate::frame::Page;
use crate::parts::*;
use crate::paths;

pub(super) fn listing(prefix: IdPrefix, with_resources: bool) -> ListNodes {
    ListNodes { prefix, pool: None, with_resources, with_os: false }
}

pub(super) async fn list(context: &PageContext) -> Rendered {
    let mut nodes = context.ask(listing(IdPrefix::default(), false)).await?;
    nodes.sort_by(|a, b| a.name.cmp(&b.name));
    let table =
        paged(context, "Node|ID|Status|Address|Datacenter|Pool|Class|Drivers", &nodes, |stub| {
            let address = stub.address.map(|address| explained(context, stub, address));
            let drivers = joined(
                stub.drivers.iter().filter(|(_, driver)| driver.healthy).map(|(name, _)| name),
            );
            let name = link(context.to(paths::node(stub.id)), &stub.name);
            row![
                name,
                code(stub.id.short()),
                status(stub),
                address.unwrap_or_default(),
                stub.datacenter,
                stub.node_pool,
                stub.node_class,
                drivers
            ]
        });
    Ok(Page::new("Nodes", table))
}

fn explained(context: &PageContext, node: &NodeStub, address: impl std::fmt::Display) -> Markup {
    html! { a href=(context.to(paths::node(node.id) + "/explain")) title="Where it came from" { code { (address) } } }
}

pub(super) fn status(node: &NodeStub) -> Markup {
    html! {
        (badge(node.status))
        @if node.drain { " " (badge("draining")) }
        @else if node.scheduling_eligibility == Eligibility::Ineligible { " " (badge("ineligible")) }
    }
}

/// Finds a node by its ID, or by the start of that.
pub(crate) async fn find(context: &PageContext, id: &str) -> Result<NodeView, Error> {
    if let Ok(id) = id.parse() {
        return context.ask(GetNode(id)).await;
    }
    match &context.ask(listing(id.parse().map_err(Error::invalid)?, false)).await?[..] {
        [only] => context.ask(GetNode(only.id)).await,
        _ => Err(Error::not_found("node")),
    }
}

pub(super) async fn show(context: &PageContext, id: &str, rest: &[&str]) -> Rendered {
    let node = find(context, id).await?;
    let (tab, body) = match rest {
        ["explain"] => {
            ("explain", explain::whole(context, &context.ask(ExplainNode(node.stub.id)).await?))
        }
        _ => ("", overview(context, &node).await?),
    };
    Ok(Page {
        status: status(&node.stub),
        above: html! { (link(context.to("/ui/clients"), "Nodes")) span { (node.stub.id) } },
        buttons: buttons(context, &node.stub),
        tabs: tabs(
            context,
            &paths::node(node.stub.id),
            &[("", "Overview"), ("explain", "Explain")],
            tab,
        ),
        ..Page::new(&node.stub.name, body)
    })
}

fn buttons(context: &PageContext, node: &NodeStub) -> Markup {
    if node.drain {
        return button(context, "cancel-drain", "Cancel the drain", None, html! {});
    }
    let deadline =
        html! { label { "Deadline " input #deadline name="deadline" value="1h" size="4"; } };
    html! {
        @match node.scheduling_eligibility {
            Eligibility::Eligible => (button(context, "ineligible", "Take no new work", None, html! {})),
            Eligibility::Ineligible => (button(context, "eligible", "Take new work", None, html! {})),
        }
        (button(context, "drain", "Drain", Some(format!("Move all work off {}?", node.name)), deadline))
    }
}

async fn overview(context: &PageContext, node: &NodeView) -> Result<Markup, Error> {
    let mut brief = context.clone();
    brief.options.page.without_jobs = true;
    let (stub, allocs) = (&node.stub, brief.ask(ListNodeAllocs(node.stub.id)).await?);
    let deadline = node.drain_strategy.as_ref().and_then(|drain| drain.force_deadline);
    let about = facts([
        row!["Datacenter", stub.datacenter],
        row!["Pool", stub.node_pool],
        row!["Class", stub.node_class],
        row!["HTTP", explained(context, stub, &node.http)],
        row!["Drain ends by", deadline.map(|time| time.to_string()).unwrap_or_default()],
    ]);
    let used = match stub.status {
        NodeStatus::Ready => section("Use of the whole host", or_why(usage(context, node).await)),
        _ => html! {},
    };
    let drivers = stub.drivers.iter().map(|(name, driver)| {
        let state = if driver.healthy {
            "healthy"
        } else if driver.detected {
            "unhealthy"
        } else {
            "absent"
        };
        row![name, badge(state), driver.health_description]
    });
    let volumes = stub.host_volumes.iter().map(|(name, volume)| {
        row![name, code(&volume.path), if volume.read_only { "read" } else { "read and write" }]
    });
    let plugins = [("controller", &node.controllers), ("node", &node.node_plugins)];
    let plugins = Vec::from_iter(plugins.iter().flat_map(|(part, all)| {
        all.iter().map(move |(id, copy)| {
            let health = badge(if copy.healthy { "healthy" } else { "unhealthy" });
            row![link(context.to(paths::plugin(id)), id), part, health, copy.health_description]
        })
    }));
    let events = node.events.iter().rev().map(|event| {
        row![event.timestamp.map(moment).unwrap_or_default(), event.subsystem, event.message]
    });
    Ok(html! {
        (about) (used)
        (section("Networks", networks(context, node)))
        (section("Ports in use", ports(context, &allocs)))
        (section("Allocations", super::alloc::list(context, allocs.iter().map(|alloc| &alloc.stub).collect())))
        (section("Drivers", table("Driver|Status|Description", drivers)))
        @if !stub.host_volumes.is_empty() { (section("Host volumes", table("Name|Path|Access", volumes))) }
        @if !plugins.is_empty() { (section("CSI plugins", table("Plugin|Type|Status|Description", plugins))) }
        (section("Events", table("When, in UTC|Subsystem|What happened", events)))
        (folded("meta", "Metadata", pairs(&node.meta)))
        (folded("attributes", "Attributes", pairs(&stub.attributes)))
    })
}

async fn usage(context: &PageContext, node: &NodeView) -> Result<Markup, Error> {
    let stats =
        context.ask_with_timeout(GetHostStats { node: Some(node.stub.id) }).await.transpose()?;
    let memory = stats.as_ref().map_or(node.resources.memory.0 << 20, |stats| stats.memory.total);
    let reading = stats.map(|stats| [stats.cpu_ticks_consumed, stats.memory.used as f64]);
    Ok(charts::usage(context, reading, [node.resources.cpu.0 as f64, memory as f64]))
}

fn networks(context: &PageContext, node: &NodeView) -> Markup {
    let resources = node.stub.node_resources.as_ref();
    let found =
        resources.into_iter().flat_map(|resources| &resources.node_networks).flat_map(|network| {
            network.addresses.iter().map(|entry| {
                row![
                    entry.alias,
                    explained(context, &node.stub, entry.address),
                    network.device,
                    entry.reserved_ports
                ]
            })
        });
    html! {
        (table("Network|Address|Interface|Reserved ports", found))
        @for unmatched in &node.unmatched_host_networks { p.caution { "The network " (unmatched.name) " has no address here: " (unmatched.reason) " (" (unmatched.origin) ")" } }
        @if let Some(resources) = resources { p.quiet { "Dynamic ports are from " (resources.min_dynamic_port) " to " (resources.max_dynamic_port) "." } }
    }
}

fn ports(context: &PageContext, allocs: &[AllocView]) -> Markup {
    let holders =
        allocs.iter().map(|alloc| &alloc.stub).filter(|stub| !stub.client_status.has_ended());
    let mut held: Vec<_> = holders
        .flat_map(|alloc| {
            alloc
                .allocated_resources
                .iter()
                .flat_map(|resources| resources.ports())
                .map(move |port| (port, alloc))
        })
        .collect();
    held.sort_by_key(|(port, _)| port.host());
    let rows = held.into_iter().map(|(port, alloc)| {
        let page = paths::alloc(alloc.id);
        let address = html! { a href=(context.to(format!("{page}/explain"))) title="Where it came from" { code { (port.host()) } } };
        row![address, port.host_network, port.label, link(context.to(page), &alloc.name)]
    });
    table("Address|Network|Label|Held by", rows)
}
