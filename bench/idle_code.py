#!/usr/bin/env python3
"""Write crates/waggon/idle-code.txt: patterns for the functions that idle agents run.

    acceptance/isolate bench/idle_code.py target/release/waggon

It needs root, `valgrind` and `nm`.
"""

import bisect
import fnmatch
import importlib
import itertools
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PROJECT = Path(__file__).resolve().parent.parent
# Long enough for a heartbeat and for the host's statistics.
IDLE_SECONDS = 25
# Valgrind cannot follow a supervisor, so its code is taken by name.
SUPERVISOR = "14waggon_drivers10supervisor"
# A crate's hash and the back-references that count its digits differ from build to build.
UNSTABLE = re.compile(r"(?<=Cs)[0-9A-Za-z]{8,11}(?=_)|(?<=B)[0-9A-Za-z]{0,3}(?=_)")
# A pattern may be shorter, and so outlast more edits, if it takes in no more other code than this.
SLACK_BYTES = 300


class Function(NamedTuple):
    pattern: str
    size: int
    runs: bool


def functions_run(binary: Path, folder: Path) -> set[str]:
    tracer = ["valgrind", "-q", "--tool=callgrind", "--demangle=no", "--compress-strings=no"]
    tracer += [f"--callgrind-out-file={folder}/%q{{TRACE}}-%p.calls", str(binary)]
    traced = folder / "waggon"
    # Agents on different hosts may have the same PID.
    command = f'TRACE=$(hostname) exec {shlex.join(tracer)} "$@"'
    traced.write_text(f"#!/bin/sh\n{command}\n")
    traced.chmod(0o755)

    ours, theirs = socket.socketpair()
    ours.close()
    subprocess.run([traced, "supervise-tasks"], stdin=theirs.fileno(), check=True)

    os.environ["ORCHESTRATOR"] = str(traced)
    sys.path.append(str(PROJECT / "acceptance"))
    with importlib.import_module("lab").Lab() as lab:
        both = lab.host("both").agent(server=True, client=True).wait_ready()
        server = lab.host("server").agent(server=True).wait_ready()
        client = lab.host("client").agent(client=True, join=[server]).wait_ready()
        time.sleep(IDLE_SECONDS)
        for agent in (both, client, server):
            agent.stop()
    traces = [it.read_text() for it in folder.glob("*.calls")]
    # The lab also runs `version`.
    traces = [it for it in traces if re.search(r"^cmd: .* (agent|supervise-tasks)\b", it, re.M)]
    return {name for it in traces for name in re.findall(r"^c?fn=([^'\s]+)", it, re.M)}


def functions_of(binary: Path, run: set[str]) -> list[Function]:
    listing = subprocess.check_output(["nm", "--print-size", binary], text=True)
    rows = [row for row in map(str.split, listing.splitlines()) if len(row) == 4 and row[2] in "tT"]
    # Functions that are alike are merged, and any one of their names may be that of the section.
    places = {place for place, _, _, name in rows if name in run or SUPERVISOR in name}
    return sorted(
        Function(UNSTABLE.sub("*", name.split(".")[0]), int(size, 16), place in places)
        for place, size, _, name in rows
    )


def patterns(alike: list[Function], length: int = 0) -> Iterator[str]:
    """The shortest that cover those that run. All share their first `length` characters."""
    if not any(it.runs for it in alike):
        return
    first = alike[0].pattern
    if length > len(first) or sum(it.size for it in alike if not it.runs) <= SLACK_BYTES:
        yield first[:length].rstrip("*") + "*"
        return
    # No recursion for what all have in common: names have thousands of characters.
    length = len(os.path.commonprefix([first, alike[-1].pattern])) + 1
    for _, branch in itertools.groupby(alike, lambda it: it.pattern[:length]):
        yield from patterns(list(branch), length)


def narrowed(pattern: str, functions: list[Function]) -> Iterator[str]:
    """A star also spans more than the hash that it stands for. This mends what that takes in."""
    start = bisect.bisect_left(functions, (pattern.split("*")[0],))
    end = bisect.bisect_left(functions, (pattern.split("*")[0] + "~",))
    matches = re.compile(fnmatch.translate(pattern)).match
    taken = [it for it in functions[start:end] if matches(it.pattern)]
    if sum(it.size for it in taken if not it.runs) <= SLACK_BYTES:
        yield pattern
        return
    meant = [it for it in taken if it.runs and it.pattern.startswith(pattern.rstrip("*"))]
    for longer in sorted({it.pattern[: 2 * len(pattern)].rstrip("*") + "*" for it in meant}):
        yield from [longer] if longer == pattern else narrowed(longer, functions)


def main() -> None:
    if len(sys.argv) != 2 or "LAB_ISOLATED" not in os.environ:
        sys.exit(__doc__)
    binary = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        functions = functions_of(binary, functions_run(binary, Path(folder)))
    if not any(
        it.runs and it.pattern.startswith("_R") and "6waggon" in it.pattern for it in functions
    ):
        sys.exit(f"{binary} lacks v0 names: build it in the repository, with RUSTFLAGS unset")
    found = {it for short in patterns(functions) for it in narrowed(short, functions)}
    lines = "".join(f"{it}\n" for it in sorted(found))
    (PROJECT / "crates/waggon/idle-code.txt").write_text(lines)
    size = sum(it.size for it in functions if it.runs)
    print(f"idle agents run at most {size / 1e6:.1f} MB of code")


if __name__ == "__main__":
    main()
