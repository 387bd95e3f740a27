"""Whether an object that traced code has made is sure to be alive, as a weak reference to it needs to know."""

from __future__ import annotations

import itertools
import weakref

from framejit.tracer.frame import Frame, GeneratorValue
from framejit.tracer.origins import CodeOwner
from framejit.tracer.state import Tracer
from framejit.variables import ClassValue, DictValue, ListValue, Object, TupleValue, Value

_WEAK = (weakref.ref, *weakref.ProxyTypes)
_MOST_VISITED = 500


def is_alive(tx: Tracer, target: Value) -> bool:
    """Yes if a variable or an outside object leads to it. If none does, only CPython can tell: it may be in a cycle."""
    if isinstance(target, ClassValue):
        return True  # only the collector frees a class, at no certain time
    tx.journal = None
    roots = [*(value for frame in reversed(tx.frames) for value in _held_by_frame(frame)), *tx.changed]
    pending = [value for value in dict.fromkeys(roots) if isinstance(value, Object)]
    seen = set(pending)
    for value in itertools.islice(pending, _MOST_VISITED):
        if target in seen:
            break
        for part in _held_by(value):
            if isinstance(part, Object) and part.source is None and part not in seen:
                seen.add(part)
                pending.append(part)
    return target in seen


def _held_by_frame(frame: Frame) -> list[Value]:
    """A polyfill's variables may keep more than the original does."""
    return [] if frame.listing.owner is CodeOwner.POLYFILL else frame.values()


def _held_by(value: Object) -> list[Value]:
    if value.type in _WEAK:
        return []
    held = [*value.fields.values(), *([value.attributes] if value.attributes else [])]
    if isinstance(value, (ListValue, TupleValue)):
        held += value.items if type(value.items) is list else ()
    elif isinstance(value, DictValue):
        held += value.entries.values()
    elif isinstance(value, ClassValue):
        held += value.members.values()
    elif isinstance(value, GeneratorValue) and value.frame is not None:
        held += _held_by_frame(value.frame)
    return held + (value.appended if isinstance(value, ListValue) and value.items is None else [])
