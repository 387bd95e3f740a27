"""`warnings.warn`, as an effect that follows the graph. Python's own filters and once-only rules then apply."""

from __future__ import annotations

import sys
import types
import warnings
from typing import Any

from framejit.polyfills import warning as polyfills
from framejit.tracer import breaks, constants
from framejit.tracer.handlers import handles
from framejit.tracer.origins import is_ours
from framejit.tracer.protocols import attributes, calls, operators
from framejit.tracer.state import Tracer
from framejit.variables import NONE, ClassValue, Constant, Value


def _may_raise(category: type) -> bool:
    for action, message, kind, module, line in polyfills.current_filters():
        if issubclass(category, kind) and (action == "error" or not (message or module or line)):
            return bool(action == "error")
    return vars(warnings).get("defaultaction") == "error"


def _warn_at(message: Any, category: type[Warning], scope: dict[str, Any], filename: str, line: int) -> None:
    registry = scope.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, filename, line, scope.get("__name__", "<string>"), registry)


def _warn_above(message: Any, category: type[Warning], levels: int) -> None:
    """Issue a warning whose place is in a caller of the jitted function."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and (levels := levels - (not is_ours(frame.f_code.co_filename))):
        frame = frame.f_back
    place = (vars(sys), "sys", 1) if frame is None else (frame.f_globals, frame.f_code.co_filename, frame.f_lineno)
    _warn_at(message, category, *place)


_NATIVE = vars(sys.modules["_warnings"])
_filters_changed = _NATIVE.get("_filters_mutated_lock_held") or _NATIVE["_filters_mutated"]


@handles(_filters_changed)
def _change_filters(tx: Tracer, /) -> Value:
    """An operator may warn, so the next one has to wait for the real filters to change."""
    tx.effects.append((vars(warnings)["_filters_mutated"], ()))
    tx.graph.exits.has_new_filters = True
    return NONE


@handles(*(_NATIVE[name] for name in ("_acquire_lock", "_release_lock") if name in _NATIVE))
def _lock_filters(tx: Tracer, /) -> Value:
    return NONE  # no other thread runs between a segment's writes


def _deciders() -> list[Any]:
    """What decides where a warning goes, and the list of a `catch_warnings` that records."""
    found = [vars(sys), vars(warnings), warnings.filters, getattr(vars(warnings)["_showwarnmsg_impl"], "__self__", 0)]
    if "_warnings_context" in vars(warnings):  # from Python 3.14 on
        found += [vars(own := vars(warnings)["_get_context"]()), own.log, polyfills.current_filters()]
    return found


@handles(warnings.warn)
def _warn(tx: Tracer, /, message: Value, category: Value = NONE, stacklevel: Value = Constant(1)) -> Value | None:  # noqa: B008
    if issubclass(message.type, Warning) or category is NONE:
        category = tx.class_value(message.type if issubclass(message.type, Warning) else UserWarning)
    is_category = isinstance(category, ClassValue) and issubclass(category.real, Warning) and category.source
    if not (is_category and issubclass(message.type, (str, Warning))):
        return None
    frames = [frame for frame in tx.frames if not is_ours(frame.location.filename)]
    level = max(1, operators.as_int(tx, stacklevel))
    if not tx.history.needs_module_frames and any(frame.module for frame in frames[::-1][: level - 1]):
        tx.history.needs_module_frames = True
        raise breaks.Retrace
    frame = frames[-level] if level <= len(frames) else None
    place = [constants.wrap(tx, part) for part in frame.location[:2]] if frame else []
    if tx.graph.exits.has_new_filters:
        module = attributes.module_name(tx, frame) if frame else NONE
        return (
            calls.call_polyfill(tx, polyfills.warn, message, category, *place, module) if module.type is str else None
        )
    watched = _deciders()
    is_changed = any(changed.real is real for changed in tx.changed for real in watched)
    if is_changed or operators.truth(tx, tx.query(_may_raise, category)):  # type: ignore[arg-type]
        return None
    tx.used_by_effects.update(map(id, watched))
    if frame is None:
        tx.effects.append((_warn_above, (message, category, Constant(level - len(frames)))))
    else:
        tx.effects.append((_warn_at, (message, category, attributes.field(tx, frame.function, "__globals__"), *place)))
    return NONE
