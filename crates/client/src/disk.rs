//! Passes an allocation's `alloc/data` and each task's `local` on to its successor.
//!
//! Promise: on one node the directories are renamed, so it takes no time and can be repeated. Between
//! nodes they travel as a tar stream through the servers, and never sit whole in memory.

use std::io::{self, BufWriter, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use cap_std::fs::{Dir, MetadataExt};
use futures::{StreamExt, TryStreamExt, stream};
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};
use tokio_util::sync::CancellationToken;
use waggon_model::job::Group;
use waggon_protocol::alloc_control::{ExportDisk, FetchPreviousDisk};
use waggon_protocol::{Allowed, Error, ErrorKind, Items, Options};

use crate::alloc_dir::{AllocDir, DATA, LOCAL, by_handle};
use crate::allocs::Resident;
use crate::blocking;
use crate::node::Node;
use crate::unpack::{Origin, Unpacker};

/// Large enough to fill a network, small enough that a slow peer holds little.
const CHUNK_BYTES: usize = 64 * 1024;
/// Each level holds two descriptors and a stack frame, and real data is nowhere near so deep.
const MAX_DEPTH: usize = 256;

fn kept_dirs(group: &Group) -> Vec<PathBuf> {
    let locals = group.tasks.iter().map(|task| Path::new(task.name.as_str()).join(LOCAL));
    locals.chain([DATA.into()]).collect()
}

fn is_real_dir(root: &Dir, path: &Path) -> bool {
    root.symlink_metadata(path).is_ok_and(|metadata| metadata.is_dir())
}

pub(crate) fn take_over(from: &AllocDir, to: &AllocDir, group: &Group) -> io::Result<()> {
    // One that never started has no directory.
    let Ok(old) = from.open() else { return Ok(()) };
    group.tasks.iter().try_for_each(|task| to.make_task_dir(&task.name).map(drop))?;
    let new = to.open()?;
    let mut present = kept_dirs(group).into_iter().filter(|path| is_real_dir(&old, path));
    present.try_for_each(|path| old.rename(&path, &new, &path))
}

pub(crate) async fn fetch(node: &Node, resident: &Resident) -> Result<(), Error> {
    let request =
        FetchPreviousDisk { node: node.id, secret: node.secret.clone(), alloc: resident.id };
    let ((), chunks) = node.servers.open(request, Options::default()).await?;
    let mut archive = SyncIoBridge::new(StreamReader::new(chunks.map_err(io::Error::other)));
    let (dir, assigned, cancel) =
        (resident.dir.clone(), resident.assigned(), CancellationToken::new());
    let _guard = cancel.clone().drop_guard();
    let unpack = move || {
        assigned
            .group()
            .tasks
            .iter()
            .try_for_each(|task| dir.make_task_dir(&task.name).map(drop))?;
        let mut unpacker = Unpacker {
            root: dir.open()?,
            into: ".".into(),
            subdir: PathBuf::new(),
            single_file: false,
            origin: Origin::PreviousAlloc,
            bytes_left: u64::MAX,
            files_left: u64::MAX,
            cancel,
            written: 0,
            modified: None,
        };
        unpacker.tar(&mut archive)?;
        // A sender that fails still ends its archive, and says why after that.
        io::copy(&mut archive, &mut io::sink()).map(drop)
    };
    blocking(unpack).await.map_err(Error::interrupted)
}

pub(crate) async fn export(
    node: Arc<Node>,
    it: Allowed<ExportDisk>,
) -> Result<((), Items<Bytes>), Error> {
    let resident = node.allocs.get(it.alloc)?;
    if !resident.has_ended() {
        return Err(Error::new(ErrorKind::Unavailable, "the previous allocation is still running"));
    }
    let root = resident.dir.open().map_err(|_| Error::not_found("allocation directory"))?;
    let (writer, reader) = tokio::io::duplex(CHUNK_BYTES);
    let writer = BufWriter::with_capacity(CHUNK_BYTES, SyncIoBridge::new(writer));
    let packing = tokio::task::spawn_blocking(move || {
        let mut archive = tar::Builder::new(writer);
        for path in
            kept_dirs(resident.assigned().group()).iter().filter(|path| is_real_dir(&root, path))
        {
            pack(&mut archive, &root, path, path)?;
        }
        io::Write::flush(&mut archive.into_inner()?)
    });
    // A failure follows the data, so that a short archive is never taken for a whole one.
    let failure = stream::once(packing)
        .filter_map(|packed| async { packed.unwrap_or_else(|it| Err(it.into())).err().map(Err) });
    let chunks = ReaderStream::with_capacity(reader, CHUNK_BYTES).chain(failure);
    Ok(((), chunks.map_err(Error::internal).boxed()))
}

/// Adds `name` in `dir` as `path`. Sockets, pipes and devices are left behind.
fn pack(
    archive: &mut tar::Builder<impl io::Write>,
    dir: &Dir,
    name: &Path,
    path: &Path,
) -> io::Result<()> {
    if path.components().count() > MAX_DEPTH {
        return Err(io::Error::other(format!("directories are nested more than {MAX_DEPTH} deep")));
    }
    let metadata = dir.symlink_metadata(name)?;
    let mut header = tar::Header::new_gnu();
    header.set_mode(metadata.mode() & 0o7777);
    header.set_uid(metadata.uid().into());
    header.set_gid(metadata.gid().into());
    header.set_mtime(metadata.mtime().try_into().unwrap_or(0));
    header.set_size(0);
    if metadata.is_file() {
        header.set_size(metadata.len());
        archive.append_data(&mut header, path, dir.open(name)?.take(metadata.len()))
    } else if metadata.is_symlink() {
        header.set_entry_type(tar::EntryType::Symlink);
        archive.append_link(&mut header, path, std::fs::read_link(by_handle(dir).join(name))?)
    } else if metadata.is_dir() {
        header.set_entry_type(tar::EntryType::Directory);
        archive.append_data(&mut header, path, io::empty())?;
        let below = dir.open_dir(name)?;
        below.entries()?.try_for_each(|entry| {
            let name = entry?.file_name();
            pack(archive, &below, name.as_ref(), &path.join(&name))
        })
    } else {
        Ok(())
    }
}
