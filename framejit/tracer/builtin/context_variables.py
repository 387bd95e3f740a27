"""`contextvars.ContextVar`. A value that is set and then reset within a segment never reaches the real variable."""

from __future__ import annotations

from contextvars import ContextVar, Token
from typing import Any

from framejit.guards.sources import MISSING
from framejit.tracer.handlers import handles
from framejit.tracer.state import Tracer
from framejit.variables import ABSENT, NONE, Constant, Object, Value


def _current(variable: ContextVar[Any]) -> Any:
    return variable.get(MISSING)


def _or_its_default(variable: ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def _pending(tx: Tracer, variable: Object) -> list[tuple[Any, tuple[Value, ...]]]:
    return [effect for effect in tx.effects if effect[0] is ContextVar.set and effect[1][0] is variable]


@handles(ContextVar.get)
def _get(tx: Tracer, variable: Object, default: Value = ABSENT, /) -> Value | None:
    if pending := _pending(tx, variable):
        return pending[-1][1][1]
    found = tx.query(_or_its_default if default is ABSENT else _current, variable, template="{}.get()")
    return found if found is not ABSENT else default if default is not ABSENT else None


@handles(ContextVar.set)
def _set(tx: Tracer, variable: Object, value: Value, /) -> Value:
    """The token cannot be rebuilt, so CPython makes this call if the token outlives the segment."""
    tx.compared[variable] = None
    tx.effects.append((ContextVar.set, (variable, value)))
    token = tx.new_object(Token, var=variable)
    token.fields["change"] = Constant(tx.effects[-1])
    return token


@handles(ContextVar.reset)
def _reset(tx: Tracer, variable: Object, token: Object, /) -> Value | None:
    pending, change = _pending(tx, variable), token.fields.pop("change", None)
    if not pending or not isinstance(change, Constant) or change.value is not pending[-1]:
        return None
    del tx.effects[max(place for place, effect in enumerate(tx.effects) if effect is pending[-1])]
    return NONE
