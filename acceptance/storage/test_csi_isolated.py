"""CSI plugins in containers and under `exec`, whose mounts must reach the host and other tasks."""

import sys
from pathlib import Path

import pytest
from engines import Podman, container
from jobs import batch, block, task
from lab import IS_NOMAD
from marks import NOT_TRIED_ON_NOMAD
from programs import Docker

from storage.csi_helpers import PLUGIN, WRITER, Storage, mounts, on_node, plugin_task, user

BLOCK = {**WRITER, "attachment_mode": "block-device"}
# The image has no Python, so the plugin borrows the machine's.
SYSTEM = ["/usr", "/lib", "/lib64", sys.prefix, sys.base_prefix, str(PLUGIN.parent)]
BORROWED = sorted({path for path in SYSTEM if Path(path).exists()})


@pytest.fixture(scope="module", autouse=True)
def no_cgroups_left():
    yield
    Podman.remove_empty_cgroups()


def plugin(storage, driver, type, *blocks, **config):
    args = [str(PLUGIN), str(storage.root), "one", f"--role={type}"]
    return block(
        f'task "{type}"',
        block("config", command=sys.executable, args=args, **config),
        block("resources", cpu=100, memory=200),
        block("csi_plugin", id="folders", type=type, mount_dir="/csi"),
        *blocks,
        driver=driver,
        user="root" if driver == "exec" else "",
    )


def with_container(name, script, driver, image, modes):
    volume = block('volume "data"', type="csi", source=name, **modes)
    mount = block("volume_mount", volume="data", destination="/data")
    return volume, container(script, mount, image=image, driver=driver)


def start_in_containers(lab, driver, image):
    """The node plugin may mount, and no more: not every test machine can run `privileged`."""
    host = lab.host("one")
    # runc makes the mount that holds a container's root private, and `vfs` gives it none of its own.
    host.run("sh", "-ec", "mkdir docker; mount -t tmpfs lab docker")
    (Docker if driver == "docker" else Podman)(host)
    allowed = {"allow_caps": ["all"]} if driver == "docker" else {}
    options = block("config", block("volumes", enabled=True), **allowed)
    config = block(f'plugin "{driver}"', options)
    agent = host.agent(config, server=True, client=True).wait_ready()
    storage = Storage(lab, agent, [])
    storage.root.mkdir()
    volumes = [f"{path}:{path}:ro" for path in BORROWED] + [f"{storage.root}:{storage.root}"]
    keys = {"image": image, "volumes": volumes, "network_mode": "none"}
    agent.submit(
        on_node(agent, "node", plugin(storage, driver, "node", cap_add=["sys_admin"], **keys))
    )
    agent.submit(on_node(agent, "controller", plugin(storage, driver, "controller", **keys)))
    storage.wait_healthy()
    return storage


@pytest.mark.parametrize(
    "driver, image",
    [
        ("docker", "busybox:1"),
        pytest.param("podman", "localhost/busybox:1", marks=NOT_TRIED_ON_NOMAD),
    ],
)
def test_a_plugin_in_a_container_mounts_volumes_for_other_containers(lab, driver, image):
    storage = start_in_containers(lab, driver, image)
    agent, folder = storage.agent, storage.create("db")
    batch(agent, "db", *with_container("db", "echo kept > /data/row", driver, image, WRITER))
    storage.wait_free("db")
    assert (folder / "row").read_text() == "kept\n" and not mounts(agent.host, folder)
    assert all(c["target"].startswith("/local/csi/") for c in storage.calls("db") if "target" in c)
    if IS_NOMAD:  # Only a privileged container may open a device there.
        return
    agent.submit(on_node(agent, "loops", plugin_task(storage.root, agent, id="loops")))
    storage.wait_healthy(id="loops")
    folder = storage.create("raw", 'capacity_min = "1MiB"\n', modes=BLOCK, plugin="loops")
    script = "test -b /data && printf sector | dd of=/data conv=fsync"
    batch(agent, "raw", *with_container("raw", script, driver, image, BLOCK))
    assert (folder / "disk").read_bytes().startswith(b"sector")


@NOT_TRIED_ON_NOMAD
def test_a_plugin_under_exec_mounts_for_the_host_only_if_it_may_mount(lab):
    host, root = lab.host("one"), lab.folder / "storage"
    root.mkdir()
    host.run("mount", "--make-rprivate", "/")
    shown = "\n".join(f'"{path}" = "{path}"' for path in [*BORROWED, "/bin", "/etc"])
    client = block(
        "client", block("chroot_env", shown), block('host_volume "root"', path=str(root))
    )
    client += 'client {\n options { "user.denylist" = "" }\n}\n'
    allowed = block('plugin "exec"', block("config", allow_caps=["all"]))
    agent = host.agent(client + allowed, server=True, client=True).wait_ready()
    storage = Storage(lab, agent, [])
    mount = block("volume_mount", volume="root", destination=str(root))
    both = plugin(storage, "exec", "monolith", mount, cap_add=["sys_admin"])
    agent.submit(on_node(agent, "plugin", block('volume "root"', type="host", source="root"), both))
    storage.wait_healthy()
    folder = storage.create("db")
    batch(agent, "db", *user("db", "echo kept > /data/row"))
    storage.wait_free("db")
    assert (folder / "row").read_text() == "kept\n" and not mounts(host, folder)
    storage.create("raw", 'capacity_min = "1MiB"\n', modes=BLOCK)
    batch(agent, "raw", *user("raw", "test -b /data", **BLOCK))

    posing = block("csi_plugin", id="posing", type="node")
    look = task(
        "test ! -e /dev/loop-control && test -d /local/csi", posing, driver="exec", user="root"
    )
    batch(agent, "posing", look)
