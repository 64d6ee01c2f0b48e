//! Probes a plugin for as long as its task runs, and asks it what it can do.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use smol_str::{SmolStr, ToSmolStr};
use tokio::time::{Instant, sleep_until};
use waggon_model::storage::{NodeService, VolumeSecrets};
use waggon_support::Backoff;

use super::{Facts, PluginTask, Plugins, Service};
use crate::error::CsiError;
use crate::grpc::{self, Method, decode};
use crate::messages::{self as csi, OF_CONTROLLER, OF_NODE, OF_PLUGIN};

const PROBE: Method = Method::question("/csi.v1.Identity/Probe");
const INFO: Method = Method::question("/csi.v1.Identity/GetPluginInfo");
const CAPABILITIES: Method = Method::question("/csi.v1.Identity/GetPluginCapabilities");
const CONTROLLER: Method = Method::question("/csi.v1.Controller/ControllerGetCapabilities");
const NODE: Method = Method::question("/csi.v1.Node/NodeGetCapabilities");
const NODE_INFO: Method = Method::question("/csi.v1.Node/NodeGetInfo");

/// Looking for a socket costs one system call, so a plugin that starts is looked for this often.
const WHILE_STARTING: Duration = Duration::from_millis(5);
/// A plugin that takes longer than this to listen gains nothing from haste.
const STARTING_TIME: Duration = Duration::from_secs(30);
/// Each change of its health registers the node again, which these pauses bound.
const WHILE_UNHEALTHY: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(3));
/// A task's exit is noticed at once. This finds a plugin that runs and does not work.
const WHILE_HEALTHY: Duration = Duration::from_secs(10);

/// A change of a plugin's health.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Gained,
    Lost(SmolStr),
    /// It has not become healthy in its time. This comes once.
    Overdue(SmolStr),
}

/// Probes one run of a plugin's task while it is polled. Dropping it marks the plugin as down.
pub struct HealthWatch {
    plugins: Arc<Plugins>,
    task: PluginTask,
    began: Instant,
    deadline: Option<Instant>,
    next_probe: Instant,
    backoff: Backoff,
    /// The last probe's failure, or `None` while it is healthy.
    trouble: Option<SmolStr>,
}

impl HealthWatch {
    /// `timeout` is the time in which the plugin must first become healthy.
    pub fn new(plugins: Arc<Plugins>, task: PluginTask, timeout: Option<Duration>) -> Self {
        let began = Instant::now();
        let deadline = timeout.and_then(|timeout| began.checked_add(timeout));
        let trouble = Some("it has not answered".into());
        Self {
            plugins,
            task,
            began,
            deadline,
            next_probe: began,
            backoff: WHILE_UNHEALTHY,
            trouble,
        }
    }

    /// Probes until there is news.
    pub async fn next(&mut self) -> Health {
        let Some(deadline) = self.deadline else { return self.probe_until_change().await };
        let news = tokio::time::timeout_at(deadline, self.probe_until_change()).await;
        self.deadline = None;
        news.unwrap_or_else(|_| Health::Overdue(self.trouble.clone().unwrap_or_default()))
    }

    async fn probe_until_change(&mut self) -> Health {
        loop {
            sleep_until(self.next_probe).await;
            let was_healthy = self.trouble.is_none();
            let found = examine(&self.task, !was_healthy).await;
            let pause = match &found {
                Ok(_) => {
                    self.backoff.reset();
                    WHILE_HEALTHY
                }
                Err(CsiError::Unreachable(_)) if self.began.elapsed() < STARTING_TIME => {
                    WHILE_STARTING
                }
                Err(_) => self.backoff.next_pause(),
            };
            self.next_probe = Instant::now() + pause;
            let trouble = found.as_ref().err().map(ToSmolStr::to_smolstr);
            if std::mem::replace(&mut self.trouble, trouble) == self.trouble {
                continue;
            }
            self.plugins.edit(&self.task, |plugin| {
                plugin.trouble.clone_from(&self.trouble);
                if let Ok(Some(facts)) = found {
                    plugin.facts = facts;
                }
            });
            match self.trouble.clone() {
                None => return Health::Gained,
                Some(why) if was_healthy => return Health::Lost(why),
                Some(_) => {}
            }
        }
    }
}

impl Drop for HealthWatch {
    fn drop(&mut self) {
        self.plugins.edit(&self.task, |plugin| {
            plugin.trouble = Some("its task is not running".into());
        });
    }
}

async fn ask(task: &PluginTask, method: Method) -> Result<Bytes, CsiError> {
    let reply = grpc::call(&task.socket(), method, Bytes::new()).await;
    reply.map_err(|error| error.without(&VolumeSecrets::default()))
}

async fn examine(task: &PluginTask, wants_facts: bool) -> Result<Option<Facts>, CsiError> {
    let probed: csi::Probed = decode(PROBE, ask(task, PROBE).await?)?;
    // A plugin that does not say is ready.
    if probed.ready.is_some_and(|ready| ready.value == 0) {
        return Err(CsiError::local("it says that it is not ready"));
    }
    if !wants_facts {
        return Ok(None);
    }
    let offered = async |method, names| {
        let reply = ask(task, method).await?;
        Ok::<_, CsiError>(decode::<csi::Capabilities>(method, reply)?.named(names))
    };
    let info: csi::PluginInfo = decode(INFO, ask(task, INFO).await?)?;
    let mut facts = Facts {
        provider: info.name.into(),
        version: info.vendor_version.into(),
        capabilities: offered(CAPABILITIES, OF_PLUGIN).await?,
        ..Facts::default()
    };
    let is_node = Service::Node.is_served_by(task.kind);
    // Many a job calls a plugin that has no controller a monolith.
    if Service::Controller.is_served_by(task.kind) && (facts.has_controller() || !is_node) {
        facts.controller.capabilities = offered(CONTROLLER, OF_CONTROLLER).await?;
    }
    if is_node {
        let node: csi::NodeInfo = decode(NODE_INFO, ask(task, NODE_INFO).await?)?;
        if node.node_id.is_empty() {
            return Err(NODE_INFO.broken("its reply has no ID of the node"));
        }
        facts.node = NodeService {
            external_id: node.node_id.into(),
            max_volumes: csi::unsigned(node.max_volumes_per_node),
            topology: node.accessible_topology.unwrap_or_default().segments,
            capabilities: offered(NODE, OF_NODE).await?,
        };
    }
    Ok(Some(facts))
}
