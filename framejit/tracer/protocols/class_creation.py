"""Classes made while tracing. A real, empty class is the model for MRO and layout; the members stay in the tracker."""

from __future__ import annotations

import abc
import builtins
import contextlib
import types
from typing import Any

from framejit.polyfills import protocols as polyfills
from framejit.support.type_facts import find_in_mro
from framejit.tracer import breaks, constants, interpreter
from framejit.tracer.builtin import storage
from framejit.tracer.frame import Frame
from framejit.tracer.handlers import handles
from framejit.tracer.protocols import assignment, attributes, calls, iteration
from framejit.tracer.state import Tracer
from framejit.variables import ABSENT, NONE, ClassValue, Constant, DictValue, Object, TupleValue, Value

# What `type` itself reads from a namespace, and so the model needs too.
MODEL_KEYS = ("__module__", "__qualname__", "__slots__")
IMPLICIT_WRAPPERS = {"__new__": staticmethod, "__init_subclass__": classmethod, "__class_getitem__": classmethod}
_initialise_abstract = vars(abc)["_abc_init"]
_CLASS_CELLS = ("__classcell__", "__classdictcell__")


class _Silencer:
    """As a model's first base while it is made, it keeps the real bases' `__init_subclass__` from running."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


class _SilencerWithDict:
    """The same, for bases that have a `__dict__`: CPython swaps bases only for ones laid out alike."""

    def __init_subclass__(cls) -> None:
        pass


def _winning_metaclass(metaclass: type, bases: list[Value]) -> type:
    for base in bases:
        if metaclass in base.type.__mro__:
            metaclass = base.type
        elif base.type not in metaclass.__mro__:
            raise breaks.OPAQUE_OBJECT("a class whose bases' metaclasses conflict")
    return metaclass


def _resolve_bases(tx: Tracer, written: tuple[Value, ...]) -> list[Value]:
    bases: list[Value] = []
    for base in written:
        entries = ABSENT if isinstance(base, ClassValue) else attributes.find_attribute(tx, base, "__mro_entries__")
        if entries is ABSENT:
            bases.append(base)
        else:
            bases += map(tx.realize, iteration.unpack(tx, calls.call(tx, entries, [tx.new_tuple(list(written))])))
    return bases


@handles(builtins.__build_class__)
def _build_class(tx: Tracer, body: Value, name: Value, /, *written: Value, **keywords: Value) -> Value:
    """builtin___build_class__."""
    bases = _resolve_bases(tx, written)
    metaclass = keywords.pop("metaclass", None) or tx.class_value(bases[0].type if bases else type)
    if isinstance(metaclass, ClassValue):
        metaclass = tx.class_value(_winning_metaclass(metaclass.real, bases))
    arguments = [name, tx.new_tuple(bases)]
    prepare = attributes.find_attribute(tx, metaclass, "__prepare__")
    namespace = tx.new_dict({}) if prepare is ABSENT else calls.call(tx, prepare, arguments, keywords)
    frame = calls.begin_call(tx, body, [], {})
    if not isinstance(frame, Frame) or not isinstance(namespace, DictValue):
        raise breaks.OPAQUE_OBJECT("a class whose namespace is no dict")
    frame.namespace = namespace
    cell = interpreter.run_nested(tx, frame)
    if bases != list(written):
        calls.call_method(tx, namespace, "__setitem__", Constant("__orig_bases__"), tx.new_tuple(list(written)))
    created = calls.call(tx, metaclass, [*arguments, namespace], keywords)
    if cell.type is types.CellType and attributes.field(tx, cell, "cell_contents") is not created:
        raise breaks.OPAQUE_OBJECT("a metaclass that does not pass `__classcell__` on")
    return created


@handles(vars(type)["__prepare__"])
def _prepare(tx: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    return tx.new_dict({})


@handles(vars(type)["__init__"])
def _initialise(tx: Tracer, kind: Value, name: Value, bases: Value, namespace: Value, /, **keywords: Value) -> Value:
    return NONE


@handles(vars(type)["mro"])
def _mro(tx: Tracer, kind: ClassValue, /) -> Value:
    return tx.new_list([*map(tx.class_value, kind.real.__mro__)])


def make_model(tx: Tracer, metaclass: type, name: str, bases: tuple[type, ...], layout: dict[str, Any]) -> type:
    if attributes.lookup(tx, metaclass, "mro").type is not types.MethodDescriptorType:
        raise breaks.OPAQUE_OBJECT("a metaclass with its own `mro`")
    layout["__init_subclass__"] = silent = vars(_Silencer)["__init_subclass__"]
    hooks = [find_in_mro(base.__mro__[:-1], "__init_subclass__", None) for base in bases]
    if not any(hooks) or vars(bases[0]).get("__init_subclass__") is silent:
        model: type = constants.attempt(tx, type.__new__, metaclass, name, bases, layout)
    else:
        try:
            silencer = _SilencerWithDict if bases[0].__dictoffset__ else _Silencer
            model = type.__new__(metaclass, name, (silencer, *bases), layout)
            vars(type)["__bases__"].__set__(model, bases)
        except TypeError:
            raise breaks.OPAQUE_OBJECT("a class with these bases") from None
    tx.models.append(model)
    if issubclass(metaclass, abc.ABCMeta):
        _initialise_abstract(model)  # or real checks that come across the model would use its bases' caches
    return model


def detach_models(tx: Tracer) -> None:
    """After a trace. Until they are collected, the real bases would list them among their `__subclasses__()`."""
    for model in reversed(tx.models):
        with contextlib.suppress(TypeError):  # a base has another layout
            silencer = _SilencerWithDict if vars(type)["__base__"].__get__(model).__dictoffset__ else _Silencer
            vars(type)["__bases__"].__set__(model, (silencer,))


@handles(type.__new__)
def new_class(
    tx: Tracer, metaclass: Value, name: Value, bases: Value, namespace: Value, /, **keywords: Value
) -> Value | None:
    """type_new."""
    if not (isinstance(metaclass, ClassValue) and isinstance(bases, TupleValue) and isinstance(namespace, DictValue)):
        return None
    given = [*map(tx.realize, storage.items(tx, bases))]
    classes = tuple(base.real for base in given if isinstance(base, ClassValue))
    entries = storage.entries(tx, namespace)
    if len(classes) != len(given):
        return None
    if (winner := tx.class_value(_winning_metaclass(metaclass.real, given))) is not metaclass:
        constructor = attributes.get_attribute(tx, winner, "__new__")
        return calls.call(tx, constructor, [winner, name, bases, namespace], keywords)
    if name.type is not str or not all(type(key) is str for key in entries):
        return None
    members: dict[Any, Value] = {key: tx.realize(value) for key, value in entries.items() if key not in _CLASS_CELLS}
    if "__module__" not in members:
        members["__module__"] = attributes.module_name(tx, tx.frame)
    layout = {key: constants.unwrap(tx, members[key]) for key in MODEL_KEYS if key in members}
    if members.get("__doc__", NONE).type is str:
        layout["__doc__"] = constants.unwrap(tx, members["__doc__"])
    created = tx.new_class(make_model(tx, metaclass.real, constants.unwrap(tx, name), classes, layout))
    _complete_members(tx, members, created)
    created.members = members
    for key, contents in zip(_CLASS_CELLS, (created, tx.new_dict(members)), strict=True):
        if isinstance(cell := tx.realize(entries.get(key, ABSENT)), Object) and cell.type is types.CellType:
            assignment.set_field(tx, cell, vars(types.CellType)["cell_contents"], contents)
        elif cell is not ABSENT:
            return None
    for key, member in list(members.items()):
        if (set_name := attributes.special(tx, member, "__set_name__")) is not ABSENT:
            calls.call_polyfill(tx, polyfills.set_name, set_name, member, created, Constant(key))
    inherited = attributes.lookup_along(tx, created.real.__mro__[1:], "__init_subclass__")
    calls.call(tx, attributes.bind(tx, inherited, None, created.real), [], keywords)
    return created


def _complete_members(tx: Tracer, members: dict[str, Value], created: ClassValue) -> None:
    """Add what `type` adds to a namespace."""
    members.pop("__qualname__", None)
    for key, wrapper in IMPLICIT_WRAPPERS.items():
        if key in members and members[key].type is types.FunctionType:
            members[key] = tx.new_object(wrapper, __func__=members[key], __wrapped__=members[key])
    for key, real in vars(type)["__dict__"].__get__(created.real).items():
        if key in members and type(real) is types.MemberDescriptorType:
            raise breaks.OPAQUE_OBJECT("a slot with the name of a class attribute")
        if key not in members and key not in ("_abc_impl", "__abstractmethods__", "__init_subclass__"):
            members[key] = tx.pin(real)
    if "__eq__" in members:
        members.setdefault("__hash__", NONE)


@handles(_initialise_abstract)
def _make_abstract(tx: Tracer, kind: ClassValue, /) -> Value | None:
    if kind.source is not None or "__abc_tpflags__" in kind.members:
        return None
    kind.members["_abc_impl"] = tx.new_object(object)
    names = calls.call_polyfill(tx, polyfills.abstract_methods, kind)
    assignment.set_attribute(tx, kind, "__abstractmethods__", names)
    return NONE
