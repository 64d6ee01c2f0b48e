//! Who uses each volume, grouped so that finding a conflict does not visit every user.

use imbl::{OrdMap, OrdSet};
use smol_str::SmolStr;
use waggon_model::job::VolumeType;
use waggon_model::storage::{Source, VolumeKey, VolumeUse};
use waggon_model::{Alloc, AllocId, NodeId};

/// A volume of either kind.
pub(crate) type AnyVolume = (VolumeType, VolumeKey);
/// An allocation, after its node.
pub(crate) type User = (NodeId, AllocId);

/// The users of each volume, by how they use it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Users(OrdMap<AnyVolume, OrdMap<VolumeUse, OrdSet<User>>>);

impl Users {
    pub(crate) fn add(&mut self, volume: AnyVolume, usage: VolumeUse, user: User) {
        self.0.entry(volume).or_default().entry(usage).or_default().insert(user);
    }

    pub(crate) fn remove(&mut self, volume: &AnyVolume, usage: VolumeUse, user: User) {
        let Some(uses) = self.0.get_mut(volume) else { return };
        if uses
            .get_mut(&usage)
            .is_some_and(|users| users.remove(&user).is_some() && users.is_empty())
        {
            uses.remove(&usage);
        }
        if uses.is_empty() {
            self.0.remove(volume);
        }
    }

    pub(crate) fn of(
        &self,
        volume: &AnyVolume,
    ) -> impl Iterator<Item = (User, VolumeUse)> + use<'_> {
        let uses = self.0.get(volume).into_iter().flatten();
        uses.flat_map(|(usage, users)| users.iter().map(move |user| (*user, *usage)))
    }

    /// Finds a user but `except` for which a new use on `node` must wait. Without a node, it finds
    /// one that is in the way on every node.
    pub(crate) fn rival(
        &self,
        volume: &AnyVolume,
        usage: VolumeUse,
        node: Option<NodeId>,
        except: Option<AllocId>,
    ) -> Option<User> {
        let counts = |user: &&User| Some(user.1) != except;
        self.0.get(volume)?.iter().find_map(|(earlier, users)| {
            let [near, far] = [true, false]
                .map(|is_same_node| usage.conflicts_with(*earlier, volume.0, is_same_node));
            let bounds = node.map(|node| ((node, AllocId::MIN), (node, AllocId::MAX)));
            match (near, far, bounds) {
                (true, true, _) => users.iter().find(counts),
                (true, false, Some((first, last))) => users.range(first..=last).find(counts),
                (false, true, Some((first, last))) => {
                    users.range(..first).chain(users.range(last..)).find(counts)
                }
                _ => None,
            }
            .copied()
        })
    }
}

/// The claims of all allocations that hold their resources. A clone copies only pointers, so a plan
/// adds its own placements to one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Claims {
    pub(crate) users: Users,
    /// How many claims each volume has, by its node and its CSI plugin.
    pub(crate) by_plugin: OrdMap<(NodeId, SmolStr), OrdMap<VolumeKey, u32>>,
}

impl Claims {
    /// Counts an allocation's claims.
    pub fn add(&mut self, alloc: &Alloc) {
        for claim in &alloc.held.volumes {
            let key = claim.key(&alloc.job);
            self.users.add((claim.kind(), key.clone()), claim.usage, (alloc.node, alloc.id));
            if let Source::Csi { plugin } = &claim.source {
                let volumes = self.by_plugin.entry((alloc.node, plugin.clone())).or_default();
                *volumes.entry(key).or_default() += 1;
            }
        }
    }

    pub(crate) fn remove(&mut self, alloc: &Alloc) {
        for claim in &alloc.held.volumes {
            let key = claim.key(&alloc.job);
            self.users.remove(&(claim.kind(), key.clone()), claim.usage, (alloc.node, alloc.id));
            let Source::Csi { plugin } = &claim.source else { continue };
            let place = (alloc.node, plugin.clone());
            let Some(volumes) = self.by_plugin.get_mut(&place) else { continue };
            if let Some(count @ 2..) = volumes.remove(&key) {
                volumes.insert(key, count - 1);
            } else if volumes.is_empty() {
                self.by_plugin.remove(&place);
            }
        }
    }
}
