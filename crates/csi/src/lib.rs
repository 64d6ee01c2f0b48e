//! A node's CSI plugins, and the volumes that they mount.
//!
//! ```text
//! volumes (journal, mount, undo) --\
//!                                   +--> plugins (health, one call for each volume) --> grpc
//! controller (the leader's calls) -/
//! ```
//!
//! Promise: a plugin that hangs, floods or lies holds up only its own volumes, and nothing here
//! deletes a file of a volume.

mod controller;
mod error;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod grpc;
mod layout;
mod locks;
mod messages;
mod mount_table;
mod plugins;
#[cfg(test)]
mod tests;
mod volumes;

pub use layout::{Layout, SOCKET};
pub use plugins::{Health, HealthWatch, Plugin, PluginTask, Plugins};
pub use volumes::{MountRequest, Volumes};
