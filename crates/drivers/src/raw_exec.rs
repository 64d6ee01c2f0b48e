//! The `raw_exec` driver: a process on the host, with limits but no isolation.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::future::BoxFuture;
use serde_json::Value;

use crate::keys::Keys;
use crate::supervisor::wire::Launch;
use crate::{
    CgroupVersion, DeniedIds, Driver, DriverStatus, Found, Handle, Isolation, RunId, StartError,
    Supervisors, TaskSpec,
};

const NAME: &str = "raw_exec";
const CGROUP_ROOT: &str = "/sys/fs/cgroup";

/// The `config` of `plugin "raw_exec"`.
#[derive(Clone, Debug, Default)]
pub struct RawExecOptions {
    pub enabled: bool,
    pub no_cgroups: bool,
    pub denied_ids: DeniedIds,
    /// Names of variables, in which `*` matches anything.
    pub denied_envvars: Vec<String>,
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
        let mut keys = Keys::new(NAME, task.config.clone());
        let (command, args) = (keys.text("command")?, keys.list("args")?);
        let work_dir = keys.absolute_path("work_dir")?;
        let oom_score_adj = match keys.text("oom_score_adj")?.map(|text| text.parse()) {
            None => 0,
            Some(Ok(score @ 0..=1000)) => score,
            Some(_) => return Err(keys.refuse("oom_score_adj", "must be from 0 to 1000")),
        };
        let denied = [keys.list("denied_envvars")?, self.options.denied_envvars.clone()].concat();
        let foreign_cgroups = self.foreign_cgroups(&mut keys)?;
        keys.finish()?;
        let command = command.ok_or_else(|| keys.refuse("command", "is required"))?;
        if !task.mounts.is_empty() {
            let why = "raw_exec cannot mount volumes; use the exec driver, or the host's path";
            return Err(StartError::Config(why.to_owned()));
        }
        self.options.denied_ids.check(task.user.as_ref())?;

        let mut launch = self.supervisors.plain_launch(task, [vec![command], args].concat());
        launch.env.retain(|name, _| !denied.iter().any(|pattern| matches(pattern, name)));
        if self.options.no_cgroups || !foreign_cgroups.is_empty() {
            launch.cgroup = None;
        }
        let work_dir = work_dir.unwrap_or(launch.work_dir);
        Ok(Launch { work_dir, oom_score_adj, foreign_cgroups, ..launch })
    }

    /// The cgroups that the job names for this node's version, in place of the task's own.
    fn foreign_cgroups(&self, keys: &mut Keys) -> Result<Vec<PathBuf>, StartError> {
        const V1_KEY: &str = "cgroup_v1_override";
        let root = Path::new(CGROUP_ROOT);
        let v2 = keys.text("cgroup_v2_override")?.map(|path| root.join(path));
        // A block arrives as a list of one map.
        let maps = match keys.take(V1_KEY) {
            Some(Value::Array(blocks)) => blocks,
            other => Vec::from_iter(other),
        };
        let mut v1 = Vec::new();
        for map in maps {
            let paths: std::collections::BTreeMap<String, String> = serde_json::from_value(map)
                .map_err(|_| keys.refuse(V1_KEY, "must map controllers to paths"))?;
            v1.extend(paths.iter().map(|(controller, path)| root.join(controller).join(path)));
        }
        Ok(match self.supervisors.cgroups().map(crate::Cgroups::version) {
            Some(CgroupVersion::V1) => v1,
            Some(CgroupVersion::V2) | None => Vec::from_iter(v2),
        })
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
