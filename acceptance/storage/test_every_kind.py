"""Every kind of object that an earlier release stored is read by this one.

`every_kind.py` makes the fixtures. `crates/fuzz/tests/formats/kinds.rs` checks that they hold every
kind of record and command, and a case here that they hold every kind of file.
"""

import re
import tarfile
from pathlib import PurePath

import pytest
from every_kind import SECOND_GOSSIP_KEY, fill, recorded, start_agent, start_server
from jobs import events
from lab import until
from stored import assert_says, unpack

pytestmark = pytest.mark.beyond("the files are waggon's own")
each_fixture = pytest.mark.parametrize("fixture", recorded(), ids=lambda path: path.name)
# Finished things are collected by their age, and a fixture only gets older.
AGES = "job_gc eval_gc batch_eval_gc deployment_gc node_gc root_key_gc root_key_rotation"
KEEP_ALL = {f"{age}_threshold": "876000h" for age in AGES.split()}


def token_and_answers(host, fixture):
    noted = unpack(host, fixture)
    return noted["token"], noted["said"]


@each_fixture
@pytest.mark.parametrize("source", ["snapshot and log", "log alone"])
def test_a_server_gives_the_same_answers(lab, fixture, source):
    token, said = token_and_answers(host := lab.host("new"), fixture)
    if source == "log alone":
        (host.folder / "data/server/raft/snapshot").unlink()
    server = start_server(host, **KEEP_ALL)
    server.token = token
    assert_says(server, said)
    assert SECOND_GOSSIP_KEY in server.cli("operator", "gossip", "keyring", "list").stdout
    assert server.get("/v1/operator/autopilot/configuration")["MaxTrailingLogs"] == 300


@each_fixture
def test_a_saved_snapshot_and_its_keys_restore_into_a_new_cluster(lab, fixture):
    token, said = token_and_answers(backup := lab.host("backup"), fixture)
    server = start_server(lab.host("new"), **KEEP_ALL)
    server.token = server.put("/v1/acl/bootstrap")["SecretID"]
    server.cli("operator", "snapshot", "restore", backup.folder / "saved.snap")
    server.token = token
    assert_says(server, said)


@each_fixture
def test_a_client_keeps_its_node_its_logs_and_its_work(lab, fixture):
    token, said = token_and_answers(host := lab.host("new"), fixture)
    agent = start_server(host, client=True, **KEEP_ALL)
    agent.token = token
    allocs = said["allocations?resources=true"]
    [done] = [alloc for alloc in allocs if alloc["JobID"] == "done"]
    [web] = [it for it in allocs if (it["JobID"], it["ClientStatus"]) == ("web", "running")]
    until(lambda: len(events(agent, web, "Started")) == 2, "a second start", 60)
    assert (agent.node()["ID"], agent.node()["Meta"]["rack"]) == (done["NodeID"], "r7")
    assert agent.stdout(done, "main") == "kept\n"
    assert agent.read_file(web, "main/local/out") == "three"


def kinds(paths):
    """Such as `client/allocs/*.jsonl`. Drafts, and what tasks write, are no stored formats."""
    own = (PurePath(path) for path in paths if re.match(r"(server|client)/", path))
    return {re.sub(r"[0-9a-f]{8}-[^/]*(?=\.)", "*", str(p)) for p in own if p.suffix != ".new"}


def test_the_fixtures_hold_every_kind_of_file_that_an_agent_writes(lab):
    fill(lab, agent := start_agent(lab))
    files = (path for path in agent.data_dir.glob("[sc]*/**/*") if path.is_file())
    written = kinds(str(path.relative_to(agent.data_dir)) for path in files)
    held = set()
    for fixture in recorded():
        with tarfile.open(fixture) as archive:
            held |= kinds(name.removeprefix("data/") for name in archive.getnames())
    assert "client/node.json" in written
    assert written <= held, "add a fixture with `./run BINARY every_kind.py`"
