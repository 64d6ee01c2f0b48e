//! Whether a node could ever run a group, whatever else it runs.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use waggon_model::job::{Constraint, Group, Job, NetworkMode, Operator};
use waggon_model::storage::CSI_ATTRIBUTE;
use waggon_model::{NodeInfo, Rejection};
use waggon_resources::{Operand, ports_of};
use waggon_state::State;

use crate::budget::{Budget, cost};
use crate::constraint::{ConstraintTest, value_on};
use crate::fleet::{ClassId, Host};
use crate::reach::{uses_datacenter, uses_pool};
use crate::volumes::{Volumes, awaited_upgrade, has_plugin};

/// The constraints of a group and of its tasks, but not the job's.
pub(crate) fn own_constraints(group: &Group) -> impl Iterator<Item = &Constraint> {
    group.constraints.iter().chain(group.tasks.iter().flat_map(|task| &task.constraints))
}

pub(crate) struct Requirements<'a> {
    budget: &'a Budget,
    job: &'a Job,
    group: &'a Group,
    absent_features: Vec<&'static str>,
    drivers: BTreeSet<&'a str>,
    /// Tests with one result for all nodes of a class.
    class_tests: Vec<ConstraintTest<'a>>,
    node_tests: Vec<ConstraintTest<'a>>,
    /// Each port's label and host network.
    networks: Vec<(&'a str, Operand<'a>)>,
    pub(crate) volumes: Volumes<'a>,
    classes: BTreeMap<ClassId, bool>,
}

impl<'a> Requirements<'a> {
    pub(crate) fn of(budget: &'a Budget, state: &'a State, job: &'a Job, group: &'a Group) -> Self {
        budget.read(job, group);
        let is_about_node = |constraint: &&Constraint| {
            !matches!(constraint.operator, Operator::DistinctHosts | Operator::DistinctProperty)
        };
        let constraints =
            job.constraints.iter().chain(own_constraints(group)).filter(is_about_node);
        let tests = constraints.map(|constraint| {
            ConstraintTest::new(
                budget,
                &constraint.attribute,
                constraint.operator,
                &constraint.value,
            )
        });
        let (node_tests, class_tests) = tests.partition(ConstraintTest::is_unique);
        let ports =
            ports_of(group).map(|(_, port)| (&*port.label, Operand::new(&port.host_network)));
        let mut absent_features = job.blocking_features(group);
        absent_features.extend(awaited_upgrade(state, group));
        Self {
            budget,
            job,
            group,
            absent_features,
            drivers: group.tasks.iter().map(|task| task.driver.as_str()).collect(),
            class_tests,
            node_tests,
            networks: ports.collect(),
            volumes: Volumes::of(budget, state, job, group),
            classes: BTreeMap::new(),
        }
    }

    /// Returns all of the job that these requirements depend on. Ports are in the demand's key.
    pub(crate) fn key_of(job: &Job, group: &Group) -> Value {
        let constraints: Vec<_> = job.constraints.iter().chain(own_constraints(group)).collect();
        let tasks: Vec<_> =
            group.tasks.iter().map(|task| (&task.driver, task.vault.is_some())).collect();
        let is_barred = !job.blocking_features(group).is_empty();
        let nodes =
            (&job.node_pool, &job.datacenters, constraints, group.network_mode(), &group.volumes);
        // Each namespace has its own dynamic volumes.
        let namespace = (!group.volumes.is_empty()).then_some(&job.namespace);
        json!([tasks, is_barred, nodes, namespace, has_plugin(group)])
    }

    /// Whether the node is in the job's pool and datacenters. Others are not even considered.
    pub(crate) fn reaches(&self, node: &NodeInfo) -> bool {
        uses_pool(self.job, &node.pool) && uses_datacenter(self.budget, self.job, &node.datacenter)
    }

    pub(crate) fn are_met_by(&self, node: &NodeInfo) -> bool {
        self.reaches(node) && self.rejections(node).next().is_none()
    }

    /// Tells whether an allocation there can be updated in place. It keeps the volumes that it has.
    pub(crate) fn allow_update_on(&self, node: &NodeInfo) -> bool {
        self.reaches(node) && self.rejections(node).all(|it| matches!(it, Rejection::Volume { .. }))
    }

    /// Whether the node still suits what runs there already, which a driver or a link that is down
    /// for a while does not end.
    pub(crate) fn still_suit(&self, node: &NodeInfo) -> bool {
        let may_pass = |rejection: Rejection| match rejection {
            Rejection::Driver { name } => {
                node.drivers.get(&name).is_some_and(|driver| driver.detected)
            }
            Rejection::HostNetwork { network, .. } => {
                node.networks.unmatched.iter().any(|unmatched| unmatched.rule.network == network)
            }
            // What runs has its volumes already.
            Rejection::Volume { .. } => true,
            _ => false,
        };
        self.reaches(node) && self.rejections(node).all(may_pass)
    }

    /// Decides once for each class, on any one of its nodes.
    pub(crate) fn admit_class<'n>(
        &mut self,
        id: ClassId,
        example: impl FnOnce() -> &'n NodeInfo,
    ) -> bool {
        self.budget.spend(cost::ITEM);
        if let Some(known) = self.classes.get(&id) {
            return *known;
        }
        let node = example();
        let admitted = self.reaches(node) && self.class_rejections(node).next().is_none();
        self.classes.insert(id, admitted);
        admitted
    }

    pub(crate) fn admit(&mut self, host: &Host) -> bool {
        self.admit_class(host.class, || host.info())
            && self.node_rejections(host.info()).next().is_none()
    }

    /// Every reason that the node does not suit the group.
    pub(crate) fn rejections<'b>(
        &'b self,
        node: &'b NodeInfo,
    ) -> impl Iterator<Item = Rejection> + 'b {
        self.class_rejections(node).chain(self.node_rejections(node))
    }

    pub(crate) fn class_rejections<'b>(
        &'b self,
        node: &'b NodeInfo,
    ) -> impl Iterator<Item = Rejection> + 'b {
        self.budget.spend(cost::TEST * (1 + self.group.tasks.len()));
        let features = self
            .absent_features
            .iter()
            .map(|feature| Rejection::AbsentFeature { feature: (*feature).into() });
        let lacks_driver =
            |name: &&&str| !node.drivers.get(**name).is_some_and(|driver| driver.healthy);
        let drivers = self.drivers.iter().filter(lacks_driver);
        let mode = Some(self.group.network_mode()).filter(|mode| **mode != NetworkMode::Host);
        let mode = mode
            .map(|mode| mode.to_string().into())
            .filter(|mode| !node.networks.modes.contains(mode));
        let lacks_vault = self.group.tasks.iter().any(|task| task.vault.is_some())
            && !node.attributes.contains_key(waggon_model::job::Vault::NODE_ATTRIBUTE);
        let lacks_csi = has_plugin(self.group) && !node.attributes.contains_key(CSI_ATTRIBUTE);
        let text = "the node's release has no CSI";
        features
            .chain(lacks_csi.then(|| Rejection::Constraint { text: text.into() }))
            .chain(drivers.map(|name| Rejection::Driver { name: (*name).into() }))
            .chain(
                lacks_vault.then(|| Rejection::Constraint {
                    text: "the node has no vault.enabled".into(),
                }),
            )
            .chain(failed(&self.class_tests, node))
            .chain(mode.map(|mode| Rejection::NetworkMode { mode }))
    }

    pub(crate) fn node_rejections<'b>(
        &'b self,
        node: &'b NodeInfo,
    ) -> impl Iterator<Item = Rejection> + 'b {
        let networks = self.networks.iter().filter_map(|(label, network)| {
            self.budget.spend(cost::TEST);
            let name = value_on(self.budget, network, node).unwrap_or(network.text().into());
            let is_missing = node.networks.addresses_of(&name).next().is_none();
            is_missing
                .then(|| Rejection::HostNetwork { network: name.into(), port: (*label).into() })
        });
        failed(&self.node_tests, node).chain(networks).chain(self.volumes.lacking(node))
    }
}

fn failed<'a>(
    tests: &'a [ConstraintTest<'a>],
    node: &'a NodeInfo,
) -> impl Iterator<Item = Rejection> + 'a {
    let failed = tests.iter().filter(|test| !test.holds(node));
    failed.map(|test| Rejection::Constraint { text: test.describe() })
}
