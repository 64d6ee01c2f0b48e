//! Serves requests, with one module for each subject.
//!
//! A handler reads a snapshot of the state, or commits a command. Its call has already been brought
//! to the right server, and its caller checked.

pub(crate) mod access;
mod admission;
mod allocs;
mod consul;
mod deployments;
mod diff;
mod disks;
mod evals;
mod events;
mod explain;
pub(crate) mod garbage;
mod job_files;
mod jobs;
mod members;
mod mesh;
mod metrics;
mod node_link;
mod nodes;
mod operator;
mod plans;
mod root_keys;
mod scheduling;
mod search;
mod services;
pub(crate) mod snapshots;
mod status;
mod storage_link;
mod variables;
mod versions;
mod views;
mod volumes;

use waggon_protocol::Router;

use crate::Server;

pub(crate) fn route(router: &mut Router<Server>) {
    access::route(router);
    admission::route(router);
    allocs::route(router);
    consul::route(router);
    deployments::route(router);
    disks::route(router);
    evals::route(router);
    events::route(router);
    explain::route(router);
    job_files::route(router);
    jobs::route(router);
    members::route(router);
    mesh::route(router);
    node_link::route(router);
    nodes::route(router);
    operator::route(router);
    plans::route(router);
    root_keys::route(router);
    scheduling::route(router);
    search::route(router);
    services::route(router);
    snapshots::route(router);
    status::route(router);
    storage_link::route(router);
    variables::route(router);
    versions::route(router);
    volumes::route(router);
}
