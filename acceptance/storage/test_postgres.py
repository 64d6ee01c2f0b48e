"""PostgreSQL keeps its committed rows on a volume, through every fault that the volume outlives."""

import signal
import subprocess
from pathlib import Path

import pytest
from jobs import address, block, port, start, stays, task
from lab import BINARY, until

from storage.csi_helpers import WRITER, Storage, successor

pytestmark = pytest.mark.beyond("a claim outlives a lost node, and there are no host volumes")
PROGRAMS = max(Path("/usr/lib/postgresql").glob("*/bin"))
SCRIPT = f"""set -e; cd /data
if [ ! -d db ]; then
  rm -rf new; {PROGRAMS}/initdb -D new -U test -A trust --locale=C --no-sync
  echo 'host all all all trust' >> new/pg_hba.conf; mv new db
fi
exec {PROGRAMS}/postgres -D db -h 0.0.0.0 -p $NOMAD_PORT_db -k ''
"""
MOVE = [
    "NodeUnpublishVolume",
    "NodeUnstageVolume",
    "ControllerUnpublishVolume",
    "ControllerPublishVolume",
    "NodeStageVolume",
    "NodePublishVolume",
]


class Database:
    """The job "db", with a table that has one row for each fault so far."""

    def __init__(self, agent, **volume):
        self.agent, self.rows = agent, []
        mount = block("volume_mount", volume="data", destination="/data")
        main = task(SCRIPT, mount, driver="exec", memory=512)
        start(agent, "db", port("db"), block('volume "data"', source="db", **volume), main)
        self.sql("create table if not exists faults (id serial, name text unique)")
        self.check_and_add("none")

    def alloc(self):
        return self.agent.wait_allocs("db", timeout=90)[0]

    def sql(self, statement):
        def answer():
            for alloc in self.agent.allocs("db", "running"):
                host, number = address(self.agent, alloc, "db").split(":")
                target = f"host={host} port={number} user=test dbname=postgres connect_timeout=2"
                command = [PROGRAMS / "psql", "-XAt", target, "-c", statement]
                done = subprocess.run(command, capture_output=True, text=True, check=False)
                if done.returncode == 0:
                    return [done.stdout.split("\n")[:-1]]
            return None

        return until(answer, f"an answer to {statement!r}", 120, every=0.3)[0]

    def check_and_add(self, fault):
        assert self.sql("select name from faults order by id") == self.rows, f"after {fault}"
        self.sql(f"insert into faults (name) values ('{fault}') on conflict do nothing")
        self.rows.append(fault)


def reboot(agent):
    agent.host.power_off()
    agent.host.power_on()
    agent.start().wait_ready()


def kill_and_start(agents):
    for agent in agents:
        agent.stop(signal.SIGKILL)
    for agent in agents:
        agent.start()
    for agent in agents:
        agent.wait_ready()


@pytest.mark.timeout(400)
def test_postgres_on_a_csi_volume_keeps_its_rows_through_kills_a_drain_a_reboot_and_a_loss(lab):
    quick = block("server", heartbeat_grace="5s", min_heartbeat_ttl="2s")
    [server], nodes = lab.cluster(1, 2, quick)
    storage = Storage(lab, server, nodes)
    storage.create("db")
    database = Database(server, type="csi", **WRITER)

    def holder():
        return next(node for node in nodes if node.host.name == database.alloc()["NodeName"])

    first = database.alloc()
    for call in MOVE:
        storage.order("hang", call)
    server.cli("node", "drain", "-enable", "-yes", "-detach", first["NodeID"])
    for call in MOVE:
        storage.wait_hanging(call)
        kill_and_start([server, *nodes])
        assert len(storage.attached("db")) <= 1
        (storage.root / "hang" / call).unlink()
    assert successor(server, first)["NodeID"] != first["NodeID"]
    database.check_and_add("a drain with kills")

    until(lambda: not server.get(f"/v1/node/{first['NodeID']}")["Drain"], "the drain's end", 60)
    server.cli("node", "eligibility", "-enable", first["NodeID"])
    storage.wait_healthy(2, 2)
    reboot(holder())
    database.check_and_add("a reboot")

    storage.wait_healthy(2, 2)
    last = database.alloc()
    holder().host.power_off()
    moved = successor(server, last)
    database.check_and_add("a lost node")
    assert storage.attached("db") == {moved["NodeName"]} != {last["NodeName"]}


# Its volume is a mount, which a reboot takes away. It waits while the file `hold` exists.
MOUNTING_PLUGIN = """#!/bin/sh -e
[ $1 != fingerprint ] || exec echo '{"version": "1"}'
cd "$DHV_PLUGIN_DIR/.."
path=$DHV_VOLUMES_DIR/$DHV_VOLUME_ID
mkdir -p -m 777 disk "$path"
while [ -e hold ]; do touch held; sleep 0.1; done
flock disk sh -c 'mountpoint -q $0 || mount --bind disk $0' "$path"
echo '{"path": "'"$path"'", "bytes": 0}'
"""


@pytest.mark.timeout(300)
def test_postgres_on_a_host_volume_keeps_its_rows_through_kills_and_a_reboot(lab):
    host = lab.host("one")
    (host.folder / "plugins").mkdir()
    host.write("plugins/disk", MOUNTING_PLUGIN).chmod(0o755)
    config = block("client", host_volume_plugin_dir=str(host.folder / "plugins"))
    agent = host.agent(config, server=True, client=True).wait_ready()

    def kill_during_create():
        until((host.folder / "held").exists, "the plugin's call")
        kill_and_start([agent])

    hold = host.write("hold", "")
    spec = host.write("db.hcl", 'type = "host"\nname = "db"\nplugin_id = "disk"\n')
    creating = host.spawn(BINARY, "volume", "create", spec, log="create.log")
    kill_during_create()
    creating.wait(60)
    hold.unlink()
    database = Database(agent, type="host", sticky=True)
    kill_and_start([agent])
    database.check_and_add("kills")

    (host.folder / "held").unlink()
    hold.touch()
    reboot(agent)
    kill_during_create()
    [volume] = agent.get("/v1/volumes?type=host")
    beneath = agent.data_dir / "host_volumes" / volume["ID"]
    stays(lambda: not any(beneath.iterdir()), "nothing is written beneath the mount")
    hold.unlink()
    database.check_and_add("a reboot with a kill")
    assert len(agent.allocs("db")) == 1 and not any(beneath.iterdir())
