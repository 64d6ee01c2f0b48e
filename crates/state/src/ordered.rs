//! Walks each table in the order in which the API lists it, from any place and in either direction.
//!
//! Promise: no table is sorted, so the first rows of a walk cost the same however many follow.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::ops::RangeBounds;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use smol_str::{SmolStr, ToSmolStr};
use waggon_model::acl::Token;
use waggon_model::storage::{CsiVolume, DynamicVolume, StickyClaim, StickyKey, VolumeKey};
use waggon_model::{
    AccessorId, Alloc, AllocId, Deployment, DeploymentId, Eval, EvalId, Id, IdPrefix, JobId,
    JobKey, JobRecord, Namespace, Node, NodeId, NodePool, Variable, VariableKey,
};

use crate::State;
use crate::tables::ByAge;

/// If no more rows than this have a prefix of an ID, they are sorted. If more do, they are common
/// enough to be met soon on a walk of the index.
const FEW: usize = 256;

/// Rows in a listing's order.
pub type Ordered<'a, Row> = Box<dyn Iterator<Item = Row> + Send + 'a>;

/// Where a walk starts, and which way it goes. No row needs to be at the place.
#[derive(Clone, Debug)]
pub struct Walk<Place> {
    pub from: Option<Place>,
    pub reverse: bool,
}

impl<Place: Ord + Clone> Walk<Place> {
    /// Sorts rows that no index has in order, and leaves out those that lie behind the start.
    pub fn sort<'a, Row: Send + 'a>(
        &self,
        rows: impl Iterator<Item = Row>,
        place: impl Fn(&Row) -> Place,
    ) -> Ordered<'a, Row> {
        let ahead = self.within(Unbounded, Unbounded);
        let placed = rows.map(|row| (place(&row), row)).filter(|(place, _)| ahead.contains(place));
        let mut placed = Vec::from_iter(placed);
        placed.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        self.along(Vec::from_iter(placed.into_iter().map(|(_, row)| row)).into_iter())
    }

    /// Gives the part of a range that lies ahead.
    fn within(&self, low: Bound<Place>, high: Bound<Place>) -> (Bound<Place>, Bound<Place>) {
        match (&self.from, self.reverse) {
            (Some(from), false) if (low.as_ref(), Unbounded).contains(from) => {
                (Included(from.clone()), high)
            }
            (Some(from), true) if (Unbounded, high.as_ref()).contains(from) => {
                (low, Included(from.clone()))
            }
            _ => (low, high),
        }
    }

    fn along<'a, Row>(
        &self,
        rows: impl DoubleEndedIterator<Item = Row> + Send + 'a,
    ) -> Ordered<'a, Row> {
        if self.reverse { Box::new(rows.rev()) } else { Box::new(rows) }
    }

    fn over_set<'a>(&self, places: &'a OrdSet<Place>) -> Ordered<'a, &'a Place>
    where
        Place: Send + Sync,
    {
        self.along(places.range(self.within(Unbounded, Unbounded)))
    }

    fn over_table<'a, Row: Send + Sync>(
        &self,
        table: &'a OrdMap<Place, Row>,
        (low, high): (Bound<Place>, Bound<Place>),
    ) -> Ordered<'a, &'a Row>
    where
        Place: Send + Sync,
    {
        match self.within(low, high) {
            (Included(low), Included(high)) if low > high => Box::new(std::iter::empty()),
            (Included(low), Excluded(high)) if low >= high => Box::new(std::iter::empty()),
            range => self.along(table.range(range).map(|(_, row)| row)),
        }
    }

    /// Makes one walk of several. It keeps the next place of each.
    fn merge<'a>(&self, mut walks: Vec<Ordered<'a, &'a Place>>) -> Ordered<'a, &'a Place>
    where
        Place: Sync,
    {
        if walks.len() == 1 {
            return walks.remove(0);
        }
        let heads = walks.iter_mut().enumerate().filter_map(|(at, walk)| Some((walk.next()?, at)));
        let mut heads = BTreeMap::from_iter(heads);
        let reverse = self.reverse;
        Box::new(std::iter::from_fn(move || {
            let (place, at) = if reverse { heads.pop_last() } else { heads.pop_first() }?;
            heads.extend(walks[at].next().map(|next| (next, at)));
            Some(place)
        }))
    }
}

impl State {
    /// Walks the allocations of the namespaces that are shown, oldest first.
    pub fn walk_allocs(
        &self,
        is_shown: &dyn Fn(&Namespace) -> bool,
        prefix: &IdPrefix,
        walk: &Walk<(u64, AllocId)>,
    ) -> Ordered<'_, &Arc<Alloc>> {
        let facts: Facts<Alloc> = |alloc| (&alloc.job.namespace, alloc.create_index);
        by_age(&self.allocs, &self.indexes.allocs_by_age, facts, is_shown, prefix, walk)
    }

    /// Walks the evaluations of the namespaces that are shown, oldest first.
    pub fn walk_evals(
        &self,
        is_shown: &dyn Fn(&Namespace) -> bool,
        prefix: &IdPrefix,
        walk: &Walk<(u64, EvalId)>,
    ) -> Ordered<'_, &Arc<Eval>> {
        let facts: Facts<Eval> = |eval| (&eval.job.namespace, eval.create_index);
        by_age(&self.evals, &self.indexes.evals_by_age, facts, is_shown, prefix, walk)
    }

    /// Walks the deployments of the namespaces that are shown, oldest first.
    pub fn walk_deployments(
        &self,
        is_shown: &dyn Fn(&Namespace) -> bool,
        prefix: &IdPrefix,
        walk: &Walk<(u64, DeploymentId)>,
    ) -> Ordered<'_, &Arc<Deployment>> {
        let facts: Facts<Deployment> = |row| (&row.job.namespace, row.create_index);
        by_age(&self.deployments, &self.indexes.deployments_by_age, facts, is_shown, prefix, walk)
    }

    /// Walks the nodes, newest first.
    pub fn walk_nodes(
        &self,
        prefix: &IdPrefix,
        walk: &Walk<(Reverse<u64>, NodeId)>,
    ) -> Ordered<'_, &Arc<Node>> {
        let ids = prefix.range();
        let places = walk.over_set(&self.indexes.nodes_by_age);
        Box::new(
            places.filter(move |(_, id)| ids.contains(id)).filter_map(|(_, id)| self.node(*id)),
        )
    }

    /// Walks the tokens, oldest first.
    pub fn walk_tokens(&self, walk: &Walk<(u64, Option<AccessorId>)>) -> Ordered<'_, &Token> {
        let places = walk.over_set(&self.indexes.tokens_by_age);
        Box::new(places.filter_map(|(_, accessor)| self.recorded(&(*accessor)?.to_smolstr())))
    }

    /// Walks the node pools by name.
    pub fn walk_pools(&self, walk: &Walk<SmolStr>) -> Ordered<'_, &Arc<NodePool>> {
        walk.over_table(&self.pools, (Unbounded, Unbounded))
    }

    /// Walks the jobs by namespace and ID: all, or those of one namespace whose ID has a prefix.
    pub fn walk_jobs(
        &self,
        only: Option<(&Namespace, &str)>,
        walk: &Walk<(Namespace, JobId)>,
    ) -> Ordered<'_, &Arc<JobRecord>> {
        let from = walk.from.clone().map(|(namespace, id)| JobKey::new(namespace, id));
        let range = named(only, |namespace, id| JobKey::new(namespace, JobId::new(id)));
        Walk { from, reverse: walk.reverse }.over_table(&self.jobs, range)
    }

    /// Walks the variables by namespace and path, as [`Self::walk_jobs`] does the jobs.
    pub fn walk_variables(
        &self,
        only: Option<(&Namespace, &str)>,
        walk: &Walk<(Namespace, SmolStr)>,
    ) -> Ordered<'_, &Arc<Variable>> {
        let from = walk.from.clone().map(|(namespace, path)| VariableKey::new(namespace, path));
        let range = named(only, |namespace, path| VariableKey::new(namespace, path));
        Walk { from, reverse: walk.reverse }.over_table(&self.variables, range)
    }

    /// Walks the CSI volumes by namespace and ID, as [`Self::walk_jobs`] does the jobs.
    pub fn walk_csi_volumes(
        &self,
        only: Option<(&Namespace, &str)>,
        walk: &Walk<VolumeKey>,
    ) -> Ordered<'_, &Arc<CsiVolume>> {
        walk.over_table(&self.csi_volumes, named(only, |space, id| VolumeKey::new(space, id)))
    }

    /// Walks the dynamic host volumes by namespace and ID, as [`Self::walk_jobs`] does the jobs.
    pub fn walk_host_volumes(
        &self,
        only: Option<(&Namespace, &str)>,
        walk: &Walk<VolumeKey>,
    ) -> Ordered<'_, &Arc<DynamicVolume>> {
        walk.over_table(&self.host_volumes, named(only, |space, id| VolumeKey::new(space, id)))
    }

    /// Walks the sticky claims of every namespace by their keys.
    pub fn walk_sticky_claims(&self, walk: &Walk<StickyKey>) -> Ordered<'_, &Arc<StickyClaim>> {
        walk.over_table(&self.sticky_claims, (Unbounded, Unbounded))
    }
}

/// Gives a row's namespace, and the index of its creation.
type Facts<Row> = fn(&Row) -> (&Namespace, u64);

fn by_age<'a, Kind: Copy + Ord + Send + Sync, Row: Send + Sync>(
    table: &'a OrdMap<Id<Kind>, Arc<Row>>,
    index: &'a ByAge<Id<Kind>>,
    facts: Facts<Row>,
    is_shown: &dyn Fn(&Namespace) -> bool,
    prefix: &IdPrefix,
    walk: &Walk<(u64, Id<Kind>)>,
) -> Ordered<'a, &'a Arc<Row>> {
    let ids = prefix.range();
    if table.range(ids.clone()).nth(FEW).is_none() {
        let shown = table.range(ids).filter(|(_, row)| is_shown(facts(row).0));
        return Box::new(walk.sort(shown, |(id, row)| (facts(row).1, **id)).map(|(_, row)| row));
    }
    let shown = index.iter().filter(|(namespace, _)| is_shown(namespace));
    let places = walk.merge(shown.map(|(_, places)| walk.over_set(places)).collect());
    Box::new(places.filter(move |(_, id)| ids.contains(id)).filter_map(|(_, id)| table.get(id)))
}

/// Gives the range of the keys of one namespace whose names have a prefix, or of all keys.
fn named<Key>(
    only: Option<(&Namespace, &str)>,
    key: fn(Namespace, &str) -> Key,
) -> (Bound<Key>, Bound<Key>) {
    let Some((namespace, prefix)) = only else { return (Unbounded, Unbounded) };
    let mut stem = prefix.trim_end_matches(char::MAX).to_owned();
    let end = match stem.pop().and_then(|last| (last..=char::MAX).nth(1)) {
        Some(next) => key(namespace.clone(), &format!("{stem}{next}")),
        None => key(Namespace::new(format!("{namespace}\0")), ""),
    };
    (Included(key(namespace.clone(), prefix)), Excluded(end))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn walks<Place: Clone>(places: impl Iterator<Item = Place>) -> Vec<Walk<Place>> {
        let both =
            |from: Option<Place>| [false, true].map(|reverse| Walk { from: from.clone(), reverse });
        places.map(Some).chain([None]).flat_map(both).collect()
    }

    #[test]
    fn a_walk_by_age_gives_what_sorting_the_table_would() {
        type Row = (Namespace, u64, AllocId);
        let rows = Vec::from_iter((0..9000_u128).map(|n| {
            let id = Id::from_u128(n.wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835));
            Arc::new((Namespace::new(["a", "b", "c"][n as usize % 3]), n as u64 / 7, id))
        }));
        let table: OrdMap<AllocId, Arc<Row>> =
            rows.iter().map(|row| (row.2, row.clone())).collect();
        let mut index = ByAge::default();
        rows.iter()
            .for_each(|row| _ = index.entry(row.0.clone()).or_default().insert((row.1, row.2)));
        let is_shown = |namespace: &Namespace| namespace.as_str() != "b";
        for prefix in ["", "a", "a1"].map(|text| text.parse::<IdPrefix>().unwrap()) {
            for walk in
                walks([(0, Id::MIN), (rows[4000].1, rows[4000].2), (9999, Id::MIN)].into_iter())
            {
                let facts: Facts<Row> = |row| (&row.0, row.1);
                let walked = by_age(&table, &index, facts, &is_shown, &prefix, &walk);
                let wanted =
                    rows.iter().filter(|row| is_shown(&row.0) && prefix.range().contains(&row.2));
                let mut wanted = Vec::from_iter(wanted.map(|row| (row.1, row.2)));
                wanted.sort();
                if walk.reverse {
                    wanted.reverse();
                }
                wanted.retain(|place| {
                    walk.from.is_none_or(
                        |from| if walk.reverse { *place <= from } else { *place >= from },
                    )
                });
                assert_eq!(Vec::from_iter(walked.map(|row| (row.1, row.2))), wanted, "{walk:?}");
            }
        }
    }

    #[test]
    fn a_walk_by_name_stays_within_its_namespace_and_prefix_wherever_it_starts() {
        let key = |namespace, name: &str| VariableKey::new(namespace, name);
        let names = ["", "a", "a\u{10ffff}", "a\u{10ffff}b", "ab", "b", "\u{d7ff}", "\u{e000}"];
        let keys = ["m", "n", "n0"].map(|space| names.map(|name| key(Namespace::new(space), name)));
        let table: OrdMap<VariableKey, VariableKey> =
            keys.iter().flatten().map(|key| (key.clone(), key.clone())).collect();
        let own = Namespace::new("n");
        for prefix in names {
            for walk in walks(table.keys().cloned()) {
                let wanted =
                    table.keys().filter(|key| key.namespace == own && key.path.starts_with(prefix));
                let wanted = walk.sort(wanted, |key| (*key).clone());
                let walked = walk.over_table(&table, named(Some((&own, prefix)), key));
                assert_eq!(Vec::from_iter(walked), Vec::from_iter(wanted), "{prefix:?} {walk:?}");
            }
        }
    }
}
