"""Makes a stored fixture that holds every kind of object.

`./run BINARY every_kind.py` adds the next `fixtures/every-kind-N.tar.gz`. Never change one.
A new kind of object goes into `fill`, and a new command that leaves no object into `exercise`.
"""

import base64
import json
import signal
import sys
import tarfile

from jobs import (
    IDLE,
    batch,
    block,
    constraint,
    deployment,
    failures,
    group,
    job,
    port,
    start,
    task,
    template,
    update,
)
from lab import until
from leases import change_lease
from storage.csi_helpers import PLUGIN, WRITER, Storage
from stored import FIXTURES

GOSSIP_KEY, SECOND_GOSSIP_KEY = (base64.b64encode(it * 32).decode() for it in (b"1", b"2"))
# A snapshot is taken, and the log is kept whole beside it.
SERVER = {"encrypt": GOSSIP_KEY, "raft_snapshot_threshold": 40, "raft_trailing_logs": 10000}
# What the API says of the things that time and a missing client do not change.
READS = """
    jobs?meta=true allocations?resources=true evaluations deployments node/pools job/web/versions
    job/web/submission?version=0 job/web/scale operator/scheduler/configuration namespaces quotas
    acl/policy/read acl/roles acl/tokens acl/auth-method/ci acl/binding-rules vars var/old var/new
    var/nomad/jobs/web service/web connect/intentions operator/keyring/keys
    volumes?type=csi volumes?type=host volumes/claims
"""


def recorded():
    return sorted(FIXTURES.glob("every-kind-*.tar.gz"))


def start_server(host, client=False, **keys):
    config = block("acl", enabled=True) + block("ports", dns=8600)
    config += block("server", **SERVER, **keys)
    agent = host.agent(config, server=True, client=client, opened="")
    until(lambda: agent.get("/v1/status/leader"), "a leader", 60)
    return agent


def start_agent(lab):
    agent = start_server(lab.host("old"), client=True)
    agent.token = agent.put("/v1/acl/bootstrap")["SecretID"]
    return agent.wait_ready()


def fill_access(agent):
    limit = block("limit", block("region_limit", memory=500), region="global")
    agent.cli("quota", "apply", agent.host.write("quota.hcl", 'name = "small"\n' + limit))
    agent.cli("namespace", "apply", "-quota=small", "shop")
    rules = block('namespace "default"', policy="read")
    agent.put("/v1/acl/policy/read", {"Name": "read", "Rules": rules})
    agent.put("/v1/acl/role", {"Name": "reader", "Policies": [{"Name": "read"}]})
    agent.put("/v1/acl/token", {"Name": "ci", "Type": "client", "Roles": [{"Name": "reader"}]})
    method = {"Name": "ci", "Type": "JWT", "TokenLocality": "local", "MaxTokenTTL": "1h"}
    agent.put("/v1/acl/auth-method", {**method, "Config": {"JWKSURL": "http://127.0.0.1:1/keys"}})
    agent.put(
        "/v1/acl/binding-rule", {"AuthMethod": "ci", "BindType": "role", "BindName": "reader"}
    )


def fill_jobs(agent):
    batch(agent, "done", task("echo kept"))
    network = block("network", block('port "http"', to=80), mode="bridge")
    connect = block("connect", block("sidecar_service"))
    service = block("service", connect, name="web", port="http")
    secret = template('{{ with nomadVar "nomad/jobs/web" }}{{ .word }}{{ end }}')
    main = task(IDLE, secret, block("identity", file=True))
    disk = block("ephemeral_disk", sticky=True)
    start(agent, "web", network, service, disk, update(), main, count=2)
    deployment(agent, "web", 0, "successful")
    agent.cli("job", "scale", "-detach", "web", "1")
    deployment(agent, "web", 1, "successful")
    agent.wait_allocs("web", status="complete")
    agent.cli("job", "tag", "apply", "-name=first", "-version=0", "web")
    agent.submit(job("huge", group(task(memory=10**6)), type="batch"))
    failures(agent, "huge")
    agent.submit(job("mail", block("parameterized"), group(task("true")), type="batch"))
    child = agent.put("/v1/job/mail/dispatch?idempotency_token=once", {})["DispatchedJobID"]
    agent.wait_allocs(child, status="complete")


def fill_volumes(lab, agent):
    # The job names only a script, so that the fixture has no path of the machine that made it.
    storage = Storage(lab, agent, [])
    script = agent.host.write("plugin.sh", f"exec {sys.executable} {PLUGIN} {storage.root} old")
    base = str(agent.data_dir / "client/csi/monolith/folders")
    plugin = block("csi_plugin", id="folders", type="monolith", stage_publish_base_dir=base)
    start(agent, "plugin", update(), task(f". {script}", plugin, memory=200))
    storage.wait_healthy()
    storage.create("db", block("secrets", key="sesame"))
    volume = 'type = "host"\nname = "cache"\nplugin_id = "mkdir"\n'
    agent.cli("volume", "create", agent.host.write("host.hcl", volume))
    csi = block('volume "db"', type="csi", source="db", **WRITER)
    sticky = block('volume "cache"', type="host", source="cache", sticky=True)
    start(agent, "db", csi, sticky, update(), task())
    # A deployment that is still open would pass its deadline as the fixture ages.
    for name in ("plugin", "db"):
        deployment(agent, name, 0, "successful")


def fill(lab, agent):
    """Leaves one of each kind of object."""
    fill_access(agent)
    agent.cli("var", "put", "old", "word=one")
    agent.cli("operator", "root", "keyring", "rotate")
    agent.cli("var", "put", "new", "word=two")
    agent.cli("var", "put", "nomad/jobs/web", "word=three")
    agent.cli("intention", "create", "-deny", "api", "web")
    agent.cli("join-token", "create", "-server", "-ttl=87600h")
    agent.cli("operator", "gossip", "keyring", "install", SECOND_GOSSIP_KEY)
    agent.cli("operator", "scheduler", "set-config", "-scheduler-algorithm=spread")
    agent.cli("operator", "autopilot", "set-config", "-max-trailing-logs=300")
    agent.cli("node", "meta", "apply", "rack=r7")
    agent.put("/v1/node/pools", {"Name": "spare", "Meta": {"a": "b"}})
    fill_volumes(lab, agent)
    fill_jobs(agent)


def exercise(lab, agent):
    """Puts the other commands in the log, and another server among the members."""
    abroad = f'region = "eu"\n{block("server", encrypt=GOSSIP_KEY)}'
    peer = lab.host("abroad").agent(abroad, server=True, join=[agent], opened="")
    until(lambda: "eu" in agent.get("/v1/regions"), "another region")
    peer.host.power_off()
    token = agent.cli("join-token", "create", "-client").stdout.strip()
    other = lab.host("gone").agent(f'join_token = "{token}"', client=True, join=[agent], opened="")
    other.token = agent.token
    node = other.wait_ready().node()["ID"]
    start(agent, "moved", constraint("${node.unique.id}", "=", node), port(), task())
    change_lease(other.host)
    agent.wait_allocs("moved", status="complete")
    agent.cli("node", "eligibility", "-disable", node)
    agent.cli("node", "drain", "-enable", "-detach", "-yes", node)
    agent.put(f"/v1/node/{node}/evaluate")
    other.host.power_off()

    service = block("service", name="brief", provider="nomad")
    [alloc] = start(agent, "brief", service, update(), task())
    [instance] = until(lambda: agent.get("/v1/service/brief"))
    agent.delete(f"/v1/service/brief/{instance['ID']}")
    agent.put(f"/v1/allocation/{alloc['ID']}/stop")
    quick = update(healthy_deadline="2s", progress_deadline="3s")
    agent.submit(job("brief", group(update(), task(memory=10**6))))
    agent.cli("deployment", "pause", deployment(agent, "brief", 1, "running")["ID"])
    agent.cli("job", "revert", "-detach", "brief", "0")
    agent.submit(job("late", group(quick, task(memory=10**6, kill_timeout="1s"))))
    deployment(agent, "late", 0, "failed")
    agent.put("/v1/job/late/evaluate", {})

    often = block("periodic", cron="*/2 * * * * * *", prohibit_overlap=True)
    agent.submit(job("often", often, group(task(memory=10**6)), type="batch"))
    until(lambda: agent.get("/v1/jobs?prefix=often/"), "a launch")
    agent.put("/v1/job/often/periodic/force")
    agent.cli("operator", "scheduler", "set-config", "-pause-eval-broker=true")
    agent.delete("/v1/evaluations", body={"EvalIDs": [agent.get("/v1/evaluations")[0]["ID"]]})
    agent.cli("operator", "scheduler", "set-config", "-pause-eval-broker=false")
    for stub in agent.get("/v1/jobs"):
        agent.cli("job", "stop", "-purge", "-detach", stub["ID"])

    agent.put("/v1/node/pools", {"Name": "brief"})
    agent.delete("/v1/node/pool/brief")
    agent.cli("intention", "create", "-allow", "a", "b")
    agent.cli("intention", "delete", "a", "b")
    until(lambda: agent.get(f"/v1/node/{node}")["Status"] == "down", "a node that is down", 60)
    agent.put(f"/v1/node/{node}/purge")
    agent.put("/v1/system/gc")


def test_record(lab):
    agent = start_agent(lab)
    exercise(lab, agent)
    fill(lab, agent)
    catalog = agent.data_dir / "client/catalog.json"
    until(lambda: '"web"' in catalog.read_text(), "the catalog's copy")
    agent.cli("operator", "snapshot", "save", agent.host.folder / "saved.snap")
    said = {path: agent.get(f"/v1/{path}") for path in READS.split()}
    agent.host.write("answers.json", json.dumps({"token": agent.token, "said": said}))
    # These are in memory, and a proxy and a restarted agent read them.
    copy = f"mkdir secrets; cp $(find {agent.data_dir} -path '*/secrets/*.json') secrets"
    agent.host.run("sh", "-c", f"cd {agent.host.folder}; {copy}")
    agent.stop(signal.SIGKILL)
    agent.host.power_off()
    with tarfile.open(FIXTURES / f"every-kind-{len(recorded()) + 1}.tar.gz", "x:gz") as archive:
        for name in ("data", "secrets", "saved.snap", "saved.snap.keys", "answers.json"):
            archive.add(agent.host.folder / name, name)
