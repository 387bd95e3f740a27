"""Times the operators and generated kernels of some calls, with torch's profiler."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from framejit.torch_internals import profiler


@dataclass
class TimedSpan:
    name: str
    is_builtin: bool  # it was opened by torch's dispatcher or by the launcher, not by `record_function` or autograd
    seconds: float = 0.0
    inside: list[TimedSpan] = field(default_factory=list)

    @property
    def is_operator(self) -> bool:
        return "::" in self.name and not self.name.startswith(("autograd::", "profiler::", "torch::", "framejit::"))

    @property
    def is_kernel(self) -> bool:
        """A generated kernel; or, in a profile, an ATen call inside a program, with its line."""
        return self.is_builtin and "::" not in self.name and ("@" in self.name or not self.inside)

    @property
    def is_backward(self) -> bool:
        return self.name.startswith("autograd::")


@contextlib.contextmanager
def recording() -> Iterator[list[TimedSpan]]:
    """Afterwards the list holds the outermost spans."""
    spans: list[TimedSpan] = []
    profiler.start()
    try:
        yield spans
    finally:
        spans += (span for events in profiler.stop() for span in _nested(events))


def _nested(events: Iterable[Any]) -> list[TimedSpan]:
    outermost: list[TimedSpan] = []
    unfinished: dict[int, tuple[TimedSpan, Any]] = {}
    for event in events:
        if event.kind() == "push":
            span = TimedSpan(event.name(), profiler.is_builtin(event))
            (next(reversed(unfinished.values()))[0].inside if unfinished else outermost).append(span)
            unfinished[event.handle()] = span, event
        elif event.kind() == "pop" and event.handle() in unfinished:
            span, start = unfinished.pop(event.handle())
            span.seconds = start.cpu_elapsed_us(event) / 1e6
    return outermost


def work_in(
    spans: Iterable[TimedSpan], within: tuple[TimedSpan, ...] = ()
) -> Iterator[tuple[TimedSpan, tuple[TimedSpan, ...]]]:
    """The kernels, and the operators that no other operator called, each with the spans around it."""
    for span in spans:
        if span.is_operator or span.is_kernel:
            yield span, within
        else:
            yield from work_in(span.inside, (*within, span))
