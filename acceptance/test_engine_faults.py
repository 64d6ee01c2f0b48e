"""Containers beside other tasks, and an engine whose calls fail.

The agent reaches the host's own engine through a proxy that a test can steer.
"""

import json
import os
import signal
import threading
import time

import pytest
from engines import EngineProxy, Podman, container
from jobs import (
    IDLE,
    NO_RESTART,
    batch,
    block,
    group,
    job,
    purge_all,
    start,
    state,
    stays,
    task,
    wait_output,
    wait_status,
)
from lab import IS_NOMAD, Lab, until
from probes import running
from programs import Docker

pytestmark = pytest.mark.docker
NOT_ON_NOMAD = pytest.mark.skipif(IS_NOMAD, reason="Nomad 1.6.3 is no reference for this")


def lines(file):
    return file.read_text().split() if file.exists() else []


@pytest.fixture(scope="module")
def docker_host():
    with Lab() as lab:
        host = lab.host("one")
        docker, proxy = Docker(host), EngineProxy(host)
        keys = {"endpoint": f"unix://{proxy.path}", "infra_image": "pause:1"}
        config = block('plugin "docker"', block("config", block("gc", image=False), **keys))
        agent = host.agent(config, server=True, client=True).wait_ready()
        until(lambda: agent.node()["Attributes"].get("driver.docker"), "Docker's driver", 60)
        agent.docker, agent.proxy = docker, proxy
        with proxy.listener:
            yield agent


@pytest.fixture
def dock(docker_host):
    docker_host.proxy.reset()
    yield docker_host
    docker_host.proxy.reset()
    purge_all(docker_host)


def launch(agent, name, *blocks, **keys):
    agent.submit(job(name, group(*blocks), **keys))
    return running(agent, name)[0]


# A core that one task reserves is closed to all others, whatever the driver of each.

TWO_CORES = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")
RAW_CORES = pytest.mark.beyond("on cgroup v1 Nomad gives a raw_exec task no set of cores")
TELL_CORES = "while :; do grep Cpus_allowed_list /proc/self/status; sleep 0.5; done"


def with_a_core(hcl):
    return hcl.replace("cpu = 20", "cores = 1")


def cores_of(agent, alloc):
    """From the last line of a task that runs TELL_CORES."""
    spans = wait_output(agent, alloc, "\n").split("\n")[-2].split()[1].split(",")
    ends = [[int(it) for it in span.split("-")] for span in spans]
    return {core for it in ends for core in range(it[0], it[-1] + 1)}


def assert_kept_off(agent, other, owner):
    reserved = until(lambda: len(it := cores_of(agent, owner)) == 1 and it, "one reserved core")
    until(lambda: not cores_of(agent, other) & reserved, f"move off core {reserved}", 20)


@TWO_CORES
@RAW_CORES
def test_a_container_leaves_the_core_that_a_process_reserves(dock):
    """A running container is moved off a core that a `raw_exec` task reserves."""
    other = launch(dock, "plain", container(TELL_CORES))
    assert_kept_off(dock, other, launch(dock, "owner", with_a_core(task(TELL_CORES))))


@TWO_CORES
@RAW_CORES
def test_a_process_leaves_the_core_that_a_container_reserves(dock):
    """A running `raw_exec` task is moved off a core that a container reserves."""
    other = launch(dock, "bystander", task(TELL_CORES))
    assert_kept_off(dock, other, launch(dock, "holder", with_a_core(container(TELL_CORES))))


@TWO_CORES
@NOT_ON_NOMAD
@pytest.mark.parametrize("engine", [Docker, Podman])
def test_a_reserved_core_stays_closed_through_an_agent_restart_and_is_given_back(lab, engine):
    engine(host := lab.host("one"))
    agent = host.agent(server=True, client=True).wait_ready()
    keys = {"driver": "podman", "image": "localhost/busybox:1"} if engine is Podman else {}
    early = launch(agent, "early", container(TELL_CORES, **keys))
    every_core = cores_of(agent, early)
    owner = launch(agent, "owner", with_a_core(container(TELL_CORES, **keys)))
    assert_kept_off(agent, early, owner)
    agent.stop(signal.SIGKILL)
    agent.start().wait_ready()
    late = [launch(agent, "late", container(TELL_CORES, **keys))]
    late.append(launch(agent, "plain", task(TELL_CORES)))
    for other in late:
        assert cores_of(agent, other) == every_core - cores_of(agent, owner)
    agent.delete("/v1/job/owner")
    for other in (early, *late):
        until(lambda other=other: cores_of(agent, other) == every_core, "the core back")


# A call of the engine that fails has told nothing about the container.


def fail_one_inspect(proxy):
    proxy.fails = lambda path: proxy.is_inspect_after_start(path) and not proxy.failed


@NOT_ON_NOMAD
def test_one_failed_inspect_does_not_lose_a_containers_address(dock):
    """A service gets its container's address although the first `inspect` after the start fails."""
    fail_one_inspect(dock.proxy)
    keys = {"name": "shop", "port": "8080", "address_mode": "driver", "provider": "nomad"}
    soon = block("restart", attempts=2, delay="1s")
    alloc = launch(dock, "shop", soon, container(f"hostname -i; {IDLE}", block("service", **keys)))
    wait_output(dock, alloc, "\n")
    assert dock.proxy.failed

    def is_listed():
        listed = [it["Address"] for it in dock.get("/v1/service/shop")]
        return listed == dock.stdout(alloc, "main").split()[-1:]

    until(is_listed, "entry with the container's address", 20)


@NOT_ON_NOMAD
def test_a_start_whose_answer_is_lost_fails_only_once_the_engine_confirms_it(dock):
    """The container runs, while the engine's calls fail for longer than a start is patient."""
    began = []

    def start_and_fail(path):
        if path.endswith("/start") and not began:
            dock.docker.run("start", path.split("/")[-2])
            began.append(time.monotonic())
        return bool(began) and time.monotonic() < began[0] + 33 and "/containers/" in path

    dock.proxy.fails = start_and_fail
    dock.submit(job("lost", group(NO_RESTART, container(IDLE)), type="batch"))
    until(lambda: [a for a in dock.allocs("lost") if a["ClientStatus"] != "pending"], "news", 90)
    assert [alloc["ClientStatus"] for alloc in dock.allocs("lost")] == ["running"]


@NOT_ON_NOMAD
def test_a_failed_inspect_does_not_run_batch_work_twice(dock):
    """A started container is not run again because the next agent's first `inspect` fails."""
    proxy, killed = dock.proxy, threading.Event()

    def kill_the_agent_and_fail(path):
        if proxy.is_inspect_after_start(path) and not killed.is_set():
            dock.stop(signal.SIGKILL)
            killed.set()
        return proxy.is_inspect_after_start(path)

    proxy.fails = kill_the_agent_and_fail
    script = "cd /alloc/data; echo work >> runs; until [ -e go ]; do sleep 0.2; done"
    dock.submit(job("bill", group(container(script)), type="batch"), check=False)
    until(lambda: killed.is_set() and proxy.failed, "start of the container", 60)
    [runs] = until(lambda: list(dock.data_dir.glob("alloc/*/alloc/data/runs")), "first run")
    proxy.failed.clear()
    dock.start()
    until(lambda: proxy.failed, "question of the next agent", 60)
    proxy.reset()
    [alloc] = dock.wait_ready().allocs("bill")
    runs.with_name("go").touch()
    wait_status(dock, alloc, "complete")
    assert lines(runs) == ["work"]


def waiting_batch(dock, name):
    """Batch work with restarts to spare, and the file that lets it finish."""
    script = "echo work; until [ -e /alloc/go ]; do sleep 0.1; done"
    soon = block("restart", attempts=2, delay="1s")
    [alloc] = start(dock, name, soon, container(script), type="batch")
    wait_output(dock, alloc, "work")
    return alloc, dock.data_dir / "alloc" / alloc["ID"] / "alloc/go"


def assert_ran_once(dock, alloc):
    wait_status(dock, alloc, "complete")
    assert (dock.stdout(alloc, "main"), state(dock, alloc)["Restarts"]) == ("work\n", 0)


@NOT_ON_NOMAD
def test_work_that_ends_while_every_call_fails_keeps_its_exit_code(dock):
    dock.proxy.fails = lambda path: path.endswith("/wait")
    alloc, go = waiting_batch(dock, "quiet")
    dock.proxy.fails = lambda path: "/containers/" in path
    go.touch()
    until(lambda: not dock.docker.containers(), "the end of the container")
    stays(lambda: state(dock, alloc)["State"] == "running", "no guess at its exit")
    dock.proxy.reset()
    assert_ran_once(dock, alloc)


@NOT_ON_NOMAD
@pytest.mark.parametrize("damage", ["changed", "cut", "removed"])
def test_a_container_whose_record_is_damaged_is_taken_back(dock, damage):
    alloc, go = waiting_batch(dock, damage)
    dock.stop(signal.SIGKILL)
    [record] = dock.data_dir.rglob(f"{alloc['ID']}*.container")
    text = record.read_text()
    record.write_text(text.replace('"id":"', '"id":"0') if damage == "changed" else text[:40])
    if damage == "removed":
        record.unlink()
    dock.start().wait_ready()
    go.touch()
    assert_ran_once(dock, alloc)


@pytest.mark.parametrize("engine", [Docker, pytest.param(Podman, marks=NOT_ON_NOMAD)])
def test_a_seccomp_profile_is_read_from_its_file(lab, engine):
    """`security_opt = ["seccomp=FILE"]` confines the container by the profile in that file."""
    engine(host := lab.host("one"))
    agent = host.agent(server=True, client=True).wait_ready()
    keys = {"driver": "podman", "image": "localhost/busybox:1"} if engine is Podman else {}
    rule = {"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}
    profile = json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]})
    config = {"security_opt": [f"seccomp={host.write('profile.json', profile)}"]}
    alloc = batch(agent, "confined", container("mkdir /x || echo denied", config=config, **keys))
    assert agent.stdout(alloc, "main") == "denied\n"
