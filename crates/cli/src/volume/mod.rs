//! Implements `volume`, for CSI volumes and dynamic host volumes.

mod claim;
pub(crate) mod find;
mod remove;
mod snapshot;
pub(crate) mod status;
mod write;

use anyhow::Result;
use waggon_model::Secret;
use waggon_protocol::views::PluginSecrets;

use crate::command::{Command, Exit};
use crate::connection::Connection;

#[derive(clap::Subcommand)]
pub(crate) enum VolumeCommand {
    /// Write an example of a volume's file
    Init(write::Init),
    /// Have a plugin make a volume, or change one that it has made
    Create(write::Write),
    /// Make storage that already exists known as a volume
    Register(write::Write),
    /// List the volumes, or show one
    Status(status::Status),
    /// Take a CSI volume from a node
    Detach(remove::Detach),
    /// Forget a CSI volume, and leave its data
    Deregister(remove::Deregister),
    /// Destroy a volume with its data
    Delete(remove::Delete),
    /// Make, list and delete snapshots of CSI volumes
    #[command(subcommand)]
    Snapshot(snapshot::Snapshot),
    /// List and delete the claims that keep groups on sticky host volumes
    #[command(subcommand)]
    Claim(claim::Claim),
}

impl Command for VolumeCommand {
    fn run(self, agent: &Connection) -> Result<Exit> {
        match self {
            Self::Init(command) => command.write(),
            Self::Create(command) => command.create(agent),
            Self::Register(command) => command.register(agent),
            Self::Status(command) => command.show(agent),
            Self::Detach(command) => command.run(agent),
            Self::Deregister(command) => command.run(agent),
            Self::Delete(command) => command.run(agent),
            Self::Snapshot(command) => command.run(agent),
            Self::Claim(command) => command.run(agent),
        }
        .map(|()| Exit::OK)
    }
}

/// The values of `-type`.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Kind {
    Csi,
    Host,
}

/// The `-secret` flag.
#[derive(clap::Args)]
pub(crate) struct Secrets {
    /// Give the CSI plugin this secret; it may be repeated
    #[arg(long = "secret", value_name = "KEY=VALUE")]
    pairs: Vec<String>,
}

impl Secrets {
    /// The refusal does not repeat the flag, which may be a secret without its key.
    fn read(&self) -> Result<PluginSecrets> {
        let read = |pair: &String| match pair.split_once('=') {
            Some((key, value)) => Ok((key.to_owned(), Secret::new(value))),
            None => anyhow::bail!("-secret must be KEY=VALUE"),
        };
        self.pairs.iter().map(read).collect()
    }

    /// They go in the body, which unlike a header can carry any text.
    fn body(&self) -> Result<serde_json::Value> {
        Ok(serde_json::json!({"Secrets": self.read()?}))
    }
}
