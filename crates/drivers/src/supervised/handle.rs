//! The agent's handle on a task that runs under a supervisor.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::future::BoxFuture;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio_util::sync::CancellationToken;

use super::{Supervisors, read_answer, send_with_fds, until_closed};
use crate::cgroups::TaskCgroup;
use crate::process::ProcessId;
use crate::supervisor::record::Record;
use crate::supervisor::wire::{self, Answer, Ask};
use crate::{ExecIo, Exit, Handle, RunId, Signal, Usage};

/// A record that cannot be opened, as when descriptors have run out, is tried for a minute.
const READ_PAUSE: Duration = Duration::from_secs(1);
const READ_TRIES: u32 = 60;

impl Supervisors {
    /// A supervisor that answers is all that a handle needs, so `record` may lack anything.
    pub(super) fn handle(
        self: &Arc<Self>,
        run: &RunId,
        socket: UnixStream,
        record: Record,
    ) -> Arc<dyn Handle> {
        Arc::new(Supervised {
            supervisors: self.clone(),
            run: run.clone(),
            socket,
            supervisor: record.supervisor,
            started_at: record.started_at.unwrap_or_else(SystemTime::now),
            cgroup: record.cgroup.or_else(|| self.find_cgroup(run)),
            killed: CancellationToken::new(),
        })
    }
}

struct Supervised {
    supervisors: Arc<Supervisors>,
    run: RunId,
    socket: UnixStream,
    supervisor: Option<ProcessId>,
    started_at: SystemTime,
    cgroup: Option<TaskCgroup>,
    /// The agent has sent `SIGKILL`, and so cares no longer how it ends.
    killed: CancellationToken,
}

impl Supervised {
    async fn last_record(&self) -> io::Result<Record> {
        for _ in 1..READ_TRIES {
            match self.supervisors.settle(&self.run).await {
                Ok(record) => return Ok(record),
                Err(_) => tokio::time::sleep(READ_PAUSE).await,
            }
        }
        self.supervisors.settle(&self.run).await
    }
}

impl Handle for Supervised {
    fn started_at(&self) -> SystemTime {
        self.started_at
    }

    fn wait(&self) -> BoxFuture<'_, Exit> {
        Box::pin(async {
            until_closed(&self.socket).await;
            let record = match self.last_record().await {
                Ok(record) => record,
                Err(error) => return Exit::lost(format!("cannot read how it ended: {error}")),
            };
            let exit = self.supervisors.exit_in(&self.run, &record);
            match record.shutdown {
                Some(shutdown) => shutdown.judge_after_grace(exit, &self.killed).await,
                None => exit,
            }
        })
    }

    fn signal(&self, signal: Signal) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            if signal == Signal::KILL {
                self.killed.cancel();
            }
            let Ok(line) = wire::line(&Ask::Signal(signal)) else { return };
            // So short a line is written whole or not at all.
            let _ = self.socket.async_io(Interest::WRITABLE, || self.socket.try_write(&line)).await;
        })
    }

    fn usage(&self) -> BoxFuture<'_, io::Result<Usage>> {
        let (cgroup, supervisor) = (self.cgroup.clone(), self.supervisor.clone());
        Box::pin(async {
            tokio::task::spawn_blocking(move || match (cgroup, supervisor) {
                (Some(cgroup), _) => cgroup.usage(),
                (None, Some(supervisor)) => Ok(supervisor.usage_of_descendants()),
                (None, None) => Err(io::Error::other("the record of its run is damaged")),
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
