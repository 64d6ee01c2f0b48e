//! Implements `status`, which shows whatever a prefix names.

use anyhow::{Result, bail};
use serde_json::json;
use waggon_api::endpoints::SEARCH;
use waggon_protocol::search::{Matches, SearchContext};

use crate::command::{Command, Exit};
use crate::connection::Connection;
use crate::output::Detail;
use crate::volume::Kind;
use crate::{alloc, deployment, eval, job, node, plugin, volume};

#[derive(clap::Args)]
pub(crate) struct Status {
    /// The start of the ID of a job, allocation, node, evaluation, deployment, volume or plugin
    prefix: Option<String>,
    #[command(flatten)]
    detail: Detail,
}

impl Command for Status {
    fn run(self, agent: &Connection) -> Result<Exit> {
        let detail = self.detail;
        let Some(prefix) = self.prefix else {
            return job::status::Status::of(None, detail).run(agent);
        };
        let found: Matches =
            agent.ask_with(SEARCH, [], &json!({"Prefix": prefix, "Context": "all"}))?;
        use SearchContext::{
            Allocs, Deployments, Evals, HostVolumes, Jobs, Nodes, Plugins, Volumes,
        };
        let kinds = found.matches.iter().filter(|(kind, _)| {
            [Jobs, Allocs, Nodes, Evals, Deployments, Volumes, HostVolumes, Plugins].contains(kind)
        });
        let mut all: Vec<_> =
            kinds.flat_map(|(kind, ids)| ids.iter().map(move |id| (*kind, id.clone()))).collect();
        if all.iter().any(|(_, id)| *id == prefix) {
            all.retain(|(_, id)| *id == prefix);
        }
        // A job often has the name of its volume, or of the plugin that it runs.
        if all.iter().any(|(kind, _)| *kind == Jobs) {
            all.retain(|(kind, _)| ![Volumes, Plugins].contains(kind));
        }
        if all.len() > 1 {
            let rows = all.iter().map(|(kind, id)| row![kind, id]);
            bail!(
                "Multiple matches found for {prefix:?}\n\n{}",
                crate::output::table_text("Kind|ID", rows)
            );
        }
        match all.pop() {
            Some((SearchContext::Jobs, id)) => job::status::Status::of(Some(id), detail).run(agent),
            Some((SearchContext::Allocs, id)) => alloc::status::Status::of(id, detail).run(agent),
            Some((SearchContext::Nodes, id)) => node::status::Status::of(id, detail).run(agent),
            Some((SearchContext::Evals, id)) => eval::Status::of(id, detail).run(agent),
            Some((SearchContext::Deployments, id)) => deployment::Status::of(id, detail).run(agent),
            Some((Plugins, id)) => plugin::Status::of(id, detail).show(agent).map(|()| Exit::OK),
            Some((context, id)) => {
                let kind = if context == Volumes { Kind::Csi } else { Kind::Host };
                volume::status::Status::of(kind, id, detail).show(agent).map(|()| Exit::OK)
            }
            None => bail!("Unable to resolve ID: {prefix:?}"),
        }
    }
}
