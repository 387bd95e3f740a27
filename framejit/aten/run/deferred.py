"""Compiles a backward graph when it first runs: many graphs that could be differentiated never are."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from framejit.aten.record.graphs import Consumer
from framejit.aten.run.interpreter import interpret
from framejit.support import collector, interrupts, marks, settings
from framejit.support.backend_contract import CompiledGraph
from framejit.support.errors import FramejitWarning
from framejit.torch_internals import profiler
from framejit.torch_internals.native import is_out_of_memory

Compile = Callable[[Consumer], CompiledGraph]


class Deferred:
    def __init__(self, compile_for: Compile, consumer: Consumer, lock: AbstractContextManager[Any]) -> None:
        """Graphs that are cut from one tape share a lock."""
        self._pending: tuple[Compile, Consumer] | None = compile_for, consumer
        self._compiled: CompiledGraph
        self._lock = lock
        if not consumer.defers:
            self._compiled, self._pending = compile_for(consumer), None

    @property
    def compiled(self) -> CompiledGraph | None:
        return self._compiled if self._pending is None else None

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if self._pending is not None:
            interrupts.uninterrupted(profiler.unobserved, self._compile)
        return self._compiled(*inputs)

    @marks.disabled  # the frame hook is on if the backward runs inside a call that breaks the graph
    def _compile(self) -> None:
        with self._lock, collector.paused():
            if self._pending is not None:
                self._compiled, self._pending = _compile_or_interpret(*self._pending), None


class WithEagersErrors:
    """A kernel only says that it refused its data. ATen then runs the graph, and raises what eager would."""

    def __init__(self, compiled: CompiledGraph, interpreted: CompiledGraph) -> None:
        self.unchecked, self._interpreted = compiled, interpreted

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        try:
            return self.unchecked(*inputs)
        except RuntimeError as error:
            if interrupts.is_from_signal(error):
                raise
        return self._interpreted(*inputs)


def _compile_or_interpret(compile_for: Compile, consumer: Consumer) -> CompiledGraph:
    try:
        return compile_for(consumer)
    except Exception as bug:  # no frame is left to run in CPython instead
        if is_out_of_memory(bug):
            return compile_for(dataclasses.replace(consumer, compile=interpret))
        if settings.is_strict():
            raise
        message = f"framejit could not compile a backward graph, which runs through ATen: {bug!r}"
        warnings.warn(message, FramejitWarning, 3)
        return compile_for(dataclasses.replace(consumer, compile=interpret))
