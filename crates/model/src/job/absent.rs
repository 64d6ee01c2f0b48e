//! The features that a job can ask for and waggon lacks.
//!
//! Such a job still parses and is stored, but nothing is ignored in silence: this one table says
//! what is missing and where. Whoever builds a feature deletes its line.

use std::fmt;

use super::*;
use crate::GroupName;
use crate::schema::{Key, Path};

/// Something that a job asks for and that this release lacks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AbsentFeature {
    pub feature: &'static str,
    pub path: Path,
    /// The group that uses it, or none if the whole job does.
    pub group: Option<GroupName>,
    /// Whether running without it would be wrong, so that the group must not be placed.
    pub blocks_placement: bool,
}

impl From<AbsentFeature> for Problem {
    fn from(absent: AbsentFeature) -> Self {
        let outcome = match (absent.blocks_placement, absent.group) {
            (false, _) => "this has no effect",
            (true, Some(_)) => "the group will not be placed",
            (true, None) => "the job will not be placed",
        };
        let message = format!("waggon does not support {}, so {outcome}", absent.feature);
        Problem { path: absent.path, message }
    }
}

impl fmt::Display for AbsentFeature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Problem::from(self.clone()).fmt(f)
    }
}

#[derive(PartialEq)]
enum Effect {
    Blocks,
    Ignored,
}
use Effect::{Blocks, Ignored};

/// The key, the feature's name, what its absence means, and whether a block uses it.
type Row<T> = (&'static Key, &'static str, Effect, fn(&T) -> bool);

#[rustfmt::skip]
const IN_JOB: &[Row<Job>] = &[
    (Job::MULTIREGION, "multiregion jobs", Blocks, |job| job.multiregion.is_some()),
    (Job::SECRETS, "secret plugins", Blocks, |job| !job.secrets.iter().all(Secret::is_built_in)),
];

#[rustfmt::skip]
const IN_GROUP: &[Row<Group>] = &[
    (Group::CONSUL, "Consul namespaces, partitions and clusters", Ignored, |group| is_tuned(&group.consul)),
    (Group::SECRETS, "secret plugins", Blocks, |group| !group.secrets.iter().all(Secret::is_built_in)),
];

#[rustfmt::skip]
const IN_TASK: &[Row<Task>] = &[
    (Task::TEMPLATES, "some template functions that read Consul or Vault", Blocks, |task| task.templates.iter().any(Template::uses_absent_function)),
    (Task::VAULT, "a second Vault cluster", Blocks, |task| task.vault.as_ref().is_some_and(|vault| !["", "default"].contains(&vault.cluster.as_str()))),
    (Task::SCALING_POLICIES, "scaling of a task's resources", Ignored, |task| !task.scaling_policies.is_empty()),
    (Task::CONSUL, "Consul namespaces, partitions and clusters", Ignored, |task| is_tuned(&task.consul)),
    (Task::SCHEDULE, "task schedules", Blocks, |task| task.schedule.is_some()),
    (Task::SECRETS, "secret plugins", Blocks, |task| !task.secrets.iter().all(Secret::is_built_in)),
];

#[rustfmt::skip]
const IN_RESOURCES: &[Row<Resources>] = &[
    (Resources::DEVICES, "devices", Blocks, |resources| !resources.devices.is_empty()),
    (Resources::NUMA, "NUMA placement", Ignored, |resources| is_tuned(&resources.numa)),
];

#[rustfmt::skip]
const IN_SERVICE: &[Row<Service>] = &[
    (Service::ENABLE_TAG_OVERRIDE, "editing tags in the catalog", Ignored, |service| service.enable_tag_override),
    (Service::CLUSTER, "Consul namespaces, partitions and clusters", Ignored, |service| !["", "default"].contains(&service.cluster.as_str())),
    (Service::IDENTITY, "identities for Consul", Ignored, |service| service.identity.is_some()),
    (Service::KIND, "Consul's kinds of service", Ignored, |service| !service.kind.is_empty()),
    (Service::CONNECT, "upstreams in peers, partitions and prepared queries", Blocks, |service| has_proxy(service, |proxy| proxy.upstreams.iter().any(is_foreign))),
    (Service::CONNECT, "exposing HTTP/2, gRPC and HTTPS", Blocks, exposes_more_than_http),
    (Service::CONNECT, "Envoy's settings in a proxy's config", Ignored, |service| has_proxy(service, |proxy| proxy.config.keys().any(|key| key != METRICS_ADDRESS_KEY))),
    (Service::CONNECT, "an upstream's config and mesh_gateway", Ignored, |service| has_proxy(service, |proxy| proxy.upstreams.iter().any(|upstream| !upstream.config.is_empty() || upstream.mesh_gateway != UpstreamGateway::default()))),
    (Service::CONNECT, "a sidecar_task's driver, config, user, env, cores, volumes and identities", Ignored, |service| has_connect(service, |connect| connect.sidecar_task.as_ref().is_some_and(is_for_envoy))),
    (Service::CONNECT, "native Connect", Blocks, |service| has_connect(service, |connect| connect.native)),
    (Service::CONNECT, "terminating and mesh gateways", Blocks, |service| has_gateway(service, |gateway| gateway.ingress.is_none())),
    (Service::CONNECT, "TLS, HTTP/2 and gRPC at an ingress gateway", Blocks, |service| has_gateway(service, |gateway| gateway.ingress.as_ref().is_some_and(is_more_than_plain))),
    (Service::CONNECT, "Envoy's settings in a gateway's proxy", Ignored, |service| has_gateway(service, |gateway| gateway.proxy.as_ref().is_some_and(tunes_envoy))),
    (Service::CONNECT, "limits on an ingress service's connections and requests", Ignored, |service| has_gateway(service, |gateway| gateway.ingress.as_ref().is_some_and(has_limits))),
];

fn is_tuned<T: Default + PartialEq>(block: &Option<T>) -> bool {
    block.as_ref().is_some_and(|block| *block != T::default())
}

fn has_connect(service: &Service, test: fn(&Connect) -> bool) -> bool {
    service.connect.as_deref().is_some_and(test)
}

fn has_proxy(service: &Service, test: fn(&Proxy) -> bool) -> bool {
    let sidecar = service.connect.as_ref().and_then(|connect| connect.sidecar_service.as_ref());
    sidecar.and_then(|sidecar| sidecar.proxy.as_ref()).is_some_and(test)
}

fn has_gateway(service: &Service, test: fn(&Gateway) -> bool) -> bool {
    service.connect.as_ref().and_then(|connect| connect.gateway.as_ref()).is_some_and(test)
}

fn is_more_than_plain(ingress: &Ingress) -> bool {
    let services = ingress.listeners.iter().flat_map(|listener| &listener.services);
    let mut tls = services.flat_map(|service| &service.tls).chain(&ingress.tls);
    let protocols = [IngressProtocol::Tcp, IngressProtocol::Http];
    tls.any(|tls| tls.enabled || tls.sds.is_some())
        || ingress.listeners.iter().any(|listener| !protocols.contains(&listener.protocol))
}

fn tunes_envoy(proxy: &GatewayProxy) -> bool {
    proxy.envoy_gateway_bind_tagged_addresses
        || !proxy.envoy_dns_discovery_type.is_empty()
        || proxy.config.keys().any(|key| key != METRICS_ADDRESS_KEY)
}

fn has_limits(ingress: &Ingress) -> bool {
    let mut services = ingress.listeners.iter().flat_map(|listener| &listener.services);
    services.any(|service| {
        service
            .max_connections
            .or(service.max_pending_requests)
            .or(service.max_concurrent_requests)
            .is_some()
    })
}

fn is_foreign(upstream: &Upstream) -> bool {
    !may_be(&upstream.destination_peer, "")
        || !may_be(&upstream.destination_partition, "default")
        || !may_be(&upstream.destination_type, "service")
}

/// An unset key has the `usual` value. A reference is judged by the node that resolves it.
fn may_be(text: &str, usual: &str) -> bool {
    text.is_empty() || text.eq_ignore_ascii_case(usual) || text.contains("${")
}

fn exposes_more_than_http(service: &Service) -> bool {
    fn is_plain(protocol: &str) -> bool {
        may_be(protocol, "http")
    }
    let mut exposed = service.checks.iter().filter(|check| check.expose);
    exposed.any(|check| check.kind != CheckType::Http || !is_plain(&check.protocol))
        || has_proxy(service, |proxy| {
            proxy
                .expose
                .iter()
                .flat_map(|expose| &expose.paths)
                .any(|path| !is_plain(&path.protocol))
        })
}

fn is_for_envoy(task: &SidecarTask) -> bool {
    let keeps_program = task.driver.is_empty() && task.user.is_empty() && task.config.is_empty();
    let adds_nothing =
        task.env.is_empty() && task.volume_mounts.is_empty() && task.identities.is_empty();
    let has_cores = task.resources.as_ref().is_some_and(|resources| resources.cores > 0);
    !keeps_program || !adds_nothing || has_cores
}

/// The whole table, for the manual: the key, the feature, and whether its use blocks placement.
pub fn all_absent_features() -> Vec<(String, &'static str, bool)> {
    fn listed<T>(block: &str, rows: &[Row<T>]) -> Vec<(String, &'static str, bool)> {
        rows.iter()
            .map(|(key, feature, effect, _)| {
                (format!("{block}.{}", key.hcl), *feature, *effect == Blocks)
            })
            .collect()
    }
    [
        listed("job", IN_JOB),
        listed("group", IN_GROUP),
        listed("task", IN_TASK),
        listed("resources", IN_RESOURCES),
        listed("service", IN_SERVICE),
    ]
    .concat()
}

impl Service {
    /// The first absent feature that it must not run without.
    pub fn blocking_feature(&self) -> Option<&'static str> {
        IN_SERVICE
            .iter()
            .find(|(_, _, effect, is_used)| *effect == Blocks && is_used(self))
            .map(|row| row.1)
    }
}

impl Job {
    /// Each use of a feature that waggon lacks.
    pub fn absent_features(&self) -> Vec<AbsentFeature> {
        let top = Path::default();
        let mut found: Vec<_> = uses(IN_JOB, self, &top, None).collect();
        for (at, group) in top.each(Job::GROUPS, &self.groups) {
            found.extend(uses_in(group, &at));
        }
        found
    }

    /// The features that waggon lacks, and without which the group must not be placed.
    pub fn blocking_features(&self, group: &Group) -> Vec<&'static str> {
        let top = Path::default();
        let all = uses(IN_JOB, self, &top, None).chain(uses_in(group, &top));
        all.filter(|absent| absent.blocks_placement).map(|absent| absent.feature).collect()
    }
}

fn uses_in(group: &Group, at: &Path) -> Vec<AbsentFeature> {
    let name = Some(&group.name);
    let mut found: Vec<_> = uses(IN_GROUP, group, at, name).collect();
    for (at, service) in at.each(Group::SERVICES, &group.services) {
        found.extend(uses(IN_SERVICE, service, &at, name));
    }
    for (at, task) in at.each(Group::TASKS, &group.tasks) {
        found.extend(uses(IN_TASK, task, &at, name));
        found.extend(uses(IN_RESOURCES, &task.resources, &at.key(Task::RESOURCES), name));
        for (at, service) in at.each(Task::SERVICES, &task.services) {
            found.extend(uses(IN_SERVICE, service, &at, name));
        }
    }
    found
}

fn uses<T>(
    rows: &[Row<T>],
    block: &T,
    at: &Path,
    group: Option<&GroupName>,
) -> impl Iterator<Item = AbsentFeature> {
    rows.iter().filter(|(.., is_used)| is_used(block)).map(move |(key, feature, effect, _)| {
        let (path, group) = (at.key(key), group.cloned());
        AbsentFeature { feature, path, group, blocks_placement: *effect == Blocks }
    })
}
