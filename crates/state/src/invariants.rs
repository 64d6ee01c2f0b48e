//! Checks what must hold after every command, by the slow and obvious method. Tests use it.

use std::collections::BTreeSet;

use waggon_model::{Alloc, Capacity, ClientStatus, NodeId};

use crate::{Restorer, State};

/// Panics if an index has drifted from the tables, or a node has been promised too much.
pub fn assert_sound(state: &State) {
    let mut restorer = Restorer::default();
    state.records().for_each(|record| restorer.add(record));
    let rebuilt = restorer.finish();
    assert_eq!(state.indexes, rebuilt.indexes);
    assert!(*state == rebuilt, "a snapshot loses part of the state");
    let (services, addresses) = (&state.virtual_addresses, &state.indexes.taken_virtual_addresses);
    assert_eq!(services.len(), addresses.len(), "a virtual address is given twice");
    for (id, users) in &state.indexes.revision_users {
        assert!(*users > 0, "{id:?} has no user");
    }
    for alloc in state.allocs.values() {
        assert!(state.revision(alloc.revision).is_some(), "{} lost its job", alloc.name());
    }
    for last in state.allocs.values().filter(|alloc| alloc.next.is_none() && alloc.is_disk_needed())
    {
        for holder in state.disk_holders(last) {
            assert!(holder.is_disk_needed(), "{last:#?} may lose its disk with {holder:#?}");
        }
    }
    for instance in state.instances() {
        let offered =
            state.alloc(instance.alloc).map_or(&[][..], |alloc| crate::services::offered(alloc));
        assert!(offered.contains(&instance.service), "{} is listed in vain", instance.service.id);
        assert_eq!(
            instance.is_silent,
            state.node(instance.node).is_some_and(|node| node.is_silent)
        );
    }
    for summary in state.summaries.values() {
        for (name, group) in &summary.groups {
            let count = |status| {
                let allocs = state.allocs_of(&summary.job);
                allocs.filter(|alloc| alloc.group == *name && alloc.status() == status).count()
                    as u32
            };
            let counted = (count(ClientStatus::Pending), count(ClientStatus::Running));
            assert_eq!((group.starting, group.running), counted, "summary of {}", summary.job);
        }
    }
    crate::storage::invariants::assert_sound(state);
    state.nodes.keys().for_each(|node| assert_not_overcommitted(state, *node));
    for (node, usage) in &state.indexes.usage {
        for count in 1..4 {
            let leaving = || state.allocs_on(*node).map(AsRef::as_ref).take(count);
            let (quick, whole) = (usage.beside_heir(leaving()), usage.without(leaving()));
            assert_eq!(quick.used(), whole.used());
            let Some(info) = state.node(*node).map(|node| &node.info) else { continue };
            for alloc in state.allocs_on(*node).take(2 * count) {
                assert_eq!(quick.admits(info, &alloc.held), whole.admits(info, &alloc.held));
            }
        }
    }
}

fn assert_not_overcommitted(state: &State, node: NodeId) {
    let is_holding = |id: &_| state.alloc(*id).is_some_and(|alloc| alloc.is_holding());
    let may_run = |alloc: &Alloc| alloc.is_holding() && !alloc.awaits.iter().any(is_holding);
    let running: Vec<_> = state.allocs_on(node).filter(|alloc| may_run(alloc)).collect();
    let wanted: Vec<_> = state.allocs_on(node).filter(|alloc| alloc.is_live()).collect();
    for together in [running, wanted] {
        let used: Capacity = together.iter().map(|alloc| alloc.held.capacity).sum();
        let fits = used.fits(state.nodes[&node].info.usable());
        assert!(fits, "node {node} is overcommitted by {together:#?}");
        let mut taken = BTreeSet::new();
        for port in together.iter().flat_map(|alloc| &alloc.held.ports).filter(|port| !port.shared)
        {
            assert!(taken.insert(port.host()), "{} is given twice", port.host());
        }
    }
}
