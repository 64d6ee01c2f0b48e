//! The phases of a drain. The scheduler moves the allocations; this notices when they, their
//! migrating disks and their volumes are gone.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use waggon_model::job::JobType;
use waggon_model::storage::Attachment;
use waggon_model::{Alloc, Drain, DrainPhase, Duration, Eligibility, Node, NodeId, Trigger};

use crate::Refusal;
use crate::txn::Txn;

/// An operator's order about a node's drain.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DrainOrder {
    /// Starts a drain or changes the one in progress. A deadline of zero stops everything now.
    Start {
        deadline: Option<Duration>,
        ignore_system_jobs: bool,
        meta: BTreeMap<String, String>,
    },
    Cancel {
        mark_eligible: bool,
        meta: BTreeMap<String, String>,
    },
}

/// Names the allocations, as in `shop.db[0] and 2 more`, or returns `None` if there are none.
fn names_of<'a>(mut allocs: impl Iterator<Item = &'a Alloc>) -> Option<String> {
    let first = allocs.next()?.name();
    Some(match allocs.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    })
}

impl Txn<'_> {
    pub(crate) fn order_drain(&mut self, id: NodeId, order: DrainOrder) -> Result<(), Refusal> {
        let mut node = (**self.state.node(id).ok_or(Refusal::NotFound("node"))?).clone();
        let active = node.active_drain().cloned();
        match order {
            DrainOrder::Start { deadline, ignore_system_jobs, meta } => {
                let deadline = deadline.map(|deadline| self.now + deadline.to_std());
                let is_due = deadline.is_some_and(|deadline| deadline <= self.now);
                let phase = if is_due { DrainPhase::Forced } else { DrainPhase::Migrating };
                let (started, updated) = (active.map_or(self.now, |drain| drain.started), self.now);
                node.drain =
                    Some(Drain { phase, deadline, ignore_system_jobs, meta, started, updated });
                node.eligibility = Eligibility::Ineligible;
                self.add_event(&mut node, "Drain", "Node drain strategy set");
                self.put_node(node);
                self.reconsider_work_on(id, Trigger::NodeDrain);
                self.emptier_nodes.insert(id);
            }
            DrainOrder::Cancel { mark_eligible, meta } => {
                if let Some(mut drain) = active {
                    (drain.phase, drain.updated) = (DrainPhase::Cancelled, self.now);
                    drain.meta.extend(meta);
                    node.drain = Some(drain);
                    self.add_event(&mut node, "Drain", "Node drain disabled");
                }
                if mark_eligible {
                    node.eligibility = Eligibility::Eligible;
                    self.reconsider_system_jobs(id);
                }
                self.put_node(node);
            }
        }
        Ok(())
    }

    pub(crate) fn force_drain(&mut self, id: NodeId) {
        self.enter_phase(id, DrainPhase::Forced);
        self.revisit_drain(id);
    }

    /// Looks again at a drain that waits only for disks, when it may have less reason to.
    pub(crate) fn revisit_drain(&mut self, id: NodeId) {
        if self.state.node(id).is_some_and(|node| self.state.migrating_disks(node).next().is_some())
        {
            self.emptier_nodes.insert(id);
        }
    }

    pub(crate) fn advance_drain(&mut self, id: NodeId) {
        let Some(node) = self.state.node(id) else { return };
        let Some(drain) = node.active_drain() else { return };
        let is_system = |alloc: &Alloc| {
            self.state.revision(alloc.revision).is_some_and(|job| job.kind == JobType::System)
        };
        let left = || self.state.allocs_on(id).filter(|alloc| alloc.is_present());
        if !left().all(|alloc| is_system(alloc) || self.state.is_needed_plugin(alloc)) {
            return;
        }
        let disks = names_of(self.state.disks_awaited_by_drain(node));
        let disks = disks.map(|names| format!("Waiting for the disk of {names} to migrate"));
        let leaving = || {
            let is_left = |it: &&Arc<Attachment>| self.state.users_of(it).all(|it| it.has_ended);
            let volume = self.state.attachments_on(id).find(is_left);
            let volume = &volume.filter(|_| self.state.is_ready(id))?.volume;
            Some(format!("Waiting for volume {volume} to be detached"))
        };
        if let Some(message) = disks.or_else(leaving) {
            if node.events.last().is_none_or(|last| last.message != message) {
                let mut node = (**node).clone();
                self.add_event(&mut node, "Drain", &message);
                self.put_node(node);
            }
            return;
        }
        if left().count() == 0 || drain.ignore_system_jobs {
            self.enter_phase(id, DrainPhase::Complete);
        } else if drain.phase != DrainPhase::SystemJobs {
            self.enter_phase(id, DrainPhase::SystemJobs);
        }
    }

    fn enter_phase(&mut self, id: NodeId, phase: DrainPhase) {
        let Some(node) = self.state.node(id) else { return };
        let drain = node.drain.clone().map(|drain| Drain { phase, updated: self.now, ..drain });
        let mut node = Node { drain, ..(**node).clone() };
        if phase == DrainPhase::Complete {
            if let Some(names) = names_of(self.state.migrating_disks(&node)) {
                let message = format!("The disk of {names} had no replacement to go to, and stays");
                self.add_event(&mut node, "Drain", &message);
            }
            self.add_event(&mut node, "Drain", "Node drain complete");
        } else {
            self.reconsider_work_on(id, Trigger::NodeDrain);
        }
        self.put_node(node);
    }
}
