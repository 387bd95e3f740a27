"""Keeps the state that a call began with, for a trace that runs once the call has changed it, as it may a KV cache."""

from __future__ import annotations

import gc
import types
from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from framejit.tracer.builtin.storage import real_instance_dict

_MOST_OBJECTS, _MOST_MODULES = 2000, 64  # about a millisecond
_COPIED = frozenset({dict, list, deque})
_SIZED = _COPIED | {tuple, set, frozenset, OrderedDict}
_NOT_ENTERED = (type, types.ModuleType, types.FunctionType, types.FrameType, types.GeneratorType, torch.Tensor)
_ATOMS = frozenset({int, float, bool, str, types.NoneType})


class Snapshot(NamedTuple):
    copies: dict[int, Any]  # a shallow copy of each dict, list and deque, by the id of the original
    originals: list[Any]  # so that those ids stay theirs


def take(values: Sequence[Any]) -> Snapshot:
    """Copy what can be reached from `values`, nearest first and modules last. It runs none of the user's code."""
    snapshot, seen = Snapshot({}, []), set[int]()
    pending, modules, modules_left = deque(values), deque[Any](), _MOST_MODULES
    passed_over = set(_ATOMS)  # types
    for _ in range(_MOST_OBJECTS):
        if not (pending or (modules and modules_left)):
            break
        modules_left -= not pending
        value = pending.popleft() if pending else real_instance_dict(modules.popleft())
        kind = type(value)
        if kind not in _SIZED and issubclass(kind, _NOT_ENTERED):
            passed_over.add(kind)
        elif id(value) not in seen and not (kind in _SIZED and len(value) > _MOST_OBJECTS):
            seen.add(id(value))
            if kind in _COPIED:
                snapshot.copies[id(value)] = value.copy()
                snapshot.originals.append(value)
            elif issubclass(kind, torch.nn.Module):
                modules.append(value)
                continue
            elif kind.__dictoffset__ and kind is not OrderedDict:
                pending.append(real_instance_dict(value))
            parts = [part for part in gc.get_referents(value) if type(part) not in passed_over]
            pending += [part for part in parts if type(part) is not OrderedDict or part]  # a module has a dozen
    return snapshot


def signature(values: Sequence[Any], depth: int = 3) -> Hashable:
    """What tells most kinds of call apart, quickly."""
    parts: list[Hashable] = []
    for value in values[:16]:
        kind = type(value)
        if kind is torch.Tensor:
            parts.append((value.dtype, None if value.is_nested else value.shape))
        elif depth and kind in (tuple, list, dict):
            parts.append(signature([*value.values()] if kind is dict else value, depth - 1))
        else:
            parts.append(value if kind in _ATOMS else id(kind))
    return tuple(parts)
