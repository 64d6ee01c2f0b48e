//! What the node has begun to do for one volume, and so may have to undo. It holds no secret.
//!
//! Promise: a step is on disk before its call, even through a power cut. That a step has succeeded
//! or been undone is only appended, since to forget that costs one repeated call.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use waggon_model::AllocId;
use waggon_model::job::CsiPluginType;
use waggon_model::storage::{VolumeKey, VolumeUse};
use waggon_record::Flaw;

pub(super) const FORMAT: u32 = 1;

/// One line of a journal. The last whole line counts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub format: u32,
    pub volume: VolumeKey,
    pub plugin: SmolStr,
    /// The plugin's type, which names the directory of these mounts.
    pub kind: CsiPluginType,
    pub external_id: String,
    /// The attachment under which all of this was done.
    pub attached_at: u64,
    /// The boot of the host in which it was last mounted.
    pub boot: Option<SmolStr>,
    /// The use that names the staging path, if the plugin stages.
    pub staging: Option<VolumeUse>,
    pub publications: Vec<Publication>,
}

/// One allocation's mount of the volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Publication {
    pub alloc: AllocId,
    pub usage: VolumeUse,
    /// The plugin has published it, and the mount was seen.
    pub is_done: bool,
}

impl Record {
    /// Stores the steps that are about to be taken.
    pub(super) fn save_ahead(&self, path: &Path) -> io::Result<()> {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        waggon_record::save_synced(path, &waggon_record::encode(self)?)
    }

    /// Stores what has been done since. A record with nothing to undo takes its file with it.
    pub(super) fn save_progress(&self, path: &Path) -> io::Result<()> {
        if self.is_empty() {
            return fs::remove_file(path);
        }
        // The line before may be torn.
        let line = [b"\n".to_vec(), waggon_record::encode(self)?].concat();
        File::options().append(true).open(path)?.write_all(&line)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.staging.is_none() && self.publications.is_empty()
    }
}

pub(crate) fn last_record(file: &[u8]) -> Result<Record, Flaw> {
    let mut flaw = Flaw::Torn;
    for line in file.rsplit(|byte| *byte == b'\n').filter(|line| !line.is_empty()) {
        match waggon_record::decode(line, FORMAT) {
            Err(found @ (Flaw::Torn | Flaw::Damaged(_))) => flaw = found,
            whole_or_newer => return whole_or_newer,
        }
    }
    Err(flaw)
}

/// Reads every journal. The mounts of a damaged one are still found, in the kernel's table.
pub(super) fn read_all(dir: &Path) -> io::Result<Vec<Record>> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut records = Vec::new();
    for entry in entries {
        let path = entry?.path();
        if path.extension().is_none_or(|extension| extension != "jsonl") {
            continue;
        }
        match last_record(&fs::read(&path)?) {
            Ok(record) => records.push(record),
            Err(flaw @ Flaw::Newer { .. }) => return Err(flaw.at(&path)),
            Err(flaw) => tracing::error!("{}; its volume's plugin is not told", flaw.at(&path)),
        }
    }
    Ok(records)
}
