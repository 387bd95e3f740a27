"""Draws the README's chart: `python -m benchmarks.chart` reads docs/results.csv and writes docs/speed.svg."""

from __future__ import annotations

import csv
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks import catalog

RESULTS, CHART = (Path(__file__).parents[1] / "docs" / name for name in ("results.csv", "speed.svg"))
TITLES = {"model": "Five pretrained models", "research": "Ten research jobs that JAX runs too"}
_WIDTH, _LABELS, _BARS, _ROW = 720, 190, 460, 20


def speeds(results: Path) -> dict[str, dict[str, float]]:
    """By group, each contender's geometric mean against eager, over the workloads that all of them ran."""
    found: dict[str, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    with results.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            if row["speedup"]:
                found[row["group"]][row["contender"]][row["workload"]] = float(row["speedup"])
    means = {}
    for group in filter(found.__contains__, TITLES):
        common = set.intersection(*map(set, found[group].values()))
        means[group] = {
            name: statistics.geometric_mean(each[workload] for workload in sorted(common))
            for name, each in found[group].items()
        }
    return means


def _panel(title: str, by_contender: dict[str, float], top: int) -> Iterator[str]:
    yield f'<text x="12" y="{top}" font-weight="bold">{title}</text>'
    longest = max(by_contender.values())
    for number, (name, speed) in enumerate(sorted(by_contender.items(), key=lambda pair: -pair[1]), 1):
        y, length = top + number * _ROW, round(_BARS * speed / longest)
        colour = "#1a7f4b" if name == catalog.FRAMEJIT else "#aab2bb"
        yield f'<text x="{_LABELS - 8}" y="{y}" text-anchor="end">{name}</text>'
        yield f'<rect x="{_LABELS}" y="{y - 12}" width="{length}" height="15" fill="{colour}"/>'
        yield f'<text x="{_LABELS + length + 6}" y="{y}">{speed:.2f}×</text>'


def draw(results: Path) -> str:
    parts, top = ['<text x="12" y="24">Speed as a multiple of eager PyTorch. Each group has its own scale.</text>'], 56
    for group, by_contender in speeds(results).items():
        parts += _panel(TITLES[group], by_contender, top)
        top += (len(by_contender) + 2) * _ROW
    size = f'width="{_WIDTH}" height="{top - _ROW}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#1f2328">'
    return "\n".join([start, f'<rect {size} rx="6" fill="#fff"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(draw(RESULTS), encoding="utf-8")
