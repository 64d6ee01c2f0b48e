//! Implements `volume claim list|delete`.

use anyhow::{Result, bail};
use waggon_api::endpoints::{DELETE_STICKY_CLAIM, LIST_STICKY_CLAIMS};
use waggon_protocol::views::ClaimView;

use super::status::host_id;
use crate::command::confirm;
use crate::connection::Connection;
use crate::format::{Format, Paging};
use crate::output::{self, Detail};

#[derive(clap::Subcommand)]
pub(crate) enum Claim {
    /// List the claims
    List {
        /// The start of a claim's ID
        claim: Option<String>,
        /// List only this job's
        #[arg(long)]
        job: Option<String>,
        /// List only those of groups with this name
        #[arg(long)]
        group: Option<String>,
        /// List only those on volumes with this name
        #[arg(long)]
        volume_name: Option<String>,
        #[command(flatten)]
        paging: Paging,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        detail: Detail,
    },
    /// Let a group's next allocation have another volume, without the data of this one
    Delete {
        /// The claim's ID, or the start of it
        claim: String,
        /// Do not ask first
        #[arg(short = 'y', long)]
        yes: bool,
    },
}

fn table(claims: &[ClaimView], detail: Detail) -> String {
    let rows = claims.iter().map(|it| {
        let (id, volume) = (detail.id(it.id), host_id(&it.volume, detail));
        row![id, it.namespace, it.job, volume, it.volume_name]
    });
    output::table_text("ID|Namespace|Job ID|Volume ID|Volume Name", rows)
}

impl Claim {
    pub(super) fn run(self, agent: &Connection) -> Result<()> {
        let listing = agent.call(LIST_STICKY_CLAIMS, []);
        match self {
            Self::List { claim, job, group, volume_name, paging, format, detail } => {
                let call = listing.with_some("claim_id", claim).with_some("job_id", job);
                let call =
                    call.with_some("task_group", group).with_some("volume_name", volume_name);
                format.or(paging.fetch(call)?, |claims| match claims.is_empty() {
                    true => say!("No claims"),
                    false => say!("{}", table(&claims, detail)),
                })
            }
            Self::Delete { claim: prefix, yes } => {
                let found = listing.with("claim_id", &prefix).read()?;
                let claim = match &found[..] {
                    [only] if !prefix.is_empty() => only,
                    [] | [_] => bail!("No claim(s) with prefix or ID {prefix:?} found"),
                    all => {
                        let table = table(all, Detail { verbose: true });
                        bail!("Prefix {prefix:?} matched multiple claims\n\n{table}")
                    }
                };
                let question = format!(
                    "The next allocation of job {:?} may get a volume without its data. Go ahead?",
                    claim.job
                );
                if !yes && !confirm(&question)? {
                    say!("The claim stays");
                    return Ok(());
                }
                agent
                    .in_namespace(&claim.namespace)
                    .call(DELETE_STICKY_CLAIM, [&claim.id])
                    .send()?;
                say!("Successfully deleted claim {:?}!", claim.id.to_string());
                Ok(())
            }
        }
    }
}
