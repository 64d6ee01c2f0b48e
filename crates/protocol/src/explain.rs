//! Where each address, port and name came from, and why work is not placed.

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use waggon_model::{AllocId, GroupName, JobKey, NodeId};

use crate::Capability::ReadJob;
use crate::{Access, Need, Served, request};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExplainNode(pub NodeId);

request!(ExplainNode -> Explanation, |_| Served::Reader, Need::Nodes(Access::Read));

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExplainAlloc(pub AllocId);

request!(ExplainAlloc -> Explanation, |it| Served::Reader, Need::Alloc(it.0, ReadJob));

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExplainJob(pub JobKey);

request!(ExplainJob -> Explanation, |it| Served::Reader, Need::Namespace(&it.0.namespace, ReadJob));

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Explanation {
    pub facts: Vec<Fact>,
    /// Of a job: each group that waits for room.
    pub unplaced: Vec<Unplaced>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Fact {
    pub subject: String,
    pub value: String,
    /// A file and line, an interface, a default or a metadata source.
    pub origin: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Unplaced {
    pub group: GroupName,
    pub count: u32,
    /// What the namespace's quota lacks, if anything.
    #[serde(default)]
    pub quota: Option<String>,
    /// Every node of the region.
    pub nodes: Vec<NodeVerdict>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct NodeVerdict {
    #[serde(rename = "ID")]
    pub id: NodeId,
    pub name: SmolStr,
    /// Empty if it could take one now.
    pub reasons: Vec<String>,
}
