"""The sentences that a report has both on a terminal and on a page."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Sequence

from framejit.diagnostics.findings import CountedBreak, Findings
from framejit.diagnostics.timing import duration
from framejit.support.records import Location

_MOST_ITEMS = 5
_LEAST_SHARE = 0.05


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def short_path(filename: str) -> str:
    """Relative to the installed packages, or to the working folder."""
    return re.split(r"[/\\](?:site|dist)-packages[/\\]", filename)[-1].removeprefix(os.path.join(os.getcwd(), ""))


def place(location: Location | CountedBreak) -> str:
    return f"{short_path(location.filename)}:{location.lineno} in {location.function}"


def callers(cause: CountedBreak) -> list[Location]:
    """Innermost first."""
    return [at for at in reversed(cause.stack) if at[:2] != (cause.filename, cause.lineno)]


def some(items: Sequence[str]) -> str:
    more = len(items) - _MOST_ITEMS
    return ", ".join(items[:_MOST_ITEMS]) + (f" and {more} more" if more > 0 else "")


def headline(report: Findings) -> str:
    breaks = counted(sum(cause.count for cause in report.breaks), "break")
    return f"{counted(len(report.graphs), 'graph')}, {breaks}, {counted(len(report.recompiles), 'recompile')}"


def recompiles(report: Findings) -> list[str]:
    counts = Counter(f"{place(recompile.location)}: {recompile.reason}" for recompile in report.recompiles)
    return [text + f" (×{count})" * (count > 1) for text, count in counts.items()]


def unrolled(report: Findings) -> list[str]:
    return [*{f"{place(at)}: {reason}": None for graph in report.graphs for at, reason in graph.unrolled.items()}]


def _regions(report: Findings, kind: str) -> str:
    places = (at for graph in report.graphs for own, at in graph.regions if own == kind)
    return some([*dict.fromkeys(f"{short_path(at.filename)}:{at.lineno}" for at in places)])


def _aten_time(shares: dict[str, float]) -> str:
    largest = [f"{name} {share:.0%}" for name, share in shares.items() if share >= _LEAST_SHARE]
    return f"{sum(shares.values()):.0%} of the time in operators: {some(largest)}" if largest else ""


def _no_gain(report: Findings) -> str:
    why = "ATen's own kernels take nearly all the time" if report.compiled_operators else "nothing was compiled"
    why = "its breaks cost more than its graphs gain" if report.loses_to_breaks else why
    return f"expect no gain over eager, since {why}"


def summary(report: Findings) -> dict[str, str]:
    """Facts by their captions; those with nothing to say are left out."""
    compiled, share = report.compiled_operators, report.compiled_share
    if share is None:
        operators = counted(compiled, "tensor operator")
    else:
        percent = int(share * 100)  # rounded down, so that only all of them make 100%
        every = counted(compiled + (report.eager_operators or 0), "tensor operator")
        operators = f"{compiled:,} of {every} ({percent}%)"
    phases = ", ".join(f"{phase} {duration(seconds)}" for phase, seconds in report.seconds_by_phase.items())
    facts = {
        "compiled": operators + f", {counted(len(report.kernels), 'kernel')}" * bool(report.kernels),
        "rolled loops": _regions(report, "loop"),
        "branches": _regions(report, "branch"),
        "eager lines": some([f"{short_path(at.filename)}:{at.lineno}" for at in report.eager_lines]),
        "left to ATen": some([name + f" ×{count}" * (count > 1) for name, count in report.fallbacks.most_common()]),
        "time in ATen": _aten_time(report.aten_shares),
        "speed": _no_gain(report) if report.expects_gain is False else "",
        "guards": f"{len(report.guards):,}" * bool(report.graphs),
        "cache hits": f"{report.cache_hits:,}" * bool(report.cache_hits),
        "compile time": f"{duration(sum(report.seconds_by_phase.values()))}: {phases}" * bool(phases),
    }
    return {caption: text for caption, text in facts.items() if text}
