//! `job inspect`.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use waggon_protocol::jobs::SubmissionView;

use crate::cli::connection::Connection;
use crate::cli::{Command, Exit};
use crate::output;

#[derive(clap::Args)]
pub(in crate::cli) struct Inspect {
    /// The job's ID, or the start of it
    job: String,
    /// An earlier version
    #[arg(long, value_name = "NUMBER")]
    version: Option<u64>,
    /// Print the job alone, and not wrapped as a request to submit it
    #[arg(long, conflicts_with = "hcl")]
    json: bool,
    /// Print the file that was submitted
    #[arg(long)]
    hcl: bool,
}

impl Command for Inspect {
    fn run(self, agent: &Connection) -> Result<Exit> {
        let found = agent.find_job(&self.job)?;
        let job: Value = match self.version {
            None => found.get("")?,
            Some(number) => {
                let history: Value = found.get("/versions")?;
                let mut versions = history["Versions"].as_array().into_iter().flatten();
                let version = versions.find(|job| job["Version"] == number);
                version
                    .with_context(|| format!("job {:?} has no version {number}", found.stub.id))?
                    .clone()
            }
        };
        if self.hcl {
            let view: SubmissionView = found
                .agent
                .query(found.path("/submission"))
                .with("version", &job["Version"])
                .read()?;
            output::print_bytes(view.submission.source.as_bytes());
        } else {
            output::json(&if self.json { job } else { json!({"Job": job}) })?;
        }
        Ok(Exit::OK)
    }
}
