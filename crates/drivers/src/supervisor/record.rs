//! What a supervisor writes down about its run: one JSON value a line, only ever appended.
//!
//! Promise: the record names the cgroup before it exists, and holds the end before anyone hears
//! of it. Each line has its own checksum, so a damaged one spoils no other.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use waggon_record::Flaw;

use super::wire::VERSION;
use crate::Exit;
use crate::cgroups::TaskCgroup;
use crate::process::ProcessId;
use crate::shutdown::Shutdown;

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
    /// The host was shutting down before the exit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shutdown: Option<Shutdown>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<ContainerEnd>,
    /// Why a line was left out. One that a power cut tore is left out with no word.
    #[serde(skip)]
    pub flaw: Option<Flaw>,
}

/// What a container's supervisor learned when the stream of its output ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ContainerEnd {
    Exited {
        code: i32,
    },
    /// The engine was stopping, or had gone.
    EngineLeft,
}

impl Record {
    pub(crate) fn append_to(&self, mut file: &File) -> io::Result<()> {
        file.write_all(&waggon_record::encode(self)?)
    }

    /// A missing file reads as an empty record, and so does one of a newer format, but for `flaw`.
    pub(crate) fn read(path: &Path) -> io::Result<Self> {
        match std::fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            bytes => Ok(Self::decode(&bytes?)),
        }
    }

    fn decode(bytes: &[u8]) -> Self {
        let mut record = Self::default();
        for line in bytes.split(|&byte| byte == b'\n') {
            match waggon_record::decode(line, VERSION) {
                _ if record.exit.is_some() => break,
                Ok(next) => record = record.followed_by(next),
                Err(Flaw::Torn) => {}
                Err(damaged @ Flaw::Damaged(_)) => record.flaw = Some(damaged),
                Err(newer) => return Self { flaw: Some(newer), ..Self::default() },
            }
        }
        record
    }

    fn followed_by(self, next: Self) -> Self {
        Self {
            format: next.format.or(self.format),
            supervisor: next.supervisor.or(self.supervisor),
            cgroup: next.cgroup.or(self.cgroup),
            launch_error: next.launch_error.or(self.launch_error),
            task: next.task.or(self.task),
            started_at: next.started_at.or(self.started_at),
            exit: next.exit.or(self.exit),
            shutdown: self.shutdown.or(next.shutdown),
            container: next.container.or(self.container),
            flaw: self.flaw,
        }
    }

    pub(crate) fn is_from_another_boot(&self) -> bool {
        self.supervisor.iter().chain(&self.task).any(|process| !process.is_from_this_boot())
    }

    pub(crate) fn container_code(&self) -> Option<i32> {
        match self.container? {
            ContainerEnd::Exited { code } => Some(code),
            ContainerEnd::EngineLeft => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(record: &Record) -> String {
        String::from_utf8(waggon_record::encode(record).unwrap()).unwrap()
    }

    #[test]
    fn a_changed_exit_code_is_not_read_and_a_shutdown_counts_only_before_the_exit() {
        let exit = line(&Record { exit: Some(Exit::with_code(7)), ..Record::default() });
        let shutdown = line(&Record { shutdown: Some(Shutdown::Certain), ..Record::default() });
        let read = |text: String| {
            let record = Record::decode(text.as_bytes());
            (record.exit.map(|exit| exit.code), record.shutdown.is_some(), record.flaw.is_some())
        };
        assert_eq!(read(format!("{shutdown}{exit}")), (Some(7), true, false));
        assert_eq!(read(format!("{exit}{shutdown}")), (Some(7), false, false));
        assert_eq!(read(exit.replace(":7,", ":0,")), (None, false, true));
        assert_eq!(read(format!("no\n{exit}")), (Some(7), false, true));
        assert_eq!(read(exit[..20].to_owned()), (None, false, false));
    }
}
