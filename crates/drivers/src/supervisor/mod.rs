//! The spawner, and the supervisor that it forks for each task.
//!
//! The spawner is this same binary with one thread and next to nothing on its heap, so a fork of
//! it costs about 100 KB. It keeps one spare fork, so that no task waits for one. Both end with
//! the agent; supervisors do not.
//!
//! Promise: nothing in this module starts a thread or an async runtime.

mod jail;
mod launch;
pub(crate) mod logs;
pub(crate) mod record;
pub(crate) mod relay;
mod serve;
pub(crate) mod wire;

use std::ffi::{CStr, OsString};
use std::io::{PipeWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::{env, io};

use rustix::process::WaitOptions;

use crate::cgroups;
use crate::sys::{self, SingleThreaded};

/// The first argument of a spawner. The rest are the cgroups that it moves to.
pub(crate) const SPAWNER_ARGUMENT: &str = "supervise-tasks";

const NAME: &CStr = c"waggon-task";

/// Never returns if this process was started as a spawner. Call it first in `main`.
pub fn supervise_if_asked() {
    let mut arguments = env::args_os().skip(1);
    if arguments.next().is_some_and(|first| first == SPAWNER_ARGUMENT) {
        let ended = spawn_supervisors(arguments);
        if let Err(error) = &ended {
            eprintln!("{SPAWNER_ARGUMENT} is for the agent's own use: {error}");
        }
        sys::exit(i32::from(ended.is_err()));
    }
}

/// Each byte on stdin comes with the descriptors of one new supervisor. If this ends first, the
/// agent sees that supervisor's connection close with nothing recorded.
fn spawn_supervisors(cgroup_dirs: impl Iterator<Item = OsString>) -> io::Result<()> {
    let alone = SingleThreaded::check().ok_or(io::Error::other("a thread is already running"))?;
    // Ctrl-C in the agent's terminal must not reach tasks.
    rustix::process::setsid()?;
    // The name would be `exe`, after the link that started this process.
    rustix::thread::set_name(NAME)?;
    for dir in cgroup_dirs {
        // Staying in the agent's cgroup is better than running no tasks.
        let _ = cgroups::join(Path::new(&dir));
    }
    sys::ignore_children();
    loop {
        let (mut news, taken) = io::pipe()?;
        let Some(spare) = alone.fork()? else {
            drop(news);
            sys::exit(i32::from(wait_as_spare(alone, taken).is_err()));
        };
        drop(taken);
        if news.read(&mut [0])? == 0 {
            // The agent has gone, or will start another spawner. The cgroup must be left empty.
            let _ = rustix::process::waitpid(Some(spare), WaitOptions::empty());
            return Ok(());
        }
    }
}

/// Becomes the next supervisor, and tells the spawner so.
fn wait_as_spare(alone: SingleThreaded, mut taken: PipeWriter) -> io::Result<()> {
    rustix::thread::set_name(c"waggon-spare")?;
    let ready = serve::Ready::new(alone)?;
    let mut fds = Vec::new();
    wire::receive(rustix::stdio::stdin(), &mut [0], &mut fds)?;
    let Ok(fds) = <[OwnedFd; 3]>::try_from(fds) else { return Ok(()) };
    // A spawner that has died is no reason to give up this task.
    let _ = taken.write_all(&[0]);
    drop(taken);
    rustix::thread::set_name(NAME)?;
    serve::supervise(ready, fds)
}
