"""Two allocations on one node, joined directly, by two mesh proxies, and by two HAProxies.

All three ways cross the bridge and a mapped port. The HAProxies use the proxies' own certificates.
"""

import functools
import json
import re
import shutil
import socket
import statistics
import sys
import time
from pathlib import Path

import mesh_sink
from lab import Agent, Lab, until
from load import network_of
from mesh_sink import BLOCK, DOWNLOAD, ECHO
from rig import Api, Json, Values, job, ms_since, pids_of, require

Address = tuple[str, int]

UPSTREAM_PORT, HAPROXY_PORT = 8080, 8443
MESSAGE = BLOCK[:64]
HAPROXY = """
global
  nbthread 1
  maxconn 1000
  ssl-default-bind-options ssl-min-ver TLSv1.3 no-tls-tickets
  ssl-default-server-options ssl-min-ver TLSv1.3
defaults
  mode tcp
  timeout connect 5s
  timeout client 1m
  timeout server 1m
listen only
  bind {bind}
  server only {server}
"""


class End:
    """An allocation with a proxy."""

    def __init__(self, agent: Agent, name: str, proxy: Json, ports: dict[str, int]) -> None:
        made = job(name)
        group = made["TaskGroups"][0]
        mapped = [{"Label": label, "To": to} for label, to in ports.items()]
        group["Networks"] = [{"Mode": "bridge", "DynamicPorts": mapped}]
        connect = {"SidecarService": {"Proxy": proxy}}
        group["Services"] = [{"Name": name, "PortLabel": str(mesh_sink.PORT), "Connect": connect}]
        Api(agent).submit(made)
        self.host, self.name, self.id = agent.host, name, agent.wait_allocs(name)[0]["ID"]
        held = agent.get(f"/v1/allocation/{self.id}")["AllocatedResources"]["Shared"]["Ports"]
        self.ports = {port["Label"]: (port["HostIP"], port["Value"]) for port in held}
        proxies = pids_of(self.host, ["/proc/self/exe", "connect-proxy"])
        [self.proxy] = [
            pid for pid in proxies if self.id in str(Path(f"/proc/{pid}/cwd").readlink())
        ]

    def spawn(self, *argv: str) -> None:
        self.host.spawn("nsenter", f"--net=/run/netns/{self.id}", *argv, log=f"{self.name}.log")

    def start_haproxy(self, bind: str, server: str) -> list[str]:
        """`{tls}` stands for this end's certificate, and the demand for the other's."""
        settings = json.loads(Path(f"/proc/{self.proxy}/cwd/secrets/proxy.json").read_text())
        own = self.host.write(f"{self.name}.pem", settings["leaf"]["certificate"] + settings["key"])
        roots = self.host.write("roots.pem", "".join(settings["news"]["view"]["roots"]))
        tls = f"ssl crt {own} ca-file {roots} verify required"
        text = HAPROXY.format(bind=bind, server=server).format(tls=tls)
        argv = ["haproxy", "-db", "-f", str(self.host.write(f"{self.name}.cfg", text))]
        self.spawn(*argv)
        return argv


def call(address: Address, asked: bytes) -> socket.socket:
    connection = socket.create_connection(address, timeout=30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(asked)
    # Only a socket with no time limit waits for a whole buffer.
    connection.settimeout(None)
    return connection


def echoes(connection: socket.socket) -> bool:
    connection.sendall(MESSAGE)
    return connection.recv(len(MESSAGE), socket.MSG_WAITALL) == MESSAGE


def answers(address: Address) -> bool:
    try:
        with call(address, ECHO) as connection:
            return echoes(connection)
    except OSError:
        return False


def round_trip_ms(address: Address, count: int) -> float:
    times = []
    with call(address, ECHO) as connection:
        for _ in range(count):
            started = time.perf_counter()
            require(echoes(connection), "a wrong echo")
            times.append(ms_since(started))
    return statistics.median(times)


def first_echo_ms(address: Address, count: int) -> float:
    times = []
    for _ in range(count):
        started = time.perf_counter()
        require(answers(address), "a new connection was not served")
        times.append(ms_since(started))
    return statistics.median(times)


def megabytes_a_second(address: Address, seconds: float) -> float:
    buffer, blocks = bytearray(len(BLOCK)), 0
    with call(address, DOWNLOAD) as connection:
        started = time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            size = connection.recv_into(buffer, len(buffer), socket.MSG_WAITALL)
            require(size == len(BLOCK) and buffer == BLOCK, "a download was cut or changed")
            blocks += 1
    return blocks * len(BLOCK) / elapsed / 1e6


def private_mb(pid: int) -> float:
    text = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return sum(map(int, re.findall(r"\n(?:Private_\w+|Swap): +(\d+)", text))) * 1024 / 1e6


def proxies(lab: Lab, quick: bool) -> Values:
    require(shutil.which("haproxy"), "haproxy is not installed")
    agent = lab.host("node").agent(server=True, client=True).wait_ready()
    sink = End(agent, "sink", {}, {"direct": mesh_sink.PORT, "haproxy": HAPROXY_PORT})
    upstream = {"DestinationName": "sink", "LocalBindPort": UPSTREAM_PORT}
    source = End(agent, "source", {"Upstreams": [upstream]}, {})
    sink.spawn(sys.executable, mesh_sink.__file__)
    far = "{}:{}".format(*sink.ports["haproxy"])
    haproxies = [
        sink.start_haproxy(f":{HAPROXY_PORT} {{tls}}", f"127.0.0.1:{mesh_sink.PORT}"),
        source.start_haproxy(f"127.0.0.1:{HAPROXY_PORT}", f"{far} {{tls}} no-ssl-reuse"),
    ]
    ways: dict[str, Address] = {
        "direct": sink.ports["direct"],
        "mesh": ("127.0.0.1", UPSTREAM_PORT),
        "HAProxy": ("127.0.0.1", HAPROXY_PORT),
    }
    samples: dict[str, list[tuple[float, float, float]]] = {way: [] for way in ways}
    with network_of(source.proxy):
        for way, address in ways.items():
            until(functools.partial(answers, address), f"answer by the way {way!r}", every=0.5)
        for _ in range(2 if quick else 5):
            for way, address in ways.items():
                trip, first = round_trip_ms(address, 2_000), first_echo_ms(address, 50)
                samples[way].append((trip, first, megabytes_a_second(address, 1)))
    trips, firsts, rates = (
        {way: statistics.median(turn[at] for turn in samples[way]) for way in ways}
        for at in range(3)
    )
    return {
        "mesh-throughput": rates["mesh"] / rates["HAProxy"],
        "mesh-latency": trips["mesh"] - trips["direct"],
        "mesh-memory": max(private_mb(end.proxy) for end in (sink, source)),
        **{f"{way}: MB/s": rate for way, rate in rates.items()},
        **{f"{way}: round trip, ms": trip for way, trip in trips.items()},
        **{f"{way}: connect and echo, ms": first for way, first in firsts.items()},
        "HAProxy: private MB": max(private_mb(*pids_of(agent.host, argv)) for argv in haproxies),
    }
