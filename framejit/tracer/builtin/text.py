"""Turning values into text.

A text with the address of a new object in it is unknown. It can be pieced together with others, as a message is that
may never be shown. Any other use of it is a graph break.
"""

from __future__ import annotations

import functools
import operator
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
from framejit.variables import ABSENT, Address, ClassValue, Constant, ListValue, Object, ScalarValue, TupleValue, Value


def _is_unknown(value: Value) -> bool:
    return type(value) is Object and value.type is str


def join(tx: Tracer, separator: str, pieces: list[Value]) -> Value:
    """Pieces made from numbers that change stay open."""
    if any(map(_is_unknown, pieces)):
        return tx.new_object(str)
    template = separator.replace("{", "{{").replace("}", "}}").join(["{}"] * len(pieces))
    return scalars.compute(tx, str.format, Constant(template), *(constants.payload(tx, piece) for piece in pieces))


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


def _printable(tx: Tracer, value: Value, unknown: list[Value]) -> Any:
    """Lets the real formatting code ask the tracer for an object's text, attributes and items."""
    if constants.is_plain(tx, value := tx.realize(value)):
        return constants.unwrap(tx, value)

    def text(function: Callable[..., str], *args: str) -> str:
        result = calls.call(tx, tx.pin(function), [value, *map(Constant, args)])
        unknown.extend([result] * _is_unknown(result))
        return "" if _is_unknown(result) else str(constants.unwrap(tx, result))

    def part(function: Callable[..., Any], key: str | int) -> Any:
        return _printable(tx, calls.call(tx, tx.pin(function), [value, Constant(key)]), unknown)

    members = {
        "__str__": functools.partial(text, str),
        "__repr__": functools.partial(text, repr),
        "__format__": functools.partial(text, format),
        "__getattribute__": functools.partial(part, getattr),
        "__getitem__": functools.partial(part, operator.getitem),
    }
    return type("Printable", (), {name: staticmethod(method) for name, method in members.items()})()


def _fill(tx: Tracer, function: Callable[..., str], /, *args: Value, **kwargs: Value) -> Value | None:
    """An error may only mean that the template wants more of an object than this."""
    unknown: list[Value] = []
    parts = [_printable(tx, arg, unknown) for arg in args]
    try:
        text = function(*parts, **{name: _printable(tx, arg, unknown) for name, arg in kwargs.items()})
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
    return tx.new_object(str) if unknown else Constant(text)


@handles(str.format)
def _format_method(tx: Tracer, template: Value, /, *args: Value, **kwargs: Value) -> Value | None:
    if all(isinstance(arg, (Constant, ScalarValue)) for arg in (*args, *kwargs.values())):
        return None
    return _fill(tx, constants.unwrap(tx, template).format, *args, **kwargs)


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
    return _fill(tx, functools.partial(scalars.interpolate, constants.unwrap(tx, template)), *items)


@handles(str.join)
def _join(tx: Tracer, separator: Value, items: Value, /) -> Value | None:
    if not isinstance(items, ListValue) or items.type is not list or separator.type is not str:
        return None
    pieces = [*map(tx.realize, storage.items(tx, items))]
    return join(tx, constants.unwrap(tx, separator), pieces) if all(piece.type is str for piece in pieces) else None


@handles_each(str.__add__, str.replace)
def _edit_unknown(method: Any, tx: Tracer, /, *texts: Value) -> Value | None:
    fits = len(texts) == 2 + (method is str.replace) and all(text.type is str for text in texts)
    return tx.new_object(str) if fits and any(map(_is_unknown, texts)) else None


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


@handles_each(*methods("__repr__", object, types.FunctionType, types.ModuleType))
def _default_repr(method: Any, tx: Tracer, value: Value, /) -> Value | None:
    """The text has an address, which only an outside object has yet."""
    if not isinstance(value, Object) or attributes.true_type(value) is not value.type:
        return None
    return tx.query(method, value) if value.source else tx.new_object(str)


@handles(types.BuiltinFunctionType.__repr__)
def _builtin_repr(tx: Tracer, function: Value, /) -> Value | None:
    return Constant(repr(function.value)) if isinstance(function, Constant) else None


@handles(int.__repr__)
def _address_repr(tx: Tracer, value: Value, /) -> Value | None:
    return tx.new_object(str) if isinstance(value, Address) else None


@handles_each(*methods("__repr__", types.GenericAlias, types.UnionType))
def _annotation_repr(method: Any, tx: Tracer, value: Value, /) -> Value | None:
    is_simple = isinstance(value, Constant) and _has_only_classes(value.value)
    return constants.fold(tx, method, [value]) if is_simple else None


def _has_only_classes(annotation: Any) -> bool:
    is_compound = type(annotation) in (types.GenericAlias, types.UnionType)
    return all(map(_has_only_classes, annotation.__args__)) if is_compound else type(annotation) is type


@handles(type.__repr__)
def _class_repr(tx: Tracer, kind: ClassValue, /) -> Value:
    return Constant(type.__repr__(kind.real))
