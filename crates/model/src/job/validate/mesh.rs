//! Rules for transparent proxies and ingress gateways.

use super::*;
use crate::mesh::{ANY, parse_range};

pub(super) fn transparent(at: &mut At, block: &TransparentProxy, group: &Group) {
    let connects = group.services.iter().filter(|it| it.connect.is_some()).count();
    at.refuse(connects > 1, "must be in its group's only connect block");
    let has_dns = group.networks.iter().any(|it| it.dns.is_some());
    at.refuse(has_dns && !block.no_dns, "needs no_dns = true beside a network's dns block");
    let uids = block.exclude_uids.iter().map(|it| (TransparentProxy::EXCLUDE_UIDS, it));
    let own = Some((TransparentProxy::UID, &block.uid)).filter(|it| !it.1.is_empty());
    for (key, uid) in uids.chain(own) {
        let is_wrong = !has_reference(uid) && uid.parse::<u32>().is_err();
        at.refuse_key(key, is_wrong, format_args!("{uid:?} is not the number of a user"));
    }
    for range in block.exclude_outbound_cidrs.iter().filter(|it| !has_reference(it)) {
        if let Err(why) = parse_range(range) {
            at.refuse_key(TransparentProxy::EXCLUDE_OUTBOUND_CIDRS, true, why);
        }
    }
}

pub(super) fn ingress(at: &mut At, ingress: &Ingress) {
    at.refuse(ingress.listeners.is_empty(), "needs at least one listener");
    let mut ports = BTreeSet::new();
    at.each(Ingress::LISTENERS, &ingress.listeners, |at, block| {
        at.refuse_key(IngressListener::PORT, block.port == 0, "is required");
        at.refuse_key(
            IngressListener::PORT,
            !ports.insert(block.port),
            "another listener has this port",
        );
        listener(at, block);
    });
}

fn listener(at: &mut At, listener: &IngressListener) {
    let is_tcp = listener.protocol == IngressProtocol::Tcp;
    at.refuse(listener.services.is_empty(), "needs a service");
    at.refuse(
        is_tcp && listener.services.len() > 1,
        "can have only one service with the protocol tcp",
    );
    let mut hosts = BTreeSet::new();
    at.each(IngressListener::SERVICES, &listener.services, |at, service| {
        at.require(IngressService::NAME, &service.name);
        let has_headers = service.request_headers.is_some() || service.response_headers.is_some();
        at.refuse(
            is_tcp && (service.name == ANY || !service.hosts.is_empty() || has_headers),
            "the name *, hosts and headers need the protocol http",
        );
        let key = IngressService::HOSTS;
        at.refuse_key(
            key,
            service.name == ANY && !service.hosts.is_empty(),
            "cannot go with the name *",
        );
        for host in &service.hosts {
            let is_wrong = host != ANY && host.strip_prefix("*.").unwrap_or(host).contains('*');
            at.refuse_key(
                key,
                is_wrong,
                format_args!("{host:?} may have * only as its first label"),
            );
            let is_new = hosts.insert(host.to_ascii_lowercase());
            at.refuse_key(key, !is_new, format_args!("{host:?} is in this listener twice"));
        }
    });
}
