//! Finds things by the start of their ID.

use waggon_model::acl::Area;
use waggon_model::{IdPrefix, JobKey};
use waggon_protocol::search::{Matches, Search, SearchContext};
use waggon_protocol::{Access, Capability, Error, Grants, Need, PoolAccess, Router};
use waggon_state::State;

use crate::Server;
use crate::jobs::in_scope;
use crate::reads::{ReadRoutes, Subject};

/// As many as Nomad gives of each kind.
const MOST_MATCHES: usize = 20;

pub(crate) fn route(router: &mut Router<Server>) {
    router.list(|_| Subject::Everything, search);
}

fn search(state: &State, request: &Search, grants: &Grants) -> Result<Matches, Error> {
    use SearchContext::*;
    let mut reply = Matches { index: state.index(), ..Matches::default() };
    for context in [Jobs, Evals, Allocs, Nodes, NodePools, Deployments] {
        if request.context.is_none_or(|only| only == context)
            && may_search(request, grants, context)
        {
            let mut found = find(state, request, grants, context);
            reply.truncations.insert(context, found.len() > MOST_MATCHES);
            found.truncate(MOST_MATCHES);
            reply.matches.insert(context, found);
        }
    }
    if reply.matches.is_empty() { Err(Error::denied()) } else { Ok(reply) }
}

fn may_search(request: &Search, grants: &Grants, context: SearchContext) -> bool {
    let holds = |capability| Need::Listing(&request.scope, capability).is_met_by(grants, None);
    match context {
        SearchContext::Nodes => grants.allows_area(Area::Node, Access::Read),
        SearchContext::NodePools => grants.is_management || !grants.rules.pools.is_empty(),
        SearchContext::Jobs => holds(Capability::ReadJob) || holds(Capability::ListJobs),
        SearchContext::Evals | SearchContext::Allocs | SearchContext::Deployments => {
            holds(Capability::ReadJob)
        }
    }
}

/// One more than is shown, if there are that many.
fn find(
    state: &State,
    Search { scope, prefix, .. }: &Search,
    grants: &Grants,
    context: SearchContext,
) -> Vec<String> {
    fn first(found: impl Iterator<Item = impl ToString>) -> Vec<String> {
        found.take(MOST_MATCHES + 1).map(|id| id.to_string()).collect()
    }
    let shows = |job: &JobKey| scope.shows(grants, Capability::ReadJob, &job.namespace);
    match (context, prefix.parse::<IdPrefix>()) {
        (SearchContext::Jobs, _) => {
            let listed = |capability| in_scope(state, scope, grants, capability, prefix);
            let only_read = listed(Capability::ReadJob)
                .filter(|it| !grants.allows(&it.key.namespace, Capability::ListJobs));
            first(listed(Capability::ListJobs).chain(only_read).map(|it| &it.key.id))
        }
        (SearchContext::NodePools, _) => {
            let names = state.pools().map(|it| &it.name).filter(|it| it.starts_with(prefix));
            first(names.filter(|it| grants.allows_pool(it, PoolAccess::Read)))
        }
        (_, Err(_)) => Vec::new(),
        (SearchContext::Nodes, Ok(id)) => first(state.nodes(&id).map(|it| it.info.id)),
        (SearchContext::Evals, Ok(id)) => {
            first(state.evals(&id).filter(|it| shows(&it.job)).map(|it| it.id))
        }
        (SearchContext::Allocs, Ok(id)) => {
            first(state.allocs(&id).filter(|it| shows(&it.job)).map(|it| it.id))
        }
        (SearchContext::Deployments, Ok(id)) => {
            first(state.deployments(&id).filter(|it| shows(&it.job)).map(|it| it.id))
        }
    }
}
