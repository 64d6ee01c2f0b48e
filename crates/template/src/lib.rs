//! Go templates: those of tasks, with the functions of consul-template and Sprig, and those that
//! name addresses in a config.
//!
//! Promise: nothing here does I/O or reads a clock; a [`Host`] is asked. A template's time, memory
//! and output are bounded, and its errors give their line.

mod data;
mod fields;
mod functions;
mod limits;
mod query;
mod render;
mod rewrite;
pub mod sockaddr;
#[cfg(test)]
mod tests;

pub use data::render_data;
pub use limits::STACK_BYTES;
pub use query::{ConsulQuery, ConsulSubject, Query, VaultQuery, Whereabouts};
pub use render::{Error, Host, Options, Template};
