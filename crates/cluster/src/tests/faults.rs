//! Writers and readers through random crashes and partitions.
//!
//! `SIMULATION_SEEDS=0..500` chooses other seeds, and `SIMULATION_LOG=1` shows the servers' logs.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rand::RngExt;
use tokio::time::sleep;
use waggon_model::Region;
use waggon_protocol::{ErrorKind, Service};

use super::toy::Ask;
use super::world::{World, ip};

const FAULTS: usize = 10;
const WRITERS: usize = 3;

#[derive(Default)]
struct History {
    next: u64,
    /// Each number with the place in the list that it was promised.
    acknowledged: Vec<(u64, usize)>,
    /// These were said not to have been applied.
    refused: Vec<u64>,
    /// The longest list that anyone has been told of.
    longest: usize,
    stale_reads: usize,
    done: bool,
}

async fn write_and_read(servers: Arc<dyn Service>, history: Arc<Mutex<History>>) {
    while !history.lock().done {
        let number = {
            let mut history = history.lock();
            history.next += 1;
            history.next
        };
        match servers.ask(Ask::Push(number)).await {
            Ok(length) => {
                let mut history = history.lock();
                history.acknowledged.push((number, length - 1));
                history.longest = history.longest.max(length);
            }
            Err(error) if error.kind == ErrorKind::Unavailable => {
                history.lock().refused.push(number)
            }
            Err(_) => {}
        }
        let known = history.lock().longest;
        if let Ok(length) = servers.ask(Ask::Count).await {
            let mut history = history.lock();
            history.stale_reads += usize::from(length < known);
            history.longest = history.longest.max(length);
        }
        sleep(Duration::from_millis(40)).await;
    }
}

fn strike(world: &mut World, size: u8, down: &mut BTreeSet<u8>) {
    let leader = world.running().iter().find(|(_, it)| it.cluster.is_leader()).map(|(n, _)| *n);
    let any = world.rng.random_range(1..=size);
    let victim = leader.filter(|_| world.rng.random()).unwrap_or(any);
    match world.rng.random_range(0..8) {
        0 | 1 if down.insert(victim) => world.crash(victim),
        2 => (1..=size).filter(|n| down.insert(*n)).for_each(|n| world.crash(n)),
        3 => world.isolate(victim),
        4 if victim != any => world.sim.partition_oneway(ip(victim), ip(any)),
        _ => mend(world, down),
    }
}

fn mend(world: &mut World, down: &mut BTreeSet<u8>) {
    world.heal();
    std::mem::take(down).into_iter().for_each(|n| world.restart(n));
}

fn simulate(seed: u64) {
    let size = [3, 3, 5, 1][seed as usize % 4];
    let mut world = World::cluster(seed, size);
    let history = Arc::<Mutex<History>>::default();
    for writer in 0..WRITERS {
        let link = world.link(Region::default(), &[&ip(writer as u8 % size + 1).to_string()]);
        let history = history.clone();
        world.start(0, move || write_and_read(link, history));
    }
    let mut down = BTreeSet::new();
    for _ in 0..FAULTS {
        let pause = Duration::from_millis(world.rng.random_range(10..2500));
        world.pass(pause);
        strike(&mut world, size, &mut down);
    }
    mend(&mut world, &mut down);
    let goal = history.lock().acknowledged.len() + 30;
    world.wait("progress after the faults", |_| history.lock().acknowledged.len() >= goal);
    history.lock().done = true;
    world.wait("agreement", |world| {
        let lists: Vec<_> = world.running().iter().map(|(_, it)| it.list.lock().clone()).collect();
        let complete =
            lists.len() == usize::from(size) && lists[0].numbers.len() >= history.lock().longest;
        complete && lists.iter().all(|list| *list == lists[0])
    });

    let (numbers, history) = (world.server(1).list.lock().numbers.clone(), history.lock());
    for (number, place) in &history.acknowledged {
        assert_eq!(numbers.get(*place), Some(number), "a write was lost, with seed {seed}");
    }
    let distinct: BTreeSet<_> = numbers.iter().collect();
    assert_eq!(distinct.len(), numbers.len(), "a write was applied twice, with seed {seed}");
    let ghost = history.refused.iter().find(|number| distinct.contains(number));
    assert_eq!(ghost, None, "a refused write was applied, with seed {seed}");
    assert_eq!(history.stale_reads, 0, "a read missed a write, with seed {seed}");
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SIMULATION_SEEDS") else { return 0..8 };
    let (start, end) = text.split_once("..").expect("SIMULATION_SEEDS is a range, such as 0..100");
    start.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn no_acknowledged_write_is_lost_and_no_read_is_stale() {
    for seed in seeds() {
        println!("seed {seed}");
        simulate(seed);
    }
}
