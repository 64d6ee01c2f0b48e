"""A Docker engine that can restart, Podman and an image registry, each private to one lab host."""

import contextlib
import json
import os
import re
import signal
import socket
import threading
from pathlib import Path

from jobs import block
from lab import until
from programs import Docker, program

USER, PASSWORD = "ada", "open>>>???~~~"  # In base64 it has both characters that URLs change.
HTPASSWD = "ada:$2b$04$4Stz2lsbWbEL357S7bHjkOSryMr7p860q.EuwLZZs6G4yKH714/6C"


class RestartingDocker(Docker):
    def stop(self):
        """Stop the engine as its service manager would."""
        pid = self.host.run("cat", "/run/docker.pid").stdout
        self.host.run("sh", "-c", f"kill -{signal.SIGTERM.value} {pid}")
        until(
            lambda: self.host.run("test", "-d", f"/proc/{pid}", check=False).returncode, "end", 60
        )

    def start(self, **settings):
        file = self.host.folder / "dockerd.json"
        file.write_text(json.dumps({**json.loads(file.read_text()), **settings}))
        self.host.spawn(program("dockerd"), "--config-file", file, log="dockerd.log")
        until(lambda: self.run("info", check=False).returncode == 0, "Docker engine", 60)


class Podman(Docker):
    """Podman's service at its default socket. It holds `localhost/busybox:1`."""

    def __init__(self, host):
        self.host = host
        host.overlay("/etc")
        private = """mount -t tmpfs lab /run; mkdir -p /run/netns /run/podman
            mkdir -p /var/lib/containers; mount -t tmpfs lab /var/lib/containers
            mount -t tmpfs lab /dev/shm
            cat > /etc/containers/containers.conf"""
        settings = """
            [containers]
            default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
            [engine]
            cgroup_manager = "cgroupfs"
            events_logger = "file"
            runtime = "runc"
        """
        host.run("sh", "-ec", private, input=settings)
        host.spawn(*self._command(), "system", "service", "--time=0", log="podman.log")
        until(lambda: not host.run("test", "-S", "/run/podman/podman.sock", check=False).returncode)
        self.image("localhost/busybox:1", "ENV PATH=/bin")

    def _command(self):
        return [program("podman"), "--storage-driver=vfs"]

    def run(self, *argv, **options):
        return self.host.run(*self._command(), *argv, **options)

    @staticmethod
    def remove_empty_cgroups():
        """Podman's parent cgroup has a fixed name. The kernel refuses to remove one in use."""
        # Unlike a glob, a walk passes over what another lab removes meanwhile.
        for cgroup, _, _ in os.walk("/sys/fs/cgroup", topdown=False):
            if "libpod_parent" in Path(cgroup).parts:
                with contextlib.suppress(OSError):
                    os.rmdir(cgroup)


class EngineProxy:
    """Notes each request's path, and answers 500 where `fails(path)` is true."""

    REQUEST = re.compile(rb"(?:GET|HEAD|POST|PUT|DELETE) (/[^ ?]*)\S* HTTP/1\.[01]\r\n")
    FAULT = (
        b"HTTP/1.1 500 Internal Server Error\r\nContent-Type: application/json\r\n"
        b'Content-Length: 18\r\nConnection: close\r\n\r\n{"message":"busy"}'
    )

    def __init__(self, host):
        self.engine, self.path = f"/proc/{host.init}/root/run/docker.sock", host.folder / "proxy"
        self.reset()
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(str(self.path))
        self.listener.listen(64)
        threading.Thread(target=self.accept, daemon=True).start()

    def reset(self):
        self.asked, self.failed, self.fails = [], [], lambda path: False

    def is_inspect_after_start(self, path):
        return path.endswith("/json") and path.removesuffix("json") + "start" in self.asked

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                caller, engine = self.listener.accept()[0], socket.socket(socket.AF_UNIX)
                engine.connect(self.engine)
                for ends in ((caller, engine), (engine, caller)):
                    threading.Thread(target=self.copy, args=ends, daemon=True).start()

    def copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if request := self.REQUEST.match(data):
                    self.asked.append(path := request[1].decode())
                    if self.fails(path):
                        self.failed.append(path)
                        source.sendall(self.FAULT)
                        break
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


def container(script, *blocks, image="busybox:1", config=None, **keys):
    """Like `jobs.task`, in a container. `config` holds more of the driver's keys."""
    config = block("config", image=image, args=["sh", "-c", script], **config or {})
    resources = block("resources", cpu=20, memory=64)
    keys = {"driver": "docker", "kill_timeout": "1s", **keys}
    return block('task "main"', config, resources, *blocks, **keys)


def registry(docker, *names):
    """Start a registry with a password on the engine's host, and move busybox there as `names`."""
    host, address = docker.host, "127.0.0.1:5000"
    settings = {
        "version": "0.1",
        "storage": {"inmemory": {}},
        "http": {"addr": address},
        "auth": {"htpasswd": {"realm": "lab", "path": str(host.write("htpasswd", HTPASSWD))}},
    }
    file = host.write("registry.yml", json.dumps(settings))
    host.spawn(program("docker-registry"), "serve", file, log="registry.log")
    own = ("--config", host.folder / "login")
    login = (*own, "login", "-u", USER, "--password-stdin", address)
    until(lambda: not docker.run(*login, input=PASSWORD, check=False).returncode, "registry")
    for name in names:
        docker.image(f"{address}/{name}", f"LABEL name={name}")
        docker.run(*own, "push", f"{address}/{name}")
        docker.run("rmi", f"{address}/{name}")
    return address
