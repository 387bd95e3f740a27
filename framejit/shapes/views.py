"""The sizes and strides of a `view` with symbolic sizes.

FakeTensor gives `n // (n // 8)` where 8 was asked for, and guards only on the number of all the elements. Its
expressions grow with each view, until sympy takes minutes over one. This keeps the sizes as they were given, and guards
on `n == 8 * (n // 8)`, which the kernel compiler can use.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch


def view_geometry(tensor: torch.Tensor, wanted: Sequence[Any], hints: Sequence[int]) -> tuple[list[Any], ...] | None:
    """`hints` are the sizes that eager gives in this call, none of them 0. None leaves the call to FakeTensor."""
    if any(type(size) is not int and hint(size) < 1 for size in wanted):
        return None
    old = [(size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size != 1]
    sizes = [1 if size == 1 else size for size in wanted]
    strides, conditions = [tensor.stride(-1)] * len(sizes), []
    for olds, news in _groups([size for size, _ in old], sizes, hints):
        inferred = [dim for dim in news if hint(sizes[dim]) == -1]
        left, right = _cancelled([old[dim][0] for dim in olds], [sizes[dim] for dim in news if dim not in inferred])
        for dim in inferred:
            sizes[dim] = left // right
            right *= sizes[dim]
        span = old[olds[0]][1]
        for dim in news:
            strides[dim], span = span, span * sizes[dim]
        conditions += [left == right, *(old[dim][1] == math.prod(old[dim + 1]) for dim in olds[1:])]
    if [*map(hint, sizes)] != [*hints] or not all(map(hint, conditions)):
        return None
    for dim in reversed(range(len(sizes) - 1)):
        strides[dim] = strides[dim + 1] * sizes[dim + 1] if hints[dim] == 1 else strides[dim]
    conditions += [size > 1 for size, value in zip(sizes, hints, strict=True) if type(size) is not int and value > 1]
    conditions += [size == 1 for size, value in zip(sizes, hints, strict=True) if value == 1]
    if not all(conditions):
        return None
    for condition in conditions:
        if type(condition) is not bool:
            condition.node.keep_as_guard()
    return sizes, strides


def _groups(old: Sequence[Any], new: Sequence[Any], hints: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Runs of old dims and of new ones that hold as many elements, from the innermost.

    They are as short as can be, but where the two have different symbols, and so may be equal only by chance.
    """
    olds, news = list(range(len(old))), [dim for dim, size in enumerate(new) if hint(size) != 1]
    left: list[int] = []
    right: list[int] = []
    while olds or news:
        excess = math.prod(hint(old[dim]) for dim in left) - math.prod(hints[dim] for dim in right)
        takes_new = excess >= 0 and bool(news)
        (right if takes_new else left).append((news if takes_new else olds).pop())
        if math.prod(hint(old[dim]) for dim in left) != math.prod(hints[dim] for dim in right) or not left:
            continue
        is_open = any(hint(new[dim]) == -1 for dim in right)
        is_alike = is_open or _symbols(old[dim] for dim in left) == _symbols(new[dim] for dim in right)
        if not (olds or news) or (is_alike and olds and news):
            yield left, right
            left, right = [], []


def _cancelled(left: Sequence[Any], right: Sequence[Any]) -> tuple[Any, Any]:
    """The two products, less their common factors, which sympy is slow to find."""
    first, second = ([part for size in side for part in _factors(size)] for side in (left, right))
    for factor in [*second]:
        if (at := next((at for at, other in enumerate(first) if _key(other) == _key(factor)), None)) is not None:
            del first[at], second[next(at for at, other in enumerate(second) if other is factor)]
    common = math.gcd(*(math.prod(part for part in side if type(part) is int) for side in (first, second)))
    return tuple(_product(side, common) for side in (first, second))


def _product(factors: Sequence[Any], divisor: int) -> Any:
    number = math.prod(part for part in factors if type(part) is int) // divisor
    return math.prod((part for part in factors if type(part) is not int), start=number)


def _factors(size: Any) -> list[Any]:
    return [size] if type(size) is int else size.node.factors()


def _key(size: Any) -> Any:
    return size if type(size) is int else size.node.expr


def _symbols(sizes: Iterator[Any]) -> set[Any]:
    return {symbol for size in sizes if type(size) is not int for symbol in size.node.expr.free_symbols}


def hint(size: Any) -> Any:
    return size if isinstance(size, int) else size.node.hint
