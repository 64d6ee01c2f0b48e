//! Every route of the API, by subject.

mod absent;
mod access;
mod admission;
mod agent;
mod allocs;
mod cluster;
mod deployments;
mod evals;
mod events;
mod exec;
mod files;
mod intentions;
mod jobs;
mod metrics;
mod nodes;
mod operator;
mod scheduling;
mod services;
mod tasks;
mod variables;
mod versions;
mod volumes;

use crate::endpoints::DESCRIBE_API;
use crate::table::Table;

pub(crate) fn all() -> Table {
    let mut table = Table::default();
    access::add(&mut table);
    absent::add(&mut table);
    admission::add(&mut table);
    agent::add(&mut table);
    allocs::add(&mut table);
    cluster::add(&mut table);
    deployments::add(&mut table);
    evals::add(&mut table);
    events::add(&mut table);
    exec::add(&mut table);
    files::add(&mut table);
    jobs::add(&mut table);
    metrics::add(&mut table);
    nodes::add(&mut table);
    operator::add(&mut table);
    scheduling::add(&mut table);
    variables::add(&mut table);
    services::add(&mut table);
    intentions::add(&mut table);
    versions::add(&mut table);
    volumes::add(&mut table);
    tasks::add(&mut table);
    table.handle(
        DESCRIBE_API,
        |http| async move { http.json(&crate::openapi::describe(&all()), None) },
    );
    table
}
