//! Runs an operator's program for its output.
//!
//! Promise: it ends in time, with bounded output. If it is given up, its whole process group is killed.
//! A daemon that it leaves behind on purpose runs on, and is not waited for.

use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::{Child, Command};

/// This is the limit on each of the two outputs.
pub const OUTPUT_LIMIT: u64 = 64 << 10;
/// What a program wrote before it ended is in its pipes already, and is read within this time.
const LAST_READ: Duration = Duration::from_secs(1);

/// What a program has printed, and how it ended.
#[derive(Debug)]
pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

/// Why a program gave no result.
#[derive(Debug, thiserror::Error)]
pub enum ProgramError {
    #[error("cannot run it: {0}")]
    CannotRun(#[from] io::Error),
    #[error("it has not finished within {0:?}")]
    TimedOut(Duration),
    #[error("it printed more than {OUTPUT_LIMIT} bytes")]
    TooMuchOutput,
}

/// A program in a process group of its own. Unless it was seen to end, dropping it kills the group.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        // A child has an ID only until it is reaped, so that ID cannot be another process's.
        if let Some(group) = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

/// Runs a command with no input, and collects its output.
pub async fn run(mut command: Command, time_limit: Duration) -> Result<Output, ProgramError> {
    command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut running = Running(command.spawn()?);
    let (pipes, mut bytes) = ((running.0.stdout.take(), running.0.stderr.take()), (vec![], vec![]));
    let ended = async {
        let reading =
            async { tokio::try_join!(read(pipes.0, &mut bytes.0), read(pipes.1, &mut bytes.1)) };
        let mut reading = std::pin::pin!(reading);
        tokio::select! {
            read = &mut reading => {
                read?;
                Ok(running.0.wait().await?)
            }
            status = running.0.wait() => {
                tokio::time::timeout(LAST_READ, reading).await.ok().transpose()?;
                Ok::<_, ProgramError>(status?)
            }
        }
    };
    let status = tokio::time::timeout(time_limit, ended).await;
    let status = status.map_err(|_| ProgramError::TimedOut(time_limit))??;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ok(Output { status, stdout: text(&bytes.0), stderr: text(&bytes.1) })
}

async fn read(
    pipe: Option<impl AsyncRead + Unpin>,
    into: &mut Vec<u8>,
) -> Result<(), ProgramError> {
    if let Some(pipe) = pipe {
        pipe.take(OUTPUT_LIMIT + 1).read_to_end(into).await?;
    }
    if into.len() as u64 > OUTPUT_LIMIT { Err(ProgramError::TooMuchOutput) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_daemon_that_keeps_the_pipes_open_is_neither_waited_for_nor_killed() {
        let mut command = Command::new("sh");
        command.args(["-c", "sleep 60 & echo $!"]);
        let output = run(command, Duration::from_secs(30)).await.unwrap();
        let daemon = Pid::from_raw(output.stdout.trim().parse().unwrap()).unwrap();
        let line = std::fs::read(format!("/proc/{}/cmdline", daemon.as_raw_nonzero())).unwrap();
        rustix::process::kill_process(daemon, Signal::KILL).unwrap();
        assert!(output.status.success() && !line.is_empty());
    }
}
