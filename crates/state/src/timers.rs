//! Deadlines that belong to rows. They are an index, so a new leader has nothing to rebuild.
//!
//! The leader proposes a tick when the first is due, and the tick's own time decides what fires.

use waggon_model::{
    Absence, Alloc, AllocId, Deployment, DeploymentId, DrainPhase, Node, NodeId, Timestamp,
};

use crate::State;
use crate::txn::Txn;

/// Keeps one tick short. What is left is still due, so another tick follows at once.
const TIMERS_PER_TICK: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    Progress(DeploymentId),
    Drain(NodeId),
    Absence(AllocId),
    Lock(waggon_model::VariableKey),
    VirtualAddress(waggon_model::mesh::ServiceName),
}

pub(crate) trait Timed {
    fn timer(&self) -> Option<(Timestamp, Timer)>;
}

impl Timed for Deployment {
    fn timer(&self) -> Option<(Timestamp, Timer)> {
        Some((self.deadline()?, Timer::Progress(self.id)))
    }
}

impl Timed for Node {
    fn timer(&self) -> Option<(Timestamp, Timer)> {
        let drain = self.drain.as_ref().filter(|drain| drain.phase == DrainPhase::Migrating)?;
        Some((drain.deadline?, Timer::Drain(self.info.id)))
    }
}

impl Timed for Alloc {
    fn timer(&self) -> Option<(Timestamp, Timer)> {
        match self.absence? {
            Absence::Unknown { until } => Some((until, Timer::Absence(self.id))),
            Absence::Lost => None,
        }
    }
}

impl State {
    /// When the next tick has something to do.
    pub fn next_timer(&self) -> Option<Timestamp> {
        self.timers.get_min().map(|(time, _)| *time)
    }
}

impl Txn<'_> {
    /// Firing a timer changes its row so that the timer goes.
    pub(crate) fn fire_timers(&mut self) {
        for _ in 0..TIMERS_PER_TICK {
            let due = self.state.timers.get_min().filter(|(time, _)| *time <= self.now);
            match due.map(|(_, timer)| timer.clone()) {
                Some(Timer::Progress(id)) => self.fail_deployment(id, "due to progress deadline"),
                Some(Timer::Drain(id)) => self.force_drain(id),
                Some(Timer::Absence(id)) => self.end_patience(id),
                Some(Timer::Lock(key)) => self.free_lock(&key),
                Some(Timer::VirtualAddress(service)) => self.forget_virtual_address(&service),
                None => return,
            }
        }
    }
}
