//! Domain types, their defaults and their validation.
//!
//! Nothing here does I/O or reads a clock. Where serde attributes can give Nomad's JSON, these
//! types are also the API's.

// Lets `#[block]` name this crate in one way, here and elsewhere.
extern crate self as waggon_model;

mod address;
pub mod duration;
mod id;
pub mod interpolation;
pub mod job;
mod name;
pub mod schema;
mod secret;
pub mod serde_forms;
mod time;
pub mod units;

pub use address::{HttpAddr, PeerAddr, RpcAddr};
pub use duration::Duration;
pub use id::{
    AllocId, BadId, ClusterId, DeploymentId, Epoch, EvalId, Id, IdPrefix, NodeId, ServerId,
};
pub use name::{GroupName, JobId, JobKey, Namespace, Region, TaskName};
pub use secret::Secret;
pub use time::Timestamp;
pub use units::{CpuMhz, DiskMb, MemoryMb};
