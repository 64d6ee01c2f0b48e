//! A plugin's health, and calls at its controller.

use std::time::Duration;

use tonic::Code;
use waggon_model::AllocId;
use waggon_protocol::storage_link::{ControllerCall, ControllerReply};
use waggon_protocol::{Error, ErrorKind};

use super::rig::{Agent, Order, PASSWORD, Rig, handle, request, soon};
use crate::{Health, HealthWatch, PluginTask};

fn attach(volume: &str) -> ControllerCall {
    let volume = handle(request(1, volume).volume).into();
    ControllerCall::Attach { volume, external_node: "one".into(), capability: Default::default() }
}

fn detach(volume: &str) -> ControllerCall {
    let (external_id, external_node) = (volume.to_owned(), "one".into());
    ControllerCall::Detach { external_id, external_node, secrets: Default::default() }
}

async fn call(agent: &Agent, call: ControllerCall) -> Result<ControllerReply, Error> {
    soon(agent.plugins.call_controller("disks", call)).await
}

#[tokio::test]
async fn the_node_lists_the_newest_task_of_a_plugin_that_is_healthy() {
    let rig = Rig::new();
    let agent = rig.agent("boot");
    let listed = || {
        let plugin = agent.description.get().storage.nodes.get("disks").cloned()?;
        Some((plugin.alloc, plugin.healthy, plugin.service.max_volumes))
    };
    let [old, new] = [1, 2].map(AllocId::from_u128);
    agent.plugins.add(rig.task(1));
    assert_eq!(listed(), Some((old, false, 0)));
    let _first = rig.start_plugin(&agent, 1).await;
    agent.plugins.add(rig.task(2));
    assert_eq!(listed(), Some((old, true, 8)));
    let second = rig.start_plugin(&agent, 2).await;
    agent.plugins.remove(old);
    assert_eq!(listed(), Some((new, true, 8)));
    drop(second);
    assert_eq!(listed(), Some((new, false, 8)));
    assert_eq!(call(&agent, attach("db")).await.unwrap_err().kind, ErrorKind::Unavailable);
    agent.plugins.remove(new);
    assert!(agent.description.get().storage.is_empty());
}

#[tokio::test]
async fn a_plugin_that_hangs_is_overdue_and_a_link_is_no_socket() {
    let rig = Rig::new();
    let agent = rig.agent("boot");
    let overdue = async |task| {
        let limit = Some(Duration::from_millis(100));
        soon(HealthWatch::new(agent.plugins.clone(), task, limit).next()).await
    };
    let linked = PluginTask { socket_dir: rig.disk(), ..rig.task(1) };
    std::os::unix::fs::symlink(rig.task(1).socket(), linked.socket()).unwrap();
    assert!(matches!(overdue(linked).await, Health::Overdue(why) if why.contains("not a socket")));
    rig.order("NodeGetInfo", Order::Hang);
    assert!(matches!(overdue(rig.task(1)).await, Health::Overdue(_)));
}

#[tokio::test]
async fn only_a_plugins_own_final_word_is_a_refusal_and_it_holds_no_secret() {
    use ErrorKind::{Interrupted, Invalid};
    let rig = Rig::new();
    let agent = rig.agent("boot");
    let _plugin = rig.start_plugin(&agent, 1).await;
    let quote = format!("mount -o noatime,password=hunter2\nwith {PASSWORD}");
    for (order, kind, words) in [
        (Order::Fail(Code::Internal, quote), Invalid, "mount -o noatime,password=*** with ***"),
        (Order::Fail(Code::Internal, "é".repeat(20_000)), Invalid, "éé"),
        (Order::Fail(Code::Aborted, "pending".into()), Interrupted, "(Aborted): pending"),
        (Order::Answer(vec![0; 8 << 20]), Interrupted, "more than 262144 bytes"),
        (Order::Answer(vec![0xff; 3]), Interrupted, "ControllerPublishVolume failed"),
    ] {
        rig.order("ControllerPublishVolume", order);
        let error = call(&agent, attach("db")).await.unwrap_err();
        assert!(error.kind == kind && error.message.contains(words), "{error:?}");
        assert!(error.message.len() < 2_100);
    }
    rig.order("ControllerUnpublishVolume", Order::Fail(Code::NotFound, "gone".into()));
    call(&agent, detach("db")).await.unwrap();
    let snapshot = ControllerCall::DeleteSnapshot { id: "s".into(), secrets: Default::default() };
    let error = call(&agent, snapshot).await.unwrap_err();
    assert!(error.kind == Invalid && error.message.contains("CREATE_DELETE_SNAPSHOT"), "{error}");
    rig.order("ListVolumes", Order::Answer(b"\n\0".repeat(1 << 20)));
    let list = ControllerCall::ListVolumes { per_page: 0, next_token: String::new() };
    assert!(call(&agent, list).await.unwrap_err().message.contains("more than 50000 entries"));
}

#[tokio::test]
async fn a_call_whose_caller_has_gone_still_holds_its_volume_and_no_other() {
    let rig = Rig::new();
    let agent = rig.agent("boot");
    let _plugin = rig.start_plugin(&agent, 1).await;
    rig.order("ControllerPublishVolume", Order::Hang);
    tokio::select! {
        _ = call(&agent, attach("db")) => panic!("it hangs"),
        () = rig.until(|world| !world.calls.is_empty()) => {}
    }
    let mut undo = std::pin::pin!(call(&agent, detach("db")));
    tokio::select! {
        biased;
        _ = &mut undo => panic!("it ran beside the attach"),
        other = call(&agent, detach("other")) => drop(other.unwrap()),
    }
    assert_eq!(rig.take_calls(), "ControllerPublish ControllerUnpublish");
    rig.heal();
    undo.await.unwrap();
    assert_eq!(rig.take_calls(), "ControllerUnpublish");
}

#[tokio::test]
async fn a_call_that_is_never_answered_ends_at_its_deadline() {
    let rig = Rig::new();
    let _silent = std::os::unix::net::UnixListener::bind(rig.disk().join("silent")).unwrap();
    tokio::time::pause();
    let method = crate::grpc::Method::action("/csi.v1.Node/NodeStageVolume");
    let error = crate::grpc::call(&rig.disk().join("silent"), method, Default::default()).await;
    assert_eq!(error.unwrap_err().to_string(), "NodeStageVolume failed: no answer within 120s");
}
