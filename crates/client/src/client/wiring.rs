//! Makes each part of a client from the config, hands it what it needs, and starts it.
//!
//! Promise: the tasks of an earlier agent are taken back before the servers are called.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use futures::FutureExt;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use waggon_allocdir::Watcher;
use waggon_credentials::{CredentialStore, describe_vault};
use waggon_csi::{Layout, Plugins, Volumes};
use waggon_drivers::RunId;
use waggon_host::networks::{Leases, OwnAddresses, set_networks};
use waggon_host::stats::HostMeter;
use waggon_host_volumes::HostVolumes;
use waggon_model::DNS_LABEL;
use waggon_model::job::Vault;
use waggon_model::storage::GC_VOLUMES_ATTRIBUTE;
use waggon_network::Networks;
use waggon_node::{Background, NodeDescription, ServerLink, ServersClock};
use waggon_protocol::Service;
use waggon_services::NodeConsul;
use waggon_task::NodeEnv;
use waggon_task::env::EnvConfig;
use waggon_task_dns::{DnsConfig, TaskDns};
use waggon_task_templates::{DataSources, TemplateEngine};

use super::Client;
use super::owners::{ForConsul, ForDns};
use crate::allocs::Allocs;
use crate::config::Config;
use crate::disk_guard::DiskGuard;
use crate::drivers::Drivers;
use crate::error::StartError;
use crate::fingerprint::consul::ConsulMonitor;
use crate::fingerprint::drivers::DriverMonitor;
use crate::fingerprint::meta::Metadata;
use crate::fingerprint::network::InterfaceMonitor;
use crate::gc::Collector;
use crate::guard::TokenGuard;
use crate::outbox::Outbox;
use crate::platform::{Platform, TaskRuntime};
use crate::requests::{self, Handlers};
use crate::runner::Runners;
use crate::session::{self, Session};
use crate::steps::{
    AnyStep, ArtifactStep, CredentialStep, CsiPluginStep, CsiVolumeStep, DynamicVolumeStep,
    MeshStep, NetworkStep, PayloadStep, TaskDirStep, TemplateStep, VolumeStep,
};
use crate::sticky_disks::StickyDisks;
use crate::store::{self, Store, Stored};
use crate::users::UserPolicy;
use crate::{fingerprint, inherited};

/// The parts that several others are made from. This lives only while the client starts.
struct Parts {
    config: Config,
    platform: Platform,
    background: Background,
    store: Arc<Store>,
    runtime: Arc<dyn TaskRuntime>,
    drivers: Arc<Drivers>,
    description: NodeDescription,
    addresses: watch::Sender<OwnAddresses>,
    networks: Arc<Networks>,
    link: Arc<ServerLink>,
    outbox: Arc<Outbox>,
    allocs: Arc<Allocs>,
    sticky_disks: Arc<StickyDisks>,
    consul: Arc<NodeConsul>,
    credentials: Arc<CredentialStore>,
    dns: Arc<TaskDns>,
    watcher: Arc<Watcher>,
    host_volumes: Arc<HostVolumes>,
    servers_have_storage: Arc<AtomicBool>,
    csi_layout: Layout,
    csi_plugins: Arc<Plugins>,
    csi_volumes: Arc<Volumes>,
}

pub(super) async fn start(
    platform: Platform,
    mut config: Config,
    servers: Arc<dyn Service>,
    more_steps: Vec<Box<dyn AnyStep>>,
) -> Result<Client, StartError> {
    // Supervisors and tasks work in other directories than the agent's.
    let Config { state_dir, alloc_dir, host_volumes_dir, host_volume_plugin_dir, .. } = &mut config;
    for dir in [state_dir, alloc_dir, host_volumes_dir, host_volume_plugin_dir] {
        *dir = std::path::absolute(&*dir).map_err(StartError::at(dir))?;
    }
    let store = Arc::new(Store::open(&config.state_dir, platform.disk.clone())?);
    let (stored, had_registered) = (store.allocs()?, store.stamp().is_some());
    store::make_dir(&config.alloc_dir, 0o711).map_err(StartError::at(&config.alloc_dir))?;
    let mut leases = Leases::new(store.node().networks, &config.networks());
    let parts = Parts::open(platform, config, servers, store, &mut leases).await?;
    parts.sweep_runs(&stored).await?;

    let standby = parts.dns.take_over().await?;
    let handlers = Arc::new(parts.handlers());
    handlers.metadata.publish();
    parts.describe_surroundings().await;

    let runners = Arc::new(parts.runners(more_steps));
    runners.start(parts.allocs.restore(stored));
    parts.background.spawn_graceful(|shutdown| parts.dns.clone().serve(standby, shutdown));
    NetworkStep::sweep(&parts.networks, &parts.allocs).await;
    parts.csi_volumes.sweep(|alloc| parts.allocs.is_live(alloc));
    parts.start_loops(leases, handlers.collector.clone());
    let monitor = DriverMonitor {
        description: parts.description.clone(),
        allocs: parts.allocs.clone(),
        link: parts.link.clone(),
    };
    fingerprint::drivers::detect(&parts.drivers, monitor, &parts.background).await;
    let servers_use_acls = Arc::new(AtomicBool::new(parts.store.node().uses_acls));
    let hang_up = parts.start_session(runners, servers_use_acls.clone());

    let Parts { config, link, consul, credentials, dns, runtime, background, .. } = parts;
    Ok(Client {
        handlers,
        router: requests::router(),
        link,
        consul,
        credentials,
        dns,
        runtime,
        background,
        max_kill_timeout: config.max_kill_timeout,
        servers_use_acls,
        hang_up,
        had_registered,
    })
}

impl Parts {
    /// Lists the set-up steps in the order in which they prepare. They are released in reverse.
    fn steps(&self) -> Vec<Box<dyn AnyStep>> {
        let config = &self.config;
        let sources = DataSources {
            link: self.link.clone(),
            consul: config.consul.as_ref().map(|consul| consul.api.clone()),
            has_consul: self.consul.choice(),
        };
        let engine = TemplateEngine::new(
            config.template.clone(),
            sources,
            self.watcher.clone(),
            self.background.clone(),
        );
        vec![
            Box::new(TaskDirStep { node: self.link.node, disk: self.platform.disk.clone() }),
            Box::new(NetworkStep {
                networks: self.networks.clone(),
                dns: self.dns.clone(),
                drivers: self.drivers.clone(),
                binds_wildcard: config.bind_wildcard && config.host_networks.is_empty(),
            }),
            Box::new(CredentialStep(self.credentials.clone())),
            Box::new(MeshStep { link: self.link.clone(), addresses: self.addresses.subscribe() }),
            Box::new(CsiPluginStep {
                layout: self.csi_layout.clone(),
                plugins: self.csi_plugins.clone(),
            }),
            Box::new(PayloadStep),
            Box::new(ArtifactStep { config: config.artifact.clone(), memory: Default::default() }),
            Box::new(TemplateStep {
                engine: Arc::new(engine),
                credentials: self.credentials.clone(),
            }),
            Box::new(CsiVolumeStep(self.csi_volumes.clone())),
            Box::new(DynamicVolumeStep {
                volumes: self.host_volumes.clone(),
                allocs: self.allocs.clone(),
            }),
            Box::new(VolumeStep { host_volumes: config.host_volumes.clone() }),
        ]
    }

    /// Takes the first fingerprint, and makes the shared parts. None of them runs yet.
    async fn open(
        platform: Platform,
        config: Config,
        servers: Arc<dyn Service>,
        store: Arc<Store>,
        leases: &mut Leases,
    ) -> Result<Self, StartError> {
        let identity = store.node();
        let runtime = platform.machine.start_runtime(&config, &store.runs_dir());
        let runtime = runtime.map_err(StartError::Spawner)?;
        let interfaces = platform.machine.interfaces().await.map_err(StartError::Interfaces)?;
        let mut info = fingerprint::fingerprint(
            &config,
            &platform,
            identity.id,
            runtime.cgroups(),
            &interfaces,
        )?;
        set_networks(&mut info, &config.networks(), &interfaces, leases, Instant::now());
        let dir = store.networks_dir();
        let name = identity.id.short().to_string();
        let networks = Networks::open(&dir, &name, config.bridge.clone(), config.cni.clone());
        let networks = Arc::new(networks.map_err(StartError::at(&dir))?);
        info.networks.modes = networks.modes().into_iter().map(Into::into).collect();
        info.attributes.extend(identity.dns_label.map(|label| (DNS_LABEL.into(), label)));
        let collects = config.gc_volumes_on_node_gc;
        info.attributes.extend(collects.then(|| (GC_VOLUMES_ATTRIBUTE.into(), "true".into())));
        let drivers = Arc::new(Drivers::new(runtime.drivers(&config, &info), &config));
        let addresses = watch::Sender::new(OwnAddresses::of(&info, &interfaces, leases));
        let description = NodeDescription::new(info);

        let background = Background::default();
        let link = Arc::new(ServerLink {
            node: identity.id,
            secret: identity.secret,
            servers,
            clock: ServersClock::new(platform.clock.clone()),
            connected: watch::Sender::new(false),
            uses_acls: (config.uses_acls || identity.uses_acls).into(),
        });
        let outbox = Arc::new(Outbox::default());
        let allocs = Arc::new(Allocs::new(
            store.clone(),
            outbox.clone(),
            networks.clone(),
            platform.clock.clone(),
            config.alloc_dir.clone(),
        ));
        let sticky_disks =
            StickyDisks { allocs: allocs.clone(), link: link.clone(), disk: platform.disk.clone() };
        let consul = config.consul.as_ref();
        let has_consul = consul.is_some_and(|consul| consul.is_configured || identity.found_consul);
        let consul =
            NodeConsul::new(consul.map(|consul| consul.api.clone()), link.node, has_consul);
        let credentials =
            CredentialStore::new(link.clone(), config.vault.clone(), background.clone());
        let dns = TaskDns::new(
            DnsConfig {
                state_dir: config.state_dir.clone(),
                runs_dir: store.runs_dir(),
                bind: config.dns_bind.clone(),
                other_hosts: config.dns_other_hosts,
            },
            link.clone(),
            description.clone(),
            consul.choice(),
            Arc::new(ForDns {
                allocs: allocs.clone(),
                store: store.clone(),
                runtime: runtime.clone(),
            }),
        );
        let csi_layout =
            Layout::new(&config.state_dir).map_err(StartError::at(&config.state_dir))?;
        let csi_plugins = Arc::new(Plugins::new(description.clone(), background.clone()));
        let boot = platform.machine.boot_id().map(Into::into);
        let csi_volumes =
            Volumes::open(csi_layout.clone(), csi_plugins.clone(), link.clone(), boot);
        let csi_volumes = Arc::new(csi_volumes.map_err(StartError::at(&config.state_dir))?);
        let dirs = waggon_host_volumes::Dirs {
            volumes: config.host_volumes_dir.clone(),
            plugins: config.host_volume_plugin_dir.clone(),
            records: config.state_dir.join("host_volumes"),
        };
        let host_volumes = HostVolumes::start(dirs, description.clone(), background.clone()).await;
        Ok(Self {
            host_volumes: host_volumes.map_err(StartError::at(&config.state_dir))?,
            servers_have_storage: Arc::default(),
            csi_layout,
            csi_plugins,
            csi_volumes,
            config,
            platform,
            background,
            store,
            runtime,
            drivers,
            description,
            addresses,
            networks,
            link,
            outbox,
            allocs,
            sticky_disks: Arc::new(sticky_disks),
            consul: Arc::new(consul),
            credentials: Arc::new(credentials),
            dns: Arc::new(dns),
            watcher: Watcher::new().map_err(StartError::Inotify)?,
        })
    }

    /// Ends the runs that no journal names, as a power cut can leave them.
    async fn sweep_runs(&self, stored: &[Stored]) -> Result<(), StartError> {
        let tasks = stored.iter().flat_map(|stored| stored.lifecycle.tasks.values());
        let known: Vec<RunId> = tasks.filter_map(|task| task.run().cloned()).collect();
        self.runtime.sweep(&known).await.map_err(StartError::at(&self.store.runs_dir()))
    }

    /// Adds Vault, the cloud and Consul to the node's description, before any allocation runs.
    async fn describe_surroundings(&self) {
        let Self { config, description, store, background, .. } = self;
        if let Some(vault) = config.vault.clone() {
            description.change(|info| {
                drop(info.attributes.insert(Vault::NODE_ATTRIBUTE.into(), "true".into()))
            });
            background.spawn(describe_vault(vault, description.clone()));
        }
        fingerprint::cloud::start(config.cloud.clone(), description, store, background).await;
        let monitor = ConsulMonitor {
            config: config.consul.clone(),
            serves_consul_api: config.serves_consul_api,
            consul: self.consul.clone(),
            description: description.clone(),
            store: store.clone(),
        };
        monitor.start(background).await;
    }

    fn handlers(&self) -> Handlers {
        let collector = Collector {
            config: self.config.gc.clone(),
            node: self.link.node,
            alloc_dir: self.config.alloc_dir.clone(),
            allocs: self.allocs.clone(),
            store: self.store.clone(),
            disk: self.platform.disk.clone(),
        };
        Handlers {
            guard: Arc::new(TokenGuard::new(self.link.clone(), self.allocs.clone())),
            allocs: self.allocs.clone(),
            drivers: self.drivers.clone(),
            collector: Arc::new(collector),
            sticky_disks: self.sticky_disks.clone(),
            description: self.description.clone(),
            metadata: Metadata {
                configured: self.config.meta.clone(),
                description: self.description.clone(),
                store: self.store.clone(),
            },
            host: HostMeter::new(self.config.alloc_dir.clone()),
            watcher: self.watcher.clone(),
            background: self.background.clone(),
            csi_plugins: self.csi_plugins.clone(),
            csi_volumes: self.csi_volumes.clone(),
            host_volumes: self.host_volumes.clone(),
            servers_have_storage: self.servers_have_storage.clone(),
            disable_remote_exec: self.config.disable_remote_exec,
        }
    }

    fn runners(&self, more_steps: Vec<Box<dyn AnyStep>>) -> Runners {
        let config = &self.config;
        let node = NodeEnv {
            config: EnvConfig {
                region: config.region.clone(),
                alloc_dir: config.alloc_dir.clone(),
                cgroup_parent: config.cgroup_parent.clone(),
            },
            inherited: inherited::variables(config),
            description: self.description.clone(),
            networks: self.networks.clone(),
        };
        Runners {
            steps: self.steps().into_iter().chain(more_steps).collect(),
            drivers: self.drivers.clone(),
            users: UserPolicy::new(config),
            max_kill_timeout: config.max_kill_timeout,
            max_processes: config.max_processes(),
            node: Arc::new(node),
            addresses: self.addresses.subscribe(),
            allocs: self.allocs.clone(),
            sticky_disks: self.sticky_disks.clone(),
            store: self.store.clone(),
            outbox: self.outbox.clone(),
            link: self.link.clone(),
            consul: self.consul.clone(),
            dns: self.dns.clone(),
            clock: self.platform.clock.clone(),
            disk: self.platform.disk.clone(),
            boot: self.platform.machine.boot_id(),
            background: self.background.clone(),
        }
    }

    /// Starts the loops that look after the host. The stored allocations must have been restored.
    fn start_loops(&self, leases: Leases, collector: Arc<Collector>) {
        let networks = self.networks.clone();
        self.background.spawn(async move {
            if let Err(error) = networks.guard_firewall().await {
                tracing::error!(
                    "cannot watch the firewall, so a flush will end port mapping: {error}"
                );
            }
        });
        let consul = self.consul.clone();
        let owners =
            ForConsul { allocs: self.allocs.clone(), addresses: self.addresses.subscribe() };
        self.background.spawn(async move { consul.keep_in_step(&owners).await });
        self.background.spawn(self.watcher.clone().run());
        let interfaces = InterfaceMonitor {
            config: self.config.networks(),
            leases,
            machine: self.platform.machine.clone(),
            description: self.description.clone(),
            addresses: self.addresses.clone(),
            store: self.store.clone(),
        };
        self.background.spawn(interfaces.run());
        let reserved_bytes = self.config.reserved.disk.0.saturating_mul(1024 * 1024);
        if self.config.enforce_ephemeral_disk {
            self.background.spawn(DiskGuard { collector: collector.clone(), reserved_bytes }.run());
        }
        let link = self.link.clone();
        self.background.spawn(async move {
            link.until_connected().await;
            collector.keep_collecting().await;
        });
    }

    /// Starts to call the servers. Cancelling the result ends that ahead of the rest.
    fn start_session(
        &self,
        runners: Arc<Runners>,
        servers_use_acls: Arc<AtomicBool>,
    ) -> CancellationToken {
        let session = Arc::new(Session {
            link: self.link.clone(),
            description: self.description.clone(),
            store: self.store.clone(),
            allocs: self.allocs.clone(),
            outbox: self.outbox.clone(),
            runners,
            lease_end: watch::Sender::new(Instant::now() + session::FIRST_LEASE),
            has_own_acls: self.config.uses_acls,
            join_token: self.config.join_token,
            servers_use_acls,
            csi_volumes: self.csi_volumes.clone(),
            servers_have_storage: self.servers_have_storage.clone(),
        });
        let hang_up = CancellationToken::new();
        let connected = session::keep_connected(session.clone());
        self.background.spawn(hang_up.clone().run_until_cancelled_owned(connected).map(drop));
        self.background.spawn(session::stop_work_when_cut_off(session));
        self.background.spawn(session::keep_reporting_clock(self.link.clone()));
        hang_up
    }
}
