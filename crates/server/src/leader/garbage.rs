//! Collects what is finished, now and then and on request.

use std::time::Duration;

use waggon_model::Timestamp;
use waggon_protocol::Error;
use waggon_state::{Command, Cutoffs};

use crate::{GcThresholds, Server};

/// Jobs or nodes in one command, so that other writes get their turn.
const PER_COMMAND: usize = 256;

pub(super) async fn run(server: &Server) -> Result<(), Error> {
    loop {
        tokio::time::sleep(server.config.gc_interval).await;
        collect(server, server.config.gc).await?;
    }
}

pub(crate) async fn collect(server: &Server, keep: GcThresholds) -> Result<(), Error> {
    let now = server.platform().now();
    let before = |age: Duration| -> Timestamp { now - age };
    let cutoffs = Cutoffs {
        jobs: before(keep.jobs),
        evals: before(keep.evals),
        batch_evals: before(keep.batch_evals),
        deployments: before(keep.deployments),
        nodes: before(keep.nodes),
    };
    crate::access::tokens::collect_expired(server, before(keep.tokens)).await?;
    let state = server.state();
    let found = server.platform().blocking(move || state.find_garbage(cutoffs)).await;
    let (jobs, nodes) = found.map_err(Error::internal)?;
    for jobs in jobs.chunks(PER_COMMAND) {
        server.commit(Command::Collect { jobs: jobs.to_vec(), nodes: Vec::new(), cutoffs }).await?;
    }
    for nodes in nodes.chunks(PER_COMMAND) {
        server
            .commit(Command::Collect { jobs: Vec::new(), nodes: nodes.to_vec(), cutoffs })
            .await?;
    }
    Ok(())
}
