"""Run time: gradients that the compiled backward cannot give, such as batched and dual ones.

The captured graph runs again, eagerly, from the inputs and the random state of the call in question.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from framejit.aten.run.autograd_nodes import graft
from framejit.torch_internals import autograd_state, switches

_MOST_COPIED_BYTES = 16 << 10
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
SPENT = (
    "Trying to backward through the graph a second time, but its saved tensors have been freed. "
    "Give retain_graph=True to the first backward() or autograd.grad()."
)
OVERWRITTEN = "one of the variables needed for gradient computation has been modified by an inplace operation"

Gradients = Sequence[torch.Tensor | None]


class InputsLost(RuntimeError):
    def __str__(self) -> str:
        return f"{self.args[0]} For these gradients, a compiled graph has to run again from its inputs."


class Place(NamedTuple):
    """A tensor that the user can see, or the base of views that they can."""

    kind: Literal["input", "written input", "output", "base of output", "earlier"]
    position: int  # for an "earlier" tensor, which belongs to the graph that this one is a derivative of, its slot


class GradientRequest(NamedTuple):
    """Asks for the gradient of each target, by the paths from the roots that pass through no other target."""

    roots: Sequence[Place]
    targets: Sequence[Place | None]
    needed: Callable[[], Collection[int]]  # gives the positions of the inputs that those gradients depend on


@dataclass(slots=True)
class CallSnapshot:
    inputs: list[Any]
    data: dict[int, torch.Tensor]  # of the leaves among them, which can be given other data
    copies: dict[int, torch.Tensor]
    versions: list[int]  # of the unwritten inputs first
    random_states: Sequence[torch.Tensor]
    is_safe: bool  # against writes that no version counter sees, as through `.data` or NumPy


@dataclass(eq=False)
class Rerun:
    # From the inputs to the outputs, and the edges of the earlier tensors.
    forward: Callable[..., tuple[Sequence[Any], Mapping[int, GradientEdge]]]
    grad_enabled: bool
    settings: Sequence[Any]  # the values of `switches.WRITABLE`
    differentiable: list[int]  # positions of tensor inputs
    unwritten: list[int]
    written: list[int]
    at_risk: Sequence[int]  # it needs their old values, but the graph writes to them, or the user may, as eager allows
    preserved: Collection[int]  # those of them that are always copied
    random_devices: Sequence[torch.device]
    most_copied_bytes: float = _MOST_COPIED_BYTES  # for each of the others

    def expect(self, copied_bytes: float = math.inf) -> None:
        """`create_graph=True` is known to need a rerun, so from now on larger inputs are copied too."""
        self.most_copied_bytes = max(self.most_copied_bytes, copied_bytes)

    def snapshot(self, *inputs: Any) -> tuple[CallSnapshot]:
        """Holding an input itself would make a cycle if a result were later written into it."""
        held, data, copies, versions = list(inputs), {}, {}, []
        for position in self.unwritten + self.written:
            tensor = inputs[position]
            versions.append(autograd_state.version(tensor))
            if not tensor.requires_grad:
                held[position] = tensor.detach()
            elif not tensor.is_leaf:
                held[position] = graft(tensor, tensor.detach())
            elif type(tensor) in _PLAIN_TYPES:
                data[position] = tensor.detach()
        for position in self.at_risk:
            if position in self.preserved or inputs[position].nbytes <= self.most_copied_bytes:
                copies[position] = inputs[position].detach().clone()
        random_states = list(map(_random_state, self.random_devices)) if self.random_devices else ()
        return (CallSnapshot(held, data, copies, versions, random_states, len(copies) == len(self.at_risk)),)

    def backward(self, request: GradientRequest, snapshot: CallSnapshot | None, tangents: Gradients) -> Gradients:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), autograd_state.outside_transforms():
            edge_at = self._run(snapshot, request.needed, create_graph)
            edges = {place: edge_at(place) for place in (*request.roots, *request.targets) if place is not None}
        return _gradients(edges.__getitem__, request, tangents, create_graph)

    def of_gradients(
        self, request: GradientRequest, earlier: Mapping[int, Place], *inputs: Any
    ) -> tuple[Gradients, dict[int, GradientEdge]]:
        """The `forward` of a derivative of this graph. Its inputs start with the tangents and end with a snapshot."""
        edge_at = self._run(inputs[-1], request.needed, create_graph=True)
        gradients = _gradients(edge_at, request, inputs[: len(request.roots)], create_graph=True)
        return gradients, {slot: edge_at(place) for slot, place in earlier.items()}

    def _run(
        self, snapshot: CallSnapshot | None, needed: Callable[[], Collection[int]], create_graph: bool
    ) -> Callable[[Place], GradientEdge]:
        if snapshot is None:
            raise InputsLost(SPENT)
        versions = zip(self.unwritten, snapshot.versions, strict=False)
        changed = {position for position, old in versions if autograd_state.version(snapshot.inputs[position]) != old}
        changed.update(self.written, (at for at in self.unwritten if _is_freed(snapshot.inputs[at])))
        if (lost := changed - snapshot.copies.keys()) and not lost.isdisjoint(needed()):
            raise InputsLost(f"{OVERWRITTEN}.")
        inputs = self._restored_inputs(snapshot, create_graph)
        before = {position: get_gradient_edge(inputs[position]) for position in self.differentiable}
        with self._modes(snapshot):
            outputs, earlier = self.forward(*inputs)
        for position, old in snapshot.data.items():
            if not (leaf := snapshot.inputs[position]).is_set_to(old):
                inputs[position].data = leaf.detach()

        def edge_at(place: Place) -> GradientEdge:
            if place.kind in ("input", "earlier"):
                return (before if place.kind == "input" else earlier)[place.position]
            tensor = (inputs if place.kind == "written input" else outputs)[place.position]
            return get_gradient_edge(autograd_state.view_base(tensor) if place.kind == "base of output" else tensor)

        return edge_at

    def _restored_inputs(self, snapshot: CallSnapshot, create_graph: bool) -> list[Any]:
        inputs = list(snapshot.inputs)
        for position in self.unwritten + self.written:
            tensor = inputs[position]
            data = snapshot.data.get(position, tensor).detach()
            if _is_freed(data) and position not in snapshot.copies:
                data = data.new_zeros(data.shape)
            elif position in snapshot.copies or position in self.written:
                # Whether `reshape` or `contiguous` makes a copy depends on the strides.
                data = data.new_empty_strided(data.shape, data.stride()).copy_(snapshot.copies.get(position, data))
            if not tensor.requires_grad and position in self.differentiable:  # it has been frozen since
                tensor = tensor.detach().requires_grad_()
            if tensor.requires_grad and tensor.is_leaf and not (create_graph or position in self.written):
                inputs[position] = data.requires_grad_()
                data.grad_dtype = tensor.grad_dtype  # which only a leaf can have
            else:
                inputs[position] = graft(tensor, data) if tensor.requires_grad else data
        return inputs

    @contextlib.contextmanager
    def _modes(self, snapshot: CallSnapshot) -> Iterator[None]:
        states = [_random_state(device) for device in self.random_devices]
        try:
            self._set_random_states(snapshot.random_states)
            with switches.applied(switches.WRITABLE, self.settings), torch.set_grad_enabled(self.grad_enabled):
                yield
        finally:
            self._set_random_states(states)

    def _set_random_states(self, random_states: Sequence[torch.Tensor]) -> None:
        for device, state in zip(self.random_devices, random_states, strict=True):
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)


def _is_freed(tensor: torch.Tensor) -> bool:
    """Whether its storage has been resized to nothing, as FSDP does."""
    return type(tensor) in _PLAIN_TYPES and tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


def _random_state(device: torch.device) -> torch.Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _gradients(
    edge_at: Callable[[Place], GradientEdge], request: GradientRequest, tangents: Gradients, create_graph: bool
) -> Gradients:
    wanted = [edge_at(target) for target in request.targets if target is not None]
    given = {root: tangent for root, tangent in zip(request.roots, tangents, strict=True) if tangent is not None}
    with contextlib.ExitStack() as hooks:
        for edge in wanted:
            hooks.enter_context(edge.node.register_prehook(_blocker(edge.output_nr)))
        found = iter(autograd_state.run_backward([*map(edge_at, given)], [*given.values()], wanted, create_graph))
    return [None if target is None else next(found) for target in request.targets]


def _blocker(position: int) -> Callable[[Gradients], Gradients]:
    return lambda gradients: (*gradients[:position], None, *gradients[position + 1 :])
