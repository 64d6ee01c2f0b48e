"""Scenarios at sizes that only waggon is run at, on simulated nodes."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from fleet import Fleet, node, service
from lab import Agent, Lab, until
from recovery import steady_leader
from rig import (
    SERVER,
    SHARED_KEY,
    Api,
    Json,
    Values,
    cpu_seconds,
    job,
    ms_since,
    peak_memory,
    require,
    settled_memory,
    soon,
    submit_all,
)

JOB_SIZE = 1_000
FIRST_LATE_NODE = 100


def gauge(server: Agent, name: str) -> float:
    return sum(it["Value"] for it in server.get("/v1/metrics")["Gauges"] if it["Name"] == name)


def wait_placed(api: Api, name: str) -> None:
    soon(lambda: api.summary(name)["Starting"], f"placement of {name}")


def urgent_jobs(server: Agent, done: threading.Event) -> dict[str, float]:
    """One small job of high priority each second. Returns the time to place each, in ms."""
    api, times = Api(server), dict[str, float]()
    while not done.wait(1 if times else 0.05):
        name, started = f"urgent-{len(times)}", time.perf_counter()
        api.submit(urgent(name))
        wait_placed(api, name)
        times[name] = ms_since(started)
    return times


def urgent(name: str) -> Json:
    return service(name, 1, 100, 128) | {"Priority": 90}


def grow(fleet: Fleet, jobs: int) -> float:
    """Seconds until the region has that many jobs, and every allocation has reached its node."""
    started, first = time.perf_counter(), len(fleet.jobs)
    fleet.place([service(f"web-{i}", JOB_SIZE, 100, 128) for i in range(first, jobs)])
    soon(lambda: fleet.received() >= jobs * JOB_SIZE, "delivery of every allocation", 600)
    return time.perf_counter() - started


def grow_calmly(fleet: Fleet, jobs: int, servers: list[Agent]) -> tuple[float, float]:
    """As `grow`, beside urgent jobs. Also returns the longest that one of those took, in ms."""

    def terms() -> set[float]:
        return {gauge(server, "waggon.raft.term") for server in servers}

    before, done = terms(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        probing = pool.submit(urgent_jobs, fleet.server, done)
        try:
            seconds = grow(fleet, jobs)
        finally:
            done.set()
    waits = probing.result()
    fleet.jobs |= {name: urgent(name) for name in waits}
    # The urgent ones must not stand in for any that never arrived.
    soon(lambda: fleet.received() == jobs * JOB_SIZE + len(waits), "delivery of the last few", 5)
    require(terms() == before != {0}, "there was an election")
    for server in servers:
        require("missed its heartbeats" not in server.log(), "a node missed its heartbeats")
        # Such a server forgives the heartbeats that it missed.
        require("was stalled" not in server.log(), "a server was stalled")
    lost = [line for line in fleet.said().splitlines() if "will try again" in line]
    require(not lost, f"{len(lost)} nodes lost their sessions, as in {lost[:2]}")
    return seconds, max(waits.values())


def storm(lab: Lab, quick: bool) -> Values:
    """Three servers, because a lone one has nobody to lose an election to."""
    nodes, jobs = (500, 50) if quick else (2_000, 200)
    servers, _ = lab.cluster(servers=3, clients=0, config=SERVER + SHARED_KEY)
    fleet = Fleet(lab, nodes, steady_leader(servers, set()))
    seconds, slowest = grow_calmly(fleet, jobs, servers)
    fleet.audit()
    return {"storm": seconds, "storm-urgent": slowest}


def million(lab: Lab, quick: bool) -> Values:
    nodes, jobs = (1_000, 100) if quick else (10_000, 1_000)
    fleet = Fleet(lab, nodes)
    server = fleet.server
    seconds, slowest = grow_calmly(fleet, jobs, [server])
    peak = peak_memory(server.pid)

    # What is audited is what the server had written.
    server.stop(signal.SIGKILL)
    fleet.host.power_off()
    started = time.perf_counter()
    server.start()
    fleet.api = Api(server)
    fleet.wait_placed()
    restart = time.perf_counter() - started
    fleet.audit()
    return {
        "million": seconds,
        "million-memory": peak / 1e6,
        "million-urgent": slowest,
        "restart after kill -9, s": restart,
    }


def flat(lab: Lab, quick: bool) -> Values:
    """One region grows tenfold twice. A figure is the last step's cost over the least before."""
    nodes, sizes = (1_000, [10, 100]) if quick else (10_000, [10, 100, 1_000])
    fleet = Fleet(lab, nodes)
    host, pid = fleet.server.host, fleet.server.pid
    memory, times, memories, values = settled_memory(host, 2), [], [], {}
    for jobs in sizes:
        added, cpu = (jobs - len(fleet.jobs)) * JOB_SIZE, cpu_seconds(pid)
        grow(fleet, jobs)
        times.append((cpu_seconds(pid) - cpu) / added * 1e6)
        before, memory = memory, settled_memory(host, 2)
        memories.append((memory - before) / added)
        values[f"CPU µs each, to {jobs * JOB_SIZE:,}"] = times[-1]
        values[f"bytes each, to {jobs * JOB_SIZE:,}"] = memories[-1]
    costs = {"flat-time": times, "flat-memory": memories}
    return {name: last / min(earlier) for name, (*earlier, last) in costs.items()} | values


def waiting_job(number: int) -> Json:
    """No two have one size. Every tenth needs a rack that only the last nodes to join are in."""
    cpu, memory = 20 + number // 1_000, 2_000 - number % 1_000
    made = job(f"work-{number}", kind="batch", cpu=cpu, memory=memory)
    if number % 10 == 0:
        rack = node(FIRST_LATE_NODE)["Meta"]["rack"]
        made["Constraints"] = [{"LTarget": "${meta.rack}", "Operand": "=", "RTarget": rack}]
        made["Priority"] = 60  # So that it is ahead of all that a slot can go to.
    return made


def backlog(lab: Lab, quick: bool) -> Values:
    """Batch jobs wait. They go through one slot, and then through many."""
    few, many, sample = (400, 4_000, 200) if quick else (1_000, 40_000, 500)
    fleet = Fleet(lab, 0)
    server, submitted, slots = fleet.server, 0, 0

    def fill_to(count: int) -> None:
        nonlocal submitted
        numbers = range(submitted, count + fleet.received())
        jobs = [waiting_job(number) for number in numbers]
        submit_all(server, jobs)
        submitted += len(jobs)
        pending = "/v1/evaluations?status=pending&per_page=1"
        until(lambda: not server.get(pending), f"{count} waiting jobs", 300)

    def cpu_for_each_through_one_slot() -> float:
        nonlocal slots
        slots, before, cpu = slots + 1, fleet.received(), cpu_seconds(server.pid)
        fleet.join([node(slots) | {"MemoryMB": 2_000}], "-finish")
        soon(lambda: fleet.received() >= before + sample, "jobs through one slot")
        slot = next(reversed(fleet.nodes))
        server.put(f"/v1/node/{slot}/eligibility", {"Eligibility": "ineligible"})
        cpu = cpu_seconds(server.pid) - cpu
        passed = len(server.get(f"/v1/node/{slot}/allocations"))
        until(lambda: fleet.received() == before + passed, "the last of them")
        return cpu / passed * 1e6

    fill_to(few)
    short_line = cpu_for_each_through_one_slot()
    fill_to(many)
    long_line = cpu_for_each_through_one_slot()
    started = time.perf_counter()
    fleet.join([node(FIRST_LATE_NODE + number) for number in range(20)], "-finish")
    soon(lambda: fleet.received() >= submitted, "an allocation for every job", 600)
    seconds, peak = time.perf_counter() - started, peak_memory(server.pid)

    def ran_once() -> bool:
        groups = [it["JobSummary"]["Summary"]["main"] for it in fleet.api.get("/v1/jobs")]
        return [it["Complete"] for it in groups] == [1] * submitted

    until(ran_once, "every job to be complete, once")
    return {
        "backlog-slot": long_line / short_line,
        "backlog-drain": seconds,
        "backlog-memory": peak / 1e6,
        f"CPU µs for a slot, {few:,} waiting": short_line,
        f"CPU µs for a slot, {many:,} waiting": long_line,
    }
