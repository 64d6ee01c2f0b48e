//! A region in one thread: real servers with their scheduler, simulated clients, a storage array, an
//! operator, and writers and readers, all under random faults.

mod checks;
mod client;
mod operator;
mod storage;

use std::sync::Arc;
use std::time::Duration;

use rand::RngExt;
use waggon_cluster::simulation::{Faults, History};

use self::client::Machine;
use self::operator::Operator;
use self::storage::Array;
use crate::World;

const CLIENTS: [u8; 4] = [11, 12, 13, 14];
const FAULTS: usize = 12;

pub(crate) fn simulate(seed: u64) -> String {
    let size = [3, 3, 5, 1][seed as usize % 4];
    let mut world = World::cluster(seed, size);
    (1..=size).for_each(|n| drop(world.server(n)));
    let array = Arc::new(Array::new(seed));
    let machines = CLIENTS.map(|n| Machine::add(&mut world, n, array.clone()));
    world.watch(checks::soundness());
    let operator = Operator::start(&mut world);
    let history = History::start(&mut world, size);

    let mut faults = Faults::new(size, &CLIENTS);
    for _ in 0..FAULTS {
        let pause = Duration::from_millis(world.rng.random_range(10..2500));
        history.read_everywhere(&mut world, pause);
        faults.strike(&mut world);
    }
    faults.stop(&mut world);
    machines.iter().for_each(|machine| machine.stop_failing());
    array.stop_failing();
    operator.tidy_up();

    let written = history.check(&mut world, size);
    checks::variables_open(&mut world, &written);
    checks::jobs_converge(&mut world, &machines, &array, &operator);
    let state = checks::replicas_agree(&mut world);
    operator.assert_kept(&state);
    format!("{}, {} attachments", checks::summary(&world, &state, written.len()), array.moves())
}
