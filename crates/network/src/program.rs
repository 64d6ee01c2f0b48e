//! Runs the programs that set up networks: `nft`, `iptables` and CNI plugins.

use std::io;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};

/// A CNI plugin may wait for a DHCP server, whose client gives up within this time.
const TIMEOUT: Duration = Duration::from_secs(90);

/// Looks along `PATH`, and where a service's `PATH` may not reach.
pub(crate) fn find(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let dirs = std::env::split_paths(&path).chain(["/usr/sbin", "/sbin"].map(PathBuf::from));
    dirs.map(|dir| dir.join(name)).find(|path| path.is_file())
}

pub(crate) async fn run(command: &mut Command, input: &[u8]) -> io::Result<Output> {
    finish(start(command)?, input).await
}

fn start(command: &mut Command) -> io::Result<Child> {
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    piped.kill_on_drop(true).spawn()
}

async fn finish(mut child: Child, input: &[u8]) -> io::Result<Output> {
    let stdin = child.stdin.take();
    // A program that stops reading says why in its output.
    let feed = async { stdin?.write_all(input).await.ok() };
    let both = async { tokio::join!(feed, child.wait_with_output()).1 };
    tokio::time::timeout(TIMEOUT, both).await?
}

/// What the program printed if it succeeded, and otherwise an error with its complaint.
pub(crate) async fn output(program: &Path, arguments: &[&str], input: &str) -> io::Result<String> {
    judged(program, run(Command::new(program).args(arguments), input.as_bytes()).await?)
}

/// The same, inside a network namespace.
pub(crate) async fn output_within(
    namespace: &Path,
    program: &Path,
    arguments: &[&str],
    input: &str,
) -> io::Result<String> {
    let runtime = tokio::runtime::Handle::current();
    let child = crate::within(namespace, || {
        let _entered = runtime.enter();
        start(Command::new(program).args(arguments))
    })?;
    judged(program, finish(child, input.as_bytes()).await?)
}

fn judged(program: &Path, output: Output) -> io::Result<String> {
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    Err(io::Error::other(format!("{} failed: {}", program.display(), complaint.trim())))
}
