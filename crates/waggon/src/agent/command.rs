//! `waggon agent`: its flags, and its life from start to signal.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use futures::FutureExt;
use serde_json::{Value, json};
use tokio::signal::unix::{Signal, SignalKind, signal};
use waggon_model::VERSION;
use waggon_spec::Source;
use waggon_spec::agent::setting;

use super::{Agent, Settings, logging};
use crate::cli::key_and_value;

#[derive(clap::Args)]
pub(crate) struct AgentCommand {
    /// A file, or a directory of .hcl and .json files. Later ones outrank earlier ones
    #[arg(long, value_name = "PATH")]
    config: Vec<PathBuf>,
    /// Be server and client, in memory and on loopback only, and leave nothing behind
    #[arg(long)]
    dev: bool,
    /// Keep the cluster's state and take part in scheduling
    #[arg(long)]
    server: bool,
    /// Run tasks
    #[arg(long)]
    client: bool,
    /// The address to listen on
    #[arg(long, value_name = "ADDRESS")]
    bind: Option<String>,
    /// Where state and tasks' files are kept
    #[arg(long, value_name = "PATH")]
    data_dir: Option<String>,
    /// The agent's name [default: the host's]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// The region [default: global]
    #[arg(long)]
    region: Option<String>,
    /// The datacenter [default: dc1]
    #[arg(long, value_name = "NAME")]
    dc: Option<String>,
    /// trace, debug, info, warn, error or off
    #[arg(long, value_name = "LEVEL")]
    log_level: Option<String>,
    /// Log a JSON object on each line
    #[arg(long)]
    log_json: bool,
    /// How many servers found the region
    #[arg(long, value_name = "COUNT", help_heading = "Server")]
    bootstrap_expect: Option<u32>,
    /// The gossip key, in base64
    #[arg(long, value_name = "KEY", help_heading = "Server")]
    encrypt: Option<String>,
    /// A server to join at start
    #[arg(long, value_name = "ADDRESS", help_heading = "Server")]
    join: Vec<String>,
    /// A server to join, until that succeeds
    #[arg(long, value_name = "ADDRESS", help_heading = "Server")]
    retry_join: Vec<String>,
    /// The time between attempts to join
    #[arg(long, value_name = "DURATION", help_heading = "Server")]
    retry_interval: Option<String>,
    /// How many attempts to make [default: any number]
    #[arg(long, value_name = "COUNT", help_heading = "Server")]
    retry_max: Option<u32>,
    /// Join again after having left
    #[arg(long, help_heading = "Server")]
    rejoin: bool,
    /// The servers' RPC addresses
    #[arg(long, value_name = "ADDRESSES", value_delimiter = ',', help_heading = "Client")]
    servers: Vec<String>,
    /// Where the client keeps its state
    #[arg(long, value_name = "PATH", help_heading = "Client")]
    state_dir: Option<String>,
    /// Where allocations keep their files
    #[arg(long, value_name = "PATH", help_heading = "Client")]
    alloc_dir: Option<String>,
    /// A class for constraints to match
    #[arg(long, value_name = "CLASS", help_heading = "Client")]
    node_class: Option<String>,
    /// The node's pool
    #[arg(long, value_name = "POOL", help_heading = "Client")]
    node_pool: Option<String>,
    /// Metadata of the node
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_and_value, help_heading = "Client")]
    meta: Vec<(String, String)>,
    /// The interface whose address tasks get
    #[arg(long, value_name = "NAME", help_heading = "Client")]
    network_interface: Option<String>,
    #[arg(long, hide = true)]
    network_speed: Option<u32>,
    #[arg(long, hide = true)]
    plugin_dir: Option<String>,
    #[arg(long, hide = true)]
    acl_enabled: bool,
    #[arg(long, hide = true)]
    consul_address: Option<String>,
    #[arg(long, hide = true)]
    vault_enabled: bool,
    #[arg(long, hide = true)]
    vault_address: Option<String>,
}

impl AgentCommand {
    /// Each flag that is given, as the key of a config file that it stands for.
    fn flags(&self) -> Vec<Source> {
        let meta: Value = self.meta.iter().cloned().collect();
        let flags = [
            ("-server", "server.enabled", json!(self.server)),
            ("-client", "client.enabled", json!(self.client)),
            ("-bind", "bind_addr", json!(self.bind)),
            ("-data-dir", "data_dir", json!(self.data_dir)),
            ("-node", "name", json!(self.node)),
            ("-region", "region", json!(self.region)),
            ("-dc", "datacenter", json!(self.dc)),
            ("-log-level", "log_level", json!(self.log_level)),
            ("-log-json", "log_json", json!(self.log_json)),
            ("-bootstrap-expect", "server.bootstrap_expect", json!(self.bootstrap_expect)),
            ("-encrypt", "server.encrypt", json!(self.encrypt)),
            ("-join", "server.server_join.start_join", json!(self.join)),
            ("-retry-join", "server.server_join.retry_join", json!(self.retry_join)),
            ("-retry-interval", "server.server_join.retry_interval", json!(self.retry_interval)),
            ("-retry-max", "server.server_join.retry_max", json!(self.retry_max)),
            ("-rejoin", "server.rejoin_after_leave", json!(self.rejoin)),
            ("-servers", "client.servers", json!(self.servers)),
            ("-state-dir", "client.state_dir", json!(self.state_dir)),
            ("-alloc-dir", "client.alloc_dir", json!(self.alloc_dir)),
            ("-node-class", "client.node_class", json!(self.node_class)),
            ("-node-pool", "client.node_pool", json!(self.node_pool)),
            ("-meta", "client.meta", meta),
            ("-network-interface", "client.network_interface", json!(self.network_interface)),
            ("-network-speed", "client.network_speed", json!(self.network_speed)),
            ("-plugin-dir", "plugin_dir", json!(self.plugin_dir)),
            ("-acl-enabled", "acl.enabled", json!(self.acl_enabled)),
            ("-consul-address", "consul.address", json!(self.consul_address)),
            ("-vault-enabled", "vault.enabled", json!(self.vault_enabled)),
            ("-vault-address", "vault.address", json!(self.vault_address)),
        ];
        let absent = [Value::Null, json!(false), json!([]), json!({})];
        let given = flags.into_iter().filter(|(.., value)| !absent.contains(value));
        given.map(|(flag, key, value)| setting(flag, key, value)).collect()
    }

    pub(crate) fn run(self) -> Result<()> {
        on_runtime(async {
            let (signals, hang_up) = (Signals::new()?, signal(SignalKind::hangup())?);
            let agent = start(Settings::load(self.dev, &self.config, self.flags()).await?).await?;
            announce(&agent);
            let reloading = self.reload_on_hang_up(hang_up, agent.reloader());
            run_until_stopped(agent, signals, reloading).await
        })
    }

    async fn reload_on_hang_up(
        &self,
        mut hang_up: Signal,
        reload: impl Fn(&Settings) -> Result<()>,
    ) -> Result<()> {
        while hang_up.recv().await.is_some() {
            match Settings::load(self.dev, &self.config, self.flags())
                .await
                .and_then(|it| reload(&it))
            {
                Ok(()) => tracing::info!(
                    "read the log level and the certificates again; other settings need a restart"
                ),
                Err(error) => tracing::error!("cannot reload the configuration: {error:#}"),
            }
        }
        Ok(())
    }
}

pub(crate) fn on_runtime(main: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let result = runtime.block_on(main);
    // A thread that is stuck in a slow call must not keep the process alive.
    runtime.shutdown_background();
    result
}

pub(crate) async fn start(settings: Settings) -> Result<Agent> {
    logging::start(&settings.config);
    settings.loaded.warnings.iter().for_each(|warning| tracing::warn!("{}", warning.one_line()));
    Agent::start(settings).await
}

fn announce(agent: &Agent) {
    let Settings { config, addresses, name, .. } = agent.settings();
    tracing::info!(
        version = VERSION,
        name,
        region = %config.region,
        datacenter = config.datacenter,
        http = %addresses.http,
        rpc = addresses.rpc.map(|(_, rpc)| rpc.to_string()),
        serf = addresses.peer.map(|(_, peer)| peer.to_string()),
        node = agent.client().map(|client| client.node_id().to_string()),
        "the agent has started",
    );
}

/// Made before the agent starts, so that no early signal skips its cleaning up.
pub(crate) struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    pub(crate) fn new() -> std::io::Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
        })
    }

    pub(crate) async fn stop_requested(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
    }
}

/// Also stops when `errand` ends. Otherwise the errand goes on while the agent stops.
pub(crate) async fn run_until_stopped(
    agent: Agent,
    mut signals: Signals,
    errand: impl Future<Output = Result<()>>,
) -> Result<()> {
    let mut errand = std::pin::pin!(errand.fuse());
    let config = &agent.settings().config;
    let (outcome, leaves) = tokio::select! {
        _ = signals.interrupt.recv() => (Ok(()), config.leave_on_interrupt),
        _ = signals.terminate.recv() => (Ok(()), config.leave_on_terminate),
        why = agent.failed() => (Err(anyhow!("the agent cannot go on: {why}")), false),
        outcome = &mut errand => (outcome, false),
    };
    // No later agent would take back the tasks of a throwaway one, so it cannot be hurried.
    let is_throwaway = agent.settings().is_dev;
    match is_throwaway {
        true => complain!("==> Stopping the tasks, each within its kill_timeout"),
        false => tracing::info!("the agent is stopping"),
    }
    let stopping = async {
        if leaves {
            agent.leave().await;
        }
        agent.stop().await
    };
    tokio::select! {
        stopped = stopping => outcome.and(stopped),
        () = signals.stop_requested(), if !is_throwaway => Err(anyhow!("stopped at once by a second signal")),
        never = errand.then(|_| std::future::pending()) => never,
    }
}
