"""The commands for volumes and plugins: waggon's own, and Nomad's against the same agent."""

import json
import re

import pytest
from jobs import block, group, job, start
from lab import BINARY, Lab, until
from programs import program

from storage.csi_helpers import WRITER, Storage, single, user

HOST_VOLUMES = pytest.mark.beyond("dynamic host volumes came with Nomad 1.10")


@pytest.fixture(scope="module")
def storage():
    """One node with the plugin. Give each job and each volume its own name."""
    with Lab() as lab:
        agent = single(lab)
        yield Storage(lab, agent, [agent])


def runner(agent, binary=BINARY):
    def run(line, *more, check=True, **options):
        env = {"NOMAD_ADDR": agent.url}
        done = agent.host.run(binary, *line.split(), *more, env=env, check=check, **options)
        assert check or done.returncode == 1, done
        return done.stdout + done.stderr

    return run


def csi_file(name, *lines):
    keys = f'id = "{name}"\nname = "{name}"\ntype = "csi"\nplugin_id = "folders"\n'
    return keys + block("capability", **WRITER) + "\n".join(lines) + "\n"


def facts(text):
    return dict(re.findall(r"(?m)^(\w[\w ]*?) += (.*)$", text))


def has_row(text, *cells):
    return any(re.split(r"  +", line)[: len(cells)] == list(cells) for line in text.splitlines())


@pytest.mark.parametrize("name", ["own", "nomad"])
def test_a_csi_volumes_whole_life(storage, name):
    agent = storage.agent
    run = runner(agent, BINARY if name == "own" else program("nomad"))
    options = block("mount_options", fs_type="ext4", mount_flags=["noatime"])
    file = csi_file(name, 'capacity_min = "10 mib"', options, block("secrets", key="sesame"))
    assert (
        run("volume create -", input=file)
        == f"Created external volume disk-{name} with ID {name}\n"
    )
    [alloc] = start(agent, name, *user(name))

    assert has_row(
        run("volume status"), name, name, "default", "folders", "true", WRITER["access_mode"]
    )
    assert has_row(run("volume status -verbose"), f"disk-{name}", "OK", "one")
    shown = run(f"volume status {name[:2]}")
    expected = {
        "External ID": f"disk-{name}",
        "Provider": "folders.example.com",
        "Nodes Healthy": "1",
        "Mount Options": "fs_type: ext4 flags: [REDACTED]",
    }
    assert expected.items() <= facts(shown).items() and has_row(shown, alloc["ID"][:8])
    assert json.loads(run(f"volume status -json {name}"))["Capacity"] == 10 << 20
    assert has_row(run("plugin status"), "folders", "folders.example.com", "1/1", "1/1")
    plugin = run("plugin status -verbose fol")
    assert facts(plugin)["Version"] == "1.0.0" and "  STAGE_UNSTAGE_VOLUME\n" in plugin
    node = run("node status -self -verbose")
    assert facts(node)["CSI Drivers"] == "folders" and has_row(node, name)
    assert has_row(run(f"alloc status -verbose {alloc['ID']}"), "data", name)

    made = run(f"volume snapshot create -secret more=a=b -parameter tier=cold {name} {name}")
    assert has_row(made, f"snap-{name}", f"disk-{name}")
    call = storage.calls(name)[-1]
    assert call["secrets"] == {"key": "sesame", "more": "a=b"} and call["parameters"] == {
        "tier": "cold"
    }
    assert has_row(run("volume snapshot list -plugin folders -secret a=b"), f"snap-{name}")
    run(f"volume snapshot delete -secret a=b folders snap-{name}")
    assert not (storage.root / f"snapshots/snap-{name}").exists()

    assert "in use" in run(f"volume deregister {name}", check=False)
    agent.cli("job", "stop", "-detach", name)
    storage.wait_free(name)
    until(lambda: not agent.get(f"/v1/volume/csi/{name}").get("Attachments"), "the detach")
    run(f"volume deregister {name}")
    assert "No volume" in run(f"volume status {name}", check=False)
    registered = run("volume register -", input=file + f'external_id = "disk-{name}"\n')
    assert registered == f'Volume "{name}" registered\n'
    assert (
        run(f"volume delete -secret last=word {name}") == f'Successfully deleted volume "{name}"!\n'
    )
    assert storage.calls(name)[-1]["secrets"] == {"key": "sesame", "last": "word"}
    assert not (storage.root / f"volumes/disk-{name}").exists()


@pytest.mark.beyond("it has no explain command, and no way to force a detach")
def test_a_detach_that_fails_is_shown_explained_and_can_be_forced(storage):
    agent, run = storage.agent, runner(storage.agent)
    storage.create("stuck")
    [alloc] = start(agent, "stuck", *user("stuck"))
    detach = f"volume detach stuck {alloc['NodeID'][:8]}"
    assert alloc["ID"][:8] in run(detach, check=False)
    storage.fail("ControllerUnpublishVolume@disk-stuck", "shelf 7 is locked")
    agent.cli("job", "stop", "-detach", "stuck")
    until(lambda: "shelf 7 is locked" in run("volume status stuck"), "the plugin's words")
    assert "shelf 7 is locked" in run("explain volume stuck")
    assert "shelf 7 is locked" in runner(agent, program("nomad"))(detach, check=False)
    run(detach, "-force")
    assert agent.get("/v1/volume/csi/stuck")["Attachments"] == []


@pytest.mark.beyond("it takes a prefix to deregister, and names no line of a file")
def test_a_mistake_is_named_and_destroys_nothing(storage):
    run, folder = runner(storage.agent), storage.create("db2")
    for command in ("delete", "deregister"):
        assert "not found" in run(f"volume {command} db", check=False)
    assert folder.exists() and facts(run("status db2"))["Schedulable"] == "true"
    file = storage.agent.host.write("bad.hcl", csi_file("bad", 'capacity_min = "lots"'))
    assert re.search(r"(?s)must be a size.*bad.hcl:9:", run("volume create", file, check=False))
    assert "sesame" not in run("volume delete -secret sesame db2", check=False)


@HOST_VOLUMES
def test_a_host_volumes_whole_life(storage):
    agent, run = storage.agent, runner(storage.agent)
    run("volume init -type host host.hcl")
    assert "exists" in run("volume init -type host host.hcl", check=False)
    made = facts(run("volume create host.hcl"))
    volume, node = made["ID"], made["Node ID"]
    assert (made["Name"], made["State"]) == ("database", "ready")
    assert "already" in run("volume create host.hcl", check=False)
    assert run(f"volume create -detach -id {volume[:8]} host.hcl").endswith(f"ID {volume}\n")
    row = (volume[:8], "database", "default", "mkdir", node[:8], "default", "ready")
    assert has_row(run("volume status"), *row) and has_row(run(f"volume status -node {node}"), *row)
    assert facts(run("node status -self"))["Host Volumes"] == "database"

    blocks = user("database", type="host", sticky=True, access_mode="single-node-single-writer")
    agent.submit(job("keeper", group(*blocks)))
    [alloc] = agent.wait_allocs("keeper")
    assert has_row(run("volume status database"), alloc["ID"][:8])
    assert has_row(run(f"alloc status {alloc['ID']}"), "data", volume, "/data", "false")
    assert alloc["ID"][:8] in run("explain volume database")
    [claim] = json.loads(run("volume claim list -json -job keeper"))
    assert has_row(run("volume claim list"), claim["ID"][:8], "default", "keeper", volume[:8])
    assert run("volume claim list -volume-name other") == "No claims\n"
    assert "in use" in run(f"volume delete -type host {volume[:8]}", check=False)

    agent.cli("job", "stop", "-detach", "keeper")
    agent.wait_allocs("keeper", status="complete")
    run(f"volume claim delete {claim['ID'][:8]}", input="n\n")
    assert agent.get("/v1/volumes/claims")
    run(f"volume claim delete -y {claim['ID'][:8]}")
    assert agent.get("/v1/volumes/claims") == []
    run(f"volume delete -type host {volume[:8]}")
    assert json.loads(run("volume status -type host -json")) == []


@HOST_VOLUMES
def test_a_registered_path_outlasts_its_volume(storage):
    agent, run = storage.agent, runner(storage.agent)
    (folder := agent.host.folder / "archive").mkdir()
    keys = {"type": "host", "name": "archive", "node_id": agent.node()["ID"], "capacity": "1GiB"}
    made = facts(run("volume register -", input=json.dumps(keys | {"host_path": str(folder)})))
    assert (made["Host Path"], made["Capacity"]) == (str(folder), "1.0 GiB")
    run(f"volume delete -type host {made['ID']}")
    assert folder.exists()
