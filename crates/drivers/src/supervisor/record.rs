//! What a supervisor writes down about its run: one JSON value a line, only ever appended.
//!
//! Promise: the record names the cgroup before it exists, and holds the end before anyone hears
//! of it. A last line that a power cut tore is left out.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::wire::{self, VERSION};
use crate::Exit;
use crate::cgroups::TaskCgroup;
use crate::process::ProcessId;

/// Each line sets some of the fields. The first has the format.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Record {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub format: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub supervisor: Option<ProcessId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cgroup: Option<TaskCgroup>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launch_error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<ProcessId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<SystemTime>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit: Option<Exit>,
}

impl Record {
    pub(super) fn append_to(&self, mut file: &File) -> io::Result<()> {
        file.write_all(&wire::line(self)?)
    }

    /// A missing file reads as an empty record.
    pub(crate) fn read(path: &Path) -> io::Result<Self> {
        let bytes = match std::fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            other => other?,
        };
        let mut fields = serde_json::Map::new();
        let lines = serde_json::Deserializer::from_slice(&bytes).into_iter();
        for line in lines.map_while(Result::<serde_json::Map<_, _>, _>::ok) {
            fields.extend(line);
        }
        match fields.get("format").and_then(serde_json::Value::as_u64) {
            Some(format) if format > VERSION.into() => Err(io::Error::other(format!(
                "{} has format {format}, and this waggon reads up to {VERSION}",
                path.display()
            ))),
            _ => Ok(serde_json::from_value(fields.into())?),
        }
    }
}
