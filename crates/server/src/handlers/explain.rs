//! Says where each address, port and name came from, and why work is not placed.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::RangeInclusive;

use waggon_model::interpolation::resolve;
use waggon_model::job::{Group, JobType, NetworkMode, Port, VolumeType};
use waggon_model::storage::VolumeKey;
use waggon_model::{
    Alloc, Binding, DNS_LABEL, EvalStatus, Namespace, NodeInfo, Rejection, VolumeObjection,
};
use waggon_protocol::explain::*;
use waggon_protocol::{Capability, Error, Grants, Router};
use waggon_resources::ports_of;
use waggon_state::State;

use crate::Server;
use crate::server::reads::ReadRoutes;
use crate::storage::explain::{facts_of_alloc, facts_of_volume};
use crate::store::Subject;

/// Of a larger job, only this many allocations have their ports listed.
const MOST_ALLOCS: usize = 100;
/// Each port takes three facts, and an allocation may have a thousand.
const MOST_PORT_FACTS: usize = 10_000;
/// Each group is tried on every node, so an explanation of a job stops at either of these.
const MOST_GROUPS: usize = 50;
const MOST_LINES: usize = 100_000;

pub(crate) fn route(router: &mut Router<Server>) {
    router.read(
        |request: &ExplainNode| Subject::Node(request.0),
        |state, request| {
            Ok(of_facts(node(&state.node(request.0).ok_or_else(|| Error::not_found("node"))?.info)))
        },
    );
    router.read(
        |request: &ExplainAlloc| Subject::Alloc(request.0),
        |state, request| {
            Ok(of_facts(alloc(
                state,
                state.alloc(request.0).ok_or_else(|| Error::not_found("alloc"))?,
            )))
        },
    );
    router.scan(|_| Subject::Everything, job);
    router.scan(|request: &ExplainVolume| Subject::Volume(request.0.clone()), volume);
}

fn volume(
    state: &State,
    ExplainVolume(key): &ExplainVolume,
    grants: &Grants,
) -> Result<Explanation, Error> {
    let kinds = [
        (VolumeType::Csi, Capability::CsiReadVolume),
        (VolumeType::Host, Capability::HostVolumeRead),
    ];
    let mut readable =
        kinds.into_iter().filter(|kind| grants.allows(&key.namespace, kind.1)).peekable();
    readable.peek().ok_or_else(Error::denied)?;
    let facts = readable.find_map(|(kind, _)| facts_of_volume(state, kind, key));
    facts.map(of_facts).ok_or_else(|| Error::not_found("volume"))
}

fn of_facts(facts: Vec<Fact>) -> Explanation {
    Explanation { facts, unplaced: Vec::new() }
}

fn fact(subject: impl Display, value: impl Display, origin: impl Display) -> Fact {
    Fact { subject: subject.to_string(), value: value.to_string(), origin: origin.to_string() }
}

fn found_by(interface: &str, cidr: Option<impl Display>, rule: &str) -> String {
    let within = cidr.map(|cidr| format!(" in {cidr}")).unwrap_or_default();
    format!("found on {interface}{within}; {rule}")
}

fn node(info: &NodeInfo) -> Vec<Fact> {
    let networks = &info.networks;
    let mut facts = vec![
        fact("ID", info.id, "made at random at its first start, and kept in its data directory"),
        fact("name", &info.name, info.origin_of("name")),
        fact("datacenter", &info.datacenter, info.origin_of("datacenter")),
        fact("node pool", &info.pool, info.origin_of("node_pool")),
    ];
    let label = info.attributes.get(DNS_LABEL);
    facts.extend(
        label.map(|label| {
            fact("DNS label", label, "derived from its name when it first registered")
        }),
    );
    facts.extend(info.http.map(|http| fact("HTTP address", http, info.origin_of("http"))));
    for address in &networks.addresses {
        let (network, rule) = (&address.rule.network, &address.rule);
        let found = found_by(&address.interface, rule.cidr.map(|cidr| cidr.trunc()), &rule.origin);
        facts.push(fact(format!("host network {network}"), address.ip, found));
        let reserved = Some(&rule.reserved_ports).filter(|ports| !ports.is_empty());
        facts.extend(
            reserved.map(|ports| fact(format!("reserved on {}", address.ip), ports, &rule.origin)),
        );
    }
    for unmatched in &networks.unmatched {
        facts.push(fact(
            format!("host network {}", unmatched.rule.network),
            "not offered",
            format!("{unmatched}; {}", unmatched.rule.origin),
        ));
    }
    let everywhere = Some(&networks.reserved_ports).filter(|ports| !ports.is_empty());
    facts.extend(
        everywhere.map(|ports| {
            fact("reserved on every address", ports, info.origin_of("reserved_ports"))
        }),
    );
    facts.push(fact(
        "dynamic ports",
        span(&networks.dynamic_ports),
        info.origin_of("dynamic_ports"),
    ));
    let of_cloud = info
        .attributes
        .iter()
        .filter(|(key, _)| key.trim_start_matches("unique.").starts_with("platform."));
    facts.extend(of_cloud.map(|(key, value)| fact(key, value, info.origin_of("platform"))));
    facts
}

fn span(ports: &RangeInclusive<u16>) -> String {
    format!("{}-{}", ports.start(), ports.end())
}

fn alloc(state: &State, alloc: &Alloc) -> Vec<Fact> {
    let node = state.node(alloc.node).map(|node| &*node.info);
    let chosen = format!("the best of {} nodes scored when it was placed", alloc.search.evaluated);
    let name = node.map_or("no longer known", |node| &node.name);
    let mut facts = vec![
        fact("name", alloc.name(), "its job, its group and its index"),
        fact("node", format!("{} ({name})", alloc.node), chosen),
    ];
    facts.extend(ports(state, alloc, ""));
    facts.extend(facts_of_alloc(state, alloc, ""));
    facts
}

fn ports(state: &State, alloc: &Alloc, prefix: &str) -> Vec<Fact> {
    let group = state.revision(alloc.revision).and_then(|job| job.group(alloc.group.as_str()));
    let own = alloc.report.as_ref().and_then(|report| report.network.as_ref()).map(|own| {
        let giver = match group.map(Group::network_mode) {
            Some(NetworkMode::Cni(name)) => format!("the plugins of the CNI network {name}"),
            _ => "its node, from the bridge's subnet".to_owned(),
        };
        let origin = format!("on {} in its own network; given by {giver}", own.interface);
        fact(format!("{prefix}own address"), own.address, origin)
    });
    let lost = alloc.report.as_ref().and_then(|report| report.lost_address).map(|ip| {
        fact(format!("{prefix}lost address"), ip, "its node no longer has it, so it is replaced")
    });
    let asked = group.into_iter().flat_map(ports_of);
    let asked: BTreeMap<_, _> =
        asked.map(|(task, port)| ((task, port.label.as_str()), port)).collect();
    let ports = alloc.held.ports.iter().flat_map(|binding| {
        let asked = asked.get(&(binding.task.as_ref(), binding.label.as_str()));
        port(binding, asked.copied(), prefix)
    });
    own.into_iter().chain(lost).chain(ports).collect()
}

fn port(binding: &Binding, asked: Option<&Port>, prefix: &str) -> [Fact; 3] {
    let Binding { label, network, host_ip, host_port, .. } = binding;
    let owner = binding
        .task
        .as_ref()
        .map_or_else(|| "the group".to_owned(), |task| format!("task {task:?}"));
    let written = asked.map(|port| port.host_network.as_str()).filter(|written| written != network);
    let written = written.map(|written| format!(", which {written} gave")).unwrap_or_default();
    let origin = binding.origin.as_deref();
    let found = origin.map_or_else(
        || "chosen by a release that did not store by which rule".to_owned(),
        |address| {
            found_by(&address.interface, address.cidr.map(|cidr| cidr.trunc()), &address.rule)
        },
    );
    let number = match (asked.and_then(|port| port.fixed()), origin) {
        (Some(_), _) => format!("`static` in the port block of {owner}"),
        (None, Some(it)) => format!("a free one of {}; {}", span(&it.dynamic_ports), it.range),
        (None, None) => "a free one of the node's dynamic ports at the time".to_owned(),
    };
    let inside = binding.to.map_or_else(
        || "the same as on the host".to_owned(),
        |_| format!("`to` in the port block of {owner}"),
    );
    [
        fact(
            format!("{prefix}port {label}: address"),
            host_ip,
            format!("host network {network}{written}: {found}"),
        ),
        fact(format!("{prefix}port {label}: on the host"), host_port, number),
        fact(format!("{prefix}port {label}: in the task"), binding.task_port(), inside),
    ]
}

fn job(state: &State, ExplainJob(key): &ExplainJob, grants: &Grants) -> Result<Explanation, Error> {
    let (record, job) = state.current_job(key).ok_or_else(|| Error::not_found("job"))?;
    let mut live: Vec<_> = state.allocs_of(key).filter(|alloc| alloc.is_live()).collect();
    live.sort_by_key(|alloc| (&alloc.group, alloc.index));
    let mut facts = vec![fact(
        "allocations",
        live.len(),
        format!(
            "those that are wanted; the ports and volumes of up to {MOST_ALLOCS} follow, in {MOST_PORT_FACTS} lines at most"
        ),
    )];
    facts.extend(
        live.iter()
            .take(MOST_ALLOCS)
            .flat_map(|alloc| {
                let prefix = format!("{} {} ", alloc.id.short(), alloc.name());
                [ports(state, alloc, &prefix), facts_of_alloc(state, alloc, &prefix)].concat()
            })
            .take(MOST_PORT_FACTS),
    );
    let blocked = state.open_evals_of(key).filter(|eval| eval.status == EvalStatus::Blocked);
    let failures: BTreeMap<_, _> = blocked.flat_map(|eval| &eval.failures).collect();
    // A system job is wanted on every node, so each node without it needs a reason.
    let is_everywhere = job.kind == JobType::System && !record.current.stop;
    let is_unplaced = |group: &&Group| is_everywhere || failures.contains_key(&group.name);
    let groups: Vec<_> = job.groups.iter().filter(is_unplaced).collect();
    let first = &groups[..groups.len().min(MOST_GROUPS)];
    let explained =
        waggon_scheduler::explain(state, key, first, MOST_LINES).map_err(Error::invalid)?;
    if explained.len() < groups.len() {
        let limit = format!("the limit is {MOST_GROUPS}, or {MOST_LINES} nodes and reasons");
        facts.push(fact("groups explained", explained.len(), limit));
    }
    let mut unplaced = Vec::new();
    for (group, verdicts) in groups.into_iter().zip(explained) {
        let copies = live.iter().filter(|alloc| is_everywhere && alloc.group == group.name);
        let served: BTreeSet<_> = copies.map(|alloc| alloc.node).collect();
        let verdicts = verdicts.into_iter().filter(|(id, _)| !served.contains(id));
        let nodes = verdicts.filter_map(|(id, reasons)| {
            let node = &state.node(id)?.info;
            let reasons = reasons
                .iter()
                .map(|reason| in_full(state, grants, &key.namespace, reason, node))
                .collect();
            Some(NodeVerdict { id, name: node.name.clone(), reasons })
        });
        let nodes: Vec<_> = nodes.collect();
        let count = if is_everywhere { nodes.len() as u32 } else { failures[&group.name].unplaced };
        let quota = failures.get(&group.name).and_then(|failure| failure.quota.clone());
        unplaced.extend((count > 0).then(|| Unplaced {
            group: group.name.clone(),
            count,
            quota,
            nodes,
        }));
    }
    Ok(Explanation { facts, unplaced })
}

/// Who reserves a port on a node, and who holds it.
fn claims_on(state: &State, grants: &Grants, node: &NodeInfo, port: u16) -> BTreeSet<String> {
    let rules = node
        .networks
        .addresses
        .iter()
        .map(|address| (&address.rule.reserved_ports, address.rule.origin.as_str()));
    let reservations =
        rules.chain([(&node.networks.reserved_ports, node.origin_of("reserved_ports"))]);
    let reserved = reservations
        .filter(|(ports, _)| ports.contains(port))
        .map(|(_, origin)| format!("reserved by {origin}"));
    let held = state.allocs_on(node.id).filter(|alloc| alloc.is_holding()).flat_map(|alloc| {
        let bindings = alloc.held.ports.iter().filter(move |binding| binding.host_port == port);
        let holder = match grants.allows(&alloc.job.namespace, Capability::ReadJob) {
            true => format!("{} {}", alloc.id.short(), alloc.name()),
            false => "an allocation of another namespace".to_owned(),
        };
        bindings.map(move |binding| {
            format!("{holder} holds it on {}, of host network {}", binding.host_ip, binding.network)
        })
    });
    reserved.chain(held).collect()
}

/// A reason, with what this node has instead.
fn in_full(
    state: &State,
    grants: &Grants,
    namespace: &Namespace,
    reason: &Rejection,
    node: &NodeInfo,
) -> String {
    match reason {
        Rejection::Constraint { text } => {
            let here = resolve(text, &|name| {
                Some(
                    node.lookup(name)
                        .map_or_else(|| "<unset>".into(), |value| format!("{value:?}")),
                )
            });
            format!("the constraint {text} fails, as {here}")
        }
        Rejection::HostNetwork { network, .. } => {
            match node
                .networks
                .unmatched
                .iter()
                .find(|unmatched| unmatched.rule.network == *network)
            {
                Some(unmatched) => format!("{reason}: {unmatched}; {}", unmatched.rule.origin),
                None => format!("{reason}: its config has no such host_network"),
            }
        }
        Rejection::Driver { name } => match node.drivers.get(name) {
            Some(status) => format!("{reason}: {}", status.health_description),
            None => reason.to_string(),
        },
        Rejection::PortTaken { port, .. } => claims_on(state, grants, node, *port)
            .iter()
            .fold(reason.to_string(), |text, claim| format!("{text}; {claim}")),
        Rejection::Volume { source, why: VolumeObjection::InUse } => {
            let host = state.host_volume_named(node.id, source).map(|it| &it.key);
            let host = host.filter(|key| key.namespace == *namespace);
            let host = host.into_iter().flat_map(|key| state.claimants(VolumeType::Host, key));
            let csi = VolumeKey::new(namespace.clone(), source.clone());
            let holder =
                state.claimants(VolumeType::Csi, &csi).chain(host).min_by_key(|it| it.1.read_only);
            let holder =
                holder.map(|(it, _)| format!("; {} {} holds it", it.id.short(), it.name()));
            format!("{reason}{}", holder.unwrap_or_default())
        }
        Rejection::Exhausted { dimension } => format!("too little {} is free", dimension.name()),
        _ => reason.to_string(),
    }
}
