"""Opens the files that earlier builds wrote, and compares an agent's answers with theirs."""

import json
import tarfile
from pathlib import Path

FIXTURES = Path(__file__).with_name("fixtures")


def unpack(host, fixture):
    """Returns what was noted when the fixture was made."""
    with tarfile.open(fixture) as archive:
        archive.extractall(host.folder)
    return json.loads((host.folder / "answers.json").read_text())


def as_in(old, new):
    """`new` without the keys that have been added to the API since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_in(old[key], value) for key, value in new.items() if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(as_in, old, new))
    return new


def assert_says(server, said):
    for path, old in said.items():
        assert as_in(old, server.get(f"/v1/{path}")) == old, path
