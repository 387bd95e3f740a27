"""Whether compiling paid off."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from framejit.support.records import Record
from framejit.torch_internals import accelerators

ROUNDS = 9
_SECONDS_A_TURN = 0.02


@dataclass(frozen=True)
class Timing:
    """Seconds for a call are medians of turns taken alternately."""

    name: str
    eager_seconds: float
    jitted_seconds: float
    compile_seconds: float

    @property
    def speedup(self) -> float:
        return self.eager_seconds / self.jitted_seconds

    @property
    def break_even_calls(self) -> int | None:
        """After how many calls the time saved covers compiling; None if it never does."""
        saved = self.eager_seconds - self.jitted_seconds
        return math.ceil(self.compile_seconds / saved) if saved > 0 else None

    def __str__(self) -> str:
        calls = self.break_even_calls
        verdict = "never pays off" if calls is None else f"pays off after {calls:,} calls"
        return (
            f"{self.name}: eager {duration(self.eager_seconds)}, jitted {duration(self.jitted_seconds)} "
            f"({self.speedup:.2f}× eager's speed). Compiling took {duration(self.compile_seconds)} and {verdict}."
        )


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.{0 if seconds * scale >= 100 else 1}f} {unit}"


def _seconds_a_call(call: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    accelerators.wait_for_work()
    return (time.perf_counter() - start) / count


def compare_speed(
    plain: Callable[[], object],
    jitted: Callable[[], object],
    record: Record,
    without_jit: Callable[[], AbstractContextManager[None]],
) -> Timing:
    def eager_turn(count: int) -> float:
        with without_jit():  # it may call other jitted code
            return _seconds_a_call(plain, count)

    eager_turn(1)
    compiled_before = record.counters.compile_seconds
    first_call = _seconds_a_call(jitted, 1)
    count = math.ceil(_SECONDS_A_TURN / max(eager_turn(1), _seconds_a_call(jitted, 1)))
    turns = [(eager_turn(count), _seconds_a_call(jitted, count)) for _ in range(ROUNDS)]
    eager_seconds, jitted_seconds = map(statistics.median, zip(*turns, strict=True))
    # The first call also pays for imports, which no phase counts.
    compile_seconds = max(record.counters.compile_seconds, compiled_before + first_call - jitted_seconds)
    return Timing(record.name, eager_seconds, jitted_seconds, compile_seconds)
