//! Routes for the service catalog.

use waggon_model::InstanceKey;
use waggon_protocol::Error;
use waggon_protocol::services::*;

use crate::exchange::Exchange;
use crate::table::Table;

pub(super) fn add(table: &mut Table) {
    table.get("/v1/services", |http| Ok(ListServices(http.scope())));
    table.list("/v1/service/{}", instances);
    table.delete("/v1/service/{}/{*}", |http| {
        let (name, id) = (http.path(0)?, http.path(1)?);
        Ok(DeleteInstance(InstanceKey { namespace: http.namespace(), name, id }))
    });
    table.get("/v1/job/{*}/services", |http| Ok(ListJobServices(http.job())));
    table.get("/v1/allocation/{}/services", |http| Ok(ListAllocServices(http.path(0)?)));
}

fn instances(http: &mut Exchange) -> Result<GetService, Error> {
    let choice = http.text("choose").map(|text| {
        let choice = text.split_once('|').filter(|(_, key)| !key.is_empty());
        let choice = choice.and_then(|(count, key)| Some((count.parse().ok()?, key.to_owned())));
        choice.ok_or_else(|| Error::invalid(format!("choose must be COUNT|KEY, not {text:?}")))
    });
    let (name, only_passing) = (http.path(0)?, http.flag("passing")?);
    Ok(GetService { scope: http.scope(), name, only_passing, choice: choice.transpose()? })
}
