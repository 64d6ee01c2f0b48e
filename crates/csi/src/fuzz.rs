//! The entries to the private decoders, for `waggon-fuzz`.

use bytes::Bytes;
use prost::Message;

use crate::controller::*;
use crate::messages as csi;

/// Reads a message as the reply to each call. Returns how many of them took it.
pub fn reply(message: &[u8]) -> usize {
    let bytes = || Bytes::copy_from_slice(message);
    let of_controller = [
        read_created,
        read_validated,
        read_expanded,
        read_attached,
        read_volumes,
        read_snapshot,
        read_snapshots,
    ];
    let of_identity = [
        csi::Probed::decode(bytes()).is_ok(),
        csi::PluginInfo::decode(bytes()).is_ok(),
        csi::NodeInfo::decode(bytes()).is_ok(),
        csi::Capabilities::decode(bytes()).map(|it| it.named(csi::OF_NODE)).is_ok(),
    ];
    let taken = of_controller.map(|read| read(bytes()).is_ok()).into_iter().chain(of_identity);
    taken.filter(|is_taken| *is_taken).count()
}

/// Reads a volume's journal, and tells whether it holds a record.
pub fn journal(file: &[u8]) -> bool {
    crate::volumes::journal::last_record(file).is_ok()
}
