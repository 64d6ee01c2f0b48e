//! What a driver is told about the task that it is to start.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Resolvers, Signal, User};

/// Names one run of one task, in file names and cgroups. It is never reused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunId(String);

impl RunId {
    /// `unique` tells this run from the allocation's others.
    pub fn new(alloc: impl fmt::Display, unique: u32) -> Self {
        Self(format!("{alloc}.{unique:08x}"))
    }

    /// Whether this is how any agent names a run.
    pub fn is_well_formed(&self) -> bool {
        self.0.split_once('.').is_some_and(|(alloc, unique)| {
            let is_id =
                alloc.len() == 36 && alloc.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
            is_id && unique.len() == 8 && u32::from_str_radix(unique, 16).is_ok()
        })
    }
}

impl From<&str> for RunId {
    fn from(text: &str) -> Self {
        Self(text.to_owned())
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A task with every string resolved.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskSpec {
    pub run: RunId,
    /// The job's `config` block.
    pub config: BTreeMap<String, serde_json::Value>,
    pub env: BTreeMap<String, String>,
    pub user: Option<User>,
    /// The user as the job names it, for a driver whose images have their own users.
    pub user_name: Option<String>,
    pub task_dir: PathBuf,
    /// The directory that the allocation's tasks share.
    pub shared_dir: PathBuf,
    /// Where the output goes. `None` discards it.
    pub logs: Option<Logs>,
    pub limits: Limits,
    pub stop: Stop,
    pub mounts: Vec<Mount>,
    /// The volumes that the task gets as block devices.
    #[serde(default)]
    pub block_devices: Vec<Mount>,
    /// The directory in which a storage plugin mounts volumes. If the task may mount at all, its mounts
    /// there reach the host, and it sees the host's `/dev`.
    #[serde(default)]
    pub plugin_dir: Option<Mount>,
    pub names: Names,
    /// The task's network. `None` means the host's.
    pub network: Option<OwnNetwork>,
    /// The group's ports and the task's own.
    pub ports: Vec<Port>,
    pub resolvers: Resolvers,
}

impl TaskSpec {
    /// Where the log files go. A task can write beside it, so open it without following a link.
    pub fn log_dir(&self) -> PathBuf {
        self.shared_dir.join("logs")
    }

    /// Returns the mount of `plugin_dir` for a task that may mount, or may not.
    pub fn plugin_mount(&self, may_mount: bool) -> Option<Mount> {
        let propagation =
            if may_mount { Propagation::Bidirectional } else { Propagation::HostToTask };
        self.plugin_dir.clone().map(|dir| Mount { propagation, ..dir })
    }
}

/// How a task is stopped when its host or its engine shuts down.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Stop {
    /// The signal that stops the task. `None` leaves it to the driver.
    pub signal: Option<Signal>,
    /// The time from that signal to `SIGKILL`.
    pub timeout: Duration,
}

/// What a task belongs to.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Names {
    pub node_name: String,
    pub namespace: String,
    pub job_id: String,
    pub job_name: String,
    pub parent_job_id: String,
    pub group: String,
    pub alloc: String,
    pub task: String,
}

/// The network that an allocation's tasks share.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OwnNetwork {
    pub namespace: PathBuf,
    pub address: Option<IpAddr>,
    #[serde(default)]
    pub gateway: Option<IpAddr>,
    pub hostname: Option<String>,
}

/// A port of the host that leads to the task.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Port {
    pub label: String,
    pub host: SocketAddr,
    /// The port that the task listens on.
    pub to: u16,
    /// The task asked for it in its own `resources`.
    pub is_own: bool,
}

/// How a task's output is rotated.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Logs {
    /// Files are named `TASK.stdout.N` and `TASK.stderr.N`.
    pub task: String,
    pub max_files: u64,
    pub max_file_bytes: u64,
}

/// The CPU, memory and processes that a task may use.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Limits {
    pub cpu_shares: u64,
    /// The cores that the task has to itself. An empty list means those that no task has reserved.
    pub cores: Vec<u16>,
    /// Where the task is killed.
    pub memory_max_bytes: Option<u64>,
    /// What the task keeps when the host is short of memory, if that is less than its maximum.
    pub memory_reserved_bytes: Option<u64>,
    /// How many processes and threads it may have, unless its driver has a limit of its own.
    #[serde(default)]
    pub max_processes: Option<u64>,
}

/// A path of the host that a task sees.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mount {
    pub host_path: PathBuf,
    pub task_path: PathBuf,
    pub read_only: bool,
    pub propagation: Propagation,
    /// The label, `z` or `Z`, by which a container engine relabels the mount.
    pub selinux_label: Option<String>,
}

/// Which way mounts that are made later below a mount are passed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Propagation {
    Private,
    HostToTask,
    Bidirectional,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_task_reaches_another_process_unchanged() {
        let host = "10.0.0.1:25000".parse().unwrap();
        let task = TaskSpec {
            run: RunId::new("alloc", 1),
            config: [("args".to_owned(), json!(["-p", 80]))].into(),
            env: [("A".to_owned(), "b".to_owned())].into(),
            user: User::find("0").ok(),
            user_name: Some("0".into()),
            task_dir: "/allocs/1/web".into(),
            shared_dir: "/allocs/1/alloc".into(),
            logs: Some(Logs { task: "web".into(), max_files: 2, max_file_bytes: 10 }),
            limits: Limits { cores: vec![1], ..Limits::default() },
            stop: Stop { signal: Some(Signal::KILL), timeout: Duration::from_secs(5) },
            mounts: Vec::new(),
            block_devices: Vec::new(),
            plugin_dir: None,
            names: Names { task: "web".into(), ..Names::default() },
            network: None,
            ports: vec![Port { label: "http".into(), host, to: 80, is_own: false }],
            resolvers: Resolvers { in_group: true, ..Resolvers::default() },
        };
        let sent = serde_json::to_string(&task).unwrap();
        let received: TaskSpec = serde_json::from_str(&sent).unwrap();
        assert_eq!(format!("{received:?}"), format!("{task:?}"));
    }
}
