"""Run time: the autograd nodes that give a compiled forward's results their history."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from framejit.aten.record import layouts
from framejit.torch_internals import autograd_state
from framejit.torch_internals.tensor_layout import is_plain_tensor

Gradients = Sequence[torch.Tensor | None]


EVERYTHING = -1  # as a set of bits
SPENT = (
    "Trying to backward through the graph a second time, but its saved tensors have been freed. "
    "Give retain_graph=True to the first backward() or autograd.grad()."
)
OVERWRITTEN = "one of the variables needed for gradient computation has been modified by an inplace operation"


class Route(NamedTuple):
    """The part of a stage's backward that leads to the gradients that are wanted."""

    backward: Callable[..., Gradients]  # from tangents, saved tensors and numbers to a gradient for each source
    takes: Sequence[int]  # positions among the saved tensors
    watches: Sequence[int]  # of those that must not have been written to
    spends: int  # as bits, eager's nodes on it that free their saved tensors


@dataclass(frozen=True, slots=True)
class CompiledStage:
    """Called as a step of the forward, it attaches one stage's backward to tensors that are already computed.

    The graph's tensors that the user can see have a bit each, and `wanted` is a set of these.
    """

    whole: Route
    route_towards: Callable[[int], Route]
    # Runs eagerly instead, from `wanted`, a snapshot and the tangents of the outputs that the user can see.
    eager_backward: Callable[[int, Any, Gradients], Gradients]
    bits: Sequence[int]  # of each source: zero for an intermediate of another stage
    spends: Sequence[int]  # of the route to each source
    spent: int  # the nodes that a derivative inside the graph has already run
    orders: Sequence[list[int]]  # the layout that a route expects of each tangent
    devices: Sequence[torch.device]
    visible_count: int  # those outputs come first
    saved_count: int

    def __call__(self, *values: Any) -> tuple[torch.Tensor, ...]:
        """`values` are the tensors that gradients go to, the outputs, tensors and numbers to save, and a snapshot."""
        count = len(self.bits)
        return _apply_compiled((self, values[count:]), *values[:count])  # type: ignore[no-any-return]


class _Saved:
    """What one call keeps for one stage. Autograd would check and free every tensor, where a route needs a few."""

    __slots__ = ("layouts", "numbers", "snapshot", "spent", "stage", "tensors", "versions", "wanted")

    def __init__(self, ctx: Any, stage: CompiledStage, values: Sequence[Any]) -> None:
        tensors = values[: stage.saved_count]
        self.stage, self.numbers, self.snapshot = stage, values[stage.saved_count : -1], values[-1]
        self.spent, self.wanted = stage.spent, EVERYTHING
        self.tensors: Sequence[torch.Tensor] | None = None
        self.versions: dict[int, int] = {}
        if autograd_state.has_saved_tensor_hooks():
            ctx.save_for_backward(*tensors)
            self.layouts = [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors]
        else:
            self.tensors = kept = list(tensors)
            for position in stage.whole.watches:
                self.versions[position] = autograd_state.saved_version(tensors[position])
                kept[position] = tensors[position].detach()  # or assigning to `.data` would give kernels other memory

    def take(self, ctx: Any, route: Route, positions: Sequence[int]) -> list[torch.Tensor]:
        """Some of the tensors, once eager's checks for a route have passed. Frees those that no other can use."""
        if route.spends & self.spent:
            raise RuntimeError(SPENT)
        tensors = self.tensors
        if tensors is None and positions:
            tensors = self._unpacked(ctx)
        elif tensors and self.versions:
            for position in route.watches:
                if autograd_state.saved_version(tensors[position]) != self.versions[position]:
                    raise RuntimeError(f"{OVERWRITTEN}: a tensor of shape {list(tensors[position].shape)}")
        if not autograd_state.backward_keeps_graph():
            self.spent |= route.spends
            if route is not self.stage.whole and any(path and not path & self.spent for path in self.stage.spends):
                self.tensors = self._unpacked(ctx) if tensors is None else tensors
            else:
                self.tensors = ()
                if self.spent or self.wanted == EVERYTHING or all(bit & self.wanted for bit in self.stage.bits if bit):
                    self.snapshot = None
        return [tensors[position] for position in positions] if tensors else []

    def _unpacked(self, ctx: Any) -> list[torch.Tensor]:
        """Hooks may give a tensor back in another layout or dtype, which eager's operators would accept."""
        return [
            layouts.conformed(tensor, *layout) for tensor, layout in zip(ctx.saved_tensors, self.layouts, strict=True)
        ]

    def find_wanted(self, ctx: Any) -> int:
        """A stage with outputs has edges to all the visible tensors behind it, so it asks for the stages between."""
        sources = [(bit, node) for bit, (node, _) in zip(self.stage.bits, ctx.next_functions, strict=True) if node]
        if self.stage.visible_count:
            self.wanted = sum(bit for bit, node in sources if bit and autograd_state.backward_wants(node))
        for bit, node in sources:
            if not bit:
                node.saved.wanted = self.wanted
        return self.wanted


class Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: tuple[CompiledStage, Sequence[Any]], *sources: torch.Tensor) -> tuple[Any, ...]:
        stage, values = hidden
        count = len(stage.orders)
        ctx.saved = _Saved(ctx, stage, values[count:])
        ctx.set_materialize_grads(False)
        # An output may also be saved, by this stage or an earlier one, which must not come to own its history.
        return tuple(map(torch.Tensor.detach, values[:count]))

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        saved: _Saved = ctx.saved
        stage = saved.stage
        if autograd_state.backward_wants_everything():
            saved.wanted, route = EVERYTHING, stage.whole
        else:
            route = stage.route_towards(saved.find_wanted(ctx))
        for tangent in tangents[: stage.visible_count]:
            if tangent is not None and (
                autograd_state.backward_is_transformed() or not is_plain_tensor(tangent, subclasses=False)
            ):
                return (None, *_with_eager(ctx, route, tangents))
        return (None, *_compiled_gradients(ctx, route, tangents))


_apply_compiled = autograd_state.bare_apply(Compiled)


def _compiled_gradients(ctx: Any, route: Route, tangents: Gradients) -> Gradients:
    saved: _Saved = ctx.saved
    for tangent in tangents:
        if tangent is not None:
            tensors = saved.take(ctx, route, route.takes)
            return route.backward(*_laid_out(ctx, tangents), *tensors, *saved.numbers)
    saved.take(ctx, route, ())
    return [None] * len(saved.stage.bits)


def _with_eager(ctx: Any, route: Route, tangents: Gradients) -> Gradients:
    """The gradients, where only eager can deal with the tangents of the visible outputs."""
    saved: _Saved = ctx.saved
    count, snapshot = saved.stage.visible_count, saved.snapshot
    compiled = _compiled_gradients(ctx, route, [*[None] * count, *tangents[count:]])
    eager = saved.stage.eager_backward(saved.wanted, snapshot, tangents[:count])
    return [
        first if second is None else second if first is None else first + second
        for first, second in zip(eager, compiled, strict=True)
    ]


def _laid_out(ctx: Any, tangents: Gradients) -> list[torch.Tensor]:
    stage: CompiledStage = ctx.saved.stage
    laid_out = []
    for index, tangent in enumerate(tangents):
        if tangent is None:
            sizes, dtype = autograd_state.gradient_shapes(ctx)[index]
            tangent = torch.zeros(sizes, dtype=dtype, device=stage.devices[index])
        laid_out.append(layouts.in_order(tangent, stage.orders[index]))
    return laid_out


def carrier(dtype: torch.dtype, device: torch.device, *sizes: int) -> tuple[torch.Tensor]:
    """Stands for an intermediate in autograd's graph, so that its gradient can pass from stage to stage."""
    return (torch.empty_strided(sizes, [0] * len(sizes), dtype=dtype, device=device),)


class _Graft(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, history: torch.Tensor, hidden: list[torch.Tensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return hidden[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


_apply_graft = autograd_state.bare_apply(_Graft)


def graft(history: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """`data`, whose gradient from now on goes where that of `history` goes at present."""
    return _apply_graft(history, [data])  # type: ignore[no-any-return]


class _Overwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, history: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(tensor)
        ctx.is_view = autograd_state.view_base(tensor) is not tensor
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, Any]:
        # Given None for a view, autograd would drop the gradient of the rest of its base.
        return torch.zeros_like(gradient) if ctx.is_view and gradient is not None else None, gradient


def rebase(tensor: torch.Tensor, history: torch.Tensor) -> tuple[torch.Tensor]:
    """Give an input that the graph has written to the history of its new value."""
    with autograd_state.keeping_version(tensor):
        return (_Overwritten.apply(tensor, history),)  # type: ignore[no-untyped-call]


def restricted(restriction: Any, tensor: torch.Tensor) -> tuple[torch.Tensor]:
    """A view of an output, which autograd refuses to write to as it refuses eager's."""
    return (autograd_state.restrict_view(tensor.view_as(tensor), restriction),)


def before_overwriting(tensor: torch.Tensor) -> tuple[torch.Tensor | None]:
    """A stand-in for an input's present history, which `rebase` is going to replace."""
    if not tensor.requires_grad:
        return (None,)
    if autograd_state.view_base(tensor).is_leaf:
        raise RuntimeError("a leaf that requires gradients, or a view of one, is written to in place")
    return (graft(tensor, tensor.detach()),)
