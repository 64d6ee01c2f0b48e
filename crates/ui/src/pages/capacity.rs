//! A picture of what the nodes have, and of the jobs that fill it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use maud::{Markup, html};
use waggon_model::{Capacity, DiskMb, IdPrefix, JobId, Namespace, NodeId, NodeStatus};
use waggon_protocol::allocs::ListAllocs;
use waggon_protocol::views::{AllocStub, NodeResources, NodeStub};
use waggon_protocol::{ErrorKind, Scope};

use super::{Rendered, node};
use crate::Visit;
use crate::charts::{Share, bar, swatch};
use crate::frame::Page;
use crate::parts::*;
use crate::paths;

/// As many as can be told apart. Smaller jobs share one more.
const COLOURS: usize = 8;

type Job<'a> = (&'a Namespace, &'a JobId);
type Holdings<'a> = BTreeMap<Job<'a>, Capacity>;
type Measure = fn(&Capacity) -> u64;

const CPU: Measure = |it| it.cpu.0;
const MEMORY: Measure = |it| it.memory.0;

fn held(alloc: &AllocStub) -> Capacity {
    let tasks = alloc.allocated_resources.iter().flat_map(|it| it.tasks.values());
    tasks
        .map(|it| Capacity { cpu: it.cpu.cpu_shares, memory: it.memory.memory, disk: DiskMb(0) })
        .sum()
}

fn usable(node: &NodeStub) -> Capacity {
    let amounts = |it: &Option<NodeResources>| {
        it.as_ref().map_or([0; 2], |it| [it.cpu.cpu_shares.0, it.memory.size.0])
    };
    let ([cpu, memory], [kept_cpu, kept_memory]) =
        (amounts(&node.node_resources), amounts(&node.reserved_resources));
    Capacity::new(cpu.saturating_sub(kept_cpu), memory.saturating_sub(kept_memory), 0)
}

pub(super) async fn show(visit: &Visit) -> Rendered {
    let mut nodes = visit.ask(node::listing(IdPrefix::default(), true)).await?;
    nodes.retain(|node| node.status != NodeStatus::Down);
    let request = ListAllocs {
        scope: Scope::All,
        prefix: IdPrefix::default(),
        with_resources: true,
        with_task_states: false,
    };
    let allocs = match visit.ask(request).await {
        Err(error) if error.kind == ErrorKind::Denied => Vec::new(),
        other => other?,
    };
    let (mut all, mut by_node) = (Holdings::new(), BTreeMap::<NodeId, Holdings>::new());
    for alloc in allocs.iter().filter(|it| !it.client_status.has_ended()) {
        for holdings in [&mut all, by_node.entry(alloc.node).or_default()] {
            let sum = holdings.entry((&alloc.namespace, &alloc.job_id)).or_default();
            *sum = [*sum, held(alloc)].into_iter().sum();
        }
    }
    let mut largest: Vec<_> = all.keys().copied().collect();
    largest.sort_by_key(|job| Reverse(all[job].memory));
    largest.truncate(COLOURS);

    let (whole, none): (Capacity, _) = (nodes.iter().map(usable).sum(), Holdings::new());
    nodes.sort_by(|a, b| (&a.datacenter, &a.name).cmp(&(&b.datacenter, &b.name)));
    let of_node = |it: &NodeStub| {
        let holdings = by_node.get(&it.id).unwrap_or(&none);
        let [cpu, memory] =
            [CPU, MEMORY].map(|measure| filling(holdings, &largest, measure, usable(it)));
        row![
            link(visit.to(paths::node(it.id)), &it.name),
            it.datacenter,
            node::status(it),
            cpu.0,
            cpu.1,
            memory.0,
            memory.1
        ]
    };
    let body = html! {
        div.columns.large { @for (name, measure, total) in [("CPU", CPU, format!("{} MHz", whole.cpu.0)), ("Memory", MEMORY, bytes(whole.memory.0 << 20))] {
            @let (picture, percent) = filling(&all, &largest, measure, whole);
            figure { figcaption { (name) ": " (percent) " of " (total) " is set aside" } (picture) }
        } }
        ul.legend {
            @for (position, (namespace, id)) in largest.iter().enumerate() {
                li { (swatch(&format!("c{position}"))) (link(visit.to(paths::job(namespace, id)), id)) }
            }
            @if all.len() > COLOURS { li { (swatch("rest")) (all.len() - COLOURS) " smaller jobs" } }
        }
        @if visit.options.token.is_some() { p.quiet { "Work that your token may not read is shown as free room." } }
        (section("Nodes", paged(visit, "Node|Datacenter|Status|CPU||Memory|", &nodes, of_node)))
    };
    Ok(Page::new("Capacity", body))
}

/// A bar, and how full it is.
fn filling(
    holdings: &Holdings,
    largest: &[Job],
    measure: Measure,
    whole: Capacity,
) -> (Markup, String) {
    let share = |(position, job): (usize, &Job)| Share {
        name: job.1.to_string(),
        colour: format!("c{position}"),
        amount: holdings.get(job).map_or(0, measure),
    };
    let mut shares: Vec<_> = largest.iter().enumerate().map(share).collect();
    let used: u64 = holdings.values().map(measure).sum();
    let amount = used - shares.iter().map(|it| it.amount).sum::<u64>();
    shares.push(Share { name: "smaller jobs".into(), colour: "rest".into(), amount });
    (bar(&shares, measure(&whole).max(used)), format!("{}%", 100 * used / measure(&whole).max(1)))
}
