//! Implements `explain node|alloc|job|volume`.

use anyhow::Result;
use waggon_api::endpoints::{
    EXPLAIN_ALLOC, EXPLAIN_CSI_VOLUME, EXPLAIN_HOST_VOLUME, EXPLAIN_JOB, EXPLAIN_NODE,
};
use waggon_protocol::explain::Explanation;

use crate::command::{Command, Exit};
use crate::connection::Connection;
use crate::format::Format;
use crate::output;
use crate::volume::Kind;

#[derive(clap::Subcommand)]
pub(crate) enum ExplainCommand {
    /// Its names, addresses and reserved ports, and the rules that found nothing
    Node(Subject),
    /// Its node, and both sides of each of its ports
    Alloc(Subject),
    /// Its ports, and for work that waits, every reason that each node fails
    Job(Subject),
    /// Where it is attached, who holds it, and the last error of each step
    Volume(Subject),
}

#[derive(clap::Args)]
pub(crate) struct Subject {
    /// Its ID, or the start of it
    id: String,
    #[command(flatten)]
    format: Format,
}

impl Command for ExplainCommand {
    fn run(self, agent: &Connection) -> Result<Exit> {
        let explanation: Explanation = match &self {
            Self::Node(subject) => agent.ask(EXPLAIN_NODE, [&agent.find_node(&subject.id)?.id])?,
            Self::Alloc(subject) => {
                agent.ask(EXPLAIN_ALLOC, [&agent.find_alloc(&subject.id)?.id])?
            }
            Self::Job(subject) => agent.find_job(&subject.id)?.ask(EXPLAIN_JOB)?,
            Self::Volume(subject) => {
                let volume = agent.find_volume(None, &subject.id)?;
                let is_csi = volume.kind == Kind::Csi;
                let endpoint = if is_csi { EXPLAIN_CSI_VOLUME } else { EXPLAIN_HOST_VOLUME };
                volume.agent.ask(endpoint, [&volume.id])?
            }
        };
        let (Self::Node(subject)
        | Self::Alloc(subject)
        | Self::Job(subject)
        | Self::Volume(subject)) = self;
        if subject.format.is_data() {
            return subject.format.print(&explanation).map(|()| Exit::OK);
        }
        output::table(
            "What|Value|Origin",
            explanation.facts.iter().map(|fact| row![fact.subject, fact.value, fact.origin]),
        );
        for group in &explanation.unplaced {
            output::heading(format_args!(
                "Group {:?} has {} that cannot be placed",
                group.group, group.count
            ));
            if let Some(why) = &group.quota {
                say!("The namespace's quota is used up: {why}");
            }
            let could = ["it has room for one more".to_owned()];
            let rows = group.nodes.iter().flat_map(|node| {
                let reasons = if node.reasons.is_empty() { &could[..] } else { &node.reasons };
                reasons.iter().map(|reason| row![node.id.short(), node.name, reason])
            });
            match group.nodes.is_empty() {
                true => say!("The region has no nodes."),
                false => output::table("Node ID|Node Name|Reason", rows),
            }
        }
        Ok(Exit::OK)
    }
}
