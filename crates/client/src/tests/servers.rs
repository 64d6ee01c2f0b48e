//! Servers that a test plays by hand, and a client with real supervisors below it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};
use tokio::sync::watch;
use waggon_model::job::Job;
use waggon_model::{Alloc, AllocId, ClientStatus, ClusterId, Epoch, NodeInfo, Report, TaskName};
use waggon_protocol::alloc_fs::{LogStream, Position, ReadLogs};
use waggon_protocol::node_link::*;
use waggon_protocol::*;

use crate::steps::Step;
use crate::{Client, Config, Platform};

/// The spawner is this test program, which has no `main` of its own to call the entry from. As
/// root the program also takes its own mount namespace, to keep `secrets/` mounts off the machine.
#[allow(unsafe_code)]
#[unsafe(link_section = ".init_array")]
#[used]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn entry() {
        use rustix::mount::MountPropagationFlags as Flags;
        crate::supervise_if_asked();
        crate::stand_by_if_asked()
            .or_else(crate::render_if_asked)
            .inspect(|_| std::process::exit(0));
        if rustix::process::geteuid().is_root() {
            // SAFETY: no other thread exists yet.
            unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNS) }.unwrap();
            rustix::mount::mount_change("/", Flags::PRIVATE | Flags::REC).unwrap();
        }
    }
    entry
};

#[derive(Clone)]
pub(super) struct State {
    pub stamp: Stamp,
    pub allocs: BTreeMap<AllocId, (Alloc, Arc<Job>)>,
    pub node: Option<Arc<NodeInfo>>,
    pub registrations: u32,
}

pub(super) struct Servers {
    pub state: watch::Sender<State>,
}

impl Guard for Servers {
    fn check<'a>(
        &'a self,
        _: Need<'a>,
        _: &'a Options,
        _: &'a Caller,
    ) -> BoxFuture<'a, Result<Arc<Grants>, Error>> {
        Box::pin(async move { Ok(Arc::new(Grants::everything())) })
    }
}

struct Link(Arc<Servers>, Router<Servers>);

impl Service for Link {
    fn call(&self, call: Call) -> BoxFuture<'_, Result<Answer, Error>> {
        self.1.dispatch(self.0.clone(), call)
    }
}

fn link(servers: Arc<Servers>) -> Link {
    let lease = || Lease {
        has_storage: true,
        ttl: Duration::from_secs(10),
        servers: Vec::new(),
        time: None,
        uses_acls: false,
    };
    let mut router = Router::<Servers>::default();
    router.on(move |servers, allowed: Allowed<RegisterNode>| async move {
        servers.state.send_modify(|state| {
            state.node = Some(allowed.info.clone());
            state.registrations += 1;
        });
        Ok(Registered {
            stamp: servers.state.borrow().stamp,
            lease: lease(),
            dns_label: None,
            uses_acls: false,
        })
    });
    router.on(move |_, _: Allowed<Heartbeat>| async move { Ok(lease()) });
    router.on(|servers, allowed: Allowed<ReportAllocs>| async move {
        servers.state.send_modify(|state| {
            for (id, report) in allowed.request.reports {
                state.allocs.entry(id).and_modify(|(alloc, _)| alloc.report = Some(report));
            }
        });
        Ok(())
    });
    router.on_stream(|servers, _: Allowed<WatchAssignment>| async move {
        let next = |(mut states, sent): (watch::Receiver<State>, Option<Stamp>)| async move {
            let state = states.wait_for(|state| Some(state.stamp) != sent).await.ok()?.clone();
            let (allocs, jobs) = (state.allocs.into_values())
                .map(|(alloc, job)| {
                    (
                        Arc::new(alloc.clone()),
                        (alloc.revision, Arc::new(waggon_protocol::Packed::new(job))),
                    )
                })
                .unzip();
            let whole =
                Assignment { stamp: state.stamp, whole: true, allocs, jobs, removed: Vec::new() };
            Some((Ok(whole), (states, Some(state.stamp))))
        };
        Ok(((), futures::stream::unfold((servers.state.subscribe(), None), next).boxed()))
    });
    Link(servers, router)
}

pub(super) async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(20), future).await.expect("it never happened")
}

pub(super) struct Rig {
    pub temp: tempfile::TempDir,
    pub servers: Arc<Servers>,
}

impl Rig {
    pub(super) fn new() -> Self {
        let stamp = Stamp { cluster: ClusterId::MIN, epoch: Epoch::MIN, index: 100 };
        let state = State { stamp, allocs: BTreeMap::new(), node: None, registrations: 0 };
        let servers = Arc::new(Servers { state: watch::Sender::new(state) });
        Self { temp: tempfile::tempdir().unwrap(), servers }
    }

    pub(super) fn config(&self) -> Config {
        let mut config = Config { cgroup_parent: None, ..Config::new(self.temp.path()) };
        let options = [("driver.raw_exec.enable".to_owned(), "1".to_owned())].into();
        config.drivers = waggon_drivers::built_in().configure(&BTreeMap::new(), &options).unwrap();
        (config.gc.disk_usage_threshold, config.gc.inode_usage_threshold) = (100.0, 100.0);
        config
    }

    pub(super) async fn try_start(&self, config: Config) -> Result<Arc<Client>, crate::StartError> {
        Client::start(config, Arc::new(link(self.servers.clone()))).await
    }

    pub(super) async fn start_on(&self, platform: Platform) -> Arc<Client> {
        let servers = Arc::new(link(self.servers.clone()));
        Client::start_on(platform, self.config(), servers).await.unwrap()
    }

    /// Starts a client that has one more set-up step.
    pub(super) async fn start_with(&self, step: impl Step) -> Arc<Client> {
        let servers = Arc::new(link(self.servers.clone()));
        let started = Client::start_with_steps(
            Platform::real(),
            self.config(),
            servers,
            vec![Box::new(step)],
        );
        started.await.unwrap()
    }

    pub(super) async fn start(&self) -> Arc<Client> {
        self.try_start(self.config()).await.unwrap()
    }

    pub(super) fn change(&self, change: impl FnOnce(&mut State)) {
        self.servers.state.send_modify(|state| {
            state.stamp.index += 1;
            change(state);
        });
    }

    pub(super) fn assign(&self, alloc: Alloc, job: &Job) -> AllocId {
        let id = alloc.id;
        self.change(|state| drop(state.allocs.insert(id, (alloc, Arc::new(job.clone())))));
        id
    }

    pub(super) fn edit(&self, id: AllocId, edit: impl FnOnce(&mut Alloc)) {
        self.change(|state| edit(&mut state.allocs.get_mut(&id).unwrap().0));
    }

    pub(super) async fn until(&self, test: impl Fn(&State) -> bool) -> State {
        soon(self.servers.state.subscribe().wait_for(test)).await.unwrap().clone()
    }

    pub(super) async fn report(&self, id: AllocId, test: impl Fn(&Report) -> bool) -> Arc<Report> {
        let state =
            self.until(|state| state.allocs[&id].0.report.as_deref().is_some_and(&test)).await;
        state.allocs[&id].0.report.clone().unwrap()
    }

    pub(super) async fn status(&self, id: AllocId, status: ClientStatus) -> Arc<Report> {
        let report =
            self.report(id, |report| report.status == status || report.status.has_ended()).await;
        assert_eq!(report.status, status, "{report:#?}");
        report
    }
}

/// Follows the output of task `app` until it holds `text`, or to its end if `text` is None.
pub(super) async fn output(client: &Client, alloc: AllocId, text: Option<&str>) -> String {
    let (task, stream, from) = (TaskName::new("app"), LogStream::Stdout, Position::AfterStart(0));
    let request = ReadLogs { alloc, task, stream, from, follow: true };
    let ((), mut chunks) =
        soon((client as &dyn Service).open(request, Options::default())).await.unwrap();
    let mut seen = String::new();
    while !text.is_some_and(|text| seen.contains(text))
        && let Some(chunk) = soon(chunks.try_next()).await.unwrap()
    {
        seen += str::from_utf8(&chunk.data).unwrap();
    }
    seen
}
