"""Turning values into text."""

from __future__ import annotations

import re
import types
from collections.abc import Callable
from typing import Any

from framejit.support.type_facts import name_in_errors
from framejit.tracer import constants, scalars
from framejit.tracer.builtin import storage
from framejit.tracer.handlers import handles, handles_each, methods
from framejit.tracer.protocols import attributes, calls
from framejit.tracer.state import Tracer
from framejit.variables import ABSENT, ClassValue, Constant, ListValue, Object, Scalar, TupleValue, Value


def _call_for_text(tx: Tracer, value: Value, name: str, *args: Value) -> Value:
    result = calls.call(tx, attributes.special(tx, value, name), args)
    if issubclass(result.type, str):
        return result
    if name == "__format__":
        raise constants.raised(tx, TypeError, f"__format__ must return a str, not {name_in_errors(result.type)}")
    raise constants.raised(tx, TypeError, f"{name} returned non-string (type {name_in_errors(result.type)})")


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


class _Printable:
    """Lets the real formatting code ask the tracer for an object's text."""

    def __init__(self, tx: Tracer, value: Value) -> None:
        self._tx, self._value = tx, value

    def _text(self, function: Callable[..., str], *args: Value) -> str:
        return str(constants.unwrap(self._tx, calls.call(self._tx, self._tx.pin(function), [self._value, *args])))

    def __str__(self) -> str:
        return self._text(str)

    def __repr__(self) -> str:
        return self._text(repr)

    def __format__(self, spec: str) -> str:
        return self._text(format, Constant(spec))


def _printable(tx: Tracer, value: Value) -> Any:
    value = tx.realize(value)
    return constants.unwrap(tx, value) if constants.is_plain(tx, value) else _Printable(tx, value)


def _fill(function: Callable[..., str], /, *args: Any, **kwargs: Any) -> Value | None:
    """An error may only mean that the template wants more of an object than its text."""
    try:
        return Constant(function(*args, **kwargs))
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


@handles(str.format)
def _format_method(tx: Tracer, template: Value, /, *args: Value, **kwargs: Value) -> Value | None:
    if all(isinstance(arg, (Constant, Scalar)) for arg in (*args, *kwargs.values())):
        return None
    text = constants.unwrap(tx, template)
    if re.search(r"{\w*[.[]", text):
        return None
    return _fill(text.format, *(_printable(tx, a) for a in args), **{k: _printable(tx, a) for k, a in kwargs.items()})


@handles(str.__mod__)
def _percent(tx: Tracer, template: Value, values: Value, /) -> Value | None:
    if isinstance(values, TupleValue) and constants.has_open_part(tx, values) and scalars.is_scalar(template):
        parts = [*map(tx.realize, storage.items(tx, values))]
        if all(map(scalars.is_scalar, parts)):
            return scalars.compute(tx, scalars.interpolate, template, *parts)
    if isinstance(values, TupleValue):
        items = storage.items(tx, values)
    elif not issubclass(values.type, dict) and "%(" not in constants.unwrap(tx, template):
        items = [values]
    else:
        return None
    return _fill(constants.unwrap(tx, template).__mod__, tuple(_printable(tx, item) for item in items))


@handles(str.join)
def _join(tx: Tracer, separator: Value, items: Value, /) -> Value | None:
    """Pieces made from numbers that change stay open."""
    if not isinstance(items, ListValue) or items.type is not list or separator.type is not str:
        return None
    pieces = [*map(tx.realize, storage.items(tx, items))]
    if any(piece.type is not str for piece in pieces):
        return None
    spacing = constants.unwrap(tx, separator).replace("{", "{{").replace("}", "}}")
    return scalars.compute(tx, str.format, Constant(spacing.join(["{}"] * len(pieces))), *pieces)


@handles(re.Pattern.sub)
def _substitute(
    tx: Tracer,
    pattern: Value,
    replacement: Value,
    text: Value,
    /,
    count: Value = Constant(0),  # noqa: B008
) -> Value | None:
    if replacement.type is not types.FunctionType:
        return None

    def replace(match: re.Match[str]) -> Any:
        return constants.unwrap(tx, calls.call(tx, replacement, [Constant(match)]))

    real, *rest = (constants.unwrap(tx, value) for value in (pattern, text, count))
    return constants.wrap(tx, constants.attempt(tx, real.sub, replace, *rest))


@handles_each(*methods("__repr__", object, types.FunctionType))
def _default_repr(method: Any, tx: Tracer, value: Value, /) -> Value | None:
    """The text has an address, which only an outside object has yet."""
    return tx.query(method, value) if isinstance(value, Object) and value.source else None


@handles(type.__repr__)
def _class_repr(tx: Tracer, kind: ClassValue, /) -> Value:
    return Constant(type.__repr__(kind.real))
