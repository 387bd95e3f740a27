"""The native backend's work on one captured graph: load its programs, or compile and store them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from framejit import compiler
from framejit.aten.run.steps import StepCodec
from framejit.compiler.program_cache import CachedProgram
from framejit.shapes import ShapeContext
from framejit.support import interrupts, marks
from framejit.support.backend_contract import CompiledGraph, record_of
from framejit.torch_internals import autograd_state
from framejit.torch_internals.accelerators import GPU

if TYPE_CHECKING:
    from torch.fx import Graph, GraphModule

    from framejit.aten.record.graphs import Consumer
    from framejit.compiler.runtime.blueprint import Blueprint


class Generation:
    """A warm start imports neither the recorder nor the compiler, unless it needs gradients."""

    def __init__(
        self, module: GraphModule, fallbacks: frozenset[str], cuda_graphs: bool, may_run: Callable[[], bool]
    ) -> None:
        self._module, self._fallbacks, self._cuda_graphs, self._may_run = module, fallbacks, cuda_graphs, may_run
        self._record, self._shapes = record_of(module), module.meta.setdefault("shapes", ShapeContext())
        self._programs: list[CompiledGraph] = []
        self._blueprints: list[Blueprint | None] = []
        self._codec = StepCodec(self._programs)
        self._compiled: CompiledGraph | None = None  # the whole graph, unless it was loaded
        self._last_pass = -1

    def compile_or_load(self, inputs: list[Any]) -> CompiledGraph:
        module, options = self._module, str(sorted(self._fallbacks))
        if torch.is_grad_enabled() and any(getattr(real, "requires_grad", False) for real in inputs):
            from framejit.aten import stored_training

            self._codec = stored_training.TrainingCodec(self._programs, module, inputs, self._consumer)
            options += stored_training.settings(module, inputs)
        with self._record.owner.phase("load"):
            self._cached = CachedProgram.of_captured(module, inputs, options, self._record)
            if (known := self._cached.read()) is not None:
                self._programs += (blueprint.link() for blueprint in known[0])
                return self._codec.restore(known[1])

        from framejit.backends.functional import compile_functional

        self._compiled = compile_functional(module, inputs, self._consumer())
        self._store(may_be_partial=False)
        return self._compiled

    def _consumer(self) -> Consumer:
        from framejit.aten.record.graphs import Consumer

        defers, on_gpus = not self._module.meta.get("in_background"), frozenset({GPU})
        return Consumer(self._compile_graph, compiler.is_lowered, self._fallbacks, defers, fuses_attention_on=on_gpus)

    def _compile_graph(self, graph: Graph) -> CompiledGraph:
        from framejit.aten.run.interpreter import interpret

        if not self._may_run():  # a backward graph is compiled later
            return interpret(graph)
        program, blueprint = compiler.compile_graph(graph, self._record, self._shapes, self._cuda_graphs)
        self._blueprints.append(blueprint)
        self._programs.append(program)
        # With symbolic sizes the usual backward comes with the forward, and any other may have guards of its own.
        now = autograd_state.current_backward_pass()
        if self._compiled is not None and not self._shapes.has_solver and now not in (-1, self._last_pass):
            self._last_pass = now
            autograd_state.after_backward_pass(functools.partial(interrupts.uninterrupted, self._store, True))
        return program

    @marks.disabled  # the frame hook is on if the backward runs inside a call that breaks the graph
    def _store(self, may_be_partial: bool) -> None:
        description, numbers, is_partial = self._codec.describe_whole(self._compiled)
        used: list[Any] = [self._blueprints[number] for number in numbers]
        if used and None not in used and (may_be_partial or not is_partial):
            self._cached.write(used, description)
