"""Leaves a callable to CPython while its breaks cost more than its graphs gain.

Gains are estimated from counts and never timed, so a program runs the same code on every run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from framejit.frames.detours import CHECK_EVERY, LOOK_AGAIN_EVERY
from framejit.frames.hook import RUN_ORIGINAL
from framejit.frames.sites import Site
from framejit.support import original_builtins
from framejit.support.records import GraphRecord, Record
from framejit.torch_internals.tensors import has_symbolic_sizes
from framejit.tracer.segment import Segment
from framejit.variables import TensorValue

globals()["__builtins__"] = original_builtins.BUILTINS

# All in microseconds, fitted to two dozen programs with many breaks. A segment saves these:
_INSTRUCTION, _OPERATOR, _ELEMENT = 0.04, 4.0, 0.00002
_WITH_GRADIENTS = 2  # times as much for each operator and element
# It costs these:
_GRAPH, _RESULT_WITH_GRADIENT = 2.0, 35.0
_BREAK, _VALUE_AT_BREAK, _OTHER_VERSION = 5.0, 0.35, 1.5
MOST_LOST, _MOST_SAVED = 1000.0, 50_000.0  # over the recent calls
_FIRST_REVIEWS, _REVIEW_EVERY = 8, 32  # calls
_GROWTH = 4  # of the arguments, at which a callable is tried again at once


def _gain_of(site: Site, segment: Segment, graph: GraphRecord | None) -> float:
    """How much sooner a segment ends than CPython would."""
    traced, gain = segment.tx.graph, segment.tx.work * _INSTRUCTION
    if segment.ending is not None:
        gain -= _BREAK + _VALUE_AT_BREAK * sum(frame.size for frame in segment.position)
    if graph is None:
        return gain
    examples = (value.example for value in traced.inputs.values() if isinstance(value, TensorValue))
    takes_any_size = site.is_start and any(x is not None and has_symbolic_sizes(x) for x in examples)
    if takes_any_size or any(kind == "loop" for kind, _ in graph.regions):
        return _MOST_SAVED  # later calls may do far more work
    saved = traced.operator_count * _OPERATOR + traced.exits.work * _ELEMENT if graph.kernels else 0
    if traced.exits.has_gradients and (graph.kernels or graph.fallbacks):
        saved = saved * _WITH_GRADIENTS - _RESULT_WITH_GRADIENT * len(segment.code.outputs)
    return gain + saved - _GRAPH


def _elements(values: Iterable[Any]) -> int:
    return sum(value.numel() for value in values if type(value) is torch.Tensor)


class Balance:
    """What the recent calls of one callable have gained, from the guards' counts of their hits."""

    def __init__(self, sites: Mapping[Any, Site], record: Record, rest: bytearray) -> None:
        self._sites, self._record, self._rest = sites, record, rest
        self._last_total: float | None = None
        self._saved, self._calls = 0.0, 0

    def add(self, site: Site, segment: Segment, function: Callable[..., Any]) -> Callable[..., Any]:
        """Count a segment that has just been compiled. Gives the function to call for it."""
        traced, has_break = segment.tx.graph, segment.ending is not None
        gain = _gain_of(site, segment, self._record.graphs[-1] if traced.operator_count else None)
        # A checkpoint may run a whole call with gradients twice, and both runs must save the same tensors.
        if site in list(self._sites.values())[:1] and (has_break or (gain < 0 and not traced.exits.has_gradients)):
            function = self._unless_losing(function)
        vars(function)["gain"], self._last_total, self._calls = gain, None, 0
        return function

    def _unless_losing(self, start: Callable[..., Any]) -> Callable[..., Any]:
        """Each version of the callable's first segment is left out on its own."""
        skips = size = 0

        def segment(*inputs: Any) -> Any:
            nonlocal skips, size
            if skips <= 0 or _elements(inputs) > _GROWTH * size:  # the guards may not look at any tensor
                if not self._is_losing():
                    skips = 0
                    return start(*inputs)
                skips, size = LOOK_AGAIN_EVERY, _elements(inputs)
            skips -= 1 if self._has_code() else CHECK_EVERY
            self._last_total, self._calls = None, 0  # this call is among the hits, but gains nothing
            if not self._has_code():
                self._rest[0] = CHECK_EVERY - 1
            return RUN_ORIGINAL

        return segment

    def _has_code(self) -> bool:
        return bool(self._record.counters.kernels or self._record.counters.fallbacks)

    def _is_losing(self) -> bool:
        self._calls += 1
        if self._calls > _FIRST_REVIEWS and self._calls % _REVIEW_EVERY:
            return False
        last, self._last_total = self._last_total, self.total()
        gained = 0 if last is None else self._last_total - last
        self._saved = max(min(self._saved + gained, _MOST_SAVED), -MOST_LOST)
        return gained < 0 and self._saved == -MOST_LOST

    def total(self) -> float:
        """The gain of all calls so far. The one that compiled a segment is not among its hits."""
        total = 0.0
        for versions in [site.cache.entries for site in list(self._sites.values())]:
            for program, function in versions:
                total += (program.hits + 1) * (vars(function).get("gain", 0) - _OTHER_VERSION * (len(versions) - 1))
        return total
