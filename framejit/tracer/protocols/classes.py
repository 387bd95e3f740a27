"""Making instances, `super`, and tests of class membership."""

from __future__ import annotations

import abc
import inspect
import types
import weakref
from typing import Any

from framejit.guards.kinds import Equals
from framejit.guards.sources import Computed
from framejit.polyfills import protocols as polyfills
from framejit.support.type_facts import C_CALLABLES, is_immutable_class, name_in_errors, native_base
from framejit.tracer import breaks, constants
from framejit.tracer.builtin import storage, twins
from framejit.tracer.handlers import handles
from framejit.tracer.protocols import attributes, calls, operators
from framejit.tracer.protocols.class_creation import IMPLICIT_WRAPPERS, MODEL_KEYS, make_model
from framejit.tracer.state import Tracer
from framejit.variables import (
    ABSENT,
    NONE,
    NOT_IMPLEMENTED,
    TRUE,
    ClassValue,
    Constant,
    TupleValue,
    Value,
)

_cached_subclass_check = vars(abc)["_abc_subclasscheck"]


def _is(value: Value, real: Any) -> bool:
    return isinstance(value, Constant) and value.value is real


@handles(vars(type)["__call__"])
def _instantiate(tx: Tracer, kind: ClassValue, /, *args: Value, **kwargs: Value) -> Value:
    """type_call."""
    if attributes.lookup(tx, kind.real, "__del__") is not ABSENT and kind.real not in twins.KINDS:
        raise breaks.OPAQUE_OBJECT(f"the lifetime of a `{kind.real.__name__}`, which has a `__del__`")
    constructor = attributes.get_attribute(tx, kind, "__new__")
    if _is(constructor, object.__new__) and native_base(kind.real) is not object:
        raise breaks.NATIVE_CALL(kind.real.__qualname__)
    try:
        instance = calls.call(tx, constructor, [kind, *args], kwargs)
    except breaks.GraphBreak as refusal:
        if refusal.kind is breaks.NATIVE_CALL and isinstance(constructor, Constant):
            raise breaks.NATIVE_CALL(kind.real.__qualname__) from None
        raise
    if kind.real in instance.type.__mro__:
        result = calls.call(tx, attributes.special(tx, instance, "__init__"), args, kwargs)
        if result is not NONE:
            raise constants.raised(tx, TypeError, f"__init__() should return None, not '{name_in_errors(result.type)}'")
    return instance


def _overrides(tx: Tracer, kind: type, name: str) -> bool:
    return not _is(attributes.lookup(tx, kind, name), vars(object)[name])


@handles(object.__new__)
def _object_new(tx: Tracer, kind: Value, /, *args: Value, **kwargs: Value) -> Value | None:
    if not isinstance(kind, ClassValue) or native_base(kind.real) is not object:
        return None
    if args or kwargs:
        if _overrides(tx, kind.real, "__new__"):
            return None
        if not _overrides(tx, kind.real, "__init__"):
            raise constants.raised(tx, TypeError, f"{kind.real.__name__}() takes no arguments")
    if inspect.isabstract(kind.real):
        constants.unwrap(tx, attributes.get_attribute(tx, kind, "__abstractmethods__"))  # which guards them
        constants.attempt(tx, object.__new__, kind.real)
    return tx.new_object(kind.real)


@handles(object.__init__)
def _object_init(tx: Tracer, instance: Value, /, *args: Value, **kwargs: Value) -> Value | None:
    extra = args or kwargs
    wrong = extra and (_overrides(tx, instance.type, "__init__") or not _overrides(tx, instance.type, "__new__"))
    return None if wrong else NONE


@handles(vars(object)["__init_subclass__"])
def _init_subclass(tx: Tracer, kind: Value, /) -> Value:
    return NONE


@handles(object.__eq__)
def _object_eq(tx: Tracer, left: Value, right: Value, /) -> Value:
    return TRUE if operators.identical(tx, left, right) else NOT_IMPLEMENTED


@handles(object.__ne__)
def _object_ne(tx: Tracer, left: Value, right: Value, /) -> Value:
    equal = calls.call(tx, attributes.special(tx, left, "__eq__"), [right])
    return equal if equal.type is types.NotImplementedType else constants.boolean(not operators.truth(tx, equal))


@handles(object.__lt__, object.__le__, object.__gt__, object.__ge__)  # type: ignore[operator]
def _object_order(tx: Tracer, left: Value, right: Value, /) -> Value:
    return NOT_IMPLEMENTED


@handles(type)
def _type(tx: Tracer, value: Value, /) -> Value:
    return tx.class_value(attributes.true_type(value))


@handles(super)
def _super(tx: Tracer, after: Value = ABSENT, receiver: Value = ABSENT, /) -> Value:
    if after is ABSENT:
        code = tx.frame.listing.code
        if code.co_argcount and "__class__" in code.co_freevars:
            after = attributes.field(tx, attributes.free_cell(tx, tx.frame, "__class__"), "cell_contents")
            receiver = tx.realize(tx.frame.variables.get(code.co_varnames[0], ABSENT))
            if code.co_varnames[0] in code.co_cellvars:
                receiver = attributes.field(tx, receiver, "cell_contents")
    if isinstance(after, ClassValue) and receiver is not ABSENT:
        starts = [receiver.real] if isinstance(receiver, ClassValue) else []
        for start in [*starts, receiver.type]:
            if after.real in start.__mro__:
                start_class = tx.class_value(start)
                return tx.new_object(super, __thisclass__=after, __self__=receiver, __self_class__=start_class)
    raise breaks.NATIVE_CALL("super")


def _options(tx: Tracer, classes: Value) -> list[Value] | None:
    """The members of a tuple or union of classes."""
    if isinstance(classes, TupleValue):
        return [*map(tx.realize, storage.items(tx, classes))]
    if classes.type is types.UnionType:
        members = attributes.bind(tx, attributes.lookup(tx, classes.type, "__args__"), classes, classes.type)
        return _options(tx, members)
    return None


def _check(tx: Tracer, builtin: Any, hook: str, subject: Value, classes: Value) -> bool:
    if (options := _options(tx, classes)) is not None:
        return any(_check(tx, builtin, hook, subject, option) for option in options)
    if builtin is isinstance and isinstance(classes, ClassValue) and attributes.true_type(subject) is classes.real:
        return True
    method = attributes.special(tx, classes, hook)
    if method is ABSENT:
        fallback = polyfills.is_instance_by_bases if builtin is isinstance else polyfills.is_subclass_by_bases
        method = tx.new_method(tx.pin(fallback), classes)
    return operators.truth(tx, calls.call(tx, method, [subject]))


@handles(isinstance)
def is_instance(tx: Tracer, value: Value, classes: Value, /) -> Value:
    return constants.boolean(_check(tx, isinstance, "__instancecheck__", value, classes))


@handles(issubclass)
def _is_subclass(tx: Tracer, kind: Value, classes: Value, /) -> Value:
    return constants.boolean(_check(tx, issubclass, "__subclasscheck__", kind, classes))


def _apparent_classes(tx: Tracer, value: Value) -> list[type]:
    """A value's type, and the class that a proxy claims through `__class__`."""
    if value.type in weakref.ProxyTypes:
        return [value.type, attributes.referent(tx, value).type]
    kinds = (attributes.lookup(tx, value.type, name).type for name in ("__class__", "__getattribute__"))
    if is_immutable_class(value.type) or all(kind in C_CALLABLES for kind in kinds):
        return [attributes.true_type(value)]
    claimed = attributes.find_attribute(tx, value, "__class__")
    return [value.type, claimed.real] if isinstance(claimed, ClassValue) else [value.type]


@handles(vars(type)["__instancecheck__"])
def _instance_check(tx: Tracer, kind: ClassValue, value: Value, /) -> Value:
    if kind.real in attributes.mro_of(tx, attributes.true_type(value)):
        return TRUE
    return constants.boolean(any(kind.real in apparent.__mro__ for apparent in _apparent_classes(tx, value)))


@handles(vars(type)["__subclasscheck__"])
def _subclass_check(tx: Tracer, kind: ClassValue, subclass: Value, /) -> Value:
    if not isinstance(subclass, ClassValue):
        return calls.call_polyfill(tx, polyfills.is_subclass_by_bases, kind, subclass)
    return constants.boolean(kind.real in attributes.mro_of(tx, subclass.real))


def _is_subclass_of_new(tx: Tracer, kind: ClassValue, subclass: ClassValue) -> bool:
    """Nothing can have been registered with a class that the trace has made, or the trace would have ended."""
    if attributes.lookup(tx, kind.real, "__subclasshook__").type is not types.ClassMethodDescriptorType:
        writes, answer = tx.writes, calls.call_method(tx, kind, "__subclasshook__", subclass)
        if tx.writes != writes or answer.type not in (bool, types.NotImplementedType):  # CPython asks only once
            raise breaks.OPAQUE_OBJECT("this `__subclasshook__`")
        if answer.type is bool:
            return operators.truth(tx, answer)
    if kind.real in subclass.real.__mro__:
        return True
    children = (child for child in map(tx.class_value, _subclasses_of(kind.real)) if child.source is None)
    return any(_check(tx, issubclass, "__subclasscheck__", subclass, child) for child in children)


def _is_abstract_subclass(tx: Tracer, kind: ClassValue, subclass: type) -> bool:
    tracked = tx.class_value(subclass)
    if kind.source is None:
        return _is_subclass_of_new(tx, kind, tracked)
    if kind.real in subclass.__mro__:
        return True
    if tracked.source is not None:
        return operators.truth(tx, tx.query(_cached_subclass_check, kind, tracked, template="issubclass({1}, {0})"))
    # An abstract class may look for methods, so ask about a twin of the model that has their names.
    members = {name: value for base in subclass.__mro__[::-1] for name, value in tx.class_value(base).members.items()}
    names = members.keys() - {*MODEL_KEYS, *IMPLICIT_WRAPPERS, "_abc_impl", "__abstractmethods__"}
    twin = make_model(tx, type(subclass), "Twin", (subclass,), {n: None if members[n] is NONE else len for n in names})
    # The answer changes only when a class is registered somewhere, which changes the token.
    tx.guard(Equals(Computed(abc.get_cache_token, template="the registered abstract classes"), abc.get_cache_token()))
    return bool(_cached_subclass_check(kind.real, twin))


@handles(abc.ABCMeta.__instancecheck__)
def _abstract_instance_check(tx: Tracer, kind: ClassValue, value: Value, /) -> Value:
    return constants.boolean(any(_is_abstract_subclass(tx, kind, seen) for seen in _apparent_classes(tx, value)))


@handles(abc.ABCMeta.__subclasscheck__)
def _abstract_subclass_check(tx: Tracer, kind: ClassValue, subclass: Value, /) -> Value:
    if not isinstance(subclass, ClassValue):
        raise constants.raised(tx, TypeError, "issubclass() arg 1 must be a class")
    return constants.boolean(_is_abstract_subclass(tx, kind, subclass.real))


def _subclasses_of(kind: type) -> tuple[type, ...]:
    return tuple(type.__subclasses__(kind))


@handles(type.__subclasses__)
def _subclasses(tx: Tracer, kind: Value, /) -> Value | None:
    """A class that the trace has made would be listed as its model."""
    if not isinstance(kind, ClassValue) or kind.source is None:
        return None
    if any(tx.class_value(subclass).source is None for subclass in _subclasses_of(kind.real)):
        return None
    found = tx.query(_subclasses_of, kind, template="{}.__subclasses__()")
    assert isinstance(found, TupleValue)
    return tx.new_list([*map(tx.realize, storage.items(tx, found))])
