"""Tasks under crashes and reboots, and the parts around a task that test_tasks.py leaves out."""

import bz2
import gzip
import hashlib
import json
import lzma
import os
import random
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
from jobs import (
    IDLE,
    NO_RESTART,
    batch,
    block,
    events,
    fetch,
    group,
    inside,
    job,
    processes,
    start,
    state,
    story,
    task,
    template,
    tidy,  # noqa: F401
    wait_output,
    wait_status,
)
from lab import BINARY, Lab, until
from test_tasks import publish

pytestmark = pytest.mark.beyond("these cases hold waggon to its own design")

# A bucket that knows the keys `site/a` and `site/sub/b`, and answers only signed requests.
BUCKET = """
from http.server import BaseHTTPRequestHandler, HTTPServer
KEYS = ["site/a", "site/sub/b"]
class Bucket(BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, query = self.path.partition("?")
        key = path.removeprefix("/bucket/")
        listed = "".join(f"<Contents><Key>{key}</Key></Contents>" for key in KEYS)
        space = "http://s3.amazonaws.com/doc/2006-03-01/"
        if "X-Amz-Credential=me%2F" not in query:
            status, body = 403, ""
        elif "list-type=2" in query:
            status, body = 200, f'<ListBucketResult xmlns="{space}">{listed}</ListBucketResult>'
        else:
            status, body = (200, f"[{key}]") if key in KEYS else (404, "")
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())
HTTPServer(("127.0.0.1", 9000), Bucket).serve_forever()
"""


@pytest.fixture(scope="module")
def dev():
    with Lab() as lab:
        host = lab.host("dev")
        (host.folder / "www").mkdir()
        host.spawn("busybox", "httpd", "-f", "-p", "8000", "-h", "www", log="httpd.log")
        host.spawn(sys.executable, host.write("bucket.py", BUCKET), log="bucket.log")
        host.write("www/index.html", "up")
        until(lambda: fetch(f"{host.ip}:8000"), "web server")
        limits = block("artifact", http_max_size="1MB", decompression_size_limit="2MB")
        yield host.agent(block("client", limits), server=True, client=True).wait_ready()


def leftovers(agent):
    """The mounts, cgroups and supervisors' files of the agent's allocations."""
    host = agent.host
    mounts = Path(f"/proc/{host.init}/mounts").read_text().splitlines()
    parent = f"{host.folder.parent.name}-{host.folder.name}"
    patterns = (f"{parent}/*/*.*/", f"*/{parent}/*/*.*/")
    cgroups = [path for pattern in patterns for path in Path("/sys/fs/cgroup").glob(pattern)]
    mounts = [line for line in mounts if str(agent.data_dir) in line]
    return [*mounts, *filter(Path.is_dir, cgroups), *(agent.data_dir / "client/runs").iterdir()]


def named(host, name):
    """The host's processes of that name that have not ended."""

    def is_it(pid):
        try:
            return re.match(rf"\d+ \({name}\) [^Z]", Path(f"/proc/{pid}/stat").read_text())
        except (FileNotFoundError, ProcessLookupError):
            return False

    return list(filter(is_it, host.pids()))


def supervisors(host):
    """How many of the host's processes are the spawner, a supervisor or a task's init."""
    names = Path(f"/proc/{host.init}/root/proc").glob("[0-9]*/comm")
    return sum(name.read_text() == "waggon-task\n" for name in names)


# Crashes


@pytest.mark.parametrize("driver", ["raw_exec", "exec"])
def test_killing_the_agent_while_tasks_start_and_stop_leaks_nothing(lab, driver):
    """Eight tasks start at once, so each kill finds them at different steps."""
    [server], [client] = lab.cluster(1, 1)
    pauses = random.Random(driver)
    server.submit(job("model", group(NO_RESTART, task(f"echo up; {IDLE}", driver=driver), count=0)))
    model = server.get("/v1/job/model")
    model["TaskGroups"][0]["Count"] = 8

    def crash():
        time.sleep(pauses.uniform(0, 0.08))
        client.stop(signal.SIGKILL)
        client.start().wait_ready()

    for name in "abcdef":
        server.put("/v1/jobs", {"Job": {**model, "ID": name}})
        crash()
        for alloc in server.wait_allocs(name, 8):
            assert wait_output(client, alloc, "up") == "up\n"
        until(lambda: len(processes(client.host, "sleep 600")) == 8, "one process for each task")
        server.delete(f"/v1/job/{name}")
        crash()
        server.wait_allocs(name, 8, "complete")
        assert not processes(client.host, "sleep 600") and not leftovers(client)
        until(lambda: supervisors(client.host) == 1, "nothing but the spawner")


@pytest.mark.parametrize("victim", ["waggon-task", "waggon-spare"])
def test_no_task_fails_after_the_spawner_or_its_spare_is_killed(lab, victim):
    agent = lab.host("node").agent(server=True, client=True).wait_ready()
    host = agent.host
    for name in "ab":
        until(lambda: supervisors(host) == len(named(host, "waggon-spare")) == 1, "an idle spawner")
        [pid] = named(host, victim)
        os.kill(pid, signal.SIGKILL)
        until(lambda: not named(host, "waggon-spare"), "the end of the spare")
        agent.submit(job(name, group(NO_RESTART, task("true"), count=8), type="batch"))
        agent.wait_allocs(name, 8, "complete")
    agent.stop(signal.SIGKILL)
    until(lambda: not named(host, "waggon-(task|spare)"), "the end of the spawner and its spare")


def test_a_task_comes_back_whole_after_a_reboot_and_its_secret_never_touches_the_disk(lab):
    host = lab.host("dev")
    (host.folder / "db").mkdir()
    host.write("db/row", "kept")
    volumes = block("client", block('host_volume "db"', path=f"{host.folder}/db"))
    agent = host.agent(volumes, server=True, client=True).wait_ready()
    blocks = [
        template('{{ print "hu" "sh" }}', "secrets/key"),
        template("own", "etc/app.conf"),
        block("volume_mount", volume="db", destination="/srv"),
    ]
    script = f"cat /secrets/key /etc/app.conf /srv/row; echo; {IDLE}"
    claim = block('volume "db"', type="host", source="db")
    [alloc] = start(agent, "whole", NO_RESTART, claim, task(script, *blocks, driver="exec"))
    wait_output(agent, alloc, "hushownkept\n")
    host.power_off()
    assert not list((agent.data_dir / "alloc" / alloc["ID"] / "main/secrets").iterdir())
    host.power_on()
    agent.start().wait_ready()
    wait_output(agent, alloc, "hushownkept\n", times=2)
    agent.delete("/v1/job/whole")
    wait_status(agent, alloc, "complete")
    assert not leftovers(agent)


def test_a_change_made_while_the_agent_was_down_is_rendered_and_nothing_else_is(lab):
    agent = lab.host("dev").agent(server=True, client=True).wait_ready()
    blocks = [template('{{ file "local/seed" }}'), template("{{ timestamp `.999999999` }}", "at")]
    agent.submit(job("late", group(task(f"cat local/out; {IDLE}", *blocks))))
    [alloc] = until(lambda: agent.allocs("late"))
    until(lambda: "Missing: file(local/seed)" in story(agent, alloc), "word of what is missing")
    seed = agent.data_dir / "alloc" / alloc["ID"] / "main/local/seed"
    seed.write_text("one\n")
    wait_output(agent, alloc, "one\n")
    first = agent.read_file(alloc, "main/at")
    agent.stop(signal.SIGKILL)
    seed.write_text("two\n")
    agent.start().wait_ready()
    assert wait_output(agent, alloc, "two\n") == "one\ntwo\n"
    until(lambda: state(agent, alloc)["Restarts"] == 1, "one restart")
    assert agent.read_file(alloc, "main/at") == first


# Templates


def test_a_broken_template_gives_its_line(dev):
    broken = template("one\ntwo\n{{ divide 0 1 }}")
    assert "local/out: line 3" in story(
        dev, batch(dev, "zero", task("true", broken), status="failed")
    )


def test_a_template_that_needs_an_absent_feature_is_named_at_submit(dev):
    said = dev.submit(job("kv", group(task(IDLE, template("{{ with caRoots }}{{ end }}")))))
    assert "some template functions" in said.stdout + said.stderr


# Artifacts


def test_compressed_files_and_checksum_lists(dev):
    blocks = []
    for extension, module in {"gz": gzip, "bz2": bz2, "xz": lzma}.items():
        name, content = f"{extension}-text.{extension}", module.compress(extension.encode())
        sums = publish(
            dev, f"{name}.sum", f"{hashlib.sha512(content).hexdigest()}  {name}\n".encode()
        )
        options = block("options", checksum=f"file:{sums}")
        blocks.append(block("artifact", options, source=publish(dev, name, content)))
    alloc = batch(dev, "packed", task("cat local/*-text; echo .", *blocks))
    assert wait_output(dev, alloc, ".") == "bz2gzxz.\n"


def test_size_limits_are_named(dev):
    for key, source in {
        "http_max_size": publish(dev, "large", os.urandom(1_100_000)),
        "decompression_size_limit": publish(dev, "small.gz", gzip.compress(bytes(3_000_000))),
    }.items():
        alloc = batch(dev, key, task("true", block("artifact", source=source)), status="failed")
        assert key in story(dev, alloc)


def test_git_gives_the_named_ref_and_subdirectory(dev):
    dev.host.run("sh", "-ec", """
        git init -q repo; cd repo; git config user.name t; git config user.email t@example.com
        mkdir docs; echo old > docs/page; git add .; git commit -qm old; git tag v1
        echo new > docs/page; git commit -qam new
        git clone -q --bare . ../www/repo.git; git -C ../www/repo.git update-server-info""")  # fmt: skip
    source = f"git::http://{dev.host.ip}:8000/repo.git"
    blocks = [
        block("artifact", source=source, destination="local/head"),
        block("artifact", block("options", ref="v1"), source=source + "//docs"),
    ]
    alloc = batch(dev, "cloned", task("cat local/page local/head/docs/page", *blocks))
    assert wait_output(dev, alloc, "new") == "old\nnew\n"


def test_s3_gives_an_object_or_a_directory(dev):
    keys = block("options", aws_access_key_id="me", aws_access_key_secret="hush")
    source = "s3::http://127.0.0.1:9000/bucket/site"
    blocks = [
        block("artifact", keys, source=source + "/a"),
        block("artifact", keys, source=source, destination="local/all"),
    ]
    alloc = batch(dev, "bucket", task("cat local/a local/all/sub/b; echo .", *blocks))
    assert wait_output(dev, alloc, ".") == "[site/a][site/sub/b].\n"


# Drivers and commands


@pytest.mark.skipif(not shutil.which("java"), reason="needs a Java runtime")
def test_java_runs_isolated_as_nobody(dev):
    """The runtime compiles a source file that is given as its class."""
    until(lambda: dev.node()["Attributes"].get("driver.java.version"), "the java driver")
    code = 'class A { public static void main(String[] a) { System.out.println(a[0] + System.getProperty("user.name")); } }'  # noqa: E501
    config = block("config", **{"class": "local/A.java"}, args=["hi "], jvm_options=["-Xmx64m"])
    main = block('task "main"', config, template(code, "local/A.java"), driver="java")
    assert wait_output(dev, batch(dev, "jvm", main), "hi") == "hi nobody\n"


def test_user_sets_home_and_root_is_denied_by_name_and_by_number(dev):
    alloc = batch(dev, "who", task("echo $(id -u) $USER $LOGNAME $HOME", user="nobody"))
    assert wait_output(dev, alloc, "\n") == "65534 nobody nobody /nonexistent\n"
    for user in ("root", "0"):
        denied = batch(dev, f"as-{user}", task("true", driver="exec", user=user), status="failed")
        assert "user.denylist" in story(dev, denied)


def test_a_reserved_core_is_taken_from_other_tasks(dev):
    cores = "grep Cpus_allowed_list /proc/self/status | cut -f2"
    [other] = start(dev, "other", task())
    before = inside(dev, other, cores).stdout
    config = block(
        "config", command="/bin/sh", args=["-c", f"echo $NOMAD_CPU_CORES; {cores}; {IDLE}"]
    )
    [own] = start(
        dev, "own", block('task "main"', config, block("resources", cores=1), driver="exec")
    )
    told, given = wait_output(dev, own, "\n", times=2).split()
    assert told == given and inside(dev, other, cores).stdout != before
    dev.delete("/v1/job/own")
    wait_status(dev, own, "complete")
    assert inside(dev, other, cores).stdout == before


def test_alloc_exec_has_a_terminal_and_ends_with_its_caller(dev):
    [alloc] = start(dev, "shell", task(driver="exec"))
    argv = [BINARY, "alloc", "exec", f"-address={dev.url}", alloc["ID"], "/bin/busybox"]
    on_terminal = (
        "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))"
    )
    script = "test -t 0 && echo terminal in $PWD; exit 4"
    done = dev.host.run(sys.executable, "-c", on_terminal, *argv, "sh", "-c", script, check=False)
    assert done.returncode == 4 and "terminal in /\n" in done.stdout
    caller = dev.host.spawn("timeout", "1", *argv, "sleep", "633", log="exec.log")
    until(lambda: processes(dev.host, "sleep 633"), "the command")
    caller.wait(10)
    until(lambda: not processes(dev.host, "sleep 633"), "the end of the command")


def test_an_action_runs_in_its_task(dev):
    action = block('action "whoami"', command="/bin/echo", args=["${NOMAD_ALLOC_NAME}"])
    [alloc] = start(dev, "acts", task(IDLE, action))
    assert [a["TaskName"] for a in dev.get("/v1/job/acts/actions")] == ["main"]
    assert dev.cli("job", "action", "-job", "acts", "whoami").stdout == "acts.main[0]\n"
    assert "whoami" in dev.cli("job", "action", "-job", "acts", "other", check=False).stderr
    assert len(events(dev, alloc, "Started")) == 1


def test_node_meta_is_set_and_unset(dev):
    dev.cli("node", "meta", "apply", "rack=r7", "row=2")
    dev.cli("node", "meta", "apply", "-unset", "row")
    assert json.loads(dev.cli("node", "meta", "read", "-json").stdout)["Meta"]["rack"] == "r7"
    until(lambda: dev.node()["Meta"].get("rack") == "r7", "the servers' copy")
