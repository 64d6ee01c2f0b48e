"""Further cases of each kind of fault in test_reported_faults.py, under the same headings."""

import copy
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from jobs import (
    IDLE,
    NO_RESTART,
    block,
    constraint,
    deployment,
    group,
    inside,
    job,
    port,
    start,
    state,
    status_of,
    stays,
    task,
    template,
    tidy,  # noqa: F401
    update,
    wait_output,
    wait_status,
    web,
)
from lab import IS_NOMAD, until
from test_reported_faults import checked, checks, lines, read_variable, set_variable, wait_lines
from test_stress import QUICK_HEARTBEATS, lone_server, spec

pytestmark = pytest.mark.skipif(IS_NOMAD, reason="written for waggon, and not tried on Nomad")

# Addresses and ports


def ipv6_host(lab, name, ip):
    host = lab.host(name)
    host.run("ip", "addr", "add", f"{ip}/64", "dev", "eth0", "nodad")
    return host


def test_every_form_of_an_ipv6_address_joins(lab):
    listen = 'bind_addr = "::"\n' + block("advertise", rpc="fd72::1", serf="[fd72::1]")
    server = ipv6_host(lab, "server", "fd72::1").agent(listen, server=True).wait_ready()
    forms = [
        block("client", servers=["[fd72::1]"]),
        block("client", block("server_join", retry_join=["fd72::1"])),
        block("client", block("server_join", retry_join=["[fd72:0::1]:4647"])),
    ]
    for number, form in enumerate(forms, 2):
        ipv6_host(lab, f"client{number}", f"fd72::{number}").agent(form, client=True)
    until(lambda: [n["Status"] for n in server.get("/v1/nodes")] == ["ready"] * 3, "three nodes")
    assert "client2" in server.cli("node", "status", "-address=http://[fd72::1]:4646").stdout


def test_an_ipv6_port_is_bracketed_for_its_task_and_its_check(lab):
    six = block("client", block('host_network "six"', cidr="fd73::/64"))
    agent = ipv6_host(lab, "six", "fd73::1").agent(six, server=True, client=True).wait_ready()
    [alloc] = start(
        agent, "six", port(static=7100, host_network="six"), checked("six", "/"), web(6)
    )
    until(lambda: checks(agent, alloc) == ["success"], "passing check")
    assert inside(agent, alloc, "echo $NOMAD_ADDR_http").stdout == "[fd73::1]:7100\n"


def slow_to_stop(log, **keys):
    script = f"trap 'sleep 2; echo down >> {log}; exit' INT TERM; echo up >> {log}"
    return task(script + "; while :; do sleep 0.1; done", kill_timeout="20s", **keys)


@pytest.mark.parametrize(
    "way, kind",
    [
        ("gc", "service"),
        ("other-job", "service"),
        ("other-group", "system"),
        ("alloc-stop", "system"),
    ],
)
def test_a_port_is_taken_until_its_task_has_ended(dev, way, kind):
    name = f"{way}-{kind}"
    log = dev.host.folder / name

    def submit(name, group_name="main"):
        dev.submit(
            job(name, group(port(static=7109), slow_to_stop(log), name=group_name), type=kind)
        )

    submit(name)
    wait_lines(log, 1)
    if way == "alloc-stop":
        dev.put(f"/v1/allocation/{dev.allocs(name)[0]['ID']}/stop")
    elif way == "other-group":
        submit(name, "renamed")
    else:
        dev.delete(f"/v1/job/{name}?purge={way != 'other-job'}")
        if way == "gc":
            dev.put("/v1/system/gc")
        submit(name + "-next" * (way == "other-job"))
    assert wait_lines(log, 3) == ["up", "down", "up"]


@pytest.mark.parametrize("successor", ["old", "new"])
def test_a_node_that_was_lost_lets_a_port_go_before_it_gives_it_again(lab, successor):
    [server], [client] = lab.cluster(1, 1, QUICK_HEARTBEATS)
    log = client.host.folder / "log"
    [old] = start(server, "old", port(static=7112), slow_to_stop(log))
    wait_lines(log, 1)
    client.stop()
    wait_status(server, old, "lost")
    if successor == "new":
        server.delete("/v1/job/old")
        server.submit(job("new", group(port(static=7112), slow_to_stop(log))))
    client.start()
    assert wait_lines(log, 3) == ["up", "down", "up"]


def test_a_node_that_was_lost_frees_its_memory_before_it_gives_it_again(lab):
    [server], [client] = lab.cluster(1, 1, QUICK_HEARTBEATS)
    log = client.host.folder / "log"
    [old] = start(server, "old", slow_to_stop(log, memory=10000))
    wait_lines(log, 1)
    client.stop()
    wait_status(server, old, "lost")
    server.delete("/v1/job/old")
    server.submit(job("new", group(slow_to_stop(log, memory=10000))))
    client.start()
    assert wait_lines(log, 3) == ["up", "down", "up"]


def test_changing_any_part_of_a_port_reaches_the_task(dev):
    seen = dev.host.folder / "parts"
    app = task(f"echo $NOMAD_HOST_PORT_a $NOMAD_PORT_a $NOMAD_PORT_b >> {seen}; {IDLE}")
    ports = [port("a", static=7110), port("a", static=7111), port("a", static=7111, to=80)]
    for version, network in enumerate([*ports, port("b", static=7111)]):
        dev.submit(job("parts", group(update(), network, app)))
        deployment(dev, "parts", version, "successful")
    assert wait_lines(seen, 4) == ["7110 7110", "7111 7111", "7111 80", "7111"]


# Interpolation


def test_each_service_sees_its_own_scope_on_every_version(dev):
    def spec(tag):
        def service(name):
            tags = [tag, "${NOMAD_META_who}", "${node.datacenter}", "${NOMAD_ALLOC_INDEX}"]
            return block("service", name=name, provider="nomad", port="http", tags=tags)

        tasks = [task(IDLE, block("meta", who=it), service(it), name=it) for it in ("ann", "bob")]
        meta = block("meta", who="all")
        return job("scope", group(update(), port(), meta, service("all"), *tasks))

    def tags():
        return [s["Tags"] for it in ("all", "ann", "bob") for s in dev.get(f"/v1/service/{it}")]

    for tag in ("blue", "green"):
        dev.submit(spec(tag))
        right = [[tag, who, "dc1", "0"] for who in ("all", "ann", "bob")]
        until(lambda: tags() == right, f"the tags {right}")
    assert len(dev.allocs("scope")) == 1


def test_every_reader_of_a_value_agrees(dev):
    meta = block("meta", place="${node.datacenter}-${NOMAD_ALLOC_INDEX}")
    env = block("env", PLACE="${NOMAD_META_place}")
    data = '{{ env "PLACE" }} {{ env "NOMAD_META_place" }} {{ env "node.pool" }}'
    script = "echo ${PLACE} $PLACE $NOMAD_META_place $(cat $NOMAD_TASK_DIR/${NOMAD_META_place})"
    app = task(f"{script}; {IDLE}", env, template(data, "local/${NOMAD_META_place}"))
    [alloc] = start(dev, "agree", meta, app)
    assert wait_output(dev, alloc, "\n").split() == ["dc1-0"] * 5 + ["default"]
    assert inside(dev, alloc, "echo $PLACE").stdout == "dc1-0\n"


def test_a_command_in_a_task_has_the_tasks_user_and_home(dev):
    [alloc] = start(dev, "homely", task(IDLE, block("env", HOME="/srv"), user="daemon"))
    assert inside(dev, alloc, "echo $(id -un) $USER $HOME").stdout == "daemon daemon /srv\n"


# Restarts


def test_a_task_that_is_taken_back_has_all_that_it_had(lab):
    [server], [client] = lab.cluster(1, 1)
    log = client.host.folder / "log"
    set_variable(server, "back", "first")
    from_variable = template(
        f"WORD={read_variable('back')}", "local/env", env=True, change_mode="noop"
    )
    signalled = template(read_variable("back"), change_mode="signal", change_signal="SIGHUP")
    traps = f"trap 'echo hup >> {log}' HUP; trap 'echo usr1 >> {log}; exit' USR1"
    script = f"{traps}; echo $WORD >> {log}; while :; do sleep 0.1; done"
    main = task(script, from_variable, signalled, kill_signal="SIGUSR1", user="daemon")
    last = task(f"echo last >> {log}", block("lifecycle", hook="poststop"), name="last")
    client.host.write("log", "").chmod(0o666)
    [alloc] = start(server, "back", main, last)
    wait_lines(log, 1)

    client.stop(signal.SIGKILL)
    set_variable(server, "back", "second")
    client.start().wait_ready()
    assert wait_lines(log, 2) == ["first", "hup"]
    until(lambda: server.read_file(alloc, "main/local/env") == "WORD=second", "the new file")
    assert inside(server, alloc, "echo $(id -un) $NOMAD_TASK_NAME").stdout == "daemon main\n"
    server.cli("alloc", "restart", alloc["ID"])
    assert wait_lines(log, 4)[2:] == ["usr1", "second"]
    server.cli("job", "stop", "-detach", "back")
    assert wait_lines(log, 6)[4:] == ["usr1", "last"]


def test_a_reboot_brings_back_a_payload_an_identity_and_a_sidecar(lab):
    [server], [client] = lab.cluster(1, 1)
    log = client.host.folder / "log"
    script = "cd $NOMAD_TASK_DIR; test -s ../secrets/nomad_token && echo $(cat in) $WORD"
    main = task(
        f"{script} >> {log}; {IDLE}",
        block("dispatch_payload", file="in"),
        block("identity", file=True),
        template("WORD=word", "secrets/env", env=True),
    )
    hook = block("lifecycle", hook="prestart", sidecar=True)
    side = task(f"echo side >> {log}; {IDLE}", hook, name="side")
    server.submit(job("boot", block("parameterized"), group(main, side), type="batch"))
    server.put("/v1/job/boot/dispatch", {"Payload": "aGk="})
    wait_lines(log, 2)
    client.host.power_off()
    client.host.power_on()
    client.start().wait_ready()
    assert sorted(wait_lines(log, 4, timeout=90)) == ["hi word"] * 2 + ["side"] * 2


def test_restart_attempts_are_counted_across_an_agent_restart(lab):
    [server], [client] = lab.cluster(1, 1)
    log = client.host.folder / "log"
    twice = block("restart", attempts=2, interval="1h", delay="2s", mode="fail")
    never = block("reschedule", attempts=0, unlimited=False)
    server.submit(job("count", group(twice, never, task(f"echo >> {log}; exit 1")), type="batch"))
    wait_lines(log, 2)
    client.stop(signal.SIGKILL)
    client.start().wait_ready()
    [alloc] = server.wait_allocs("count", status="failed")
    assert (len(lines(log)), state(server, alloc)["Restarts"]) == (3, 2)


# Scheduling


def test_the_reschedule_limit_outlives_a_collection_and_a_new_evaluation(dev):
    once = block("reschedule", attempts=1, interval="1h", delay="5s", unlimited=False)
    log = dev.host.folder / "tries"
    dev.submit(
        job(
            "tries", group(NO_RESTART, once, update(max_parallel=0), task(f"echo >> {log}; exit 1"))
        )
    )
    dev.wait_allocs("tries", 2, "failed")
    dev.put("/v1/system/gc")
    status_of(dev.put, "/v1/job/tries/evaluate", {"JobID": "tries"})
    stays(lambda: len(lines(log)) == 2, "no third try", 7)


def test_finished_batch_work_is_not_run_again_after_a_collection(dev):
    log = dev.host.folder / "once"
    quick = group(task(f"echo >> {log}"), name="quick")
    dev.submit(job("partly", quick, group(task()), type="batch"))
    dev.wait_allocs("partly", status="complete")
    dev.put("/v1/system/gc")
    dev.put("/v1/job/partly/evaluate", {"JobID": "partly"})
    stays(lambda: len(lines(log)) == 1, "one run")


def test_a_new_count_under_canaries_ends_with_each_index_once(dev):
    def running():
        return sorted((a["Name"], a["JobVersion"]) for a in dev.allocs("grow", "running"))

    dev.submit(job("grow", group(update(), task(), count=3)))
    deployment(dev, "grow", 0, "successful")
    newer = update(canary=2, max_parallel=2), task("exec sleep 601")
    dev.submit(job("grow", group(*newer, count=3)))
    dev.wait_allocs("grow", 5)
    dev.submit(job("grow", group(*newer, count=4)))
    rollout = deployment(dev, "grow", 2, "running")["ID"]
    until(
        lambda: dev.put(f"/v1/deployment/promote/{rollout}", {"DeploymentID": rollout, "All": True})
    )
    deployment(dev, "grow", 2, "successful")
    until(lambda: running() == [(f"grow.main[{i}]", 2) for i in range(4)], "four of the newest")


def test_changes_that_no_task_can_see_restart_nothing(dev):
    changes = [
        "",
        block("spread", attribute="${node.datacenter}"),
        constraint("${attr.kernel.name}", "=", "linux"),
        block("restart", attempts=7) + block("reschedule", delay="9s") + block("migrate"),
    ]
    for version, change in enumerate(changes):
        # The order of ports and of tasks changes too.
        names = ["a", "b"][:: 1 if version % 2 else -1]
        ports = block("network", *(block(f'port "{name}"') for name in names))
        tasks = [task(name=name) for name in names]
        dev.submit(job("still", group(update(), change, ports, *tasks), priority=50 + version))
        deployment(dev, "still", version, "successful")
    assert len(dev.allocs("still")) == 1


def test_a_prestart_sidecar_and_a_poststop_task_count_against_the_node(dev):
    side = task(IDLE, block("lifecycle", hook="prestart", sidecar=True), name="side", memory=5000)
    last = task("true", block("lifecycle", hook="poststop"), name="last", memory=9000)
    for name, tasks in (("before", [task(memory=5000), side]), ("after", [task(), last])):
        dev.submit(job(name, group(*tasks, count=2)))
        until(lambda: dev.allocs(name, "running"), "running allocation")
        assert len(dev.allocs(name)) == 1
        dev.delete(f"/v1/job/{name}")
        dev.wait_allocs(name, status="complete")


# Requests


def winners(call, *args):
    with ThreadPoolExecutor(12) as pool:
        return list(pool.map(lambda _: status_of(call, *args), range(12))).count(200)


def test_of_concurrent_writes_under_one_condition_one_wins(lab):
    server = lone_server(lab)
    for turn in range(5):
        name = f"race-{turn}"
        assert winners(server.put, f"/v1/var/{name}?cas=0", {"Items": {"a": "b"}}) == 1
        lock = {"Items": {"a": "b"}, "Lock": {"TTL": "30s", "LockDelay": "15s"}}
        assert winners(server.put, f"/v1/var/{name}/lock?lock-acquire", lock) == 1
        new = spec(name) | {"EnforceIndex": True, "JobModifyIndex": 0}
        assert winners(server.put, "/v1/jobs", new) == 1
        server.put("/v1/jobs", spec(name, changed="yes"))
        back = {"JobID": name, "JobVersion": 0, "EnforcePriorVersion": 1}
        assert winners(server.put, f"/v1/job/{name}/revert", back) == 1
        index = server.get(f"/v1/job/{name}")["JobModifyIndex"]
        scale = {"Count": 1, "Target": {"Group": "main"}, "JobModifyIndex": index}
        assert winners(server.put, f"/v1/job/{name}/scale", scale) == 1


def places(value, path=()):
    """The path of everything in a JSON value."""
    yield path
    if isinstance(value, (dict, list)):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def test_an_odd_value_anywhere_in_a_job_is_taken_or_refused(lab):
    server = lone_server(lab)
    app = task(IDLE, template("a"), block("artifact", source="http://127.0.0.1/a"))
    wish = block("affinity", attribute="${node.class}", value="big")
    rich = group(update(canary=1), port(), checked("odd", "/"), wish, app, count=0)
    whole = server.put("/v1/jobs/parse", {"JobHCL": job("odd", rich), "Canonicalize": True})
    for *above, key in filter(None, places(whole)):
        for odd in (None, [None], -1, 2**63 - 1):
            holder = changed = copy.deepcopy(whole)
            for step in above:
                holder = holder[step]
            if isinstance(odd, int) and type(holder[key]) is not int:
                continue
            holder[key] = odd
            status = status_of(server.put, "/v1/job/odd/plan", {"Job": changed, "Diff": True})
            assert status in (200, 400, 404, 501), (above, key, odd)
    assert "panicked" not in server.log()


@pytest.mark.parametrize(
    "odd",
    [
        "count = null",
        "count = -1",
        "count = 1e30",
        "count = 1 / 0",
        "meta { a = null }",
        "meta = null",
        'shutdown_delay = "9999999999h"',
        'shutdown_delay = "-1s"',
        'service { tags = [null, "a"] }',
        'network { port "a" { static = 70000 } }',
        'dynamic "constraint" {\n for_each = null\n content {}\n}',
        "update { stagger = true ? null : 1 }",
    ],
)
def test_an_odd_value_in_a_file_is_taken_or_refused_with_its_place(dev, odd):
    file = dev.host.write("odd.nomad.hcl", job("odd", group(odd, task())))
    done = dev.cli("job", "run", "-output", file, check=False)
    if done.returncode == 0:
        assert json.loads(done.stdout)["Job"]["ID"] == "odd"
    else:
        assert done.returncode == 1 and "odd.nomad.hcl:" in done.stderr, done.stderr
