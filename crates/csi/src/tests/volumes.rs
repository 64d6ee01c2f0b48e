//! Mounts and their undo, through failures, restarts and reboots. These need root.

use std::fs;
use std::path::PathBuf;

use parking_lot::Mutex;
use tonic::Code;
use waggon_protocol::Error;

use super::rig::{Agent, Order, PASSWORD, Rig, request, soon};

async fn mount(agent: &Agent, alloc: u128) -> PathBuf {
    let path = soon(agent.volumes.mount(&request(alloc, "db"), &drop)).await;
    assert_eq!(fs::read_to_string(path.join("row")).unwrap(), "kept");
    path
}

async fn unmount(agent: &Agent, alloc: u128) -> Result<(), Error> {
    let request = request(alloc, "db");
    soon(agent.volumes.unmount(&request.volume, &[request.alloc])).await
}

#[tokio::test]
async fn a_volume_is_staged_for_its_first_user_and_unstaged_after_its_last() {
    let Some(rig) = Rig::for_mounting() else { return };
    let agent = rig.agent("boot");
    let _plugin = rig.start_plugin(&agent, 9).await;
    tokio::join!(mount(&agent, 1), mount(&agent, 1), mount(&agent, 2));
    assert_eq!(rig.take_calls(), "Stage Publish Publish");
    let journal = rig.layout().journal(&request(1, "db").volume);
    let text = fs::read_to_string(&journal).unwrap();
    assert!(!text.contains(PASSWORD) && !text.contains("hunter2"));
    for (alloc, calls) in [(1, "Unpublish"), (1, ""), (7, ""), (2, "Unpublish Unstage")] {
        unmount(&agent, alloc).await.unwrap();
        assert_eq!(rig.take_calls(), calls);
    }
    assert!(rig.mounts().is_empty() && !journal.exists() && rig.disk().join("row").exists());
    assert_eq!(fs::read_dir(rig.task(9).dir_in_task.join("per-alloc")).unwrap().count(), 0);
}

#[tokio::test]
async fn a_mounted_volume_needs_neither_the_servers_nor_its_plugin() {
    let Some(rig) = Rig::for_mounting() else { return };
    let first = rig.agent("boot");
    let _plugin = rig.start_plugin(&first, 9).await;
    let path = mount(&first, 1).await;
    rig.world.send_modify(|world| world.are_servers_away = true);
    assert_eq!(mount(&rig.agent("boot"), 1).await, path);
    assert_eq!(rig.take_calls(), "Stage Publish");
}

#[tokio::test]
async fn a_mount_is_retried_and_each_reason_is_told_once() {
    let Some(rig) = Rig::for_mounting() else { return };
    let (agent, told) = (rig.agent("boot"), Mutex::new(Vec::new()));
    rig.order("NodeStageVolume", Order::Fail(Code::Internal, "no power".into()));
    let play = async {
        rig.until(|world| world.reported.is_some()).await;
        let plugin = rig.start_plugin(&agent, 9).await;
        rig.until(|world| world.calls.len() >= 3).await;
        assert!(rig.world.borrow().reported.as_ref().unwrap().contains("no power"));
        rig.heal();
        plugin
    };
    let (request, tell) = (request(1, "db"), |news| told.lock().push(news));
    tokio::join!(soon(agent.volumes.mount(&request, &tell)), play);
    rig.until(|world| world.reported.is_none()).await;
    let mut told = told.lock().clone();
    told.retain(|news| !news.ends_with("it is starting"));
    assert_eq!(
        told,
        [
            r#"Waiting for volume "db": CSI plugin "disks" does not run on this node"#,
            r#"Waiting for volume "db": NodeStageVolume failed (Internal): no power"#,
        ]
    );
}

#[tokio::test]
async fn a_plugin_that_only_says_that_it_has_mounted_gives_a_task_no_empty_directory() {
    for (call, words) in
        [("NodePublishVolume", "nothing is mounted"), ("NodeStageVolume", "staging")]
    {
        let Some(rig) = Rig::for_mounting() else { return };
        let agent = rig.agent("boot");
        let _plugin = rig.start_plugin(&agent, 9).await;
        rig.order(call, Order::Answer(Vec::new()));
        let heal = async {
            rig.until(|world| world.reported.as_ref().is_some_and(|why| why.contains(words))).await;
            rig.heal();
        };
        tokio::join!(mount(&agent, 1), heal);
    }
}

#[tokio::test]
async fn what_a_reboot_or_a_detach_has_made_stale_is_undone_first() {
    let Some(rig) = Rig::for_mounting() else { return };
    let first = rig.agent("first");
    let _plugin = rig.start_plugin(&first, 9).await;
    mount(&first, 1).await;
    rig.drop_mounts();
    let second = rig.agent("second");
    let _plugin = rig.start_plugin(&second, 9).await;
    rig.take_calls();
    mount(&second, 1).await;
    assert_eq!(rig.take_calls(), "Unpublish Unstage Stage Publish");

    rig.world.send_modify(|world| world.attached_at += 1);
    mount(&second, 2).await;
    assert_eq!(rig.take_calls(), "Unpublish Unstage Stage Publish");

    rig.drop_mounts();
    rig.order("NodeUnpublishVolume", Order::Fail(Code::Internal, "not mounted".into()));
    mount(&second, 2).await;
    assert_eq!(rig.take_calls(), "Unpublish Stage Publish");
}

#[tokio::test]
async fn a_stop_lets_the_call_in_flight_end_and_then_undoes_it() {
    let Some(rig) = Rig::for_mounting() else { return };
    let agent = rig.agent("boot");
    let _plugin = rig.start_plugin(&agent, 9).await;
    rig.order("NodePublishVolume", Order::Hang);
    tokio::select! {
        _ = mount(&agent, 1) => panic!("it hangs"),
        () = rig.until(|world| world.calls.len() == 2) => {}
    }
    // The undo goes on by itself after its caller has gone too.
    assert!(futures::poll!(Box::pin(unmount(&agent, 1))).is_pending());
    rig.heal();
    rig.until(|world| world.calls.len() == 4).await;
    unmount(&agent, 1).await.unwrap();
    assert_eq!(
        (rig.take_calls(), rig.mounts()),
        ("Stage Publish Unpublish Unstage".into(), vec![])
    );
}

#[tokio::test]
async fn the_next_agent_undoes_a_call_that_was_in_flight_for_an_allocation_that_is_gone() {
    let Some(rig) = Rig::for_mounting() else { return };
    let first = rig.agent("boot");
    let _plugin = rig.start_plugin(&first, 9).await;
    rig.order("NodeStageVolume", Order::Hang);
    tokio::select! {
        _ = mount(&first, 1) => panic!("it hangs"),
        () = rig.until(|world| world.calls.len() == 1) => first.background.shut_down().await,
    }
    let second = rig.agent("boot");
    second.volumes.sweep(|_| false);
    let _plugin = rig.start_plugin(&second, 9).await;
    rig.until(|world| world.calls.len() == 3).await;
    assert_eq!(rig.take_calls(), "Stage Unpublish Unstage");
}

#[tokio::test]
async fn an_unmount_succeeds_only_when_nothing_is_mounted() {
    let Some(rig) = Rig::for_mounting() else { return };
    let first = rig.agent("first");
    let _plugin = rig.start_plugin(&first, 9).await;
    let open = fs::File::open(mount(&first, 1).await.join("row")).unwrap();
    rig.order("NodeUnpublishVolume", Order::Answer(Vec::new()));
    assert!(unmount(&first, 1).await.unwrap_err().message.contains("is still mounted"));
    first.background.shut_down().await;

    let alone = rig.agent("first");
    assert!(unmount(&alone, 1).await.unwrap_err().message.contains("is still mounted"));
    alone.background.shut_down().await;
    drop(open);

    fs::write(rig.layout().journal(&request(1, "db").volume), "damaged").unwrap();
    unmount(&rig.agent("first"), 1).await.unwrap();
    assert!(rig.mounts().is_empty() && rig.disk().join("row").exists());
}

#[tokio::test]
async fn a_volume_leaves_without_its_plugin_which_is_told_later() {
    for boot in ["first", "second"] {
        let Some(rig) = Rig::for_mounting() else { return };
        let first = rig.agent("first");
        let _plugin = rig.start_plugin(&first, 9).await;
        mount(&first, 1).await;
        if boot == "second" {
            rig.drop_mounts();
        }
        let second = rig.agent(boot);
        unmount(&second, 1).await.unwrap();
        assert!(rig.mounts().is_empty());
        let _plugin = rig.start_plugin(&second, 9).await;
        rig.until(|world| world.calls.len() == 4).await;
        assert_eq!(rig.take_calls(), "Stage Publish Unpublish Unstage");
    }
}

#[tokio::test]
async fn a_plugins_directory_is_put_on_a_shared_mount_once() {
    let Some(rig) = Rig::for_mounting() else { return };
    for id in ["one", "two"] {
        rig.layout().make_plugin_dir(rig.task(9).kind, id).unwrap();
    }
    let root = rig.layout().root().display().to_string();
    let table = fs::read_to_string("/proc/self/mountinfo").unwrap();
    let own = Vec::from_iter(table.lines().filter(|line| line.contains(&root)));
    assert!(matches!(own[..], [line] if line.contains(" shared:")), "{own:?}");
}
