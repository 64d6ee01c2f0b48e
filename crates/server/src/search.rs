//! Finds things by the start of their ID.

use waggon_model::IdPrefix;
use waggon_protocol::search::{Matches, Search, SearchContext};
use waggon_protocol::{Error, Router};
use waggon_state::State;

use crate::Server;
use crate::jobs::in_scope;
use crate::reads::{ReadRoutes, Subject};

/// As many as Nomad gives of each kind.
const MOST_MATCHES: usize = 20;

pub(crate) fn route(router: &mut Router<Server>) {
    router.read(|_| Subject::Everything, search);
}

fn search(state: &State, request: &Search) -> Result<Matches, Error> {
    use SearchContext::*;
    let mut reply = Matches { index: state.index(), ..Matches::default() };
    for context in [Jobs, Evals, Allocs, Nodes, NodePools, Deployments] {
        if request.context.is_none_or(|only| only == context) {
            let mut found = find(state, request, context);
            reply.truncations.insert(context, found.len() > MOST_MATCHES);
            found.truncate(MOST_MATCHES);
            reply.matches.insert(context, found);
        }
    }
    Ok(reply)
}

/// One more than is shown, if there are that many.
fn find(
    state: &State,
    Search { scope, prefix, .. }: &Search,
    context: SearchContext,
) -> Vec<String> {
    fn first(found: impl Iterator<Item = impl ToString>) -> Vec<String> {
        found.take(MOST_MATCHES + 1).map(|id| id.to_string()).collect()
    }
    match (context, prefix.parse::<IdPrefix>()) {
        (SearchContext::Jobs, _) => first(in_scope(state, scope, prefix).map(|it| &it.key.id)),
        (SearchContext::NodePools, _) => {
            first(state.pools().map(|it| &it.name).filter(|it| it.starts_with(prefix)))
        }
        (_, Err(_)) => Vec::new(),
        (SearchContext::Nodes, Ok(id)) => first(state.nodes(&id).map(|it| it.info.id)),
        (SearchContext::Evals, Ok(id)) => {
            first(state.evals(&id).filter(|it| scope.covers(&it.job.namespace)).map(|it| it.id))
        }
        (SearchContext::Allocs, Ok(id)) => {
            first(state.allocs(&id).filter(|it| scope.covers(&it.job.namespace)).map(|it| it.id))
        }
        (SearchContext::Deployments, Ok(id)) => first(
            state.deployments(&id).filter(|it| scope.covers(&it.job.namespace)).map(|it| it.id),
        ),
    }
}
