"""A backward function is traced with its forward but runs later, so it must not read what may change in between."""

from __future__ import annotations

import enum
import types
from collections.abc import Iterable

import torch

from framejit.support.nested import reachable
from framejit.tracer import breaks
from framejit.tracer.origins import is_users
from framejit.tracer.protocols import attributes
from framejit.tracer.state import Tracer
from framejit.variables import (
    ABSENT,
    ClassValue,
    Constant,
    DictValue,
    ListValue,
    Object,
    SetValue,
    TensorValue,
    TupleValue,
    Value,
)

_CONTAINERS = (DictValue, ListValue, SetValue)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType)
_UP_TO_AUTOGRAD = ("requires_grad", "is_contiguous", "stride", "is_sparse", "layout")
_OF_SUBCLASSES = ("__torch_function__", "__torch_dispatch__")  # taken to act in the backward as they would now
_PLAIN = (int, float, complex, str, types.NoneType, enum.Enum, torch.dtype, torch.device)


def checked(tx: Tracer, owner: Value, name: str, value: Value) -> Value:
    """`value`, which has been read from `owner` as an attribute or a variable."""
    scope = tx.graph.scope
    if scope.private_from is None or not isinstance(owner, Object) or not is_users(tx.frame.listing.code.co_filename):
        return value
    if _asks_about_gradient(tx, owner, name):
        raise breaks.SUBGRAPH(f"{scope.purpose} reads a gradient's `{name}`, which is unknown until it runs")
    if any(frame.listing.code.co_name in _OF_SUBCLASSES for frame in tx.frames):
        return value
    if isinstance(owner, TensorValue) and name != "grad" and attributes.lookup(tx, owner.type, name) is not ABSENT:
        return value
    is_fixed = isinstance(owner, TupleValue) or _is_private(owner, scope.private_from) or _is_library(owner)
    if _holds_shared(value, scope.private_from) if is_fixed else _is_data(owner, value):
        raise breaks.SUBGRAPH(f"{scope.purpose} reads `{name}`, which may change before it runs")
    return value


def check_default(tx: Tracer, code: types.CodeType, name: str, value: Value) -> None:
    scope = tx.graph.scope
    if scope.private_from is not None and is_users(code.co_filename) and _holds_shared(value, scope.private_from):
        raise breaks.SUBGRAPH(f"{scope.purpose} reads `{name}`, which may change before it runs")


def _asks_about_gradient(tx: Tracer, owner: Value, name: str) -> bool:
    return isinstance(owner, TensorValue) and name in _UP_TO_AUTOGRAD and owner.serial >= tx.graph.scope.first_serial


def _is_private(value: Object, private_from: int) -> bool:
    return value.source is None and value.serial >= private_from


def _is_library(owner: Object) -> bool:
    return owner.type is types.ModuleType and not is_users(vars(owner.real).get("__file__") or "<frozen built-in>")


def _is_data(owner: Object, value: Value) -> bool:
    is_plain = (issubclass(value.type, _PLAIN) and owner.type is not enum.EnumType) or value.type.__module__ == "numpy"
    if value.type in _FUNCTIONS:  # an instance's is a setting; a name in a module or class is a definition
        is_definition = isinstance(owner, (ClassValue, DictValue)) or owner.type in (types.ModuleType, types.CellType)
        return not is_definition and (isinstance(value, Constant) or value.source is not None)
    return is_plain or value is ABSENT or isinstance(value, (TensorValue, TupleValue, *_CONTAINERS))


def _holds_shared(value: Value, private_from: int) -> bool:
    """Whether it is a container that others can reach, or has one inside."""
    containers = (part for part in reachable([value], _items_of) if issubclass(part.type, (dict, list, set)))
    return not all(isinstance(part, Object) and _is_private(part, private_from) for part in containers)


def _items_of(value: Value) -> Iterable[Value]:
    if isinstance(value, DictValue):
        return value.entries.values()
    return (value.items or ()) if isinstance(value, (ListValue, TupleValue)) else ()
