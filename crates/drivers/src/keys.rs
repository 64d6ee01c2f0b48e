//! Reads a task's or a plugin's `config` block, key by key.
//!
//! Promise: a key that no driver asked for is refused by name. Numbers and booleans pass for
//! strings, and strings for them, as HCL converts them.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use serde_json::Value;

use crate::StartError;

/// More keys than these are not read in an error, which then names only the likeliest.
const MOST_LISTED: usize = 12;

pub(crate) struct Keys {
    driver: &'static str,
    /// The blocks that these keys are in, each with a dot after it.
    path: String,
    unread: BTreeMap<String, Value>,
    known: Vec<&'static str>,
    /// References are still in the text, so what a string with one will say is not known.
    is_unresolved: bool,
}

impl Keys {
    pub(crate) fn new(driver: &'static str, config: BTreeMap<String, Value>) -> Self {
        Self {
            driver,
            path: String::new(),
            unread: config,
            known: Vec::new(),
            is_unresolved: false,
        }
    }

    /// For a job as it is written. A string with a reference reads as if it were left out.
    pub(crate) fn unresolved(driver: &'static str, config: BTreeMap<String, Value>) -> Self {
        Self { is_unresolved: true, ..Self::new(driver, config) }
    }

    fn is_known(&self, text: &str) -> bool {
        !(self.is_unresolved && text.contains("${"))
    }

    pub(crate) fn refuse(&self, key: &str, why: impl std::fmt::Display) -> StartError {
        StartError::Config(format!("`{}{key}` in the {} config {why}", self.path, self.driver))
    }

    pub(crate) fn take(&mut self, key: &'static str) -> Option<Value> {
        self.known.push(key);
        self.unread.remove(key).filter(|value| !value.is_null())
    }

    /// An empty string counts as unset.
    pub(crate) fn text(&mut self, key: &'static str) -> Result<Option<String>, StartError> {
        let Some(value) = self.take(key) else { return Ok(None) };
        let text = as_text(value).ok_or_else(|| self.refuse(key, "must be a string"))?;
        Ok(Some(text).filter(|text| !text.is_empty() && self.is_known(text)))
    }

    /// Look at the result after [`Self::finish`] to have a misspelt key named as such.
    pub(crate) fn required(&mut self, key: &'static str) -> Result<String, StartError> {
        let is_set = self.has(key);
        let text = self.text(key)?.or(is_set.then(String::new));
        text.ok_or_else(|| self.refuse(key, "is required"))
    }

    pub(crate) fn list(&mut self, key: &'static str) -> Result<Vec<String>, StartError> {
        let items = match self.take(key) {
            None => Some(Vec::new()),
            Some(Value::Array(items)) => items.into_iter().map(as_text).collect(),
            Some(_) => None,
        };
        let items = items.ok_or_else(|| self.refuse(key, "must be a list of strings"))?;
        Ok(items.into_iter().filter(|item| self.is_known(item)).collect())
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

    pub(crate) fn peek(&self, key: &str) -> Option<&Value> {
        self.unread.get(key)
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        self.peek(key).is_some_and(|value| !value.is_null() && value != "")
    }

    /// One of the words that `T` knows, or anything else that it parses.
    pub(crate) fn word<T: FromStr>(
        &mut self,
        key: &'static str,
        expected: &str,
    ) -> Result<Option<T>, StartError> {
        let parsed = self.text(key)?.map(|text| text.trim().parse());
        parsed.transpose().map_err(|_| self.refuse(key, format!("must be {expected}")))
    }

    pub(crate) fn number<T: FromStr>(
        &mut self,
        key: &'static str,
    ) -> Result<Option<T>, StartError> {
        self.word(key, "a whole number in its range")
    }

    pub(crate) fn duration(&mut self, key: &'static str) -> Result<Option<Duration>, StartError> {
        let time = self.word::<waggon_model::Duration>(key, "a duration such as \"5m\"")?;
        Ok(time.map(waggon_model::Duration::to_std))
    }

    pub(crate) fn flag(&mut self, key: &'static str) -> Result<Option<bool>, StartError> {
        match self.text(key)?.map(|text| text.to_lowercase()).as_deref() {
            None => Ok(None),
            Some("true" | "1") => Ok(Some(true)),
            Some("false" | "0") => Ok(Some(false)),
            Some(_) => Err(self.refuse(key, "must be true or false")),
        }
    }

    pub(crate) fn is_on(&mut self, key: &'static str) -> Result<bool, StartError> {
        Ok(self.flag(key)? == Some(true))
    }

    /// A block arrives as a map, or as a list of maps if it may repeat.
    pub(crate) fn blocks(&mut self, key: &'static str) -> Result<Vec<Self>, StartError> {
        let (mut left, mut blocks) = (Vec::from_iter(self.take(key)), Vec::new());
        while let Some(value) = left.pop() {
            match value {
                Value::Array(items) => left.extend(items.into_iter().rev()),
                Value::Object(map) => blocks.push(Self {
                    path: format!("{}{key}.", self.path),
                    is_unresolved: self.is_unresolved,
                    ..Self::new(self.driver, map.into_iter().collect())
                }),
                _ => return Err(self.refuse(key, "must be a block")),
            }
        }
        Ok(blocks)
    }

    pub(crate) fn each<T>(
        &mut self,
        key: &'static str,
        read: fn(&mut Self) -> Result<T, StartError>,
    ) -> Result<Vec<T>, StartError> {
        let whole = |mut block| read(&mut block).and_then(|value| block.finish().map(|()| value));
        self.blocks(key)?.into_iter().map(whole).collect()
    }

    fn merged(&mut self, key: &'static str) -> Result<Option<Self>, StartError> {
        Ok(self.blocks(key)?.into_iter().reduce(|mut all, next| {
            all.unread.extend(next.unread);
            all
        }))
    }

    /// Reads a block whose repeats add to it.
    pub(crate) fn within<T>(
        &mut self,
        key: &'static str,
        read: impl FnOnce(&mut Self) -> Result<T, StartError>,
    ) -> Result<Option<T>, StartError> {
        let Some(mut block) = self.merged(key)? else { return Ok(None) };
        read(&mut block).and_then(|value| block.finish().map(|()| Some(value)))
    }

    pub(crate) fn map(&mut self, key: &'static str) -> Result<HashMap<String, String>, StartError> {
        let entries = self.merged(key)?.into_iter().flat_map(|block| block.unread);
        let texts: Option<HashMap<_, _>> =
            entries.map(|(name, value)| Some((name, as_text(value)?))).collect();
        let texts =
            texts.ok_or_else(|| self.refuse(key, "must map names to strings or numbers"))?;
        Ok(texts.into_iter().filter(|(_, text)| self.is_known(text)).collect())
    }

    pub(crate) fn finish(&self) -> Result<(), StartError> {
        let Some(key) = self.unread.keys().find(|key| self.is_known(key)) else { return Ok(()) };
        let help = match self.known.len() {
            ..=MOST_LISTED => format!("; the keys are {}", self.known.join(", ")),
            _ => waggon_model::job::suggestion(key, self.known.clone()),
        };
        Err(self.refuse(key, format!("is unknown{help}")))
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

/// Whether a container's `config` names search domains of its own.
pub fn names_search_domains(config: &serde_json::Map<String, Value>) -> bool {
    config.get("dns_search_domains").and_then(Value::as_array).is_some_and(|it| !it.is_empty())
}

fn as_text(value: Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        Value::Null | Value::Array(_) | Value::Object(_) => None,
    }
}
