//! The agent's side of supervisors: starts them, finds them again and talks to them.
//!
//! Invariant: a run's socket is bound before its supervisor exists and is held until that ends. So
//! a run is alive exactly when its socket answers, and otherwise its record is final.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::future::BoxFuture;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::sync::Mutex;

use crate::cgroups::TaskCgroup;
use crate::process::ProcessId;
use crate::supervisor::SPAWNER_ARGUMENT;
use crate::supervisor::record::Record;
use crate::supervisor::wire::{self, Answer, Ask, Launch, Relay};
use crate::{Cgroups, ExecIo, Exit, Found, Handle, RunId, Signal, StartError, TaskSpec, Usage};

/// Killed processes that are not our children give no sign when they are gone, so their cgroup is
/// tried again. Five seconds cover all but a process that is stuck in the kernel.
const SWEEP_PAUSE: Duration = Duration::from_millis(10);
const SWEEP_TRIES: u32 = 500;

pub struct Supervisors {
    dir: PathBuf,
    handle: File,
    cgroups: Option<Cgroups>,
    spawner: Mutex<Option<Spawner>>,
}

struct Spawner {
    socket: UnixStream,
    process: tokio::process::Child,
}

impl Supervisors {
    /// Keeps sockets and records in `dir`, which only the agent's user may enter. The running
    /// program must call [`crate::supervise_if_asked`].
    pub fn start(dir: &Path, cgroups: Option<Cgroups>) -> io::Result<Arc<Self>> {
        let spawner = Mutex::new(Some(Spawner::start(cgroups.as_ref())?));
        Ok(Arc::new(Self { dir: dir.to_owned(), handle: File::open(dir)?, cgroups, spawner }))
    }

    pub fn cgroups(&self) -> Option<&Cgroups> {
        self.cgroups.as_ref()
    }

    /// Ends the spawner. Supervisors and their tasks run on.
    pub async fn stop_spawner(&self) {
        if let Some(Spawner { socket, mut process }) = self.spawner.lock().await.take() {
            drop(socket);
            let _ = process.wait().await;
        }
    }

    /// A socket's path holds 108 bytes at most, which a data directory alone may pass.
    fn socket_path(&self, run: &RunId) -> String {
        format!("/proc/self/fd/{}/{run}.socket", self.handle.as_raw_fd())
    }

    fn record_path(&self, run: &RunId) -> PathBuf {
        self.dir.join(format!("{run}.record"))
    }

    /// Where a container's driver keeps what it knows of a run.
    pub(crate) fn container_path(&self, run: &RunId) -> PathBuf {
        self.dir.join(format!("{run}.container"))
    }

    /// What the drivers have in common: no isolation, and a cgroup if the node has them.
    pub(crate) fn plain_launch(&self, task: &TaskSpec, argv: Vec<String>) -> Launch {
        Launch {
            binds_low_ports: false,
            argv,
            env: task.env.clone(),
            task_dir: task.task_dir.clone(),
            work_dir: task.task_dir.clone(),
            user: task.user.clone(),
            logs: task.logs.clone(),
            oom_score_adj: 0,
            limits: task.limits.clone(),
            cgroup: self.cgroups().map(|node| TaskCgroup::new(node, &task.run, &task.limits)),
            foreign_cgroups: Vec::new(),
            jail: None,
            network: task.network.clone(),
        }
    }

    pub(crate) async fn launch(
        self: &Arc<Self>,
        task: &TaskSpec,
        launch: Launch,
    ) -> Result<Arc<dyn Handle>, StartError> {
        self.supervise(&task.run, task.log_dir.as_fd(), Ask::Start(Box::new(launch))).await
    }

    /// Has a container's output copied, by a supervisor that follows any that the run had before.
    pub(crate) async fn relay(
        self: &Arc<Self>,
        run: &RunId,
        log_dir: BorrowedFd<'_>,
        relay: Relay,
    ) -> Result<(), StartError> {
        self.forget_supervisor(run);
        self.supervise(run, log_dir, Ask::Relay(Box::new(relay))).await.map(drop)
    }

    async fn supervise(
        self: &Arc<Self>,
        run: &RunId,
        log_dir: BorrowedFd<'_>,
        first: Ask,
    ) -> Result<Arc<dyn Handle>, StartError> {
        let listener = UnixListener::bind(self.socket_path(run))?;
        let record = File::options()
            .append(true)
            .create_new(true)
            .mode(0o600)
            .open(self.record_path(run))?;
        let mut socket = UnixStream::connect(self.socket_path(run)).await?;
        self.fork_supervisor([listener.as_fd(), record.as_fd(), log_dir]).await?;
        drop((listener, record));
        socket.write_all(&wire::line(&first)?).await?;
        if read_answer(&mut socket).await.is_ok() {
            return Ok(self.handle(run, socket)?);
        }
        match self.settle(run).await?.launch_error {
            Some(error) => Err(StartError::Launch(error)),
            None => Err(io::Error::other("it ended before the task began").into()),
        }
    }

    async fn fork_supervisor(&self, fds: [BorrowedFd<'_>; 3]) -> io::Result<()> {
        let mut spawner = self.spawner.lock().await;
        if let Some(running) = &*spawner
            && send_with_fds(&running.socket, &[0], &fds).await.is_ok()
        {
            return Ok(());
        }
        let fresh = spawner.insert(Spawner::start(self.cgroups())?);
        send_with_fds(&fresh.socket, &[0], &fds).await.map(drop)
    }

    pub(crate) async fn recover(self: &Arc<Self>, run: &RunId) -> io::Result<Found> {
        if let Some(socket) = self.watch(run).await? {
            return Ok(Found::Running(self.handle(run, socket)?));
        }
        let record = self.settle(run).await?;
        let this_boot = record.supervisor.as_ref().is_some_and(ProcessId::is_from_this_boot);
        Ok(match (record.started_at, record.exit) {
            (None, _) => Found::NeverStarted,
            (Some(started_at), Some(exit)) => Found::Ended { started_at, exit },
            (Some(started_at), None) if this_boot => Found::Ended { started_at, exit: orphaned() },
            (Some(_), None) => Found::Rebooted,
        })
    }

    /// Returns `None` if the supervisor has ended.
    async fn watch(&self, run: &RunId) -> io::Result<Option<UnixStream>> {
        use io::ErrorKind::{ConnectionRefused, ConnectionReset, NotFound};
        let mut socket = match UnixStream::connect(self.socket_path(run)).await {
            Err(error)
                if [ConnectionRefused, ConnectionReset, NotFound].contains(&error.kind()) =>
            {
                return Ok(None);
            }
            other => other?,
        };
        let asked = socket.write_all(&wire::line(&Ask::Watch)?).await;
        Ok((asked.is_ok() && read_answer(&mut socket).await.is_ok()).then_some(socket))
    }

    fn handle(self: &Arc<Self>, run: &RunId, socket: UnixStream) -> io::Result<Arc<dyn Handle>> {
        let Record { supervisor: Some(supervisor), started_at: Some(started_at), cgroup, .. } =
            Record::read(&self.record_path(run))?
        else {
            return Err(io::Error::other(format!("the record of running task {run} is gone")));
        };
        let (supervisors, run) = (self.clone(), run.clone());
        Ok(Arc::new(Supervised { supervisors, run, socket, supervisor, started_at, cgroup }))
    }

    /// Reads the record of a supervisor that has ended, and removes whatever it could not.
    async fn settle(&self, run: &RunId) -> io::Result<Record> {
        let record = Record::read(&self.record_path(run))?;
        if let (Some(task), None) = (&record.task, &record.exit) {
            task.kill_session();
        }
        if let Some(cgroup) = &record.cgroup {
            for _ in (0..SWEEP_TRIES).take_while(|_| cgroup.remove().is_err()) {
                cgroup.kill();
                tokio::time::sleep(SWEEP_PAUSE).await;
            }
        }
        Ok(record)
    }

    pub(crate) fn forget(&self, run: &RunId) {
        self.forget_supervisor(run);
        let _ = fs::remove_file(self.container_path(run));
    }

    fn forget_supervisor(&self, run: &RunId) {
        let _ = fs::remove_file(self.socket_path(run));
        let _ = fs::remove_file(self.record_path(run));
    }

    /// Kills and forgets every run that `is_known` disowns. A power cut can leave such runs, by
    /// losing the last lines of the client's own state.
    pub async fn sweep(self: &Arc<Self>, is_known: impl Fn(&RunId) -> bool) -> io::Result<()> {
        for entry in fs::read_dir(&self.dir)? {
            let path = entry?.path();
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            let run = RunId::from(&*name);
            if !is_known(&run) {
                if let Found::Running(handle) = self.recover(&run).await? {
                    handle.signal(Signal::KILL).await;
                    handle.wait().await;
                }
                self.forget(&run);
            }
        }
        Ok(())
    }
}

impl Spawner {
    fn start(cgroups: Option<&Cgroups>) -> io::Result<Self> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        // This link holds the running binary even after an upgrade has replaced its file.
        let process = tokio::process::Command::new("/proc/self/exe")
            .arg0("waggon")
            .arg(SPAWNER_ARGUMENT)
            .args(cgroups.map(Cgroups::supervisor_dirs).unwrap_or_default())
            .env_clear()
            .current_dir("/")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        ours.set_nonblocking(true)?;
        Ok(Self { socket: UnixStream::from_std(ours)?, process })
    }
}

fn orphaned() -> Exit {
    Exit::lost("the task's supervisor died")
}

async fn send_with_fds(
    socket: &UnixStream,
    bytes: &[u8],
    fds: &[BorrowedFd<'_>; 3],
) -> io::Result<usize> {
    socket.async_io(Interest::WRITABLE, || wire::send(socket.as_fd(), bytes, fds)).await
}

/// A supervisor sends one answer on a connection.
async fn read_answer(socket: &mut UnixStream) -> io::Result<Answer> {
    let mut line = Vec::new();
    while !line.ends_with(b"\n") {
        if socket.read_buf(&mut line).await? == 0 {
            return Err(io::Error::other("the task has ended"));
        }
    }
    Ok(serde_json::from_slice(&line)?)
}

struct Supervised {
    supervisors: Arc<Supervisors>,
    run: RunId,
    socket: UnixStream,
    supervisor: ProcessId,
    started_at: SystemTime,
    cgroup: Option<TaskCgroup>,
}

impl Handle for Supervised {
    fn started_at(&self) -> SystemTime {
        self.started_at
    }

    fn wait(&self) -> BoxFuture<'_, Exit> {
        Box::pin(async {
            let closed = || self.socket.try_read(&mut [0]);
            let _ = self.socket.async_io(Interest::READABLE, closed).await;
            match self.supervisors.settle(&self.run).await {
                Ok(record) => record.exit.unwrap_or_else(orphaned),
                Err(error) => Exit::lost(format!("cannot read how the task ended: {error}")),
            }
        })
    }

    fn signal(&self, signal: Signal) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            let Ok(line) = wire::line(&Ask::Signal(signal)) else { return };
            // So short a line is written whole or not at all.
            let _ = self.socket.async_io(Interest::WRITABLE, || self.socket.try_write(&line)).await;
        })
    }

    fn usage(&self) -> BoxFuture<'_, io::Result<Usage>> {
        let (cgroup, supervisor) = (self.cgroup.clone(), self.supervisor.clone());
        Box::pin(async {
            tokio::task::spawn_blocking(move || match cgroup {
                Some(cgroup) => cgroup.usage(),
                None => Ok(supervisor.usage_of_descendants()),
            })
            .await?
        })
    }

    fn exec(&self, argv: Vec<String>, io: ExecIo) -> BoxFuture<'_, io::Result<Exit>> {
        Box::pin(async move {
            let connected = UnixStream::connect(self.supervisors.socket_path(&self.run)).await;
            let mut socket = connected.map_err(|_| io::Error::other("the task has ended"))?;
            let line = wire::line(&Ask::Exec { argv, tty: io.tty })?;
            let fds = [io.stdin.as_fd(), io.stdout.as_fd(), io.stderr.as_fd()];
            let sent = send_with_fds(&socket, &line, &fds).await?;
            drop(io);
            socket.write_all(&line[sent..]).await?;
            match read_answer(&mut socket).await? {
                Answer::ExecEnded(exit) => Ok(exit),
                Answer::ExecFailed(error) => Err(io::Error::other(error)),
                Answer::Running => Err(io::ErrorKind::InvalidData.into()),
            }
        })
    }
}
