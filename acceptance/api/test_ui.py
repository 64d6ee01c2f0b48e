"""The web UI, in headless Chromium. With SHOTS set, a picture of each page goes into that folder."""

import base64
import json
import os
import re
import shutil
import sys
import urllib.error
import urllib.request

import pytest
from jobs import (
    IDLE,
    address,
    block,
    deployment,
    group,
    inside,
    job,
    port,
    start,
    task,
    update,
    wait_status,
    web,
)
from lab import IS_NOMAD, Lab, until
from playwright.sync_api import expect, sync_playwright
from regions import federate, two_regions
from storage.csi_helpers import Storage, single, user

pytestmark = pytest.mark.skipif(IS_NOMAD, reason="Nomad's pages are its own")
expect.set_options(timeout=30_000)
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    context = browser.new_context(viewport={"width": 1280, "height": 800})
    page, faults = context.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda it: it.accept() if it.type == "confirm" else faults.append(it))
    yield page
    context.close()
    assert faults == []


@pytest.fixture(scope="module")
def dev():
    with Lab() as lab:
        agent = lab.host("dev").agent("acl { enabled = true }", server=True, client=True)
        agent.token = until(lambda: agent.put("/v1/acl/bootstrap"), "bootstrap")["SecretID"]
        yield agent.wait_ready()


def shop(version):
    check = block("check", name="up", type="http", path="/health", interval="1s", timeout="1s")
    service = block("service", check, name="shop-web", port="http", provider="nomad")
    ticks = task('i=0; while :; do echo "tick $((i+=1)) ü"; sleep 0.3; done', name="clock")
    front = group(port(), service, update(canary=1), web(version, memory=900), ticks, count=2)
    return job("shop", front)


def sign_in(page, agent, path, secret=None):
    page.goto(agent.url + path)
    page.get_by_label("A token's secret").fill(secret or agent.token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="Token", exact=True)).to_be_visible()


def visit(page, url):
    """Gives a page's status. A signed-in browser first gets a shell, whose status is always 200."""
    with page.expect_response(lambda reply: reply.request.resource_type == "xhr") as real:
        page.goto(url)
    return real.value.status


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    page.get_by_role("main").get_by_role("link", name=name, exact=True).first.click()


def shoot(page, name):
    if folder := os.environ.get("SHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)


def on_any_screen(page, name):
    for width, scheme in [(1280, "light"), (390, "dark")]:
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        shoot(page, f"{scheme}-{name}")


def test_a_job_is_run_its_logs_are_followed_and_its_canary_is_promoted(dev, page):
    sign_in(page, dev, "/ui/jobs")
    follow(page, "Run a job")
    page.get_by_label("The job").fill('job "shop" {\n\n  colour = "red"\n}')
    press(page, "Plan")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("line 3.*colour"))
    shoot(page, "mistake")
    note = dev.host.write("note", "of the agent's host")
    page.get_by_label("The job").fill(job("shop", group(task()), f'name = file("{note}")'))
    press(page, "Plan")
    expect(page.get_by_role("alert")).to_contain_text("file")
    assert "agent's host" not in page.content()
    page.get_by_label("The job").fill(shop("v1"))
    press(page, "Plan")
    expect(page.get_by_role("article")).to_contain_text("2 create")
    press(page, "Run")
    expect(page.get_by_role("article")).to_contain_text("successful")

    follow(page, dev.allocs("shop")[0]["ID"][:8])
    follow(page, "Its logs")
    log = page.get_by_role("log")
    expect(log).to_contain_text("tick 1 ü")
    expect(log).to_contain_text(f"tick {log.inner_text().count('tick') + 3} ü")
    shoot(page, "logs")

    page.goto(dev.url + "/ui/jobs/shop@default/definition")
    expect(page.get_by_label("The job")).to_have_value(shop("v1"))
    page.get_by_label("The job").fill(shop("v2"))
    press(page, "Plan")
    expect(page.get_by_role("article")).to_contain_text("1 canary")
    shoot(page, "plan")
    press(page, "Run")
    page.get_by_role("button", name="Promote").focus()
    healthy = page.get_by_role("article").get_by_role("img")
    expect(healthy).to_have_attribute("aria-label", "healthy 1 of 2")
    shoot(page, "canary")
    page.keyboard.press("Enter")
    deployment(dev, "shop", 1, "successful")
    expect(page.get_by_role("article")).to_contain_text("successful")


def test_every_page_shows_users_text_as_text_on_any_screen(dev, page):
    links = [block("link", label=MARKUP, url=url) for url in ["http://a.test", "javascript:f()"]]
    check = block("check", name=MARKUP, type="tcp", interval="1s", timeout="1s")
    service = block("service", check, name="odd-web", port="http", tags=[MARKUP])
    odd = group(port(), service, web("hi", block("meta", note=MARKUP)), name=MARKUP)
    dev.submit(job("odd", odd, block("ui", *links, description=f"About {MARKUP}")))
    dev.put("/v1/var/nomad/jobs/odd", {"Items": {"a": "b"}})
    dev.submit(job("huge", group(task(memory=10**6))))
    dev.put("/v1/var/odd/one", {"Items": {MARKUP: MARKUP}})
    [alloc] = dev.wait_allocs("odd")
    own, node = f"allocations/{alloc['ID']}", f"clients/{alloc['NodeID']}"
    sign_in(page, dev, "/ui/jobs")
    for path, text in {
        "jobs": "1 waiting",
        "jobs/odd?namespace=default": f"About {MARKUP}",
        "jobs/huge": "memory",
        "jobs/run": "Its variables",
        "jobs/odd@default/definition": "Its variables",
        "jobs/odd@default/allocations": "running",
        "jobs/odd@default/evaluations": "job-register",
        "jobs/odd@default/services": "odd-web",
        "jobs/odd@default/variables": "nomad/jobs/odd",
        "jobs/huge@default/explain": "too little memory",
        "jobs/odd@default/versions": "Version 0",
        "jobs/odd@default/deployments": MARKUP,
        "evaluations": "1 of main",
        own: "of 64.0 MiB",
        f"{own}/main/logs": "stderr",
        f"{own}/main/fs/local%2Findex.html": "hi",
        f"{own}/fs": "alloc/",
        f"{own}/explain": "eth0",
        "clients": dev.host.ip,
        node: "Dynamic ports",
        f"{node}/explain": "network_interface",
        "topology": "odd",
        "servers": f"{dev.host.ip}:4648",
        "services": "odd-web",
        "services/odd-web@default": "passing",
        "variables/new": "Path",
        "variables": "odd/one",
        "variables/var/odd/one@default": MARKUP,
        "variables/var/odd/one@default/edit": "Namespace",
        "namespaces": "default",
        "settings/tokens": "management",
        "search?q=onerror": MARKUP,
    }.items():
        name = re.sub(r"[0-9a-f-]{36}|\W+", "-", path)
        assert visit(page, f"{dev.url}/ui/{path}") == 200, path
        expect(page.get_by_role("main")).to_contain_text(text)
        assert page.locator("main img, a[href^=javascript]").count() == 0, path
        on_any_screen(page, name)


def test_a_volume_shows_who_holds_it_and_why_it_cannot_leave(lab, page):
    agent = single(lab)
    storage = Storage(lab, agent, [agent])
    storage.create("db", block("parameters", note=MARKUP), block("secrets", key="sesame"))
    agent.put("/v1/volume/host/create", {"Volume": {"Name": MARKUP}})
    [alloc] = start(agent, "db", *user("db"))
    main = page.get_by_role("main")

    def check(name, *texts):
        for text in texts:
            expect(main).to_contain_text(text)
        assert page.locator("main img").count() == 0 and "sesame" not in page.content()
        on_any_screen(page, name)

    page.goto(agent.url + "/ui/jobs")
    page.get_by_role("link", name="Storage").click()
    check("volumes", "folders")
    follow(page, "db")
    check("volume", "attached", alloc["ID"][:8], "disk-db")
    storage.fail("ControllerUnpublishVolume", MARKUP)
    agent.cli("job", "stop", "-detach", "db")
    check("volume-stuck", "detaching", re.compile("detach: .*onerror"))
    follow(page, "folders")
    check("plugin", "1 of 1 healthy", "CREATE_DELETE_VOLUME")
    follow(page, "Storage")
    check("plugins", "folders.example.com")
    follow(page, "Host volumes")
    check("host-volumes", "mkdir")
    follow(page, MARKUP)
    check("host-volume", "host_volumes/")
    page.goto(agent.url + "/ui/search?q=onerror")
    follow(page, MARKUP)
    expect(main).to_contain_text("host_volumes/")
    page.goto(agent.url + "/ui/csi/volumes/db@default")
    expect(main).to_contain_text("disk-db")


def meshed(name, *upstreams, proxy="", **job_keys):
    """Each upstream is NAME or NAMESPACE/NAME."""
    blocks = [
        block("upstreams", destination_name=to, destination_namespace=space, local_bind_port=at)
        for at, (space, _, to) in enumerate((it.rpartition("/") for it in upstreams), 5000)
    ]
    connect = block("connect", block("sidecar_service", block("proxy", *blocks, proxy)))
    service = block("service", connect, name=name, port="80")
    return job(name, group(block("network", mode="bridge"), service, task(IDLE)), **job_keys)


def test_calls_are_drawn_with_their_intentions_as_far_as_the_token_may_see(dev, page):
    dev.put("/v1/namespace/bank", {"Name": "bank"})
    listener = block("listener", block("service", name="front"), port=8080)
    door = block(
        "service", block("connect", block("gateway", block("ingress", listener))), name="door"
    )
    dev.submit(job("door", group(block("network", mode="bridge"), door)))
    dev.submit(meshed("front", "cart", "bank/ledger", "stock", MARKUP))
    dev.submit(meshed("cart", "front", "stock", "cart", proxy=block("transparent_proxy")))
    dev.submit(meshed("ledger", "hoard", "default/stock", namespace="bank"))
    for pair in ["door front", "front cart", "-deny cart stock", "default/front bank/ledger"]:
        dev.cli("intention", "create", *pair.split())

    def arrow(told):
        return page.get_by_role("img", name=told)

    sign_in(page, dev, "/ui/services")
    for told in [
        "default/door calls default/front: allowed by an intention",
        "default/front calls bank/ledger: allowed by an intention",
        "default/cart calls default/stock: denied by an intention",
        "default/cart calls default/*: up to the intentions",
        f"default/front calls default/{MARKUP}: denied by default",
        "bank/ledger calls bank/hoard: denied by default",
    ]:
        expect(arrow(told)).to_have_count(1)
    assert page.locator("main img").count() == 0
    dev.cli("intention", "create", "front", "stock")
    expect(arrow("default/front calls default/stock: allowed")).to_have_count(1)
    on_any_screen(page, "calls")
    page.get_by_role("link", name="default/door").press("Enter")
    expect(arrow(" calls ")).to_have_count(1)

    dev.put("/v1/acl/policy/default", {"Rules": block('namespace "default"', policy="read")})
    token = dev.put("/v1/acl/token", {"Type": "client", "Policies": ["default"]})
    page.context.clear_cookies()
    sign_in(page, dev, "/ui/services", token["SecretID"])
    expect(arrow("default/front calls bank/ledger: up to the intentions")).to_have_count(1)
    expect(arrow("bank/ledger calls")).to_have_count(0)
    expect(page.get_by_role("table").last).not_to_contain_text("bank")
    assert "hoard" not in page.content()
    for name in ["door", "front", "cart", "ledger?namespace=bank"]:
        dev.delete(f"/v1/job/{name}")


def test_a_variable_is_edited_and_a_node_is_drained(dev, page):
    dev.put("/v1/var/app", {"Items": {"pem": "a\r\nb", "user": "old"}})
    sign_in(page, dev, "/ui/variables/var/app@default/edit")
    page.get_by_label("Its value").nth(1).fill("new")
    with page.expect_navigation():
        press(page, "Save")
    expect(page.get_by_role("heading", level=1)).to_have_text("app")
    assert dev.get("/v1/var/app")["Items"] == {"pem": "a\r\nb", "user": "new"}

    page.goto(f"{dev.url}/ui/clients/{dev.node()['ID']}")
    page.get_by_label("Deadline").fill("1s")
    press(page, "Drain")
    press(page, "Take new work")
    # The browser can hang if it is closed while it goes to the next page.
    expect(page.get_by_role("button", name="Take no new work")).to_be_visible()
    until(lambda: dev.node()["SchedulingEligibility"] == "eligible", "an eligible node")
    assert dev.node()["LastDrain"]["Status"] == "complete"


def test_nomads_saved_links_keep_their_namespace_through_a_sign_in_and_an_action(dev, page):
    dev.put("/v1/namespace/far", {"Name": "far"})
    for namespace in ["default", "far"]:
        dev.submit(job("twin", group(task(name="logs")), namespace=namespace))
    dev.put("/v1/var/nomad/jobs/twin?namespace=far", {"Items": {"a": "b"}})
    dev.put("/v1/var/nomad/jobs/twins?namespace=far", {"Items": {"a": "b"}})
    dev.put("/v1/var/nomad/jobs/twin", {"Items": {"a": "b"}})
    [alloc] = dev.wait_allocs("twin")
    own = f"allocations/{alloc['ID']}"
    sign_in(page, dev, "/ui/jobs/twin/variables?namespace=far")
    expect(page.get_by_role("row")).to_have_text(["PathNamespaceChanged", re.compile("twinfar")])
    press(page, "Stop")
    press(page, "Start")
    press(page, "Stop")
    expect(page.get_by_role("button", name="Purge")).to_be_visible()
    assert dev.get("/v1/job/twin?namespace=far")["Stop"] and not dev.get("/v1/job/twin")["Stop"]
    for path, text in {
        "jobs?namespace=far&page=2": "twin",
        "jobs/twin@default/main": "Group main",
        "jobs/twin%40default/clients": "twin.main[0]",
        "exec/twin/main/logs": "twin.main[0]",
        f"{own}/logs": "Its logs",
        f"{own}/logs/logs": "logs · stderr",
        f"{own}/logs/fs": "local/",
        f"{own}/fs/logs": "local/",
        own[:20]: "twin.main[0]",
        f"clients/{alloc['NodeID']}/monitor": "Drivers",
    }.items():
        assert visit(page, f"{dev.url}/ui/{path}") == 200, path
        expect(page.get_by_role("main")).to_contain_text(text)
    page.goto(dev.url + "/ui/jobs/twin@far")
    press(page, "Purge")
    expect(page.get_by_role("heading", level=1)).to_have_text("Jobs")

    page.goto(dev.url + "/ui/jobs?namespace=far")
    follow(page, "Run a job")
    page.get_by_label("The job").fill(job("new", group(task(), count=0)))
    press(page, "Plan")
    press(page, "Run")
    expect(page).to_have_url(dev.url + "/ui/jobs/new@far")


def test_a_job_is_dispatched_launched_and_edited_with_the_variables_that_it_had(dev, page):
    takes = block("parameterized", meta_required=["who"], meta_optional=["why"])
    dev.submit(job("greet", takes, group(task("true")), type="batch"))
    dev.submit(job("nightly", block("periodic", cron="0 3 * * *"), group(task()), type="batch"))
    sign_in(page, dev, "/ui/jobs/greet@default/dispatch")
    page.get_by_label("who").fill("me")
    on_any_screen(page, "dispatch")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_contain_text("greet/dispatch-")
    [child] = dev.get("/v1/jobs?prefix=greet/")
    assert dev.get(f"/v1/job/{child['ID']}")["Meta"] == {"who": "me"}
    page.goto(dev.url + "/ui/jobs/nightly")
    press(page, "Launch now")
    expect(page.get_by_role("table")).to_contain_text("nightly/periodic-")
    on_any_screen(page, "periodic")

    declared = 'variable "a" {}\nvariable "b" {}\n'
    values = dev.host.write("values.json", '{"a": "file", "b": "file"}')
    text = declared + job("set", group(task(), count=0), block("meta", both="${var.a} ${var.b}"))
    dev.submit(text, f"-var-file={values}", "-var=b=flag")
    page.goto(dev.url + "/ui/jobs/set/definition")
    page.get_by_label("The job").fill(text.replace("both", "again"))
    press(page, "Plan")
    expect(page.get_by_role("article")).to_contain_text("Meta[again]: file flag")


def test_an_update_keeps_the_keyboards_place_and_comes_again_after_a_refusal(dev, page):
    dev.put("/v1/namespace/rows", {"Name": "rows"})
    dev.submit(job("second", group(task(), count=0), namespace="rows"))
    page.route("**stream=page", lambda route: route.fulfill(status=502))
    sign_in(page, dev, "/ui/jobs?namespace=rows")
    expect(page.get_by_role("status")).to_be_visible()
    page.get_by_role("link", name="second").focus()
    page.unroute("**stream=page")
    dev.submit(job("first", group(task(), count=0), namespace="rows"))
    expect(page.get_by_role("row")).to_have_count(3)
    expect(page.get_by_role("status")).to_be_hidden()
    expect(page.get_by_role("link", name="second")).to_be_focused()

    page.keyboard.type("/firs\n")
    follow(page, "first")
    expect(page).to_have_url(dev.url + "/ui/jobs/first@rows")
    page.goto(f"{dev.url}/ui/search?q={dev.node()['ID'][0]}")
    expect(page.get_by_role("main")).to_contain_text("Only IDs were searched")

    assert visit(page, dev.url + "/ui/jobs/third@rows/definition") == 404
    dev.submit(job("third", group(task(), count=0), namespace="rows"))
    expect(page.get_by_label("The job")).to_have_value(re.compile("third"))
    expect(page.locator("main[data-live]")).to_have_count(0)


def test_capacity_is_what_the_scheduler_holds_and_a_silent_node_holds_up_no_page(lab, page):
    [server], [client] = lab.cluster(servers=1, clients=1)
    early = task("true", block("lifecycle", hook="prestart"), name="early", memory=4000)
    server.submit(job("two", group(early, task(memory=4000))))
    [alloc] = server.wait_allocs("two")
    page.goto(client.url + "/ui/topology")
    expect(page.get_by_role("main")).to_contain_text("Memory: 25% of")

    client.host.unplug()
    for path in [f"allocations/{alloc['ID']}", f"clients/{alloc['NodeID']}"]:
        assert "waiting for the node" in server.get(f"/ui/{path}", timeout=2)


def test_a_log_waits_for_its_task_and_a_rollout_is_failed_and_reverted(dev, page):
    gate = "until [ -e $NOMAD_ALLOC_DIR/go ]; do sleep 0.1; done"
    early = task(gate, block("lifecycle", hook="prestart"), name="early")

    def version(word):
        return job("late", group(update(canary=1), early, task(f"echo {word}; {IDLE}")))

    dev.submit(version("one"))
    [alloc] = until(lambda: dev.allocs("late"), "an allocation")
    sign_in(page, dev, f"/ui/allocations/{alloc['ID']}/main/logs")
    wait_status(dev, alloc, "running")
    inside(dev, alloc, "touch $NOMAD_ALLOC_DIR/go", task="early", check=False)
    expect(page.get_by_role("log")).to_have_text("one")
    deployment(dev, "late", 0, "successful")

    dev.submit(version("two"))
    page.goto(dev.url + "/ui/jobs/late/deployments")
    press(page, "Fail")
    deployment(dev, "late", 1, "failed")
    follow(page, "Versions")
    expect(page.get_by_role("insertion")).to_contain_text("echo two")
    press(page, "Revert")
    expect(page.get_by_role("insertion").first).to_contain_text("echo one")
    on_any_screen(page, "versions")


def test_another_region_is_shown_and_changed_through_this_one(lab, page):
    a, b = (region.start(servers=1) for region in two_regions(lab))
    for agent in a.servers + b.servers + b.clients:
        agent.wait_ready()
    federate(a, b)
    page.goto(a.servers[0].url + "/ui/servers")
    expect(page.get_by_text("leader", exact=True)).to_have_count(2)
    on_any_screen(page, "regions")
    page.get_by_role("navigation", name="Regions").get_by_role("link", name="b").click()
    follow(page, "Run a job")
    page.get_by_label("The job").fill(job("afar", group(task(f"echo there; {IDLE}"))))
    press(page, "Plan")
    press(page, "Run")
    follow(page, b.servers[0].wait_allocs("afar")[0]["ID"][:8])
    expect(page.get_by_role("main")).to_contain_text("of 64.0 MiB")
    follow(page, "Logs")
    expect(page.get_by_role("log")).to_have_text("there")
    follow(page, "afar")
    press(page, "Stop")
    expect(page.get_by_role("button", name="Start")).to_be_visible()
    assert a.servers[0].get("/v1/jobs") == []

    b.servers[0].host.unplug()
    assert "Region b" in a.servers[0].get("/ui/servers", timeout=2)


def test_a_page_shows_what_its_token_may_see_until_that_is_revoked(dev, page):
    dev.put("/v1/namespace/mine", {"Name": "mine"})
    for name, namespace in [("seen", "mine"), ("unseen", "default")]:
        dev.submit(job(name, group(task(), count=0), namespace=namespace))
    dev.submit(job("unseen-too", group(task())))
    [alloc] = dev.wait_allocs("unseen-too")
    rules = block('namespace "mine"', policy="read") + block("node", policy="read")
    dev.put("/v1/acl/policy/mine", {"Rules": rules})
    token = dev.put("/v1/acl/token", {"Type": "client", "Policies": ["mine"]})
    link = dev.cli("ui", "-authenticate", env={"NOMAD_TOKEN": token["SecretID"]}).stdout.strip()
    page.goto(link)
    # Any site could have led here, so the link alone signs nobody in.
    assert page.context.cookies() == []
    press(page, "Sign in")
    expect(page.get_by_role("row")).to_have_count(2)
    for path in ["jobs/unseen@default", f"allocations/{alloc['ID']}", "variables/var/a@default"]:
        assert visit(page, f"{dev.url}/ui/{path}") in (403, 404), path
    for path in ["topology", f"clients/{alloc['NodeID']}", "evaluations", "search?q=seen"]:
        assert visit(page, f"{dev.url}/ui/{path}") == 200, path
        assert "unseen" not in page.content(), path
    page.goto(dev.url + "/ui/jobs/seen@mine")
    assert page.evaluate("document.cookie") == ""
    dev.delete(f"/v1/acl/token/{token['AccessorID']}")
    expect(page.get_by_role("heading", level=1)).to_have_text("Not allowed")


def test_another_sites_page_can_change_nothing(lab, page):
    agent = lab.host("open").agent(server=True).wait_ready()
    agent.submit(job("kept", group(task())))

    def post(path, origin):
        request = urllib.request.Request(agent.url + path, b"", {"Origin": origin})
        try:
            return urllib.request.urlopen(request, timeout=30).status
        except urllib.error.HTTPError as error:
            return error.code

    for path in ["/ui/jobs/kept?do=stop", "/v1/job/kept/evaluate"]:
        assert post(path, f"http://{agent.host.ip}:8080") == 403
    other = f"http://{agent.host.ip}:8080/"
    form = f'<form method=post action="{agent.url}/ui/jobs/kept?do=stop"><button>Go</button>'
    page.route(other, lambda route: route.fulfill(body=form, content_type="text/html"))
    page.goto(other)
    press(page, "Go")
    expect(page.locator("body")).to_contain_text("another site's page")
    reply = page.goto(agent.url + "/ui/jobs/kept?do=stop")
    assert "frame-ancestors 'none'" in reply.headers["content-security-policy"]
    assert not agent.get("/v1/job/kept")["Stop"]
    assert post("/ui/jobs/kept?do=stop", agent.url) == 200
    assert agent.get("/v1/job/kept")["Stop"]


COLLECTOR = """
import http.server, os
class Page(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        print(self.headers.get("Cookie", ""), flush=True)
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(b"<h1>A task's page</h1>")
http.server.ThreadingHTTPServer(("", int(os.environ["NOMAD_PORT_http"])), Page).serve_forever()
"""


def answer_to(url, headers, body=None):
    try:
        reply = urllib.request.urlopen(urllib.request.Request(url, body, headers), timeout=30)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.read().decode()


def test_a_task_that_captures_the_cookie_gets_nothing_with_it(lab, page):
    config = "acl { enabled = true }\naudit { enabled = true }"
    agent = lab.host("dev").agent(config, server=True, client=True)
    made = until(lambda: agent.put("/v1/acl/bootstrap"), "bootstrap")
    agent.token = made["SecretID"]
    script = agent.wait_ready().host.write("collector.py", COLLECTOR)
    agent.submit(job("collector", group(port(), task(f"exec {sys.executable} {script}"))))
    agent.put("/v1/var/private", {"Items": {"a": "hush"}})
    [alloc] = agent.wait_allocs("collector")
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    sign_in(page, agent, "/ui/variables/var/private@default")
    expect(page.get_by_role("main")).to_contain_text("hush")
    key = page.evaluate("localStorage.getItem('waggon-session-key')")

    theirs = f"http://{address(agent, alloc)}/ui/"
    until(lambda: answer_to(theirs, {}), "the task's server")
    page.goto(theirs)
    assert page.evaluate("[localStorage.length, document.cookie]") == [0, ""]
    cookie = until(lambda: agent.stdout(alloc, "main").strip(), "the captured cookie")
    name, value = cookie.split("=")
    assert name == "waggon-session-4646"
    assert agent.token.encode() not in value.encode() + base64.urlsafe_b64decode(value + "==")

    # These requests come from the browser's own address.
    shell = answer_to(agent.url + "/ui/jobs", {"Cookie": cookie})
    assert shell[0] == 200 and "collector" not in shell[1]
    for path in ["variables/var/private@default", "jobs/collector", "jobs/absent"]:
        assert answer_to(f"{agent.url}/ui/{path}", {"Cookie": cookie}) == shell
    guesses = [{"X-Waggon-Session-Key": it} for it in ["none", "A" * 43, value]]
    for extra in [{}, *guesses, {"X-Nomad-Token": value}]:
        headers = {"Cookie": cookie, **extra}
        assert "hush" not in answer_to(agent.url + "/ui/variables/var/private@default", headers)[1]
        assert answer_to(agent.url + "/ui/jobs/collector?do=stop", headers, b"")[0] == 403
        assert answer_to(agent.url + "/v1/var/private", headers)[0] == 403
    streams = ["variables/var/private@default?stream=page"]
    streams += [f"allocations/{alloc['ID']}/main/logs?stream=log"]
    for path in streams:
        curl = ["curl", "-sNm2", "-H", f"Cookie: {cookie}", f"{agent.url}/ui/{path}"]
        seen = agent.host.run(*curl, check=False).stdout
        assert "event: " in seen and "hush" not in seen and "event: bytes" not in seen
    assert not agent.get("/v1/job/collector")["Stop"]
    # The cookie is the real one, and a token's own header needs neither half.
    for extra in [{"X-Waggon-Session-Key": key}, {"X-Nomad-Token": agent.token}]:
        url = agent.url + "/ui/variables/var/private@default"
        assert "hush" in answer_to(url, {"Cookie": cookie, **extra})[1]

    page.goto(agent.url + "/ui/jobs/collector")
    press(page, "Stop")
    expect(page.get_by_role("button", name="Start")).to_be_visible()
    audit = (agent.data_dir / "audit/audit.log").read_text()
    entries = [json.loads(line)["payload"] for line in audit.splitlines()]
    stops = [it for it in entries if it["request"]["query"].get("do") == "stop"]
    assert stops[-1]["auth"]["accessor_id"] == made["AccessorID"]
    assert not any(it in audit + agent.log() + " ".join(urls) for it in (key, value, agent.token))


def test_a_sign_in_holds_for_back_forward_and_new_tabs_until_the_sign_out(dev, page):
    old = {"name": "waggon-token-4646", "value": "b2xk", "domain": dev.host.ip, "path": "/ui"}
    page.context.add_cookies([old])
    sign_in(page, dev, "/ui/clients")
    assert [it["name"] for it in page.context.cookies()] == ["waggon-session-4646"]
    heading = page.get_by_role("heading", level=1)
    page.get_by_role("link", name="Servers").click()
    expect(heading).to_have_text("Servers")
    for move, title in [(page.go_back, "Nodes"), (page.go_forward, "Servers")]:
        move()
        assert heading.inner_text() == title
        assert page.evaluate("[document.compatMode, document.title]") == [
            "CSS1Compat",
            f"{title} · waggon",
        ]

    page.goto(dev.url + "/ui/variables/new")
    page.get_by_label("Path").fill("unsent")
    page.route("**do=save", lambda route: route.abort())
    press(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("No answer came")
    expect(page.get_by_label("Path")).to_have_value("unsent")

    tab = page.context.new_page()
    tab.goto(dev.url + "/ui/settings/tokens")
    expect(tab.get_by_role("main")).to_contain_text("management")
    press(tab, "Sign out")
    expect(tab.get_by_role("heading", level=1)).to_have_text("Sign in")
    assert page.context.cookies() == [] and tab.evaluate("localStorage.length") == 0
    assert page.goto(dev.url + "/ui/servers").status == 403

    # A browser that has lost its key can sign in again.
    sign_in(page, dev, "/ui/servers")
    page.evaluate("localStorage.clear()")
    sign_in(page, dev, "/ui/servers")


def test_a_one_time_link_that_no_site_led_to_signs_in_at_once(dev, browser):
    link = dev.cli("ui", "-authenticate").stdout.strip()
    # A browser says who led it there only over HTTPS or to localhost.
    as_localhost = [f"--host-resolver-rules=MAP localhost {dev.host.ip}"]
    with browser.browser_type.launch(
        executable_path=shutil.which("chromium"), args=as_localhost
    ) as local:
        page = local.new_page()
        page.goto(link.replace(dev.host.ip, "localhost"), wait_until="commit")
        expect(page.get_by_role("link", name="Token", exact=True)).to_be_visible()
        expect(page).to_have_url(re.compile("/ui/jobs"))


def test_pages_and_forms_need_no_script_without_a_token(lab, browser):
    agent = lab.host("open").agent(server=True).wait_ready()
    agent.submit(job("plain", group(task())))
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(agent.url + "/ui/jobs")
        follow(page, "plain")
        press(page, "Stop")
        expect(page.get_by_role("button", name="Start")).to_be_visible()
        page.goto(agent.url + "/ui/settings/tokens")
        page.get_by_label("A token's secret").fill("any")
        press(page, "Sign in")
        expect(page.get_by_role("alert")).to_contain_text("needs JavaScript")
