//! DNS for tasks: a listener on loopback inside each of their network namespaces.
//!
//! So nothing listens on the host, its firewall has no say, and the listener knows who asks.
//!
//! Promise: a listener goes with its allocation, because its sockets keep the namespace alive.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};
use waggon_drivers::{Dns, Exit, Handle};
use waggon_mesh::dns::{Audience, Directory, Listener};
use waggon_model::AllocId;
use waggon_model::job::NetworkMode;
use waggon_protocol::services::WatchCatalog;

use crate::allocs::{Assigned, Resident};
use crate::blocking;
use crate::lifecycle::events;
use crate::network::{ports, resolver};
use crate::node::Node;

pub(crate) const PORT: u16 = 53;

#[derive(Default)]
pub(crate) struct NodeDns {
    directory: OnceLock<Arc<Directory>>,
    /// Each with the identity of the namespace that it is in.
    listeners: Mutex<BTreeMap<AllocId, (u64, DropGuard)>>,
}

impl NodeDns {
    pub(crate) fn serves(&self, alloc: AllocId) -> bool {
        self.listeners.lock().contains_key(&alloc)
    }

    pub(crate) fn leave(&self, alloc: AllocId) {
        self.listeners.lock().remove(&alloc);
    }
}

/// A node follows the catalog only from when something first needs it.
pub(crate) fn directory(node: &Arc<Node>) -> Arc<Directory> {
    let start = || {
        let directory = Arc::new(Directory::default());
        let (own, shared) = (directory.clone(), node.clone());
        node.spawn(async move {
            let request = WatchCatalog { node: Some((shared.id, shared.secret.clone())) };
            let file = shared.config.state_dir.join("catalog.json");
            own.follow(&*shared.servers, request, Some(file)).await;
        });
        directory
    };
    node.dns.directory.get_or_init(start).clone()
}

/// Not if the job names its own servers, nor if it may itself be one: it could not take port 53.
pub(crate) fn is_wanted(node: &Node, assigned: &Assigned) -> bool {
    let group = assigned.group();
    let written = group.networks.iter().filter_map(|network| network.dns.as_ref());
    let bindings = ports::bindings(&assigned.alloc, &assigned.job, group, &node.info());
    *group.network_mode() != NetworkMode::None
        && !group.sidecars().any(|it| it.transparent().is_some_and(|it| it.no_dns))
        && written.flat_map(|dns| &dns.servers).next().is_none()
        && bindings.iter().all(|binding| binding.task_port() != PORT)
}

/// Listens in the allocation's own network, if it has one and nothing listens there yet.
pub(crate) async fn attend(node: &Arc<Node>, resident: &Resident) {
    let Some(network) = resident.network.borrow().clone() else { return };
    let is_there =
        node.dns.listeners.lock().get(&resident.id).is_some_and(|it| it.0 == network.identity);
    if is_there || !network.name_servers.is_empty() || !is_wanted(node, &resident.assigned()) {
        return;
    }
    node.dns.leave(resident.id);
    if let Some(guard) = listen(node, resident, network.namespace.clone()).await {
        node.dns.listeners.lock().insert(resident.id, (network.identity, guard));
    }
}

/// It serves until the guard is dropped. A failure is told, and leaves the host's servers to answer.
async fn listen(node: &Arc<Node>, resident: &Resident, network: PathBuf) -> Option<DropGuard> {
    let bind = || Listener::bind(SocketAddr::from((Dns::AGENT, PORT)));
    let tell = |error: &std::io::Error| {
        resident.note(
            None,
            events::service_failure(&format!("Services' names will not resolve: {error}")),
        );
    };
    let listener =
        blocking(move || waggon_network::within(&network, bind)).await.inspect_err(tell).ok()?;
    let namespace = resident.assigned().alloc.job.namespace.clone();
    let serving = listener.serve(
        directory(node),
        Audience::Task {
            namespace,
            upstream: resolver::upstream,
            has_consul: node.consul.choice(),
        },
    );
    let end = CancellationToken::new();
    node.spawn(end.clone().run_until_cancelled_owned(serving).map(drop));
    Some(end.drop_guard())
}

/// Waits for a task's end, and meanwhile serves it if it is a container with a network of its own.
pub(crate) async fn serve_until_exit(
    node: Arc<Node>,
    resident: Arc<Resident>,
    task: Arc<dyn Handle>,
) -> Exit {
    let _listener = match task.awaits_dns_in() {
        Some(network) => listen(&node, &resident, network).boxed().await,
        None => None,
    };
    task.wait().await
}
