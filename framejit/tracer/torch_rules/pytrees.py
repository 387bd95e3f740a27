"""Shortcuts for torch's functions on nested containers, whose Python takes hundreds of instructions for each leaf.

They take tuples, lists and dicts of tensors and numbers. Anything else is left to that Python.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from framejit.guards.sources import Pinned
from framejit.torch_internals import pytrees
from framejit.tracer import constants
from framejit.tracer.builtin import storage
from framejit.tracer.handlers import handles
from framejit.tracer.protocols import calls, operators
from framejit.tracer.state import Tracer
from framejit.variables import NONE, Constant, DictValue, ListValue, Object, TensorValue, TupleValue, Value

_DEEPEST = 24  # also what ends the walk through a container that holds itself
_LEAVES = (bool, int, float, str, type(None))


class _Unusual(Exception):
    pass


def _skeleton(tx: Tracer, tree: Value, depth: int = 0) -> Any:
    """Real containers around the trackers of the leaves."""
    tree = tx.realize(tree)
    if depth < _DEEPEST and isinstance(tree, (TupleValue, ListValue)) and tree.type in (tuple, list):
        return tree.type([_skeleton(tx, item, depth + 1) for item in storage.items(tx, tree)])
    if depth < _DEEPEST and isinstance(tree, DictValue) and tree.type is dict:
        entries = storage.entries(tx, tree)
        if all(type(key) in (str, int) for key in entries):
            return {key: _skeleton(tx, item, depth + 1) for key, item in entries.items()}
    is_plain = isinstance(tree, TensorValue) or tree.type in _LEAVES
    if is_plain and not operators.truth(tx, tx.query(pytrees.is_registered, Constant(tree.type))):
        return tree
    raise _Unusual


def _flattened(tx: Tracer, tree: Value) -> tuple[list[Value], Any] | None:
    try:
        return pytrees.flatten(_skeleton(tx, tree))  # type: ignore[no-any-return]
    except _Unusual:
        return None


def _filled(tx: Tracer, spec: Any, leaves: Iterator[Value]) -> Value:
    if spec.type is None:
        return next(leaves)
    parts = [_filled(tx, child, leaves) for child in spec.children()]
    if spec.type is dict:
        return tx.new_dict(dict(zip(spec.context, parts, strict=True)))
    return tx.new_tuple(parts) if spec.type is tuple else tx.new_list(parts)


def _pinned(tx: Tracer, spec: Any) -> Value:
    tx.graph.derivatives.tree_specs[id(spec)] = spec
    return tx.pin(spec)


def _spec_of(tx: Tracer, value: Value) -> Any:
    """The structure, if it is one that `_flatten` gave."""
    is_pinned = isinstance(value, Object) and isinstance(value.source, Pinned)
    return tx.graph.derivatives.tree_specs.get(id(value.real)) if isinstance(value, Object) and is_pinned else None


@handles(pytrees.flatten)
def _flatten(tx: Tracer, tree: Value, /) -> Value | None:
    found = _flattened(tx, tree)
    return found and tx.new_tuple([tx.new_list(found[0]), _pinned(tx, found[1])])


@handles(pytrees.list_leaves)
def _leaves(tx: Tracer, tree: Value, /) -> Value | None:
    found = _flattened(tx, tree)
    return found and tx.new_list(found[0])


@handles(pytrees.unflatten)
def _unflatten(tx: Tracer, leaves: Value, structure: Value, /) -> Value | None:
    spec = _spec_of(tx, structure)
    if spec is None or not isinstance(leaves, (TupleValue, ListValue)) or leaves.type not in (tuple, list):
        return None
    items = storage.items(tx, leaves)
    return _filled(tx, spec, iter(items)) if len(items) == spec.num_leaves else None


@handles(pytrees.map_tree)
def _map(tx: Tracer, function: Value, tree: Value, /) -> Value | None:
    found = _flattened(tx, tree)
    return found and _filled(tx, found[1], iter([calls.call(tx, function, [leaf]) for leaf in found[0]]))


@handles(pytrees.for_each_leaf)
def _for_each(tx: Tracer, function: Value, tree: Value, /) -> Value | None:
    return _map(tx, function, tree) and tree


@handles(pytrees.broadcast)
def _broadcast(tx: Tracer, tree: Value, structure: Value, /) -> Value | None:
    """`in_dims` or `out_dims`, as one for each leaf."""
    if (spec := _spec_of(tx, structure)) is None or _flattened(tx, tree) is None:
        return None
    found = pytrees.broadcast(_skeleton(tx, tree), spec)
    return NONE if found is None else tx.new_list(found)


@handles(pytrees.TreeSpec.__eq__)
def _equal(tx: Tracer, first: Value, second: Value, /) -> Value | None:
    specs = _spec_of(tx, first), _spec_of(tx, second)
    return None if any(spec is None for spec in specs) else constants.boolean(specs[0] == specs[1])
