//! Reads a task's `config` block, key by key.
//!
//! Promise: a key that no driver asked for is refused by name. Numbers and booleans pass for
//! strings, and strings for them, as HCL converts them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::Value;

use crate::StartError;

pub(crate) struct Keys {
    driver: &'static str,
    unread: BTreeMap<String, Value>,
    known: Vec<&'static str>,
}

impl Keys {
    pub(crate) fn new(driver: &'static str, config: BTreeMap<String, Value>) -> Self {
        Self { driver, unread: config, known: Vec::new() }
    }

    pub(crate) fn refuse(&self, key: &str, why: impl std::fmt::Display) -> StartError {
        StartError::Config(format!("`{key}` in the {} config {why}", self.driver))
    }

    pub(crate) fn take(&mut self, key: &'static str) -> Option<Value> {
        self.known.push(key);
        self.unread.remove(key).filter(|value| !value.is_null())
    }

    /// An empty string counts as unset.
    pub(crate) fn text(&mut self, key: &'static str) -> Result<Option<String>, StartError> {
        let Some(value) = self.take(key) else { return Ok(None) };
        let text = as_text(value).ok_or_else(|| self.refuse(key, "must be a string"))?;
        Ok(Some(text).filter(|text| !text.is_empty()))
    }

    pub(crate) fn list(&mut self, key: &'static str) -> Result<Vec<String>, StartError> {
        let items = match self.take(key) {
            None => Some(Vec::new()),
            Some(Value::Array(items)) => items.into_iter().map(as_text).collect(),
            Some(_) => None,
        };
        items.ok_or_else(|| self.refuse(key, "must be a list of strings"))
    }

    pub(crate) fn absolute_path(
        &mut self,
        key: &'static str,
    ) -> Result<Option<PathBuf>, StartError> {
        match self.text(key)?.map(PathBuf::from) {
            Some(path) if path.is_relative() => Err(self.refuse(key, "must be an absolute path")),
            path => Ok(path),
        }
    }

    pub(crate) fn finish(&self) -> Result<(), StartError> {
        let Some(key) = self.unread.keys().next() else { return Ok(()) };
        Err(self.refuse(key, format!("is unknown; the keys are {}", self.known.join(", "))))
    }
}

/// The port that a container's `port_map` gives a label, as it is written.
pub fn mapped_port(config: &serde_json::Map<String, Value>, label: &str) -> Option<String> {
    let port = match config.get("port_map")? {
        Value::Array(blocks) => blocks.iter().rev().find_map(|block| block.get(label)),
        map => map.get(label),
    };
    as_text(port?.clone())
}

fn as_text(value: Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        Value::Null | Value::Array(_) | Value::Object(_) => None,
    }
}
