//! Nodes: joining, going down, and what becomes of their allocations then.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use smol_str::SmolStr;
use waggon_model::{
    Absence, Alloc, AllocId, DNS_LABEL, Eligibility, JobKey, Node, NodeEvent, NodeId, NodeInfo,
    NodeStatus, Secret, StopReason, Trigger, dns_labels,
};

use crate::txn::Txn;
use crate::{ADDRESS_LEVEL, ADMISSION_LEVEL, Refusal};

/// Nomad keeps this many events for each node.
const KEPT_EVENTS: usize = 10;

impl Txn<'_> {
    pub(crate) fn register_node(
        &mut self,
        mut info: Arc<NodeInfo>,
        secret: Secret,
    ) -> Result<(), Refusal> {
        let id = info.id;
        // A registration can be on its way while its node is purged.
        if self.state.enrolment(id).is_some_and(|enrolment| enrolment.is_purged()) {
            return Err(crate::AdmissionRefusal::Purged(id).into());
        }
        let secret =
            if self.state.has_reached(ADMISSION_LEVEL) { secret.into_hashed() } else { secret };
        if self.state.node_secrets.get(&id).is_some_and(|known| *known != secret) {
            return Err(Refusal::WrongSecret(id));
        }
        let old = self.state.node(id).cloned();
        let label = self.label_for(&info, old.as_deref());
        if info.attributes.get(DNS_LABEL) != label.as_ref() {
            Arc::make_mut(&mut info)
                .attributes
                .extend(label.map(|label| (DNS_LABEL.into(), label)));
        }
        if old.as_ref().is_some_and(|old| old.info == info && old.status == NodeStatus::Ready) {
            return Ok(());
        }
        self.ensure_pool(&info.pool);
        self.state.node_secrets.insert(id, secret);
        let mut node = match &old {
            Some(old) => Node { info, ..(**old).clone() },
            None => Node {
                info,
                status: NodeStatus::Ready,
                status_time: self.now,
                eligibility: Eligibility::Eligible,
                drain: None,
                events: Vec::new(),
                is_silent: false,
                create_index: self.index,
                modify_index: self.index,
            },
        };
        for message in
            old.iter().flat_map(|old| address_news(&old.info, &node.info)).collect::<Vec<_>>()
        {
            self.add_event(&mut node, "Network", &message);
        }
        for message in old.as_ref().map_or(Vec::new(), |old| driver_news(&old.info, &node.info)) {
            self.add_event(&mut node, "Driver", &message);
        }
        match old.map(|old| old.status) {
            None => self.add_event(&mut node, "Cluster", "Node registered"),
            Some(NodeStatus::Ready) => {}
            Some(NodeStatus::Down | NodeStatus::Disconnected) => {
                (node.status, node.status_time) = (NodeStatus::Ready, self.now);
                self.add_event(&mut node, "Cluster", "Node reregistered");
            }
        }
        if self.state.has_reached(ADDRESS_LEVEL) {
            self.relist_node(&node.info);
        }
        self.put_node(node);
        // The report of a lost address may have come first, when it stranded nothing.
        for alloc in self.holders_on(id) {
            if alloc.is_live() && self.state.is_stranded(&alloc) {
                self.reconsider(&alloc.job, Trigger::NodeUpdate, Some(id));
            }
        }
        self.reconsider_system_jobs(id);
        Ok(())
    }

    /// Returns the node's DNS label. A node without one gets the label that it had before it was
    /// collected, or else one from its name.
    fn label_for(&self, info: &NodeInfo, old: Option<&Node>) -> Option<SmolStr> {
        let given = old.and_then(|old| old.info.attributes.get(DNS_LABEL)).cloned();
        let wished =
            info.attributes.get(DNS_LABEL).and_then(|wished| dns_labels(wished, info.id).next());
        let mut candidates = wished.into_iter().chain(dns_labels(&info.name, info.id));
        given
            .or_else(|| candidates.find(|label| !self.state.indexes.dns_labels.contains_key(label)))
    }

    pub(crate) fn mark_down(&mut self, id: NodeId) {
        let Some(node) = self.state.node(id).filter(|node| node.status == NodeStatus::Ready) else {
            return;
        };
        let mut node = (**node).clone();
        let mut status = NodeStatus::Down;
        for alloc in self.holders_on(id) {
            match self.disconnect_window(&alloc) {
                Some(window) => {
                    status = NodeStatus::Disconnected;
                    let absence = Some(Absence::Unknown { until: self.now + window });
                    self.put_alloc(Alloc { absence, ..(*alloc).clone() });
                    self.reconsider(&alloc.job, Trigger::NodeUpdate, Some(id));
                }
                None => self.give_up(alloc.id, Trigger::NodeUpdate),
            }
        }
        (node.status, node.status_time, node.is_silent) = (status, self.now, false);
        self.add_event(&mut node, "Cluster", "Node heartbeat missed");
        self.put_node(node);
        self.touch_attachments_on(id);
        self.revisit_drain(id);
    }

    /// How long an allocation is expected to carry on without its node.
    fn disconnect_window(&self, alloc: &Alloc) -> Option<Duration> {
        let group = self.state.revision(alloc.revision)?.group(alloc.group.as_str())?;
        let policy = group.disconnect_policy();
        // One that must not be replaced is never given up.
        let window = if policy.replace { policy.lost_after.to_std() } else { Duration::MAX };
        // One that has yet to take its disk must not come back as a rival for it.
        let awaits_disk = alloc.disk.as_ref().is_some_and(|disk| !disk.sources.is_empty());
        let has_not_begun = alloc.held_back || (awaits_disk && policy.replace);
        (!window.is_zero() && alloc.stop.is_none() && !has_not_begun).then_some(window)
    }

    /// The time that a disconnected allocation was given has passed.
    pub(crate) fn end_disconnect_window(&mut self, id: AllocId) {
        let Some(node) = self.state.alloc(id).map(|alloc| alloc.node) else { return };
        self.give_up(id, Trigger::MaxDisconnectTimeout);
        let is_last = self.state.usage(node).is_none();
        let node = self.state.node(node).filter(|node| node.status == NodeStatus::Disconnected);
        if let Some(node) = node.filter(|_| is_last) {
            self.put_node(Node {
                status: NodeStatus::Down,
                status_time: self.now,
                ..(**node).clone()
            });
        }
    }

    fn give_up(&mut self, id: AllocId, trigger: Trigger) {
        let Some(alloc) = self.state.alloc(id).cloned() else { return };
        self.assign(id, |alloc| {
            alloc.absence = Some(Absence::Lost);
            alloc.stop.get_or_insert(StopReason::NodeLost);
            alloc.held_back = false;
        });
        if alloc.stop.is_none() {
            self.reconsider(&alloc.job, trigger, Some(alloc.node));
        }
    }

    pub(crate) fn set_eligibility(&mut self, id: NodeId, to: Eligibility) -> Result<(), Refusal> {
        let node = self.state.node(id).ok_or(Refusal::NotFound("node"))?;
        if node.eligibility == to {
            return Ok(());
        }
        if node.active_drain().is_some() {
            return Err(Refusal::Draining);
        }
        let mut node = Node { eligibility: to, ..(**node).clone() };
        let message = match to {
            Eligibility::Eligible => "Node marked as eligible for scheduling",
            Eligibility::Ineligible => "Node marked as ineligible for scheduling",
        };
        self.add_event(&mut node, "Cluster", message);
        self.put_node(node);
        if to == Eligibility::Eligible {
            self.reconsider_system_jobs(id);
        }
        Ok(())
    }

    pub(crate) fn evaluate_node(&mut self, id: NodeId) -> Result<(), Refusal> {
        self.state.node(id).ok_or(Refusal::NotFound("node"))?;
        self.reconsider_work_on(id, Trigger::NodeUpdate);
        self.reconsider_system_jobs(id);
        Ok(())
    }

    pub(crate) fn reconsider_work_on(&mut self, node: NodeId, trigger: Trigger) {
        for alloc in self.holders_on(node).iter().filter(|alloc| alloc.is_live()) {
            self.reconsider(&alloc.job, trigger, Some(node));
        }
    }

    pub(crate) fn purge_node(&mut self, id: NodeId) -> Result<(), Refusal> {
        self.state.node(id).ok_or(Refusal::NotFound("node"))?;
        self.remove_node(id);
        for alloc in self.holders_on(id) {
            self.give_up(alloc.id, Trigger::NodeUpdate);
        }
        Ok(())
    }

    pub(crate) fn remove_node(&mut self, id: NodeId) {
        self.touch_attachments_on(id);
        self.state.node_secrets.remove(&id);
        let old = self.state.discard::<Node>(&id);
        self.relist_agent(old.as_ref(), None);
        self.announce(old, None);
    }

    fn holders_on(&self, node: NodeId) -> Vec<Arc<Alloc>> {
        self.state.allocs_on(node).filter(|alloc| alloc.is_holding()).cloned().collect()
    }

    pub(crate) fn reconsider_system_jobs(&mut self, node: NodeId) {
        let jobs: Vec<JobKey> = self.state.indexes.system_jobs.iter().cloned().collect();
        jobs.iter().for_each(|job| self.reconsider(job, Trigger::NodeUpdate, Some(node)));
    }

    pub(crate) fn add_event(&self, node: &mut Node, subsystem: &str, message: &str) {
        let (subsystem, message) = (subsystem.into(), message.into());
        node.events.push(NodeEvent { subsystem, message, time: self.now });
        node.events.drain(..node.events.len().saturating_sub(KEPT_EVENTS));
    }

    pub(crate) fn put_node(&mut self, node: Node) {
        let new = Arc::new(Node { modify_index: self.index, ..node });
        let old = self.state.store(&new);
        self.relist_agent(old.as_ref(), Some(&new));
        self.announce(old, Some(new));
    }
}

fn driver_news(old: &NodeInfo, new: &NodeInfo) -> Vec<String> {
    let changed = new.drivers.iter().filter(|(name, now)| {
        old.drivers.get(*name).is_some_and(|before| before.healthy != now.healthy)
    });
    changed.map(|(name, now)| format!("Driver {name}: {}", now.health_description)).collect()
}

fn address_news(old: &NodeInfo, new: &NodeInfo) -> Vec<String> {
    let all = |node: &NodeInfo| -> BTreeSet<_> {
        node.networks
            .addresses
            .iter()
            .map(|address| (address.ip, address.interface.clone()))
            .collect()
    };
    let (old, new) = (all(old), all(new));
    let gone =
        old.difference(&new).map(|(ip, link)| format!("Address {ip} on {link} was withdrawn"));
    gone.chain(new.difference(&old).map(|(ip, link)| format!("Address {ip} on {link} was found")))
        .collect()
}
