//! Whether an allocation can have a volume on a node. The scheduler asks as it plans, and the state
//! asks again as it applies the plan.

use waggon_model::job::{Volume, VolumeType};
use waggon_model::storage::{Claim, Source, StickyKey, VolumeKey, VolumeUse};
use waggon_model::{
    Alloc, AllocId, GroupName, JobKey, Namespace, NodeId, NodeInfo, Rejection, VolumeObjection,
};

use crate::{Claims, State};

/// The allocation that is to be placed.
#[derive(Clone, Copy)]
pub struct Claimant<'a> {
    pub job: &'a JobKey,
    pub group: &'a GroupName,
    pub index: u32,
    /// The predecessor, if it is stopping. The new allocation waits for it, so its claims do not count.
    pub leaving: Option<AllocId>,
}

impl State {
    /// Finds the volume that a block stands for on a node, whoever uses it. `source` is the block's,
    /// with its references and its index. A volume of the node's configuration gives no claim.
    pub fn find_volume(
        &self,
        namespace: &Namespace,
        block: &Volume,
        source: &str,
        node: &NodeInfo,
    ) -> Result<Option<Claim>, Rejection> {
        let refusal = |why| Rejection::Volume { source: source.into(), why };
        let (volume, origin) = match block.kind {
            VolumeType::Csi => {
                let volume = self.csi_volume(&VolumeKey::new(namespace.clone(), source));
                let spec = &volume.ok_or_else(|| refusal(VolumeObjection::Missing))?.spec;
                (spec.key.id.clone(), Source::Csi { plugin: spec.plugin.clone() })
            }
            VolumeType::Host => {
                let missing = || Rejection::HostVolume { source: source.into() };
                if let Some(fixed) = node.host_volumes.get(source) {
                    return (block.read_only || !fixed.read_only)
                        .then_some(None)
                        .ok_or_else(missing);
                }
                let volume = self.host_volume_named(node.id, source);
                let volume = volume.filter(|volume| volume.key.namespace == *namespace);
                (volume.ok_or_else(missing)?.key.id.clone(), Source::Host)
            }
        };
        let (label, usage) = (block.name.as_str().into(), VolumeUse::of(block));
        let claim = Claim { label, volume, source: origin, usage };
        self.check_suits(namespace, &claim, node).map_err(refusal)?;
        Ok(Some(claim))
    }

    fn check_suits(
        &self,
        namespace: &Namespace,
        claim: &Claim,
        node: &NodeInfo,
    ) -> Result<(), VolumeObjection> {
        use VolumeObjection::*;
        let require = |holds: bool, why| holds.then_some(()).ok_or(why);
        let (key, wanted) =
            (VolumeKey::new(namespace.clone(), claim.volume.clone()), claim.usage.capability);
        let Source::Csi { plugin } = &claim.source else {
            let volume = self.host_volume(&key).ok_or(Missing)?;
            let is_broken = node.storage.broken_volumes.contains_key(&key.id);
            require(volume.is_usable() && !is_broken, NotReady)?;
            return require(volume.spec.allows(wanted), Capability(wanted));
        };
        let volume = self.csi_volume(&key).filter(|it| it.spec.plugin == *plugin).ok_or(Missing)?;
        require(volume.is_usable(), NotReady)?;
        require(volume.spec.capabilities.contains(&wanted), Capability(wanted))?;
        let instance = node.storage.nodes.get(plugin).ok_or_else(|| NoPlugin(plugin.clone()))?;
        require(instance.healthy, UnhealthyPlugin(plugin.clone()))?;
        require(volume.provisioned.is_reachable_from(&instance.service.topology), Topology)
    }

    /// Checks a claim against the others. `earlier` are those that the same allocation has so far.
    pub fn check_claim(
        &self,
        claims: &Claims,
        claimant: Claimant<'_>,
        (claim, is_sticky): (&Claim, bool),
        earlier: &[Claim],
        node: &NodeInfo,
    ) -> Result<(), VolumeObjection> {
        let volume = (claim.kind(), claim.key(claimant.job));
        if claims.users.rival(&volume, claim.usage, Some(node.id), claimant.leaving).is_some() {
            return Err(VolumeObjection::InUse);
        }
        let Source::Csi { plugin } = &claim.source else {
            return if is_sticky { self.check_sticky(claimant, claim) } else { Ok(()) };
        };
        let limit = node.storage.nodes.get(plugin).map_or(0, |it| it.service.max_volumes);
        let present = claims.by_plugin.get(&(node.id, plugin.clone()));
        let is_new = |claim: &&Claim| {
            !present.is_some_and(|present| present.contains_key(&claim.key(claimant.job)))
        };
        let beside = earlier.iter().filter(|other| other.source == claim.source).filter(is_new);
        let count = || present.map_or(0, |present| present.len()) + beside.count();
        match limit > 0 && is_new(&claim) && count() as u64 >= limit {
            true => Err(VolumeObjection::NodeFull(limit)),
            false => Ok(()),
        }
    }

    /// Tells whether no node at all could be given a CSI volume, which spares a search of them.
    pub fn is_beyond_reach(
        &self,
        claims: &Claims,
        claimant: Claimant<'_>,
        block: &Volume,
        source: &str,
    ) -> bool {
        let (key, usage) =
            (VolumeKey::new(claimant.job.namespace.clone(), source), VolumeUse::of(block));
        let suits = self.csi_volume(&key).is_some_and(|volume| {
            volume.is_usable() && volume.spec.capabilities.contains(&usage.capability)
        });
        !suits
            || claims.users.rival(&(VolumeType::Csi, key), usage, None, claimant.leaving).is_some()
    }

    /// Gives the node of the volume to which a place's `sticky` block is bound, if it is bound.
    pub fn sticky_node(&self, claimant: Claimant<'_>, name: &str) -> Option<NodeId> {
        let claim = self.sticky_claims.get(&sticky_key(claimant, name))?;
        let key = VolumeKey::new(claimant.job.namespace.clone(), claim.volume.clone());
        Some(self.host_volume(&key)?.node)
    }

    fn check_sticky(&self, claimant: Claimant<'_>, claim: &Claim) -> Result<(), VolumeObjection> {
        let volume = self.host_volume(&claim.key(claimant.job)).ok_or(VolumeObjection::Missing)?;
        let own = sticky_key(claimant, &volume.spec.name);
        if let Some(bound) = self.sticky_claims.get(&own) {
            let elsewhere = || VolumeObjection::Sticky(bound.volume.clone());
            return (bound.volume == claim.volume).then_some(()).ok_or_else(elsewhere);
        }
        // A place whose occupant is away must find its volume free when the next one comes.
        let is_exclusive = claim.usage.conflicts_with(claim.usage, VolumeType::Host, true);
        let mut others = self.sticky_claims_on(&volume.key);
        match is_exclusive && others.any(|other| other.job == own.job && other.group == own.group) {
            true => Err(VolumeObjection::InUse),
            false => Ok(()),
        }
    }

    /// Tells whether a planned allocation can still have its volumes, beside `claims`.
    pub(crate) fn admits_claims(
        &self,
        claims: &Claims,
        alloc: &Alloc,
        leaving: Option<AllocId>,
        node: &NodeInfo,
    ) -> bool {
        let claimant =
            Claimant { job: &alloc.job, group: &alloc.group, index: alloc.index, leaving };
        let all = &alloc.held.volumes;
        all.iter().enumerate().all(|(position, claim)| {
            let asked = (claim, self.is_sticky(alloc, claim));
            self.check_suits(&alloc.job.namespace, claim, node).is_ok()
                && self.check_claim(claims, claimant, asked, &all[..position], node).is_ok()
        })
    }
}

pub(super) fn sticky_key(claimant: Claimant<'_>, name: &str) -> StickyKey {
    let Claimant { job, group, index, .. } = claimant;
    StickyKey { job: job.clone(), group: group.clone(), name: name.into(), index }
}
