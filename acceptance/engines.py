"""A Docker engine that can restart, Podman and an image registry, each private to one lab host."""

import json
import os
import signal
from pathlib import Path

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
        for parent in Path("/sys/fs/cgroup").glob("**/libpod_parent"):
            for cgroup, _, _ in os.walk(parent, topdown=False):
                try:
                    os.rmdir(cgroup)
                except OSError:
                    continue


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
