//! Makes, restores and deletes a node's dynamic host volumes.
//!
//! Promise: a task is given a volume's path only once this agent has set the volume up, so after a
//! reboot it never writes beside a mount that is not back yet. One volume has one call in flight.

mod mkdir;
mod programs;
mod records;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot, watch};
use waggon_model::storage::{MKDIR_PLUGIN, StepError, VolumeKey, host_plugin_attribute};
use waggon_model::{HostVolumeId, VERSION};
use waggon_node::{Background, NodeDescription};
use waggon_protocol::Error;
use waggon_protocol::storage_link::{MadeHostVolume, MakeHostVolume};
use waggon_support::Backoff;

use self::mkdir::Ownership;
use self::programs::{Printed, Programs};
use self::records::{Record, Records};

/// So many calls of one plugin run at once, since a node may restore hundreds of volumes.
const CALLS_AT_ONCE: usize = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A node's description has a limit on its size, and may list many broken volumes.
const LONGEST_REASON: usize = 300;

/// Where volumes, their plugins and their records are. Each path is absolute.
#[derive(Clone, Debug)]
pub struct Dirs {
    pub volumes: PathBuf,
    pub plugins: PathBuf,
    pub records: PathBuf,
}

/// Whether tasks can use a volume.
#[derive(Clone, Debug, PartialEq)]
enum Standing {
    /// This agent has yet to set it up.
    Unknown,
    Ready(PathBuf),
    Broken(String),
    Absent,
}

struct Volume {
    turn: tokio::sync::Mutex<()>,
    standing: watch::Sender<Standing>,
}

/// A node's dynamic host volumes.
pub struct HostVolumes {
    programs: Programs,
    records: Records,
    description: NodeDescription,
    background: Background,
    volumes: Mutex<BTreeMap<HostVolumeId, Arc<Volume>>>,
    calls: Mutex<BTreeMap<smol_str::SmolStr, Arc<Semaphore>>>,
}

fn id_of(key: &VolumeKey) -> Result<HostVolumeId, Error> {
    key.id.parse().map_err(Error::invalid)
}

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

impl HostVolumes {
    /// Finds the plugins, and begins to set up again the volumes of an earlier agent.
    pub async fn start(
        dirs: Dirs,
        description: NodeDescription,
        background: Background,
    ) -> io::Result<Arc<Self>> {
        let this = Arc::new(Self {
            programs: Programs { dir: dirs.plugins, volumes_dir: dirs.volumes },
            records: Records(dirs.records),
            description,
            background,
            volumes: Mutex::default(),
            calls: Mutex::default(),
        });
        this.find_plugins().await;
        for id in this.records.ids()? {
            let volume = this.volume(id, Standing::Unknown);
            this.background.spawn(this.clone().keep_restoring(id, volume));
        }
        Ok(this)
    }

    /// Asks each plugin for its version, and lists those that answer in the node's attributes.
    pub async fn find_plugins(&self) {
        let mut plugins = self.programs.fingerprint().await;
        plugins.insert(MKDIR_PLUGIN.into(), VERSION.into());
        self.description.change(|info| {
            info.attributes.retain(|key, _| !key.starts_with("plugins.host_volume."));
            let attribute =
                |(id, version): (smol_str::SmolStr, _)| (host_plugin_attribute(&id), version);
            info.attributes.extend(plugins.into_iter().map(attribute));
        });
    }

    /// Gives a volume's path once it is set up. `tell` hears each new reason to wait.
    pub async fn path_of(&self, key: &VolumeKey, tell: impl Fn(String)) -> Result<PathBuf, Error> {
        let mut standing = self.volume(id_of(key)?, Standing::Absent).standing.subscribe();
        loop {
            let now = standing.borrow_and_update().clone();
            match now {
                Standing::Ready(path) => return Ok(path),
                Standing::Unknown => {}
                Standing::Broken(why) => tell(format!("Waiting for host volume {}: {why}", key.id)),
                Standing::Absent => tell(format!(
                    "Waiting for host volume {}: this node has no record of it; `volume create` \
                     with its `id` makes it again",
                    key.id
                )),
            }
            standing.changed().await.map_err(|_| Error::not_found("volume"))?;
        }
    }

    /// Makes or changes a volume. A first creation that the plugin refuses is undone.
    pub async fn make(self: &Arc<Self>, request: MakeHostVolume) -> Result<MadeHostVolume, Error> {
        let (this, id) = (self.clone(), id_of(&request.key)?);
        request.spec.check().map_err(Error::invalid)?;
        self.in_turn(id, Box::pin(async move { this.make_in_turn(id, request).await })).await
    }

    /// Deletes a volume with its data. One that was only registered keeps its data.
    pub async fn remove(self: &Arc<Self>, key: &VolumeKey) -> Result<(), Error> {
        let (this, id) = (self.clone(), id_of(key)?);
        let work = async move {
            let Some(record) = this.load(id).await.map_err(Error::invalid)? else { return Ok(()) };
            this.delete(&record).await?;
            this.forget(id).await
        };
        self.in_turn(id, Box::pin(work)).await
    }

    fn volume(&self, id: HostVolumeId, if_new: Standing) -> Arc<Volume> {
        let new =
            || Arc::new(Volume { turn: Default::default(), standing: watch::Sender::new(if_new) });
        self.volumes.lock().entry(id).or_insert_with(new).clone()
    }

    /// The work goes on if its caller leaves, so that a retry waits for it.
    async fn in_turn<T: Send + 'static>(
        self: &Arc<Self>,
        id: HostVolumeId,
        work: BoxFuture<'static, Result<T, Error>>,
    ) -> Result<T, Error> {
        let (this, volume) = (self.clone(), self.volume(id, Standing::Absent));
        let (reply, answer) = oneshot::channel();
        self.background.spawn(async move {
            let outcome = {
                let _turn = volume.turn.lock().await;
                work.await
            };
            drop(volume);
            this.volumes.lock().retain(|_, volume| {
                Arc::strong_count(volume) > 1
                    || !volume.standing.is_closed()
                    || *volume.standing.borrow() != Standing::Absent
            });
            let _ = reply.send(outcome);
        });
        answer.await.unwrap_or_else(|_| Err(Error::interrupted("the agent is stopping")))
    }

    fn set_standing(&self, id: HostVolumeId, standing: Standing) {
        self.description.change(|info| match &standing {
            Standing::Broken(why) => {
                let why = &why[..why.floor_char_boundary(LONGEST_REASON)];
                info.storage.broken_volumes.insert(id.to_string().into(), why.into());
            }
            _ => drop(info.storage.broken_volumes.remove(id.to_string().as_str())),
        });
        let volume = self.volume(id, Standing::Unknown);
        volume
            .standing
            .send_if_modified(|old| std::mem::replace(old, standing.clone()) != standing);
    }

    async fn keep_restoring(self: Arc<Self>, id: HostVolumeId, volume: Arc<Volume>) {
        let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
        loop {
            let turn = volume.turn.lock().await;
            let last = volume.standing.borrow().clone();
            if matches!(last, Standing::Ready(_) | Standing::Absent) {
                return;
            }
            let standing = self.restore(id).await.unwrap_or_else(|error| {
                if last == Standing::Unknown {
                    tracing::warn!("cannot set up host volume {id}: {error}");
                }
                Standing::Broken(error.message)
            });
            self.set_standing(id, standing);
            drop(turn);
            tokio::time::sleep(backoff.next_jittered()).await;
        }
    }

    async fn restore(&self, id: HostVolumeId) -> Result<Standing, Error> {
        // The servers repeat a creation that was cut short, or undo it.
        let record = self.load(id).await.map_err(Error::invalid)?.filter(|record| record.is_made);
        let Some(mut record) = record else { return Ok(Standing::Absent) };
        if record.spec.plugin == MKDIR_PLUGIN {
            // An empty directory in its place would hide that the data's disk is not mounted.
            check_exists(&record.path)?;
            return Ok(Standing::Ready(record.path));
        }
        let path = PathBuf::from(self.create(&record, false).await?.path);
        if path != record.path {
            record.path.clone_from(&path);
            self.save(record).await?;
        }
        Ok(Standing::Ready(path))
    }

    async fn make_in_turn(
        &self,
        id: HostVolumeId,
        request: MakeHostVolume,
    ) -> Result<MadeHostVolume, Error> {
        let MakeHostVolume { key, spec, path, .. } = request;
        // The servers know all that a damaged record held, and a path only of a volume that exists.
        let old = self.load(id).await.ok().flatten().filter(|record| record.is_made);
        let is_new = old.is_none() && path.is_empty();
        let path = match &old {
            Some(old) => old.path.clone(),
            None if is_new => self.programs.volumes_dir.join(id.to_string()),
            None => path.into(),
        };
        let mut record = Record::new(id, key.namespace, spec, path);
        if is_new {
            self.save(record.clone()).await?;
        }
        let has_changed = old.is_some_and(|old| old.spec.parameters != record.spec.parameters);
        let made = match self.create(&record, is_new || has_changed).await {
            Err(error) if is_new && error.kind == waggon_protocol::ErrorKind::Invalid => {
                if let Err(error) = self.delete(&record).await {
                    tracing::warn!("cannot undo the creation of host volume {id}: {error}");
                }
                self.forget(id).await?;
                return Err(error);
            }
            outcome => outcome?,
        };
        (record.path, record.is_made) = (made.path.clone().into(), true);
        self.save(record).await?;
        self.set_standing(id, Standing::Ready(made.path.clone().into()));
        Ok(made)
    }

    fn calls_of(&self, record: &Record) -> Arc<Semaphore> {
        let mut calls = self.calls.lock();
        calls
            .entry(record.spec.plugin.clone())
            .or_insert_with(|| Semaphore::new(CALLS_AT_ONCE).into())
            .clone()
    }

    async fn create(&self, record: &Record, applies_anew: bool) -> Result<MadeHostVolume, Error> {
        let _call = self.calls_of(record).acquire_owned().await;
        let path = record.path.clone();
        match &*record.spec.plugin {
            "" => check_exists(&path)?,
            MKDIR_PLUGIN => {
                let failure =
                    |why: String| Error::invalid(format!("plugin \"mkdir\" failed: {why}"));
                let ownership = Ownership::of(&record.spec.parameters).map_err(failure)?;
                let made = off_thread(move || mkdir::create(&path, &ownership, applies_anew)).await;
                made.map_err(|error| failure(format!("{}: {error}", record.path.display())))?;
            }
            _ => return self.programs.create(record, &self.description.get()).await,
        }
        Ok(MadeHostVolume { path: record.path.to_string_lossy().into_owned(), bytes: 0 })
    }

    async fn delete(&self, record: &Record) -> Result<(), Error> {
        let _call = self.calls_of(record).acquire_owned().await;
        let path = record.path.clone();
        match &*record.spec.plugin {
            "" => Ok(()),
            // Some of the data may be gone by a failure, so that is no refusal.
            MKDIR_PLUGIN => off_thread(move || waggon_allocdir::remove_tree(&path))
                .await
                .map_err(|error| Error::interrupted(format!("{}: {error}", record.path.display()))),
            _ => self.programs.delete(record, &self.description.get()).await,
        }
    }

    async fn load(&self, id: HostVolumeId) -> Result<Option<Record>, String> {
        let records = self.records.clone();
        let cure = "`volume create` with the volume's `id` writes it again";
        off_thread(move || records.load(id)).await.map_err(|error| format!("{error}; {cure}"))
    }

    async fn save(&self, record: Record) -> Result<(), Error> {
        let records = self.records.clone();
        let saved = off_thread(move || records.save(&record)).await;
        saved.map_err(|error| Error::internal(format!("cannot store the volume's record: {error}")))
    }

    async fn forget(&self, id: HostVolumeId) -> Result<(), Error> {
        let records = self.records.clone();
        let removed = off_thread(move || records.remove(id)).await;
        removed.map_err(|error| {
            Error::internal(format!("cannot remove the volume's record: {error}"))
        })?;
        self.set_standing(id, Standing::Absent);
        Ok(())
    }
}

fn check_exists(path: &Path) -> Result<(), Error> {
    let missing =
        |error| Error::invalid(StepError::shorten(&format!("{}: {error}", path.display())));
    path.metadata().map(drop).map_err(missing)
}

/// Reads bytes as a record and as a plugin's output, and tells whether either was accepted.
pub fn fuzz(input: &[u8]) -> bool {
    Record::decode(input).is_ok() | Printed::decode(&String::from_utf8_lossy(input)).is_some()
}
