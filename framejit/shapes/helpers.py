"""The functions that spelled expressions call."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from framejit.support.floats import exact_repr
from framejit.support.strides import has_no_gaps


def same_float(first: float, second: float) -> bool:
    """Unlike `==`, this tells 0.0 from -0.0, and a NaN is any other of its sign."""
    return exact_repr(first) == exact_repr(second)


def divide(dividend: float, divisor: float) -> float:
    """As in the C++ of torch's operators, which is where symbolic numbers are divided."""
    return dividend / divisor if divisor else dividend * math.copysign(math.inf, divisor)


def is_dense(*sizes_then_strides: int) -> int:
    """1 if a tensor covers a stretch of memory exactly once, in any order of dimensions; else 0."""
    rank = len(sizes_then_strides) // 2
    sizes, strides = sizes_then_strides[:rank], sizes_then_strides[rank:]
    return int(has_no_gaps(sizes, strides, sorted(range(rank), key=lambda dim: (strides[dim], sizes[dim]))[::-1]))


NAMESPACE: dict[str, Any] = {
    "math": math,
    **{function.__name__: function for function in (abs, divide, float, int, is_dense, max, min, round, same_float)},
}


@functools.lru_cache(maxsize=4096)
def number_function(source: str) -> Callable[..., Any]:
    """A lambda over spelled expressions. It keeps its source, by which the disk cache stores it."""
    function = eval(source, dict(NAMESPACE))
    function.__name__, function.number_source = "number", source
    return function  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=4096)
def division_depth(expression: Any) -> int:
    """How deep divisions and remainders are nested in a sympy expression."""
    return type(expression).__name__.endswith(("Div", "Mod")) + max(map(division_depth, expression.args), default=0)
