//! Implements `volume status`.

use anyhow::{Result, ensure};
use smol_str::SmolStr;
use waggon_api::endpoints::{GET_CSI_VOLUME, GET_HOST_VOLUME, LIST_EXTERNAL_VOLUMES};
use waggon_protocol::views::{
    CsiVolumeStub, CsiVolumeView, HostVolumeStub, HostVolumeView, MountOptionsView, TopologyView,
};

use super::Kind;
use super::find::{FoundVolume, both, if_allowed};
use crate::alloc;
use crate::connection::{Call, Connection};
use crate::format::{Format, Paging};
use crate::output::{self, Detail};
use crate::plugin::{self, segments};

#[derive(Default, clap::Args)]
pub(crate) struct Status {
    /// A volume's ID or the start of it, or a host volume's name
    volume: Option<String>,
    /// [default: both, but csi for a list in JSON or in pages]
    #[arg(long = "type")]
    kind: Option<Kind>,
    /// Show the volume's own facts only
    #[arg(long)]
    short: bool,
    /// List only the volumes on the node whose ID starts with this
    #[arg(long, conflicts_with = "volume")]
    node: Option<String>,
    /// List only the host volumes in this pool
    #[arg(long, conflicts_with = "volume")]
    node_pool: Option<String>,
    #[command(flatten)]
    paging: Paging,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    detail: Detail,
}

impl Status {
    pub(crate) fn of(kind: Kind, volume: String, detail: Detail) -> Self {
        Self { volume: Some(volume), kind: Some(kind), detail, ..Self::default() }
    }

    pub(crate) fn show(self, agent: &Connection) -> Result<()> {
        let Some(prefix) = &self.volume else { return self.list(agent) };
        let FoundVolume { kind, id, agent } = agent.find_volume(self.kind, prefix)?;
        let (csi, host) = (agent.call(GET_CSI_VOLUME, [&id]), agent.call(GET_HOST_VOLUME, [&id]));
        let allocs = match kind {
            Kind::Csi if self.format.is_data() => return self.format.print(&csi.read_value()?),
            Kind::Host if self.format.is_data() => return self.format.print(&host.read_value()?),
            Kind::Csi => {
                let volume = csi.read()?;
                csi_facts(&volume);
                if !self.short {
                    show_topologies(&volume.definition.topologies);
                    show_attachments(&volume, self.detail);
                }
                volume.allocations
            }
            Kind::Host => {
                let volume = host.read()?;
                host_facts(&volume, self.detail);
                volume.allocations
            }
        };
        if !self.short {
            output::heading("Allocations");
            alloc::show_list(allocs, self.detail);
        }
        Ok(())
    }

    fn narrowed<'a, T>(&self, call: Call<'a, T>) -> Call<'a, T> {
        call.with_some("node_id", self.node.as_ref())
            .with_some("node_pool", self.node_pool.as_ref())
    }

    fn list(&self, agent: &Connection) -> Result<()> {
        // JSON, a filter and a page's token each fit one kind.
        let is_one_kind = self.format.is_data() || self.paging.is_set();
        let kind = self.kind.or(self.node_pool.as_ref().map(|_| Kind::Host));
        let (csi, host) = both(
            kind.or(is_one_kind.then_some(Kind::Csi)),
            || self.paging.fetch(self.narrowed(agent.csi_volumes())),
            || self.paging.fetch(self.narrowed(agent.host_volumes())),
        )?;
        if self.format.is_data() {
            let json = csi.map(|body| body.value()).or(host.map(|body| body.value()));
            return self.format.print(&json.transpose()?);
        }
        let csi = csi.map(|body| body.decode()).transpose()?.unwrap_or_default();
        let host = host.map(|body| body.decode()).transpose()?.unwrap_or_default();
        if csi.is_empty() && host.is_empty() {
            say!("No volumes");
        }
        if !csi.is_empty() {
            say!("Container Storage Interface");
            list_csi(&csi);
        }
        if !host.is_empty() {
            say!("{}Dynamic Host Volumes", if csi.is_empty() { "" } else { "\n" });
            list_host(&host, self.detail);
        }
        if self.detail.verbose && kind != Some(Kind::Host) {
            if_allowed(list_external(agent))?;
        }
        Ok(())
    }
}

pub(crate) fn list_csi(volumes: &[CsiVolumeStub]) {
    let rows = volumes.iter().map(|it| {
        let (schedulable, mode) = (it.status.schedulable, it.status.usage.access_mode);
        row![it.id, it.name, it.namespace, it.plugin, schedulable, mode]
    });
    output::table("ID|Name|Namespace|Plugin ID|Schedulable|Access Mode", rows);
}

/// Shortens the ID of a host volume, which is a UUID.
pub(super) fn host_id(id: &SmolStr, detail: Detail) -> String {
    id.parse::<waggon_model::NodeId>().map_or_else(|_| id.to_string(), |id| detail.id(id))
}

fn list_host(volumes: &[HostVolumeStub], detail: Detail) {
    let rows = volumes.iter().map(|it| {
        let (id, node) = (host_id(&it.id, detail), detail.id(it.node));
        row![id, it.name, it.namespace, it.plugin, node, it.node_pool, it.status.state]
    });
    output::table("ID|Name|Namespace|Plugin ID|Node ID|Node Pool|State", rows);
}

/// Shows what each plugin that can list its volumes has, registered or not.
fn list_external(agent: &Connection) -> Result<()> {
    for plugin in plugin::with_capability(agent, "SupportsListVolumes")? {
        let (mut rows, mut token) = (Vec::new(), String::new());
        loop {
            let call = agent.call(LIST_EXTERNAL_VOLUMES, []).with("plugin_id", &plugin);
            let page = call.with("next_token", &token).read()?;
            rows.extend(page.volumes.into_iter().map(|it| {
                let condition =
                    if it.is_abnormal { format!("Abnormal ({})", it.status) } else { "OK".into() };
                row![it.external_id, condition, it.nodes.join(",")]
            }));
            if page.next_token.is_empty() {
                break;
            }
            ensure!(page.next_token != token, "plugin {plugin:?} gives the same page again");
            token = page.next_token;
        }
        output::heading(format_args!("Volumes of plugin {plugin:?}"));
        output::table("External ID|Condition|Nodes", rows);
    }
    Ok(())
}

fn mount_options(options: Option<&MountOptionsView>) -> String {
    let Some(MountOptionsView { fs_type, mount_flags }) = options else { return String::new() };
    let fs_type = (!fs_type.is_empty()).then(|| format!("fs_type: {fs_type}"));
    let flags = mount_flags.iter().map(|flags| format!("flags: {}", flags.expose()));
    Vec::from_iter(fs_type.into_iter().chain(flags)).join(" ")
}

fn csi_facts(CsiVolumeView { definition: it, status, provider_version, .. }: &CsiVolumeView) {
    output::facts([
        row!["ID", it.id],
        row!["Name", it.name],
        row!["Namespace", it.namespace],
        row!["External ID", it.external_id],
        row!["Plugin ID", it.plugin],
        row!["Provider", status.plugin.provider],
        row!["Version", provider_version],
        row!["Capacity", output::bytes(it.capacity)],
        row!["State", status.state],
        row!["Schedulable", status.schedulable],
        row!["Controllers Healthy", status.plugin.controllers_healthy],
        row!["Controllers Expected", status.plugin.controllers_expected],
        row!["Nodes Healthy", status.plugin.nodes_healthy],
        row!["Nodes Expected", status.plugin.nodes_expected],
        row!["Access Mode", status.usage.access_mode],
        row!["Attachment Mode", status.usage.attachment_mode],
        row!["Mount Options", mount_options(it.mount_options.as_ref())],
    ]);
}

fn show_topologies(places: &[TopologyView]) {
    if !places.is_empty() {
        output::heading("Topologies");
        let rows = places.iter().enumerate().map(|(at, it)| row![format!("{at:02}"), segments(it)]);
        output::table("Topology|Segments", rows);
    }
}

fn show_attachments(volume: &CsiVolumeView, detail: Detail) {
    let rows = volume.attachments.iter().map(|it| {
        let errors = Vec::from_iter(it.errors.iter().map(|(step, why)| format!("{step}: {why}")));
        row![detail.id(it.node), it.node_name, it.phase, errors.join("; ")]
    });
    if !volume.attachments.is_empty() {
        output::heading("Attachments");
        output::table("Node ID|Node Name|Phase|Last Error", rows);
    }
}

pub(super) fn host_facts(
    HostVolumeView { definition: it, status, .. }: &HostVolumeView,
    detail: Detail,
) {
    let why = Some(&status.state_description).filter(|why| !why.is_empty());
    let facts = [
        row!["ID", it.id],
        row!["Name", it.name],
        row!["Namespace", it.namespace],
        row!["Plugin ID", it.plugin],
        row!["Node ID", it.node.map(|id| id.to_string()).unwrap_or_default()],
        row!["Node Pool", it.node_pool],
        row!["Capacity", output::bytes(it.capacity_bytes)],
        row!["State", status.state],
        row!["Host Path", it.host_path],
    ];
    output::facts(facts.into_iter().chain(why.map(|why| row!["State Description", why])));
    if detail.verbose && !it.requested_capabilities.is_empty() {
        output::heading("Capabilities");
        let rows =
            it.requested_capabilities.iter().map(|it| row![it.access_mode, it.attachment_mode]);
        output::table("Access Mode|Attachment Mode", rows);
    }
}
