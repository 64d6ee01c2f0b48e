//! The newest changes, kept once for all readers of the event stream.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use waggon_model::job::Job;
use waggon_model::weight::weight_of;
use waggon_protocol::Error;
use waggon_state::{Change, Delta, State};

use super::{Commit, Update};

/// Small commits beyond `event_buffer_size` are kept up to this many changes, so that a burst does
/// not cut off readers that keep up.
const SPARE_CHANGES: usize = 4096;
/// Whatever their number, the commits weigh no more than this, unless the newest does alone. It
/// holds the placing of 50,000 allocations, or 60 updates of a job of a megabyte.
const MOST_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(crate) struct History(Mutex<Buffer>);

#[derive(Default)]
struct Buffer {
    commits: VecDeque<Arc<Entry>>,
    changes: usize,
    weight: usize,
    /// The index of the last commit that is not kept.
    horizon: u64,
}

/// One commit in the history.
pub(crate) struct Entry {
    pub(crate) commit: Arc<Commit>,
    /// The body of each job that changed, in order. The state may let go of it sooner.
    pub(crate) jobs: Vec<Option<Arc<Job>>>,
    /// Roughly how many bytes it keeps alive.
    pub(crate) weight: usize,
}

impl Entry {
    fn of(commit: &Arc<Commit>, [before, after]: [&State; 2]) -> Self {
        let mut weight = commit.changes.iter().map(weight_of_change).sum();
        let jobs = commit.changes.iter().filter_map(|change| {
            let Change::Job(delta) = change else { return None };
            let id = delta.row().current.revision;
            weight += after.revision_weight(id).max(before.revision_weight(id));
            Some(after.revision(id).or_else(|| before.revision(id)).cloned())
        });
        Self { commit: commit.clone(), jobs: jobs.collect(), weight }
    }
}

/// A row as it was is left out: the change that wrote it has counted it.
fn weight_of_change(change: &Change) -> usize {
    match change {
        Change::Job(Delta::Removed(record)) => weight_of(record),
        Change::Job(delta) => {
            weight_of(&delta.row().current) + weight_of(&delta.row().scaling_events)
        }
        Change::Alloc(delta) => weight_of(delta.row()),
        Change::Eval(delta) => weight_of(delta.row()),
        Change::Deployment(delta) => weight_of(delta.row()),
        Change::Node(delta) => weight_of(delta.row()),
        Change::Service(delta) => weight_of(delta.row()),
        Change::Variable(delta) => weight_of(delta.row()),
        Change::Access(delta) => weight_of(delta.row()),
        Change::Pool(delta) => weight_of(delta.row()),
        Change::Intention(delta) => weight_of(delta.row()),
        Change::CsiVolume(delta) => weight_of(delta.row()),
        Change::HostVolume(delta) => weight_of(delta.row()),
        Change::Attachment(delta) => weight_of(delta.row()),
        Change::VolumeUser(delta) => weight_of(delta.row()),
        Change::StickyClaim(delta) => weight_of(delta.row()),
        Change::Claims(_) => size_of::<Change>(),
        Change::RootKey(_) | Change::JoinToken(_) | Change::Enrolment(_) | Change::Server(_) => {
            size_of::<Change>()
        }
        Change::Summary(_) | Change::AgentService(_) | Change::Settings => size_of::<Change>(),
    }
}

impl Buffer {
    fn is_overfull(&self, least_commits: usize) -> bool {
        (self.commits.len() > least_commits && self.changes > SPARE_CHANGES)
            || (self.commits.len() > 1 && self.weight > MOST_BYTES)
    }
}

impl History {
    /// `before` is the state that the update replaces.
    pub(crate) fn add(&self, before: &State, update: &Update, least_commits: usize) {
        let Some(commits) = &update.commits else {
            *self.0.lock() = Buffer { horizon: update.state.index(), ..Buffer::default() };
            return;
        };
        let entries = commits.iter().map(|commit| Entry::of(commit, [before, &update.state]));
        let entries = Vec::from_iter(entries);
        let mut buffer = self.0.lock();
        for entry in entries {
            buffer.changes += entry.commit.changes.len();
            buffer.weight += entry.weight;
            buffer.commits.push_back(Arc::new(entry));
        }
        while buffer.is_overfull(least_commits) {
            let Some(oldest) = buffer.commits.pop_front() else { break };
            buffer.changes -= oldest.commit.changes.len();
            buffer.weight -= oldest.weight;
            buffer.horizon = oldest.commit.index;
        }
    }

    /// The first commit at or after `index`, if there is one yet.
    pub(crate) fn first_from(&self, index: u64) -> Result<Option<Arc<Entry>>, Error> {
        let buffer = self.0.lock();
        // Index 1 is the empty state, which no commit leads to.
        if index <= buffer.horizon && buffer.horizon > 1 {
            return Err(Error::invalid(format!(
                "the events from index {index} are gone; the oldest that this server has is at {}",
                buffer.horizon + 1
            )));
        }
        Ok(buffer
            .commits
            .get(buffer.commits.partition_point(|entry| entry.commit.index < index))
            .cloned())
    }
}

#[cfg(test)]
mod tests {
    use waggon_model::NodePool;

    use super::*;

    #[test]
    fn heavy_commits_are_dropped_before_their_number_is_reached() {
        let (history, state) = (History::default(), Arc::new(State::default()));
        let add = |index, bytes| {
            let pool = NodePool { description: "x".repeat(bytes), ..NodePool::default() };
            let commit = Commit { index, changes: vec![Change::Pool(Delta::Added(pool.into()))] };
            let update = Update { state: state.clone(), commits: Some(vec![commit.into()]) };
            history.add(&state, &update, 100);
        };
        (2..12).for_each(|index| add(index, MOST_BYTES / 4));
        assert!(history.first_from(8).is_err() && history.first_from(9).is_ok());
        add(12, MOST_BYTES + 1);
        assert!(history.first_from(11).is_err() && history.first_from(12).unwrap().is_some());
    }
}
