"""Small C types that only hold other objects, and standard-library calls that tracing through would get wrong."""

from __future__ import annotations

import abc
import functools
import inspect
import logging
import operator
import re
import sys
import threading
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from framejit.guards.kinds import Is
from framejit.support.type_facts import C_METHODS, native_base
from framejit.tracer import breaks, constants
from framejit.tracer.builtin import mappings, storage
from framejit.tracer.frame import Frame
from framejit.tracer.handlers import breaking, handles, handles_each, methods
from framejit.tracer.journal import step_unless_own
from framejit.tracer.protocols import attributes, calls, iteration
from framejit.tracer.state import Tracer
from framejit.variables import ABSENT, NONE, ClassValue, Constant, DictValue, Object, Value

_COPIED_BY_WRAPPERS = tuple(vars(staticmethod(lambda: None)))


@handles(types.MethodType)
def _method(tx: Tracer, function: Value, receiver: Value, /) -> Value | None:
    can_be_bound = attributes.defines(tx, function, "__call__") and receiver is not NONE
    return tx.new_method(function, receiver) if can_be_bound else None


@handles(*methods("__call__", types.FunctionType, types.MethodType, types.BuiltinFunctionType, *C_METHODS))
def _call(tx: Tracer, function: Value, /, *args: Value, **kwargs: Value) -> Value | Frame | None:
    if issubclass(function.type, types.BuiltinFunctionType) and not isinstance(function, Constant):
        return None
    return calls.begin_call(tx, function, args, kwargs)


@handles(types.SimpleNamespace.__new__, property.__new__)
def _new_empty(tx: Tracer, kind: ClassValue, /, *args: Value, **kwargs: Value) -> Value:
    return tx.new_object(kind.real)


@handles(property.__init__)
def _property(
    tx: Tracer, self: Object, /, fget: Value = NONE, fset: Value = NONE, fdel: Value = NONE, doc: Value = NONE
) -> Value | None:
    if self.source is not None or doc is not NONE:
        return None
    self.fields.update(fget=fget, fset=fset, fdel=fdel)
    if self.type is not property and (own := attributes.instance_dict(tx, self)) and fget is not NONE:
        storage.set_entry(tx, own, "__doc__", attributes.find_attribute(tx, fget, "__doc__"))
    return NONE


@handles_each(int.__new__, float.__new__, str.__new__)
def _new_with_payload(new: Any, tx: Tracer, kind: ClassValue, /, *args: Value, **kwargs: Value) -> Value | None:
    base = new.__self__
    if not isinstance(kind, ClassValue) or kind.real is base or native_base(kind.real) is not base:
        return None
    return tx.new_object(kind.real, payload=constants.payload(tx, calls.call(tx, tx.class_value(base), args, kwargs)))


@handles(*methods("__set_name__", property))
def _name_property(tx: Tracer, descriptor: Object, owner: Value, name: Value, /) -> Value | None:
    return NONE if descriptor.source is None else None


@handles_each(staticmethod, classmethod)
def _wrap_function(kind: type, tx: Tracer, function: Value, /) -> Value:
    wrapper = tx.new_object(kind, __func__=function, __wrapped__=function)
    own = attributes.instance_dict(tx, wrapper)
    for name in _COPIED_BY_WRAPPERS:
        if own is not None and (found := attributes.find_attribute(tx, function, name)) is not ABSENT:
            storage.set_entry(tx, own, name, found)
    return wrapper


@handles(*methods("__call__", staticmethod))
def _call_static(tx: Tracer, wrapper: Value, /, *args: Value, **kwargs: Value) -> Value | Frame:
    return calls.begin_call(tx, attributes.field(tx, wrapper, "__func__"), args, kwargs)


@step_unless_own
def _partial_parts(tx: Tracer, partial: Value) -> tuple[Value, list[Value], dict[Any, Value]]:
    args = iteration.unpack(tx, attributes.field(tx, partial, "args"))
    keywords = dict(mappings.pairs(tx, attributes.field(tx, partial, "keywords")))
    return attributes.field(tx, partial, "func"), args, keywords


def _has_placeholder(args: list[Value]) -> bool:
    return any(arg.type is type(getattr(functools, "Placeholder", ABSENT)) for arg in args)


@handles(functools.partial.__new__)
def _partial(tx: Tracer, kind: ClassValue, function: Value, /, *args: Value, **kwargs: Value) -> Value | None:
    if not attributes.defines(tx, function, "__call__"):
        raise constants.raised(tx, TypeError, "the first argument must be callable")
    bound = list(args)
    if issubclass(function.type, functools.partial):
        if function.type is not functools.partial or kind.real is not functools.partial:
            return None
        attributes_ = attributes.instance_dict(tx, function)
        if isinstance(attributes_, DictValue) and storage.entries(tx, attributes_):
            return None
        function, earlier, keywords = _partial_parts(tx, function)
        bound, kwargs = earlier + bound, keywords | kwargs
    if _has_placeholder(bound):
        return None
    return tx.new_object(kind.real, func=function, args=tx.new_tuple(bound), keywords=tx.new_dict(dict(kwargs)))


@handles(functools.partial.__call__)
def _call_partial(tx: Tracer, partial: Value, /, *args: Value, **kwargs: Value) -> Value | Frame | None:
    function, bound, keywords = _partial_parts(tx, partial)
    return None if _has_placeholder(bound) else calls.begin_call(tx, function, [*bound, *args], keywords | kwargs)


@handles_each(
    abc.get_cache_token,
    sys.getrecursionlimit,
    threading.get_ident,
    weakref.WeakKeyDictionary.get,
    weakref.WeakKeyDictionary.__getitem__,
    weakref.WeakKeyDictionary.__contains__,
    weakref.WeakSet.__contains__,
    logging.Logger.isEnabledFor,
    logging.getLogger,
)
def _query(function: Callable[..., Any], tx: Tracer, /, *args: Value) -> Value | None:
    known = constants.as_query_arguments(tx, *args)
    if known and any(changed.real is getattr(vars(known[0]).get("real"), "data", 0) for changed in tx.changed):
        return None  # the table of a weak container
    return None if known is None else constants.attempt(tx, tx.query, function, *known)


def _getter_keys(getter: Any) -> Any:
    return getter.__reduce__()[1]


@handles(operator.itemgetter.__call__, operator.attrgetter.__call__)
def _call_getter(tx: Tracer, getter: Object, value: Value, /) -> Value:
    """An outside getter is called as a traced one with the same keys."""
    keys = iteration.unpack(tx, tx.query(_getter_keys, getter, template="the keys of {}"))
    return calls.call(tx, calls.call(tx, tx.class_value(getter.type), keys), [value])


@handles(vars(inspect)["_shadowed_dict"])
def _shadowed_dict(tx: Tracer, kind: ClassValue, /) -> Value | None:
    """`inspect.signature` asks this of a class, through a cache of weak references. The usual answer is "no"."""
    entries = (attributes.lookup_along(tx, (base,), "__dict__") for base in kind.real.__mro__)
    is_usual = all(entry is ABSENT or entry.type is types.GetSetDescriptorType for entry in entries)
    return tx.pin(vars(inspect)["_sentinel"]) if is_usual else None


handles(logging.Logger._log)(breaking(breaks.SIDE_EFFECT, "logging"))


@handles(re._compile)  # type: ignore[attr-defined]
def _compile_pattern(tx: Tracer, pattern: Value, flags: Value, /) -> Value:
    return constants.fold(tx, re.compile, [pattern, flags])


def _annotation(tx: Tracer, value: Value) -> Any:
    """The real object for a part of a type annotation."""
    value = tx.realize(value)
    if isinstance(value, Object) and value.source is not None and value.type is not tuple:
        tx.guard(Is(value.source, value.real))
        return value.real
    if value.type in (tuple, list):
        return value.type(_annotation(tx, item) for item in iteration.unpack(tx, value))
    return constants.unwrap(tx, value)


@handles_each(
    *methods("__class_getitem__", list, tuple, dict, set, frozenset, deque, defaultdict),
    *(method for name in ("__or__", "__ror__") for method in methods(name, type, types.UnionType, types.GenericAlias)),
    types.GenericAlias,
    types.GenericAlias.__new__,
)
def _new_annotation(function: Callable[..., Any], tx: Tracer, /, *args: Value) -> Value:
    return constants.wrap(tx, constants.attempt(tx, function, *(_annotation(tx, arg) for arg in args)))
