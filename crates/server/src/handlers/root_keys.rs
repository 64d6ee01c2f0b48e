//! Serves the root keys to operators: listing, rotating, removing, exporting and importing them.

use std::sync::Arc;

use futures::StreamExt;
use waggon_protocol::root_keys::*;
use waggon_protocol::{Allowed, Error, Router, Written};
use waggon_state::{Command, RootKeyEdit, Table};

use crate::Server;
use crate::server::keyring::{ForgetRootKey, from_file, to_file};
use crate::server::reads::ReadRoutes;
use crate::store::Subject;

pub(super) fn route(router: &mut Router<Server>) {
    router.read(
        |_| Subject::Table(Table::RootKeys),
        |state, _: &ListRootKeys| Ok(state.root_keys().map(|key| RootKeyView::of(key)).collect()),
    );
    router.on(rotate);
    router.on(remove);
    router.on(|server: Arc<Server>, _: Allowed<ExportRootKeys>| async move {
        server.gather_root_keys(&server.state()).await?;
        let authority = server.cluster.authority_key();
        Ok(KeyFile { authority, ..to_file(server.keystore.all()) })
    });
    router.on(|server: Arc<Server>, asked: Allowed<ImportRootKeys>| async move {
        server.share_root_keys(from_file(&asked.0).map_err(Error::invalid)?).await?;
        match &asked.0.authority {
            Some(key) => server.cluster.succeed_authority(key).await,
            None => Ok(()),
        }
    });
}

async fn rotate(
    server: Arc<Server>,
    asked: Allowed<RotateRootKey>,
) -> Result<RootKeyRotated, Error> {
    let (id, index) = server.rotate_root_key(asked.full).await?;
    let key = server.state().root_keys().find(|key| key.id == id).map(|key| RootKeyView::of(key));
    Ok(RootKeyRotated { key: key.ok_or_else(|| Error::not_found("root key"))?, index })
}

async fn remove(server: Arc<Server>, asked: Allowed<RemoveRootKey>) -> Result<Written, Error> {
    let id = asked.0;
    server.reseal_secrets().await?;
    server.reseal_volumes().await?;
    let index = server.commit(Command::EditRootKey { id, edit: RootKeyEdit::Remove }).await?.index;
    server.keystore.forget(id).await?;
    let mut answers = server.ask_the_others(ForgetRootKey(id));
    while let Some((peer, answer)) = answers.next().await {
        if answer.is_none() {
            tracing::warn!(%peer, %id, "a server did not answer, and keeps a removed root key");
        }
    }
    Ok(Written { index })
}
