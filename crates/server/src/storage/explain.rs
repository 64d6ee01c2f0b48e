//! Puts into words where a volume is, who holds it, and what it waits for.

use waggon_model::job::VolumeType;
use waggon_model::storage::{
    Attachment, AttachmentPhase, Operation, StepErrors, VolumeKey, VolumeStep, VolumeUser,
};
use waggon_model::{Alloc, NodeId, NodeStatus};
use waggon_protocol::explain::Fact;
use waggon_state::{Obstacle, State};

/// Of a volume with more attachments or users, only this many of each are described.
const MOST_LISTED: usize = 200;

fn fact(subject: impl ToString, value: impl ToString, origin: impl ToString) -> Fact {
    Fact { subject: subject.to_string(), value: value.to_string(), origin: origin.to_string() }
}

fn node_name(state: &State, id: NodeId) -> String {
    let name = state.node(id).map_or("no longer known", |node| &node.info.name);
    format!("node {} ({name})", id.short())
}

/// Gives the command that takes a volume from a node, in a form that a shell leaves whole.
fn detach_command(attachment: &Attachment, flag: &str) -> String {
    let quoted = |text: &str| match text.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c)) {
        true => text.to_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    };
    let VolumeKey { namespace, id } = &attachment.volume;
    let scope = Some(namespace).filter(|namespace| **namespace != <_>::default());
    let scope = scope.map(|it| format!(" -namespace {}", quoted(it.as_str()))).unwrap_or_default();
    format!("`waggon volume detach{flag}{scope} {} {}`", quoted(id), attachment.node)
}

/// Says why an attachment makes no progress, and how to override that, if it is held up.
fn holdup(state: &State, attachment: &Attachment) -> Option<String> {
    let place = node_name(state, attachment.node);
    let failure = |step| {
        Some(format!("cannot {step} it on {place}: {}", attachment.errors.get(&step)?.message))
    };
    let forced = |failure| {
        format!(
            "{failure}. If it has surely left that node, run {}",
            detach_command(attachment, " -force")
        )
    };
    let is_up = state.node(attachment.node).is_some_and(|node| node.status == NodeStatus::Ready);
    match attachment.phase {
        AttachmentPhase::Waiting => None,
        AttachmentPhase::Attaching => failure(VolumeStep::Attach),
        AttachmentPhase::Detaching => failure(VolumeStep::Detach).map(forced),
        AttachmentPhase::Attached { .. } if is_up => failure(VolumeStep::Unmount).map(forced),
        AttachmentPhase::Attached { .. } if state.check_unused_on(attachment).is_err() => Some(
            format!("{place} is disconnected, and an allocation there is expected to carry on"),
        ),
        AttachmentPhase::Attached { .. } => Some(format!(
            "{place} is down and may still be using it, and its plugin cannot detach it. It moves \
             when that node returns. If the node is surely off, run {}",
            detach_command(attachment, "")
        )),
    }
}

/// Says what a user that may not mount yet waits for. A step that is under way is no reason.
pub(crate) fn reason_to_wait(state: &State, user: &VolumeUser) -> Option<String> {
    let own = || holdup(state, state.attachment(&user.volume, user.node)?);
    Some(match state.obstacle_of(user) {
        None => own()?,
        Some(Obstacle::Attachment(other)) => holdup(state, other)?,
        Some(Obstacle::Mount(other)) if other.has_ended => {
            holdup(state, state.attachment(&other.volume, other.node)?)?
        }
        Some(Obstacle::Mount(other)) => {
            let place = node_name(state, other.node);
            format!("allocation {} still uses it on {place}", other.alloc.short())
        }
        Some(Obstacle::Predecessor(other)) => {
            format!("allocation {} has yet to end", other.id.short())
        }
    })
}

/// Says why a user that may mount must still wait, if the state has been restored.
pub(crate) fn doubt_after_restore(state: &State, user: &VolumeUser) -> Option<String> {
    let plugin = &state.attachment(&user.volume, user.node)?.plugin;
    if let Some(node) = state.node_unheard_since_restore(plugin) {
        let place = node_name(state, node.info.id);
        return Some(format!(
            "the servers were restored, and {place} has yet to tell of its mounts"
        ));
    }
    let place = node_name(state, state.forgotten_rival_of(user)?.node);
    Some(format!("it has yet to be unmounted on {place}"))
}

fn waiting(state: &State, user: &VolumeUser) -> String {
    reason_to_wait(state, user)
        .map_or("it is on its way to the node".into(), |why| format!("waiting: {why}"))
}

/// Describes each volume that an allocation holds.
pub(crate) fn facts_of_alloc(state: &State, alloc: &Alloc, prefix: &str) -> Vec<Fact> {
    let describe = |claim: &waggon_model::storage::Claim| {
        let key = claim.key(&alloc.job);
        let user = state.volume_user(&key, alloc.node, alloc.id);
        let mount_error = || {
            let error = state.attachment(&key, alloc.node)?.errors.get(&VolumeStep::Mount)?;
            Some(format!("its node cannot mount it: {}", error.message))
        };
        let trouble = user.and_then(|user| match user.may_mount {
            true => doubt_after_restore(state, user).or_else(mount_error),
            false => Some(waiting(state, user)),
        });
        let usual = || format!("a {} volume, as {}", claim.kind(), claim.usage.capability);
        fact(
            format!("{prefix}volume {}", claim.label),
            &claim.volume,
            trouble.unwrap_or_else(usual),
        )
    };
    alloc.held.volumes.iter().map(describe).collect()
}

fn errors(errors: &StepErrors, prefix: &str) -> impl Iterator<Item = Fact> {
    errors.iter().map(move |(step, error)| {
        fact(
            format!("{prefix}last error of {step}"),
            &error.message,
            format!("since {}", error.time),
        )
    })
}

fn operation(operation: Option<Operation>) -> Option<Fact> {
    operation
        .map(|it| fact("under way", VolumeStep::from(it), "it is tried until its plugin answers"))
}

fn holders(state: &State, kind: VolumeType, key: &VolumeKey) -> Vec<Fact> {
    let count = state.claimants(kind, key).count();
    let all = fact(
        "holders",
        count,
        format!("allocations that have not ended; up to {MOST_LISTED} follow"),
    );
    let each = state.claimants(kind, key).take(MOST_LISTED).map(|(alloc, usage)| {
        let user = state.volume_user(key, alloc.node, alloc.id).filter(|user| !user.may_mount);
        let verb = if usage.read_only { "reads" } else { "writes" };
        let usual =
            || format!("it {verb} on {}, as {}", node_name(state, alloc.node), usage.capability);
        let origin = user.map_or_else(usual, |user| waiting(state, user));
        fact("held by", format!("{} {}", alloc.id.short(), alloc.name()), origin)
    });
    std::iter::once(all).chain(each).collect()
}

fn facts_of_attachment(state: &State, attachment: &Attachment) -> Vec<Fact> {
    let place = node_name(state, attachment.node);
    let usual = || {
        format!(
            "as {}; its plugin calls the node {:?}",
            attachment.capability, attachment.external_node
        )
    };
    let mut facts = vec![fact(
        &place,
        attachment.phase.name(),
        holdup(state, attachment).unwrap_or_else(usual),
    )];
    let ended = state.users_of(attachment).filter(|user| user.has_ended).take(MOST_LISTED);
    facts.extend(ended.map(|user| {
        let value = format!("{} {}", user.alloc.short(), user.name);
        fact(
            format!("{place}: not unmounted by"),
            value,
            "it has ended, and its node has yet to confirm",
        )
    }));
    facts.extend(errors(&attachment.errors, &format!("{place}: ")));
    facts
}

/// Describes a volume of either kind, if there is one with this key.
pub(crate) fn facts_of_volume(
    state: &State,
    kind: VolumeType,
    key: &VolumeKey,
) -> Option<Vec<Fact>> {
    let mut facts = Vec::new();
    if kind == VolumeType::Csi {
        let volume = state.csi_volume(key)?;
        let plugin = &volume.spec.plugin;
        let ready = || state.plugin_nodes(plugin).filter(|node| node.status == NodeStatus::Ready);
        let nodes =
            ready().filter_map(|it| it.info.storage.nodes.get(plugin)).filter(|it| it.healthy);
        let controllers = ready().filter_map(|it| it.info.storage.controllers.get(plugin));
        let controllers = controllers.filter(|it| it.healthy).count();
        let health =
            format!("healthy nodes: {}; healthy controllers: {controllers}", nodes.count());
        facts.push(fact("plugin", plugin, health));
        facts.push(fact(
            "external ID",
            &volume.provisioned.external_id,
            "what its plugin calls it",
        ));
        facts.extend(operation(volume.operation).into_iter().chain(errors(&volume.errors, "")));
        let attachments = state.attachments_of(key).take(MOST_LISTED);
        facts.extend(attachments.flat_map(|attachment| facts_of_attachment(state, attachment)));
    } else {
        let volume = state.host_volume(key)?;
        let maker = match &*volume.spec.plugin {
            "" => "it was registered".to_owned(),
            plugin => format!("the plugin {plugin} made it"),
        };
        let trouble = state.host_volume_trouble(volume);
        facts.push(fact("name", &volume.spec.name, "jobs ask for it by this `source`"));
        facts.push(fact(node_name(state, volume.node), &volume.path, trouble.unwrap_or(maker)));
        facts.extend(operation(volume.operation).into_iter().chain(errors(&volume.errors, "")));
        facts.extend(state.sticky_claims_on(key).take(MOST_LISTED).map(|place| {
            let name = format!("{}.{}[{}]", place.job.id, place.group, place.index);
            fact(
                "sticky for",
                name,
                "each replacement gets this volume; `volume claim delete` ends that",
            )
        }));
    }
    facts.extend(holders(state, kind, key));
    Some(facts)
}
