//! Serves namespaces, quotas and access control, and keeps them alike in every region.

mod deleted_namespaces;
mod identities;
mod imports;
mod logins;
mod namespaces;
mod oidc;
mod policies;
pub(crate) mod replication;
pub(crate) mod tokens;
pub(crate) mod vault;

use std::sync::Arc;

use waggon_model::acl::{AccessKind, AccessRecord, Recorded, Token};
use waggon_model::job::{Job, VolumeType};
use waggon_model::{Namespace, Region};
use waggon_protocol::acl::{DeleteAccessRecord, ResolveToken};
use waggon_protocol::{Allowed, Call, Error, Grants, Options, Request, Router, Service, Written};
use waggon_state::{AccessEdit, Command, State, Table};

use crate::server::guard::denied;
use crate::store::Subject;
use crate::{AclConfig, Server};

/// Nomad's limits.
const LONGEST_NAME: usize = 128;
const LONGEST_DESCRIPTION: usize = 256;

const SUBJECT: Subject = Subject::Table(Table::Access);

pub(crate) fn route(router: &mut Router<Server>) {
    identities::route(router);
    imports::route(router);
    logins::route(router);
    vault::route(router);
    policies::route(router);
    replication::route(router);
    namespaces::route(router);
    tokens::route(router);
    router.on(delete);
    router.on(|server: Arc<Server>, request: Allowed<ResolveToken>| async move {
        Ok(deleted_namespaces::with_namespace_starts(&server.state(), request.grants))
    });
}

/// Works like `ReadRoutes::list`, for what exists only while access control is on.
fn read_acl<R: Request>(
    router: &mut Router<Server>,
    reply: fn(&State, &R, &Grants) -> Result<R::Reply, Error>,
) {
    router.on_answer(move |server: Arc<Server>, allowed| async move {
        server.acl()?;
        crate::server::reads::answer(server, allowed, |_| SUBJECT, reply).await
    });
}

fn find<T: Recorded>(state: &State, key: &str) -> Result<T, Error> {
    state.recorded(key).cloned().ok_or_else(|| Error::not_found(T::KIND.noun()))
}

pub(crate) fn check_name(noun: &str, name: &str, description: &str) -> Result<(), Error> {
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    if !is_plain || !(1..=LONGEST_NAME).contains(&name.len()) {
        return Err(Error::invalid(format!(
            "{noun}'s name has 1 to {LONGEST_NAME} letters, digits, - and _, unlike {name:?}"
        )));
    }
    check_length("a description", description)
}

fn check_length(what: &str, text: &str) -> Result<(), Error> {
    match text.len() {
        ..=LONGEST_DESCRIPTION => Ok(()),
        _ => Err(Error::invalid(format!("{what} has at most {LONGEST_DESCRIPTION} bytes"))),
    }
}

/// Refuses a job that mounts a volume, or runs a CSI plugin, which its submitter may not.
pub(crate) fn check_volumes(grants: &Grants, job: &Job) -> Result<(), Error> {
    crate::handlers::volumes::check_csi_use(grants, job)?;
    let volumes = job.groups.iter().flat_map(|group| group.volumes.values());
    for volume in volumes.filter(|volume| volume.kind == VolumeType::Host) {
        let may_mount = |name: &str| grants.allows_volume(name, volume.read_only);
        // A name that is known only at placement could be that of any rule.
        let is_safe = !volume.source.contains("${")
            || grants.rules.volumes.keys().all(|volume| may_mount(volume));
        if !is_safe || !may_mount(&volume.source) {
            return Err(denied(format!("the job mounts the host volume {:?}", volume.source)));
        }
    }
    Ok(())
}

async fn delete(
    server: Arc<Server>,
    allowed: Allowed<DeleteAccessRecord>,
) -> Result<Written, Error> {
    if !matches!(allowed.0, AccessKind::Namespace | AccessKind::Quota) {
        server.acl()?;
    }
    let key = (allowed.0, allowed.1.clone());
    let is_global = server.state().access_record(&key).is_none_or(|record| record.is_global());
    if let Some(region) = server.authority().filter(|_| is_global) {
        return server.forward(region, allowed).await;
    }
    let written = server.edit_access(AccessEdit::Delete(key)).await?;
    if allowed.0 == AccessKind::Namespace {
        server.clean_up_namespace(&Namespace::new(&allowed.1)).await?;
    }
    Ok(written)
}

impl Server {
    fn acl(&self) -> Result<&AclConfig, Error> {
        self.uses_acls()
            .then_some(&self.config.acl)
            .ok_or_else(|| Error::invalid("ACL support disabled"))
    }

    /// The authoritative region, unless it is this one.
    pub(crate) fn authority(&self) -> Option<&Region> {
        let own = &self.cluster.me().profile.region;
        self.config.authoritative_region.as_ref().filter(|region| *region != own)
    }

    /// That region checks the caller's token again.
    async fn forward<R: Request>(
        &self,
        region: &Region,
        allowed: Allowed<R>,
    ) -> Result<R::Reply, Error> {
        let options = Options { region: Some(region.clone()), ..allowed.options };
        let region = self.cluster.to_region(region.clone());
        region.call(Call::new(allowed.request, options)).await?.body.take()
    }

    async fn edit_access(&self, mut edit: AccessEdit) -> Result<Written, Error> {
        self.seal_secrets(&mut edit).await?;
        Ok(Written { index: self.commit(Command::Access(edit)).await?.index })
    }

    /// Commits a token, and returns it with its secret.
    async fn save_token(
        &self,
        edit: impl FnOnce(AccessRecord) -> AccessEdit,
        token: Token,
    ) -> Result<Token, Error> {
        Ok(self.shown_token(self.save(edit, token).await?))
    }

    /// Gives a stored token as its holder sees it.
    fn shown_token(&self, token: Token) -> Token {
        let opened = token.sealed.as_ref().and_then(|sealed| self.open_secret(sealed));
        Token { secret: opened.or(token.secret), sealed: None, ..token }
    }

    /// Commits one record, and returns it as it was stored.
    async fn save<T: Recorded>(
        &self,
        edit: impl FnOnce(AccessRecord) -> AccessEdit,
        record: T,
    ) -> Result<T, Error> {
        let record: AccessRecord = record.into();
        let (_, key) = record.key();
        self.edit_access(edit(record)).await?;
        find(&self.state(), &key)
    }
}
