"""The sizes and strides of a `view` with symbolic sizes.

FakeTensor gives `n // (n // 8)` where 8 was asked for, and guards only on the number of all the elements. This keeps
the sizes as they were given, and guards on `n == 8 * (n // 8)`, which the kernel compiler can use.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch


def view_geometry(tensor: torch.Tensor, wanted: Sequence[Any], hints: Sequence[int]) -> tuple[list[Any], ...] | None:
    """`hints` are the sizes that eager gives in this call. None leaves the call to FakeTensor."""
    old = [(size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if hint(size) != 1]
    sizes, strides, conditions = list(wanted), [tensor.stride(-1)] * len(wanted), []
    symbolic = [size for size in (*tensor.shape, *wanted) if type(size) is not int]
    if any(hint(size) < 2 for size in symbolic):
        return None
    for olds, news in _groups([hint(size) for size, _ in old], hints):
        count = math.prod(old[dim][0] for dim in olds)
        for dim in news:
            if hint(sizes[dim]) == -1:
                sizes[dim] = count // math.prod(sizes[other] for other in news if other != dim)
        span = old[olds[0]][1]
        for dim in news:
            strides[dim], span = span, span * sizes[dim]
        if _symbols(count) != _symbols(product := math.prod(sizes[dim] for dim in news)):
            return None  # they may be equal only by chance
        conditions += [count == product, *(old[dim][1] == math.prod(old[dim + 1]) for dim in olds[1:])]
    if any(
        hint(size) != given or (given == 1 and type(size) is not int) for size, given in zip(sizes, hints, strict=True)
    ):
        return None
    for dim in reversed(range(len(sizes) - 1)):
        strides[dim] = strides[dim + 1] * sizes[dim + 1] if hints[dim] == 1 else strides[dim]
    conditions += [size > 1 for size in (*symbolic, *sizes) if type(size) is not int]
    return (sizes, strides) if all(conditions) else None


def _groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of old dims and of new ones that hold as many elements, from the innermost."""
    olds, news = list(range(len(old))), [dim for dim, size in enumerate(new) if size != 1]
    while olds:
        left, right = [olds.pop()], [news.pop()]
        while excess := math.prod(old[dim] for dim in left) - math.prod(new[dim] for dim in right):
            (right if excess > 0 else left).append((news if excess > 0 else olds).pop())
        yield left, right


def _symbols(size: Any) -> set[Any]:
    return set() if type(size) is int else size.node.expr.free_symbols


def hint(size: int | torch.SymInt) -> Any:
    return size if isinstance(size, int) else size.node.hint
