//! Routes for the scheduler's settings, node pools, garbage collection and search.

use waggon_model::NodePool;
use waggon_protocol::Error;
use waggon_protocol::scheduling::*;
use waggon_protocol::search::{FuzzySearch, Search};

use crate::exchange::Exchange;
use crate::table::Table;

pub(super) fn add(table: &mut Table) {
    table.get("/v1/operator/scheduler/configuration", |_| Ok(GetSchedulerConfig));
    table.put("/v1/operator/scheduler/configuration", |http| {
        Ok(SetSchedulerConfig { config: http.whole()?, check_index: http.query("cas")? })
    });
    table.list("/v1/node/pools", |http| Ok(ListPools { prefix: http.prefix() }));
    table.put("/v1/node/pools", |http| Ok(PutPool(http.whole()?)));
    table.get("/v1/node/pool/{}", |http| Ok(GetPool(http.path(0)?)));
    table.put("/v1/node/pool/{}", |http| {
        let pool: NodePool = http.whole()?;
        match pool.name == http.path::<String>(0)? {
            true => Ok(PutPool(pool)),
            false => Err(Error::invalid("the node pool's name is not the one in the path")),
        }
    });
    table.delete("/v1/node/pool/{}", |http| Ok(DeletePool(http.path(0)?)));
    table.list("/v1/node/pool/{}/jobs", |http| {
        Ok(ListPoolJobs { pool: http.path(0)?, scope: http.scope() })
    });
    table.put("/v1/system/gc", |_| Ok(CollectGarbage));
    table.put("/v1/system/reconcile/summaries", |_| Ok(ReconcileSummaries));
    table.get("/v1/agent/schedulers", |_| Ok(DescribeSchedulers));
    table.get("/v1/agent/schedulers/config", |_| Ok(DescribeSchedulers));
    table.put::<DescribeSchedulers>("/v1/agent/schedulers/config", |_| {
        Err(Error::invalid(
            "waggon runs one scheduler, on the leader; pause it by the scheduler's configuration",
        ))
    });
    table.put("/v1/search", |http| search(http, "Prefix"));
    table.put("/v1/search/fuzzy", |http| search(http, "Text").map(FuzzySearch));
}

fn search(http: &mut Exchange, member: &str) -> Result<Search, Error> {
    let context = http.raw_member("Context").filter(|context| context != "all" && context != "");
    let context = context.map(serde_json::from_value).transpose();
    let context = context.map_err(|why| Error::invalid(format!("Context: {why}")))?;
    Ok(Search { scope: http.scope(), text: http.member_or_default(member)?, context })
}
