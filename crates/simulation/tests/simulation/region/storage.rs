//! A storage array that every node's controller reaches. It is slow, refuses calls and loses answers.
//!
//! It would attach one volume to two nodes if it were told to, and fails the run instead.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use smol_str::SmolStr;
use waggon_model::storage::{NodeService, NodeStorage, PluginInstance, Provisioned};
use waggon_model::{AllocId, TaskName};
use waggon_protocol::Error;
use waggon_protocol::storage_link::{ControllerCall, ControllerReply};
use waggon_state::State;

pub(crate) const PLUGIN: &str = "array";

pub(crate) struct Array(Mutex<Shelves>);

struct Shelves {
    volumes: BTreeSet<String>,
    /// The name of the node that each volume is attached to.
    attached: BTreeMap<String, SmolStr>,
    moves: usize,
    rng: SmallRng,
    is_reliable: bool,
}

fn instance<Service>(service: Service) -> BTreeMap<SmolStr, PluginInstance<Service>> {
    let instance = PluginInstance {
        alloc: AllocId::MIN,
        task: TaskName::new("plugin"),
        healthy: true,
        health_description: SmolStr::default(),
        provider: SmolStr::default(),
        version: SmolStr::default(),
        needs_controller: true,
        has_topology: false,
        service,
    };
    [(PLUGIN.into(), instance)].into()
}

/// What a node with the array's plugin reports.
pub(crate) fn plugin_on(node: &SmolStr) -> NodeStorage {
    let nodes = instance(NodeService { external_id: node.clone(), ..NodeService::default() });
    NodeStorage { nodes, controllers: instance(Default::default()), ..NodeStorage::default() }
}

impl Array {
    pub(crate) fn new(seed: u64) -> Self {
        let (volumes, attached) = Default::default();
        let rng = SmallRng::seed_from_u64(seed);
        Self(Mutex::new(Shelves { volumes, attached, moves: 0, rng, is_reliable: false }))
    }

    pub(crate) fn stop_failing(&self) {
        self.0.lock().is_reliable = true;
    }

    pub(crate) fn is_attached(&self, volume: &str, node: &str) -> bool {
        self.0.lock().attached.get(volume).is_some_and(|own| own == node)
    }

    /// Counts the attachments that were made.
    pub(crate) fn moves(&self) -> usize {
        self.0.lock().moves
    }

    pub(crate) async fn answer(&self, call: ControllerCall) -> Result<ControllerReply, Error> {
        let (outcome, pause) = {
            let mut shelves = self.0.lock();
            let fate = if shelves.is_reliable { u8::MAX } else { shelves.rng.random_range(0..6) };
            let outcome = match fate {
                0 => Err(Error::invalid("the array is busy")),
                1 => shelves.carry_out(call).and(Err(Error::interrupted("the plugin crashed"))),
                _ => shelves.carry_out(call),
            };
            (outcome, Duration::from_millis(shelves.rng.random_range(0..300)))
        };
        tokio::time::sleep(pause).await;
        outcome
    }

    /// Names a volume or an attachment that only the servers know of, or only the array.
    pub(crate) fn out_of_step(&self, state: &State) -> Option<String> {
        let shelves = self.0.lock();
        if let Some(busy) = state.csi_volumes(None).find(|volume| volume.operation.is_some()) {
            return Some(format!("{busy:?} is unfinished"));
        }
        let known = state.csi_volumes(None).map(|volume| volume.provisioned.external_id.clone());
        let known = BTreeSet::from_iter(known);
        let attached = state.csi_volumes(None).flat_map(|volume| {
            let nodes = state.attachments_of(&volume.spec.key).map(|it| it.external_node.clone());
            nodes.map(|node| (volume.provisioned.external_id.clone(), node))
        });
        let (ours, theirs) = (Vec::from_iter(attached), Vec::from_iter(shelves.attached.clone()));
        let is_moving = state.attachments_in_motion().next().is_some();
        (is_moving || (&known, &ours) != (&shelves.volumes, &theirs)).then(|| {
            format!(
                "the servers have {known:?} {ours:?}, and the array {:?} {theirs:?}",
                shelves.volumes
            )
        })
    }
}

impl Shelves {
    fn carry_out(&mut self, call: ControllerCall) -> Result<ControllerReply, Error> {
        match call {
            ControllerCall::Create { spec, secrets } => {
                assert_eq!(secrets.secrets["key"], "sesame");
                let external_id = spec.name.to_string();
                self.volumes.insert(external_id.clone());
                return Ok(ControllerReply::Created(Provisioned { external_id, ..<_>::default() }));
            }
            ControllerCall::Delete { external_id, .. } => {
                assert!(
                    !self.attached.contains_key(&external_id),
                    "{external_id} is deleted in use"
                );
                self.volumes.remove(&external_id);
            }
            ControllerCall::Attach { volume, external_node, .. } => {
                let id = volume.provisioned.external_id;
                assert!(self.volumes.contains(&id), "{id} is attached, and does not exist");
                let last = self.attached.insert(id.clone(), external_node.clone());
                self.moves += usize::from(last.is_none());
                assert!(last.is_none_or(|last| last == external_node), "{id} is on two nodes");
                return Ok(ControllerReply::Attached { context: BTreeMap::new() });
            }
            ControllerCall::Detach { external_id, external_node, .. } => {
                self.attached.retain(|id, node| (id, &*node) != (&external_id, &external_node));
            }
            other => return Err(Error::invalid(format!("the array cannot {other:?}"))),
        }
        Ok(ControllerReply::Done)
    }
}
