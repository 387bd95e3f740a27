"""The one test for a dense layout, for ints and for each kind of symbolic size."""

import operator
from collections.abc import Callable, Sequence
from typing import Any


def has_no_gaps(
    sizes: Sequence[Any], strides: Sequence[Any], order: Sequence[int], same: Callable[[Any, Any], bool] = operator.eq
) -> bool:
    """Whether the elements cover a stretch of memory exactly once, with the dims in `order` from the outermost."""
    span: Any = 1
    for dim in reversed(order):
        if not same(sizes[dim], 1):
            if not same(strides[dim], span):
                return False
            span = span * sizes[dim]
    return True
