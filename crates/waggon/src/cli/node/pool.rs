//! `node pool list|info|nodes|jobs|apply|delete`.

use anyhow::Result;
use reqwest::Method;
use serde_json::Value;
use waggon_model::NodePool;

use super::status;
use crate::cli::connection::{Connection, segment};
use crate::cli::job::file::read_source;
use crate::cli::{Command, Exit, job};
use crate::output::{self, Detail};

#[derive(clap::Subcommand)]
pub(in crate::cli) enum Pool {
    /// List the pools
    List {
        /// Print the API's JSON
        #[arg(long)]
        json: bool,
    },
    /// Show a pool
    Info(Named),
    /// List a pool's nodes
    Nodes(Named),
    /// List the jobs that use a pool
    Jobs(Named),
    /// Make or change a pool
    Apply {
        /// A file with a node_pool block, or its JSON, or - for standard input
        file: String,
        /// The file is JSON, which is recognised without this
        #[arg(long)]
        json: bool,
    },
    /// Delete a pool that has no nodes and no jobs
    Delete { pool: String },
}

#[derive(clap::Args)]
pub(in crate::cli) struct Named {
    pool: String,
    /// Print the API's JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    detail: Detail,
}

impl Named {
    fn show<T: serde::de::DeserializeOwned>(
        &self,
        agent: &Connection,
        rest: &str,
        show: impl FnOnce(T),
    ) -> Result<()> {
        let path = format!("node/pool/{}{rest}", segment(&self.pool));
        if self.json { output::json(&agent.get::<Value>(path)?) } else { agent.get(path).map(show) }
    }
}

impl Command for Pool {
    fn run(self, agent: &Connection) -> Result<Exit> {
        match self {
            Self::List { json } => match agent.get::<Vec<NodePool>>("node/pools")? {
                pools if json => output::json(&pools)?,
                pools => output::table(
                    "Name|Description",
                    pools.iter().map(|it| row![it.name, it.description]),
                ),
            },
            Self::Info(named) => named.show(agent, "", show)?,
            Self::Nodes(named) => named.show(agent, "/nodes", |nodes: Vec<_>| {
                say!("{}", status::list_text(&nodes, named.detail))
            })?,
            Self::Jobs(named) => named.show(agent, "/jobs", |jobs: Vec<_>| {
                say!("{}", job::status::list_text(&jobs, agent.spans_namespaces()))
            })?,
            Self::Apply { file, .. } => {
                let pool = waggon_spec::pool::parse(&read_source(&file)?)?;
                agent.put::<Value>("node/pools", &pool)?;
                say!("Successfully applied node pool {:?}", pool.name);
            }
            Self::Delete { pool } => {
                agent.request(Method::DELETE, format!("node/pool/{}", segment(&pool))).send()?;
                say!("Successfully deleted node pool {pool:?}");
            }
        }
        Ok(Exit::OK)
    }
}

fn show(pool: NodePool) {
    let scheduler = pool.scheduler.unwrap_or_default();
    let algorithm = scheduler.algorithm.map(|it| row!["Scheduler Algorithm", it]);
    let memory =
        scheduler.memory_oversubscription.map(|it| row!["Memory Oversubscription Enabled", it]);
    let meta = pool.meta.iter().map(|(key, value)| row![format!("Meta[{key}]"), value]);
    output::facts(
        [row!["Name", pool.name], row!["Description", pool.description]]
            .into_iter()
            .chain(algorithm)
            .chain(memory)
            .chain(meta),
    );
}
