//! `operator simulate-nodes`: nodes that join over the real RPC and run nothing.
//!
//! Each has a connection of its own, heartbeats, and takes its assignment. Its allocations stay
//! pending until they are stopped, and then it reports their end, so that their room is freed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures::TryStreamExt;
use serde::Deserialize;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use waggon_agent::{Signals, on_runtime, raise_descriptor_limit};
use waggon_cluster::{Link, LinkConfig, NodeCertificate, NodeClaim, NodeIdentity, Platform, Seed};
use waggon_model::admission::JoinToken;
use waggon_model::{
    Alloc, AllocId, Capacity, ClientStatus, DEFAULT_HOST_NETWORK, DriverStatus, HostAddress,
    NOMAD_VERSION, NetworkRule, NodeId, NodeInfo, Region, Report, Secret, VERSION,
};
use waggon_protocol::node_link::{Heartbeat, RegisterNode, ReportAllocs, WatchAssignment};
use waggon_protocol::{Error, Options, Service};
use waggon_support::{complain, say};

/// This many are enough to share fsyncs, and few enough for a server's queue of new connections.
const JOINING_AT_ONCE: usize = 128;
const RETRY: Duration = Duration::from_secs(2);
const PROGRESS: Duration = Duration::from_millis(250);

/// Each node has a connection, so the servers need `limits { rpc_max_conns_per_client = 0 }` for
/// more than 100.
#[derive(clap::Args)]
pub struct SimulateNodes {
    /// The servers' RPC addresses
    #[arg(long, required = true, value_name = "ADDRESSES", value_delimiter = ',')]
    servers: Vec<String>,
    /// A JSON list of {Name, Datacenter, NodeClass, Attributes, Meta, CpuMHz, MemoryMB, DiskMB, Address}
    #[arg(long, value_name = "FILE")]
    nodes: PathBuf,
    /// Report each allocation as complete when it arrives, as if it were an instant batch task
    #[arg(long)]
    finish: bool,
    /// A client's join token, unless the servers have `tls { rpc = false }`
    #[arg(long, value_name = "TOKEN", env = "WAGGON_JOIN_TOKEN", hide_env_values = true)]
    join_token: Option<JoinToken>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
struct Description {
    name: String,
    datacenter: Option<String>,
    node_class: Option<String>,
    node_pool: Option<String>,
    attributes: Option<BTreeMap<String, String>>,
    meta: Option<BTreeMap<String, String>>,
    #[serde(rename = "CpuMHz")]
    cpu: u64,
    #[serde(rename = "MemoryMB")]
    memory: u64,
    #[serde(rename = "DiskMB")]
    disk: u64,
    address: Option<IpAddr>,
}

impl Description {
    fn into_node(self, id: NodeId) -> NodeInfo {
        let mut node = NodeInfo::bare(id, &self.name);
        node.datacenter = self.datacenter.map_or(node.datacenter, Into::into);
        node.pool = self.node_pool.map_or(node.pool, Into::into);
        node.class = self.node_class.unwrap_or_default().into();
        node.total = Capacity::new(self.cpu, self.memory, self.disk);
        node.attributes.extend([
            ("nomad.version".into(), NOMAD_VERSION.into()),
            ("waggon.version".into(), VERSION.into()),
        ]);
        for driver in ["raw_exec", "exec"] {
            let status = DriverStatus {
                detected: true,
                healthy: true,
                health_description: "Simulated".into(),
            };
            node.drivers.insert(driver.into(), status);
            node.attributes.insert(format!("driver.{driver}").into(), "1".into());
        }
        for (table, given) in [(&mut node.attributes, self.attributes), (&mut node.meta, self.meta)]
        {
            table
                .extend(given.into_iter().flatten().map(|(key, value)| (key.into(), value.into())));
        }
        node.networks.addresses.extend(self.address.map(|ip| HostAddress {
            ip,
            interface: "eth0".into(),
            mac: Default::default(),
            rule: NetworkRule {
                network: DEFAULT_HOST_NETWORK.into(),
                origin: "the file of simulated nodes".into(),
                ..NetworkRule::default()
            },
        }));
        node
    }
}

struct SimulatedFleet {
    platform: Platform,
    link: LinkConfig,
    join_token: Option<JoinToken>,
    joining: Semaphore,
    not_yet_joined: AtomicUsize,
    failures: AtomicUsize,
    /// Allocations, each counted once.
    received: AtomicUsize,
    finishes_work: bool,
}

impl SimulateNodes {
    /// Runs the nodes until a signal stops the program.
    pub fn run(self, region: Region) -> Result<()> {
        let file = self.nodes.display();
        let text =
            std::fs::read_to_string(&self.nodes).with_context(|| format!("cannot read {file}"))?;
        let nodes: Vec<Description> = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .with_context(|| file.to_string())?;
        ensure!(!nodes.is_empty(), "{file} lists no nodes");
        let seeds: Vec<_> =
            self.servers.iter().map(|address| Seed::new(address, "-servers")).collect();
        seeds.iter().try_for_each(Seed::check).map_err(|why| anyhow!("-servers: {why}"))?;
        raise_descriptor_limit();
        on_runtime(async {
            let mut signals = Signals::new()?;
            let crowd = Arc::new(SimulatedFleet {
                platform: Platform::real(),
                link: LinkConfig {
                    region,
                    tls: None,
                    certificate: None,
                    seeds,
                    retry_interval: RETRY,
                },
                join_token: self.join_token,
                joining: Semaphore::new(JOINING_AT_ONCE),
                not_yet_joined: nodes.len().into(),
                failures: 0.into(),
                received: 0.into(),
                finishes_work: self.finish,
            });
            let infos = Vec::from_iter(
                nodes.into_iter().map(|node| node.into_node(crowd.platform.new_id())),
            );
            infos.iter().try_for_each(NodeInfo::check_size)?;
            say!(
                "Simulating {} nodes. Ctrl-C ends them, and the servers then mark them down.",
                infos.len()
            );
            let _running: JoinSet<()> =
                infos.into_iter().map(|info| crowd.clone().simulate(Arc::new(info))).collect();
            tokio::select! {
                _ = signals.stop_requested() => {}
                () = crowd.show_progress() => {}
            }
            Ok(())
        })
    }
}

impl SimulatedFleet {
    async fn show_progress(&self) {
        let mut shown = 0;
        loop {
            tokio::time::sleep(PROGRESS).await;
            let received = self.received.load(Ordering::Relaxed);
            if std::mem::replace(&mut shown, received) != received {
                say!("Received {received} allocations.");
            }
        }
    }

    fn dial(&self, node: &NodeInfo, secret: &Secret) -> Result<Arc<Link>> {
        let mut config = self.link.clone();
        if self.join_token.is_some() {
            let certificate =
                NodeCertificate::new(self.platform.clone(), self.join_token, Vec::new())?;
            let (name, pool) = (node.name.clone(), node.pool.clone());
            let claim = NodeClaim { id: node.id, secret: secret.clone(), name, pool };
            certificate.identify(NodeIdentity { claim, has_registered: false, dir: None })?;
            config.certificate = Some(certificate);
        }
        Ok(Link::new(self.platform.clone(), config))
    }

    async fn simulate(self: Arc<Self>, info: Arc<NodeInfo>) {
        let secret = Secret::new(self.platform.new_id::<()>().to_string());
        let (mut link, mut has_joined, mut known) = (None::<Arc<Link>>, false, BTreeSet::new());
        loop {
            let turn = self.joining.acquire().await;
            let servers: &dyn Service = match &link {
                Some(link) => &**link,
                None => match self.dial(&info, &secret) {
                    Ok(made) => &**link.insert(made),
                    Err(error) => return complain!("Node {:?} cannot start: {error}", info.name),
                },
            };
            let registered = servers
                .ask(RegisterNode {
                    info: info.clone(),
                    secret: secret.clone(),
                    holds_work_of: None,
                    join_token: None,
                    mounts: None,
                })
                .await;
            drop(turn);
            let ended = match registered {
                Ok(registered) => {
                    if !std::mem::replace(&mut has_joined, true)
                        && self.not_yet_joined.fetch_sub(1, Ordering::Relaxed) == 1
                    {
                        say!("All nodes have registered.");
                    }
                    tokio::select! {
                        ended = heartbeat(servers, info.id, &secret, registered.lease.ttl) => ended,
                        ended = self.take_work(servers, info.id, &secret, registered.stamp.index, &mut known) => ended,
                    }
                }
                Err(error) => Err(error),
            };
            // Thousands of nodes fail alike, so ever fewer failures are shown.
            if let Err(error) = ended
                && (self.failures.fetch_add(1, Ordering::Relaxed) + 1).is_power_of_two()
            {
                complain!("Node {:?} will try again: {error}", info.name);
            }
            tokio::time::sleep(self.platform.jitter(RETRY)).await;
        }
    }

    async fn take_work(
        &self,
        servers: &dyn Service,
        node: NodeId,
        secret: &Secret,
        min_index: u64,
        known: &mut BTreeSet<AllocId>,
    ) -> Result<(), Error> {
        let watch = WatchAssignment { node, secret: secret.clone() };
        let ((), mut assignments) =
            servers.open(watch, Options { min_index, ..Options::default() }).await?;
        while let Some(assignment) = assignments.try_next().await? {
            let new = assignment.allocs.iter().filter(|alloc| known.insert(alloc.id)).count();
            self.received.fetch_add(new, Ordering::Relaxed);
            assignment.removed.iter().for_each(|id| _ = known.remove(id));
            let report_of = |alloc: &Arc<Alloc>| match alloc.status() {
                _ if (self.finishes_work || alloc.stop.is_some()) && alloc.is_holding() => {
                    Some(ClientStatus::Complete)
                }
                ClientStatus::Unknown => Some(ClientStatus::Pending),
                _ => None,
            };
            let reports = assignment.allocs.iter().filter_map(|alloc| {
                Some((
                    alloc.id,
                    Arc::new(Report { status: report_of(alloc)?, ..Report::default() }),
                ))
            });
            let reports: Vec<_> = reports.collect();
            if !reports.is_empty() {
                servers.ask(ReportAllocs { node, secret: secret.clone(), reports }).await?;
            }
        }
        Ok(())
    }
}

async fn heartbeat(
    servers: &dyn Service,
    node: NodeId,
    secret: &Secret,
    mut ttl: Duration,
) -> Result<(), Error> {
    loop {
        tokio::time::sleep(ttl).await;
        ttl = servers.ask(Heartbeat { node, secret: secret.clone() }).await?.ttl;
    }
}
