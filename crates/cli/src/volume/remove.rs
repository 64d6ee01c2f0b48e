//! Implements `volume detach|deregister|delete`.
//!
//! A CSI volume is removed only by its whole ID. By a prefix, a second `volume delete db` would
//! destroy `db2`.

use anyhow::{Context, Result, ensure};
use waggon_api::endpoints::{
    DELETE_CSI_VOLUME, DELETE_HOST_VOLUME, DEREGISTER_CSI_VOLUME, DETACH_CSI_VOLUME, GET_CSI_VOLUME,
};
use waggon_model::{IdPrefix, NodeId};

use super::find::FoundVolume;
use super::{Kind, Secrets};
use crate::connection::Connection;

#[derive(clap::Args)]
pub(crate) struct Detach {
    /// The volume's ID, or the start of it
    volume: String,
    /// The node's ID, or the start of it
    node: String,
    /// Forget the attachment, whatever the node and the controller say. If the node still has the
    /// volume mounted, a second writer can then corrupt it
    #[arg(long)]
    force: bool,
}

impl Detach {
    /// The node may be gone, so it is looked for among the volume's attachments first.
    fn find_node(&self, FoundVolume { id, agent, .. }: &FoundVolume) -> Result<NodeId> {
        let ids = self.node.parse::<IdPrefix>().ok().filter(|_| !self.node.is_empty());
        let ids =
            ids.with_context(|| format!("{:?} is not the start of a node's ID", self.node))?;
        let mut attached = agent.ask(GET_CSI_VOLUME, [id])?.attachments;
        attached.retain(|attachment| ids.range().contains(&attachment.node));
        match (&attached[..], self.node.parse()) {
            ([only], _) => Ok(only.node),
            (_, Ok(whole)) => Ok(whole),
            _ => Ok(agent.find_node(&self.node)?.id),
        }
    }

    pub(super) fn run(self, agent: &Connection) -> Result<()> {
        let volume = agent.find_volume(Some(Kind::Csi), &self.volume)?;
        let node = self.find_node(&volume)?;
        let call = volume.agent.call(DETACH_CSI_VOLUME, [&volume.id]);
        call.with("node", node).with("force", self.force).send()?;
        say!("Volume {:?} is detached from node {:?}", volume.id, node.short());
        Ok(())
    }
}

#[derive(clap::Args)]
pub(crate) struct Deregister {
    /// The volume's whole ID
    volume: String,
    /// Also forget the nodes that it has yet to leave. A volume in use is still refused
    #[arg(long)]
    force: bool,
}

impl Deregister {
    pub(super) fn run(self, agent: &Connection) -> Result<()> {
        agent.call(DEREGISTER_CSI_VOLUME, [&self.volume]).with("force", self.force).send()?;
        say!("Successfully deregistered volume {:?}!", self.volume);
        Ok(())
    }
}

#[derive(clap::Args)]
pub(crate) struct Delete {
    /// A CSI volume's whole ID, or the start of a host volume's
    volume: String,
    #[arg(long = "type", default_value = "csi")]
    kind: Kind,
    /// Forget a host volume even if its node is gone, and so cannot delete the data
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    secrets: Secrets,
}

impl Delete {
    pub(super) fn run(self, agent: &Connection) -> Result<()> {
        let id = match self.kind {
            Kind::Csi => {
                ensure!(!self.force, "-force is for host volumes; see `volume detach -force`");
                let call = agent.call(DELETE_CSI_VOLUME, [&self.volume]);
                call.json(&self.secrets.body()?)?.send()?;
                self.volume
            }
            Kind::Host => {
                ensure!(self.secrets.pairs.is_empty(), "-secret is for CSI volumes");
                // A token that may only delete cannot list.
                let (id, agent) = match self.volume.parse::<NodeId>() {
                    Ok(_) if !agent.spans_namespaces() => (self.volume, agent.clone()),
                    _ => agent
                        .find_host_volume_by_id(&self.volume)
                        .map(|it| (it.id.into(), it.agent))?,
                };
                agent.call(DELETE_HOST_VOLUME, [&id]).with("force", self.force).send()?;
                id
            }
        };
        say!("Successfully deleted volume {id:?}!");
        Ok(())
    }
}
