"""The web UI, in headless Chromium. With SHOTS set, a picture of each page goes into that folder."""

import os
import re
import shutil
import urllib.error
import urllib.request

import pytest
from jobs import IDLE, block, deployment, group, job, port, task, update, web
from lab import IS_NOMAD, Lab, until
from playwright.sync_api import expect, sync_playwright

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
    dev.submit(job("odd", group(port(), web("hi", block("meta", note=MARKUP)), name=MARKUP)))
    dev.submit(job("huge", group(task(memory=10**6))))
    dev.put("/v1/var/odd/one", {"Items": {MARKUP: MARKUP}})
    [alloc] = dev.wait_allocs("odd")
    own, node = f"allocations/{alloc['ID']}", f"clients/{alloc['NodeID']}"
    sign_in(page, dev, "/ui/jobs")
    for path, text in {
        "jobs": "1 waiting",
        "jobs/odd?namespace=default": MARKUP,
        "jobs/huge": "memory",
        "jobs/odd@default/versions": "Version 0",
        "jobs/odd@default/deployments": MARKUP,
        "evaluations": "1 of main",
        own: "Memory:",
        f"{own}/main/fs/local%2Findex.html": "hi",
        f"{own}/fs": "alloc/",
        f"{own}/explain": "eth0",
        "clients": dev.host.ip,
        node: "Dynamic ports",
        f"{node}/explain": "network_interface",
        "topology": "odd",
        "servers": f"{dev.host.ip}:4648",
        "services": "Services",
        "variables": "odd/one",
        "variables/var/odd/one@default": MARKUP,
        "variables/var/odd/one@default/edit": "Namespace",
        "namespaces": "default",
        "settings/tokens": "management",
        "search?q=onerror": MARKUP,
    }.items():
        name = re.sub(r"[0-9a-f-]{36}|\W+", "-", path)
        assert page.goto(f"{dev.url}/ui/{path}").status == 200, path
        expect(page.get_by_role("main")).to_contain_text(text)
        assert page.locator("main img").count() == 0, path
        on_any_screen(page, name)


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
    press(page, "Save")
    expect(page.get_by_role("heading", level=1)).to_have_text("app")
    assert dev.get("/v1/var/app")["Items"] == {"pem": "a\r\nb", "user": "new"}

    page.goto(f"{dev.url}/ui/clients/{dev.node()['ID']}")
    page.get_by_label("Deadline").fill("1s")
    press(page, "Drain")
    press(page, "Take new work")
    until(lambda: dev.node()["SchedulingEligibility"] == "eligible", "an eligible node")
    assert dev.node()["LastDrain"]["Status"] == "complete"


def test_a_page_shows_what_its_token_may_see_until_that_is_revoked(dev, page):
    dev.put("/v1/namespace/mine", {"Name": "mine"})
    for name, namespace in [("seen", "mine"), ("unseen", "default")]:
        dev.submit(job(name, group(task(), count=0), namespace=namespace))
    dev.put("/v1/acl/policy/mine", {"Rules": block('namespace "mine"', policy="read")})
    token = dev.put("/v1/acl/token", {"Type": "client", "Policies": ["mine"]})
    link = dev.cli("ui", "-authenticate", env={"NOMAD_TOKEN": token["SecretID"]}).stdout.strip()
    page.goto(link)
    expect(page.get_by_role("row")).to_have_count(2)
    assert page.goto(dev.url + "/ui/jobs/unseen@default").status == 403
    page.goto(dev.url + "/ui/jobs/seen@mine")
    assert page.evaluate("document.cookie") == ""
    dev.delete(f"/v1/acl/token/{token['AccessorID']}")
    expect(page.get_by_role("heading", level=1)).to_have_text("Not allowed")


def test_another_sites_page_can_change_nothing(lab):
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
    assert not agent.get("/v1/job/kept")["Stop"]
    assert post("/ui/jobs/kept?do=stop", agent.url) == 200
    assert agent.get("/v1/job/kept")["Stop"]
