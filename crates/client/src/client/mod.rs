//! Starts and stops a client.

mod owners;
mod wiring;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::future::{BoxFuture, join_all};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use waggon_credentials::{CredentialStore, TaskApi};
use waggon_model::{AllocId, NodeId, Secret};
use waggon_node::{Background, ServerLink};
use waggon_protocol::{Answer, Call, Error, Router, Service};
use waggon_services::NodeConsul;
use waggon_task_dns::TaskDns;

use crate::callers::{NodeTasks, TaskRef};
use crate::config::Config;
use crate::error::StartError;
use crate::lifecycle::Wanted;
use crate::metrics::OptionalMetrics;
use crate::platform::{Platform, TaskRuntime};
use crate::requests::Handlers;
use crate::steps::AnyStep;

/// A supervisor leaves its cgroup a moment after it has told of its task's end. The tries are few,
/// because another agent that shares the parent never leaves.
const CGROUP_TRIES: u32 = 20;
const CGROUP_PAUSE: Duration = Duration::from_millis(5);

/// A running client. As a [`Service`], it answers the requests that are served on a node.
pub struct Client {
    handlers: Arc<Handlers>,
    router: Router<Handlers>,
    link: Arc<ServerLink>,
    consul: Arc<NodeConsul>,
    credentials: Arc<CredentialStore>,
    dns: Arc<TaskDns>,
    runtime: Arc<dyn TaskRuntime>,
    background: Background,
    max_kill_timeout: Duration,
    servers_use_acls: Arc<AtomicBool>,
    /// Ends the connection to the servers ahead of the rest.
    hang_up: CancellationToken,
    had_registered: bool,
}

impl Client {
    /// Takes back the tasks of an earlier run, and registers in the background.
    ///
    /// The program's `main` must begin with [`crate::supervise_if_asked`],
    /// [`crate::stand_by_if_asked`] and [`crate::render_if_asked`].
    pub async fn start(config: Config, servers: Arc<dyn Service>) -> Result<Arc<Self>, StartError> {
        Self::start_on(Platform::real(), config, servers).await
    }

    /// Does as [`Self::start`], with another clock, disk and drivers than this machine's.
    pub async fn start_on(
        platform: Platform,
        config: Config,
        servers: Arc<dyn Service>,
    ) -> Result<Arc<Self>, StartError> {
        Self::start_with_steps(platform, config, servers, Vec::new()).await
    }

    /// `more_steps` follow the set-up steps that every client has.
    pub(crate) async fn start_with_steps(
        platform: Platform,
        config: Config,
        servers: Arc<dyn Service>,
        more_steps: Vec<Box<dyn AnyStep>>,
    ) -> Result<Arc<Self>, StartError> {
        Box::pin(wiring::start(platform, config, servers, more_steps)).await.map(Arc::new)
    }

    /// Returns the node's ID, which its data directory keeps.
    pub fn node_id(&self) -> NodeId {
        self.link.node
    }

    /// Returns the secret by which the node proves its ID.
    pub fn node_secret(&self) -> &waggon_model::Secret {
        &self.link.secret
    }

    /// Whether the node had registered with any servers before this client started.
    pub fn had_registered(&self) -> bool {
        self.had_registered
    }

    /// Returns the node's description as it is now.
    pub fn node_info(&self) -> Arc<waggon_model::NodeInfo> {
        self.handlers.description.get()
    }

    /// Whether the node is registered and has its assignment.
    pub fn connected(&self) -> watch::Receiver<bool> {
        self.link.connected.subscribe()
    }

    /// How many allocations have files here, ended ones included.
    pub fn alloc_count(&self) -> usize {
        self.handlers.allocs.all().len()
    }

    /// Adds the client's figures to `metrics`.
    pub async fn measure(
        &self,
        metrics: &mut waggon_protocol::metrics::Metrics,
        wanted: &OptionalMetrics,
    ) {
        let is_connected = *self.link.connected.borrow();
        crate::metrics::measure(&self.handlers, is_connected, metrics, wanted).await;
    }

    /// Says whether the allocation has files here.
    pub fn has_alloc(&self, alloc: AllocId) -> bool {
        self.handlers.allocs.get(alloc).is_ok()
    }

    /// Looks again for host volume plugins, in the background.
    pub fn find_host_volume_plugins(&self) {
        let volumes = self.handlers.host_volumes.clone();
        self.background.spawn(async move { volumes.find_plugins().await });
    }

    /// Whether the node uses a real Consul.
    pub fn has_consul(&self) -> bool {
        self.consul.registrar().is_some()
    }

    /// Checks tokens for what the agent serves on this client's behalf.
    pub fn guard(&self) -> &dyn waggon_protocol::Guard {
        &*self.handlers.guard
    }

    /// Whether the servers check tokens, as they last said.
    pub fn servers_use_acls(&self) -> bool {
        self.servers_use_acls.load(Ordering::Relaxed)
    }

    /// Returns the node's tasks, to tell which of them has opened a connection.
    pub fn tasks(&self) -> NodeTasks {
        NodeTasks::new(self.handlers.allocs.clone(), self.handlers.drivers.clone())
    }

    /// Returns the workload identity of one of the node's tasks.
    pub async fn identity_of(&self, TaskRef { alloc, task }: &TaskRef) -> Result<Secret, Error> {
        let credentials = self.credentials.of_task(*alloc, task);
        let absent = || Error::unavailable("the task that calls has no workload identity now");
        credentials.ok_or_else(absent)?.identity().await
    }

    /// Sets what answers on every task's `api.sock`. Connections wait until this is called.
    pub fn serve_tasks(&self, api: TaskApi) {
        self.credentials.serve_tasks(api);
    }

    /// Says whether a request of this name is one that a client answers.
    pub fn serves(&self, request_name: &str) -> bool {
        self.router.serves(request_name)
    }

    /// Leaves every task running for the next agent to take back, unless the host is shutting down.
    pub async fn shutdown(&self) {
        let _no_starts = self.dns.finish_starts().await;
        self.background.shut_down().await;
        self.runtime.stop_tasks_if_host_shuts_down(self.max_kill_timeout).await;
        join_all(self.handlers.drivers.all().iter().map(|driver| driver.finish_forgetting())).await;
        self.runtime.close().await;
    }

    /// Ends a dev agent: stops every task, and removes their files, mounts and cgroups. What is left
    /// in the data directory is plain files.
    pub async fn destroy(&self) {
        self.hang_up.cancel();
        self.dns.leave_no_standby();
        while self.handlers.allocs.has_work() {
            // Storage plugins go last, since they unmount the volumes of the others.
            let mut all = self.handlers.allocs.all();
            if all.iter().any(|local| !local.has_ended() && !local.has_csi_plugin()) {
                all.retain(|local| !local.has_csi_plugin());
            }
            all.iter().for_each(|local| local.want(Wanted::Gone));
            join_all(all.iter().map(|local| local.ended())).await;
        }
        if let Some(consul) = self.consul.registrar() {
            consul.settled().await;
        }
        self.shutdown().await;
        self.handlers.allocs.all().iter().for_each(|local| local.set_forgotten());
        self.handlers.collector.collect_all().await;
        let cgroups = self.runtime.cgroups();
        for _ in (0..CGROUP_TRIES)
            .take_while(|_| cgroups.is_some_and(|cgroups| !cgroups.remove_if_unused()))
        {
            tokio::time::sleep(CGROUP_PAUSE).await;
        }
    }
}

impl Service for Client {
    fn call(&self, call: Call) -> BoxFuture<'_, Result<Answer, Error>> {
        self.router.dispatch(self.handlers.clone(), call)
    }
}
