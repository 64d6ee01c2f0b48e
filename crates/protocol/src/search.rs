//! Finding things by the start of their ID, or by a part of their name.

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
    Namespaces = "namespaces",
    ScalingPolicies = "scaling_policy",
    Variables = "vars",
    Plugins = "plugins",
    Volumes = "volumes",
    HostVolumes = "host_volumes",
});

/// Finds IDs and names that start with a text.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Search {
    pub scope: Scope,
    pub text: String,
    /// What to search. If it is unset, everything is searched.
    pub context: Option<SearchContext>,
}

/// What a search found, by context.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Matches {
    pub matches: BTreeMap<SearchContext, Vec<String>>,
    pub truncations: BTreeMap<SearchContext, bool>,
    pub index: u64,
}

request!(Search -> Matches, |_| Served::Reader, Need::Filtered);

/// Finds names that contain a text.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FuzzySearch(pub Search);

/// What a fuzzy search found.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct FuzzyMatches {
    /// The matches by context, best first. The parts of jobs are under `groups`, `tasks`,
    /// `services`, `images`, `commands` and `classes`.
    pub matches: BTreeMap<String, Vec<FuzzyMatch>>,
    pub truncations: BTreeMap<SearchContext, bool>,
    pub index: u64,
}

/// One name that was found, with the names of what contains it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FuzzyMatch {
    #[serde(rename = "ID")]
    pub name: String,
    /// Where it is: its namespace, then the IDs that lead to it.
    #[serde(rename = "Scope", default, skip_serializing_if = "Vec::is_empty")]
    pub scope: Vec<String>,
}

request!(FuzzySearch -> FuzzyMatches, |_| Served::Reader, Need::Filtered);
