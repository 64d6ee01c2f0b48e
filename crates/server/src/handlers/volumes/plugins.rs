//! Serves CSI plugins, which are read from what their nodes report.

use std::collections::BTreeSet;

use smol_str::SmolStr;
use waggon_model::storage::PluginInstance;
use waggon_model::{Node, NodeStatus};
use waggon_protocol::views::{PluginJob, PluginJobs, PluginOnNode, PluginStub, PluginView};
use waggon_protocol::volumes::{GetPlugin, ListPlugins};
use waggon_protocol::{Capability, Error, Grants, Router};
use waggon_state::State;

use super::readable;
use crate::Server;
use crate::server::listing::{Rows, walk_of};
use crate::server::reads::ReadRoutes;
use crate::store::Subject;

/// Roughly the JSON of a plugin's stub.
const STUB_BYTES: usize = 300;

pub(super) fn route(router: &mut Router<Server>) {
    router.rows(
        |_| Subject::Storage,
        |state, request: &ListPlugins, _, page| {
            let ids = walk_of(page)?.sort(state.plugin_ids(), |id| SmolStr::clone(id));
            let rows = Rows::new(ids, |_| STUB_BYTES).only(|id| id.starts_with(&request.prefix));
            let rows = rows.paged(|id| id, |id, fields| fields.take(&stub(state, id)));
            Ok(rows.shown_as(|id| Some(stub(state, id))))
        },
    );
    router.scan(|_| Subject::Storage, view);
}

/// Counts a copy of a plugin into `stub`, and gives what it adds to the healthy and the expected.
/// One whose allocation was stopped or lost is not expected, whatever its node last said.
fn count<S>(state: &State, node: &Node, it: &PluginInstance<S>, stub: &mut PluginStub) -> [u32; 2] {
    let is_healthy = it.healthy && node.status == NodeStatus::Ready;
    let alloc = state.alloc(it.alloc);
    if !it.provider.is_empty() && (is_healthy || stub.counts.provider.is_empty()) {
        (stub.counts.provider, stub.version) = (it.provider.clone(), it.version.clone());
    }
    stub.counts.controller_required |= it.needs_controller;
    let created = alloc.map_or(node.create_index, |alloc| alloc.create_index);
    if stub.create_index == 0 || created < stub.create_index {
        stub.create_index = created;
    }
    stub.modify_index = stub.modify_index.max(node.modify_index);
    [is_healthy.into(), (is_healthy || alloc.is_some_and(|alloc| alloc.is_live())).into()]
}

/// Describes a plugin. One that no node reports has no copies.
pub(crate) fn stub(state: &State, id: &SmolStr) -> PluginStub {
    let mut stub = PluginStub { id: id.clone(), ..PluginStub::default() };
    for node in state.plugin_nodes(id) {
        if let Some(controller) = node.info.storage.controllers.get(id) {
            let [healthy, expected] = count(state, node, controller, &mut stub);
            stub.counts.controllers_healthy += healthy;
            stub.counts.controllers_expected += expected;
        }
        if let Some(plugin) = node.info.storage.nodes.get(id) {
            let [healthy, expected] = count(state, node, plugin, &mut stub);
            stub.counts.nodes_healthy += healthy;
            stub.counts.nodes_expected += expected;
        }
    }
    stub
}

fn jobs<'a>(
    state: &State,
    grants: &Grants,
    copies: impl Iterator<Item = &'a PluginOnNode>,
) -> PluginJobs {
    let mut jobs = PluginJobs::new();
    for alloc in copies.filter_map(|copy| state.alloc(copy.alloc)) {
        let (namespace, id) = (alloc.job.namespace.clone(), alloc.job.id.clone());
        if alloc.is_live() && grants.allows(&namespace, Capability::ReadJob) {
            let job = jobs.entry(namespace.clone()).or_default().entry(id.clone());
            job.or_insert(PluginJob { id, namespace, expected: 0 }).expected += 1;
        }
    }
    jobs
}

fn view(state: &State, GetPlugin(id): &GetPlugin, grants: &Grants) -> Result<PluginView, Error> {
    let mut view = PluginView { stub: stub(state, id), ..PluginView::default() };
    for node in state.plugin_nodes(id) {
        let (storage, node_id) = (&node.info.storage, node.info.id);
        let controller = storage.controllers.get(id);
        view.controllers
            .extend(controller.map(|it| (node_id, PluginOnNode::controller(node, id, it))));
        view.nodes
            .extend(storage.nodes.get(id).map(|it| (node_id, PluginOnNode::node(node, id, it))));
    }
    let copies = view.controllers.values().chain(view.nodes.values());
    let allocs = BTreeSet::from_iter(copies.map(|copy| copy.alloc));
    if allocs.is_empty() {
        return Err(Error::not_found("plugin"));
    }
    view.allocations = readable(state, grants, allocs.into_iter().filter_map(|id| state.alloc(id)));
    view.controller_jobs = jobs(state, grants, view.controllers.values());
    view.node_jobs = jobs(state, grants, view.nodes.values());
    Ok(view)
}
