//! The host's side of a volume: its mount points, and what the kernel shows at them.
//!
//! Promise: only empty directories and empty files are removed. A plugin can write to its
//! directory, so no link in there is followed out of it.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cap_std::fs::Dir;
use rustix::mount::UnmountFlags;
use waggon_allocdir::blocking;
use waggon_model::AllocId;
use waggon_model::storage::VolumeKey;

use crate::error::CsiError;
use crate::layout::{self, Layout, PER_ALLOC, STAGING};
use crate::mount_table;

/// A file system that takes longer is slow or cut off, and mounting it again would not help.
const PATIENCE: Duration = Duration::from_secs(2);

/// Why a task cannot be given a path.
#[derive(Debug, thiserror::Error)]
pub(super) enum NotMounted {
    #[error(
        "nothing is mounted at {}. The plugin must be allowed to mount, and its \
         stage_publish_base_dir must be where it does so", .0.display()
    )]
    Absent(PathBuf),
    #[error("{} shows the staging directory, at which nothing is mounted", .0.display())]
    Unstaged(PathBuf),
    #[error("the mount at {} does not work: {}", .0.display(), .1)]
    Broken(PathBuf, io::Error),
}

/// Checks that `target` shows `volume`.
pub(super) async fn check(target: PathBuf, volume: &VolumeKey) -> Result<(), NotMounted> {
    let broken = |error| NotMounted::Broken(target.clone(), error);
    let table = blocking(mount_table::read).await.map_err(broken)?;
    let Some(mount) = table.into_iter().rfind(|mount| mount.path == target) else {
        return Err(NotMounted::Absent(target));
    };
    let staging = Path::new(STAGING).join(layout::volume_dir(volume));
    if mount.root.parent().is_some_and(|parent| parent.ends_with(staging)) {
        return Err(NotMounted::Unstaged(target));
    }
    // A FUSE mount stays in the table after its plugin has died.
    let asked = blocking(move || Ok(rustix::fs::statfs(&mount.path)?));
    match tokio::time::timeout(PATIENCE, asked).await {
        Ok(Err(error)) if error.kind() != io::ErrorKind::PermissionDenied => Err(broken(error)),
        _ => Ok(()),
    }
}

/// Makes `path` below a plugin's directory.
pub(super) async fn make_dir(plugin_dir: PathBuf, path: PathBuf) -> Result<(), CsiError> {
    let shown = plugin_dir.join(&path);
    let made = blocking(move || match open(&plugin_dir)?.create_dir_all(&path) {
        // A mount is there whose file system does not answer.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made,
    });
    made.await
        .map_err(|why| CsiError::local(format_args!("cannot make {}: {why}", shown.display())))
}

/// Removes a mount point and those of its parents that are empty.
pub(super) async fn remove_mount_point(plugin_dir: PathBuf, path: String) {
    let removal = move || {
        let dir = open(&plugin_dir)?;
        // The mount point of a block device is a file.
        if dir.symlink_metadata(&path).is_ok_and(|found| found.is_file() && found.len() == 0) {
            dir.remove_file(&path)?;
        }
        // Other volumes are being staged in `staging/NAMESPACE`, so that stays.
        let kept = if path.starts_with(STAGING) { 2 } else { 1 };
        let own = Path::new(&path).ancestors().take_while(|it| it.components().count() > kept);
        own.for_each(|path| drop(dir.remove_dir(path)));
        Ok(())
    };
    let _ = blocking(removal).await;
}

fn open(dir: &Path) -> io::Result<Dir> {
    Dir::open_ambient_dir(dir, cap_std::ambient_authority())
}

/// A mount at or below one of a volume's paths.
pub(super) struct Found {
    pub path: PathBuf,
    /// The allocation that it is for. A staging path has none.
    pub alloc: Option<AllocId>,
}

/// Finds a volume's mounts in every plugin's directory, the deepest and latest first.
pub(super) async fn mounts_of(layout: &Layout, volume: &VolumeKey) -> Result<Vec<Found>, CsiError> {
    let table = blocking(mount_table::read).await;
    let table = table.map_err(|why| CsiError::local(format_args!("cannot list mounts: {why}")))?;
    let own = layout::volume_dir(volume);
    let found = |mount: mount_table::Entry| {
        let mut parts = mount.path.strip_prefix(layout.root()).ok()?.iter();
        let alloc = match parts.nth(2)?.to_str()? {
            STAGING => None,
            PER_ALLOC => Some(parts.next()?.to_str()?.parse().ok()?),
            _ => return None,
        };
        parts.as_path().starts_with(&own).then(|| Found { path: mount.path.clone(), alloc })
    };
    let mut all = Vec::from_iter(table.into_iter().rev().filter_map(found));
    all.sort_by_key(|found| std::cmp::Reverse(found.path.components().count()));
    Ok(all)
}

impl Found {
    /// It is not lazy, so success means that the file system has been written out.
    pub(super) async fn unmount(self) -> Result<(), CsiError> {
        let path = self.path.clone();
        let unmounted =
            blocking(move || Ok(rustix::mount::unmount(&path, UnmountFlags::NOFOLLOW)?));
        let path = self.path.display();
        unmounted
            .await
            .map_err(|why| CsiError::local(format_args!("{path} is still mounted: {why}")))
    }
}
