"""`associative_scan`, which torch evaluates under `vmap`, as a plain loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map

from framejit.polyfills.registry import give_up

_MOST_STEPS = 256  # each is traced


def associative_scan(
    combine_fn: Callable[[Any, Any], Any], xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise"
) -> Any:
    leaves, structure = tree_flatten(xs)
    if combine_mode != "generic" or not leaves or not all(type(leaf) is torch.Tensor for leaf in leaves):
        give_up("this kind of `associative_scan`")
    length = leaves[0].shape[dim]
    if not 1 < length <= _MOST_STEPS or any(leaf.shape != leaves[0].shape for leaf in leaves):
        give_up("an `associative_scan` of these sizes")
    steps = [structure.unflatten(step) for step in zip(*[leaf.unbind(dim) for leaf in leaves], strict=True)]
    totals = [steps[-1] if reverse else steps[0]]
    for step in steps[-2::-1] if reverse else steps[1:]:
        totals.append(combine_fn(totals[-1], step))
    return tree_map(lambda *parts: torch.stack(parts).movedim(0, dim), *(totals[::-1] if reverse else totals))
