//! Where each address, port and name came from, and why work is not placed.

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use waggon_model::storage::VolumeKey;
use waggon_model::{AllocId, GroupName, JobKey, NodeId};

use crate::Capability::ReadJob;
use crate::{Access, Need, Served, request};

/// Asks where each of a node's names, addresses and ports came from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExplainNode(pub NodeId);

request!(ExplainNode -> Explanation, |_| Served::Reader, Need::Nodes(Access::Read));

/// Asks where each of an allocation's addresses and ports came from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExplainAlloc(pub AllocId);

request!(ExplainAlloc -> Explanation, |it| Served::Reader, Need::Alloc(it.0, ReadJob));

/// Asks about a job's placement, and why any of it waits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExplainJob(pub JobKey);

request!(ExplainJob -> Explanation, |it| Served::Reader, Need::Namespace(&it.0.namespace, ReadJob));

/// Asks where a volume of either kind is attached, who holds it, and why any step fails.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExplainVolume(pub VolumeKey);

request!(ExplainVolume -> Explanation, |it| Served::Reader, Need::Knowing(&it.0.namespace));

/// The reply of `explain`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Explanation {
    pub facts: Vec<Fact>,
    /// Each group that waits for room, if a job was asked about.
    pub unplaced: Vec<Unplaced>,
}

/// One value, and where it came from.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Fact {
    pub subject: String,
    pub value: String,
    /// A file and line, an interface, a default or a metadata source.
    pub origin: String,
}

/// A group that waits for room, and why.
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

/// Why one node does not take an allocation.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct NodeVerdict {
    #[serde(rename = "ID")]
    pub id: NodeId,
    pub name: SmolStr,
    /// This is empty if the node could take one now.
    pub reasons: Vec<String>,
}
