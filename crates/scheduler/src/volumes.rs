//! A group's `volume` blocks: which volume each stands for on a node, and whether it can be had.

use std::borrow::Cow;

use waggon_model::job::{Constraint, Group, Job, Volume, VolumeType};
use waggon_model::storage::Claim;
use waggon_model::{Alloc, AllocId, IdPrefix, JobKey, NodeId, NodeInfo, Rejection};
use waggon_resources::Operand;
use waggon_state::{Claimant, Claims, STORAGE_LEVEL, State};

use crate::budget::{Budget, MAX_EFFORT, Overrun, cost};
use crate::constraint::{ConstraintTest, value_on};

/// What looking up a volume and its users costs.
const LOOKUP: usize = 8 * cost::TEST;

/// The allocation for which volumes are sought.
#[derive(Clone, Copy)]
pub(crate) struct Seeker {
    pub(crate) index: u32,
    /// The predecessor, if it is stopping.
    pub(crate) leaving: Option<AllocId>,
}

pub(crate) struct Volumes<'a> {
    budget: &'a Budget,
    state: &'a State,
    job: JobKey,
    group: &'a Group,
    is_system: bool,
}

impl<'a> Volumes<'a> {
    pub(crate) fn of(budget: &'a Budget, state: &'a State, job: &Job, group: &'a Group) -> Self {
        Self { budget, state, job: job.key(), group, is_system: job.kind.is_system() }
    }

    /// Tells whether one allocation of the group may fit where another does not.
    pub(crate) fn vary_by_allocation(&self) -> bool {
        let mut blocks = self.group.volumes.values();
        blocks.any(|block| block.per_alloc || block.sticky || block.kind == VolumeType::Csi)
    }

    fn source(&self, block: &'a Volume, node: &NodeInfo, index: u32) -> String {
        self.budget.spend(LOOKUP);
        let written = Operand::new(&block.source);
        let name = value_on(self.budget, &written, node).unwrap_or(written.text().into());
        with_index(block, name, index)
    }

    /// Lists why a node could not serve the blocks that are the same for every allocation, even if
    /// nothing else used their volumes.
    pub(crate) fn lacking<'b>(
        &'b self,
        node: &'b NodeInfo,
    ) -> impl Iterator<Item = Rejection> + 'b {
        self.budget.spend(cost::ITEM * self.group.volumes.len());
        self.group.volumes.values().filter(|block| !block.per_alloc).filter_map(move |block| {
            let source = self.source(block, node, 0);
            self.state.find_volume(&self.job.namespace, block, &source, node).err()
        })
    }

    fn claimant(&self, Seeker { index, leaving }: Seeker) -> Claimant<'_> {
        Claimant { job: &self.job, group: &self.group.name, index, leaving }
    }

    /// Gives the claims that an allocation would have on a node, or the first reason against them.
    pub(crate) fn claim(
        &self,
        claims: &Claims,
        seeker: Seeker,
        node: &NodeInfo,
    ) -> Result<Vec<Claim>, Rejection> {
        let mut found = Vec::new();
        for block in self.group.volumes.values() {
            let source = self.source(block, node, seeker.index);
            let claim = self.state.find_volume(&self.job.namespace, block, &source, node)?;
            let Some(claim) = claim else { continue };
            self.budget.spend(LOOKUP + cost::ITEM * found.len());
            let asked = (&claim, block.sticky && !self.is_system);
            (self.state.check_claim(claims, self.claimant(seeker), asked, &found, node))
                .map_err(|why| Rejection::Volume { source: source.into(), why })?;
            found.push(claim);
        }
        Ok(found)
    }

    /// Lists the blocks whose source is the same on every node, each with that source.
    fn plain_blocks(&self, index: u32) -> impl Iterator<Item = (&'a Volume, String)> {
        self.budget.spend(LOOKUP * self.group.volumes.len());
        let plain = self.group.volumes.values().filter(|it| Operand::new(&it.source).is_constant());
        plain.map(move |block| (block, with_index(block, block.source.as_str().into(), index)))
    }

    /// Tells whether the allocation can be placed nowhere, so that no node need be tried.
    pub(crate) fn rule_out_all_nodes(&self, claims: &Claims, seeker: Seeker) -> bool {
        self.plain_blocks(seeker.index).any(|(block, source)| {
            block.kind == VolumeType::Csi
                && self.state.is_beyond_reach(claims, self.claimant(seeker), block, &source)
        })
    }

    /// Gives the only node that will do, if a sticky claim binds the allocation's place.
    pub(crate) fn bound_node(&self, seeker: Seeker, previous: Option<&Alloc>) -> Option<NodeId> {
        let mut sticky = self.plain_blocks(seeker.index).filter(|(block, _)| block.sticky);
        sticky.find_map(|(_, name)| {
            let bound = self.state.sticky_node(self.claimant(seeker), &name);
            bound.or_else(|| self.state.node_before_sticky(previous?, &name))
        })
    }
}

fn with_index(block: &Volume, name: Cow<'_, str>, index: u32) -> String {
    if block.per_alloc { format!("{name}[{index}]") } else { name.into_owned() }
}

/// Tells whether a group runs a CSI plugin.
pub(crate) fn has_plugin(group: &Group) -> bool {
    group.tasks.iter().any(|task| task.csi_plugin.is_some())
}

fn has_csi_volume(group: &Group) -> bool {
    group.volumes.values().any(|block| block.kind == VolumeType::Csi)
}

/// Names what a group needs and the region's servers cannot all store yet.
pub(crate) fn awaited_upgrade(state: &State, group: &Group) -> Option<&'static str> {
    let is_early =
        !state.has_reached(STORAGE_LEVEL) && (has_plugin(group) || has_csi_volume(group));
    is_early.then_some("CSI until all of the region's servers are upgraded")
}

/// Tells whether a group may wait for a volume that comes, or comes free, while the cluster runs.
pub(crate) fn may_await_volumes(state: &State, job: &Job, group: &Group) -> bool {
    has_csi_volume(group)
        || (!group.volumes.is_empty() && state.host_volumes(Some(&job.namespace)).next().is_some())
}

/// Gives each node with the first of a host volume's constraints that it fails, if it fails one.
pub fn try_constraints(
    state: &State,
    constraints: &[Constraint],
) -> Result<Vec<(NodeId, Option<Rejection>)>, Overrun> {
    let each = |budget: &Budget| {
        let tests = constraints.iter();
        let tests = Vec::from_iter(
            tests.map(|it| ConstraintTest::new(budget, &it.attribute, it.operator, &it.value)),
        );
        let verdicts = state.nodes(&IdPrefix::default()).map(|node| {
            let failed = tests.iter().find(|test| !test.holds(&node.info));
            (node.info.id, failed.map(|test| Rejection::Constraint { text: test.describe() }))
        });
        verdicts.collect()
    };
    Budget::run(MAX_EFFORT, each).0
}
