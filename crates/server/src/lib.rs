//! Serves requests, and runs the leader's loops.
//!
//! A [`Server`] is handed its clock, randomness, network and disk, so a whole cluster can run in one
//! seeded test. Each module imports only those before it here:
//!
//! - `store` has the newest state and the feed of its changes.
//! - `server` has what all requests share: routing, the guard, reads, writes and the root keys.
//! - `silence` notices nodes that have lost their host.
//! - `storage` takes the steps of volumes at their plugins.
//! - `handlers` serves each subject's requests, by reading a snapshot or committing a command.
//! - `leader` has the loops that only the leader runs.
//! - `start` wires them together.

mod config;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod handlers;
mod leader;
mod schedules;
mod server;
mod silence;
mod start;
mod storage;
mod store;
#[cfg(test)]
mod testing;

pub use config::{
    AclConfig, Config, Enforcement, FuzzyLimits, GcThresholds, Introductions, MeshConfig,
    RootKeyPeriods, VaultConfig,
};
pub use handlers::snapshots::inspect_snapshot;
pub use server::Server;
pub use waggon_state::{ADMISSION_LEVEL, FEATURE_LEVEL};
