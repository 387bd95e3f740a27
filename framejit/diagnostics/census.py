"""Counts and times the tensor operators of one call: those that ran in graphs, and those that ran eagerly."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch

from framejit.diagnostics import spans
from framejit.support.backend_contract import Backend, CompiledGraph
from framejit.support.records import Record
from framejit.torch_internals import profiler

_GRAPH = "framejit::graph"
_MOSTLY, _LONG_CALL_SECONDS = 0.9, 30e-6


class Census(Record):
    """A record that also counts. torch's profiler sees the eager operators: a torch mode would stop the tracing."""

    compiled_operators = 0
    eager_operators: int | None = None  # unknown if the user is profiling already
    aten_seconds: Mapping[str, float] = MappingProxyType({})  # by operator, inside graphs or not
    aten_calls, kernel_seconds = 0, 0.0
    _is_profiling = False

    def aten_shares(self) -> dict[str, float]:
        """Each ATen operator's share of the time in operators and kernels, the largest first."""
        total = self.kernel_seconds + sum(self.aten_seconds.values())
        longest_first = sorted(self.aten_seconds.items(), key=lambda pair: -pair[1])
        return {name: seconds / total for name, seconds in longest_first if total}

    def expects_gain(self) -> bool | None:
        """ATen's own time stays as it is. If its calls are short, compiling still saves the Python around them."""
        if self.eager_operators is None:
            return None
        are_long = sum(self.aten_seconds.values()) > _LONG_CALL_SECONDS * self.aten_calls
        return bool(self.compiled_operators) and not (are_long and sum(self.aten_shares().values()) > _MOSTLY)

    @contextlib.contextmanager
    def taking(self) -> Iterator[None]:
        if profiler.is_running():
            yield
            return
        with spans.recording() as recorded:
            self._is_profiling = True
            try:
                yield
            finally:
                self._is_profiling = False
        self.eager_operators, aten_seconds = 0, defaultdict[str, float](float)
        self.aten_seconds = aten_seconds
        for span, within in spans.work_in(recorded):
            if span.is_kernel:
                self.kernel_seconds += span.seconds
                continue
            aten_seconds[span.name] += span.seconds
            self.aten_calls += 1
            self.eager_operators += not any(outer.is_backward or outer.name == _GRAPH for outer in within)

    @contextlib.contextmanager
    def _unseen(self) -> Iterator[None]:
        was_profiling, self._is_profiling = self._is_profiling, False
        if was_profiling:
            profiler.record_operators(False)
        try:
            yield
        finally:
            if was_profiling:
                profiler.record_operators(True)
                self._is_profiling = True

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        with self._unseen(), super().phase(name):
            yield

    def counting(self, backend: Backend) -> Backend:
        def compile_fn(graph_module: torch.fx.GraphModule, example_inputs: list[Any]) -> CompiledGraph:
            record = graph_module.meta["record"]
            with self._unseen():
                compiled = backend.compile_fn(graph_module, example_inputs)

            def run(*inputs: Any) -> Sequence[Any]:
                outputs: Sequence[Any] = profiler.in_range(_GRAPH, compiled, *inputs)
                self.compiled_operators += record.operators.total()
                return outputs

            return run

        return dataclasses.replace(backend, compile_fn=compile_fn)
