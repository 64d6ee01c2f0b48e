"""Data directories that earlier releases wrote must open, whole, in this one.

`fixtures/format-N.tar.gz` holds a server's and a client's directory, and what the API said of them.
Never change one. To add the next: `RECORD=N ./run BINARY test_formats.py -k record`.
"""

import json
import os
import signal
import tarfile
from pathlib import Path

import pytest
from jobs import batch, block, deployment, failures, group, job, port, start, task, update
from lab import until

pytestmark = pytest.mark.beyond("the files are waggon's own")
FIXTURES = Path(__file__).with_name("fixtures")
# Some of the state is then in a snapshot, and the rest in the log after it.
SNAPSHOT_EARLY = block("server", raft_snapshot_threshold=20, raft_trailing_logs=1)
READS = """
    jobs?meta=true allocations?resources=true evaluations deployments node/pools job/web/versions
    job/web/submission?version=1 job/web/scale operator/scheduler/configuration
"""


def fill(agent):
    batch(agent, "done", task("echo kept"))
    start(agent, "web", port(), update(), task(), count=2)
    deployment(agent, "web", 0, "successful")
    agent.cli("job", "scale", "-detach", "web", "1")
    deployment(agent, "web", 1, "successful")
    agent.cli("job", "tag", "apply", "-name=first", "-version=0", "web")
    agent.submit(job("huge", group(task(memory=10**6)), type="batch"))
    failures(agent, "huge")
    agent.submit(job("mail", block("parameterized"), group(task("true")), type="batch"))
    child = agent.put("/v1/job/mail/dispatch?idempotency_token=once", {})["DispatchedJobID"]
    agent.wait_allocs(child, status="complete")
    agent.put("/v1/node/pools", {"Name": "spare", "Meta": {"a": "b"}})
    agent.cli("operator", "scheduler", "set-config", "-scheduler-algorithm=spread")
    agent.wait_allocs("web", status="complete")


def record(lab, number):
    agent = lab.host("old").agent(SNAPSHOT_EARLY, server=True, client=True).wait_ready()
    fill(agent)
    until(lambda: list(agent.data_dir.glob("server/**/snapshot*")), "a snapshot")
    said = {path: agent.get(f"/v1/{path}") for path in READS.split()}
    answers = agent.host.write("answers.json", json.dumps(said, indent=1))
    agent.stop(signal.SIGKILL)
    agent.host.power_off()
    with tarfile.open(FIXTURES / f"format-{number}.tar.gz", "x:gz") as archive:
        archive.add(agent.data_dir, "data")
        archive.add(answers, answers.name)


if os.environ.get("RECORD"):

    def test_record(lab):
        record(lab, os.environ["RECORD"])


def unpack(host, number):
    with tarfile.open(FIXTURES / f"format-{number}.tar.gz") as archive:
        archive.extractall(host.folder)
    return json.loads((host.folder / "answers.json").read_text())


def as_in(old, new):
    """`new` without the keys that have been added to the API since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_in(old[key], value) for key, value in new.items() if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(as_in, old, new))
    return new


@pytest.mark.parametrize("number", [1])
def test_a_stored_server_directory_gives_the_same_answers(lab, number):
    said = unpack(host := lab.host("new"), number)
    server = host.agent(server=True).wait_ready()
    for path, old in said.items():
        assert as_in(old, server.get(f"/v1/{path}")) == old, path
    again = server.put("/v1/job/mail/dispatch?idempotency_token=once", {})
    assert again["DispatchedJobID"] in [stub["ID"] for stub in said["jobs?meta=true"]]


@pytest.mark.parametrize("number", [1])
def test_a_stored_client_directory_keeps_its_node_its_logs_and_its_work(lab, number):
    allocs = unpack(host := lab.host("new"), number)["allocations?resources=true"]
    agent = host.agent(server=True, client=True).wait_ready()
    [done] = [alloc for alloc in allocs if alloc["JobID"] == "done"]
    assert [node["ID"] for node in agent.get("/v1/nodes")] == [done["NodeID"]]
    assert agent.stdout(done, "main") == "kept\n"
    [web] = [alloc for alloc in allocs if alloc["ClientStatus"] == "running"]

    def events():
        return agent.get(f"/v1/allocation/{web['ID']}")["TaskStates"]["main"]["Events"]

    until(lambda: [e["Type"] for e in events()].count("Started") == 2, "a second start", 60)
