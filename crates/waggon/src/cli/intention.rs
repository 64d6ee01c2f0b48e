//! `intention create|delete|list|check`, with the arguments of Consul's command.

use anyhow::{Context, Result};
use reqwest::Method;
use serde_json::json;
use waggon_model::job::TextMap;
use waggon_model::mesh::{Intention, IntentionAction};
use waggon_protocol::mesh::IntentionVerdict;

use super::connection::{Connection, Request};
use super::format::Format;
use super::{Command, Exit};
use crate::output;

#[derive(clap::Subcommand)]
pub(super) enum IntentionCommand {
    /// Allow or deny connections from one service to another
    Create {
        /// Allow them. This is the default
        #[arg(long, conflicts_with = "deny")]
        allow: bool,
        /// Deny them
        #[arg(long)]
        deny: bool,
        /// Replace the intention that this pair already has
        #[arg(long)]
        replace: bool,
        /// A note to keep with it. May be repeated
        #[arg(long, value_name = "KEY=VALUE")]
        meta: Vec<String>,
        #[command(flatten)]
        pair: Pair,
    },
    /// Delete an intention
    Delete {
        #[command(flatten)]
        pair: Pair,
    },
    /// List the intentions
    List {
        #[command(flatten)]
        format: Format,
    },
    /// Say whether a connection would be allowed, and exit with 1 if not
    Check {
        #[command(flatten)]
        pair: Pair,
    },
}

#[derive(clap::Args)]
pub(super) struct Pair {
    /// The caller: NAME or NAMESPACE/NAME, where * is any
    source: String,
    /// The service that is called, in the same form
    destination: String,
}

impl Pair {
    fn request<'a>(&self, agent: &'a Connection, method: Method, path: &str) -> Request<'a> {
        let request = agent.request(method, format!("connect/intentions/{path}"));
        request.with("source", &self.source).with("destination", &self.destination)
    }
}

impl Command for IntentionCommand {
    fn run(self, agent: &Connection) -> Result<Exit> {
        match self {
            Self::Create { allow, deny, replace, meta, pair } => {
                let action =
                    if allow || !deny { IntentionAction::Allow } else { IntentionAction::Deny };
                let entries = meta.iter().map(|text| {
                    let entry =
                        text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned()));
                    entry.with_context(|| format!("-meta takes KEY=VALUE, not {text:?}"))
                });
                let body = json!({"Action": action, "Meta": entries.collect::<Result<TextMap>>()?});
                pair.request(agent, Method::PUT, "exact")
                    .with("replace", replace)
                    .json(&body)?
                    .send()?;
                say!("Created: {} => {} ({action})", pair.source, pair.destination);
            }
            Self::Delete { pair } => {
                pair.request(agent, Method::DELETE, "exact").send()?;
                say!("Intention deleted.");
            }
            Self::List { format } => {
                let listed: Vec<Intention> = agent.get("connect/intentions")?;
                match &listed[..] {
                    _ if format.is_data() => format.print(&listed)?,
                    [] => say!("No intentions found"),
                    _ => output::table(
                        "Source|Action|Destination",
                        listed.iter().map(|it| row![it.source, it.action, it.destination]),
                    ),
                }
            }
            Self::Check { pair } => {
                let verdict: IntentionVerdict = pair.request(agent, Method::GET, "check").read()?;
                say!("{}", if verdict.allowed { "Allowed" } else { "Denied" });
                return Ok(if verdict.allowed { Exit::OK } else { Exit::FAILED });
            }
        }
        Ok(Exit::OK)
    }
}
