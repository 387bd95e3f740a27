"""Keeps symbolic arithmetic within the 64 bits that kernels have. Python's ints have no such limit."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

from framejit.shapes import SMALL_INT, ShapeContext
from framejit.variables import ScalarValue, Value

_LIMIT = 1 << 63
_FROM_DATA = _LIMIT // 2  # so that a small sum stays symbolic, and a product does not
_HUGE = _LIMIT >> 8  # a number this near the limit is likely to pass it on another call


def are_modest_ints(operands: Iterable[Value]) -> bool:
    return all(o.type is int and not (isinstance(o, ScalarValue) and abs(o.hint or 0) >= _HUGE) for o in operands)


class Integers:
    def __init__(self, shapes: ShapeContext) -> None:
        self._shapes = shapes
        self._bounds: dict[Any, int] = {}  # on the magnitude of each symbolic int

    def note_size(self, example: Any) -> None:
        self._bounds.setdefault(example.node, max(SMALL_INT, example.node.hint or 0))

    def note_unbounded(self, example: Any) -> None:
        self._bounds[example.node] = _LIMIT

    def fits(self, number: Any) -> bool:
        return self._bound(number) < _LIMIT

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Size arithmetic on ints and SymInts, with any guards that it needs. None if it may overflow."""
        bounds = [*map(self._bound, operands)]
        if all(isinstance(operand, int) for operand in operands):
            return function(*operands)
        if max(bounds) >= _LIMIT:
            return None
        bound = _bound_of(function, bounds)
        if bound >= _LIMIT:
            hints = [operand if isinstance(operand, int) else operand.node.hint for operand in operands]
            if None in hints or abs(function(*hints)) >= _HUGE:
                return None
        result = function(*operands)
        if not isinstance(result, int):
            if bound >= _LIMIT:
                bound = _HUGE
                self._shapes.limit(result, bound)
            self._bounds[result.node] = min(bound, self._bounds.get(result.node, bound))
        return result

    def _bound(self, number: Any) -> int:
        if isinstance(number, int):
            return abs(number)
        if (known := self._bounds.get(number.node)) is not None:
            return known
        hint = number.node.hint
        return _FROM_DATA if hint is None else SMALL_INT if abs(hint) < SMALL_INT else _LIMIT - 1


def _bound_of(function: Callable[..., Any], bounds: list[int]) -> int:
    if function is operator.mul:
        return bounds[0] * bounds[1]
    if function in (operator.add, operator.sub):
        return sum(bounds)
    return bounds[function is operator.mod]
