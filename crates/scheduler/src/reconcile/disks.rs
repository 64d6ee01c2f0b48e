//! Whether an heir is expected for each sticky disk. Only the reconciler knows which places will be
//! filled again, so it sets the claim of each place's last allocation.

use std::collections::BTreeSet;

use waggon_model::{AllocId, DiskClaim};
use waggon_state::State;

use super::Wanted;

/// The claims that have to change.
pub(super) fn claims(state: &State, wanted: &Wanted<'_>) -> Vec<(AllocId, Option<DiskClaim>)> {
    let claimants: Vec<_> =
        wanted.allocs.iter().filter(|alloc| alloc.disk.is_some() && alloc.next.is_none()).collect();
    if claimants.is_empty() {
        return Vec::new();
    }
    let stops = wanted.groups.iter().flat_map(|group| &group.stops).chain(&wanted.orphans);
    let stopping: BTreeSet<_> = stops.map(|(alloc, _)| alloc.id).collect();
    let mut replaced = BTreeSet::<AllocId>::new();
    let mut parked = BTreeSet::<AllocId>::new();
    for group in wanted.groups.iter().filter(|wanted| wanted.spec.group.ephemeral_disk.is_sticky())
    {
        replaced.extend(group.slots.iter().filter_map(|slot| Some(slot.previous?.id)));
        replaced.extend(&group.awaiting_heir);
        parked.extend(&group.parked);
    }
    let changes = claimants.into_iter().filter_map(|alloc| {
        let runs_on = alloc.is_live() && !stopping.contains(&alloc.id);
        let claim = if state.is_of_purged_job(alloc) {
            None
        } else if runs_on || replaced.contains(&alloc.id) {
            Some(DiskClaim::Needed)
        } else if parked.contains(&alloc.id) {
            Some(DiskClaim::Parked)
        } else {
            Some(DiskClaim::Spare)
        };
        (claim != alloc.disk_claim()).then_some((alloc.id, claim))
    });
    changes.collect()
}
