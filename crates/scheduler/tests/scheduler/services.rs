//! The catalog, as allocations are reported, stopped and lost.

use std::sync::Arc;

use waggon_model::{Alloc, ClientStatus, Namespace, Report, ServiceRegistration};
use waggon_state::{Command, Table};

use crate::world::{NONE, World, job};

fn offer(world: &mut World, alloc: &Alloc, description: &str, services: &[(&str, u16)]) {
    let services = services.iter().map(|&(name, port)| {
        let id = format!("{}-{name}", alloc.id).into();
        Arc::new(ServiceRegistration { id, name: name.into(), port, ..Default::default() })
    });
    let (status, description, services) =
        (ClientStatus::Running, description.into(), services.collect());
    let report = Arc::new(Report { status, description, services, ..Report::default() });
    world
        .apply(Command::ReportAllocs { node: alloc.node, reports: vec![(alloc.id, report)] })
        .unwrap();
}

fn ports(world: &World, name: &str) -> Vec<u16> {
    world.state.instances_named(&Namespace::default(), name).map(|it| it.service.port).collect()
}

fn running() -> (World, Arc<Alloc>) {
    let mut world = World::new(1, 1);
    world.submit(job("web", NONE, NONE, NONE));
    let alloc = world.live("web").remove(0);
    offer(&mut world, &alloc, "", &[("web", 80), ("web-admin", 81)]);
    (world, alloc)
}

#[test]
fn only_what_a_report_changes_is_written() {
    let (mut world, alloc) = running();
    let index = world.state.table_index(Table::Services);
    offer(&mut world, &alloc, "other news", &[("web", 80), ("web-admin", 81)]);
    assert_eq!((ports(&world, "web"), world.state.table_index(Table::Services)), (vec![80], index));
    offer(&mut world, &alloc, "", &[("web", 82)]);
    let [only] = &Vec::from_iter(world.state.instances())[..] else { panic!("one is left") };
    assert_eq!((only.service.port, only.create_index), (82, index));
}

#[test]
fn a_stop_unlists_at_once_and_a_late_report_does_not_undo_it() {
    let (mut world, alloc) = running();
    world.apply(Command::StopAlloc { alloc: alloc.id, no_shutdown_delay: false }).unwrap();
    assert_eq!(world.state.instances().count(), 0);
    offer(&mut world, &alloc, "", &[("web", 82)]);
    assert_eq!(world.state.instances().count(), 0);
}

#[test]
fn a_disconnected_allocation_is_unlisted_until_its_client_reports_again() {
    let mut world = World::new(1, 1);
    world.submit(job("web", NONE, serde_json::json!({"MaxClientDisconnect": 1_u64 << 40}), NONE));
    let alloc = world.live("web").remove(0);
    offer(&mut world, &alloc, "", &[("web", 80)]);
    world.apply(Command::MarkNodesDown(vec![alloc.node])).unwrap();
    assert_eq!(ports(&world, "web"), [0; 0]);
    world.add_node(0, |_| {});
    offer(&mut world, &alloc, "", &[("web", 80)]);
    assert_eq!(ports(&world, "web"), [80]);
}

#[test]
fn a_deleted_instance_returns_only_when_it_changes() {
    let (mut world, alloc) = running();
    let key = world.state.instances().next().unwrap().key();
    world.apply(Command::DeleteInstance(key.clone())).unwrap();
    assert!(world.apply(Command::DeleteInstance(key)).is_err());
    offer(&mut world, &alloc, "", &[("web", 80), ("web-admin", 90)]);
    assert_eq!((ports(&world, "web"), ports(&world, "web-admin")), (vec![], vec![90]));
    offer(&mut world, &alloc, "", &[("web", 82)]);
    assert_eq!(ports(&world, "web"), [82]);
}
