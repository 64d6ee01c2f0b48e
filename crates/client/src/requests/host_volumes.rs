//! What the leader asks about this node's dynamic host volumes.

use std::sync::atomic::Ordering;

use waggon_protocol::storage_link::{MakeHostVolume, RemoveHostVolume};
use waggon_protocol::{Allowed, Error, Router};

use super::Handlers;

pub(super) fn route(router: &mut Router<Handlers>) {
    router.on(|client, allowed: Allowed<MakeHostVolume>| async move {
        check_servers(&client)?;
        client.host_volumes.make(allowed.request).await
    });
    router.on(|client, allowed: Allowed<RemoveHostVolume>| async move {
        check_servers(&client)?;
        // An allocation that the servers gave up as lost may still be stopping.
        if let Some((user, _)) = client.allocs.users_of_host_volume(&allowed.key).first() {
            return Err(Error::unavailable(format!(
                "allocation {} still uses it",
                user.id.short()
            )));
        }
        client.host_volumes.remove(&allowed.key).await
    });
}

/// A server of release 0.1 would pass anybody's call on as its own.
fn check_servers(client: &Handlers) -> Result<(), Error> {
    match client.servers_have_storage.load(Ordering::Relaxed) {
        true => Ok(()),
        false => Err(Error::unavailable("the node has yet to hear that all servers are upgraded")),
    }
}
