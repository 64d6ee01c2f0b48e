//! Allocations: what clients report about them, and what follows from each change to one.

use std::sync::Arc;

use waggon_model::{Absence, Alloc, AllocId, ClientStatus, NodeId, Report, StopReason, Trigger};

use crate::txn::Txn;
use crate::{ADDRESS_LEVEL, Refusal, SUCCESSION_LEVEL};

impl Txn<'_> {
    /// Changes what the servers want of an allocation, so that its client is told.
    pub(crate) fn assign(&mut self, id: AllocId, edit: impl FnOnce(&mut Alloc)) {
        if let Some(old) = self.state.alloc(id) {
            let mut alloc = Alloc { assign_index: self.index, ..(**old).clone() };
            edit(&mut alloc);
            self.put_alloc(alloc);
        }
    }

    /// The first reason stands.
    pub(crate) fn stop_alloc(&mut self, id: AllocId, reason: StopReason) {
        if self.state.alloc(id).is_some_and(|alloc| alloc.stop.is_none()) {
            self.assign(id, |alloc| {
                alloc.stop = Some(reason);
                // Only its client can end the allocation, so its client must hear of it.
                alloc.held_back = false;
                alloc.absence = alloc.absence.map(|_| Absence::Lost);
            });
        }
    }

    pub(crate) fn stop_alloc_on_request(
        &mut self,
        id: AllocId,
        hurry: bool,
    ) -> Result<(), Refusal> {
        let job = self.state.alloc(id).ok_or(Refusal::NotFound("alloc"))?.job.clone();
        if hurry {
            self.assign(id, |alloc| alloc.no_shutdown_delay = true);
        }
        self.stop_alloc(id, StopReason::Requested);
        let eval = self.draft_eval(&job, Trigger::AllocStop);
        self.open_eval(eval);
        Ok(())
    }

    pub(crate) fn take_report(&mut self, node: NodeId, id: AllocId, mut report: Arc<Report>) {
        // A server of an earlier release would not store it, and all must agree.
        if report.lost_address.is_some() && !self.state.has_reached(ADDRESS_LEVEL) {
            Arc::make_mut(&mut report).lost_address = None;
        }
        let Some(old) = self.state.alloc(id).filter(|alloc| alloc.node == node) else {
            return;
        };
        let is_clients_word = !matches!(report.status, ClientStatus::Lost | ClientStatus::Unknown);
        let has_ended = old.report.as_ref().is_some_and(|last| last.status.has_ended());
        // An end is final, since its resources may have gone to another allocation.
        let revives = has_ended && !report.status.has_ended();
        // A loss is final too: the allocation stays lost while its client stops it.
        let absence =
            old.absence.filter(|absence| *absence == Absence::Lost && !report.status.has_ended());
        let is_news = old.report.as_ref() != Some(&report) || old.absence != absence;
        if is_clients_word && is_news && !revives {
            let old = old.clone();
            let mut new = Alloc { report: Some(report), absence, ..(*old).clone() };
            // One that is back from a disconnected node stands for itself again.
            new.next = new.next.filter(|_| !new.is_live());
            if self.state.has_reached(SUCCESSION_LEVEL) && has_turned(&old, &new) {
                new.status_time = Some(self.now);
            }
            let mut trigger = trigger_of(&old, &new, self.runs_to_completion(&old));
            // Its client stopped the allocation for want of servers, so its work is still to be
            // done.
            let was_stopped = new.report.as_ref().is_some_and(|report| report.was_stopped);
            if was_stopped && new.stop.is_none() && new.status() == ClientStatus::Complete {
                (new.stop, trigger) = (Some(StopReason::NodeLost), Some(Trigger::NodeUpdate));
            }
            let is_back = old.next != new.next;
            self.put_alloc(new);
            if is_back {
                self.reclaim_disk(&old);
            }
            trigger.into_iter().for_each(|trigger| self.reconsider(&old.job, trigger, None));
        }
    }

    pub(crate) fn runs_to_completion(&self, alloc: &Alloc) -> bool {
        self.state.revision(alloc.revision).is_some_and(|job| job.kind.is_batch())
    }

    pub(crate) fn put_alloc(&mut self, alloc: Alloc) {
        let new = Arc::new(Alloc { modify_index: self.index, modify_time: self.now, ..alloc });
        let old = self.put(&new);
        self.relist(old.as_deref(), Some(&new));
        self.touch_job(&new.job);
        self.count_in_summary(old.as_deref(), &new);
        self.count_in_deployment(old.as_deref(), &new);
        if new.disk.is_some() {
            self.touched_disks.insert(new.id);
        }
        if old.as_ref().is_some_and(|old| old.is_holding()) != new.is_holding() {
            self.follow_claims(&new);
        }
        if old.is_some_and(|old| old.is_present()) && !new.is_present() {
            self.emptier_nodes.insert(new.node);
            self.make_way(&new);
        }
    }

    /// Lets go on what has waited for an allocation to exit.
    fn make_way(&mut self, exited: &Alloc) {
        let Some(next) = exited.next else { return };
        let heir = self.state.alloc(next).cloned();
        if heir.as_ref().is_some_and(|heir| heir.held_back) {
            self.assign(next, |heir| heir.held_back = false);
        }
        // The scheduler places no further heir while a replaced allocation is still stopping.
        let stays = |heir: &Arc<Alloc>| {
            heir.is_live()
                && self.state.job(&heir.job).is_some_and(|record| record.is_current(heir))
                && self.state.node(heir.node).is_some_and(|node| node.active_drain().is_none())
        };
        if self.state.has_reached(SUCCESSION_LEVEL)
            && exited.stop.is_some()
            && !heir.as_ref().is_some_and(stays)
        {
            self.reconsider(&exited.job, Trigger::AllocStop, None);
        }
    }

    pub(crate) fn remove_alloc(&mut self, id: AllocId) {
        let old = self.state.discard::<Alloc>(&id);
        self.relist(old.as_deref(), None);
        self.emptier_nodes
            .extend(old.iter().filter(|alloc| alloc.disk.is_some()).map(|alloc| alloc.node));
        self.announce(old, None);
    }

    fn count_in_summary(&mut self, old: Option<&Alloc>, new: &Alloc) {
        let (was, is) = (old.map(Alloc::status), new.status());
        if was != Some(is) {
            self.edit_summary(&new.job, |summary| {
                let group = summary.groups.entry(new.group.clone()).or_default();
                if let Some(count) = was.map(|was| group.count_mut(was)) {
                    *count = count.saturating_sub(1);
                }
                *group.count_mut(is) += 1;
            });
        }
    }
}

/// Whether a report tells of a start, a restart or an end.
fn has_turned(old: &Alloc, new: &Alloc) -> bool {
    let stage =
        |alloc: &Alloc| alloc.report.as_ref().map(|report| (report.status, report.restarts()));
    stage(old) != stage(new)
}

/// Why a report needs the scheduler, if it does.
fn trigger_of(old: &Alloc, new: &Alloc, runs_to_completion: bool) -> Option<Trigger> {
    let (was, is) = (old.status(), new.status());
    let ended_early = is == ClientStatus::Failed || (is.has_ended() && !runs_to_completion);
    if new.stop.is_some() {
        None
    } else if was == ClientStatus::Unknown {
        Some(Trigger::Reconnect)
    } else if was != is && ended_early {
        Some(Trigger::AllocFailure)
    } else if old.has_lost_address() != new.has_lost_address() {
        Some(Trigger::NodeUpdate)
    } else if old.health() == new.health() {
        None
    } else if new.deployment.is_some() {
        Some(Trigger::DeploymentWatcher)
    } else {
        new.migrated.then_some(Trigger::NodeDrain)
    }
}
