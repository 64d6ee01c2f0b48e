//! What must hold of a region at every step, and once its faults have stopped.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use waggon_model::job::JobType;
use waggon_model::{Alloc, ClientStatus, IdPrefix, JobRecord};
use waggon_protocol::variables::GetVariable;
use waggon_protocol::{Error, ErrorKind, Service, encoding};
use waggon_state::invariants::assert_sound;
use waggon_state::{State, Table};

use super::CLIENTS;
use super::client::Machine;
use super::operator::Operator;
use super::storage::Array;
use crate::World;
use crate::server::variable;

/// The leader looks at the time of day every 30 s, and a rollout of a few steps may follow.
const CONVERGES_WITHIN: Duration = Duration::from_secs(120);
/// The first call after the faults may still go to a connection that they broke.
const TRIES: usize = 5;

fn newest_state(world: &World) -> Option<Arc<State>> {
    world.running().iter().map(|(_, it)| it.0.state()).max_by_key(|state| state.index())
}

/// Checks capacity, ports, claims and indexes whenever a server shows newer ones than any before.
pub(crate) fn soundness() -> impl FnMut(&World) {
    let mut checked = 0;
    move |world| {
        let Some(state) = newest_state(world) else { return };
        let newest = state.table_index(Table::Allocs).max(state.table_index(Table::Volumes));
        if newest > checked {
            checked = newest;
            assert_sound(&state);
        }
    }
}

/// A variable is lost too if the key that sealed it is.
pub(crate) fn variables_open(world: &mut World, written: &[u64]) {
    for number in [written[0], written[written.len() - 1]] {
        let mut tries = (0..TRIES).map(|_| {
            let server: Arc<dyn Service> = world.server(1);
            world.run(1, async move { server.ask(GetVariable(variable(number))).await })
        });
        let is_final = |read: &Result<_, Error>| {
            !read.as_ref().is_err_and(|error| error.kind == ErrorKind::Unavailable)
        };
        let read = tries.find(is_final).expect("server 1 stays unavailable");
        assert_eq!(read.unwrap().items.unwrap()["number"], number.to_string());
    }
}

pub(crate) fn jobs_converge(
    world: &mut World,
    machines: &[Arc<Machine>],
    array: &Array,
    operator: &Operator,
) {
    let deadline = world.sim.elapsed() + CONVERGES_WITHIN;
    loop {
        let state = newest_state(world).unwrap();
        let why = (operator.is_busy(&state).then(|| "the operator has chores".to_owned()))
            .or_else(|| state.jobs().find_map(|job| unsettled(&state, job)))
            .or_else(|| out_of_step(&state, machines))
            .or_else(|| array.out_of_step(&state));
        let Some(why) = why else {
            return machines.iter().for_each(|machine| machine.assert_has_its_volumes());
        };
        assert!(world.sim.elapsed() < deadline, "no convergence: {why}\n{}", describe(&state));
        world.pass(Duration::from_millis(100));
    }
}

fn unsettled(state: &State, record: &JobRecord) -> Option<String> {
    let (key, job) = (&record.key, state.revision(record.current.revision)?);
    let wanted = match job.kind {
        _ if record.current.stop => 0,
        JobType::System => CLIENTS.len(),
        _ => job.groups[0].count as usize,
    };
    let is_batch = job.kind.is_batch();
    let holding = state.allocs_of(key).filter(|it| it.is_holding()).count();
    let is_done = |it: &&Arc<Alloc>| match is_batch {
        true => it.status() == ClientStatus::Complete && it.stop.is_none(),
        false => it.status() == ClientStatus::Running && it.is_live() && record.is_current(it),
    };
    let place = |it: &Arc<Alloc>| (it.index, (job.kind == JobType::System).then_some(it.node));
    let done = state.allocs_of(key).filter(is_done).map(place).collect::<BTreeSet<_>>().len();
    let is_settled = match is_batch {
        true => holding == 0 && done >= wanted,
        false => holding == wanted && done == wanted,
    };
    let rolls = state.current_deployment(key).is_some_and(|it| it.status.is_active());
    (!is_settled || rolls).then(|| {
        format!("{key} wants {wanted}, has {done} done and {holding} holding; rolling out: {rolls}")
    })
}

fn out_of_step(state: &State, machines: &[Arc<Machine>]) -> Option<String> {
    let real: BTreeSet<_> = machines.iter().flat_map(|it| it.running()).collect();
    let believed = state.allocs(&IdPrefix::default()).filter(|it| it.is_holding());
    let believed: BTreeSet<_> = believed.map(|it| it.id).collect();
    let odd = real.symmetric_difference(&believed).next();
    odd.map(|id| format!("the servers and the clients disagree on whether {id} runs"))
}

fn describe(state: &State) -> String {
    let mut lines = Vec::new();
    for job in state.jobs() {
        let deployment = state.current_deployment(&job.key).map(|it| (it.status, &it.groups));
        lines.push(format!("{} version {}, {deployment:?}", job.key, job.current.number));
        lines.extend(state.open_evals_of(&job.key).map(|eval| format!("  {eval:?}")));
        lines.extend(state.allocs_of(&job.key).map(|it| {
            let (name, node, version) = (it.name(), it.node.as_u128(), it.job_version);
            let facts = (it.status(), it.stop, it.canary, it.health().map(|it| it.healthy));
            format!("  {} {name} version {version} on {node}: {facts:?}", it.id.short())
        }));
    }
    lines.join("\n")
}

/// Every server has the same records, whether it replayed its log or was sent a snapshot.
pub(crate) fn replicas_agree(world: &mut World) -> Arc<State> {
    let mut states = world.until("common index", |world| {
        let states: Vec<_> = world.running().iter().map(|(_, it)| it.0.state()).collect();
        states.iter().all(|it| it.index() == states[0].index()).then_some(states)
    });
    let first = states.swap_remove(0);
    for other in states {
        assert!(first.records().eq(other.records()), "two servers differ at {}", first.index());
    }
    first
}

/// Two runs that differ in anything differ in this.
pub(crate) fn summary(world: &World, state: &State, writes: usize) -> String {
    let mut hasher = DefaultHasher::new();
    state.records().for_each(|record| encoding::to_vec(&record).unwrap().hash(&mut hasher));
    let (time, index, sum) = (world.sim.elapsed(), state.index(), hasher.finish());
    format!("{time:.1?} simulated, {writes} writes, index {index}, state {sum:016x}")
}
