use std::fs;
use std::os::unix::fs::PermissionsExt;

use futures::FutureExt;
use waggon_model::storage::{HostSpec, SizeRange};
use waggon_model::{NodeId, NodeInfo};
use waggon_protocol::ErrorKind;

use super::*;

/// It logs each operation, and does as a file `order` beside it says.
const PLUGIN: &str = r#"#!/bin/sh
[ "$1" = fingerprint ] && exec echo '{"version": "1.2.3"}'
echo "$1 $DHV_VOLUME_NAME $DHV_CAPACITY_MIN_BYTES$DHV_CREATED_PATH$HOME" >> "$DHV_PLUGIN_DIR/log"
[ "$1" = create ] || exit 0
[ ! -e "$DHV_PLUGIN_DIR/order" ] || . "$DHV_PLUGIN_DIR/order"
mkdir -p "$DHV_VOLUMES_DIR/made"
echo "{\"path\": \"$DHV_VOLUMES_DIR/made\", \"bytes\": 7}"
"#;

struct Host(tempfile::TempDir);

impl Host {
    fn new() -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        fs::create_dir(host.at("plugins")).unwrap();
        // A shell writes the program, since a file that another test's child has open cannot be run.
        let write = r#"printf %s "$1" > "$2" && chmod +x "$2""#;
        let mut shell = std::process::Command::new("sh");
        assert!(
            shell
                .args(["-c", write, "sh", PLUGIN])
                .arg(host.at("plugins/pool"))
                .status()
                .unwrap()
                .success()
        );
        host
    }

    fn at(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    async fn boot(&self) -> Arc<HostVolumes> {
        let [volumes, plugins, records] = ["volumes", "plugins", "records"].map(|it| self.at(it));
        let description = NodeDescription::new(NodeInfo::bare(NodeId::MIN, "one"));
        let dirs = Dirs { volumes, plugins, records };
        HostVolumes::start(dirs, description, Background::default()).await.unwrap()
    }

    fn log(&self) -> String {
        let log = fs::read_to_string(self.at("plugins/log")).unwrap();
        log.replace(self.0.path().to_str().unwrap(), "").replace(key().id.as_str(), "ID")
    }
}

fn key() -> VolumeKey {
    VolumeKey::new(<_>::default(), HostVolumeId::MAX.to_string())
}

fn order(plugin: &str, path: &str) -> MakeHostVolume {
    let spec = HostSpec {
        name: "db".into(),
        plugin: plugin.into(),
        pool: "default".into(),
        constraints: Vec::new(),
        capabilities: Vec::new(),
        size: SizeRange { min: 5, max: 0 },
        parameters: BTreeMap::new(),
    };
    MakeHostVolume { node: NodeId::MIN, key: key(), spec, path: path.into() }
}

/// Waits until the node reports the volume as broken, and gives the reason.
async fn breakage(volumes: &HostVolumes) -> String {
    let mut infos = volumes.description.subscribe();
    let info =
        infos.wait_for(|info| !info.storage.broken_volumes.is_empty()).await.unwrap().clone();
    assert!(volumes.path_of(&key(), drop).now_or_never().is_none());
    info.storage.broken_volumes[&key().id].to_string()
}

#[tokio::test]
async fn after_a_reboot_a_task_gets_the_path_only_once_the_plugin_has_made_it_again() {
    let host = Host::new();
    let first = host.boot().await;
    assert_eq!(first.description.get().attributes["plugins.host_volume.pool.version"], "1.2.3");
    assert_eq!(first.make(order("pool", "")).await.unwrap().bytes, 7);

    fs::write(host.at("plugins/order"), "echo 'the pool is offline' >&2; exit 1").unwrap();
    let second = host.boot().await;
    assert_eq!(breakage(&second).await, "plugin \"pool\" failed: the pool is offline");
    fs::remove_file(host.at("plugins/order")).unwrap();
    assert_eq!(second.path_of(&key(), drop).await, Ok(host.at("volumes/made")));
    assert!(second.description.get().storage.is_empty());

    second.remove(&key()).await.unwrap();
    second.remove(&key()).await.unwrap();
    assert!(host.log().ends_with("create db 5\ndelete db /volumes/made\n"), "{}", host.log());
    assert_eq!(second.records.ids().unwrap(), []);
}

#[tokio::test]
async fn only_a_first_creation_that_is_refused_is_undone() {
    let host = Host::new();
    let volumes = host.boot().await;
    for (script, kind, words) in [
        (r#"echo '{"error": "full"}'; exit 1"#, ErrorKind::Invalid, "failed: full"),
        ("exec echo done", ErrorKind::Invalid, "must print"),
        ("exec yes", ErrorKind::Invalid, "printed more than"),
        ("kill -9 $$", ErrorKind::Interrupted, "SIGKILL"),
    ] {
        fs::write(host.at("plugins/order"), script).unwrap();
        let error = volumes.make(order("pool", "")).await.unwrap_err();
        assert!(error.kind == kind && error.message.contains(words), "{error:?}");
    }
    assert_eq!(host.log(), "create db 5\ndelete db /volumes/ID\n".repeat(3) + "create db 5\n");

    fs::write(host.at("plugins/order"), "").unwrap();
    volumes.make(order("pool", "")).await.unwrap();
    fs::write(host.at("plugins/order"), "exit 1").unwrap();
    volumes.make(order("pool", "")).await.unwrap_err();
    assert!(host.log().ends_with(&"create db 5\n".repeat(3)));
    assert_eq!(volumes.path_of(&key(), drop).await, Ok(host.at("volumes/made")));
}

#[tokio::test]
async fn a_directory_that_is_missing_after_a_reboot_is_not_replaced_by_an_empty_one() {
    let host = Host::new();
    let made = host.boot().await.make(order("mkdir", "")).await.unwrap();
    assert_eq!(fs::metadata(&made.path).unwrap().permissions().mode() & 0o777, 0o700);
    fs::rename(host.at("volumes"), host.at("unmounted")).unwrap();
    let volumes = host.boot().await;
    assert!(breakage(&volumes).await.contains("No such file"));
    fs::rename(host.at("unmounted"), host.at("volumes")).unwrap();
    assert_eq!(volumes.path_of(&key(), drop).await, Ok(made.path.clone().into()));
    volumes.remove(&key()).await.unwrap();
    assert!(!Path::new(&made.path).exists());
}

#[tokio::test]
async fn a_damaged_record_is_named_and_is_mended_by_the_servers_order_with_the_data_whole() {
    let host = Host::new();
    let made = host.boot().await.make(order("mkdir", "")).await.unwrap();
    fs::write(Path::new(&made.path).join("row"), "kept").unwrap();
    fs::write(host.at(&format!("records/{}.json", key().id)), "{").unwrap();
    let volumes = host.boot().await;
    assert!(breakage(&volumes).await.contains(".json is cut short"));
    assert_eq!(volumes.make(order("mkdir", &made.path)).await, Ok(made));
    let path = volumes.path_of(&key(), drop).await.unwrap();
    assert_eq!(fs::read_to_string(path.join("row")).unwrap(), "kept");
}

#[tokio::test]
async fn a_registered_path_must_exist_and_keeps_its_data_when_it_is_deleted() {
    let host = Host::new();
    let (volumes, path) = (host.boot().await, host.at("mine"));
    let register = || volumes.make(order("", path.to_str().unwrap()));
    assert_eq!(register().await.unwrap_err().kind, ErrorKind::Invalid);
    fs::create_dir(&path).unwrap();
    register().await.unwrap();
    volumes.remove(&key()).await.unwrap();
    assert!(path.exists());
    assert_eq!(
        volumes.make(order("../plugins/pool", "")).await.unwrap_err().kind,
        ErrorKind::Invalid
    );
}
