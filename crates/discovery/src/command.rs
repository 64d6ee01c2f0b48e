//! Runs the command of `exec=`, which prints addresses.
//!
//! As in Nomad, the line is split at spaces, and no shell reads it. Its arguments count as secret.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use waggon_support::program::{self, OUTPUT_LIMIT, Output, ProgramError};

use crate::secrets::{self, REDACTED};
use crate::{EntryError, Found, LookupError};

/// A cloud's own command line can take several seconds on a machine that is booting.
pub(crate) const TIME_LIMIT: Duration = Duration::from_secs(30);
/// A shorter piece of an argument is no secret, and hiding it would garble the command's errors.
const SHORTEST_SECRET: usize = 4;

pub(crate) struct Command {
    program: String,
    arguments: Vec<String>,
}

impl Command {
    pub(crate) fn parse(line: &str) -> Result<Self, EntryError> {
        let mut words = line.split_whitespace().map(str::to_owned);
        let program = words.next().ok_or(EntryError::NoCommand)?;
        Ok(Self { program, arguments: words.collect() })
    }

    pub(crate) async fn run(&self, time_limit: Duration) -> Result<Vec<Found>, LookupError> {
        let output = self.output(time_limit).await?;
        let read = |word| address(word).ok_or_else(|| LookupError::NotAnAddress(self.quote(word)));
        output.split_whitespace().map(read).collect()
    }

    async fn output(&self, time_limit: Duration) -> Result<String, LookupError> {
        let mut command = tokio::process::Command::new(&self.program);
        command.args(&self.arguments);
        let Output { status, stdout, stderr } =
            program::run(command, time_limit).await.map_err(|error| match error {
                ProgramError::CannotRun(cause) => LookupError::CannotRun(cause.to_string()),
                ProgramError::TimedOut(limit) => LookupError::TimedOut(limit),
                ProgramError::TooMuchOutput => LookupError::TooMuchOutput(OUTPUT_LIMIT),
            })?;
        if status.success() {
            return Ok(stdout);
        }
        let last_line = stderr.trim().lines().last();
        let last_words = last_line.map_or("it gave no reason".into(), |line| self.quote(line));
        Err(LookupError::CommandFailed { status: status.to_string(), last_words })
    }

    /// Hides the arguments, and their pieces, such as the value in `--token=VALUE`.
    fn quote(&self, text: &str) -> String {
        let pieces = self.arguments.iter().flat_map(|argument| {
            argument.split(['=', ':', '@', '&', ',', '"', '\'']).chain([argument.as_str()])
        });
        let pieces: Vec<_> = pieces.filter(|piece| piece.len() >= SHORTEST_SECRET).collect();
        secrets::quote(text, &pieces)
    }
}

fn address(word: &str) -> Option<Found> {
    if let Ok(socket) = word.parse::<SocketAddr>() {
        return Some(Found { ip: socket.ip(), port: Some(socket.port()) });
    }
    let bare = word.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(word);
    Some(Found { ip: bare.parse().ok()?, port: None })
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Someone who expects a shell may write `TOKEN=... program`.
        let program = if self.program.contains('=') { REDACTED } else { &self.program };
        write!(f, "exec={program}{}", if self.arguments.is_empty() { "" } else { " ..." })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn check(script: &str, time_limit: Duration) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, script).unwrap();
        let command = Command::parse(&format!("sh {} --token=hush", file.path().display()));
        match command.unwrap().run(time_limit).await {
            Ok(found) => found.iter().map(|it| format!("{} {:?};", it.ip, it.port)).collect(),
            Err(error) => error.to_string(),
        }
    }

    #[tokio::test]
    async fn a_command_gives_addresses_or_its_reason_without_its_arguments() {
        for (script, expected) in [
            ("echo '[fd00::1]:9 fd00::2'; echo noise >&2", "fd00::1 Some(9);fd00::2 None;"),
            ("echo 10.0.0.1 NAME", "the command printed \"NAME\", which is not IP or IP:PORT"),
            (
                "echo 10.0.0.1; echo bad ${1#*=} >&2; exit 3",
                "the command failed (exit status: 3): bad <redacted>",
            ),
            ("yes 10.0.0.1", "the command printed more than 65536 bytes"),
            ("yes >&2", "the command printed more than 65536 bytes"),
        ] {
            assert_eq!(check(script, TIME_LIMIT).await, expected);
        }
    }

    #[tokio::test]
    async fn a_command_that_hangs_is_killed_with_its_children() {
        let note = tempfile::NamedTempFile::new().unwrap();
        let script = format!("sleep 1000 & echo $! > {}; wait", note.path().display());
        assert_eq!(check(&script, Duration::from_secs(2)).await, "it has not finished within 2s");
        let child = std::fs::read_to_string(&note).unwrap();
        // A process that has ended has no command line, even before it is reaped.
        let command_line = format!("/proc/{}/cmdline", child.trim().parse::<u32>().unwrap());
        let ended = async {
            while std::fs::read(&command_line).is_ok_and(|line| !line.is_empty()) {
                tokio::task::yield_now().await;
            }
        };
        tokio::time::timeout(TIME_LIMIT, ended).await.unwrap();
    }
}
