//! Tells each connected client what it should run: all of it at first, and then what changes.
//!
//! A mailbox holds only the ids of what has changed. So a slow client costs bounded memory, and
//! gets its news in batches.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use futures::Stream;
use parking_lot::Mutex;
use tokio::sync::Notify;
use waggon_model::{Alloc, AllocId, NodeId, NodeStatus};
use waggon_protocol::node_link::{Assignment, Stamp};
use waggon_state::{Change, Delta, State};

use crate::store::{Store, Update};

#[derive(Default)]
pub(crate) struct Mailboxes(Mutex<BTreeMap<NodeId, Vec<Weak<Mailbox>>>>);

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

impl Mailboxes {
    pub(crate) fn deliver(&self, update: &Update) {
        let mut all = self.0.lock();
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
                    if delta.after().is_none_or(|it| it.status != NodeStatus::Ready) =>
                {
                    let boxes = all.remove(&delta.row().info.id).unwrap_or_default();
                    post(&boxes, |news| news.is_over = true);
                }
                _ => {}
            }
        }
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
    let mut all = store.mailboxes.0.lock();
    let boxes = all.entry(node).or_default();
    boxes.retain(|earlier| earlier.strong_count() > 0);
    boxes.push(Arc::downgrade(&mailbox));
    drop(all);
    futures::stream::unfold((store, mailbox, true), move |(store, mailbox, is_first)| async move {
        let assignment = match is_first {
            true => whole(&store.current(), node),
            false => next_changes(&store, &mailbox).await,
        };
        Some((assignment?, (store, mailbox, false)))
    })
}

fn whole(state: &State, node: NodeId) -> Option<Assignment> {
    state.node(node).filter(|node| node.status == NodeStatus::Ready)?;
    Some(Assignment { whole: true, ..assignment(state, state.allocs_on(node))? })
}

async fn next_changes(store: &Store, mailbox: &Mailbox) -> Option<Assignment> {
    loop {
        let news = std::mem::take(&mut *mailbox.news.lock());
        if news.is_over {
            return None;
        }
        if !news.allocs.is_empty() {
            let state = store.current();
            let present = news.allocs.iter().filter_map(|id| state.alloc(*id));
            let removed =
                news.allocs.iter().copied().filter(|id| state.alloc(*id).is_none()).collect();
            return Some(Assignment { removed, ..assignment(&state, present)? });
        }
        mailbox.arrived.notified().await;
    }
}

fn assignment<'a>(
    state: &State,
    allocs: impl Iterator<Item = &'a Arc<Alloc>>,
) -> Option<Assignment> {
    let allocs: Vec<_> = allocs.filter(|alloc| !alloc.held_back).cloned().collect();
    let jobs =
        allocs.iter().filter_map(|it| Some((it.revision, state.revision(it.revision)?.clone())));
    Some(Assignment {
        stamp: stamp(state)?,
        whole: false,
        jobs: jobs.collect(),
        allocs,
        removed: Vec::new(),
    })
}

pub(crate) fn stamp(state: &State) -> Option<Stamp> {
    state.identity().map(|it| Stamp { cluster: it.cluster, epoch: it.epoch, index: state.index() })
}
