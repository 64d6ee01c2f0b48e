//! Stored rows in the shapes of Nomad's API. Replies hold these, and the CLI reads them back.

mod alloc;
mod eval;
mod job;
mod node;
mod resources;

pub use alloc::*;
pub use eval::*;
pub use job::*;
pub use node::*;
pub use resources::*;
