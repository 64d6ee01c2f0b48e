//! Routes for the agent itself and for the servers of its region.

use waggon_protocol::agent::DescribeAgent;
use waggon_protocol::status::{GetLeader, ListPeers};

use crate::table::Table;

pub(super) fn add(table: &mut Table) {
    table.get("/v1/agent/self", |_| Ok(DescribeAgent));
    table.get("/v1/status/leader", |_| Ok(GetLeader));
    table.get("/v1/status/peers", |_| Ok(ListPeers));
}
