//! Serves DNS on the host, if `ports.dns` is set.

use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::task::JoinSet;
use waggon_mesh::dns::{Audience, Directory, Listener};
use waggon_protocol::services::WatchCatalog;

use super::Settings;
use super::front::Front;

pub(super) fn bind(settings: &Settings) -> Result<Vec<Listener>> {
    let bind = |addr: &std::net::SocketAddr| {
        Listener::bind(*addr)
            .with_context(|| format!("cannot listen on {addr} for DNS (ports.dns)"))
    };
    settings.addresses.dns_bind.iter().map(bind).collect()
}

/// A client shares its copy of the catalog with its tasks' listeners.
pub(super) fn serve(sockets: Vec<Listener>, front: &Arc<Front>, tasks: &mut JoinSet<()>) {
    if sockets.is_empty() {
        return;
    }
    let directory = front.client.as_ref().map(|client| client.directory()).unwrap_or_else(|| {
        let (directory, front) = (Arc::new(Directory::default()), front.clone());
        let own = directory.clone();
        tasks.spawn(async move {
            own.follow(front.upstream.service(), WatchCatalog { node: None }, None).await;
        });
        directory
    });
    for socket in sockets {
        tasks.spawn(socket.serve(directory.clone(), Audience::Host));
    }
}
