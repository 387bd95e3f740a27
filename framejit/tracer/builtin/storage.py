"""Reads and writes the contents of built-in containers, ignoring any overrides. Reading guards what it used."""

from __future__ import annotations

import ctypes
import operator
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable
from typing import Any

import torch

from framejit.guards.kinds import Equals, KeysAre, LengthIs
from framejit.guards.sources import MISSING, Computed, Item, Member, Source
from framejit.support.type_facts import find_in_mro
from framejit.tracer import breaks
from framejit.tracer.builtin.keys import (
    MOST_OPEN,
    has_steady_hash,
    if_changing,
    is_constant_key,
    is_native_hasher,
    open_key,
    runs_users_code,
    tell_apart,
)
from framejit.tracer.handlers import handler_for
from framejit.tracer.journal import reading_step, step_unless_own
from framejit.tracer.state import Tracer
from framejit.variables import (
    ABSENT,
    NONE,
    ClassValue,
    Constant,
    DictValue,
    ListValue,
    Object,
    ObjectKey,
    OpenKey,
    ScalarValue,
    SetStep,
    SetValue,
    TupleValue,
    Unread,
    Value,
)

PLAIN_CONTAINERS = frozenset({tuple, torch.Size, list, dict, OrderedDict, defaultdict})
MUTABLE_CONTAINERS = (list, deque, set, dict)
_BASES = (list, tuple, OrderedDict, dict, deque, set, frozenset)
MAX_LENGTH = 100_000  # of an outside container that is read whole
_MOST_READ_FOR_ONE = 500  # of its items. Past this, checking them all takes longer than starting another segment.

_generic_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


def real_instance_dict(real: object) -> Any:
    return _generic_dict(ctypes.py_object(real), None)  # bare, ctypes would ask for its `__class__`


def base_of(container: Object) -> Any:
    kind = container.type
    return kind if type(kind) is type and kind in _BASES else next(base for base in _BASES if issubclass(kind, base))


def _fixed(tx: Tracer, value: Value) -> Any:
    assert isinstance(value, (Constant, ScalarValue))
    return value.value if isinstance(value, Constant) else tx.settle(value)


def _derived(tx: Tracer, function: Any, count: Value, other: int, template: str) -> Value:
    """Arithmetic on a length, which stays open."""
    if not isinstance(count, ScalarValue) or count.settled:
        return Constant(function(_fixed(tx, count), other))
    return tx.read(Computed(function, count.source, other, template=template), function(count.hint, other))


def _field(tx: Tracer, owner: Value, kind: type, name: str) -> Value:
    if isinstance(owner, Constant):
        return NONE if (real := getattr(owner.value, name)) is None else Constant(real)
    assert isinstance(owner, Object)
    if name not in owner.fields:
        assert owner.source is not None
        owner.fields[name] = tx.read(Member(owner.source, vars(kind)[name]), vars(kind)[name].__get__(owner.real))
    return tx.realize(owner.fields[name])


def _contents(container: Object) -> Any:
    """A copy, made at the first look, so that all of one trace sees the same items whatever other threads do."""
    if container.contents is None:
        base, real = base_of(container), container.real
        is_short = base.__len__(real) <= MAX_LENGTH
        if is_short and base in (list, deque):
            real = base(base.__iter__(real))
        elif is_short and base is dict and find_in_mro(type(real).__mro__, "__iter__", None) is dict.__iter__:
            real = dict.copy(real)
        elif is_short and base is OrderedDict:
            real = _ordered_copy(real)
        container.contents = real
    return container.contents


def _real_length(container: Object) -> int:
    length: int = base_of(container).__len__(_contents(container))
    return length


def _require_short(container: Object) -> None:
    if _real_length(container) > MAX_LENGTH:
        raise breaks.LIMIT(f"`{container.source}` has more than {MAX_LENGTH:,} items")


def _ordered_copy(real: OrderedDict[Any, Any]) -> OrderedDict[Any, Any]:
    """A copy, or else `real`. Walking one hashes its keys, and fails if it was changed through `dict`'s methods."""
    if not all(is_native_hasher(type(key).__hash__) for key in list(dict.keys(real))):
        return real
    views: list[Any] = [OrderedDict.items(real), dict.keys(real)]
    try:
        pairs, keys = map(list, views)  # with no switch of threads
    except KeyError:
        return real
    return OrderedDict(pairs) if len(pairs) == len(keys) else real


def _snapshot(container: Object, method: str = "__iter__") -> tuple[Source, tuple[Any, ...]]:
    """The items of an outside container that cannot be indexed, as a tuple."""
    _require_short(container)
    if base_of(container) is OrderedDict and _contents(container) is container.real:
        raise breaks.OPAQUE_OBJECT(f"the keys of `{container.source}`")
    return snapshot_source(container, method), tuple(getattr(base_of(container), method)(_contents(container)))


def snapshot_source(container: Object, method: str) -> Source:
    iterator = Computed(getattr(base_of(container), method), container.source, template="{}")
    return Computed(tuple, iterator, template="tuple({})")


def length_source(container: Object) -> Source:
    base = base_of(container)
    return Computed(len if container.type is base else base.__len__, container.source, template="len({})")


def is_read_whole(container: Object) -> bool:
    if isinstance(container, DictValue):
        return container.complete
    assert isinstance(container, (TupleValue, ListValue, SetValue))
    return (container.keys if isinstance(container, SetValue) else container.items) is not None


def _unread_items(tx: Tracer, source: Source, reals: tuple[Any, ...]) -> list[Value]:
    tx.guard(LengthIs(source, len(reals)))
    return [Unread(Item(source, position), real) for position, real in enumerate(reals)]


@reading_step
def length(tx: Tracer, container: Object) -> Value:
    """The number of items. That of an outside container stays open."""
    tx.note_read(container)
    if isinstance(container, DictValue) and (container.complete or container.changes):
        return Constant(len(entries(tx, container)))
    if isinstance(container, SetValue) and (container.keys is not None or container.changes):
        return Constant(len(members(tx, container)))
    if isinstance(container, (TupleValue, ListValue)) and container.items is not None:
        return Constant(len(container.items))
    counted = tx.read(length_source(container), _real_length(container))
    if isinstance(container, ListValue) and (container.appended or any(container.popped)):
        counted = _derived(tx, operator.add, counted, len(container.appended) - sum(container.popped), "({} + {})")
        if (most := limit(tx, container)) is not None:
            return _derived(tx, min, counted, most, "min({}, {})")
    return counted


@reading_step
def is_empty(tx: Tracer, container: Object) -> bool:
    if container.source is not None and container not in tx.changed and not _real_length(container):
        tx.note_read(container)
        tx.guard(LengthIs(container.source, 0))
        return True
    return not _fixed(tx, _derived(tx, operator.ne, length(tx, container), 0, "({} != {})"))


# Sequences


@reading_step
def items(tx: Tracer, sequence: TupleValue | ListValue) -> list[Value]:
    """All the items, some perhaps unread. Any change to the list needs a call of `log`."""
    tx.note_read(sequence)
    if sequence.items is None:
        assert sequence.source is not None
        source, reals = _snapshot(sequence)
        if isinstance(sequence, ListValue) or len(reals) > MOST_OPEN:  # a short tuple has few lengths
            tx.require_steady(sequence.source, len(reals), f"the length of `{sequence.source}`")
        sequence.items = _unread_items(tx, source if base_of(sequence) is deque else sequence.source, reals)
        if isinstance(sequence, ListValue):
            kept = sequence.items[sequence.popped[0] : len(reals) - sequence.popped[1]]
            sequence.items = list(deque(kept + sequence.appended, limit(tx, sequence)))
    return sequence.items


def limit(tx: Tracer, sequence: ListValue) -> int | None:
    """A deque's `maxlen`."""
    return _fixed(tx, _field(tx, sequence, deque, "maxlen")) if base_of(sequence) is deque else None


@step_unless_own
def peek(tx: Tracer, sequence: TupleValue | ListValue, position: Value) -> Value | None:
    """One item of an outside sequence, with no guard on its length or the position. None if that can't be."""
    if sequence.source is None:
        return None
    if sequence in tx.changed:
        return _peek_after_changes(tx, sequence, position)
    if isinstance(position, ScalarValue) and not position.settled and not position.depends_on_data:
        at = position.hint
        index = position.source or tx.graph.expression_source(position.example)
        source: Source = Computed(base_of(sequence).__getitem__, sequence.source, index, template="{}[{}]")
    else:
        at = _fixed(tx, position)
        source = Item(sequence.source, at)
    is_inside = -_real_length(sequence) <= at < _real_length(sequence)
    if not is_inside or (at < 0 and isinstance(source, Item) and sequence.items):
        return None
    if (at < 0 or base_of(sequence) is deque) and isinstance(source, Item):
        source = Computed(base_of(sequence).__getitem__, sequence.source, at, template="{}[{}]")
    _note_peek(tx, sequence, base_of(sequence).__getitem__, source.arguments[1] if isinstance(source, Computed) else at)
    return tx.read(source, base_of(sequence).__getitem__(_contents(sequence), at))


def _peek_after_changes(tx: Tracer, sequence: TupleValue | ListValue, position: Value) -> Value | None:
    if not isinstance(sequence, ListValue) or sequence.items is not None:
        return None
    if isinstance(position, Constant) and 0 < -position.value <= len(sequence.appended):
        most = limit(tx, sequence)
        return tx.realize(sequence.appended[position.value]) if most is None or -position.value <= most else None
    if _real_length(sequence) > _MOST_READ_FOR_ONE and not tx.policy.fullgraph:
        raise breaks.Cut(tx.step, runs_instruction=False)  # in the next segment it is unchanged
    return None


def _note_peek(tx: Tracer, container: Object, method: Any, key: Any) -> None:
    if isinstance(container, (ListValue, SetValue)):
        tx.note_read(container)
        container.peeks += () if (method, key) in container.peeks else ((method, key),)


def pop_unread(tx: Tracer, sequence: ListValue, *, from_start: bool) -> Value | None:
    """Take an item off one end of an outside queue, with no guard on its exact length. None if that can't be."""
    if sequence.items is not None or (sequence.appended and limit(tx, sequence) is not None):
        return None
    if sequence.appended and not from_start:
        log(tx, sequence, "pop")
        return tx.realize(sequence.appended.pop())
    (first, last), get = sequence.popped, base_of(sequence).__getitem__
    count = tx.read(length_source(sequence), _real_length(sequence))
    if not _fixed(tx, _derived(tx, operator.gt, count, first + last, "({} > {})")):
        return None
    at, sequence.popped = (first, (first + 1, last)) if from_start else (-1 - last, (first, last + 1))
    _note_peek(tx, sequence, get, at)
    item = tx.read(Computed(get, sequence.source, at, template="{}[{}]"), get(_contents(sequence), at))
    log(tx, sequence, *(("pop",) if not from_start else ("popleft",) if get is deque.__getitem__ else ("pop", 0)))
    return item


@step_unless_own
def append(tx: Tracer, sequence: ListValue, item: Value) -> None:
    log(tx, sequence, "append", item)
    (sequence.appended if sequence.items is None else sequence.items).append(item)
    if sequence.items is not None and (most := limit(tx, sequence)) is not None:
        del sequence.items[: max(0, len(sequence.items) - most)]


def log(tx: Tracer, sequence: ListValue, method: str, *args: Any) -> None:
    """Note a call that changes the items. On an outside sequence the segment will make the same call."""
    tx.write_to(sequence)
    sequence.edits += 1
    if sequence.source is None:
        return
    calls = sequence.operations
    # What the trace puts in and takes out again need not be built.
    if (method, args) == ("pop", ()) and calls and calls[-1][0] == "append" and limit(tx, sequence) is None:
        calls.pop()
        return
    if method in ("clear", "__delitem__", "__setitem__"):
        tx.drop([*base_of(sequence).__iter__(sequence.real)])
    if method == "clear":
        calls.clear()
    elif (
        method == "__setitem__"
        and calls
        and type(args[0]) is int
        and (calls[-1][0], *calls[-1][1][:1]) == (method, args[0])
    ):
        calls.pop()
    calls.append((method, args))
    tx.note_write(sequence, takes=method in ("pop", "popleft", "clear", "__delitem__") or slice in map(type, args))


def new_slice(tx: Tracer, start: Value, stop: Value, step: Value = NONE) -> Object:
    return tx.new_object(slice, start=start, stop=stop, step=step)


def bounds(tx: Tracer, value: Value) -> list[Value]:
    """The start, stop and step of a slice or range."""
    return [_field(tx, value, value.type, name) for name in ("start", "stop", "step")]


# Keys


def to_key(tx: Tracer, value: Value) -> Hashable:
    """What stands for `value` in a real dict or set."""
    value = tx.realize(value)
    if isinstance(value, (Constant, ScalarValue)):
        key: Hashable = _fixed(tx, value)
        return key
    if isinstance(value, ClassValue) and value.type is type:
        return value.real  # type: ignore[no-any-return]
    if isinstance(value, TupleValue) and value.type is tuple:
        key = tuple(to_key(tx, item) for item in items(tx, value))
        tx.tuple_keys[id(key)] = key, value
        return key
    if isinstance(value, SetValue) and value.type is frozenset:
        return frozenset(members(tx, value))
    key_of: Any = handler_for(ObjectKey)
    return key_of(tx, value)  # type: ignore[no-any-return]


def to_dict_key(tx: Tracer, value: Value) -> Hashable:
    """The same for `get_entry` and `set_entry`, which also take a number that stays open."""
    key = if_changing(tx, tx.realize(value))
    return to_key(tx, value) if key is None else key


def from_key(tx: Tracer, key: Any) -> Value:
    if isinstance(key, ObjectKey):
        return key.value
    if type(key) is OpenKey:
        return key.scalar
    if type(key) is tuple:
        if id(key) not in tx.tuple_keys:
            tx.tuple_keys[id(key)] = key, tx.new_tuple([from_key(tx, part) for part in key])
        return tx.tuple_keys[id(key)][1]
    if type(key) is frozenset:
        return new_set(tx, frozenset, key, set_step(None, "constant", key))
    return NONE if key is None else tx.class_value(key) if isinstance(key, type) else Constant(key)


def _read_keys(tx: Tracer, container: Object) -> tuple[Hashable, ...]:
    source, reals = _snapshot(container)
    if not all(map(is_constant_key, reals)):
        return tuple(to_key(tx, item) for item in _unread_items(tx, source, reals))
    assert container.source is not None
    is_numbered = isinstance(container, DictValue) and len(reals) <= MOST_OPEN and {*map(type, reals)} == {int}
    if is_numbered and tx.history.variety(container.source, "keys", reals) > 1:
        return tuple(open_key(tx.realize(item)) for item in _unread_items(tx, source, reals))  # type: ignore[arg-type]
    tx.guard(KeysAre(container.source, reals) if isinstance(container, DictValue) else Equals(source, reals))
    return reals


# Dicts


def entry_source(mapping: DictValue, key: Hashable, label: str | None = None) -> Source | None:
    """Where guards find the entry of an outside dict, if they can look this key up."""
    assert mapping.source is not None
    if type(key) is str or is_constant_key(key):
        return Item(mapping.source, key, label)
    if type(key) is OpenKey:
        return Computed(dict.get, mapping.source, key.scalar.source, MISSING, template="{}[{}]")
    if not isinstance(key, ObjectKey) or key.equals is not None or key.runs_python or key.value.source is None:
        return None
    return Computed(dict.get, mapping.source, key.value.source, MISSING, template="{}[{}]")


def _tell_apart(tx: Tracer, mapping: DictValue, key: Hashable) -> None:
    mapping.has_open_keys = True
    tell_apart(tx, key, [*mapping.entries, *mapping.changes])


@reading_step
def get_entry(tx: Tracer, mapping: DictValue, key: Hashable, *, read: bool = False, label: str | None = None) -> Value:
    """The value for a key, or ABSENT. Unless `read`, it may be left unread."""
    if mapping.has_open_keys or type(key) is OpenKey:
        _tell_apart(tx, mapping, key)
    if mapping.source is not None and key not in mapping.changes:
        tx.note_read(mapping, key)
    value = mapping.entries.get(key)
    if value is None:
        if mapping.complete:
            return ABSENT
        real_key = key
        if isinstance(key, ObjectKey) and key.equals is None and not key.runs_python:
            assert isinstance(key.value, Object)
            if key.value.source is None:
                return ABSENT
            real_key = key.value.real
        if (source := entry_source(mapping, key, label)) is None:
            entries(tx, mapping)
            return get_entry(tx, mapping, key, read=read)
        real = dict.get(mapping.real if mapping.contents is None else mapping.contents, real_key, MISSING)
        value = mapping.entries[key] = tx.read(source, real) if read else tx.guard_presence(source, real)
    return tx.realize(value) if read else value


@reading_step
def entries(tx: Tracer, mapping: DictValue) -> dict[Hashable, Value]:
    """All the entries in order, some values perhaps unread. Change them only through `set_entry`."""
    tx.note_read(mapping)
    if not mapping.complete:
        assert mapping.source is not None
        whole: dict[Hashable, Value] = {}
        keys = _read_keys(tx, mapping)
        values_source, reals = _snapshot(mapping, "values")
        for position, (key, real) in enumerate(zip(keys, reals, strict=True)):
            source = Item(mapping.source, key) if is_constant_key(key) else Item(values_source, position)
            whole[key] = Unread(source, real)
        mapping.has_open_keys |= OpenKey in map(type, keys)
        for key, deleted in mapping.changes.items():
            tell_apart(tx, key, keys if mapping.has_open_keys else ())
            if deleted:
                whole.pop(key, None)
            if mapping.entries[key] is not ABSENT:
                whole[key] = mapping.entries[key]
        mapping.entries, mapping.complete = whole, True
    return mapping.entries


@step_unless_own
def set_entry(tx: Tracer, mapping: DictValue, key: Hashable, value: Value) -> None:
    """Store a value. ABSENT deletes."""
    tx.write_to(mapping)
    if mapping.has_open_keys or type(key) is OpenKey:
        _tell_apart(tx, mapping, key)
    if mapping.source is not None:
        if type(key) is not str and runs_users_code(key):
            change = f"a change to `{mapping.source}` under a key with its own `__hash__` or `__eq__`"
            raise breaks.OPAQUE_OBJECT(change)
        if not mapping.complete and entry_source(mapping, key) is None:
            get_entry(tx, mapping, key)  # completes the dict if the key may equal one of another type
        replaced = mapping.entries.get(key, ABSENT)
        is_saved_stream = mapping.real is vars(sys) and replaced is not ABSENT  # as by `redirect_stdout`
        if key not in mapping.changes and is_constant_key(key) and not is_saved_stream:
            tx.drop(dict.get(mapping.real, key))
        tx.note_write(mapping, key, replaced, takes=issubclass(replaced.type, MUTABLE_CONTAINERS))
        tx.note_write(mapping)
        removed_now = value is ABSENT
        if removed_now or (mapping.changes.get(key) and mapping.entries.get(key, ABSENT) is ABSENT):
            mapping.changes.pop(key, None)  # a key that comes back goes to the end
            mapping.changes[key] = True
        else:
            mapping.changes.setdefault(key, False)
    mapping.edits += value is ABSENT or key not in mapping.entries
    if value is ABSENT and mapping.complete:
        mapping.entries.pop(key, None)
    else:
        mapping.entries[key] = value


def replace_entries(tx: Tracer, mapping: DictValue, replacement: dict[Hashable, Value]) -> None:
    tx.write_to(mapping)
    tx.note_write(mapping, takes=True)
    if mapping.source is not None and not replacement:
        tx.drop([*dict.values(mapping.real)])
    mapping.entries, mapping.complete, mapping.rewritten = replacement, True, True


# Sets


def members(tx: Tracer, container: SetValue) -> set[Hashable]:
    """The keys. Any change to them needs a call of `log_set`."""
    tx.note_read(container)
    for name in container.names or ():
        tx.settle(name)
    container.names = None
    if container.keys is None:
        container.original = _read_keys(tx, container)
        removed = {key for key, is_added in container.changes.items() if not is_added}
        container.keys = {*container.original, *container.changes} - removed
    return container.keys


@reading_step
def has_member(tx: Tracer, container: SetValue, key: Hashable) -> bool:
    if container.keys is not None or not is_constant_key(key):
        return key in members(tx, container)
    if key in container.changes:
        return container.changes[key]
    return bool(_fixed(tx, peek_member(tx, container, key, key)))


def peek_member(tx: Tracer, container: SetValue, key: Any, real_key: Hashable) -> Value:
    """Whether an outside set that is unchanged has a key, which is given as a constant or by its source."""
    contains = base_of(container).__contains__
    _note_peek(tx, container, contains, key)
    source = Computed(contains, container.source, key, template="({1} in {0})")
    return tx.read(source, contains(container.real, real_key))


def set_member(tx: Tracer, container: SetValue, key: Hashable, *, is_present: bool) -> None:
    if container.keys is None and is_constant_key(key):
        container.changes[key] = is_present
    else:
        (set.add if is_present else set.discard)(members(tx, container), key)
    log_set(tx, container, "update" if is_present else "discard", [key])


def set_step(earlier: SetStep | None, method: str, *operands: Any) -> SetStep:
    size, is_exact = (1, True) if earlier is None else (earlier.size + 1, earlier.is_exact)
    for operand in operands:
        if isinstance(operand, SetStep):
            size, is_exact = size + operand.size, is_exact and operand.is_exact
        else:
            is_exact = is_exact and not isinstance(operand, SetValue) and all(map(has_steady_hash, operand))
    return SetStep(earlier, method, operands, size, is_exact)


def new_set(tx: Tracer, kind: type, keys: Any, history: SetStep) -> SetValue:
    created = tx.new(SetValue(kind, keys))
    created.history = history
    return created


def log_set(tx: Tracer, container: SetValue, method: str, *operands: Any) -> None:
    """Note a call that has changed the members. The segment will make the same call."""
    if container.source is not None and any(runs_users_code(k) for k in (*container.original, *(container.keys or ()))):
        raise breaks.OPAQUE_OBJECT(f"a change to `{container.source}`, whose members have their own `__hash__`")
    tx.write_to(container)
    tx.note_write(container, takes=method not in ("update", "__ior__"))
    container.edits += 1
    container.history = set_step(container.history, method, *operands)
