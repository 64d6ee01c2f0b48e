//! Network namespaces that a mount keeps alive, where `ip netns` finds them.
//!
//! Promise: only a thread that ends at once ever enters one, so no other work lands inside.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::mount::UnmountFlags;
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use crate::step;

const DIR: &str = "/var/run/netns";
const NSFS_MAGIC: u32 = 0x6e73_6673;

pub(crate) fn path_of(name: &str) -> PathBuf {
    Path::new(DIR).join(name)
}

/// What tells two namespaces apart. `None` if `path` is no namespace, as after a reboot.
pub(crate) fn identity(path: &Path) -> Option<u64> {
    let is_namespace = rustix::fs::statfs(path).ok()?.f_type as u32 == NSFS_MAGIC;
    Some(fs::metadata(path).ok().filter(|_| is_namespace)?.ino())
}

/// Runs `work` inside a network namespace. A socket that it makes stays there, wherever it is used.
pub fn within<T: Send>(
    namespace: &Path,
    work: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    let file = step(format!("open {}", namespace.display()), File::open(namespace))?;
    on_own_thread(|| {
        rustix::thread::move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network))?;
        work()
    })
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Mounts `source` at `path`, or a new namespace if there is none.
#[allow(unsafe_code)]
pub(crate) fn make(path: &Path, source: Option<&Path>) -> io::Result<()> {
    fs::create_dir_all(DIR)?;
    File::create(path)?;
    if let Some(source) = source {
        return Ok(rustix::mount::mount_bind(source, path)?);
    }
    on_own_thread(|| {
        // SAFETY: the hazard is unsharing the table of descriptors, which this flag leaves alone.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
        Ok(rustix::mount::mount_bind("/proc/thread-self/ns/net", path)?)
    })
}

pub(crate) fn remove(path: &Path) -> io::Result<()> {
    while rustix::mount::unmount(path, UnmountFlags::DETACH).is_ok() {}
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => step(format!("remove {}", path.display()), other),
    }
}

/// A netlink handle on the host's network, or on a namespace's. Its socket closes with it.
pub(crate) fn netlink(namespace: Option<&Path>) -> io::Result<rtnetlink::Handle> {
    let runtime = tokio::runtime::Handle::current();
    let connect = || {
        let _entered = runtime.enter();
        let (connection, handle, _) = rtnetlink::new_connection()?;
        runtime.spawn(connection);
        Ok(handle)
    };
    namespace.map_or_else(connect, |namespace| within(namespace, connect))
}
