"""Weak references to outside objects, and locks."""

from __future__ import annotations

import threading
import weakref
from typing import Any

from framejit.tracer import breaks, constants
from framejit.tracer.frame import Frame
from framejit.tracer.handlers import handles, methods
from framejit.tracer.origins import is_users
from framejit.tracer.protocols import attributes, calls
from framejit.tracer.state import Tracer
from framejit.variables import NONE, Object, Value

_LOCKS = (type(threading.Lock()), type(threading.RLock()))


def _maker(kind: Any) -> Any:
    def make(tx: Tracer, target: Value, callback: Value = NONE, /) -> Value | None:
        """Only CPython can tell when an object that the trace has made would be freed."""
        is_outside = isinstance(target, Object) and target.source is not None
        return constants.attempt(tx, tx.query, kind, target) if is_outside and callback is NONE else None

    return make


for _kind in (weakref.ref, weakref.proxy):
    handles(_kind)(_maker(_kind))


@handles(weakref.CallableProxyType.__call__)
def _call_proxy(tx: Tracer, proxy: Value, /, *args: Value, **kwargs: Value) -> Value | Frame:
    return calls.begin_call(tx, attributes.referent(tx, proxy), args, kwargs)


@handles(*(m for name in ("acquire", "release", "locked", "__enter__", "__exit__") for m in methods(name, *_LOCKS)))
def _use_lock(tx: Tracer, /, *args: Value, **kwargs: Value) -> None:
    """What a lock protects has to be read and written while it is held, and no longer. So it bounds a segment."""
    if is_users(tx.frame.location.filename):
        raise breaks.Cut(tx.step, runs_instruction=True)
