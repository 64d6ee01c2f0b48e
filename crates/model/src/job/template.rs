//! A `template` block: a file that is rendered for a task, and what happens when it changes.

use waggon_derive::block;

use crate::duration::Duration;
use crate::interpolation::Literal;
use crate::words;

#[block]
pub struct Template {
    #[key(json = "SourcePath")]
    pub source: String,
    #[key(json = "DestPath")]
    pub destination: String,
    #[key(json = "EmbeddedTmpl")]
    pub data: Literal,
    pub change_mode: ChangeMode,
    pub change_script: Option<ChangeScript>,
    pub change_signal: String,
    #[key(default = Duration::from_secs(5))]
    pub splay: Duration,
    /// The file's mode, in octal.
    #[key(default = "0644".into())]
    pub perms: String,
    /// None, or a negative number, leaves the owner as it is.
    pub uid: Option<i64>,
    pub gid: Option<i64>,
    #[key(json = "LeftDelim", default = Literal("{{".into()))]
    pub left_delimiter: Literal,
    #[key(json = "RightDelim", default = Literal("}}".into()))]
    pub right_delimiter: Literal,
    #[key(json = "Envvars")]
    pub env: bool,
    pub vault_grace: Duration,
    pub wait: Option<Wait>,
    #[key(json = "ErrMissingKey")]
    pub error_on_missing_key: bool,
    #[key(since = "1.10")]
    pub once: bool,
}

words!(ChangeMode { Restart = "restart", Noop = "noop", Signal = "signal", Script = "script" });

#[block]
pub struct ChangeScript {
    pub command: String,
    pub args: Vec<String>,
    #[key(default = Duration::from_secs(5))]
    pub timeout: Duration,
    pub fail_on_error: bool,
    #[key(since = "2.0")]
    pub run_on_first_render: bool,
}

/// How long to wait for the sources of a template to settle.
#[block]
pub struct Wait {
    pub min: Option<Duration>,
    pub max: Option<Duration>,
}
