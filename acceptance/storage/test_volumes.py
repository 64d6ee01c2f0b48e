"""CSI volumes, on the plugin in csi_plugin.py, and dynamic host volumes. Needs PyPI's grpcio."""

import json
from pathlib import Path

import pytest
from jobs import (
    IDLE,
    NO_RESCHEDULE,
    NO_RESTART,
    batch,
    block,
    exists,
    failures,
    group,
    job,
    start,
    stays,
    story,
    wait_output,
    wait_status,
)
from lab import IS_NOMAD, Lab, until

from storage.csi_helpers import CONFIG, WRITER, Storage, mounts, single, successor, user


@pytest.fixture(scope="module")
def site():
    with Lab() as lab:
        agent = single(lab)
        yield Storage(lab, agent, [agent])


@pytest.fixture
def storage(site):
    """One node with the plugin. Give each job and each volume its own name."""
    yield site
    site.heal()


def test_a_second_job_reads_what_the_first_wrote_and_nothing_stays_claimed(storage):
    agent, folder = storage.agent, storage.create("notes", block("secrets", key="sesame"))
    options = block("mount_options", mount_flags=["noatime"])
    batch(agent, "author", *user("notes", "echo kept > /data/note", options))
    storage.wait_free("notes")
    assert not mounts(agent.host, folder)
    until(lambda: storage.calls("notes")[-1]["call"] == "ControllerUnpublishVolume", "last call")
    calls = {call["call"]: call for call in storage.calls("notes")}
    assert list(calls) == [
        "ControllerPublishVolume",
        "NodeStageVolume",
        "NodePublishVolume",
        "NodeUnpublishVolume",
        "NodeUnstageVolume",
        "ControllerUnpublishVolume",
    ]
    assert calls["NodeStageVolume"]["secrets"] == {"key": "sesame"}
    assert calls["NodeStageVolume"]["capability"]["flags"] == ["noatime"]
    assert "sesame" not in json.dumps(agent.get("/v1/volume/csi/notes"))

    wait_output(agent, batch(agent, "reader", *user("notes", "cat /data/note")), "kept")
    storage.wait_free("notes")
    agent.cli("volume", "delete", "notes")
    assert not folder.exists()


def test_a_drain_moves_a_volume_with_its_data_and_never_mounts_it_twice(lab):
    [server], nodes = lab.cluster(1, 2, CONFIG)
    storage = Storage(lab, server, nodes)
    storage.create("db")
    # It writes once more as it stops, so the volume must stay until then.
    script = "trap 'sleep 1; echo stop >> /data/log; exit' INT TERM; echo start >> /data/log"
    [old] = start(server, "db", *user("db", script + "; cat /data/log; sleep 600 & wait"))
    wait_output(server, old, "start")
    server.cli("node", "drain", "-enable", "-yes", "-detach", old["NodeID"])
    new = successor(server, old)
    assert new["NodeID"] != old["NodeID"]
    assert wait_output(server, new, "start", times=2) == "start\nstop\nstart\n"
    steps = [(call["call"], call["node"]) for call in storage.calls("db")]
    left, came = ("NodeUnstageVolume", old["NodeName"]), ("NodeStageVolume", new["NodeName"])
    assert steps.index(left) < steps.index(came)
    assert storage.attached("db") == {new["NodeName"]}
    until(lambda: not server.allocs(f"plugin-{old['NodeName']}", "running"), "end of the plugin")


@pytest.mark.beyond("a lost node's claim stays until garbage is collected")
def test_a_lost_nodes_volume_moves_only_once_the_controller_has_detached_it(lab):
    quick = block("server", heartbeat_grace="3s", min_heartbeat_ttl="2s")
    [server], nodes = lab.cluster(1, 2, CONFIG + quick)
    storage = Storage(lab, server, nodes)
    storage.create("db")
    [old] = start(server, "db", *user("db", f"echo row >> /data/log; cat /data/log; {IDLE}"))
    wait_output(server, old, "row")
    storage.fail("ControllerUnpublishVolume")
    next(node for node in nodes if node.host.name == old["NodeName"]).host.power_off()
    wait_status(server, old, "lost")
    until(lambda: storage.calls("db", failed=True), "an attempt to detach", 45)

    def unmoved():
        calls = storage.calls("db") + storage.calls("db", failed=True)
        return {call["node"] for call in calls} <= {old["NodeName"], ""}

    stays(unmoved, "no other node is given the volume", 5)
    storage.heal()
    new = successor(server, old)
    wait_output(server, new, "row", times=2)
    assert storage.attached("db") == {new["NodeName"]}


@pytest.mark.skipif(IS_NOMAD, reason="passes only at times: it may stage with no publish context")
def test_after_a_reboot_a_task_waits_for_its_plugin_and_is_not_charged_a_restart(lab):
    agent = single(lab)
    storage = Storage(lab, agent, [agent])
    folder = storage.create("db")
    blocks = user("db", f"echo boot >> /data/log; echo written; {IDLE}")
    [alloc] = start(agent, "db", NO_RESTART, NO_RESCHEDULE, *blocks)
    wait_output(agent, alloc, "written")
    agent.host.power_off()
    agent.host.power_on()
    agent.start().wait_ready()
    until(lambda: (folder / "log").read_text() == "boot\nboot\n", "a line on the volume", 60)
    until(lambda: [a["ID"] for a in agent.allocs("db", "running")] == [alloc["ID"]], "the same one")


def test_a_volume_has_one_writer_at_a_time(storage):
    agent, folder = storage.agent, storage.create("ledger")
    start(agent, "first", *user("ledger", f"echo first >> /data/log; {IDLE}"))
    until((folder / "log").exists, "the first line")
    agent.submit(job("second", group(*user("ledger", f"echo second >> /data/log; {IDLE}"))))
    stays(lambda: (folder / "log").read_text() == "first\n", "one writer", 4)
    assert not agent.allocs("second", "running")

    agent.cli("job", "stop", "-detach", "first")

    def took_over():
        if IS_NOMAD:  # It may miss the release.
            agent.put("/v1/job/second/evaluate", {"JobID": "second"})
        return (folder / "log").read_text() == "first\nsecond\n"

    until(took_over, "the second line", 90, every=2)


def test_per_alloc_gives_each_index_its_own_volume_also_after_a_replacement(storage):
    agent, folders = storage.agent, [storage.create(f"shard[{index}]") for index in range(2)]
    script = f"echo $NOMAD_ALLOC_INDEX >> /data/log; echo written; {IDLE}"
    allocs = start(agent, "shards", *user("shard", script, per_alloc=True), count=2)
    for alloc in allocs:
        wait_output(agent, alloc, "written")
    [last] = [alloc for alloc in allocs if alloc["Name"].endswith("[1]")]
    agent.cli("alloc", "stop", "-detach", last["ID"])
    wanted = ["0\n", "1\n1\n"]
    until(lambda: [(f / "log").read_text() for f in folders] == wanted, "each one's lines", 90)


def test_a_failed_unmount_is_retried_and_no_clean_up_touches_the_data(storage):
    agent, folder = storage.agent, storage.create("precious")
    [alloc] = start(agent, "keeper", *user("precious", f"echo gold > /data/bar; echo ok; {IDLE}"))
    wait_output(agent, alloc, "ok")
    storage.fail("NodeUnpublishVolume")
    agent.cli("job", "stop", "-detach", "-purge", "keeper")
    until(lambda: len(storage.calls("precious", failed=True)) > 1, "a second attempt", 60)

    def whole():
        agent.put("/v1/system/gc")
        agent.get("/v1/client/gc")
        return (folder / "bar").read_text() == "gold\n"

    stays(whole, "the data is whole", 3)
    assert mounts(agent.host, folder)
    storage.heal()
    until(lambda: not mounts(agent.host, folder), "the unmount", 90)
    storage.wait_free("precious")
    until(lambda: whole() and not exists(agent, alloc, "alloc"), "collection", every=1)
    wait_output(agent, batch(agent, "heir", *user("precious", "cat /data/bar")), "gold")


def test_a_plugins_error_reaches_the_task_in_its_own_words(storage):
    agent, folder = storage.agent, storage.create("broken")
    storage.fail("NodeStageVolume", "shelf 7 has no power")
    agent.submit(job("unlucky", group(NO_RESCHEDULE, *user("broken", "touch /data/ran"))))
    [alloc] = until(lambda: agent.allocs("unlucky"), "allocation")
    until(lambda: "shelf 7 has no power" in story(agent, alloc), "the plugin's words")
    agent.cli("job", "stop", "-detach", "unlucky")
    storage.wait_free("broken")  # The attachment, which did succeed, is undone.
    assert not (folder / "ran").exists()


@pytest.mark.beyond("the job stays blocked once its volume exists")
def test_a_job_that_waits_for_a_volume_starts_when_it_appears(lab):
    agent = single(lab)
    storage = Storage(lab, agent, [agent])
    agent.submit(job("early", group(*user("late"))))
    failures(agent, "early")
    stays(lambda: not agent.allocs("early"), "nothing is placed")
    storage.create("late")
    agent.wait_allocs("early", timeout=20)


@pytest.mark.beyond("the plugin is told to delete the volume before its claims are looked at")
def test_deleting_a_volume_in_use_is_refused_and_names_the_user(storage):
    agent, folder = storage.agent, storage.create("busy")
    [alloc] = start(agent, "tenant", *user("busy", f"echo mine > /data/file; echo ok; {IDLE}"))
    wait_output(agent, alloc, "ok")
    done = agent.cli("volume", "delete", "busy", check=False)
    assert done.returncode and (folder / "file").exists()
    assert any(name in done.stdout + done.stderr for name in ("tenant", alloc["ID"][:8]))


def create_host_volume(agent, name, plugin, *lines):
    """Returns the new volume once it is ready."""
    known = {volume["ID"] for volume in agent.get("/v1/volumes?type=host")}
    keys = f'name = "{name}"\ntype = "host"\nplugin_id = "{plugin}"\n'
    spec = keys + block("capability", **WRITER) + "\n".join(lines) + "\n"
    agent.cli("volume", "create", agent.host.write("volume.hcl", spec))
    [new] = {volume["ID"] for volume in agent.get("/v1/volumes?type=host")} - known
    until(lambda: agent.get(f"/v1/volume/host/{new}")["State"] == "ready", "ready volume")
    return agent.get(f"/v1/volume/host/{new}")


FOR_NOBODY = block("parameters", mode="0750", uid="65534", gid="65534")


@pytest.mark.beyond("dynamic host volumes came with Nomad 1.10")
def test_a_host_volume_is_made_on_a_running_node_and_outlasts_a_reboot(lab):
    agent = single(lab)
    volume = create_host_volume(agent, "db", "mkdir", FOR_NOBODY)
    folder = Path(volume["HostPath"])
    assert (folder.stat().st_mode & 0o777, folder.stat().st_uid) == (0o750, 65534)
    batch(agent, "author", *user("db", "echo kept > /data/row", type="host"))

    agent.host.power_off()
    agent.host.power_on()
    agent.start().wait_ready()
    [alloc] = start(agent, "reader", *user("db", f"cat /data/row; {IDLE}", type="host"))
    wait_output(agent, alloc, "kept")
    delete = ("volume", "delete", "-type=host", volume["ID"])
    assert agent.cli(*delete, check=False).returncode and (folder / "row").exists()

    agent.cli("job", "stop", "-detach", "reader")
    wait_status(agent, alloc, "complete")
    agent.cli(*delete)
    until(lambda: not folder.exists() and not agent.get("/v1/volumes?type=host"), "deletion")


HOST_PLUGIN = """#!/bin/sh
folder=$DHV_VOLUMES_DIR/$DHV_VOLUME_ID
case $1:$DHV_VOLUME_NAME in
  fingerprint:*) echo '{"version": "0.0.1"}' ;;
  create:huge) echo '{"error": "the pool is full"}'; exit 1 ;;
  create:*)
    mkdir -p -m 777 "$folder"
    echo "$DHV_PARAMETERS" > "$folder/parameters"
    echo '{"path": "'"$folder"'", "bytes": '"$DHV_CAPACITY_MIN_BYTES}" ;;
  delete:*) [ ! -d "$DHV_CREATED_PATH" ] || mv "$DHV_CREATED_PATH" "$DHV_PLUGIN_DIR/../deleted" ;;
esac
"""


@pytest.mark.beyond("dynamic host volumes came with Nomad 1.10")
def test_a_program_of_the_operators_makes_and_deletes_host_volumes(lab):
    host = lab.host("one")
    (host.folder / "plugins").mkdir()
    host.write("plugins/pool", HOST_PLUGIN).chmod(0o755)
    config = CONFIG + block("client", host_volume_plugin_dir=str(host.folder / "plugins"))
    agent = host.agent(config, server=True, client=True).wait_ready()
    size = 'capacity_min = "10MiB"\ncapacity_max = "20MiB"'
    volume = create_host_volume(agent, "cache", "pool", size, block("parameters", tier="fast"))
    assert volume["CapacityBytes"] == 10 << 20
    alloc = batch(agent, "reader", *user("cache", "cat /data/parameters", type="host"))
    assert json.loads(wait_output(agent, alloc, "}")) == {"tier": "fast"}
    with pytest.raises(AssertionError, match="the pool is full"):
        create_host_volume(agent, "huge", "pool", size)
    agent.cli("volume", "delete", "-type=host", volume["ID"])
    until((host.folder / "deleted/parameters").exists, "the plugin's delete")
