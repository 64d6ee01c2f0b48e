//! What is mounted on the host, by the kernel's table. Reading it never waits for a file system.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::mount::MountPropagationFlags;

pub(crate) struct Entry {
    pub path: PathBuf,
    /// The directory of its file system that the mount shows.
    pub root: PathBuf,
    is_shared: bool,
}

/// Lists the mounts, of which a later one covers an earlier one at the same path.
pub(crate) fn read() -> io::Result<Vec<Entry>> {
    Ok(parse(&std::fs::read("/proc/self/mountinfo")?))
}

fn parse(table: &[u8]) -> Vec<Entry> {
    let entry = |line: &[u8]| {
        let mut fields = line.split(|byte| *byte == b' ').skip(3);
        let (root, path) = (unescape(fields.next()?), unescape(fields.next()?));
        let mut tags = fields.take_while(|field| *field != b"-");
        Some(Entry { path, root, is_shared: tags.any(|tag| tag.starts_with(b"shared:")) })
    };
    table.split(|byte| *byte == b'\n').filter_map(entry).collect()
}

/// The kernel writes a space or a backslash as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        path.extend(str::from_utf8(digits).ok().and_then(|it| u8::from_str_radix(it, 8).ok()));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

/// Has mounts below `dir` pass between namespaces. Under systemd they do so already.
pub(crate) fn make_shared(dir: &Path) -> io::Result<()> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _alone = ONE_AT_A_TIME.lock();
    let holders = read()?.into_iter().filter(|mount| dir.starts_with(&mount.path));
    let holder = holders.max_by_key(|mount| mount.path.as_os_str().len());
    if holder.as_ref().is_some_and(|mount| mount.is_shared) {
        return Ok(());
    }
    if holder.is_none_or(|mount| mount.path != dir) {
        rustix::mount::mount_bind_recursive(dir, dir)?;
    }
    Ok(rustix::mount::mount_change(dir, MountPropagationFlags::SHARED)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_gives_its_path_root_and_propagation() {
        let table = b"36 35 98:0 /disk /my\\040data\\134x rw master:1 shared:7 - ext4 /dev/a rw\n\
                      37 35 98:0 / /b rw - tmpfs shared:1 rw\n";
        let [first, second] = &parse(table)[..] else { panic!() };
        assert_eq!((&*first.path, &*first.root), ("/my data\\x".as_ref(), "/disk".as_ref()));
        assert!(first.is_shared && !second.is_shared);
    }
}
