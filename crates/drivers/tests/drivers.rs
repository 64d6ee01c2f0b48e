//! Real tasks under real supervisors. Cases that need root say so and pass without it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use waggon_drivers::*;

/// The spawner is this test program, which has no `main` of its own to call the entry from.
#[allow(unsafe_code)]
#[unsafe(link_section = ".init_array")]
#[used]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn entry() {
        supervise_if_asked();
    }
    entry
};

fn driver(name: &str, context: NodeContext) -> Arc<dyn Driver> {
    let enabled = json!({"enabled": true});
    let blocks = BTreeMap::from([("raw_exec", enabled.as_object().unwrap())]);
    let drivers = built_in().configure(&blocks, &BTreeMap::new()).unwrap().construct(context);
    drivers.into_iter().find(|driver| driver.name() == name).unwrap()
}

struct Node {
    temp: tempfile::TempDir,
    /// This path is deep enough that a socket's whole path would not fit.
    runs: PathBuf,
    supervisors: Arc<Supervisors>,
}

impl Node {
    fn new() -> Self {
        Self::with(|_| None)
    }

    fn as_root() -> Option<Self> {
        if !rustix::process::geteuid().is_root() {
            eprintln!("left out: needs root");
            return None;
        }
        Some(Self::with(|name| Some(Cgroups::prepare(Path::new("/sys/fs/cgroup"), name).unwrap())))
    }

    fn with(cgroups: impl Fn(&str) -> Option<Cgroups>) -> Self {
        let temp = tempfile::Builder::new().prefix("waggon-test-").tempdir().unwrap();
        let runs = temp.path().join("long".repeat(30));
        for dir in [&runs, &temp.path().join("task/local"), &temp.path().join("alloc/logs")] {
            fs::create_dir_all(dir).unwrap();
            fs::set_permissions(dir, fs::Permissions::from_mode(0o777)).unwrap();
        }
        let cgroups = cgroups(temp.path().file_name().unwrap().to_str().unwrap());
        Self { supervisors: Supervisors::start(&runs, cgroups).unwrap(), runs, temp }
    }

    fn context(&self) -> NodeContext {
        NodeContext {
            node_id: "node".into(),
            core_mhz: 1000.0,
            state_dir: self.temp.path().into(),
            chroot_env: default_chroot_env(),
            private_paths: Vec::new(),
            supervisors: self.supervisors.clone(),
        }
    }

    fn raw_exec(&self) -> Arc<dyn Driver> {
        driver("raw_exec", self.context())
    }

    fn exec(&self) -> Arc<dyn Driver> {
        driver("exec", self.context())
    }

    fn task(&self, run: u32, config: Value) -> TaskSpec {
        TaskSpec {
            run: RunId::new("alloc", run),
            config: serde_json::from_value(config).unwrap(),
            env: BTreeMap::from([("GREETING".into(), "hello".into())]),
            user: None,
            user_name: None,
            task_dir: self.path("task"),
            shared_dir: self.path("alloc"),
            logs: Some(Logs { task: "t".into(), max_files: 2, max_file_bytes: 1 << 20 }),
            limits: Limits { memory_max_bytes: Some(32 << 20), ..Limits::default() },
            stop: Stop { signal: "usr1".parse().ok(), timeout: Duration::from_millis(200) },
            mounts: Vec::new(),
            block_devices: Vec::new(),
            plugin_dir: None,
            names: waggon_drivers::Names::default(),
            network: None,
            ports: Vec::new(),
            resolvers: Default::default(),
        }
    }

    fn script(&self, script: &str) -> TaskSpec {
        self.task(1, json!({"command": "sh", "args": ["-c", script]}))
    }

    fn path(&self, path: &str) -> PathBuf {
        self.temp.path().join(path)
    }

    fn stdout(&self) -> String {
        fs::read_to_string(self.path("alloc/logs/t.stdout.0")).unwrap()
    }

    async fn first_line(&self) -> String {
        until(|| self.stdout().contains('\n')).await;
        self.stdout().lines().next().unwrap().to_owned()
    }

    fn edit_record(&self, edit: impl FnOnce(String) -> String) {
        let path = self.runs.join(format!("{}.record", RunId::new("alloc", 1)));
        fs::write(&path, edit(fs::read_to_string(&path).unwrap())).unwrap();
    }

    async fn recover(&self) -> std::io::Result<Found> {
        self.raw_exec().recover(&RunId::new("alloc", 1)).await
    }

    /// Waits until the run is no longer found running.
    async fn ended(&self) -> Exit {
        let mut ticks = tokio::time::interval(Duration::from_millis(5));
        loop {
            match self.recover().await {
                Ok(Found::Ended { exit, .. }) => return exit,
                Ok(Found::Running(_)) | Err(_) => drop(ticks.tick().await),
                Ok(Found::NeverStarted | Found::Rebooted) => panic!("it has no exit"),
            }
        }
    }

    /// Makes the record one of an earlier boot, with no checksums, as release 0.1 wrote them.
    fn reboot(&self) {
        let older = |line: &str| {
            let body = line.rsplit_once(",\"crc\"").unwrap().0;
            body.replace("\"boot\":\"", "\"boot\":\"earlier ") + "}\n"
        };
        self.edit_record(|text| text.lines().map(older).collect());
    }

    async fn stop(self) {
        self.supervisors.stop_spawner().await;
        until(|| self.supervisors.cgroups().unwrap().remove_if_unused()).await;
    }
}

async fn until(mut condition: impl FnMut() -> bool) {
    let mut ticks = tokio::time::interval(Duration::from_millis(2));
    let met = async {
        while !condition() {
            ticks.tick().await;
        }
    };
    tokio::time::timeout(Duration::from_secs(20), met).await.expect("the condition never held");
}

fn is_alive(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

fn kill(pid: &str, signal: rustix::process::Signal) {
    let pid = rustix::process::Pid::from_raw(pid.parse().unwrap()).unwrap();
    rustix::process::kill_process(pid, signal).unwrap();
}

#[tokio::test]
async fn a_task_gives_its_output_and_exit_code() {
    let node = Node::new();
    let task = node.script("echo $GREETING ${PWD##*/}; echo oops >&2; exit 7");
    let exit = node.raw_exec().start(task).await.unwrap().wait().await;
    assert_eq!((exit.code, node.stdout().as_str()), (7, "hello task\n"));
    assert_eq!(fs::read_to_string(node.path("alloc/logs/t.stderr.0")).unwrap(), "oops\n");
    node.raw_exec().forget(&RunId::new("alloc", 1));
    assert_eq!(fs::read_dir(&node.runs).unwrap().count(), 0);
}

#[tokio::test]
async fn mistakes_in_the_config_are_named() {
    let node = Node::new();
    let cases = [
        (json!({"comand": "true"}), "`comand` in the raw_exec config is unknown"),
        (json!({}), "`command` in the raw_exec config is required"),
        (json!({"command": "true", "args": "x"}), "`args` in the raw_exec config must be a list"),
        (json!({"command": "/no/such/tool"}), "cannot find the program \"/no/such/tool\""),
        (json!({"command": "true", "work_dir": "/none"}), "cannot enter /none"),
    ];
    for (run, (config, expected)) in (0..).zip(cases) {
        let error = node.raw_exec().start(node.task(run, config)).await.err().unwrap().to_string();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[tokio::test]
async fn a_daemon_does_not_outlive_its_task_even_without_cgroups() {
    let node = Node::new();
    let task = node.script("(setsid sleep 600 & echo $!); exec sleep 600");
    let handle = node.raw_exec().start(task).await.unwrap();
    let daemon = node.first_line().await;
    assert!(handle.usage().await.unwrap().rss_bytes > 0);
    handle.signal("term".parse().unwrap()).await;
    let exit = handle.wait().await;
    assert_eq!((exit.code, exit.signal, is_alive(&daemon)), (143, 15, false));
}

#[tokio::test]
async fn another_agent_finds_the_task_and_later_its_exit() {
    let mut node = Node::new();
    let task = node.script("trap 'echo bye; exit 9' INT; echo up; sleep 600 & wait");
    let run = task.run.clone();
    drop(node.raw_exec().start(task).await.unwrap());
    node.first_line().await;
    node.supervisors.stop_spawner().await;
    node.supervisors = Supervisors::start(&node.runs, None).unwrap();

    let driver = node.raw_exec();
    let Found::Running(handle) = driver.recover(&run).await.unwrap() else { panic!("not running") };
    handle.signal(Signal::INT).await;
    handle.wait().await;
    let Found::Ended { exit, .. } = driver.recover(&run).await.unwrap() else { panic!("no end") };
    assert_eq!((exit.code, node.stdout().as_str()), (9, "up\nbye\n"));
    assert!(matches!(driver.recover(&RunId::new("alloc", 2)).await, Ok(Found::NeverStarted)));
}

#[tokio::test]
async fn a_task_whose_supervisor_dies_is_stopped_and_fails() {
    let node = Node::new();
    let task = node.script("sleep 600 & echo $PPID $!; wait");
    let handle = node.raw_exec().start(task).await.unwrap();
    let line = node.first_line().await;
    let (supervisor, child) = line.split_once(' ').unwrap();
    kill(supervisor, rustix::process::Signal::KILL);
    assert_eq!(handle.wait().await.lost.unwrap(), "the task's supervisor died");
    until(|| !is_alive(child)).await;
}

#[tokio::test]
async fn a_shutdown_sends_the_kill_signal_then_kills_and_the_exit_is_not_the_tasks_own() {
    use rustix::process::Signal as Raw;
    for then in ["exit 0", ":"] {
        let node = Node::new();
        let script =
            format!("trap 'echo bye; {then}' USR1; echo $PPID; while :; do sleep 9 & wait; done");
        node.raw_exec().start(node.script(&script)).await.unwrap();
        let supervisor = node.first_line().await;
        [Raw::STOP, Raw::TERM, Raw::CONT].into_iter().for_each(|signal| kill(&supervisor, signal));
        let exit = node.ended().await;
        assert!(exit.interrupted && !exit.is_success() && node.stdout().ends_with("bye\n"));
        node.reboot();
        assert!(matches!(node.recover().await, Ok(Found::Rebooted)));
    }
}

#[tokio::test]
async fn a_stray_sigterm_stops_no_task_and_counts_only_if_the_host_then_restarts() {
    let node = Node::new();
    let script = "trap 'exit 0' INT; kill $PPID; echo up; sleep 600 & wait";
    let handle = node.raw_exec().start(node.script(script)).await.unwrap();
    node.first_line().await;
    assert!(matches!(node.recover().await, Ok(Found::Running(_))));
    handle.signal(Signal::INT).await;
    assert!(node.ended().await.is_success());
    node.reboot();
    assert!(matches!(node.recover().await, Ok(Found::Rebooted)));
}

#[tokio::test]
async fn a_task_that_finished_before_the_shutdown_stays_finished() {
    let node = Node::new();
    node.raw_exec().start(node.script("true")).await.unwrap().wait().await;
    node.reboot();
    assert!(node.ended().await.is_success());
}

#[tokio::test]
async fn a_task_with_a_damaged_record_is_taken_back_from_its_supervisor() {
    let edits: [fn(String) -> String; 3] =
        [|it| it.replace("pid", "pie"), |_| "noise\n".into(), |_| String::new()];
    for edit in edits {
        let node = Node::new();
        node.raw_exec().start(node.script("exec sleep 600")).await.unwrap();
        node.edit_record(edit);
        let Ok(Found::Running(handle)) = node.recover().await else { panic!("not running") };
        handle.signal(Signal::INT).await;
        assert_eq!((handle.wait().await.code, node.ended().await.code), (130, 130));
    }
}

#[tokio::test]
async fn a_record_of_a_newer_format_is_an_error_until_its_supervisor_is_gone() {
    let node = Node::new();
    node.raw_exec().start(node.script("echo $$; exec sleep 600")).await.unwrap();
    let task = node.first_line().await;
    node.edit_record(|text| text.replace("\"format\":1", "\"format\":2"));
    assert!(node.recover().await.err().unwrap().to_string().contains(".record has format 2"));
    assert!(node.supervisors.sweep(|_| false).await.is_err() && is_alive(&task));
    node.raw_exec().kill(&RunId::new("alloc", 1)).await;
    assert!(node.ended().await.lost.unwrap().contains("has format 2"));
}

#[tokio::test]
async fn what_a_dead_supervisor_left_is_killed_also_with_no_record() {
    let Some(node) = Node::as_root() else { return };
    let task = node.script("setsid sleep 600 & echo $PPID $!; wait");
    node.raw_exec().start(task).await.unwrap();
    let line = node.first_line().await;
    let (supervisor, daemon) = line.split_once(' ').unwrap();
    node.edit_record(|_| "noise\n".into());
    kill(supervisor, rustix::process::Signal::KILL);
    assert!(node.ended().await.lost.unwrap().contains("is damaged") && !is_alive(daemon));
    node.stop().await;
}

#[tokio::test]
async fn an_isolated_task_sees_no_private_file_even_once_that_is_replaced() {
    let Some(node) = Node::as_root() else { return };
    for dir in ["host/conf.d/deep", "host/tls/more"] {
        fs::create_dir_all(node.path(dir)).unwrap();
    }
    let private = ["host/conf.d/deep/a", "host/agent.hcl", "host/tls/key", "host/tls/more/key"];
    for file in private {
        fs::write(node.path(file), "secret\n").unwrap();
    }
    fs::write(node.path("host/tls/ca"), "public\n").unwrap();
    std::os::unix::fs::symlink("tls/key", node.path("host/link")).unwrap();
    let mut context = node.context();
    let named = ["host/conf.d", "host/link", private[0], private[1], private[3], "none"];
    context.private_paths = named.map(|path| node.path(path)).into();
    // The job has a file of its own in the second, and the third is a private file itself.
    fs::create_dir_all(node.path("task/x/mixed/own")).unwrap();
    context.chroot_env.insert(node.path("host"), "/x/whole".into());
    context.chroot_env.insert(node.path("host/../host"), "/x/mixed".into());
    context.chroot_env.insert(node.path("host/tls/key"), "/x/key".into());
    let script = "trap 'find /x -type f -exec cat {} +; exit' INT; echo up; sleep 600 & wait";
    let handle = driver("exec", context).start(node.script(script)).await.unwrap();
    node.first_line().await;
    for file in private {
        fs::write(node.path("new"), "secret\n").unwrap();
        fs::rename(node.path("new"), node.path(file)).unwrap();
    }
    handle.signal(Signal::INT).await;
    handle.wait().await;
    assert_eq!(node.stdout(), "up\npublic\npublic\n");
    node.stop().await;
}

#[tokio::test]
async fn an_isolated_task_sees_its_own_files_among_the_hosts() {
    let Some(node) = Node::as_root() else { return };
    fs::create_dir(node.path("task/etc")).unwrap();
    fs::write(node.path("task/etc/app.conf"), "own\n").unwrap();
    let script = "id -u; echo $$; cat /etc/app.conf; head -c5 /etc/passwd; echo >/dev/stdout
        grep CapEff /proc/self/status; touch /alloc/logs/a /local/a && echo writable";
    for run in 1..=2 {
        let user = Some(User::find("nobody").unwrap());
        let task = TaskSpec { user, run: RunId::new("alloc", run), ..node.script(script) };
        node.exec().start(task).await.unwrap().wait().await;
    }
    assert_eq!(
        node.stdout(),
        "65534\n2\nown\nroot:\nCapEff:\t0000000000000400\nwritable\n".repeat(2)
    );
    node.stop().await;
}

#[tokio::test]
async fn the_hosts_files_are_read_only_even_for_root_and_its_commands() {
    let Some(node) = Node::as_root() else { return };
    let handle = node.exec().start(node.script("exec sleep 600")).await.unwrap();
    let null = || File::options().read(true).write(true).open("/dev/null").unwrap().into();
    let hidden = format!("test -e {}", node.runs.display());
    for (script, code) in [("test -w /local", 0), ("test -w /usr", 1), (&hidden, 1)] {
        let io = ExecIo { stdin: null(), stdout: null(), stderr: null(), tty: false };
        let exit = handle.exec(["sh", "-c", script].map(String::from).into(), io).await.unwrap();
        assert_eq!(exit.code, code, "{script}");
    }
    handle.signal(Signal::INT).await;
    assert_eq!(handle.wait().await.signal, 2);
    node.stop().await;
}

#[tokio::test]
async fn limits_hold_and_an_oom_kill_is_reported_as_one() {
    let Some(node) = Node::as_root() else { return };
    let core = node.supervisors.cgroups().unwrap().cores().unwrap().pop_last().unwrap();
    let mut task = node.script(
        "grep Cpus_allowed_list /proc/self/status; exec dd if=/dev/zero of=/dev/null bs=200M count=1",
    );
    task.limits.cores = vec![core];
    let exit = node.exec().start(task).await.unwrap().wait().await;
    assert_eq!((exit.code, exit.oom_killed), (137, true));
    assert_eq!(node.stdout(), format!("Cpus_allowed_list:\t{core}\n"));
    node.stop().await;
}
