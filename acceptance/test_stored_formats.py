"""Files that an earlier release wrote are read whole. A fixture is never made again."""

import shutil
from pathlib import Path

from test_cluster import jobs, write

FORMAT_1 = Path(__file__).with_name("fixtures") / "format-1"
SAVED = {"job0", "job1", "job2", "job3"}


def test_a_killed_servers_directory_of_format_1_opens(lab):
    host = lab.host("stored")
    shutil.copytree(FORMAT_1 / "server", host.folder / "data/server")
    server = host.agent(server=True).wait_ready()
    assert jobs(server) == {*SAVED, "after-the-snapshot"}
    assert server.get("/v1/operator/autopilot/configuration")["MinQuorum"] == 3
    (peer,) = server.get("/v1/operator/raft/configuration")["Servers"]
    assert peer["ID"] == (FORMAT_1 / "server/node-id").read_text().strip()
    assert write(server, "onward")


def test_a_saved_snapshot_of_format_1_restores(lab):
    server = lab.host("fresh").agent(server=True).wait_ready()
    server.cli("operator", "snapshot", "restore", FORMAT_1 / "saved.snap")
    assert jobs(server) == SAVED
