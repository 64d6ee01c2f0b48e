//! The calls that the leader has a node make at a controller.

use bytes::Bytes;
use prost::Message;
use tonic::Code;
use waggon_model::Timestamp;
use waggon_model::storage::{
    CsiSpec, Provisioned, StepError, Topology, VolumeCapability, VolumeSecrets,
};
use waggon_protocol::Error;
use waggon_protocol::storage_link::{
    ControllerCall, ControllerReply, ExternalSnapshot, ExternalVolume, VolumeHandle,
};

use crate::error::{CsiError, unless_gone};
use crate::grpc::{Method, decode};
use crate::messages as csi;
use crate::plugins::{Plugin, Plugins, Service};

const CREATE: Method = Method::action("/csi.v1.Controller/CreateVolume");
const VALIDATE: Method = Method::action("/csi.v1.Controller/ValidateVolumeCapabilities");
const EXPAND: Method = Method::action("/csi.v1.Controller/ControllerExpandVolume");
const DELETE: Method = Method::action("/csi.v1.Controller/DeleteVolume");
const ATTACH: Method = Method::action("/csi.v1.Controller/ControllerPublishVolume");
const DETACH: Method = Method::action("/csi.v1.Controller/ControllerUnpublishVolume");
const LIST_VOLUMES: Method = Method::listing("/csi.v1.Controller/ListVolumes");
const CREATE_SNAPSHOT: Method = Method::action("/csi.v1.Controller/CreateSnapshot");
const DELETE_SNAPSHOT: Method = Method::action("/csi.v1.Controller/DeleteSnapshot");
const LIST_SNAPSHOTS: Method = Method::listing("/csi.v1.Controller/ListSnapshots");

const ATTACHES: &str = "PUBLISH_UNPUBLISH_VOLUME";
/// Each entry takes some hundred bytes here, however few it has on the wire.
const MAX_ENTRIES: usize = 50_000;

type Reply = Result<ControllerReply, CsiError>;

impl Plugins {
    /// Makes one call at this node's controller of a plugin.
    pub async fn call_controller(
        &self,
        id: &str,
        call: ControllerCall,
    ) -> Result<ControllerReply, Error> {
        let plugin = self.healthy(id, Service::Controller)?;
        Ok(Controller { plugins: self, plugin: &plugin }.serve(call).await?)
    }
}

struct Controller<'a> {
    plugins: &'a Plugins,
    plugin: &'a Plugin,
}

impl Controller<'_> {
    async fn serve(&self, call: ControllerCall) -> Reply {
        use ControllerCall::*;
        match call {
            Create { spec, secrets } => self.create(&spec, &secrets).await,
            Validate(volume) => self.validate(&volume).await,
            Expand { volume, size } => {
                self.require("EXPAND_VOLUME")?;
                let first = volume.spec.capabilities.first();
                let request = csi::ControllerExpand {
                    volume_id: volume.provisioned.external_id.clone(),
                    capacity_range: csi::CapacityRange::new(size),
                    secrets: volume.secrets.secrets.clone(),
                    volume_capability: first
                        .map(|it| self.usage(*it, &volume.spec, &volume.secrets)),
                };
                read_expanded(self.about(&volume, EXPAND, request.encode_to_vec()).await?)
            }
            Delete { external_id, secrets } => {
                self.require("CREATE_DELETE_VOLUME")?;
                self.delete(DELETE, external_id, &secrets).await
            }
            Attach { .. } | Detach { .. } if !self.offers(ATTACHES) => Ok(ControllerReply::Done),
            Attach { volume, external_node, capability } => {
                let request = csi::ControllerPublish {
                    volume_id: volume.provisioned.external_id.clone(),
                    node_id: external_node.into(),
                    volume_capability: Some(self.usage(capability, &volume.spec, &volume.secrets)),
                    readonly: capability.is_reader_only() && self.offers("PUBLISH_READONLY"),
                    secrets: volume.secrets.secrets.clone(),
                    volume_context: volume.provisioned.context.clone(),
                };
                read_attached(self.about(&volume, ATTACH, request.encode_to_vec()).await?)
            }
            // To CSI, no node means every node.
            Detach { external_node, .. } if external_node.is_empty() => {
                Err(CsiError::local("the plugin's name of the node to detach is not known"))
            }
            Detach { external_id, external_node, secrets } => {
                let request = csi::ControllerUnpublish {
                    volume_id: external_id.clone(),
                    node_id: external_node.into(),
                    secrets: secrets.secrets.clone(),
                };
                let reply = self.call(&external_id, DETACH, request.encode_to_vec(), &secrets);
                unless_gone(reply.await).map(|()| ControllerReply::Done)
            }
            ListVolumes { per_page, next_token } => {
                self.require("LIST_VOLUMES")?;
                let secrets = VolumeSecrets::default();
                read_volumes(self.list(LIST_VOLUMES, per_page, next_token, &secrets).await?)
            }
            CreateSnapshot { source, name, parameters, secrets } => {
                self.require("CREATE_DELETE_SNAPSHOT")?;
                let request = csi::CreateSnapshot {
                    source_volume_id: source.clone(),
                    name,
                    secrets: secrets.secrets.clone(),
                    parameters,
                };
                let reply = self.call(&source, CREATE_SNAPSHOT, request.encode_to_vec(), &secrets);
                read_snapshot(reply.await?)
            }
            DeleteSnapshot { id, secrets } => {
                self.require("CREATE_DELETE_SNAPSHOT")?;
                self.delete(DELETE_SNAPSHOT, id, &secrets).await
            }
            ListSnapshots { per_page, next_token, secrets } => {
                self.require("LIST_SNAPSHOTS")?;
                read_snapshots(self.list(LIST_SNAPSHOTS, per_page, next_token, &secrets).await?)
            }
        }
    }

    async fn create(&self, spec: &CsiSpec, secrets: &VolumeSecrets) -> Reply {
        self.require("CREATE_DELETE_VOLUME")?;
        let source = |id: &String, capability| match id.is_empty() {
            true => Ok(None),
            false => self.require(capability).map(|()| Some(csi::Id { id: id.clone() })),
        };
        let snapshot = source(&spec.snapshot_id, "CREATE_DELETE_SNAPSHOT")?;
        let volume = source(&spec.clone_id, "CLONE_VOLUME")?;
        let has_source = snapshot.is_some() || volume.is_some();
        let has_topology = spec.topology != Default::default();
        if has_topology && !self.plugin.facts.has_topology() {
            return Err(self.lacks("VOLUME_ACCESSIBILITY_CONSTRAINTS"));
        }
        let places = |places: &[Topology]| {
            places.iter().map(|place| csi::Topology { segments: place.clone() }).collect()
        };
        let request = csi::CreateVolume {
            name: spec.name.to_string(),
            capacity_range: csi::CapacityRange::new(spec.size),
            volume_capabilities: self.usages(spec, secrets),
            parameters: spec.parameters.clone(),
            secrets: secrets.secrets.clone(),
            volume_content_source: has_source.then_some(csi::ContentSource { snapshot, volume }),
            accessibility_requirements: has_topology.then(|| csi::TopologyRequirement {
                requisite: places(&spec.topology.required),
                preferred: places(&spec.topology.preferred),
            }),
        };
        read_created(self.call(&spec.name, CREATE, request.encode_to_vec(), secrets).await?)
    }

    async fn validate(&self, volume: &VolumeHandle) -> Reply {
        let request = csi::Validate {
            volume_id: volume.provisioned.external_id.clone(),
            volume_context: volume.provisioned.context.clone(),
            volume_capabilities: self.usages(&volume.spec, &volume.secrets),
            parameters: volume.spec.parameters.clone(),
            secrets: volume.secrets.secrets.clone(),
        };
        match self.about(volume, VALIDATE, request.encode_to_vec()).await {
            Err(error) if error.has_code(Code::Unimplemented) => Ok(ControllerReply::Done),
            reply => read_validated(reply?).map_err(|error| error.without(&volume.secrets)),
        }
    }

    async fn delete(&self, method: Method, id: String, secrets: &VolumeSecrets) -> Reply {
        let request = csi::Delete { id: id.clone(), secrets: secrets.secrets.clone() };
        let reply = self.call(&id, method, request.encode_to_vec(), secrets).await;
        unless_gone(reply).map(|()| ControllerReply::Done)
    }

    /// Listings of one kind wait for each other, which bounds the memory that they take.
    async fn list(
        &self,
        method: Method,
        per_page: u32,
        starting_token: String,
        secrets: &VolumeSecrets,
    ) -> Result<Bytes, CsiError> {
        let max_entries = per_page.try_into().unwrap_or(i32::MAX);
        let request = csi::List { max_entries, starting_token, secrets: secrets.secrets.clone() };
        self.call(method.name(), method, request.encode_to_vec(), secrets).await
    }

    async fn about(
        &self,
        volume: &VolumeHandle,
        method: Method,
        request: Vec<u8>,
    ) -> Result<Bytes, CsiError> {
        self.call(&volume.provisioned.external_id, method, request, &volume.secrets).await
    }

    async fn call(
        &self,
        subject: &str,
        method: Method,
        request: Vec<u8>,
        hidden: &VolumeSecrets,
    ) -> Result<Bytes, CsiError> {
        Box::pin(self.plugins.call(self.plugin, subject, method, request, hidden)).await
    }

    fn usage(
        &self,
        wanted: VolumeCapability,
        spec: &CsiSpec,
        secrets: &VolumeSecrets,
    ) -> csi::VolumeCapability {
        let offered = &self.plugin.facts.controller.capabilities;
        csi::VolumeCapability::new(wanted, &spec.fs_type, &secrets.mount_flags, offered)
    }

    fn usages(&self, spec: &CsiSpec, secrets: &VolumeSecrets) -> Vec<csi::VolumeCapability> {
        spec.capabilities.iter().map(|wanted| self.usage(*wanted, spec, secrets)).collect()
    }

    fn offers(&self, capability: &str) -> bool {
        self.plugin.facts.controller.capabilities.contains(capability)
    }

    fn require(&self, capability: &'static str) -> Result<(), CsiError> {
        if self.offers(capability) { Ok(()) } else { Err(self.lacks(capability)) }
    }

    fn lacks(&self, capability: &'static str) -> CsiError {
        CsiError::Lacks { plugin: self.plugin.task.id.clone(), capability }
    }
}

pub(crate) fn read_created(reply: Bytes) -> Reply {
    let volume = provisioned(decode::<csi::Created>(CREATE, reply)?.volume.unwrap_or_default());
    volume.check().map_err(|why| CREATE.broken(format_args!("in its reply, {why}")))?;
    Ok(ControllerReply::Created(volume))
}

pub(crate) fn read_validated(reply: Bytes) -> Reply {
    let csi::Validated { confirmed, message } = decode(VALIDATE, reply)?;
    if confirmed.is_some() || message.is_empty() {
        return Ok(ControllerReply::Done);
    }
    Err(CsiError::Answered { call: VALIDATE.name(), code: Code::InvalidArgument, words: message })
}

pub(crate) fn read_expanded(reply: Bytes) -> Reply {
    let csi::Expanded { capacity_bytes, node_expansion_required } = decode(EXPAND, reply)?;
    let capacity = csi::unsigned(capacity_bytes);
    Ok(ControllerReply::Expanded { capacity, needs_nodes: node_expansion_required })
}

pub(crate) fn read_attached(reply: Bytes) -> Reply {
    let context = decode::<csi::Published>(ATTACH, reply)?.publish_context;
    Ok(ControllerReply::Attached { context })
}

pub(crate) fn read_volumes(reply: Bytes) -> Reply {
    count_entries(LIST_VOLUMES, &reply)?;
    let csi::VolumeList { entries, next_token } = decode(LIST_VOLUMES, reply)?;
    let external = |csi::VolumeEntry { volume, status }| {
        let (mut volume, status) = (volume.unwrap_or_default(), status.unwrap_or_default());
        let source = volume.content_source.take().unwrap_or_default();
        let condition = status.volume_condition.unwrap_or_default();
        ExternalVolume {
            provisioned: provisioned(volume),
            snapshot_id: source.snapshot.unwrap_or_default().id,
            clone_id: source.volume.unwrap_or_default().id,
            external_nodes: status.published_node_ids,
            is_abnormal: condition.abnormal,
            condition: StepError::shorten(&condition.message).to_owned(),
        }
    };
    let volumes = entries.into_iter().map(external).collect();
    Ok(ControllerReply::Volumes { volumes, next_token })
}

pub(crate) fn read_snapshot(reply: Bytes) -> Reply {
    let made = snapshot(decode(CREATE_SNAPSHOT, reply)?);
    if made.id.is_empty() {
        return Err(CREATE_SNAPSHOT.broken("its reply has no ID of the snapshot"));
    }
    Ok(ControllerReply::Snapshots { snapshots: vec![made], next_token: String::new() })
}

pub(crate) fn read_snapshots(reply: Bytes) -> Reply {
    count_entries(LIST_SNAPSHOTS, &reply)?;
    let csi::SnapshotList { entries, next_token } = decode(LIST_SNAPSHOTS, reply)?;
    let snapshots = entries.into_iter().map(snapshot).collect();
    Ok(ControllerReply::Snapshots { snapshots, next_token })
}

/// Refuses a flood of entries before any is built.
fn count_entries(method: Method, page: &Bytes) -> Result<(), CsiError> {
    if decode::<csi::Entries>(method, page.clone())?.entries.len() <= MAX_ENTRIES {
        return Ok(());
    }
    Err(method.broken(format_args!("its reply has more than {MAX_ENTRIES} entries; ask for pages")))
}

fn provisioned(volume: csi::Volume) -> Provisioned {
    Provisioned {
        external_id: volume.volume_id,
        context: volume.volume_context,
        capacity: csi::unsigned(volume.capacity_bytes),
        topologies: volume.accessible_topology.into_iter().map(|place| place.segments).collect(),
    }
}

fn snapshot(entry: csi::SnapshotEntry) -> ExternalSnapshot {
    let snapshot = entry.snapshot.unwrap_or_default();
    let csi::Time { seconds, nanos } = snapshot.creation_time.unwrap_or_default();
    let nanos = seconds.saturating_mul(1_000_000_000).saturating_add(nanos.into());
    ExternalSnapshot {
        id: snapshot.snapshot_id,
        source: snapshot.source_volume_id,
        size: csi::unsigned(snapshot.size_bytes),
        create_time: Timestamp::default() + std::time::Duration::from_nanos(csi::unsigned(nanos)),
        is_ready: snapshot.ready_to_use,
    }
}
