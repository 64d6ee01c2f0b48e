"""The routes of CSI volumes, their plugins and snapshots, and dynamic host volumes."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from access.helpers import ACL, bootstrap, rule, token
from jobs import block, group, job, start, task
from lab import ApiError, Lab, until

from storage.csi_helpers import CONFIG, Storage, user

WRITER = {"AccessMode": "single-node-writer", "AttachmentMode": "file-system"}
PLUGINS = block("plugin", policy="read")
HOST_VOLUMES = pytest.mark.beyond("dynamic host volumes came with Nomad 1.10")


@pytest.fixture(scope="module")
def storage():
    """One node with the plugin, under ACLs. Give each job and each volume its own name."""
    with Lab() as lab:
        agent = bootstrap(lab.host("one").agent(CONFIG + ACL, server=True, client=True))
        agent.wait_ready()
        for name in ("red", "blue", "pages"):
            agent.put(f"/v1/namespace/{name}", {"Name": name})
        yield Storage(lab, agent, [agent])


@pytest.fixture
def agent(storage):
    return storage.agent


def csi(name, **keys):
    volume = {"ID": name, "Name": name, "PluginID": "folders", "RequestedCapabilities": [WRITER]}
    return {"Volumes": [volume | keys]}


def create(agent, name, space="default", token=None, **keys):
    path = f"/v1/volume/csi/{name}/create?namespace={space}"
    return agent.put(path, csi(name, **keys), token=token)["Volumes"][0]


def create_host(agent, name, space="default", token=None, how="create", **keys):
    body = {"Volume": {"Name": name, "Namespace": space, **keys}}
    return agent.put(f"/v1/volume/host/{how}", body, token=token)["Volume"]


def refusal(call, *args, **keys):
    with pytest.raises(ApiError) as refused:
        call(*args, **keys)
    return refused.value


def ids(listing):
    return [item["ID"] for item in listing]


def test_a_volume_and_its_plugin_say_who_uses_them(agent):
    options = {"FSType": "ext4", "MountFlags": ["noatime"]}
    made = create(agent, "shown", MountOptions=options, RequestedCapacityMin=1 << 20)
    assert (made["ExternalID"], made["Capacity"]) == ("disk-shown", 1 << 20)
    [alloc] = start(agent, "shown", *user("shown"))
    volume = agent.get("/v1/volume/csi/shown")
    assert volume["WriteAllocs"] == {alloc["ID"]: None} and volume["ReadAllocs"] == {}
    assert ids(volume["Allocations"]) == [alloc["ID"]]
    assert volume["MountOptions"] == {"FSType": "ext4", "MountFlags": ["[REDACTED]"]}
    [stub] = agent.get(f"/v1/volumes?type=csi&node_id={alloc['NodeID']}&prefix=shown")
    counts = {"NodesHealthy": 1, "NodesExpected": 1, "ControllersHealthy": 1}
    expected = {**WRITER, **counts, "Schedulable": True, "CurrentWriters": 1, "CurrentReaders": 0}
    assert {key: stub[key] for key in expected} == expected

    plugin = agent.get("/v1/plugin/csi/folders")
    assert ids(plugin["Allocations"]) == ids(agent.allocs("plugin-one"))
    assert plugin["NodeJobs"]["default"]["plugin-one"]["Expected"] == 1
    can = plugin["Controllers"][alloc["NodeID"]]["ControllerInfo"]
    assert can["SupportsCreateDelete"] and not can["SupportsGetCapacity"]
    assert agent.node()["CSINodePlugins"]["folders"]["NodeInfo"]["ID"] == "one"
    for context, prefix, found in [("volumes", "sho", "shown"), ("plugins", "f", "folders")]:
        matches = agent.put("/v1/search", {"Prefix": prefix, "Context": context})["Matches"]
        assert matches == {context: [found]}
    for path in ("volume/csi/none", "plugin/csi/none"):
        assert refusal(agent.get, f"/v1/{path}").status == 404


@pytest.mark.beyond("the secrets are erased, and the mount flags become [REDACTED]")
def test_a_volume_that_is_read_and_written_back_keeps_what_the_reply_hid(storage, agent):
    create(agent, "kept", Secrets={"key": "sesame"}, MountOptions={"MountFlags": ["noatime"]})
    for route in ("kept", "kept/create"):
        read = agent.get("/v1/volume/csi/kept")
        written = agent.put(f"/v1/volume/csi/{route}", {"Volumes": [read]})
        assert not any(word in json.dumps([read, written]) for word in ("sesame", "noatime"))
    start(agent, "kept", *user("kept"))
    [staged] = [call for call in storage.calls("kept") if call["call"] == "NodeStageVolume"]
    assert (staged["secrets"], staged["capability"]["flags"]) == ({"key": "sesame"}, ["noatime"])
    copy = {**read, "ID": "copy", "ExternalID": "disk-copy"}
    assert "mount_flags" in refusal(agent.put, "/v1/volume/csi/copy", {"Volumes": [copy]}).body


def test_a_listing_is_filtered_comes_in_pages_and_blocks(agent):
    for name in "abc":
        create(agent, f"page-{name}", "pages")
    path = "/v1/volumes?type=csi&namespace=pages"
    first, headers = agent.request("GET", f"{path}&per_page=2")
    rest = agent.get(f"{path}&per_page=2&next_token={headers['X-Nomad-NextToken']}")
    assert (ids(first), ids(rest)) == (["page-a", "page-b"], ["page-c"])
    assert ids(agent.get(f"{path}&filter=" + quote('Name == "page-b"'))) == ["page-b"]
    assert agent.get(f"{path}&plugin_id=other") == []

    def grown():
        nonlocal headers
        found, headers = agent.request("GET", f"{path}&index={headers['X-Nomad-Index']}&wait=5m")
        return "page-d" in ids(found)

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(until, grown)
        create(agent, "page-d", "pages")
        assert waiting.result()


@pytest.mark.beyond("a caller's mistake is a 500, or is not noticed")
def test_a_bad_request_is_refused_with_its_cause(agent):
    huge = {"a": "x" * (300 << 10)}
    for keys, cause in [
        ({"RequestedCapabilities": []}, "`capability` is required"),
        ({"RequestedCapabilities": [{"AccessMode": "rw"}]}, "single-node-writer"),
        ({"RequestedCapacityMin": -1}, "-1"),
        ({"RequestedCapacityMin": 2, "RequestedCapacityMax": 1}, "capacity_max"),
        ({"PluginID": "absent"}, "absent"),
        ({"ExternalID": "disk-old"}, "volume register"),
        ({"ID": "other"}, "in the path"),
        ({"Parameters": huge}, "at most 262144 bytes"),
    ]:
        refused = refusal(create, agent, "bad", **keys)
        assert refused.status in (400, 404) and cause in refused.body, refused
    assert agent.get("/v1/volumes?type=csi&prefix=bad") == []
    assert refusal(agent.get, "/v1/volumes?type=nfs").status == 400
    assert "volume register" in refusal(create_host, agent, "bad", HostPath="/srv").body


def test_each_step_needs_its_capability_and_the_right_to_read_plugins(agent):
    def granted(*capabilities, plugins=PLUGINS):
        return token(agent, rule("red", capabilities=list(capabilities)), plugins)

    def submit(secret, *blocks):
        hcl = job("guarded", group(*blocks, count=0), namespace="red")
        parsed = agent.put("/v1/jobs/parse", {"JobHCL": hcl, "Canonicalize": True})
        return agent.put("/v1/jobs?namespace=red", {"Job": parsed}, token=secret)

    for secret in (granted("csi-read-volume"), granted("csi-write-volume", plugins="")):
        assert refusal(create, agent, "guarded", "red", secret).status == 403
    create(agent, "guarded", "red", granted("csi-write-volume"))

    lister, path = granted("csi-list-volume", plugins=""), "/v1/volume/csi/guarded?namespace=red"
    assert "guarded" in ids(agent.get("/v1/volumes?type=csi&namespace=red", token=lister))
    assert refusal(agent.get, path, token=lister).status == 403
    assert agent.get(path, token=granted("read-job"))["ID"] == "guarded"

    plugin_lister = token(agent, block("plugin", policy="list"))
    assert ids(agent.get("/v1/plugins?type=csi", token=plugin_lister)) == ["folders"]
    assert refusal(agent.get, "/v1/plugin/csi/folders", token=plugin_lister).status == 403
    assert not agent.get("/v1/plugin/csi/folders", token=granted("read-job"))["Allocations"]

    for secret in (granted("submit-job"), granted("submit-job", "csi-mount-volume", plugins="")):
        assert refusal(submit, secret, *user("guarded")).status == 403
    writer = token(agent, rule("red", policy="write"), PLUGINS)
    submit(writer, *user("guarded"))
    plugin = task("true", block("csi_plugin", id="own", type="node", mount_dir="/csi"))
    assert refusal(submit, writer, plugin).status == 403
    submit(granted("submit-job", "csi-register-plugin"), plugin)


@pytest.mark.beyond("a plugin's IDs are open to every namespace")
def test_a_plugins_ids_do_not_lead_into_another_namespace(storage, agent):
    red, blue = (token(agent, rule(name, policy="write"), PLUGINS) for name in ("red", "blue"))
    create(agent, "gold", "red", red)
    snapshots = "/v1/volumes/snapshot?plugin_id=folders&namespace="
    asked = {"Snapshots": [{"SourceVolumeID": "gold", "Name": "gold"}]}
    assert ids(agent.put(snapshots + "red", asked, token=red)["Snapshots"]) == ["snap-gold"]

    twin = csi("twin", ExternalID="disk-gold", Context={"other": "context"})
    both = {"Volumes": csi("own")["Volumes"] + csi("planted", Namespace="red")["Volumes"]}
    for refused in [
        refusal(agent.put, "/v1/volume/csi/twin?namespace=blue", twin, token=blue),
        refusal(agent.put, "/v1/volume/csi/twin?namespace=blue&import=true", twin, token=blue),
        refusal(agent.put, "/v1/volume/csi/own/create?namespace=blue", both, token=blue),
        refusal(create, agent, "twin", "blue", blue, CloneID="disk-gold"),
        refusal(create, agent, "twin", "blue", blue, SnapshotID="snap-gold"),
        refusal(agent.delete, snapshots + "blue&snapshot_id=snap-gold", token=blue),
    ]:
        assert refused.status == 403, refused
    assert "name" in refusal(create, agent, "twin", "blue", blue, Name="gold").body
    assert refusal(agent.put, snapshots + "blue", asked, token=blue).status == 404
    by_external_id = "/v1/volume/csi/disk-gold/delete?namespace=blue"
    assert refusal(agent.delete, by_external_id, token=blue).status == 404
    for path in (
        snapshots,
        "/v1/volumes/external?plugin_id=folders&namespace=",
        "/v1/volumes?type=csi&namespace=*&own=",
    ):
        assert "gold" in json.dumps(agent.get(path + "red", token=red))
        assert "gold" not in json.dumps(agent.get(path + "blue", token=blue))
    found = agent.put("/v1/search/fuzzy?namespace=*", {"Text": "gold"}, token=blue)
    assert found["Matches"] == {}
    assert (storage.root / "volumes/disk-gold").exists()
    create(agent, "restored", "red", red, SnapshotID="snap-gold")


@HOST_VOLUMES
def test_a_host_volume_and_its_sticky_claim_stay_in_their_namespace(agent):
    mounts, nodes = block('host_volume "*"', policy="write"), block("node", policy="read")
    red, blue = (token(agent, rule(it, policy="write"), mounts, nodes) for it in ("red", "blue"))
    volume = create_host(agent, "ledger", "red", red)
    assert (volume["State"], volume["PluginID"], volume["NodePool"]) == (
        "ready",
        "mkdir",
        "default",
    )
    assert create_host(agent, "ledger", "red", red, **volume)["HostPath"] == volume["HostPath"]
    node = f"/v1/node/{volume['NodeID']}"
    assert agent.get(node, token=red)["HostVolumes"]["ledger"]["ID"] == volume["ID"]
    assert not agent.get(node, token=blue)["HostVolumes"]

    path = {"NodeID": volume["NodeID"], "HostPath": str(agent.host.folder)}
    assert refusal(create_host, agent, "any", "red", red, "register", **path).status == 403
    registered = create_host(agent, "any", "red", None, "register", **path)
    assert "registered" in refusal(create_host, agent, "any", "red", red, ID=registered["ID"]).body

    blocks = user("ledger", type="host", sticky=True)
    agent.submit(job("ledger", group(*blocks), namespace="red"), env={"NOMAD_TOKEN": red})
    [claim] = until(lambda: agent.get("/v1/volumes/claims?namespace=red&job_id=ledger", token=red))
    assert (claim["VolumeID"], claim["TaskGroupName"]) == (volume["ID"], "main")
    own = f"/v1/volume/host/{volume['ID']}"
    assert ids(agent.get(f"{own}?namespace=red")["Allocations"]) == [claim["AllocID"]]
    for listing in ("/v1/volumes/claims?namespace=*", "/v1/volumes?type=host&namespace=*"):
        assert agent.get(listing, token=red) and agent.get(listing, token=blue) == []
    for path in (f"/v1/volumes/claim/{claim['ID']}", f"{own}/delete"):
        assert refusal(agent.delete, f"{path}?namespace=blue", token=blue).status == 404
        assert refusal(agent.delete, f"{path}?namespace=red", token=blue).status == 403
    assert agent.get("/v1/volumes/claims?namespace=red") == [claim]


@pytest.mark.beyond("it has no events and no metrics of volumes")
def test_events_and_metrics_tell_of_volumes_and_hold_no_secret(agent):
    topics = "&".join(f"topic={topic}" for topic in ("CSIVolume:heard", "HostVolume:heard"))
    index = int(agent.request("GET", "/v1/volumes?type=host")[1]["X-Nomad-Index"])
    create(agent, "heard", Secrets={"key": "sesame"})
    agent.delete("/v1/volume/csi/heard/delete")
    agent.delete(f"/v1/volume/host/{create_host(agent, 'heard')['ID']}/delete")
    url = f"{agent.url}/v1/event/stream?index={index}&{topics}"
    request, kinds = urllib.request.Request(url, headers={"X-Nomad-Token": agent.token}), []
    with urllib.request.urlopen(request, timeout=30) as stream:
        for _, line in zip(range(20), stream):
            assert b"sesame" not in line
            events = json.loads(line).get("Events", [])
            assert all(event["Payload"]["Volume"]["Name"] == "heard" for event in events)
            kinds += [event["Type"] for event in events]
            if "HostVolumeDeleted" in kinds:
                break
    order = "CSIVolumeRegistered CSIVolumeDeregistered HostVolumeRegistered HostVolumeDeleted"
    assert list(dict.fromkeys(kinds)) == order.split()
    gauges = {gauge["Name"]: gauge["Value"] for gauge in agent.get("/v1/metrics")["Gauges"]}
    assert gauges["waggon.csi_plugin.nodes_healthy"] == 1 and gauges["waggon.volumes.failing"] == 0
    assert "folders" not in json.dumps(agent.get("/v1/metrics", token=""))


@pytest.mark.beyond("it has no events of plugins")
def test_a_plugin_that_stops_is_counted_out_and_its_volumes_cannot_be_scheduled(lab):
    agent = lab.host("one").agent(CONFIG, server=True, client=True).wait_ready()
    Storage(lab, agent, [agent])
    create(agent, "idle")
    url = f"{agent.url}/v1/event/stream?topic=CSIPlugin:folders"
    with urllib.request.urlopen(url, timeout=30) as stream:
        agent.cli("job", "stop", "-detach", "plugin-one")
        batches = (json.loads(line).get("Events", []) for _, line in zip(range(20), stream))
        plugins = (event["Payload"]["Plugin"] for batch in batches for event in batch)
        assert any(plugin["NodesHealthy"] == plugin["NodesExpected"] == 0 for plugin in plugins)
    assert not agent.get("/v1/volume/csi/idle")["Schedulable"]
