//! The CSI volumes that an allocation has claimed.
//!
//! Promise: no task starts until every volume of its group is mounted, and it is not charged a
//! restart for the wait. The allocation's end is reported whatever the plugin does.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use waggon_csi::{MountRequest, Volumes};
use waggon_drivers::TaskSpec;
use waggon_model::storage::{Claim, Source};
use waggon_task::{Failure, TaskContext, TaskEnv, events};

use super::{Preparation, ReleaseError, Run, Step, Updates};
use crate::allocs::{Desired, LocalAlloc};
use crate::lifecycle::Wanted;

/// A plugin unmounts within this time, so a drain stops it afterwards. The end of the allocation is
/// not kept from the servers for longer, and the unmount goes on.
const PATIENCE: Duration = Duration::from_secs(2);
/// A healthy plugin mounts a volume within this time. A replacement waits for it.
const POSTSTOP_PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct CsiVolumeStep(pub Arc<Volumes>);

fn request(task: &TaskContext, claim: &Claim, env: &TaskEnv) -> Option<MountRequest> {
    let Source::Csi { plugin } = &claim.source else { return None };
    let (alloc, block) = (&task.assigned.alloc, task.assigned.group().volumes.get(&*claim.label));
    let options = block.and_then(|block| block.mount_options.as_ref());
    Some(MountRequest {
        alloc: alloc.id,
        volume: claim.key(&alloc.job),
        plugin: plugin.clone(),
        usage: claim.usage,
        options: options.map(|options| env.resolved(options)).unwrap_or_default(),
    })
}

/// A stop drops the preparation of every task but a poststop one, which must not wait for ever.
async fn long_after_stop(alloc: &LocalAlloc) {
    let is_stopped = |desired: &Desired| matches!(desired.wanted, Wanted::Stopped | Wanted::Gone);
    let _ = alloc.desired.subscribe().wait_for(is_stopped).await;
    tokio::time::sleep(POSTSTOP_PATIENCE).await;
}

impl Step for CsiVolumeStep {
    const NAME: &'static str = "csi_volumes";

    fn build(&self, _: &TaskContext) -> Result<(), Failure> {
        Ok(())
    }

    async fn prepare(&self, start: &mut Preparation) -> Result<(), Failure> {
        let task = start.task.clone();
        let claims = &task.assigned.alloc.held.volumes;
        if claims.is_empty() {
            return Ok(());
        }
        let env = start.env();
        let requests = Vec::from_iter(claims.iter().filter_map(|it| request(&task, it, &env)));
        drop(env);
        let tell = |news| task.note(events::setup(news));
        let mounts = requests.iter().map(|request| self.0.mount(request, &tell).boxed());
        let paths = tokio::select! {
            biased;
            paths = join_all(mounts) => paths,
            () = long_after_stop(&start.alloc) => {
                return Err(Failure::permanent("the allocation is stopped, and its volumes are not mounted"));
            }
        };
        let of_csi = claims.iter().filter(|claim| claim.source != Source::Host);
        start.claimed.extend(of_csi.cloned().zip(paths));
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

    async fn release(&self, local: &LocalAlloc) -> Result<(), ReleaseError> {
        let (alloc, ended) = (local.assigned().alloc, [local.id]);
        let claims = alloc.held.volumes.iter().filter(|claim| claim.source != Source::Host);
        let unmounts = claims.map(|claim| {
            let volume = claim.key(&alloc.job);
            async move {
                let unmounted =
                    tokio::time::timeout(PATIENCE, self.0.unmount(&volume, &ended)).await;
                let why = match unmounted {
                    Ok(Ok(())) => return Ok(()),
                    Ok(Err(error)) => error.to_string(),
                    Err(_) => "its plugin has not answered yet".to_owned(),
                };
                Err(ReleaseError::new("unmount a volume", format!("{volume}: {why}")))
            }
            .boxed()
        });
        join_all(unmounts).await.into_iter().collect()
    }
}
