//! Stored rows in the shapes of Nomad's API. Replies hold these, and the CLI reads them back.

mod alloc;
mod csi_plugin;
mod csi_volume;
mod eval;
mod host_volume;
mod job;
mod node;
mod resources;

pub use alloc::*;
pub use csi_plugin::*;
pub use csi_volume::*;
pub use eval::*;
pub use host_volume::*;
pub use job::*;
pub use node::*;
pub use resources::*;
