"""Walks the API's own table of routes, so that a route added later is tried as well."""

import json
import re
import socket

import pytest
from jobs import IDLE, block, group, job, port, task, wait_status
from lab import IS_NOMAD, ApiError, Lab, until

from access.helpers import ACL, UNKNOWN, bootstrap, idle_job, rule, token

pytestmark = pytest.mark.skipif(IS_NOMAD, reason="Nomad does not list its routes")

# These take no token.
OPEN = """GET /v1/agent/health, GET /v1/regions, GET /v1/status/leader, GET /v1/status/peers,
    GET /v1/acl/auth-methods, PUT /v1/acl/bootstrap, PUT /v1/acl/login,
    PUT /v1/acl/oidc/auth-url, PUT /v1/acl/oidc/complete-auth,
    GET /v1/openapi.json,
    GET /.well-known/jwks.json, GET /.well-known/openid-configuration"""
# These refuse a wrong token, and show any other caller only what is its own.
FILTERED = """GET /v1/namespaces, GET /v1/node/pools, GET /v1/acl/policies, GET /v1/acl/roles,
    GET /v1/acl/policy/self, GET /v1/acl/token/self, PUT /v1/acl/token/onetime,
    PUT /v1/search, PUT /v1/search/fuzzy, GET /v1/scaling/policy/{policyId}, GET /v1/metrics"""


def routes_in(text):
    return {route.strip() for route in text.split(",")}


@pytest.fixture(scope="module")
def cluster():
    """A server and a client apart, and the IDs of things in the namespace `ours`."""
    with Lab() as lab:
        server = bootstrap(lab.host("server").agent(ACL, server=True))
        client = lab.host("client").agent(ACL, client=True, join=[server])
        client.token = server.token
        client.wait_ready()
        server.cli("namespace", "apply", "ours")
        service = block("service", name="web", port="http", provider="nomad")
        scaling = block("scaling", min=1, max=2)
        server.submit(job("web", group(port(), service, scaling, task(IDLE)), namespace="ours"))
        [alloc] = until(lambda: server.get("/v1/job/web/allocations?namespace=ours"))
        yield server, client, wait_status(server, alloc, "running")


def attempt(server, alloc, pattern):
    """A path, a query and a body that are good enough to reach the permission check."""
    known = {
        "allocation": alloc["ID"],
        "fs": alloc["ID"],
        "evaluation": alloc["EvalID"],
        "deployment": alloc["DeploymentID"],
        "node": alloc["NodeID"],
        "token": server.get("/v1/acl/token/self")["AccessorID"],
        "namespace": "ours",
        "scaling": server.get("/v1/scaling/policies?namespace=ours")[0]["ID"],
        "keyring": UNKNOWN,
        "join-token": UNKNOWN,
        "claim": UNKNOWN,
    }
    name = next((known[part] for part in pattern.split("/") if part in known), "web")
    query = (
        f"namespace=ours&node_id={alloc['NodeID']}&task=main&type=stdout&path=alloc&version=0"
        f"&address=127.0.0.1:1&node=none&id={UNKNOWN}&command=%5B%22true%22%5D&action=none"
        f"&allocID={alloc['ID']}&group=main&offset=0&limit=1&source=web&destination=web"
    )
    body = {
        **idle_job("web", "ours"),
        **{"JobHCL": "", "JobVersion": 0, "Version": 0, "Stable": True, "Count": 0, "Text": "web"},
        **{
            "Target": {"Group": "main"},
            "Eligibility": "ineligible",
            "EvalIDs": [UNKNOWN],
            "All": True,
        },
        **{"Items": {"k": "v"}, "Meta": {"k": "v"}, "OneTimeSecretID": UNKNOWN, "Pause": True},
        **{"HealthyAllocationIDs": [alloc["ID"]], "Key": "a2V5", "Signal": "HUP", "Keys": {}},
    }
    if "/intentions/" in pattern:
        body = {"Action": "allow"}
    if "/raft/" in pattern:
        query = f"id={UNKNOWN}"
    if pattern.startswith(("/v1/volume", "/v1/plugin")):
        query = f"namespace=ours&type=csi&plugin_id=p&snapshot_id=s&node={alloc['NodeID']}"
        body = {"Volumes": [{"ID": name}], "Volume": {"Name": name}, "Snapshots": []}
    if "/scaling/" in pattern:
        query = "namespace=ours"
    if pattern.endswith("/snapshot/keys"):
        body = {"format": 1, "keys": {}}
    if pattern.startswith("/v1/node/pool"):
        body["Name"] = name
    return re.sub(r"{\w+}", name, pattern) + "?" + query, body


def does_nothing(error):
    """Whether this agent has no such thing at all, which it says to anyone."""
    lacks = error.status == 501 and error.body.startswith("waggon has no ")
    return lacks or any(it in error.body for it in ("is not a server", "runs one scheduler"))


def refuses_upgrade(agent, path, secret):
    """The refusal may come as the status, or as the reason with which the WebSocket closes."""
    lines = [f"GET {path} HTTP/1.1", "Host: agent", "Connection: Upgrade", "Upgrade: websocket"]
    lines += ["Sec-WebSocket-Version: 13", "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ=="]
    with socket.create_connection((agent.host.ip, 4646), timeout=10) as connection:
        connection.sendall("\r\n".join([*lines, f"X-Nomad-Token: {secret}", "", ""]).encode())
        heard = b""
        while b"Permission denied" not in heard and (more := connection.recv(4096)):
            heard += more
    return b"Permission denied" in heard


def test_every_route_refuses_no_token_a_wrong_token_and_another_namespaces(cluster):
    server, client, alloc = cluster
    paths = server.get("/v1/openapi.json")["paths"]
    routes = {f"{it.upper()} {path}" for path in paths for it in paths[path] if it != "post"}
    assert routes > routes_in(OPEN) | routes_in(FILTERED)
    variables = block("variables", block('path "*"', capabilities=["read", "write", "destroy"]))
    theirs = token(
        server, rule("theirs", variables, policy="write", capabilities=["alloc-node-exec"])
    )
    faults = []
    for route in sorted(routes - routes_in(OPEN)):
        method, pattern = route.split()
        path, body = attempt(server, alloc, pattern)
        secrets = {"wrong": UNKNOWN}
        if route not in routes_in(FILTERED):
            secrets |= {"none": "", "theirs": theirs}
        for agent in (server, client):
            for who, secret in secrets.items():
                try:
                    sent = None if method == "GET" else body
                    outcome = agent.request(method, path, sent, token=secret, timeout=10)[0]
                except ApiError as error:
                    if error.status == 403 or does_nothing(error):
                        continue
                    outcome = str(error)
                    if "needs a WebSocket" in outcome and refuses_upgrade(agent, path, secret):
                        continue
                faults.append(f"{route} on {agent.host.name}, {who}: {json.dumps(outcome)[:120]}")
    assert not faults, "\n".join(faults)
    wait_status(server, alloc, "running")


def test_a_filtered_route_shows_nothing_of_another_namespace(cluster):
    server, _, alloc = cluster
    theirs = token(server, rule("theirs", policy="write"))
    for route in routes_in(FILTERED):
        method, pattern = route.split()
        path, body = attempt(server, alloc, pattern)
        try:
            shown = server.request(method, path, None if method == "GET" else body, token=theirs)[0]
        except ApiError as error:
            shown = error.body
            assert error.status in (403, 404), route
        assert not re.search(f'"ours"|"web"|{alloc["ID"]}', json.dumps(shown)), route
