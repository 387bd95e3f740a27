"""The lowerings that only a GPU has, and the operators that it leaves to ATen although they could be lowered."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from framejit.compiler.gpu import float8, host_scalars
from framejit.compiler.gpu.attention import lowering as attention
from framejit.compiler.index import hint
from framejit.compiler.lowering.context import Context, require
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.registry import LOWERINGS, overloads
from framejit.compiler.target import DeviceTarget
from framejit.support import fused_attention

_LONGEST_LONE_SCAN = 1 << 15
_ROWS_TO_FILL_A_GPU = 64


def _may_race(*args: Any, **kwargs: Any) -> bool:
    """Generated scatters take effect in no fixed order. So do eager's, unless it is told to be deterministic."""
    return not torch.are_deterministic_algorithms_enabled()


def _may_add_atomically(x: Operand, *args: Any, **kwargs: Any) -> bool:
    return _may_race() and x.dtype.itemsize >= 4


def _overwrites(x: Operand, indices: Any, values: Operand, accumulate: bool = False) -> bool:
    return _may_race() and not accumulate


def _never(*args: Any, **kwargs: Any) -> bool:
    """Eager adds these up in a fixed order, which atomic additions would not."""
    return False


def _has_short_or_many_rows(x: Operand, dim: int, **kwargs: Any) -> bool:
    """One program scans a whole row, while ATen shares a long one among many."""
    length = hint(x.sizes[dim]) if x.rank else 1
    return length <= _LONGEST_LONE_SCAN or hint(x.numel) >= length * _ROWS_TO_FILL_A_GPU


def _lower_if(condition: Callable[..., bool], operator: Any, cx: Context, *args: Any, **kwargs: Any) -> Any:
    require(condition(*args, **kwargs))
    return LOWERINGS[operator](cx, *args, **kwargs)


_CONDITIONS: dict[str, Callable[..., bool]] = {
    "index_copy scatter.src": _may_race,
    "index_add scatter_add": _may_add_atomically,
    "index_put _unsafe_index_put": _overwrites,
    "embedding_dense_backward max_pool2d_with_indices_backward": _never,
    "cumsum cumprod": _has_short_or_many_rows,
}
TARGET = DeviceTarget(
    {
        operator: functools.partial(_lower_if, condition, operator)
        for names, condition in _CONDITIONS.items()
        for operator in overloads(names)
    }
    | {fused_attention.attention: attention.forward, fused_attention.attention_backward: attention.backward}
    | float8.LOWERINGS
    | host_scalars.LOWERINGS,
    [float8.convert_as_bytes, host_scalars.pass_as_numbers],
    arena=False,
)
