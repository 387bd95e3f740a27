"""Where the time of a call goes, by source line and by kernel, beside eager's."""

from __future__ import annotations

import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from rich.text import Text

from framejit.diagnostics import page, phrases, spans
from framejit.diagnostics.report import write
from framejit.diagnostics.timing import Timing, duration
from framejit.support.records import Location, Record, lines_in_label
from framejit.tracer.origins import is_users

_SECONDS, _FEWEST_CALLS, _MOST_CALLS = 0.2, 3, 200
_MOST_ROWS_IN_TEXT = 15
BACKWARD, OUTSIDE = Location("", 0, "the backward"), Location("", 0, "operators with no line")


class LineTime(NamedTuple):
    location: Location
    eager_seconds: float
    jitted_seconds: float


class KernelTime(NamedTuple):
    name: str  # its operators; that of an ATen call has its namespace
    launches: float  # in a call
    seconds: float
    locations: tuple[Location, ...]


@dataclass(frozen=True, repr=False)
class Profile:
    """Seconds are those of one call, and the lists have the longest first."""

    timing: Timing
    lines: list[LineTime]
    kernels: list[KernelTime]

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One self-contained page, which is also written to `path` if there is one."""
        return write(page.tables(self.timing.name, str(self.timing), dict(self._tables())), path)

    def __rich__(self) -> Text:
        parts = [Text(str(self.timing))]
        for heading, rows in self._tables():
            shown = rows[: _MOST_ROWS_IN_TEXT + 1]
            widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
            lines = ["  ".join([*map(str.rjust, row[:2], widths), row[2].ljust(widths[2]), row[3]]) for row in shown]
            more = f"\nand {len(rows) - len(shown)} more" * (len(rows) > len(shown))
            parts.append(Text.assemble((heading, "bold"), (f"\n{lines[0]}\n", "dim"), "\n".join(lines[1:]), more))
        return Text("\n\n").join(parts)

    def __repr__(self) -> str:
        return self.__rich__().plain

    def _tables(self) -> Iterator[tuple[str, list[Sequence[str]]]]:
        lines = [(_time(jitted), _time(eager), _place(at), at.text) for at, eager, jitted in self.lines]
        yield "By line", [("jitted", "eager", "line", "source"), *lines]
        kernels = [
            (_time(seconds), f"{launches:g}", name, phrases.some([*map(_place, places)]))
            for name, launches, seconds, places in self.kernels
        ]
        yield "By kernel", [("jitted", "launches", "kernel", "lines"), *kernels]


def _time(seconds: float) -> str:
    return duration(seconds) if seconds else "-"


def _place(at: Location) -> str:
    return f"{phrases.short_path(at.filename)}:{at.lineno}" if at.filename else f"({at.function})"


def take_profile(eager: Callable[[], object], jitted: Callable[[], object], record: Record, timing: Timing) -> Profile:
    """`record` labels each step with its lines. A fused kernel's time is shared equally among them."""
    calls = max(min(int(_SECONDS / timing.eager_seconds), _MOST_CALLS), _FEWEST_CALLS)
    with _LineTimer() as timer:
        for _ in range(calls):
            eager()
    lines: defaultdict[Location, float] = defaultdict(float)
    times: defaultdict[tuple[str, tuple[Location, ...]], list[float]] = defaultdict(list)
    for span, is_backward in _jitted_work(jitted, calls):
        operators, numbers = lines_in_label(span.name)
        places = tuple(record.labelled_lines[number] for number in numbers) if record.labelled_lines else ()
        times[operators, places].append(span.seconds)
        for place in (owners := [BACKWARD] if is_backward else places or [OUTSIDE]):
            lines[place] += span.seconds / len(owners) / calls
    by_line = [LineTime(at, timer.seconds.get(at, 0) / calls, lines.get(at, 0)) for at in {**lines, **timer.seconds}]
    kernels = [KernelTime(name, len(each) / calls, sum(each) / calls, at) for (name, at), each in times.items()]
    by_line.sort(key=lambda line: (-line.jitted_seconds, -line.eager_seconds))
    return Profile(timing, by_line, sorted(kernels, key=lambda kernel: -kernel.seconds))


def _jitted_work(jitted: Callable[[], object], calls: int) -> list[tuple[spans.TimedSpan, bool]]:
    with spans.recording():
        jitted()  # code that asks whether it is being profiled compiles again
    with spans.recording() as recorded:
        for _ in range(calls):
            jitted()
    return [(span, any(outer.is_backward for outer in within)) for span, within in spans.work_in(recorded)]


class _LineTimer(torch.overrides.TorchFunctionMode):
    """Adds the time of each call of torch to the user's line that made it."""

    def __init__(self) -> None:
        self.seconds: defaultdict[Location, float] = defaultdict(float)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = time.perf_counter()
        result = function(*args, **kwargs or {})
        seconds, frame = time.perf_counter() - start, sys._getframe()
        while frame.f_back and not is_users(frame.f_code.co_filename):
            frame = frame.f_back
        line = Location(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_qualname)
        is_backward = function in (torch.Tensor.backward, torch.autograd.backward)
        self.seconds[BACKWARD if is_backward else line] += seconds
        return result
