"""Int keys of a dict that keep changing, as the ids in `deepcopy`'s memo and the numbers of hooks do."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Hashable, Iterable

from framejit.guards.sources import Computed
from framejit.tracer import scalars
from framejit.tracer.state import Tracer
from framejit.variables import Constant, ObjectKey, OpenKey, Scalar, Value

MOST = 16  # keys that one is told apart from, each by a guard


def _is_id(key: object) -> bool:
    return type(key) is OpenKey and isinstance(key.scalar.source, Computed) and key.scalar.source.function is id


def _may_be_a_number(key: object) -> bool:
    return key.equals is not None if isinstance(key, ObjectKey) else isinstance(key, numbers.Number)


def of(scalar: Scalar) -> OpenKey:
    key = OpenKey(scalar.hint)
    key.scalar, scalar.is_key = scalar, True
    return key


def if_changing(tx: Tracer, value: Value) -> OpenKey | None:
    if not (isinstance(value, Scalar) and value.type is int and value.source is not None and not value.settled):
        return None
    if isinstance(value.source, Computed) and value.source.function is id:
        known = tx.identified.setdefault(value.hint, source := value.source.arguments[0])
        if known != source:
            tx.guard_same(source, known, True)
        return of(value)
    return of(value) if value.is_key or tx.history.variety(value.source, "key", value.hint) > 1 else None


def tell_apart(tx: Tracer, key: Hashable, keys: Iterable[Hashable]) -> None:
    """Guard which of `keys` it equals, where that may change. The guards on objects already cover two ids."""
    if not _may_be_a_number(key):
        return
    is_open, is_id = type(key) is OpenKey, _is_id(key)
    others = [k for k in keys if type(k) is OpenKey or (is_open and _may_be_a_number(k))]
    others = [other for other in others if not (is_id and _is_id(other))]
    if len(others) > MOST or not all(type(part) in (OpenKey, int) for part in (key, *others)):
        for part in (key, *others) if others else ():
            if type(part) is OpenKey:
                tx.settle(part.scalar)
        return
    for other in others:
        pair = [part.scalar if type(part) is OpenKey else Constant(part) for part in (key, other)]
        if pair[0] is not pair[1]:
            scalars.truth(tx, scalars.compute(tx, operator.eq, *pair))
