//! What a container mounts: its own directories, the group's volumes, and what its `config` names.
//!
//! Promise: unless the node enables volumes, a path from the job leads nowhere outside its
//! allocation, not by `..` and not by a link that is there when the container is made.

use std::path::{Component, Path, PathBuf};

use bollard::models::{
    DeviceMapping, Mount, MountBindOptions, MountBindOptionsPropagationEnum as Spread,
    MountTmpfsOptions, MountType, MountVolumeOptions, MountVolumeOptionsDriverConfig,
};

use super::ContainerOptions;

use crate::{KeyError, Keys, Propagation, TaskSpec};

const DISABLED: &str =
    "volumes are not enabled on this node (volumes.enabled in the plugin's config)";

/// The source of `SOURCE:TARGET[:OPTIONS]`, and the rest.
pub(super) fn split(volume: &str) -> Result<(&str, &str), String> {
    let parts =
        volume.split_once(':').filter(|(source, rest)| !source.is_empty() && !rest.is_empty());
    parts.ok_or_else(|| format!("has {volume:?}, and not SOURCE:TARGET or SOURCE:TARGET:OPTIONS"))
}

/// One `mount` block.
pub(super) fn read(keys: &mut Keys) -> Result<Mount, KeyError> {
    let typ = match keys.text("type")?.as_deref() {
        None | Some("volume") => MountType::VOLUME,
        Some("bind") => MountType::BIND,
        Some("tmpfs") => MountType::TMPFS,
        Some(_) => return Err(keys.refuse("type", "must be \"bind\", \"volume\" or \"tmpfs\"")),
    };
    let bind_options = keys.within("bind_options", |block| {
        let propagation =
            block.word("propagation", "a mode such as \"rprivate\" or \"rshared\"")?;
        Ok(MountBindOptions { propagation, ..MountBindOptions::default() })
    })?;
    let volume_options = keys.within("volume_options", |block| {
        let driver_config = block.within("driver_config", |driver| {
            let (name, options) = (driver.text("name")?, Some(driver.map("options")?));
            Ok(MountVolumeOptionsDriverConfig { name, options })
        })?;
        let (no_copy, labels) = (block.flag("no_copy")?, Some(block.map("labels")?));
        Ok(MountVolumeOptions { no_copy, labels, driver_config, subpath: None })
    })?;
    let tmpfs_options = keys.within("tmpfs_options", |block| {
        Ok(MountTmpfsOptions {
            size_bytes: block.number("size")?,
            mode: block.number("mode")?,
            options: None,
        })
    })?;
    let (source, target) = (keys.text("source")?, keys.required("target")?);
    Ok(Mount {
        read_only: keys.flag("readonly")?,
        target: Some(target),
        source,
        // The engine refuses the options of another type, and Nomad leaves them out.
        bind_options: bind_options.filter(|_| typ == MountType::BIND),
        volume_options: volume_options.filter(|_| typ == MountType::VOLUME),
        tmpfs_options: tmpfs_options.filter(|_| typ == MountType::TMPFS),
        typ: Some(typ),
        ..Mount::default()
    })
}

pub(super) struct Volumes<'a> {
    pub options: &'a ContainerOptions,
    pub task: &'a TaskSpec,
}

impl Volumes<'_> {
    /// With a `volume_driver`, a relative source is the name of one of its volumes.
    pub(super) fn binds(
        &self,
        volumes: &[String],
        has_driver: bool,
    ) -> Result<Vec<String>, String> {
        let task = self.task;
        let mut binds = vec![
            format!("{}:/alloc", task.shared_dir.display()),
            format!("{}:/local", task.task_dir.join("local").display()),
            format!("{}:/secrets", task.task_dir.join("secrets").display()),
        ];
        for volume in volumes {
            let (source, rest) = split(volume)?;
            let source = match has_driver && !source.contains('/') {
                true if self.options.allows_volumes => source.to_owned(),
                true => return Err(format!("names the volume {source:?}, but {DISABLED}")),
                false => self.host_path(source)?,
            };
            // The engine refuses two mounts at one place, and the job's is the one that it means.
            let target = rest.split(':').next().map(|target| target.trim_end_matches('/'));
            binds.retain(|bind| bind.split(':').nth(1) != target);
            binds.push(format!("{source}:{rest}"));
        }
        if let Some(label) = &self.options.selinux_label {
            for bind in &mut binds {
                let separator = if bind.split(':').count() > 2 { ',' } else { ':' };
                *bind = format!("{bind}{separator}{label}");
            }
        }
        Ok(binds)
    }

    pub(super) fn mount(&self, mut mount: Mount) -> Result<Mount, String> {
        let source = mount.source.as_deref().unwrap_or_default();
        match mount.typ {
            Some(MountType::BIND) => mount.source = Some(self.host_path(source)?),
            Some(MountType::VOLUME) if !self.options.allows_volumes => {
                return Err(format!("names the volume {source:?}, but {DISABLED}"));
            }
            _ => {}
        }
        Ok(mount)
    }

    pub(super) fn host_path(&self, source: &str) -> Result<String, String> {
        let path = self.task.task_dir.join(source);
        let real = real_path(&path);
        let own = real_path(self.task.task_dir.parent().unwrap_or(&self.task.task_dir));
        // The allocation's own directory holds files that only the agent may replace.
        if self.options.allows_volumes || (real.starts_with(&own) && real != own) {
            let is_hosts = Path::new(source).is_absolute() && self.options.allows_volumes;
            Ok(if is_hosts { source.to_owned() } else { real.display().to_string() })
        } else {
            Err(format!("has {source:?}, which is outside the allocation, but {DISABLED}"))
        }
    }
}

/// Follows every link, also in a path whose end does not exist yet.
fn real_path(path: &Path) -> PathBuf {
    let mut real = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => drop(real.pop()),
            _ => real.push(part),
        }
        // A link that leads nowhere yet could lead anywhere, so it counts as leading out.
        let is_link = real.is_symlink();
        real = real.canonicalize().unwrap_or_else(|_| match is_link {
            true => Path::new("/").join(real.read_link().unwrap_or_default()),
            false => real.clone(),
        });
    }
    real
}

fn spread(mount: &crate::Mount) -> Spread {
    match mount.propagation {
        Propagation::Private => Spread::RPRIVATE,
        Propagation::HostToTask => Spread::RSLAVE,
        Propagation::Bidirectional => Spread::RSHARED,
    }
}

fn target(mount: &crate::Mount) -> String {
    Path::new("/").join(&mount.task_path).display().to_string()
}

/// A host volume, or a file that the driver provides.
pub(super) fn bind(mount: &crate::Mount) -> Mount {
    // If the mode is left unset, the engine picks the one that its own data directory needs.
    let propagation = Some(spread(mount)).filter(|mode| *mode != Spread::RPRIVATE);
    Mount {
        typ: Some(MountType::BIND),
        source: Some(mount.host_path.display().to_string()),
        target: Some(target(mount)),
        read_only: Some(mount.read_only),
        bind_options: Some(MountBindOptions { propagation, ..MountBindOptions::default() }),
        ..Mount::default()
    }
}

/// The host's `/dev`, in which a storage plugin finds the disks that are attached later.
pub(super) fn host_devices() -> crate::Mount {
    crate::Mount {
        host_path: "/dev".into(),
        task_path: "/dev".into(),
        read_only: false,
        propagation: Propagation::Private,
        selinux_label: None,
    }
}

/// Unlike a mount of its node, this lets a container that is not privileged open a device.
pub(super) fn block_device(device: &crate::Mount) -> DeviceMapping {
    DeviceMapping {
        path_on_host: Some(device.host_path.display().to_string()),
        path_in_container: Some(target(device)),
        cgroup_permissions: Some(if device.read_only { "r" } else { "rw" }.to_owned()),
    }
}

/// Only the older, textual form of a mount can have an SELinux label.
pub(super) fn relabelled(mount: &crate::Mount) -> Option<String> {
    let label = if mount.selinux_label.as_ref()? == "Z" { "Z" } else { "z" };
    let (source, access) = (mount.host_path.display(), if mount.read_only { "ro" } else { "rw" });
    Some(format!("{source}:{}:{access},{label},{}", target(mount), spread(mount)))
}
