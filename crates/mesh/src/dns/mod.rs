//! DNS for the service catalog, under `.consul` and `.waggon`.
//!
//! ```text
//! servers -> directory (a local copy) -> answer (pure) -> listener -> the host's resolvers
//! ```
//!
//! Promise: no answer waits for a server. Other names are forwarded only for tasks, so the host's
//! port is never an open resolver.

mod answer;
mod contents;
mod directory;
mod forward;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod listener;
mod question;
#[cfg(test)]
mod tests;

pub use directory::Directory;
pub use listener::{Audience, Listener};
