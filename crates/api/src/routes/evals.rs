//! Routes for evaluations.

use waggon_protocol::evals::{DeleteEvals, GetEval, ListEvalAllocs, ListEvals};

use crate::table::Table;

pub(super) fn add(table: &mut Table) {
    table.list("/v1/evaluations", |http| {
        Ok(ListEvals {
            scope: http.scope(),
            prefix: http.id_prefix()?,
            job: http.word("job")?,
            status: http.word("status")?,
        })
    });
    table.delete("/v1/evaluations", |http| Ok(DeleteEvals(http.required_member("EvalIDs")?)));
    table.get("/v1/evaluation/{}", |http| Ok(GetEval(http.path(0)?)));
    table.get("/v1/evaluation/{}/allocations", |http| Ok(ListEvalAllocs(http.path(0)?)));
}
