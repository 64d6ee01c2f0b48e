//! The life of a supervisor whose task is a container: it copies the engine's stream into the logs.
//!
//! Promise: it answers `Running` only once the engine has taken its request, and its record has an
//! exit only once all that the engine sent is in the log files.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::SystemTime;

use rustix::event::{PollFd, PollFlags};
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use super::launch::step;
use super::logs::Rotator;
use super::record::Record;
use super::serve::{COPY_BYTES, Connection};
use super::wire::{Answer, Ask, Relay};
use crate::Exit;

/// Far more than the head of an engine's answer, or its reason for a refusal.
const HEAD_BYTES: usize = 4096;
/// Podman sets a container up before it answers.
const ANSWER_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(120);

pub(super) fn relay(
    relay: &Relay,
    mut agent: Connection,
    listener: &UnixListener,
    log_dir: &OwnedFd,
    record: &File,
) -> io::Result<()> {
    let open =
        |stream| step("open the log file", Rotator::open(log_dir.as_fd(), &relay.logs, stream));
    let ready = || {
        Ok(([open("stdout")?, open("stderr")?], step("attach to the container", connect(relay))?))
    };
    let (mut files, mut stream) = match ready() {
        Ok(ready) => ready,
        Err::<_, io::Error>(error) => {
            return Record { launch_error: Some(error.to_string()), ..Record::default() }
                .append_to(record);
        }
    };
    Record { started_at: Some(SystemTime::now()), ..Record::default() }.append_to(record)?;
    agent.answer(&Answer::Running);
    let (mut agents, mut frames, mut is_ended) = (vec![agent], Frames::default(), false);
    let mut buffer = vec![0; COPY_BYTES];
    while !is_ended {
        let fds = [stream.as_fd(), listener.as_fd()]
            .into_iter()
            .chain(agents.iter().map(|it| it.socket.as_fd()));
        let mut polled: Vec<_> =
            fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let _ = rustix::event::poll(&mut polled, None);
        let ready: Vec<_> = polled.iter().map(|fd| !fd.revents().is_empty()).collect();
        if ready[0] {
            let count = stream.read(&mut buffer).unwrap_or(0);
            is_ended = count == 0;
            let mut write =
                |is_stderr: bool, bytes: &[u8]| drop(files[usize::from(is_stderr)].write(bytes));
            match relay.is_framed {
                true => frames.split(&buffer[..count], write),
                false => write(false, &buffer[..count]),
            }
        }
        let mut has_asked = ready[2..].iter();
        agents.retain_mut(|agent| has_asked.next() != Some(&true) || serve(agent, &mut is_ended));
        if ready[1]
            && let Ok((socket, _)) = listener.accept()
        {
            agents.push(Connection::new(socket));
        }
    }
    let exit =
        Some(Exit { code: 0, signal: 0, oom_killed: false, lost: None, at: SystemTime::now() });
    Record { exit, ..Record::default() }.append_to(record)
}

/// Returns whether the connection stays open. Any signal ends the relay.
fn serve(agent: &mut Connection, is_ended: &mut bool) -> bool {
    let is_open = agent.fill().is_ok();
    while let Some(ask) = agent.next_ask() {
        match ask {
            Ok(Ask::Watch) => agent.answer(&Answer::Running),
            Ok(Ask::Signal(_)) => *is_ended = true,
            _ => return false,
        }
    }
    is_open
}

/// With HTTP/1.0 the body is all that follows the head, and comes in no chunks.
fn connect(Relay { endpoint, request, .. }: &Relay) -> io::Result<File> {
    let socket: OwnedFd = match endpoint.split_once("://") {
        Some(("unix", path)) => UnixStream::connect(path)?.into(),
        other => {
            TcpStream::connect(other.map_or(endpoint.as_str(), |(_, address)| address))?.into()
        }
    };
    set_socket_timeout(&socket, Timeout::Recv, Some(ANSWER_TIMEOUT))?;
    let mut stream = File::from(socket);
    stream.write_all(
        format!("{request} HTTP/1.0\r\nHost: engine\r\nContent-Length: 0\r\n\r\n").as_bytes(),
    )?;
    let (mut head, mut byte) = (Vec::new(), [0]);
    while !head.ends_with(b"\r\n\r\n") && head.len() < HEAD_BYTES {
        stream.read_exact(&mut byte)?;
        head.extend(byte);
    }
    if head.split(|&byte| byte == b' ').nth(1) == Some(b"200") {
        return Ok(stream);
    }
    let mut reason = String::new();
    let _ = stream.take(HEAD_BYTES as u64).read_to_string(&mut reason);
    Err(io::Error::other(reason.trim()))
}

/// Each piece of output follows eight bytes: its stream's number first, and its length last.
#[derive(Default)]
pub(crate) struct Frames {
    header: Vec<u8>,
    is_stderr: bool,
    left: usize,
}

impl Frames {
    pub(crate) fn split(&mut self, mut bytes: &[u8], mut write: impl FnMut(bool, &[u8])) {
        while !bytes.is_empty() {
            let wanted = if self.left > 0 { self.left } else { 8 - self.header.len() };
            let (piece, rest) = bytes.split_at(wanted.min(bytes.len()));
            bytes = rest;
            if self.left > 0 {
                write(self.is_stderr, piece);
                self.left -= piece.len();
                continue;
            }
            self.header.extend(piece);
            if let [stream, _, _, _, a, b, c, d] = self.header[..] {
                (self.is_stderr, self.left) =
                    (stream != 1, u32::from_be_bytes([a, b, c, d]) as usize);
                self.header.clear();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn frames_come_apart_the_same_wherever_reads_end() {
        let stream = b"\x01\0\0\0\0\0\0\x03out\x02\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\x03err\x01\0\0\0\0\0\0\x01!";
        for size in 1..=stream.len() {
            let (mut frames, mut files) = (super::Frames::default(), [Vec::new(), Vec::new()]);
            for read in stream.chunks(size) {
                frames.split(read, |is_stderr, bytes| {
                    files[usize::from(is_stderr)].extend_from_slice(bytes)
                });
            }
            assert_eq!(files, [b"out!".to_vec(), b"err".to_vec()]);
        }
    }
}
