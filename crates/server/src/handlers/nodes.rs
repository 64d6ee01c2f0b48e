//! Serves what people and tools ask about nodes.

use std::collections::BTreeMap;
use std::sync::Arc;

use waggon_model::weight::weight_of;
use waggon_model::{ALL_POOLS, IdPrefix, Node};
use waggon_protocol::nodes::{
    GetNode, Holding, ListHoldings, ListNodeAllocs, ListNodes, NodeAction, NodeWritten, UpdateNode,
};
use waggon_protocol::views::{AllocView, NodeStub, NodeView};
use waggon_protocol::{Allowed, Capability, Error, Grants, Page, Router};
use waggon_state::{Command, DrainOrder, State, Table};

use crate::Server;
use crate::handlers::views::{Detail, alloc_stub_weight, alloc_view};
use crate::handlers::volumes::add_dynamic_volumes;
use crate::server::listing::{Listing, Rows, walk_of};
use crate::server::reads::ReadRoutes;
use crate::store::Subject;

pub(crate) fn route(router: &mut Router<Server>) {
    router.on(update);
    router.rows(|_| Subject::Table(Table::Nodes), list);
    router.list(
        |request: &GetNode| Subject::Node(request.0),
        |state, request, grants| {
            let node = state.node(request.0).ok_or_else(|| Error::not_found("node"))?;
            let mut view = NodeView::of(node);
            add_dynamic_volumes(state, grants, &mut view.stub);
            Ok(view)
        },
    );
    router.rows(|request: &ListNodeAllocs| Subject::AllocsOn(request.0), allocs);
    router.scan(|_| Subject::Table(Table::Allocs), holdings);
}

fn allocs<'a>(
    state: &'a State,
    request: &'a ListNodeAllocs,
    grants: &'a Grants,
    page: &'a Page,
) -> Result<Listing<'a, Vec<AllocView>>, Error> {
    let rows = Rows::new(state.allocs_on(request.0), |alloc| {
        let job = if page.without_jobs { 0 } else { state.revision_weight(alloc.revision) };
        // The whole repeats its resources in two older forms.
        2 * alloc_stub_weight(alloc, Detail::ALL) + job
    });
    let rows = rows.only(|alloc| grants.allows(&alloc.job.namespace, Capability::ReadJob));
    Ok(rows.shown_as(|alloc| {
        let view = alloc_view(state, alloc);
        Some(AllocView { job: view.job.filter(|_| !page.without_jobs), ..view })
    }))
}

fn holdings(state: &State, _: &ListHoldings, grants: &Grants) -> Result<Vec<Holding>, Error> {
    let (mut by_job, all) = (BTreeMap::<_, Vec<_>>::new(), IdPrefix::default());
    for alloc in state.allocs(&all).filter(|alloc| alloc.is_holding()) {
        by_job.entry(&alloc.job).or_default().push((alloc.node, alloc.held.capacity));
    }
    by_job.retain(|job, _| grants.allows(&job.namespace, Capability::ReadJob));
    Ok(by_job.into_iter().map(|(job, shares)| Holding { job: job.clone(), shares }).collect())
}

fn list<'a>(
    state: &'a State,
    request: &'a ListNodes,
    grants: &'a Grants,
    page: &'a Page,
) -> Result<Listing<'a, Vec<NodeStub>>, Error> {
    if request.pool.as_ref().is_some_and(|pool| state.pool(pool).is_none()) {
        return Err(Error::not_found("node pool"));
    }
    let pool = request.pool.as_ref().filter(|pool| *pool != ALL_POOLS);
    let stub = |node: &Arc<Node>| {
        let mut stub = NodeStub::of(node);
        add_dynamic_volumes(state, grants, &mut stub);
        let os = node.info.attributes.get_key_value("os.name").filter(|_| request.with_os);
        stub.attributes.extend(os.map(|(key, value)| (key.clone(), value.clone())));
        Some(if request.with_resources { stub.with_resources(&node.info) } else { stub })
    };
    let rows = Rows::new(state.walk_nodes(&request.prefix, &walk_of(page)?), weight_of)
        .only(move |node| pool.is_none_or(|pool| *pool == node.info.pool))
        .paged(
            |node| (std::cmp::Reverse(node.create_index), node.info.id),
            |node, fields| fields.take(&NodeView::of(node)),
        );
    Ok(rows.shown_as(stub))
}

async fn update(server: Arc<Server>, request: Allowed<UpdateNode>) -> Result<NodeWritten, Error> {
    let UpdateNode { node, action } = request.request;
    let command = match action {
        NodeAction::SetEligibility(eligibility) => Command::SetEligibility { node, eligibility },
        NodeAction::Drain { deadline, ignore_system_jobs, meta } => {
            Command::Drain { node, order: DrainOrder::Start { deadline, ignore_system_jobs, meta } }
        }
        NodeAction::CancelDrain { mark_eligible, meta } => {
            Command::Drain { node, order: DrainOrder::Cancel { mark_eligible, meta } }
        }
        NodeAction::Evaluate => Command::EvaluateNode(node),
        NodeAction::Purge => server.purge_command(node),
    };
    let receipt = server.commit(command).await?;
    let (index, eval_create_index) =
        (receipt.index, receipt.evals.first().map_or(0, |_| receipt.index));
    Ok(NodeWritten { evals: receipt.evals, eval_create_index, node_modify_index: index, index })
}
