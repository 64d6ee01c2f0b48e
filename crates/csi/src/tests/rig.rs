//! A plugin and servers that a test plays, with a node's plugins and volumes between them.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use rustix::mount::UnmountFlags;
use tokio::net::UnixListener;
use tokio::sync::watch;
use tonic::{Code, Status};
use waggon_model::job::{CsiPluginType, Volume};
use waggon_model::storage::{CsiSpec, Provisioned, VolumeKey, VolumeSecrets, VolumeUse};
use waggon_model::{AllocId, NodeId, NodeInfo, Secret, TaskName};
use waggon_node::{Background, NodeDescription, ServerLink, ServersClock, SystemClock};
use waggon_protocol::storage_link::*;
use waggon_protocol::*;

use crate::{Health, HealthWatch, Layout, MountRequest, PluginTask, Plugins, Volumes};
use crate::{messages as csi, mount_table};

pub(super) const PASSWORD: &str = "sesame-1234";

/// As root, the test program takes a mount namespace of its own, to keep its mounts off the machine.
#[allow(unsafe_code)]
#[unsafe(link_section = ".init_array")]
#[used]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn entry() {
        use rustix::mount::MountPropagationFlags as Flags;
        if rustix::process::geteuid().is_root() {
            // SAFETY: no other thread exists yet.
            unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNS) }.unwrap();
            rustix::mount::mount_change("/", Flags::PRIVATE | Flags::REC).unwrap();
        }
    }
    entry
};

pub(super) async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(20), future).await.expect("it never happened")
}

#[derive(Clone, PartialEq)]
pub(super) enum Order {
    Fail(Code, String),
    Hang,
    /// It answers with these bytes, and does nothing.
    Answer(Vec<u8>),
}

#[derive(Default)]
pub(super) struct World {
    pub orders: BTreeMap<&'static str, Order>,
    /// The calls about volumes that have begun.
    pub calls: Vec<String>,
    pub attached_at: u64,
    pub are_servers_away: bool,
    pub reported: Option<String>,
}

pub(super) struct Rig {
    temp: tempfile::TempDir,
    pub world: watch::Sender<World>,
}

/// One run of an agent.
pub(super) struct Agent {
    pub description: NodeDescription,
    pub plugins: Arc<Plugins>,
    pub volumes: Arc<Volumes>,
    pub background: Background,
}

impl Rig {
    pub(super) fn new() -> Arc<Self> {
        let rig = Arc::new(Self { temp: tempfile::tempdir().unwrap(), world: Default::default() });
        fs::create_dir(rig.disk()).unwrap();
        fs::write(rig.disk().join("row"), "kept").unwrap();
        let (listener, served) = (UnixListener::bind(rig.task(1).socket()).unwrap(), rig.clone());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let rig = served.clone();
                let answer = hyper::service::service_fn(move |request| rig.clone().answer(request));
                let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
                tokio::spawn(server.serve_connection(TokioIo::new(stream), answer));
            }
        });
        rig
    }

    /// Gives `None` unless the test may mount.
    pub(super) fn for_mounting() -> Option<Arc<Self>> {
        rustix::process::geteuid().is_root().then(Self::new)
    }

    pub(super) fn disk(&self) -> PathBuf {
        self.temp.path().join("disk")
    }

    pub(super) fn layout(&self) -> Layout {
        Layout::new(self.temp.path()).unwrap()
    }

    pub(super) fn task(&self, alloc: u128) -> PluginTask {
        PluginTask {
            id: "disks".into(),
            kind: CsiPluginType::Monolith,
            alloc: AllocId::from_u128(alloc),
            task: TaskName::new("plugin"),
            socket_dir: self.temp.path().to_owned(),
            dir_in_task: self.layout().plugin_dir(CsiPluginType::Monolith, "disks"),
        }
    }

    pub(super) fn agent(self: &Arc<Self>, boot: &str) -> Agent {
        let description = NodeDescription::new(NodeInfo::bare(NodeId::MIN, "one"));
        let background = Background::default();
        let plugins = Arc::new(Plugins::new(description.clone(), background.clone()));
        let link = Arc::new(ServerLink {
            node: NodeId::MIN,
            secret: Secret::new("s"),
            servers: Arc::new(Servers(self.clone(), router())),
            clock: ServersClock::new(Arc::new(SystemClock)),
            connected: watch::Sender::new(true),
            uses_acls: false.into(),
        });
        let volumes = Volumes::open(self.layout(), plugins.clone(), link, Some(boot.into()));
        Agent { description, plugins, volumes: Arc::new(volumes.unwrap()), background }
    }

    /// The plugin counts as healthy for as long as the result is kept.
    pub(super) async fn start_plugin(&self, agent: &Agent, alloc: u128) -> HealthWatch {
        fs::create_dir_all(self.task(alloc).dir_in_task).unwrap();
        agent.plugins.add(self.task(alloc));
        let mut watch = HealthWatch::new(agent.plugins.clone(), self.task(alloc), None);
        assert_eq!(soon(watch.next()).await, Health::Gained);
        watch
    }

    pub(super) fn order(&self, call: &'static str, order: Order) {
        self.world.send_modify(|world| drop(world.orders.insert(call, order)));
    }

    pub(super) fn heal(&self) {
        self.world.send_modify(|world| world.orders.clear());
    }

    pub(super) async fn until(&self, test: impl Fn(&World) -> bool) {
        soon(self.world.subscribe().wait_for(test)).await.unwrap();
    }

    /// Returns the calls since the last time, less `Node` and `Volume`.
    pub(super) fn take_calls(&self) -> String {
        let mut calls = Vec::new();
        self.world.send_modify(|world| calls = std::mem::take(&mut world.calls));
        calls.join(" ").replace("Node", "").replace("Volume", "")
    }

    pub(super) fn mounts(&self) -> Vec<PathBuf> {
        let paths = mount_table::read().unwrap().into_iter().map(|mount| mount.path);
        paths.filter(|path| path.starts_with(self.layout().root())).collect()
    }

    /// Does to the mounts what a reboot does.
    pub(super) fn drop_mounts(&self) {
        for path in self.mounts() {
            rustix::mount::unmount(path, UnmountFlags::DETACH).unwrap();
        }
    }

    async fn answer(
        self: Arc<Self>,
        request: http::Request<Incoming>,
    ) -> Result<http::Response<tonic::body::Body>, Infallible> {
        let call = request.uri().path().rsplit('/').next().unwrap().to_owned();
        let message = request.collect().await.unwrap().to_bytes().slice(5..);
        if call.contains("Volume") {
            self.world.send_modify(|world| world.calls.push(call.clone()));
        }
        self.until(|world| world.orders.get(&*call) != Some(&Order::Hang)).await;
        let order = self.world.borrow().orders.get(&*call).cloned();
        let reply = match order {
            Some(Order::Fail(code, words)) => return Ok(Status::new(code, words).into_http()),
            Some(Order::Answer(reply)) => reply,
            _ => self.work(&call, message),
        };
        let framed = [&[0][..], &(reply.len() as u32).to_be_bytes(), &reply].concat();
        let status = http::HeaderMap::from_iter([(Status::GRPC_STATUS, 0.into())]);
        let frames = [Frame::data(Bytes::from(framed)), Frame::trailers(status)];
        let body = StreamBody::new(futures::stream::iter(frames.map(Ok::<_, Infallible>)));
        Ok(http::Response::new(tonic::body::Body::new(body)))
    }

    fn work(&self, call: &str, request: Bytes) -> Vec<u8> {
        let bind = |source: PathBuf, target: String| {
            if !self.mounts().contains(&PathBuf::from(&target)) {
                fs::create_dir_all(&target).unwrap();
                rustix::mount::mount_bind(source, target).unwrap();
            }
        };
        match call {
            "GetPluginCapabilities" | "NodeGetCapabilities" => {
                return b"\n\x04\n\x02\x08\x01".into();
            }
            "ControllerGetCapabilities" => {
                return b"\n\x04\n\x02\x08\x01\n\x04\n\x02\x08\x02\n\x04\n\x02\x08\x03".into();
            }
            "NodeGetInfo" => return b"\n\x03one\x10\x08".into(),
            "NodeStageVolume" => {
                bind(self.disk(), csi::NodeStage::decode(request).unwrap().staging_target_path);
            }
            "NodePublishVolume" => {
                let request = csi::NodePublish::decode(request).unwrap();
                bind(request.staging_target_path.into(), request.target_path);
            }
            "NodeUnpublishVolume" | "NodeUnstageVolume" => {
                let path = csi::NodeUndo::decode(request).unwrap().path;
                let _ = rustix::mount::unmount(path, UnmountFlags::empty());
            }
            _ => {}
        }
        Vec::new()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.drop_mounts();
    }
}

pub(super) fn request(alloc: u128, volume: &str) -> MountRequest {
    MountRequest {
        alloc: AllocId::from_u128(alloc),
        volume: VolumeKey::new(waggon_model::Namespace::new("default"), volume),
        plugin: "disks".into(),
        usage: VolumeUse::of(&Volume::default()),
        options: Default::default(),
    }
}

pub(super) fn handle(key: VolumeKey) -> VolumeHandle {
    let provisioned = Provisioned { external_id: key.id.to_string(), ..Default::default() };
    let spec = CsiSpec {
        name: key.id.clone(),
        key,
        plugin: "disks".into(),
        capabilities: Vec::new(),
        fs_type: String::new(),
        parameters: Default::default(),
        size: Default::default(),
        topology: Default::default(),
        snapshot_id: String::new(),
        clone_id: String::new(),
    };
    let secrets = [("key".to_owned(), PASSWORD.to_owned())].into();
    let mount_flags = vec!["noatime,password=hunter2".to_owned()];
    VolumeHandle { spec, provisioned, secrets: VolumeSecrets { secrets, mount_flags } }
}

struct Servers(Arc<Rig>, Router<Rig>);

impl Service for Servers {
    fn call(&self, call: Call) -> BoxFuture<'_, Result<Answer, Error>> {
        self.1.dispatch(self.0.clone(), call)
    }
}

impl Guard for Rig {
    fn check<'a>(
        &'a self,
        _: Need<'a>,
        _: &'a Options,
        _: &'a Caller,
    ) -> BoxFuture<'a, Result<Arc<Grants>, Error>> {
        Box::pin(async move { Ok(Arc::new(Grants::everything())) })
    }
}

fn router() -> Router<Rig> {
    let mut router = Router::<Rig>::default();
    router.on(|rig, allowed: Allowed<AwaitMount>| async move {
        let World { attached_at, are_servers_away, .. } = *rig.world.borrow();
        let volume = handle(allowed.request.volume);
        let grant = MountGrant {
            volume,
            publish_context: Default::default(),
            attached_at,
            must_expand: false,
        };
        match are_servers_away {
            true => Err(Error::unavailable("no leader")),
            false => Ok(MountVerdict::Mount(grant.into())),
        }
    });
    router.on(|rig, allowed: Allowed<ReportMount>| async move {
        rig.world.send_modify(|world| world.reported = allowed.request.error);
        Ok(())
    });
    router
}
