"""Ember-CSI, a plugin that others wrote, on loop devices with real file systems."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from jobs import batch, block, group, job, task, wait_output
from lab import IS_NOMAD, until

from storage.csi_helpers import CONFIG, WRITER

PEERS = Path(os.environ.get("PEERS_DIR", Path.home() / ".cache/waggon/peers"))
# A new file system is root's.
AS_ROOT = 'client { options = { "user.denylist" = "none" } }'
SNAPSHOT = {"SourceVolumeID": "notes", "PluginID": "ember", "Name": "monday"}


def ember_job(agent):
    home = agent.host.folder / "ember"
    for folder in ("bin", "disks", "state"):
        (home / folder).mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("ember_disks.py"), home)
    # Without udev, the real lsblk sees no file system, and Ember would format at every mount.
    lsblk = '#!/bin/sh\nblkid -p -o value -s TYPE "$2" || true\n'
    agent.host.write("ember/bin/lsblk", lsblk).chmod(0o755)
    settings = {
        "PERSISTENCE": {"storage": "db", "connection": f"sqlite:///{home}/db"},
        "BACKEND": {"volume_backend_name": "files", "volume_driver": "ember_disks.Driver"},
        "EMBER": {"root_helper": "env", "state_path": str(home / "state")},
    }
    env = block(
        "env",
        CSI_MODE="all",
        X_CSI_SPEC_VERSION="1.1",
        PYTHONPATH=str(home),
        PATH=f"{home}/bin:/usr/sbin:/usr/bin",
        DISKS=str(home / "disks"),
        **{f"X_CSI_{name}_CONFIG": json.dumps(value) for name, value in settings.items()},
    )
    base = str(agent.data_dir / "client/csi/monolith/ember")
    keys = {"mount_dir": "/csi", "stage_publish_base_dir": base, "health_timeout": "180s"}
    main = block(
        'task "main"',
        block("config", command=str(PEERS / "ember/bin/ember-csi")),
        block("resources", cpu=100, memory=1000),
        block("csi_plugin", id="ember", type="monolith", **keys),
        env,
        driver="raw_exec",
    )
    return job("ember", group(main), type="system")


@pytest.mark.timeout(400)
@pytest.mark.skipif(IS_NOMAD, reason="its exec tasks cannot always run as root in the lab")
def test_ember_creates_mounts_snapshots_grows_and_deletes_a_volume(lab):
    host = lab.host("one")
    host.overlay("/etc")
    host.run("sh", "-c", "echo 127.0.0.1 one >> /etc/hosts")
    agent = host.agent(CONFIG + AS_ROOT, server=True, client=True).wait_ready()
    agent.submit(ember_job(agent))

    def healthy():
        plugin = agent.get("/v1/plugin/csi/ember")
        return plugin["NodesHealthy"] == plugin["ControllersHealthy"] == 1

    until(healthy, "a healthy Ember", 180, every=0.5)

    def create(name, size, more=""):
        keys = f'id = "{name}"\nname = "{name}"\ntype = "csi"\nplugin_id = "ember"\n{more}\n'
        # Ember's library can restore only a volume that has some setting of its own.
        keys += block("parameters", xtra_tier="any")
        # Growing ext4 takes CAP_SYS_RESOURCE, which a machine for tests may lack.
        keys += block("mount_options", fs_type="xfs")
        keys += f'capacity_min = "{size}"\ncapacity_max = "{size}"\n'
        agent.cli("volume", "create", host.write("v.hcl", keys + block("capability", **WRITER)))

    def run(name, source, script):
        volume = block('volume "data"', type="csi", source=source, **WRITER)
        mount = block("volume_mount", volume="data", destination="/data")
        main = task(f"{script}; echo end", mount, driver="exec", user="root")
        output = wait_output(agent, batch(agent, name, volume, main), "end")
        until(lambda: not agent.get(f"/v1/volume/csi/{source}")["WriteAllocs"], "its release", 60)
        return output

    create("notes", "1GiB")
    assert " xfs " in run("author", "notes", "echo first > /data/log; grep /data /proc/mounts")
    taken = agent.put("/v1/volumes/snapshot", {"Snapshots": [SNAPSHOT]})["Snapshots"][0]["ID"]
    assert run("reader", "notes", "echo second >> /data/log; cat /data/log").startswith(
        "first\nsec"
    )
    create("restored", "1GiB", f'snapshot_id = "{taken}"')
    assert run("historian", "restored", "cat /data/log") == "first\nend\n"

    create("notes", "2GiB")
    assert agent.get("/v1/volume/csi/notes")["Capacity"] == 2 << 30
    output = run("surveyor", "notes", "cat /data/log; busybox df -m /data")
    assert output.startswith("first\nsecond\n") and int(re.search(r" (\d+) ", output)[1]) > 1500

    agent.cli("volume", "delete", "restored")
    agent.cli("volume", "snapshot", "delete", "ember", taken)
    agent.cli("volume", "delete", "notes")
    assert not list((host.folder / "ember/disks").iterdir())
