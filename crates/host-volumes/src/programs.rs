//! The operator's own plugins: programs in one directory, each known by its file's name.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::future::join_all;
use serde::Deserialize;
use smol_str::SmolStr;
use tokio::process::Command;
use waggon_model::NodeInfo;
use waggon_model::storage::{MKDIR_PLUGIN, StepError, is_plugin_name};
use waggon_protocol::Error;
use waggon_protocol::storage_link::MadeHostVolume;
use waggon_support::program::{self, ProgramError};

use crate::records::{Record, unless_absent};

/// These are Nomad's limits, for which plugins are written.
const FINGERPRINT_TIME: Duration = Duration::from_secs(5);
const OPERATION_TIME: Duration = Duration::from_secs(60);
const LONGEST_VERSION: usize = 100;

/// All that a plugin may print.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Printed {
    version: SmolStr,
    path: String,
    bytes: u64,
    error: String,
}

impl Printed {
    pub(crate) fn decode(text: &str) -> Option<Self> {
        waggon_codec::from_json(text.trim().as_bytes()).ok()
    }
}

pub(crate) struct Programs {
    pub(crate) dir: PathBuf,
    pub(crate) volumes_dir: PathBuf,
}

impl Programs {
    /// Gives the version of each plugin that answers.
    pub(crate) async fn fingerprint(&self) -> BTreeMap<SmolStr, SmolStr> {
        let entries = unless_absent(fs::read_dir(&self.dir)).unwrap_or_else(|error| {
            tracing::warn!(
                "cannot read the host volume plugins in {}: {error}",
                self.dir.display()
            );
            None
        });
        let is_program = |path: &PathBuf| {
            path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
        };
        let paths = entries.into_iter().flatten().flatten().map(|entry| entry.path());
        let ask = |path: PathBuf| async move {
            let found = self.version_of(&path).await;
            found.inspect_err(|why| tracing::warn!("{} is not used: {why}", path.display())).ok()
        };
        join_all(paths.filter(is_program).map(ask)).await.into_iter().flatten().collect()
    }

    async fn version_of(&self, path: &Path) -> Result<(SmolStr, SmolStr), Error> {
        let name = path.file_name().and_then(|name| name.to_str());
        let name = name.filter(|name| is_plugin_name(name) && *name != MKDIR_PLUGIN);
        let why = "a host volume plugin's name has letters, digits and -_., and is not mkdir";
        let name = name.ok_or_else(|| Error::invalid(why))?;
        match run(name, self.command(name, "fingerprint"), FINGERPRINT_TIME).await?.version {
            version if (1..=LONGEST_VERSION).contains(&version.len()) => Ok((name.into(), version)),
            _ => Err(Error::invalid(r#"its fingerprint is not like {"version": "1.0.0"}"#)),
        }
    }

    /// The agent's own environment may hold tokens, so a plugin gets only its `PATH`.
    fn command(&self, plugin: &str, operation: &str) -> Command {
        let mut command = Command::new(self.dir.join(plugin));
        command.arg(operation).env_clear().env("DHV_OPERATION", operation);
        command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command
    }

    fn command_for(&self, volume: &Record, node: &NodeInfo, operation: &str) -> Command {
        let mut command = self.command(&volume.spec.plugin, operation);
        command
            .env("DHV_VOLUMES_DIR", &self.volumes_dir)
            .env("DHV_PLUGIN_DIR", &self.dir)
            .env("DHV_NAMESPACE", volume.namespace.as_str())
            .env("DHV_VOLUME_NAME", &*volume.spec.name)
            .env("DHV_VOLUME_ID", volume.id.to_string())
            .env("DHV_NODE_ID", node.id.to_string())
            .env("DHV_NODE_POOL", &*node.pool)
            .env("DHV_PARAMETERS", serde_json::json!(volume.spec.parameters).to_string());
        command
    }

    pub(crate) async fn create(
        &self,
        volume: &Record,
        node: &NodeInfo,
    ) -> Result<MadeHostVolume, Error> {
        let (mut command, spec) = (self.command_for(volume, node, "create"), &volume.spec);
        command.env("DHV_CAPACITY_MIN_BYTES", spec.size.min.to_string());
        command.env("DHV_CAPACITY_MAX_BYTES", spec.size.max.to_string());
        let Printed { path, bytes, .. } = run(&spec.plugin, command, OPERATION_TIME).await?;
        if !path.starts_with('/') || !Path::new(&path).exists() {
            return Err(Error::invalid(format!(
                r#"plugin {:?} must print {{"path": "...", "bytes": 0}} with an absolute path that exists, and gave {:?}"#,
                spec.plugin,
                StepError::shorten(&path)
            )));
        }
        Ok(MadeHostVolume { path, bytes })
    }

    pub(crate) async fn delete(&self, volume: &Record, node: &NodeInfo) -> Result<(), Error> {
        let mut command = self.command_for(volume, node, "delete");
        command.env("DHV_CREATED_PATH", &volume.path);
        run(&volume.spec.plugin, command, OPERATION_TIME).await.map(drop)
    }
}

/// A plugin that was killed has not refused anything, so its operation is tried again.
async fn run(plugin: &str, command: Command, time_limit: Duration) -> Result<Printed, Error> {
    let failure = |why: &str| format!("plugin {plugin:?} failed: {}", StepError::shorten(why));
    let output = program::run(command, time_limit).await.map_err(|error| match error {
        ProgramError::TimedOut(_) => Error::interrupted(failure(&error.to_string())),
        _ => Error::invalid(failure(&error.to_string())),
    })?;
    let printed = Printed::decode(&output.stdout).unwrap_or_default();
    let status = output.status.to_string();
    let words = [&*printed.error, output.stderr.trim().lines().last().unwrap_or_default(), &status];
    let words = failure(words.into_iter().find(|words| !words.is_empty()).unwrap_or_default());
    match output.status.code() {
        Some(0) => Ok(printed),
        Some(_) => Err(Error::invalid(words)),
        None => Err(Error::interrupted(words)),
    }
}
