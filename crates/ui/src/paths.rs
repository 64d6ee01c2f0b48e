//! The path of each thing's page, as Nomad's UI writes it.

use std::fmt::Display;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use waggon_model::{AllocId, JobId, Namespace, NodeId};

pub(crate) const SIGN_IN: &str = "/ui/settings/tokens";
pub(crate) const STORAGE: &str = "/ui/storage";
const UNSAFE: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// Makes text one segment of a path, or one value of a query.
pub(crate) fn escaped(text: impl Display) -> String {
    utf8_percent_encode(&text.to_string(), UNSAFE).to_string()
}

/// Keeps the slashes.
pub(crate) fn segments(path: &str) -> String {
    path.split('/').map(escaped).collect::<Vec<_>>().join("/")
}

pub(crate) fn jobs(namespace: impl Display) -> String {
    format!("/ui/jobs?namespace={}", escaped(namespace))
}

pub(crate) fn job(namespace: &Namespace, id: &JobId) -> String {
    format!("/ui/jobs/{}@{}", escaped(id), escaped(namespace))
}

pub(crate) fn alloc(id: AllocId) -> String {
    format!("/ui/allocations/{id}")
}

pub(crate) fn node(id: NodeId) -> String {
    format!("/ui/clients/{id}")
}

pub(crate) fn service(namespace: &Namespace, name: &str) -> String {
    format!("/ui/services/{}@{}", escaped(name), escaped(namespace))
}

pub(crate) fn variable(namespace: &Namespace, path: &str) -> String {
    format!("/ui/variables/var/{}@{}", segments(path), escaped(namespace))
}

/// `kind` is `csi` or `host`.
pub(crate) fn volume(kind: &str, namespace: impl Display, id: &str) -> String {
    format!("{STORAGE}/volumes/{kind}/{}@{}", escaped(id), escaped(namespace))
}

pub(crate) fn plugin(id: &str) -> String {
    format!("{STORAGE}/plugins/{}", escaped(id))
}
