"""Distances between points, and drawing from a categorical distribution."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from framejit.aten.record.decompositions.table import decomposes
from framejit.support.dtypes import FLOATS
from framejit.torch_internals.dispatch import only_kernels

aten = torch.ops.aten

_MOST_CATEGORIES = 1 << 24


@decomposes(aten._euclidean_dist.default, widen=False)
def _distances_by_product(first: Tensor, second: Tensor) -> Any:
    if first.dtype not in FLOATS or first.device.type != "cpu":
        return NotImplemented
    squares = (first * -2) @ second.mT + first.square().sum(-1, keepdim=True) + second.square().sum(-1).unsqueeze(-2)
    return squares.clamp_min(0).sqrt()


def _differences(first: Tensor, second: Tensor) -> Tensor:
    return first.unsqueeze(-2) - second.unsqueeze(-3)


@decomposes(aten._cdist_forward.default, widen=False)
def _distances(first: Tensor, second: Tensor, order: float, method: int | None) -> Any:
    if order not in (1, 2) or first.dtype not in FLOATS or 0 in (*first.shape, *second.shape):
        return NotImplemented
    return torch.linalg.vector_norm(_differences(first, second), order, -1)


@decomposes(aten._cdist_backward.default, widen=False)
def _distances_backward(gradient: Tensor, first: Tensor, second: Tensor, order: float, distances: Tensor) -> Any:
    if order not in (1, 2) or first.dtype not in FLOATS or 0 in (*first.shape, *second.shape):
        return NotImplemented
    difference, gradient, distances = _differences(first, second), gradient.unsqueeze(-1), distances.unsqueeze(-1)
    if order == 1:
        return (difference.sign() * gradient).sum(-2)
    return torch.where(distances == 0, 0, difference * (gradient / distances)).sum(-2)


def _from_uniform(like: Tensor, generator: torch.Generator | None = None) -> Tensor:
    uniform = torch.empty_like(like, dtype=torch.float64).uniform_(generator=generator)
    return (-(-uniform).log1p()).to(like.dtype)


@functools.cache
def _eager_draws_from_uniform() -> bool:
    """Another build of torch may leave it to MKL."""
    with only_kernels():
        like, generators = torch.empty(64, dtype=torch.float32, device="cpu"), [torch.Generator() for _ in range(2)]
        return torch.allclose(_from_uniform(like, generators[0]), like.exponential_(generator=generators[1]))


def _exponential_like(like: Tensor) -> Tensor:
    """Eager spends most of its time on the logarithms, one at a time."""
    return _from_uniform(like) if _eager_draws_from_uniform() else torch.empty_like(like).exponential_()


@decomposes(aten.multinomial.default, widen=False)
def _multinomial(weights: Tensor, count: int, replacement: bool = False, *, generator: Any = None) -> Any:
    """As in eager, each category waits for an exponential time at its own rate, and the first wins."""
    is_plain = generator is None and weights.device.type == "cpu" and weights.dtype in FLOATS
    if not is_plain or count != 1 or not 0 < weights.shape[-1] <= _MOST_CATEGORIES:
        return NotImplemented
    torch._assert_async(((weights >= 0) & (weights < math.inf)).all() & (weights.sum(-1) != 0).all())
    return (weights / _exponential_like(weights)).argmax(-1, keepdim=True)
