"""The differentiable tensors that a graph's caller can see, and how each is to get its history."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from framejit.aten.autograd.stages import Edge
from framejit.aten.record.functionalization import Alias
from framejit.aten.record.recorder import Recorder
from framejit.aten.record.values import Unrecordable
from framejit.aten.run.rerun import Place
from framejit.torch_internals import autograd_state


class Visible:
    """Outputs that share memory are made as real views of their base, so that writing to one is seen by the others."""

    def __init__(
        self,
        recorder: Recorder,
        inputs: Sequence[Any],
        histories: Mapping[int, GradientEdge],
        outputs: Sequence[Any],
    ) -> None:
        """`histories` holds the edges that the inputs which are not leaves had before the graph ran."""
        self._recorder = recorder
        self.places: dict[Edge, Place] = {}
        self.inputs: dict[Edge, torch.Tensor] = {}
        self.roots: dict[Edge, Alias] = {}  # get their history from a stage
        self.views: dict[Edge, Alias] = {}  # get theirs from their base
        self.bases: dict[Alias, Alias] = {}  # of the outputs that are made as views
        self.edges: dict[Alias, Edge] = {}
        tensors = {position: tensor for position, tensor in enumerate(inputs) if _is_differentiable(tensor)}
        for position, tensor in tensors.items():
            if tensor.grad_fn is not (histories[position].node if position in histories else None):
                self._add_root(tensor, Place("written input", position))
        self._add_outputs(outputs)
        if self.roots:
            self._add_inputs(tensors, histories)

    def add_earlier(self, edge: Edge, example: torch.Tensor, slot: int) -> None:
        """Gradients also end at this tensor of the graph that this one is a derivative of."""
        self.inputs[edge], self.places[edge] = example, Place("earlier", slot)

    def example(self, edge: Edge) -> torch.Tensor:
        return self.inputs[edge] if edge in self.inputs else (self.roots.get(edge) or self.views[edge]).tensor

    def gradient_parent(self, view: Alias) -> Alias:
        """The nearest visible tensor that a view's gradient goes to. After a write, that is its base."""
        base, edge = self.bases[view], (view.tensor.grad_fn, 0)
        while edge[0] is not None and edge != self.edges.get(base) and edge[0].next_functions:
            edge = edge[0].next_functions[0]
            if edge in self.views:
                return self.views[edge]
        return base

    def _edge(self, tensor: torch.Tensor) -> Edge:
        if tensor.grad_fn is not None:
            return tensor.grad_fn, tensor.output_nr
        with self._recorder.recording(), torch.enable_grad():
            return get_gradient_edge(tensor)[:2]

    def _add(self, tensor: torch.Tensor, place: Place, group: dict[Edge, Alias]) -> None:
        alias, edge = self._recorder.memory.alias(tensor), self._edge(tensor)
        self.edges[alias], self.places[edge], group[edge] = edge, place, alias

    def _add_root(self, tensor: torch.Tensor, place: Place) -> None:
        if tensor.grad_fn is None:
            raise Unrecordable("an output is a leaf that requires gradients")
        self._add(tensor, place, self.roots)

    def _add_inputs(self, tensors: Mapping[int, torch.Tensor], histories: Mapping[int, GradientEdge]) -> None:
        for position, tensor in tensors.items():
            if position in histories or tensor.is_leaf:
                edge = histories[position][:2] if position in histories else self._edge(tensor)
                self.inputs[edge], self.places[edge] = tensor, Place("input", position)
                self.edges.setdefault(self._recorder.memory.alias(tensor), edge)

    def _add_outputs(self, outputs: Sequence[Any]) -> None:
        alias_of = self._recorder.memory.alias
        families: defaultdict[Alias, dict[Alias, int]] = defaultdict(dict)
        for position, tensor in enumerate(outputs):
            if _is_differentiable(tensor) and not alias_of(tensor).is_input:
                base, alias = alias_of(autograd_state.view_base(tensor)), alias_of(tensor)
                families[base if _is_plain_view(alias, base) else alias][alias] = position
        for base, members in families.items():
            (first, position), *others = members.items()
            if not (base.is_input or others or first.tensor.grad_fn is None):
                self._add_root(first.tensor, Place("output", position))
                continue
            if not base.is_input:
                place = Place("output", members.pop(base)) if base in members else Place("base of output", position)
                self._add_root(base.tensor, place)
            for alias, position in members.items():
                self.bases[alias] = base
                if alias.tensor.grad_fn is not None:
                    self._add(alias.tensor, Place("output", position), self.views)


def _is_differentiable(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.requires_grad


def _is_plain_view(alias: Alias, base: Alias) -> bool:
    """Whether taking the view again gives it the history that it has. That from a custom Function does not."""
    first, *views = alias.lineage(lambda ancestor: ancestor is base)
    is_recorded = alias.tensor.grad_fn is None or all(view.grad_enabled for view in views)
    return first is base and base.tensor.requires_grad and is_recorded
