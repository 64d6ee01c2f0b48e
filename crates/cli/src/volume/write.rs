//! Implements `volume init|create|register`.

use anyhow::{Result, ensure};
use serde_json::json;
use waggon_api::endpoints::{
    CREATE_CSI_VOLUME, CREATE_HOST_VOLUME, REGISTER_CSI_VOLUME, REGISTER_HOST_VOLUME,
};
use waggon_model::Secret;
use waggon_protocol::views::{CsiDefinition, HostDefinition};
use waggon_protocol::volumes::HostVolumeWritten;
use waggon_spec::volume::{CsiFile, HostFile, VolumeFile, parse};

use super::{Kind, status};
use crate::command::write_example;
use crate::connection::Connection;
use crate::job::file::read_source;
use crate::output::Detail;

const CSI_JSON: &str = r#"{
  "type": "csi",
  "id": "database",
  "name": "database",
  "plugin_id": "ebs",
  "capacity_min": "10GiB",
  "capability": [{"access_mode": "single-node-writer", "attachment_mode": "file-system"}],
  "mount_options": {"fs_type": "ext4", "mount_flags": ["noatime"]}
}
"#;
const HOST_JSON: &str = r#"{
  "type": "host",
  "name": "database",
  "plugin_id": "mkdir",
  "capability": [{"access_mode": "single-node-single-writer", "attachment_mode": "file-system"}],
  "parameters": {"mode": "0700"}
}
"#;

#[derive(clap::Args)]
pub(crate) struct Init {
    /// [default: volume.hcl or volume.json]
    file: Option<String>,
    #[arg(long = "type", default_value = "csi")]
    kind: Kind,
    /// Write JSON
    #[arg(long)]
    json: bool,
}

fn example(kind: Kind, is_json: bool) -> &'static str {
    match (kind, is_json) {
        (Kind::Csi, false) => include_str!("example-csi.hcl"),
        (Kind::Host, false) => include_str!("example-host.hcl"),
        (Kind::Csi, true) => CSI_JSON,
        (Kind::Host, true) => HOST_JSON,
    }
}

impl Init {
    pub(super) fn write(self) -> Result<()> {
        let usual = if self.json { "volume.json" } else { "volume.hcl" };
        write_example(self.file.as_deref().unwrap_or(usual), example(self.kind, self.json), false)
    }
}

#[derive(clap::Args)]
pub(crate) struct Write {
    /// A volume's file in HCL or JSON, or - for standard input
    file: String,
    /// Change the host volume with this ID, or with this start of an ID
    #[arg(long)]
    id: Option<String>,
    /// Print only the line with a host volume's ID
    #[arg(long)]
    detach: bool,
    #[command(flatten)]
    detail: Detail,
}

enum Definition {
    Csi(CsiDefinition),
    Host(HostDefinition),
}

fn csi_definition(file: CsiFile) -> CsiDefinition {
    let flags = file.secrets.mount_flags.into_iter().map(Secret::new).collect();
    let secrets = file.secrets.secrets.into_iter().map(|(key, value)| (key, Secret::new(value)));
    CsiDefinition {
        secrets: file.sets_secrets.then(|| secrets.collect()),
        external_id: file.external_id,
        context: file.context,
        ..CsiDefinition::asking(&file.spec, flags)
    }
}

impl Write {
    fn read(&self, agent: &Connection) -> Result<Definition> {
        match parse(&read_source(&self.file)?)? {
            VolumeFile::Csi(file) => {
                ensure!(
                    self.id.is_none(),
                    "-id is for host volumes; a CSI volume's is in its file"
                );
                Ok(Definition::Csi(csi_definition(file)))
            }
            VolumeFile::Host(file) => self.host_definition(agent, file).map(Definition::Host),
        }
    }

    fn host_definition(&self, agent: &Connection, file: HostFile) -> Result<HostDefinition> {
        let mut id = smol_str::SmolStr::from(file.id);
        if let Some(prefix) = &self.id {
            let own =
                (!file.namespace.as_str().is_empty()).then(|| agent.in_namespace(&file.namespace));
            let found = own.as_ref().unwrap_or(agent).find_host_volume_by_id(prefix)?.id;
            ensure!(id.is_empty() || id == found, "-id names another volume than the file's `id`");
            id = found;
        }
        Ok(HostDefinition {
            id,
            namespace: file.namespace.as_str().into(),
            node: file.node,
            host_path: file.path,
            capacity_bytes: file.capacity,
            ..HostDefinition::asking(&file.spec)
        })
    }

    pub(super) fn create(self, agent: &Connection) -> Result<()> {
        match self.read(agent)? {
            Definition::Csi(volume) => {
                let body = json!({"Volumes": [volume]});
                for made in agent.ask_with(CREATE_CSI_VOLUME, [&volume.id], &body)?.volumes {
                    let CsiDefinition { external_id, id, .. } = made.definition;
                    say!("Created external volume {} with ID {id}", external_id.escape_debug());
                }
            }
            Definition::Host(volume) => {
                let written = agent.ask_with(CREATE_HOST_VOLUME, [], &json!({"Volume": volume}))?;
                self.report(if volume.id.is_empty() { "Created" } else { "Updated" }, written);
            }
        }
        Ok(())
    }

    pub(super) fn register(self, agent: &Connection) -> Result<()> {
        match self.read(agent)? {
            Definition::Csi(volume) => {
                let call = agent.call(REGISTER_CSI_VOLUME, [&volume.id]);
                call.json(&json!({"Volumes": [volume]}))?.send()?;
                say!("Volume {:?} registered", volume.id);
            }
            Definition::Host(volume) => {
                let written =
                    agent.ask_with(REGISTER_HOST_VOLUME, [], &json!({"Volume": volume}))?;
                self.report("Registered", written);
            }
        }
        Ok(())
    }

    fn report(&self, verb: &str, HostVolumeWritten { volume, warnings, .. }: HostVolumeWritten) {
        if !warnings.is_empty() {
            complain!("Warning: {warnings}");
        }
        say!("==> {verb} host volume {} with ID {}", volume.definition.name, volume.definition.id);
        if !self.detach {
            status::host_facts(&volume, self.detail);
        }
    }
}

#[cfg(test)]
mod tests {
    use waggon_spec::Source;

    use super::*;

    #[test]
    fn each_example_is_a_valid_file_and_so_are_its_comments() {
        for kind in [Kind::Csi, Kind::Host] {
            let is_prose = |line: &&str| line.ends_with('.') || line.contains("clone_id");
            let lines = example(kind, false).lines().filter(|line| !is_prose(line));
            let opened = Vec::from_iter(lines.map(|line| line.trim_start_matches('#'))).join("\n");
            for text in [example(kind, false), example(kind, true), &opened] {
                let file = parse(&Source::new("example", text)).unwrap();
                assert_eq!(matches!(file, VolumeFile::Csi(_)), kind == Kind::Csi);
            }
        }
    }
}
