"""Turning values into text."""

from __future__ import annotations

from framejit.tracer import constants, scalars
from framejit.tracer.handlers import handles
from framejit.tracer.protocols import attributes, calls
from framejit.tracer.state import Tracer
from framejit.variables import ABSENT, ClassValue, Constant, Value


def _call_for_text(tx: Tracer, value: Value, name: str, *args: Value) -> Value:
    result = calls.call(tx, attributes.special(tx, value, name), args)
    if issubclass(result.type, str):
        return result
    if name == "__format__":
        raise constants.raised(tx, TypeError, f"__format__ must return a str, not {result.type.__name__}")
    raise constants.raised(tx, TypeError, f"{name} returned non-string (type {result.type.__name__})")


@handles(repr, object.__str__)
def _repr(tx: Tracer, value: Value, /) -> Value:
    return scalars.compute(tx, repr, value) if scalars.is_scalar(value) else _call_for_text(tx, value, "__repr__")


@handles(str)
def _str(tx: Tracer, value: Value = ABSENT, /) -> Value | None:
    if value is ABSENT or value.type is str:
        return Constant("") if value is ABSENT else value
    return scalars.compute(tx, str, value) if scalars.is_scalar(value) else _call_for_text(tx, value, "__str__")


@handles(format)
def format_value(tx: Tracer, value: Value, spec: Value = Constant(""), /) -> Value:  # noqa: B008
    if not issubclass(spec.type, str):
        constants.fail_as(tx, format, value, spec)
    if scalars.is_scalar(value) and scalars.is_scalar(spec):
        return scalars.compute(tx, format, value, spec)
    return _call_for_text(tx, value, "__format__", spec)


@handles(object.__format__)
def _default_format(tx: Tracer, value: Value, spec: Value, /) -> Value | None:
    if constants.unwrap(tx, spec) != "":
        constants.fail_as(tx, object.__format__, value, spec)
    return _str(tx, value)


@handles(int.__format__, float.__format__, str.__format__)
def _format_subclass(tx: Tracer, value: Value, spec: Value, /) -> Value | None:
    return _str(tx, value) if spec.type is str and constants.unwrap(tx, spec) == "" else None


@handles(type.__repr__)
def _class_repr(tx: Tracer, kind: ClassValue, /) -> Value:
    return Constant(type.__repr__(kind.real))
