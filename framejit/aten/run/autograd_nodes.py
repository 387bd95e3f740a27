"""Run time: small autograd nodes that give tensors the history which they have in eager."""

from __future__ import annotations

from typing import Any

import torch

from framejit.torch_internals import autograd_state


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


def stand_in(tensor: torch.Tensor) -> tuple[torch.Tensor | None]:
    """A tensor that keeps this one's present history, whatever is written to it later."""
    return (graft(tensor, tensor.detach()) if tensor.requires_grad else None,)


def require_writable(*tensors: torch.Tensor) -> tuple[()]:
    """Autograd refuses some writes, and does so before any data changes."""
    if any(map(autograd_state.refuses_write, tensors)):
        raise RuntimeError("autograd does not allow this leaf or view to be written to in place")
    return ()
