//! CSI volumes, dynamic host volumes and CSI plugins.

use std::collections::BTreeMap;

use maud::{Markup, html};
use waggon_model::storage::VolumeKey;
use waggon_model::{Namespace, NodeId};
use waggon_protocol::Error;
use waggon_protocol::explain::ExplainVolume;
use waggon_protocol::views::{
    AllocStub, CONTROLLER_CAPABILITIES, CapabilityView, CsiState, CsiStatus, NODE_CAPABILITIES,
    PluginCounts, PluginOnNode,
};
use waggon_protocol::volumes::{
    GetCsiVolume, GetHostVolume, GetPlugin, ListCsiVolumes, ListHostVolumes, ListPlugins,
    VolumeChoice,
};

use super::{Rendered, explain, namespaces};
use crate::frame::Page;
use crate::parts::*;
use crate::{PageContext, paths};

const TABS: [(&str, &str); 3] =
    [("volumes", "CSI volumes"), ("host-volumes", "Host volumes"), ("plugins", "CSI plugins")];

/// The paths of CSI volumes and plugins are Nomad's, also those that began with `csi`.
pub(super) async fn show(context: &PageContext, rest: &[&str]) -> Rendered {
    let (tab, body) = match rest {
        [] | ["volumes"] => ("volumes", csi_volumes(context).await),
        ["host-volumes"] => ("host-volumes", host_volumes(context).await),
        ["plugins"] => ("plugins", plugins(context).await),
        ["volumes", "host", name] => return host_volume(context, key(context, name)).await,
        ["volumes", "csi", name] | ["volumes", name] => {
            return csi_volume(context, key(context, name)).await;
        }
        ["plugins", id, ..] => return plugin(context, id).await,
        _ => return Err(Error::not_found("page")),
    };
    // A token may see one tab and not another.
    let tabs = tabs(context, paths::STORAGE, &TABS, tab);
    Ok(Page { tabs, ..Page::new("Storage", or_why(body)) })
}

fn key(context: &PageContext, name: &str) -> VolumeKey {
    let (id, namespace) = context.in_namespace(name);
    VolumeKey::new(namespace, id)
}

fn above(context: &PageContext, tab: &str, namespace: Option<&Namespace>) -> Markup {
    html! {
        (link(context.to(format!("{}/{tab}", paths::STORAGE)), "Storage"))
        @if let Some(namespace) = namespace { span { (namespace) } }
    }
}

fn csi_badge(status: &CsiStatus) -> Markup {
    match status.state {
        CsiState::Ready if !status.schedulable => badge("unavailable"),
        state => badge(state),
    }
}

fn health(counts: &PluginCounts) -> [String; 2] {
    let of = |healthy, expected| format!("{healthy} of {expected} healthy");
    let has_controllers = counts.controller_required || counts.controllers_expected > 0;
    let controllers = of(counts.controllers_healthy, counts.controllers_expected);
    [
        if has_controllers { controllers } else { String::new() },
        of(counts.nodes_healthy, counts.nodes_expected),
    ]
}

fn size(count: u64) -> String {
    if count == 0 { String::new() } else { bytes(count) }
}

fn modes(all: &[CapabilityView]) -> String {
    joined(all.iter().map(|it| format!("{} {}", it.access_mode, it.attachment_mode)))
}

fn node_link(context: &PageContext, node: NodeId) -> Markup {
    html! { a href=(context.to(paths::node(node))) { code { (node.short()) } } }
}

async fn csi_volumes(context: &PageContext) -> Result<Markup, Error> {
    let request = ListCsiVolumes(VolumeChoice::all(context.scope()));
    let (volumes, next) = context.list(request, Default::default()).await?;
    let rows = volumes.iter().map(|it| {
        row![
            link(context.to(paths::volume("csi", &it.namespace, &it.id)), &it.id),
            it.namespace,
            csi_badge(&it.status),
            link(context.to(paths::plugin(&it.plugin)), &it.plugin),
            it.current_writers,
            it.current_readers,
        ]
    });
    let table = table("Volume|Namespace|Status|Plugin|Writers|Readers", rows);
    Ok(html! { (namespaces::chooser(context).await) (table) (pager(context, next)) })
}

async fn host_volumes(context: &PageContext) -> Result<Markup, Error> {
    let request = ListHostVolumes(VolumeChoice::all(context.scope()));
    let (volumes, next) = context.list(request, Default::default()).await?;
    let rows = volumes.iter().map(|it| {
        row![
            link(context.to(paths::volume("host", &it.namespace, &it.id)), &it.name),
            it.namespace,
            badge(it.status.state),
            node_link(context, it.node),
            it.plugin,
            size(it.capacity_bytes),
        ]
    });
    let table = table("Volume|Namespace|Status|Node|Plugin|Size", rows);
    Ok(html! { (namespaces::chooser(context).await) (table) (pager(context, next)) })
}

async fn plugins(context: &PageContext) -> Result<Markup, Error> {
    let (plugins, next) =
        context.list(ListPlugins { prefix: String::new() }, Default::default()).await?;
    let rows = plugins.iter().map(|it| {
        let [controllers, nodes] = health(&it.counts);
        row![
            link(context.to(paths::plugin(&it.id)), &it.id),
            it.counts.provider,
            controllers,
            nodes
        ]
    });
    Ok(html! { (table("Plugin|Provider|Controllers|Nodes", rows)) (pager(context, next)) })
}

/// Shows who holds a volume, and the servers' account of each step.
async fn use_of(context: &PageContext, key: &VolumeKey, holders: &[AllocStub]) -> Markup {
    let explanation = context.ask(ExplainVolume(key.clone())).await;
    html! {
        (section("Held by", super::alloc::list(context, holders.iter().collect())))
        (section("Explanation", or_why(explanation.map(|it| explain::whole(context, &it)))))
    }
}

async fn csi_volume(context: &PageContext, key: VolumeKey) -> Rendered {
    let volume = context.ask(GetCsiVolume(key.clone())).await?;
    let (it, [controllers, nodes]) = (&volume.definition, health(&volume.status.plugin));
    let about = facts([
        row!["Name", it.name],
        row!["Plugin", link(context.to(paths::plugin(&it.plugin)), &it.plugin)],
        row!["The plugin's ID of it", it.external_id],
        row!["Size", size(it.capacity)],
        row!["Capabilities", modes(&it.requested_capabilities)],
        row!["Controllers", controllers],
        row!["Node plugins", nodes],
    ]);
    let attachments = volume.attachments.iter().map(|it| {
        let errors = html! { @for (step, why) in &it.errors { p { b { (step) ": " } (why) } } };
        row![html! { (node_link(context, it.node)) " " (it.node_name) }, badge(&it.phase), errors]
    });
    let body = html! {
        (about)
        (section("Attached to", table("Node|Phase|Last errors", attachments)))
        (use_of(context, &key, &volume.allocations).await)
        (folded("parameters", "Parameters", pairs(&it.parameters)))
        (folded("context", "Context", pairs(&it.context)))
    };
    let (status, above) =
        (csi_badge(&volume.status), above(context, "volumes", Some(&key.namespace)));
    Ok(Page { status, above, ..Page::new(&key.id, body) })
}

async fn host_volume(context: &PageContext, key: VolumeKey) -> Rendered {
    let volume = context.ask(GetHostVolume(key.clone())).await?;
    let it = &volume.definition;
    let about = facts([
        row!["ID", code(&it.id)],
        row!["Why it is not ready", volume.status.state_description],
        row!["Node", it.node.map(|node| node_link(context, node)).unwrap_or_default()],
        row!["Path", it.host_path],
        row!["Plugin", it.plugin],
        row!["Size", size(it.capacity_bytes)],
        row!["Capabilities", modes(&it.requested_capabilities)],
    ]);
    let body = html! {
        (about)
        (use_of(context, &key, &volume.allocations).await)
        (folded("parameters", "Parameters", pairs(&it.parameters)))
    };
    let above = above(context, "host-volumes", Some(&key.namespace));
    Ok(Page { status: badge(volume.status.state), above, ..Page::new(&it.name, body) })
}

fn copies(context: &PageContext, all: &BTreeMap<NodeId, PluginOnNode>) -> Markup {
    let mut all = Vec::from_iter(all);
    all.sort_by_key(|(_, copy)| copy.healthy);
    paged(context, "Node|Status|Description|Version|Capabilities", &all, |(node, copy)| {
        let (names, flags) = match &copy.node_info {
            Some(info) => (&NODE_CAPABILITIES[..], Some(&info.capabilities)),
            None => (&CONTROLLER_CAPABILITIES[..], copy.controller_info.as_ref()),
        };
        let has = |member: &str| flags.is_some_and(|flags| flags.get(member) == Some(&true));
        row![
            node_link(context, **node),
            badge(if copy.healthy { "healthy" } else { "unhealthy" }),
            if copy.healthy { "" } else { &copy.health_description },
            copy.provider_version,
            joined(names.iter().filter(|(member, _)| has(member)).map(|(_, name)| name)),
        ]
    })
}

async fn plugin(context: &PageContext, id: &str) -> Rendered {
    let plugin = context.ask(GetPlugin(id.into())).await?;
    let (counts, [controllers, nodes]) = (&plugin.stub.counts, health(&plugin.stub.counts));
    let body = html! {
        (facts([row!["Provider", counts.provider], row!["Controllers", controllers], row!["Nodes", nodes]]))
        (section("Controllers", copies(context, &plugin.controllers)))
        (section("Node plugins", copies(context, &plugin.nodes)))
        (section("Allocations", super::alloc::list(context, plugin.allocations.iter().collect())))
    };
    let status = badge(if counts.can_mount() { "healthy" } else { "unhealthy" });
    Ok(Page { status, above: above(context, "plugins", None), ..Page::new(id, body) })
}
