//! Rules for a task, and for the files that it is given.

use super::*;
use crate::{CpuMhz, MemoryMb};

const LEAST_MEMORY: MemoryMb = MemoryMb(10);

pub(super) fn task(at: &mut At, task: &Task, group: &Group, kind: JobType) {
    let name = task.name.as_str();
    at.require(Task::NAME, name);
    let is_unsafe = name.contains(['/', '\\', '\0']) || [".", "..", "alloc"].contains(&name);
    at.refuse_key(
        Task::NAME,
        is_unsafe,
        "names a directory, so it must not hold a slash or be \"alloc\", \".\" or \"..\"",
    );
    at.require(Task::DRIVER, &task.driver);
    resources(&mut at.key(Task::RESOURCES), &task.resources);
    logs(&mut at.key(Task::LOGS), &task.logs, group);
    // A task's own `restart` is not judged, as in Nomad: attempts that outlast their interval are a
    // way to restart one task for ever.
    if let Some(deadline) = group.update.as_ref().map(|update| update.progress_deadline) {
        let is_longer = !deadline.is_zero() && task.kill_timeout > deadline;
        at.warn_key(
            Task::KILL_TIMEOUT,
            is_longer && kind.is_system(),
            format_args!("is above the group's progress_deadline, {deadline}, so a slow stop fails a deployment"),
        );
        at.refuse_key(
            Task::KILL_TIMEOUT,
            is_longer && !kind.is_system(),
            format_args!("must not be above the group's progress_deadline, {deadline}"),
        );
    }
    at.each(Task::CONSTRAINTS, &task.constraints, |at, constraint| {
        let is_distinct =
            matches!(constraint.operator, Operator::DistinctHosts | Operator::DistinctProperty);
        at.refuse(is_distinct, format_args!("{} belongs in a group or a job", constraint.operator));
        placement::constraint(at, constraint);
    });
    at.each(Task::AFFINITIES, &task.affinities, |at, affinity| {
        placement::affinity(at, affinity, kind)
    });
    files(at, task, group);
    at.some(Task::VAULT, &task.vault, |at, vault| {
        at.refuse_key(
            Vault::CHANGE_MODE,
            vault.change_mode == ChangeMode::Script,
            "cannot be \"script\" here",
        );
        at.refuse_key(
            Vault::POLICIES,
            vault.policies.iter().any(|policy| policy == "root"),
            "must not hold \"root\"",
        );
    });
    at.some(Task::CSI_PLUGIN, &task.csi_plugin, csi_plugin);
    let mut names = BTreeSet::new();
    at.each(Task::ACTIONS, &task.actions, |at, action| {
        at.refuse(!is_plain_name(&action.name), format_args!("the name {PLAIN_NAME}"));
        at.refuse(!names.insert(action.name.0.clone()), "another action has this name");
        at.require(Action::COMMAND, &action.command);
    });
    names.clear();
    at.each(Task::IDENTITIES, &task.identities, |at, identity| {
        at.refuse(!names.insert(identity.name.clone()), "another identity has this name");
        if identity.change_mode == IdentityChangeMode::Signal {
            at.require(Identity::CHANGE_SIGNAL, &identity.change_signal);
        }
        at.refuse_key(
            Identity::EXTRA_CLAIMS,
            identity.name == Identity::FOR_VAULT && !identity.extra_claims.is_empty(),
            "can be set for Vault only by the servers' vault.default_identity",
        );
        stays_inside(at, Identity::FILEPATH, &identity.filepath);
    });
    at.each(Task::SECRETS, &task.secrets, secret);
}

fn csi_plugin(at: &mut At, plugin: &CsiPlugin) {
    /// A socket's path has at most 107 bytes, and this one ends with `/csi.sock`.
    const MAX_MOUNT_DIR: usize = 98;
    at.require(CsiPlugin::ID, &plugin.id);
    at.refuse_key(
        CsiPlugin::ID,
        plugin.id.contains(char::is_control),
        "cannot hold a control character",
    );
    at.refuse_key(
        CsiPlugin::MOUNT_DIR,
        plugin.mount_dir.len() > MAX_MOUNT_DIR,
        format_args!("has at most {MAX_MOUNT_DIR} bytes, so that the path of its socket fits"),
    );
    let is_same =
        plugin.mount_dir.trim_matches('/') == plugin.stage_publish_base_dir.trim_matches('/');
    at.warn_key(
        CsiPlugin::STAGE_PUBLISH_BASE_DIR,
        is_same && plugin.kind != CsiPluginType::Controller,
        "is the same as mount_dir, and one would hide the other",
    );
}

pub(super) fn secret(at: &mut At, secret: &Secret) {
    at.refuse(!is_plain_name(&secret.name), format_args!("the name {PLAIN_NAME}"));
    at.require(Secret::PROVIDER, &secret.provider);
    at.require(Secret::PATH, &secret.path);
    let known = if secret.provider == Secret::FROM_VAULT { "engine" } else { "namespace" };
    if secret.is_built_in() {
        let has_other = secret.config.keys().any(|key| key != known);
        at.refuse_key(Secret::CONFIG, has_other, format!("can hold only {known}"));
        at.refuse_key(Secret::ENV, !secret.env.is_empty(), "is only for secret plugins");
    }
}

fn resources(at: &mut At, resources: &Resources) {
    let (has_cpu, has_cores, memory) =
        (resources.cpu > CpuMhz(0), resources.cores > 0, resources.memory);
    at.refuse_key(Resources::CORES, has_cpu && has_cores, "cannot be used with cpu");
    at.refuse_key(Resources::CPU, !has_cpu && !has_cores, "must be at least 1 MHz");
    at.refuse_key(
        Resources::MEMORY,
        memory < LEAST_MEMORY,
        format_args!("must be at least {LEAST_MEMORY}, not {memory}"),
    );
    let is_below = matches!(resources.memory_max, MemoryMax::Limit(limit) if limit < memory);
    at.refuse_key(
        Resources::MEMORY_MAX,
        is_below,
        format_args!("must be at least memory, {memory}"),
    );
    at.refuse_key(
        Resources::SECRETS,
        resources.secrets > memory,
        format_args!("must not be above memory, {memory}"),
    );
    at.warn_key(
        Resources::DISK,
        resources.disk.0 > 0,
        "has no effect; set size in the group's ephemeral_disk",
    );
    at.warn_key(Resources::IOPS, resources.iops > 0, "has no effect: IOPS are not scheduled");
}

fn logs(at: &mut At, logs: &LogConfig, group: &Group) {
    at.refuse_key(LogConfig::MAX_FILES, logs.max_files == 0, "must be at least 1");
    at.refuse_key(LogConfig::MAX_FILE_SIZE, logs.max_file_size == 0, "must be at least 1");
    let (needed, disk) =
        (u64::from(logs.max_files) * u64::from(logs.max_file_size), group.ephemeral_disk.size);
    at.refuse(
        !logs.disabled && needed >= disk.0,
        format_args!("the logs may take {needed} MiB, which must be less than the group's ephemeral_disk, {disk}"),
    );
}

/// A path starts in the task's directory, and may go up to the allocation's but no further. The client
/// checks again once references are resolved.
fn stays_inside(at: &mut At, key: &'static Key, path: &str) {
    let depth = path.split('/').try_fold(1_usize, |depth, part| match part {
        "" | "." => Some(depth),
        ".." => depth.checked_sub(1),
        _ => Some(depth + 1),
    });
    at.refuse_key(key, depth.is_none(), "leads out of the allocation's directory");
}

fn files(at: &mut At, task: &Task, group: &Group) {
    at.each(Task::ARTIFACTS, &task.artifacts, |at, artifact| {
        at.require(Artifact::SOURCE, &artifact.source);
        stays_inside(at, Artifact::DESTINATION, &artifact.destination);
    });
    let mut destinations = BTreeSet::new();
    at.each(Task::TEMPLATES, &task.templates, |at, block| {
        let is_new = destinations.insert(block.destination.clone());
        at.refuse_key(Template::DESTINATION, !is_new, "another template has this destination");
        template(at, block);
    });
    at.some(Task::DISPATCH_PAYLOAD, &task.dispatch_payload, |at, payload| {
        stays_inside(at, DispatchPayload::FILE, &format!("local/{}", payload.file));
    });
    at.each(Task::VOLUME_MOUNTS, &task.volume_mounts, |at, mount| {
        if !group.volumes.contains_key(&mount.volume) && !has_reference(&mount.volume) {
            let hint = suggestion(&mount.volume, group.volumes.keys().map(String::as_str));
            at.refuse_key(
                VolumeMount::VOLUME,
                true,
                format_args!("the group has no volume {:?}{hint}", mount.volume),
            );
        }
    });
}

fn template(at: &mut At, template: &Template) {
    at.refuse(template.source.is_empty() && template.data.is_empty(), "needs data or a source");
    at.require(Template::DESTINATION, &template.destination);
    stays_inside(at, Template::DESTINATION, &template.destination);
    let is_mode = u32::from_str_radix(&template.perms, 8).is_ok_and(|mode| mode <= 0o7777);
    at.refuse_key(
        Template::PERMS,
        !is_mode && !has_reference(&template.perms),
        "must be octal, such as \"644\"",
    );
    let is_futile = template.env && template.change_mode == ChangeMode::Signal;
    at.refuse_key(
        Template::CHANGE_MODE,
        is_futile,
        "a signal cannot change a running task's environment",
    );
    let lacks_script =
        template.change_script.as_ref().is_none_or(|script| script.command.is_empty());
    at.refuse_key(
        Template::CHANGE_MODE,
        template.change_mode == ChangeMode::Script && lacks_script,
        "needs a change_script with a command",
    );
    at.warn_key(Template::VAULT_GRACE, !template.vault_grace.is_zero(), "has no effect");
    at.some(Template::WAIT, &template.wait, |at, wait| {
        at.refuse(
            wait.min.zip(wait.max).is_some_and(|(min, max)| min > max),
            "min must not be above max",
        );
    });
}
