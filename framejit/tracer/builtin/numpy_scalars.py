"""NumPy's scalars, which models use for their sizes and schedules. NumPy itself computes with them, in the guards."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from framejit.guards.sources import Computed
from framejit.tracer import scalars
from framejit.tracer.builtin import numpy_arrays
from framejit.tracer.state import Tracer
from framejit.variables import Constant, Object, ScalarValue, Value

_CONVERSIONS = frozenset({"__bool__", "__int__", "__float__", "__index__", "__round__", "__neg__", "__abs__", "item"})


def is_outside_scalar(value: Value) -> bool:
    if type(value) is not Object or value.type.__module__ != "numpy":
        return False
    numpy = sys.modules["numpy"]
    return issubclass(value.type, (numpy.integer, numpy.floating, numpy.bool_))


def is_numpy_number(value: Value) -> bool:
    numpy = sys.modules["numpy"] if value.type.__module__ == "numpy" else None
    return numpy is not None and issubclass(value.type, (numpy.integer, numpy.floating))


def _is_number(value: Value) -> bool:
    if isinstance(value, ScalarValue):
        return value.type is not str and not value.depends_on_data
    is_constant = isinstance(value, Constant) and (value.type in (bool, int, float) or value.type.__module__ == "numpy")
    return is_constant or is_outside_scalar(value)


def compute(tx: Tracer, function: Callable[..., Any], *operands: Value) -> Value | None:
    """`function(*operands)` for numbers, whose result stays open."""
    if not all(map(_is_number, operands)):
        return None
    reals = [o.real if isinstance(o, Object) else scalars.hint_of(o) for o in operands]
    sources = [
        scalars.source_of(tx, o) if isinstance(o, ScalarValue) else o.source or scalars.hint_of(o) for o in operands
    ]
    result = _quietly(function, reals)
    if result is None or isinstance(result, tuple):
        return None
    value = tx.read(Computed(function, *sources), result)
    if isinstance(value, ScalarValue):
        value.varies = any(isinstance(o, ScalarValue) and (o.varies or o.source is None) for o in operands)
    return value


def convert(tx: Tracer, method: Any, args: list[Value]) -> Value | None:
    is_conversion = args and is_outside_scalar(args[0]) and method.__name__ in _CONVERSIONS
    return compute(tx, method, *args) if is_conversion else None


def _quietly(function: Callable[..., Any], reals: list[Any]) -> Any:
    """None where NumPy would warn or raise."""
    try:
        with sys.modules["numpy"].errstate(all="raise"):
            return function(*reals)
    except (ArithmeticError, TypeError, ValueError):
        return None


def _keeps_changing(tx: Tracer, value: Value) -> bool:
    if not isinstance(value, ScalarValue) or value.settled:
        return is_outside_scalar(value)
    return value.source is None or value.varies or tx.history.variety(value.source, "value", value.hint) > 1


def _call(function: Any, tx: Tracer, /, *args: Value, **kwargs: Value) -> Value | None:
    is_open = any([_keeps_changing(tx, arg) for arg in args]) and not kwargs  # noqa: C419  (each is to be noted)
    is_elementwise = numpy_arrays.is_elementwise(function) or function is sys.modules["numpy"].prod
    result = compute(tx, function, *args) if is_open and is_elementwise else None
    return result or numpy_arrays.fold(tx, function, args, kwargs)


def rule_for(real: Any) -> Callable[..., Value | None] | None:
    return functools.partial(_call, real) if numpy_arrays.is_pure(real) else None
