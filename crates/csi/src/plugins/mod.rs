//! The plugins that run on this node, and the way to call one.
//!
//! Promise: the node's description lists each plugin from its task's start to its allocation's end.
//! A volume has one call in flight at a plugin, and a call whose caller has gone runs to its end.

mod health;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use smol_str::SmolStr;
use tokio::sync::watch;
use waggon_model::job::CsiPluginType;
use waggon_model::storage::{
    CSI_ATTRIBUTE, ControllerService, NodeService, PluginInstance, VolumeSecrets,
};
use waggon_model::{AllocId, TaskName};
use waggon_node::{Background, NodeDescription};

pub use self::health::{Health, HealthWatch};
use crate::error::CsiError;
use crate::grpc::{self, Method};
use crate::locks::Locks;
use crate::messages::CSI_VERSION;

/// A task with a `csi_plugin` block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PluginTask {
    pub id: SmolStr,
    pub kind: CsiPluginType,
    pub alloc: AllocId,
    pub task: TaskName,
    /// The host's path of the directory of its socket.
    pub socket_dir: PathBuf,
    /// The path at which the task sees its [`Layout::plugin_dir`](crate::Layout::plugin_dir).
    pub dir_in_task: PathBuf,
}

/// What a plugin has said of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Facts {
    provider: SmolStr,
    version: SmolStr,
    capabilities: BTreeSet<SmolStr>,
    pub node: NodeService,
    pub controller: ControllerService,
}

impl Facts {
    pub(crate) fn has_topology(&self) -> bool {
        self.capabilities.contains("VOLUME_ACCESSIBILITY_CONSTRAINTS")
    }

    fn has_controller(&self) -> bool {
        self.capabilities.contains("CONTROLLER_SERVICE")
    }
}

/// A plugin's task as it was at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plugin {
    pub task: PluginTask,
    /// Why it is not healthy, if it is not.
    trouble: Option<SmolStr>,
    pub(crate) facts: Facts,
}

/// One of the two services that a plugin may serve. A monolith serves both.
#[derive(Clone, Copy)]
pub(crate) enum Service {
    Node,
    Controller,
}

impl Service {
    fn is_served_by(self, kind: CsiPluginType) -> bool {
        match self {
            Self::Node => kind != CsiPluginType::Controller,
            Self::Controller => kind != CsiPluginType::Node,
        }
    }
}

/// All plugins of the node.
pub struct Plugins {
    /// The one that started last comes last.
    all: watch::Sender<Vec<Arc<Plugin>>>,
    description: NodeDescription,
    calls: Locks,
    pub(crate) background: Background,
}

impl Plugins {
    /// Starts with none, and marks the node as one that can run them.
    pub fn new(description: NodeDescription, background: Background) -> Self {
        description.change(|info| {
            info.attributes.insert(CSI_ATTRIBUTE.into(), CSI_VERSION.into());
        });
        Self { all: watch::Sender::default(), description, calls: Locks::default(), background }
    }

    /// Lists a task that is about to start, or has been taken back.
    pub fn add(&self, task: PluginTask) {
        self.change(|all| {
            let earlier = all.extract_if(.., |it| it.is(task.alloc, &task.task)).next();
            let earlier = earlier.filter(|earlier| earlier.task == task);
            let facts = earlier.map(|earlier| earlier.facts.clone()).unwrap_or_default();
            all.push(Arc::new(Plugin { task, trouble: Some("it is starting".into()), facts }));
        });
    }

    /// Returns the plugin that a task serves.
    pub fn of_task(&self, alloc: AllocId, task: &TaskName) -> Option<Arc<Plugin>> {
        self.all.borrow().iter().find(|plugin| plugin.is(alloc, task)).cloned()
    }

    /// Forgets the plugins of an allocation that has ended.
    pub fn remove(&self, alloc: AllocId) {
        self.change(|all| all.retain(|plugin| plugin.task.alloc != alloc));
    }

    /// Resolves at the first change after this call, even if it is awaited later.
    pub(crate) fn next_change(&self) -> impl Future<Output = ()> + use<> {
        let mut changes = self.all.subscribe();
        async move { drop(changes.changed().await) }
    }

    pub(crate) fn healthy(&self, id: &str, service: Service) -> Result<Arc<Plugin>, CsiError> {
        let plugin = serving(&self.all.borrow(), service).remove(id);
        let plugin = plugin.ok_or_else(|| CsiError::Absent(id.into()))?;
        match plugin.trouble.clone() {
            Some(why) => Err(CsiError::Unhealthy { plugin: id.into(), why }),
            None => Ok(plugin),
        }
    }

    /// Makes a call about `subject`, once no other call about it is in flight. `hidden` is kept out of
    /// the error.
    pub(crate) async fn call(
        &self,
        plugin: &Plugin,
        subject: &str,
        method: Method,
        request: Vec<u8>,
        hidden: &VolumeSecrets,
    ) -> Result<Bytes, CsiError> {
        // The key holds for every task of the plugin, since two overlap in an update.
        let held = self.calls.lock(format!("{:?} {subject}", plugin.task.id)).await;
        let socket = plugin.task.socket();
        let call = async move { grpc::call(&socket, method, request.into()).await };
        held.finish(&self.background, call.boxed()).await.map_err(|error| error.without(hidden))
    }

    fn edit(&self, task: &PluginTask, edit: impl FnOnce(&mut Plugin)) {
        self.change(|all| {
            let plugin = all.iter_mut().find(|plugin| plugin.task == *task);
            plugin.map(Arc::make_mut).map(edit);
        });
    }

    fn change(&self, change: impl FnOnce(&mut Vec<Arc<Plugin>>)) {
        self.all.send_if_modified(|all| {
            let before = all.clone();
            change(all);
            if *all != before {
                self.describe(all);
            }
            *all != before
        });
    }

    fn describe(&self, all: &[Arc<Plugin>]) {
        let nodes = serving(all, Service::Node).into_iter();
        let nodes = nodes.map(|(id, plugin)| (id, plugin.instance(plugin.facts.node.clone())));
        let controllers = serving(all, Service::Controller).into_iter();
        let controllers =
            controllers.map(|(id, it)| (id, it.instance(it.facts.controller.clone())));
        self.description.change(|info| {
            (info.storage.nodes, info.storage.controllers) =
                (nodes.collect(), controllers.collect());
        });
    }
}

/// Picks one task for each ID: the newest that is healthy, or else the newest.
fn serving(all: &[Arc<Plugin>], service: Service) -> BTreeMap<SmolStr, Arc<Plugin>> {
    let mut chosen = BTreeMap::new();
    for plugin in all.iter().filter(|plugin| service.is_served_by(plugin.task.kind)) {
        let best = chosen.entry(plugin.task.id.clone()).or_insert_with(|| plugin.clone());
        if plugin.trouble.is_none() || best.trouble.is_some() {
            *best = plugin.clone();
        }
    }
    chosen
}

impl PluginTask {
    /// Returns the host's path of its socket.
    pub fn socket(&self) -> PathBuf {
        self.socket_dir.join(crate::layout::SOCKET)
    }
}

impl Plugin {
    fn is(&self, alloc: AllocId, task: &TaskName) -> bool {
        (self.task.alloc, &self.task.task) == (alloc, task)
    }

    fn instance<S>(&self, service: S) -> PluginInstance<S> {
        PluginInstance {
            alloc: self.task.alloc,
            task: self.task.task.clone(),
            healthy: self.trouble.is_none(),
            health_description: self.trouble.clone().unwrap_or("healthy".into()),
            provider: self.facts.provider.clone(),
            version: self.facts.version.clone(),
            needs_controller: self.facts.has_controller(),
            has_topology: self.facts.has_topology(),
            service,
        }
    }
}
