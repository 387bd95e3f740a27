"""Hashing and equality of the objects that are keys of a dict or members of a set."""

from __future__ import annotations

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
        constants.fail_as(tx, lambda key: {key: None}, value)
    is_native = not isinstance(hasher, Object) or keys.is_native_hasher(hasher.real)
    runs_python = isinstance(equals, Object) or not is_native
    is_by_identity = isinstance(equals, Constant) and equals.value is object.__eq__
    if not (is_by_identity or isinstance(value, (TensorValue, SubclassValue, Address))):
        hashed = constants.unwrap(tx, _call_hash(tx, Constant(hash), [value]))
        return ObjectKey(
            value, hashed, runs_python, lambda other: operators.equal(tx, value, storage.from_key(tx, other))
        )
    if not is_native:
        _call_hash(tx, attributes.special(tx, value, "__hash__"), [])  # it may raise, but identity decides
    if value.source is not None:
        tx.compared[value] = None
    # With its real hash, sets have the order that they have in CPython.
    hashed = hash(value.real) if value.source is not None and is_native else len(tx.object_keys)
    return tx.object_keys.setdefault(value, ObjectKey(value, hashed, runs_python))


def _call_hash(tx: Tracer, function: Value, args: list[Value]) -> Value:
    """CPython reuses stored hashes where the tracer asks again, so asking must have no effect."""
    writes = tx.writes
    hashed = calls.call(tx, function, args)
    if tx.writes != writes:
        raise breaks.OPAQUE_OBJECT("a key whose `__hash__` has side effects")
    return hashed
