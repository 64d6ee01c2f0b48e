//! Starts and stops a client.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use waggon_drivers::{Cgroups, RunId, Supervisors};
use waggon_model::{DNS_LABEL, NodeId};
use waggon_network::Networks;
use waggon_protocol::{Answer, Call, Error, Router, Service};

use crate::allocs::Allocs;
use crate::fingerprint::leases::Leases;
use crate::fingerprint::network::{OwnAddresses, set_networks};
use crate::lifecycle::Wanted;
use crate::node::{self, Node};
use crate::outbox::Outbox;
use crate::sampler::Sampler;
use crate::store::{self, Store};
use crate::watcher::Watcher;
use crate::{CGROUP_ROOT, Config, StartError, fingerprint, gc, inherited, requests, session};

/// The time that a restarted agent has to reach the servers before it counts as cut off.
const FIRST_LEASE: Duration = Duration::from_secs(10);
/// A supervisor leaves its cgroup a moment after it has told of its task's end. The tries are few,
/// because another agent that shares the parent never leaves.
const CGROUP_TRIES: u32 = 20;
const CGROUP_PAUSE: Duration = Duration::from_millis(5);

pub struct Client {
    node: Arc<Node>,
    router: Router<Node>,
    /// Ends the connection to the servers ahead of the rest.
    hang_up: CancellationToken,
}

impl Client {
    /// Takes back the tasks of an earlier run, and registers in the background.
    ///
    /// The program's `main` must begin with [`crate::supervise_if_asked`] and
    /// [`crate::stand_by_if_asked`].
    pub async fn start(
        mut config: Config,
        servers: Arc<dyn Service>,
    ) -> Result<Arc<Self>, StartError> {
        // Supervisors and tasks work in other directories than the agent's.
        for dir in [&mut config.state_dir, &mut config.alloc_dir] {
            *dir = std::path::absolute(&*dir).map_err(StartError::at(dir))?;
        }
        let store = Store::open(&config.state_dir)?;
        let stored = store.allocs()?;
        store::make_dir(&config.alloc_dir, 0o711).map_err(StartError::at(&config.alloc_dir))?;
        let supervisors =
            Supervisors::start(&store.runs_dir(), cgroups(&config)).map_err(StartError::Spawner)?;
        let identity = store.node();
        let interfaces = waggon_network::interfaces().await.map_err(StartError::Interfaces)?;
        let mut info =
            fingerprint::fingerprint(&config, identity.id, supervisors.cgroups(), &interfaces)?;
        let mut leases = Leases::new(identity.networks, &config);
        set_networks(&mut info, &config, &interfaces, &mut leases, tokio::time::Instant::now());
        let (dir, name) = (store.networks_dir(), identity.id.short().to_string());
        let networks = Networks::open(&dir, &name, config.bridge.clone(), config.cni.clone())
            .map_err(StartError::at(&dir))?;
        info.networks.modes = networks.modes().into_iter().map(Into::into).collect();

        let tasks = stored.iter().flat_map(|stored| stored.lifecycle.tasks.values());
        let runs: Vec<&RunId> = tasks.filter_map(|task| task.run()).collect();
        supervisors
            .sweep(|run| runs.contains(&run))
            .await
            .map_err(StartError::at(&store.runs_dir()))?;

        let node = Arc::new(Node {
            id: identity.id,
            secret: identity.secret,
            inherited_env: inherited::variables(&config),
            drivers: node::drivers(&config, &info, &supervisors),
            addresses: watch::Sender::new(OwnAddresses::of(&info, &interfaces, &leases)),
            info: watch::Sender::new(Arc::new(info)),
            servers,
            connected: watch::Sender::new(false),
            lease_end: watch::Sender::new(tokio::time::Instant::now() + FIRST_LEASE),
            tokens: crate::guard::Tokens::new(config.uses_acls || store.node().uses_acls),
            keyring: Default::default(),
            clock: Default::default(),
            consul: crate::consul::NodeConsul::new(config.consul.as_ref(), &store.node()),
            store,
            supervisors,
            networks,
            allocs: Allocs::default(),
            outbox: Outbox::default(),
            watcher: Watcher::new().map_err(StartError::Inotify)?,
            dns: Default::default(),
            sources: Default::default(),
            cpu_sampler: Sampler::default(),
            garbage: Notify::new(),
            loops: TaskTracker::new(),
            shutdown: CancellationToken::new(),
            config,
        });
        let standby = crate::dns::take_over(&node).await?;
        node.publish_meta();
        if node.config.vault.is_some() {
            let attribute = waggon_model::job::Vault::NODE_ATTRIBUTE.into();
            node.change_info(|info| drop(info.attributes.insert(attribute, "true".into())));
            node.spawn(crate::credentials::describe_vault(node.clone()));
        }
        node.change_info(|info| {
            info.attributes.extend(identity.dns_label.map(|it| (DNS_LABEL.into(), it)))
        });
        crate::cloud::start(&node).await;
        crate::consul::start(&node).await;
        node.allocs.restore(&node, stored);
        node.loops.spawn(crate::dns::serve(node.clone(), standby));
        crate::network::sweep(&node).await;
        node.spawn(crate::network::guard_firewall(node.clone()));
        fingerprint::drivers::detect(&node).await;
        let hang_up = CancellationToken::new();
        node.spawn(
            hang_up
                .clone()
                .run_until_cancelled_owned(session::keep_connected(node.clone()))
                .map(drop),
        );
        node.spawn(session::stop_work_when_cut_off(node.clone()));
        node.spawn(crate::servers_clock::keep_naming_offset(node.clone()));
        node.spawn(node.watcher.clone().run());
        node.spawn(fingerprint::network::follow_interfaces(node.clone(), leases));
        node.spawn(gc::keep_collecting(node.clone()));
        Ok(Arc::new(Self { node, router: requests::router(), hang_up }))
    }

    pub fn node_id(&self) -> NodeId {
        self.node.id
    }

    #[cfg(test)]
    pub(crate) fn node_info(&self) -> Arc<waggon_model::NodeInfo> {
        self.node.info()
    }

    /// Whether the node is registered and has its assignment.
    pub fn connected(&self) -> watch::Receiver<bool> {
        self.node.connected.subscribe()
    }

    /// How many allocations have files here, ended ones included.
    pub fn alloc_count(&self) -> usize {
        self.node.allocs.all().len()
    }

    pub async fn measure(
        &self,
        metrics: &mut waggon_protocol::metrics::Metrics,
        wanted: &crate::Measures,
    ) {
        crate::metrics::measure(&self.node, metrics, wanted).await;
    }

    pub fn has_alloc(&self, alloc: waggon_model::AllocId) -> bool {
        self.node.allocs.get(alloc).is_ok()
    }

    /// Whether the node uses a real Consul.
    pub fn has_consul(&self) -> bool {
        self.node.consul.api().is_some()
    }

    /// Checks tokens for what the agent serves on this client's behalf.
    pub fn guard(&self) -> &dyn waggon_protocol::Guard {
        &*self.node
    }

    /// Connections to a task's `api.sock` wait until this is called.
    pub fn serve_tasks(&self, api: crate::TaskApi) {
        let _ = self.node.keyring.task_api.set(api);
    }

    pub fn serves(&self, request_name: &str) -> bool {
        self.router.serves(request_name)
    }

    /// Leaves every task running for the next agent to take back, unless the host is shutting down.
    pub async fn shutdown(&self) {
        let _no_starts = self.node.dns.finish_starts().await;
        self.node.shutdown.cancel();
        self.node.loops.close();
        self.node.loops.wait().await;
        let max_kill_timeout = self.node.config.max_kill_timeout;
        self.node.supervisors.stop_tasks_if_host_shuts_down(max_kill_timeout).await;
        join_all(self.node.drivers.iter().map(|driver| driver.finish_forgetting())).await;
        self.node.supervisors.stop_spawner().await;
    }

    /// For dev mode: stops every task, and removes their files, mounts and cgroups. What is left
    /// in the data directory is plain files.
    pub async fn destroy(&self) {
        self.hang_up.cancel();
        self.node.dns.leave_no_standby();
        while self.node.allocs.has_work() {
            let all = self.node.allocs.all();
            all.iter().for_each(|resident| resident.want(Wanted::Gone));
            join_all(all.iter().map(|resident| resident.ended())).await;
        }
        if let Some(consul) = self.node.consul.registrar() {
            consul.settled().await;
        }
        self.shutdown().await;
        self.node.allocs.all().iter().for_each(|resident| resident.set_forgotten());
        gc::collect_all(&self.node).await;
        let cgroups = self.node.supervisors.cgroups();
        for _ in (0..CGROUP_TRIES).take_while(|_| cgroups.is_some_and(|it| !it.remove_if_unused()))
        {
            tokio::time::sleep(CGROUP_PAUSE).await;
        }
    }
}

impl Service for Client {
    fn call(&self, call: Call) -> BoxFuture<'_, Result<Answer, Error>> {
        self.router.dispatch(self.node.clone(), call)
    }
}

fn cgroups(config: &Config) -> Option<Cgroups> {
    let parent = config.cgroup_parent.as_ref()?;
    if !rustix::process::geteuid().is_root() {
        tracing::warn!(
            "not running as root, so these are off: CPU and memory limits, the exec and java \
             drivers, other users, and secrets/ in memory"
        );
        return None;
    }
    let warn = |error: &std::io::Error| {
        tracing::warn!(
            "cannot use cgroups, so limits and the exec and java drivers are off: {error}"
        );
    };
    Cgroups::prepare(Path::new(CGROUP_ROOT), parent).inspect_err(warn).ok()
}
