"""The descriptors that are written in C: functions, properties, static and class methods, named tuples' fields."""

from __future__ import annotations

import collections
import types
from typing import Any

from framejit.guards.kinds import Is
from framejit.support.type_facts import (
    C_FIELDS,
    C_METHODS,
)
from framejit.tracer import constants
from framejit.tracer.handlers import handles, methods
from framejit.tracer.protocols import attributes, calls
from framejit.tracer.state import Tracer
from framejit.variables import (
    ABSENT,
    NONE,
    Constant,
    Object,
    TupleValue,
    Value,
)


@handles(*methods("__get__", types.FunctionType, *C_METHODS, *C_FIELDS))
def _bind_explicitly(tx: Tracer, attribute: Value, instance: Value, owner: Value = NONE, /) -> Value | None:
    bound = attributes.bind(tx, attribute, None if instance is NONE else instance, instance.type)
    if bound is ABSENT:
        raise attributes.unworded_error(tx)
    return bound


def _refusal(tx: Tracer, descriptor: Value, method: str, instance: Value) -> Exception:
    """The error of a property that lacks a function. A real one has its name, and words the error itself."""
    if isinstance(descriptor, Object) and descriptor.source is not None and descriptor.type is property:
        tx.guard(Is(descriptor.source, descriptor.real))
        sample = type(instance.type.__name__, (), {"__qualname__": instance.type.__qualname__})()
        constants.attempt(tx, getattr(descriptor.real, method), sample, *[None] * (method == "__set__"))
    return attributes.unworded_error(tx)


@handles(vars(property)["__get__"])
def _property_get(tx: Tracer, descriptor: Value, instance: Value, owner: Value = NONE, /) -> Value | None:
    if instance is NONE:
        return descriptor
    getter = attributes.field(tx, descriptor, "fget")
    if getter is NONE:
        raise _refusal(tx, descriptor, "__get__", instance)
    return calls.call(tx, getter, [instance])


@handles(property.__set__, property.__delete__)
def _property_set(tx: Tracer, descriptor: Value, instance: Value, value: Value = ABSENT, /) -> Value:
    setter = attributes.field(tx, descriptor, "fdel" if value is ABSENT else "fset")
    if setter is NONE:
        raise _refusal(tx, descriptor, "__delete__" if value is ABSENT else "__set__", instance)
    calls.call(tx, setter, [instance] if value is ABSENT else [instance, value])
    return NONE


@handles(vars(staticmethod)["__get__"])
def _static_get(tx: Tracer, descriptor: Value, instance: Value, owner: Value = NONE, /) -> Value:
    return attributes.field(tx, descriptor, "__func__")


@handles(vars(classmethod)["__get__"])
def _class_method_get(tx: Tracer, descriptor: Value, instance: Value, owner: Value = NONE, /) -> Value | None:
    function = attributes.field(tx, descriptor, "__func__")
    is_plain = not attributes.defines(tx, function, "__get__") and attributes.defines(tx, function, "__call__")
    if function.type is not types.FunctionType and not is_plain:
        return None  # chained descriptors differ between versions
    return tx.new_method(function, tx.class_value(instance.type) if owner is NONE else owner)


_TupleGetter: Any = type(collections.namedtuple("Sample", "first").first)  # type: ignore[attr-defined]


def _tuple_getter_index(getter: Any) -> int:
    return int(getter.__reduce__()[1][0])


@handles(vars(_TupleGetter)["__get__"])
def _named_item(tx: Tracer, getter: Object, instance: Value, owner: Value = NONE, /) -> Value | None:
    if not isinstance(instance, TupleValue):
        return getter if instance is NONE else None
    index = getter.fields["index"] if getter.source is None else tx.query(_tuple_getter_index, getter)
    return calls.call(tx, Constant(tuple.__getitem__), [instance, index])


@handles(_TupleGetter)
def _new_tuple_getter(tx: Tracer, index: Value, doc: Value, /) -> Value:
    return tx.new_object(_TupleGetter, index=index, __doc__=doc)
