//! Runs a proxy as a supervised process of this binary, whether or not `raw_exec` is enabled.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use serde_json::json;
use waggon_drivers::{
    Driver, DriverStatus, Found, Handle, Isolation, RawExec, RawExecOptions, RunId, StartError,
    Supervisors, TaskSpec,
};
use waggon_mesh::proxy::{PROXY_ARGUMENT, READY_FILE};
use waggon_model::job::PROXY_DRIVER;

/// A proxy listens within milliseconds. If one is stuck, its check fails and its tasks go on.
const READY_PATIENCE: Duration = Duration::from_secs(10);
const READY_LOOK: Duration = Duration::from_millis(5);

pub(crate) struct ProxyDriver(RawExec);

impl ProxyDriver {
    pub(crate) fn new(supervisors: Arc<Supervisors>) -> Self {
        let options = RawExecOptions { enabled: true, ..RawExecOptions::default() };
        Self(RawExec { options, supervisors })
    }
}

impl Driver for ProxyDriver {
    fn name(&self) -> &'static str {
        PROXY_DRIVER
    }

    fn status(&self) -> BoxFuture<'_, DriverStatus> {
        self.0.status()
    }

    fn isolation(&self) -> Isolation {
        Isolation::None
    }

    /// It reads what strangers send, so it has no rights on the host.
    fn default_user(&self) -> Option<&'static str> {
        Some("nobody")
    }

    /// Nothing of the job decides what runs, or with which environment. It has started once it
    /// listens, so that the first call of a task does not come too early.
    fn start(&self, mut task: TaskSpec) -> BoxFuture<'_, Result<Arc<dyn Handle>, StartError>> {
        task.config =
            [("command".into(), json!("/proc/self/exe")), ("args".into(), json!([PROXY_ARGUMENT]))]
                .into();
        task.env.clear();
        let mark = task.task_dir.join(READY_FILE);
        Box::pin(async move {
            // It is in memory, so neither this nor looking for it blocks.
            let _ = std::fs::remove_file(&mark);
            let proxy = self.0.start_listener(task).await?;
            let ready = async {
                while mark.symlink_metadata().is_err() {
                    tokio::time::sleep(READY_LOOK).await;
                }
            };
            tokio::select! {
                _ = tokio::time::timeout(READY_PATIENCE, ready) => {}
                _ = proxy.wait() => {}
            }
            Ok(proxy)
        })
    }

    fn recover<'a>(&'a self, run: &'a RunId) -> BoxFuture<'a, io::Result<Found>> {
        self.0.recover(run)
    }

    fn kill<'a>(&'a self, run: &'a RunId) -> BoxFuture<'a, ()> {
        self.0.kill(run)
    }

    fn forget(&self, run: &RunId) {
        self.0.forget(run);
    }
}
