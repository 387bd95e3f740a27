"""Writes the Python code that builds the values which outlive a segment.

Everything from outside arrives as a parameter, read before the code starts, and constants arrive through its
namespace. So no replayed write can disturb a read, and no text of the user's becomes code.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from framejit.guards.sources import Computed, Source
from framejit.support import handled_exception
from framejit.support.type_facts import C_CALLABLES, find_in_mro, is_immutable_class, native_base
from framejit.tracer import scalars
from framejit.tracer.builtin import storage
from framejit.tracer.builtin.keys import holds_new_object, is_constant_key, runs_users_code
from framejit.tracer.origins import CodeOwner, origin_of
from framejit.tracer.state import Tracer
from framejit.variables import (
    ABSENT,
    NONE,
    ClassValue,
    Constant,
    DictValue,
    ListValue,
    Object,
    ScalarValue,
    SetStep,
    SetValue,
    SubclassValue,
    TensorValue,
    TupleValue,
    Value,
)

# Objects that are made by calling their class on these fields.
_CONSTRUCTOR_FIELDS: dict[type, tuple[str, ...]] = {
    slice: ("start", "stop", "step"),
    range: ("start", "stop", "step"),
    types.MethodType: ("__func__", "__self__"),
    types.FunctionType: ("__code__", "__globals__", "__name__", "__defaults__", "__closure__"),
    types.MappingProxyType: ("mapping",),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    **dict.fromkeys((weakref.ref, *weakref.ProxyTypes), ("referent", "__callback__")),
}
_MADE_EMPTY = (object, list, dict, OrderedDict, defaultdict, types.SimpleNamespace)
_POLYFILLS = "framejit.polyfills."
_MOST_SET_STEPS = 100_000


class Escapes(Exception):
    """A value that only exists in the trace has to outlive it."""

    def __init__(self, value: Object) -> None:
        self.value = value


def _bind_native(method: Any, receiver: Any) -> Any:
    is_class_method = type(method) is types.ClassMethodDescriptorType
    return method.__get__(None, receiver) if is_class_method else method.__get__(receiver, type(receiver))


def _is_polyfill(code: Value) -> bool:
    return isinstance(code, Constant) and origin_of(code.value.co_filename) is CodeOwner.POLYFILL


def _make_partial(kind: Any, function: Any, args: tuple[Any, ...]) -> Any:
    return functools.partial.__new__(kind, function, *args)


def _apply_to_set(method: str, receiver: Any, *operands: Any) -> Any:
    """The new set that the method gives, or else the one that it changed."""
    result = getattr(set if isinstance(receiver, set) else frozenset, method)(receiver, *operands)
    return receiver if result is None or method == "pop" else result


def spell_tuple(items: Iterable[str]) -> str:
    return "(" + "".join(f"{item}, " for item in items) + ")"


class Rebuilder:
    def __init__(self, tx: Tracer) -> None:
        self._tx = tx
        self.parameters: dict[Source, str] = {}
        self.namespace: dict[str, Any] = {}
        self.outputs: dict[TensorValue | ScalarValue, str] = {}
        self.lines: list[str] = []
        self.has_effects = False  # the lines do more than build new objects
        self._names: dict[Value, str] = {}
        self._unfilled: deque[Object] = deque()
        self._escaping: list[Object] = []

    def effects(self) -> list[str]:
        """The lines that make the calls which the trace put off, and leave the thread's state as the trace did."""
        tx = self._tx
        lines = [self.spell_call(function, *map(self.expression, args)) for function, args in tx.effects]
        for function, reals in tx.graph.entry_modes.calls_to_reach(tx.graph.modes):
            lines.append(self.spell_call(function, *map(self.constant, reals)))
        if tx.handled is not None and tx.handled.source != tx.outer_exception.source:
            lines.append(self.spell_call(handled_exception.set_own, self.expression(tx.handled)))
        return lines

    def fill(self) -> None:
        """Give their contents to the objects that have been made."""
        while self._unfilled:
            self._fill(self._unfilled.popleft())
        if self._escaping:
            raise Escapes(min(self._escaping, key=lambda value: value.born))

    def argument(self, argument: Any) -> str:
        """A tracker, a list of them or a constant."""
        if isinstance(argument, list):
            return self._listing(argument)
        return self.expression(argument) if isinstance(argument, Value) else self.constant(argument)

    def constant(self, value: Any) -> str:
        name = f"constant{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def parameter(self, source: Source) -> str:
        return self.parameters.setdefault(source, f"input{len(self.parameters)}")

    def expression(self, value: Value) -> str:
        if isinstance(value, Constant):
            return self.constant(value.value)
        if isinstance(value, ScalarValue):
            if value.settled and (value.source is None or isinstance(value.source, Computed)):
                return self.constant(value.hint)
            return self._output(value) if value.depends_on_data else self.parameter(scalars.source_of(self._tx, value))
        if isinstance(value, ClassValue) and is_immutable_class(value.real):
            return self.constant(value.real)
        if value.source is not None:
            return self.parameter(value.source)
        assert isinstance(value, Object)
        if value not in self._names:
            creation = self._create(value)
            # The creation of its parts may have come round to it.
            if value not in self._names:
                self._names[value] = f"made{len(self._names)}"
                self.lines.append(f"{self._names[value]} = {creation}")
                self._unfilled.append(value)
        return self._names[value]

    def _output(self, value: TensorValue | ScalarValue) -> str:
        return self.outputs.setdefault(value, f"output{len(self.outputs)}")

    def spell_call(self, function: Any, *args: str) -> str:
        return f"{self.constant(function)}({', '.join(args)})"

    def _call(self, function: Any, *args: str) -> None:
        self.lines.append(self.spell_call(function, *args))

    def _listing(self, values: Iterable[Value]) -> str:
        return spell_tuple(map(self.expression, values))

    def _keys(self, keys: Iterable[Hashable]) -> str:
        return self._listing(storage.from_key(self._tx, key) for key in keys)

    def _create(self, value: Object) -> str:
        """An expression for the object. A mutable one is made empty and filled later, which allows cycles."""
        kind, fields = value.type, value.fields
        keys = value.entries if isinstance(value, DictValue) else value.keys if isinstance(value, SetValue) else None
        if any(type(key) is not str and runs_users_code(key) for key in keys or ()):
            return self._escape(value)
        if isinstance(value, SetValue):
            return self._create_set(value)
        if isinstance(value, TensorValue):
            return self._output(value) if kind is torch.Tensor else self._escape(value)
        if isinstance(value, SubclassValue):
            if value.parts is not None and value.plain is not None:
                return self._output(value.plain)
            function, args, kwargs = value.recipe
            named = (f"{name}={self.expression(arg)}" for name, arg in kwargs.items())
            return self.spell_call(function, *map(self.expression, args), *named)
        if isinstance(value, DictValue) and value.owner is not None:
            return self.spell_call(storage.real_instance_dict, self.expression(value.owner))
        if kind is types.MethodType and fields["__func__"].type in C_CALLABLES - {types.BuiltinFunctionType}:
            return self.spell_call(_bind_native, *map(self.expression, (fields["__func__"], fields["__self__"])))
        if _is_polyfill(fields["__code__"]) if kind is types.FunctionType else _POLYFILLS in str(kind.__module__):
            return self._escape(value)  # it stands for an object of another type
        if kind in _CONSTRUCTOR_FIELDS and fields:
            maker = weakref.proxy if kind in weakref.ProxyTypes else kind
            return self.spell_call(maker, *(self.expression(fields[name]) for name in _CONSTRUCTOR_FIELDS[kind]))
        if native_base(kind) is functools.partial:
            parts = (self._tx.class_value(kind), fields["func"], fields["args"])
            return self.spell_call(_make_partial, *map(self.expression, parts))
        if kind is types.CellType:
            return self.spell_call(kind)
        if "viewed" in fields:
            mapping = OrderedDict if kind.__name__.startswith("odict") else dict
            return self.spell_call(getattr(mapping, kind.__name__.split("_")[1]), self.expression(fields["viewed"]))
        return self._create_instance(value)

    def _create_instance(self, value: Object) -> str:
        base: Any = native_base(value.type)
        if isinstance(value, TupleValue):
            contents = [self._listing(value.items or ())]
            if value.type is tuple:
                return contents[0]
        elif "payload" in value.fields:
            contents = [self.expression(value.fields["payload"])]
        elif isinstance(value, ClassValue) or "entered" in value.fields:
            return self._escape(value.fields.get("entered", value))
        elif base in _MADE_EMPTY or base is deque or (issubclass(base, BaseException) and "args" in value.fields):
            contents = []
        else:
            return self._escape(value)
        if value.type in (list, dict):
            return "[]" if value.type is list else "{}"
        return self.spell_call(base.__new__, self.expression(self._tx.class_value(value.type)), *contents)

    def _create_set(self, value: SetValue) -> str:
        history, keys = value.history, storage.members(self._tx, value)
        assert history is not None
        has_shown_order = value.was_walked and len(keys) > 1  # which a real set must then be sure to have
        if history.size > _MOST_SET_STEPS or (has_shown_order and not history.is_exact):
            return self._escape(value)
        return self._repeat_steps(history, value, value.type)

    def _repeat_steps(self, history: SetStep, result: SetValue, kind: type = set) -> str:
        """The same calls as in CPython give the same order."""
        (start, [first]), *calls = self.set_operations(history, result)
        if start in ("set", "frozenset"):
            base: Any = set if start == "set" else frozenset
            made = self.expression(self._tx.class_value(base if native_base(kind) is kind else kind))
            calls = [("update", [first]), *calls] if base is set else calls
            first = self.spell_call(base.__new__, made, *[first] * (base is frozenset))
        name = f"set{len(self.lines)}"
        self.lines.append(f"{name} = {first}")
        for method, arguments in calls:
            self.lines.append(f"{name} = {self.spell_call(_apply_to_set, self.constant(method), name, *arguments)}")
        return name

    def set_operations(self, history: SetStep | None, result: SetValue) -> list[tuple[str, list[str]]]:
        """Each method's name and arguments, in order."""
        steps = []
        while history is not None:
            steps.append(history)
            history = history.earlier
        calls: list[tuple[str, list[Any]]] = []
        for step in reversed(steps):
            operands = [self._without_passing_keys(operand, result) for operand in step.operands]
            is_addition = step.method == "update" and [*map(type, operands)] == [list]
            if is_addition and calls and calls[-1][0] in ("set", "update") and [*map(type, calls[-1][1])] == [list]:
                calls[-1][1][0] += operands[0]
            elif step.method not in ("update", "discard") or any(operand != [] for operand in operands):
                calls.append((step.method, operands))
        return [(method, [self._set_operand(method, part, result) for part in parts]) for method, parts in calls]

    def _without_passing_keys(self, operand: Any, result: SetValue) -> Any:
        """New objects that are no longer members need not be built."""
        if type(operand) not in (list, dict):
            return operand
        kept = [key for key in operand if not holds_new_object(key) or key in (result.keys or ())]
        if result.source is None and any(map(runs_users_code, kept)):  # also those that have left the set since
            self._escape(result)
        return kept if type(operand) is list else dict.fromkeys(kept)

    def _set_operand(self, method: str, operand: Any, result: SetValue) -> str:
        if isinstance(operand, SetStep):
            return self._repeat_steps(operand, result)
        if isinstance(operand, SetValue):
            return self.expression(operand)
        if method == "discard":
            return self.expression(storage.from_key(self._tx, operand[0]))
        if type(operand) is frozenset and all(map(is_constant_key, operand)):
            return self.constant(operand)
        keys = self._keys(operand)
        make = dict.fromkeys if type(operand) is dict else frozenset
        return keys if type(operand) is list else self.spell_call(make, keys)

    def _escape(self, value: Value) -> str:
        assert isinstance(value, Object)
        self._escaping.append(value)
        return "None"

    def _fill(self, value: Object) -> None:
        name = self.expression(value)
        if isinstance(value, ListValue):
            self._fill_list(name, value)
        elif isinstance(value, DictValue) and value.owner is None:
            self._fill_dict(name, value)
        for field, descriptor in self._fields_to_set(value).items():
            if value.fields[field] is not ABSENT:
                self._call(descriptor.__set__, name, self.expression(value.fields[field]))
        if native_base(value.type) is functools.partial:
            self.lines.append(f"{name}.keywords.update({self._spell_dict(value.fields['keywords'])})")
        if value.attributes is not None and "__dict__" not in value.written_fields:
            self._fill_attributes(name, value, value.attributes)

    def _fill_attributes(self, name: str, owner: Object, attributes: DictValue) -> None:
        """Assigning them, where no descriptor can interfere, keeps CPython's compact layout of instances."""
        known = self._tx.class_attributes
        is_plain = native_base(owner.type) is object
        is_plain = is_plain and all(known.get((owner.type, str(key))) is ABSENT for key in attributes.entries)
        for key, item in attributes.entries.items():
            if is_plain:
                self._call(object.__setattr__, name, self.constant(key), self.expression(item))
            else:
                spelled = self.expression(storage.from_key(self._tx, key))
                self.lines.append(f"{self.expression(attributes)}[{spelled}] = {self.expression(item)}")

    def _fields_to_set(self, value: Object) -> dict[str, Any]:
        if value.type is types.CellType or issubclass(value.type, BaseException):
            # Setting the cause also sets `__suppress_context__`, so that comes last.
            names = sorted(value.fields, key=lambda name: name == "__suppress_context__")
            return {
                name: find_in_mro(native_base(value.type).__mro__, name, None) for name in names
            } | value.written_fields
        return value.written_fields

    def _fill_list(self, name: str, value: ListValue) -> None:
        base = storage.base_of(value)
        if base is deque and value.fields["maxlen"] is not NONE:
            self._call(deque.__init__, name, "()", self.expression(value.fields["maxlen"]))
        if value.items:
            self._call(base.extend, name, self._listing(value.items))

    def _spell_dict(self, value: Value) -> str:
        assert isinstance(value, DictValue)
        pairs = ((storage.from_key(self._tx, key), item) for key, item in value.entries.items())
        return "{" + ", ".join(f"{self.expression(key)}: {self.expression(item)}" for key, item in pairs) + "}"

    def _fill_dict(self, name: str, value: DictValue) -> None:
        base = storage.base_of(value)
        for key, item in value.entries.items():
            spelled = self.expression(storage.from_key(self._tx, key))
            if value.type is dict:
                self.lines.append(f"{name}[{spelled}] = {self.expression(item)}")
            else:
                self._call(base.__setitem__, name, spelled, self.expression(item))
