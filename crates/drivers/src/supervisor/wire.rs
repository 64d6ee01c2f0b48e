//! What the agent and a supervisor say to each other: one JSON value a line, on a Unix socket.
//!
//! Promise: a supervisor outlives upgrades of the agent, so every later agent speaks version 1.
//! An agent that knows more reads the supervisor's version from its record, and speaks that.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::cgroups::TaskCgroup;
use crate::{Exit, Limits, Logs, Mount, OwnNetwork, Signal, Stop, User};

/// The version of these messages and of the record.
pub(crate) const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Ask {
    /// Opens the first connection, which then watches. It is never stored: it holds secrets.
    Start(Box<Launch>),
    /// Opens the first connection in place of `Start`, where an engine runs the task.
    Relay(Box<Relay>),
    /// Keeps the connection open until the task's end is in the record.
    Watch,
    Signal(Signal),
    /// The host is shutting down, so the task is to be stopped.
    Shutdown,
    /// Comes with stdin, stdout and stderr. Closing the connection kills the command.
    Exec {
        argv: Vec<String>,
        tty: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    /// The record says that the task has started.
    Running,
    ExecEnded(Exit),
    ExecFailed(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Launch {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// The task's directory as the task sees it. Relative programs are looked for here.
    pub task_dir: PathBuf,
    pub work_dir: PathBuf,
    pub user: Option<User>,
    pub logs: Option<Logs>,
    pub oom_score_adj: u16,
    pub limits: Limits,
    #[serde(default)]
    pub stop: Stop,
    pub cgroup: Option<TaskCgroup>,
    /// Existing cgroups to join, which the operator manages.
    pub foreign_cgroups: Vec<PathBuf>,
    pub jail: Option<Jail>,
    pub network: Option<OwnNetwork>,
    /// A program of the agent's own, outside a jail. Its user may listen on ports below 1024, and
    /// needs no right to reach `work_dir`.
    #[serde(default)]
    pub binds_low_ports: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Relay {
    pub endpoint: String,
    #[serde(default)]
    pub container: String,
    /// The method and the path of a stream that ends with the container.
    pub request: String,
    /// The output of a container with no terminal comes in frames, which tell its streams apart.
    pub is_framed: bool,
    /// Where the stream goes. `None` discards it.
    pub logs: Option<Logs>,
    /// Docker stops its containers when it stops. Podman's do not depend on its service.
    #[serde(default)]
    pub engine_stops_containers: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Jail {
    pub root: PathBuf,
    pub shared_dir: PathBuf,
    /// Pairs of host path and task path.
    pub chroot_env: Vec<(PathBuf, PathBuf)>,
    /// Host paths that `chroot_env` must not show.
    #[serde(default)]
    pub private_paths: Vec<PathBuf>,
    pub mounts: Vec<Mount>,
    #[serde(default)]
    pub block_devices: Vec<Mount>,
    /// The task sees the host's `/dev` in place of one of its own.
    #[serde(default)]
    pub host_devices: bool,
    /// A host path, for where `chroot_env` shows the host's `/etc`.
    #[serde(default)]
    pub resolv_conf: Option<PathBuf>,
    pub private_pids: bool,
    pub private_ipc: bool,
    /// The most that the task can ever hold, which is what root holds.
    pub bounding_capabilities: u64,
    /// What a user other than root holds.
    pub ambient_capabilities: u64,
}

pub(crate) fn line(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}
