"""Writes the Python code that ends a segment: it builds the values that live on, and replays the side effects.

Everything from outside arrives as a parameter, read before the code starts, and constants arrive through its
namespace. So no replayed write can disturb a read, and no text of the user's becomes code.
"""

from __future__ import annotations

import ctypes
import functools
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable
from typing import Any

from framejit.guards.sources import Computed, Source
from framejit.support.type_facts import C_CALLABLES, find_in_mro, is_immutable_class, native_base
from framejit.tracer import scalars
from framejit.tracer.builtin import storage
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
    Scalar,
    SetValue,
    TensorValue,
    TupleValue,
    Value,
)

_set_handled = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyErr_SetHandledException", ctypes.pythonapi))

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
}
_MADE_EMPTY = (object, list, dict, OrderedDict, defaultdict, set, types.SimpleNamespace)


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


def _delete_field(descriptor: Any, owner: object) -> None:
    descriptor.__set__(owner, None)  # it may or may not be empty already
    descriptor.__delete__(owner)


class Rebuilder:
    def __init__(self, tx: Tracer) -> None:
        self._tx = tx
        self.parameters: dict[Source, str] = {}
        self.namespace: dict[str, Any] = {}
        self.outputs: dict[TensorValue | Scalar, str] = {}
        self.lines: list[str] = []
        self._names: dict[Value, str] = {}
        self._unfilled: deque[Object] = deque()
        self._escaping: list[Object] = []

    def finish(self, roots: Iterable[Value]) -> list[str]:
        """Write the code, and give an expression for each of `roots`."""
        tx = self._tx
        expressions = [self.expression(root) for root in roots]
        self._unfilled += tx.changed
        for function, args in tx.effects:
            self._call(function, *map(self.expression, args))
        for function, args in tx.graph.entry_modes.calls_to_reach(tx.graph.modes):
            self._call(function, *map(self.constant, args))
        if tx.handled is not None and tx.handled.source != tx.outer_exception.source:
            self._call(_set_handled, self.expression(tx.handled))
        while self._unfilled:
            self._fill(self._unfilled.popleft())
        if self._escaping:
            raise Escapes(min(self._escaping, key=lambda value: value.born))
        return expressions

    def constant(self, value: Any) -> str:
        name = f"constant{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def parameter(self, source: Source) -> str:
        return self.parameters.setdefault(source, f"input{len(self.parameters)}")

    def expression(self, value: Value) -> str:
        if isinstance(value, Constant):
            return self.constant(value.value)
        if isinstance(value, Scalar):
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

    def _output(self, value: TensorValue | Scalar) -> str:
        return self.outputs.setdefault(value, f"output{len(self.outputs)}")

    def _spell_call(self, function: Any, *args: str) -> str:
        return f"{self.constant(function)}({', '.join(args)})"

    def _call(self, function: Any, *args: str) -> None:
        self.lines.append(self._spell_call(function, *args))

    def _listing(self, values: Iterable[Value]) -> str:
        return "(" + "".join(f"{self.expression(value)}, " for value in values) + ")"

    def _keys(self, keys: Iterable[Hashable]) -> str:
        return self._listing(storage.from_key(self._tx, key) for key in keys)

    def _create(self, value: Object) -> str:
        """An expression for the object. A mutable one is made empty and filled later, which allows cycles."""
        kind, fields = value.type, value.fields
        keys = value.entries if isinstance(value, DictValue) else value.keys if isinstance(value, SetValue) else None
        if any(type(key) is not str and storage.runs_users_code(self._tx, key) for key in keys or ()):
            return self._escape(value)
        if isinstance(value, TensorValue):
            return self._output(value)
        if isinstance(value, DictValue) and value.owner is not None:
            return self._spell_call(storage.real_instance_dict, self.expression(value.owner))
        if kind is types.MethodType and fields["__func__"].type in C_CALLABLES - {types.BuiltinFunctionType}:
            return self._spell_call(_bind_native, *map(self.expression, (fields["__func__"], fields["__self__"])))
        if kind is types.FunctionType and _is_polyfill(fields["__code__"]):
            return self._escape(value)  # it stands for an object of another type
        if kind in _CONSTRUCTOR_FIELDS and fields:
            return self._spell_call(kind, *(self.expression(fields[name]) for name in _CONSTRUCTOR_FIELDS[kind]))
        if native_base(kind) is functools.partial:
            parts = (self._tx.class_value(kind), fields["func"], fields["args"])
            return self._spell_call(_make_partial, *map(self.expression, parts))
        if kind is types.CellType:
            return self._spell_call(kind)
        if "viewed" in fields:
            mapping = OrderedDict if kind.__name__.startswith("odict") else dict
            return self._spell_call(getattr(mapping, kind.__name__.split("_")[1]), self.expression(fields["viewed"]))
        return self._create_instance(value)

    def _create_instance(self, value: Object) -> str:
        base: Any = native_base(value.type)
        if isinstance(value, TupleValue):
            contents = [self._listing(value.items or ())]
            if value.type is tuple:
                return contents[0]
        elif "payload" in value.fields:
            contents = [self.expression(value.fields["payload"])]
        elif isinstance(value, SetValue) and base is frozenset:
            contents = [self._keys(value.keys or ())]
        elif isinstance(value, ClassValue) or "entered" in value.fields:
            return self._escape(value.fields.get("entered", value))
        elif base in _MADE_EMPTY or base is deque or (issubclass(base, BaseException) and "args" in value.fields):
            contents = []
        else:
            return self._escape(value)
        if value.type in (list, dict):
            return "[]" if value.type is list else "{}"
        return self._spell_call(base.__new__, self.expression(self._tx.class_value(value.type)), *contents)

    def _escape(self, value: Value) -> str:
        assert isinstance(value, Object)
        self._escaping.append(value)
        return "None"

    def _fill(self, value: Object) -> None:
        """Give a new object its contents, or an outside object its changes."""
        name, is_new = self.expression(value), value.source is None
        if isinstance(value, ListValue):
            self._fill_list(name, value)
        elif isinstance(value, DictValue) and value.owner is None:
            self._fill_dict(name, value)
        elif isinstance(value, SetValue) and issubclass(value.type, set) and (is_new or value.edits):
            keys = value.keys or set()
            if removed := [key for key in value.original if key not in keys]:
                self._call(set.difference_update, name, self._keys(removed))
            self._call(set.update, name, self._keys(keys.difference(value.original) if value.original else keys))
        elif isinstance(value, ClassValue) and not is_new:
            for key, member in value.members.items():
                self._call(type.__setattr__, name, self.constant(key), self.expression(member))
        for field, descriptor in self._fields_to_set(value).items():
            if value.fields[field] is not ABSENT:
                self._call(descriptor.__set__, name, self.expression(value.fields[field]))
            elif not is_new:
                self._call(_delete_field, self.constant(descriptor), name)
        if is_new and native_base(value.type) is functools.partial:
            self.lines.append(f"{name}.keywords.update({self._spell_dict(value.fields['keywords'])})")
        if is_new and value.attributes is not None:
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
        if value.source is None and (value.type is types.CellType or issubclass(value.type, BaseException)):
            # Setting the cause also sets `__suppress_context__`, so that comes last.
            names = sorted(value.fields, key=lambda name: name == "__suppress_context__")
            return {name: find_in_mro(value.type.__mro__, name, None) for name in names} | value.written_fields
        return value.written_fields

    def _fill_list(self, name: str, value: ListValue) -> None:
        base = deque if issubclass(value.type, deque) else list
        is_new = value.source is None
        if is_new and base is deque and value.fields["maxlen"] is not NONE:
            self._call(deque.__init__, name, "()", self.expression(value.fields["maxlen"]))
        if items := (value.items if is_new or value.rewritten else value.appended):
            contents = self._listing(items)
        if value.rewritten and not is_new:
            self._call(base.clear, name)
        if items:
            self._call(base.extend, name, contents)

    def _spell_dict(self, value: Value) -> str:
        assert isinstance(value, DictValue)
        pairs = ((storage.from_key(self._tx, key), item) for key, item in value.entries.items())
        return "{" + ", ".join(f"{self.expression(key)}: {self.expression(item)}" for key, item in pairs) + "}"

    def _fill_dict(self, name: str, value: DictValue) -> None:
        base = OrderedDict if issubclass(value.type, OrderedDict) else dict
        whole = value.source is None or value.rewritten
        if value.rewritten and value.source is not None:
            self._call(base.clear, name)
        for key, deleted in (dict.fromkeys(value.entries, False) if whole else value.changes).items():
            spelled, item = self.expression(storage.from_key(self._tx, key)), value.entries.get(key, ABSENT)
            if deleted:
                self.lines.append(f"if {self._spell_call(dict.__contains__, name, spelled)}:")
                self.lines.append("    " + self._spell_call(base.__delitem__, name, spelled))
            if item is not ABSENT and value.type is dict:
                self.lines.append(f"{name}[{spelled}] = {self.expression(item)}")
            elif item is not ABSENT:
                self._call(base.__setitem__, name, spelled, self.expression(item))
