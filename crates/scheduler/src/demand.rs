//! What one allocation of a group needs, and how a node provides it.
//!
//! Invariant: a port has one owner at most on an address, whichever names that has. It also has one
//! at most on a host network, since a task may listen on every address; a pool is the exception.

use std::borrow::Cow;
use std::collections::BTreeMap;

use waggon_model::job::{Group, LifecycleHook, Port, Task};
use waggon_model::{
    Binding, Capacity, CpuMhz, Dimension, Held, HostAddress, NodeInfo, Rejection, TaskName,
};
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
    for task in group.tasks.iter().chain(&group.sidecar_tasks()) {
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
    ports: Vec<PortAsk<'a>>,
}

impl<'a> Demand<'a> {
    pub(crate) fn of(group: &'a Group) -> Self {
        let with_network = |(task, port): (_, &'a Port)| PortAsk {
            task,
            port: Cow::Borrowed(port),
            network: Operand::new(&port.host_network),
        };
        let mut ports: Vec<_> = ports_of(group).map(with_network).collect();
        ports.extend(group.sidecar_ports().into_iter().map(|port| PortAsk {
            task: None,
            port: Cow::Owned(port),
            network: Operand::new(waggon_model::DEFAULT_HOST_NETWORK),
        }));
        ports.sort_by_key(|ask| ask.port.fixed().is_none());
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
        Ok(Held { capacity, ports: self.bind_ports(node, usage, luck)?, cores, ..Held::default() })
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

    /// Every way in which a node falls short, where `meet` gives the first.
    pub(crate) fn shortfalls(&self, node: &NodeInfo, usage: &Usage) -> Vec<Rejection> {
        let excess = self.capacity_on(node).excess(node.usable() - usage.used());
        let mut reasons: Vec<_> =
            excess.map(|dimension| Rejection::Exhausted { dimension }).collect();
        reasons.extend(self.choose_cores(node, usage).err());
        let mut bound = Vec::new();
        // A missing network is a reason of its own.
        for ask in self
            .ports
            .iter()
            .filter(|ask| node.networks.addresses_of(&ask.network_on(node)).next().is_some())
        {
            match ask.bind(node, usage, &bound, 0) {
                Ok(binding) => bound.push(binding),
                Err(reason) => reasons.push(reason),
            }
        }
        reasons
    }

    fn bind_ports(
        &self,
        node: &NodeInfo,
        usage: &Usage,
        luck: u64,
    ) -> Result<Vec<Binding>, Rejection> {
        let mut bound = Vec::with_capacity(self.ports.len());
        for ask in &self.ports {
            bound.push(ask.bind(node, usage, &bound, luck)?);
        }
        Ok(bound)
    }
}

struct PortAsk<'a> {
    task: Option<&'a TaskName>,
    port: Cow<'a, Port>,
    network: Operand<'a>,
}

impl PortAsk<'_> {
    fn network_on<'a>(&'a self, node: &'a NodeInfo) -> Cow<'a, str> {
        self.network.on(node).unwrap_or(self.network.text().into())
    }

    /// `bound` are the allocation's earlier ports.
    fn bind(
        &self,
        node: &NodeInfo,
        usage: &Usage,
        bound: &[Binding],
        luck: u64,
    ) -> Result<Binding, Rejection> {
        let (port, network) = (&*self.port, self.network_on(node));
        let earlier = |number| bound.iter().filter(move |it| it.host_port == number);
        let may_take = |address: &HostAddress, number| {
            !node.networks.is_reserved(address.ip, number)
                && !usage.contests(address, number)
                && !earlier(number).any(|it| address.may_collide_with(it.host_ip, &it.network))
        };
        // Such a number is safe even between tasks of two networks that listen on every address.
        let is_unused = |number| {
            usage.holders_of(number).next().is_none()
                && earlier(number).next().is_none()
                && !node.networks.addresses.iter().any(|it| it.rule.reserved_ports.contains(number))
        };
        let number_on = |address: &HostAddress| match port.fixed() {
            Some(number) if port.ignore_collision => {
                (!node.networks.is_reserved(address.ip, number)).then_some(number)
            }
            Some(number) => may_take(address, number).then_some(number),
            None => {
                let range = &node.networks.dynamic_ports;
                let first = range.clone().nth(luck as usize % range.len().max(1))?;
                let numbers = (first..=*range.end()).chain(*range.start()..first);
                let mut free = numbers.filter(|it| may_take(address, *it)).peekable();
                let any = *free.peek()?;
                Some(free.find(|it| is_unused(*it)).unwrap_or(any))
            }
        };
        let found =
            node.networks.port_addresses(&network).find_map(|it| Some((it.ip, number_on(it)?)));
        let label = port.label.as_str().into();
        match (found, port.fixed()) {
            (Some((host_ip, host_port)), fixed) => Ok(Binding {
                label,
                network: network.into(),
                host_ip,
                host_port,
                to: port.mapped_to(),
                task: self.task.cloned(),
                shared: port.ignore_collision && fixed.is_some(),
                origin: None,
            }),
            (None, Some(port)) => Err(Rejection::PortTaken { label, port }),
            (None, None) => Err(Rejection::NoDynamicPort { label }),
        }
    }
}
