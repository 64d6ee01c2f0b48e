"""Runs the plugin in csi_plugin.py as a job, and reads what it has done."""

import json
import sys
from pathlib import Path

from jobs import IDLE, SMALL_ROOT, block, constraint, group, job, task
from lab import until

PLUGIN = Path(__file__).with_name("csi_plugin.py")
# The logs of ended work are read, however full the machine's disk is.
CONFIG = block("client", SMALL_ROOT, gc_disk_usage_threshold=100)
WRITER = {"access_mode": "single-node-writer", "attachment_mode": "file-system"}
RESTART_AT_ONCE = block("restart", attempts=20, delay="0s")


def plugin_task(root, node, *flags, type="monolith", id="folders", name="main", **keys):
    """A `raw_exec` task for the agent `node`. `keys` go into its `csi_plugin` block."""
    base = node.data_dir / "client/csi" / type / id
    args = [str(PLUGIN), str(root), node.host.name, f"--role={type}", *flags]
    keys = {"mount_dir": "/csi", "stage_publish_base_dir": str(base), **keys}
    return block(
        f'task "{name}"',
        block("config", command=sys.executable, args=args),
        block("resources", cpu=100, memory=200),
        block("csi_plugin", id=id, type=type, **keys),
        driver="raw_exec",
    )


def on_node(node, name, *blocks):
    """A system job that runs only on the agent `node`."""
    here = constraint("${node.unique.name}", "=", node.host.name)
    return job(name, here, group(RESTART_AT_ONCE, *blocks), type="system")


class Storage:
    """Runs the plugin on each of `nodes`, as the job `plugin-NODE`.

    With `controller`, those are node plugins, and that agent runs the job `controller`. `flags`
    gives the plugin's options for an agent.
    """

    def __init__(self, lab, server, nodes, controller=None, flags=lambda node: []):
        self.agent, self.root = server, lab.folder / "storage"
        kind = "node" if controller else "monolith"
        for node in nodes:
            plugin = plugin_task(self.root, node, *flags(node), type=kind)
            server.submit(on_node(node, f"plugin-{node.host.name}", plugin))
        if controller:
            plugin = plugin_task(self.root, controller, *flags(controller), type="controller")
            server.submit(on_node(controller, "controller", plugin))
        if nodes:
            self.wait_healthy(len(nodes), 1 if controller else len(nodes))

    def wait_healthy(self, nodes=1, controllers=1, id="folders"):
        def healthy():
            plugin = self.agent.get(f"/v1/plugin/csi/{id}")
            return (plugin["NodesHealthy"], plugin["ControllersHealthy"]) == (nodes, controllers)

        until(healthy, "healthy plugins", 90)

    def create(self, name, *blocks, modes=WRITER, plugin="folders"):
        """Returns the folder that holds the volume's data."""
        keys = f'id = "{name}"\nname = "{name}"\ntype = "csi"\nplugin_id = "{plugin}"\n'
        spec = keys + block("capability", **modes) + "".join(blocks)
        self.agent.cli("volume", "create", self.agent.host.write("volume.hcl", spec))
        return self.root / "volumes" / f"disk-{name}"

    def calls(self, name, failed=False):
        calls = map(json.loads, (self.root / "calls").read_text().split("\n")[:-1])
        return [c for c in calls if c["volume"] == f"disk-{name}" and bool(c["error"]) == failed]

    def attached(self, name):
        marks = (mark.name.split("@") for mark in (self.root / "attached").iterdir())
        return {node for volume, node in marks if volume == f"disk-{name}"}

    def fail(self, call, message="the array is on fire"):
        self.order("fail", call, message)

    def order(self, kind, call, text=""):
        """Give one of the orders that csi_plugin.py lists."""
        (self.root / kind).mkdir(parents=True, exist_ok=True)
        (self.root / kind / call).write_text(text)

    def wait_hanging(self, call):
        until((self.root / "hanging" / call).exists, f"a call of {call} that hangs", 60)

    def heal(self):
        for kind in ("fail", "hang", "hanging", "flood", "lie", "crash"):
            for order in (self.root / kind).glob("*"):
                order.unlink(missing_ok=True)

    def wait_free(self, name):
        """Wait until the volume is neither claimed nor attached."""

        def free():
            volume = self.agent.get(f"/v1/volume/csi/{name}")
            return not (volume["WriteAllocs"] or volume["ReadAllocs"] or self.attached(name))

        until(free, f"release of {name}", 90)


def user(source, script=IDLE, *blocks, type="csi", at="/data", **keys):
    """The blocks of a group whose task has the volume at /data, or at `at`."""
    keys = {**WRITER, **keys} if type == "csi" else keys
    volume = block('volume "data"', *blocks, type=type, source=source, **keys)
    mount = block("volume_mount", volume="data", destination=at)
    return volume, task(script, mount, driver="exec")


def mounts(host, folder):
    """Where `folder` is mounted on the host."""
    table = Path(f"/proc/{host.init}/mountinfo").read_text().splitlines()
    return [line.split()[4] for line in table if line.split()[3].endswith(f"/{folder.name}")]


def successor(agent, old):
    def found():
        return [a for a in agent.allocs(old["JobID"], "running") if a["ID"] != old["ID"]]

    return until(found, "replacement", 120)[0]


def single(lab, config=""):
    return lab.host("one").agent(CONFIG + config, server=True, client=True).wait_ready()
