//! Jobs that wait for room: by kind, and within a kind in lines of jobs of one size.
//!
//! When room appears, each kind asks once whether it is of use. The heads of the lines that it
//! would hold are then tried in turn, until it is used up. The next in a line is tried only if its
//! head got somewhere. So freeing one slot costs a plan or two, however many jobs wait.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use waggon_model::{Capacity, Eval, JobId, JobKey, Namespace, NodeId};
use waggon_state::State;

use crate::budget::{Budget, Effort, SLICE_EFFORT};
use crate::fleet::Fleet;
use crate::needs::{BOUNDLESS, Example, Key, Needs, SHORTCUT};

/// A job's position among those that wait. Higher priority goes first, then the earlier submission.
type Place = (Reverse<u32>, u64, JobKey);

/// Where a job waits.
#[derive(Clone, PartialEq)]
struct Position {
    kind: Key,
    line: Key,
    place: Place,
}

#[derive(Default)]
struct Line {
    least: Capacity,
    jobs: BTreeSet<Place>,
}

/// Jobs that the same nodes suit.
struct Kind {
    example: Option<Example>,
    lines: BTreeMap<Key, Line>,
    /// The first of each line, with the line's `least`.
    heads: BTreeMap<Place, Capacity>,
    /// No more than any line's `least`.
    floor: Capacity,
}

impl Kind {
    fn edit_line(&mut self, key: &Key, edit: impl FnOnce(&mut Line)) {
        let line = self.lines.entry(key.clone()).or_default();
        line.jobs.first().and_then(|head| self.heads.remove(head));
        edit(line);
        self.floor = self.floor.zip(line.least, u64::min);
        match line.jobs.first() {
            Some(head) => drop(self.heads.insert(head.clone(), line.least)),
            None => drop(self.lines.remove(key)),
        }
    }

    fn first_that_fits(&mut self, start: &Place, room: Capacity) -> Option<Place> {
        if !self.floor.fits(room) {
            return None;
        }
        let found = self.heads.range(start..).find(|(_, line)| line.fits(room));
        if found.is_none() {
            // The smallest lines may have gone. This spares the next search.
            self.floor = self.heads.values().fold(BOUNDLESS, |a, b| a.zip(*b, u64::min));
        }
        found.map(|(place, _)| place.clone())
    }
}

/// One pass over the heads of the lines, for room that has appeared.
#[derive(Default)]
struct Sweep {
    /// Where the room is.
    nodes: BTreeSet<NodeId>,
    /// If so, the jobs under a quota may use any node.
    is_quota_freed: bool,
    /// Where each kind is to go on. It is `None` until the pass has begun.
    turns: Option<BTreeSet<(Place, Key)>>,
    /// No less than the jobs of a kind can have.
    rooms: BTreeMap<Key, Capacity>,
    /// Whether work was placed since `rooms` were measured.
    is_stale: bool,
}

impl Sweep {
    fn measure(
        &self,
        state: &State,
        fleet: &Fleet,
        kind: &Kind,
        effort: &mut Effort,
    ) -> Option<Capacity> {
        let Some(example) = &kind.example else { return Some(BOUNDLESS) };
        let ((.., member), _) = kind.heads.first_key_value()?;
        let quota = Some(example.quota_left(state, fleet, member));
        let quota = quota.filter(|left| kind.floor.fits(*left))?;
        let (room, spent) = Budget::run(SHORTCUT, |budget| {
            if example.has_quota && self.is_quota_freed {
                example.room_on(budget, state, fleet.hosts(), kind.floor)
            } else {
                let hosts = self.nodes.iter().filter_map(|id| fleet.host(*id));
                example.room_on(budget, state, hosts, kind.floor)
            }
        });
        *effort += spent;
        room.unwrap_or(Some(BOUNDLESS)).map(|room| room.zip(quota, u64::min))
    }
}

#[derive(Default)]
pub(crate) struct Waiting {
    kinds: BTreeMap<Key, Kind>,
    positions: BTreeMap<JobKey, Position>,
    /// These jobs are to be tried once, whatever the room.
    due: BTreeSet<Place>,
    /// The jobs with a `volume` block.
    volume_users: BTreeSet<JobKey>,
    sweep: Option<Sweep>,
}

impl Waiting {
    /// If the job thereby leaves another line, returns the job that then heads that one.
    pub(crate) fn add(&mut self, state: &State, blocked: &Eval) -> Option<JobKey> {
        let earlier = self.positions.get(&blocked.job).cloned();
        let next_in_line = self.remove(&blocked.job);
        let Some((record, job)) = state.current_job(&blocked.job) else { return next_in_line };
        let Needs { kind: key, line, least, example } = Needs::of(state, blocked, job);
        let place = (Reverse(job.priority), record.current.index, blocked.job.clone());
        let key = self.kinds.get_key_value(&key).map_or(key, |(shared, _)| shared.clone());
        let kind = self.kinds.entry(key.clone()).or_insert_with(|| Kind {
            example,
            lines: BTreeMap::new(),
            heads: BTreeMap::new(),
            floor: least,
        });
        kind.edit_line(&line, |line| {
            line.least = least;
            line.jobs.insert(place.clone());
        });
        let position = Position { kind: key, line, place };
        let has_moved = earlier.as_ref() != Some(&position);
        self.positions.insert(blocked.job.clone(), position);
        if job.groups.iter().any(|group| !group.volumes.is_empty()) {
            self.volume_users.insert(blocked.job.clone());
        }
        next_in_line.filter(|_| has_moved)
    }

    /// Returns the job that then heads its line.
    pub(crate) fn remove(&mut self, job: &JobKey) -> Option<JobKey> {
        let position = self.positions.remove(job)?;
        self.volume_users.remove(job);
        let kind = self.kinds.get_mut(&position.kind)?;
        kind.edit_line(&position.line, |line| _ = line.jobs.remove(&position.place));
        if kind.lines.is_empty() {
            self.kinds.remove(&position.kind);
            return None;
        }
        kind.lines.get(&position.line)?.jobs.first().map(|(.., job)| job.clone())
    }

    /// Starts a pass from the first head. Returns false if there is no room to offer.
    pub(crate) fn wake_for(
        &mut self,
        fleet: &Fleet,
        mut roomier: BTreeSet<NodeId>,
        is_quota_freed: bool,
    ) -> bool {
        roomier.retain(|node| fleet.host(*node).is_some());
        let has_room = is_quota_freed || !roomier.is_empty();
        if has_room && !self.kinds.is_empty() {
            let sweep = self.sweep.get_or_insert_default();
            sweep.nodes.extend(roomier);
            sweep.is_quota_freed |= is_quota_freed;
            sweep.turns = None;
            sweep.rooms.clear();
        }
        has_room
    }

    pub(crate) fn wake(&mut self, job: &JobKey) {
        self.due.extend(self.positions.get(job).map(|position| position.place.clone()));
    }

    pub(crate) fn wake_volume_users(&mut self, namespace: &Namespace) {
        let users = self.volume_users.range(JobKey::new(namespace.clone(), JobId::default())..);
        let users = users.take_while(|job| job.namespace == *namespace);
        self.due.extend(users.map(|job| self.positions[job].place.clone()));
    }

    pub(crate) fn wake_all(&mut self) {
        self.due.extend(self.kinds.values().flat_map(|kind| kind.heads.keys()).cloned());
    }

    pub(crate) fn is_awake(&self) -> bool {
        self.sweep.is_some() || !self.due.is_empty()
    }

    /// The next head that might be placed. The search adds to `effort`, and pauses once that is high.
    pub(crate) fn next_hopeful(
        &mut self,
        state: &State,
        fleet: &Fleet,
        effort: &mut Effort,
    ) -> Option<JobKey> {
        self.next_swept(state, fleet, effort).or_else(|| self.due.pop_first()).map(|(.., job)| job)
    }

    /// Returns the pass's next job, or `None` if the pass is over or a job that is due goes first.
    fn next_swept(&mut self, state: &State, fleet: &Fleet, effort: &mut Effort) -> Option<Place> {
        let mut sweep = self.sweep.take()?;
        let mut turns = sweep.turns.take().unwrap_or_else(|| {
            let first = |(key, kind): (&Key, &Kind)| {
                Some((kind.heads.first_key_value()?.0.clone(), key.clone()))
            };
            self.kinds.iter().filter_map(first).collect()
        });
        let found = loop {
            let (first, _) = turns.first()?;
            if self.due.first().is_some_and(|due| due < first) || *effort > SLICE_EFFORT {
                break None;
            }
            let (place, key) = turns.pop_first()?;
            let Some(kind) = self.kinds.get_mut(&key) else { continue };
            let known = sweep.rooms.get(&key).copied();
            let Some(room) = known.or_else(|| sweep.measure(state, fleet, kind, effort)) else {
                continue;
            };
            sweep.rooms.insert(key.clone(), room);
            match kind.first_that_fits(&place, room) {
                Some(head) if head == place => {
                    let next = kind.heads.range((Bound::Excluded(&place), Bound::Unbounded)).next();
                    turns.extend(next.map(|(next, _)| (next.clone(), key)));
                    break Some(place);
                }
                later => turns.extend(later.map(|head| (head, key))),
            }
        };
        self.sweep = Some(Sweep { turns: Some(turns), ..sweep });
        found.inspect(|place| _ = self.due.remove(place))
    }

    pub(crate) fn note_placement(&mut self) {
        self.sweep.iter_mut().for_each(|sweep| sweep.is_stale = true);
    }

    /// The room is measured again only when a job has not fitted, since that visits many nodes.
    pub(crate) fn note_misfit(&mut self) {
        if let Some(sweep) = self.sweep.as_mut().filter(|sweep| sweep.is_stale) {
            sweep.rooms.clear();
            sweep.is_stale = false;
        }
    }
}
