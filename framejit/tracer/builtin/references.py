"""Weak references, and locks."""

from __future__ import annotations

import threading
import weakref
from typing import Any

from framejit.support.type_facts import is_python_class
from framejit.tracer import breaks, constants
from framejit.tracer.frame import Frame
from framejit.tracer.handlers import handles, handles_each, methods
from framejit.tracer.origins import is_users
from framejit.tracer.protocols import attributes, calls
from framejit.tracer.state import Tracer
from framejit.variables import NONE, Object, Value

_LOCKS = (type(threading.Lock()), type(threading.RLock()))


@handles_each(weakref.ref, weakref.proxy)
def _new_reference(kind: Any, tx: Tracer, target: Value, callback: Value = NONE, /) -> Value | None:
    if not isinstance(target, Object) or callback is not NONE:
        return None
    if target.source is not None:
        return constants.attempt(tx, tx.query, kind, target)  # type: ignore[no-any-return]
    if kind is not weakref.ref or not (is_python_class(target.type) and target.type.__weakrefoffset__):
        return None
    tx.journal = None
    if target not in tx.weak_references:
        tx.weak_references[target] = tx.new_object(kind, referent=target)
    return tx.weak_references[target]


@handles(weakref.ref.__call__)
def _follow(tx: Tracer, reference: Value, /) -> Value | None:
    """Only CPython can tell whether a new object is still alive, unless a variable holds it."""
    assert isinstance(reference, Object)
    if reference.source is not None:
        return tx.query(weakref.ref.__call__, reference, template="{}()")
    tx.journal, target = None, reference.fields["referent"]
    return target if any(value is target for frame in tx.frames for value in frame.values()) else None


@handles(weakref.CallableProxyType.__call__)
def _call_proxy(tx: Tracer, proxy: Value, /, *args: Value, **kwargs: Value) -> Value | Frame:
    return calls.begin_call(tx, attributes.referent(tx, proxy), args, kwargs)


@handles(*(m for name in ("acquire", "release", "locked", "__enter__", "__exit__") for m in methods(name, *_LOCKS)))
def _use_lock(tx: Tracer, /, *args: Value, **kwargs: Value) -> None:
    """What a lock protects has to be read and written while it is held, and no longer. So it bounds a segment."""
    if is_users(tx.frame.location.filename):
        raise breaks.Cut(tx.step, runs_instruction=True)
