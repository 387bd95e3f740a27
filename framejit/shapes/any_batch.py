"""torch's rules for mapping these functions fix the batch size. Where that is symbolic, they are written as others.

Each returns NotImplemented for a call that it does not cover, or that eager would refuse.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from framejit.torch_internals import functions, transforms

_NONE, _MEAN = 0, 1  # a loss's reduction


def call_for_any_batch(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    stand_in = _STAND_INS.get(function)
    if stand_in is None or kwargs or not (sizes := transforms.batch_sizes()):
        return NotImplemented
    # torch's rule for the losses also imports sympy, which takes longer than the rest of a small compile.
    if stand_in not in (_cross_entropy, _nll_loss) and all(type(size) is int for size in sizes):
        return NotImplemented
    if args[0].dtype not in (torch.float32, torch.float64) or torch.is_autocast_enabled(args[0].device.type):
        return NotImplemented
    return stand_in(*args)


def _unwrapped(index: Tensor, size: int) -> Tensor:
    """Indexing would count a negative index from the end. Past the end it fails, as these functions must."""
    return torch.where(index < 0, size, index)


def _gather(x: Tensor, dim: int, index: Tensor) -> Any:
    if index.dtype is not torch.int64 or x.dim() != index.dim() or not -x.dim() <= dim < x.dim() or 0 in index.shape:
        return NotImplemented
    indices = [
        torch.arange(size, device=x.device).view(-1, *[1] * (x.dim() - 1 - at)) for at, size in enumerate(index.shape)
    ]
    indices[dim] = _unwrapped(index, x.shape[dim])
    return torch.ops.aten.index(x, indices)


def _embedding(weight: Tensor, index: Tensor, padding: int = -1, scaled: bool = False, sparse: bool = False) -> Any:
    if weight.dim() != 2 or index.dtype not in (torch.int32, torch.int64) or scaled or sparse:
        return NotImplemented
    rows = torch.ops.aten.index(weight, [_unwrapped(index, weight.shape[0])])
    if padding >= 0 and transforms.is_forward_mode_open():  # only a backward leaves that row out
        return NotImplemented
    return rows if padding < 0 else torch.where(index.unsqueeze(-1) == padding, rows.detach(), rows)


def _nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    dim = min(1, x.dim() - 1)
    if weight is not None or dim < 0 or target.shape != (*x.shape[:dim], *x.shape[dim + 1 :]):
        return NotImplemented
    counts = target != ignored
    if (picked := _gather(x, dim, torch.where(counts, target, 0).unsqueeze(dim))) is NotImplemented:
        return NotImplemented
    losses = torch.where(counts, -picked.squeeze(dim), 0)
    return losses if reduction == _NONE else losses.sum() / counts.sum() if reduction == _MEAN else losses.sum()


def _cross_entropy(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, smoothing: float) -> Any:
    if smoothing or target.dtype is not torch.int64 or not x.dim():
        return NotImplemented
    return _nll_loss(x.log_softmax(min(1, x.dim() - 1)), target, weight, reduction, ignored)


def _layer_norm(x: Tensor, shape: Any, weight: Any = None, bias: Any = None, epsilon: float = 1e-5, *_: Any) -> Any:
    if not isinstance(shape, Sequence) or not shape or x.shape[-len(shape) :] != tuple(shape):
        return NotImplemented
    if any(part is not None and (part.shape, part.dtype) != (tuple(shape), x.dtype) for part in (weight, bias)):
        return NotImplemented
    if transforms.is_forward_mode_open():  # eager's tangent treats the statistics as constants if it is differentiated
        return NotImplemented
    dims = list(range(-len(shape), 0))
    centred = x.contiguous() - x.mean(dims, keepdim=True)
    result = centred * (centred.square().mean(dims, keepdim=True) + epsilon).rsqrt()
    result = result if weight is None else result * weight
    return result if bias is None else result + bias


_STAND_INS: dict[Any, Callable[..., Any]] = {
    torch.gather: _gather,
    Tensor.gather: _gather,
    torch.embedding: _embedding,
    torch.layer_norm: _layer_norm,
    functions.CROSS_ENTROPY: _cross_entropy,
    functions.NLL_LOSS: _nll_loss,
}
