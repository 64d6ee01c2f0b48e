//! Serves the event stream from the store's history of changes.
//!
//! A reader is only an index into that history, so a stalled one costs nothing. One that asks for changes
//! which are gone, or falls that far behind, is told so.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use serde_json::{Value, json};
use smol_str::SmolStr;
use waggon_model::acl::{AccessRecord, Holder};
use waggon_model::job::Job;
use waggon_model::{Namespace, Node};
use waggon_protocol::events::{Event, Events, Topic, WatchEvents};
use waggon_protocol::views::{JobFacts, JobView, NodeView};
use waggon_protocol::{
    Access, Allowed, Answer, Caller, Capability, Error, ErrorKind, Grants, Guard, Need, Options,
    Payload, PoolAccess, Router,
};
use waggon_state::{Change, Delta, State};

use crate::Server;
use crate::handlers::views::{alloc_view, eval_view};
use crate::handlers::volumes::{csi_view, host_view, plugin_stub};
use crate::server::lanes::{caller_of, is_remote, ready_to_send};
use crate::store::{HistoryEntry, SMALL_BYTES, Subject};

pub(crate) fn route(router: &mut Router<Server>) {
    router.on_answer(|server: Arc<Server>, request: Allowed<WatchEvents>| async move {
        if server.config.event_buffer_size.is_none() {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "the event stream is off: see enable_event_broker",
            ));
        }
        let Allowed { request, options, caller, grants, .. } = request;
        check_topics(&request, &grants)?;
        let (reader, next) =
            (Arc::new(Reader { request, options, caller }), server.state().index() + 1);
        let from = reader.request.from.unwrap_or(next);
        server.store.history.first_from(from)?;
        let stream = futures::stream::try_unfold(from, move |from| {
            let (server, reader) = (server.clone(), reader.clone());
            async move { next_events(&server, &reader, from).await.map(Some) }
        });
        Ok(Answer { output: Some(stream.boxed()), ..Answer::new(()) })
    });
}

struct Reader {
    request: WatchEvents,
    options: Options,
    caller: Caller,
}

/// Each topic that is named must be open to the caller. `*` stands for those that are.
fn check_topics(request: &WatchEvents, grants: &Grants) -> Result<(), Error> {
    let is_open = |topic| match topic {
        Topic::Node => Need::Nodes(Access::Read).is_met_by(grants, None),
        Topic::NodePool => grants.is_management || !grants.rules.pools.is_empty(),
        Topic::CsiPlugin => Need::ReadPlugins.is_met_by(grants, None),
        _ if is_about_access(topic) => grants.is_management,
        _ => Need::Listing(&request.scope, capability_for(topic)).is_met_by(grants, None),
    };
    let any = || {
        use Topic::*;
        [Job, Node, NodePool, CsiVolume, CsiPlugin, HostVolume].into_iter().any(is_open)
    };
    match request.wanted.iter().all(|(topic, _)| topic.map_or_else(any, is_open)) {
        true => Ok(()),
        false => Err(Error::denied()),
    }
}

/// Gives what a caller needs in a namespace to see its events of this topic.
fn capability_for(topic: Topic) -> Capability {
    match topic {
        Topic::CsiVolume => Capability::CsiReadVolume,
        Topic::HostVolume => Capability::HostVolumeRead,
        _ => Capability::ReadJob,
    }
}

/// Gives the member of an event's payload that holds the object.
fn member_of(topic: Topic) -> &'static str {
    match topic {
        Topic::CsiVolume | Topic::HostVolume => "Volume",
        Topic::CsiPlugin => "Plugin",
        _ => topic.as_str(),
    }
}

fn is_about_access(topic: Topic) -> bool {
    use Topic::*;
    matches!(topic, AclToken | AclPolicy | AclRole | AclAuthMethod | AclBindingRule)
}

fn may_see(grants: &Grants, topic: Topic, namespace: Option<&Namespace>, key: &str) -> bool {
    match (namespace, topic) {
        (Some(namespace), _) => grants.allows(namespace, capability_for(topic)),
        (None, Topic::CsiPlugin) => Need::ReadPlugins.is_met_by(grants, None),
        (None, Topic::Node) => Need::Nodes(Access::Read).is_met_by(grants, None),
        (None, Topic::NodePool) => grants.allows_pool(key, PoolAccess::Read),
        (None, _) => grants.is_management,
    }
}

/// Gives the next [`Events`], and the index to go on from. The token is checked again at every
/// commit, and when it expires.
async fn next_events(
    server: &Server,
    reader: &Arc<Reader>,
    mut from: u64,
) -> Result<(Payload, u64), Error> {
    const A_WHILE: Duration = Duration::from_secs(3600);
    let Reader { request, options, caller } = &**reader;
    loop {
        let entry = server.store.history.first_from(from)?;
        // The history has a commit a moment before the state shows it.
        if let Some(entry) = &entry {
            server.store.wait_past(&Subject::Everything, entry.commit.index - 1, A_WHILE).await;
        }
        let grants = server.check(Need::Filtered, options, caller).await?;
        check_topics(request, &grants)?;
        let Some(entry) = entry else {
            let wait = match grants.holder {
                Holder::Token { expires: Some(end), .. } => end.since(server.platform().now()),
                _ => A_WHILE,
            };
            server.store.wait_past(&Subject::Everything, from.max(2) - 1, wait).await;
            continue;
        };
        let (state, index, is_small) =
            (server.state(), entry.commit.index, entry.weight <= SMALL_BYTES);
        let (reader, is_remote) = (reader.clone(), is_remote(caller));
        let build = move || {
            let events = events_of(&state, &entry, &reader.request, &grants);
            (!events.is_empty()).then(|| Payload::new(Events { index, events }))
        };
        let events = match is_small {
            true => build(),
            false => {
                let building =
                    async move { build().map(|all| ready_to_send(all, is_remote)).transpose() };
                server
                    .lanes
                    .slices
                    .run(caller_of(options), building)
                    .await
                    .map_err(Error::internal)??
            }
        };
        from = index + 1;
        if let Some(events) = events {
            return Ok((events, from));
        }
    }
}

fn events_of(
    state: &State,
    entry: &HistoryEntry,
    request: &WatchEvents,
    grants: &Grants,
) -> Vec<Event> {
    let (index, mut jobs) = (entry.commit.index, entry.jobs.iter());
    let event = |(topic, kind, namespace, keys): Description<'_>, payload: &dyn Fn() -> Value| {
        let fits = |(wanted, key): &(Option<Topic>, Option<String>)| {
            wanted.is_none_or(|wanted| wanted == topic)
                && key.as_ref().is_none_or(|key| keys.contains(key))
        };
        let is_wanted = request.wanted.iter().any(fits)
                && namespace.is_none_or(|namespace| request.scope.covers(namespace))
                && may_see(grants, topic, namespace, &keys[0])
                // Older events are those of an earlier namespace with this name.
                && (grants.is_management
                    || namespace.is_none_or(|name| state.namespace_start(name) <= index));
        is_wanted.then(|| Event {
            topic,
            kind: kind.to_owned(),
            key: keys[0].clone(),
            namespace: namespace.map(Namespace::to_string).unwrap_or_default(),
            filter_keys: keys[1..].to_vec(),
            index,
            payload: json!({member_of(topic): payload()}),
        })
    };
    let mut events = Vec::new();
    for change in entry.commit.changes.iter() {
        let job = matches!(change, Change::Job(_))
            .then(|| jobs.next())
            .flatten()
            .and_then(Option::as_ref);
        let own = describe(change);
        events.extend(own.and_then(|own| event(own, &|| payload(state, grants, change, job))));
        for id in changed_plugins(change) {
            let description = (Topic::CsiPlugin, "CSIPluginUpdated", None, vec![id.to_string()]);
            events.extend(event(description, &|| json!(plugin_stub(state, id))));
        }
    }
    events
}

/// A plugin has no row of its own. It changes when one of its nodes reports so, or changes status.
fn changed_plugins(change: &Change) -> BTreeSet<&SmolStr> {
    let Change::Node(delta) = change else { return BTreeSet::new() };
    let sides = [delta.before(), delta.after()];
    let storages = sides.into_iter().flatten().map(|node| &node.info.storage);
    let ids = storages.flat_map(|storage| storage.nodes.keys().chain(storage.controllers.keys()));
    let has_changed = |id: &&SmolStr| {
        let [before, after] = sides.map(|side| {
            let (node, storage) = side.map(|node| (node, &node.info.storage))?;
            Some((node.status, storage.nodes.get(*id), storage.controllers.get(*id)))
        });
        before != after
    };
    ids.filter(has_changed).collect()
}

/// An event's topic, type, namespace and keys, the first of which is its own.
type Description<'a> = (Topic, &'static str, Option<&'a Namespace>, Vec<String>);

/// Describes a change, or returns `None` if it is no event.
fn describe(change: &Change) -> Option<Description<'_>> {
    Some(match change {
        Change::Job(delta) => {
            let (record, before) = (delta.row(), delta.before().map(|record| record.current.index));
            let kind = match delta.after() {
                Some(_) if before == Some(record.current.index) => return None,
                Some(_) if !record.current.stop => "JobRegistered",
                _ => "JobDeregistered",
            };
            (Topic::Job, kind, Some(&record.key.namespace), vec![record.key.id.to_string()])
        }
        Change::Alloc(delta) => {
            let alloc = delta.after()?;
            let kind = match delta.before() {
                None => "PlanResult",
                Some(old) if old.stop != alloc.stop => "AllocationUpdateDesiredStatus",
                Some(_) => "AllocationUpdated",
            };
            let keys = [alloc.id.to_string(), alloc.job.id.to_string()].into_iter();
            (
                Topic::Allocation,
                kind,
                Some(&alloc.job.namespace),
                keys.chain(alloc.deployment.map(|id| id.to_string())).collect(),
            )
        }
        Change::Eval(delta) => {
            let eval = delta.after()?;
            let keys = [eval.id.to_string(), eval.job.id.to_string()].into_iter();
            (
                Topic::Evaluation,
                "EvaluationUpdated",
                Some(&eval.job.namespace),
                keys.chain(eval.deployment.map(|id| id.to_string())).collect(),
            )
        }
        Change::Deployment(delta) => {
            let new = delta.after()?;
            let kind = match delta.before() {
                Some(old) if old.awaits_promotion() && !new.awaits_promotion() => {
                    "DeploymentPromotion"
                }
                Some(old) if old.status == new.status => "DeploymentAllocHealth",
                _ => "DeploymentStatusUpdate",
            };
            (
                Topic::Deployment,
                kind,
                Some(&new.job.namespace),
                vec![new.id.to_string(), new.job.id.to_string()],
            )
        }
        Change::Service(delta) => {
            let kind = delta.after().map_or("ServiceDeregistration", |_| "ServiceRegistration");
            let instance = delta.row();
            let keys = [
                instance.service.id.as_str(),
                instance.job.id.as_str(),
                instance.service.name.as_str(),
            ];
            (Topic::Service, kind, Some(&instance.job.namespace), keys.map(String::from).into())
        }
        Change::Node(delta) => {
            (Topic::Node, node_event(delta), None, vec![delta.row().info.id.to_string()])
        }
        Change::Pool(delta) => {
            let kind = delta.after().map_or("NodePoolDeleted", |_| "NodePoolUpserted");
            (Topic::NodePool, kind, None, vec![delta.row().name.to_string()])
        }
        Change::Variable(_) | Change::RootKey(_) | Change::Intention(_) => return None,
        Change::Access(delta) => {
            let (topic, upserted, deleted) = match **delta.row() {
                AccessRecord::Token(_) => (Topic::AclToken, "ACLTokenUpserted", "ACLTokenDeleted"),
                AccessRecord::Policy(_) => {
                    (Topic::AclPolicy, "ACLPolicyUpserted", "ACLPolicyDeleted")
                }
                AccessRecord::Role(_) => (Topic::AclRole, "ACLRoleUpserted", "ACLRoleDeleted"),
                AccessRecord::AuthMethod(_) => {
                    (Topic::AclAuthMethod, "ACLAuthMethodUpserted", "ACLAuthMethodDeleted")
                }
                AccessRecord::BindingRule(_) => {
                    (Topic::AclBindingRule, "ACLBindingRuleUpserted", "ACLBindingRuleDeleted")
                }
                AccessRecord::Quota(_) | AccessRecord::Namespace(_) => return None,
            };
            (
                topic,
                delta.after().map_or(deleted, |_| upserted),
                None,
                vec![delta.row().key().1.into()],
            )
        }
        Change::CsiVolume(delta) => {
            let kind = delta.after().map_or("CSIVolumeDeregistered", |_| "CSIVolumeRegistered");
            let spec = &delta.row().spec;
            let keys = [&spec.key.id, &spec.name, &spec.plugin].map(SmolStr::to_string);
            (Topic::CsiVolume, kind, Some(&spec.key.namespace), keys.into())
        }
        Change::Attachment(delta) => {
            let (volume, plugin) = (&delta.row().volume, &delta.row().plugin);
            let keys = [&volume.id, plugin].map(SmolStr::to_string);
            (Topic::CsiVolume, "CSIVolumeClaim", Some(&volume.namespace), keys.into())
        }
        Change::HostVolume(delta) => {
            let kind = delta.after().map_or("HostVolumeDeleted", |_| "HostVolumeRegistered");
            let (key, spec) = (&delta.row().key, &delta.row().spec);
            let keys = [&key.id, &spec.name, &spec.plugin].map(SmolStr::to_string);
            (Topic::HostVolume, kind, Some(&key.namespace), keys.into())
        }
        Change::StickyClaim(_) | Change::VolumeUser(_) | Change::Claims(_) => return None,
        Change::Summary(_) | Change::Settings => return None,
        Change::JoinToken(_) | Change::Enrolment(_) => return None,
        Change::Server(_) | Change::AgentService(_) => return None,
    })
}

fn node_event(delta: &Delta<Node>) -> &'static str {
    match delta {
        Delta::Removed(_) => "NodeDeregistration",
        Delta::Changed { old, new } if old.drain != new.drain => "NodeDrain",
        Delta::Changed { old, new } if old.eligibility != new.eligibility => "NodeEligibility",
        Delta::Changed { old, new } if old.status != new.status => "NodeStreamEvent",
        Delta::Changed { old, new } if old.is_silent != new.is_silent => "NodeStreamEvent",
        Delta::Changed { .. } | Delta::Added(_) => "NodeRegistration",
    }
}

fn payload(state: &State, grants: &Grants, change: &Change, job: Option<&Arc<Job>>) -> Value {
    match change {
        Change::Job(delta) => {
            let facts = JobFacts::of(delta.row(), &delta.row().current);
            json!(job.map(|body| JobView { body: body.clone(), facts }))
        }
        Change::Alloc(delta) => {
            json!(waggon_protocol::views::AllocView { job: None, ..alloc_view(state, delta.row()) })
        }
        Change::Eval(delta) => json!(eval_view(state, delta.row())),
        Change::Deployment(delta) => json!(delta.row()),
        Change::Service(delta) => json!(waggon_protocol::services::InstanceView::of(delta.row())),
        Change::Node(delta) => json!(NodeView::of(delta.row())),
        Change::Pool(delta) => json!(delta.row()),
        Change::CsiVolume(delta) => json!(csi_view(state, grants, delta.row())),
        Change::Attachment(delta) => {
            json!(state.csi_volume(&delta.row().volume).map(|it| csi_view(state, grants, it)))
        }
        Change::HostVolume(delta) => json!(host_view(state, grants, delta.row())),
        Change::Access(delta) => match &**delta.row() {
            AccessRecord::Token(token) => json!(token.without_secret()),
            AccessRecord::Policy(policy) => json!(policy.written),
            AccessRecord::Role(role) => json!(role),
            AccessRecord::AuthMethod(method) => json!(method.clone().redacted()),
            AccessRecord::BindingRule(rule) => json!(rule),
            AccessRecord::Quota(_) | AccessRecord::Namespace(_) => Value::Null,
        },
        Change::Variable(_)
        | Change::RootKey(_)
        | Change::Intention(_)
        | Change::JoinToken(_)
        | Change::Enrolment(_)
        | Change::StickyClaim(_)
        | Change::VolumeUser(_)
        | Change::Claims(_)
        | Change::Summary(_)
        | Change::Settings
        | Change::Server(_)
        | Change::AgentService(_) => Value::Null,
    }
}
