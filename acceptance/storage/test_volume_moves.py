"""What the servers do about a volume when nodes, controllers and leaders fail."""

import os
import re
import signal

import pytest
from jobs import IDLE, block, constraint, group, job, start, stays, story, wait_output, wait_status
from lab import BINARY, IS_NOMAD, until

from storage.csi_helpers import CONFIG, WRITER, Storage, mounts, single, successor, user

QUICK = block("server", heartbeat_grace="3s", min_heartbeat_ttl="2s")
ATTACHES_NOTHING = ["--without=PUBLISH_UNPUBLISH_VOLUME", "--without=STAGE_UNSTAGE_VOLUME"]
pytestmark = pytest.mark.skipif(IS_NOMAD, reason="it has no `explain` and no dynamic host volumes")


def test_a_volume_that_no_controller_can_detach_waits_until_the_explained_command_is_run(lab):
    [server], nodes = lab.cluster(1, 2, CONFIG + QUICK)
    folder = Storage(lab, server, nodes, flags=lambda _: ATTACHES_NOTHING).create("db")
    [old] = start(server, "db", *user("db", f"echo row >> /data/log; cat /data/log; {IDLE}"))
    wait_output(server, old, "row")
    refusal = server.cli("volume", "detach", "db", old["NodeID"], check=False)
    assert refusal.returncode and old["ID"][:8] in refusal.stderr

    next(node for node in nodes if node.host.name == old["NodeName"]).host.power_off()
    wait_status(server, old, "lost")
    [heir] = until(lambda: server.allocs("db", "pending"), "a replacement")
    until(lambda: "may still be using it" in story(server, heir), "the reason in its events")
    server.put("/v1/system/gc")
    stays(lambda: (folder / "log").read_text() == "row\n", "no second writer")
    [command] = {
        re.search("`waggon (volume detach .*?)`", server.cli("explain", kind, "db").stdout)[1]
        for kind in ("job", "volume")
    }
    server.cli(*command.split())
    wait_output(server, successor(server, old), "row", times=2)


def test_a_new_leader_finishes_a_creation_and_a_deletion_whose_answers_were_lost(lab):
    [server], [node] = lab.cluster(1, 1, CONFIG)
    storage = Storage(lab, server, [node])
    keys = 'id = "db"\nname = "db"\ntype = "csi"\nplugin_id = "folders"\n'
    keys += block("capability", **WRITER) + block("secrets", key="open sesame")
    folder = storage.root / "volumes/disk-db"

    def interrupt(call, *command):
        storage.order("hang", call)
        caller = server.host.spawn(BINARY, "volume", *command, log="volume.log")
        storage.wait_hanging(call)
        server.stop(signal.SIGKILL)
        caller.wait(60)
        storage.heal()
        server.start().wait_ready()

    interrupt("CreateVolume", "create", server.host.write("db.hcl", keys))
    until(lambda: server.get("/v1/volume/csi/db")["ExternalID"] == folder.name, "the creation", 60)
    stored = b"".join(it.read_bytes() for it in server.data_dir.rglob("*") if it.is_file())
    assert b"folders" in stored and b"open sesame" not in stored

    [first] = server.get("/v1/operator/keyring/keys")
    server.cli("operator", "root", "keyring", "rotate", "-full")
    server.cli("operator", "root", "keyring", "remove", first["KeyID"])
    interrupt("DeleteVolume", "delete", "db")
    until(lambda: not server.get("/v1/volumes?type=csi"), "the deletion", 60)
    assert not folder.exists()
    assert storage.calls("db")[-1]["secrets"] == {"key": "open sesame"}


def test_a_sticky_group_keeps_its_host_volume_and_a_new_plugin_needs_no_restart(lab):
    [server], nodes = lab.cluster(1, 2, CONFIG + QUICK)
    spec = 'type = "host"\nname = "db"\nplugin_id = "mkdir"\n' + block("parameters", mode="0777")
    for _ in nodes:
        server.cli("volume", "create", server.host.write("db.hcl", spec))
    refusal = server.cli("volume", "create", server.host.folder / "db.hcl", check=False)
    assert 'it has a host volume "db" already (2)' in refusal.stderr

    script = f"echo row >> /data/log; cat /data/log; {IDLE}"
    [old] = start(server, "db", *user("db", script, type="host", sticky=True))
    wait_output(server, old, "row")
    home = next(node for node in nodes if node.host.name == old["NodeName"])
    home.host.power_off()
    wait_status(server, old, "lost")
    until(lambda: "is sticky" in server.cli("explain", "job", "db").stdout, "the reason")
    [claim] = server.get("/v1/volumes/claims")
    assert server.get(f"/v1/volume/host/{claim['VolumeID']}")["State"] == "unavailable"
    assert server.cli("volume", "delete", "-type=host", claim["VolumeID"], check=False).returncode
    home.host.power_on()
    home.start().wait_ready()
    wait_output(server, successor(server, old), "row", times=2)

    (plugins := home.data_dir / "host_volume_plugins").mkdir()
    (plugins / "late").write_text("""#!/bin/sh\necho '{"version": "2.0"}'\n""")
    (plugins / "late").chmod(0o755)
    os.kill(home.pid, signal.SIGHUP)
    attribute = "plugins.host_volume.late.version"
    until(lambda: home.node()["Attributes"].get(attribute) == "2.0", "the new plugin")


def writer(name, **keys):
    """A group that logs its start and, two seconds after it is told to stop, its end."""
    last_words = f"sleep 2; echo {name} ends >> /data/log; exit"
    script = f"trap '{last_words}' INT TERM; echo {name} starts >> /data/log; sleep 600 & wait"
    return user("db", script, **keys)


def on(node):
    return constraint("${node.unique.name}", "=", node.host.name)


def wait_log(folder, *lines):
    def written():
        found = (folder / "log").read_text().splitlines()
        return len(found) >= len(lines) and found

    assert until(written, "the writers' lines", 90) == list(lines)


@pytest.mark.parametrize("flags", [[], ATTACHES_NOTHING], ids=["attaching", "like NFS"])
def test_a_restore_that_forgets_a_mount_gives_no_second_writer(lab, flags):
    [server], nodes = lab.cluster(1, 2, CONFIG)
    folder = Storage(lab, server, nodes, flags=lambda _: flags).create("db")
    server.cli("operator", "snapshot", "save", snapshot := server.host.folder / "early.snap")
    start(server, "db", on(nodes[0]), *writer("old"))
    wait_log(folder, "old starts")
    with nodes[0].frozen():
        server.cli("operator", "snapshot", "restore", snapshot)
        server.submit(job("db", group(on(nodes[1]), *writer("new"))))
        [heir] = until(lambda: server.allocs("db"), "an allocation")
        until(lambda: "Waiting for volume" in story(server, heir), "its wait")
    wait_log(folder, "old starts", "old ends", "new starts")


def test_a_host_volumes_next_writer_waits_for_a_lost_one_that_still_runs(lab):
    [server], [node] = lab.cluster(1, 1, CONFIG + QUICK)
    modes = {"access_mode": "single-node-single-writer", "attachment_mode": "file-system"}
    spec = 'type = "host"\nname = "db"\n' + block("parameters", mode="0777")
    server.cli("volume", "create", server.host.write("db.hcl", spec + block("capability", **modes)))
    [folder] = (node.data_dir / "host_volumes").iterdir()
    [old] = start(server, "old", *writer("old", type="host", **modes))
    wait_log(folder, "old starts")
    with node.frozen():
        wait_status(server, old, "lost")
        server.cli("job", "stop", "-detach", "old")
        server.submit(job("new", group(*writer("new", type="host", **modes))))
    wait_log(folder, "old starts", "old ends", "new starts")


def test_a_lost_node_that_returns_without_its_plugin_lets_its_volume_go(lab):
    [server], nodes = lab.cluster(1, 2, CONFIG + QUICK)
    folder = Storage(lab, server, nodes, flags=lambda _: ATTACHES_NOTHING).create("db")
    [old] = start(server, "db", *writer("one"))
    wait_log(folder, "one starts")
    home = next(node for node in nodes if node.host.name == old["NodeName"])
    with home.frozen():
        wait_status(server, old, "lost")
        server.cli("node", "eligibility", "-disable", old["NodeID"])
    wait_log(folder, "one starts", "one ends", "one starts")
    assert not mounts(home.host, folder)


def test_a_node_that_hangs_keeps_a_shared_volume_from_no_other(lab):
    [server], nodes = lab.cluster(1, 2, CONFIG)
    modes = {**WRITER, "access_mode": "multi-node-multi-writer"}
    storage = Storage(lab, server, nodes)
    storage.create("db", modes=modes)
    start(server, "first", on(nodes[0]), *user("db", **modes))
    storage.order("hang", "NodeUnpublishVolume")
    server.cli("job", "stop", "-detach", "first")
    server.wait_allocs("first", status="complete")
    start(server, "second", on(nodes[1]), *user("db", **modes))


def test_an_attachment_that_a_reboot_has_dropped_is_made_again(lab):
    agent = single(lab)
    storage = Storage(lab, agent, [agent])
    folder = storage.create("db")
    start(agent, "db", *writer("one"))
    wait_log(folder, "one starts")
    agent.host.power_off()
    (storage.root / "attached/disk-db@one").unlink()
    agent.host.power_on()
    agent.start()
    wait_log(folder, "one starts", "one starts")
