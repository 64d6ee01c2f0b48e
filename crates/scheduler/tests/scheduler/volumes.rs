//! Claims on volumes, and the moves of a CSI volume between nodes.

use serde_json::{Value, json};
use waggon_model::job::{AccessMode, AttachmentMode, Job};
use waggon_model::storage::*;
use waggon_model::*;
use waggon_state::{
    AttachmentEvent, AttachmentStep, Command, DrainOrder, Ids, Outcome, StorageEdit,
};

use crate::world::{NONE, World, job, key};

const WRITER: &str = "single-node-writer";

fn volume(id: &str) -> VolumeKey {
    VolumeKey::new(Namespace::default(), id)
}

fn capability(mode: &str) -> VolumeCapability {
    let access: AccessMode = serde_json::from_value(json!(mode)).unwrap();
    VolumeCapability { access, attachment: AttachmentMode::FileSystem }
}

/// A job whose group has one volume. `block` adds keys to the `volume` block.
fn user(name: &str, count: u32, source: &str, block: Value) -> Job {
    let mut volume = json!({"Type": "csi", "Source": source, "AccessMode": WRITER, "AttachmentMode": "file-system"});
    block.as_object().into_iter().flatten().for_each(|(key, value)| volume[key] = value.clone());
    // Validation refuses a count that the mode does not admit, and the scheduler must not rely on that.
    let mut job = job(name, NONE, json!({"Volumes": {"data": volume}}), NONE);
    job.groups[0].count = count;
    job
}

fn host_user(name: &str, count: u32, mode: &str, sticky: bool) -> Job {
    user(name, count, "db", json!({"Type": "host", "AccessMode": mode, "Sticky": sticky}))
}

impl World {
    /// Each node has the plugin "p", and is in the zone that is its name.
    fn with_plugin(seed: u64, nodes: u8, needs_controller: bool) -> Self {
        let mut world = Self::new(seed, 0);
        (0..nodes).for_each(|number| world.add_plugin_node(number, needs_controller, 0));
        world
    }

    fn add_plugin_node(&mut self, number: u8, needs_controller: bool, max_volumes: u64) {
        self.add_node(number, |info| {
            let topology = [("Zone".into(), info.name.to_string())].into();
            let instance = PluginInstance {
                alloc: AllocId::MIN,
                task: TaskName::new("t"),
                healthy: true,
                health_description: <_>::default(),
                provider: <_>::default(),
                version: <_>::default(),
                needs_controller,
                has_topology: true,
                service: NodeService { max_volumes, topology, ..NodeService::default() },
            };
            info.storage.nodes.insert("p".into(), instance);
            info.attributes.insert(CSI_ATTRIBUTE.into(), "1".into());
        });
    }

    fn put_volume(&mut self, id: &str, mode: &str, edit: impl FnOnce(&mut CsiVolume)) -> Outcome {
        let spec = CsiSpec {
            key: volume(id),
            name: id.into(),
            plugin: "p".into(),
            capabilities: vec![capability(mode)],
            fs_type: String::new(),
            parameters: Parameters::new(),
            size: SizeRange::default(),
            topology: TopologyRequest::default(),
            snapshot_id: String::new(),
            clone_id: String::new(),
        };
        let mut row = CsiVolume {
            spec,
            provisioned: Provisioned { external_id: id.into(), ..Provisioned::default() },
            secrets: None,
            has_mount_flags: false,
            operation: None,
            expands_on_nodes: false,
            errors: StepErrors::new(),
            create_index: 0,
            modify_index: self.state.csi_volume(&volume(id)).map_or(0, |old| old.modify_index),
            create_time: self.now,
            modify_time: self.now,
        };
        edit(&mut row);
        self.apply(Command::Storage(StorageEdit::PutCsi(Box::new(row))))
    }

    fn add_volume(&mut self, id: &str, mode: &str) {
        self.put_volume(id, mode, |_| {}).unwrap();
    }

    /// Its name is "db", and its ID is its node's number.
    fn add_host_volume(&mut self, node: u8, mode: &str) {
        let spec = HostSpec {
            name: "db".into(),
            plugin: MKDIR_PLUGIN.into(),
            pool: DEFAULT_POOL.into(),
            constraints: Vec::new(),
            capabilities: vec![capability(mode)],
            size: SizeRange::default(),
            parameters: Parameters::new(),
        };
        let row = DynamicVolume {
            key: volume(&node.to_string()),
            spec,
            node: Self::node_id(node),
            path: "/db".into(),
            capacity: 0,
            operation: None,
            errors: StepErrors::new(),
            create_index: 0,
            modify_index: 0,
            create_time: self.now,
            modify_time: self.now,
        };
        self.apply(Command::Storage(StorageEdit::PutHost(Box::new(row)))).unwrap();
    }

    fn tell(&mut self, of: &Attachment, event: AttachmentEvent) -> Outcome {
        let (volume, node, created) = (of.volume.clone(), of.node, of.create_index);
        self.apply(Command::Storage(StorageEdit::Attachment { volume, node, created, event }))
    }

    fn attachment(&self, id: &str, node: NodeId) -> Attachment {
        (**self.state.attachment(&volume(id), node).unwrap()).clone()
    }

    /// What plugins and nodes that do as they are told would report next.
    fn due_events(&self) -> Vec<(Attachment, AttachmentEvent)> {
        let all =
            self.state.csi_volumes(None).flat_map(|it| self.state.attachments_of(&it.spec.key));
        let event_of = |step| match step {
            AttachmentStep::Attach => AttachmentEvent::Attached(Some(Parameters::new())),
            AttachmentStep::Unmount(allocs) => AttachmentEvent::Unmounted(allocs),
            AttachmentStep::Expand => AttachmentEvent::Expanded(u64::MAX),
            AttachmentStep::Detach => AttachmentEvent::Detached,
        };
        all.filter_map(|it| Some(((**it).clone(), event_of(self.state.next_step(it)?)))).collect()
    }

    fn run_with_plugins(&mut self) {
        self.run(true);
        while let Some((attachment, event)) = self.due_events().pop() {
            self.tell(&attachment, event).unwrap();
            self.run(true);
        }
    }

    /// Each attachment as "NODE PHASE USERS", where a user is `m` if it may mount and else `w`.
    fn places(&self, id: &str) -> Vec<String> {
        let describe = |it: &std::sync::Arc<Attachment>| {
            let users = self.state.users_of(it).map(|user| if user.may_mount { 'm' } else { 'w' });
            let node = char::from(b'a' + it.node.as_u128() as u8);
            format!("{node} {} {}", it.phase.name(), String::from_iter(users))
        };
        self.state.attachments_of(&volume(id)).map(describe).collect()
    }

    fn drain(&mut self, node: NodeId) {
        let order =
            DrainOrder::Start { deadline: None, ignore_system_jobs: false, meta: <_>::default() };
        self.apply(Command::Drain { node, order }).unwrap();
    }
}

/// The job "db" runs on node a with the volume "v", and node b is free.
fn running(needs_controller: bool) -> World {
    let mut world = World::with_plugin(1, 1, needs_controller);
    world.add_volume("v", WRITER);
    world.submit(user("db", 1, "v", NONE));
    world.run_with_plugins();
    world.add_plugin_node(1, needs_controller, 0);
    assert_eq!(world.places("v"), ["a attached m"]);
    world
}

const A: NodeId = NodeId::from_u128(0);

#[test]
fn a_job_waits_for_its_plugin_and_its_volume_and_starts_when_both_are_there() {
    let mut world = World::new(1, 1);
    world.submit(user("db", 1, "v", NONE));
    assert_eq!(world.blocked("db"), ["1 volume v does not exist"]);
    world.add_volume("v", WRITER);
    world.submit(user("other", 1, "v", NONE));
    assert_eq!(world.blocked("other"), ["1 volume v needs the CSI plugin p, which the node lacks"]);
    world.add_plugin_node(0, true, 0);
    world.schedule();
    assert_eq!(world.nodes_of("db"), "a");
    world.submit(user("late", 1, "w", NONE));
    world.add_volume("w", WRITER);
    world.schedule();
    assert_eq!(world.nodes_of("late"), "a");
}

#[test]
fn a_second_writer_is_placed_when_the_first_ends_and_mounts_once_that_is_unmounted() {
    let mut world = running(true);
    world.submit(user("second", 1, "v", NONE));
    assert_eq!(
        world.blocked("second"),
        ["2 volume v is in use, and its access mode allows no more users"]
    );
    world.stop("db", true).unwrap();
    world.run(true);
    let second = world.live("second")[0].clone();
    assert!(!world.state.volume_user(&volume("v"), second.node, second.id).unwrap().may_mount);
    world.run_with_plugins();
    assert!(world.state.volume_user(&volume("v"), second.node, second.id).unwrap().may_mount);
    assert_eq!(world.places("v").len(), 1);
}

#[test]
fn two_plans_that_race_for_one_volume_place_one_writer() {
    let mut world = World::with_plugin(1, 2, true);
    world.add_volume("v", WRITER);
    world.register(user("one", 2, "v", NONE));
    world.register(user("two", 1, "v", NONE));
    world.schedule();
    assert_eq!((world.live("one").len(), world.live("two").len()), (1, 0));
}

#[test]
fn topology_capabilities_and_a_nodes_limit_decide_where_a_volume_goes() {
    let mut world = World::with_plugin(1, 3, true);
    let zone = |row: &mut CsiVolume| {
        row.provisioned.topologies = vec![[("zone".into(), "b".into())].into()]
    };
    world.put_volume("v", WRITER, zone).unwrap();
    world.submit(user("db", 1, "v", NONE));
    assert_eq!(world.nodes_of("db"), "b");
    world.submit(user("raw", 1, "v", json!({"AttachmentMode": "block-device"})));
    assert_eq!(
        world.blocked("raw"),
        ["3 volume v lacks the capability single-node-writer block-device"]
    );

    let mut world = World::new(1, 0);
    world.add_plugin_node(0, true, 2);
    (0..3).for_each(|index| world.add_volume(&format!("s[{index}]"), WRITER));
    world.submit(user("shards", 3, "s", json!({"PerAlloc": true})));
    let held = world.live("shards").into_iter().map(|alloc| alloc.held.volumes[0].volume.clone());
    assert_eq!(Vec::from_iter(held), ["s[0]", "s[1]"]);
    assert_eq!(
        world.blocked("shards"),
        ["1 volume s[2] would pass the node's limit of 2 volumes of its plugin"]
    );
}

#[test]
fn an_update_on_one_node_keeps_the_attachment() {
    let mut world = World::with_plugin(1, 1, true);
    world.add_volume("v", WRITER);
    world.submit(user("db", 1, "v", NONE));
    world.run_with_plugins();
    let (before, mut changed) = (world.attachment("v", A).phase, user("db", 1, "v", NONE));
    changed.groups[0].tasks[0].user = "other".into();
    world.submit(changed);
    world.run_with_plugins();
    assert_eq!(
        (world.versions("db"), world.places("v")),
        ("1".into(), vec!["a attached m".into()])
    );
    assert_eq!(world.attachment("v", A).phase, before);
}

#[test]
fn a_lost_nodes_volume_moves_only_once_its_controller_has_detached_it() {
    let mut world = running(true);
    world.apply(Command::MarkNodesDown(vec![A])).unwrap();
    world.run(true);
    assert_eq!(world.places("v"), ["a detaching m", "b waiting w"]);
    world.run_with_plugins();
    assert_eq!(world.places("v"), ["b attached m"]);
}

#[test]
fn without_a_controller_a_lost_nodes_volume_waits_for_the_node_or_an_operator() {
    for returns in [true, false] {
        let mut world = running(false);
        let refusal =
            world.tell(&world.attachment("v", A), AttachmentEvent::Forgotten).unwrap_err();
        assert!(refusal.to_string().contains("(db.g[0]) uses the volume"), "{refusal}");
        world.apply(Command::MarkNodesDown(vec![A])).unwrap();
        world.run_with_plugins();
        assert_eq!(world.places("v"), ["a attached m", "b waiting w"]);
        match returns {
            true => world.add_plugin_node(0, false, 0),
            false => drop(world.tell(&world.attachment("v", A), AttachmentEvent::Abandoned)),
        }
        world.run_with_plugins();
        assert_eq!(world.places("v"), ["b attached m"]);
    }
}

#[test]
fn an_attach_whose_user_has_left_is_undone_and_its_late_answer_changes_nothing() {
    let mut world = World::with_plugin(1, 1, true);
    world.add_volume("v", WRITER);
    world.submit(user("db", 1, "v", NONE));
    let (attachment, late) = world.due_events().remove(0);
    world.stop("db", false).unwrap();
    world.run(true);
    world.tell(&attachment, late).unwrap();
    assert_eq!(world.places("v"), ["a detaching "]);
    world.run_with_plugins();
    assert_eq!(world.places("v"), [""; 0]);
}

#[test]
fn a_drain_stops_a_plugin_only_after_its_volumes_have_left() {
    for kind in ["system", "service"] {
        let mut world = World::with_plugin(1, 1, true);
        let plugin = json!({"CSIPluginConfig": {"ID": "p", "Type": "monolith"}});
        world.submit(job("plugin", json!({"Type": kind}), NONE, plugin));
        world.add_volume("v", WRITER);
        world.submit(user("db", 1, "v", NONE));
        world.run_with_plugins();
        world.drain(A);
        world.run(true);
        assert_eq!(
            (world.nodes_of("db"), world.nodes_of("plugin")),
            ("".into(), "a".into()),
            "{kind}"
        );
        let node = world.state.node(A).unwrap();
        assert!(node.events.last().unwrap().message.starts_with("Waiting for volume \"v\""));
        world.run_with_plugins();
        assert_eq!(world.nodes_of("plugin"), "");
        assert!(world.state.node(A).unwrap().active_drain().is_none());
    }
}

#[test]
fn a_volume_in_use_is_not_deleted_and_keeps_its_capability_and_has_no_second_row() {
    let mut world = running(true);
    let mut refusal = |id, mode, edit: fn(&mut CsiVolume)| {
        world.put_volume(id, mode, edit).unwrap_err().to_string()
    };
    let deleted = refusal("v", WRITER, |row| row.operation = Some(Operation::Delete));
    assert!(
        deleted.contains("is in use by allocation") && deleted.contains("db.g[0]"),
        "{deleted}"
    );
    assert!(refusal("v", "multi-node-multi-writer", |_| {}).contains("cannot be removed while"));
    let twin = refusal("w", WRITER, |row| {
        row.provisioned.external_id = "v".into();
        row.provisioned.context.insert("other".into(), "context".into());
    });
    assert!(twin.contains("registered as another volume"), "{twin}");
    let namesake = refusal("w", WRITER, |row| {
        (row.spec.name, row.operation) = ("v".into(), Some(Operation::Create));
    });
    assert!(namesake.contains("already has a volume with the name"), "{namesake}");
}

#[test]
fn a_host_volume_with_a_single_writer_has_one_and_is_used_as_soon_as_it_is_made() {
    const SINGLE: &str = "single-node-single-writer";
    let mut world = World::new(1, 3);
    world.submit(host_user("db", 3, SINGLE, false));
    assert_eq!(world.blocked("db"), ["3 missing compatible host volumes: db"]);
    [0, 2].into_iter().for_each(|node| world.add_host_volume(node, SINGLE));
    world.run(true);
    assert_eq!(world.nodes_of("db"), "ac");
    let mut everywhere =
        user("agent", 1, "db", json!({"Type": "host", "ReadOnly": true, "AccessMode": ""}));
    everywhere.kind = job::JobType::System;
    world.submit(everywhere);
    world.add_host_volume(1, SINGLE);
    world.run(true);
    assert_eq!((world.nodes_of("db"), world.nodes_of("agent")), ("abc".into(), "abc".into()));
}

#[test]
fn a_sticky_place_waits_for_its_own_volume_until_its_claim_is_deleted() {
    let mut world = World::new(1, 2);
    world.add_host_volume(0, WRITER);
    world.submit(host_user("db", 1, WRITER, true));
    world.add_host_volume(1, WRITER);
    world.drain(A);
    world.run(true);
    assert_eq!(
        world.blocked("db"),
        ["1 volume db is sticky, and the allocation is bound to the one with the ID 0"]
    );
    let (namespace, id) = (key("db").namespace, world.state.sticky_claims(None).next().unwrap().id);
    let foreign = StorageEdit::DeleteStickyClaim { namespace: Namespace::new("other"), id };
    world.apply(Command::Storage(foreign)).unwrap_err();
    world.apply(Command::Storage(StorageEdit::DeleteStickyClaim { namespace, id })).unwrap();
    world.run(true);
    assert_eq!(world.nodes_of("db"), "b");
    world.stop("db", true).unwrap();
    assert_eq!(world.state.sticky_claims(None).count(), 0);
}

#[test]
fn a_block_that_becomes_sticky_is_bound_to_the_volume_that_has_its_data() {
    let mut world = World::new(1, 2);
    world.add_host_volume(0, WRITER);
    world.submit(host_user("db", 1, WRITER, false));
    world.add_host_volume(1, WRITER);
    let on_b = json!({"Constraints": [{"LTarget": "${node.unique.name}", "RTarget": "b"}]});
    world.submit(job("fuller", on_b, NONE, crate::world::memory(700)));
    world.run(true);
    world.submit(host_user("db", 1, WRITER, true));
    world.run(true);
    assert_eq!((world.versions("db"), world.nodes_of("db")), ("1".into(), "a".into()));
}

#[test]
fn a_creation_that_gives_a_registered_volume_is_refused_whatever_its_modes() {
    const SHARED: &str = "multi-node-multi-writer";
    let mut world = World::new(1, 0);
    world.add_volume("v", SHARED);
    let pending = |row: &mut CsiVolume| {
        (row.operation, row.provisioned) = (Some(Operation::Create), Provisioned::default());
    };
    world.put_volume("w", SHARED, pending).unwrap();
    let refusal = world.put_volume("w", SHARED, |row| row.provisioned.external_id = "v".into());
    assert!(refusal.unwrap_err().to_string().contains("is registered already"));
}

#[test]
fn a_failed_mount_has_the_controller_attach_once_more() {
    let mut world = running(true);
    let failure = AttachmentEvent::Tried { step: VolumeStep::Mount, error: Some("no disk".into()) };
    world.tell(&world.attachment("v", A), failure).unwrap();
    assert_eq!(world.state.next_step(&world.attachment("v", A)), Some(AttachmentStep::Attach));
    world.run_with_plugins();
    assert_eq!(world.places("v"), ["a attached m"]);
}

#[test]
fn a_mount_that_a_restore_forgot_is_undone_before_another_node_gets_the_volume() {
    let mut world = World::with_plugin(1, 2, true);
    world.add_volume("v", WRITER);
    world.state.replace_with(world.state.clone(), Epoch::MAX);
    world.change_leader();
    let usage = VolumeUse { capability: capability(WRITER), read_only: false };
    let mounts = vec![NodeMount { volume: volume("v"), alloc: AllocId::MAX, usage }];
    world.apply(Command::Storage(StorageEdit::Adopt { node: A, mounts })).unwrap();
    let other = world.state.node_unheard_since_restore("p").unwrap().info.id;
    assert_eq!(other, World::node_id(1));
    world.apply(Command::Storage(StorageEdit::Adopt { node: other, mounts: Vec::new() })).unwrap();
    assert!(world.state.node_unheard_since_restore("p").is_none());
    world.apply(Command::SetEligibility { node: A, eligibility: Eligibility::Ineligible }).unwrap();
    world.submit(user("db", 1, "v", NONE));
    assert_eq!(world.places("v"), ["a attached m", "b waiting w"]);
    world.run_with_plugins();
    assert_eq!(world.places("v"), ["b attached m"]);
}

#[test]
fn a_plugin_is_never_evicted() {
    for is_plugin in [false, true] {
        let mut world = World::with_plugin(1, 1, true);
        world.submit(job("plugin", NONE, NONE, crate::world::memory(900)));
        let mut info = (*world.state.node(A).unwrap().info).clone();
        if is_plugin {
            info.storage.nodes.get_mut("p").unwrap().alloc = world.live("plugin")[0].id;
        }
        world.add_node(0, |node| *node = info);
        let urgent = json!({"Type": "system", "Priority": 90});
        world.submit(job("urgent", urgent, NONE, crate::world::memory(500)));
        assert_eq!(world.live("plugin").len(), usize::from(is_plugin));
    }
}

#[test]
fn csi_waits_until_every_server_can_store_it() {
    let mut world = World::at_level_1(1, 1);
    world.submit(user("db", 1, "v", NONE));
    assert_eq!(
        world.blocked("db"),
        ["1 waggon does not support CSI until all of the region's servers are upgraded"]
    );
}

/// The state's invariants, which are checked after each command, include that no two conflicting
/// users may both mount.
#[test]
fn no_order_of_faults_leaves_a_claim_behind_or_keeps_a_user_waiting() {
    const MODES: [&str; 4] =
        [WRITER, "single-node-multi-writer", "multi-node-single-writer", "multi-node-multi-writer"];
    #[allow(clippy::disallowed_methods, reason = "only a test reads it")]
    let seeds = std::env::var("SEEDS").map_or(40, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let (mut ids, needs_controller) = (Ids::new([seed, 7]), seed % 3 > 0);
        let mut pick = |bound: usize| (ids.number() % bound as u64) as usize;
        let mut world = World::with_plugin(seed, 3, needs_controller);
        MODES.iter().for_each(|mode| world.add_volume(mode, mode));
        for step in 0..120 {
            let (name, node) = (["x", "y", "z"][pick(3)], pick(3) as u8);
            match pick(14) {
                0 | 1 => {
                    let mode = MODES[pick(MODES.len())];
                    let block = json!({"AccessMode": mode, "ReadOnly": pick(3) == 0});
                    let mut job = user(name, 1 + pick(2) as u32, mode, block);
                    job.groups[0].tasks[0].user = step.to_string();
                    world.register(job);
                }
                2 => drop(world.stop(name, pick(2) == 0)),
                3 => drop(world.apply(Command::MarkNodesDown(vec![World::node_id(node)]))),
                4 => world.add_plugin_node(node, needs_controller, 0),
                5 if pick(3) == 0 => world.drain(World::node_id(node)),
                5 => {
                    let order = DrainOrder::Cancel { mark_eligible: true, meta: <_>::default() };
                    world.apply(Command::Drain { node: World::node_id(node), order }).unwrap();
                }
                6 => world.change_leader(),
                7 | 8 => drop(world.schedule()),
                9 | 10 => world.run(pick(2) == 0),
                _ => {
                    for (attachment, event) in
                        world.due_events().into_iter().filter(|_| pick(3) > 0)
                    {
                        let _ = world.tell(&attachment, event);
                    }
                }
            }
        }
        (0..3).for_each(|node| world.add_plugin_node(node, needs_controller, 0));
        world.run_with_plugins();
        for mode in MODES {
            let places = world.places(mode);
            let is_settled = |place: &String| place.contains("attached m") && !place.contains('w');
            assert!(places.iter().all(is_settled), "seed {seed}: {places:?}");
        }
        ["x", "y", "z"].into_iter().for_each(|name| drop(world.stop(name, false)));
        world.run_with_plugins();
        assert!(MODES.iter().all(|mode| world.places(mode).is_empty()), "seed {seed}");
    }
}
