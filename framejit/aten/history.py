"""Run time: the autograd nodes that give a compiled forward's results their history."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from framejit.aten import layouts, private

Gradients = Sequence[torch.Tensor | None]


@dataclass(frozen=True)
class CompiledStage:
    """Called as a step of the forward, it attaches one stage's backward to tensors that are already computed."""

    backward: Callable[..., Gradients]  # from tangents, saved tensors and numbers to a gradient for each source
    # The same by running eagerly, from a snapshot and the tangents of the outputs that the user can see.
    eager_backward: Callable[[Any, Gradients], Gradients]
    orders: Sequence[list[int]]  # the layout that `backward` expects of each tangent
    devices: Sequence[torch.device]
    visible_count: int  # those outputs come first
    source_count: int
    saved_count: int
    watched_count: int  # saved tensors that come first, and are saved only to have their versions checked

    def __call__(self, snapshot: Any, *values: Any) -> tuple[torch.Tensor, ...]:
        """`values` are the tensors that gradients go to, the outputs, the tensors to save and the numbers to save."""
        sources, rest = values[: self.source_count], values[self.source_count :]
        hidden = (self, snapshot if self.visible_count else None, rest)
        return Compiled.apply(hidden, *sources)  # type: ignore[no-any-return,no-untyped-call]


class Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: tuple[CompiledStage, Any, Sequence[Any]], *sources: torch.Tensor) -> tuple[Any, ...]:
        stage, ctx.snapshot, values = hidden
        outputs, saved = values[: len(stage.orders)], values[len(stage.orders) :]
        ctx.stage, ctx.numbers = stage, saved[stage.saved_count :]
        ctx.save_for_backward(*saved[: stage.saved_count])
        ctx.set_materialize_grads(False)
        # An output may also be saved, by this stage or an earlier one, which must not come to own its history.
        return tuple([output.detach() for output in outputs])

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        stage: CompiledStage = ctx.stage
        snapshot, visible = (
            ctx.snapshot,
            [tangent for tangent in tangents[: stage.visible_count] if tangent is not None],
        )
        if not private.backward_keeps_graph():
            ctx.snapshot = None
        gradients: Gradients = [None] * stage.source_count
        if visible and (torch.is_grad_enabled() or not all(map(private.is_plain, visible))):
            gradients = stage.eager_backward(snapshot, tangents[: stage.visible_count])
            tangents = (*[None] * stage.visible_count, *tangents[stage.visible_count :])
        del snapshot
        if any(tangent is not None for tangent in tangents):
            saved = ctx.saved_tensors[stage.watched_count :]
            compiled = stage.backward(*_laid_out(ctx, tangents), *saved, *ctx.numbers)
            gradients = [
                new if old is None else old if new is None else old + new
                for old, new in zip(gradients, compiled, strict=True)
            ]
        return (None, *gradients)


def _laid_out(ctx: Any, tangents: Gradients) -> list[torch.Tensor]:
    stage: CompiledStage = ctx.stage
    laid_out = []
    for index, tangent in enumerate(tangents):
        if tangent is None:
            sizes, dtype = private.gradient_shapes(ctx)[index]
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


def graft(history: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """`data`, whose gradient from now on goes where that of `history` goes at present."""
    return _Graft.apply(history, [data])  # type: ignore[no-any-return,no-untyped-call]


class _Overwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, history: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(tensor)
        ctx.is_view = private.view_base(tensor) is not tensor
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, Any]:
        # Given None for a view, autograd would drop the gradient of the rest of its base.
        return torch.zeros_like(gradient) if ctx.is_view and gradient is not None else None, gradient


def rebase(tensor: torch.Tensor, history: torch.Tensor) -> tuple[torch.Tensor]:
    """Give an input that the graph has written to the history of its new value."""
    with private.keeping_version(tensor):
        return (_Overwritten.apply(tensor, history),)  # type: ignore[no-untyped-call]


def before_overwriting(tensor: torch.Tensor) -> tuple[torch.Tensor | None]:
    """A stand-in for an input's present history, which `rebase` is going to replace."""
    if not tensor.requires_grad:
        return (None,)
    if private.view_base(tensor).is_leaf:
        raise RuntimeError("a leaf that requires gradients, or a view of one, is written to in place")
    return (graft(tensor, tensor.detach()),)
