"""Sizes and strides, and the arithmetic between positions and addresses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from framejit.compiler.index import Index, Var, at_most, hint, memoised, product, stride, var
from framejit.support.strides import has_no_gaps

Sizes = tuple[Index, ...]


class Layout(NamedTuple):
    sizes: Sizes
    strides: Sizes
    dtype: torch.dtype

    @staticmethod
    def dense(sizes: Sequence[Index], dtype: torch.dtype, order: Sequence[int] | None = None) -> Layout:
        """Without gaps, with the dims in `order` from the outermost. Contiguous by default."""
        return Layout(tuple(sizes), dense_strides(tuple(sizes), None if order is None else tuple(order)), dtype)


@memoised
def dense_strides(sizes: Sizes, order: tuple[int, ...] | None = None) -> Sizes:
    strides: list[Index] = [1] * len(sizes)
    step: Index = 1
    for dim in reversed(range(len(sizes)) if order is None else order):
        strides[dim] = step
        step = step * sizes[dim]
    return tuple(strides)


@memoised
def dim_order(strides: Sizes) -> tuple[int, ...]:
    """The dims from the outermost in memory to the innermost."""
    return tuple(sorted(range(len(strides)), key=lambda dim: -hint(strides[dim])))


def same_strides(sizes: Sizes, left: Sizes, right: Sizes) -> bool:
    """Whether both put every element at the same address."""
    return left == right or all(size == 1 or a == b for size, a, b in zip(sizes, left, right, strict=True))


def is_dense(sizes: Sizes, strides: Sizes, order: tuple[int, ...] | None = None) -> bool:
    return has_no_gaps(sizes, strides, dim_order(strides) if order is None else order)


@memoised
def is_nested(sizes: Sizes, strides: Sizes) -> bool:
    """Whether each dim steps over all the dims inside it, so that an address tells its position."""
    if 0 in sizes or is_dense(sizes, strides):
        return True
    reach: Index = 1
    for dim in reversed(dim_order(strides)):
        if sizes[dim] != 1 and not at_most(reach, strides[dim]):
            return False
        reach = reach + (sizes[dim] - 1) * strides[dim]
    return True


def extent(sizes: Sizes, strides: Sizes) -> Index:
    """How many elements of memory it spans."""
    if 0 in sizes or is_dense(sizes, strides):
        return product(sizes)
    return 1 + sum((size - 1) * step for size, step in zip(sizes, strides, strict=True))


@memoised
def positions(sizes: Sizes) -> tuple[Index, ...]:
    """A variable for each dim. They are named from the right, so tensors that broadcast together share them."""
    return tuple(0 if size == 1 else var(f"d{len(sizes) - 1 - dim}", size) for dim, size in enumerate(sizes))


@memoised
def unravel(address: Index, sizes: Sizes, strides: Sizes) -> tuple[Index, ...]:
    """The position of the element at an address, in a nested layout."""
    position: list[Index] = [0] * len(sizes)
    for dim in dim_order(strides):
        if sizes[dim] != 1:
            position[dim], address = address // strides[dim], address % strides[dim]
    return tuple(position)


def affine_strides(address: Index, position: Sequence[Index], defaults: Sizes) -> Sizes | None:
    """The strides of a view whose element at `position` has this address. Dims of size 1 take their default."""
    strides = []
    for at, default in zip(position, defaults, strict=True):
        step = stride(address, at) if isinstance(at, Var) else default
        if step is None or not at_most(0, step):
            return None
        strides.append(step)
    return tuple(strides)
