"""Methods of set and frozenset. The work is done by real sets of keys."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from framejit.support.type_facts import native_base
from framejit.tracer import breaks, constants
from framejit.tracer.builtin import storage
from framejit.tracer.handlers import handles, methods
from framejit.tracer.protocols import attributes, iteration
from framejit.tracer.state import Tracer
from framejit.variables import ABSENT, NONE, NOT_IMPLEMENTED, ClassValue, IteratorValue, SetValue, Value

_QUERIES = (
    "union",
    "intersection",
    "difference",
    "symmetric_difference",
    "issubset",
    "issuperset",
    "isdisjoint",
    "copy",
)
_UPDATES = ("update", "intersection_update", "difference_update", "symmetric_difference_update", "clear")
_OPERATORS = ("and", "or", "sub", "xor")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _keys(tx: Tracer, iterable: Value) -> Iterable[Hashable]:
    if isinstance(iterable, SetValue):
        return storage.members(tx, iterable)
    iterator = iteration.get_iterator(tx, iterable)
    return (storage.to_key(tx, item) for item in iteration.iterate(tx, iterator))


@handles(set.__new__)
def _new_set(tx: Tracer, kind: Value, /, *args: Value, **kwargs: Value) -> Value | None:
    return tx.new(SetValue(kind.real, set())) if isinstance(kind, ClassValue) and issubclass(kind.real, set) else None


@handles(frozenset.__new__)
def _new_frozenset(tx: Tracer, kind: Value, iterable: Value = ABSENT, /) -> Value | None:
    if not isinstance(kind, ClassValue) or not issubclass(kind.real, frozenset):
        return None
    if iterable.type is kind.real is frozenset:
        return iterable
    return tx.new(SetValue(kind.real, set() if iterable is ABSENT else set(_keys(tx, iterable))))


@handles(set.__init__)
def _init(tx: Tracer, self: SetValue, iterable: Value = ABSENT, /) -> Value:
    keys = storage.edit(tx, self)
    keys.clear()
    keys.update(() if iterable is ABSENT else _keys(tx, iterable))
    return NONE


def _member_key(tx: Tracer, item: Value) -> Hashable:
    """A set is looked for as the frozenset with its members."""
    if isinstance(item, SetValue) and attributes.lookup(tx, item.type, "__hash__") is NONE:
        return frozenset(storage.members(tx, item))
    return storage.to_key(tx, item)


@handles(*methods("__contains__", set, frozenset))
def _contains(tx: Tracer, self: SetValue, item: Value, /) -> Value:
    return constants.boolean(storage.has_member(tx, self, _member_key(tx, item)))


@handles(set.add)
def _add(tx: Tracer, self: SetValue, item: Value, /) -> Value | None:
    key = storage.to_key(tx, item)
    if self.source is not None and storage.runs_users_code(tx, key):
        return None
    storage.edit(tx, self).add(key)
    return NONE


@handles(set.discard)
def _discard(tx: Tracer, self: SetValue, item: Value, /) -> Value:
    storage.edit(tx, self).discard(_member_key(tx, item))
    return NONE


@handles(set.remove)
def _remove(tx: Tracer, self: SetValue, item: Value, /) -> Value:
    if _member_key(tx, item) not in storage.members(tx, self):
        raise constants.raised(tx, KeyError, item)
    return _discard(tx, self, item)


@handles(set.pop)
def _pop(tx: Tracer, self: SetValue, /) -> Value | None:
    if self.source is not None:
        return None  # which member comes out depends on the real set's history
    return storage.from_key(tx, constants.attempt(tx, storage.edit(tx, self).pop))


@handles(*methods("__iter__", set, frozenset))
def _iterate(tx: Tracer, self: SetValue, /) -> Value:
    order = storage.ordered_members(tx, self)
    members, walk, edits = set(order), iter(order), self.edits

    def advance() -> Value | None:
        if len(current := storage.members(tx, self)) != len(members):
            raise constants.raised(tx, RuntimeError, "Set changed size during iteration")
        if self.edits != edits and current != members:
            raise breaks.OPAQUE_OBJECT("a set that changes during a loop over it")
        return next((storage.from_key(tx, key) for key in walk), None)

    return tx.new(IteratorValue(type(iter(set())), advance))


@handles(frozenset.__hash__)
def _hash(tx: Tracer, self: SetValue, /) -> Value:
    return constants.wrap(tx, storage.hash_of_key(frozenset(storage.members(tx, self))))


def _delegate(name: str, *, updates: bool) -> Callable[..., Value]:
    def handler(tx: Tracer, self: SetValue, /, *others: Value) -> Value:
        if name == "copy" and self.type is frozenset and not others:
            return self
        if name.startswith("__") and not all(isinstance(other, SetValue) for other in others):
            return NOT_IMPLEMENTED
        keys = storage.edit(tx, self) if updates else storage.members(tx, self)
        result: Any = constants.attempt(tx, getattr(keys, name), *(_keys(tx, other) for other in others))
        if updates and self.source is not None and any(storage.runs_users_code(tx, key) for key in keys):
            raise breaks.OPAQUE_OBJECT(f"new members of `{self.source}` that have their own `__hash__`")
        if result is keys:
            return self
        if type(result) is not set:
            return constants.wrap(tx, result)
        model = others[0] if name.startswith("__r") else self
        return tx.new(SetValue(native_base(model.type), result))

    return handler


for _name in (
    *_QUERIES,
    *(f"__{r}{op}__" for op in _OPERATORS for r in ("", "r")),
    *(f"__{c}__" for c in _COMPARISONS),
):
    handles(*methods(_name, set, frozenset))(_delegate(_name, updates=False))
for _name in (*_UPDATES, *(f"__i{op}__" for op in _OPERATORS)):
    handles(*methods(_name, set))(_delegate(_name, updates=True))
