//! One container, from its start to its end, through restarts of the agent and of the engine.
//!
//! Promise: a file names the container before it starts. Its output is taken by a supervisor that
//! attaches before then, so none is lost or repeated while the agent is away.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{fs, io};

use bollard::models::ContainerInspectResponse;
use bollard::query_parameters::KillContainerOptions;
use futures::StreamExt;
use futures::future::BoxFuture;
use rustix::fs::{Mode, OFlags};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use super::engine::{Engine, RETRY, explain, status_of};
use crate::process::ProcessId;
use crate::supervisor::wire::{Relay, VERSION};
use crate::{DriverAddress, ExecIo, Exit, Found, Handle, Logs, RunId, Signal, StartError, Usage};

/// The engine ends a container's stream with the container. This bounds the wait if it does not.
const LAST_OUTPUT: Duration = Duration::from_secs(10);

/// What is stored about a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Facts {
    format: u32,
    pub id: String,
    /// The agent that made it, which tells whether the host has restarted since.
    maker: ProcessId,
    /// The log directory, and the files in it.
    logs: Option<(PathBuf, Logs)>,
    tty: bool,
    advertises_ipv6: bool,
    #[serde(default)]
    started: Option<Started>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Started {
    at: SystemTime,
    process: Option<ProcessId>,
    address: Option<DriverAddress>,
    #[serde(default)]
    awaits_dns_in: Option<PathBuf>,
    stop_signal: String,
}

impl Facts {
    pub(super) fn new(
        id: String,
        logs: Option<(PathBuf, Logs)>,
        tty: bool,
        advertises_ipv6: bool,
    ) -> io::Result<Self> {
        let maker = ProcessId::of(rustix::process::getpid())?;
        Ok(Self { format: VERSION, id, maker, logs, tty, advertises_ipv6, started: None })
    }
}

pub(super) fn is_running(container: &ContainerInspectResponse) -> bool {
    container
        .state
        .as_ref()
        .is_some_and(|state| state.running == Some(true) || state.paused == Some(true))
}

/// The engine may count PIDs in another namespace, so a number is trusted only if the process
/// that it names here is in the container's cgroup.
pub(super) fn own_pid(pid: Option<i64>, container: &str) -> Option<Pid> {
    let pid = Pid::from_raw(pid?.try_into().ok()?)?;
    let cgroups = fs::read_to_string(format!("/proc/{}/cgroup", pid.as_raw_pid())).ok()?;
    (!container.is_empty() && cgroups.contains(container)).then_some(pid)
}

/// Engines give the year 1 for what has not happened.
fn time(text: Option<&String>) -> Option<SystemTime> {
    let nanos = text?.parse::<jiff::Timestamp>().ok()?.as_nanosecond();
    Some(UNIX_EPOCH + Duration::from_nanos(nanos.try_into().ok()?))
}

#[derive(Clone)]
pub(super) struct Run {
    pub engine: Arc<Engine>,
    pub run: RunId,
    pub facts: Facts,
}

impl Run {
    /// `None` if the run never got as far as a container.
    pub(super) fn open(engine: &Arc<Engine>, run: &RunId) -> io::Result<Option<Self>> {
        let path = engine.supervisors.container_path(run);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other?,
        };
        // Only a power cut tears the file, and that has ended the container.
        match serde_json::from_slice::<Facts>(&bytes) {
            Ok(Facts { format, .. }) if format > VERSION => Err(io::Error::other(format!(
                "{} has format {format}, and this waggon reads up to {VERSION}",
                path.display()
            ))),
            facts => {
                Ok(facts.ok().map(|facts| Self { engine: engine.clone(), run: run.clone(), facts }))
            }
        }
    }

    fn save(&self) -> io::Result<()> {
        let path = self.engine.supervisors.container_path(&self.run);
        let fresh = path.with_extension("new");
        fs::write(&fresh, serde_json::to_vec(&self.facts)?)?;
        fs::rename(fresh, path)
    }

    pub(super) async fn start(mut self) -> Result<Arc<dyn Handle>, StartError> {
        self.save()?;
        self.relay("POST", "attach?stream=1&stdout=1&stderr=1").await?;
        let start = async { self.engine.api()?.start_container(&self.facts.id, None).await };
        if let Err(error) = start.await {
            self.end_relay().await;
            let why = format!("cannot start the container: {}", self.engine.trouble(&error));
            // The engine says 400 when the program cannot be found or run.
            let is_final = status_of(&error) == Some(400);
            return Err(if is_final { StartError::Launch(why) } else { StartError::Engine(why) });
        }
        let found = self.engine.inspect(&self.facts.id).await.ok().flatten();
        self.note_start(found.unwrap_or_default());
        Ok(Arc::new(self))
    }

    fn note_start(&mut self, container: ContainerInspectResponse) {
        let (state, wants_v6) = (container.state.unwrap_or_default(), self.facts.advertises_ipv6);
        let networks = container.network_settings.and_then(|it| it.networks).unwrap_or_default();
        let address = networks.into_iter().find_map(|(name, endpoint)| {
            let v6 = endpoint.global_ipv6_address.filter(|ip| wants_v6 && !ip.is_empty());
            // A network that somebody has set up is taken to reach other hosts, as on Nomad.
            let advertise = v6.is_some() || !["bridge", "podman"].contains(&name.as_str());
            Some(DriverAddress { ip: v6.or(endpoint.ip_address)?.parse().ok()?, advertise })
        });
        let pid = own_pid(state.pid, &self.facts.id);
        let servers = container.host_config.and_then(|host| host.dns).unwrap_or_default();
        // An image that is a name server needs port 53 for itself.
        let mut exposed = container.config.iter().flat_map(|it| it.exposed_ports.iter().flatten());
        let awaits_dns = address.is_some()
            && servers.first() == Some(&crate::Dns::AGENT.to_string())
            && !exposed.any(|port| port.starts_with("53/"));
        let namespace = |pid: Pid| format!("/proc/{}/ns/net", pid.as_raw_pid()).into();
        let signal = container.config.and_then(|config| config.stop_signal);
        self.facts.started = Some(Started {
            at: time(state.started_at.as_ref()).unwrap_or_else(SystemTime::now),
            awaits_dns_in: pid.filter(|_| awaits_dns).map(namespace),
            process: pid.and_then(|pid| ProcessId::of(pid).ok()),
            address,
            stop_signal: signal.filter(|name| !name.is_empty()).unwrap_or("SIGTERM".to_owned()),
        });
        // If it is not stored, the next agent asks the engine again.
        let _ = self.save();
    }

    pub(super) async fn recover(mut self) -> Found {
        if !self.facts.maker.is_from_this_boot() {
            return Found::Rebooted;
        }
        if self.facts.started.is_none() {
            let found =
                self.engine.inspect(&self.facts.id).await.ok().flatten().unwrap_or_default();
            if time(found.state.as_ref().and_then(|state| state.started_at.as_ref())).is_none() {
                self.end_relay().await;
                return Found::NeverStarted;
            }
            self.note_start(found);
        }
        Found::Running(Arc::new(self))
    }

    /// Starts a supervisor that copies the answer to a request about the container into the logs.
    async fn relay(&self, method: &str, request: &str) -> Result<(), StartError> {
        let Some((dir, logs)) = self.facts.logs.clone() else { return Ok(()) };
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let dir = rustix::fs::open(dir, flags, Mode::empty()).map_err(io::Error::from)?;
        let request = format!("{method} /containers/{}/{request}", self.facts.id);
        let endpoint = self.engine.options.endpoint.clone();
        let relay = Relay { endpoint, request, is_framed: !self.facts.tty, logs };
        match self.engine.supervisors.relay(&self.run, dir.as_fd(), relay).await {
            Err(StartError::Launch(why)) => Err(StartError::Engine(why)),
            other => other,
        }
    }

    async fn supervisor(&self) -> Found {
        self.engine.supervisors.recover(&self.run).await.unwrap_or(Found::NeverStarted)
    }

    async fn end_relay(&self) {
        if let Found::Running(supervisor) = self.supervisor().await {
            supervisor.signal(Signal::KILL).await;
            supervisor.wait().await;
        }
    }

    /// An engine that restarts under a running container breaks its stream. What came since then
    /// is in the engine's own log.
    async fn resume_relay(&self, alive_at: SystemTime) {
        let Found::Ended { exit, .. } = self.supervisor().await else { return };
        // A stream also ends with its container, a moment before the engine says so.
        if exit.at + RETRY / 2 < alive_at {
            let since = exit.at.duration_since(UNIX_EPOCH).unwrap_or_default();
            let since = format!("{}.{:09}", since.as_secs(), since.subsec_nanos());
            let request = format!("logs?follow=1&stdout=1&stderr=1&since={since}");
            if let Err(error) = self.relay("GET", &request).await {
                tracing::warn!(run = %self.run, "the rest of its output is lost: {error}");
            }
        }
    }

    async fn until_exit(&self) -> Exit {
        let mut code = None;
        loop {
            match self.engine.inspect(&self.facts.id).await {
                Ok(Some(container)) if is_running(&container) => {
                    self.resume_relay(SystemTime::now()).await;
                    let was_told = code.is_some();
                    code = self.wait_for_code().await;
                    if code.is_none() || was_told {
                        tokio::time::sleep(RETRY).await;
                    }
                }
                Ok(Some(container)) => {
                    let state = container.state.unwrap_or_default();
                    let at = time(state.finished_at.as_ref()).unwrap_or_else(SystemTime::now);
                    self.resume_relay(at).await;
                    let code = state.exit_code.or(code).unwrap_or(-1) as i32;
                    let oom_killed = code != 0 && state.oom_killed == Some(true);
                    return Exit { code, signal: 0, oom_killed, lost: None, at };
                }
                Ok(None) => return exit_with(code, "its container was removed"),
                Err(error) if self.has_vanished() => {
                    // Podman passes through states that Docker's API has no name for.
                    let code = if code.is_none() { self.wait_for_code().await } else { code };
                    return exit_with(code, self.engine.trouble(&error));
                }
                Err(_) => tokio::time::sleep(RETRY).await,
            }
        }
    }

    fn process(&self) -> Option<&ProcessId> {
        self.facts.started.as_ref()?.process.as_ref()
    }

    fn has_vanished(&self) -> bool {
        self.process().is_some_and(|process| !process.is_alive())
    }

    /// `None` if the connection ends first.
    async fn wait_for_code(&self) -> Option<i64> {
        let api = self.engine.api().ok()?;
        match api.wait_container(&self.facts.id, None).boxed().next().await? {
            Ok(ended) => Some(ended.status_code),
            Err(bollard::errors::Error::DockerContainerWaitError { code, .. }) => Some(code),
            Err(_) => None,
        }
    }

    /// It returns at once. If the engine is away, the signal waits for it.
    fn send(&self, signal: String) {
        let run = self.clone();
        tokio::spawn(async move {
            loop {
                let options = Some(KillContainerOptions { signal: signal.clone() });
                match async { run.engine.api()?.kill_container(&run.facts.id, options).await }.await
                {
                    Err(error) if status_of(&error).is_none() && !run.has_vanished() => {
                        if let Some(process) = run.process().filter(|_| signal == "SIGKILL") {
                            process.kill_session();
                        }
                        tokio::time::sleep(RETRY).await;
                    }
                    Err(error) => {
                        return tracing::debug!(run = %run.run, "{signal}: {}", explain(&error));
                    }
                    Ok(()) => return,
                }
            }
        });
    }
}

fn exit_with(code: Option<i64>, otherwise: impl Into<String>) -> Exit {
    let lost = Exit::lost(otherwise);
    code.map_or(lost.clone(), |code| Exit { code: code as i32, lost: None, ..lost })
}

impl Handle for Run {
    fn started_at(&self) -> SystemTime {
        self.facts.started.as_ref().map_or_else(SystemTime::now, |started| started.at)
    }

    fn address(&self) -> Option<DriverAddress> {
        self.facts.started.as_ref()?.address
    }

    fn awaits_dns_in(&self) -> Option<PathBuf> {
        let started = self.facts.started.as_ref()?;
        started
            .awaits_dns_in
            .clone()
            .filter(|_| started.process.as_ref().is_some_and(ProcessId::is_alive))
    }

    fn wait(&self) -> BoxFuture<'_, Exit> {
        Box::pin(async {
            let exit = self.until_exit().await;
            if let Found::Running(supervisor) = self.supervisor().await
                && tokio::time::timeout(LAST_OUTPUT, supervisor.wait()).await.is_err()
            {
                self.end_relay().await;
            }
            exit
        })
    }

    fn signal(&self, signal: Signal) -> BoxFuture<'_, ()> {
        Box::pin(async move { self.send(signal.to_string()) })
    }

    fn ask_to_stop(&self) -> BoxFuture<'_, ()> {
        let signal = self.facts.started.as_ref().map_or("SIGTERM", |started| &started.stop_signal);
        Box::pin(async move { self.send(signal.to_owned()) })
    }

    fn usage(&self) -> BoxFuture<'_, io::Result<Usage>> {
        Box::pin(self.engine.usage(&self.facts.id))
    }

    fn exec(&self, argv: Vec<String>, io: ExecIo) -> BoxFuture<'_, io::Result<Exit>> {
        Box::pin(super::inside::exec(&self.engine, &self.facts.id, argv, io))
    }
}
