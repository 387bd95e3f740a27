"""Hashing and equality of the objects that are keys of a dict or members of a set."""

from __future__ import annotations

from framejit.support.type_facts import name_in_errors
from framejit.tracer import breaks, constants
from framejit.tracer.builtin import keys, storage
from framejit.tracer.handlers import handles
from framejit.tracer.protocols import attributes, calls, operators
from framejit.tracer.state import Tracer
from framejit.variables import NONE, Address, Constant, Object, ObjectKey, SubclassValue, TensorValue, Value


@handles(ObjectKey)
def _key_of(tx: Tracer, value: Object, /) -> ObjectKey:
    """The containers lie below the protocols, and find this in the table of handlers."""
    hasher, equals = (attributes.lookup(tx, value.type, name) for name in ("__hash__", "__eq__"))
    if hasher is NONE:
        names = {"__module__": value.type.__module__, "__qualname__": value.type.__qualname__, "__hash__": None}
        constants.attempt(tx, {}.setdefault, type(name_in_errors(value.type), (), names)())
    is_native = not isinstance(hasher, Object) or keys.is_native_hasher(hasher.real)
    runs_python = isinstance(equals, Object) or not is_native
    is_by_identity = isinstance(equals, Constant) and equals.value is object.__eq__
    if not (is_by_identity or isinstance(value, (TensorValue, SubclassValue, Address))):
        found = _call_hash(tx, Constant(hash), [value])
        hashed = found.stand_in if isinstance(found, Address) else constants.unwrap(tx, found)
        key = ObjectKey(
            value, hashed, runs_python, lambda other: operators.equal(tx, value, storage.from_key(tx, other))
        )
        key.is_steady = not isinstance(found, Address)
        return key
    if not is_native:
        _call_hash(tx, attributes.special(tx, value, "__hash__"), [])  # it may raise, but identity decides
    if value.source is not None:
        tx.compared[value] = None
    if value.source is None or not is_native:
        return keys.identity_key(tx, value, runs_python)
    # With its real hash, sets have the order that they have in CPython.
    return tx.object_keys.setdefault(value, ObjectKey(value, hash(value.real), runs_python))


def _call_hash(tx: Tracer, function: Value, args: list[Value]) -> Value:
    """CPython reuses stored hashes where the tracer asks again, so asking must have no effect."""
    writes = tx.writes
    hashed = calls.call(tx, function, args)
    if tx.writes != writes:
        raise breaks.OPAQUE_OBJECT("a key whose `__hash__` has side effects")
    return hashed
