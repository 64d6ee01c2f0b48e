//! The stream of changes to the state.

use serde::{Deserialize, Serialize};

use crate::{Need, Scope, Served, request, streaming};

waggon_model::words!(Topic {
    Job = "Job",
    Allocation = "Allocation",
    Evaluation = "Evaluation",
    Deployment = "Deployment",
    Service = "Service",
    Node = "Node",
    NodePool = "NodePool",
    AclToken = "ACLToken",
    AclPolicy = "ACLPolicy",
    AclRole = "ACLRole",
    AclAuthMethod = "ACLAuthMethod",
    AclBindingRule = "ACLBindingRule",
    CsiVolume = "CSIVolume",
    CsiPlugin = "CSIPlugin",
    HostVolume = "HostVolume",
});

/// The stream ends with an error if events that it should give are no longer kept.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WatchEvents {
    pub scope: Scope,
    /// An event is given if it fits any of these pairs. An unset part stands for every topic, or
    /// every key.
    pub wanted: Vec<(Option<Topic>, Option<String>)>,
    /// The first index to give. If it is unset, the stream starts with the next change.
    pub from: Option<u64>,
}

/// What one command did.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Events {
    pub index: u64,
    pub events: Vec<Event>,
}

/// One change to the state, as the event stream shows it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Event {
    pub topic: Topic,
    #[serde(rename = "Type")]
    pub kind: String,
    pub key: String,
    pub namespace: String,
    /// Other keys by which it can be asked for.
    pub filter_keys: Vec<String>,
    pub index: u64,
    /// The object, under the topic's name, or under `Volume` or `Plugin`.
    pub payload: serde_json::Value,
}

request!(WatchEvents -> (), |_| Served::Server, Need::Filtered);

streaming!(WatchEvents -> Events);
