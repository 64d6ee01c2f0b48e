//! What the leader asks of this node's CSI plugins.

use std::sync::Arc;
use std::time::Duration;

use waggon_protocol::storage_link::{CallController, ExpandMountedVolume, UnmountVolume};
use waggon_protocol::{Allowed, Error, ErrorKind, Router};

use super::Handlers;

/// The leader may ask just before the node hears of a stop, so a task has this long to end.
const WAIT_FOR_END: Duration = Duration::from_secs(5);

pub(super) fn route(router: &mut Router<Handlers>) {
    router.on(|client, allowed: Allowed<CallController>| async move {
        let CallController { plugin, call, .. } = allowed.request;
        client.csi_plugins.call_controller(&plugin, call).await
    });
    router.on(|client, allowed: Allowed<ExpandMountedVolume>| async move {
        client.csi_volumes.expand(allowed.request.volume).await
    });
    router.on(unmount);
}

async fn unmount(client: Arc<Handlers>, allowed: Allowed<UnmountVolume>) -> Result<(), Error> {
    let UnmountVolume { volume, allocs, .. } = allowed.request;
    for local in allocs.iter().filter_map(|id| client.allocs.get(*id).ok()) {
        if tokio::time::timeout(WAIT_FOR_END, local.ended()).await.is_err() {
            let why = format!("allocation {} still has a task", local.id.short());
            return Err(Error::new(ErrorKind::Conflict, why));
        }
    }
    client.csi_volumes.unmount(&volume, &allocs).await
}
