//! The agent's log, on standard error.

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use waggon_spec::agent::{AgentConfig, LogLevel};

pub(super) fn start(config: &AgentConfig) {
    let level = match config.log_level {
        LogLevel::Trace => LevelFilter::TRACE,
        LogLevel::Debug => LevelFilter::DEBUG,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Off => LevelFilter::OFF,
    };
    // What matters of the libraries' troubles, waggon says in its own terms.
    let ours = Targets::new().with_target("waggon", level);
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    let lines =
        if config.log_json { lines.json().flatten_event(true).boxed() } else { lines.boxed() };
    tracing_subscriber::registry().with(lines).with(ours).init();
}
