"""Tables and CSV."""

from __future__ import annotations

import csv
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

from rich import box
from rich.table import Table

from benchmarks import catalog
from benchmarks.jobs import Row


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


_COLUMNS: dict[str, tuple[str, Callable[[Row], str]]] = {
    "speedup": ("× eager", lambda row: f"{row['speedup']:.2f}"),
    "latency_s": ("latency", lambda row: duration(row["latency_s"])),
    "tokens_per_s": ("tokens/s", lambda row: f"{row['tokens_per_s']:.1f}"),
    "share_of_limit": ("of limit", lambda row: f"{row['share_of_limit']:.0%} {row['limit']}"),
    "cold_s": ("cold, s", lambda row: f"{row['cold_s']:.2f}"),
    "warm_s": ("warm, s", lambda row: f"{row['warm_s']:.2f}"),
    "memory_ratio": ("memory", lambda row: f"{row['memory_ratio']:.2f}"),
    "error": ("error", lambda row: f"{row['error']:.2g}"),
    "graphs": ("graphs", lambda row: str(row["graphs"])),
    "note": ("", lambda row: row["note"]),
}


def advantage(rows: list[Row], group: str, rival: str, figure: str = "latency_s") -> float | None:
    """The geometric mean, over a group, of the rival's figure divided by framejit's."""
    figures = {(row["workload"], row.get("contender")): row.get(figure) for row in rows if row["group"] == group}
    pairs = [(figures.get((name, rival)), figures.get((name, catalog.FRAMEJIT))) for name in catalog.GROUPS[group]]
    ratios = [theirs / ours for theirs, ours in pairs if theirs and ours]
    return statistics.geometric_mean(ratios) if ratios else None


def tables(rows: list[Row]) -> Iterator[Table]:
    timed = [row for row in rows if "contender" in row]
    if timed:
        yield _workload_table(timed)
    if any(row["contender"] == catalog.FRAMEJIT for row in timed):
        yield _summary_table(timed)
    if startup := [row for row in rows if "ratio" in row]:
        table = _table(["start-up"], ["measured", "base", "ratio"])
        for row in startup:
            table.add_row(row["workload"], *(f"{row[name]:.3g}" for name in ("measured", "base", "ratio")))
        yield table


def _table(labels: list[str], figures: list[str], title: str | None = None) -> Table:
    table = Table(*labels, title=title, box=box.SIMPLE_HEAD)
    for heading in figures:
        table.add_column(heading, justify="right")
    return table


def _workload_table(rows: list[Row]) -> Table:
    shown = {name: column for name, column in _COLUMNS.items() if any(row.get(name) is not None for row in rows)}
    table = _table(["group", "workload", "contender"], [heading for heading, _ in shown.values()])
    previous = None
    for row in rows:
        labels = ("", "") if row["workload"] == previous else (row["group"], row["workload"])
        cells = ["" if row.get(name) is None else show(row) for name, (_, show) in shown.items()]
        table.add_row(*labels, row["contender"], *cells, style="bold" if row["contender"] == catalog.FRAMEJIT else "")
        previous = row["workload"]
    return table


def _summary_table(rows: list[Row]) -> Table:
    rivals = dict.fromkeys(row["contender"] for row in rows if row["contender"] != catalog.FRAMEJIT)
    columns = {f"× {rival}": (rival, "latency_s") for rival in rivals}
    if any("cold_s" in row for row in rows if row["contender"] == catalog.PEER):
        columns |= {"cold, × shorter": (catalog.PEER, "cold_s"), "warm, × shorter": (catalog.PEER, "warm_s")}
    table = _table(["group"], list(columns), title="framejit, geometric means")
    for group in dict.fromkeys(row["group"] for row in rows):
        means = [advantage(rows, group, *column) for column in columns.values()]
        table.add_row(group, *("" if mean is None else f"{mean:.2f}" for mean in means))
    return table


def write_csv(rows: list[Row], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
