//! Runs a proxy as a supervised process of this binary, whether or not `raw_exec` is enabled.

use std::io;
use std::sync::Arc;

use futures::future::BoxFuture;
use serde_json::json;
use waggon_drivers::{
    Driver, DriverStatus, Found, Handle, Isolation, RawExec, RawExecOptions, RunId, StartError,
    Supervisors, TaskSpec,
};
use waggon_mesh::proxy::PROXY_ARGUMENT;
use waggon_model::job::PROXY_DRIVER;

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

    /// Nothing of the job decides what runs, or with which environment.
    fn start(&self, mut task: TaskSpec) -> BoxFuture<'_, Result<Arc<dyn Handle>, StartError>> {
        task.config =
            [("command".into(), json!("/proc/self/exe")), ("args".into(), json!([PROXY_ARGUMENT]))]
                .into();
        task.env.clear();
        Box::pin(self.0.start_listener(task))
    }

    fn recover<'a>(&'a self, run: &'a RunId) -> BoxFuture<'a, io::Result<Found>> {
        self.0.recover(run)
    }

    fn forget(&self, run: &RunId) {
        self.0.forget(run);
    }
}
