//! Sticky claims, which bind each place of a group to the host volume that it first had.
//!
//! One outlasts its job's stop and collection, because the data does. It ends with a purge, with
//! its volume, or by an operator's order.

use std::sync::Arc;

use waggon_model::storage::{Claim, Source, StickyClaim, StickyKey, VolumeKey};
use waggon_model::{Alloc, ClaimId, JobKey, Namespace, NodeId};

use super::Claimant;
use super::fit::sticky_key;
use crate::txn::Txn;
use crate::{Refusal, State};

impl State {
    /// Tells whether the claim's block is `sticky`. Each node has a system job's place anyway.
    pub(super) fn is_sticky(&self, alloc: &Alloc, claim: &Claim) -> bool {
        let job = self.revision(alloc.revision).filter(|job| !job.kind.is_system());
        let group = job.and_then(|job| job.group(alloc.group.as_str()));
        let block = group.and_then(|group| group.volumes.get(claim.label.as_str()));
        claim.source == Source::Host && block.is_some_and(|block| block.sticky)
    }

    /// Gives the node of the volume with this name that an allocation had before its block became
    /// `sticky`. Its heir must be bound to that volume, where its data is.
    pub fn node_before_sticky(&self, alloc: &Alloc, name: &str) -> Option<NodeId> {
        let claims = alloc.held.volumes.iter().filter(|claim| claim.source == Source::Host);
        let unbound = claims.filter(|claim| !self.is_sticky(alloc, claim));
        let mut volumes = unbound.filter_map(|claim| self.host_volume(&claim.key(&alloc.job)));
        volumes.find(|volume| volume.spec.name == name).map(|volume| volume.node)
    }

    /// Lists the places that are bound to a host volume.
    pub fn sticky_claims_on(
        &self,
        volume: &VolumeKey,
    ) -> impl Iterator<Item = &StickyKey> + use<'_> {
        self.indexes.storage.sticky_places.get(volume).into_iter().flatten()
    }
}

impl Txn<'_> {
    pub(super) fn bind_if_sticky(&mut self, alloc: &Alloc, claim: &Claim) {
        let volume = self.state.host_volume(&claim.key(&alloc.job));
        let Some(volume) = volume.filter(|_| self.state.is_sticky(alloc, claim)) else { return };
        let place =
            Claimant { job: &alloc.job, group: &alloc.group, index: alloc.index, leaving: None };
        let key = sticky_key(place, &volume.spec.name);
        let old = self.state.sticky_claims.get(&key).map(|old| (old.id, old.create_index));
        let (id, create_index) = old.unwrap_or_else(|| (self.ids.id(), self.index));
        let (volume, modify_index) = (claim.volume.clone(), self.index);
        self.put(&Arc::new(StickyClaim {
            id,
            key,
            volume,
            alloc: alloc.id,
            create_index,
            modify_index,
        }));
    }

    pub(super) fn delete_sticky_claim(
        &mut self,
        namespace: &Namespace,
        id: ClaimId,
    ) -> Result<(), Refusal> {
        let claim = self.state.sticky_claims(Some(namespace)).find(|claim| claim.id == id);
        let key = claim.ok_or(Refusal::NotFound("claim"))?.key.clone();
        self.remove::<StickyClaim>(&key);
        Ok(())
    }

    pub(crate) fn unbind_job(&mut self, job: &JobKey) {
        let claims = self.state.sticky_claims_from(job.clone());
        let keys = claims.map(|claim| claim.key.clone()).take_while(|key| key.job == *job);
        self.unbind(keys.collect());
    }

    pub(super) fn unbind(&mut self, places: Vec<StickyKey>) {
        places.iter().for_each(|key| drop(self.remove::<StickyClaim>(key)));
    }
}
