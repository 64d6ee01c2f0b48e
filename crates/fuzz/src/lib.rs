//! One entry for each decoder that faces the network or the disk.
//!
//! Promise of every decoder: any input may be refused; none may panic, hang or fill the memory.
//! `tests/formats` drives the entries with seeded mutations, and `.fuzz/` with libFuzzer. No entry
//! sends anything, or writes outside a temporary directory.

mod disk;
mod http;
mod text;
mod wire;

use waggon_cluster::fuzz as cluster;
use waggon_mesh::proxy::fuzz as proxy;

/// Tells whether the input was accepted.
pub type Target = fn(&[u8]) -> bool;

/// Every fuzz target, by name.
pub const TARGETS: &[(&str, Target)] = &[
    // What agents send each other.
    ("frames", |input| block_on(cluster::frames(input))),
    ("handshake", |input| block_on(cluster::handshake(input))),
    ("rpc_message", cluster::rpc_message),
    ("rpc_request", wire::request),
    ("assignment", wire::assignment),
    ("raft_message", cluster::raft_message),
    ("gossip_packet", cluster::gossip_packet),
    ("gossip_request", cluster::gossip_request),
    // A server's files.
    ("log_file", |input| cluster::commands_in(input).is_ok()),
    ("log_row", cluster::log_row),
    ("command", disk::command),
    ("snapshot", disk::snapshot),
    ("state", |input| waggon_server::fuzz::state(input).is_some()),
    ("keystore", disk::keystore),
    ("gossip_keys_file", cluster::gossip_keys_file),
    ("members_file", cluster::members_file),
    ("peers_file", cluster::peers_file),
    // A client's files, and what its host tells it.
    ("node_file", disk::node_file),
    ("journal", disk::journal),
    ("credentials", waggon_client::fuzz::credentials),
    ("supervisor_record", disk::supervisor_record),
    ("supervisor_message", waggon_drivers::fuzz::supervisor_message),
    ("container_record", waggon_drivers::fuzz::container_record),
    ("container_output", waggon_drivers::fuzz::container_output),
    ("network_record", waggon_network::fuzz::network_record),
    ("cni_config", |input| as_text(input, waggon_network::fuzz::cni_config)),
    ("conntrack_tuple", waggon_network::fuzz::conntrack_tuple),
    ("csi_reply", |input| waggon_csi::fuzz::reply(input) > 0),
    ("csi_journal", waggon_csi::fuzz::journal),
    ("host_volume", waggon_host_volumes::fuzz),
    ("resolv_conf", |input| as_text(input, text::resolv_conf)),
    ("archive", disk::archive),
    ("sticky_disk", disk::sticky_disk),
    // DNS and the proxy.
    ("dns_packet", disk::dns_packet),
    ("dns_catalog", disk::dns_catalog),
    ("proxy_settings", proxy::settings),
    ("proxy_certificate", proxy::certificate),
    ("proxy_http", |input| block_on(proxy::requests(input))),
    // The API and the UI.
    ("http", http::raw),
    ("http_json", http::with_json),
    ("exec_frame", wire::exec_frame),
    ("filter", |input| as_text(input, text::filter)),
    ("jwt", |input| as_text(input, |jwt| block_on(waggon_server::fuzz::login(jwt)))),
    ("jwt_claims", wire::jwt_claims),
    // What people write.
    ("job", |input| as_text(input, |job| text::job(job, false))),
    ("job_hcl1", |input| as_text(input, |job| text::job(job, true))),
    ("layout", |input| as_text(input, text::layout)),
    ("config", |input| as_text(input, text::config)),
    ("small_file", |input| as_text(input, text::small_file)),
    ("volume_file", |input| as_text(input, text::volume_file)),
    ("template", |input| as_text(input, text::template)),
    ("address_template", |input| as_text(input, text::address_template)),
    ("dns_standby", waggon_client::fuzz::standby_message),
    ("env_file", |input| as_text(input, waggon_client::fuzz::env_file)),
    ("scalar", |input| as_text(input, text::scalar)),
];

/// Finds a fuzz target by its name.
pub fn target(name: &str) -> Option<Target> {
    TARGETS.iter().find(|(own, _)| *own == name).map(|(_, target)| *target)
}

fn as_text(bytes: &[u8], read: fn(&str) -> bool) -> bool {
    read(&String::from_utf8_lossy(bytes))
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    use tokio::runtime::{Builder, Runtime};
    thread_local!(static RUNTIME: Runtime = Builder::new_current_thread().max_blocking_threads(1).enable_all().build().unwrap());
    RUNTIME.with(|runtime| runtime.block_on(work))
}
