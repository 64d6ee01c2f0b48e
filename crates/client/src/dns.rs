//! The node's copy of the catalog, from which DNS is answered.

use std::sync::Arc;

use waggon_mesh::dns::Directory;
use waggon_protocol::services::WatchCatalog;

use crate::node::Node;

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
    node.directory.get_or_init(start).clone()
}
