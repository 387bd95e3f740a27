"""Records the backward of every stage, in one pass of autograd's own engine over the examples."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from framejit.aten.autograd.stages import Edge, Node, Stage
from framejit.aten.record import layouts
from framejit.aten.record.recorder import Recorder
from framejit.aten.record.values import NodeContext
from framejit.torch_internals import autograd_state

aten = torch.ops.aten


def record_backward(
    recorder: Recorder,
    stages: Sequence[Stage],
    roots: Mapping[Edge, torch.Tensor],
    inputs: Collection[Edge],
    views: Collection[Edge],
    origin_of: Callable[[Node], NodeContext],
) -> None:
    """Fill in the stages' tangents, gradients, effects and reads."""
    tape, memory = recorder.tape, recorder.memory
    stage_of = {node: stage for stage in stages for node in stage.nodes}
    outer = tape.effects, memory.reads
    memory.frozen_before = len(tape.values)

    def new_tangent(edge: Edge, like: torch.Tensor) -> torch.Tensor:
        tangent = stage_of[edge[0]].tangents[edge] = recorder.input(layouts.dense_like(recorder.shapes, like))
        return tangent

    def enter(stage: Stage, node: Node, gradients: Any) -> None:
        origin = origin_of(node)
        tape.effects = stage.effects[node] = []
        memory.reads = stage.reads[node] = {*(origin.checkpoint or ())}
        tape.origin = NodeContext(origin.location, origin.should_fallback)

    def divert(stage: Stage, exits: Mapping[int, Edge], gradients: Any, _: Any) -> tuple[Any, ...]:
        """Take the gradients that leave a stage. The stage that they go to gets a new input in their place."""
        passed_on = list(gradients)
        with recorder.own_code():
            for position, edge in exits.items():
                gradient, earlier, passed_on[position] = gradients[position], stage.gradients.get(edge), None
                if gradient is None:
                    stage.gradients.setdefault(edge)
                    continue
                stage.gradients[edge] = (
                    gradient if earlier is None else recorder.call(aten.add.Tensor, earlier, gradient)
                )
                if edge not in inputs and edge not in views and edge not in stage_of[edge[0]].tangents:
                    passed_on[position] = new_tangent(edge, gradient)
        return tuple(passed_on)

    tangents = [new_tangent(edge, tensor) for edge, tensor in roots.items()]
    with contextlib.ExitStack() as stack:
        for node, stage in stage_of.items():
            stack.enter_context(node.register_prehook(functools.partial(enter, stage, node)))
            if node in recorder.spent:
                stack.enter_context(node.register_hook(_zeroed))
            edges = [(position, edge) for position, edge in enumerate(node.next_functions) if edge[0] is not None]
            exits = {position: edge for position, edge in edges if edge in views or stage_of.get(edge[0]) is not stage}
            if exits:
                stack.enter_context(node.register_hook(functools.partial(divert, stage, exits)))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(autograd_state.without_autocast_or_anomaly_checks())
        with recorder.recording():
            autograd_state.run_backward(_gradient_edges(roots), tangents, _gradient_edges(inputs))
    tape.effects, memory.reads = outer
    for stage in stages:
        for reads in stage.reads.values():
            reads -= {storage for storage in reads if storage.born >= memory.frozen_before}


def _zeroed(gradients: Any, _: Any) -> tuple[Any, ...]:
    """A backward that reaches a spent node raises, so nothing need be saved for what the node would give."""
    return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in gradients)


def _gradient_edges(edges: Collection[Edge]) -> list[GradientEdge]:
    return [GradientEdge(*edge) for edge in edges]
