//! A task's `csi_plugin` block: its socket, the directory in which it mounts, and its health.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::StreamExt;
use waggon_allocdir::{blocking, remove_tree};
use waggon_csi::{Health, HealthWatch, Layout, PluginTask, Plugins, SOCKET};
use waggon_drivers::{Isolation, Mount, Propagation, TaskSpec};
use waggon_model::job::{CsiPlugin, CsiPluginType};
use waggon_task::{Failure, TaskContext, TaskEnv, events};

use super::{Preparation, ReleaseError, Run, Step, Update, Updates};
use crate::allocs::LocalAlloc;
use crate::lifecycle::task::{Event, Task};

pub(crate) struct CsiPluginStep {
    pub layout: Layout,
    pub plugins: Arc<Plugins>,
}

impl CsiPluginStep {
    fn describe(&self, context: &TaskContext, block: &CsiPlugin) -> PluginTask {
        let (alloc, task) = (context.assigned.alloc.id, context.task().name.clone());
        let own = rustix::process::geteuid().as_raw();
        let is_other_user = context.user.as_ref().is_some_and(|user| user.uid != own);
        let (socket_dir, dir_in_task) = match context.isolation {
            Isolation::None => (
                self.layout.host_socket_dir(alloc, &task, is_other_user),
                self.layout.plugin_dir(block.kind, &block.id),
            ),
            _ => (self.layout.socket_dir(alloc, &task), in_root(&block.stage_publish_base_dir)),
        };
        PluginTask {
            id: block.id.as_str().into(),
            kind: block.kind,
            alloc,
            task,
            socket_dir,
            dir_in_task,
        }
    }

    fn make_dirs(&self, context: &TaskContext, plugin: &PluginTask) -> io::Result<()> {
        let dir = &plugin.socket_dir;
        DirBuilder::new().recursive(true).mode(0o711).create(dir)?;
        if context.isolation == Isolation::None {
            let owner = context.user.as_ref().map(|user| user.uid);
            fs::set_permissions(dir, Permissions::from_mode(0o700))?;
            std::os::unix::fs::chown(dir, owner, None)?;
        } else {
            // An image has its own users. On the host, only the agent can come this far.
            fs::set_permissions(dir, Permissions::from_mode(0o777))?;
        }
        match plugin.kind {
            CsiPluginType::Controller => Ok(()),
            kind => self.layout.make_plugin_dir(kind, &plugin.id),
        }
    }

    fn listed(&self, task: &TaskContext) -> Option<PluginTask> {
        task.task().csi_plugin.as_ref()?;
        Some(self.plugins.of_task(task.assigned.alloc.id, &task.task().name)?.task.clone())
    }
}

fn block_of(task: &TaskContext) -> Option<CsiPlugin> {
    task.task().csi_plugin.as_ref().map(|block| task.env().resolved(block))
}

fn in_root(path: &str) -> PathBuf {
    Path::new("/").join(path)
}

impl Step for CsiPluginStep {
    const NAME: &'static str = "csi_plugin";

    fn build(&self, task: &TaskContext) -> Result<(), Failure> {
        let Some(block) = block_of(task) else { return Ok(()) };
        let plugin = self.describe(task, &block);
        let made = self.make_dirs(task, &plugin).map_err(|error| {
            let dir = plugin.socket_dir.display();
            Failure::transient(format!(
                "cannot make the plugin's directories, such as {dir}: {error}"
            ))
        });
        task.set_csi_socket(&match task.isolation {
            Isolation::None => plugin.socket(),
            _ => in_root(&block.mount_dir).join(SOCKET),
        });
        self.plugins.add(plugin);
        made
    }

    async fn prepare(&self, start: &mut Preparation) -> Result<(), Failure> {
        let task = &start.task;
        let Some((plugin, block)) = self.listed(task).zip(block_of(task)) else { return Ok(()) };
        // Not every plugin replaces the socket of its last run.
        let _ = fs::remove_file(plugin.socket());
        let written = Path::new(&block.stage_publish_base_dir);
        let is_usual = written == CsiPlugin::BASE_DIR || written == plugin.dir_in_task;
        if task.isolation == Isolation::None && !is_usual {
            task.note(events::setup(format_args!(
                "stage_publish_base_dir has no effect on a task that sees the host's files; the \
                 plugin is given paths below {}",
                plugin.dir_in_task.display()
            )));
        }
        Ok(())
    }

    async fn configure(
        &self,
        start: &Preparation,
        _: &TaskEnv,
        spec: &mut TaskSpec,
    ) -> Result<(), Failure> {
        let task = &start.task;
        let listed = self.listed(task).filter(|_| task.isolation != Isolation::None);
        let Some((plugin, block)) = listed.zip(block_of(task)) else { return Ok(()) };
        let mount = |host_path, task_path| Mount {
            host_path,
            task_path,
            read_only: false,
            propagation: Propagation::Private,
            selinux_label: None,
        };
        let socket_dir = mount(plugin.socket_dir, in_root(&block.mount_dir));
        let selinux_label = (task.isolation == Isolation::Image).then(|| "z".to_owned());
        spec.mounts.push(Mount { selinux_label, ..socket_dir });
        if plugin.kind != CsiPluginType::Controller {
            let dir = self.layout.plugin_dir(plugin.kind, &plugin.id);
            spec.plugin_dir = Some(mount(dir, plugin.dir_in_task));
        }
        Ok(())
    }

    fn watch(&self, run: &Run<'_>) -> Option<Updates> {
        let plugin = self.listed(run.task)?;
        let timeout = run.task.task().csi_plugin.as_ref()?.time_to_become_healthy();
        let was_healthy = run.is_recovered && has_been_healthy(run.history);
        let limit = Some(timeout.to_std()).filter(|_| !was_healthy);
        let id = plugin.id.clone();
        let watch = HealthWatch::new(self.plugins.clone(), plugin, limit);
        let changes =
            futures::stream::unfold(watch, async |mut watch| Some((watch.next().await, watch)));
        let mut is_known = was_healthy;
        let updates = changes.filter_map(move |health| {
            let event = match (health, std::mem::take(&mut is_known)) {
                (Health::Gained, true) => None,
                (Health::Gained, false) => Some(Event::Note(events::plugin_healthy(&id))),
                // A restart would end the mounts of a plugin that serves them itself.
                (Health::Lost(why), _) => Some(Event::Note(events::plugin_unhealthy(&why))),
                (Health::Overdue(why), _) => Some(Event::Unhealthy(format!(
                    "CSI plugin {id:?} is not healthy after its health_timeout of {timeout}: {why}"
                ))),
            };
            std::future::ready(event.map(Update::Event))
        });
        Some(updates.boxed())
    }

    async fn recover(&self, _: &LocalAlloc) {}

    async fn release(&self, alloc: &LocalAlloc) -> Result<(), ReleaseError> {
        if !alloc.has_csi_plugin() {
            return Ok(());
        }
        self.plugins.remove(alloc.id);
        let dirs = self.layout.socket_parents(alloc.id);
        let removed = blocking(move || dirs.iter().try_for_each(|dir| remove_tree(dir))).await;
        removed.map_err(|error| ReleaseError::new("remove its plugin's socket", error))
    }
}

/// Tells whether the plugin has answered in this run. Only the newest events are kept, and a run
/// whose start is not among them has outlasted its time.
fn has_been_healthy(task: &Task) -> bool {
    let (started, healthy) = (events::started().kind, events::plugin_healthy("").kind);
    let mut kinds = task.state.events.iter().rev().map(|event| &event.kind);
    kinds.find(|kind| **kind == started || **kind == healthy) != Some(&started)
}
