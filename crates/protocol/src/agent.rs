//! Requests that the agent which is asked answers about itself.

use serde::{Deserialize, Serialize};

use crate::{Access, Need, Served, request};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DescribeAgent;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AgentDescription {
    /// Without any secret.
    pub config: serde_json::Value,
    /// Present on a server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub member: Option<crate::members::Member>,
    /// Figures as text, by subsystem.
    pub stats: std::collections::BTreeMap<String, std::collections::BTreeMap<String, String>>,
}

request!(DescribeAgent -> AgentDescription, |_| Served::Agent, Need::Agent(Access::Read));
