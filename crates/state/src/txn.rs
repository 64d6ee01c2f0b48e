//! One command being applied: its index, its time, and the changes that it has made so far.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use waggon_model::storage::VolumeKey;
use waggon_model::{AllocId, Deployment, DeploymentId, JobKey, NodeId, Timestamp};

use crate::tables::Announced;
use crate::{Change, Delta, Ids, Receipt, Refusal, State};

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
    /// CSI volumes that may move on: on one node, or wherever a user waits.
    pub(crate) touched_volumes: BTreeSet<(VolumeKey, Option<NodeId>)>,
    /// Nodes whose drain may have advanced.
    pub(crate) emptier_nodes: BTreeSet<NodeId>,
    /// Within [`Txn::for_many`], the deployments whose new counts are not yet stored.
    pub(crate) recounted: Option<BTreeMap<DeploymentId, Deployment>>,
}

/// A refusal whose writes have been undone. Only [`Txn::atomically`] can make one.
pub(crate) struct RolledBack(Refusal);

impl RolledBack {
    pub(crate) fn into_refusal(self) -> Refusal {
        self.0
    }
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
            touched_volumes: BTreeSet::new(),
            emptier_nodes: BTreeSet::new(),
            recounted: None,
        }
    }

    /// Runs a whole command that may be refused, and undoes all that it wrote if it is.
    ///
    /// The copy of the state shares its rows, but makes each write copy one path of its table. So the
    /// commands that cannot be refused, which plans and reports are among, do without it.
    pub(crate) fn atomically(
        &mut self,
        command: impl FnOnce(&mut Self) -> Result<(), Refusal>,
    ) -> Result<(), RolledBack> {
        let before = self.state.clone();
        command(self).map_err(|refusal| self.roll_back(before, refusal))
    }

    fn roll_back(&mut self, before: State, refusal: Refusal) -> RolledBack {
        // Every field is named, so that a new one must say how it is undone.
        let Self {
            state,
            changes,
            receipt,
            touched_jobs,
            touched_disks,
            touched_volumes,
            emptier_nodes,
            recounted,
            index: _,
            now: _,
            ids: _,
        } = self;
        **state = before;
        *receipt = Receipt::default();
        changes.clear();
        touched_jobs.clear();
        touched_disks.clear();
        touched_volumes.clear();
        emptier_nodes.clear();
        *recounted = None;
        RolledBack(refusal)
    }

    /// Adds or replaces a row, announces that, and returns the old row.
    pub(crate) fn put<R: Announced>(&mut self, new: &Arc<R>) -> Option<Arc<R>> {
        let old = self.state.store(new);
        self.announce(old.clone(), Some(new.clone()));
        old
    }

    /// Removes a row, announces that, and returns the row.
    pub(crate) fn remove<R: Announced>(&mut self, key: &R::Key) -> Option<Arc<R>> {
        let old = self.state.discard::<R>(key);
        self.announce(old.clone(), None);
        old
    }

    /// Tells the state's readers of a row that has been stored or discarded.
    pub(crate) fn announce<R: Announced>(&mut self, old: Option<Arc<R>>, new: Option<Arc<R>>) {
        let delta = match new {
            Some(new) => Some(Delta::stored(old, new)),
            None => old.map(Delta::Removed),
        };
        self.changes.extend(delta.map(R::change));
    }

    pub(crate) fn touch_job(&mut self, job: &JobKey) {
        if !self.touched_jobs.contains(job) {
            self.touched_jobs.insert(job.clone());
        }
    }
}
