//! The leader's side of volumes: operators' orders, and the steps that carry them out at plugins.
//!
//! Promise: a step is in the log before a plugin hears of it, and one volume has one call in flight
//! at controllers. Each node keeps its own calls about a volume apart.
//!
//! An order takes its volume's turn and tries its step once. Whatever is left open, by that or by an
//! earlier leader, is taken up by the leader's loop.

mod attachments;
mod calls;
mod csi;
pub(crate) mod explain;
mod host;
mod secrets;

use std::sync::Arc;

use smol_str::SmolStr;
use waggon_model::storage::{Operation, StepError, StepErrors, VolumeKey, VolumeStep};
use waggon_protocol::{Error, ErrorKind};
use waggon_state::{Command, State, StorageEdit};

pub(crate) use self::host::HostVolumeOrder;
use crate::Server;
use crate::server::volume_turns::Turn;

/// Which try of an operation this is. A refusal of the first shows that nothing was done, so the
/// order is undone. After a try whose answer was lost, it shows no such thing.
#[derive(Clone, Copy, PartialEq)]
enum Try {
    First,
    Again,
}

impl Try {
    /// Gives the try that follows when a row with the operation `before` gets an order.
    fn after(before: Option<Operation>) -> Self {
        if before.is_some() { Self::Again } else { Self::First }
    }

    /// Turns a refusal that settles nothing into a failure like any other.
    fn judge(self, error: Error) -> Error {
        if self == Self::Again { Error::interrupted(error) } else { error }
    }
}

/// Tells whether a plugin has said no, so that the step did not happen and will not.
fn is_refusal(error: &Error) -> bool {
    error.kind == ErrorKind::Invalid
}

/// Gives the text to store for a failed step, unless that is stored already.
fn news_of(errors: &StepErrors, step: VolumeStep, error: &str) -> Option<SmolStr> {
    let message = StepError::shorten(error);
    errors.get(&step).is_none_or(|last| last.message != message).then(|| message.into())
}

/// Says that an order stands, though its first try has failed.
fn still_open(error: Error) -> Error {
    match is_refusal(&error) {
        true => error,
        false => Error::interrupted(format!("{error}. The servers keep trying")),
    }
}

impl Server {
    /// Tries once more the operation of a volume of either kind.
    pub(crate) async fn finish_operation(&self, key: &VolumeKey) -> Result<(), Error> {
        let turn = self.volume_turns.take(key).await;
        let csi = self.finish_csi_operation(&turn, Try::Again).await;
        csi.and(self.finish_host_operation(&turn, Try::Again).await)
    }

    /// Waits for a volume's turn, and gives the state from which an order goes on.
    async fn begin_order(&self, key: &VolumeKey) -> Result<(Turn, Arc<State>), Error> {
        let turn = self.volume_turns.take(key).await;
        self.cluster.read_barrier().await?;
        Ok((turn, self.raise_feature_level().await?))
    }

    pub(crate) async fn edit_storage(&self, edit: StorageEdit) -> Result<(), Error> {
        self.commit(Command::Storage(edit)).await.map(drop)
    }

    /// Notes a failed step in a volume's row, and tells whether that is news.
    fn note_error(&self, errors: &mut StepErrors, step: VolumeStep, error: &Error) -> bool {
        let news = news_of(errors, step, &error.message);
        let time = self.platform().now();
        news.map(|message| errors.insert(step, StepError { message, time })).is_some()
    }
}
