//! A node's record of each host volume, from which the next agent sets it up again with no server.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};
use waggon_model::storage::HostSpec;
use waggon_model::{HostVolumeId, Namespace};

const FORMAT: u32 = 1;

/// It is written before the plugin is first called, so that a crash leaves nothing unknown behind.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    format: u32,
    pub(crate) id: HostVolumeId,
    pub(crate) namespace: Namespace,
    pub(crate) spec: HostSpec,
    /// Where the volume is, or else where it is expected to be made.
    pub(crate) path: PathBuf,
    pub(crate) is_made: bool,
}

impl Record {
    pub(crate) fn new(
        id: HostVolumeId,
        namespace: Namespace,
        spec: HostSpec,
        path: PathBuf,
    ) -> Self {
        Self { format: FORMAT, id, namespace, spec, path, is_made: false }
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, waggon_record::Flaw> {
        waggon_record::decode(bytes, FORMAT)
    }
}

/// The directory of records.
#[derive(Clone)]
pub(crate) struct Records(pub(crate) PathBuf);

impl Records {
    fn path(&self, id: HostVolumeId) -> PathBuf {
        self.0.join(format!("{id}.json"))
    }

    pub(crate) fn ids(&self) -> io::Result<Vec<HostVolumeId>> {
        let Some(entries) = unless_absent(fs::read_dir(&self.0))? else { return Ok(Vec::new()) };
        let id_of = |name: &Path| name.to_str()?.strip_suffix(".json")?.parse().ok();
        let ids = entries.map(|entry| Ok(id_of(entry?.file_name().as_ref())));
        ids.filter_map(Result::transpose).collect()
    }

    pub(crate) fn load(&self, id: HostVolumeId) -> io::Result<Option<Record>> {
        let path = self.path(id);
        let Some(bytes) = unless_absent(fs::read(&path))? else { return Ok(None) };
        Record::decode(&bytes).map(Some).map_err(|flaw| flaw.at(&path))
    }

    pub(crate) fn save(&self, record: &Record) -> io::Result<()> {
        fs::create_dir_all(&self.0)?;
        let replace = waggon_support::Replace::new().synced();
        replace.write(&self.path(record.id), &waggon_record::encode(record)?)?;
        self.0.parent().map_or(Ok(()), sync_dir)
    }

    /// A record that came back after a power cut would have its volume made again.
    pub(crate) fn remove(&self, id: HostVolumeId) -> io::Result<()> {
        unless_absent(fs::remove_file(self.path(id)))?.map_or(Ok(()), |()| sync_dir(&self.0))
    }
}

pub(crate) fn sync_dir(dir: &Path) -> io::Result<()> {
    fs::File::open(dir)?.sync_all()
}

pub(crate) fn unless_absent<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
