//! Turns the agent's configuration into that of each of its parts.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use waggon_client::CloudConfig;
use waggon_client::GcConfig;
use waggon_cluster::{AutopilotSettings, LinkConfig, Profile, Tls, Tuning};
use waggon_model::schema::Key;
use waggon_model::{
    Attributes, Capacity, HostVolume, NetworkRule, Preemption, SchedulerConfig, VERSION,
};
use waggon_server::{FEATURE_LEVEL, GcThresholds};
use waggon_spec::agent::{
    Acl, AddressFamily, AgentConfig, AgentTrust, Client, Cloud, Endpoints, Enforcement,
    HostNetwork, NameSource, Reserved, SchedulerDefaults, Server, ServerJoin,
};

use crate::AgentSettings;

/// Jobs refer to these in their `sidecar_task` blocks, and Nomad sets them on every node.
const DEFAULT_META: [(&str, &str); 2] =
    [("connect.log_level", "info"), ("connect.proxy_concurrency", "1")];

fn unless_default<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

pub(crate) fn http(settings: &AgentSettings) -> Result<waggon_api::Settings> {
    let mut headers = http::HeaderMap::new();
    for (name, value) in &settings.config.http_api_response_headers {
        let header = name.parse::<http::HeaderName>().ok().zip(value.parse().ok());
        let header =
            header.ok_or_else(|| format!("{name:?} = {value:?} is not a valid HTTP header"));
        let (name, value) = settings.at(&[AgentConfig::HTTP_API_RESPONSE_HEADERS], header)?;
        headers.insert(name, value);
    }
    let max_connections_per_client = settings.config.limits.http_max_conns_per_client as usize;
    Ok(waggon_api::Settings {
        pages: crate::pages::of(&settings.config),
        audit: None,
        https: None,
        gate: None,
        headers,
        max_connections_per_client,
        rate_limiter: Arc::new(waggon_api::RateLimiter::new(
            settings.config.limits.http_max_requests_per_second,
        )),
    })
}

pub(crate) fn link(settings: &AgentSettings, tls: Option<Arc<Tls>>) -> Result<LinkConfig> {
    let client = &settings.config.client;
    let joining = [AgentConfig::CLIENT, Client::SERVER_JOIN, ServerJoin::RETRY_JOIN];
    let mut seeds = settings.seeds(&[AgentConfig::CLIENT, Client::SERVERS], &client.servers)?;
    seeds.extend(settings.seeds(&joining, &client.server_join.retry_join)?);
    let retry_interval = client.server_join.retry_interval.to_std();
    Ok(LinkConfig {
        region: settings.config.region.clone(),
        tls,
        certificate: None,
        seeds,
        retry_interval,
    })
}

/// Builds the server's configuration, or returns `None` unless the agent is a server.
pub(crate) fn server(
    settings: &AgentSettings,
) -> Result<Option<(waggon_cluster::Config, waggon_server::Config)>> {
    let AgentConfig { server, autopilot, limits, acl, .. } = &settings.config;
    let Some(((rpc_bind, rpc), (peer_bind, peer))) =
        settings.addresses.rpc.zip(settings.addresses.peer)
    else {
        return Ok(None);
    };
    let profile = Profile {
        name: settings.name.clone(),
        region: settings.config.region.clone(),
        datacenter: settings.config.datacenter.clone(),
        http: settings.addresses.http,
        rpc,
        peer,
        version: VERSION.to_owned(),
        feature_level: FEATURE_LEVEL,
        bootstrap_expect: server.bootstrap_expect,
        non_voter: server.non_voting_server,
        acls: settings.origin(&[AgentConfig::ACL, Acl::ENABLED]).map(|_| acl.enabled),
    };
    let own_dir = unless_default(server.data_dir.clone()).map(PathBuf::from);
    let cluster = waggon_cluster::Config {
        dir: (!settings.is_dev)
            .then(|| own_dir.unwrap_or_else(|| settings.data_dir().join("server"))),
        rpc_bind,
        peer_bind,
        encrypt: unless_default(server.encrypt.clone()),
        rejoin_after_leave: server.rejoin_after_leave,
        max_connections_per_client: limits.rpc_max_conns_per_client as usize,
        handshake_timeout: limits.rpc_handshake_timeout.to_std(),
        tuning: Tuning {
            multiplier: server.raft_multiplier,
            snapshot_threshold: server.raft_snapshot_threshold,
            trailing_logs: server.raft_trailing_logs.unwrap_or(Tuning::default().trailing_logs),
        },
        autopilot: AutopilotSettings {
            cleanup_dead_servers: autopilot.cleanup_dead_servers,
            last_contact_threshold: autopilot.last_contact_threshold.to_std(),
            max_trailing_logs: autopilot.max_trailing_logs,
            min_quorum: autopilot.min_quorum,
            server_stabilization_time: autopilot.server_stabilization_time.to_std(),
        },
        ..waggon_cluster::Config::new(profile)
    };
    let source_size = server.job_max_source_size.parse::<bytesize::ByteSize>();
    let source_size =
        settings.at(&[AgentConfig::SERVER, Server::JOB_MAX_SOURCE_SIZE], source_size)?;
    let config = waggon_server::Config {
        min_heartbeat_ttl: server.min_heartbeat_ttl.to_std(),
        heartbeat_grace: server.heartbeat_grace.to_std(),
        max_heartbeats_per_second: server.max_heartbeats_per_second,
        failover_heartbeat_ttl: server.failover_heartbeat_ttl.to_std(),
        scheduler: server.default_scheduler_config.as_ref().map(scheduler).unwrap_or_default(),
        job_default_priority: server.job_default_priority,
        job_max_priority: server.job_max_priority,
        drivers: Arc::new(settings.drivers.clone()),
        job_max_count: server.job_max_count.into(),
        job_max_source_size: source_size.as_u64().try_into()?,
        job_tracked_versions: server.job_tracked_versions,
        event_buffer_size: server.enable_event_broker.then_some(server.event_buffer_size as usize),
        gc_interval: server.job_gc_interval.to_std(),
        gc: GcThresholds {
            jobs: server.job_gc_threshold.to_std(),
            evals: server.eval_gc_threshold.to_std(),
            batch_evals: server.batch_eval_gc_threshold.to_std(),
            deployments: server.deployment_gc_threshold.to_std(),
            nodes: server.node_gc_threshold.to_std(),
            tokens: server.acl_token_gc_threshold.to_std(),
        },
        acl: waggon_server::AclConfig {
            shortest_ttl: acl.token_min_expiration_ttl,
            longest_ttl: acl.token_max_expiration_ttl,
            replication_token: unless_default(acl.replication_token.clone())
                .map(waggon_model::Secret::new),
            reset_file: cluster.dir.as_ref().map(|dir| dir.join("acl-bootstrap-reset")),
        },
        oidc_issuer: unless_default(server.oidc_issuer.clone()),
        vault: crate::vault::for_server(settings)?,
        mesh: waggon_server::MeshConfig {
            is_enabled: settings.config.mesh.enabled,
            has_consul_block: settings
                .config
                .consul
                .as_ref()
                .is_some_and(crate::consul_api::is_switched_on),
            has_rpc_tls: settings.loaded.agent_trust() != AgentTrust::Open,
            verifies_callers: settings.config.tls.http && settings.config.tls.verify_https_client,
        },
        serves_consul_api: !settings.addresses.consul_bind.is_empty(),
        agent_service: crate::consul::server_service(&settings.config),
        authoritative_region: unless_default(server.authoritative_region.as_str())
            .map(waggon_model::Region::new),
        fuzzy_search: server.search.fuzzy_enabled.then_some(waggon_server::FuzzyLimits {
            shortest_text: server.search.min_term_length as usize,
            most_matches: server.search.limit_results as usize,
        }),
        introductions: introductions(settings),
        root_keys: waggon_server::RootKeyPeriods {
            rotation: server.root_key_rotation_threshold.to_std(),
            gc_interval: server.root_key_gc_interval.to_std(),
            gc_threshold: server.root_key_gc_threshold.to_std(),
        },
    };
    Ok(Some((cluster, config)))
}

fn introductions(settings: &AgentSettings) -> waggon_server::Introductions {
    let block = &settings.config.server.client_introduction;
    let is_written = settings.origin(&[AgentConfig::SERVER, Server::CLIENT_INTRODUCTION]).is_some();
    let enforcement = match block.enforcement {
        Enforcement::Strict => waggon_server::Enforcement::Strict,
        Enforcement::Warn if is_written => waggon_server::Enforcement::Warn,
        Enforcement::Warn | Enforcement::None => waggon_server::Enforcement::None,
    };
    let (default_ttl, longest_ttl) = (block.default_identity_ttl, block.max_identity_ttl);
    waggon_server::Introductions { enforcement, default_ttl, longest_ttl }
}

fn scheduler(defaults: &SchedulerDefaults) -> SchedulerConfig {
    let preemption = &defaults.preemption_config;
    SchedulerConfig {
        algorithm: defaults.scheduler_algorithm,
        preemption: Preemption {
            service: preemption.service_scheduler_enabled,
            batch: preemption.batch_scheduler_enabled,
            system: preemption.system_scheduler_enabled,
            sysbatch: preemption.sysbatch_scheduler_enabled,
        },
        memory_oversubscription: defaults.memory_oversubscription_enabled,
        reject_job_registration: defaults.reject_job_registration,
        paused: defaults.pause_eval_broker,
        ..SchedulerConfig::default()
    }
}

fn cores(text: &str) -> Result<BTreeSet<u16>, String> {
    Ok(waggon_drivers::parse_ranges(text)?.into_iter().flatten().collect())
}

/// Builds the client's configuration, or returns `None` unless the agent is a client.
pub(crate) fn client(settings: &AgentSettings) -> Result<Option<waggon_client::Config>> {
    let client = &settings.config.client;
    if !client.enabled {
        return Ok(None);
    }
    let (reserved, defaults) = (&client.reserved, waggon_client::Config::new(&settings.data_dir()));
    let in_reserved = |key| [AgentConfig::CLIENT, Client::RESERVED, key];
    let reservable = unless_default(client.reservable_cores.as_str()).map(cores).transpose();
    let volumes = client.host_volumes.iter();
    let roots = client.chroot_env.iter().map(|(host, inside)| (host.into(), inside.into()));
    Ok(Some(waggon_client::Config {
        dns_bind: settings.addresses.dns_bind.clone(),
        dns_other_hosts: crate::dns::other_hosts(settings),
        state_dir: unless_default(client.state_dir.clone())
            .map_or(defaults.state_dir, PathBuf::from),
        alloc_dir: unless_default(client.alloc_dir.clone())
            .map_or(defaults.alloc_dir, PathBuf::from),
        name: Some(settings.name.as_str().into()),
        region: settings.config.region.clone(),
        datacenter: settings.config.datacenter.as_str().into(),
        node_class: client.node_class.as_str().into(),
        node_pool: client.node_pool.as_str().into(),
        meta: DEFAULT_META
            .into_iter()
            .chain(client.meta.iter().map(|(key, value)| (&**key, &**value)))
            .map(|(key, value)| (key.into(), value.into()))
            .collect(),
        http: Some(settings.addresses.http),
        https: settings.config.tls.http,
        cpu_total_compute: unless_default(client.cpu_total_compute),
        memory_total_mb: unless_default(client.memory_total_mb),
        disk_total_mb: unless_default(client.disk_total_mb),
        disk_free_mb: unless_default(client.disk_free_mb),
        reserved: Capacity { cpu: reserved.cpu, memory: reserved.memory, disk: reserved.disk },
        reserved_cores: settings.at(&in_reserved(Reserved::CORES), cores(&reserved.cores))?,
        reservable_cores: settings
            .at(&[AgentConfig::CLIENT, Client::RESERVABLE_CORES], reservable)?,
        reserved_ports: settings
            .at(&in_reserved(Reserved::RESERVED_PORTS), reserved.reserved_ports.parse())?,
        dynamic_ports: client.min_dynamic_port..=client.max_dynamic_port,
        network_interface: unless_default(client.network_interface.clone()),
        prefer_ipv6: client.preferred_address_family == AddressFamily::Ipv6,
        host_networks: host_networks(settings)?,
        bridge: crate::task_settings::bridge(settings)?,
        cni: waggon_network::CniConfig {
            path: client.cni_path.clone(),
            config_dir: client.cni_config_dir.clone().into(),
        },
        bind_wildcard: client.bind_wildcard_default_host_network,
        cloud: cloud(settings)?,
        origins: origins(settings),
        host_volumes: volumes
            .map(|(name, volume)| {
                (name.into(), HostVolume { path: volume.path.clone(), read_only: volume.read_only })
            })
            .collect(),
        host_volumes_dir: unless_default(client.host_volumes_dir.clone())
            .map_or(defaults.host_volumes_dir, PathBuf::from),
        host_volume_plugin_dir: unless_default(client.host_volume_plugin_dir.clone())
            .map_or(defaults.host_volume_plugin_dir, PathBuf::from),
        gc_volumes_on_node_gc: client.gc_volumes_on_node_gc,
        cgroup_parent: unless_default(client.cgroup_parent.clone()).or(defaults.cgroup_parent),
        task_pids_limit: client.task_pids_limit,
        enforce_ephemeral_disk: client.enforce_ephemeral_disk,
        max_kill_timeout: client.max_kill_timeout.to_std(),
        disable_remote_exec: client.disable_remote_exec,
        vault: crate::vault::for_client(settings)?,
        consul: crate::consul_api::for_client(&settings.config, &settings.addresses)?,
        serves_consul_api: !settings.addresses.consul_bind.is_empty(),
        agent_service: crate::consul::client_service(&settings.config),
        join_token: None,
        uses_acls: settings.config.acl.enabled,
        chroot_env: unless_default(roots.collect()).unwrap_or(defaults.chroot_env),
        private_paths: crate::private_paths::of(settings),
        options: client.options.clone(),
        drivers: drivers(settings)?,
        gc: GcConfig {
            interval: client.gc_interval.to_std(),
            max_allocs: client.gc_max_allocs as usize,
            disk_usage_threshold: client.gc_disk_usage_threshold,
            inode_usage_threshold: client.gc_inode_usage_threshold,
        },
        artifact: crate::task_settings::artifact(settings)?,
        template: crate::task_settings::template(settings),
    }))
}

fn drivers(settings: &AgentSettings) -> Result<waggon_drivers::ConfiguredDrivers> {
    let plugins = settings.config.plugins.iter();
    let blocks = plugins.map(|(label, plugin)| (label.as_str(), &plugin.config)).collect();
    let configured = settings.drivers.configure(&blocks, &settings.config.client.options);
    settings.at(&[AgentConfig::PLUGINS], configured)
}

fn host_networks(settings: &AgentSettings) -> Result<Vec<NetworkRule>> {
    let rule = |(index, block): (usize, &HostNetwork)| {
        let place = settings.loaded.host_network_origin(index);
        let keys = [AgentConfig::CLIENT, Client::HOST_NETWORKS];
        Ok(NetworkRule {
            network: block.name.as_str().into(),
            cidr: settings
                .at(&keys, unless_default(block.cidr.as_str()).map(str::parse).transpose())?,
            interface: unless_default(block.interface.as_str()).map(Into::into),
            reserved_ports: settings.at(&keys, block.reserved_ports.parse())?,
            origin: place
                .map(|place| format!("host_network at {}:{}", place.file, place.line))
                .unwrap_or_default()
                .into(),
        })
    };
    settings.config.client.host_networks.iter().enumerate().map(rule).collect()
}

fn cloud(settings: &AgentSettings) -> Result<Option<CloudConfig>> {
    let Some(block) = &settings.config.client.cloud else { return Ok(None) };
    let url = unless_default(block.metadata_url.as_str()).map(str::parse).transpose();
    let metadata_url =
        settings.at(&[AgentConfig::CLIENT, Client::CLOUD, Cloud::METADATA_URL], url)?;
    Ok(block.provider.map(|provider| CloudConfig {
        provider,
        config_drive: unless_default(block.config_drive.as_str()).map(PathBuf::from),
        metadata_url,
        names_the_node: block.name_from == NameSource::Hostname,
    }))
}

fn origins(settings: &AgentSettings) -> Attributes {
    use AgentConfig as Agent;
    let at = |keys: &[&Key]| settings.origin(keys);
    let of_client = |key| at(&[Agent::CLIENT, key]);
    let bound = at(&[Agent::ADDRESSES, Endpoints::HTTP]).or_else(|| at(&[Agent::BIND_ADDR]));
    let http = at(&[Agent::ADVERTISE, Endpoints::HTTP]).unwrap_or_else(|| match bound {
        Some(place) if !settings.addresses.http_bind[0].ip().is_unspecified() => place,
        _ => "the host's private address, as advertise.http is not set".to_owned(),
    });
    let origins = [
        ("name", at(&[Agent::NAME]).or(Some("the host's name".to_owned()))),
        ("datacenter", at(&[Agent::DATACENTER])),
        ("http", Some(http)),
        ("node_pool", of_client(Client::NODE_POOL)),
        ("network_interface", of_client(Client::NETWORK_INTERFACE)),
        (
            "dynamic_ports",
            of_client(Client::MIN_DYNAMIC_PORT).or(of_client(Client::MAX_DYNAMIC_PORT)),
        ),
        ("reserved_ports", at(&[Agent::CLIENT, Client::RESERVED, Reserved::RESERVED_PORTS])),
    ];
    origins.into_iter().filter_map(|(key, origin)| Some((key.into(), origin?.into()))).collect()
}
