//! Hands out CPU, memory and disk, which are only counted.
//!
//! An heir, which replaces or preempts an allocation, may take its resources early and starts only
//! after it has exited. So the two are charged whichever is more.

use std::collections::BTreeSet;

use serde_json::Value;
use waggon_model::job::{Group, LifecycleHook, Task};
use waggon_model::{Alloc, AllocId, Capacity, CpuMhz, Held, NodeInfo, Rejection};

use crate::resource::Resource;
use crate::sorted::Sorted;

/// Returns the most that a group's tasks need at any one time.
fn peak(group: &Group, cpu_of: impl Fn(&Task) -> CpuMhz) -> Capacity {
    let [mut before, mut throughout, mut main, mut after] = [Capacity::default(); 4];
    for task in group.tasks.iter().chain(&group.sidecar_tasks()) {
        let phase =
            match task.lifecycle.as_ref().map(|lifecycle| (lifecycle.hook, lifecycle.sidecar)) {
                Some((LifecycleHook::Prestart, false)) => &mut before,
                Some((LifecycleHook::Prestart, true)) => &mut throughout,
                Some((LifecycleHook::Poststart, _)) | None => &mut main,
                Some((LifecycleHook::Poststop, _)) => &mut after,
            };
        let memory = task.resources.memory + task.resources.secrets;
        *phase = *phase + Capacity { cpu: cpu_of(task), memory, ..Capacity::default() };
    }
    let tasks = throughout + before.zip(main, u64::max).zip(after, u64::max);
    Capacity { disk: group.ephemeral_disk.size, ..tasks }
}

/// How much one allocation of a group needs.
pub(crate) struct Size<'a> {
    group: &'a Group,
    /// What it needs on any node. The CPU of whole cores comes on top.
    pub(crate) least: Capacity,
    wants_cores: bool,
}

impl Size<'_> {
    pub(crate) fn on(&self, node: &NodeInfo) -> Capacity {
        if self.wants_cores {
            peak(self.group, |task| node.cpu_for(&task.resources))
        } else {
            self.least
        }
    }
}

/// The capacity that each allocation on a node holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Amounts {
    holders: Sorted<Holder>,
    /// Each heir, and one allocation that it awaits.
    handovers: Sorted<(AllocId, AllocId)>,
    /// The same pairs, with the awaited allocation first.
    heirs: Sorted<(AllocId, AllocId)>,
    sum: Capacity,
    /// How much of `sum` is counted twice, for an heir and for what it awaits.
    shared: Capacity,
}

/// An allocation, with its CPU, memory and disk. `Capacity` has no order.
type Holder = (AllocId, [u64; 3]);

fn holder(alloc: &Alloc) -> Holder {
    let Capacity { cpu, memory, disk } = alloc.held.capacity;
    (alloc.id, [cpu.0, memory.0, disk.0])
}

/// The partners of `id` in a list of pairs.
fn partners(pairs: &Sorted<(AllocId, AllocId)>, id: AllocId) -> impl Iterator<Item = AllocId> {
    let rest = pairs.after(move |pair| pair.0 < id);
    rest.take_while(move |pair| pair.0 == id).map(|pair| pair.1)
}

impl Resource for Amounts {
    type Ask<'a> = Size<'a>;

    fn ask(group: &Group) -> Self::Ask<'_> {
        let wants_cores = group.tasks.iter().any(|task| task.resources.cores > 0);
        Size { group, least: peak(group, |task| task.resources.cpu), wants_cores }
    }

    /// This kind is the size itself, by which the scheduler orders the jobs of one key.
    fn key(_: &Group) -> Value {
        Value::Null
    }

    fn fit(
        &self,
        size: &Self::Ask<'_>,
        node: &NodeInfo,
        _luck: u64,
        held: &mut Held,
    ) -> Result<(), Rejection> {
        held.capacity = size.on(node);
        match held.capacity.excess(self.free_on(node)).next() {
            Some(dimension) => Err(Rejection::Exhausted { dimension }),
            None => Ok(()),
        }
    }

    fn explain(&self, size: &Self::Ask<'_>, node: &NodeInfo, reasons: &mut Vec<Rejection>) {
        let excess = size.on(node).excess(self.free_on(node));
        reasons.extend(excess.map(|dimension| Rejection::Exhausted { dimension }));
    }

    fn admits(&self, node: &NodeInfo, held: &Held) -> bool {
        held.capacity.fits(self.free_on(node))
    }

    fn hold(&mut self, alloc: &Alloc) {
        let before = self.shared_around(alloc.id);
        self.holders.insert(holder(alloc));
        self.sum = self.sum + alloc.held.capacity;
        for awaited in &alloc.awaits {
            self.handovers.insert((alloc.id, *awaited));
            self.heirs.insert((*awaited, alloc.id));
        }
        self.shared = self.shared - before + self.shared_around(alloc.id);
    }

    fn release(&mut self, alloc: &Alloc) {
        let Some(&holder) = self.find(alloc.id) else { return };
        let before = self.shared_around(alloc.id);
        self.holders.remove(&holder);
        self.sum = self.sum - alloc.held.capacity;
        for awaited in Vec::from_iter(partners(&self.handovers, alloc.id)) {
            self.handovers.remove(&(alloc.id, awaited));
            self.heirs.remove(&(awaited, alloc.id));
        }
        self.shared = self.shared - before + self.shared_around(alloc.id);
    }
}

impl Amounts {
    pub(crate) fn is_empty(&self) -> bool {
        self.count() == 0
    }

    pub(crate) fn has_holder(&self, id: AllocId) -> bool {
        self.find(id).is_some()
    }

    pub(crate) fn used(&self) -> Capacity {
        self.sum - self.shared
    }

    /// What an allocation shares with those that it awaits, and its heirs with theirs.
    fn shared_around(&self, id: AllocId) -> Capacity {
        let affected = partners(&self.heirs, id).chain([id]);
        affected.map(|heir| self.share_of(heir, |id| self.held_by(id))).sum()
    }

    fn share_of(&self, heir: AllocId, held_by: impl Fn(AllocId) -> Capacity) -> Capacity {
        let awaited: Capacity = partners(&self.handovers, heir).map(&held_by).sum();
        if awaited == Capacity::default() { awaited } else { held_by(heir).zip(awaited, u64::min) }
    }

    /// Gives the totals as they would be without these allocations, and no list.
    pub(crate) fn totals_without(&self, leaving: &BTreeSet<AllocId>) -> Self {
        let held_after =
            |id| if leaving.contains(&id) { Capacity::default() } else { self.held_by(id) };
        let affected = leaving.iter().flat_map(|id| partners(&self.heirs, *id).chain([*id]));
        let mut totals = Self { sum: self.sum, shared: self.shared, ..Self::default() };
        for heir in BTreeSet::from_iter(affected) {
            totals.sum = totals.sum - self.held_by(heir) + held_after(heir);
            totals.shared = totals.shared - self.share_of(heir, |id| self.held_by(id))
                + self.share_of(heir, held_after);
        }
        totals
    }

    pub(crate) fn can_hand_over(&self, id: AllocId) -> bool {
        self.has_holder(id)
            && partners(&self.heirs, id).next().is_none()
            && !partners(&self.handovers, id).any(|from| self.has_holder(from))
    }

    pub(crate) fn count(&self) -> usize {
        self.holders.len()
    }

    fn free_on(&self, node: &NodeInfo) -> Capacity {
        node.usable() - self.used()
    }

    fn find(&self, id: AllocId) -> Option<&Holder> {
        self.holders.after(|holder| holder.0 < id).next().filter(|holder| holder.0 == id)
    }

    fn held_by(&self, id: AllocId) -> Capacity {
        let [cpu, memory, disk] = self.find(id).map(|holder| holder.1).unwrap_or_default();
        Capacity::new(cpu, memory, disk)
    }
}
