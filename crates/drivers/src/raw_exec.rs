//! The `raw_exec` driver: a process on the host, with limits but no isolation.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::future::BoxFuture;

use crate::denied_ids::DeniedIds;
use crate::registry::{ConfiguredDriver, DriverDefinition, PluginConfig};
use crate::supervisor::wire::Launch;
use crate::wildcard::matches;
use crate::{
    CgroupVersion, Driver, DriverStatus, Found, Handle, Isolation, KeyError, Keys, RunId,
    StartError, Supervisors, TaskSpec, cgroups,
};

const NAME: &str = "raw_exec";

/// The `config` of `plugin "raw_exec"`.
#[derive(Clone, Debug)]
struct RawExecOptions {
    enabled: bool,
    no_cgroups: bool,
    denied_ids: DeniedIds,
    /// Names of variables, in which `*` matches anything.
    denied_envvars: Vec<String>,
}

/// A task's `config`, read without regard to any node.
struct TaskConfig {
    argv: Vec<String>,
    work_dir: Option<PathBuf>,
    oom_score_adj: u16,
    denied_envvars: Vec<String>,
    /// The cgroups that the job names in place of the task's own, for each version.
    v1_cgroups: Vec<PathBuf>,
    v2_cgroup: Option<PathBuf>,
}

impl TaskConfig {
    fn read(keys: &mut Keys) -> Result<Self, KeyError> {
        let (command, args) = (keys.required("command"), keys.list("args")?);
        let work_dir = keys.absolute_path("work_dir")?;
        let oom_score_adj = match keys.text("oom_score_adj")?.map(|text| text.parse()) {
            None => 0,
            Some(Ok(score @ 0..=1000)) => score,
            Some(_) => return Err(keys.refuse("oom_score_adj", "must be from 0 to 1000")),
        };
        let (denied_envvars, root) = (keys.list("denied_envvars")?, Path::new(cgroups::ROOT));
        let v2_cgroup = keys.text("cgroup_v2_override")?.map(|path| root.join(path));
        let v1 = keys.map("cgroup_v1_override")?.into_iter();
        let v1_cgroups = v1.map(|(controller, path)| root.join(controller).join(path)).collect();
        keys.finish()?;
        let argv = [vec![command?], args].concat();
        Ok(Self { argv, work_dir, oom_score_adj, denied_envvars, v1_cgroups, v2_cgroup })
    }
}

pub(crate) struct Definition;

impl DriverDefinition for Definition {
    fn name(&self) -> &str {
        NAME
    }

    fn dev_mode_flags(&self) -> Vec<&str> {
        vec!["enabled"]
    }

    fn check_task(&self, keys: &mut Keys) -> Result<(), KeyError> {
        TaskConfig::read(keys).map(drop)
    }

    fn configure(&self, plugin: &PluginConfig<'_>) -> Result<ConfiguredDriver, KeyError> {
        // Nomad reads two of the keys from `client.options` as well.
        let is_on = |option: &str| {
            matches!(plugin.client_options.get(option).map(String::as_str), Some("1" | "true"))
        };
        let mut keys = plugin.keys(NAME);
        let options = RawExecOptions {
            enabled: keys.flag("enabled")?.unwrap_or(is_on("driver.raw_exec.enable")),
            no_cgroups: keys.flag("no_cgroups")?.unwrap_or(is_on("driver.raw_exec.no_cgroups")),
            denied_ids: DeniedIds::read(&mut keys)?,
            denied_envvars: keys.list("denied_envvars")?,
        };
        keys.finish()?;
        Ok(ConfiguredDriver::new(move |node| RawExec {
            options: options.clone(),
            supervisors: node.supervisors.clone(),
        }))
    }
}

struct RawExec {
    options: RawExecOptions,
    supervisors: Arc<Supervisors>,
}

impl RawExec {
    fn plan(&self, task: &TaskSpec) -> Result<Launch, StartError> {
        let config = TaskConfig::read(&mut Keys::new(NAME, task.config.clone()))?;
        let denied = [config.denied_envvars, self.options.denied_envvars.clone()].concat();
        let foreign_cgroups = match self.supervisors.cgroups().map(crate::Cgroups::version) {
            Some(CgroupVersion::V1) => config.v1_cgroups,
            Some(CgroupVersion::V2) | None => Vec::from_iter(config.v2_cgroup),
        };
        if !task.mounts.is_empty() || !task.block_devices.is_empty() {
            let why = "raw_exec cannot mount volumes; use the exec driver, or the host's path";
            return Err(StartError::Config(why.to_owned()));
        }
        self.options.denied_ids.check(task.user.as_ref())?;

        let mut launch = self.supervisors.plain_launch(task, config.argv);
        launch.env.retain(|name, _| !denied.iter().any(|pattern| matches(pattern, name)));
        if self.options.no_cgroups || !foreign_cgroups.is_empty() {
            launch.cgroup = None;
        }
        let work_dir = config.work_dir.unwrap_or(launch.work_dir);
        Ok(Launch { work_dir, oom_score_adj: config.oom_score_adj, foreign_cgroups, ..launch })
    }
}

impl Driver for RawExec {
    fn name(&self) -> &str {
        NAME
    }

    fn status(&self) -> BoxFuture<'_, DriverStatus> {
        Box::pin(std::future::ready(match self.options.enabled {
            true => DriverStatus::healthy(NAME),
            false => DriverStatus::absent("disabled"),
        }))
    }

    fn isolation(&self) -> Isolation {
        Isolation::None
    }

    fn default_user(&self) -> Option<&str> {
        None
    }

    fn start(&self, task: TaskSpec) -> BoxFuture<'_, Result<Arc<dyn Handle>, StartError>> {
        Box::pin(async move {
            if !self.options.enabled {
                return Err(StartError::Config("raw_exec is not enabled on this node".to_owned()));
            }
            self.supervisors.launch(&task, self.plan(&task)?).await
        })
    }

    fn recover<'a>(&'a self, run: &'a RunId) -> BoxFuture<'a, io::Result<Found>> {
        Box::pin(self.supervisors.recover(run))
    }

    fn kill<'a>(&'a self, run: &'a RunId) -> BoxFuture<'a, ()> {
        Box::pin(self.supervisors.kill(run))
    }

    fn forget(&self, run: &RunId) {
        self.supervisors.forget(run);
    }
}
