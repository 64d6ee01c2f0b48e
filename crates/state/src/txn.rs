//! One command being applied: its index, its time, and the changes that it has made so far.

use std::collections::BTreeSet;
use std::sync::Arc;

use waggon_model::{AllocId, JobKey, NodeId, Timestamp};

use crate::{Applied, Change, Ids, Receipt, Refusal, State};

pub(crate) struct Txn<'a> {
    pub(crate) state: &'a mut State,
    /// What the state's index becomes if anything changes.
    pub(crate) index: u64,
    pub(crate) now: Timestamp,
    pub(crate) ids: Ids,
    pub(crate) changes: Vec<Change>,
    pub(crate) receipt: Receipt,
    /// Jobs whose status may have changed.
    pub(crate) touched_jobs: BTreeSet<JobKey>,
    /// Allocations whose sticky disk may have changed hands.
    pub(crate) touched_disks: BTreeSet<AllocId>,
    /// Nodes whose drain may have advanced.
    pub(crate) emptier_nodes: BTreeSet<NodeId>,
}

impl<'a> Txn<'a> {
    pub(crate) fn begin(state: &'a mut State, now: Timestamp, seed: [u64; 2]) -> Self {
        Self {
            index: state.index() + 1,
            state,
            now,
            ids: Ids::new(seed),
            changes: Vec::new(),
            receipt: Receipt::default(),
            touched_jobs: BTreeSet::new(),
            touched_disks: BTreeSet::new(),
            emptier_nodes: BTreeSet::new(),
        }
    }

    pub(crate) fn finish(mut self, result: Result<(), Refusal>) -> Applied {
        debug_assert!(result.is_ok() || self.changes.is_empty(), "a refused command wrote");
        while let Some(alloc) = self.touched_disks.pop_first() {
            self.settle_disk(alloc);
        }
        while let Some(node) = self.emptier_nodes.pop_first() {
            self.advance_drain(node);
        }
        while let Some(job) = self.touched_jobs.pop_first() {
            self.refresh_job_status(&job);
        }
        if !self.changes.is_empty() {
            let header = &mut self.state.header;
            header.commits += 1;
            if self.changes.iter().any(Change::is_removal) {
                header.removal_index = self.index;
            }
            let tables = self.changes.iter().map(|change| (change.table(), self.index));
            Arc::make_mut(&mut header.table_indexes).extend(tables);
        }
        let receipt = Receipt { index: self.state.index(), ..self.receipt };
        Applied { changes: self.changes, outcome: result.map(|()| receipt) }
    }

    pub(crate) fn touch_job(&mut self, job: &JobKey) {
        if !self.touched_jobs.contains(job) {
            self.touched_jobs.insert(job.clone());
        }
    }
}
