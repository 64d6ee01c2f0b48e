//! The scheduler with the real state, and clients that do as they are told.

mod addresses;
mod budgets;
mod host_networks;
mod large_jobs;
mod lifecycle;
mod model;
mod placement;
mod ports;
mod rollouts;
mod services;
mod succession;
mod virtual_addresses;
mod volumes;
mod waiting;
mod world;
