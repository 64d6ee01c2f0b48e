"""Nomad 1.6.3 beside the binary under test, and templates rendered in bulk on either."""

import base64
import itertools
import json
from pathlib import Path
from unittest import mock

import lab as lab_module
from lab import ApiError, until
from programs import program

FIXTURES = Path(__file__).parent.parent / "crates/template/fixtures"
TASKS_AT_ONCE = 40
_serial = itertools.count(1)


def nomad_on(host, config="", **options):
    """Start Nomad as a server and client, whichever binary is under test."""
    with mock.patch.multiple(lab_module, BINARY=program("nomad"), IS_NOMAD=True):
        return host.agent(config, server=True, client=True, **options)


class Failure(str):
    """The event with which a template failed its task. All failures are equal."""

    def __eq__(self, other):
        return isinstance(other, Failure)

    def __ne__(self, other):
        return not self == other

    __hash__ = str.__hash__


def read_cases(name):
    """The (template, outcome) pairs of a fixture. The outcome is None until it is recorded."""
    lines = (FIXTURES / name).read_text().split("\n")
    return [_case(line) for line in lines if line and not line.startswith("#")]


def _case(line):
    text, found, outcome = line.rpartition(" => ")
    if not found:
        return line, None
    if outcome == "fails":
        return text, Failure("")
    if outcome.startswith("base64 "):
        return text, base64.b64decode(outcome.removeprefix("base64 "))
    return text, json.loads(outcome).encode()


def record(name, outcomes):
    """Write each template's outcome into a fixture."""

    def written(outcome):
        if isinstance(outcome, Failure):
            return "fails"
        try:
            return json.dumps(outcome.decode(), ensure_ascii=False).replace(" => ", " =\\u003e ")
        except UnicodeDecodeError:
            return "base64 " + base64.b64encode(outcome).decode()

    def updated(line):
        text = _case(line)[0] if line and not line.startswith("#") else None
        return f"{text} => {written(outcomes[text])}" if text in outcomes else line

    path = FIXTURES / name
    path.write_text("\n".join(map(updated, path.read_text().split("\n"))))


def render_all(agent, cases, **task):
    """Gives each template's bytes, or its Failure.

    One failure ends a task, so those that should fail get a task each, and a batch that fails is
    cut up and tried again. Keyword arguments are more keys of the task, in JSON.
    """
    batches = [[text] for text, outcome in cases if isinstance(outcome, Failure)]
    batches.append([text for text, outcome in cases if not isinstance(outcome, Failure)])
    outcomes = {}
    while batches := [it for it in batches if it]:
        now, batches = batches[:TASKS_AT_ONCE], batches[TASKS_AT_ONCE:]
        for batch, outcome in zip(now, _render_batches(agent, now, task)):
            if not isinstance(outcome, Failure):
                outcomes.update(zip(batch, outcome))
            elif len(batch) == 1:
                outcomes[batch[0]] = outcome
            else:
                batches.extend(batch[start::4] for start in range(4))
    return outcomes


def _render_batches(agent, batches, task):
    name = f"render-{next(_serial)}"
    groups = [group_of(f"g{number}", batch, **task) for number, batch in enumerate(batches)]
    try:
        agent.put("/v1/jobs", {"Job": {"ID": name, "Type": "batch", "TaskGroups": groups}})
    except ApiError as error:
        # A server may refuse a template that does not parse, and with it the whole job.
        assert "template" in error.body.lower(), error
        if len(batches) == 1:
            return [Failure(error.body)]
        halves = batches[: len(batches) // 2], batches[len(batches) // 2 :]
        return [it for half in halves for it in _render_batches(agent, half, task)]

    def ended():
        allocs = [it for it in agent.allocs(name) if it["ClientStatus"] in ("complete", "failed")]
        return len(allocs) == len(batches) and {it["TaskGroup"]: it for it in allocs}

    def outcome(alloc, count):
        if alloc["ClientStatus"] == "failed":
            events = alloc["TaskStates"]["main"]["Events"]
            [said, *_] = [
                it["DisplayMessage"] for it in events if "emplate" in it["DisplayMessage"]
            ]
            return Failure(said)
        folder = agent.data_dir / "alloc" / alloc["ID"] / "main/local"
        return [(folder / str(number)).read_bytes() for number in range(count)]

    allocs = until(ended, f"end of {name}", 120, every=0.1)
    return [outcome(allocs[f"g{n}"], len(batch)) for n, batch in enumerate(batches)]


def group_of(name, texts, **keys):
    """In JSON, where no `${` needs escaping. Each template's file is named for its position."""
    templates = [
        {"EmbeddedTmpl": text, "DestPath": f"local/{number}", "ChangeMode": "noop"}
        for number, text in enumerate(texts)
    ]
    task = {
        "Name": "main",
        "Driver": "raw_exec",
        "Config": {"command": "/bin/true"},
        "Env": {"WORD": "one", "EMPTY": ""},
        "Resources": {"CPU": 1, "MemoryMB": 32},
        "LogConfig": {"Disabled": True, "MaxFiles": 1, "MaxFileSizeMB": 1},
        "Templates": templates,
        **keys,
    }
    return {
        "Name": name,
        "Tasks": [task],
        "EphemeralDisk": {"SizeMB": 10},
        "RestartPolicy": {"Attempts": 0, "Mode": "fail"},
        "ReschedulePolicy": {"Attempts": 0, "Unlimited": False},
    }
