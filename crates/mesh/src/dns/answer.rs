//! The records for a question, from the copy of the catalog. Nothing here does I/O.
//!
//! Promise: an instance with a critical check is never given, and nothing may be cached.

use std::collections::BTreeSet;
use std::net::IpAddr;

use hickory_proto::op::{Message, Query, ResponseCode};
use hickory_proto::rr::rdata::{CNAME, SOA, SRV};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use rand::seq::SliceRandom;
use waggon_model::job::sidecar_service_name;
use waggon_model::mesh::virtual_address;
use waggon_model::{CheckStatus, Instance, Namespace, ServiceRegistration};

use super::Audience;
use super::contents::Contents;
use super::question::{Question, Subject};

const TTL: u32 = 0;

pub(super) fn answer(
    reply: &mut Message,
    query: &Query,
    question: &Question,
    audience: &Audience,
    catalog: &Contents,
) {
    let is_here = |datacenter: &str| {
        question.datacenter.as_ref().is_none_or(|asked| asked.eq_ignore_ascii_case(datacenter))
    };
    let exists = match &question.subject {
        Subject::Service { name, tag } => {
            let has_tag = |it: &Instance| {
                tag.as_ref().is_none_or(|tag| {
                    it.service.tags.iter().any(|own| own.eq_ignore_ascii_case(tag))
                })
            };
            let namespace = namespace(question, audience);
            let all = namespace.iter().flat_map(|namespace| catalog.instances(namespace, name));
            let fit =
                all.filter(|it| is_here(&it.datacenter) && has_tag(it)).map(|it| &*it.service);
            let mut healthy: Vec<_> =
                fit.filter(|it| it.health() != CheckStatus::Critical).collect();
            healthy.shuffle(&mut rand::rng());
            add_instances(reply, query, question.domain, &healthy);
            !healthy.is_empty()
        }
        Subject::Virtual(name) => {
            let (namespace, proxies) = (namespace(question, audience), sidecar_service_name(name));
            let all = namespace.iter().flat_map(|it| catalog.instances(it, &proxies));
            let proxy = all.filter(|it| is_here(&it.datacenter)).last();
            let address =
                proxy.map(|it| it.virtual_address.unwrap_or_else(|| virtual_address(name)));
            reply.answers.extend(address.and_then(|it| address_for(query, it.into())));
            address.is_some()
        }
        Subject::Node(label) => {
            let node = catalog.nodes.get(label.as_str()).filter(|it| is_here(&it.datacenter));
            reply.answers.extend(node.and_then(|it| address_for(query, it.address)));
            node.is_some()
        }
        Subject::Address(ip) => {
            reply.answers.extend(address_for(query, *ip));
            true
        }
        Subject::Branch => true,
        Subject::Nothing => false,
    };
    reply.metadata.authoritative = true;
    if !exists {
        reply.metadata.response_code = ResponseCode::NXDomain;
    }
    match start_of_authority(question.domain) {
        Some(soa) if query.query_type == RecordType::SOA && query.name == soa.name => {
            reply.answers.push(soa)
        }
        soa if reply.answers.is_empty() => reply.authorities.extend(soa),
        _ => {}
    }
}

/// A task sees its own namespace alone.
fn namespace(question: &Question, audience: &Audience) -> Option<Namespace> {
    match (audience, &question.namespace) {
        (Audience::Host, asked) => Some(asked.as_ref().map(Namespace::new).unwrap_or_default()),
        (Audience::Task { namespace, .. }, asked) => asked
            .as_ref()
            .is_none_or(|it| it.eq_ignore_ascii_case(namespace.as_str()))
            .then(|| namespace.clone()),
    }
}

fn add_instances(
    reply: &mut Message,
    query: &Query,
    domain: &str,
    instances: &[&ServiceRegistration],
) {
    let record = |data| Record::from_rdata(query.name.clone(), TTL, data);
    let mut seen = BTreeSet::new();
    for instance in instances {
        let (ip, is_new) =
            (instance.address.parse::<IpAddr>().ok(), seen.insert(&instance.address));
        if query.query_type != RecordType::SRV {
            reply.answers.extend(ip.filter(|_| is_new).and_then(|ip| address_for(query, ip)));
        } else if let Some(target) =
            ip.map_or_else(|| host_name(instance), |ip| name_of(ip, domain))
        {
            let glue =
                ip.filter(|_| is_new).map(|ip| Record::from_rdata(target.clone(), TTL, ip.into()));
            reply.additionals.extend(glue);
            let weight = instance.weight().try_into().unwrap_or(u16::MAX);
            reply.answers.push(record(RData::SRV(SRV::new(1, weight, instance.port, target))));
        }
    }
    // An alias must stand alone, so it is given only where no instance has an IP.
    let is_alias = |it: &&ServiceRegistration| it.address.parse::<IpAddr>().is_err();
    if query.query_type != RecordType::SRV && instances.iter().all(is_alias) {
        let alias = instances.iter().find_map(|it| host_name(it));
        reply.answers.extend(alias.map(|name| record(RData::CNAME(CNAME(name)))));
    }
}

fn address_for(query: &Query, ip: IpAddr) -> Option<Record> {
    let data = RData::from(ip);
    let is_wanted = [RecordType::ANY, data.record_type()].contains(&query.query_type);
    is_wanted.then(|| Record::from_rdata(query.name.clone(), TTL, data))
}

fn host_name(instance: &ServiceRegistration) -> Option<Name> {
    Name::from_ascii(format!("{}.", instance.address.trim_end_matches('.'))).ok()
}

fn name_of(ip: IpAddr, domain: &str) -> Option<Name> {
    let digits = match ip {
        IpAddr::V4(ip) => hex::encode(ip.octets()),
        IpAddr::V6(ip) => hex::encode(ip.octets()),
    };
    Name::from_ascii(format!("{digits}.addr.{domain}.")).ok()
}

/// Its minimum tells resolvers not to cache an absence either.
fn start_of_authority(domain: &str) -> Option<Record> {
    let name = |front: &str| Name::from_ascii(format!("{front}{domain}.")).ok();
    let soa = SOA::new(name("ns.")?, name("hostmaster.")?, 1, 3600, 600, 86400, TTL);
    Some(Record::from_rdata(name("")?, TTL, RData::SOA(soa)))
}
