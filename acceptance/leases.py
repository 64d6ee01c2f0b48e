"""Gives a host of the lab another address on eth0, as a new lease would."""

from lab import Host


def change_lease(host: Host) -> None:
    """While it runs. Its agents are asked at the new address from then on."""
    network = host.links[0][0]
    host.run("ip", "addr", "del", network.cidr_of(host.ip), "dev", "eth0")
    _renumber(host)
    host.run("ip", "addr", "add", network.cidr_of(host.ip), "dev", "eth0")
    host.run("ip", "route", "replace", "default", "via", network.gateway)


def reboot_with_new_lease(host: Host) -> None:
    host.power_off()
    _renumber(host)
    host.power_on()


def _renumber(host: Host) -> None:
    network = host.links[0][0]
    host.ip = network.next_ip()
    host.links[0] = (network, host.ip)
    for agent in host.agents:
        agent.url = f"http://{host.ip}:4646"
