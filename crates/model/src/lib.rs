//! Domain types, their defaults and their validation.
//!
//! Nothing here does I/O or reads a clock. Where serde attributes can give Nomad's JSON, these
//! types are also the API's.

mod address;
mod id;
mod name;
mod secret;
pub mod serde_forms;
mod time;

pub use address::{HttpAddr, PeerAddr, RpcAddr};
pub use id::{
    AllocId, BadId, ClusterId, DeploymentId, Epoch, EvalId, Id, IdPrefix, NodeId, ServerId,
};
pub use name::{GroupName, JobId, JobKey, Namespace, Region, TaskName};
pub use secret::Secret;
pub use time::Timestamp;
