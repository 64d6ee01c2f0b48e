//! The cores that tasks have reserved, for the drivers whose tasks lie outside the node's cgroups.
//!
//! A process leaves a reserved core by itself, with the shared cpuset. A container must be moved.

use std::collections::BTreeSet;
use std::io;

use tokio::sync::watch;

use super::Supervisors;
use crate::RunId;

impl Supervisors {
    pub(crate) fn reserved_cores(&self) -> watch::Receiver<BTreeSet<u16>> {
        self.reserved_cores.subscribe()
    }

    /// Call it whenever a reservation may have come or gone.
    pub(super) fn publish_reserved_cores(&self) {
        let Some(cgroups) = self.cgroups() else { return };
        // It reads under the channel's lock, so that an older view is never published last.
        self.reserved_cores.send_if_modified(|known| match cgroups.reserved_cores() {
            Ok(cores) => std::mem::replace(known, cores) != *known,
            Err(error) => {
                tracing::warn!("cannot read which cores are reserved: {error}");
                false
            }
        });
    }

    pub(crate) fn reserve_cores(&self, run: &RunId, cores: &BTreeSet<u16>) -> io::Result<()> {
        if let Some(cgroups) = self.cgroups().filter(|_| !cores.is_empty()) {
            cgroups.reserve_for_container(run, cores)?;
            self.publish_reserved_cores();
        }
        Ok(())
    }

    pub(crate) fn release_cores(&self, run: &RunId) {
        match self.cgroups().map(|cgroups| cgroups.release_for_container(run)) {
            None | Some(Ok(false)) => {}
            Some(Ok(true)) => self.publish_reserved_cores(),
            Some(Err(error)) => tracing::warn!(%run, "cannot give its cores back: {error}"),
        }
    }
}
