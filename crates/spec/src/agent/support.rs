//! The settings that waggon does not honour. Any other is honoured.
//!
//! Whoever builds a feature deletes its line. A name stands for everything below it, and a name that
//! ends in `_` for every key that starts with it.

use serde_json::Value;

use super::{AgentConfig, Consul, Vault};
use crate::document::{Data, Entry};
use crate::placed::{Placed, Shape};
use crate::source::Fault;
use waggon_model::schema::{Block, Kind};

/// Running without these would be wrong or unsafe. Each comes with what waggon lacks.
pub const REFUSED: &[(&str, &str)] =
    &[("sentinel", "Sentinel policies"), ("keyring", "external key stores")];

/// Each comes with the reason.
pub const NO_EFFECT: &[(&str, &str)] = &[
    ("consul.grpc_", CONSUL_FOR_TASKS),
    ("consul.share_ssl", CONSUL_FOR_TASKS),
    ("consul.allow_unauthenticated", CONSUL_FOR_TASKS),
    ("consul.service_", CONSUL_FOR_TASKS),
    ("consul.task_", CONSUL_FOR_TASKS),
    ("advertise.consul", "no agent is told where another serves Consul's API"),
    ("advertise.dns", "no agent is told another's DNS address"),
    ("vault.default_identity.env", "a task is shown only the identities that its job declares"),
    ("vault.default_identity.file", "a task is shown only the identities that its job declares"),
    (
        "vault.default_identity.filepath",
        "a task is shown only the identities that its job declares",
    ),
    ("acl.token_ttl", NO_CACHE),
    ("acl.policy_ttl", NO_CACHE),
    ("acl.role_ttl", NO_CACHE),
    ("ui.content_security_policy", "the UI loads nothing from elsewhere"),
    ("ui.show_cli_hints", "waggon's commands print no hints"),
    ("telemetry.statsite_address", "waggon sends metrics to statsd and DogStatsD only"),
    ("telemetry.circonus_", "waggon sends metrics to statsd and DogStatsD only"),
    ("telemetry.in_memory_", "waggon measures when it is asked"),
    ("telemetry.backwards_compatible_metrics", NO_SUCH_METRICS),
    ("telemetry.disable_tagged_metrics", NO_SUCH_METRICS),
    ("telemetry.disable_rpc_rate_metrics_labels", NO_SUCH_METRICS),
    ("telemetry.disable_quota_utilization_metrics", NO_SUCH_METRICS),
    ("telemetry.disable_allocation_hook_metrics", NO_SUCH_METRICS),
    ("client.template.max_stale", "templates always read from the leader"),
    (
        "client.template.consul_retry.attempts",
        "a template waits for Consul for as long as it takes",
    ),
    ("client.template.vault_retry.attempts", "a template waits for Vault for as long as it takes"),
    ("client.template.nomad_retry.attempts", "a template never gives up, and its task runs on"),
    ("client.artifact.gcs_timeout", "waggon does not fetch from Google Cloud Storage"),
    ("client.artifact.hg_timeout", "waggon does not fetch with Mercurial"),
    ("client.artifact.disable_", "an artifact is always kept inside its allocation"),
    ("client.artifact.filesystem_isolation_extra_paths", "git may read what the agent's user may"),
    ("client.nomad_service_discovery", "every node can register services"),
    ("client.drain_on_shutdown", "waggon does not drain a node as it stops"),
    ("client.node_max_allocs", "waggon limits a node by its resources alone"),
    ("client.default_ineligible", "a new node is always eligible"),
    ("client.users", "waggon has no dynamic users"),
    ("client.alloc_mounts_dir", "waggon has no driver that needs it"),
    ("client.common_plugin_dir", NO_PLUGINS),
    ("client.client_min_port", NO_PLUGINS),
    ("client.client_max_port", NO_PLUGINS),
    ("client.fingerprint", "only a `cloud` block makes waggon ask a cloud about a node"),
    ("client.cpu_disable_dmidecode", "waggon never runs dmidecode"),
    ("client.bridge_network_hairpin_mode", "an allocation can always reach its own ports"),
    ("client.network_speed", "bandwidth is not scheduled"),
    ("client.reserved.iops", "IOPS are not scheduled"),
    ("client.no_host_uuid", "a node's ID is always random"),
    ("client.gc_parallel_destroys", OWN_DESIGN),
    ("client.stats", OWN_DESIGN),
    ("server.num_schedulers", ONE_SCHEDULER),
    ("server.enabled_schedulers", ONE_SCHEDULER),
    ("server.plan_", ONE_SCHEDULER),
    ("server.default_scheduler_config.node_limit_for_feasibility_checks", ONE_SCHEDULER),
    ("server.protocol_version", OWN_DESIGN),
    ("server.raft_protocol", OWN_DESIGN),
    ("server.raft_boltdb", OWN_DESIGN),
    ("server.raft_logstore", OWN_DESIGN),
    ("server.raft_snapshot_interval", OWN_DESIGN),
    ("server.deploy_query_rate_limit", OWN_DESIGN),
    ("server.start_timeout", OWN_DESIGN),
    ("server.search.limit_query", "a fuzzy search looks at every object"),
    (
        "server.csi_",
        "a claim ends with its allocation and a plugin with its task, so none is collected",
    ),
    ("server.license_path", ENTERPRISE),
    ("server.redundancy_zone", ENTERPRISE),
    ("server.upgrade_version", ENTERPRISE),
    ("autopilot.enable_", ENTERPRISE),
    ("autopilot.disable_upgrade_migration", ENTERPRISE),
    ("reporting", ENTERPRISE),
    ("tls.tls_cipher_suites", "waggon offers only modern ciphers"),
    ("tls.tls_prefer_server_cipher_suites", "waggon offers only modern ciphers"),
    ("rpc", OWN_DESIGN),
    ("plugin_dir", NO_PLUGINS),
    ("enable_debug", "waggon has no Go profiler"),
    ("log_include_location", "waggon's log lines name no source file"),
    ("eventlog", "waggon runs on Linux"),
];

const CONSUL_FOR_TASKS: &str = "waggon uses the agent's own Consul token, and not Consul's mesh";
const ENTERPRISE: &str = "it belongs to Nomad Enterprise";
const NO_CACHE: &str = "a client asks the servers about every request's token";
const NO_SUCH_METRICS: &str = "waggon has no such metrics";
const NO_PLUGINS: &str = "waggon's drivers are built in";
const ONE_SCHEDULER: &str = "waggon runs one scheduler, on the leader";
const OWN_DESIGN: &str = "it tunes a part that waggon does not have";

/// Drops what belongs to systems that waggon cannot be set up for: a second Consul or Vault, and
/// the keys of a key store, which differ for each.
pub(super) fn set_aside_foreign(entries: &mut Vec<Entry>, warnings: &mut Vec<Fault>) {
    entries.retain_mut(|Entry { name, value, .. }| {
        let Data::Body(body) = &mut value.data else { return true };
        if name.text == AgentConfig::KEYRINGS.hcl {
            body.retain(|entry| {
                matches!(entry.value.data, Data::Body(_))
                    || super::Keyring::SCHEMA.hcl_key(&entry.name.text).is_some()
            });
        }
        let is_named = |entry: &Entry| {
            [Consul::NAME.hcl, Vault::NAME.hcl].contains(&entry.name.text.as_str())
                && matches!(&entry.value.data, Data::Text(name) if name != "default")
        };
        let is_second = [AgentConfig::CONSUL.hcl, AgentConfig::VAULT.hcl]
            .contains(&name.text.as_str())
            && body.iter().any(is_named);
        if is_second {
            warnings.push(
                name.span
                    .fault(format!("a second {} cluster has no effect: {ENTERPRISE}", name.text)),
            );
        }
        !is_second
    });
}

/// Adds a warning for each setting that has no effect, and returns those that are refused.
pub(super) fn review(
    config: &AgentConfig,
    placed: &Placed,
    plugin_labels: &[&str],
    warnings: &mut Vec<Fault>,
) -> Vec<Fault> {
    let defaults = (AgentConfig::SCHEMA.defaults)();
    let mut set = Vec::new();
    gather(AgentConfig::SCHEMA, "", placed, &defaults, &mut set);
    let is_idle = |name: &str| {
        (!config.client.enabled && (name.starts_with("client.") || name.starts_with("plugin.")))
            || (!config.server.enabled && name.starts_with("server."))
    };
    set.retain(|(name, _)| !is_idle(name));
    let first_under = |row: &str| {
        let is_under = |rest: &str| rest.is_empty() || rest.starts_with('.') || row.ends_with('_');
        set.iter().find(|(name, _)| name.strip_prefix(row).is_some_and(is_under))
    };

    let mut refusals = Vec::new();
    for (row, feature) in REFUSED {
        let message = |name| format!("{name} is refused: waggon does not support {feature}");
        refusals.extend(first_under(row).map(|(name, at)| at.span.fault(message(name))));
    }
    super::closed::review(config, placed, warnings, &mut refusals);
    for (row, reason) in NO_EFFECT {
        if let Some((name, at)) =
            first_under(row).filter(|(_, at)| refusals.iter().all(|r| r.span != at.span))
        {
            let name = if row.ends_with('_') { name } else { *row };
            warnings.push(at.span.fault(format!("{name} has no effect: {reason}")));
        }
    }
    for (name, at) in &set {
        if let Some(plugin) =
            name.strip_prefix("plugin.").filter(|plugin| !plugin_labels.contains(plugin))
        {
            warnings.push(
                at.span
                    .fault(format!("plugin {plugin:?} has no effect: waggon has no such driver")),
            );
        }
    }
    refusals
}

/// Gathers each value that differs from its default, under its dotted name.
fn gather<'a>(
    block: &Block,
    prefix: &str,
    placed: &'a Placed,
    defaults: &Value,
    set: &mut Vec<(String, &'a Placed)>,
) {
    for key in block.keys {
        let Some(value) = placed.get(key) else { continue };
        let (name, default) = (format!("{prefix}{}", key.hcl), &defaults[key.json]);
        match (key.kind, &value.shape) {
            (Kind::Block(inner), _) => gather(inner, &format!("{name}."), value, default, set),
            (Kind::Map(Kind::Block(_)), Shape::Map(members)) => {
                set.extend(
                    members.iter().map(|(member, value)| (format!("{name}.{member}"), value)),
                );
            }
            (Kind::FreeForm, Shape::Map(keys))
                if keys.get("enabled").is_some_and(|on| on.to_json() == false) => {}
            _ if value.to_json() == *default => {}
            _ => set.push((name, value)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_names_a_key() {
        for (row, _) in REFUSED.iter().chain(NO_EFFECT) {
            let found =
                row.split('.').try_fold(
                    Kind::Block(AgentConfig::SCHEMA),
                    |kind, name| match kind {
                        Kind::Block(block) => {
                            let matches = |hcl: &str| {
                                hcl == name || (name.ends_with('_') && hcl.starts_with(name))
                            };
                            block.keys.iter().find(|key| matches(key.hcl)).map(|key| key.kind)
                        }
                        Kind::Map(member) => Some(*member),
                        _ => None,
                    },
                );
            assert!(found.is_some(), "{row}");
        }
    }
}
