"""Facts about what stands for a value among the keys of a real dict or set."""

from __future__ import annotations

import enum
import numbers
import operator
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from framejit.guards.kinds import Is
from framejit.guards.sources import Computed
from framejit.support.type_facts import C_METHODS, IDENTITY_CONSTANTS, is_value_constant
from framejit.tracer import breaks
from framejit.tracer.state import Tracer
from framejit.variables import Address, Constant, ObjectKey, OpenKey, ScalarValue, Value

MOST_OPEN = 16  # keys that one is told apart from, each by a guard
_UNLIKELY = 0x5DEECE66D << 24


def is_native_hasher(hasher: Any) -> bool:
    return type(hasher) in C_METHODS or hasher is enum.Enum.__hash__ or hasher is torch.Tensor.__hash__


def is_constant_key(real: Any) -> bool:
    if type(real) is tuple:
        return all(map(is_constant_key, real))
    return (is_value_constant(real) and real == real) or type(real) in IDENTITY_CONSTANTS or type(real) is type


def _objects_in(key: Hashable) -> list[ObjectKey]:
    if isinstance(key, (tuple, frozenset)):
        return [found for part in key for found in _objects_in(part)]
    return [key] if isinstance(key, ObjectKey) else []


def holds_new_object(key: Hashable) -> bool:
    return any(part.equals is None and part.value.source is None for part in _objects_in(key))


def address(tx: Tracer, subject: Hashable) -> Address:
    return tx.addresses.setdefault(subject, tx.new(Address(-_UNLIKELY - len(tx.addresses))))


def identity_key(tx: Tracer, value: Value, runs_python: bool = False) -> ObjectKey:
    """The key of an object that has no hash yet, with a number that no constant is likely to share."""
    return tx.object_keys.setdefault(value, ObjectKey(value, _UNLIKELY + len(tx.object_keys), runs_python))


def hash_of_key(tx: Tracer, key: Hashable) -> Value:
    """The hash that eager would see. A new object that is compared by identity does not have one yet."""
    pending, is_known = [key], True
    while pending:
        part = pending.pop()
        if isinstance(part, ObjectKey) and not part.is_steady:
            kind, source = part.value.type, part.value.source
            if part.equals is not None or (source is None and not (part.runs_python or issubclass(kind, enum.Enum))):
                is_known = False
            elif (
                source is not None and not part.runs_python and (issubclass(kind, (type, enum.Enum)) or kind is object)
            ):
                tx.guard(Is(source, vars(part.value)["real"]))  # such objects are rarely replaced
            else:
                raise breaks.OPAQUE_OBJECT("a hash that depends on an object's address")
        pending += part if isinstance(part, (tuple, frozenset)) else ()
    number = hash(key)
    return Constant(number) if is_known else address(tx, (number,))


def has_steady_hash(key: Hashable) -> bool:
    if isinstance(key, ObjectKey):
        return key.is_steady
    return not isinstance(key, (tuple, frozenset)) or all(map(has_steady_hash, key))


def runs_users_code(key: Hashable) -> bool:
    """Whether storing it in a real dict or set would call a `__hash__` or `__eq__` of the user's."""
    if isinstance(key, ObjectKey):
        return key.runs_python
    return isinstance(key, (tuple, frozenset)) and any(map(runs_users_code, key))


# Ints that keep changing, as the ids in `deepcopy`'s memo and the numbers of hooks do


def _is_id(key: object) -> bool:
    return type(key) is OpenKey and isinstance(key.scalar.source, Computed) and key.scalar.source.function is id


def _may_be_a_number(key: object) -> bool:
    return key.equals is not None if isinstance(key, ObjectKey) else isinstance(key, numbers.Number)


def open_key(scalar: ScalarValue) -> OpenKey:
    key = OpenKey(scalar.hint)
    key.scalar, scalar.is_key = scalar, True
    return key


def if_changing(tx: Tracer, value: Value) -> OpenKey | None:
    if not (isinstance(value, ScalarValue) and value.type is int and value.source is not None and not value.settled):
        return None
    if isinstance(value.source, Computed) and value.source.function is id:
        known = tx.identified.setdefault(value.hint, source := value.source.arguments[0])
        if known != source:
            tx.guard_same(source, known, True)
        return open_key(value)
    return open_key(value) if value.is_key or tx.history.variety(value.source, "key", value.hint) > 1 else None


def is_changing_name(tx: Tracer, value: Value) -> bool:
    """Whether it is a string that has had several values, as the name of a model's active adapter has."""
    if not (isinstance(value, ScalarValue) and value.type is str and value.source is not None and not value.settled):
        return False
    return tx.policy.dynamic is not False and tx.history.variety(value.source, "key", value.hint) > 1


def tell_apart(tx: Tracer, key: Hashable, keys: Iterable[Hashable]) -> None:
    """Guard which of `keys` it equals, where that may change. The guards on objects already cover two ids."""
    if not _may_be_a_number(key):
        return
    is_open, is_id = type(key) is OpenKey, _is_id(key)
    others = [k for k in keys if type(k) is OpenKey or (is_open and _may_be_a_number(k))]
    others = [other for other in others if not (is_id and _is_id(other))]
    if len(others) > MOST_OPEN or not all(type(part) in (OpenKey, int) for part in (key, *others)):
        for part in (key, *others) if others else ():
            if type(part) is OpenKey:
                tx.settle(part.scalar)
        return
    for other in others:
        pair = [part.scalar.source if type(part) is OpenKey else part for part in (key, other)]
        if pair[0] is not pair[1]:
            tx.guard(Is(Computed(operator.eq, *pair, template="({} == {})"), key == other))
