//! The dynamic host volumes that an allocation has claimed.
//!
//! A task waits for a volume that is not set up, and is not charged a restart.

use std::sync::Arc;

use waggon_drivers::TaskSpec;
use waggon_host_volumes::HostVolumes;
use waggon_model::storage::Source;
use waggon_task::{Failure, TaskContext, TaskEnv, events};

use super::{Preparation, ReleaseError, Run, Step, Updates};
use crate::allocs::LocalAlloc;

pub(crate) struct DynamicVolumeStep(pub Arc<HostVolumes>);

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
            let path = self.0.path_of(&key, |news| task.note(events::setup(news))).await;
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
