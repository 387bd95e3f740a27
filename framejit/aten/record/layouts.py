"""Questions about examples' sizes and strides. Asking them adds no guard."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from framejit.shapes import ShapeContext
from framejit.shapes.examples import without_floors
from framejit.support.strides import has_no_gaps
from framejit.torch_internals.tensor_layout import is_plain_tensor

_TYPICAL_UNKNOWN = 64

Form = tuple[int, ...]  # the order of a dense tensor's dimensions in memory, or () if it is contiguous


def estimate(size: int | torch.SymInt) -> int:
    """A size's value on this call, or a guess if it depends on data."""
    if isinstance(size, int):
        return size
    node = size.node
    if node.is_nested_int():
        return _TYPICAL_UNKNOWN
    if node.hint is not None:
        return int(node.hint)
    typical = node.expr * 0 + _TYPICAL_UNKNOWN  # as a sympy number, which the `Max` of older torch needs
    return int(node.expr.xreplace(dict.fromkeys(node.expr.free_symbols, typical)))


def estimate_bytes(sizes: Sequence[Any], dtype: torch.dtype) -> int:
    return math.prod(map(estimate, sizes)) * dtype.itemsize


def _key(size: int | torch.SymInt) -> Hashable:
    if isinstance(size, int):
        return size
    expr = size.node.expr
    return int(expr) if expr.is_Integer else expr


def same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two lists of sizes are equal on every call."""
    return len(first) == len(second) and all(_key(a) == _key(b) for a, b in zip(first, second, strict=True))


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether it is a view that conjugates or negates."""
    return tensor.is_conj() or tensor.is_neg()


def same_layout(first: torch.Tensor, second: torch.Tensor) -> bool:
    return (
        first.dtype is second.dtype
        and (first.is_conj(), first.is_neg()) == (second.is_conj(), second.is_neg())
        and same(first.shape, second.shape)
        and same((*first.stride(), first.storage_offset()), (*second.stride(), second.storage_offset()))
    )


def dimension_order(tensor: torch.Tensor) -> list[int]:
    """Outermost in memory first. An expanded dimension has no place of its own, so it keeps its position."""
    strides = [estimate(stride) for stride in tensor.stride()]
    placed = [dim for dim, stride in enumerate(strides) if stride and _key(tensor.shape[dim]) != 1]
    ordered = iter(sorted(placed, key=lambda dim: -strides[dim]))
    return [next(ordered) if dim in placed else dim for dim in range(len(strides))]


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill one stretch of memory, each in a place of its own."""
    is_empty = any(_key(size) == 0 for size in tensor.shape)
    return is_empty or has_no_gaps(tensor.shape, tensor.stride(), dimension_order(tensor), _is_same_unless_empty)


def _is_same_unless_empty(stride: Any, span: Any) -> bool:
    """A size that depends on data may be zero, so strides have `max(1, size)` in its place."""
    if (is_same := same([stride], [span])) or isinstance(stride, int) or isinstance(span, int):
        return is_same
    return bool(without_floors(stride.node.expr) == span.node.expr)


def dense_like(shapes: ShapeContext, tensor: torch.Tensor) -> torch.Tensor:
    """A new example with the same sizes, and the same strides if those are dense."""
    if is_dense(tensor):
        return shapes.fresh_like(tensor)
    return dense(shapes, tensor, dimension_order(tensor))


def dense(shapes: ShapeContext, tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    strides: list[Any] = [1] * tensor.dim()
    span: Any = 1
    for dim in reversed(order):
        strides[dim], span = span, span * torch.sym_max(tensor.shape[dim], 1)
    return shapes.empty_strided(tensor.shape, strides, tensor.dtype, tensor.device)


def form_of(tensor: torch.Tensor) -> Form:
    order = dimension_order(tensor)
    return () if order == sorted(order) else tuple(order)


def has_form(real: torch.Tensor, form: Form) -> bool:
    return (real.permute(form) if form else real).is_contiguous()


def form_if_dense(real: torch.Tensor, otherwise: Form) -> Form:
    return otherwise if has_form(real, otherwise) or not is_dense(real) else form_of(real)


def in_order(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """A real tensor, or a copy of it, that is dense with its dimensions in this order."""
    if order == sorted(order):
        return tensor.contiguous()
    if tensor.permute(order).is_contiguous():
        return tensor
    return tensor.permute(order).contiguous().permute(sorted(range(len(order)), key=order.__getitem__))


def conformed(
    tensor: torch.Tensor, sizes: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """A real tensor, or a copy of it, that is laid out like this."""
    if tensor.shape != sizes:
        raise RuntimeError(
            f"a tensor of shape {list(sizes)} was saved for the backward, and now has {list(tensor.shape)}"
        )
    is_plain = is_plain_tensor(tensor, subclasses=False)
    if is_plain and (tensor.stride(), tensor.dtype, tensor.device) == (strides, dtype, device):
        return tensor
    copy = torch.empty_strided(sizes, strides, dtype=dtype, device=device)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy[distinct] = tensor.detach()[distinct]
    return copy


def may_overlap_itself(tensor: torch.Tensor) -> bool:
    """This may add guards."""
    if is_dense(tensor):
        return False
    reach = 0
    for dim in reversed(dimension_order(tensor)):
        if tensor.shape[dim] > 1 and tensor.stride(dim) <= reach:
            return True
        reach += (tensor.shape[dim] - 1) * tensor.stride(dim)
    return False


def are_disjoint(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two views of one storage provably share no element. This may add guards."""
    if first.dtype.itemsize != second.dtype.itemsize:
        return False
    if first.numel() == 0 or second.numel() == 0:
        return True
    # Columns of a matrix interleave, but lie apart once addresses are taken modulo the row's stride.
    for period in (None, *(stride for stride in first.stride() + second.stride() if stride > 1)):
        (start, end), (other_start, other_end) = _address_range(first, period), _address_range(second, period)
        if (period is None or (end < period and other_end < period)) and (end < other_start or other_end < start):
            return True
    return False


def _address_range(tensor: torch.Tensor, period: Any) -> tuple[Any, Any]:
    steps = tensor.storage_offset(), *tensor.stride()
    start, *strides = (step if period is None else step % period for step in steps)
    return start, start + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
