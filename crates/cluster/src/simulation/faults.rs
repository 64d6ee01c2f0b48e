//! Writers and readers through random crashes and partitions.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rand::RngExt;
use tokio::time::sleep;
use waggon_model::Region;
use waggon_protocol::{ErrorKind, Service};

use super::{Mark, Subject, World, ip};

const FAULTS: usize = 10;
const WRITERS: u8 = 3;

#[derive(Default)]
struct History {
    next: u64,
    acknowledged: Vec<(u64, Mark)>,
    /// These were said not to have been applied.
    refused: Vec<u64>,
    /// The highest mark that anyone has been told of.
    highest: Mark,
    stale_reads: usize,
    done: bool,
}

async fn write_and_read<S: Subject>(servers: Arc<dyn Service>, history: Arc<Mutex<History>>) {
    while !history.lock().done {
        let number = {
            let mut history = history.lock();
            history.next += 1;
            history.next
        };
        match S::write(&*servers, number).await {
            Ok(mark) => {
                let mut history = history.lock();
                history.acknowledged.push((number, mark));
                history.highest = history.highest.max(mark);
            }
            Err(error) if error.kind != ErrorKind::Interrupted => {
                history.lock().refused.push(number)
            }
            Err(_) => {}
        }
        let known = history.lock().highest;
        if let Ok(mark) = S::read(&*servers).await {
            let mut history = history.lock();
            history.stale_reads += usize::from(mark < known);
            history.highest = history.highest.max(mark);
        }
        sleep(Duration::from_millis(40)).await;
    }
}

fn strike<S: Subject>(world: &mut World<S>, size: u8, down: &mut BTreeSet<u8>) {
    let leader = world.running().iter().find(|(_, it)| it.cluster().is_leader()).map(|(n, _)| *n);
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

fn mend<S: Subject>(world: &mut World<S>, down: &mut BTreeSet<u8>) {
    world.heal();
    std::mem::take(down).into_iter().for_each(|n| world.restart(n));
}

fn simulate<S: Subject>(seed: u64) {
    let size = [3, 3, 5, 1][seed as usize % 4];
    let mut world = World::<S>::cluster(seed, size);
    let history = Arc::<Mutex<History>>::default();
    for writer in 0..WRITERS {
        let link = world.link(Region::default(), None, &[&ip(writer % size + 1).to_string()]);
        let history = history.clone();
        world.start(0, move || write_and_read::<S>(link, history));
    }
    let mut down = BTreeSet::new();
    for _ in 0..FAULTS {
        let pause = Duration::from_millis(world.rng.random_range(10..2000));
        world.pass(pause);
        strike(&mut world, size, &mut down);
    }
    mend(&mut world, &mut down);
    let goal = history.lock().acknowledged.len() + 20;
    world.wait("progress after the faults", |_| history.lock().acknowledged.len() >= goal);
    history.lock().done = true;
    world.wait("end of the writers", |_| Arc::strong_count(&history) == 1);

    let newest = history.lock().acknowledged.iter().map(|(_, mark)| *mark).max();
    let contents = world.until("agreement", |world| {
        let mut all: Vec<_> = world.running().iter().map(|(_, it)| it.contents()).collect();
        let agree = all.len() == usize::from(size) && all.iter().all(|it| *it == all[0]);
        all.pop().filter(|it| agree && it.iter().map(|(_, mark)| *mark).max() >= newest)
    });
    history.lock().check(&contents, seed);
}

impl History {
    fn check(&self, contents: &[(u64, Mark)], seed: u64) {
        let stored: BTreeMap<_, _> = contents.iter().copied().collect();
        assert_eq!(stored.len(), contents.len(), "a write was applied twice, with seed {seed}");
        for (number, mark) in &self.acknowledged {
            assert_eq!(stored.get(number), Some(mark), "a write was lost, with seed {seed}");
        }
        let ghost = self.refused.iter().find(|number| stored.contains_key(number));
        assert_eq!(ghost, None, "a refused write was applied, with seed {seed}");
        assert_eq!(self.stale_reads, 0, "a read missed a write, with seed {seed}");
    }
}

/// Panics unless every acknowledged write stays, no refused one appears, and no read is stale.
pub fn survive_faults<S: Subject>(usual_seeds: Range<u64>) {
    let chosen = std::env::var("SIMULATION_SEEDS").ok().map(|text| {
        let ends = text.split_once("..").and_then(|(a, b)| Some(a.parse().ok()?..b.parse().ok()?));
        ends.expect("SIMULATION_SEEDS is a range, such as 0..100")
    });
    for seed in chosen.unwrap_or(usual_seeds) {
        println!("seed {seed}");
        simulate::<S>(seed);
    }
}
