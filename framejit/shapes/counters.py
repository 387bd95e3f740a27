"""The counters of loops that are not unrolled, and the comparisons that have one answer on all their trips."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import sympy


class LoopCounters:
    """A counter is an unknown int in `range(trips)`.

    What is linear in it is least on the first trip or on the last, so a comparison follows from two that do not mention
    it. With `t` in `range(n)`, `t + 1 <= size` needs only `n <= size`, which a guard can check before the loop.
    """

    def __init__(self, number_of: Callable[[Any], Any]) -> None:
        """`number_of` makes a `Number` of a condition without counters."""
        self.trips: dict[sympy.Symbol, Any] = {}  # None for no limit. Outer loops come first.
        self._number_of = number_of

    def decide(self, comparison: Any) -> bool | None:
        if not comparison.is_Relational or self.trips.keys().isdisjoint(comparison.free_symbols):
            return None
        if not all(side.is_integer for side in comparison.args):
            return None
        excess = sympy.expand(comparison.lhs - comparison.rhs)
        # The ways in which each answer can hold on every trip, as numbers that are then never negative.
        above, below, at_least, at_most = [excess - 1], [-excess - 1], [excess], [-excess]
        if_true, if_false = {
            ">": (above, at_most),
            ">=": (at_least, below),
            "<": (below, at_least),
            "<=": (at_most, above),
            "==": ([], above + below),
            "!=": (above + below, []),
        }[comparison.rel_op]
        for outcome, margins in ((True, if_true), (False, if_false)):
            for margin in margins:
                conditions = list(self._at_ends(margin))
                if all(self._number_of(condition).hint is True for condition in conditions):
                    for condition in conditions:
                        self._number_of(condition).evaluate()
                    return outcome
        return None

    def _at_ends(self, margin: Any) -> Iterator[Any]:
        """Conditions without counters, under which the margin is never negative."""
        counter = next((symbol for symbol in reversed(self.trips) if symbol in margin.free_symbols), None)
        if counter is None:
            yield sympy.Ge(margin, 0)
            return
        first, slope, trips = margin.subs(counter, 0), margin.coeff(counter), self.trips[counter]
        if sympy.expand(first + slope * counter - margin) != 0 or counter in slope.free_symbols:
            yield sympy.false
            return
        if not (slope.is_Integer and slope < 0):
            yield from self._at_ends(first)
        if not (slope.is_Integer and slope > 0):
            yield from self._at_ends(slope if trips is None else sympy.expand(first + slope * (trips - 1)))
