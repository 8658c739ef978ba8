#!/usr/bin/env python3
"""Turns the output of `gpupool-bench --json` into the chart of docs/contributing/benchmarks.md, or a table."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable, Iterator
from html import escape
from typing import Any

Figure = dict[str, Any]

ROW = 26
TOP = 64
LABELS = 450
BARS = 330
WIDTH = LABELS + BARS + 270
PALETTE = {"ours": "#1f6fb2", "missed": "#c2410c", "peer": "#c7ccd1", "text": "#1c2126", "paper": "#ffffff"}


def read(lines: Iterable[str]) -> list[Figure]:
    """Leaves out what was skipped, or only rehearsed."""
    figures = []
    for number, line in enumerate(lines, 1):
        try:
            figure = json.loads(line.lstrip("\ufeff").strip() or "{}")
        except json.JSONDecodeError:
            figure = None
        if not isinstance(figure, dict):
            sys.exit(f"chart.py: line {number} is no JSON object; run gpupool-bench with --json")
        if "value" in figure:
            figures.append(figure)
    return figures


def outcome(figure: Figure) -> float:
    return float(figure.get("ratio", figure["value"]))


def median_runs(figures: list[Figure]) -> list[Figure]:
    """Of a figure that was measured several times, the run with the median outcome; its "runs" are all of them."""
    groups: dict[tuple[Any, ...], list[Figure]] = {}
    for figure in figures:
        groups.setdefault((figure["benchmark"], figure["device"], figure["work"], figure.get("peer")), []).append(
            figure
        )
    ordered = [sorted(runs, key=outcome) for runs in groups.values()]
    return [runs[len(runs) // 2] | {"runs": runs} for runs in ordered]


def spread(figure: Figure, form: str) -> str:
    low, high = (format(outcome(figure["runs"][end]), form) for end in (0, -1))
    return "" if low == high else f" ({low} to {high})"


def verdict(figure: Figure) -> str:
    misses, runs = sum(not run["met"] for run in figure["runs"]), len(figure["runs"])
    if misses in (0, runs):
        return "**missed**" if misses else "met"
    return f"met in {runs - misses} of {runs}" if figure["met"] else f"**missed** in {misses} of {runs}"


def quantity(value: float, unit: str) -> str:
    return f"{value:,.0f} {unit}".strip() if value >= 100 else f"{value:.{3 if unit else 4}g} {unit}".strip()


def text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(content)}</text>'


def bar(y: float, length: float, colour: str) -> str:
    return f'<rect x="{LABELS}" y="{y:.0f}" width="{max(length, 1):.1f}" height="9" fill="{PALETTE[colour]}"/>'


def chart(figures: list[Figure]) -> Iterator[str]:
    """A pair of bars for each time that has a peer and a target. Each pair has a scale of its own."""
    rows = [f for f in figures if "peer" in f and "goal" in f and f["unit"] in ("ns", "us", "ms", "s")]
    if not rows:
        sys.exit("chart.py: the input has no time with a peer and a target")
    height = TOP + ROW * len(rows) + 10
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" role="img" '
        f'font-family="sans-serif" font-size="12" fill="{PALETTE["text"]}">'
    )
    yield f'<rect width="{WIDTH}" height="{height}" fill="{PALETTE["paper"]}"/>'
    yield text(12, 24, "Time taken, beside the peer or floor of the same run", ' font-size="15" font-weight="bold"')
    yield text(12, 44, "Shorter is faster. Blue: gpupool; orange where it misses its target. Grey: peer or floor.")
    for index, row in enumerate(rows):
        y = TOP + ROW * index
        scale = BARS / max(row["value"], row["peer_value"])
        yield text(LABELS - 10, y + 14, f"{row['benchmark']}: {row['work']}", ' text-anchor="end"')
        yield bar(y, row["value"] * scale, "ours" if row["met"] else "missed")
        yield bar(y + 10, row["peer_value"] * scale, "peer")
        yield text(LABELS + BARS + 10, y + 14, f"{row['value'] / row['peer_value']:.2g} x {row['peer']}")
    yield "</svg>"


def table(figures: list[Figure]) -> Iterator[str]:
    yield "| benchmark | work | gpupool | peer or floor | ratio | target |"
    yield "|---|---|--:|---|--:|---|"
    for figure in figures:
        value, peer, ratio, target = quantity(figure["value"], figure["unit"]), "", "", ""
        if "peer" in figure:
            peer = f"{figure['peer']}: {quantity(figure['peer_value'], figure['unit'])}"
            ratio = f"{figure['ratio']:.2f}{spread(figure, '.2f')}"
        else:
            value += spread(figure, ",.0f" if figure["value"] >= 100 else ".3g")
        if "goal" in figure:
            goal, number = figure["goal"], f"{figure['target']:g}"
            target = f"{number} {goal}" if goal == "times faster" else f"{goal} {number}"
            target += f": {verdict(figure)}"
        cells = [f"`{figure['benchmark']}`", figure["work"], value, peer, ratio, target]
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="It reads standard input, which may hold many runs.")
    parser.add_argument("--table", action="store_true", help="write a Markdown table instead of SVG")
    render = table if parser.parse_args().table else chart
    print("\n".join(render(median_runs(read(sys.stdin)))))


if __name__ == "__main__":
    main()
