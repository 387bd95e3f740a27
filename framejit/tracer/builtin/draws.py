"""Numbers from Python's `random`. The guards draw them from a copy of the generator, and the real one follows later.

So each is a number that stays open. Where Python's path depends on them in ever new ways, they become graph breaks.
"""

from __future__ import annotations

import ctypes
import random
from collections.abc import Callable, Iterable
from typing import Any

from framejit.guards.kinds import Equals, Guard, Is, TypeIs
from framejit.guards.sources import Computed, Item, Pinned, Source
from framejit.tracer import breaks, races, scalars
from framejit.tracer.handlers import handles, handles_each
from framejit.tracer.protocols import attributes
from framejit.tracer.state import Tracer
from framejit.variables import Object, ScalarValue, Value

Twister: Any = random.Random.__base__
MOST_DRAWS = 128  # in one segment

_rejecting = vars(random.Random)["_randbelow_with_getrandbits"]
_HEADER = object.__basicsize__
_STATE_BYTES = Twister.__basicsize__ - _HEADER


def _copy(generator: Any) -> list[Any]:
    """Its state is an array of ints, which `getstate` and `setstate` take twenty times as long to copy."""
    copy = Twister.__new__(Twister)
    ctypes.memmove(id(copy) + _HEADER, id(generator) + _HEADER, _STATE_BYTES)
    return [copy]


def _draw(earlier: list[Any], method: Callable[..., Any], *args: int) -> list[Any]:
    """The copy and the number. The copy is passed on, so that no two draws can start from one state."""
    copy, earlier[0] = earlier[0], None
    return [copy, method(copy, *args)]


def _below(generator: Any, limit: int) -> int:
    if limit < 1:  # the original would never return
        raise ValueError(limit)
    return _rejecting(generator, limit)  # type: ignore[no-any-return]


@handles_each(Twister.random, Twister.getrandbits, Twister.seed)
def _take(method: Any, tx: Tracer, generator: Value, /, *args: Value) -> Value | None:
    history = tx.history
    if not isinstance(generator, Object) or generator.source is None or history.leaves_draws:
        return None
    if not all(arg.type is int and scalars.is_scalar(arg) and scalars.hint_of(arg) is not None for arg in args):
        return None
    if (method is Twister.seed and not args) or races.has_other_threads(tx):
        return None
    if tx.graph.exits.runs_python:  # which may draw too
        raise breaks.Cut(tx.step, runs_instruction=False)
    if len(tx.effects) >= MOST_DRAWS and not tx.policy.fullgraph:
        history.leaves_draws = True
        raise breaks.Retrace
    tx.guard(Is(Computed(getattr, Pinned(history, ""), "leaves_draws", template="the draws keep changing"), False))
    source, state = tx.draws.get(generator) or (Computed(_copy, generator.source), _copy(generator.real))
    try:
        state = _draw(state, method, *map(scalars.hint_of, args))
    except (OverflowError, TypeError, ValueError):
        raise breaks.SIDE_EFFECT(f"Random.{method.__name__}") from None
    sources = (scalars.source_of(tx, arg) if isinstance(arg, ScalarValue) else scalars.hint_of(arg) for arg in args)
    source = tx.intern(Computed(_draw, source, method, *sources))
    source.label = "a random number"
    tx.draws[generator], tx.compared[generator] = (source, state), None
    tx.writes += 1
    tx.effects.append((method, (generator, *args)))
    number = tx.read(Item(source, 1, source.label), state[1])
    if isinstance(number, ScalarValue):
        number.varies = tx.policy.symbolic_sizes and tx.policy.dynamic is not False
    return number


@handles(_rejecting)
def _draw_below(tx: Tracer, generator: Value, limit: Value, /) -> Value | None:
    """How many numbers it rejects differs from call to call, so it counts as one draw."""
    bits = attributes.get_attribute(tx, generator, "getrandbits")
    parts = bits.fields if isinstance(bits, Object) else {}
    is_own = getattr(parts.get("__func__"), "value", None) is Twister.getrandbits and parts["__self__"] is generator
    return _take(_below, tx, generator, limit) if is_own else None


def are_unsteady(tx: Tracer, guards: Iterable[Guard]) -> bool:
    """Whether to trace again with breaks at the draws, because earlier versions have decided in other ways.

    A toss of one coin gets both its versions. A number that has been fixed gets no second one.
    """
    known: dict[Source, bool] = {}

    def is_random(source: Any) -> bool:
        if isinstance(source, Source) and source not in known:
            known[source] = getattr(source, "function", None) is _draw or any(map(is_random, source.key))
        return isinstance(source, Source) and known[source]

    decisions = [guard for guard in guards if isinstance(guard, (Is, Equals, TypeIs)) and is_random(guard.source)]
    if not decisions or tx.policy.fullgraph:
        return False
    tx.history.signs_of_sharing.append(lambda: True)  # a later call may miss, through no change of the caller's
    outcomes = [guard.expected if isinstance(guard, Equals) else id(guard.expected) for guard in decisions]
    patience = 1 if Equals in map(type, decisions) else 2
    tx.history.leaves_draws = tx.history.variety(None, "draws", outcomes) > patience
    return tx.history.leaves_draws
