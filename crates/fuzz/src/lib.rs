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

pub const TARGETS: &[(&str, Target)] = &[
    // Between agents.
    ("frames", |it| block_on(cluster::frames(it))),
    ("handshake", |it| block_on(cluster::handshake(it))),
    ("rpc_message", cluster::rpc_message),
    ("rpc_request", wire::request),
    ("assignment", wire::assignment),
    ("raft_message", cluster::raft_message),
    ("gossip_packet", cluster::gossip_packet),
    ("gossip_request", cluster::gossip_request),
    // A server's files.
    ("log_file", |it| cluster::commands_in(it).is_ok()),
    ("log_row", cluster::log_row),
    ("command", disk::command),
    ("snapshot", disk::snapshot),
    ("state", |it| waggon_server::fuzz::state(it).is_some()),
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
    ("cni_config", |it| as_text(it, waggon_network::fuzz::cni_config)),
    ("conntrack_tuple", waggon_network::fuzz::conntrack_tuple),
    ("resolv_conf", |it| as_text(it, text::resolv_conf)),
    ("archive", disk::archive),
    ("sticky_disk", disk::sticky_disk),
    // DNS and the proxy.
    ("dns_packet", disk::dns_packet),
    ("dns_catalog", disk::dns_catalog),
    ("proxy_settings", proxy::settings),
    ("proxy_certificate", proxy::certificate),
    ("proxy_http", |it| block_on(proxy::requests(it))),
    // The API and the UI.
    ("http", http::raw),
    ("http_json", http::with_json),
    ("exec_frame", wire::exec_frame),
    ("filter", |it| as_text(it, text::filter)),
    ("jwt", |it| as_text(it, |jwt| block_on(waggon_server::fuzz::login(jwt)))),
    ("jwt_claims", wire::jwt_claims),
    // What people write.
    ("job", |it| as_text(it, |job| text::job(job, false))),
    ("job_hcl1", |it| as_text(it, |job| text::job(job, true))),
    ("layout", |it| as_text(it, text::layout)),
    ("config", |it| as_text(it, text::config)),
    ("small_file", |it| as_text(it, text::small_file)),
    ("template", |it| as_text(it, text::template)),
    ("address_template", |it| as_text(it, text::address_template)),
    ("dns_standby", waggon_client::fuzz::standby_message),
    ("env_file", |it| as_text(it, waggon_client::fuzz::env_file)),
    ("scalar", |it| as_text(it, text::scalar)),
];

pub fn target(name: &str) -> Option<Target> {
    TARGETS.iter().find(|(own, _)| *own == name).map(|(_, target)| *target)
}

fn as_text(bytes: &[u8], read: fn(&str) -> bool) -> bool {
    read(&String::from_utf8_lossy(bytes))
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    use tokio::runtime::{Builder, Runtime};
    thread_local!(static RUNTIME: Runtime = Builder::new_current_thread().enable_all().build().unwrap());
    RUNTIME.with(|runtime| runtime.block_on(work))
}
