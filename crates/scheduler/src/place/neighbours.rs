//! What a group's other allocations, and its wishes, say about a node: `distinct_hosts`,
//! `distinct_property`, `spread` and `affinity`.

use std::collections::BTreeMap;
use std::sync::Arc;

use waggon_model::job::{Affinity, Constraint, Operator};
use waggon_model::{Alloc, GroupName, NodeId, NodeInfo, Rejection};
use waggon_state::State;

use super::tally::{Numbering, Tally, Value};
use crate::budget::{Budget, cost};
use crate::constraint::ConstraintTest;
use crate::feasibility::own_constraints;
use crate::reconcile::Spec;

/// This weight lets a spread outweigh how full a node is, and how many copies it has.
const SPREAD_WEIGHT: f32 = 2.0;

type Copies = BTreeMap<NodeId, u32>;

/// How many of a job's wanted allocations each node has.
#[derive(Default)]
pub(crate) struct CopiesByNode {
    of_job: Copies,
    of_groups: BTreeMap<GroupName, Copies>,
}

impl CopiesByNode {
    pub(crate) fn add(&mut self, alloc: &Alloc, copies: i32) {
        for counts in [&mut self.of_job, self.of_groups.entry(alloc.group.clone()).or_default()] {
            add_to(counts.entry(alloc.node).or_default(), copies);
        }
    }

    /// How many counts it has.
    pub(crate) fn len(&self) -> usize {
        self.of_job.len() + self.of_groups.values().map(BTreeMap::len).sum::<usize>()
    }
}

fn add_to(count: &mut u32, copies: i32) {
    *count = count.saturating_add_signed(copies);
}

/// All that the wishes and distinct properties see of a node. Nodes with one profile rank alike.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Profile {
    /// The sum of the weights of the affinities that hold.
    pub(super) liking: i32,
    pub(super) values: Values,
}

/// A node's value for each tally.
pub(super) type Values = Arc<[Value]>;

/// What the tallies of one group have read from nodes, which its next slice need not read again.
#[derive(Default)]
pub(crate) struct Readings {
    numberings: Vec<Numbering>,
    nodes: Vec<(Arc<NodeInfo>, Values)>,
}

impl Readings {
    /// About how many bytes it has.
    pub(crate) fn size(&self) -> usize {
        let of_nodes = self.nodes.iter().map(|(_, values)| 64 + size_of_val(&**values));
        of_nodes.chain(self.numberings.iter().map(|numbering| numbering.size)).sum()
    }
}

pub(super) struct Neighbours<'a> {
    budget: &'a Budget,
    count: u32,
    copies: BTreeMap<NodeId, u32>,
    /// With `distinct_hosts`, this counts the allocations on each node that forbid another.
    rivals: Option<BTreeMap<NodeId, u32>>,
    /// The distinct properties, and then the spreads.
    tallies: Vec<Tally<'a>>,
    properties: usize,
    /// A node is read once, however many allocations it gets.
    values: BTreeMap<NodeId, Values>,
    no_values: Values,
    affinities: Vec<(ConstraintTest<'a>, i32)>,
}

impl<'a> Neighbours<'a> {
    pub(super) fn new(
        budget: &'a Budget,
        state: &State,
        spec: Spec<'a>,
        presence: &CopiesByNode,
        readings: Readings,
    ) -> Self {
        let Spec { job, group, .. } = spec;
        let on_nodes = |whole_job: bool| {
            let copies = match whole_job {
                true => Some(&presence.of_job),
                false => presence.of_groups.get(&group.name),
            };
            budget.spend(cost::ITEM * copies.map_or(0, BTreeMap::len));
            copies.cloned().unwrap_or_default()
        };
        // A job's own constraint counts the allocations of all its groups.
        let of_job = job.constraints.iter().map(|constraint| (constraint, true));
        let constraints: Vec<_> =
            of_job.chain(own_constraints(group).map(|constraint| (constraint, false))).collect();
        let separates = |constraint: &Constraint| {
            constraint.operator == Operator::DistinctHosts && constraint.value != "false"
        };
        let rivals = constraints
            .iter()
            .find(|(constraint, _)| separates(constraint))
            .map(|(_, whole)| on_nodes(*whole));
        let distinct = constraints
            .iter()
            .filter(|(constraint, _)| constraint.operator == Operator::DistinctProperty);
        let (mut tallies, mut of_whole_job) = (Vec::new(), 0);
        for (constraint, whole_job) in distinct {
            let most = constraint.value.parse().unwrap_or(1);
            tallies.push(Tally::at_most(&constraint.attribute, most));
            of_whole_job += usize::from(*whole_job);
        }
        let properties = tallies.len();
        tallies.extend(job.spreads.iter().chain(&group.spreads).map(Tally::of_spread));
        for (tally, numbering) in tallies.iter_mut().zip(readings.numberings) {
            tally.adopt(budget, numbering);
        }
        budget.spend(cost::TEST * readings.nodes.len());
        let unchanged = readings.nodes.into_iter().filter(|(info, _)| {
            state.node(info.id).is_some_and(|node| Arc::ptr_eq(&node.info, info))
        });
        let of_tasks = group.tasks.iter().flat_map(|task| &task.affinities);
        let affinities = job.affinities.iter().chain(&group.affinities).chain(of_tasks);
        let test_of = |wish: &'a Affinity| {
            (ConstraintTest::new(budget, &wish.attribute, wish.operator, &wish.value), wish.weight)
        };
        let mut neighbours = Self {
            budget,
            count: group.count,
            copies: on_nodes(false),
            rivals,
            tallies,
            properties,
            values: unchanged.map(|(info, values)| (info.id, values)).collect(),
            no_values: Values::default(),
            affinities: affinities.map(test_of).collect(),
        };
        let known = |(node, copies)| Some((&*state.node(node)?.info, copies as i32));
        if of_whole_job > 0 {
            for (node, copies) in on_nodes(true).into_iter().filter_map(known) {
                for tally in &mut neighbours.tallies[..of_whole_job] {
                    let value = tally.value_on(budget, node);
                    tally.add(value, copies);
                }
            }
        }
        if of_whole_job < neighbours.tallies.len() {
            for (node, copies) in on_nodes(false).into_iter().filter_map(known) {
                let values = neighbours.values_on(node);
                let of_group = neighbours.tallies.iter_mut().zip(&*values).skip(of_whole_job);
                of_group.for_each(|(tally, value)| tally.add(*value, copies));
            }
        }
        neighbours
    }

    pub(super) fn into_readings(self, state: &State) -> Readings {
        let nodes = self.values.into_iter();
        let nodes = nodes.filter_map(|(id, values)| Some((state.node(id)?.info.clone(), values)));
        let numberings = self.tallies.into_iter().map(Tally::into_numbering).collect();
        Readings { numberings, nodes: nodes.collect() }
    }

    /// Counts allocations that come to a node, or leave it. Returns the values whose counts have changed.
    pub(super) fn add(&mut self, state: &State, node: NodeId, copies: i32) -> Option<Values> {
        for counts in std::iter::once(&mut self.copies).chain(&mut self.rivals) {
            add_to(counts.entry(node).or_default(), copies);
        }
        if self.tallies.is_empty() {
            return None;
        }
        let values = self.values_on(&state.node(node)?.info);
        self.tallies.iter_mut().zip(&*values).for_each(|(tally, value)| tally.add(*value, copies));
        Some(values)
    }

    /// Returns the tallies, and spends what it takes to read a count of each.
    pub(super) fn tallies(&self) -> &[Tally<'a>] {
        self.budget.spend(cost::COUNT * self.tallies.len());
        &self.tallies
    }

    fn values_on(&mut self, node: &NodeInfo) -> Values {
        if self.tallies.is_empty() {
            return self.no_values.clone();
        }
        self.budget.spend(cost::TEST + cost::COUNT * self.tallies.len());
        let values = self.values.entry(node.id);
        values.or_insert_with(|| read_values(self.budget, &mut self.tallies, node)).clone()
    }

    pub(super) fn copies_on(&self, node: NodeId) -> u32 {
        self.copies.get(&node).copied().unwrap_or(0)
    }

    pub(super) fn objections(&self, node: &NodeInfo) -> impl Iterator<Item = Rejection> {
        let rivals = self.rivals.as_ref().and_then(|rivals| rivals.get(&node.id));
        let values = self.values.get(&node.id).filter(|_| self.properties > 0);
        self.budget.spend(cost::COUNT * self.properties);
        let full = self.tallies[..self.properties].iter().enumerate().filter(move |(at, tally)| {
            match values {
                Some(values) => tally.is_full(values[*at]),
                None => tally.is_full_on(self.budget, node),
            }
        });
        let properties = full.map(|(_, tally)| Rejection::DistinctProperty {
            attribute: tally.attribute.text().into(),
        });
        rivals
            .filter(|count| **count > 0)
            .map(|_| Rejection::DistinctHosts)
            .into_iter()
            .chain(properties)
    }

    /// Whether all nodes have one profile.
    pub(super) fn is_indifferent(&self) -> bool {
        self.tallies.is_empty() && self.affinities.is_empty()
    }

    /// Whether nodes of one class can have different profiles.
    pub(super) fn tells_nodes_apart(&self) -> bool {
        self.tallies.iter().any(|tally| tally.attribute.is_unique())
            || self.affinities.iter().any(|(test, _)| test.is_unique())
    }

    pub(super) fn profile_of(&mut self, node: &NodeInfo) -> Profile {
        Profile { liking: self.liking_of(node), values: self.values_on(node) }
    }

    /// As `profile_of`, for a class's example. Its node may have changed since, so nothing is noted for that.
    pub(super) fn profile_of_example(&mut self, node: &NodeInfo) -> Profile {
        let values = read_values(self.budget, &mut self.tallies, node);
        Profile { liking: self.liking_of(node), values }
    }

    fn liking_of(&self, node: &NodeInfo) -> i32 {
        self.affinities.iter().filter(|(test, _)| test.holds(node)).map(|(_, weight)| weight).sum()
    }

    pub(super) fn is_full(&self, profile: &Profile) -> bool {
        self.budget.spend(cost::COUNT * self.properties);
        let mut properties = self.tallies[..self.properties].iter().zip(&*profile.values);
        properties.any(|(tally, value)| tally.is_full(*value))
    }

    /// An even spread favours the emptiest of the values that these profiles have.
    pub(super) fn set_floors<'p>(&mut self, open: impl Iterator<Item = &'p Profile> + Clone) {
        for (position, tally) in self.tallies.iter_mut().enumerate().skip(self.properties) {
            tally.set_floor(open.clone().map(|profile| profile.values[position]));
        }
    }

    pub(super) fn bonus_on(&mut self, node: &NodeInfo) -> f32 {
        if self.is_indifferent() {
            return 0.0;
        }
        let profile = self.profile_of(node);
        self.bonus(&profile)
    }

    pub(super) fn bonus(&self, profile: &Profile) -> f32 {
        self.budget.spend(2 * cost::COUNT * self.tallies.len() + self.affinities.len());
        let all_weights: i32 = self.affinities.iter().map(|(_, weight)| weight.abs()).sum();
        let (mut spread_score, mut spread_weights) = (0.0, 0);
        for (tally, value) in self.tallies.iter().zip(&*profile.values).skip(self.properties) {
            let Some((score, weight)) = tally.score(*value, self.count) else { continue };
            spread_score += score * weight as f32;
            spread_weights += weight.abs();
        }
        profile.liking as f32 / all_weights.max(1) as f32
            + SPREAD_WEIGHT * spread_score / spread_weights.max(1) as f32
    }
}

fn read_values(budget: &Budget, tallies: &mut [Tally<'_>], node: &NodeInfo) -> Values {
    tallies.iter_mut().map(|tally| tally.value_on(budget, node)).collect()
}
