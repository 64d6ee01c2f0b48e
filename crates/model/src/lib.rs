//! Domain types, their defaults and their validation.
//!
//! Nothing here does I/O or reads a clock. Where serde attributes can give Nomad's JSON, these
//! types are also the API's.

// Lets `#[block]` name this crate in one way, here and elsewhere.
extern crate self as waggon_model;

pub mod acl;
mod address;
pub mod admission;
mod agent_services;
mod alloc;
mod alloc_sidecars;
mod capacity;
mod catalog;
mod clock_offset;
mod deployment;
mod dns_label;
pub mod duration;
mod eval;
mod failure;
pub mod filter;
pub mod go_regex;
mod host_network;
mod id;
pub mod interpolation;
pub mod job;
mod job_record;
pub mod mesh;
mod name;
mod namespace;
mod node;
mod node_limits;
mod port_set;
mod ports;
pub mod rendezvous;
mod scheduler_config;
pub mod schema;
mod secret;
pub mod serde_forms;
pub mod storage;
mod task_state;
mod time;
pub mod units;
mod variable;
pub mod version;
pub mod weight;
mod wildcard;

pub use address::{HttpAddr, PeerAddr, RpcAddr};
pub use agent_services::{AgentService, ListedServer};
pub use alloc::*;
pub use capacity::*;
pub use catalog::*;
pub use clock_offset::ClockOffset;
pub use deployment::*;
pub use dns_label::*;
pub use duration::Duration;
pub use eval::*;
pub use failure::*;
pub use host_network::*;
pub use id::{
    AccessorId, AllocId, AuthorityId, BadId, ClaimId, ClusterId, DeploymentId, Epoch, EvalId,
    HostVolumeId, Id, IdPrefix, JoinTokenId, LockId, NodeId, RootKeyId, RunningClientId, ServerId,
};
pub use job_record::*;
pub use name::{GroupName, JobId, JobKey, Namespace, Region, TaskName};
pub use namespace::*;
pub use node::*;
pub use node_limits::*;
pub use port_set::{BadPorts, PortSet};
pub use ports::*;
pub use scheduler_config::*;
pub use secret::Secret;
pub use task_state::*;
pub use time::Timestamp;
pub use units::{CpuMhz, DiskMb, MemoryMb};
pub use variable::*;
