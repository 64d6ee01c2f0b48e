#!/usr/bin/env python3
"""Draw the ratios of a run, from the JSON that `compare --targets --json` wrote, as SVG."""

import argparse
import json
import math
from html import escape
from pathlib import Path

from report import number

WIDTH, LABELS, MARGIN, ROW, TOP = 720, 130, 20, 24, 56
TICKS = [1, 3, 10, 30, 100, 300]
STYLE = """text { font: 13px sans-serif; fill: #1f2328 } .grid { stroke: #d0d7de }
.met { fill: #2f6fba } .missed { fill: #c9761a } .target { stroke: #1f2328; stroke-width: 2 }"""


def x_of(ratio: float) -> float:
    share = math.log(min(max(ratio, 1), TICKS[-1])) / math.log(TICKS[-1])
    return round(LABELS + share * (WIDTH - LABELS - MARGIN), 1)


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def line(kind: str, x: float, top: float, bottom: float) -> str:
    return f'<line class="{kind}" x1="{x}" x2="{x}" y1="{top}" y2="{bottom}"/>'


def bar(y: int, name: str, ratio: float, target: float) -> list[str]:
    kind, length = "met" if ratio >= target else "missed", round(x_of(ratio) - LABELS, 1)
    return [
        text(LABELS - 8, y + 13, name, "end"),
        f'<rect class="{kind}" x="{LABELS}" y="{y + 1}" width="{length}" height="15"/>',
        line("target", x_of(target), y - 2, y + 19),
        text(x_of(max(ratio, target)) + 6, y + 13, f"{number(ratio)}x"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", metavar="FILE", type=Path)
    run = json.loads(parser.parse_args().run.read_text())
    figures = {name: it for name, it in run["figures"].items() if it["ratio"] and it["need"]}
    bottom, peer = TOP + ROW * len(figures), run["sides"][-1]["version"]
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 10}">',
        f'<style>{STYLE}</style><rect width="100%" height="100%" fill="#fff"/>',
        text(
            LABELS, 20, f"Times better than {peer}. A black mark is the target; orange misses it."
        ),
    ]
    for tick in TICKS:
        parts += [line("grid", x_of(tick), TOP - 6, bottom)]
        parts += [text(x_of(tick), TOP - 12, f"{tick}x", "middle")]
    for row, (name, figure) in enumerate(figures.items()):
        parts += bar(TOP + row * ROW, name, figure["ratio"], figure["need"])
    print(*parts, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
