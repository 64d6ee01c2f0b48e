//! Lists volumes of either kind, and finds the one that a prefix names.

use anyhow::{Result, bail};
use reqwest::StatusCode;
use smol_str::SmolStr;
use waggon_api::endpoints::LIST_VOLUMES;
use waggon_model::Namespace;
use waggon_protocol::views::{CsiVolumeStub, HostVolumeStub};

use super::Kind;
use crate::connection::{Call, Connection, Refused};
use crate::output;

/// A volume that an agent has, and a connection to its namespace.
pub(crate) struct FoundVolume {
    pub(crate) kind: Kind,
    pub(crate) id: SmolStr,
    pub(crate) agent: Connection,
}

impl Connection {
    pub(crate) fn csi_volumes(&self) -> Call<'_, Vec<CsiVolumeStub>> {
        self.call(LIST_VOLUMES, []).with("type", "csi").expecting()
    }

    pub(crate) fn host_volumes(&self) -> Call<'_, Vec<HostVolumeStub>> {
        self.call(LIST_VOLUMES, []).with("type", "host").expecting()
    }

    /// A whole ID wins over longer ones that start with it. A host volume is also found by its name.
    pub(crate) fn find_volume(&self, kind: Option<Kind>, prefix: &str) -> Result<FoundVolume> {
        self.find_volume_by(kind, prefix, true)
    }

    /// Finds a host volume by its ID alone. Its name may be another's once it is deleted.
    pub(super) fn find_host_volume_by_id(&self, prefix: &str) -> Result<FoundVolume> {
        self.find_volume_by(Some(Kind::Host), prefix, false)
    }

    fn find_volume_by(
        &self,
        kind: Option<Kind>,
        prefix: &str,
        by_name: bool,
    ) -> Result<FoundVolume> {
        let (csi, host) = both(
            kind,
            || self.csi_volumes().with("prefix", prefix).read(),
            || self.host_volumes().with_some("prefix", (!by_name).then_some(prefix)).read(),
        )?;
        let csi = csi.into_iter().flatten().map(|it| (Kind::Csi, it.id, it.name, it.namespace));
        let host = host.into_iter().flatten().map(|it| (Kind::Host, it.id, it.name, it.namespace));
        let mut found: Vec<(Kind, SmolStr, SmolStr, Namespace)> = csi.chain(host).collect();
        let is_exact = |(kind, id, name, _): &(Kind, SmolStr, SmolStr, Namespace)| {
            id == prefix || (by_name && *kind == Kind::Host && name == prefix)
        };
        let has_exact = found.iter().any(is_exact);
        found.retain(|it| {
            !prefix.is_empty() && if has_exact { is_exact(it) } else { it.1.starts_with(prefix) }
        });
        if found.len() > 1 {
            let rows = found.iter().map(|(kind, id, name, namespace)| {
                row![id, name, namespace, if *kind == Kind::Csi { "csi" } else { "host" }]
            });
            let table = output::table_text("ID|Name|Namespace|Type", rows);
            bail!("Prefix {prefix:?} matched multiple volumes\n\n{table}");
        }
        match found.pop() {
            Some((kind, id, _, namespace)) => {
                Ok(FoundVolume { kind, id, agent: self.in_namespace(&namespace) })
            }
            None => bail!("No volume(s) with prefix or ID {prefix:?} found"),
        }
    }
}

/// Gives nothing for a part of the output that the caller's token, or an older agent, does not give.
pub(crate) fn if_allowed<T>(outcome: Result<T>) -> Result<Option<T>> {
    let is_closed =
        |it: &Refused| [StatusCode::FORBIDDEN, StatusCode::NOT_IMPLEMENTED].contains(&it.status);
    match outcome {
        Err(error) if error.downcast_ref().is_some_and(is_closed) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Reads the kind that is asked for, or else each kind that the caller may read.
pub(super) fn both<Csi, Host>(
    kind: Option<Kind>,
    csi: impl FnOnce() -> Result<Csi>,
    host: impl FnOnce() -> Result<Host>,
) -> Result<(Option<Csi>, Option<Host>)> {
    Ok(match kind {
        Some(Kind::Csi) => (Some(csi()?), None),
        Some(Kind::Host) => (None, Some(host()?)),
        None => match if_allowed(csi())? {
            Some(csi) => (Some(csi), if_allowed(host())?),
            None => (None, Some(host()?)),
        },
    })
}
