//! Turns a fork of the supervisor into the task's process, or into a command beside it.
//!
//! Promise: both take the same steps, so a command has no more rights than its task. The program
//! is running when `spawn` returns, or the error says which step failed.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::pipe::PipeFlags;
use rustix::process::{Gid, Pid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets, LinkNameSpaceType, UnshareFlags};

use super::jail::Init;
use super::wire::{Jail, Launch};
use crate::sys::{self, SingleThreaded};
use crate::{OwnNetwork, User, capabilities, cgroups};

/// Where programs are looked for when the task has no `PATH`.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub(super) struct Launcher<'a> {
    pub alone: SingleThreaded,
    pub launch: &'a Launch,
    pub init: Option<Init>,
}

/// Names the step in its error.
pub(super) fn step<T, E: Into<io::Error>>(
    what: impl std::fmt::Display,
    result: Result<T, E>,
) -> io::Result<T> {
    result.map_err(|error| io::Error::other(format!("cannot {what}: {}", error.into())))
}

/// A pipe on which a child says why it failed, or which it closes to say that it is ready.
pub(super) struct Outcome {
    reader: File,
    writer: File,
}

impl Outcome {
    pub(super) fn new() -> io::Result<Self> {
        let (reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        Ok(Self { reader: reader.into(), writer: writer.into() })
    }

    pub(super) fn fail(mut self, error: &io::Error) -> ! {
        let _ = self.writer.write_all(error.to_string().as_bytes());
        sys::exit(127)
    }

    pub(super) fn wait(mut self) -> io::Result<()> {
        drop(self.writer);
        let mut error = String::new();
        self.reader.read_to_string(&mut error)?;
        if error.is_empty() { Ok(()) } else { Err(io::Error::other(error)) }
    }
}

impl Launcher<'_> {
    pub(super) fn spawn(&self, argv: &[String], stdio: [OwnedFd; 3], tty: bool) -> io::Result<Pid> {
        let outcome = Outcome::new()?;
        let target = self.launch.cgroup.as_ref().and_then(|cgroup| cgroup.fork_target());
        let (forked, in_cgroup) = match target.map(|dir| self.alone.fork_into(dir.as_fd())) {
            Some(Ok(forked)) => (forked, true),
            Some(Err(_)) | None => (step("fork", self.alone.fork())?, false),
        };
        let Some(pid) = forked else {
            let Err(error) = self.become_program(argv, stdio, tty, in_cgroup);
            outcome.fail(&error)
        };
        drop(stdio);
        outcome.wait().map(|()| pid)
    }

    fn become_program(
        &self,
        argv: &[String],
        [stdin, stdout, stderr]: [OwnedFd; 3],
        tty: bool,
        in_cgroup: bool,
    ) -> io::Result<std::convert::Infallible> {
        let launch = self.launch;
        rustix::process::setsid()?;
        if tty {
            step("take the terminal", rustix::process::ioctl_tiocsctty(&stdin))?;
        }
        if let Some(user) = &launch.user {
            // Programs open `/dev/stdout` by name, which checks the pipe's owner.
            for pipe in [&stdin, &stdout, &stderr] {
                give_stream(pipe, user);
            }
        }
        rustix::stdio::dup2_stdin(stdin)?;
        rustix::stdio::dup2_stdout(stdout)?;
        rustix::stdio::dup2_stderr(stderr)?;

        if let (Some(cgroup), false) = (&launch.cgroup, in_cgroup) {
            step("join the task's cgroup", cgroup.join())?;
        }
        for dir in &launch.foreign_cgroups {
            step("join the cgroup that the job names", cgroups::join(dir))?;
        }
        // Agents are often shielded from the OOM killer, and tasks must not inherit that. Only
        // root may lower the score, so a failure leaves the task more exposed, never less.
        let _ = fs::write("/proc/self/oom_score_adj", launch.oom_score_adj.to_string());
        if let Some(network) = &launch.network {
            step("enter the allocation's network", self.enter(network))?;
        }
        if let Some(init) = &self.init {
            step("enter the task's namespaces", init.enter())?;
        }

        let name = argv.first().ok_or(io::Error::other("no command is given"))?;
        let program = find_program(name, launch)?;
        let low_ports = CapabilitySet::NET_BIND_SERVICE;
        let binds_low_ports =
            launch.binds_low_ports && thread::capabilities(None)?.permitted.contains(low_ports);
        if binds_low_ports {
            thread::set_keep_capabilities(true)?;
        }
        let dir = &launch.work_dir;
        let enter = || step(format!("enter {}", dir.display()), std::env::set_current_dir(dir));
        // The agent's own programs use relative paths, so the data directory may be root's alone.
        if launch.binds_low_ports {
            enter()?;
        }
        drop_privileges(launch.user.as_ref(), launch.jail.as_ref())?;
        if binds_low_ports {
            keep_capabilities(low_ports, low_ports)?;
        }
        if !launch.binds_low_ports {
            enter()?;
        }
        // A change of user clears this, so it comes after.
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
        sys::reset_signals();

        let text = |bytes: &[u8]| step("pass text with a NUL byte", CString::new(bytes));
        let argv = argv.iter().map(|argument| text(argument.as_bytes()));
        let env = launch.env.iter().map(|(name, value)| text(format!("{name}={value}").as_bytes()));
        let error = sys::execute(
            &text(program.as_os_str().as_bytes())?,
            &argv.collect::<io::Result<Vec<_>>>()?,
            &env.collect::<io::Result<Vec<_>>>()?,
        );
        if error.kind() == io::ErrorKind::NotFound {
            let why = "its interpreter or dynamic loader is missing";
            return Err(io::Error::other(format!("cannot run {}: {why}", program.display())));
        }
        step(format!("run {}", program.display()), Err(error))
    }

    fn enter(&self, network: &OwnNetwork) -> io::Result<()> {
        let namespace = File::open(&network.namespace)?;
        thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
        if let Some(hostname) = &network.hostname {
            self.alone.unshare(UnshareFlags::NEWUTS)?;
            rustix::system::sethostname(hostname.as_bytes())?;
        }
        Ok(())
    }
}

fn give_stream(fd: &OwnedFd, user: &User) {
    let is_pipe =
        |stat: rustix::fs::Stat| rustix::fs::FileType::from_raw_mode(stat.st_mode).is_fifo();
    if rustix::fs::fstat(fd).is_ok_and(is_pipe) || rustix::termios::isatty(fd) {
        let _ = std::os::unix::fs::fchown(fd, Some(user.uid), None);
    }
}

/// Looks in `local/`, then in the task's directory, then along the task's `PATH`.
fn find_program(name: &str, launch: &Launch) -> io::Result<PathBuf> {
    let mut dirs = vec![launch.task_dir.join("local"), launch.task_dir.clone()];
    if !name.contains('/') {
        let path = launch.env.get("PATH").map_or(DEFAULT_PATH, String::as_str);
        dirs.extend(std::env::split_paths(path).filter(|dir| dir.is_absolute()));
    }
    let Some(program) = dirs.iter().map(|dir| dir.join(name)).find(|path| path.is_file()) else {
        let place = match (Path::new(name).is_absolute(), &launch.jail) {
            (true, None) => "on this node",
            (true, Some(_)) => "in the task's root, which the client's chroot_env fills",
            (false, _) => "in the task's directory, its local/ or its PATH",
        };
        return Err(io::Error::other(format!("cannot find the program {name:?} {place}")));
    };
    // Downloads and templates arrive without the bit, and jobs expect to run them.
    if let Ok(real) = program.canonicalize()
        && real.starts_with(&launch.task_dir)
        && let Ok(mode) = real.metadata().map(|metadata| metadata.permissions().mode())
        && mode & 0o111 == 0
    {
        let _ = fs::set_permissions(real, fs::Permissions::from_mode(mode & 0o777 | 0o111));
    }
    Ok(program)
}

fn drop_privileges(user: Option<&User>, jail: Option<&Jail>) -> io::Result<()> {
    if let Some(jail) = jail {
        let kept = CapabilitySet::from_bits_retain(jail.bounding_capabilities);
        for capability in (capabilities::available() - kept).iter() {
            step("drop capabilities", thread::remove_capability_from_bounding_set(capability))?;
        }
        thread::set_keep_capabilities(true)?;
        thread::set_no_new_privs(true)?;
    }
    if let Some(user) = user.filter(|user| user.uid != rustix::process::geteuid().as_raw()) {
        let groups: Vec<Gid> = user.groups.iter().map(|&gid| Gid::from_raw(gid)).collect();
        let switched = thread::set_thread_groups(&groups)
            .and_then(|()| thread::set_thread_gid(Gid::from_raw(user.gid)))
            .and_then(|()| thread::set_thread_uid(Uid::from_raw(user.uid)));
        step(format!("become user {:?}", user.name), switched)?;
    }
    if let Some(jail) = jail {
        let ambient = CapabilitySet::from_bits_retain(jail.ambient_capabilities);
        let held = match rustix::process::geteuid().is_root() {
            true => CapabilitySet::from_bits_retain(jail.bounding_capabilities),
            false => ambient,
        };
        keep_capabilities(held, ambient)?;
    }
    Ok(())
}

fn keep_capabilities(held: CapabilitySet, ambient: CapabilitySet) -> io::Result<()> {
    let sets = CapabilitySets { effective: held, permitted: held, inheritable: ambient };
    step("set capabilities", thread::set_capabilities(None, sets))?;
    for capability in ambient.iter() {
        step("keep a capability", thread::configure_capability_in_ambient_set(capability, true))?;
    }
    Ok(())
}
