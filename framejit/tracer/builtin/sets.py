"""Methods of set and frozenset. The work is done by real sets of keys."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from framejit.guards.kinds import Equals
from framejit.guards.sources import Computed
from framejit.support.type_facts import native_base
from framejit.tracer import breaks, constants, scalars
from framejit.tracer.builtin import storage
from framejit.tracer.builtin.keys import MOST_OPEN, hash_of_key, is_changing_name, is_constant_key, runs_users_code
from framejit.tracer.handlers import handles, methods
from framejit.tracer.protocols import attributes, iteration
from framejit.tracer.state import Tracer
from framejit.variables import (
    ABSENT,
    NONE,
    NOT_IMPLEMENTED,
    ClassValue,
    Constant,
    DictValue,
    IteratorValue,
    ListValue,
    OpenKey,
    ScalarValue,
    SetValue,
    TupleValue,
    Value,
)

_COMBINATIONS = ("intersection", "difference", "symmetric_difference")
_OPERATORS = ("and", "or", "sub", "xor")
_UPDATES = ("update", "clear", *(f"{name}_update" for name in _COMBINATIONS), *(f"__i{op}__" for op in _OPERATORS))
_QUERIES = ("union", *_COMBINATIONS, "issubset", "issuperset", "isdisjoint", "copy")
_SPECIAL = (*_OPERATORS, *(f"r{op}" for op in _OPERATORS), "eq", "ne", "lt", "le", "gt", "ge")


class _Operand:
    """An argument of a set's method: `real` for the real method, and `logged` to repeat the call.

    CPython makes room in other ways for a set, a dict and other iterables, which changes the order of the result.
    """

    def __init__(self, tx: Tracer, value: Value) -> None:
        self.real: Iterable[Hashable]
        self.logged: Any
        self.has_failed = False
        if isinstance(value, SetValue):
            self.real, self.logged = storage.members(tx, value), value.history
            if value.source is not None:
                is_plain = not value.edits and value.type in (set, frozenset) and all(map(is_constant_key, self.real))
                is_itself = is_plain and self.real == value.real  # which would run an object's own `__eq__`
                self.real = value.real if is_itself else self.real
                method, operand = ("set", list(self.real)) if value.edits else ("outside", value)
                self.logged = storage.set_step(None, method, operand)
        elif isinstance(value, DictValue) and value.type is dict:
            keys = (tx.settle(key.scalar) if type(key) is OpenKey else key for key in storage.entries(tx, value))
            self.real = self.logged = dict.fromkeys(keys)
        else:
            self.real, self.logged = self._keys(tx, iteration.get_iterator(tx, value)), []

    def _keys(self, tx: Tracer, iterator: Value) -> Iterator[Hashable]:
        try:
            for item in iteration.iterate(tx, iterator):
                self.logged.append(storage.to_key(tx, item))
                yield self.logged[-1]
        except breaks.Raised:
            self.has_failed = True
            raise


def from_items(tx: Tracer, kind: type, items: list[Value]) -> SetValue:
    keys = [storage.to_key(tx, item) for item in items]
    made = storage.new_set(tx, kind, set(keys), storage.set_step(None, "set", keys))
    made.names = None if items else ()
    return made


@handles(set.__new__)
def _new_set(tx: Tracer, kind: Value, /, *args: Value, **kwargs: Value) -> Value | None:
    return from_items(tx, kind.real, []) if isinstance(kind, ClassValue) and issubclass(kind.real, set) else None


@handles(frozenset.__new__)
def _new_frozenset(tx: Tracer, kind: Value, iterable: Value = ABSENT, /) -> Value | None:
    if not isinstance(kind, ClassValue) or not issubclass(kind.real, frozenset):
        return None
    if iterable.type is kind.real is frozenset:
        return iterable
    operand = _Operand(tx, tx.new_tuple([]) if iterable is ABSENT else iterable)
    keys = frozenset(operand.real)
    return storage.new_set(tx, kind.real, keys, storage.set_step(None, "frozenset", operand.logged))


@handles(set.__init__)
def _init(tx: Tracer, self: SetValue, iterable: Value = ABSENT, /) -> Value:
    if self.source is not None or self.edits:
        _call("clear", tx, self)
    if self.names == () and iterable.type in (list, tuple) and isinstance(iterable, ListValue | TupleValue):
        items = storage.items(tx, iterable)
        if all(item.type is str for item in items) and len(items) <= MOST_OPEN:
            for item in items:
                _add(tx, self, tx.realize(item))
            return NONE
    return NONE if iterable is ABSENT else _call("update", tx, self, iterable)


def _member_key(tx: Tracer, item: Value) -> Hashable:
    """A set is looked for as the frozenset with its members."""
    if isinstance(item, SetValue) and attributes.lookup(tx, item.type, "__hash__") is NONE:
        return frozenset(storage.members(tx, item))
    return storage.to_key(tx, item)


@handles(*methods("__contains__", set, frozenset))
def _contains(tx: Tracer, self: SetValue, item: Value, /) -> Value:
    if item.type is int and scalars.is_known(item) and (found := _contains_open(tx, self, item)) is not None:
        return found
    return constants.boolean(storage.has_member(tx, self, _member_key(tx, item)))


def _contains_open(tx: Tracer, self: SetValue, item: Value) -> Value | None:
    """In `if step in milestones`, only the answer is guarded."""
    assert isinstance(item, ScalarValue)
    if self.keys is None and not self.changes:
        return storage.peek_member(tx, self, scalars.source_of(tx, item), item.hint)
    if self.source is None and self.keys is not None and {*map(type, self.keys)} == {int}:
        return scalars.compute(tx, operator.contains, Constant(frozenset(self.keys)), item)
    return None


@handles(set.add)
def _add(tx: Tracer, self: SetValue, item: Value, /) -> Value | None:
    if isinstance(item, ScalarValue) and item.type is str and self.names is not None and len(self.names) < MOST_OPEN:
        assert self.keys is not None
        self.names += (item,)
        self.keys.add(item.hint if is_changing_name(tx, item) else tx.settle(item))
        storage.log_set(tx, self, "update", [item.hint])
        return NONE
    if self.source is not None:
        scalars.require_few_values(tx, item)
    key = storage.to_key(tx, item)
    if self.source is not None and runs_users_code(key):
        return None
    storage.set_member(tx, self, key, is_present=True)
    return NONE


@handles(set.discard)
def _discard(tx: Tracer, self: SetValue, item: Value, /) -> Value:
    storage.set_member(tx, self, _member_key(tx, item), is_present=False)
    return NONE


@handles(set.remove)
def _remove(tx: Tracer, self: SetValue, item: Value, /) -> Value:
    if not storage.has_member(tx, self, _member_key(tx, item)):
        raise constants.raised(tx, KeyError, item)
    return _discard(tx, self, item)


@handles(set.pop)
def _pop(tx: Tracer, self: SetValue, /) -> Value | None:
    if self.source is not None:
        return None  # which member comes out depends on the real set's history
    key = constants.attempt(tx, storage.members(tx, self).pop)
    is_exact = self.history is not None and self.history.is_exact
    storage.log_set(tx, self, *(("pop",) if is_exact else ("discard", [key])))
    return storage.from_key(tx, key)


def _places_in_set(*names: str) -> tuple[int, ...]:
    """For each member of the set of these, in its order, the first of them that is equal to it."""
    return tuple(map(names.index, set(names)))


def _iterate_names(tx: Tracer, self: SetValue, names: tuple[ScalarValue, ...]) -> Value:
    """Only which of the names are equal, and their order in the set, is guarded."""
    places, edits = _places_in_set(*(name.hint for name in names)), self.edits
    template = f"the order of {{{{{', '.join(['{}'] * len(names))}}}}}"
    tx.guard(Equals(Computed(_places_in_set, *(name.source for name in names), template=template), places))
    walk, self.was_walked = (names[place] for place in places), True

    def advance() -> Value | None:
        if self.edits != edits:
            raise breaks.OPAQUE_OBJECT("a set that changes during a loop over it")
        return next(walk, None)

    return tx.new(IteratorValue(type(iter(set())), advance))


@handles(*methods("__iter__", set, frozenset))
def _iterate(tx: Tracer, self: SetValue, /) -> Value:
    if self.names and not all(name.settled for name in self.names):
        return _iterate_names(tx, self, self.names)
    keys, self.was_walked = storage.members(tx, self), True
    if self.source is not None and self.edits and len(keys) > 1:
        raise breaks.OPAQUE_OBJECT("the order of a set that the traced code has changed")
    order = list(keys if self.source is None or self.edits else self.original)
    members, walk, edits = set(order), iter(order), self.edits

    def advance() -> Value | None:
        if len(current := storage.members(tx, self)) != len(members):
            raise constants.raised(tx, RuntimeError, "Set changed size during iteration")
        if self.edits != edits and current != members:
            raise breaks.OPAQUE_OBJECT("a set that changes during a loop over it")
        return next((storage.from_key(tx, key) for key in walk), None)

    def remaining() -> int:
        return operator.length_hint(walk) if len(storage.members(tx, self)) == len(members) else 0

    return tx.new(IteratorValue(type(iter(set())), advance, remaining))


@handles(frozenset.__hash__)
def _hash(tx: Tracer, self: SetValue, /) -> Value:
    return hash_of_key(tx, frozenset(storage.members(tx, self)))


def _call(name: str, tx: Tracer, self: SetValue, /, *others: Value) -> Value:
    if name == "copy" and self.type is frozenset and not others:
        return self
    if name.startswith("__") and not all(isinstance(other, SetValue) for other in others):
        return NOT_IMPLEMENTED
    if name in _UPDATES:
        return _update(tx, self, name, [_Operand(tx, other) for other in others])
    own, *operands = (_Operand(tx, value) for value in (self, *others))
    receiver = native_base(self.type)(own.real) if type(own.real) is not native_base(self.type) else own.real
    result = constants.attempt(tx, getattr(receiver, name), *(operand.real for operand in operands))
    if not isinstance(result, (set, frozenset)):
        return constants.wrap(tx, result)
    history = storage.set_step(own.logged, name, *(operand.logged for operand in operands))
    return storage.new_set(tx, native_base((others[0] if name.startswith("__r") else self).type), result, history)


def _update(tx: Tracer, self: SetValue, name: str, operands: list[_Operand]) -> Value:
    try:
        result = constants.attempt(tx, getattr(storage.members(tx, self), name), *(o.real for o in operands))
    except breaks.Raised:
        # Only the taking of an item from an iterable leaves a known state. Two of the methods take all of them first.
        is_iterating = len(operands) == 1 and operands[0].has_failed
        if len(operands) == 1 and (name == "update" or (is_iterating and name == "difference_update")):
            storage.log_set(tx, self, name, operands[0].logged)
        elif not is_iterating:
            raise breaks.OPAQUE_OBJECT("a change to a set that fails halfway") from None
        raise
    storage.log_set(tx, self, name, *(operand.logged for operand in operands))
    return NONE if result is None else self


for _name in (*_QUERIES, *_UPDATES, *(f"__{name}__" for name in _SPECIAL)):
    handles(*methods(_name, set, frozenset))(functools.partial(_call, _name))
