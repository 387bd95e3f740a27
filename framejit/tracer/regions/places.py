"""The places that a region may change.

They are a frame's variables and stack, the containers that the trace has made, and the attributes and entries of
outside objects that it has already assigned.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from framejit.guards.sources import MISSING
from framejit.shapes import storage_key
from framejit.support.nested import reachable
from framejit.tracer.builtin import storage
from framejit.tracer.frame import Frame, GeneratorValue
from framejit.tracer.regions import rows
from framejit.tracer.regions.counted import Counted
from framejit.tracer.regions.ledger import Unfit
from framejit.tracer.state import Tracer
from framejit.variables import (
    ABSENT,
    Constant,
    DictValue,
    IteratorValue,
    ListValue,
    Object,
    SetValue,
    TensorValue,
    TupleValue,
    Value,
)

Holder = Frame | Object
Contents = dict[Any, Value]  # a frame's variables are under their names, and its stack under ints
Path = tuple[Hashable, ...]  # a holder, a key, and then the keys inside tuples and the like


class Leaf(NamedTuple):
    path: Path
    first: Value
    second: Value


def contents_of(holder: Holder) -> Contents:
    if isinstance(holder, Frame):
        return {**holder.variables, **dict(enumerate(holder.stack))}
    if isinstance(holder, ListValue):
        return dict(enumerate(rows.parts_of(holder)))
    if isinstance(holder, DictValue) and holder.source is not None:
        return {key: holder.entries.get(key, ABSENT) for key in holder.changes}
    return dict(holder.entries if isinstance(holder, DictValue) else holder.fields)


def fill(holder: Holder, contents: Contents) -> None:
    if isinstance(holder, Frame):
        holder.variables.clear()
        holder.variables.update((key, value) for key, value in contents.items() if isinstance(key, str))
        holder.stack[:] = [contents[key] for key in sorted(key for key in contents if isinstance(key, int))]
    elif isinstance(holder, ListValue):
        rows.set_parts(holder, list(contents.values()))
    elif isinstance(holder, DictValue):
        holder.entries = dict(contents) if holder.source is None else holder.entries | contents
    else:
        holder.fields = dict(contents)


def _objects_behind(roots: Iterable[Value]) -> Iterator[Object]:
    """The objects that the trace has made or changed, and that can be reached from these values."""
    return (value for value in reachable(roots, _held_by) if isinstance(value, Object))


def _held_by(value: Value) -> list[Value]:
    if not isinstance(value, Object):
        return []
    held = [*value.fields.values(), *([value.attributes] if value.attributes else [])]
    if isinstance(value, ListValue):
        return [*held, *rows.parts_of(value), *value.appended]
    if isinstance(value, GeneratorValue) and value.frame:
        return held + value.frame.values()
    if isinstance(value, TupleValue):
        return held + (value.items or [])
    return [*held, *value.entries.values()] if isinstance(value, DictValue) else held


def storages_in_use(tx: Tracer, besides: Collection[Value]) -> set[Hashable] | None:
    """The storages of the tensors that the program can still reach, `besides` some. None if there is no telling."""
    roots = [*(value for frame in tx.frames for value in frame.values()), *tx.changed]
    found = set()
    for value in _objects_behind([*roots, *(arg for _, args in tx.effects for arg in args)]):
        if isinstance(value, IteratorValue) and value.type.__name__ != "range_iterator":
            if not isinstance(value, Counted):
                return None
        elif isinstance(value, TensorValue) and value.example is not None and value not in besides:
            found |= tx.graph.regions.storages(value.example)
    return found | set(map(storage_key, tx.graph.input_examples()))


class SavedContents:
    """The frame, and the containers that a region may change, as they are before it."""

    def __init__(self, tx: Tracer, frame: Frame) -> None:
        self.frame, self._loops = frame, dict(frame.loops)
        objects = _objects_behind([*(value for outer in tx.frames for value in outer.values()), *tx.changed])
        self._outside: dict[Holder, list[Any]] = {x: keys for x in tx.changed if (keys := _keys_of(x)) is not None}
        holders: list[Holder] = [frame, *(value for value in objects if _can_be_restored(value)), *self._outside]
        self.contents = {holder: contents_of(holder) for holder in holders}

    def restore(self, changed: Iterable[Holder]) -> None:
        self.frame.loops = dict(self._loops)
        for holder in (self.frame, *changed):
            if holder in self._outside and _keys_of(holder) != self._outside[holder]:
                raise Unfit("it assigns an attribute or an entry of an outside object only at times, or deletes one")
            fill(holder, self.contents[holder])


def _keys_of(outside: Holder) -> list[Any] | None:
    """The keys of an outside dict that was only assigned to, or of an unread set, as after assigning a buffer."""
    if isinstance(outside, SetValue) and outside.keys is None:
        return [*outside.changes.items()]
    if isinstance(outside, DictValue) and not (outside.rewritten or outside.has_open_keys):
        return None if any(outside.changes.values()) else [*outside.changes]
    return None


def _can_be_restored(value: Object) -> bool:
    if isinstance(value, ListValue) and (value.type is not list or isinstance(value.items, rows.Growing)):
        return False
    return value.real is MISSING and type(value) in (Object, ListValue, DictValue)  # a real array or twin cannot be


def _parts(tx: Tracer, value: Value) -> Contents | None:
    if isinstance(value, TupleValue) and value.attributes is None:
        return dict(enumerate(storage.items(tx, value)))
    if isinstance(value, (ListValue, DictValue)) and value.source is None and value.type in (list, dict):
        return contents_of(value)
    return None


def rebuilt(tx: Tracer, path: Path, value: Value, leaves: dict[Path, Value]) -> Value:
    """The value at a path, with new leaves at some of the paths inside it."""
    if path in leaves or not any(other[: len(path)] == path for other in leaves):
        return leaves.get(path, value)
    parts = _parts(tx, value := tx.realize(value))
    assert parts is not None
    new = {key: rebuilt(tx, (*path, key), part, leaves) for key, part in parts.items()}
    if isinstance(value, DictValue):
        return tx.new_dict(new)
    return tx.new_tuple([*new.values()], value.type) if isinstance(value, TupleValue) else tx.new_list([*new.values()])


def differences(tx: Tracer, path: Path, first: Value, second: Value, is_new: Callable[..., bool]) -> Iterator[Leaf]:
    """Where two values of the same structure differ. Two lists or dicts must be such that `is_new` of them."""
    if first is second:
        return
    first, second = tx.realize(first), tx.realize(second)
    if first is second or (type(first) is type(second) is Constant and _same_constant(first, second)):
        return
    parts = _parts(tx, first), _parts(tx, second)
    if parts[0] is None or parts[1] is None:
        yield Leaf(path, first, second)
        return
    if first.type is not second.type or list(parts[0]) != list(parts[1]):
        raise Unfit(f"{name_of(path)} changes its length or its keys")
    found = [leaf for key in parts[0] for leaf in differences(tx, (*path, key), parts[0][key], parts[1][key], is_new)]
    if not isinstance(first, TupleValue) and not (found and is_new(first, second)):
        raise Unfit(f"{name_of(path)} may be either of two objects of type `{first.type.__name__}`")
    yield from found


def _same_constant(first: Any, second: Any) -> bool:
    """`repr` tells 0.0 from -0.0."""
    if first.value is second.value:
        return first is not ABSENT and second is not ABSENT
    return bool(first.type is second.type and first.value == second.value and repr(first.value) == repr(second.value))


def name_of(path: Path) -> str:
    holder, key = path[:2]
    if isinstance(holder, Frame):
        return f"`{key}`" if isinstance(key, str) else "the value of an expression"
    return f"`{key}`" if isinstance(holder, DictValue) and isinstance(key, str) else "an item or a shared variable"
