//! Reads the file of a CSI volume or a dynamic host volume, in HCL or in HCL's JSON.

use serde::de::DeserializeOwned;
use waggon_derive::block;
use waggon_model::job::{
    AccessMode, AttachmentMode, Constraint, MountOptions, TextMap, VolumeType, check_constraint,
    suggestion,
};
use waggon_model::schema::{Block, Key, Kind};
use waggon_model::storage::{
    BadVolume, CsiSpec, HostSpec, Parameters, SizeRange, TopologyRequest, VolumeCapability,
    VolumeKey, VolumeSecrets,
};
use waggon_model::{Namespace, NodeId};

use crate::agent::entries;
use crate::decode::{Decoder, Dialect, Language};
use crate::document::{Data, Entry};
use crate::placed::Placed;
use crate::source::{Sources, Span};
use crate::{Diagnostics, Source};

/// What a volume's file says. A namespace that it leaves out is empty.
#[derive(Clone, Debug, PartialEq)]
pub enum VolumeFile {
    Csi(CsiFile),
    Host(HostFile),
}

/// The file of a CSI volume.
#[derive(Clone, Debug, PartialEq)]
pub struct CsiFile {
    pub spec: CsiSpec,
    pub secrets: VolumeSecrets,
    /// Without a `secrets` block, a volume that exists keeps the secrets that it has.
    pub sets_secrets: bool,
    pub external_id: String,
    pub context: Parameters,
}

/// The file of a dynamic host volume.
#[derive(Clone, Debug, PartialEq)]
pub struct HostFile {
    pub namespace: Namespace,
    pub id: String,
    pub node: Option<NodeId>,
    pub spec: HostSpec,
    pub path: String,
    pub capacity: u64,
}

#[block(config)]
struct Csi {
    #[key(hcl = "type")]
    kind: String,
    id: String,
    name: String,
    namespace: String,
    plugin_id: String,
    #[key(hcl = "capability")]
    capabilities: Vec<Capability>,
    capacity_min: String,
    capacity_max: String,
    mount_options: Option<MountOptions>,
    secrets: Option<TextMap>,
    parameters: TextMap,
    topology_request: Topologies,
    snapshot_id: String,
    clone_id: String,
    external_id: String,
    context: TextMap,
}

#[block(config)]
struct Host {
    #[key(hcl = "type")]
    kind: String,
    id: String,
    name: String,
    namespace: String,
    plugin_id: String,
    node_id: String,
    node_pool: String,
    #[key(hcl = "constraint")]
    constraints: Vec<Constraint>,
    #[key(hcl = "capability")]
    capabilities: Vec<Capability>,
    capacity_min: String,
    capacity_max: String,
    parameters: TextMap,
    host_path: String,
    capacity: String,
}

#[block(config)]
struct Capability {
    access_mode: AccessMode,
    attachment_mode: AttachmentMode,
}

#[block(config)]
struct Topologies {
    required: Places,
    preferred: Places,
}

#[block(config)]
struct Places {
    topology: Vec<Place>,
}

#[block(config)]
struct Place {
    segments: TextMap,
}

const LANGUAGE: &Language =
    &Language { rewrite: check_block, has_own_label: |_| false, is_unchecked: |_, _| false };

/// Checks an inner block while its place in the file is known.
fn check_block(
    decoder: &mut Decoder,
    block: &Block,
    placed: &mut Placed,
    entry: &Entry,
    key: &Key,
) {
    if block.name == Constraint::SCHEMA.name {
        (crate::job::rewrite::LANGUAGE.rewrite)(decoder, block, placed, entry, key);
        let read = serde_json::from_value(placed.to_json()).map_err(|why| why.to_string());
        if let Err(why) = read.and_then(|constraint| check_constraint(&constraint)) {
            decoder.faults.push(placed.span.fault(why));
        }
    } else if block.name == Capability::SCHEMA.name {
        for key in block.keys {
            let (Kind::Word(words), name) = (key.kind, key.hcl) else { continue };
            let words = words.iter().copied().filter(|word| !word.is_empty());
            let why = match placed.text(key).unwrap_or_default() {
                "" => format!("`{name}` is required"),
                word if words.clone().any(|known| known == word) => continue,
                word => {
                    format!("`{name}` is one of {}, not {word:?}", Vec::from_iter(words).join(", "))
                }
            };
            decoder.faults.push(placed.get(key).unwrap_or(placed).span.fault(why));
        }
    }
}

/// Parses a volume's file, and checks what `volume create` and `volume register` both need.
pub fn parse(file: &Source) -> Result<VolumeFile, Diagnostics> {
    let mut sources = Sources::default();
    let entries = entries(file, &mut sources).map_err(|fault| sources.errors(vec![fault]))?;
    let reader = Reader { file, sources, entries };
    match reader.kind()? {
        VolumeType::Csi => {
            reader.read(Csi::SCHEMA, "a CSI volume's file", csi).map(VolumeFile::Csi)
        }
        VolumeType::Host => {
            reader.read(Host::SCHEMA, "a host volume's file", host).map(VolumeFile::Host)
        }
    }
}

struct Reader<'a> {
    file: &'a Source,
    sources: Sources,
    entries: Vec<Entry>,
}

impl Reader<'_> {
    fn entry(&self, name: &str) -> Option<&Entry> {
        self.entries.iter().rfind(|entry| entry.name.text.eq_ignore_ascii_case(name))
    }

    /// Shows the line of the key, unless the file lacks it.
    fn refusal(&self, bad: BadVolume) -> Diagnostics {
        let name = if bad.key.ends_with("_mode") { "capability" } else { bad.key };
        match self.entry(name) {
            Some(entry) => self.sources.errors(vec![entry.name.span.fault(bad.to_string())]),
            None => Diagnostics::unplaced(format!("{}: {bad}", self.file.name())),
        }
    }

    fn kind(&self) -> Result<VolumeType, Diagnostics> {
        let why = match self.entry("type").map(|entry| &entry.value.data) {
            Some(Data::Text(word)) => match word.to_ascii_lowercase().as_str() {
                "csi" => return Ok(VolumeType::Csi),
                "host" => return Ok(VolumeType::Host),
                _ => format!("is \"csi\" or \"host\"{}", suggestion(word, ["csi", "host"])),
            },
            _ => "is required, and is \"csi\" or \"host\"".to_owned(),
        };
        Err(self.refusal(BadVolume { key: "type", why }))
    }

    fn read<Keys: DeserializeOwned, File>(
        &self,
        schema: &'static Block,
        what: &str,
        convert: fn(Keys) -> Result<File, BadVolume>,
    ) -> Result<File, Diagnostics> {
        let mut decoder = Decoder::new(Dialect::Config, LANGUAGE);
        let fields = decoder.fields(schema, what, &self.entries);
        if !decoder.faults.is_empty() {
            return Err(self.sources.errors(decoder.faults));
        }
        let keys = serde_json::from_value(Placed::map(fields, Span::default()).to_json())
            .map_err(|why| Diagnostics::unplaced(format!("{}: {why}", self.file.name())))?;
        convert(keys).map_err(|bad| self.refusal(bad))
    }
}

/// Reads a size. `G` and `GB` are powers of 1000, and `Gi` and `GiB` of 1024, in any letter case.
fn bytes(key: &'static str, text: &str) -> Result<u64, BadVolume> {
    let why = || format!("must be a size such as \"10GiB\" or \"500M\", not {text:?}");
    match text.trim().replace(',', "").as_str() {
        "" => Ok(0),
        plain => (plain.parse::<bytesize::ByteSize>().map(|size| size.as_u64()))
            .map_err(|_| BadVolume { key, why: why() }),
    }
}

fn size_range(min: &str, max: &str) -> Result<SizeRange, BadVolume> {
    Ok(SizeRange { min: bytes("capacity_min", min)?, max: bytes("capacity_max", max)? })
}

fn capabilities(blocks: Vec<Capability>) -> Vec<VolumeCapability> {
    let convert = |it: Capability| VolumeCapability {
        access: it.access_mode,
        attachment: it.attachment_mode,
    };
    blocks.into_iter().map(convert).collect()
}

fn csi(keys: Csi) -> Result<CsiFile, BadVolume> {
    let places = |all: Places| all.topology.into_iter().map(|place| place.segments).collect();
    let MountOptions { fs_type, mount_flags } = keys.mount_options.unwrap_or_default();
    let spec = CsiSpec {
        name: if keys.name.is_empty() { &keys.id } else { &keys.name }.into(),
        key: VolumeKey::new(Namespace::new(keys.namespace), keys.id),
        plugin: keys.plugin_id.into(),
        capabilities: capabilities(keys.capabilities),
        fs_type,
        parameters: keys.parameters,
        size: size_range(&keys.capacity_min, &keys.capacity_max)?,
        topology: TopologyRequest {
            required: places(keys.topology_request.required),
            preferred: places(keys.topology_request.preferred),
        },
        snapshot_id: keys.snapshot_id,
        clone_id: keys.clone_id,
    };
    let sets_secrets = keys.secrets.is_some();
    let secrets = VolumeSecrets { secrets: keys.secrets.unwrap_or_default(), mount_flags };
    spec.check(&secrets)?;
    Ok(CsiFile {
        spec,
        secrets,
        sets_secrets,
        external_id: keys.external_id,
        context: keys.context,
    })
}

fn host(keys: Host) -> Result<HostFile, BadVolume> {
    let spec = HostSpec {
        name: keys.name.into(),
        plugin: keys.plugin_id.into(),
        pool: keys.node_pool.into(),
        constraints: keys.constraints,
        capabilities: capabilities(keys.capabilities),
        size: size_range(&keys.capacity_min, &keys.capacity_max)?,
        parameters: keys.parameters,
    };
    spec.check()?;
    let node = Some(keys.node_id).filter(|id| !id.is_empty()).map(|id| id.parse()).transpose();
    let why = "must be a node's whole ID, as `node status -verbose` shows it";
    Ok(HostFile {
        namespace: Namespace::new(keys.namespace),
        id: keys.id,
        node: node.map_err(|_| BadVolume { key: "node_id", why: why.into() })?,
        spec,
        path: keys.host_path,
        capacity: bytes("capacity", &keys.capacity)?,
    })
}

#[cfg(test)]
mod tests {
    use waggon_model::job::Operator;

    use super::*;

    const WRITER: &str =
        "capability { access_mode = \"single-node-writer\" attachment_mode = \"file-system\" }";

    fn read(text: &str) -> Result<VolumeFile, String> {
        parse(&Source::new("v", text)).map_err(|why| why.to_string())
    }

    #[test]
    fn hcl_and_json_give_the_same_csi_volume() {
        let hcl = format!(
            "\u{feff}id = \"db\"\r\ntype = \"csi\"\r\nplugin_id = \"ebs\"\r\n{WRITER}\r\n\
             capacity_min = \"1GiB\"\r\nsecrets {{ key = \"s\" }}\r\nparameters {{ iops = 300 }}\r\n\
             mount_options {{ mount_flags = [\"ro\"] }}\r\n\
             topology_request {{ required {{\r\n topology {{ segments {{ \"a.io/Rack\" = \"1\" }} }}\r\n\
             topology {{ segments {{ zone = \"b\" }} }} }} }}"
        );
        let json = r#"{"id": "db", "type": "csi", "plugin_id": "ebs", "capacity_min": "1GiB",
            "capability": [{"access_mode": "single-node-writer", "attachment_mode": "file-system"}],
            "secrets": [{"key": "s"}], "parameters": {"iops": "300"},
            "mount_options": [{"mount_flags": ["ro"]}],
            "topology_request": {"required": [{"topology": {"segments": {"a.io/Rack": "1"}}},
                                              {"topology": {"segments": {"zone": "b"}}}]}}"#;
        assert_eq!(read(&hcl), read(json));
        let VolumeFile::Csi(CsiFile { spec, secrets, .. }) = read(&hcl).unwrap() else { panic!() };
        assert_eq!((&*spec.name, spec.size.min, &*secrets.secrets["key"]), ("db", 1 << 30, "s"));
        assert_eq!(spec.topology.required.len(), 2);
        assert_eq!(spec.topology.required[0]["a.io/Rack"], "1");
    }

    #[test]
    fn a_host_volumes_constraints_keep_their_references_and_take_shorthands() {
        let text = r#"type = "host" name = "db"
            constraint { attribute = "${attr.kernel.name}" value = "linux" }
            constraint { attribute = "${meta.rack}" regexp = "^r" }"#;
        let VolumeFile::Host(HostFile { spec, .. }) = read(text).unwrap() else { panic!() };
        assert_eq!(spec.constraints[0].attribute, "${attr.kernel.name}");
        assert_eq!(spec.constraints[1].operator, Operator::Regexp);
    }

    #[test]
    fn sizes_are_read_as_nomad_reads_them() {
        for (text, expected) in [
            ("10G", 10_000_000_000),
            ("10 gb", 10_000_000_000),
            ("10Gi", 10 << 30),
            ("10mib", 10 << 20),
            ("1.5GB", 1_500_000_000),
            ("1,000 MB", 1_000_000_000),
            ("10", 10),
        ] {
            assert_eq!(bytes("capacity", text), Ok(expected), "{text}");
        }
        for text in ["1e3", "-1", "ten", "1 parsec"] {
            assert!(bytes("capacity", text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_fault_has_its_line_and_its_cause() {
        let csi = format!("id = \"a\" type = \"csi\" plugin_id = \"p\" {WRITER}");
        let host = "type = \"host\" name = \"a\"";
        for (first, second, cause) in [
            (&*csi, "capacity_mim = \"1G\"", "did you mean \"capacity_min\""),
            (&csi, "node_id = \"a\"", "a CSI volume's file has no key \"node_id\""),
            (&csi, "capacity_min = \"lots\"", "must be a size"),
            (&csi, "capacity_min = \"99999999999999999999999 EiB\"", "less than 8 EiB"),
            (&csi, "capacity_min = \"2G\" capacity_max = \"1G\"", "is less than"),
            (&csi, "mount_options { fs = \"x\" }", "has no key \"fs\""),
            (&csi, "capability { access_mode = \"rw\" }", "is one of single-node-reader-only"),
            (
                &csi,
                "capability { access_mode = \"single-node-writer\" }",
                "`attachment_mode` is req",
            ),
            (&csi, "snapshot_id = \"s\" clone_id = \"c\"", "cannot be used with"),
            (&csi, "secrets = {", "never closed"),
            (host, "plugin_id = \"../sh\"", "a file's name"),
            (host, "node_id = \"9c1e\"", "whole ID"),
            (host, "constraint { attribute = \"a\" regexp = \"(\" }", "value"),
            (host, &WRITER.replace("single-node", "multi-node-multi"), "single-node mode"),
            ("id = \"a\"", "type = \"cis\"", "did you mean \"csi\""),
        ] {
            let error = read(&format!("{first}\n{second}")).unwrap_err();
            assert!(error.contains(cause) && error.contains("v:2:"), "{second}: {error}");
        }
        assert!(read("").unwrap_err().contains("`type` is required"));
        assert!(read("type = \"csi\"").unwrap_err().contains("`id` is required"));
    }
}
