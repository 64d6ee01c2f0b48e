//! Finding things by the start of their ID.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Need, Scope, Served, request};

waggon_model::words!(SearchContext {
    Jobs = "jobs",
    Evals = "evals",
    Allocs = "allocs",
    Nodes = "nodes",
    NodePools = "node_pools",
    Deployments = "deployment",
});

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Search {
    pub scope: Scope,
    pub prefix: String,
    /// None searches everything.
    pub context: Option<SearchContext>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Matches {
    pub matches: BTreeMap<SearchContext, Vec<String>>,
    pub truncations: BTreeMap<SearchContext, bool>,
    pub index: u64,
}

request!(Search -> Matches, |_| Served::Reader, Need::Filtered);
