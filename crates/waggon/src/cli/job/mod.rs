//! The `job` commands.

pub(super) mod action;
pub(crate) mod file;
pub(super) mod init;
pub(super) mod inspect;
pub(super) mod run;
pub(super) mod status;
pub(super) mod stop;

use anyhow::Result;

use super::connection::Connection;
use super::{Command, Exit};

#[derive(clap::Subcommand)]
pub(super) enum JobCommand {
    /// Submit a job, or a new version of one, and follow its placement
    Run(run::Run),
    /// List the jobs, or show one
    Status(status::Status),
    /// Stop jobs
    Stop(stop::Stop),
    /// Print a job as the servers have it
    Inspect(inspect::Inspect),
    /// Run one of a job's actions in a task
    Action(action::Action),
    /// Write an example job file
    Init(init::Init),
}

impl Command for JobCommand {
    fn run(self, agent: &Connection) -> Result<Exit> {
        match self {
            Self::Run(command) => command.run(agent),
            Self::Status(command) => command.run(agent),
            Self::Stop(command) => command.run(agent),
            Self::Inspect(command) => command.run(agent),
            Self::Action(command) => command.run(agent),
            Self::Init(command) => command.write(),
        }
    }
}
