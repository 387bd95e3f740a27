"""`scan`, `map` and `associative_scan` as plain loops, which become regions when they are long."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

from framejit.polyfills.registry import give_up

_MOST_UNROLLED = 256
_RESTORES_DIM = torch.__version__ >= "2.13"  # older versions of `scan` leave the steps in front


def _steps(leaves: list[Any], dim: int, can_roll: bool) -> list[torch.Tensor]:
    """The leaves, with the steps in front."""
    if not leaves or not all(isinstance(leaf, torch.Tensor) and -leaf.dim() <= dim < leaf.dim() for leaf in leaves):
        give_up("a scan over these arguments")
    moved = [leaf.movedim(dim % leaves[0].dim(), 0) for leaf in leaves]
    if any(len(leaf) != len(moved[0]) for leaf in moved) or len(moved[0]) == 0:
        give_up("a scan of these sizes")
    if not can_roll and len(moved[0]) > _MOST_UNROLLED:
        give_up("so long a scan")
    return moved


def _looped(step: Callable[[Any, Any], Any], carry: Any, xs: list[Any], structure: Any, times: range) -> Any:
    """The last carry, a list of each leaf of the steps' results, and their structure."""
    columns: list[list[torch.Tensor]] = []
    for time in times:
        carry, result = step(carry, structure.unflatten([x[time] for x in xs]))
        leaves, result_structure = tree_flatten(result)
        if not columns:
            if not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
                give_up("a scan whose function gives other things than tensors")
            columns, first_structure = [[] for _ in leaves] or [[]], result_structure
        for column, leaf in zip(columns, leaves, strict=False):
            column.append(leaf)
    return carry, columns[: first_structure.num_leaves], first_structure


def _stacked(column: list[torch.Tensor], reverse: bool) -> torch.Tensor:
    return torch.stack(column[::-1] if reverse else column)


def _times(xs: list[torch.Tensor], reverse: bool, start: int = 0) -> range:
    return range(len(xs[0]) - 1 - start, -1, -1) if reverse else range(start, len(xs[0]))


def _layouts(tree: Any) -> Any:
    leaves, _ = tree_flatten(tree)
    if not leaves or not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
        give_up("a scan that carries other things than tensors")
    return [(leaf.shape, leaf.dtype) for leaf in leaves]


def scan(
    can_roll: bool, combine_fn: Any, init: Any, xs: Any, *, dim: int = 0, reverse: bool = False, **more: Any
) -> Any:
    leaves, structure = tree_flatten(xs)
    steps, layouts = _steps(leaves, dim, can_roll), _layouts(init)
    dim %= leaves[0].dim()
    carry, columns, structure = _looped(combine_fn, init, steps, structure, _times(steps, reverse))
    if more or _layouts(carry) != layouts or (dim and not _RESTORES_DIM):
        give_up("this kind of `scan`")
    stacks = [_stacked(column, reverse) for column in columns]
    return carry, structure.unflatten([x.movedim(0, dim) if 0 < dim < x.dim() else x for x in stacks])


def map_(can_roll: bool, f: Any, xs: Any, *args: Any) -> Any:
    leaves, structure = tree_flatten(xs)
    steps = _steps(leaves, 0, can_roll)
    _, columns, structure = _looped(lambda _, x: (None, f(x, *args)), None, steps, structure, _times(steps, False))
    return structure.unflatten([torch.stack(column) for column in columns])


def associative_scan(
    can_roll: bool, combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise"
) -> Any:
    leaves, structure = tree_flatten(xs)
    steps = _steps(leaves, dim, can_roll)
    if combine_mode != "generic" or len(steps[0]) < 2 or any(leaf.shape != leaves[0].shape for leaf in leaves):
        give_up("this kind of `associative_scan`")
    firsts = [x[-1 if reverse else 0] for x in steps]

    def step(total: Any, x: Any) -> Any:
        total = combine_fn(total, x)
        return total, total

    _, columns, _ = _looped(step, structure.unflatten(firsts), steps, structure, _times(steps, reverse, 1))
    for column, first in zip(columns, firsts, strict=True):
        column.insert(0, first)
    return structure.unflatten([_stacked(column, reverse).movedim(0, dim) for column in columns])
