//! Hands out whole cores, to the tasks that ask for `cores`.

use serde_json::{Value, json};
use waggon_model::job::{Group, Task};
use waggon_model::{Alloc, Dimension, Held, NodeInfo, Rejection};

use crate::resource::Resource;
use crate::sorted::Sorted;

/// The cores that are held. A core is listed twice while it is being handed over.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cores(Sorted<u16>);

impl Cores {
    fn is_held(&self, core: u16) -> bool {
        self.0.contains(&core)
    }
}

impl Resource for Cores {
    /// The tasks that ask for whole cores.
    type Ask<'a> = Vec<&'a Task>;

    fn ask(group: &Group) -> Self::Ask<'_> {
        group.tasks.iter().filter(|task| task.resources.cores > 0).collect()
    }

    fn key(group: &Group) -> Value {
        group.tasks.iter().map(|task| json!(task.resources.cores)).collect()
    }

    fn fit(
        &self,
        tasks: &Self::Ask<'_>,
        node: &NodeInfo,
        _luck: u64,
        held: &mut Held,
    ) -> Result<(), Rejection> {
        let mut free = node.reservable_cores.iter().copied().filter(|core| !self.is_held(*core));
        for task in tasks {
            let wanted = task.resources.cores as usize;
            let cores: Vec<_> = free.by_ref().take(wanted).collect();
            if cores.len() < wanted {
                return Err(Rejection::Exhausted { dimension: Dimension::Cores });
            }
            held.cores.insert(task.name.clone(), cores);
        }
        Ok(())
    }

    fn explain(&self, tasks: &Self::Ask<'_>, node: &NodeInfo, reasons: &mut Vec<Rejection>) {
        reasons.extend(self.fit(tasks, node, 0, &mut Held::default()).err());
    }

    fn admits(&self, node: &NodeInfo, held: &Held) -> bool {
        let is_free = |core: &u16| node.reservable_cores.contains(core) && !self.is_held(*core);
        held.cores.values().flatten().all(is_free)
    }

    fn hold(&mut self, alloc: &Alloc) {
        alloc.held.cores.values().flatten().for_each(|core| self.0.insert(*core));
    }

    fn release(&mut self, alloc: &Alloc) {
        alloc.held.cores.values().flatten().for_each(|core| self.0.remove(core));
    }
}
