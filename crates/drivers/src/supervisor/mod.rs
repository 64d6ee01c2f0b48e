//! The spawner, and the supervisor that it forks for each task.
//!
//! The spawner is this same binary with one thread and next to nothing on its heap, so a fork of
//! it costs about 100 KB. It ends with the agent; supervisors do not.
//!
//! Promise: nothing in this module starts a thread or an async runtime.

mod jail;
mod launch;
pub(crate) mod logs;
pub(crate) mod record;
pub(crate) mod relay;
mod serve;
pub(crate) mod wire;

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::{env, io};

use crate::cgroups;
use crate::sys::{self, SingleThreaded};

/// The first argument of a spawner. The rest are the cgroups that it moves to.
pub(crate) const SPAWNER_ARGUMENT: &str = "supervise-tasks";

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

/// Each byte on stdin comes with the descriptors of one new supervisor.
fn spawn_supervisors(cgroup_dirs: impl Iterator<Item = OsString>) -> io::Result<()> {
    let alone = SingleThreaded::check().ok_or(io::Error::other("a thread is already running"))?;
    // Ctrl-C in the agent's terminal must not reach tasks.
    rustix::process::setsid()?;
    // The name would be `exe`, after the link that started this process.
    rustix::thread::set_name(c"waggon-task")?;
    for dir in cgroup_dirs {
        // Staying in the agent's cgroup is better than running no tasks.
        let _ = cgroups::join(Path::new(&dir));
    }
    sys::ignore_children();
    let stdin = rustix::stdio::stdin();
    loop {
        let mut fds = Vec::new();
        if wire::receive(stdin.as_fd(), &mut [0], &mut fds)? == 0 {
            return Ok(());
        }
        let Ok(fds) = <[OwnedFd; 3]>::try_from(fds) else { continue };
        // If the fork fails, the agent sees its connection close with nothing recorded.
        if let Ok(None) = alone.fork() {
            sys::exit(i32::from(serve::supervise(alone, fds).is_err()));
        }
    }
}
