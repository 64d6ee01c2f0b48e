//! Which allocations may have one port on one node, and what is stored of a port's origin.

use serde_json::{Value, json};
use waggon_model::{Link, NetworkRule, NodeInfo};
use waggon_state::{ADDRESS_LEVEL, Command, Step};

use crate::world::{NONE, World, job};

/// One interface with four addresses, as `default`, `lan`, `pool` and `six`.
fn dual_stack(node: &mut NodeInfo) {
    let ips = ["10.0.0.1", "10.0.0.2", "fd00::1", "fd00::2"].map(|ip| ip.parse().unwrap()).into();
    let rules = [("default", ""), ("lan", ""), ("pool", "10.0.0.0/24"), ("six", "fd00::/8")].map(
        |(name, cidr)| NetworkRule {
            network: name.into(),
            cidr: cidr.parse().ok(),
            origin: format!("rule {name}").into(),
            ..NetworkRule::default()
        },
    );
    let link = Link { name: "eth0".into(), is_up: true, ips, ..Link::default() };
    node.networks.resolve(&rules, &[link], false);
    node.networks.modes.insert("bridge".into());
}

fn one_node(edit: impl FnOnce(&mut NodeInfo)) -> World {
    let mut world = World::new(1, 0);
    world.add_node(0, |node| {
        dual_stack(node);
        edit(node);
    });
    world
}

/// The number 0 asks for a dynamic port.
fn wants(network: &str, number: u16) -> Value {
    let kind = if number == 0 { "DynamicPorts" } else { "ReservedPorts" };
    json!({"Networks": [{kind: [{"Label": "p", "Value": number, "HostNetwork": network}]}]})
}

fn given(world: &World, name: &str) -> String {
    let live = world.live(name);
    live.iter().flat_map(|alloc| &alloc.held.ports).map(|port| port.host().to_string()).collect()
}

#[test]
fn a_port_is_given_again_only_on_another_network_or_in_a_pool() {
    for (first, second, expected) in [
        ("default", "default", ""),
        ("default", "lan", ""),
        ("lan", "lan", ""),
        ("six", "six", ""),
        ("default", "six", "[fd00::1]:80"),
        ("six", "default", "10.0.0.1:80"),
        ("pool", "pool", "10.0.0.2:80"),
    ] {
        let mut world = one_node(|_| {});
        world.submit(job("first", NONE, wants(first, 80), NONE));
        world.submit(job("second", NONE, wants(second, 80), NONE));
        assert_eq!(given(&world, "second"), expected, "{first}, then {second}");
    }
}

#[test]
fn a_port_stays_taken_when_its_networks_first_address_changes() {
    let mut world = one_node(|_| {});
    world.submit(job("first", NONE, wants("default", 80), NONE));
    world.add_node(0, |node| {
        dual_stack(node);
        node.networks.addresses.reverse();
    });
    world.submit(job("second", NONE, wants("default", 80), NONE));
    assert_eq!(world.blocked("second"), ["1 network: reserved port collision p=80"]);
}

#[test]
fn a_reserved_port_is_not_given_on_the_next_address() {
    let mut world = one_node(|node| {
        node.networks.addresses[0].rule.reserved_ports = "22".parse().unwrap();
    });
    world.submit(job("ssh", NONE, wants("default", 22), NONE));
    assert_eq!(given(&world, "ssh"), "");
}

#[test]
fn a_dynamic_port_is_one_that_no_address_uses_while_there_is_one() {
    let mut world = one_node(|node| node.networks.dynamic_ports = 100..=104);
    for number in 100..104 {
        world.submit(job(&format!("six{number}"), NONE, wants("six", number), NONE));
    }
    world.submit(job("first", NONE, wants("default", 0), NONE));
    assert_eq!(given(&world, "first"), "10.0.0.1:104");
    let mut many = wants("default", 0);
    many["Count"] = json!(5);
    world.submit(job("rest", NONE, many, NONE));
    assert_eq!(world.live("rest").len(), 4);
    assert_eq!(world.blocked("rest"), ["1 network: no dynamic port left for p"]);
}

#[test]
fn a_system_job_preempts_the_holder_of_its_port() {
    let mut world = one_node(|_| {});
    world.submit(job("low", json!({"Priority": 10}), wants("default", 80), NONE));
    world.submit(job("high", json!({"Type": "system"}), wants("default", 80), NONE));
    assert_eq!((&*given(&world, "high"), &*given(&world, "low")), ("10.0.0.1:80", ""));
}

#[test]
fn a_plan_that_gives_a_port_twice_on_a_network_holds_only_in_an_older_log() {
    for (level, expected) in [(ADDRESS_LEVEL - 1, "[fd00::1]:80"), (ADDRESS_LEVEL, "")] {
        let mut world = World::at_level_1(1, 0);
        world.apply(Command::RaiseFeatureLevel(level)).unwrap();
        world.add_node(0, dual_stack);
        world.submit(job("first", NONE, wants("default", 80), NONE));
        world.register(job("second", NONE, wants("six", 80), NONE));
        let mut batch = world.plan();
        for step in batch.plans.iter_mut().flat_map(|plan| &mut plan.steps) {
            if let Step::Place(placement) = step {
                placement.alloc.held.ports[0].network = "default".into();
            }
        }
        world.commit(batch);
        assert_eq!(given(&world, "second"), expected);
    }
}

#[test]
fn a_port_keeps_the_origin_that_it_was_chosen_by() {
    let mut world = one_node(|node| node.networks.dynamic_ports = 100..=104);
    world.submit(job("web", NONE, wants("pool", 0), NONE));
    world.add_node(0, |_| {});
    let origin = world.live("web")[0].held.ports[0].origin.clone().unwrap();
    assert_eq!((&*origin.rule, origin.dynamic_ports), ("rule pool", 100..=104));
}

#[test]
fn an_explanation_names_each_dynamic_port_that_its_own_network_has_no_number_for() {
    let mut world = one_node(|node| node.networks.dynamic_ports = 2000..=2000);
    let on = |label, network| json!({"Label": label, "HostNetwork": network});
    let ports = [on("a", "default"), on("b", "default"), on("c", "six"), on("d", "default")];
    let wide = job("wide", NONE, json!({"Networks": [{"DynamicPorts": ports}]}), NONE);
    world.submit(wide.clone());
    let verdicts = waggon_scheduler::explain(&world.state, &wide.key(), &[&wide.groups[0]], 100);
    let reasons = Vec::from_iter(verdicts.unwrap()[0][0].1.iter().map(ToString::to_string));
    assert_eq!(
        reasons,
        ["b", "d"].map(|label| format!("network: no dynamic port left for {label}"))
    );
}
