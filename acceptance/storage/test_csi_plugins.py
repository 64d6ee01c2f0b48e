"""A node's part in CSI, on a plugin that is told to misbehave. Needs PyPI's grpcio."""

import signal

import pytest
from jobs import (
    IDLE,
    NO_RESCHEDULE,
    NO_RESTART,
    batch,
    block,
    events,
    group,
    job,
    start,
    state,
    story,
    task,
    wait_output,
    wait_status,
)
from lab import Agent, Lab, until
from marks import NOT_TRIED_ON_NOMAD

from storage.csi_helpers import (
    CONFIG,
    Storage,
    mounts,
    on_node,
    plugin_task,
    single,
    user,
)

BLOCK = {"access_mode": "single-node-writer", "attachment_mode": "block-device"}
SHARED = {"access_mode": "multi-node-multi-writer", "attachment_mode": "file-system"}


@pytest.fixture(scope="module")
def site():
    """One node, on which the controller is a task of its own."""
    with Lab() as lab:
        agent = single(lab)
        yield Storage(lab, agent, [agent], agent, lambda _: ["--topology=rack=r1"])


@pytest.fixture
def storage(site):
    yield site
    site.heal()


def submit(agent, name, *blocks):
    agent.submit(job(name, group(NO_RESTART, NO_RESCHEDULE, *blocks)))
    return until(lambda: agent.allocs(name), "allocation")[0]


def test_a_snapshot_and_a_clone_start_from_the_volumes_data(storage):
    agent = storage.agent
    place = block(
        "topology_request", block("required", block("topology", block("segments", rack="r1")))
    )
    storage.create("origin", place)
    batch(agent, "origin", *user("origin", "echo first > /data/row"))
    agent.cli("volume", "snapshot", "create", "origin", "monday")
    assert (
        "snap-monday"
        in agent.cli("volume", "snapshot", "list", "-verbose", "-plugin", "folders").stdout
    )
    for name, key in (
        ("restored", 'snapshot_id = "snap-monday"'),
        ("twin", 'clone_id = "disk-origin"'),
    ):
        storage.create(name, key + "\n")
        wait_output(agent, batch(agent, name, *user(name, "cat /data/row")), "first")
    agent.cli("volume", "snapshot", "delete", "folders", "snap-monday")
    assert not (storage.root / "snapshots/snap-monday").exists()
    page = agent.get("/v1/volumes/external?plugin_id=folders&per_page=2")
    assert len(page["Volumes"]) == 2 and page["NextToken"]


@pytest.mark.beyond("volumes grow since Nomad 1.7")
def test_a_volume_in_use_grows_at_its_controller_and_on_its_node(storage):
    storage.create("growing", 'capacity_min = "1GiB"\n')
    start(storage.agent, "growing", *user("growing"))
    storage.create("growing", 'capacity_min = "2GiB"\n')

    def sizes():
        return {c["call"]: c["size"] for c in storage.calls("growing") if "Expand" in c["call"]}

    until(lambda: sizes() == {"ControllerExpandVolume": 2 << 30, "NodeExpandVolume": 2 << 30})


@pytest.mark.beyond("an exec task may not open the device")
@pytest.mark.parametrize("path", ["/data", "/dev/xvda"])
def test_a_task_writes_to_a_block_device(storage, path):
    name = "raw" + path.replace("/", "-")
    folder = storage.create(name, 'capacity_min = "1MiB"\n', modes=BLOCK)
    script = f"test -b {path} && printf sector | busybox dd of={path} conv=fsync"
    batch(storage.agent, name, *user(name, script, at=path, **BLOCK))
    storage.wait_free(name)
    assert (folder / "disk").read_bytes().startswith(b"sector")


def test_a_reader_cannot_write_and_its_end_leaves_the_writer_its_volume(storage):
    agent, folder = storage.agent, storage.create("common", modes=SHARED)
    script = f"echo row > /data/file; echo ok; {IDLE}"
    [writer] = start(agent, "writer", *user("common", script, **SHARED))
    wait_output(agent, writer, "ok")
    blocks = user("common", "cat /data/file; ! touch /data/other", read_only=True, **SHARED)
    wait_output(agent, batch(agent, "looker", *blocks), "row")
    until(lambda: not agent.get("/v1/volume/csi/common")["ReadAllocs"], "the reader's release", 60)
    assert [path for path in mounts(agent.host, folder) if writer["ID"] in path]
    assert storage.attached("common")


@NOT_TRIED_ON_NOMAD
def test_a_hung_call_holds_up_neither_other_volumes_nor_the_end_of_its_allocation(storage):
    agent, folder = storage.agent, storage.create("stuck")
    storage.order("hang", "NodePublishVolume@disk-stuck")
    after = task("true", block("lifecycle", hook="poststop"), name="after")
    alloc = submit(agent, "stuck", *user("stuck", "touch /data/ran"), after)
    storage.wait_hanging("NodePublishVolume@disk-stuck")
    storage.create("free")
    batch(agent, "free", *user("free", "touch /data/ran"))
    agent.cli("job", "stop", "-detach", "stuck")
    wait_status(agent, alloc, "failed")
    assert "its volumes are not mounted" in story(agent, alloc, "after")
    assert storage.attached("stuck")
    storage.heal()
    storage.wait_free("stuck")
    assert not mounts(agent.host, folder) and not (folder / "ran").exists()
    assert not storage.calls("stuck", failed=True), "the undo ran beside the call"


@NOT_TRIED_ON_NOMAD
@pytest.mark.parametrize(
    "order, call, words",
    [
        ("flood", "NodeStageVolume", "its reply has more than"),
        ("lie", "NodePublishVolume", "nothing is mounted"),
        ("fail", "ControllerPublishVolume", "key *** is wrong"),
    ],
)
def test_a_task_waits_and_says_why_until_its_plugin_behaves(storage, order, call, words):
    agent, folder = storage.agent, storage.create(order, block("secrets", key="sesame"))
    storage.order(order, call, "key sesame is wrong")
    alloc = submit(agent, order, *user(order, f"touch /data/ran; {IDLE}"))
    until(lambda: words in story(agent, alloc), words)
    assert state(agent, alloc)["State"] == "pending"
    storage.heal()
    until((folder / "ran").exists, "the task's start", 60)
    assert story(agent, alloc).count(words) == 1
    assert agent.host.run(
        "grep", "-rlD", "skip", "sesame", "data/client", "agent.log", check=False
    ).returncode


@NOT_TRIED_ON_NOMAD
def test_a_plugin_that_crashes_at_each_call_costs_the_task_nothing(storage):
    agent, folder = storage.agent, storage.create("shaky")
    for step in ("Stage", "Publish", "Unpublish", "Unstage"):
        storage.order("crash", f"Node{step}Volume@disk-shaky", "after")
    alloc = batch(agent, "shaky", *user("shaky", "echo once >> /data/log"))
    storage.wait_free("shaky")
    assert (folder / "log").read_text() == "once\n" and state(agent, alloc)["Restarts"] == 0
    assert not mounts(agent.host, folder) and not list((storage.root / "crash").iterdir())


@NOT_TRIED_ON_NOMAD
def test_an_agent_that_is_killed_at_each_call_finishes_the_work(storage):
    agent, folder = storage.agent, storage.create("brave")
    calls = [f"Node{s}Volume@disk-brave" for s in ("Stage", "Publish", "Unpublish", "Unstage")]
    for call in calls:
        storage.order("hang", call)
    blocks = user("brave", "echo once >> /data/log")
    agent.submit(job("brave", group(NO_RESTART, NO_RESCHEDULE, *blocks), type="batch"))
    for call in calls:
        storage.wait_hanging(call)
        agent.stop(signal.SIGKILL)
        (storage.root / "hang" / call).unlink()
        agent.start().wait_ready()
    storage.wait_free("brave")
    assert (folder / "log").read_text() == "once\n" and not mounts(agent.host, folder)
    [plugin] = agent.allocs("plugin-one", "running")
    assert state(agent, plugin)["Events"][-1]["Type"] == "Plugin became healthy"


@NOT_TRIED_ON_NOMAD
def test_a_volumes_id_stays_one_part_of_a_path(storage):
    agent, name = storage.agent, "../../a b,$(c)"
    keys = f'id = "{name}"\nname = "odd"\ntype = "csi"\nplugin_id = "folders"\n'
    agent.cli("volume", "create", agent.host.write("odd.hcl", keys + block("capability", **SHARED)))
    batch(agent, "odd", *user(name, "touch /data/ran", **SHARED))
    [staged] = [
        call["staging"] for call in storage.calls("odd") if call["call"] == "NodeStageVolume"
    ]
    assert "/node/folders/staging/default/..%2F..%2Fa%20b%2C%24%28c%29/" in staged


def test_a_plugin_that_neither_attaches_nor_stages_is_only_asked_to_publish(storage):
    agent, lacks = storage.agent, ["--without=CONTROLLER_SERVICE", "--without=STAGE_UNSTAGE_VOLUME"]
    plugin = plugin_task(storage.root, agent, *lacks, type="node", id="plain")
    agent.submit(on_node(agent, "plain-plugin", plugin))
    storage.wait_healthy(controllers=0, id="plain")
    (folder := storage.root / "volumes/disk-plain").mkdir()
    folder.chmod(0o777)
    keys = 'id = "plain"\nname = "plain"\ntype = "csi"\nplugin_id = "plain"\n'
    spec = keys + 'external_id = "disk-plain"\n' + block("capability", **SHARED)
    agent.cli("volume", "register", agent.host.write("plain.hcl", spec))
    batch(agent, "plain", *user("plain", "touch /data/ran", **SHARED))
    storage.wait_free("plain")
    calls = {call["call"] for call in storage.calls("plain")}
    assert (folder / "ran").exists() and calls == {"NodePublishVolume", "NodeUnpublishVolume"}


def test_a_plugin_that_never_answers_is_stopped_after_its_health_timeout(storage):
    mute = task(IDLE, block("csi_plugin", id="mute", type="node", health_timeout="1s"))
    alloc = submit(storage.agent, "mute", mute)
    wait_status(storage.agent, alloc, "failed")
    assert "health" in story(storage.agent, alloc) and "1s" in story(storage.agent, alloc)


@NOT_TRIED_ON_NOMAD
def test_a_task_restarts_on_its_volume_with_no_server_and_no_plugin(lab):
    [server], [node] = lab.cluster(1, 1, CONFIG)
    storage = Storage(lab, server, [node])
    folder = storage.create("db")
    script = "echo run >> /data/log; until rm /data/quit; do busybox sleep 0.1; done"
    start(server, "db", block("restart", delay="0s"), *user("db", script))
    until((folder / "log").exists, "the first run")
    server.cli("job", "stop", "-detach", "plugin-client0")
    server.wait_allocs("plugin-client0", status="complete")
    server.stop(signal.SIGKILL)
    (folder / "quit").touch()
    until(lambda: (folder / "log").read_text() == "run\nrun\n", "the second run")


@pytest.mark.beyond("the socket's path is longer than the kernel allows")
def test_a_plugin_works_below_a_deep_data_directory_on_a_private_mount(lab):
    host = lab.host("one")
    host.run("sh", "-ec", "mount -t tmpfs lab /run; mkdir /run/netns; mount --make-rprivate /")
    deep = host.folder / ("deep-" * 20)
    agent = host.agent(f'data_dir = "{deep}"\n{CONFIG}', server=True, client=True).wait_ready()
    agent.data_dir, storage = deep, Storage(lab, agent, [])
    agent.submit(on_node(agent, "plugin", plugin_task(storage.root, agent)))
    [plugin] = agent.wait_allocs("plugin")
    until(lambda: events(agent, plugin, "Plugin became healthy"), "a healthy plugin", 20)
    storage.wait_healthy()
    folder = storage.create("db")
    batch(agent, "db", *user("db", "touch /data/ran"))
    assert (folder / "ran").exists()
    storage.wait_free("db")
    agent.cli("job", "stop", "-detach", "plugin")
    # A plugin of another user can make its socket too, though the agent's directory is private.
    script = 'touch "$(echo $CSI_ENDPOINT | cut -c8-)"'
    batch(
        agent, "other", task(script, block("csi_plugin", id="b", type="controller"), user="nobody")
    )
    until(lambda: not host.run("ls", "/run/waggon-csi").stdout, "removal of the socket")


@NOT_TRIED_ON_NOMAD
def test_a_dev_agent_that_ends_leaves_the_data_of_a_volume_that_it_cannot_unmount(lab):
    """It stops the plugin last, so a volume that can be unmounted is."""
    host = lab.host("laptop")
    agent = (
        Agent(host, CONFIG, server=True, client=True).start("-dev", f"-bind={host.ip}").wait_ready()
    )
    storage = Storage(lab, agent, [agent])
    folders = [storage.create(name) for name in ("stuck", "free")]
    for name in ("stuck", "free"):
        [alloc] = start(agent, name, *user(name, f"echo gold > /data/bar; echo ok; {IDLE}"))
        wait_output(agent, alloc, "ok")
    storage.fail("NodeUnpublishVolume@disk-stuck")
    agent.stop()
    assert [(folder / "bar").read_text() for folder in folders] == ["gold\n"] * 2
    assert "NodeUnstageVolume" in [call["call"] for call in storage.calls("free")]
    assert not list(agent.data_dir.iterdir()) and not mounts(host, folders[0])
