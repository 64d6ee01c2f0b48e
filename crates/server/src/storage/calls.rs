//! Brings the leader's calls to nodes, and to the controllers on them.

use std::time::Duration;

use smol_str::SmolStr;
use waggon_model::{NodeId, NodeStatus};
use waggon_protocol::storage_link::{CallController, ControllerCall, ControllerReply};
use waggon_protocol::{Error, Request};
use waggon_state::State;

use crate::Server;
use crate::server::routing::ask_as_server;
use crate::store::Subject;

/// A node gives each call of a plugin a shorter deadline, so only a fault of the node's reaches this.
const LONGEST_CALL: Duration = Duration::from_secs(15 * 60);

/// Chooses a healthy controller. One on `near` comes first, since it is up if the volume is of use.
pub(super) fn controller_of(
    state: &State,
    plugin: &str,
    near: Option<NodeId>,
    luck: u64,
) -> Result<NodeId, Error> {
    let healthy = state.plugin_nodes(plugin).filter(|node| {
        node.status == NodeStatus::Ready
            && node.info.storage.controllers.get(plugin).is_some_and(|it| it.healthy)
    });
    // Chance decides among equals, so that a retry gets past a controller that fails.
    let best = healthy.min_by_key(|node| {
        (node.is_silent, Some(node.info.id) != near, node.info.id.as_u128() as u64 ^ luck)
    });
    best.map(|node| node.info.id).ok_or_else(|| match state.plugin_nodes(plugin).next() {
        None => Error::unavailable(format!("no CSI plugin named {plugin:?} is running")),
        Some(_) => Error::unavailable(format!("CSI plugin {plugin:?} has no healthy controller")),
    })
}

pub(super) fn unexpected(reply: &ControllerReply) -> Error {
    Error::internal(format!("the controller's node gave the wrong kind of reply: {reply:?}"))
}

impl Server {
    /// Calls a node, and gives up once it is down.
    pub(super) async fn ask_node<R: Request>(
        &self,
        node: NodeId,
        request: R,
    ) -> Result<R::Reply, Error> {
        // A leader that has been replaced must not undo what the next one does.
        self.cluster.read_barrier().await?;
        let subject = Subject::Node(node);
        let gone = async {
            let mut state = self.state();
            while state.node(node).is_some_and(|node| node.status == NodeStatus::Ready) {
                let index = subject.index(&state);
                drop(state);
                state = self.store.wait_past(&subject, index, LONGEST_CALL).await;
            }
        };
        let short = node.short();
        tokio::select! {
            biased;
            () = gone => Err(Error::interrupted(format!("node {short} is down"))),
            reply = tokio::time::timeout(LONGEST_CALL, ask_as_server(self, request)) => {
                reply.unwrap_or_else(|_| Err(Error::interrupted(format!("node {short} did not answer"))))
            }
        }
    }

    pub(super) async fn call_controller_near(
        &self,
        plugin: &SmolStr,
        near: Option<NodeId>,
        call: ControllerCall,
    ) -> Result<ControllerReply, Error> {
        let node = controller_of(&self.state(), plugin, near, self.platform().random_u64())?;
        self.ask_node(node, CallController { node, plugin: plugin.clone(), call }).await
    }

    /// Makes a call of which the state keeps no record, such as a listing.
    pub(crate) async fn call_controller(
        &self,
        plugin: &str,
        call: ControllerCall,
    ) -> Result<ControllerReply, Error> {
        self.check_controller(plugin)?;
        self.call_controller_near(&plugin.into(), None, call).await
    }

    /// Refuses an order that no controller could carry out now.
    pub(super) fn check_controller(&self, plugin: &str) -> Result<(), Error> {
        controller_of(&self.state(), plugin, None, 0).map(drop).map_err(Error::invalid)
    }
}
