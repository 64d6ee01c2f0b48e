//! Finds things by the start of their ID.

mod fuzzy;

use std::sync::Arc;

use waggon_model::acl::Area;
use waggon_model::storage::{CsiVolume, DynamicVolume};
use waggon_model::{IdPrefix, JobKey, JobRecord};
use waggon_protocol::search::{Matches, Search, SearchContext};
use waggon_protocol::versions::ListScalingPolicies;
use waggon_protocol::{Access, Capability, Error, Grants, Need, PoolAccess, Router, Scope};
use waggon_state::State;

use crate::Server;
use crate::handlers::jobs::in_scope;
use crate::server::reads::ReadRoutes;
use crate::store::Subject;

/// Nomad gives this many matches of each kind.
const MOST_MATCHES: usize = 20;

pub(crate) fn route(router: &mut Router<Server>) {
    router.scan(|_| Subject::Everything, search);
    router.on_answer(fuzzy::search);
}

/// The kinds that are asked for and that the caller may search.
fn contexts(request: &Search, grants: &Grants) -> Result<Vec<SearchContext>, Error> {
    use SearchContext::*;
    let mut all = vec![
        Jobs,
        Evals,
        Allocs,
        Nodes,
        NodePools,
        Deployments,
        Namespaces,
        ScalingPolicies,
        Variables,
        Plugins,
        Volumes,
        HostVolumes,
    ];
    all.retain(|&context| {
        request.context.is_none_or(|only| only == context) && may_search(request, grants, context)
    });
    if all.is_empty() { Err(Error::denied()) } else { Ok(all) }
}

fn search(state: &State, request: &Search, grants: &Grants) -> Result<Matches, Error> {
    let mut reply = Matches { index: state.index(), ..Matches::default() };
    for context in contexts(request, grants)? {
        let mut found = find(state, request, grants, context);
        if is_left_out(request, context, !found.is_empty()) {
            continue;
        }
        reply.truncations.insert(context, found.len() > MOST_MATCHES);
        found.truncate(MOST_MATCHES);
        reply.matches.insert(context, found);
    }
    Ok(reply)
}

/// Lists the jobs that the caller may list or read.
fn known_jobs<'a>(
    state: &'a State,
    scope: &'a Scope,
    grants: &'a Grants,
    prefix: &'a str,
) -> impl Iterator<Item = &'a Arc<JobRecord>> {
    let listed = move |capability| in_scope(state, scope, grants, capability, prefix);
    let only_read = listed(Capability::ReadJob)
        .filter(|record| !grants.allows(&record.key.namespace, Capability::ListJobs));
    listed(Capability::ListJobs).chain(only_read)
}

fn known_csi_volumes<'a>(
    state: &'a State,
    scope: &Scope,
    grants: &'a Grants,
) -> impl Iterator<Item = &'a Arc<CsiVolume>> + use<'a> {
    let all = state.csi_volumes(scope.only());
    all.filter(|volume| grants.allows(&volume.spec.key.namespace, Capability::CsiListVolume))
}

fn known_host_volumes<'a>(
    state: &'a State,
    scope: &Scope,
    grants: &'a Grants,
) -> impl Iterator<Item = &'a Arc<DynamicVolume>> + use<'a> {
    let all = state.host_volumes(scope.only());
    all.filter(|volume| grants.allows(&volume.key.namespace, Capability::HostVolumeRead))
}

/// An agent of an earlier release cannot read a reply that names this context, so one that was not
/// asked for is left out unless it has a match.
fn is_left_out(request: &Search, context: SearchContext, has_matches: bool) -> bool {
    context == SearchContext::HostVolumes && request.context.is_none() && !has_matches
}

fn may_search(request: &Search, grants: &Grants, context: SearchContext) -> bool {
    let holds = |capability| Need::Listing(&request.scope, capability).is_met_by(grants, None);
    match context {
        SearchContext::Nodes => grants.allows_area(Area::Node, Access::Read),
        SearchContext::NodePools => grants.is_management || !grants.rules.pools.is_empty(),
        SearchContext::Jobs => holds(Capability::ReadJob) || holds(Capability::ListJobs),
        SearchContext::Namespaces => grants.is_management || !grants.rules.namespaces.is_empty(),
        SearchContext::ScalingPolicies => holds(Capability::ListScalingPolicies),
        SearchContext::Variables => grants.lists_variables(request.scope.only()),
        SearchContext::Plugins => grants.lists_plugins(),
        SearchContext::Volumes => holds(Capability::CsiListVolume),
        SearchContext::HostVolumes => holds(Capability::HostVolumeRead),
        SearchContext::Evals | SearchContext::Allocs | SearchContext::Deployments => {
            holds(Capability::ReadJob)
        }
    }
}

/// One more than is shown, if there are that many.
fn find(
    state: &State,
    Search { scope, text: prefix, .. }: &Search,
    grants: &Grants,
    context: SearchContext,
) -> Vec<String> {
    fn first(found: impl Iterator<Item = impl ToString>) -> Vec<String> {
        found.take(MOST_MATCHES + 1).map(|id| id.to_string()).collect()
    }
    let shows = |job: &JobKey| scope.shows(grants, Capability::ReadJob, &job.namespace);
    match (context, prefix.parse::<IdPrefix>()) {
        (SearchContext::Jobs, _) => {
            first(known_jobs(state, scope, grants, prefix).map(|record| &record.key.id))
        }
        (SearchContext::Namespaces, _) => {
            let names = state
                .namespaces()
                .into_iter()
                .map(|spec| &spec.name)
                .filter(|name| grants.knows(name));
            first(names.filter(|name| name.as_str().starts_with(prefix)))
        }
        (SearchContext::Variables, _) => first(
            crate::handlers::variables::visible(state, scope, prefix, grants)
                .map(|variable| &variable.key.path),
        ),
        (SearchContext::ScalingPolicies, _) => {
            let all = ListScalingPolicies {
                scope: scope.clone(),
                prefix: prefix.clone(),
                job: None,
                kind: None,
                is_exact: false,
            };
            first(
                crate::handlers::versions::policies(state, &all, grants)
                    .into_iter()
                    .flatten()
                    .map(|policy| policy.id),
            )
        }
        (SearchContext::Plugins, _) => {
            first(state.plugin_ids().filter(|id| id.starts_with(prefix)))
        }
        (SearchContext::Volumes, _) => {
            let keys = known_csi_volumes(state, scope, grants).map(|volume| &volume.spec.key);
            first(keys.map(|key| &key.id).filter(|id| id.starts_with(prefix)))
        }
        (SearchContext::HostVolumes, _) => {
            let ids = known_host_volumes(state, scope, grants).map(|volume| &volume.key.id);
            first(ids.filter(|id| id.starts_with(prefix)))
        }
        (SearchContext::NodePools, _) => {
            let names =
                state.pools().map(|pool| &pool.name).filter(|name| name.starts_with(prefix));
            first(names.filter(|name| grants.allows_pool(name, PoolAccess::Read)))
        }
        (_, Err(_)) => Vec::new(),
        (SearchContext::Nodes, Ok(id)) => first(state.nodes(&id).map(|node| node.info.id)),
        (SearchContext::Evals, Ok(id)) => {
            first(state.evals(&id).filter(|eval| shows(&eval.job)).map(|eval| eval.id))
        }
        (SearchContext::Allocs, Ok(id)) => {
            first(state.allocs(&id).filter(|alloc| shows(&alloc.job)).map(|alloc| alloc.id))
        }
        (SearchContext::Deployments, Ok(id)) => first(
            state
                .deployments(&id)
                .filter(|deployment| shows(&deployment.job))
                .map(|deployment| deployment.id),
        ),
    }
}
