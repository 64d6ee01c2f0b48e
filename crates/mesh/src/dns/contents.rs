//! What a copy of the catalog holds, indexed for the questions that DNS asks.

use std::collections::BTreeMap;
use std::sync::Arc;

use smol_str::{SmolStr, StrExt};
use waggon_model::{Instance, InstanceKey, Namespace};
use waggon_protocol::node_link::Stamp;
use waggon_protocol::services::{CatalogEdit, CatalogNews, NamedNode};

pub(super) struct Contents {
    pub stamp: Stamp,
    /// By namespace and the name in lower case.
    services: BTreeMap<(Namespace, SmolStr), BTreeMap<InstanceKey, Arc<Instance>>>,
    pub nodes: BTreeMap<SmolStr, NamedNode>,
}

impl Contents {
    pub(super) fn empty(stamp: Stamp) -> Self {
        Self { stamp, services: BTreeMap::new(), nodes: BTreeMap::new() }
    }

    pub(super) fn instances(
        &self,
        namespace: &Namespace,
        name: &str,
    ) -> impl Iterator<Item = &Instance> {
        let found = self.services.get(&(namespace.clone(), name.into()));
        found.into_iter().flat_map(BTreeMap::values).map(|instance| &**instance)
    }

    pub(super) fn edit(&mut self, edit: CatalogEdit) {
        let service =
            |key: &InstanceKey| (key.namespace.clone(), key.name.to_ascii_lowercase_smolstr());
        match edit {
            CatalogEdit::PutInstance(instance) => {
                let key = instance.key();
                self.services.entry(service(&key)).or_default().insert(key, instance);
            }
            CatalogEdit::RemoveInstance(key) => {
                let instances = self.services.entry(service(&key)).or_default();
                instances.remove(&key);
                if instances.is_empty() {
                    self.services.remove(&service(&key));
                }
            }
            CatalogEdit::PutNode(node) => drop(self.nodes.insert(node.label.clone(), node)),
            CatalogEdit::RemoveNode(label) => drop(self.nodes.remove(&label)),
        }
    }

    pub(super) fn whole(&self) -> CatalogNews {
        let instances = self.services.values().flat_map(BTreeMap::values).cloned();
        let nodes = self.nodes.values().cloned().map(CatalogEdit::PutNode);
        let edits = nodes.chain(instances.map(CatalogEdit::PutInstance)).collect();
        CatalogNews { stamp: self.stamp, whole: true, edits }
    }
}
