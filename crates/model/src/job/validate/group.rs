//! Rules for a group, its ports and its volumes.

use super::*;
use crate::DiskMb;

const LEAST_DISK: DiskMb = DiskMb(10);

pub(super) fn group(at: &mut At, group: &Group, kind: JobType) {
    at.require(Group::NAME, group.name.as_str());
    at.refuse_key(
        Group::NAME,
        group.name.as_str().contains('\0'),
        "must not hold a null character",
    );
    at.refuse_key(
        Group::COUNT,
        kind.is_system() && group.count > 1,
        "must be 0 or 1: the job runs once on each node",
    );
    let is_small = group.ephemeral_disk.size < LEAST_DISK;
    at.key(Group::EPHEMERAL_DISK).refuse_key(
        EphemeralDisk::SIZE,
        is_small,
        format_args!("must be at least {LEAST_DISK}"),
    );
    let has_limit = group.max_run_duration.is_some();
    at.refuse_key(
        Group::MAX_RUN_DURATION,
        has_limit && !kind.is_batch(),
        "is only for batch and sysbatch jobs",
    );
    at.each(Group::CONSTRAINTS, &group.constraints, placement::constraint);
    placement::preferences(
        at,
        kind,
        (Group::AFFINITIES, &group.affinities),
        (Group::SPREADS, &group.spreads),
    );
    policies::restart(&mut at.key(Group::RESTART), &group.restart);
    at.some(Group::RESCHEDULE, &group.reschedule, policies::reschedule);
    at.some(Group::UPDATE, &group.update, |at, update| policies::update(at, update, kind));
    at.some(Group::MIGRATE, &group.migrate, |at, migrate| policies::migrate(at, migrate, kind));
    policies::disconnection(at, group, kind);
    at.some(Group::SCALING, &group.scaling, |at, block| scaling(at, block, group.count));
    at.each(Group::SECRETS, &group.secrets, task::secret);
    for (name, block) in &group.volumes {
        volume(&mut at.entry(Group::VOLUMES, name), block, group, kind);
    }
    ports(at, group);
    service::all(at, group);

    let has_gateway = group
        .services
        .iter()
        .flat_map(|service| &service.connect)
        .any(|connect| connect.gateway.is_some());
    at.refuse(group.tasks.is_empty() && !has_gateway, "a group needs at least one task");
    let (mut names, mut has_leader) = (BTreeSet::new(), false);
    at.each(Group::TASKS, &group.tasks, |at, task| {
        at.refuse(!names.insert(task.name.clone()), "another task in the group has this name");
        at.refuse_key(Task::LEADER, task.leader && has_leader, "only one task in a group can lead");
        has_leader |= task.leader;
        task::task(at, task, group, kind);
    });
}

fn scaling(at: &mut At, scaling: &Scaling, count: u32) {
    let Scaling { min, max, .. } = *scaling;
    at.refuse(
        !(min..=max).contains(&count),
        format_args!("the count, {count}, is not from min, {min}, to max, {max}"),
    );
}

fn volume(at: &mut At, volume: &Volume, group: &Group, kind: JobType) {
    at.require(Volume::SOURCE, &volume.source);
    let has_canaries = group.update.as_ref().is_some_and(|update| update.canary > 0);
    let is_unusable = volume.per_alloc && (has_canaries || kind.is_system());
    at.refuse_key(
        Volume::PER_ALLOC,
        is_unusable,
        "cannot be used with canaries, or in a system job",
    );
    let is_csi = volume.kind == VolumeType::Csi;
    at.refuse_key(Volume::STICKY, volume.sticky && is_csi, "is only for host volumes");
    let has_one_user = volume.admits_one();
    at.warn_key(
        Volume::ACCESS_MODE,
        has_canaries && has_one_user && (is_csi || volume.sticky),
        "admits no canary beside the allocation that it is to replace, so an update will wait",
    );
    at.warn_key(
        Volume::STICKY,
        has_canaries && volume.sticky && !has_one_user && !volume.read_only,
        "gives a canary the volume of the allocation that it is to replace, and both will write",
    );
    match volume.kind {
        VolumeType::Host => at.refuse_key(
            Volume::MOUNT_OPTIONS,
            volume.mount_options.is_some(),
            "is only for CSI volumes",
        ),
        VolumeType::Csi => {
            at.require(Volume::ACCESS_MODE, volume.access_mode.as_str());
            at.require(Volume::ATTACHMENT_MODE, volume.attachment_mode.as_str());
            csi_volume(at, volume, group);
        }
    }
}

fn csi_volume(at: &mut At, volume: &Volume, group: &Group) {
    use AccessMode::*;
    let mode = volume.access_mode;
    let has_options =
        volume.mount_options.as_ref().is_some_and(|it| *it != MountOptions::default());
    at.refuse_key(
        Volume::MOUNT_OPTIONS,
        has_options && volume.attachment_mode == AttachmentMode::BlockDevice,
        "cannot be used with a block device",
    );
    at.refuse_key(
        Volume::READ_ONLY,
        matches!(mode, SingleNodeReaderOnly | MultiNodeReaderOnly) && !volume.read_only,
        format_args!("must be true with the access mode {mode}"),
    );
    // A reference may give each allocation a volume of its own.
    let is_shared = group.count > 1 && !volume.per_alloc && !has_reference(&volume.source);
    at.refuse_key(
        Volume::ACCESS_MODE,
        is_shared && volume.admits_one(),
        format_args!(
            "{mode} admits one such allocation, and the count is {}; per_alloc gives each its own volume",
            group.count
        ),
    );
}

/// The ports of a group so far. A label is unique within the group's network and one task's.
#[derive(Default)]
struct ClaimedPorts {
    group_labels: BTreeSet<String>,
    statics: BTreeSet<(String, u16)>,
}

fn ports(at: &mut At, group: &Group) {
    let mut taken = ClaimedPorts::default();
    let mut labels = BTreeSet::new();
    at.each(Group::NETWORKS, &group.networks, |at, block| {
        at.warn_key(
            Network::MODE,
            block.mode != *group.network_mode(),
            "has no effect: the first network block sets the mode",
        );
        network(at, block, &mut labels, &mut taken);
    });
    taken.group_labels = labels;
    at.each(Group::TASKS, &group.tasks, |at, task| {
        let (at, networks) = (&mut at.key(Task::RESOURCES), &task.resources.networks);
        at.warn_key(
            Resources::NETWORKS,
            !networks.is_empty(),
            "is deprecated; move it to the group",
        );
        let mut labels = BTreeSet::new();
        at.each(Resources::NETWORKS, networks, |at, block| {
            network(at, block, &mut labels, &mut taken)
        });
    });
}

fn network(
    at: &mut At,
    network: &Network,
    labels: &mut BTreeSet<String>,
    taken: &mut ClaimedPorts,
) {
    at.warn_key(Network::MBITS, network.mbits > 0, "has no effect: bandwidth is not scheduled");
    for (key, text) in [
        (Network::DEVICE, &network.device),
        (Network::CIDR, &network.cidr),
        (Network::IP, &network.ip),
    ] {
        at.warn_key(
            key,
            !text.is_empty(),
            "has no effect; a port's host_network chooses the address",
        );
    }
    for (key, ports) in [
        (Network::RESERVED_PORTS, &network.reserved_ports),
        (Network::DYNAMIC_PORTS, &network.dynamic_ports),
    ] {
        at.each(key, ports, |at, port| {
            let is_new =
                labels.insert(port.label.clone()) && !taken.group_labels.contains(&port.label);
            at.refuse(!is_new, "another port has this label");
            at.refuse_key(
                Port::TO,
                !(-1..=u16::MAX.into()).contains(&port.to),
                "must be a port, or -1",
            );
            if let Some(number) = port.fixed().filter(|_| !port.ignore_collision) {
                let is_free = taken.statics.insert((port.host_network.clone(), number));
                at.refuse_key(
                    Port::STATIC_PORT,
                    !is_free,
                    format_args!("another port in the group takes {number}"),
                );
            }
        });
    }
}
