//! Routes of Nomad for what waggon does not have. Each says so.

use std::future::ready;

use waggon_protocol::{Error, ErrorKind};

use crate::endpoints::Method;
use crate::table::Table;

const ABSENT: &[(&str, &str)] = &[
    ("/v1/deployment/unblock/{}", "multiregion deployments"),
    ("/v1/agent/pprof/{*}", "Go profiler"),
    ("/v1/client/allocation/{}/snapshot", "route for Nomad's own agents to move a disk"),
    ("/v1/operator/license", "licence"),
    ("/v1/sentinel/{*}", "Sentinel policies"),
];

pub(super) fn add(table: &mut Table) {
    for &(pattern, what) in ABSENT {
        for method in [Method::Get, Method::Put, Method::Delete] {
            let refusal =
                move || Error::new(ErrorKind::Unsupported, format!("waggon has no {what}"));
            table.custom(method, pattern, move |_| ready(Err(refusal())));
        }
    }
}
