//! Starts a server: opens its parts, gives it its handlers, and spawns its background work.

use std::sync::Arc;

use tokio::sync::SetOnce;
use tokio_util::sync::CancellationToken;
use waggon_cluster::{Cluster, Platform, StartError};
use waggon_protocol::Router;

use crate::server::keyring::{self, Keystore};
use crate::server::lanes::Lanes;
use crate::server::{registrar, routing};
use crate::store::Store;
use crate::store::machine::StateMachine;
use crate::{Config, Server, handlers, leader, silence};

impl Server {
    /// Opens the ports and the data directory. It does not wait for a leader.
    pub async fn start(
        platform: Platform,
        cluster: waggon_cluster::Config,
        config: Config,
    ) -> Result<Arc<Self>, StartError> {
        let store = Arc::new(Store::new(config.event_buffer_size));
        let keystore = Keystore::open(&platform, cluster.dir.as_deref())?;
        let machine = Box::new(StateMachine::new(store.clone()));
        let lanes = Lanes::new(&platform);
        let cluster = Cluster::start(platform, cluster, machine).await?;
        let server = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            config,
            cluster,
            store,
            keystore,
            router: router(),
            heartbeats: Default::default(),
            callbacks: Default::default(),
            volume_turns: Default::default(),
            watches: Default::default(),
            issuers: Default::default(),
            one_time_secrets: Default::default(),
            lanes,
            stopped: CancellationToken::new(),
            keys_lost: SetOnce::new(),
        });
        server.cluster.serve(server.clone());
        server.cluster.admit_by(server.this.clone());
        spawn_background_work(&server);
        Ok(server)
    }
}

fn router() -> Router<Server> {
    let mut router = Router::default();
    handlers::route(&mut router);
    keyring::route(&mut router);
    leader::servers::route(&mut router);
    registrar::route(&mut router);
    routing::route(&mut router);
    silence::route(&mut router);
    router
}

/// Every server runs these until it stops, whether or not it leads.
fn spawn_background_work(server: &Arc<Server>) {
    let stopped = || server.stopped.clone();
    let renewing_token = handlers::access::vault::keep_token(server.clone());
    tokio::spawn(stopped().run_until_cancelled_owned(renewing_token));
    tokio::spawn(stopped().run_until_cancelled_owned(leader::run(server.clone())));
    tokio::spawn(stopped().run_until_cancelled_owned(silence::orphans::run(server.clone())));
    if server.cluster.is_closed() {
        let disconnecting = registrar::disconnect_purged(server.clone());
        tokio::spawn(stopped().run_until_cancelled_owned(disconnecting));
    }
    let namer = server.clone();
    let naming_acls = async move { namer.keep_naming_acls().await };
    tokio::spawn(stopped().run_until_cancelled_owned(naming_acls));
    let keeper = server.clone();
    let keeping_keys = async move { keeper.keys_lost.set(keyring::keep_up(keeper.clone()).await) };
    tokio::spawn(stopped().run_until_cancelled_owned(keeping_keys));
}
