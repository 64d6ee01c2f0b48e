//! What all requests share: a server's parts, and the one way in which it writes.

pub(crate) mod guard;
pub(crate) mod heartbeats;
pub(crate) mod identities;
pub(crate) mod jwt;
pub(crate) mod keyring;
pub(crate) mod lanes;
pub(crate) mod listing;
pub(crate) mod reads;
pub(crate) mod registrar;
pub(crate) mod routing;
pub(crate) mod sealed_secrets;
pub(crate) mod volume_turns;
pub(crate) mod watches;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use futures::future::{Either, ready};
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio_util::sync::CancellationToken;
use waggon_cluster::{Cluster, Platform};
use waggon_model::{AccessorId, Secret, Timestamp};
use waggon_protocol::{Error, ErrorKind, Router, encoding};
use waggon_state::{Command, Entry, Outcome, Receipt, Refusal, State, Table};

use self::heartbeats::Heartbeats;
use self::jwt::Issuers;
use self::keyring::Keystore;
use self::lanes::Lanes;
use self::routing::Callbacks;
use self::volume_turns::VolumeTurns;
use self::watches::Watches;
use crate::Config;
use crate::store::{Store, Subject};

/// One server of a region. It answers calls as a [`Service`](waggon_protocol::Service).
pub struct Server {
    pub(crate) this: Weak<Server>,
    pub(crate) config: Config,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) store: Arc<Store>,
    pub(crate) keystore: Keystore,
    pub(crate) router: Router<Server>,
    pub(crate) heartbeats: Heartbeats,
    pub(crate) callbacks: Callbacks,
    pub(crate) volume_turns: VolumeTurns,
    pub(crate) watches: Watches,
    pub(crate) issuers: Issuers,
    /// Each token's newest one-time secret, with its end. Only the leader has them, in memory.
    pub(crate) one_time_secrets: Mutex<BTreeMap<AccessorId, (Secret, Timestamp)>>,
    pub(crate) lanes: Arc<Lanes>,
    pub(crate) stopped: CancellationToken,
    /// It is set, with the reason, when the root keys are gone and no other server has them.
    pub(crate) keys_lost: SetOnce<String>,
}

impl Server {
    /// Returns this server's part in Raft and gossip.
    pub fn cluster(&self) -> &Arc<Cluster> {
        &self.cluster
    }

    /// Says whether a server has a handler for the request with this wire name.
    pub fn serves(&self, request: &str) -> bool {
        self.router.serves(request)
    }

    /// What this server has applied so far.
    pub fn state(&self) -> Arc<State> {
        self.store.current()
    }

    /// Waits until the server cannot go on, and says why.
    pub async fn failed(&self) -> String {
        tokio::select! {
            biased;
            why = self.cluster.failed() => why,
            why = self.keys_lost.wait() => why.clone(),
        }
    }

    /// Stops the server, as a member that means to return.
    pub async fn shutdown(&self) {
        self.stopped.cancel();
        self.cluster.shutdown().await;
    }

    pub(crate) fn platform(&self) -> &Platform {
        self.cluster.platform()
    }

    pub(crate) fn seed(&self) -> [u64; 2] {
        [self.platform().random_u64(), self.platform().random_u64()]
    }

    /// Queues a command at once, so successive calls keep their order. The outcome comes when the
    /// command is on disk on a quorum and readers here can see it.
    pub(crate) fn propose(
        &self,
        command: Command,
    ) -> impl Future<Output = Result<Outcome, Error>> + use<> {
        let proposal = match self.encode(command) {
            Ok(bytes) => Either::Left(self.cluster.propose(bytes.into())),
            Err(error) => Either::Right(ready(Err(error))),
        };
        async move {
            let outcome = proposal.await?.downcast::<Outcome>();
            outcome.map(|outcome| *outcome).map_err(|_| Error::internal("a command had no outcome"))
        }
    }

    /// Makes the log's entry, unless some server of the region could not apply the command.
    fn encode(&self, command: Command) -> Result<Vec<u8>, Error> {
        let allowed = self.state().check_level(&command);
        allowed.map_err(|cause| Error::new(ErrorKind::Unsupported, cause))?;
        let entry = Entry { time: self.platform().now(), seed: self.seed(), command };
        encoding::to_vec(&entry).map_err(Error::internal)
    }

    /// Proposes for a caller, to whom a refusal is an error.
    pub(crate) async fn commit(&self, command: Command) -> Result<Receipt, Error> {
        self.founded().await?;
        self.propose(command).await?.map_err(refused)
    }

    /// On the leader, raises the region's feature level to what all of its servers can apply, and
    /// returns the state then. A write that depends on the level asks this first, or in a new
    /// region it would race with the leader's loop.
    pub(crate) async fn raise_feature_level(&self) -> Result<Arc<State>, Error> {
        let (level, view) = (self.founded().await?.feature_level(), self.cluster.view());
        let common = view.members.iter().map(|member| member.server.profile.feature_level).min();
        if let Some(common) = common.filter(|common| *common > level) {
            self.commit(Command::RaiseFeatureLevel(common)).await?;
        }
        Ok(self.state())
    }

    /// Waits for the first leader's first command, on which all others rest.
    pub(crate) async fn founded(&self) -> Result<Arc<State>, Error> {
        const FOUNDING_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(5);
        let state =
            self.store.wait_past(&Subject::Table(Table::Settings), 1, FOUNDING_TIMEOUT).await;
        match state.identity() {
            Some(_) => Ok(state),
            None => Err(Error::unavailable("No cluster leader")),
        }
    }
}

pub(crate) fn refused(refusal: Refusal) -> Error {
    let kind = match refusal {
        Refusal::NotFound(_) => ErrorKind::NotFound,
        Refusal::WrongSecret(_) | Refusal::Admission(_) => ErrorKind::Denied,
        Refusal::JobExists | Refusal::JobAbsent(_) | Refusal::JobMoved { .. } => {
            ErrorKind::Conflict
        }
        _ => ErrorKind::Invalid,
    };
    Error::new(kind, refusal)
}

#[cfg(test)]
mod tests {
    use waggon_state::FIRST_LEVEL;

    use super::*;

    #[tokio::test]
    async fn a_command_that_an_older_server_could_not_apply_never_enters_the_log() {
        let server = crate::testing::lone_server(FIRST_LEVEL).await;
        let error = server.commit(Command::ListServers(Vec::new())).await.unwrap_err();
        assert_eq!(
            error.message,
            "this needs feature level 3, and the region is at level 1; upgrade all of its servers first"
        );
        server.commit(Command::Tick).await.unwrap();
        server.shutdown().await;
    }
}
