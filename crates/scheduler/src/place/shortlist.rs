//! The few nodes that are worth scoring, drawn once for many allocations of a group.
//!
//! Each profile gets as many nodes as there are allocations to place, and some to choose from. So
//! the cost of a placement depends on the job, and not on the size of the cluster.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::rc::Rc;

use waggon_model::{NodeId, NodeInfo};
use waggon_state::Usage;

use super::neighbours::{Neighbours, Profile};
use super::tally::{ABSENT, Tally, Value};
use super::{Choice, Placer};
use crate::budget::cost;
use crate::fleet::Fleet;
use crate::reconcile::Slot;

/// Nodes beyond the bare need. The index orders nodes only roughly, and the score decides.
const SPARE_NODES: usize = 16;
/// Nodes that have the group already are poor choices, and this many count as one good one.
const SHARED_PER_FRESH: usize = 4;

/// A score in millionths, which unlike a float has an order.
type Rank = i32;

/// Nodes with the best on top.
type Ranked = BinaryHeap<(Rank, Reverse<NodeId>)>;

/// What a profile's bonus depends on: its liking, and for each tally its value or only that one's count.
type Tier = (i32, Rc<[u32]>);

struct Listed {
    profile: Profile,
    nodes: Ranked,
    tier: Tier,
}

/// The positions of the profiles that have each value of one tally, as a chain for each value.
struct Sharers {
    /// For each value, the last profile that has it.
    last: Vec<Option<u32>>,
    /// For each profile, the one before it with the same value.
    before: Vec<Option<u32>>,
}

impl Sharers {
    fn of(tally: &Tally<'_>, values: impl Iterator<Item = Value>) -> Self {
        let mut last = vec![None; tally.count_values()];
        let link = |(value, position)| match value {
            ABSENT => None,
            _ => last[value as usize].replace(position),
        };
        Self { before: values.zip(0..).map(link).collect(), last }
    }

    fn with(&self, value: Value) -> impl Iterator<Item = usize> {
        let last = self.last.get(value as usize).copied().flatten();
        let chain = std::iter::successors(last, |position| self.before[*position as usize]);
        chain.map(|position| position as usize)
    }
}

/// Profiles of one tier have one bonus, so only the best of each tier is scored. A spread over racks or
/// nodes has thousands of profiles, and only a few tiers.
#[derive(Default)]
pub(super) struct Shortlist {
    listed: Vec<Listed>,
    /// The positions in `listed` of the profiles that still have a node, by that node's rank.
    tiers: BTreeMap<Tier, BTreeSet<(Rank, usize)>>,
    /// For each tally that tiers know only by count, the profiles that have each of its values.
    sharers: Vec<Option<Sharers>>,
    pub(super) drawn: usize,
}

impl Shortlist {
    fn new(neighbours: &Neighbours<'_>, profiles: BTreeMap<Profile, Ranked>) -> Self {
        let sharers_of = |(at, tally): (usize, &Tally<'_>)| {
            let sharers = Sharers::of(tally, profiles.keys().map(|profile| profile.values[at]));
            // A tally of few values makes few tiers anyway, and each change would move many profiles.
            let is_wide = sharers.last.iter().flatten().count().pow(2) > profiles.len();
            (is_wide && tally.goes_by_count()).then_some(sharers)
        };
        let sharers = neighbours.tallies().iter().enumerate().map(sharers_of).collect();
        let mut list = Self { sharers, ..Self::default() };
        for (profile, nodes) in profiles {
            list.drawn += nodes.len();
            let tier = list.tier_of(neighbours, &profile);
            list.listed.push(Listed { profile, nodes, tier });
            list.enter(list.listed.len() - 1);
        }
        list
    }

    fn tier_of(&self, neighbours: &Neighbours<'_>, profile: &Profile) -> Tier {
        let tallies = neighbours.tallies().iter().zip(&self.sharers);
        let parts = tallies.zip(&*profile.values).map(|((tally, sharers), &value)| match sharers {
            Some(_) if value != ABSENT => ABSENT + 1 + tally.count(value),
            _ => value,
        });
        (profile.liking, parts.collect())
    }

    fn enter(&mut self, position: usize) {
        let Listed { nodes, tier, .. } = &self.listed[position];
        if let Some((rank, _)) = nodes.peek() {
            self.tiers.entry(tier.clone()).or_default().insert((*rank, position));
        }
    }

    fn edit(&mut self, position: usize, edit: impl FnOnce(&mut Listed)) {
        let listed = &mut self.listed[position];
        if let Some(((rank, _), tier)) = listed.nodes.peek().zip(self.tiers.get_mut(&listed.tier)) {
            tier.remove(&(*rank, position));
            if tier.is_empty() {
                self.tiers.remove(&listed.tier);
            }
        }
        edit(listed);
        self.enter(position);
    }

    /// Moves the profiles that have any of these values, one for each tally, whose counts have changed.
    pub(super) fn regroup(&mut self, neighbours: &Neighbours<'_>, changed: &[Value]) {
        let sharers = self.sharers.iter().zip(changed);
        let moved = sharers.filter_map(|(sharers, value)| Some(sharers.as_ref()?.with(*value)));
        let mut moved = Vec::from_iter(moved.flatten());
        moved.sort_unstable();
        moved.dedup();
        for position in moved {
            let tier = self.tier_of(neighbours, &self.listed[position].profile);
            self.edit(position, |listed| listed.tier = tier);
        }
    }

    /// The position of the profile that has the best node.
    fn best(&self, neighbours: &mut Neighbours<'_>) -> Option<usize> {
        let tops = self.tiers.values().filter_map(BTreeSet::last);
        let tops = tops.map(|(rank, position)| (*rank, *position, &self.listed[*position].profile));
        let open: Vec<_> = tops.filter(|(.., profile)| !neighbours.is_full(profile)).collect();
        neighbours.set_floors(open.iter().map(|(.., profile)| *profile));
        let score = |(rank, position, profile)| {
            (rank + (neighbours.bonus(profile) * 1e6) as Rank, position)
        };
        open.into_iter().map(score).max().map(|(_, position)| position)
    }
}

impl<'a> Placer<'a> {
    fn rank(&self, node: &NodeInfo, usage: &Usage) -> Rank {
        (self.node_score(node, usage) * 1e6) as Rank
    }

    pub(super) fn draw_shortlist(&mut self, fleet: &Fleet, slot: &Slot<'a>, allocations: usize) {
        let mut profiles = BTreeMap::<Profile, Ranked>::new();
        let quota = (allocations + SPARE_NODES) * SHARED_PER_FRESH;
        let mut unfilled = self.count_profiles(fleet);
        let mut filled: BTreeMap<Profile, usize> = BTreeMap::new();
        let mut filled_classes = BTreeSet::new();
        for (id, class) in fleet.with_room(self.demand.least(), self.algorithm) {
            if unfilled == 0 {
                break;
            }
            self.budget.spend(cost::ITEM);
            if filled_classes.contains(&class)
                || !self.requirements.admit_class(class, || fleet.example_of(class))
            {
                continue;
            }
            let Some(host) = fleet.host(id).filter(|host| self.requirements.admit(host)) else {
                continue;
            };
            let profile = self.neighbours.profile_of(host.info());
            self.budget.spend(cost::FIT);
            let so_far = filled.entry(profile.clone()).or_default();
            if *so_far >= quota {
                filled_classes.extend((!self.neighbours.tells_nodes_apart()).then_some(class));
            } else if self.fit(host.info(), &host.usage, slot.seeker(), id.as_u128() as u64).is_ok()
            {
                *so_far += if self.neighbours.copies_on(id) == 0 { SHARED_PER_FRESH } else { 1 };
                unfilled -= usize::from(*so_far >= quota);
                let rank = self.rank(host.info(), &host.usage);
                self.budget.spend(cost::ITEM * profile.values.len());
                profiles.entry(profile).or_default().push((rank, Reverse(id)));
            }
        }
        self.shortlist = Shortlist::new(&self.neighbours, profiles);
    }

    /// How many profiles there are to fill, so that drawing can stop early.
    fn count_profiles(&mut self, fleet: &Fleet) -> usize {
        if self.neighbours.is_indifferent() {
            return 1;
        }
        if self.neighbours.tells_nodes_apart() {
            return usize::MAX;
        }
        let suited =
            fleet.classes().filter(|(class, node)| self.requirements.admit_class(*class, || node));
        let profiles: BTreeSet<_> =
            suited.map(|(_, node)| self.neighbours.profile_of_example(node)).collect();
        profiles.iter().filter(|profile| !self.neighbours.is_full(profile)).count()
    }

    /// The best listed node that is not `special`.
    pub(super) fn best_listed(
        &mut self,
        fleet: &Fleet,
        slot: &Slot<'a>,
        special: &[NodeId],
        luck: u64,
    ) -> Option<Choice<'a>> {
        let mut set_aside = Vec::new();
        let choice = loop {
            self.budget.spend(cost::FIT + cost::ITEM * self.shortlist.tiers.len());
            let Some(position) = self.shortlist.best(&mut self.neighbours) else { break None };
            let top = self.shortlist.listed[position].nodes.peek().copied();
            let Some((listed_rank, Reverse(id))) = top else { break None };
            // The node's rank is from before it was last chosen.
            let rank = fleet.host(id).map(|host| self.rank(host.info(), &host.usage));
            let new_rank = rank.filter(|rank| *rank != listed_rank);
            if rank == Some(listed_rank) {
                if special.contains(&id) {
                    set_aside.push((position, (listed_rank, Reverse(id))));
                } else if let Some(choice) = self.try_node(fleet, slot, id, luck) {
                    break Some(choice);
                }
            }
            self.shortlist.edit(position, |listed| {
                listed.nodes.pop();
                listed.nodes.extend(new_rank.map(|rank| (rank, Reverse(id))));
            });
        };
        for (position, node) in set_aside {
            self.shortlist.edit(position, |listed| listed.nodes.push(node));
        }
        choice
    }
}
