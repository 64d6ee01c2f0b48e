//! Implements `volume snapshot create|list|delete`.

use anyhow::{Context, Result};
use serde_json::json;
use waggon_api::endpoints::{
    CREATE_VOLUME_SNAPSHOTS, DELETE_VOLUME_SNAPSHOT, LIST_VOLUME_SNAPSHOTS,
};
use waggon_model::Timestamp;
use waggon_protocol::views::SnapshotView;

use super::{Kind, Secrets};
use crate::connection::Connection;
use crate::format::Format;
use crate::output;
use crate::plugin;

#[derive(clap::Subcommand)]
pub(crate) enum Snapshot {
    /// Have a volume's plugin make a snapshot of it
    Create {
        /// The volume's ID, or the start of it
        volume: String,
        /// The plugin makes one snapshot for each name
        name: String,
        /// Give the plugin this parameter; it may be repeated
        #[arg(long = "parameter", value_name = "KEY=VALUE")]
        parameters: Vec<String>,
        #[command(flatten)]
        secrets: Secrets,
        /// Show whole IDs, as is done without this
        #[arg(long)]
        verbose: bool,
    },
    /// List a plugin's snapshots
    List {
        /// The plugin's ID, or the start of it [default: the only plugin]
        #[arg(long)]
        plugin: Option<String>,
        /// Show at most this many
        #[arg(long, default_value_t = 30)]
        per_page: u32,
        /// Go on where an earlier page ended
        #[arg(long)]
        page_token: Option<String>,
        #[command(flatten)]
        secrets: Secrets,
        #[command(flatten)]
        format: Format,
        /// Show whole IDs, as is done without this
        #[arg(long)]
        verbose: bool,
    },
    /// Have a plugin destroy a snapshot
    Delete {
        plugin: String,
        snapshot: String,
        #[command(flatten)]
        secrets: Secrets,
    },
}

impl Snapshot {
    pub(super) fn run(self, agent: &Connection) -> Result<()> {
        match self {
            Self::Create { volume, name, parameters, secrets, .. } => {
                let pair = |text: &String| {
                    let (key, value) =
                        text.split_once('=').context("-parameter must be KEY=VALUE")?;
                    Ok((key.to_owned(), value.to_owned()))
                };
                let parameters = parameters.iter().map(pair).collect::<Result<_>>()?;
                let (secrets, volume) =
                    (secrets.read()?, agent.find_volume(Some(Kind::Csi), &volume)?);
                let source = volume.id;
                let asked =
                    SnapshotView { name, source, parameters, secrets, ..Default::default() };
                let body = json!({"Snapshots": [asked]});
                show(&volume.agent.ask_with(CREATE_VOLUME_SNAPSHOTS, [], &body)?.snapshots);
            }
            Self::List { plugin, per_page, page_token, secrets, format, .. } => {
                let plugin = plugin::find(agent, plugin.as_deref().unwrap_or_default())?;
                let call = agent.call(LIST_VOLUME_SNAPSHOTS, []).with("plugin_id", plugin);
                let call = call.with("per_page", per_page).with_some("next_token", page_token);
                let page = call.json(&secrets.body()?)?.read()?;
                match page.snapshots.is_empty() {
                    _ if format.is_data() => format.print(&page.snapshots)?,
                    true => say!("No snapshots"),
                    false => show(&page.snapshots),
                }
                if !page.next_token.is_empty() {
                    let token = page.next_token.escape_debug();
                    complain!("There is more. For the next page, add -page-token {token}");
                }
            }
            Self::Delete { plugin, snapshot, secrets } => {
                let call = agent.call(DELETE_VOLUME_SNAPSHOT, []).with("plugin_id", plugin);
                call.with("snapshot_id", snapshot).json(&secrets.body()?)?.send()?;
            }
        }
        Ok(())
    }
}

/// IDs are always whole, since a plugin takes no prefix of one.
fn show(snapshots: &[SnapshotView]) {
    let rows = snapshots.iter().map(|it| {
        let time = jiff::Timestamp::from_second(it.create_time).ok().and_then(Timestamp::from_jiff);
        let (size, time) = (output::bytes(it.size_bytes), output::time_or_none(time));
        row![it.id, it.external_source, size, time, it.is_ready]
    });
    output::table("Snapshot ID|Volume ID|Size|Create Time|Ready?", rows);
}
