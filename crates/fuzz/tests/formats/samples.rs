//! Valid inputs for each target: from the stored fixtures where they have one, and else written out.

use std::collections::BTreeMap;
use std::io::{Cursor, Write};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Serialize;
use serde_json::{Value, json};
use waggon_model::IdPrefix;
use waggon_protocol::node_link::{Assignment, Stamp};
use waggon_protocol::{Packed, encoding};
use waggon_state::{Command, Entry};

use crate::fixture::{self, files};
use crate::kinds::variant_of;

/// Each `=== TARGET` line begins a sample.
const TEXTS: &str = include_str!("samples/texts.txt");
/// The sample values, by target. `$ID` and `$SERVER` stand for what many of them need.
const VALUES: &str = include_str!("samples/values.json");
/// A volume with its context and place, a page of snapshots, capabilities, and a node's ID and limit.
const CSI_REPLIES: [&[u8]; 4] = [
    b"\x0a\x17\x08\x01\x12\x01v\x1a\x06\x0a\x01k\x12\x01v\x2a\x08\x0a\x06\x0a\x01z\x12\x01a",
    b"\x0a\x0d\x0a\x0b\x08\x01\x12\x01s\x22\x04\x08\x05\x10\x01\x12\x01t",
    b"\x0a\x04\x0a\x02\x08\x01\x0a\x04\x0a\x02\x08\x03",
    b"\x0a\x04node\x10\x08",
];

pub(crate) fn of(target: &str) -> Vec<Vec<u8>> {
    let samples = match target {
        "frames" => vec![b"\0\0\0\x02ab\0\0\0\0\0\0\0\x01c".into()],
        "handshake" | "rpc_message" | "raft_message" | "gossip_request" => packed(values(target)),
        "rpc_request" => packed([values(target), requests()].concat()),
        "assignment" => packed([assignment()]),
        "gossip_packet" => waggon_cluster::fuzz::sample_packets(),
        "log_file" => files("data/server/raft/log.redb"),
        "log_row" => {
            let rows = packed(values(target));
            rows.iter().map(|row| waggon_cluster::fuzz::sample_row(row)).collect()
        }
        "command" => packed(entries()),
        "snapshot" => [files("saved.snap"), files("data/server/raft/snapshot")].concat(),
        "state" => fixture::encoded_states(),
        "keystore" => [files("data/server/keystore.json"), files("saved.snap.keys")].concat(),
        "gossip_keys_file" => files("data/server/gossip-keyring.json"),
        "members_file" => files("data/server/members.json"),
        "node_file" => files("data/client/node.json"),
        "journal" => files("data/client/allocs/*.jsonl"),
        "credentials" => files("secrets/main.json"),
        "supervisor_record" => files("data/client/runs/*.record"),
        "network_record" => files("data/client/networks/*.json"),
        "container_output" => vec![b"\x01\0\0\0\0\0\0\x03out\x02\0\0\0\0\0\0\x03err".into()],
        "conntrack_tuple" => vec![conntrack_tuple()],
        "csi_reply" => CSI_REPLIES.map(Vec::from).into(),
        "archive" => vec![tar(), zip()],
        "sticky_disk" => vec![sticky_disk()],
        "dns_packet" => texts(target).iter().map(|name| dns_query(name)).collect(),
        "dns_catalog" => files("data/client/catalog.json"),
        "proxy_settings" => files("secrets/proxy.json"),
        "proxy_certificate" => files("secrets/proxy.json").iter().map(|file| leaf(file)).collect(),
        "http" | "proxy_http" => texts(target)
            .iter()
            .map(|head| format!("{head}\n\n").replace('\n', "\r\n").into())
            .collect(),
        "jwt" => vec![waggon_server::fuzz::signed(&values("jwt_claims")[0]).into()],
        "layout" => texts("job").into_iter().map(Vec::from).collect(),
        _ => {
            let written = values(target).into_iter().map(|value| value.to_string().into());
            texts(target).into_iter().map(Vec::from).chain(written).collect()
        }
    };
    assert!(!samples.is_empty(), "{target} has no sample");
    samples
}

fn texts(target: &str) -> Vec<&'static str> {
    let sections = TEXTS.split("=== ").filter_map(|section| section.split_once('\n'));
    sections.filter(|(name, _)| *name == target).map(|(_, text)| text.trim_end()).collect()
}

fn values(target: &str) -> Vec<Value> {
    let server = waggon_cluster::fuzz::server(1);
    let text = VALUES.replace("\"$SERVER\"", &json!(server).to_string());
    let all: Value = serde_json::from_str(&text.replace("$ID", &server.id.to_string())).unwrap();
    all[target].as_array().cloned().unwrap_or_default()
}

fn packed(values: impl IntoIterator<Item: Serialize>) -> Vec<Vec<u8>> {
    values.into_iter().map(|value| encoding::to_vec(&value).unwrap()).collect()
}

/// The last of each kind.
fn entries() -> Vec<Entry> {
    let all =
        fixture::commands().into_iter().map(|bytes| encoding::from_slice::<Entry>(&bytes).unwrap());
    let by_kind: BTreeMap<_, _> = all.map(|entry| (variant_of(&entry.command), entry)).collect();
    by_kind.into_values().collect()
}

/// The large ones, made of what they became in the log.
fn requests() -> Vec<Value> {
    let request = |entry: Entry| match entry.command {
        Command::RegisterNode { info, secret } => {
            Some(json!({"RegisterNode": {"info": info, "secret": secret}}))
        }
        Command::ReportAllocs { node, reports } => {
            Some(json!({"ReportAllocs": {"node": node, "secret": "s", "reports": reports}}))
        }
        _ => None,
    };
    entries().into_iter().filter_map(request).collect()
}

fn assignment() -> Assignment {
    let state = fixture::states().remove(0);
    let identity = state.identity().unwrap();
    let alloc = state.allocs(&IdPrefix::default()).find(|alloc| alloc.is_live()).unwrap().clone();
    let job = Packed::new(state.revision(alloc.revision).unwrap().clone());
    Assignment {
        stamp: Stamp { cluster: identity.cluster, epoch: identity.epoch, index: state.index() },
        whole: true,
        jobs: [(alloc.revision, job.into())].into(),
        removed: vec![alloc.id],
        allocs: vec![alloc],
    }
}

fn leaf(settings: &[u8]) -> Vec<u8> {
    let settings: Value = serde_json::from_slice(settings).unwrap();
    let pem = settings["leaf"]["certificate"].as_str().unwrap().lines();
    BASE64_STANDARD.decode(pem.filter(|line| !line.starts_with('-')).collect::<String>()).unwrap()
}

/// Builds a query with EDNS from `TYPE NAME`.
fn dns_query(question: &str) -> Vec<u8> {
    let (kind, name) = question.split_once(' ').unwrap();
    let mut packet = b"\0\x01\x01\0\0\x01\0\0\0\0\0\x01".to_vec();
    name.split('.')
        .for_each(|label| packet.extend([&[label.len() as u8], label.as_bytes()].concat()));
    packet.extend([0, 0, kind.parse().unwrap(), 0, 1]);
    packet.extend(b"\0\0\x29\x04\xd0\0\0\0\0\0\x0c\0\x0a\0\x08cookie!!");
    packet
}

fn conntrack_tuple() -> Vec<u8> {
    let attribute = |kind: u16, value: &[u8]| {
        let padding = vec![0; value.len().next_multiple_of(4) - value.len()];
        [&(value.len() as u16 + 4).to_ne_bytes(), &kind.to_ne_bytes(), value, &padding].concat()
    };
    let protocol = [attribute(1, &[17]), attribute(3, &[0, 53])].concat();
    [attribute(1, &attribute(2, &[10, 0, 0, 1])), attribute(2, &protocol)].concat()
}

fn tar() -> Vec<u8> {
    let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_mode(0o644);
    header.set_mtime(1);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(2);
    archive.append_data(&mut header, "long/".repeat(25) + "file", &b"hi"[..]).unwrap();
    header.set_entry_type(tar::EntryType::Symlink);
    header.set_size(0);
    archive.append_link(&mut header, "link", "long").unwrap();
    archive.into_inner().unwrap()
}

fn sticky_disk() -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    let records = [("mtime", &b"1.000000002"[..]), ("WAGGON.xattr.757365722e61", b"62")];
    archive.append_pax_extensions(records).unwrap();
    [archive.get_ref().clone(), tar()].concat()
}

fn zip() -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let options = zip::write::SimpleFileOptions::DEFAULT;
    archive.start_file("dir/file", options).unwrap();
    archive.write_all(b"hi hi hi hi").unwrap();
    archive.add_symlink("link", "dir", options).unwrap();
    archive.finish().unwrap().into_inner()
}
