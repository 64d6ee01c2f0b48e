"""Scenarios with CSI volumes, on the small plugin of the acceptance tests."""

import statistics
import time

from callback import Callback
from lab import IS_NOMAD, Agent, Lab, until
from on_node import KEEP_ALLOCS, callback_for, ready_agent
from rig import BUSYBOX, CLOSED, Api, Json, Values, job, ms_since, require
from storage.csi_helpers import CONFIG, Storage


def with_volume(name: str, source: str, script: str, kind: str) -> Json:
    """A job whose `exec` task runs a script, with a volume at /data."""
    spec = job(name, ["sh", "-c", script], kind, driver="exec")
    [group] = spec["TaskGroups"]
    modes = {"AccessMode": "single-node-writer", "AttachmentMode": "file-system"}
    group["Volumes"] = {"data": {"Name": "data", "Type": "csi", "Source": source, **modes}}
    group["Tasks"][0]["VolumeMounts"] = [{"Volume": "data", "Destination": "/data"}]
    return spec


def say(callback: Callback, words: str) -> str:
    return " ".join([BUSYBOX, *callback.args(words)])


def start(lab: Lab, quick: bool) -> Values:
    agent = ready_agent(lab, CONFIG + KEEP_ALLOCS)
    api, callback, storage = Api(agent), callback_for(agent.host), Storage(lab, agent, [agent])
    (count := storage.create("notes") / "count").write_text("0\n")
    count.chmod(0o666)
    script = "read n < /data/count; echo $((n + 1)) > /data/count; " + say(callback, "$n")
    times = []
    for number in range(4 if quick else 11):
        once = with_volume(f"once-{number}", "notes", script, "batch")
        started = time.perf_counter()
        api.submit(once)
        arrived, said = callback.next()
        times.append((arrived - started) * 1000)
        require(said == str(number), f"task {number} read {said!r} from the volume")
        storage.wait_free("notes")
        time.sleep(0.2)  # Let the last task's clean-up end.
    return {"volume-start": statistics.median(times[1:]), "slowest, ms": max(times[1:])}


def join(lab: Lab, server: Agent, name: str) -> Agent:
    config = CLOSED + CONFIG + KEEP_ALLOCS
    if not IS_NOMAD:
        token = server.put("/v1/join-token", {"Role": "client"})["Token"]
        config += f'\njoin_token = "{token}"'
    return lab.host(name).agent(config, client=True, join=[server]).wait_ready()


def drain(lab: Lab, quick: bool) -> Values:
    server = lab.host("server").agent(CLOSED, server=True).wait_ready()
    nodes = [join(lab, server, name) for name in ("old", "new")]
    api, callback, storage = Api(server), callback_for(server.host), Storage(lab, server, nodes)
    old, new = (node.node()["ID"] for node in nodes)
    names = [f"db{number}" for number in range(5 if quick else 20)]
    server.cli("node", "eligibility", "-disable", new)
    for name in names:
        storage.create(name)
        script = f"echo -n {name} >> /data/log; {say(callback, f'$({BUSYBOX} cat /data/log)')}"
        # As the first process of its namespace, a task ends at a signal only if it asks for that.
        script = f"trap exit INT TERM; {script}; {BUSYBOX} sleep 3600 & wait"
        service = with_volume(name, name, script, "service")
        service["TaskGroups"][0]["Update"] = {"MaxParallel": 0}
        api.submit(service)
    require({callback.next()[1] for _ in names} == set(names), "a volume did not start empty")
    until(lambda: all(api.summary(name)["Running"] for name in names), "running tasks")
    server.cli("node", "eligibility", "-enable", new)
    time.sleep(1)  # Let the evaluations of that end.

    started = time.perf_counter()
    server.put(f"/v1/node/{old}/drain", {"DrainSpec": {"Deadline": 3600 * 10**9}})
    said = {callback.next(timeout=400)[1] for _ in names}
    taken = ms_since(started)
    require(said == {name * 2 for name in names}, f"the tasks read {sorted(said)}")
    require(all(storage.attached(name) == {"new"} for name in names), "a volume has not moved")
    return {"volume-drain": taken}
