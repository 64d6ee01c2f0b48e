//! The servers of every region, each with its three addresses.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use maud::html;
use waggon_model::Region;
use waggon_protocol::members::{ListMembers, Member};
use waggon_protocol::status::GetLeader;

use super::Rendered;
use crate::Visit;
use crate::frame::Page;
use crate::parts::*;

fn tag<'a>(member: &'a Member, name: &str) -> &'a str {
    member.tags.get(name).map_or("", String::as_str)
}

fn rpc_address(member: &Member) -> Option<SocketAddr> {
    Some(SocketAddr::new(tag(member, "rpc_addr").parse().ok()?, tag(member, "port").parse().ok()?))
}

pub(super) async fn list(visit: &Visit) -> Rendered {
    let (members, mut regions) = (visit.ask(ListMembers).await?.members, Vec::new());
    for region in members.iter().map(|it| tag(it, "region")).collect::<BTreeSet<_>>() {
        let mut there = visit.clone();
        there.options.region = Some(Region::new(region));
        let is_alive = members.iter().any(|it| tag(it, "region") == region && it.status == "alive");
        let leader =
            if is_alive { there.ask(GetLeader).await.ok().and_then(|it| it.0) } else { None };
        let rows = members.iter().filter(|it| tag(it, "region") == region).map(|it| {
            let leads = leader.is_some_and(|leader| rpc_address(it) == Some(leader.socket()));
            let status = html! { (badge(&it.status)) @if leads { " " (badge("leader")) } };
            let (rpc, peer) =
                (rpc_address(it).map(code).unwrap_or_default(), SocketAddr::new(it.addr, it.port));
            row![
                it.name,
                status,
                tag(it, "dc"),
                code(tag(it, "http_addr")),
                rpc,
                code(peer),
                tag(it, "build")
            ]
        });
        let titles =
            "Server|Status|Datacenter|HTTP, for people|RPC, for clients|Serf, for servers|Version";
        let warning = html! { @if leader.is_none() { p.problem { "This region has no leader." } } };
        regions
            .push(section(format!("Region {region}"), html! { (warning) (table(titles, rows)) }));
    }
    Ok(Page::new("Servers", html! { @for region in regions { (region) } }))
}
