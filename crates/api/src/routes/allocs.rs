//! Routes for allocations.

use waggon_protocol::allocs::{GetAlloc, ListAllocs, StopAlloc};
use waggon_protocol::explain::ExplainAlloc;
use waggon_protocol::usage::{GetAllocChecks, GetAllocStats};

use crate::table::Table;

pub(super) fn add(table: &mut Table) {
    table.list("/v1/allocations", |http| {
        Ok(ListAllocs {
            scope: http.scope(),
            prefix: http.id_prefix()?,
            with_resources: http.flag("resources")?,
            with_task_states: http.flag_or("task_states", true)?,
        })
    });
    table.get("/v1/allocation/{}", |http| Ok(GetAlloc(http.path(0)?)));
    table.get("/v1/allocation/{}/explain", |http| Ok(ExplainAlloc(http.path(0)?)));
    table.put("/v1/allocation/{}/stop", |http| {
        Ok(StopAlloc { alloc: http.path(0)?, no_shutdown_delay: http.flag("no_shutdown_delay")? })
    });
    table.get("/v1/client/allocation/{}/stats", |http| {
        Ok(GetAllocStats { alloc: http.path(0)?, task: http.word("task")? })
    });
    for pattern in ["/v1/client/allocation/{}/checks", "/v1/allocation/{}/checks"] {
        table.get(pattern, |http| Ok(GetAllocChecks { alloc: http.path(0)? }));
    }
}
