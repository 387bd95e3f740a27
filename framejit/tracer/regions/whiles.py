"""A long `while` loop on Python's numbers. With a test such as `t < len(xs)`, its number of trips is worked out."""

from __future__ import annotations

import operator

from framejit.tracer import scalars
from framejit.tracer.frame import Frame
from framejit.tracer.regions.flow import flow_of
from framejit.tracer.regions.ledger import Unfit
from framejit.tracer.regions.loops import Roller
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules.graph import GraphScope
from framejit.variables import TRUE, Constant, ScalarValue, Value

_TRIPS_IF_CHANGING = 8


def notice_changing_limit(tx: Tracer, frame: Frame, condition: Value, targets: tuple[int, int]) -> bool:
    """Whether this is the test of a loop that would be unrolled anew for each size. It is then marked to be rolled."""
    if not frame.loops or not isinstance(condition, ScalarValue) or condition.settled or condition.source is not None:
        return False
    flow = flow_of(frame.listing)
    head = flow.loop_around(frame.offset)
    if head is None or head not in frame.loops or frame.loops[head].trips < _TRIPS_IF_CHANGING:
        return False
    is_while = frame.listing.instructions[head].op != "FOR_ITER"
    if not is_while or flow.exits(head).isdisjoint(targets) or (frame.listing, head) in tx.policy.wanted_loops:
        return False
    tx.policy.wanted_loops.add((frame.listing, head))
    return True


class WhileRoller(Roller):
    """If the test counts to a limit, the region makes the trips on which it holds, and gives no way out of the loop."""

    def __init__(self, tx: Tracer, frame: Frame, head: int) -> None:
        super().__init__(tx, frame, (frame.listing, head), head, {head: TRUE}, None)

    def _trace_trip(self, scope: GraphScope) -> bool:
        trips = self._trips
        scope.decide = None if trips else self._count_by
        is_known = super()._trace_trip(scope)
        if self._exits and self._trips:
            raise Unfit("it counts to a limit, but may also end in another way")
        if is_known and not (self._exits or self._trips):
            raise Unfit("its test does not depend on the numbers that it changes")
        return is_known and trips is self._trips

    def _count_by(self, frame: Frame, condition: Value, if_true: int, if_false: int) -> int | None:
        """Learn the number of trips from a test that compares ints, and give the way on which the loop goes on."""
        tx, exits = self._tx, self._flow.exits(self._head)
        if condition.type is int:
            condition = scalars.compute(tx, operator.ne, condition, Constant(0))
        compare, operands = getattr(condition, "recipe", None) or (None, ())
        if frame is not self._frame or (if_true in exits) == (if_false in exits) or compare not in scalars.COMPARISONS:
            return None
        excess = scalars.compute(tx, operator.sub, *operands)
        if not self._follows_from_counter(excess):
            return None
        first, second = (self._on_trip(excess, trip) for trip in (0, 1))
        slope = scalars.compute(tx, operator.sub, second, first)
        if not isinstance(slope, Constant) or slope.type is not int or not slope.value:
            return None
        gap = scalars.compute(tx, operator.mul, first, Constant(-1 if slope.value > 0 else 1))
        goes_on_if_equal = compare(0, 0) == (if_false in exits)
        gap = scalars.compute(tx, operator.add, gap, Constant(abs(slope.value) - 1 + goes_on_if_equal))
        speed = abs(slope.value)
        trips = gap if speed == 1 else scalars.compute(tx, operator.floordiv, gap, Constant(speed))
        if self._trips or not scalars.truth(tx, scalars.compute(tx, operator.gt, trips, Constant(0))):
            return None
        self._trips = trips
        return if_true if if_false in exits else if_false

    def _follows_from_counter(self, value: Value) -> bool:
        if value is self._counter or not getattr(value, "depends_on_data", False):
            return scalars.is_scalar(value)
        recipe = value.recipe if isinstance(value, ScalarValue) else None
        return recipe is not None and all(map(self._follows_from_counter, recipe[1]))

    def _on_trip(self, value: Value, trip: int) -> Value:
        if not (isinstance(value, ScalarValue) and value.depends_on_data and value.recipe):
            return Constant(trip) if value is self._counter else value
        return scalars.compute(self._tx, value.recipe[0], *(self._on_trip(part, trip) for part in value.recipe[1]))
