//! Reads the `config` of the `plugin` blocks for the drivers that are built in.

use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::Value;
use waggon_client::{ContainerOptions, DeniedIds, ExecOptions, Flavor, RawExecOptions};
use waggon_model::job::suggestion;
use waggon_model::schema::FreeForm;
use waggon_spec::agent::AgentConfig;

use super::Settings;

/// One plugin's keys. Each is taken once, and any that is left is a mistake.
struct Keys {
    left: FreeForm,
    known: Vec<&'static str>,
}

impl Keys {
    /// HCL1 writes `true` and `"true"`, or `5` and `"5"`, for the same value.
    fn parse<T: FromStr<Err: ToString>>(&mut self, key: &'static str) -> Result<Option<T>, String> {
        let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let value = self.take::<Value>(key)?.map(text);
        value
            .map(|it| it.parse().map_err(|why: T::Err| format!("{key}: {}", why.to_string())))
            .transpose()
    }

    fn take<T: DeserializeOwned>(&mut self, key: &'static str) -> Result<Option<T>, String> {
        self.known.push(key);
        self.left
            .remove(key)
            .map(|it| T::deserialize(it).map_err(|why| format!("{key}: {why}")))
            .transpose()
    }

    fn denied_ids(&mut self) -> Result<DeniedIds, String> {
        let mut ids = |key| {
            let text: String = self.parse(key)?.unwrap_or_default();
            ranges(&text).map_err(|why| format!("{key}: {why}"))
        };
        Ok(DeniedIds { uids: ids("denied_host_uids")?, gids: ids("denied_host_gids")? })
    }
}

/// A list such as `0-3,8`.
pub(super) fn ranges<T: FromStr + Ord>(text: &str) -> Result<Vec<RangeInclusive<T>>, String> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let ends = first.trim().parse().ok().zip(last.trim().parse().ok());
        let range = ends.map(|(first, last)| first..=last).filter(|range| !range.is_empty());
        range.ok_or_else(|| format!("{part:?} is neither a number nor a rising range such as 0-3"))
    };
    text.split(',').map(str::trim).filter(|part| !part.is_empty()).map(range).collect()
}

fn read<T>(
    settings: &Settings,
    name: &str,
    options: impl FnOnce(&mut Keys) -> Result<T, String>,
) -> Result<T> {
    let left = settings.config.plugins.get(name).map(|plugin| plugin.config.clone());
    let mut keys = Keys { left: left.unwrap_or_default(), known: Vec::new() };
    let options = options(&mut keys).and_then(|options| match keys.left.keys().next() {
        Some(key) => Err(format!("unknown key {key:?}{}", suggestion(key, keys.known))),
        None => Ok(options),
    });
    settings.at(&[AgentConfig::PLUGINS], options.map_err(|why| format!("{name:?}: {why}")))
}

pub(super) fn raw_exec(settings: &Settings) -> Result<RawExecOptions> {
    // From before there were plugin blocks.
    let is_on = |option: &str| {
        matches!(settings.config.client.options.get(option).map(String::as_str), Some("1" | "true"))
    };
    read(settings, "raw_exec", |keys| {
        Ok(RawExecOptions {
            enabled: keys.parse("enabled")?.unwrap_or(is_on("driver.raw_exec.enable")),
            no_cgroups: keys.parse("no_cgroups")?.unwrap_or(is_on("driver.raw_exec.no_cgroups")),
            denied_ids: keys.denied_ids()?,
            denied_envvars: keys.take("denied_envvars")?.unwrap_or_default(),
        })
    })
}

/// For `exec` and `java`.
pub(super) fn isolated(settings: &Settings, name: &str) -> Result<ExecOptions> {
    let defaults = ExecOptions::default();
    read(settings, name, |keys| {
        if keys.parse("no_pivot_root")? == Some(true) {
            return Err(
                "no_pivot_root is refused: a task's root is always made by pivot_root".into()
            );
        }
        Ok(ExecOptions {
            default_pid_mode: keys.parse("default_pid_mode")?.unwrap_or(defaults.default_pid_mode),
            default_ipc_mode: keys.parse("default_ipc_mode")?.unwrap_or(defaults.default_ipc_mode),
            allow_caps: keys.take("allow_caps")?.unwrap_or(defaults.allow_caps),
            denied_ids: keys.denied_ids()?,
        })
    })
}

/// `names` are those that the plugin's block may have.
pub(super) fn containers(
    settings: &Settings,
    flavor: Flavor,
    names: &[&str],
) -> Result<ContainerOptions> {
    let block = names.iter().find_map(|name| settings.config.plugins.get(*name));
    let older = &settings.config.client.options;
    let options = ContainerOptions::read(flavor, block.map(|block| &block.config), older);
    settings.at(&[AgentConfig::PLUGINS], options)
}
