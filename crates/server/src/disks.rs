//! Relays the disk of an allocation to the client of the one that replaces it.
//!
//! Promise: a node gets only the disk that one of its own live allocations is to inherit.

use std::sync::Arc;

use waggon_protocol::alloc_control::{ExportDisk, FetchPreviousDisk};
use waggon_protocol::{Allowed, Answer, Call, Caller, Error, Options, Router, Service};

use crate::Server;

pub(crate) fn route(router: &mut Router<Server>) {
    router.on_answer(fetch);
}

async fn fetch(server: Arc<Server>, request: Allowed<FetchPreviousDisk>) -> Result<Answer, Error> {
    let state = server.state();
    let heir =
        state.alloc(request.alloc).filter(|alloc| alloc.node == request.node && alloc.is_live());
    let previous = heir.and_then(|alloc| alloc.previous).ok_or_else(Error::denied)?;
    let call = Call::new(ExportDisk { alloc: previous }, Options::default());
    server.call(Call { caller: Caller::Server, ..call }).await
}
