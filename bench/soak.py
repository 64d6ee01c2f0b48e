"""Constant job churn on one agent. Nothing that it holds may grow with the work that has passed."""

import contextlib
import itertools
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lab import Agent, Lab
from rig import Api, Values, job, require, soon

# Finished work is forgotten within seconds and not hours, so that a short run comes to rest.
FORGETFUL = """
server {
  job_gc_interval         = "2s"
  job_gc_threshold        = "2s"
  eval_gc_threshold       = "2s"
  batch_eval_gc_threshold = "2s"
  deployment_gc_threshold = "2s"
  raft_snapshot_threshold = 512
  raft_trailing_logs      = 128
}
client {
  gc_max_allocs = 10
}
"""
WORKERS = 3
STAGES = 20


def live_one_life(api: Api, name: str) -> None:
    """A batch job, and a service that is rolled out, replaced and stopped. Each has a new name."""
    api.submit(job(f"{name}-batch", ["echo", name], kind="batch"))
    soon(lambda: api.summary(f"{name}-batch")["Complete"], f"end of {name}-batch")
    for version in range(2):
        service = job(name, ["sleep", str(3600 + version)])
        group = service["TaskGroups"][0]
        group["Update"] = {"MinHealthyTime": 1_000_000}
        group["Networks"] = [{"DynamicPorts": [{"Label": "http"}]}]
        group["Services"] = [{"Name": name, "PortLabel": "http", "Provider": "nomad"}]
        listing = '{{ range nomadService "' + name + '" }}{{ .Port }}{{ end }}'
        template = {"EmbeddedTmpl": listing, "DestPath": "local/peers", "ChangeMode": "noop"}
        group["Tasks"][0]["Templates"] = [template]
        api.submit(service)

        def is_rolled_out(version: int = version) -> bool:
            rollout = api.get(f"/v1/job/{name}/deployment") or {}
            return (rollout.get("JobVersion"), rollout.get("Status")) == (version, "successful")

        soon(is_rolled_out, f"rollout of {name}")
    api.call("DELETE", f"/v1/job/{name}")


def holdings(agent: Agent) -> Values:
    """What the agent has once all jobs are forgotten."""
    soon(lambda: agent.get("/v1/jobs") == [], "collection of every job")
    agent.get("/v1/client/gc")
    process = Path(f"/proc/{agent.pid}")
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    sizes = []
    for folder, folders, files in os.walk(agent.data_dir):
        for name in folders + files:
            with contextlib.suppress(FileNotFoundError):
                sizes.append(os.lstat(os.path.join(folder, name)).st_blocks * 512)
    return {
        "memory": int(status["RssAnon"].split()[0]) / 1024,
        "descriptors": len(list((process / "fd").iterdir())),
        "disk": sum(sizes) / 2**20,
        "files": len(sizes),
        "processes": len(agent.host.pids()),
    }


def churn(lab: Lab, quick: bool) -> Values:
    agent = lab.host("soak").agent(FORGETFUL, server=True, client=True).wait_ready()
    lives, numbers, samples = 20 if quick else 100, itertools.count(), []

    def work(worker: int) -> None:
        api = Api(agent)
        for _ in range(worker, lives, WORKERS):
            live_one_life(api, f"job-{next(numbers)}")

    started = time.monotonic()
    with ThreadPoolExecutor(WORKERS) as pool:
        for _ in range(STAGES):
            list(pool.map(work, range(WORKERS)))
            samples.append(holdings(agent))
    require(" ERROR " not in agent.log(), f"the agent logged an error:\n{agent.log()[-2000:]}")

    # The first half fills the buffers that have a fixed size, such as the event stream's.
    earlier, later = samples[STAGES // 2 :][:3], samples[-3:]
    values = {"soak-jobs": 2.0 * lives * STAGES, "soak-seconds": time.monotonic() - started}
    for name in samples[0]:
        before, after = (statistics.median(it[name] for it in part) for part in (earlier, later))
        values |= {f"soak-{name}": max(0, after - before), f"soak-{name}-at-end": after}
    return values
