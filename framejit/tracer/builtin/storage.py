"""Reads and writes the contents of built-in containers, ignoring any overrides. Reading guards what it used."""

from __future__ import annotations

import ctypes
import enum
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable
from typing import Any

import torch

from framejit.guards.kinds import Equals, Is, KeysAre, LengthIs
from framejit.guards.sources import MISSING, Computed, Item, Source
from framejit.support.type_facts import C_METHODS, IDENTITY_CONSTANTS, is_value_constant
from framejit.tracer import breaks, constants, scalars
from framejit.tracer.protocols import attributes, calls, operators
from framejit.tracer.state import Tracer
from framejit.variables import (
    ABSENT,
    NONE,
    Address,
    ClassValue,
    Constant,
    DictValue,
    ListValue,
    Object,
    ObjectKey,
    Scalar,
    SetValue,
    TensorValue,
    TupleValue,
    Unread,
    Value,
)

PLAIN_CONTAINERS = frozenset({tuple, torch.Size, list, dict, OrderedDict, defaultdict})
MAX_LENGTH = 100_000  # of an outside container that is read whole

_generic_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


def real_instance_dict(real: object) -> Any:
    return _generic_dict(ctypes.py_object(real), None)  # bare, ctypes would ask for its `__class__`


def _base(container: Object) -> Any:
    return next(
        base for base in (list, tuple, OrderedDict, dict, deque, set, frozenset) if issubclass(container.type, base)
    )


def _real_length(container: Object) -> int:
    length: int = _base(container).__len__(container.real)
    return length


def _require_short(container: Object) -> None:
    if _real_length(container) > MAX_LENGTH:
        raise breaks.LIMIT(f"`{container.source}` has more than {MAX_LENGTH:,} items")


def _is_safe_to_walk(ordered: OrderedDict[Any, Any]) -> bool:
    """Walking one hashes its keys, and fails if it was changed through `dict`'s methods."""
    try:
        keys = dict.keys(ordered)
        is_safe = all(_is_native_hasher(type(key).__hash__) for key in keys)
        return is_safe and len(list(OrderedDict.values(ordered))) == len(keys)
    except KeyError:
        return False


def _is_native_hasher(hasher: Any) -> bool:
    return type(hasher) in C_METHODS or hasher is enum.Enum.__hash__ or hasher is torch.Tensor.__hash__


def _snapshot(container: Object, method: str = "__iter__") -> tuple[Source, tuple[Any, ...]]:
    """The items of an outside container that cannot be indexed, as a tuple."""
    _require_short(container)
    if _base(container) is OrderedDict and not _is_safe_to_walk(container.real):
        raise breaks.OPAQUE_OBJECT(f"the keys of `{container.source}`")
    iterate = getattr(_base(container), method)
    source = Computed(tuple, Computed(iterate, container.source, template="{}"), template="tuple({})")
    return source, tuple(iterate(container.real))


def _unread_items(tx: Tracer, source: Source, reals: tuple[Any, ...]) -> list[Value]:
    tx.guard(LengthIs(source, len(reals)))
    return [Unread(Item(source, position), real) for position, real in enumerate(reals)]


def length(tx: Tracer, container: Object) -> Value:
    """The number of items. That of an outside container stays open."""
    if isinstance(container, DictValue):
        untouched = not container.complete and not container.changes
    else:
        assert isinstance(container, (TupleValue, ListValue, SetValue))
        untouched = (container.keys if isinstance(container, SetValue) else container.items) is None
    if not untouched:
        if isinstance(container, (TupleValue, ListValue)):
            return Constant(len(items(tx, container)))
        return Constant(len(entries(tx, container) if isinstance(container, DictValue) else members(tx, container)))
    counted = tx.query(
        len if container.type is _base(container) else _base(container).__len__, container, template="len({})"
    )
    if isinstance(container, ListValue) and container.appended:
        counted, most = operators.binary(tx, "add", counted, Constant(len(container.appended))), limit(tx, container)
        return counted if most is None else scalars.compute(tx, min, counted, Constant(most))
    return counted


def is_empty(tx: Tracer, container: Object) -> bool:
    if container.source is not None and container not in tx.changed and not _real_length(container):
        tx.guard(LengthIs(container.source, 0))
        return True
    return not scalars.truth(tx, length(tx, container))


# Sequences


def items(tx: Tracer, sequence: TupleValue | ListValue) -> list[Value]:
    """All the items, some perhaps unread. To change the list, call `rewrite` instead."""
    if sequence.items is None:
        assert sequence.source is not None
        source, reals = _snapshot(sequence)
        if isinstance(sequence, ListValue):
            tx.require_steady(sequence.source, len(reals), f"the length of `{sequence.source}`")
        sequence.items = _unread_items(tx, source if _base(sequence) is deque else sequence.source, reals)
        if isinstance(sequence, ListValue):
            sequence.items = list(deque(sequence.items + sequence.appended, limit(tx, sequence)))
    return sequence.items


def limit(tx: Tracer, sequence: ListValue) -> int | None:
    """A deque's `maxlen`."""
    return constants.unwrap(tx, attributes.field(tx, sequence, "maxlen")) if _base(sequence) is deque else None


def peek(tx: Tracer, sequence: TupleValue | ListValue, position: Value) -> Value | None:
    """One item of an outside list or tuple, with no guard on its length or the position. None if that can't be."""
    if sequence.source is None or sequence in tx.changed or _base(sequence) is deque:
        return None
    if isinstance(position, Scalar) and scalars.is_open(position) and not position.depends_on_data:
        at = position.hint
        source: Source = Computed(
            _base(sequence).__getitem__, sequence.source, scalars.source_of(tx, position), template="{}[{}]"
        )
    else:
        at = constants.unwrap(tx, position)
        source = Item(sequence.source, at)
    if not -_real_length(sequence) <= at < _real_length(sequence) or (
        at < 0 and isinstance(source, Item) and sequence.items
    ):
        return None
    if at < 0 and isinstance(source, Item):
        source = Computed(_base(sequence).__getitem__, sequence.source, at, template="{}[{}]")
    return tx.read(source, _base(sequence).__getitem__(sequence.real, at))


def append(tx: Tracer, sequence: ListValue, item: Value) -> None:
    tx.write_to(sequence)
    sequence.edits += 1
    if sequence.source is not None:
        sequence.appended.append(item)
    if sequence.items is not None:
        sequence.items.append(item)


def rewrite(tx: Tracer, sequence: ListValue) -> list[Value]:
    """The items, for the caller to change in any way."""
    contents = items(tx, sequence)
    tx.write_to(sequence)
    sequence.rewritten = True
    sequence.edits += 1
    return contents


def new_slice(tx: Tracer, start: Value, stop: Value, step: Value = NONE) -> Object:
    return tx.new_object(slice, start=start, stop=stop, step=step)


def bounds(tx: Tracer, value: Value) -> list[Value]:
    """The start, stop and step of a slice or range."""
    return [attributes.get_attribute(tx, value, name) for name in ("start", "stop", "step")]


# Keys


def _is_constant_key(real: Any) -> bool:
    if type(real) is tuple:
        return all(map(_is_constant_key, real))
    return (is_value_constant(real) and real == real) or type(real) in IDENTITY_CONSTANTS or type(real) is type


def compares_by_identity(tx: Tracer, value: Value) -> bool:
    equals = attributes.lookup(tx, value.type, "__eq__")
    return isinstance(value, (TensorValue, Address)) or (isinstance(equals, Constant) and equals.value is object.__eq__)


def to_key(tx: Tracer, value: Value) -> Hashable:
    """What stands for `value` in a real dict or set."""
    value = tx.realize(value)
    if isinstance(value, (Constant, Scalar)):
        key: Hashable = constants.unwrap(tx, value)
        return key
    if isinstance(value, ClassValue) and value.type is type:
        return value.real  # type: ignore[no-any-return]
    if isinstance(value, TupleValue) and value.type is tuple:
        key = tuple(to_key(tx, item) for item in items(tx, value))
        tx.tuple_keys[id(key)] = key, value
        return key
    if isinstance(value, SetValue) and value.type is frozenset:
        return frozenset(members(tx, value))
    if not _has_native_hash(tx, value) and compares_by_identity(tx, value):
        _call_hash(tx, attributes.special(tx, value, "__hash__"), [])  # it may raise, but identity decides
    if value not in tx.object_keys:
        assert isinstance(value, Object)
        if attributes.lookup(tx, value.type, "__hash__") is NONE:
            constants.fail_as(tx, lambda key: {key: None}, value)
        if not compares_by_identity(tx, value):
            hashed = constants.unwrap(tx, _call_hash(tx, Constant(hash), [value]))
            return ObjectKey(value, hashed, lambda other: operators.equal(tx, value, from_key(tx, other)))
        if value.source is not None:
            tx.compared[value] = None
        tx.object_keys[value] = ObjectKey(value, len(tx.object_keys))
    return tx.object_keys[value]


def _call_hash(tx: Tracer, function: Value, args: list[Value]) -> Value:
    """CPython reuses stored hashes where the tracer asks again, so asking must have no effect."""
    writes = tx.writes
    hashed = calls.call(tx, function, args)
    if tx.writes != writes:
        raise breaks.OPAQUE_OBJECT("a key whose `__hash__` has side effects")
    return hashed


def runs_users_code(tx: Tracer, key: Hashable) -> bool:
    """Whether storing it in a real dict or set would call a `__hash__` or `__eq__` of the user's."""
    if isinstance(key, ObjectKey):
        equals = attributes.lookup(tx, key.value.type, "__eq__")
        return isinstance(equals, Object) or not _has_native_hash(tx, key.value)
    return isinstance(key, (tuple, frozenset)) and any(runs_users_code(tx, part) for part in key)


def hash_of_key(key: Hashable) -> int:
    """The hash that eager would see, which an object compared by identity does not have yet."""
    pending = [key]
    while pending:
        part = pending.pop()
        if isinstance(part, ObjectKey) and part.equals is None:
            raise breaks.OPAQUE_OBJECT("a hash that depends on an object's address")
        pending += part if isinstance(part, (tuple, frozenset)) else ()
    return hash(key)


def from_key(tx: Tracer, key: Any) -> Value:
    if isinstance(key, ObjectKey):
        return key.value
    if type(key) is tuple:
        if id(key) not in tx.tuple_keys:
            tx.tuple_keys[id(key)] = key, tx.new_tuple([from_key(tx, part) for part in key])
        return tx.tuple_keys[id(key)][1]
    return constants.wrap(tx, key)


def _read_keys(tx: Tracer, container: Object) -> tuple[Hashable, ...]:
    source, reals = _snapshot(container)
    if not all(map(_is_constant_key, reals)):
        return tuple(to_key(tx, item) for item in _unread_items(tx, source, reals))
    assert container.source is not None
    tx.guard(KeysAre(container.source, reals) if isinstance(container, DictValue) else Equals(source, reals))
    return reals


# Dicts


def _stored(mapping: dict[Any, Any], key: Any) -> Any:
    return dict.get(mapping, key, MISSING)


def get_entry(tx: Tracer, mapping: DictValue, key: Hashable, *, read: bool = False, label: str | None = None) -> Value:
    """The value for a key, or ABSENT. Unless `read`, it may be left unread."""
    value = mapping.entries.get(key)
    if value is None:
        if mapping.complete:
            return ABSENT
        assert mapping.source is not None
        if type(key) is str or _is_constant_key(key):
            source: Source = Item(mapping.source, key, label)
            real = _stored(mapping.real, key)
        elif isinstance(key, ObjectKey) and key.equals is None and _has_native_hash(tx, key.value):
            assert isinstance(key.value, Object)
            if key.value.source is None:
                return ABSENT
            source = Computed(_stored, mapping.source, key.value.source, template="{}[{}]")
            real = _stored(mapping.real, key.value.real)
        else:
            entries(tx, mapping)
            return get_entry(tx, mapping, key, read=read)
        value = mapping.entries[key] = tx.read(source, real) if read else tx.guard_presence(source, real)
    return tx.realize(value) if read else value


def _has_native_hash(tx: Tracer, value: Value) -> bool:
    """Whether a guard may hash it: guards run none of the user's code."""
    hasher = attributes.lookup(tx, value.type, "__hash__")
    return not isinstance(hasher, Object) or _is_native_hasher(hasher.real)


def entries(tx: Tracer, mapping: DictValue) -> dict[Hashable, Value]:
    """All the entries in order, some values perhaps unread. Change them only through `set_entry`."""
    if not mapping.complete:
        assert mapping.source is not None
        whole: dict[Hashable, Value] = {}
        keys = _read_keys(tx, mapping)
        values_source, reals = _snapshot(mapping, "values")
        for position, (key, real) in enumerate(zip(keys, reals, strict=True)):
            source = Item(mapping.source, key) if _is_constant_key(key) else Item(values_source, position)
            whole[key] = Unread(source, real)
        for key, deleted in mapping.changes.items():
            if deleted:
                whole.pop(key, None)
            if mapping.entries[key] is not ABSENT:
                whole[key] = mapping.entries[key]
        mapping.entries, mapping.complete = whole, True
    return mapping.entries


def set_entry(tx: Tracer, mapping: DictValue, key: Hashable, value: Value) -> None:
    """Store a value. ABSENT deletes."""
    tx.write_to(mapping)
    if mapping.source is not None:
        if type(key) is not str and runs_users_code(tx, key):
            raise breaks.OPAQUE_OBJECT(
                f"a change to `{mapping.source}` under a key with its own `__hash__` or `__eq__`"
            )
        if not mapping.complete and not _is_constant_key(key):
            get_entry(tx, mapping, key)  # completes the dict if the key may equal one of another type
        removed_now = value is ABSENT
        if removed_now or (mapping.changes.get(key) and mapping.entries.get(key, ABSENT) is ABSENT):
            mapping.changes.pop(key, None)  # a key that comes back goes to the end
            mapping.changes[key] = True
        else:
            mapping.changes.setdefault(key, False)
    if value is ABSENT and mapping.complete:
        mapping.entries.pop(key, None)
    else:
        mapping.entries[key] = value


def replace_entries(tx: Tracer, mapping: DictValue, replacement: dict[Hashable, Value]) -> None:
    tx.write_to(mapping)
    mapping.entries, mapping.complete, mapping.rewritten = replacement, True, True


# Sets


def members(tx: Tracer, container: SetValue) -> set[Hashable]:
    """The keys. To change them, call `edit` instead."""
    if container.keys is None:
        container.original = _read_keys(tx, container)
        container.keys = set(container.original)
    return container.keys


def ordered_members(tx: Tracer, container: SetValue) -> list[Hashable]:
    keys = members(tx, container)
    if container.source is None:
        return list(keys)
    if container.edits and len(keys) > 1:
        raise breaks.OPAQUE_OBJECT("the order of a set that the traced code has changed")
    return list(keys if container.edits else container.original)


def has_member(tx: Tracer, container: SetValue, key: Hashable) -> bool:
    if container.keys is None and _is_constant_key(key):
        contains = _base(container).__contains__
        found: bool = contains(container.real, key)
        tx.guard(Is(Computed(contains, container.source, key, template="({1} in {0})"), found))
        return found
    return key in members(tx, container)


def edit(tx: Tracer, container: SetValue) -> set[Hashable]:
    keys = members(tx, container)
    if any(runs_users_code(tx, key) for key in container.original):
        raise breaks.OPAQUE_OBJECT(f"a change to `{container.source}`, whose members have their own `__hash__`")
    tx.write_to(container)
    container.edits += 1
    return keys
