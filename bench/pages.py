"""How long the web UI's pages take in a large cluster."""

import statistics
import time

from fleet import Fleet, service, services
from lab import Lab
from rig import Api, Values, ms_since, require


def load_ms(api: Api, path: str, expected: str) -> float:
    started = time.perf_counter()
    api.connection.request("GET", f"/ui/{path}")
    reply = api.connection.getresponse()
    page = reply.read()
    elapsed = ms_since(started)
    require(reply.status == 200, f"/ui/{path} has the status {reply.status}")
    require(expected in page.decode(), f"/ui/{path} does not show {expected!r}")
    return elapsed


def slowest(lab: Lab, quick: bool) -> Values:
    """One job has half of the allocations, and one more job cannot fit."""
    total = 1_000 if quick else 10_000
    fleet = Fleet(lab, total // 10)
    jobs = [service("large", total // 2, 125, 256), *services(total // 2, each=50)]
    fleet.place(jobs)
    alloc = next(alloc for alloc in fleet.audit() if alloc["JobID"] == "large")
    fleet.api.submit(service("huge", 1, 125, 10**6))
    own, node = f"allocations/{alloc['ID']}", f"clients/{alloc['NodeID']}"
    host = fleet.nodes[alloc["NodeID"]]["Name"]
    pages = {
        "jobs": "large",
        "jobs/run": "Plan",
        "jobs/large": "main",
        "jobs/large/allocations": "sim-",
        "jobs/large/definition": "Plan",
        "jobs/large/versions": "Version 0",
        "jobs/large/deployments": "large",
        "jobs/large/evaluations": "job-register",
        "jobs/large/services": "large",
        "jobs/large/variables": "Variables",
        "jobs/large/explain": "large",
        "jobs/huge": "memory",
        "evaluations": "huge",
        own: host,
        f"{own}/explain": "http",
        "clients": "sim-",
        node: alloc["ID"][:8],
        f"{node}/explain": host,
        "topology": "large",
        "servers": "leader",
        "services": "Services",
        "variables": "Variables",
        "namespaces": "default",
        "settings/tokens": "token",
        "search?q=large": "large",
    }
    times = {}
    for path, expected in pages.items():
        name = path.replace(alloc["ID"], "ID").replace(alloc["NodeID"], "ID")
        times[f"{name}, ms"] = statistics.median(
            load_ms(fleet.api, path, expected) for _ in range(5)
        )
    return {"ui-page": max(times.values()), **times}
