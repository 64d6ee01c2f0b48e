//! Serves requests about allocations.

use std::sync::Arc;

use waggon_protocol::allocs::{AllocStopped, GetAlloc, ListAllocs, StopAlloc};
use waggon_protocol::views::AllocStub;
use waggon_protocol::{Allowed, Capability, Error, Grants, Router};
use waggon_state::{Command, State, Table};

use crate::Server;
use crate::reads::{ReadRoutes, Subject};
use crate::views::{Detail, alloc_stub, alloc_view, by_age};

pub(crate) fn route(router: &mut Router<Server>) {
    router.on(stop);
    router.list(|_| Subject::Table(Table::Allocs), list);
    router.read(
        |it: &GetAlloc| Subject::Alloc(it.0),
        |state, it| {
            Ok(alloc_view(state, state.alloc(it.0).ok_or_else(|| Error::not_found("alloc"))?))
        },
    );
}

fn list(state: &State, request: &ListAllocs, grants: &Grants) -> Result<Vec<AllocStub>, Error> {
    let detail =
        Detail { resources: request.with_resources, task_states: request.with_task_states };
    let allocs = state
        .allocs(&request.prefix)
        .filter(|it| request.scope.shows(grants, Capability::ReadJob, &it.job.namespace));
    let allocs = by_age(allocs, |alloc| alloc.create_index, request.reverse);
    Ok(allocs.into_iter().map(|alloc| alloc_stub(state, alloc, detail)).collect())
}

async fn stop(server: Arc<Server>, request: Allowed<StopAlloc>) -> Result<AllocStopped, Error> {
    let StopAlloc { alloc, no_shutdown_delay } = request.request;
    let receipt = server.commit(Command::StopAlloc { alloc, no_shutdown_delay }).await?;
    Ok(AllocStopped { eval: receipt.evals.first().copied(), index: receipt.index })
}
