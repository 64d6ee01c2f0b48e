//! Writes one stream of a task's output to numbered files.
//!
//! Promise: no file passes its size, the newest files are kept, and a line is split only when it
//! had begun before the limit was in sight. A full disk loses output and never blocks the task.
//! The task can write to the directory, so no link in it is followed.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{AtFlags, Mode, OFlags};

use crate::Logs;

/// The numbers of the files in `dir` that are named `prefix` and a number, in rising order.
pub fn log_file_indexes(dir: impl AsFd, prefix: &str) -> io::Result<Vec<u64>> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let entries = rustix::fs::Dir::new(rustix::fs::openat(dir, c".", flags, Mode::empty())?)?;
    let index = |entry: rustix::fs::DirEntry| {
        let index: u32 = entry.file_name().to_str().ok()?.strip_prefix(prefix)?.parse().ok()?;
        Some(u64::from(index))
    };
    let mut indexes: Vec<u64> = entries.map_while(Result::ok).filter_map(index).collect();
    indexes.sort_unstable();
    Ok(indexes)
}

pub(super) struct Rotator<'a> {
    dir: BorrowedFd<'a>,
    prefix: String,
    logs: &'a Logs,
    index: u64,
    file: File,
    size: u64,
    at_line_start: bool,
}

impl<'a> Rotator<'a> {
    /// Carries on in the newest file of an earlier run.
    pub(super) fn open(dir: BorrowedFd<'a>, logs: &'a Logs, stream: &str) -> io::Result<Self> {
        let prefix = format!("{}.{stream}.", logs.task);
        let index = log_file_indexes(dir, &prefix)?.last().copied().unwrap_or(0);
        let (file, size) = open_file(dir, &format!("{prefix}{index}"))?;
        Ok(Self { dir, prefix, logs, index, file, size, at_line_start: true })
    }

    pub(super) fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        loop {
            let room = self.logs.max_file_bytes.max(1).saturating_sub(self.size) as usize;
            if bytes.len() <= room {
                return self.append(bytes);
            }
            let cut = match bytes[..room].iter().rposition(|&byte| byte == b'\n') {
                Some(newline) => newline + 1,
                None if self.at_line_start && self.size > 0 => 0,
                None => room,
            };
            self.append(&bytes[..cut])?;
            bytes = &bytes[cut..];
            self.rotate()?;
        }
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        if let Some(&last) = bytes.last() {
            self.file.write_all(bytes)?;
            self.size += bytes.len() as u64;
            self.at_line_start = last == b'\n';
        }
        Ok(())
    }

    fn rotate(&mut self) -> io::Result<()> {
        let next = self.index + 1;
        (self.file, self.size) = open_file(self.dir, &format!("{}{next}", self.prefix))?;
        self.index = next;
        for index in log_file_indexes(self.dir, &self.prefix)? {
            if index + self.logs.max_files.max(1) <= next {
                let name = format!("{}{index}", self.prefix);
                let _ = rustix::fs::unlinkat(self.dir, name, AtFlags::empty());
            }
        }
        Ok(())
    }
}

fn open_file(dir: BorrowedFd<'_>, name: &str) -> io::Result<(File, u64)> {
    // Without `NONBLOCK`, a named pipe in the file's place would hang the supervisor.
    let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::CLOEXEC;
    let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let open = || {
        let file = File::from(rustix::fs::openat(dir, name, flags, Mode::from(0o644))?);
        let metadata = file.metadata()?;
        if metadata.is_file() { Ok((file, metadata.len())) } else { Err(io::Error::other(name)) }
    };
    open().or_else(|error| {
        rustix::fs::unlinkat(dir, name, AtFlags::empty()).map_err(|_| error)?;
        open()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn files_after(dir: &std::path::Path, chunks: &[&str]) -> Vec<(u64, String)> {
        let handle = File::open(dir).unwrap();
        let logs = Logs { task: "t".into(), max_files: 3, max_file_bytes: 8 };
        let mut rotator = Rotator::open(handle.as_fd(), &logs, "stdout").unwrap();
        for chunk in chunks {
            rotator.write(chunk.as_bytes()).unwrap();
        }
        let read = |n| (n, std::fs::read_to_string(dir.join(format!("t.stdout.{n}"))).unwrap());
        log_file_indexes(&handle, "t.stdout.").unwrap().into_iter().map(read).collect()
    }

    #[test]
    fn files_end_with_whole_lines_and_the_newest_are_kept() {
        let dir = tempfile::tempdir().unwrap();
        let first = files_after(dir.path(), &["one\ntwo\nthree\n", "four\n"]);
        assert_eq!(first, [(0, "one\ntwo\n".into()), (1, "three\n".into()), (2, "four\n".into())]);
        let second = files_after(dir.path(), &["5\n", "a very long\n"]);
        assert_eq!(second, [(2, "four\n5\n".into()), (3, "a very l".into()), (4, "ong\n".into())]);
    }

    #[test]
    fn a_link_in_a_log_files_place_is_replaced_and_not_followed() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("other"), "kept").unwrap();
        std::os::unix::fs::symlink("other", dir.path().join("t.stdout.0")).unwrap();
        assert_eq!(files_after(dir.path(), &["hi\n"]), [(0, "hi\n".into())]);
        assert_eq!(std::fs::read_to_string(dir.path().join("other")).unwrap(), "kept");
    }
}
