//! What the client asks of every driver.
//!
//! Promise: a run is named before it starts, so after a crash at any point `recover` says whether
//! it never began, is running, or has ended.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};

use crate::{Resolvers, Signal};

/// Takes news for the task's story.
pub type Progress<'a> = &'a (dyn Fn(String) + Sync);

pub trait Driver: Send + Sync {
    fn name(&self) -> &'static str;

    fn status(&self) -> BoxFuture<'_, DriverStatus>;

    /// Whether `status` asks another program, and so would hold up the agent's start.
    fn is_slow_to_detect(&self) -> bool {
        false
    }

    /// Resolves when `status` is worth asking again.
    fn may_have_changed(&self) -> BoxFuture<'_, ()> {
        Box::pin(std::future::pending())
    }

    /// Removes what no task needs. `is_live` says whether an allocation is here and has not ended.
    fn tidy<'a>(&'a self, _is_live: &'a (dyn Fn(&str) -> bool + Sync)) -> BoxFuture<'a, ()> {
        Box::pin(std::future::ready(()))
    }

    fn isolation(&self) -> Isolation;

    /// The user of a task that names none. `None` is the agent's own user, or the image's.
    fn default_user(&self) -> Option<&'static str>;

    /// Whether a task will be on the host's network with a `resolv.conf` that is not the host's.
    fn needs_dns_on_host(&self, task: &TaskSpec) -> bool {
        self.isolation() != Isolation::None && task.network.is_none()
    }

    /// For a driver whose tasks can join only a namespace of its own making: keeps an empty one
    /// for the allocation, and returns its path. It is the same for as long as it lives.
    fn hold_network<'a>(
        &'a self,
        _alloc: &'a Names,
        _hostname: &'a str,
    ) -> BoxFuture<'a, io::Result<Option<PathBuf>>> {
        Box::pin(std::future::ready(Ok(None)))
    }

    fn release_network<'a>(&'a self, _alloc: &'a str) -> BoxFuture<'a, ()> {
        Box::pin(std::future::ready(()))
    }

    /// The slow part of a start, such as a download. Unlike `start`, it may be dropped at any point.
    fn fetch<'a>(
        &'a self,
        _task: &'a TaskSpec,
        _progress: Progress<'a>,
    ) -> BoxFuture<'a, Result<(), StartError>> {
        Box::pin(std::future::ready(Ok(())))
    }

    fn start(&self, task: TaskSpec) -> BoxFuture<'_, Result<Arc<dyn Handle>, StartError>>;

    /// An error means that it could not be found out, and that the run may live. Ask again later.
    fn recover<'a>(&'a self, run: &'a RunId) -> BoxFuture<'a, io::Result<Found>>;

    /// For a run that must stop while `recover` gives errors: kills it by its name alone, if it can.
    /// Only `recover` says whether that worked.
    fn kill<'a>(&'a self, run: &'a RunId) -> BoxFuture<'a, ()>;

    /// Drops what is kept about a run that has ended. Call it once the end is stored elsewhere.
    fn forget(&self, run: &RunId);

    /// Waits for what `forget` does in the background, before the agent ends.
    fn finish_forgetting(&self) -> BoxFuture<'_, ()> {
        Box::pin(std::future::ready(()))
    }
}

/// One run of a task. Dropping the handle leaves the task running.
pub trait Handle: Send + Sync {
    fn started_at(&self) -> SystemTime;

    /// The task's address on a network that its driver made.
    fn address(&self) -> Option<DriverAddress> {
        None
    }

    /// For a task in a network that its driver made, which expects the agent's DNS there.
    fn awaited_dns(&self) -> Option<AwaitedDns> {
        None
    }

    /// Such a task's lookups wait for this call. If it is not served, it keeps the host's servers.
    fn release_lookups(&self, _is_served: bool) {}

    /// Resolves once every process of the task is gone and its output is in the log files.
    fn wait(&self) -> BoxFuture<'_, Exit>;

    /// Signals the task's main process. Does nothing if it has ended.
    fn signal(&self, signal: Signal) -> BoxFuture<'_, ()>;

    /// Sends the signal that stops a task whose job names none.
    fn ask_to_stop(&self) -> BoxFuture<'_, ()> {
        self.signal(Signal::INT)
    }

    fn usage(&self) -> BoxFuture<'_, io::Result<Usage>>;

    /// Runs a command as the task would, to its end. Dropping the future kills the command.
    fn exec(&self, argv: Vec<String>, io: ExecIo) -> BoxFuture<'_, io::Result<Exit>>;
}

#[derive(Clone, Debug)]
pub struct AwaitedDns {
    pub namespace: PathBuf,
    /// The task has declared port 53 for itself.
    pub is_name_server: bool,
    /// Where the engine may serve the names of the network's other containers.
    pub gateway: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DriverAddress {
    pub ip: IpAddr,
    /// Whether services use it when they do not say which address they want.
    pub advertise: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DriverStatus {
    pub detected: bool,
    pub healthy: bool,
    pub description: String,
    /// Whole attribute names, such as `driver.java.version`.
    pub attributes: BTreeMap<String, String>,
}

impl DriverStatus {
    pub(crate) fn healthy(driver: &str) -> Self {
        let attributes = BTreeMap::from([(format!("driver.{driver}"), "1".to_owned())]);
        Self { detected: true, healthy: true, description: "Healthy".to_owned(), attributes }
    }

    pub(crate) fn absent(why: impl Into<String>) -> Self {
        Self { description: why.into(), ..Self::default() }
    }
}

/// What a task sees as its file system, which decides the paths in its environment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    /// The host's.
    None,
    /// The task's directory is its root.
    Root,
    /// An image is its root, and brings its own users and variables.
    Image,
}

/// Names one run of one task, in file names and cgroups. It is never reused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunId(String);

impl RunId {
    pub fn new(alloc: impl fmt::Display, unique: u32) -> Self {
        Self(format!("{alloc}.{unique:08x}"))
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
#[derive(Debug)]
pub struct TaskSpec {
    pub run: RunId,
    /// The job's `config` block.
    pub config: BTreeMap<String, serde_json::Value>,
    pub env: BTreeMap<String, String>,
    pub user: Option<crate::User>,
    /// As the job has it, for a driver whose images have their own users.
    pub user_name: Option<String>,
    pub task_dir: PathBuf,
    /// The directory that the allocation's tasks share.
    pub shared_dir: PathBuf,
    pub log_dir: OwnedFd,
    /// `None` discards the output.
    pub logs: Option<Logs>,
    pub limits: Limits,
    pub stop: Stop,
    pub mounts: Vec<Mount>,
    pub names: Names,
    /// `None` is the host's.
    pub network: Option<OwnNetwork>,
    /// The group's ports and the task's own.
    pub ports: Vec<Port>,
    pub resolvers: Resolvers,
}

/// How a task is stopped when its host or its engine shuts down.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Stop {
    /// `None` leaves it to the driver.
    pub signal: Option<Signal>,
    /// From that signal to `SIGKILL`.
    pub timeout: Duration,
}

/// What a task belongs to.
#[derive(Clone, Debug, Default)]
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

#[derive(Clone, Debug)]
pub struct Port {
    pub label: String,
    pub host: SocketAddr,
    /// The port that the task listens on.
    pub to: u16,
    /// The task asked for it in its own `resources`.
    pub is_own: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Logs {
    /// Files are named `TASK.stdout.N` and `TASK.stderr.N`.
    pub task: String,
    pub max_files: u64,
    pub max_file_bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Limits {
    pub cpu_shares: u64,
    /// Cores that the task has to itself. Empty means those that no task has reserved.
    pub cores: Vec<u16>,
    /// Where the task is killed.
    pub memory_max_bytes: Option<u64>,
    /// What the task keeps when the host is short of memory, if that is less than its maximum.
    pub memory_reserved_bytes: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mount {
    pub host_path: PathBuf,
    pub task_path: PathBuf,
    pub read_only: bool,
    pub propagation: Propagation,
    /// `z` or `Z`, for a container engine to relabel it by.
    pub selinux_label: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Propagation {
    Private,
    HostToTask,
    Bidirectional,
}

pub struct ExecIo {
    pub stdin: OwnedFd,
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
    /// `stdin` is a terminal, and becomes the command's controlling one.
    pub tty: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// As a shell reports it: 128 plus the number for a process that a signal ended.
    pub code: i32,
    #[serde(default)]
    pub signal: i32,
    #[serde(default)]
    pub oom_killed: bool,
    /// Why the true exit code is unknown.
    #[serde(default)]
    pub lost: Option<String>,
    /// A shutdown of its host or of its engine ended it, so it has neither finished nor failed.
    #[serde(default)]
    pub interrupted: bool,
    pub at: SystemTime,
}

impl Exit {
    pub fn with_code(code: i32) -> Self {
        let at = SystemTime::now();
        Self { code, signal: 0, oom_killed: false, lost: None, interrupted: false, at }
    }

    pub fn lost(why: impl Into<String>) -> Self {
        Self { lost: Some(why.into()), ..Self::with_code(-1) }
    }

    pub(crate) fn interrupted_by(self, cause: &str) -> Self {
        Self { interrupted: true, at: self.at, ..Self::lost(format!("{cause} stopped it")) }
    }

    pub fn is_success(&self) -> bool {
        self.code == 0
    }
}

pub enum Found {
    NeverStarted,
    Running(Arc<dyn Handle>),
    Ended {
        started_at: SystemTime,
        exit: Exit,
    },
    /// The host went down while the task ran, or stopped it on the way down.
    Rebooted,
}

/// Totals since the task started, and memory now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub cpu_user: Duration,
    pub cpu_system: Duration,
    pub throttled_periods: u64,
    pub throttled: Duration,
    pub rss_bytes: u64,
    pub cache_bytes: u64,
    pub swap_bytes: u64,
    pub total_bytes: u64,
    pub peak_bytes: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// The job asks for what this driver never does.
    #[error("{0}")]
    Config(String),
    /// The program could not be run. Trying again would not help.
    #[error("{0}")]
    Launch(String),
    /// The container engine or a registry failed, which may pass.
    #[error("{0}")]
    Engine(String),
    /// The node is in trouble, which may pass.
    #[error("cannot start a supervisor: {0}")]
    Supervisor(#[from] io::Error),
}
