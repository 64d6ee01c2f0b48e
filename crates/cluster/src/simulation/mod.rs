//! Whole clusters in one thread, on a simulated network with simulated disks, from a seed.
//!
//! `SIMULATION_LOG=1` shows the servers' logs.

mod faults;
mod history;
mod platform;
mod world;

use std::sync::Arc;

use futures::future::BoxFuture;
use waggon_protocol::{Error, Service};

use crate::{Cluster, Config, Platform, StartError};
pub use faults::Faults;
pub use history::History;
pub use world::{Host, World, config, ip};

/// Where a write stands in the order of all writes.
pub type Mark = u64;

/// The kind of server that a simulation runs, and how to write to it and read from it.
pub trait Subject: Service + Sized + 'static {
    fn boot(
        platform: Platform,
        config: Config,
    ) -> BoxFuture<'static, Result<Arc<Self>, StartError>>;

    fn cluster(&self) -> &Arc<Cluster>;

    /// Stores `number`, which is new.
    fn write(servers: &dyn Service, number: u64) -> BoxFuture<'_, Result<Mark, Error>>;

    /// The highest mark that a consistent read sees.
    fn read(servers: &dyn Service) -> BoxFuture<'_, Result<Mark, Error>>;

    /// Each number that this server holds, once for each time that it was applied.
    fn contents(&self) -> Vec<(u64, Mark)>;
}
