//! What a proxy counts, in Prometheus's text format.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::Proxy;

/// Of the inbound listener, or of one upstream.
#[derive(Default)]
pub(super) struct Counters {
    pub opened: AtomicU64,
    pub open: AtomicU64,
    pub broken: AtomicU64,
    pub failed: AtomicU64,
    refused: AtomicU64,
    /// Which peer is next.
    pub turn: AtomicUsize,
}

impl Counters {
    pub(super) fn count_refusal(&self) {
        self.refused.fetch_add(1, Relaxed);
    }
}

/// The name, the type, the help, and the value.
type Family = (&'static str, &'static str, &'static str, fn(&Counters) -> &AtomicU64);

#[rustfmt::skip]
const FAMILIES: [Family; 5] = [
    ("connections_total", "counter", "Connections that were carried.", |it| &it.opened),
    ("connections_open", "gauge", "Connections that are being carried.", |it| &it.open),
    ("connections_broken_total", "counter", "Connections that ended in an error.", |it| &it.broken),
    ("connect_failures_total", "counter", "Failures to reach a peer or the application.", |it| &it.failed),
    ("refusals_total", "counter", "Callers refused for their certificate or by intentions.", |it| &it.refused),
];

impl Proxy {
    pub(super) fn metrics(&self) -> String {
        let outbound = self.listeners.upstreams.iter().map(|it| ("outbound", &it.service));
        let flows = std::iter::once(("inbound", &self.listeners.service)).chain(outbound);
        let mut text = String::new();
        for (name, kind, help, value) in FAMILIES {
            text +=
                &format!("# HELP waggon_proxy_{name} {help}\n# TYPE waggon_proxy_{name} {kind}\n");
            // Two upstreams may have one destination, and a series may appear only once.
            let mut sums = BTreeMap::<_, u64>::new();
            let counters = std::iter::once(&self.inbound).chain(&self.outbound);
            for (flow, counters) in flows.clone().zip(counters) {
                *sums.entry(flow).or_default() += value(counters).load(Relaxed);
            }
            for ((direction, service), sum) in sums {
                let service = service
                    .to_string()
                    .replace('\\', r"\\")
                    .replace('"', "\\\"")
                    .replace('\n', r"\n");
                text += &format!(
                    "waggon_proxy_{name}{{direction=\"{direction}\",service=\"{service}\"}} {sum}\n"
                );
            }
        }
        text
    }
}
