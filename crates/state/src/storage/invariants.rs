//! What must hold for volumes after every command, by the slow and obvious method.

use waggon_model::job::VolumeType;
use waggon_model::storage::{AttachmentPhase, VolumeKey};

use crate::State;

pub(crate) fn assert_sound(state: &State) {
    for alloc in state.allocs.values().filter(|alloc| alloc.is_holding()) {
        for claim in &alloc.held.volumes {
            let (key, name) = (claim.key(&alloc.job), alloc.name());
            let is_there = match claim.kind() {
                VolumeType::Host => state.host_volume(&key).is_some_and(|it| it.is_usable()),
                VolumeType::Csi => {
                    state.csi_volume(&key).is_some_and(|volume| volume.is_usable())
                        && state.volume_user(&key, alloc.node, alloc.id).is_some()
                }
            };
            assert!(is_there, "{name} holds {key}, which is gone or does not know of it");
        }
    }
    for user in state.volume_users.values() {
        let is_holding = state.alloc(user.alloc).is_some_and(|alloc| alloc.is_holding());
        assert_eq!(user.has_ended, !is_holding, "{user:?}");
        let attachment = state.attachment(&user.volume, user.node).expect("a user's attachment");
        match attachment.phase {
            AttachmentPhase::Attached { .. } => {}
            AttachmentPhase::Detaching => assert!(user.may_mount == user.has_ended, "{user:?}"),
            _ => assert!(!user.may_mount && !user.has_ended, "{user:?} of {attachment:?}"),
        }
        let is_due = attachment.phase == AttachmentPhase::Waiting;
        assert!(!is_due || state.obstacle_of(user).is_some(), "{user:?} waits for nothing");
    }
    for attachment in state.attachments.values() {
        assert!(state.csi_volume(&attachment.volume).is_some(), "{attachment:?} has no volume");
        let has_users = state.users_of(attachment).next().is_some();
        assert!(
            has_users || attachment.phase == AttachmentPhase::Detaching,
            "{attachment:?} sticks"
        );
    }
    state.csi_volumes.keys().for_each(|key| assert_exclusive(state, key));
    for claim in state.sticky_claims.values() {
        let key = VolumeKey::new(claim.key.job.namespace.clone(), claim.volume.clone());
        assert!(state.host_volume(&key).is_some(), "{claim:?} has no volume");
    }
}

fn assert_exclusive(state: &State, key: &VolumeKey) {
    let begun = state.attachments_of(key).filter(|it| it.phase != AttachmentPhase::Waiting);
    let begun = Vec::from_iter(begun);
    let is_alone = begun.iter().any(|attachment| attachment.capability.is_single_node());
    assert!(!is_alone || begun.len() == 1, "{key} is on several nodes: {begun:#?}");
    let users = begun.iter().flat_map(|attachment| state.users_of(attachment));
    let mounted = Vec::from_iter(users.filter(|user| user.may_mount));
    for (position, a) in mounted.iter().enumerate() {
        for b in &mounted[..position] {
            let conflicts = |x: &waggon_model::storage::VolumeUse, y| {
                x.conflicts_with(y, VolumeType::Csi, a.node == b.node)
            };
            let is_either_way = conflicts(&a.usage, b.usage) && conflicts(&b.usage, a.usage);
            assert!(!is_either_way, "{a:?} and {b:?} may both mount");
        }
    }
}
