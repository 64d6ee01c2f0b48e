//! Why work could not be placed. Every rejection of a node is a typed reason.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::Dimension;
use crate::storage::VolumeCapability;

/// The nodes that a job could use before any constraint is looked at.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reach {
    pub in_pool: u32,
    /// Open nodes in each of the job's datacenters.
    pub by_datacenter: BTreeMap<SmolStr, u32>,
}

/// What kept a group's allocations from every node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub unplaced: u32,
    pub reach: Reach,
    /// Each node is counted once, under its first reason.
    pub rejections: Vec<Rejected>,
    /// What the namespace's quota lacks, if that is what holds them back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quota: Option<String>,
}

/// How many nodes of one class were ruled out for one reason.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rejected {
    pub reason: Rejection,
    pub node_class: SmolStr,
    pub nodes: u32,
}

/// One reason that one node cannot take one allocation.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rejection {
    // The scheduler does not even look at such nodes, so only an explanation gives these four.
    NotReady,
    Ineligible,
    Pool {
        name: SmolStr,
    },
    Datacenter {
        name: SmolStr,
    },
    /// The job needs something that waggon lacks.
    AbsentFeature {
        feature: SmolStr,
    },
    Driver {
        name: SmolStr,
    },
    /// `text` is the constraint as a job would write it.
    Constraint {
        text: SmolStr,
    },
    NetworkMode {
        mode: SmolStr,
    },
    HostNetwork {
        network: SmolStr,
        port: SmolStr,
    },
    HostVolume {
        source: SmolStr,
    },
    /// A CSI volume or a dynamic host volume. `source` is the name by which the job asks for it.
    Volume {
        source: SmolStr,
        why: VolumeObjection,
    },
    DistinctHosts,
    DistinctProperty {
        attribute: SmolStr,
    },
    Exhausted {
        dimension: Dimension,
    },
    PortTaken {
        label: SmolStr,
        port: u16,
    },
    NoDynamicPort {
        label: SmolStr,
    },
}

/// Why an allocation cannot have a volume on a node.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, thiserror::Error,
)]
#[serde(rename_all = "snake_case")]
pub enum VolumeObjection {
    #[error("does not exist")]
    Missing,
    #[error("is not ready")]
    NotReady,
    #[error("lacks the capability {0}")]
    Capability(VolumeCapability),
    #[error("needs the CSI plugin {0}, which the node lacks")]
    NoPlugin(SmolStr),
    #[error("needs the CSI plugin {0}, which is unhealthy on the node")]
    UnhealthyPlugin(SmolStr),
    #[error("cannot be reached from the node's topology")]
    Topology,
    #[error("would pass the node's limit of {0} volumes of its plugin")]
    NodeFull(u64),
    #[error("is in use, and its access mode allows no more users")]
    InUse,
    #[error("is sticky, and the allocation is bound to the one with the ID {0}")]
    Sticky(SmolStr),
}

impl Rejection {
    /// Whether the node would do if it ran less.
    pub fn is_exhaustion(&self) -> bool {
        matches!(self, Self::Exhausted { .. } | Self::PortTaken { .. } | Self::NoDynamicPort { .. })
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotReady => f.write_str("it is down"),
            Self::Ineligible => f.write_str("it is ineligible or draining"),
            Self::Pool { name } => write!(f, "its node pool {name:?} is not the job's"),
            Self::Datacenter { name } => {
                write!(f, "its datacenter {name:?} is not among the job's")
            }
            Self::AbsentFeature { feature } => write!(f, "waggon does not support {feature}"),
            Self::Driver { name } => write!(f, "missing drivers: {name}"),
            Self::Constraint { text } => f.write_str(text),
            Self::NetworkMode { mode } => write!(f, "missing network mode {mode}"),
            Self::HostNetwork { network, port } => {
                write!(f, "missing host network {network:?} for port {port:?}")
            }
            Self::HostVolume { source } => write!(f, "missing compatible host volumes: {source}"),
            Self::Volume { source, why } => write!(f, "volume {source} {why}"),
            Self::DistinctHosts => f.write_str("distinct_hosts"),
            Self::DistinctProperty { attribute } => write!(f, "distinct_property: {attribute}"),
            Self::Exhausted { dimension } => f.write_str(dimension.name()),
            Self::PortTaken { label, port } => {
                write!(f, "network: reserved port collision {label}={port}")
            }
            Self::NoDynamicPort { label } => write!(f, "network: no dynamic port left for {label}"),
        }
    }
}
