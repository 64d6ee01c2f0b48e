//! The namespaces and the root of an isolated task.
//!
//! A small init process builds them and holds them. The task is its sibling, not PID 1, so it gets
//! signals as any process does.
//!
//! Promise: every mount lives in the task's own namespace and ends with it, except those that a
//! storage plugin makes for the host. Paths below the root are resolved inside it, so no link that
//! the task left there leads out.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};
use rustix::fs::{CWD, Dev, FileType, Mode, OFlags};
use rustix::mount::{
    self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
};
use rustix::process::{self, DumpableBehavior, PidfdFlags, Signal};
use rustix::thread::{ThreadNameSpaceType, UnshareFlags};

use super::launch::{Outcome, step};
use super::private::PrivatePaths;
use super::resolv_conf;
use super::wire::Jail;
use crate::sys::{self, SingleThreaded};
use crate::{Mount, Propagation};

/// No mount lets a device node work, so `mknod` gives a task that runs as root nothing.
const WRITABLE: u64 = MOUNT_ATTR_NODEV | MOUNT_ATTR_NOSUID;
const READ_ONLY: u64 = WRITABLE | MOUNT_ATTR_RDONLY;
const PRIVATE: u64 = MountPropagationFlags::PRIVATE.bits() as u64;
const FOLLOWS_HOST: u64 = MountPropagationFlags::DOWNSTREAM.bits() as u64;
const DEV: MountFlags = MountFlags::NOSUID.union(MountFlags::NOEXEC);
pub(super) const PLAIN: MountFlags =
    MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

/// Each device's name, major number and minor number.
const DEVICES: [(&str, u32, u32); 6] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];
/// Parts of `/proc` through which root changes the host without any capability.
const KERNEL_CONTROLS: [&str; 5] = ["sys", "sysrq-trigger", "irq", "bus", "fs"];

pub(super) struct Init {
    process: OwnedFd,
    namespaces: ThreadNameSpaceType,
}

impl Init {
    /// With private PIDs, every later child of the caller is born in the new namespace too.
    pub(super) fn start(alone: SingleThreaded, jail: &Jail) -> io::Result<Self> {
        if jail.private_pids {
            step("make a PID namespace", alone.unshare(UnshareFlags::NEWPID))?;
        }
        // Each child inherits this until it runs its program, so tasks cannot look into them.
        process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        let outcome = Outcome::new()?;
        let Some(pid) = step("fork", alone.fork())? else {
            if let Err(error) = build(alone, jail) {
                outcome.fail(&error);
            }
            sys::ignore_children();
            alone.close_all_files();
            if jail.resolv_conf.is_some() {
                let _ = resolv_conf::keep_laid();
            }
            loop {
                rustix::event::pause();
            }
        };
        outcome.wait()?;
        let mut namespaces = ThreadNameSpaceType::MOUNT;
        namespaces.set(ThreadNameSpaceType::INTER_PROCESS_COMMUNICATION, jail.private_ipc);
        Ok(Self { process: process::pidfd_open(pid, PidfdFlags::empty())?, namespaces })
    }

    pub(super) fn enter(&self) -> rustix::io::Result<()> {
        rustix::thread::move_into_thread_name_spaces(self.process.as_fd(), self.namespaces)
    }

    pub(super) fn kill(self) {
        let _ = process::pidfd_send_signal(&self.process, Signal::KILL);
    }
}

fn build(alone: SingleThreaded, jail: &Jail) -> io::Result<()> {
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    process::umask(Mode::empty());
    let mut namespaces = UnshareFlags::NEWNS;
    namespaces.set(UnshareFlags::NEWIPC, jail.private_ipc);
    step("make a mount namespace", alone.unshare(namespaces))?;
    // A copy that is made now stays a peer of the host's mount.
    let copy = |volume: &Mount| match volume.propagation {
        Propagation::Bidirectional => copy_tree(open(&volume.host_path)?.as_fd()).map(Some),
        Propagation::Private | Propagation::HostToTask => Ok(None),
    };
    let peers = step("share a mount with the host", jail.mounts.iter().map(copy).collect())?;
    let one_way = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
    step("keep mounts from the host", mount::mount_change("/", one_way))?;

    let root = step("open the task's directory", open(&jail.root))?;
    bind(root.as_fd(), &jail.root, WRITABLE, PRIVATE)?;
    let (host_root, root) = (open(Path::new("/"))?, open(&jail.root)?);
    let sources = HostMounts::open(jail, peers)?;

    change_root(&root)?;
    sources.mount(jail)?;
    change_root(&host_root)?;

    // Root can leave a `chroot`. It cannot leave a namespace that holds nothing else.
    process::fchdir(&root)?;
    step("change the root", process::pivot_root(".", "."))?;
    step("let go of the host's root", mount::unmount(".", UnmountFlags::DETACH))?;
    std::env::set_current_dir("/")
}

fn open(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

fn change_root(dir: &OwnedFd) -> io::Result<()> {
    process::fchdir(dir)?;
    Ok(process::chroot(".")?)
}

/// What the task gets from the host, opened while host paths still mean the host's.
struct HostMounts<'a> {
    /// Each with its real path on the host, and its path in the jail.
    system: Vec<(OwnedFd, PathBuf, &'a Path)>,
    private: PrivatePaths,
    volumes: Vec<OwnedFd>,
    /// For each volume that is bidirectional, the tree of mounts to attach.
    peers: Vec<Option<OwnedFd>>,
    /// The number of each block device.
    block_devices: Vec<Dev>,
    host_devices: Option<OwnedFd>,
    resolv_conf: Option<OwnedFd>,
    shared: OwnedFd,
    sys: OwnedFd,
}

impl<'a> HostMounts<'a> {
    fn open(jail: &'a Jail, peers: Vec<Option<OwnedFd>>) -> io::Result<Self> {
        let required = |path: &Path| step(format!("open {}", path.display()), open(path));
        // The default `chroot_env` lists directories that only some distributions have.
        let present = jail.chroot_env.iter().filter(|(source, _)| source.exists());
        let system = present
            .map(|(source, target)| Ok((required(source)?, source.canonicalize()?, &**target)));
        let volumes = jail.mounts.iter().map(|volume| required(&volume.host_path));
        let number = |device: &Mount| Ok(rustix::fs::fstat(required(&device.host_path)?)?.st_rdev);
        Ok(Self {
            peers,
            block_devices: jail.block_devices.iter().map(number).collect::<io::Result<_>>()?,
            host_devices: jail.host_devices.then(|| required(Path::new("/dev"))).transpose()?,
            system: system.collect::<io::Result<_>>()?,
            private: step(
                "find the agent's own files",
                PrivatePaths::resolve(&jail.private_paths),
            )?,
            volumes: volumes.collect::<io::Result<_>>()?,
            resolv_conf: jail.resolv_conf.as_deref().map(required).transpose()?,
            shared: required(&jail.shared_dir)?,
            sys: required(Path::new("/sys"))?,
        })
    }

    fn mount(mut self, jail: &Jail) -> io::Result<()> {
        for dir in ["/alloc", "/dev", "/proc", "/sys"].map(Path::new) {
            // A link here would let the task choose where these land.
            let _ = fs::remove_file(dir);
            make_mount_point(dir, true)?;
        }
        bind(self.shared.as_fd(), Path::new("/alloc"), WRITABLE, PRIVATE)?;
        step("fill /dev", mount_devices(self.resolv_conf.as_ref()))?;
        let mut covered = BTreeSet::new();
        for (index, (device, number)) in
            jail.block_devices.iter().zip(&self.block_devices).enumerate()
        {
            let target = Path::new("/").join(&device.task_path);
            let made = make_block_device(&target, *number, device.read_only, index);
            step(format!("make {} for a volume", target.display()), made)?;
            covered.insert(target);
        }
        step(
            "seal /dev",
            mount::mount_remount("/dev", DEV | MountFlags::BIND | MountFlags::RDONLY, ""),
        )?;
        if let Some(devices) = &self.host_devices {
            bind(devices.as_fd(), Path::new("/dev"), MOUNT_ATTR_NOSUID, FOLLOWS_HOST)?;
        }

        let mut volumes: Vec<_> = jail.mounts.iter().zip(&self.volumes).zip(&self.peers).collect();
        volumes.sort_by_key(|((volume, _), _)| &volume.task_path);
        for ((volume, source), peer) in volumes {
            let target = Path::new("/").join(&volume.task_path);
            let made = make_mount_point(&target, kind_of(source.as_fd())?.is_dir());
            step(format!("make {} for a volume", target.display()), made)?;
            let access = if volume.read_only { READ_ONLY } else { WRITABLE };
            let propagation = match volume.propagation {
                Propagation::Private => PRIVATE,
                Propagation::HostToTask | Propagation::Bidirectional => FOLLOWS_HOST,
            };
            match peer {
                Some(tree) => step(format!("mount {}", target.display()), attach(tree, &target))?,
                None => bind(source.as_fd(), &target, access, propagation)?,
            }
            covered.insert(target);
        }

        // The deepest go first: a directory that holds a deeper mount is then filled round it.
        self.system.sort_by(|a, b| b.2.cmp(a.2));
        let mut filler = RootBuilder { private: &self.private, covered };
        // A private directory that the operator lists by name is shown, less its private files.
        for (source, host_path, target) in &self.system {
            if self.private.has_file(host_path) {
                continue;
            }
            let target = Path::new("/").join(target);
            let filled = filler.cover(source.as_fd(), host_path, &target);
            step(format!("provide {} from chroot_env", target.display()), filled)?;
        }
        if self.resolv_conf.is_some() {
            // If the host is just replacing its file, the init process lays it a moment later.
            let _ = resolv_conf::lay();
        }
        bind(self.sys.as_fd(), Path::new("/sys"), READ_ONLY, PRIVATE)?;
        // This comes last, because links in `/proc/self/fd` lead to the host while this process
        // holds it open.
        step("mount /proc", mount_proc())
    }
}

/// Fills the root with what `chroot_env` lists.
struct RootBuilder<'a> {
    private: &'a PrivatePaths,
    covered: BTreeSet<PathBuf>,
}

impl RootBuilder<'_> {
    /// Shows the host's `source` at `target`, except where the job has put something of its own.
    fn cover(&mut self, source: BorrowedFd<'_>, host_path: &Path, target: &Path) -> io::Result<()> {
        if target.ancestors().any(|path| self.covered.contains(path)) {
            return Ok(());
        }
        let (kind, existing) = (kind_of(source)?, fs::symlink_metadata(target).ok());
        if kind.is_symlink() {
            let destination = link_target(source)?;
            let destination = OsStr::from_bytes(destination.as_bytes());
            return if existing.is_none() { symlink(destination, target) } else { Ok(()) };
        }
        match existing {
            Some(own) if own.is_dir() && kind.is_dir() => {
                if fs::read_dir(target)?.next().is_some() {
                    return self.cover_each_entry(source, host_path, target);
                }
            }
            // An empty file with no permissions is the mount point of an earlier run.
            Some(own)
                if own.is_file() && !kind.is_dir() && own.permissions().mode() & 0o777 == 0 => {}
            Some(_) => return Ok(()),
            None => make_mount_point(target, kind.is_dir())?,
        }
        self.covered.insert(target.to_owned());
        bind_read_only(source, target)?;
        self.private.hide_below(host_path, target)
    }

    fn cover_each_entry(
        &mut self,
        source: BorrowedFd<'_>,
        host_dir: &Path,
        target: &Path,
    ) -> io::Result<()> {
        for entry in entries(source)? {
            let (name, below) = entry?;
            let host_path = host_dir.join(&name);
            if !self.private.has(&host_path) {
                self.cover(below.as_fd(), &host_path, &target.join(name))?;
            }
        }
        Ok(())
    }
}

/// The name of each entry, and a descriptor of the entry itself also where it is a link.
pub(super) fn entries(
    dir: BorrowedFd<'_>,
) -> io::Result<impl Iterator<Item = io::Result<(OsString, OwnedFd)>>> {
    let listed = rustix::fs::openat(dir, c".", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    let open = move |entry: rustix::fs::DirEntry| {
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let name = Some(name).filter(|name| *name != "." && *name != "..")?;
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        // The host may delete a file meanwhile.
        Some((name.to_owned(), rustix::fs::openat(dir, name, flags, Mode::empty()).ok()?))
    };
    let all = rustix::fs::Dir::new(listed)?;
    Ok(all.filter_map(move |entry| entry.map(open).map_err(io::Error::from).transpose()))
}

pub(super) fn link_target(link: BorrowedFd<'_>) -> io::Result<CString> {
    Ok(rustix::fs::readlinkat(link, c"", Vec::new())?)
}

pub(super) fn kind_of(fd: BorrowedFd<'_>) -> io::Result<FileType> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode))
}

pub(super) fn make_mount_point(path: &Path, is_dir: bool) -> io::Result<()> {
    let dir = if is_dir { path } else { path.parent().unwrap_or(path) };
    std::os::unix::fs::DirBuilderExt::mode(fs::DirBuilder::new().recursive(true), 0o755)
        .create(dir)?;
    if !path.exists() {
        File::options().write(true).create_new(true).mode(0o000).open(path)?;
    }
    Ok(())
}

pub(super) fn bind_read_only(source: BorrowedFd<'_>, target: &Path) -> io::Result<()> {
    bind(source, target, READ_ONLY, PRIVATE)
}

fn bind(source: BorrowedFd<'_>, target: &Path, access: u64, propagation: u64) -> io::Result<()> {
    let mounted = || {
        let tree = copy_tree(source)?;
        sys::restrict_mounts(tree.as_fd(), access, propagation)?;
        attach(&tree, target)
    };
    step(format!("mount {}", target.display()), mounted())
}

fn copy_tree(source: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let copy = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let copy = copy | OpenTreeFlags::AT_EMPTY_PATH | OpenTreeFlags::AT_RECURSIVE;
    Ok(mount::open_tree(source, c"", copy)?)
}

fn attach(tree: &OwnedFd, target: &Path) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    Ok(mount::move_mount(tree, c"", CWD, target, flags)?)
}

/// Device nodes work only in `/dev`, so one that belongs elsewhere is made there and then mounted.
fn make_block_device(target: &Path, number: Dev, read_only: bool, index: usize) -> io::Result<()> {
    let is_in_dev = target.starts_with("/dev");
    let node = if is_in_dev { target.to_owned() } else { format!("/dev/volume{index}").into() };
    make_mount_point(node.parent().unwrap_or(&node), true)?;
    let mode = Mode::from(if read_only { 0o444 } else { 0o666 });
    rustix::fs::mknodat(CWD, &node, FileType::BlockDevice, mode, number)?;
    if !is_in_dev {
        make_mount_point(target, false)?;
        bind(open(&node)?.as_fd(), target, MOUNT_ATTR_NOSUID | MOUNT_ATTR_RDONLY, PRIVATE)?;
    }
    Ok(())
}

fn mount_devices(resolv_conf: Option<&OwnedFd>) -> io::Result<()> {
    mount::mount("tmpfs", "/dev", "tmpfs", DEV, c"mode=755,size=64k")?;
    let dev = Path::new("/dev");
    for (name, major, minor) in DEVICES {
        let (kind, number) = (FileType::CharacterDevice, rustix::fs::makedev(major, minor));
        rustix::fs::mknodat(CWD, dev.join(name), kind, Mode::from(0o666), number)?;
    }
    for (name, destination) in DEVICE_LINKS {
        symlink(destination, dev.join(name))?;
    }
    if let Some(file) = resolv_conf {
        make_mount_point(Path::new(resolv_conf::SPARE), false)?;
        bind_read_only(file.as_fd(), Path::new(resolv_conf::SPARE))?;
    }
    fs::create_dir("/dev/pts")?;
    mount::mount("devpts", "/dev/pts", "devpts", DEV, c"newinstance,ptmxmode=666,mode=620")?;
    fs::create_dir("/dev/shm")?;
    Ok(mount::mount("shm", "/dev/shm", "tmpfs", PLAIN, c"mode=1777,size=65536k")?)
}

fn mount_proc() -> io::Result<()> {
    mount::mount("proc", "/proc", "proc", PLAIN, None::<&CStr>)?;
    for path in KERNEL_CONTROLS.map(|name| Path::new("/proc").join(name)) {
        if let Ok(control) = open(&path) {
            bind(control.as_fd(), &path, READ_ONLY, PRIVATE)?;
        }
    }
    Ok(())
}
