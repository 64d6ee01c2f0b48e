//! Rewrites the shorthands of a job file, and adds what Nomad's parsers add before a job is sent.

use waggon_model::job::*;
use waggon_model::schema::{Block, Key};

use crate::decode::{Decoder, Dialect, Language};
use crate::document::{Data, Entry, Form};
use crate::placed::{Fields, Placed, Shape};
use crate::source::Fault;

pub(crate) const LANGUAGE: &Language = &Language {
    rewrite,
    has_own_label: |key| key == Task::SCALING_POLICIES,
    is_unchecked: |block, dialect| {
        let unchecked = [Volume::SCHEMA, MountOptions::SCHEMA, CsiPlugin::SCHEMA];
        dialect == Dialect::Hcl1Job && unchecked.iter().any(|other| other.name == block.name)
    },
};

fn rewrite(decoder: &mut Decoder, block: &Block, placed: &mut Placed, entry: &Entry, key: &Key) {
    let is = |other: &Block| block.name == other.name;
    let is_hcl1 = decoder.dialect == Dialect::Hcl1Job;
    if decoder.hcl1_habit.is_none() {
        decoder.hcl1_habit = hcl1_habit(block, entry);
    }
    if is_hcl1 {
        drop_disabled_constraints(block, placed);
    }
    if is(Job::SCHEMA) {
        job(placed, entry);
    } else if is(Group::SCHEMA) {
        hand_down_vault(placed);
    } else if is(Task::SCHEMA) {
        task(decoder, placed);
    } else if is(Constraint::SCHEMA) || is(Affinity::SCHEMA) {
        operator(block, placed, is_hcl1);
    } else if is(Network::SCHEMA) {
        network(placed);
    } else if is(Scaling::SCHEMA) {
        scaling(decoder, placed, entry, key);
    } else if is(Periodic::SCHEMA) {
        if placed.get(Periodic::CRON).or(placed.get(Periodic::CRONS)).is_some() {
            placed.fill(Periodic::SPEC_TYPE, SpecType::Cron.as_str());
        }
    } else if is(Template::SCHEMA) {
        template(placed, is_hcl1);
    } else if is(Vault::SCHEMA) {
        placed.fill(Vault::ENV, true);
        placed.fill(Vault::DISABLE_FILE, false);
        placed.fill(Vault::CHANGE_MODE, ChangeMode::Restart.as_str());
    } else if is(Disconnect::SCHEMA)
        && let Some(after) = placed.take(Disconnect::STOP_AFTER)
    {
        placed.set(Disconnect::STOP_ON_CLIENT_AFTER, after);
    }
}

/// Finds a form that only HCL1 allows. In Nomad's HCL2 most maps must be written as blocks, and a
/// label cannot be set as a key.
fn hcl1_habit(block: &Block, entry: &Entry) -> Option<Fault> {
    const ALWAYS_BLOCKS: &[&str] =
        &["config", "canary_meta", "tagged_addresses", "header", "headers", "policy"];
    let is = |others: &[&Block]| others.iter().any(|other| other.name == block.name);
    let Data::Body(body) = &entry.value.data else { return None };
    body.iter()
        .filter(|entry| entry.form != Form::Block && !is(&[Job::SCHEMA, Secret::SCHEMA]))
        .find_map(|Entry { name, .. }| {
            let text = name.text.as_str();
            let is_block = ALWAYS_BLOCKS.contains(&text)
                || (text == Artifact::OPTIONS.hcl && is(&[Artifact::SCHEMA]))
                || (["meta", "env"].contains(&text)
                    && is(&[Service::SCHEMA, SidecarService::SCHEMA, SidecarTask::SCHEMA]));
            if is_block {
                return Some(name.span.fault(format!("{text} is a block: remove the `=`")));
            }
            block
                .label()
                .filter(|label| label.hcl == text)
                .map(|_| name.span.fault(format!("{text} is the block's label")))
        })
}

/// `distinct_hosts = false` is no constraint at all in HCL1.
fn drop_disabled_constraints(block: &Block, placed: &mut Placed) {
    if let Some(key) = block.hcl_key(Job::CONSTRAINTS.hcl) {
        let mut constraints = placed.take_items(key);
        constraints.retain(|constraint| {
            (constraint.text(Constraint::OPERATOR), constraint.text(Constraint::VALUE))
                != (Some(Operator::DistinctHosts.as_str()), Some("false"))
        });
        placed.set_items(key, constraints);
    }
}

fn job(job: &mut Placed, entry: &Entry) {
    job.fill(Job::NAME, entry.labels.first().map(|label| label.text.as_str()));
    let own_groups = job.take_items(Job::TASKS).into_iter().map(|task| {
        let mut group = Placed::map(Fields::new(), task.span);
        group.fill(Group::NAME, task.text(Task::NAME));
        group.set_items(Group::TASKS, vec![task]);
        group
    });
    let mut groups: Vec<_> = own_groups.chain(job.take_items(Job::GROUPS)).collect();
    if let Some(vault) = job.take(Job::VAULT) {
        for group in &mut groups {
            group.set(Group::VAULT, vault.clone());
            hand_down_vault(group);
        }
    }
    job.set_items(Job::GROUPS, groups);
}

fn hand_down_vault(group: &mut Placed) {
    let Some(vault) = group.take(Group::VAULT) else { return };
    let mut tasks = group.take_items(Group::TASKS);
    for task in tasks.iter_mut().filter(|task| task.get(Task::VAULT).is_none()) {
        task.set(Task::VAULT, vault.clone());
    }
    group.set_items(Group::TASKS, tasks);
}

fn task(decoder: &mut Decoder, task: &mut Placed) {
    let is_named =
        |identity: &Placed| !matches!(identity.text(Identity::NAME), None | Some("" | "default"));
    let (named, unnamed): (Vec<_>, Vec<_>) =
        task.take_items(Task::IDENTITIES).into_iter().partition(is_named);
    task.set_items(Task::IDENTITIES, named);
    for identity in unnamed {
        if task.get(Task::IDENTITY).is_some() {
            decoder.faults.push(identity.span.fault("only one identity may be without a name"));
        }
        task.set(Task::IDENTITY, identity);
    }
    let policies = task.take_items(Task::SCALING_POLICIES);
    let mut seen = std::collections::BTreeSet::new();
    for policy in policies.iter().filter(|policy| !seen.insert(policy.text(Scaling::KIND))) {
        decoder.faults.push(policy.span.fault("a task has one scaling block for each resource"));
    }
    task.set_items(Task::SCALING_POLICIES, policies);
}

/// `regexp = "x"` is short for `operator = "regexp"` and `value = "x"`.
fn operator(block: &Block, placed: &mut Placed, is_hcl1: bool) {
    for key in block.keys.iter().filter(|key| !key.in_json) {
        let Some(operand) = placed.take(key) else { continue };
        placed.set(Constraint::OPERATOR, Placed::leaf(key.hcl, operand.span));
        match &operand.shape {
            Shape::Leaf(enabled) if enabled.is_boolean() => {
                if !is_hcl1 || enabled == false {
                    placed.set(Constraint::VALUE, Placed::leaf(enabled.to_string(), operand.span));
                }
            }
            _ if [Constraint::DISTINCT_PROPERTY, Constraint::IS_SET, Constraint::IS_NOT_SET]
                .contains(key) =>
            {
                placed.set(Constraint::ATTRIBUTE, operand);
            }
            _ => placed.set(Constraint::VALUE, operand),
        }
    }
    if placed.text(Constraint::OPERATOR).is_none_or(str::is_empty) {
        placed.set(Constraint::OPERATOR, Placed::leaf(Operator::Equal.as_str(), placed.span));
    }
}

fn network(network: &mut Placed) {
    let ports = [Network::LISTED_PORTS, Network::DYNAMIC_PORTS].map(|key| network.take_items(key));
    let is_static =
        |port: &Placed| port.get(Port::STATIC_PORT).is_some_and(|port| port.to_json() != 0);
    let (reserved, dynamic) = ports.into_iter().flatten().partition(is_static);
    network.set_items(Network::RESERVED_PORTS, reserved);
    network.set_items(Network::DYNAMIC_PORTS, dynamic);
}

fn scaling(decoder: &mut Decoder, scaling: &mut Placed, entry: &Entry, key: &Key) {
    match entry.labels.first().map(|label| (label.text.to_lowercase(), label.span)) {
        None => scaling.fill(Scaling::KIND, ScalingType::Horizontal.as_str()),
        Some((label, _)) if label == "cpu" => {
            scaling.fill(Scaling::KIND, ScalingType::Cpu.as_str())
        }
        Some((label, _)) if label == "mem" => {
            scaling.fill(Scaling::KIND, ScalingType::Memory.as_str())
        }
        Some((_, span)) => decoder.faults.push(span.fault("the label must be \"cpu\" or \"mem\"")),
    }
    if key == Group::SCALING && scaling.get(Scaling::MAX).is_none() {
        decoder.faults.push(scaling.span.fault("scaling needs max"));
    }
    if let Data::Body(body) = &entry.value.data
        && let Some(second) =
            body.iter().filter(|entry| entry.name.text == Scaling::POLICY.hcl).nth(1)
        && decoder.dialect == Dialect::Hcl1Job
    {
        decoder.faults.push(second.name.span.fault("only one policy block may be here"));
    }
}

fn template(template: &mut Placed, is_hcl1: bool) {
    let defaults = Template::default();
    template.fill(Template::CHANGE_MODE, defaults.change_mode.as_str());
    template.fill(Template::SPLAY, defaults.splay.as_nanos());
    template.fill(Template::PERMS, defaults.perms);
    template.fill(Template::ERROR_ON_MISSING_KEY, defaults.error_on_missing_key);
    if is_hcl1 {
        template.fill(Template::UID, -1);
        template.fill(Template::GID, -1);
    }
}
