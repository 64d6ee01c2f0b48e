//! The scheduler with the real state, and clients that do as they are told.

mod host_networks;
mod lifecycle;
mod model;
mod placement;
mod rollouts;
mod services;
mod succession;
mod waiting;
mod world;
