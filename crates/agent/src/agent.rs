//! A running agent: its roles and its listeners, from their start to their end.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use waggon_api::Api;
use waggon_client::Client;
use waggon_cluster::{
    ClosedConfig, Link, LinkConfig, NodeCertificate, NodeClaim, NodeIdentity, Platform,
};
use waggon_protocol::Service;
use waggon_protocol::recent_jobs::KeepingJobs;
use waggon_server::{ADMISSION_LEVEL, Server};
use waggon_spec::agent::AgentTrust;

use crate::frontend::{Frontend, OwnServer, RpcService, metrics};
use crate::joining::RetryJoin;
use crate::settings::AgentSettings;
use crate::tls::Certificates;
use crate::upstream::Upstream;
use crate::{audit, dns, exposure, join_token, logging, moves, roles};

/// A server, a client or both, behind one HTTP API.
pub struct Agent {
    frontend: Arc<Frontend>,
    listeners: JoinSet<()>,
    certificates: Arc<Certificates>,
    joining: RetryJoin,
    _server_lock: Option<File>,
}

impl Agent {
    pub(crate) async fn start(settings: AgentSettings) -> Result<Self> {
        raise_descriptor_limit();
        // Whatever can be wrong with the configuration is found before anything is written.
        let certificates = Arc::new(Certificates::load(&settings)?);
        let tls = certificates.for_agents();
        let mut joining = RetryJoin::new(&settings)?;
        let mut http = roles::http(&settings)?;
        let (server, client) = (roles::server(&settings)?, roles::client(&settings)?);
        let join_token = join_token::of(&settings)?;
        let is_closed = settings.loaded.agent_trust() == AgentTrust::ClusterAuthority;
        let names = crate::tls::own_names(&settings);
        http.audit = audit::open(&settings)?;
        exposure::warn(&settings);
        let sockets = bind(&settings.addresses.http_bind, "HTTP (ports.http)").await?;
        let consul_sockets =
            bind(&settings.addresses.consul_bind, "Consul's API (ports.consul)").await?;
        let dns_sockets = dns::bind(&settings)?;
        let server_dir = server.as_ref().and_then(|(cluster, _)| cluster.dir.as_deref());
        let _server_lock = server_dir.map(lock).transpose()?;
        let mut certificate = None;
        let upstream = match server {
            Some((cluster, server)) => {
                let closed = ClosedConfig { join_token, names, first_level: ADMISSION_LEVEL };
                let cluster =
                    waggon_cluster::Config { tls, closed: is_closed.then_some(closed), ..cluster };
                Upstream::Own(Server::start(Platform::real(), cluster, server).await?)
            }
            None => {
                let make = || NodeCertificate::new(Platform::real(), join_token, names);
                certificate = is_closed.then(make).transpose()?;
                let link =
                    LinkConfig { certificate: certificate.clone(), ..roles::link(&settings, tls)? };
                Upstream::Remote(Link::new(Platform::real(), link))
            }
        };
        joining.start(&settings.config, &upstream).await?;
        let client = match client {
            Some(config) => {
                let config = waggon_client::Config {
                    join_token: join_token.filter(|_| !is_closed),
                    ..config
                };
                let dir = config.state_dir.clone();
                let client = start_client(config, &upstream, certificate.as_deref()).await?;
                if settings.loaded.agent_trust() == AgentTrust::Files {
                    waggon_cluster::note_own_certificates(&Platform::real(), &dir)?;
                }
                Some(client)
            }
            None => None,
        };
        let mut listeners = JoinSet::new();
        let certificate = match &upstream {
            Upstream::Own(server) => server.cluster().certificate(),
            Upstream::Remote(_) => certificate.map(|certificate| certificate.for_https()),
        };
        if let Some(own) = certificate.clone().filter(|_| certificates.is_https_by_authority()) {
            listeners.spawn(crate::tls::publish_authority(own, settings.data_dir()));
        }
        http.https = certificates.for_http(&settings, certificate);
        let frontend = Frontend::new(settings, upstream, client);
        let over_rpc = |role| Arc::new(RpcService { frontend: frontend.clone(), role });
        match (&frontend.upstream, &frontend.client) {
            (Upstream::Own(server), _) => server.cluster().serve(over_rpc(server.clone())),
            (Upstream::Remote(link), Some(client)) => link.serve(over_rpc(client.clone())),
            (Upstream::Remote(_), None) => {}
        }
        frontend.serve_tasks(http.clone());
        http.gate = Some(Arc::new(crate::gate::AgentGate::new(frontend.clone())));
        let api = Api::new(frontend.clone(), http.clone());
        for socket in consul_sockets {
            let api =
                Api::for_consul(frontend.clone(), http.clone(), &as_consul(&frontend.settings));
            listeners.spawn(api.listen(socket));
        }
        listeners.spawn(metrics::push(frontend.clone()));
        for socket in sockets {
            listeners.spawn(api.clone().listen(socket));
        }
        dns::serve(dns_sockets, &frontend, &mut listeners);
        Ok(Self { frontend, listeners, certificates, joining, _server_lock })
    }

    /// The configuration that it was started with.
    pub fn settings(&self) -> &AgentSettings {
        &self.frontend.settings
    }

    /// Takes any request, as the HTTP API does.
    pub fn service(&self) -> Arc<dyn Service> {
        self.frontend.clone()
    }

    /// Returns the agent's client, unless the agent is only a server.
    pub fn client(&self) -> Option<&Arc<Client>> {
        self.frontend.client.as_ref()
    }

    /// Waits until the agent cannot go on, and says why.
    pub(crate) async fn failed(&self) -> String {
        match &self.frontend.upstream {
            Upstream::Own(server) => tokio::select! {
                why = server.failed() => why,
                why = self.joining.gave_up() => why,
            },
            Upstream::Remote(_) => self.joining.gave_up().await,
        }
    }

    /// Dials the servers again whenever the host's address changes. It never returns.
    pub(crate) async fn keep_link_on_own_address(&self) {
        if let Upstream::Remote(link) = &self.frontend.upstream {
            moves::redial_from_new_address(link.clone()).await;
        }
        std::future::pending().await
    }

    /// Takes the log's level and the certificates from the configuration as it is now, and looks
    /// for host volume plugins.
    pub(crate) fn reloader(&self) -> impl Fn(&AgentSettings) -> Result<()> + use<> {
        let (certificates, client) = (self.certificates.clone(), self.client().cloned());
        move |settings| {
            client.iter().for_each(|client| client.find_host_volume_plugins());
            logging::configure(&settings.config);
            certificates.reload(settings)
        }
    }

    /// A server leaves the Raft voters for good.
    pub(crate) async fn leave(&self) {
        if let Some(cluster) = self.frontend.cluster() {
            cluster.leave().await;
        }
    }

    /// Tasks go on running, except when the host shuts down, and in dev mode, which leaves nothing
    /// behind.
    pub(crate) async fn stop(mut self) -> Result<()> {
        self.joining.stop().await;
        self.listeners.shutdown().await;
        let scratch = self.settings().scratch.as_ref();
        match self.client() {
            Some(client) if scratch.is_some() => client.destroy().await,
            Some(client) => client.shutdown().await,
            None => {}
        }
        match &self.frontend.upstream {
            Upstream::Own(server) => server.shutdown().await,
            Upstream::Remote(link) => link.close(),
        }
        let Some(scratch) = scratch.map(|dir| dir.path()) else { return Ok(()) };
        waggon_client::remove_tree(scratch)
            .with_context(|| format!("cannot remove {}", scratch.display()))
    }
}

async fn bind(addresses: &[std::net::SocketAddr], purpose: &str) -> Result<Vec<TcpListener>> {
    let mut sockets = Vec::new();
    for addr in addresses {
        let socket = TcpListener::bind(addr).await;
        sockets.push(socket.with_context(|| format!("cannot listen on {addr} for {purpose}"))?);
    }
    Ok(sockets)
}

fn as_consul(settings: &AgentSettings) -> waggon_api::ConsulAgent {
    waggon_api::ConsulAgent {
        name: settings.name.to_string(),
        datacenter: settings.config.datacenter.to_string(),
        address: settings.addresses.http.socket().ip(),
        is_server: settings.config.server.enabled,
    }
}

/// Two servers on one log would each acknowledge writes that the other overwrites.
fn lock(dir: &Path) -> Result<File> {
    // Tasks of other users must be able to pass through the data directory above it.
    let above = dir
        .parent()
        .map_or(Ok(()), |above| DirBuilder::new().recursive(true).mode(0o711).create(above));
    let made = above.and_then(|()| DirBuilder::new().recursive(true).mode(0o700).create(dir));
    let handle = made
        .and_then(|()| File::open(dir))
        .with_context(|| format!("cannot use {}", dir.display()))?;
    match handle.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("{} is in use by another agent", dir.display()),
        locked => locked.map(|()| handle).with_context(|| format!("cannot lock {}", dir.display())),
    }
}

async fn start_client(
    config: waggon_client::Config,
    upstream: &Upstream,
    certificate: Option<&NodeCertificate>,
) -> Result<Arc<Client>> {
    match upstream {
        Upstream::Own(server) => {
            let own = Arc::new(OwnServer::new(server.clone()));
            let client = Client::start(config, own.clone()).await?;
            own.serve(client.clone());
            Ok(client)
        }
        Upstream::Remote(link) => {
            let dir = Some(config.state_dir.clone());
            let client = Client::start(config, Arc::new(KeepingJobs(link.clone()))).await?;
            if let Some(certificate) = certificate {
                let (node, secret) = (client.node_info(), client.node_secret().clone());
                let claim = NodeClaim {
                    id: node.id,
                    secret,
                    name: node.name.clone(),
                    pool: node.pool.clone(),
                };
                certificate.identify(NodeIdentity {
                    claim,
                    has_registered: client.had_registered(),
                    dir,
                })?;
            }
            link.serve(client.clone());
            Ok(client)
        }
    }
}

/// Each connection and each task takes a descriptor, and the usual soft limit is 1,024.
pub fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
}
