"""`operator import` of volumes, from a real Nomad, whose JSON is compared with waggon's."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from jobs import batch, block, start, wait_output
from lab import Lab, until
from programs import program
from reference import nomad_on
from storage.csi_helpers import CONFIG, Storage, single, user

pytestmark = pytest.mark.beyond("there is no import command")
# These differ between any two clusters.
OWN = {"CreateIndex", "ModifyIndex", "UpdateTime", "AllocID", "Allocations"}


@pytest.fixture(scope="module")
def lab_and_agent():
    with Lab() as lab:
        yield lab, single(lab)


def bring(here, url, *flags):
    return here.cli("operator", "import", f"-from={url}", *flags, check=False)


def differences(theirs, ours, path=""):
    """Each member of Nomad's that waggon's lacks or has otherwise. Empty values are all alike."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for key, value in theirs.items():
            if key not in ours:
                yield f"{path}.{key} is absent"
            elif key not in OWN:
                yield from differences(value, ours[key], f"{path}.{key}")
    elif theirs != ours and (theirs or ours):
        yield f"{path}: {theirs!r} became {ours!r}"


def replies_of(agent):
    """What an agent says of the volume `db` and its plugin, without its node's ID and name."""
    replies = {
        "volume": agent.get("/v1/volume/csi/db"),
        "volumes": agent.get("/v1/volumes?type=csi")[0],
        "plugin": agent.get("/v1/plugin/csi/folders"),
        "plugins": agent.get("/v1/plugins?type=csi")[0],
        "external": agent.get("/v1/volumes/external?plugin_id=folders")["Volumes"][0],
        "node": {key: value for key, value in agent.node().items() if "CSI" in key},
    }
    text = json.dumps(replies).replace(agent.node()["ID"], "NODE")
    return json.loads(re.sub(f'(["-]){agent.host.name}"', r'\1NAME"', text))


def test_a_csi_volume_arrives_before_its_plugin_and_reads_as_it_did(lab_and_agent, monkeypatch):
    lab, here = lab_and_agent
    nomad = nomad_on(lab.host("old"), CONFIG).wait_ready()
    with monkeypatch.context() as patch:
        patch.setenv("CLI", str(program("nomad")))
        old = Storage(lab, nomad, [nomad])
        options = block("mount_options", fs_type="ext4", mount_flags=["noatime"])
        folder = old.create("db", 'capacity_min = "1MiB"\n', block("parameters", tier="fast"))
        old.create("flagged", options, block("secrets", key="sesame"))
        start(nomad, "holder", *user("flagged"))
    (folder / "row").write_text("kept\n")

    assert '"db@default": to import' in bring(here, nomad.url, "-dry-run").stdout
    assert here.get("/v1/volumes?type=csi") == []
    report = bring(here, nomad.url, "-start").stdout
    assert 'stopped, as its volume "flagged" is in use' in report
    assert here.get("/v1/job/holder")["Stop"]
    assert ": failed" not in report and '"db@default": imported; if it has secrets' in report
    assert '"flagged@default": imported; it lacks its mount flags' in report
    assert not here.get("/v1/volume/csi/db")["Schedulable"]

    Storage(lab, here, [here])
    assert list(differences(replies_of(nomad), replies_of(here))) == []
    wait_output(here, batch(here, "reader", *user("db", "cat /data/row")), "kept")

    flagged = here.get("/v1/volume/csi/flagged")
    flagged["MountOptions"]["MountFlags"] = ["noatime"]
    here.put("/v1/volume/csi/flagged", {"Volumes": [flagged]})
    until(lambda: here.delete("/v1/volume/csi/db"), "the end of its use")
    report = bring(here, nomad.url).stdout
    assert '"db@default": left alone, as it was deleted here' in report
    assert '"flagged@default": unchanged; it is in use at the source' in report


def test_a_host_volume_arrives_as_its_path_on_the_node_with_the_same_name(lab_and_agent):
    """Nomad 1.6.3 has no host volumes, so a stand-in gives the answers in Nomad's manual."""
    lab, here = lab_and_agent
    (folder := here.host.folder / "moved").mkdir()
    volumes = [
        {"ID": f"{name}-id", "Name": name, "Namespace": "default", "NodeID": node}
        | {"PluginID": "mkdir", "HostPath": str(folder), "CapacityBytes": 0, "State": "ready"}
        for name, node in [("moved", here.host.name), ("waiting", "later")]
    ]
    answers = {"/v1/status/leader": "old:4647", "/v1/volumes?type=host": volumes}
    answers |= {f"/v1/volume/host/{it['ID']}": it for it in volumes}
    answers |= {f"/v1/node/{it['NodeID']}": {"Name": it["NodeID"]} for it in volumes}

    class Source(BaseHTTPRequestHandler):
        def do_GET(self):
            found = [answer for path, answer in answers.items() if self.path.startswith(path)]
            self.send_response(200 if found else 404)
            self.end_headers()
            self.wfile.write(json.dumps(found[0]).encode() if found else b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((lab.networks[0].gateway, 0), Source) as source:
        threading.Thread(target=source.serve_forever, daemon=True).start()
        url = f"http://{lab.networks[0].gateway}:{source.server_port}"
        first, second = bring(here, url), bring(here, url)
        source.shutdown()
    assert '"moved-id@default": imported, as a registered path' in first.stdout, first
    assert first.returncode == 1 and 'its node "later" is not here yet' in first.stdout
    assert '"moved-id@default": unchanged' in second.stdout
    [volume] = here.get("/v1/volumes?type=host")
    assert here.get(f"/v1/volume/host/{volume['ID']}")["HostPath"] == str(folder)
