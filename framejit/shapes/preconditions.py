"""What eager's operators require of their sizes, where FakeTensor lets symbolic ones pass.

Each condition becomes a guard or, if it depends on data, a check at run time.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch._ops import OpOverload

if TYPE_CHECKING:
    from framejit.shapes.context import ShapeContext

aten = torch.ops.aten


def _select(shapes: ShapeContext, tensor: torch.Tensor, dim: int, index: Any) -> None:
    torch._check(index >= -tensor.shape[dim])
    torch._check(index < tensor.shape[dim])


def _squeeze(shapes: ShapeContext, tensor: torch.Tensor, dim: int | Sequence[int] | None = None) -> None:
    """A size that depends on data keeps its dim, which is right unless it is 1."""
    dims = range(tensor.dim()) if dim is None or not tensor.dim() else [dim] if isinstance(dim, int) else dim
    for size in (tensor.shape[at] for at in dims):
        if not isinstance(size, int) and size.node.hint is None:
            torch._check(size != 1)


def _scatter(view: OpOverload, shapes: ShapeContext, base: torch.Tensor, src: Any, *args: Any, **kwargs: Any) -> None:
    for given, wanted in zip(src.shape, shapes.run_operator(view, (base, *args), kwargs).shape, strict=True):
        torch._check(given == wanted)


_CONDITIONS: dict[OpOverload, Callable[..., None]] = {
    aten.select.int: _select,
    **{getattr(op, name): _squeeze for op in (aten.squeeze, aten.squeeze_) for name in ("default", "dim", "dims")},
    aten.slice_scatter.default: partial(_scatter, aten.slice.Tensor),
    aten.select_scatter.default: partial(_scatter, aten.select.int),
    aten.diagonal_scatter.default: partial(_scatter, aten.diagonal.default),
}


def require_preconditions(shapes: ShapeContext, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    if (condition := _CONDITIONS.get(op)) is not None:
        condition(shapes, *args, **kwargs)
