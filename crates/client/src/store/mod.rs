//! The client's state directory.
//!
//! ```text
//! node.json          the format, the node's id and secret, its cluster and run-time metadata
//! index              the index of the last assignment
//! allocs/ID.jsonl    one journal for each allocation
//! networks/ID.json   what each allocation's own network is made of
//! runs/              the supervisors' sockets and records
//! ```
//!
//! Promise: one agent at a time uses it, and one that is not ours to read is refused untouched.
//! `node.json` is synced to disk. The rest survives any crash of the agent; what a power cut takes
//! of its last seconds, the servers send again.

mod journal;
mod line;

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use waggon_model::{AllocId, ClusterId, Epoch, NodeId, Secret};
use waggon_protocol::node_link::Stamp;

pub(crate) use journal::{Journal, Stored};

use crate::StartError;

const FORMAT: u32 = 1;
const NODE: &str = "node.json";
const ALLOCS: &str = "allocs";
const RUNS: &str = "runs";
/// What a Nomad client leaves in this directory.
const NOMAD_FILES: [&str; 2] = ["state.db", "client-id"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct NodeFile {
    format: u32,
    pub id: NodeId,
    pub secret: Secret,
    /// Of the two above. Without it, a flipped bit would make this another node.
    #[serde(default)]
    sha256: Option<String>,
    #[serde(default)]
    cluster: Option<(ClusterId, Epoch)>,
    /// Set at run time. A key with no value hides the config's.
    #[serde(default)]
    pub meta: BTreeMap<String, Option<String>>,
    #[serde(default)]
    pub dns_label: Option<smol_str::SmolStr>,
    #[serde(default)]
    pub cloud: Option<crate::cloud::Known>,
    /// A Consul that the config does not name has answered here.
    #[serde(default)]
    pub found_consul: bool,
}

pub(crate) struct Store {
    dir: PathBuf,
    /// Open for as long as the lock is held.
    _lock: File,
    node: Mutex<NodeFile>,
    index: File,
}

impl Store {
    pub(crate) fn open(dir: &Path) -> Result<Self, StartError> {
        if NOMAD_FILES.iter().any(|name| dir.join(name).exists()) {
            return Err(StartError::UsedByNomad(dir.to_owned()));
        }
        make_dir(dir, 0o700).map_err(StartError::at(dir))?;
        let lock = File::open(dir).map_err(StartError::at(dir))?;
        lock.try_lock().map_err(|error| match error {
            fs::TryLockError::WouldBlock => StartError::InUse(dir.to_owned()),
            fs::TryLockError::Error(cause) => StartError::at(dir)(cause),
        })?;
        let node = Mutex::new(read_or_make_node(&dir.join(NODE))?);
        let rest = || {
            make_dir(&dir.join(ALLOCS), 0o700)?;
            make_dir(&dir.join(RUNS), 0o700)?;
            File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .open(dir.join("index"))
        };
        let index = rest().map_err(StartError::at(dir))?;
        Ok(Self { dir: dir.to_owned(), _lock: lock, node, index })
    }

    pub(crate) fn runs_dir(&self) -> PathBuf {
        self.dir.join(RUNS)
    }

    pub(crate) fn networks_dir(&self) -> PathBuf {
        self.dir.join("networks")
    }

    pub(crate) fn node(&self) -> NodeFile {
        self.node.lock().clone()
    }

    /// Blocks until the change is on disk.
    pub(crate) fn change_node(&self, change: impl FnOnce(&mut NodeFile)) -> io::Result<()> {
        let mut node = self.node.lock();
        let mut changed = node.clone();
        change(&mut changed);
        replace(&self.dir.join(NODE), &serde_json::to_vec(&changed)?)?;
        *node = changed;
        Ok(())
    }

    /// That of the last assignment.
    pub(crate) fn stamp(&self) -> Option<Stamp> {
        let (cluster, epoch) = self.node.lock().cluster?;
        let mut text = [0; 32];
        let length = self.index.read_at(&mut text, 0).unwrap_or(0);
        let index = String::from_utf8_lossy(&text[..length]).trim().parse().unwrap_or(0);
        Some(Stamp { cluster, epoch, index })
    }

    /// Blocks until the change is on disk.
    pub(crate) fn join(
        &self,
        cluster: ClusterId,
        epoch: Epoch,
        label: Option<smol_str::SmolStr>,
    ) -> io::Result<()> {
        // The old epoch's index must never be read as one of the new.
        if self.stamp().is_some_and(|old| (old.cluster, old.epoch) != (cluster, epoch)) {
            self.set_index(0)?;
            self.index.sync_data()?;
        }
        self.change_node(|node| (node.cluster, node.dns_label) = (Some((cluster, epoch)), label))
    }

    /// One write of a fixed width, which no crash can tear.
    pub(crate) fn set_index(&self, index: u64) -> io::Result<()> {
        self.index.write_all_at(format!("{index:20}\n").as_bytes(), 0)
    }

    pub(crate) fn journal(&self, alloc: AllocId) -> Journal {
        Journal::new(self.dir.join(ALLOCS).join(format!("{alloc}.jsonl")))
    }

    /// The file that is there for as long as the servers have forgotten an allocation that ran.
    pub(crate) fn orphan_mark(&self, alloc: AllocId) -> PathBuf {
        self.dir.join(ALLOCS).join(format!("{alloc}.orphan"))
    }

    pub(crate) fn allocs(&self) -> Result<Vec<Stored>, StartError> {
        let dir = self.dir.join(ALLOCS);
        let mut found = Vec::new();
        for entry in fs::read_dir(&dir).map_err(StartError::at(&dir))? {
            let path = entry.map_err(StartError::at(&dir))?.path();
            if path.extension().is_some_and(|extension| extension == "jsonl") {
                found.extend(Journal::new(path).read()?);
            }
        }
        Ok(found)
    }
}

/// Only the last directory gets `mode`: tasks of any user must be able to pass those above it.
pub(crate) fn make_dir(dir: &Path, mode: u32) -> io::Result<()> {
    fs::create_dir_all(dir.parent().unwrap_or(dir))?;
    DirBuilder::new().recursive(true).mode(mode).create(dir)
}

fn read_or_make_node(path: &Path) -> Result<NodeFile, StartError> {
    match fs::read(path) {
        Ok(bytes) => {
            let damaged = |cause| StartError::Damaged {
                path: path.to_owned(),
                cause,
                then: "this client joins as a new node; the old one's tasks are replaced",
            };
            check_format(path, &bytes)?;
            let node: NodeFile =
                serde_json::from_slice(&bytes).map_err(|it| damaged(it.to_string()))?;
            match node.sha256.as_ref().is_none_or(|it| *it == sum(node.id, &node.secret)) {
                true => Ok(node),
                false => Err(damaged("its checksum does not match".into())),
            }
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let [id, secret] = rand::random::<[u128; 2]>().map(NodeId::from_u128);
            let secret = Secret::new(secret.to_string());
            let node = NodeFile {
                format: FORMAT,
                id,
                sha256: Some(sum(id, &secret)),
                secret,
                cluster: None,
                meta: BTreeMap::new(),
                dns_label: None,
                cloud: None,
                found_consul: false,
            };
            let write = || replace(path, &serde_json::to_vec(&node)?);
            write().map_err(StartError::at(path))?;
            Ok(node)
        }
        Err(cause) => Err(StartError::at(path)(cause)),
    }
}

fn sum(id: NodeId, secret: &Secret) -> String {
    let text = format!("{id}{}", secret.expose());
    hex::encode(ring::digest::digest(&ring::digest::SHA256, text.as_bytes()))
}

/// Looks at nothing but the format, so that a newer file is called newer and not damaged.
fn check_format(path: &Path, json: &[u8]) -> Result<(), StartError> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    match serde_json::from_slice(json) {
        Ok(Header { format }) if format > FORMAT => {
            Err(StartError::NewerFormat { path: path.to_owned(), format, known: FORMAT })
        }
        _ => Ok(()),
    }
}

/// After a crash or a power cut the file has its old content or its new.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let fresh = path.with_extension("new");
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&fresh)?;
    file.write_all(bytes)?;
    file.sync_data()?;
    fs::rename(fresh, path)?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}
