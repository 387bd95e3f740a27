"""Run time: gradients that the compiled backward cannot give, such as those with a history of their own.

The captured graph runs again, eagerly, from the inputs and the random state of the call in question.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from framejit.aten import private
from framejit.aten.captured import AutocastState
from framejit.aten.history import Gradients, graft


class Place(NamedTuple):
    """A tensor that the user can see, or the base of views that they can."""

    kind: Literal["input", "written input", "output", "base of output"]
    position: int


class Snapshot(NamedTuple):
    inputs: list[Any]
    versions: list[int]
    random_states: list[torch.Tensor]


@dataclass(frozen=True)
class Rerun:
    graph: Callable[..., Sequence[Any]]
    grad_enabled: bool
    autocast: AutocastState
    unwritten: Sequence[int]  # positions of tensor inputs
    written: Sequence[int]
    preserved: Collection[int]  # the written ones whose old value can reach an output
    random_devices: Sequence[torch.device]

    def snapshot(self, *inputs: Any) -> tuple[Snapshot]:
        """Holding an input itself would make a cycle if a result were later written into it."""
        held = list(inputs)
        for position in (*self.unwritten, *self.written):
            tensor = inputs[position]
            if position in self.preserved:
                held[position] = _with_data(tensor, tensor.detach().clone())
            elif not (tensor.requires_grad and tensor.is_leaf):
                held[position] = _with_data(tensor, tensor.detach())
        versions = [private.version(inputs[position]) for position in self.unwritten]
        return (Snapshot(held, versions, [_random_state(device) for device in self.random_devices]),)

    def backward(
        self, roots: Sequence[Place], targets: Sequence[Place | None], snapshot: Snapshot | None, tangents: Gradients
    ) -> Gradients:
        """The gradient of each target, by the paths that pass through no other."""
        create_graph = torch.is_grad_enabled()
        wanted = [target for target in targets if target is not None]
        given = [(root, tangent) for root, tangent in zip(roots, tangents, strict=True) if tangent is not None]
        with torch.enable_grad():
            edges = self._run(snapshot, [*wanted, *(root for root, _ in given)])
        with contextlib.ExitStack() as hooks:
            for edge in edges[: len(wanted)]:
                hooks.enter_context(edge.node.register_prehook(_blocker(edge.output_nr)))
            tangents = [tangent for _, tangent in given]
            found = iter(private.run_backward(edges[len(wanted) :], tangents, edges[: len(wanted)], create_graph))
        return [None if target is None else next(found) for target in targets]

    def _run(self, snapshot: Snapshot | None, places: Sequence[Place]) -> list[GradientEdge]:
        if snapshot is None:
            raise RuntimeError("Trying to backward through the graph a second time, without retain_graph=True")
        inputs = list(snapshot.inputs)
        if [private.version(inputs[position]) for position in self.unwritten] != snapshot.versions:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                "with create_graph=True, every input of a compiled graph is needed"
            )
        for position in (*self.unwritten, *self.written):
            data = inputs[position].detach()
            inputs[position] = _with_data(inputs[position], data.clone() if position in self.written else data)
        edges = {place: get_gradient_edge(inputs[place.position]) for place in places if place.kind == "input"}
        with self._modes(snapshot):
            outputs = self.graph(*inputs)
        for place in {*places} - edges.keys():
            tensor = (inputs if place.kind == "written input" else outputs)[place.position]
            edges[place] = get_gradient_edge(private.view_base(tensor) if place.kind == "base of output" else tensor)
        return [edges[place] for place in places]

    @contextlib.contextmanager
    def _modes(self, snapshot: Snapshot) -> Iterator[None]:
        autocast, states = AutocastState(), [_random_state(device) for device in self.random_devices]
        try:
            self._enter(self.autocast, snapshot.random_states)
            with torch.set_grad_enabled(self.grad_enabled):
                yield
        finally:
            self._enter(autocast, states)

    def _enter(self, autocast: AutocastState, random_states: Sequence[torch.Tensor]) -> None:
        autocast.restore()
        for device, state in zip(self.random_devices, random_states, strict=True):
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)


def _with_data(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    return graft(tensor, data) if tensor.requires_grad else data


def _random_state(device: torch.device) -> torch.Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _blocker(position: int) -> Callable[[Gradients], Gradients]:
    return lambda gradients: (*gradients[:position], None, *gradients[position + 1 :])
