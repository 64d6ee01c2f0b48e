//! The dynamic host volumes that an allocation has claimed.
//!
//! A task waits for a volume that is not set up, and is not charged a restart.

use std::sync::Arc;

use waggon_drivers::TaskSpec;
use waggon_host_volumes::HostVolumes;
use waggon_model::job::VolumeType;
use waggon_model::storage::Source;
use waggon_task::{Failure, TaskContext, TaskEnv, events};

use super::{Preparation, ReleaseError, Run, Step, Updates};
use crate::allocs::{Allocs, LocalAlloc};

pub(crate) struct DynamicVolumeStep {
    pub volumes: Arc<HostVolumes>,
    pub allocs: Arc<Allocs>,
}

impl Step for DynamicVolumeStep {
    const NAME: &'static str = "dynamic_volumes";

    fn build(&self, _: &TaskContext) -> Result<(), Failure> {
        Ok(())
    }

    async fn prepare(&self, start: &mut Preparation) -> Result<(), Failure> {
        let task = start.task.clone();
        let alloc = &task.assigned.alloc;
        for claim in alloc.held.volumes.iter().filter(|claim| claim.source == Source::Host) {
            let key = claim.key(&alloc.job);
            // The servers count an allocation as ended once it is lost, and its task may still run.
            for (other, usage) in self.allocs.users_of_host_volume(&key) {
                let is_earlier = other.assigned().alloc.create_index < alloc.create_index;
                if is_earlier && claim.usage.conflicts_with(usage, VolumeType::Host, true) {
                    let (id, other_id) = (&key.id, other.id.short());
                    let why =
                        format!("Waiting for host volume {id}: allocation {other_id} still writes");
                    task.note(events::setup(why));
                    other.ended().await;
                }
            }
            let path = self.volumes.path_of(&key, |news| task.note(events::setup(news))).await;
            start
                .claimed
                .push((claim.clone(), path.map_err(|error| Failure::permanent(error.message))?));
        }
        Ok(())
    }

    async fn configure(
        &self,
        _: &Preparation,
        _: &TaskEnv,
        _: &mut TaskSpec,
    ) -> Result<(), Failure> {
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
