"""Counts the tensor operators of one call: those that ran in graphs, and those that ran eagerly."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from framejit.support.backend_contract import Backend, CompiledGraph
from framejit.support.records import Record
from framejit.torch_internals import profiler


class Census(Record):
    """A record that also counts. torch's profiler sees the eager operators: a torch mode would stop the tracing."""

    compiled_operators = 0
    eager_operators: int | None = None  # unknown if the user is profiling already
    _is_profiling = False

    @contextlib.contextmanager
    def taking(self) -> Iterator[None]:
        if profiler.is_running():
            yield
            return
        profiler.start()
        self._is_profiling = True
        try:
            yield
        finally:
            self._is_profiling = False
            self.eager_operators = sum(map(_outermost_operators, profiler.stop()))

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
                with self._unseen():
                    outputs = compiled(*inputs)
                self.compiled_operators += record.operators.total()
                return outputs

            return run

        return dataclasses.replace(backend, compile_fn=compile_fn)


def _outermost_operators(events: Iterable[Any]) -> int:
    """Those not called by another operator, nor by the autograd engine."""
    count, open_scopes = 0, set()
    for event in events:
        if event.kind() == "pop":
            open_scopes.discard(event.handle())
        elif event.kind() == "push" and "::" in event.name():
            count += not open_scopes and not event.name().startswith(("autograd::", "profiler::"))
            open_scopes.add(event.handle())
    return count
