//! Tells each connected client what it should run: all of it at first, and then what changes.
//!
//! A mailbox holds only the ids of what has changed. So a slow client costs bounded memory, and
//! gets its news in batches. So does every client while very many have news at once.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::Stream;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};
use waggon_model::job::Job;
use waggon_model::{Alloc, AllocId, NodeId, NodeStatus, RevisionId};
use waggon_protocol::Packed;
use waggon_protocol::node_link::{Assignment, Stamp};
use waggon_state::{Change, Delta, State};

use crate::store::{Store, Update};

/// The time between messages, over all nodes. A message costs far more than one more allocation in
/// it. A node waits for one turn at most, which is a second when 5,000 nodes all have news.
const SPACING: Duration = Duration::from_micros(200);
/// A node that had a message this recently is likely to have more news soon, which one message can carry.
const RECENT: Duration = Duration::from_secs(1);
/// So further messages to such nodes are spaced wider, but for no longer than `RECENT`.
const REPEAT_SPACING: Duration = Duration::from_millis(1);
/// Messages that go at once after a quiet time.
const BURST: u32 = 256;
/// A message with more bytes of jobs than this also takes a turn for those. Each is copied for its node,
/// so a large job on every node at once would fill the memory and the threads that carry heartbeats.
const LIGHT_BYTES: usize = 64 << 10;
/// This sends such jobs at 100 MB a second.
const PER_BYTE: Duration = Duration::from_nanos(10);
/// A message that changes more allocations than this takes such a turn too. A large job changes many on
/// every node at once, and encoding those would keep the threads that carry heartbeats busy.
const LIGHT_ALLOCS: usize = 8;
/// This is a few times what sending one allocation costs.
const PER_ALLOC: Duration = Duration::from_micros(15);
/// Revisions whose encoding is kept for the next node that needs it.
const PACKED_JOBS: usize = 256;
/// They weigh no more than this, since one may be all that keeps a purged job in memory.
const PACKED_BYTES: usize = 32 << 20;

#[derive(Default)]
pub(crate) struct Mailboxes {
    by_node: Mutex<BTreeMap<NodeId, Vec<Weak<Mailbox>>>>,
    pace: Mutex<SendPacer>,
    heavy_pace: Mutex<SendPacer>,
    repeat_pace: Mutex<SendPacer>,
    packed: Mutex<PackedJobs>,
}

#[derive(Default)]
struct PackedJobs {
    /// Each has its weight.
    by_revision: BTreeMap<RevisionId, (Arc<Packed<Job>>, usize)>,
    weight: usize,
}

/// When the turns given so far would be over if none had gone early.
#[derive(Default)]
struct SendPacer(Option<Instant>);

impl SendPacer {
    /// Returns the time of the next turn, or `None` if it is now.
    fn take_turn(&mut self, now: Instant, length: Duration) -> Option<Instant> {
        let end = self.end_after(now, length);
        self.0 = Some(end);
        (end > now + SPACING * BURST).then(|| end - SPACING * BURST)
    }

    /// As `take_turn`, for a node whose last message was at `last`. If no turn is free until that is no
    /// longer recent, it takes none.
    fn take_repeat_turn(&mut self, now: Instant, last: Instant) -> Option<Instant> {
        let (end, burst) = (self.end_after(now, REPEAT_SPACING), REPEAT_SPACING * BURST);
        let wait = end.saturating_duration_since(now + burst);
        let longest = (last + RECENT).saturating_duration_since(now);
        if wait < longest {
            self.0 = Some(end);
        }
        Some(now + wait.min(longest)).filter(|turn| *turn > now)
    }

    fn end_after(&self, now: Instant, length: Duration) -> Instant {
        self.0.map_or(now, |end| end.max(now)) + length
    }
}

#[derive(Default)]
struct Mailbox {
    news: Mutex<News>,
    arrived: Notify,
}

#[derive(Default)]
struct News {
    allocs: BTreeSet<AllocId>,
    /// The client has to register again.
    is_over: bool,
}

impl News {
    fn is_empty(&self) -> bool {
        self.allocs.is_empty() && !self.is_over
    }
}

impl Mailboxes {
    pub(crate) fn deliver(&self, update: &Update) {
        let mut all = self.by_node.lock();
        if update.commits.is_none() {
            std::mem::take(&mut *all)
                .values()
                .for_each(|boxes| post(boxes, |news| news.is_over = true));
        }
        for change in update.changes() {
            match change {
                Change::Alloc(Delta::Changed { old, new })
                    if old.assign_index == new.assign_index => {}
                Change::Alloc(delta) => {
                    let alloc = delta.row();
                    post(all.get(&alloc.node).map_or(&[], Vec::as_slice), |news| {
                        news.allocs.insert(alloc.id);
                    });
                }
                Change::Node(delta)
                    if delta.after().is_none_or(|node| node.status != NodeStatus::Ready) =>
                {
                    let boxes = all.remove(&delta.row().info.id).unwrap_or_default();
                    post(&boxes, |news| news.is_over = true);
                }
                _ => {}
            }
        }
    }
}

impl PackedJobs {
    fn pack(&mut self, state: &State, revision: RevisionId) -> Option<Arc<Packed<Job>>> {
        let job = state.revision(revision)?;
        // After a restore, a revision's id may name another job.
        if let Some((known, _)) =
            self.by_revision.get(&revision).filter(|(known, _)| known.is_of(job))
        {
            return Some(known.clone());
        }
        let (new, weight) = (Arc::new(Packed::new(job.clone())), state.revision_weight(revision));
        while (self.by_revision.len() >= PACKED_JOBS || self.weight + weight > PACKED_BYTES)
            && let Some((_, (_, oldest))) = self.by_revision.pop_first()
        {
            self.weight -= oldest;
        }
        let replaced = self.by_revision.insert(revision, (new.clone(), weight));
        self.weight = self.weight + weight - replaced.map_or(0, |(_, weight)| weight);
        Some(new)
    }
}

fn post(boxes: &[Weak<Mailbox>], write: impl Fn(&mut News)) {
    for mailbox in boxes.iter().filter_map(Weak::upgrade) {
        write(&mut mailbox.news.lock());
        mailbox.arrived.notify_one();
    }
}

/// Ends when the node goes down or the state is replaced.
pub(crate) fn assignments(store: Arc<Store>, node: NodeId) -> impl Stream<Item = Assignment> {
    let mailbox = Arc::new(Mailbox::default());
    let mut all = store.mailboxes.by_node.lock();
    let boxes = all.entry(node).or_default();
    boxes.retain(|earlier| earlier.strong_count() > 0);
    boxes.push(Arc::downgrade(&mailbox));
    drop(all);
    futures::stream::unfold((store, mailbox, None), move |(store, mailbox, last)| async move {
        let assignment = match last {
            None => whole(&store, node),
            Some(last) => next_changes(&store, &mailbox, last).await,
        };
        Some((assignment?, (store, mailbox, Some(Instant::now()))))
    })
}

/// Returns when this message may be sent. Only other heavy ones go before it.
pub(crate) async fn wait_for_room(store: &Store, assignment: &Assignment) {
    let weight_in =
        |state: &State| assignment.jobs.keys().map(|id| state.revision_weight(*id)).sum();
    // A node that connects can do nothing until it has its first message.
    let changed = if assignment.whole { 0 } else { assignment.allocs.len() };
    let length = heavy_turn(weight_in(&store.current()), changed);
    let take_turn = |length| store.mailboxes.heavy_pace.lock().take_turn(Instant::now(), length);
    if let Some(turn) = length.and_then(take_turn) {
        sleep_until(turn).await;
    }
}

/// Gives the length of a message's turn among the heavy ones, or `None` if it is light.
fn heavy_turn(job_bytes: usize, allocs: usize) -> Option<Duration> {
    let times = |count| u32::try_from(count).unwrap_or(u32::MAX);
    let is_heavy = job_bytes > LIGHT_BYTES || allocs > LIGHT_ALLOCS;
    is_heavy.then(|| PER_BYTE * times(job_bytes) + PER_ALLOC * times(allocs))
}

fn whole(store: &Store, node: NodeId) -> Option<Assignment> {
    let state = store.current();
    state.node(node).filter(|node| node.status == NodeStatus::Ready)?;
    Some(Assignment { whole: true, ..assignment(store, &state, state.allocs_on(node))? })
}

/// `last` is the time of the node's last message.
async fn next_changes(store: &Store, mailbox: &Mailbox, last: Instant) -> Option<Assignment> {
    while mailbox.news.lock().is_empty() {
        mailbox.arrived.notified().await;
    }
    let turn = store.mailboxes.repeat_pace.lock().take_repeat_turn(Instant::now(), last);
    if let Some(turn) = turn {
        sleep_until(turn).await;
    }
    let turn = store.mailboxes.pace.lock().take_turn(Instant::now(), SPACING);
    if let Some(turn) = turn {
        sleep_until(turn).await;
    }
    let news = std::mem::take(&mut *mailbox.news.lock());
    if news.is_over {
        return None;
    }
    let (state, mut removed) = (store.current(), Vec::new());
    let present = news.allocs.iter().filter_map(|id| {
        let alloc = state.alloc(*id);
        removed.extend(alloc.is_none().then_some(*id));
        alloc
    });
    let assignment = assignment(store, &state, present)?;
    Some(Assignment { removed, ..assignment })
}

fn assignment<'a>(
    store: &Store,
    state: &State,
    allocs: impl Iterator<Item = &'a Arc<Alloc>>,
) -> Option<Assignment> {
    let allocs: Vec<_> = allocs.filter(|alloc| !alloc.held_back).cloned().collect();
    let jobs = allocs.iter().filter_map(|alloc| {
        Some((alloc.revision, store.mailboxes.packed.lock().pack(state, alloc.revision)?))
    });
    Some(Assignment {
        stamp: stamp(state)?,
        whole: false,
        jobs: jobs.collect(),
        allocs,
        removed: Vec::new(),
    })
}

pub(crate) fn stamp(state: &State) -> Option<Stamp> {
    state.identity().map(|identity| Stamp {
        cluster: identity.cluster,
        epoch: identity.epoch,
        index: state.index(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_goes_at_once_and_the_rest_is_spaced_until_it_is_quiet_again() {
        let (mut pace, start) = (SendPacer::default(), Instant::now());
        assert!((0..BURST).all(|_| pace.take_turn(start, SPACING).is_none()));
        assert_eq!(pace.take_turn(start, SPACING), Some(start + SPACING));
        assert_eq!(pace.take_turn(start, SPACING), Some(start + SPACING * 2));
        assert_eq!(pace.take_turn(start + SPACING * 3, SPACING), None);
    }

    #[test]
    fn of_many_messages_with_many_allocations_few_go_at_once_and_a_small_one_is_not_behind_them() {
        let (mut pace, now) = (SendPacer::default(), Instant::now());
        let turns = (0..1000).map(|_| pace.take_turn(now, heavy_turn(0, 100).unwrap()));
        assert_eq!(turns.filter(Option::is_none).count(), 34);
        assert_eq!(heavy_turn(LIGHT_BYTES, LIGHT_ALLOCS), None);
    }

    #[test]
    fn in_a_storm_a_node_that_just_had_a_message_waits_a_bounded_time_and_a_quiet_one_does_not() {
        let (mut pace, quiet_since) = (SendPacer::default(), Instant::now());
        let now = quiet_since + RECENT;
        assert!((0..BURST).all(|_| pace.take_repeat_turn(now, now).is_none()));
        assert_eq!(pace.take_repeat_turn(now, now), Some(now + REPEAT_SPACING));
        let latest = (0..10_000).map(|_| pace.take_repeat_turn(now, now)).max();
        assert_eq!(latest, Some(Some(now + RECENT)));
        assert_eq!(pace.take_repeat_turn(now, quiet_since), None);
        // Those that found no turn have left no debt.
        assert_eq!(pace.take_repeat_turn(now + RECENT, now + RECENT), None);
    }
}
