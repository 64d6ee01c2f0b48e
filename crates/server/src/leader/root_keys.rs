//! Makes the first root key, replaces it when it is old, and retires what is no longer needed.

use std::collections::BTreeSet;

use futures::future::try_join_all;
use waggon_model::{RootKey, Variable};
use waggon_protocol::Error;
use waggon_state::{Command, RootKeyEdit, Table, VariableEdit};

use crate::Server;
use crate::store::Subject;

/// Variables that share one write to the disk while they are sealed again.
const RESEALS_AT_ONCE: usize = 64;

pub(super) async fn run(server: &Server) -> Result<(), Error> {
    let subject = Subject::Table(Table::RootKeys);
    loop {
        let index = subject.index(&server.state());
        // A failure is waited out here, so that a change to the keys ends the wait.
        let time_limit = match tend(server).await {
            Ok(()) => server.config.root_keys.gc_interval,
            Err(error) => {
                tracing::warn!(%error, "cannot look after the root keys");
                server.platform().jitter(super::RETRY_PAUSE * 10)
            }
        };
        server.store.wait_past(&subject, index, time_limit).await;
    }
}

async fn tend(server: &Server) -> Result<(), Error> {
    let (state, now, limits) = (server.state(), server.platform().now(), server.config.root_keys);
    if state.active_root_key().is_none_or(|key| now.since(key.create_time) >= limits.rotation) {
        return server.rotate_root_key(false).await.map(drop);
    }
    server.reseal_secrets().await?;
    server.reseal_volumes().await?;
    let of_volumes = state.csi_volumes(None).filter_map(|volume| volume.secrets.as_ref());
    let sealed = state.variables().map(|variable| &variable.items).chain(of_volumes);
    let used: BTreeSet<_> = sealed.map(|sealed| sealed.root_key).collect();
    for key in state.root_keys() {
        // What it signed stays valid for one more period, in which the holders renew it.
        let is_spent =
            key.retired.is_some_and(|at| now.since(at) > limits.rotation + limits.gc_threshold);
        if key.rekeying {
            rekey(server, key).await?;
        } else if is_spent && !used.contains(&key.id) && !may_have_signed(&state, key) {
            server.commit(Command::EditRootKey { id: key.id, edit: RootKeyEdit::Remove }).await?;
        }
    }
    Ok(())
}

/// An identity without a `ttl` is never renewed, and holds for as long as its allocation does.
fn may_have_signed(state: &waggon_state::State, key: &RootKey) -> bool {
    let mut allocs = state.allocs(&Default::default()).filter(|alloc| alloc.is_holding());
    allocs.any(|alloc| key.retired.is_none_or(|end| alloc.create_time <= end))
}

async fn rekey(server: &Server, key: &RootKey) -> Result<(), Error> {
    let state = server.state();
    let sealed: Vec<_> =
        state.variables().filter(|variable| variable.items.root_key == key.id).collect();
    for batch in sealed.chunks(RESEALS_AT_ONCE) {
        try_join_all(batch.iter().map(|variable| reseal(server, variable))).await?;
    }
    // A variable whose lock changed meanwhile was passed over.
    if server.state().variables().any(|variable| variable.items.root_key == key.id) {
        return Err(Error::unavailable("a variable changed while it was sealed again"));
    }
    server
        .commit(Command::EditRootKey { id: key.id, edit: RootKeyEdit::EndRekeying })
        .await
        .map(drop)
}

async fn reseal(server: &Server, variable: &Variable) -> Result<(), Error> {
    let items = server.open_variable(variable).await?;
    let edit = VariableEdit::Reseal(server.seal_variable(&variable.key, &items).await?);
    let (key, check_index) = (variable.key.clone(), Some(variable.modify_index));
    server.propose(Command::EditVariable { key, check_index, edit }).await.map(drop)
}
