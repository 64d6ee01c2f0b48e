//! Small tools that several crates need, each written once. None of them knows of jobs or nodes.

pub mod backoff;
pub mod boot;
pub mod causes;
pub mod connections;
pub mod descriptors;
pub mod http;
pub mod lane;
pub mod program;
pub mod replace;
pub mod terminal;
pub mod tls;
pub mod turns;

pub use backoff::Backoff;
pub use replace::Replace;
pub use turns::{Turn, Turns};
