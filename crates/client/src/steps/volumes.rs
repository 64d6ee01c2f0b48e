//! A task's `volume_mount` blocks, from the volumes that earlier steps have made ready and from
//! the host volumes in the node's config.

use std::collections::BTreeMap;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;

use smol_str::SmolStr;
use waggon_drivers::{Mount, Propagation, TaskSpec};
use waggon_model::HostVolume;
use waggon_model::job::{AttachmentMode, PropagationMode, VolumeMount};
use waggon_task::{Failure, TaskContext, TaskEnv};

use super::{Preparation, ReleaseError, Run, Step, Updates};
use crate::allocs::LocalAlloc;

pub(crate) struct VolumeStep {
    pub host_volumes: BTreeMap<SmolStr, HostVolume>,
}

impl VolumeStep {
    fn mount(
        &self,
        task: &TaskContext,
        mount: &VolumeMount,
        env: &TaskEnv,
    ) -> Result<Mount, Failure> {
        let volumes = env.resolved(&task.assigned.group().volumes);
        let claim = volumes.get(&mount.volume);
        let claim = claim.ok_or_else(|| {
            Failure::permanent(format!("the group has no volume {:?}", mount.volume))
        })?;
        let source = match claim.per_alloc {
            true => format!("{}[{}]", claim.source, task.assigned.alloc.index),
            false => claim.source.clone(),
        };
        let volume = self.host_volumes.get(source.as_str());
        let volume = volume.ok_or_else(|| {
            Failure::permanent(format!("this node has no host volume {source:?}"))
        })?;
        Ok(task_mount(mount, volume.path.clone().into(), volume.read_only || claim.read_only))
    }
}

/// Returns what a `volume_mount` block makes of a volume at `host_path`.
fn task_mount(block: &VolumeMount, host_path: PathBuf, read_only: bool) -> Mount {
    Mount {
        host_path,
        task_path: block.destination.clone().into(),
        read_only: read_only || block.read_only,
        selinux_label: Some(block.selinux_label.clone()).filter(|label| !label.is_empty()),
        propagation: match block.propagation_mode {
            PropagationMode::Private => Propagation::Private,
            PropagationMode::HostToTask => Propagation::HostToTask,
            PropagationMode::Bidirectional => Propagation::Bidirectional,
        },
    }
}

impl Step for VolumeStep {
    const NAME: &'static str = "host_volumes";

    fn build(&self, _: &TaskContext) -> Result<(), Failure> {
        Ok(())
    }

    async fn prepare(&self, _: &mut Preparation) -> Result<(), Failure> {
        Ok(())
    }

    async fn configure(
        &self,
        start: &Preparation,
        env: &TaskEnv,
        spec: &mut TaskSpec,
    ) -> Result<(), Failure> {
        for mount in &env.resolved(&start.task.task().volume_mounts) {
            let Some((claim, path)) = start.claimed.iter().find(|it| it.0.label == mount.volume)
            else {
                spec.mounts.push(self.mount(&start.task, mount, env)?);
                continue;
            };
            let is_device = claim.usage.capability.attachment == AttachmentMode::BlockDevice
                && path.metadata().is_ok_and(|found| found.file_type().is_block_device());
            let mount = task_mount(mount, path.clone(), claim.usage.read_only);
            if is_device { &mut spec.block_devices } else { &mut spec.mounts }.push(mount);
        }
        Ok(())
    }

    fn watch(&self, _: &Run<'_>) -> Option<Updates> {
        None
    }

    async fn recover(&self, _: &LocalAlloc) {}

    async fn release(&self, _: &LocalAlloc) -> Result<(), ReleaseError> {
        Ok(())
    }
}
