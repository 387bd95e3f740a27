"""The functions that spelled expressions call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any


def same_float(first: float, second: float) -> bool:
    """Unlike `==`, this tells 0.0 from -0.0, and NaN is itself."""
    return repr(first) == repr(second)


def divide(dividend: float, divisor: float) -> float:
    """As in the C++ of torch's operators, which is where symbolic numbers are divided."""
    return dividend / divisor if divisor else dividend * math.copysign(math.inf, divisor)


def is_dense(*sizes_then_strides: int) -> int:
    """1 if a tensor covers a stretch of memory exactly once, in any order of dimensions; else 0."""
    rank = len(sizes_then_strides) // 2
    sizes: Sequence[int] = sizes_then_strides[:rank]
    expected = 1
    for stride, size in sorted(zip(sizes_then_strides[rank:], sizes, strict=True)):
        if size != 1 and stride != expected:
            return 0
        expected *= size
    return 1


NAMESPACE: dict[str, Any] = {
    "math": math,
    **{function.__name__: function for function in (abs, divide, float, int, is_dense, max, min, round, same_float)},
}
