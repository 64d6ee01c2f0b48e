"""What the servers do about a volume when nodes, controllers and leaders fail."""

import os
import re
import signal

import pytest
from jobs import IDLE, block, start, stays, story, wait_output, wait_status
from lab import BINARY, until

from storage.csi_helpers import CONFIG, WRITER, Storage, successor, user

QUICK = block("server", heartbeat_grace="3s", min_heartbeat_ttl="2s")
pytestmark = pytest.mark.beyond("it has no `explain`, and keeps no record of a step")


def test_a_volume_that_no_controller_can_detach_waits_until_the_explained_command_is_run(lab):
    [server], nodes = lab.cluster(1, 2, CONFIG + QUICK)
    lacks = ["--without=PUBLISH_UNPUBLISH_VOLUME", "--without=STAGE_UNSTAGE_VOLUME"]
    folder = Storage(lab, server, nodes, flags=lambda _: lacks).create("db")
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
