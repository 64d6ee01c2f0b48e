"""Debian's ufw, firewalld and systemd-resolved, each private to one lab host."""

import os
import signal
import subprocess
from pathlib import Path

from lab import Host, child_of, until

PEERS = Path(os.environ.get("PEERS_DIR", "~/.cache/waggon/peers")).expanduser()


def install(host: Host) -> None:
    """Lay the packages over the host's files, and start its own system bus. Nothing else runs."""
    root = PEERS / "debian"
    assert root.is_dir(), f"these tests need {root}, which `setup` makes"
    host.overlay("/etc")
    host.overlay("/usr")
    script = """mount -t tmpfs lab /run; mkdir /run/netns /run/dbus /run/systemd /run/lock
        cp -a $0/etc/ufw $0/etc/firewalld /etc; cp $0/etc/default/ufw /etc/default
        cp -a $0/usr /
        cd /usr/share/ufw; cp iptables/*.rules ufw.conf /etc/ufw
        cd /usr/share/polkit-1/actions
        ln -sf org.fedoraproject.FirewallD1.{server.policy.choice,policy}
        systemd-sysusers systemd-resolve.conf
        dbus-daemon --system --fork"""
    host.run("bash", "-ec", script, root)


class Ufw:
    def __init__(self, host: Host) -> None:
        self.host = host

    def run(self, *argv: str) -> None:
        self.host.run("ufw", *argv)

    def start(self) -> None:
        # For the test's own calls to the agent.
        self.run("allow", "4646/tcp")
        self.run("--force", "enable")

    def stop(self) -> None:
        self.run("disable")

    def reload(self) -> None:
        self.run("reload")

    def bar(self, ip: str) -> None:
        self.run("route", "reject", "to", ip)


class Daemon:
    host: Host
    _process: subprocess.Popen[bytes]

    def stop(self) -> None:
        os.kill(child_of(self._process.pid), signal.SIGTERM)
        self._process.wait(60)


class Firewalld(Daemon):
    def __init__(self, host: Host) -> None:
        self.host = host
        # For the test's own calls to the agent.
        host.run("firewall-offline-cmd", "--add-port=4646/tcp")

    def run(self, *argv: str) -> str:
        return self.host.run("firewall-cmd", *argv, check=False).stdout.strip()

    def start(self) -> None:
        flags = ["--nofork", "--nopid", "--log-target=console"]
        self._process = self.host.spawn("firewalld", *flags, log="firewalld.log")
        until(lambda: self.run("--state") == "running", "firewalld", 60)

    def reload(self) -> None:
        assert self.run("--reload") == "success"

    def bar(self, ip: str) -> None:
        rule = f"--add-rich-rule=rule family=ipv4 destination address={ip} reject"
        self.run("--permanent", "--new-policy=bar")
        zones = ["--add-ingress-zone=ANY", "--add-egress-zone=ANY"]
        for setting in (*zones, rule):
            assert self.run("--permanent", "--policy=bar", setting) == "success"
        self.reload()


class Resolved(Daemon):
    """The host's programs ask it, as on a host where its package is installed."""

    def __init__(self, host: Host, settings: str = "") -> None:
        self.host = host
        host.run("tee", "/etc/systemd/resolved.conf", input=f"[Resolve]\nLLMNR=no\n{settings}\n")
        host.run("ln", "-sf", "/run/systemd/resolve/stub-resolv.conf", "/etc/resolv.conf")

    def start(self) -> None:
        self._process = self.host.spawn("/usr/lib/systemd/systemd-resolved", log="resolved.log")
        until(lambda: self.host.run("resolvectl", "dns", check=False).returncode == 0, "resolved")
