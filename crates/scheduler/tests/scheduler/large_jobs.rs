//! A job of many slices costs in proportion to its size, and heeds what happens between its slices.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::{Value, json};
use waggon_model::job::Job;
use waggon_model::{ClientStatus, DeploymentAction, Eligibility, EvalStatus};
use waggon_state::invariants::assert_sound;
use waggon_state::{Command, DrainOrder, Step};

use crate::budgets::{ports, roomy};
use crate::lifecycle::drain;
use crate::world::{NONE, World, job, key};

/// Its allocations have this many ports each, with long labels, so that a slice holds about 190.
const PORTS: usize = 60;

fn bulky(command: &str, mut group: Value) -> Job {
    group["Networks"] = ports(PORTS);
    job("big", NONE, group, json!({"Config": {"command": command}}))
}

/// Plans and commits one slice, and returns its steps.
fn slice(world: &mut World) -> Vec<Step> {
    let batch = world.plan();
    let steps = batch.plans.iter().flat_map(|plan| plan.steps.clone()).collect();
    world.commit(batch);
    steps
}

fn assert_settled(world: &mut World, count: u32) {
    world.schedule();
    assert!(world.live("big").iter().map(|alloc| alloc.index).eq(0..count));
    assert!(world.state.evals_of(&key("big")).all(|eval| eval.status == EvalStatus::Complete));
    assert_sound(&world.state);
}

#[test]
fn each_step_of_a_jobs_life_costs_the_same_for_each_allocation_however_many_slices_it_takes() {
    let efforts_at = |count: usize| {
        let mut world = roomy(2);
        let group = json!({"Count": count, "Update": {"MaxParallel": count}, "Networks": ports(1)});
        let version = |priority, command| {
            let task = json!({"Config": {"command": command}});
            Some(job("big", json!({"Priority": priority}), group.clone(), task))
        };
        [version(50, "a"), version(60, "a"), version(60, "b"), None].map(|version| {
            match version {
                Some(job) => world.register(job),
                None => drop(world.stop("big", true).unwrap()),
            }
            let (before, mut slices) = (world.effort, 0);
            while world.state.open_evals_of(&key("big")).next().is_some() {
                slices += world.schedule();
            }
            assert!(count <= 1000 || slices >= 4, "{slices} slices show nothing");
            (world.effort - before) / count
        })
    };
    let (one_slice, many) = (efforts_at(1000), efforts_at(8000));
    // The last slice reconciles again, which is nearly all that a step in place costs.
    let is_proportional = one_slice.iter().zip(many).all(|(one, many)| many < one * 9 / 4);
    assert!(is_proportional && many[2] < one_slice[2] * 5 / 4, "{one_slice:?} to {many:?}");
}

#[test]
fn a_slice_that_is_applied_in_part_is_not_built_on() {
    let mut world = roomy(20);
    let spread = json!([{"Attribute": "${node.unique.id}"}]);
    world.register(bulky("a", json!({"Count": 1000, "Spreads": spread})));
    let batch = world.plan();
    let set = |eligibility| Command::SetEligibility { node: World::node_id(0), eligibility };
    world.apply(set(Eligibility::Ineligible)).unwrap();
    world.commit(batch);
    world.apply(set(Eligibility::Eligible)).unwrap();
    slice(&mut world);
    let mut copies = BTreeMap::<_, u32>::new();
    world.live("big").iter().for_each(|alloc| *copies.entry(alloc.node).or_default() += 1);
    let counts = BTreeSet::from_iter(copies.into_values());
    assert!(counts.last().unwrap() - counts.first().unwrap() <= 1, "{counts:?}");
    assert_settled(&mut world, 1000);
}

#[test]
fn a_rollout_stops_between_slices_when_it_is_paused_or_an_allocation_is_unhealthy() {
    let troubles: [fn(&mut World); 2] = [
        |world| drop(world.steer("big", DeploymentAction::Pause).unwrap()),
        |world| {
            let new = world.live("big").into_iter().find(|alloc| alloc.job_version == 1);
            world.report(&new.unwrap(), ClientStatus::Running, Some(false));
        },
    ];
    for trouble in troubles {
        let mut world = roomy(20);
        let group = json!({"Count": 700, "Update": {"MaxParallel": 700}});
        world.submit(bulky("a", group.clone()));
        world.register(bulky("b", group));
        let replaced = slice(&mut world).len();
        assert!(replaced < 700 / 3);
        trouble(&mut world);
        world.schedule();
        assert_eq!(world.versions("big").matches('1').count(), replaced);
    }
}

#[test]
fn a_job_that_shrinks_between_slices_places_no_more() {
    let mut world = roomy(20);
    world.register(bulky("a", json!({"Count": 1000})));
    let placed = slice(&mut world).len();
    world.register(bulky("a", json!({"Count": 10})));
    assert_settled(&mut world, 10);
    assert_eq!(world.state.count_allocs_of(&key("big")), placed);
}

#[test]
fn what_finds_no_room_in_an_early_slice_is_counted_by_the_last() {
    let mut world = roomy(20);
    let mut two = bulky("a", json!({"Count": 1000}));
    two.groups.insert(0, two.groups[0].clone());
    two.groups[0].name = waggon_model::GroupName::new("huge");
    two.groups[0].tasks[0].resources.cpu.0 = 1 << 41;
    world.submit(two);
    let summary = &world.state.summary(&key("big")).unwrap().groups;
    assert_eq!((summary["huge"].queued, summary["g"].starting), (1000, 1000));
}

#[test]
fn a_drain_that_is_cancelled_between_slices_stops_no_more() {
    let mut world = roomy(1);
    let group = json!({"Count": 4000, "Migrate": {"MaxParallel": 4000}});
    world.submit(job("big", NONE, group, NONE));
    let (node, meta) = (World::node_id(0), BTreeMap::new);
    let order = DrainOrder::Start { deadline: None, ignore_system_jobs: false, meta: meta() };
    world.apply(Command::Drain { node, order }).unwrap();
    let stopped = slice(&mut world).len();
    let order = DrainOrder::Cancel { mark_eligible: true, meta: meta() };
    world.apply(Command::Drain { node, order }).unwrap();
    assert_settled(&mut world, 4000);
    assert_eq!((stopped, world.state.count_allocs_of(&key("big"))), (1000, 5000));
}

#[test]
fn a_waiting_job_that_gets_part_of_its_room_counts_only_the_rest_as_queued() {
    let mut world = roomy(0);
    world.submit(job("big", NONE, json!({"Count": 6000}), NONE));
    world.add_node(0, |node| node.total = waggon_model::Capacity::new(250_000, 250_000, 1 << 40));
    world.schedule();
    let summary = &world.state.summary(&key("big")).unwrap().groups["g"];
    assert_eq!((summary.queued, summary.starting), (3500, 2500));
}

#[test]
fn random_trouble_between_slices_fills_no_place_twice() {
    for seed in 0..4 {
        let mut world = roomy(20);
        world.ids = waggon_state::Ids::new([seed, seed]);
        let group = json!({"Count": 800, "Update": {"MaxParallel": 0}});
        for command in ["a", "b"] {
            world.register(bulky(command, group.clone()));
            for _ in 0..5 {
                let batch = world.plan();
                cause_trouble(&mut world);
                world.commit(batch);
                let live = world.live("big");
                assert!(live.is_sorted_by(|a, b| a.index < b.index), "seed {seed}");
            }
        }
        world.pass(3600);
        world.run(true);
        assert_eq!(world.versions("big"), "1".repeat(800), "seed {seed}");
        assert_sound(&world.state);
    }
}

fn cause_trouble(world: &mut World) {
    let (live, choice) = (world.live("big"), world.ids.number() as usize);
    let Some(alloc) = live.get(choice % live.len().max(1)).map(Arc::as_ref) else { return };
    match world.ids.number() % 8 {
        0 => world.report(alloc, ClientStatus::Failed, None),
        1 => drop(world.apply(Command::StopAlloc { alloc: alloc.id, no_shutdown_delay: false })),
        2 => drop(world.apply(Command::MarkNodesDown(vec![alloc.node]))),
        3 => drain(world, alloc.node.as_u128() as u8, None),
        _ => {}
    }
}

#[test]
fn a_hundred_different_spreads_cost_a_placement_little_and_keep_it_even() {
    let effort_with = |spreads: usize| {
        let mut world = roomy(20);
        let spread = |number| match number % 3 {
            0 => json!({"Attribute": format!("{number}${{node.unique.id}}"), "Weight": 1 + number}),
            1 => json!({"Attribute": format!("{number}${{meta.rack}}")}),
            _ => {
                json!({"Attribute": "${meta.side}", "SpreadTarget": [{"Value": "0", "Percent": 50}]})
            }
        };
        let spreads = Value::from_iter((0..spreads).map(spread));
        world.submit(job("big", NONE, json!({"Count": 1000, "Spreads": spreads}), NONE));
        assert!((0..20).all(|node| world.state.count_allocs_on(World::node_id(node)) == 50));
        world.effort / 1000
    };
    let (one, hundred) = (effort_with(1), effort_with(100));
    assert!(hundred < one + 99 * 150, "{one} to {hundred}");
}

#[test]
fn spreads_read_a_node_once_for_all_slices_and_again_when_it_changes() {
    let mut world = roomy(200);
    let spread = |number| json!({"Attribute": format!("{number}${{meta.rack}}")});
    let mut spreads: Vec<_> = (0..30).map(spread).collect();
    spreads.push(json!({"Attribute": "${meta.side}", "Weight": 100}));
    let rule = json!({"LTarget": "${meta.rack}", "Operand": "distinct_property", "RTarget": "250"});
    let group = json!({"Count": 5000, "Spreads": spreads, "Constraints": [rule]});
    world.register(job("big", NONE, group, NONE));
    let efforts = [(); 2].map(|()| {
        let before = world.effort;
        let steps = slice(&mut world).len();
        (world.effort - before) / steps
    });
    assert!(efforts[1] < efforts[0] - 1000, "{efforts:?}");

    world.add_node(0, |node| node.total = waggon_model::Capacity::new(1 << 40, 1 << 40, 1 << 40));
    let before = world.state.count_allocs_on(World::node_id(0));
    world.schedule();
    assert_eq!(world.state.count_allocs_on(World::node_id(0)), before, "it has no rack now");
    assert_eq!(world.live("big").len(), 5000);
}

#[test]
fn a_node_is_not_woken_by_every_slice_that_updates_replaces_or_stops_a_job() {
    let mut world = roomy(100);
    let spread = json!([{"Attribute": "${node.unique.id}"}]);
    let group = json!({"Count": 4000, "Spreads": spread, "Update": {"MaxParallel": 0}});
    let version = |priority, command| {
        let task = json!({"Config": {"command": command}});
        job("big", json!({"Priority": priority}), group.clone(), task)
    };
    world.submit(version(50, "a"));
    for next in [Some(version(60, "a")), Some(version(60, "b")), None] {
        match next {
            Some(job) => world.register(job),
            None => drop(world.stop("big", false).unwrap()),
        }
        let mut messages = 0;
        while world.state.open_evals_of(&key("big")).next().is_some() {
            slice(&mut world);
            let told = world.state.allocs_of(&key("big"));
            let told = told.filter(|alloc| alloc.assign_index == world.state.index());
            messages += BTreeSet::from_iter(told.map(|alloc| alloc.node)).len();
        }
        assert!((100..120).contains(&messages), "{messages}");
    }
}
