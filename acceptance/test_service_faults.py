"""Services, checks, templates and DNS through restarts, outages and mistakes."""

import signal
import sys
from pathlib import Path

import pytest
from jobs import (
    IDLE,
    NO_RESCHEDULE,
    SMALL_ROOT,
    address,
    block,
    deployment,
    events,
    group,
    inside,
    job,
    port,
    purge_all,
    start,
    status_of,
    stays,
    story,
    task,
    template,
    tidy,  # noqa: F401
    update,
    wait_output,
    wait_status,
    web,
)
from lab import until
from programs import USE_DOCKER, Docker
from test_services import DNS, check, dig, listed, offline, service, wait_checks, wait_file

# A name server on loopback that gives 192.0.2.7 for every name.
UPSTREAM = """
import socket
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 53))
while True:
    query, asker = server.recvfrom(512)
    head, record = "8180 0001 0001 0000 0000", "c00c 0001 0001 00000000 0004 c0000207"
    server.sendto(query[:2] + bytes.fromhex(head) + query[12:] + bytes.fromhex(record), asker)
"""


def health(agent, name):
    return sorted(entry["Health"] for entry in agent.get(f"/v1/service/{name}"))


def index_of(agent, path):
    return agent.request("GET", path)[1]["X-Nomad-Index"]


def script(command, **keys):
    keys = {"command": "/bin/sh", "args": ["-c", command], "interval": "1s", **keys}
    return block("check", name="own", type="script", timeout="1s", **keys)


def test_health_is_listed_and_written_only_when_it_changes(dev):
    tagged = service("pair", check(), block("meta", team="core"))
    sick, well = start(dev, "pair", port(), web("hi", tagged), count=2)
    until(lambda: health(dev, "pair") == ["passing", "passing"], "health")
    inside(dev, sick, "rm local/health")
    until(lambda: health(dev, "pair") == ["critical", "passing"], "both instances")
    [entry] = dev.get("/v1/service/pair?passing")
    assert (entry["AllocID"], entry["Meta"]) == (well["ID"], {"team": "core"})
    assert dev.get(f"/v1/allocation/{well['ID']}/services") == [entry]
    assert len(dev.get("/v1/job/pair/services")) == 2
    assert len(dev.get("/v1/service/pair?choose=1|key")) == 1
    assert status_of(dev.get, "/v1/service/pair?choose=one") == 400
    before = [entry["ModifyIndex"] for entry in dev.get("/v1/service/pair")]
    stays(lambda: [e["ModifyIndex"] for e in dev.get("/v1/service/pair")] == before, "quiet", 3)


def test_the_example_lists_both_of_its_servers(dev):
    dev.cli("job", "run", "-detach", Path(__file__).parent.parent / "examples/services.nomad.hcl")
    [reader] = [a for a in dev.wait_allocs("services", 3) if a["TaskGroup"] == "reader"]
    until(lambda: dev.read_file(reader, "list/local/servers").count("(passing)") == 2, "both")


def test_https_check_verifies_unless_it_is_told_not_to(lab):
    host = lab.host("one")
    key, cert = host.folder / "key.pem", host.folder / "cert.pem"
    made = ("-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", cert, "-subj", "/CN=shop")
    host.run("openssl", "req", "-x509", *made)
    serving = ("-accept", "8443", "-www", "-key", key, "-cert", cert)
    host.spawn("openssl", "s_server", *serving, log="tls.log")
    agent = host.agent(server=True, client=True).wait_ready()
    keys = {"type": "http", "protocol": "https", "path": "/", "interval": "1s", "timeout": "1s"}
    lax = service("lax", block("check", tls_skip_verify=True, **keys))
    [alloc] = start(
        agent, "tls", port(static=8443), lax, service("strict", block("check", **keys)), task()
    )
    until(lambda: "invalid peer certificate" in agent.cli("alloc", "checks", alloc["ID"]).stdout)
    until(lambda: health(agent, "lax") == ["passing"], "the check that does not verify")
    assert health(agent, "strict") == ["critical"]


def test_deleted_instance_stays_out_until_it_changes(dev):
    [alloc] = start(dev, "cut", port(), web("hi", service("cut", check())))
    [entry] = until(lambda: dev.get("/v1/service/cut?passing"))
    dev.cli("service", "delete", "cut", entry["ID"])
    stays(lambda: listed(dev, "cut") == [], "it is out", 2)
    assert dev.cli("service", "delete", "cut", entry["ID"], check=False).returncode == 1
    inside(dev, alloc, "rm local/health")
    until(lambda: health(dev, "cut") == ["critical"], "its return")


def test_script_check_runs_in_its_task_and_can_warn(dev):
    own = script("echo in $NOMAD_TASK_NAME; exit $(cat ${NOMAD_TASK_DIR}/code)", task="main")
    main = task(f"echo 0 > local/code; {IDLE}")
    [alloc] = start(dev, "scripted", port(), service("scripted", own), main)
    wait_checks(dev, alloc, own="success")
    assert "in main" in dev.cli("alloc", "checks", alloc["ID"]).stdout
    for code, status in (1, "warning"), (2, "critical"):
        inside(dev, alloc, f"echo {code} > local/code")
        until(lambda status=status: health(dev, "scripted") == [status], status)


def test_script_that_hangs_or_floods_is_cut_short(dev):
    [alloc] = start(dev, "flood", port(), task(IDLE, service("flood", script("yes"))))
    wait_checks(dev, alloc, own="failure")
    assert "timed out after 1s" in dev.cli("alloc", "checks", alloc["ID"]).stdout


def test_deployment_minds_on_update_and_names_the_check_that_failed(dev):
    def submit(name, **keys):
        broken = service(name, check(path="/nowhere", **keys))
        rollout = update(healthy_deadline="3s", progress_deadline="6s")
        dev.submit(job(name, group(port(), broken, rollout, web("hi"))))

    submit("lenient", on_update="ignore")
    submit("strict")
    deployment(dev, "lenient", 0, "successful")
    deployment(dev, "strict", 0, "failed")
    assert 'check "up" of service "strict"' in story(dev, dev.allocs("strict")[0])


def test_check_restart_uses_up_the_restart_policy(dev):
    doomed = check(block("check_restart", limit=1, grace="0s"), path="/nowhere")
    policy = block("restart", attempts=1, delay="100ms", mode="fail")
    dev.submit(job("doom", group(port(), policy, NO_RESCHEDULE, service("doom", doomed), web("x"))))
    [alloc] = until(lambda: dev.allocs("doom"))
    wait_status(dev, alloc, "failed")
    assert len(events(dev, alloc, "Started")) == 2
    assert listed(dev, "doom") == []


def test_restarted_task_is_unlisted_when_its_signal_comes(dev):
    ask = f"curl -s {dev.url}/v1/service/polite; echo; exit"
    main = task(f"trap '{ask}' INT; echo up; while sleep 0.05; do :; done", service("polite"))
    [alloc] = start(dev, "polite", port(), main)
    wait_output(dev, alloc, "up")
    until(lambda: listed(dev, "polite"))
    dev.cli("alloc", "restart", alloc["ID"])
    assert wait_output(dev, alloc, "]").split()[1] == "[]"
    until(lambda: listed(dev, "polite"), "its return")


def test_service_with_no_address_says_why(dev):
    [alloc] = start(dev, "lost", port(), service("lost", address_mode="alloc"), task())
    until(lambda: "needs a group network in bridge" in story(dev, alloc), "the reason")
    assert listed(dev, "lost") == []


def test_task_service_sees_what_a_template_sets(dev):
    settings = template("ZONE=north", "local/env", env=True)
    start(dev, "zoned", port(), task(IDLE, settings, service("zoned", tags=["${ZONE}"])))
    until(lambda: [s["Tags"] for s in dev.get("/v1/service/zoned")] == [["north"]], "its tag")


def test_template_lists_variables_and_follows_them_with_the_default_wait(dev):
    data = '{{ range nomadVarList "many" }}{{ (nomadVar .Path).k.Value }} {{ end }}'
    plain = block("template", data=data, destination="local/out", change_mode="noop")
    [alloc] = start(dev, "lister", task(IDLE, plain))
    for name in "ab":
        dev.put(f"/v1/var/many/{name}", {"Items": {"k": name.upper()}})
    wait_file(dev, alloc, ["A", "B"])
    dev.delete("/v1/var/many/a")
    wait_file(dev, alloc, ["B"])


def test_restart_of_a_client_changes_nothing_in_the_catalog(lab):
    [server], [client] = lab.cluster(1, 1, block("client", SMALL_ROOT))
    inner = block("network", block('port "http"', to=8080), mode="bridge")
    both = service("outer", check()), service("inner", check(), address_mode="alloc")
    [alloc] = start(server, "kept", inner, *both, web("hi"))
    until(lambda: health(server, "outer") == health(server, "inner") == ["passing"], "health")
    assert listed(server, "outer") == [address(server, alloc)]
    assert listed(server, "inner")[0].endswith(":8080")
    before = index_of(server, "/v1/services")
    client.stop(signal.SIGKILL)
    client.start().wait_ready()
    stays(lambda: index_of(server, "/v1/services") == before, "no write", 3)
    inside(server, alloc, "rm local/health")
    until(lambda: health(server, "outer") == ["critical"], "its checks run again")
    purge_all(server)


def test_files_and_dns_outlast_the_server_and_a_restart_without_it(lab):
    [server], [client] = lab.cluster(1, 1, DNS)
    data = '{{ range nomadService "web" }}{{ .Address }}:{{ .Port }}{{ end }}'
    [web_alloc] = start(server, "web", port(), service("web"), web("hi"))
    where = address(server, web_alloc)
    until(lambda: listed(server, "web"))
    [reader] = start(server, "reader", task(IDLE, template(data)))
    wait_file(server, reader, [where])
    label = client.node()["Attributes"]["unique.dns_label"]
    assert dig(server, f"{label}.node.waggon", "+short").split() == [client.host.ip]
    stored = client.data_dir / "client/catalog.json"
    until(lambda: where.split(":")[1] in stored.read_text(), "the stored copy")
    server.stop(signal.SIGKILL)
    client.stop(signal.SIGKILL)
    client.start()
    until(lambda: dig(client, "web.service.consul", "+short").split() == [client.host.ip])
    server.start().wait_ready()
    client.wait_ready()
    stays(lambda: len(events(server, reader, "Started")) == 1, "no restart", 3)
    wait_file(server, reader, [where])


def test_bridge_task_has_other_names_forwarded_also_after_an_agent_restart(lab):
    host = offline(lab.host("dev"))
    agent = host.agent(block("client", SMALL_ROOT), server=True, client=True).wait_ready()
    program = host.write("upstream.py", UPSTREAM)
    start(agent, "upstream", task(f"exec {sys.executable} {program}"))
    start(agent, "target", port(), service("target"), task())
    [caller] = start(agent, "caller", block("network", mode="bridge"), task(IDLE, driver="exec"))

    def resolves(name, ip):
        lookup = f"busybox nslookup -type=a {name} || true"
        return f"Address: {ip}\n" in inside(agent, caller, lookup).stdout

    until(lambda: resolves("outside.test", "192.0.2.7"), "the host's resolver")
    agent.stop(signal.SIGKILL)
    agent.start().wait_ready()
    until(lambda: resolves("target.service.waggon", host.ip), "the catalog")
    purge_all(agent)


@pytest.mark.docker
def test_container_is_listed_at_its_own_address_and_resolves_it(lab):
    host = offline(lab.host("dock"))
    Docker(host)
    agent = host.agent(USE_DOCKER, server=True, client=True).wait_ready()
    until(lambda: agent.node()["Attributes"].get("driver.docker"), "the docker driver")
    lookups = "while sleep 0.3; do nslookup -type=a boxed.service.consul; done"
    args = ["sh", "-c", f"httpd -p 8001 -h /etc; {lookups}"]
    config = block("config", image="busybox:1", args=args, ports=["http"])
    own = service("boxed", check(path="/hosts", address_mode="driver"), address_mode="driver")
    main = block('task "main"', config, own, driver="docker", kill_timeout="1s")
    [alloc] = start(agent, "boxed", port(to=8001), main)
    [entry] = until(lambda: agent.get("/v1/service/boxed?passing"), "a passing instance")
    assert entry["Port"] == 8001 and entry["Address"] != host.ip
    wait_output(agent, alloc, f"Address: {entry['Address']}\n")
    purge_all(agent)
