//! Routes for the mesh's intentions.

use waggon_model::mesh::{Intention, ServiceName};
use waggon_protocol::Error;
use waggon_protocol::mesh::*;

use crate::exchange::Exchange;
use crate::table::Table;

pub(super) fn add(table: &mut Table) {
    table.get("/v1/connect/intentions", |http| Ok(ListIntentions(http.scope())));
    table.put("/v1/connect/intentions/exact", |http| {
        let (source, destination) = pair(http)?;
        let (action, meta) = (http.required_member("Action")?, http.member_or_default("Meta")?);
        let intention = Intention { source, destination, action, meta };
        Ok(PutIntention { intention, replace: http.flag("replace")? })
    });
    table.delete("/v1/connect/intentions/exact", |http| {
        pair(http).map(|(source, destination)| DeleteIntention { source, destination })
    });
    table.get("/v1/connect/intentions/check", |http| {
        pair(http).map(|(source, destination)| CheckIntention { source, destination })
    });
}

fn pair(http: &Exchange) -> Result<(ServiceName, ServiceName), Error> {
    let named =
        |key| http.required(key).map(|it: String| ServiceName::parse(&it, &http.namespace()));
    Ok((named("source")?, named("destination")?))
}
