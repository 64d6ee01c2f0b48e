//! `operator import`: brings over what a running Nomad holds.
//!
//! Promise: the source is only read, one failure does not stop the rest, and a second run changes
//! only what has changed at the source and not here.

mod additions;
mod jobs;
mod notes;
mod records;
mod volumes;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::StatusCode;
use serde_json::Value;
use waggon_api::endpoints::{DESCRIBE_AGENT, GET_LEADER, LIST_TOKENS};

use crate::command::{Command, Exit};
use crate::connection::{Connection, Refused, environment};
use crate::connection::{TlsFlags, path_of};

/// Exits 1 if anything could not be brought over, and 2 if all could but a job would not run.
#[derive(clap::Args)]
pub(crate) struct Import {
    /// The address of a Nomad agent
    #[arg(long, value_name = "URL")]
    from: String,
    /// A management token of that cluster [env: NOMAD_FROM_TOKEN]
    #[arg(long, value_name = "SECRET")]
    from_token: Option<String>,
    /// Its region [default: that agent's]
    #[arg(long, value_name = "REGION")]
    from_region: Option<String>,
    /// The CA that signed that agent's certificate
    #[arg(long, value_name = "PATH")]
    from_ca_cert: Option<String>,
    /// A certificate to show that agent
    #[arg(long, value_name = "PATH", requires = "from_client_key")]
    from_client_cert: Option<String>,
    /// That certificate's key
    #[arg(long, value_name = "PATH")]
    from_client_key: Option<String>,
    /// The name to expect in that agent's certificate
    #[arg(long, value_name = "NAME")]
    from_tls_server_name: Option<String>,
    /// Start the jobs that run there. Otherwise they arrive stopped
    #[arg(long)]
    start: bool,
    /// Change nothing, and say for each job whether it will run here
    #[arg(long)]
    dry_run: bool,
    /// Take what has this name in the report, or the token with this accessor ID, from the source,
    /// even if it was changed or deleted here
    #[arg(long, value_name = "NAME")]
    force: Vec<String>,
}

/// It has no way to write.
struct Source(Connection);

impl Source {
    fn read(&self, path: &str, namespace: Option<&str>) -> Result<Value> {
        self.0.query(path).with_some("namespace", namespace).read_value().context("the source")
    }

    fn find(&self, path: &str) -> Result<Option<Value>> {
        find(&self.0, path).context("the source")
    }

    /// A kind of thing that the source is too old for, or has switched off, is an empty list.
    fn list(&self, path: &str, namespace: Option<&str>) -> Result<Vec<Value>> {
        // Nomad tells that its access control is off only by these words.
        let is_absent = |refused: &Refused| {
            [StatusCode::NOT_FOUND, StatusCode::NOT_IMPLEMENTED].contains(&refused.status)
                || refused.message.contains("ACL support disabled")
        };
        let answer = self.0.query(path).with_some("namespace", namespace).send();
        // Nomad answers a kind of volume that it does not know with no body.
        let read = answer.and_then(|answer| match &*answer.bytes()? {
            [] => Ok(None),
            json => Ok(serde_json::from_slice::<Option<_>>(json)?),
        });
        match read.context("the source") {
            Err(error) if error.downcast_ref().is_some_and(is_absent) => Ok(Vec::new()),
            read => Ok(read?.unwrap_or_default()),
        }
    }
}

/// Reads `path`, or returns `None` if there is no such thing.
fn find(agent: &Connection, path: &str) -> Result<Option<Value>> {
    match agent.query(path).read_value() {
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|refused: &Refused| refused.status == StatusCode::NOT_FOUND) =>
        {
            Ok(None)
        }
        found => found.map(Some),
    }
}

fn text<'a>(object: &'a Value, key: &str) -> &'a str {
    object[key].as_str().unwrap_or_default()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    New,
    Changed,
    Same,
    Kept,
    WillNotRun,
    Failed,
}

impl Verdict {
    fn words(self, is_dry: bool) -> &'static str {
        match (self, is_dry) {
            (Self::New, false) => "imported",
            (Self::New, true) => "to import",
            (Self::Changed, false) => "updated",
            (Self::Changed, true) => "to update",
            (Self::Same, _) => "unchanged",
            (Self::Kept, _) => "left alone",
            (Self::WillNotRun, _) => "will not run",
            (Self::Failed, _) => "failed",
        }
    }
}

/// A verdict, with what else there is to say.
type Outcome = Result<(Verdict, String)>;

struct Importer<'a> {
    source: Source,
    here: &'a Connection,
    start: bool,
    is_dry: bool,
    /// The names of `-force`, each with whether the source has had such a thing.
    forced: BTreeMap<String, bool>,
    /// The paths of the records that stay deleted here. What needs one of them is not brought.
    gone: RefCell<BTreeSet<String>>,
    /// The namespace and ID of each CSI volume that an allocation of the source has.
    in_use: RefCell<BTreeSet<(String, String)>>,
    tally: BTreeMap<Verdict, usize>,
}

impl Importer<'_> {
    /// Brings each of a listing over, and says what became of it. `bring` is told if it is forced.
    fn each(
        &mut self,
        noun: &str,
        listing: Result<Vec<Value>>,
        name: impl Fn(&Value) -> String,
        bring: impl Fn(&Self, &Value, bool) -> Outcome,
    ) {
        let listing = listing.unwrap_or_else(|error| {
            self.tell(&format!("The list of each {noun}"), Err(error));
            Vec::new()
        });
        for (position, item) in listing.iter().enumerate() {
            let subject = format!("[{}/{}] {noun} {:?}", position + 1, listing.len(), name(item));
            // A token's name is not unique, and a revoked one must not return with its policy.
            let handle = item["AccessorID"].as_str().map_or_else(|| name(item), Into::into);
            let is_forced = self.forced.get_mut(&handle).map(|is_met| *is_met = true).is_some();
            self.tell(&subject, bring(self, item, is_forced));
        }
    }

    /// Leaves a thing out if one of these paths, which it needs, was deleted here.
    fn lacks(&self, mut paths: impl Iterator<Item = String>) -> Option<(Verdict, String)> {
        let path = paths.find(|path| self.gone.borrow().contains(path))?;
        Some((Verdict::Kept, format!(", as it needs {path}, which is deleted here")))
    }

    fn lacks_namespace(&self, name: &str) -> Option<(Verdict, String)> {
        self.lacks([format!("namespace/{name}")].into_iter())
    }

    fn tell(&mut self, subject: &str, outcome: Outcome) {
        let (verdict, more) =
            outcome.unwrap_or_else(|error| (Verdict::Failed, format!(": {error:#}")));
        *self.tally.entry(verdict).or_default() += 1;
        say!("{subject}: {}{more}", verdict.words(self.is_dry));
    }
}

impl Command for Import {
    fn run(self, agent: &Connection) -> Result<Exit> {
        let token = self.from_token.or_else(|| Some(environment("FROM_TOKEN")?.0));
        let identity = [self.from_client_cert, self.from_client_key];
        let trust = TlsFlags::of_other(self.from_ca_cert, identity, self.from_tls_server_name);
        let mut source = Source(Connection::to_other(self.from, "from -from", token, trust));
        source.0.region = self.from_region;
        check_ends(&source, agent)?;

        let (start, is_dry) = (self.start, self.dry_run);
        let now = source.0.time().context("the source")?;
        let forced = self.force.into_iter().map(|name| (name, false)).collect();
        let (gone, in_use, tally) = Default::default();
        let mut run = Importer { source, here: agent, start, is_dry, forced, gone, in_use, tally };
        run.import_records(now);
        run.import_variables();
        run.import_volumes();
        run.import_jobs();
        for (name, _) in std::mem::take(&mut run.forced).into_iter().filter(|(_, is_met)| !is_met) {
            run.tell(&format!("-force {name:?}"), Err(anyhow!("the source has nothing so named")));
        }
        let counts =
            run.tally.iter().map(|(verdict, count)| format!("{count} {}", verdict.words(is_dry)));
        say!(
            "{}: {}",
            if is_dry { "Nothing was changed" } else { "Done" },
            counts.collect::<Vec<_>>().join(", ")
        );
        Ok(match run.tally.keys().max() {
            Some(Verdict::Failed) => Exit::FAILED,
            Some(Verdict::WillNotRun) => Exit::UNPLACED,
            _ => Exit::OK,
        })
    }
}

fn check_ends(source: &Source, here: &Connection) -> Result<()> {
    // With NOMAD_ADDR still set for the old cluster, the writes would go to the source.
    let description: Value = here.call(DESCRIBE_AGENT, []).read_value()?;
    ensure!(
        description["config"]["Version"]["VersionMetadata"] == "waggon",
        "the agent at {} is not waggon; name the new cluster by -address",
        here.address()
    );
    ensure!(source.0.address() != here.address(), "-from is the agent that would be written to");
    source.read(&path_of(GET_LEADER, []), None)?;
    // Any other token is shown a part, with no sign that there is more.
    source
        .list(&path_of(LIST_TOKENS, []), None)
        .context("give a management token of the source by -from-token")
        .map(drop)
}
