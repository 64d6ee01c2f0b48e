//! Each function feeds bytes to a private decoder, and tells whether they were accepted.

use std::io::{self, Cursor};
use std::path::Path;

use cap_std::fs::Dir;
use tokio_util::sync::CancellationToken;

use crate::credentials::Held;
use crate::store::Store;
use crate::unpack::Unpacker;

/// Reads the node's file, the index and the journals, as a start does.
pub fn state_dir(dir: &Path) -> bool {
    Store::open(dir).is_ok_and(|store| {
        store.stamp();
        store.allocs().is_ok()
    })
}

pub fn credentials(file: &[u8]) -> bool {
    serde_json::from_slice::<Held>(file).is_ok()
}

pub fn standby_message(packet: &[u8]) -> bool {
    serde_json::from_slice::<crate::dns::wire::Message>(packet).is_ok()
}

pub fn env_file(text: &str) -> bool {
    crate::templates::env_file::parse(text).is_ok()
}

/// Unpacks a disk from another node into `dir`.
pub fn disk(dir: &Path, file: &[u8]) -> io::Result<()> {
    crate::disk::archive::unpack(file, &Dir::open_ambient_dir(dir, cap_std::ambient_authority())?)
}

/// Unpacks a downloaded tar or zip file into `dir`.
pub fn archive(dir: &Path, file: &[u8]) -> io::Result<()> {
    let mut unpacker = Unpacker {
        root: Dir::open_ambient_dir(dir, cap_std::ambient_authority())?,
        into: "local".into(),
        subdir: "".into(),
        single_file: false,
        owner: Default::default(),
        bytes_left: 1 << 20,
        files_left: 20,
        cancel: CancellationToken::new(),
        written: 0,
        modified: None,
    };
    if file.starts_with(b"PK") { unpacker.zip(Cursor::new(file)) } else { unpacker.tar(file) }
}
