"""`warnings.warn`, as an effect that follows the graph. Python's own filters and once-only rules then apply."""

from __future__ import annotations

import sys
import types
import warnings
from contextvars import ContextVar
from typing import Any

from framejit.tracer import breaks, constants
from framejit.tracer.handlers import handles
from framejit.tracer.origins import is_ours
from framejit.tracer.protocols import attributes, operators
from framejit.tracer.state import Tracer
from framejit.variables import NONE, ClassValue, Constant, Value


def _may_raise(category: type) -> bool:
    filters: Any = warnings._get_filters() if hasattr(warnings, "_get_filters") else warnings.filters
    for action, message, kind, module, line in filters:
        if issubclass(category, kind) and (action == "error" or not (message or module or line)):
            return bool(action == "error")
    return vars(warnings).get("defaultaction") == "error"


def _warn_at(message: Any, category: type[Warning], scope: dict[str, Any], filename: str, line: int) -> None:
    registry = scope.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, filename, line, scope.get("__name__", "<string>"), registry)


def _warn_above(message: Any, category: type[Warning], levels: int) -> None:
    """At a caller of the jitted function."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and (levels := levels - (not is_ours(frame.f_code.co_filename))):
        frame = frame.f_back
    place = (vars(sys), "sys", 1) if frame is None else (frame.f_globals, frame.f_code.co_filename, frame.f_lineno)
    _warn_at(message, category, *place)


@handles(warnings.warn)
def _warn(tx: Tracer, /, message: Value, category: Value = NONE, stacklevel: Value = Constant(1)) -> Value | None:  # noqa: B008
    if issubclass(message.type, Warning) or category is NONE:
        category = tx.class_value(message.type if issubclass(message.type, Warning) else UserWarning)
    if not (isinstance(category, ClassValue) and issubclass(category.real, Warning) and category.source is not None):
        return None
    # What decides where a warning goes, and the list of a `catch_warnings` that records.
    watched = [vars(sys), vars(warnings), warnings.filters, getattr(vars(warnings)["_showwarnmsg_impl"], "__self__", 0)]
    if (context := vars(warnings).get("_warnings_context")) is not None:  # from Python 3.14 on
        watched += [vars(own := vars(warnings)["_get_context"]()), own.log, vars(warnings)["_get_filters"]()]
    sets_context = any(call is ContextVar.set and getattr(args[0], "real", 0) is context for call, args in tx.effects)
    if sets_context or any(changed.real is real for changed in tx.changed for real in watched):
        return None
    if not issubclass(message.type, (str, Warning)) or operators.truth(tx, tx.query(_may_raise, category)):
        return None
    tx.used_by_effects.update(map(id, watched))
    frames = [frame for frame in tx.frames if not is_ours(frame.location.filename)]
    level = max(1, operators.as_int(tx, stacklevel))
    if not tx.history.needs_module_frames and any(frame.module for frame in frames[::-1][: level - 1]):
        tx.history.needs_module_frames = True
        raise breaks.Retrace
    if level > len(frames):
        tx.effects.append((_warn_above, (message, category, Constant(level - len(frames)))))
    else:
        frame = frames[-level]
        place = (constants.wrap(tx, part) for part in frame.location[:2])
        tx.effects.append((_warn_at, (message, category, attributes.field(tx, frame.function, "__globals__"), *place)))
    return NONE
