//! Tests the way from a `config` block to a container request, with no engine.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};
use waggon_model::interpolation::resolve;

use super::request::RequestBuilder;
use super::resolver::{PendingFile, Resolver};
use super::task::TaskConfig;
use super::{ContainerOptions, Flavor};
use crate::Keys;
use crate::{Dns, Limits, Names, OwnNetwork, Port, Resolvers, RunId, Stop, TaskSpec};

fn port(label: &str, host: &str, to: u16) -> Port {
    Port { label: label.into(), host: host.parse().unwrap(), to, is_own: false }
}

fn task(alloc: &Path, config: &Value) -> TaskSpec {
    fs::create_dir_all(alloc.join("web/local")).unwrap();
    TaskSpec {
        run: RunId::new("a1", 1),
        config: serde_json::from_value(config.clone()).unwrap(),
        env: BTreeMap::new(),
        user: None,
        user_name: None,
        task_dir: alloc.join("web"),
        shared_dir: alloc.join("alloc"),
        logs: None,
        limits: Limits {
            cpu_shares: 500,
            memory_max_bytes: Some(64 << 20),
            max_processes: Some(100),
            ..Limits::default()
        },
        stop: Stop { signal: "usr1".parse().ok(), timeout: Duration::from_millis(1500) },
        mounts: Vec::new(),
        block_devices: Vec::new(),
        plugin_dir: None,
        names: Names {
            alloc: "a1".into(),
            task: "web".into(),
            job_name: "shop".into(),
            ..Names::default()
        },
        network: None,
        ports: vec![port("http", "10.0.0.1:25000", 80), port("admin", "[fd00::1]:25001", 81)],
        resolvers: Resolvers::default(),
    }
}

fn request(flavor: Flavor, plugin: &Value, task: &TaskSpec) -> Result<Value, String> {
    let options = ContainerOptions::read(flavor, plugin.as_object(), &BTreeMap::new());
    let options = options.map_err(|error| error.to_string())?;
    let builder = RequestBuilder {
        options: &options,
        node_id: "n1",
        core_mhz: 2000.0,
        default_runtime: "runc".into(),
    };
    let config = TaskConfig::read(flavor, &mut Keys::new(flavor.name(), task.config.clone()));
    let body = config.map_err(Into::into).and_then(|config| builder.request(config, task));
    body.map(|body| serde_json::to_value(body).unwrap()).map_err(|error| error.to_string())
}

fn docker(plugin: Value, mut config: Value) -> Result<Value, String> {
    config["image"] = "app".into();
    request(Flavor::Docker, &plugin, &task(tempfile::tempdir().unwrap().path(), &config))
}

#[test]
fn only_the_named_ports_are_published_and_each_on_its_own_address() {
    let body = docker(json!({}), json!({"ports": ["admin"]})).unwrap();
    let binding = json!([{"HostIp": "fd00::1", "HostPort": "25001"}]);
    assert_eq!(body["HostConfig"]["PortBindings"], json!({"81/tcp": binding, "81/udp": binding}));
    let on_host = docker(json!({}), json!({"ports": ["admin"], "network_mode": "host"})).unwrap();
    assert_eq!(on_host["HostConfig"]["PortBindings"], Value::Null);
}

#[test]
fn keys_reach_the_engine_in_its_units() {
    let config = json!({
        "command": "serve", "args": [8], "cpu_hard_limit": "true", "memory_hard_limit": 128,
        "ulimit": [{"nofile": "10:20"}], "cap_drop": ["CAP_MKNOD"], "logging": [{"type": "syslog"}],
        "devices": [{"host_path": "/dev/fuse"}], "labels": {"n": 1},
    });
    let body = docker(json!({"extra_labels": ["job_*"], "pids_limit": 9}), config).unwrap();
    for (path, value) in [
        ("/Image", json!("app:latest")),
        ("/Cmd", json!(["serve", "8"])),
        ("/Entrypoint", Value::Null),
        ("/StopSignal", json!("SIGUSR1")),
        ("/StopTimeout", json!(2)),
        ("/Labels/n", json!("1")),
        ("/Labels/com.hashicorp.nomad.job_name", json!("shop")),
        ("/HostConfig/CpuQuota", json!(25_000)),
        ("/HostConfig/Memory", json!(128 << 20)),
        ("/HostConfig/MemoryReservation", json!(64 << 20)),
        ("/HostConfig/PidsLimit", json!(9)),
        ("/HostConfig/Ulimits", json!([{"Name": "nofile", "Soft": 10, "Hard": 20}])),
        ("/HostConfig/CapDrop", json!(["NET_RAW", "MKNOD"])),
        ("/HostConfig/LogConfig/Type", json!("syslog")),
        ("/HostConfig/Devices/0/PathInContainer", json!("/dev/fuse")),
    ] {
        assert_eq!(body.pointer(path).unwrap_or(&Value::Null), &value, "{path}");
    }
}

#[test]
fn a_node_grants_only_what_its_plugin_allows() {
    let volumes = json!({"volumes": [{"enabled": true}]});
    for (config, refusal, plugin) in [
        (json!({"privileged": true}), "needs allow_privileged", json!({"allow_privileged": true})),
        (json!({"cap_add": ["net_admin"]}), "net_admin, beyond", json!({"allow_caps": ["ALL"]})),
        (
            json!({"runtime": "runsc"}),
            "beyond allow_runtimes",
            json!({"allow_runtimes": ["runsc"]}),
        ),
        (json!({"volumes": ["/srv:/srv"]}), "outside the allocation", volumes.clone()),
        (json!({"volumes": ["../../x:/x"]}), "outside the allocation", volumes.clone()),
        (json!({"mount": [{"source": "data", "target": "/d"}]}), "names the volume", volumes),
    ] {
        let error = docker(json!({}), config.clone()).unwrap_err();
        assert!(error.contains(refusal), "{error}");
        docker(plugin, config).unwrap();
    }
}

#[test]
fn a_link_in_the_tasks_directory_is_no_way_to_the_host() {
    let alloc = tempfile::tempdir().unwrap();
    let task = task(alloc.path(), &json!({"image": "app", "volumes": ["local/out/new:/x"]}));
    request(Flavor::Docker, &json!({}), &task).unwrap();
    std::os::unix::fs::symlink("/nowhere", task.task_dir.join("local/out")).unwrap();
    assert!(
        request(Flavor::Docker, &json!({}), &task).unwrap_err().contains("outside the allocation")
    );
}

#[test]
fn in_a_groups_network_names_come_as_files_and_no_port_is_published() {
    let alloc = tempfile::tempdir().unwrap();
    let hosts = ["db:10.0.0.9", "up:host-gateway"];
    let config = json!({"image": "app", "ports": ["http"], "extra_hosts": hosts});
    let (address, hostname) = ("172.26.64.2".parse().ok(), Some("shop".into()));
    let gateway = "172.26.64.1".parse().ok();
    let task = TaskSpec {
        network: Some(OwnNetwork { namespace: "/run/netns/a1".into(), address, gateway, hostname }),
        resolvers: Resolvers { reachable: vec!["10.0.0.53".into()], ..Resolvers::default() },
        ..task(alloc.path(), &config)
    };
    for (flavor, mode) in
        [(Flavor::Docker, "container:nomad_init_a1"), (Flavor::Podman, "ns:/run/netns/a1")]
    {
        let host = &request(flavor, &json!({}), &task).unwrap()["HostConfig"];
        assert_eq!((&host["NetworkMode"], &host["PortBindings"]), (&json!(mode), &Value::Null));
        let file = |index: usize| {
            fs::read_to_string(host["Mounts"][index]["Source"].as_str().unwrap()).unwrap()
        };
        assert!(file(0).ends_with("172.26.64.2 shop\n10.0.0.9 db\n172.26.64.1 up\n"));
        assert_eq!(file(1), "nameserver 10.0.0.53\n");
    }
}

/// The servers in the mounted `resolv.conf`, and those that the engine is told of.
fn name_servers(flavor: Flavor, mut config: Value) -> (String, Value) {
    let alloc = tempfile::tempdir().unwrap();
    config["image"] = "app".into();
    let resolvers = Resolvers {
        reachable: vec!["10.0.0.53".into()],
        on_host: Some([127, 153, 0, 1].into()),
        in_container: true,
        ..Resolvers::default()
    };
    let task = TaskSpec { resolvers, ..task(alloc.path(), &config) };
    let plugin =
        if flavor == Flavor::Docker { json!({"allow_runtimes": ["runsc"]}) } else { json!({}) };
    let body = request(flavor, &plugin, &task).unwrap();
    let options = ContainerOptions::read(flavor, plugin.as_object(), &BTreeMap::new()).unwrap();
    let builder = RequestBuilder {
        options: &options,
        node_id: "n1",
        core_mhz: 1.0,
        default_runtime: "runc".into(),
    };
    let config = TaskConfig::read(flavor, &mut Keys::new(flavor.name(), task.config.clone()));
    let servers = match builder.resolver(&config.unwrap(), &task) {
        Resolver::Leased { file, .. } | Resolver::File(file) => file.servers,
        Resolver::Engines(_) | Resolver::Shared(_) => Vec::new(),
    };
    (servers.join(" "), body["HostConfig"]["Dns"].clone())
}

#[test]
fn a_container_asks_the_agent_alone_wherever_the_agent_can_listen() {
    use Flavor::{Docker, Podman};
    for (flavor, config, in_file, told) in [
        (Docker, json!({}), "127.0.0.153", json!(null)),
        (Docker, json!({"network_mode": "host"}), "", json!(["127.153.0.1"])),
        (Docker, json!({"network_mode": "lan"}), "127.0.0.11", json!(["127.0.0.153", "10.0.0.53"])),
        (Podman, json!({"network_mode": "lan"}), "127.0.0.153", json!(null)),
        (Docker, json!({"dns_servers": ["10.1.1.1"]}), "", json!(["10.1.1.1"])),
        (Docker, json!({"network_mode": "none"}), "", json!(null)),
        (Docker, json!({"network_mode": "container:vpn"}), "", json!(null)),
        (Docker, json!({"runtime": "runsc"}), "", json!(null)),
    ] {
        assert_eq!(name_servers(flavor, config.clone()), (in_file.into(), told), "{config}");
    }
}

#[test]
fn a_leased_resolv_conf_cannot_be_opened_until_it_is_right() {
    use std::os::unix::fs::OpenOptionsExt;
    let alloc = tempfile::tempdir().unwrap();
    let task = task(alloc.path(), &json!({}));
    let with = |server: &str| Dns { servers: vec![server.into()], ..Dns::default() };
    let path = crate::names::resolv_conf(&task, &with("10.200.200.200")).unwrap().host_path;
    let pending = PendingFile::new(&task, with("127.0.0.153"));
    let lease = pending.lease().unwrap();
    let opened = fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path);
    assert_eq!(opened.unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    pending.write(Some(lease), None).unwrap();
    assert_eq!(fs::read_to_string(path).unwrap(), "nameserver 127.0.0.153\n");
}

#[test]
fn a_seccomp_profile_is_read_for_docker_and_named_for_podman() {
    let alloc = tempfile::tempdir().unwrap();
    let sent = |flavor, option: &str| {
        let task = task(alloc.path(), &json!({"image": "app", "security_opt": [option]}));
        fs::write(task.task_dir.join("local/p.json"), "{\n \"defaultAction\": \"A\" }").unwrap();
        fs::write(task.task_dir.join("local/word"), "\"sesame\"").unwrap();
        let body = request(flavor, &json!({}), &task)?;
        Ok::<_, String>(body["HostConfig"]["SecurityOpt"][0].as_str().unwrap().to_owned())
    };
    let on_host = format!("seccomp={}/web/local/p.json", alloc.path().display());
    for option in [&on_host, "seccomp=local/p.json", "seccomp:/local/p.json"] {
        assert_eq!(sent(Flavor::Docker, option).unwrap(), r#"seccomp={"defaultAction":"A"}"#);
        assert_eq!(sent(Flavor::Podman, option).unwrap(), on_host);
    }
    for option in ["seccomp=unconfined", "seccomp={}", "no-new-privileges"] {
        assert_eq!(sent(Flavor::Docker, option).unwrap(), option);
    }
    for (file, why) in [("none", "No such file"), ("", "not a file"), ("word", "no JSON object")] {
        let error = sent(Flavor::Docker, &format!("seccomp=local/{file}")).unwrap_err();
        assert!(error.contains(why) && !error.contains("sesame"), "{error}");
    }
}

#[test]
fn the_older_client_options_count_where_there_is_no_plugin_block() {
    let older = [("docker.volumes.enabled", "true"), ("docker.cleanup.image", "false")];
    let older = older.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
    let options = ContainerOptions::read(Flavor::Docker, None, &older).unwrap();
    assert_eq!((options.allows_volumes, options.image_delay), (true, None));
}

fn container_tasks(dir: &Path, found: &mut Vec<(String, Value)>) {
    for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            container_tasks(&path, found);
            continue;
        }
        let job: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        let list = |block: &Value, key| block[key].as_array().cloned().unwrap_or_default();
        let groups = list(job.get("Job").unwrap_or(&job), "TaskGroups");
        let tasks = groups.iter().flat_map(|group| list(group, "Tasks"));
        let tasks = tasks.filter(|task| task["Driver"] == "docker" || task["Driver"] == "podman");
        found.extend(tasks.map(|task| (path.display().to_string(), task)));
    }
}

/// Stands in for interpolation, with a value that passes as a name, a path and a number.
fn resolved(config: &Value) -> Value {
    match config {
        Value::String(text) => resolve(text, &|_| Some("7".to_owned())).into(),
        Value::Array(items) => items.iter().map(resolved).collect(),
        Value::Object(map) => {
            map.iter().map(|(key, value)| (key.clone(), resolved(value))).collect()
        }
        other => other.clone(),
    }
}

#[test]
fn every_container_of_the_corpus_that_nomad_accepts_becomes_a_request() {
    /// These are not keys of Nomad's Docker driver either.
    const FOREIGN: [&str; 4] = ["depends_on", "env", "resources", "tmpfs"];
    let beside = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/corpus");
    let named = std::env::var_os("WAGGON_CORPUS").map(std::path::PathBuf::from);
    let Some(corpus) = named.or(beside.exists().then_some(beside)) else {
        return eprintln!("left out: set WAGGON_CORPUS to a folder of real files");
    };
    let mut tasks = Vec::new();
    container_tasks(&corpus.join("expected"), &mut tasks);
    let open = json!({
        "volumes": {"enabled": true}, "allow_privileged": true, "allow_caps": ["all"],
        "allow_runtimes": ["runsc", "nvidia", "sysbox-runc"],
    });
    let (alloc, mut made, mut wrong) = (tempfile::tempdir().unwrap(), 0, Vec::new());
    for (file, written) in &tasks {
        let config = resolved(&written["Config"]);
        let mut task = task(alloc.path(), &json!(config.as_object().cloned().unwrap_or_default()));
        let labels = config["ports"].as_array().into_iter().flatten().filter_map(Value::as_str);
        task.ports = labels.map(|label| port(label, "10.0.0.1:25000", 80)).collect();
        let made_of = match written["Driver"] == "docker" {
            true => request(Flavor::Docker, &open, &task),
            false => request(Flavor::Podman, &json!({"socket": {"name": "app1"}}), &task),
        };
        let is_foreign = FOREIGN.iter().any(|key| task.config.contains_key(*key));
        match (made_of, is_foreign || config["image"].is_null()) {
            (Ok(_), false) => made += 1,
            (Err(_), true) => {}
            (outcome, _) => wrong.push(format!("{file}: {:?}", outcome.map(drop))),
        }
    }
    assert!(wrong.is_empty() && made > 600, "{made} made; wrong:\n{}", wrong.join("\n"));
}

#[test]
fn the_nodes_limit_on_processes_gives_way_to_a_pids_limit() {
    for (options, own, expected) in [
        (json!({}), 0, 100),
        (json!({}), 500, 500),
        (json!({}), -1, -1),
        (json!({"pids_limit": 900}), 0, 900),
    ] {
        let body = docker(options, json!({"image": "redis", "pids_limit": own})).unwrap();
        assert_eq!(body["HostConfig"]["PidsLimit"], expected);
    }
}

#[test]
fn only_a_storage_plugin_that_may_mount_shares_its_mounts_and_sees_the_hosts_devices() {
    let alloc = tempfile::tempdir().unwrap();
    let mounts = |mut config: Value| {
        config["image"] = "app".into();
        let dir = crate::Mount { task_path: "/local/csi".into(), ..super::volumes::host_devices() };
        let plugin_dir = Some(crate::Mount { host_path: "/csi/node/disks".into(), ..dir });
        let task = TaskSpec { plugin_dir, ..task(alloc.path(), &config) };
        let allowed = json!({"allow_privileged": true, "allow_caps": ["all"]});
        let body = request(Flavor::Docker, &allowed, &task).unwrap();
        let all = body["HostConfig"]["Mounts"].as_array().unwrap();
        let at = |target: &str| all.iter().find(|mount| mount["Target"] == target);
        (at("/local/csi").unwrap()["BindOptions"]["Propagation"].clone(), at("/dev").is_some())
    };
    assert_eq!(mounts(json!({})), (json!("rslave"), false));
    assert_eq!(mounts(json!({"privileged": true})), (json!("rshared"), true));
    assert_eq!(mounts(json!({"cap_add": ["sys_admin"]})), (json!("rshared"), true));
    // The job's own mount of `/dev` stands alone, since the engine refuses two.
    let own = json!({"privileged": true, "volumes": ["local:/dev"]});
    assert_eq!(mounts(own), (json!("rshared"), false));
}
