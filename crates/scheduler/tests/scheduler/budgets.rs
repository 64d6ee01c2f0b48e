//! No job holds up another, by the size of its plan or by the cost of making it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};
use waggon_model::job::{Constraint, Group, Job};
use waggon_model::{Capacity, Eligibility, Eval, EvalStatus, GroupName};
use waggon_scheduler::size_of_plan;
use waggon_state::Command;

use crate::world::{NONE, World, job, key};

pub(crate) fn roomy(nodes: u8) -> World {
    let mut world = World::new(1, 0);
    world.checks_each_command = false;
    for number in 0..nodes {
        world.add_node(number, |node| {
            node.total = Capacity::new(1 << 40, 1 << 40, 1 << 40);
            node.meta.insert("rack".into(), (number % 20).to_string().into());
            node.meta.insert("side".into(), (number % 2).to_string().into());
            node.meta.insert("list".into(), "a,".repeat(10_000).into());
        });
    }
    world
}

fn plain(name: &str, count: u32) -> Job {
    job(name, NONE, json!({"Count": count}), NONE)
}

pub(crate) fn ports(count: usize) -> Value {
    let ports = (0..count).map(|number| json!({"Label": format!("{number:0100}")}));
    json!([{"DynamicPorts": Value::from_iter(ports)}])
}

/// Each item takes 0.08 ms of effort on each node, and little real time.
fn picky(name: &str, items: usize) -> Job {
    let wanted = format!("{}${{node.unique.name}}", "a,".repeat(items));
    let rule = json!({"LTarget": "${meta.list}", "Operand": "set_contains", "RTarget": wanted});
    job(name, json!({"Constraints": [rule]}), NONE, NONE)
}

fn evals(world: &World, name: &str) -> Vec<Arc<Eval>> {
    world.state.evals_of(&key(name)).cloned().collect()
}

#[track_caller]
fn assert_refused(world: &mut World, name: &str, limit: &str) {
    world.schedule();
    let refused = evals(world, name).into_iter().filter(|eval| eval.status == EvalStatus::Failed);
    let causes: Vec<_> = refused.map(|eval| eval.description.clone()).collect();
    assert!(matches!(&causes[..], [cause] if cause.contains(limit)), "{causes:?}");
    world.change_leader();
    world.pass(3600);
    let before = world.attempts;
    world.schedule();
    assert_eq!(world.attempts, before, "it was planned again");
}

#[test]
fn a_plan_that_cannot_be_cut_or_stored_is_refused_for_good_and_frees_what_it_reserved() {
    let mut world = roomy(10);
    let group = json!({"Count": 1200, "Networks": ports(100)});
    world.register(job("huge", json!({"AllAtOnce": true}), group.clone(), NONE));
    assert_refused(&mut world, "huge", "limit of 16 MiB");

    let mut world = roomy(10);
    world.register(job("huge", json!({"AllAtOnce": true}), group.clone(), NONE));
    world.submit(job("sliced", NONE, group, NONE));
    assert_eq!(world.live("sliced").len(), 1200, "it needs every port of every node");
}

#[test]
fn a_stored_job_with_endless_canaries_is_refused_and_its_allocation_runs_on() {
    let mut world = roomy(1);
    for command in ["a", "b"] {
        let group = json!({"Update": {"Canary": 100_000_000}});
        world.submit(job("many", NONE, group, json!({"Config": {"command": command}})));
    }
    assert_refused(&mut world, "many", "limit of 256 MiB");
    assert_eq!(world.versions("many"), "0");
}

#[test]
fn a_job_that_takes_too_long_is_refused_and_can_still_be_stopped() {
    let mut world = roomy(20);
    world.register(picky("slow", 30_000));
    assert_refused(&mut world, "slow", "limit of about 10 s");
    world.stop("slow", false).unwrap();
    world.schedule();
    assert!(evals(&world, "slow").iter().any(|eval| eval.status == EvalStatus::Complete));
}

#[test]
fn a_costly_job_is_planned_apart_while_others_go_on() {
    let mut world = roomy(2);
    world.register(picky("slow", 2000));
    assert!(world.plan().plans.is_empty());
    let costly = world.scheduler.next_costly(world.now).unwrap();
    world.submit(plain("small", 1));
    assert_eq!(world.live("small").len(), 1);
    let batch = world.scheduler.finish_costly(costly.run());
    world.commit(batch);
    assert_eq!(world.nodes_of("slow"), "a");
}

#[test]
fn a_costly_job_that_is_stopped_does_not_wait_for_other_costly_ones() {
    let mut world = roomy(2);
    world.register(picky("slow", 2000));
    assert!(world.plan().plans.is_empty());
    world.stop("slow", false).unwrap();
    assert!(world.scheduler.next_costly(world.now).is_none());
    world.schedule();
    assert!(evals(&world, "slow").iter().all(|eval| eval.status == EvalStatus::Complete));
}

#[test]
fn a_costly_job_that_waits_for_room_is_placed_when_some_appears() {
    let mut world = roomy(2);
    let mut slow = picky("slow", 2000);
    slow.groups[0].tasks[0].resources.cpu.0 = 1 << 41;
    world.submit(slow);
    assert!(!world.blocked("slow").is_empty());
    world.add_node(0, |node| {
        node.total = Capacity::new(1 << 42, 1 << 42, 1 << 42);
        node.meta.insert("list".into(), "a,".repeat(10_000).into());
    });
    world.schedule();
    assert_eq!(world.nodes_of("slow"), "a");
}

#[test]
fn every_kind_of_step_comes_in_slices_whose_size_is_known() {
    let mut world = roomy(50);
    let sticky = json!({"Count": 2500, "Networks": ports(20), "EphemeralDisk": {"Sticky": true}});
    let finish = |world: &mut World| {
        while world.state.open_evals_of(&key("big")).next().is_some() {
            let batch = world.plan();
            for plan in &batch.plans {
                let size = waggon_protocol::encoding::to_vec(plan).unwrap().len();
                assert!(plan.steps.len() <= 1000 && size <= size_of_plan(plan) && size < 5 << 20);
            }
            world.commit(batch);
        }
    };
    for priority in [50, 60] {
        world.register(job("big", json!({"Priority": priority}), sticky.clone(), NONE));
        finish(&mut world);
    }
    assert_eq!(world.versions("big"), "1".repeat(2500));
    world.stop("big", false).unwrap();
    finish(&mut world);
    assert!(world.live("big").is_empty());
    waggon_state::invariants::assert_sound(&world.state);
}

#[test]
fn a_backlog_of_one_jobs_evaluations_takes_a_few_turns() {
    let mut world = roomy(1);
    world.register(plain("busy", 3));
    for _ in 0..1500 {
        world.apply(Command::EvaluateJob { job: key("busy"), force_reschedule: false }).unwrap();
    }
    for _ in 0..3 {
        let batch = world.plan();
        world.commit(batch);
    }
    let all = evals(&world, "busy");
    assert!(all.len() == 1501 && all.iter().all(|eval| eval.status == EvalStatus::Complete));
}

#[test]
fn a_spread_over_nodes_racks_and_sides_is_even_in_each_and_is_not_costly() {
    let mut world = roomy(200);
    let attributes = ["${node.unique.id}", "${meta.rack}", "${meta.side}"];
    let spreads = attributes.map(|attribute| json!({"Attribute": attribute}));
    world.register(job("wide", NONE, json!({"Count": 1000, "Spreads": spreads}), NONE));
    let batch = world.plan();
    world.commit(batch);
    let mut copies = BTreeMap::<_, u32>::new();
    world.live("wide").iter().for_each(|alloc| *copies.entry(alloc.node).or_default() += 1);
    assert_eq!(Vec::from_iter(copies.into_values()), [5; 200]);
}

#[test]
fn a_deployment_is_stored_once_for_all_of_a_plans_allocations() {
    let mut world = roomy(1);
    world.register(plain("web", 50));
    let command = Command::ApplyPlans(world.plan().plans);
    let entry = waggon_state::Entry { time: world.now, seed: [1, 2], command };
    let changes = world.state.apply(entry).changes;
    let stored =
        changes.iter().filter(|change| matches!(change, waggon_state::Change::Deployment(_)));
    assert_eq!(stored.count(), 2, "its start, and its counts");
    assert_eq!(world.deployment("web").groups["g"].placed_allocs, 50);
}

/// A job of many groups that fit nowhere.
fn too_large(name: &str, priority: u32, groups: usize) -> Job {
    let mut wide = job(name, json!({"Priority": priority}), NONE, NONE);
    wide.groups[0].tasks[0].resources.cpu.0 = 1 << 41;
    let named =
        |number| Group { name: GroupName::new(format!("g{number}")), ..wide.groups[0].clone() };
    wide.groups = (0..groups).map(named).collect();
    wide
}

fn make_room_appear(world: &mut World) {
    for eligibility in [Eligibility::Ineligible, Eligibility::Eligible] {
        world.apply(Command::SetEligibility { node: World::node_id(0), eligibility }).unwrap();
    }
}

#[test]
fn jobs_that_are_woken_in_vain_starve_no_other_on_either_thread() {
    for (groups, mut next) in [(600, plain("next", 1)), (2000, picky("next", 2000))] {
        let mut world = roomy(150);
        ["a", "b"].into_iter().for_each(|name| world.submit(too_large(name, 90, groups)));
        next.constraints.insert(
            0,
            Constraint {
                attribute: "${node.unique.name}".into(),
                value: "a".into(),
                ..Constraint::default()
            },
        );
        world.register(next);
        for _ in 0..6 {
            make_room_appear(&mut world);
            let batch = world.plan();
            world.commit(batch);
            if let Some(costly) = world.scheduler.next_costly(world.now) {
                let batch = world.scheduler.finish_costly(costly.run());
                world.commit(batch);
            }
        }
        assert_eq!(world.live("next").len(), 1, "beside jobs of {groups} groups");
    }
}

#[test]
fn a_job_with_very_many_reasons_waits_for_room_with_fewer() {
    let mut world = roomy(0);
    (0..60).for_each(|number| {
        world.add_node(number, |node| node.class = format!("{number:0100}").into())
    });
    world.submit(too_large("wide", 50, 2000));
    let blocked = world.state.open_evals_of(&key("wide")).next().unwrap();
    let reasons = blocked.failures.values().map(|failure| failure.rejections.len());
    assert_eq!((reasons.len(), reasons.clone().min(), reasons.max()), (2000, Some(1), Some(60)));
}

#[test]
fn a_costly_plan_that_is_dropped_again_and_again_fails_with_the_reason() {
    let mut world = roomy(5);
    world.register(Job { all_at_once: true, ..picky("gang", 2000) });
    for _ in 0..4 {
        assert!(world.plan().plans.is_empty());
        let planned = world.scheduler.next_costly(world.now).unwrap().run();
        let batch = world.scheduler.finish_costly(planned);
        let set = |eligibility| Command::SetEligibility { node: World::node_id(0), eligibility };
        world.apply(set(Eligibility::Ineligible)).unwrap();
        world.commit(batch);
        world.apply(set(Eligibility::Eligible)).unwrap();
    }
    assert!(
        evals(&world, "gang").iter().any(|eval| eval.description.contains("took this job's room"))
    );
}

#[test]
fn a_text_that_would_resolve_to_gigabytes_is_refused_unbuilt() {
    let mut world = roomy(1);
    let rule = json!({"LTarget": "${meta.list}".repeat(5000), "RTarget": "x"});
    world.register(job("long", json!({"Constraints": [rule]}), NONE, NONE));
    assert_refused(&mut world, "long", "limit of 256 MiB");
}

#[test]
fn an_update_with_one_copy_on_every_node_searches_the_fleet_once() {
    let mut world = roomy(250);
    let rule = json!({"LTarget": "${node.unique.id}", "Operand": "!=", "RTarget": "x"});
    let mut rules = vec![rule; 20];
    rules.push(json!({"Operand": "distinct_hosts"}));
    let group = json!({"Count": 250, "Constraints": rules, "Update": {"MaxParallel": 0}});
    for command in ["a", "b"] {
        world.register(job("each", NONE, group.clone(), json!({"Config": {"command": command}})));
        let batch = world.plan();
        assert_eq!(batch.plans[0].steps.len(), 250, "it fits in one slice");
        world.commit(batch);
    }
    assert_eq!(world.versions("each"), "1".repeat(250));
}
