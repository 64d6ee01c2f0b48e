//! Each function feeds bytes to a private decoder, and tells whether they were accepted.

pub fn cni_config(text: &str) -> bool {
    crate::cni::parse(text).is_ok()
}

pub fn network_record(file: &[u8]) -> bool {
    waggon_record::decode::<crate::networks::Record>(file, crate::networks::FORMAT).is_ok()
}

pub fn conntrack_tuple(attributes: &[u8]) -> bool {
    crate::conntrack::udp_destination(attributes).is_some()
}
