//! What one allocation of a group needs, and how a node provides it.
//!
//! Invariant: an address and port pair has one owner at most. Network names are absent from that
//! account on purpose: two names can share one address.

use std::collections::BTreeMap;
use std::net::IpAddr;

use waggon_model::job::{Group, LifecycleHook, Port, Task};
use waggon_model::{Binding, Capacity, CpuMhz, Dimension, Held, NodeInfo, Rejection, TaskName};
use waggon_state::Usage;

use crate::constraint::Operand;

/// Every port of a group, with its task if it is in that task's `resources`.
pub(crate) fn ports_of(group: &Group) -> impl Iterator<Item = (Option<&TaskName>, &Port)> {
    let of_tasks = group.tasks.iter().flat_map(|task| {
        let ports = task.resources.networks.iter().flat_map(|network| network.ports());
        ports.map(|port| (Some(&task.name), port))
    });
    group.ports().map(|port| (None, port)).chain(of_tasks)
}

/// The most that a group's tasks need at any one time.
fn peak(group: &Group, cpu_of: impl Fn(&Task) -> CpuMhz) -> Capacity {
    let [mut before, mut throughout, mut main, mut after] = [Capacity::default(); 4];
    for task in &group.tasks {
        let phase = match task.lifecycle.as_ref().map(|it| (it.hook, it.sidecar)) {
            Some((LifecycleHook::Prestart, false)) => &mut before,
            Some((LifecycleHook::Prestart, true)) => &mut throughout,
            Some((LifecycleHook::Poststart, _)) | None => &mut main,
            Some((LifecycleHook::Poststop, _)) => &mut after,
        };
        let memory = task.resources.memory + task.resources.secrets;
        *phase = *phase + Capacity { cpu: cpu_of(task), memory, ..Capacity::default() };
    }
    let tasks = throughout + before.zip(main, u64::max).zip(after, u64::max);
    Capacity { disk: group.ephemeral_disk.size, ..tasks }
}

pub(crate) struct Demand<'a> {
    group: &'a Group,
    /// What it needs on any node. Whole cores come on top.
    pub(crate) least: Capacity,
    wants_cores: bool,
    /// Static ports come first, so that no dynamic port takes the number of one.
    ports: Vec<(Option<&'a TaskName>, &'a Port, Operand<'a>)>,
}

impl<'a> Demand<'a> {
    pub(crate) fn of(group: &'a Group) -> Self {
        let with_network =
            |(task, port): (_, &'a Port)| (task, port, Operand::new(&port.host_network));
        let mut ports: Vec<_> = ports_of(group).map(with_network).collect();
        ports.sort_by_key(|(_, port, _)| port.fixed().is_none());
        let wants_cores = group.tasks.iter().any(|task| task.resources.cores > 0);
        Self { group, least: peak(group, |task| task.resources.cpu), wants_cores, ports }
    }

    pub(crate) fn capacity_on(&self, node: &NodeInfo) -> Capacity {
        if self.wants_cores {
            peak(self.group, |task| node.cpu_for(&task.resources))
        } else {
            self.least
        }
    }

    /// What an allocation would hold beside `usage`. `luck` chooses among free dynamic ports.
    pub(crate) fn meet(
        &self,
        node: &NodeInfo,
        usage: &Usage,
        luck: u64,
    ) -> Result<Held, Rejection> {
        let capacity = self.capacity_on(node);
        let cores = self.choose_cores(node, usage)?;
        if let Some(dimension) = capacity.excess(node.usable() - usage.used()).next() {
            return Err(Rejection::Exhausted { dimension });
        }
        Ok(Held { capacity, ports: self.bind_ports(node, usage, luck)?, cores, may_burst: false })
    }

    fn choose_cores(
        &self,
        node: &NodeInfo,
        usage: &Usage,
    ) -> Result<BTreeMap<TaskName, Vec<u16>>, Rejection> {
        let mut free =
            node.reservable_cores.iter().copied().filter(|core| !usage.holds_core(*core));
        let tasks = self.group.tasks.iter().filter(|task| task.resources.cores > 0);
        let choose = |task: &Task| {
            let cores: Vec<_> = free.by_ref().take(task.resources.cores as usize).collect();
            if cores.len() < task.resources.cores as usize {
                return Err(Rejection::Exhausted { dimension: Dimension::Cores });
            }
            Ok((task.name.clone(), cores))
        };
        tasks.map(choose).collect()
    }

    fn bind_ports(
        &self,
        node: &NodeInfo,
        usage: &Usage,
        luck: u64,
    ) -> Result<Vec<Binding>, Rejection> {
        let mut bound: Vec<Binding> = Vec::with_capacity(self.ports.len());
        for (task, port, network) in &self.ports {
            let network = network.on(node).unwrap_or(network.text().into());
            let is_free = |ip: IpAddr, number: u16| {
                !usage.holds_port(ip, number)
                    && !node.networks.is_reserved(ip, number)
                    && !bound.iter().any(|it| (it.host_ip, it.host_port) == (ip, number))
            };
            let number_on = |ip| match port.fixed() {
                Some(number) => (port.ignore_collision || is_free(ip, number)).then_some(number),
                None => {
                    let range = &node.networks.dynamic_ports;
                    let first = range.clone().nth(luck as usize % range.len().max(1))?;
                    (first..=*range.end()).chain(*range.start()..first).find(|it| is_free(ip, *it))
                }
            };
            let found = node
                .networks
                .addresses_of(&network)
                .find_map(|it| Some((it.ip, number_on(it.ip)?)));
            let label = port.label.as_str().into();
            let (host_ip, host_port) = match (found, port.fixed()) {
                (Some(found), _) => found,
                (None, Some(port)) => return Err(Rejection::PortTaken { label, port }),
                (None, None) => return Err(Rejection::NoDynamicPort { label }),
            };
            bound.push(Binding {
                label,
                network: network.into(),
                host_ip,
                host_port,
                to: port.mapped_to(),
                task: task.cloned(),
                shared: port.ignore_collision && port.fixed().is_some(),
            });
        }
        Ok(bound)
    }
}
