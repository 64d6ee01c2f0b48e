//! Brings over the records of CSI volumes and dynamic host volumes. The data stays where it is.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use waggon_api::endpoints::{
    GET_CSI_VOLUME, GET_HOST_VOLUME, GET_NODE, LIST_NODES, LIST_VOLUMES, REGISTER_CSI_VOLUME,
    REGISTER_HOST_VOLUME,
};
use waggon_model::{Namespace, NodeId};

use super::notes::{LocalCopy, mark};
use super::records::pruned;
use super::{Importer, Outcome, Verdict, find, text};
use crate::connection::path_of;

/// What is brought over of each kind.
const CSI_FIELDS: &str = "ID Name PluginID ExternalID RequestedCapabilities RequestedCapacityMin \
    RequestedCapacityMax Capacity Parameters Context RequestedTopologies Topologies SnapshotID CloneID";
const HOST_FIELDS: &str = "Name HostPath CapacityBytes RequestedCapabilities";

fn essence(fields: &str, volume: &Value) -> Value {
    let picked: Value = fields.split(' ').map(|field| (field, volume[field].clone())).collect();
    // Nomad lists `null` as the place of a volume that has none, which one pass leaves as `[]`.
    pruned(&picked).as_ref().and_then(pruned).unwrap_or_default()
}

fn csi_essence(volume: &Value) -> Value {
    let mut essence = essence(CSI_FIELDS, volume);
    essence["Name"] =
        text(volume, if text(volume, "Name").is_empty() { "ID" } else { "Name" }).into();
    essence["MountOptions"] = json!({"FSType": text(&volume["MountOptions"], "FSType")});
    essence
}

fn local_copy(ours: Value, theirs: &Value) -> LocalCopy {
    LocalCopy { mark: mark(&ours), is_alike: ours == *theirs, is_blank: false }
}

fn has_mount_flags(volume: &Value) -> bool {
    pruned(&volume["MountOptions"]["MountFlags"]).is_some()
}

impl Importer<'_> {
    pub(super) fn import_volumes(&mut self) {
        let list = |kind: &str| {
            self.source.list(&format!("{}?type={kind}", path_of(LIST_VOLUMES, [])), Some("*"))
        };
        let (csi, host) = (list("csi"), list("host"));
        let name = |it: &Value| format!("{}@{}", text(it, "ID"), text(it, "Namespace"));
        self.each("CSI volume", csi, name, Self::import_csi_volume);
        self.each("host volume", host, name, Self::import_host_volume);
    }

    fn import_csi_volume(&self, stub: &Value, is_forced: bool) -> Outcome {
        let (id, namespace) = (text(stub, "ID"), text(stub, "Namespace"));
        if let Some(left_out) = self.lacks_namespace(namespace) {
            return Ok(left_out);
        }
        let path = path_of(GET_CSI_VOLUME, [&id]);
        let at_source = self.source.read(&path, Some(namespace))?;
        let is_in_use = ["WriteAllocs", "ReadAllocs"]
            .iter()
            .any(|users| at_source[users].as_object().is_some_and(|users| !users.is_empty()));
        if is_in_use {
            self.in_use.borrow_mut().insert((namespace.to_owned(), id.to_owned()));
        }
        let here = self.here.in_namespace(&Namespace::new(namespace));
        let (theirs, known) = (csi_essence(&at_source), find(&here, &path)?);
        let own_flags = known.as_ref().filter(|known| has_mount_flags(known));
        let ours = known.as_ref().map(|known| local_copy(csi_essence(known), &theirs));
        let subject = format!("volume/csi/{id}@{namespace}");
        let (verdict, mut more) = self.settle(&subject, mark(&theirs), ours, is_forced, || {
            let mut volume = theirs.clone();
            // Secrets and flags that were given here stay.
            volume["MountOptions"]["MountFlags"] =
                own_flags.map_or(Value::Null, |it| it["MountOptions"]["MountFlags"].clone());
            let call = here.call(REGISTER_CSI_VOLUME, [&id]).with("import", true);
            let written = call.json(&json!({"Volumes": [volume]}))?.read_value()?;
            Ok(mark(&csi_essence(&written["Volumes"][0])))
        })?;
        let lacks_flags = has_mount_flags(&at_source) && own_flags.is_none();
        if lacks_flags && verdict != Verdict::Kept {
            more += "; it lacks its mount flags and any secrets, which the source hides: run \
                     `volume register` with its file";
        } else if verdict == Verdict::New {
            more +=
                "; if it has secrets, which the source hides, run `volume register` with its file";
        }
        if is_in_use && verdict != Verdict::Kept {
            more += "; it is in use at the source, so stop its job there before it starts here";
        }
        Ok((verdict, more))
    }

    /// Names a CSI volume of a job that is in use at the source. Neither cluster knows of the other's
    /// claims, so to start the job here could give the volume two writers.
    pub(super) fn volume_in_use(&self, job: &Value) -> Option<String> {
        let groups = job["TaskGroups"].as_array().into_iter().flatten();
        let blocks = groups.filter_map(|group| group["Volumes"].as_object()).flatten();
        let sources = Vec::from_iter(
            blocks.filter(|(_, it)| it["Type"] == "csi").map(|(_, it)| text(it, "Source")),
        );
        let is_named = |id: &str, source: &str| match source.split_once("${") {
            Some((known, _)) => id.starts_with(known),
            None => id.strip_prefix(source).is_some_and(|it| it.is_empty() || it.starts_with('[')),
        };
        let in_use = self.in_use.borrow();
        let mut own = in_use.iter().filter(|(namespace, _)| namespace == text(job, "Namespace"));
        own.find(|(_, id)| sources.iter().any(|source| is_named(id, source))).map(|it| it.1.clone())
    }

    /// Finds the node here that has the ID of a node of the source, or else its name.
    fn node_here(&self, id: &str) -> Result<NodeId> {
        let nodes = self.here.ask(LIST_NODES, [])?;
        if let Some(same) = nodes.iter().find(|node| node.id.to_string() == id) {
            return Ok(same.id);
        }
        let node = self.source.find(&path_of(GET_NODE, [&id]))?;
        let name = text(node.as_ref().context("its node is gone at the source")?, "Name");
        match Vec::from_iter(nodes.iter().filter(|node| node.name == name))[..] {
            [only] => Ok(only.id),
            [] => bail!("its node {name:?} is not here yet; import again once it has joined"),
            _ => bail!("several nodes here have the name {name:?}; use `volume register`"),
        }
    }

    /// A host volume arrives as a registered path, so that no plugin makes a new and empty one.
    fn import_host_volume(&self, stub: &Value, is_forced: bool) -> Outcome {
        let (id, namespace) = (text(stub, "ID"), text(stub, "Namespace"));
        if let Some(left_out) = self.lacks_namespace(namespace) {
            return Ok(left_out);
        }
        let at_source = self.source.read(&path_of(GET_HOST_VOLUME, [&id]), Some(namespace))?;
        let here = self.here.in_namespace(&Namespace::new(namespace));
        let node = self.node_here(text(&at_source, "NodeID"))?;
        let on_node = here.host_volumes().with("node_id", node).read()?;
        let own_id =
            on_node.into_iter().find(|it| it.name == text(&at_source, "Name")).map(|it| it.id);
        let known = own_id.as_ref().map(|id| here.call(GET_HOST_VOLUME, [id]).read_value());
        let theirs = essence(HOST_FIELDS, &at_source);
        let ours = known.transpose()?.map(|it| local_copy(essence(HOST_FIELDS, &it), &theirs));
        let subject = format!("volume/host/{id}@{namespace}");
        let (verdict, mut more) = self.settle(&subject, mark(&theirs), ours, is_forced, || {
            let mut volume = theirs.clone();
            (volume["ID"], volume["NodeID"]) = (json!(own_id), json!(node));
            let call = here.call(REGISTER_HOST_VOLUME, []).json(&json!({"Volume": volume}))?;
            Ok(mark(&essence(HOST_FIELDS, &call.read_value()?["Volume"])))
        })?;
        if verdict == Verdict::New && !text(&at_source, "PluginID").is_empty() {
            more +=
                ", as a registered path: no plugin will set it up at boot, grow it or delete it";
        }
        Ok((verdict, more))
    }
}
