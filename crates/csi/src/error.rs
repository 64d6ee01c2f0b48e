//! Why a step towards a plugin has failed.

use std::fmt::Display;

use smol_str::SmolStr;
use tonic::Code;
use waggon_model::storage::{StepError, VolumeSecrets};
use waggon_protocol::{Error, ErrorKind};

/// A shorter value would match ordinary words of a message, and is no secret.
const SHORTEST_SECRET: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum CsiError {
    #[error("CSI plugin {0:?} does not run on this node")]
    Absent(SmolStr),
    #[error("CSI plugin {plugin:?} is not healthy: {why}")]
    Unhealthy { plugin: SmolStr, why: SmolStr },
    #[error("CSI plugin {plugin:?} lacks the capability {capability}")]
    Lacks { plugin: SmolStr, capability: &'static str },
    /// The call was not sent.
    #[error("cannot reach the plugin: {0}")]
    Unreachable(String),
    /// The plugin has answered with an error.
    #[error("{call} failed ({code:?}): {words}")]
    Answered { call: &'static str, code: Code, words: String },
    /// The call was sent, and no answer could be read.
    #[error("{call} failed: {why}")]
    Broken { call: &'static str, why: String },
    /// The node's own part has failed, or the plugin has not done what it said.
    #[error("{0}")]
    Local(String),
}

impl CsiError {
    pub(crate) fn local(why: impl Display) -> Self {
        Self::Local(why.to_string())
    }

    /// Tells whether the plugin has said no, and does not go on with the call.
    pub(crate) fn is_refusal(&self) -> bool {
        use Code::{Aborted, Cancelled, DeadlineExceeded, Unavailable};
        match self {
            Self::Lacks { .. } => true,
            Self::Answered { code, .. } => {
                ![Aborted, Cancelled, DeadlineExceeded, Unavailable].contains(code)
            }
            _ => false,
        }
    }

    pub(crate) fn has_code(&self, wanted: Code) -> bool {
        matches!(self, Self::Answered { code, .. } if *code == wanted)
    }

    /// Makes a plugin's words fit for logs and events. Plugins often quote a failed `mount` command.
    pub(crate) fn without(mut self, hidden: &VolumeSecrets) -> Self {
        if let Self::Answered { words, .. } = &mut self {
            let options = hidden.mount_flags.iter().flat_map(|flags| flags.split(','));
            let values = options.filter_map(|option| Some(option.split_once('=')?.1));
            let mut all = Vec::from_iter(values.chain(hidden.secrets.values().map(|it| it.trim())));
            all.retain(|value| value.len() >= SHORTEST_SECRET);
            // One secret may be a part of another.
            all.sort_by_key(|value| std::cmp::Reverse(value.len()));
            for value in all {
                *words = words.replace(value, "***");
            }
            *words = StepError::shorten(words).replace(char::is_control, " ");
        }
        self
    }
}

impl From<CsiError> for Error {
    fn from(error: CsiError) -> Self {
        let kind = match &error {
            _ if error.is_refusal() => ErrorKind::Invalid,
            CsiError::Absent(_) | CsiError::Unhealthy { .. } | CsiError::Unreachable(_) => {
                ErrorKind::Unavailable
            }
            _ => ErrorKind::Interrupted,
        };
        Self::new(kind, error)
    }
}

/// Takes "no such volume" for success, as an undo does.
pub(crate) fn unless_gone<T>(outcome: Result<T, CsiError>) -> Result<(), CsiError> {
    match outcome {
        Err(error) if !error.has_code(Code::NotFound) => Err(error),
        _ => Ok(()),
    }
}
