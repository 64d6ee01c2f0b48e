//! The `raw_exec` driver: a process on the host, with limits but no isolation.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::future::BoxFuture;

use crate::keys::Keys;
use crate::supervisor::wire::Launch;
use crate::{
    CgroupVersion, DeniedIds, Driver, DriverStatus, Found, Handle, Isolation, RunId, StartError,
    Supervisors, TaskSpec, cgroups,
};

pub(crate) const NAME: &str = "raw_exec";

/// The `config` of `plugin "raw_exec"`.
#[derive(Clone, Debug, Default)]
pub struct RawExecOptions {
    pub enabled: bool,
    pub no_cgroups: bool,
    pub denied_ids: DeniedIds,
    /// Names of variables, in which `*` matches anything.
    pub denied_envvars: Vec<String>,
}

/// A task's `config`, read without regard to any node.
pub(crate) struct TaskConfig {
    argv: Vec<String>,
    work_dir: Option<PathBuf>,
    oom_score_adj: u16,
    denied_envvars: Vec<String>,
    /// The cgroups that the job names in place of the task's own, for each version.
    v1_cgroups: Vec<PathBuf>,
    v2_cgroup: Option<PathBuf>,
}

impl TaskConfig {
    pub(crate) fn read(keys: &mut Keys) -> Result<Self, StartError> {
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

pub struct RawExec {
    pub options: RawExecOptions,
    pub supervisors: Arc<Supervisors>,
}

impl RawExec {
    /// For the agent's own programs, which may listen on ports below 1024 as any user.
    pub async fn start_listener(&self, task: TaskSpec) -> Result<Arc<dyn Handle>, StartError> {
        self.supervisors.launch(&task, Launch { binds_low_ports: true, ..self.plan(&task)? }).await
    }

    fn plan(&self, task: &TaskSpec) -> Result<Launch, StartError> {
        let config = TaskConfig::read(&mut Keys::new(NAME, task.config.clone()))?;
        let denied = [config.denied_envvars, self.options.denied_envvars.clone()].concat();
        let foreign_cgroups = match self.supervisors.cgroups().map(crate::Cgroups::version) {
            Some(CgroupVersion::V1) => config.v1_cgroups,
            Some(CgroupVersion::V2) | None => Vec::from_iter(config.v2_cgroup),
        };
        if !task.mounts.is_empty() {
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

pub(crate) fn matches(pattern: &str, name: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name.strip_prefix(first).and_then(|name| name.strip_suffix(last));
    let skip_past = |text, part| Some(str::split_once(text, part)?.1);
    between.and_then(|text| middle.split('*').try_fold(text, skip_past)).is_some()
}

impl Driver for RawExec {
    fn name(&self) -> &'static str {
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

    fn default_user(&self) -> Option<&'static str> {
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

#[cfg(test)]
mod tests {
    #[test]
    fn a_star_matches_anything() {
        for pattern in ["AWS_SECRET_KEY", "AWS_*", "*_KEY", "A*SECRET*Y", "*"] {
            assert!(super::matches(pattern, "AWS_SECRET_KEY"), "{pattern}");
        }
        for pattern in ["AWS", "*_ID", "A*PUBLIC*Y", "AWS_SECRET*SECRET_KEY"] {
            assert!(!super::matches(pattern, "AWS_SECRET_KEY"), "{pattern}");
        }
    }
}
