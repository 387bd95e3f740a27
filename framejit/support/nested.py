"""Walks the nested lists, tuples and dicts of a call's arguments and results. A named tuple is one leaf."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_CONTAINERS = (list, tuple, dict)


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
