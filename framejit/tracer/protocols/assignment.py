"""Attribute assignment and deletion."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import types
from collections.abc import Callable
from typing import Any

from framejit.support.type_facts import (
    C_FIELDS,
    has_generic_attributes,
    is_immutable_class,
    is_python_class,
)
from framejit.torch_internals.tensors import FunctionContext
from framejit.tracer import breaks, constants
from framejit.tracer.builtin import storage
from framejit.tracer.handlers import TORCH_RULES, handles, methods
from framejit.tracer.journal import step
from framejit.tracer.protocols import attributes, calls
from framejit.tracer.state import Tracer
from framejit.variables import (
    ABSENT,
    NONE,
    TRUE,
    ClassValue,
    Constant,
    DictValue,
    ListValue,
    Object,
    TensorValue,
    Value,
)

_WRITABLE = (types.FunctionType, types.CellType, BaseException, collections.defaultdict, StopIteration, FunctionContext)
_SAMPLES: dict[type, Callable[[], Any]] = {
    types.FunctionType: lambda: lambda: None,
    types.MethodType: lambda: types.MethodType(len, 0),
    range: lambda: range(0),
    slice: lambda: slice(0),
    property: property,
    collections.deque: collections.deque,
    functools.partial: lambda: functools.partial(len),
}


def set_attribute(tx: Tracer, owner: Value, name: str, value: Value) -> None:
    """PyObject_SetAttr. ABSENT deletes."""
    if value is ABSENT:
        calls.call(tx, attributes.special(tx, owner, "__delattr__"), [Constant(name)])
    else:
        calls.call(tx, attributes.special(tx, owner, "__setattr__"), [Constant(name), value])


def _set_through_descriptor(tx: Tracer, owner: Value, name: str, value: Value) -> bool:
    attribute = attributes.lookup(tx, owner.type, name)
    if not attributes.is_data_descriptor(tx, attribute):
        return False
    setter = attributes.special(tx, attribute, "__delete__" if value is ABSENT else "__set__")
    if setter is ABSENT:
        raise constants.raised(tx, AttributeError, "__delete__" if value is ABSENT else "__set__")
    calls.call(tx, setter, [owner] if value is ABSENT else [owner, value])
    return True


@step
def _note_compile_time_write(tx: Tracer, namespace: DictValue) -> None:
    tx.compile_time_writes[namespace] = tx.frame


def _generic_set(tx: Tracer, owner: Value, name: str, value: Value) -> None:
    """_PyObject_GenericSetAttrWithDict."""
    if _set_through_descriptor(tx, owner, name, value):
        return
    own = attributes.instance_dict(tx, owner)
    if own is None or (value is ABSENT and storage.get_entry(tx, own, name) is ABSENT):
        raise attributes.unworded_error(tx)
    if own.source is not None and tx.frame in tx.asked_if_compiling:
        _note_compile_time_write(tx, own)
        if len(tx.graph.scopes) > 1:  # a subgraph cannot have this write, but may have what eager does in its place
            tx.policy.eager_frames.add(tx.frame.listing)
            raise breaks.Retrace
    if own.source is not None and isinstance(value, TensorValue):
        tx.graph.note_stored(own.source, own.entries.get(name), value)
    storage.set_entry(tx, own, name, value)


def _class_set(tx: Tracer, owner: Value, name: str, value: Value) -> None:
    """type_setattro."""
    assert isinstance(owner, ClassValue)
    is_local, descriptor = owner.source is None, attributes.lookup(tx, owner.type, name)
    is_field = descriptor.type in C_FIELDS
    if not is_field and _set_through_descriptor(tx, owner, name, value):
        return
    is_missing = value is ABSENT and is_local and not is_field and name not in {*owner.members, *vars(owner.real)}
    if is_missing or is_immutable_class(owner.real):
        change = [type.__delattr__, owner.real, name] if value is ABSENT else [type.__setattr__, owner.real, name, None]
        constants.attempt(tx, *change)
    can_delete = is_local and not is_field and name in owner.members
    can_set = not is_field or (is_local and name in (*attributes.KEPT_IN_CLASS_DICT, "__name__", "__qualname__"))
    if not (can_delete if value is ABSENT else can_set):
        raise breaks.OPAQUE_OBJECT(f"this change to the class `{owner.real.__name__}`")
    tx.write_to(owner)
    if (owner.real, name) in tx.class_attributes and name not in owner.members:
        tx.note_read(owner, name)
    tx.note_write(owner, name)
    if is_field and name in ("__name__", "__qualname__", "__module__", "__abstractmethods__"):
        constants.attempt(tx, vars(type)[name].__set__, owner.real, constants.unwrap(tx, value))
    if value is ABSENT:
        del owner.members[name]
    elif not is_field or name in attributes.KEPT_IN_CLASS_DICT:
        owner.members[name] = value
    tx.written_class_names.add(name)
    for key in [key for key in tx.class_attributes if key[1] == name]:
        del tx.class_attributes[key]


def call_native_slot(tx: Tracer, slot: Any, args: list[Value]) -> Value | None:
    """A call of `__getattribute__`, `__setattr__` or `__delattr__` of any class written in C."""
    native, count = slot.__objclass__, {"__getattribute__": 2, "__delattr__": 2, "__setattr__": 3}.get(slot.__name__)
    if len(args) != count or args[1].type is not str or not issubclass(args[0].type, native):
        return None
    owner, name = args[0], constants.unwrap(tx, args[1])
    if slot.__name__ == "__getattribute__":
        found = attributes.native_get(tx, native, owner, name)
        if found is ABSENT:
            raise attributes.no_attribute(tx, owner, name)
        return found
    value = args[2] if count == 3 else ABSENT
    if isinstance(owner, ClassValue):
        if native is not type:
            return None
        _class_set(tx, owner, name, value)
    elif native is threading.local or has_generic_attributes(native, for_writing=True):
        _generic_set(tx, owner, name, value)
    else:
        return None
    return NONE


def set_field(tx: Tracer, owner: Object, descriptor: Any, value: Value) -> None:
    tx.write_to(owner)
    replaced = owner.fields.get(descriptor.__name__, ABSENT)
    if owner.source is not None and descriptor.__name__ not in owner.written_fields:
        with contextlib.suppress(AttributeError, ValueError):  # it is empty
            tx.drop(descriptor.__get__(owner.real))
    tx.note_write(owner, descriptor, replaced, takes=issubclass(replaced.type, storage.MUTABLE_CONTAINERS))
    owner.fields[descriptor.__name__] = value
    owner.written_fields[descriptor.__name__] = descriptor


def _accepts(descriptor: Any, value: Value) -> bool:
    """Whether the assignment is sure to succeed and to store just this value."""
    if is_python_class(descriptor.__objclass__):
        return type(descriptor) is types.MemberDescriptorType
    if descriptor.__objclass__ not in _WRITABLE or value is ABSENT:
        return False
    expected: dict[str, Any] = {
        **dict.fromkeys(("__name__", "__qualname__"), str),
        **dict.fromkeys(("__doc__", "__module__", "__annotate__", "cell_contents", "default_factory", "value"), object),
        **dict.fromkeys(("__type_params__", "args", "to_save", "non_differentiable"), tuple),
        "__annotations__": dict,
        "__kwdefaults__": dict | None,
        "__defaults__": tuple | None,
        **dict.fromkeys(("__cause__", "__context__"), BaseException | None),
        "__traceback__": types.TracebackType | None,
        "__suppress_context__": bool,
    }
    return issubclass(value.type, expected.get(descriptor.__name__, ()))


def _fail_if_refused(tx: Tracer, descriptor: Any, kind: type, value: Value) -> None:
    """A field may be read-only, or take only one type. CPython says so of a sample of the owner's type."""
    if descriptor.__objclass__ is not kind or kind not in _SAMPLES:
        return
    if value is ABSENT:
        constants.attempt(tx, descriptor.__delete__, _SAMPLES[kind]())
    elif value.type is not types.CodeType:  # whether that fits depends on the function
        with contextlib.suppress(breaks.GraphBreak):
            constants.fail_as(tx, functools.partial(descriptor.__set__, _SAMPLES[kind]()), value)


def _is_dict_of_new_object(tx: Tracer, descriptor: Any, owner: Object) -> bool:
    is_plain = type(owner) in (Object, DictValue, ListValue) and descriptor.__objclass__ in owner.type.__mro__
    is_writable = type(descriptor) is types.GetSetDescriptorType and descriptor.__name__ == "__dict__"
    return is_plain and is_writable and owner.source is None and len(tx.graph.scopes) == 1


@handles(*methods("__set__", *C_FIELDS), *methods("__delete__", *C_FIELDS))
def _write_field(tx: Tracer, descriptor: Constant, owner: Value, value: Value = ABSENT, /) -> Value:
    real = descriptor.value
    if isinstance(owner, TensorValue) and not tx.sees_modes:
        TORCH_RULES.set_attribute(tx, owner, real, value)
    elif isinstance(owner, Object) and real.__objclass__ in owner.type.__mro__ and _accepts(real, value):
        if value is ABSENT and attributes.get_field(tx, owner, real) is ABSENT:
            raise constants.raised(tx, AttributeError, real.__name__)
        set_field(tx, owner, real, value)
        if real is vars(BaseException)["__cause__"]:
            set_field(tx, owner, vars(BaseException)["__suppress_context__"], TRUE)
    elif isinstance(owner, Object) and isinstance(value, DictValue) and _is_dict_of_new_object(tx, real, owner):
        if owner.attributes is not None and owner.attributes.owner is owner:
            owner.attributes.owner = None
        set_field(tx, owner, real, value)
        owner.attributes = value
    else:
        _fail_if_refused(tx, real, owner.type, value)
        raise attributes.unknown_object(owner, f"this assignment to `{real.__objclass__.__name__}.{real.__name__}`")
    return NONE
