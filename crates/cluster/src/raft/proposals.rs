//! The way of a command into the log, and of its outcome back.
//!
//! Promise: commands enter the log in the order of the calls, and only in the term in which they
//! were proposed. One may be refused while a later one is applied.

use std::iter::repeat_with;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{Either, select};
use openraft::errors::ClientWriteError;
use openraft::raft::ClientWriteResult;
use openraft::vote::leader_id_std::CommittedLeaderId;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};
use waggon_protocol::Error;

use super::records::{Command, Types};
use super::{Consensus, Leadership, no_leader};
use crate::Outcome;

/// Raft takes these in batches, so the queue is long only when the disk has stalled.
pub(super) const QUEUE: usize = 16_384;
/// Entries that were on their way when a leadership ended usually commit under the next one.
const AFTERMATH: Duration = Duration::from_millis(500);

/// Proposals wait for the round before them, and then share a sync and a publication. They wait no
/// longer than this, so a slow disk or network still has several rounds under way.
const LONGEST_HOLD: Duration = Duration::from_millis(2);

pub(crate) struct Responder<T> {
    caller: oneshot::Sender<T>,
    /// The last proposal of a round ends it by dropping this.
    _round: Option<oneshot::Sender<()>>,
}

impl<T: Send + 'static> openraft::raft::responder::Responder<Types, T> for Responder<T> {
    fn on_complete(self, result: T) {
        let _ = self.caller.send(result);
    }
}

pub(super) struct Proposal {
    command: Command,
    leadership: Leadership,
    caller: oneshot::Sender<ClientWriteResult<Types>>,
}

pub(super) fn write_error(error: ClientWriteError<Types>) -> Error {
    match error {
        ClientWriteError::ForwardToLeader(_) => no_leader(),
        ClientWriteError::LogEntryDiscarded(_) => leadership_lost(),
        refusal => Error::new(waggon_protocol::ErrorKind::Conflict, refusal),
    }
}

pub(crate) fn leadership_lost() -> Error {
    Error::interrupted("leadership lost while committing; the change may or may not be applied")
}

impl Consensus {
    pub(crate) fn propose(
        &self,
        command: Command,
    ) -> impl Future<Output = Result<Outcome, Error>> + Send + use<> {
        let queued = self.enqueue(command);
        async move {
            let (leadership, result) = queued?;
            let result = match select(result, pin!(leadership.ended.cancelled())).await {
                Either::Left((result, _)) => result.ok(),
                Either::Right((_, late)) => {
                    timeout(AFTERMATH, late).await.ok().and_then(Result::ok)
                }
            };
            result.ok_or_else(leadership_lost)?.map(|response| response.data).map_err(write_error)
        }
    }

    fn enqueue(
        &self,
        command: Command,
    ) -> Result<(Leadership, oneshot::Receiver<ClientWriteResult<Types>>), Error> {
        let leadership = self.leadership.borrow().clone().ok_or_else(no_leader)?;
        let (caller, result) = oneshot::channel();
        let proposal = Proposal { command, leadership: leadership.clone(), caller };
        let full = |_| Error::unavailable(format!("{QUEUE} writes are already waiting"));
        self.proposals.try_send(proposal).map_err(full)?;
        Ok((leadership, result))
    }

    pub(super) async fn pass_on_proposals(self: Arc<Self>, mut queue: mpsc::Receiver<Proposal>) {
        let mut waiting = Vec::new();
        while queue.recv_many(&mut waiting, QUEUE).await > 0 {
            let (round, ended) = oneshot::channel();
            let marks = repeat_with(|| None).take(waiting.len() - 1).chain([Some(round)]);
            for (Proposal { command, leadership, caller }, _round) in waiting.drain(..).zip(marks) {
                // Raft refuses writes while its lease has lapsed. After a hiccup it is back at once.
                while self.quorum_silence() >= self.timing.lease && !leadership.ended.is_cancelled()
                {
                    sleep(self.timing.poll).await;
                }
                let write = self.raft.write(command).responder(Responder { caller, _round });
                if write.with_leader(CommittedLeaderId::new(leadership.term)).await.is_err() {
                    return;
                }
            }
            let _ = timeout(LONGEST_HOLD, ended).await;
        }
    }
}
