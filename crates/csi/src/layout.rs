//! Where a node keeps what belongs to CSI, below `client/csi` in its data directory.
//!
//! ```text
//! plugins/ALLOC/TASK/csi.sock                      a plugin's socket; TASK is a digest
//! TYPE/ID/staging/NAMESPACE/VOLUME/USAGE           where a volume is mounted for the node
//! TYPE/ID/per-alloc/ALLOC/NAMESPACE/VOLUME/USAGE   and for one allocation
//! volumes/DIGEST.jsonl                             the journal of a volume
//! ```
//!
//! Promise: a user's text is always one component of a path, and two texts never share one.

use std::io;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use waggon_model::job::CsiPluginType;
use waggon_model::storage::{VolumeKey, VolumeUse};
use waggon_model::{AllocId, TaskName};

/// The name of a plugin's socket.
pub const SOCKET: &str = "csi.sock";
pub(crate) const STAGING: &str = "staging";
pub(crate) const PER_ALLOC: &str = "per-alloc";

/// `sun_path` has 108 bytes, and a C program ends it with a zero.
const MAX_SOCKET_PATH: usize = 107;
/// A file's name has at most 255 bytes, and some plugins add to one.
const MAX_COMPONENT: usize = 128;
/// Plugins put paths into shell commands and mount options, so all else is escaped.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// The directory `client/csi`.
#[derive(Clone, Debug)]
pub struct Layout(PathBuf);

impl Layout {
    /// `state_dir` must exist. The table of mounts has real paths, so its links are resolved.
    pub fn new(state_dir: &Path) -> io::Result<Self> {
        Ok(Self(state_dir.canonicalize()?.join("csi")))
    }

    pub(crate) fn root(&self) -> &Path {
        &self.0
    }

    /// Returns the directory below which a plugin mounts volumes.
    pub fn plugin_dir(&self, kind: CsiPluginType, id: &str) -> PathBuf {
        self.0.join(kind.as_str()).join(component(id))
    }

    /// Returns the directory of the socket of a plugin that has a root of its own.
    pub fn socket_dir(&self, alloc: AllocId, task: &TaskName) -> PathBuf {
        let [own, _] = self.socket_parents(alloc);
        own.join(&digest(task.as_str())[..8])
    }

    /// Returns the same for a plugin that sees the host's files. It is below `/run` if the usual path
    /// is too long for a socket, or the plugin's user cannot enter the agent's directory.
    pub fn host_socket_dir(&self, alloc: AllocId, task: &TaskName, is_other_user: bool) -> PathBuf {
        let usual = self.socket_dir(alloc, task);
        if !is_other_user && usual.join(SOCKET).as_os_str().len() <= MAX_SOCKET_PATH {
            return usual;
        }
        let [_, short] = self.socket_parents(alloc);
        short.join(usual.file_name().unwrap_or_default())
    }

    /// Returns the directories that can hold the sockets of an allocation's plugins.
    pub fn socket_parents(&self, alloc: AllocId) -> [PathBuf; 2] {
        let own = std::env::var_os("XDG_RUNTIME_DIR");
        let own = own.filter(|_| !rustix::process::geteuid().is_root());
        let runtime = own.map_or("/run".into(), PathBuf::from).join("waggon-csi");
        [self.0.join("plugins"), runtime].map(|parent| parent.join(alloc.to_string()))
    }

    /// Makes a plugin's directory, on a mount that passes the plugin's mounts on. It blocks.
    pub fn make_plugin_dir(&self, kind: CsiPluginType, id: &str) -> io::Result<()> {
        std::fs::create_dir_all(self.plugin_dir(kind, id))?;
        match rustix::process::geteuid().is_root() {
            true => crate::mount_table::make_shared(&self.0),
            false => Ok(()),
        }
    }

    pub(crate) fn journals(&self) -> PathBuf {
        self.0.join("volumes")
    }

    pub(crate) fn journal(&self, volume: &VolumeKey) -> PathBuf {
        self.journals().join(digest(&volume_dir(volume)) + ".jsonl")
    }
}

/// Returns `NAMESPACE/VOLUME`.
pub(crate) fn volume_dir(volume: &VolumeKey) -> String {
    format!("{}/{}", component(volume.namespace.as_str()), component(&volume.id))
}

/// Returns the staging path, from a plugin's directory.
pub(crate) fn staging(volume: &VolumeKey, usage: VolumeUse) -> String {
    format!("{STAGING}/{}/{}", volume_dir(volume), usage_name(usage))
}

/// Returns the path of an allocation's mount, from a plugin's directory.
pub(crate) fn target(volume: &VolumeKey, alloc: AllocId, usage: VolumeUse) -> String {
    format!("{PER_ALLOC}/{alloc}/{}/{}", volume_dir(volume), usage_name(usage))
}

fn usage_name(VolumeUse { capability, read_only }: VolumeUse) -> String {
    let access = if read_only { "ro" } else { "rw" };
    format!("{access}-{}-{}", capability.attachment, capability.access)
}

fn component(text: &str) -> String {
    let escaped = utf8_percent_encode(text, ESCAPED).to_string();
    match escaped.len() > MAX_COMPONENT || matches!(text, "" | "." | "..") {
        // An escaped text has no `+`.
        true => format!("+{}", digest(text)),
        false => escaped,
    }
}

fn digest(text: &str) -> String {
    hex::encode(&ring::digest::digest(&ring::digest::SHA256, text.as_bytes()).as_ref()[..20])
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::path::Component;

    use super::*;

    #[test]
    fn each_text_is_one_component_of_its_own() {
        let long = ["é".repeat(500), "é".repeat(501)];
        let hostile = ["", ".", "..", "../x", "/", "a/b", "a%2Fb", "a b", "$(x)", "a,b", "db[0]"];
        let texts = Vec::from_iter(hostile.into_iter().chain(long.iter().map(String::as_str)));
        let names = BTreeSet::from_iter(texts.iter().map(|text| component(text)));
        assert_eq!(names.len(), texts.len());
        for name in names {
            let parts = Vec::from_iter(Path::new(&name).components());
            assert!(matches!(parts[..], [Component::Normal(_)]) && name.len() <= 128, "{name}");
        }
        assert_eq!(component("org.democratic-csi.iscsi"), "org.democratic-csi.iscsi");
    }

    #[test]
    fn a_socket_on_the_host_has_a_path_that_fits() {
        let dir = |root: &str| {
            Layout(root.into()).host_socket_dir(AllocId::MAX, &TaskName::new("a/b"), false)
        };
        assert!(dir("/var/lib/waggon/client/csi").starts_with("/var/lib/waggon/client/csi"));
        assert!(dir(&"/deep".repeat(40)).join(SOCKET).as_os_str().len() <= MAX_SOCKET_PATH);
    }
}
