"""Walks graphs, and the nested lists, tuples and dicts of a call's arguments. There a named tuple is one leaf."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

_CONTAINERS = (list, tuple, dict)
_T = TypeVar("_T")


def map_leaves(change: Callable[[Any], Any], item: Any) -> Any:
    """The same nesting, as plain lists, tuples and dicts, around what `change` makes of each leaf."""
    if not isinstance(item, _CONTAINERS) or hasattr(item, "_asdict"):
        return change(item)
    if isinstance(item, dict):
        return {key: map_leaves(change, part) for key, part in item.items()}
    parts = [map_leaves(change, part) if isinstance(part, _CONTAINERS) else change(part) for part in item]
    return parts if isinstance(item, list) else tuple(parts)


def leaves(item: Any) -> list[Any]:
    if not isinstance(item, _CONTAINERS) or hasattr(item, "_asdict"):
        return [item]
    found: list[Any] = []
    for part in item.values() if isinstance(item, dict) else item:
        if isinstance(part, _CONTAINERS):
            found += leaves(part)
        else:
            found.append(part)
    return found


def tensors_in(item: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(item) if isinstance(leaf, torch.Tensor)]


def reachable(starts: Iterable[_T], following: Callable[[_T], Iterable[_T]]) -> Iterator[_T]:
    """Each of `starts` and all that `following` leads to from them, once."""
    seen, pending = set(), list(starts)
    while pending:
        if (item := pending.pop()) not in seen:
            seen.add(item)
            yield item
            pending += following(item)
