"""Weak references, and locks."""

from __future__ import annotations

import functools
import operator
import weakref
from typing import Any

from framejit.support.type_facts import LOCKS, name_in_errors
from framejit.tracer import breaks, constants, lifetimes
from framejit.tracer.frame import Frame
from framejit.tracer.handlers import handles, handles_each, methods
from framejit.tracer.origins import is_users
from framejit.tracer.protocols import attributes, calls, operators
from framejit.tracer.state import Tracer
from framejit.variables import ABSENT, NONE, ClassValue, Object, Value


@handles_each(weakref.ref, weakref.proxy)
def _make(maker: Any, tx: Tracer, target: Value, callback: Value = NONE, /) -> Value | None:
    if not target.type.__weakrefoffset__:
        raise constants.raised(tx, TypeError, f"cannot create weak reference to '{name_in_errors(target.type)}' object")
    if not isinstance(target, Object):
        return None
    if target.source is not None and callback is NONE:
        return constants.attempt(tx, tx.query, maker, target)  # type: ignore[no-any-return]
    # A callback would have to run in the middle of a segment, but for a class, which only the collector frees.
    if callback is not NONE and not (isinstance(target, ClassValue) and callback.source is None):
        return None
    is_callable = attributes.lookup(tx, target.type, "__call__") is not ABSENT
    kind = maker if maker is weakref.ref else weakref.CallableProxyType if is_callable else weakref.ProxyType
    tx.journal, known = None, tx.weak_references.setdefault(target, [])
    for reference in known if callback is NONE else ():
        if reference.type is kind and reference.fields["__callback__"] is NONE:
            return reference
    known.append(tx.new_object(kind, referent=target, __callback__=callback))
    return known[-1]


@handles(weakref.ref.__call__)
def _follow(tx: Tracer, reference: Object, /) -> Value | None:
    if reference.source is not None:
        return tx.query(weakref.ref.__call__, reference, template="{}()")
    return target if lifetimes.is_alive(tx, target := reference.fields["referent"]) else None


@handles(weakref.CallableProxyType.__call__)
def _call_proxy(tx: Tracer, proxy: Value, /, *args: Value, **kwargs: Value) -> Value | Frame:
    return calls.begin_call(tx, attributes.referent(tx, proxy), args, kwargs)


def _pass_on(function: Any, operands: int, tx: Tracer, /, *args: Value, is_reflected: bool = False) -> Value:
    """A proxy repeats the whole operation, with the objects behind its first few operands."""
    behind = [attributes.referent(tx, a) if a.type in weakref.ProxyTypes else a for a in args[:operands]]
    return calls.call(tx, tx.pin(function), [*(behind[::-1] if is_reflected else behind), *args[operands:]])


_PASSED_ON: dict[str, Any] = {
    **{f.__name__: f for f in (setattr, delattr, len, iter, str, bool, int, float)},
    **{name: getattr(operator, name) for name in ("setitem", "delitem", "contains", "index", *operators.UNARY)},
}
for _name, _function in _PASSED_ON.items():
    handles(*methods(f"__{_name}__", *weakref.ProxyTypes))(functools.partial(_pass_on, _function, 1))
for _name in ("getitem", *operators.MIRRORED, *operators.BINARY, *(f"i{name}" for name in operators.BINARY)):
    _handler = functools.partial(_pass_on, getattr(operator, f"__{_name}__"), 1 if _name == "getitem" else 2)
    handles(*methods(f"__{_name}__", *weakref.ProxyTypes))(_handler)
    handles(*methods(f"__r{_name}__", *weakref.ProxyTypes))(functools.partial(_handler, is_reflected=True))


@handles(*(m for name in ("acquire", "release", "locked", "__enter__", "__exit__") for m in methods(name, *LOCKS)))
def _use_lock(tx: Tracer, /, *args: Value, **kwargs: Value) -> None:
    """What a lock protects has to be read and written while it is held, and no longer. So it bounds a segment."""
    if args[0].source is not None and is_users(tx.frame.location.filename):
        raise breaks.Cut(tx.step, runs_instruction=True)
