"""`sdpa_kernel`. All threads share its switches, so a trace only notes them, and each attention sets its own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from framejit.torch_internals.switches import ATTENTION_BACKENDS
from framejit.tracer import constants
from framejit.tracer.handlers import handles
from framejit.tracer.state import Tracer
from framejit.variables import NONE, Value

_SWITCHES = [(switch.read, switch.write) for switch in ATTENTION_BACKENDS]


def _is_enabled(getter: Callable[[], bool], setter: Any, tx: Tracer, /) -> Value:
    pending = [args[0] for function, args in tx.effects if function is setter]
    return pending[-1] if pending else constants.boolean(getter())


def _enable(getter: Callable[[], bool], setter: Any, tx: Tracer, flag: Value, /) -> Value | None:
    if flag.type is not bool:
        return None
    tx.effects[:] = [effect for effect in tx.effects if effect[0] is not setter]
    if (is_on := constants.unwrap(tx, flag)) != getter():
        tx.effects.append((setter, (constants.boolean(is_on),)))
    return NONE


for _getter, _setter in _SWITCHES:
    handles(_getter)(functools.partial(_is_enabled, _getter, _setter))
    handles(_setter)(functools.partial(_enable, _getter, _setter))


def chosen(tx: Tracer) -> tuple[bool, ...] | None:
    """The switches, if the trace has changed any."""
    flags = tuple(constants.unwrap(tx, _is_enabled(getter, setter, tx)) for getter, setter in _SWITCHES)
    return flags if any(flag != getter() for flag, (getter, _) in zip(flags, _SWITCHES, strict=True)) else None
