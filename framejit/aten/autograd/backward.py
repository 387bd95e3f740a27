"""Records the backward of stages, by running autograd's own engine over the examples."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from framejit.aten.autograd.exposed_tensors import Visible
from framejit.aten.autograd.stages import Edge, Node, Stage
from framejit.aten.record import layouts, wrapped_forms
from framejit.aten.record.eager_gradients import following_eager
from framejit.aten.record.recorder import Recorder
from framejit.aten.record.values import NodeContext
from framejit.torch_internals import autograd_state, wrappers


class Backward:
    """The examples' autograd graph. It is retained, so any part of its backward can be recorded again later."""

    def __init__(
        self, recorder: Recorder, visible: Visible, origin_of: Callable[[Node], NodeContext], earlier: Collection[Node]
    ) -> None:
        """`earlier` are the custom Functions of the graphs that this one is a derivative of."""
        self._recorder, self._visible, self.origin_of = recorder, visible, origin_of
        self.custom_nodes = set(earlier)

    def record(self, stages: Sequence[Stage]) -> None:
        """Fill in the stages' tangents, gradients, effects, reads and checks."""
        stage_of = {node: stage for stage in stages for node in stage.nodes}
        self.custom_nodes.update(filter(autograd_state.is_custom, stage_of))
        visible = self._visible

        def enter_by(edge: Edge, like: torch.Tensor) -> torch.Tensor | None:
            """The stage that a gradient goes to gets a new input in its place."""
            if edge in visible.inputs or edge in visible.views or edge in stage_of[edge[0]].tangents:
                return None
            tangent = stage_of[edge[0]].tangents[edge] = self.tangent(like)
            return tangent

        with self._on_new_values():
            tangents = {edge: enter_by(edge, alias.tensor) for edge, alias in visible.roots.items()}
            self._run(stage_of, tangents, visible.inputs, enter_by)
        for node, stage in stage_of.items():
            self._note_checks(stage, node)

    def record_part(
        self, nodes: Sequence[Node], tangents: dict[Edge, torch.Tensor], wanted: Collection[Edge] | None = None
    ) -> Stage:
        """The backward of some nodes, from just these tangents. The gradients of `wanted` edges get a history."""
        part, roots = Stage(list(nodes), tangents), dict(tangents)
        with self._on_new_values():
            if wanted is None and not self.custom_nodes.isdisjoint(nodes):
                extra = self._root_without_gradients()  # in torch 2.11, its node lives only as long as it does
                roots[extra.grad_fn, 0] = self.tangent(extra)
            targets = self._visible.inputs if wanted is None else wanted
            self._run(dict.fromkeys(nodes, part), roots, targets, lambda *_: None, create_graph=wanted is not None)
        return part

    def tangent(self, like: torch.Tensor, form: Any = None) -> torch.Tensor:
        shapes, usual = self._recorder.shapes, wrapped_forms.form_of(like)
        if wrappers.is_jagged(type(like)):
            return wrappers.jagged_like(like)(self.tangent(wrappers.values_of(like), form))
        if type(wrapped := usual if form is None else form) is wrapped_forms.WrappedForm:
            return wrapped.structure.around(self._recorder.input(shapes.empty_strided(*part)) for part in wrapped.parts)
        if form is None or form == usual:
            return self._recorder.input(layouts.dense_like(shapes, like))
        return self._recorder.input(layouts.dense(shapes, like, form or range(like.dim())))

    @contextlib.contextmanager
    def _on_new_values(self) -> Iterator[None]:
        tape, memory = self._recorder.tape, self._recorder.memory
        outer = tape.effects, memory.reads
        memory.frozen_before, tape.effects, memory.reads = len(tape.values), [], set()
        try:
            yield
        finally:
            tape.effects, memory.reads = outer

    def _run(
        self,
        stage_of: Mapping[Node, Stage],
        tangents: Mapping[Edge, Any],
        targets: Collection[Edge],
        enter_by: Callable[[Edge, torch.Tensor], torch.Tensor | None],
        create_graph: bool = False,
    ) -> None:
        # The other nodes get no gradients. But a custom Function makes zeros of those, which must go nowhere.
        stage_of = {**dict.fromkeys(self.custom_nodes, Stage()), **stage_of}
        with contextlib.ExitStack() as stack:
            for node, stage in stage_of.items():
                stack.enter_context(node.register_prehook(functools.partial(self._enter, stage, node)))
            stack.enter_context(following_eager(self._recorder, stage_of))
            for node, stage in stage_of.items():
                if node in self._recorder.spent:
                    stack.enter_context(node.register_hook(_zeroed))
                exits = {
                    position: edge
                    for position, edge in enumerate(node.next_functions)
                    if edge[0] is not None and (edge in self._visible.places or stage_of.get(edge[0]) is not stage)
                }
                if exits:
                    stack.enter_context(node.register_hook(functools.partial(self._divert, stage, exits, enter_by)))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(autograd_state.without_autocast_or_anomaly_checks())
            with self._recorder.recording():
                autograd_state.run_backward(_edges(tangents), [*tangents.values()], _edges(targets), create_graph)
        first_new = self._recorder.memory.frozen_before
        for node, stage in stage_of.items():
            stage.reads[node] = {alias for alias in stage.reads.get(node, ()) if alias.storage.born < first_new}

    def _enter(self, stage: Stage, node: Node, gradients: Any) -> None:
        tape, origin = self._recorder.tape, self.origin_of(node)
        tape.effects = stage.effects[node] = []
        self._recorder.memory.reads = stage.reads[node] = {*(origin.checkpoint or ())}
        tape.origin = NodeContext(origin.location, origin.should_fallback)

    def _divert(
        self, stage: Stage, exits: Mapping[int, Edge], enter_by: Callable[..., Any], gradients: Any, _: Any
    ) -> tuple[Any, ...]:
        """Take the gradients that leave a stage."""
        passed_on = list(gradients)
        for position, edge in exits.items():
            gradient, earlier, passed_on[position] = gradients[position], stage.gradients.setdefault(edge), None
            if gradient is not None:
                stage.gradients[edge] = gradient if earlier is None else earlier + gradient
                with self._recorder.own_code():
                    passed_on[position] = enter_by(edge, gradient) if stage.nodes else None
        return tuple(passed_on)

    def _note_checks(self, stage: Stage, node: Node) -> None:
        saved = None if self.origin_of(node).checkpoint else autograd_state.saved_tensors(node)
        aliases = stage.reads[node] if saved is None else self._recorder.memory.known(saved)
        stage.checks[node] = {alias.counter for alias in aliases}

    def _root_without_gradients(self) -> torch.Tensor:
        """A backward from here visits every node, as eager's does even where gradients are missing."""
        example = self._recorder.shapes.empty_strided((), (), torch.float32, torch.device("cpu"))
        with self._recorder.recording(), torch.enable_grad():
            return _NoGradients.apply([example], *(alias.tensor for alias in self._visible.roots.values()))  # type: ignore[no-untyped-call, no-any-return]


class _NoGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: list[torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
        return hidden[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def _zeroed(gradients: Any, _: Any) -> tuple[Any, ...]:
    """A backward that reaches a spent node raises, so nothing need be saved for what the node would give."""
    return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in gradients)


def _edges(edges: Collection[Edge]) -> list[GradientEdge]:
    return [GradientEdge(*edge) for edge in edges]
