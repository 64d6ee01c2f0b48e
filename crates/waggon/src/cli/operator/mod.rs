//! The `operator` commands.

mod autopilot;
mod gossip;
mod raft;
mod snapshot;

use anyhow::Result;

use super::connection::Connection;
use super::{Command, Exit};

#[derive(clap::Subcommand)]
pub(super) enum OperatorCommand {
    /// Inspect and change the Raft group
    #[command(subcommand)]
    Raft(raft::RaftCommand),
    /// Inspect and change how servers are promoted and removed
    #[command(subcommand)]
    Autopilot(autopilot::AutopilotCommand),
    /// Save, inspect and restore the state
    #[command(subcommand)]
    Snapshot(snapshot::SnapshotCommand),
    /// Manage the keys that seal gossip
    #[command(subcommand)]
    Gossip(gossip::GossipCommand),
    /// The older name of `gossip keyring generate`
    #[command(hide = true)]
    Keygen,
}

impl Command for OperatorCommand {
    fn run(self, agent: &Connection) -> Result<Exit> {
        match self {
            Self::Raft(command) => command.run(agent),
            Self::Autopilot(command) => command.run(agent),
            Self::Snapshot(command) => command.run(agent),
            Self::Gossip(gossip::GossipCommand::Keyring(command)) => command.run(agent),
            Self::Keygen => gossip::KeyringCommand::Generate.run(agent),
        }
    }
}
