"""The table of decompositions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from framejit.support.dtypes import HALVES
from framejit.support.nested import map_leaves
from framejit.torch_internals.functions import borrowed_decomposition

Decomposition = Callable[..., Any]
_decompositions: dict[OpOverload, Decomposition] = {}

# Those of torch's decompositions that give eager's values.
_BORROWED = (
    "_prelu_kernel_backward glu glu_backward huber_loss huber_loss_backward log_sigmoid_backward "
    "logit_backward mish_backward native_dropout_backward smooth_l1_loss softplus_backward"
)


@functools.cache
def decomposition_of(op: OpOverload) -> Decomposition | None:
    if op.namespace == "aten" and op._overloadname == "default" and op.overloadpacket.__name__ in _BORROWED.split():
        return borrowed_decomposition(op)
    return _decompositions.get(op)


def widened(item: Any) -> Any:
    return item.float() if isinstance(item, torch.Tensor) and item.dtype in HALVES else item


def decomposes(*ops: OpOverload, widen: bool = True) -> Callable[[Decomposition], Decomposition]:
    """Like eager's kernels, the function computes half precision in float32, and its result is rounded once."""

    def register(function: Decomposition) -> Decomposition:
        def in_float32(*args: Any, **kwargs: Any) -> Any:
            return function(*map_leaves(widened, args), **kwargs)

        _decompositions.update(dict.fromkeys(ops, in_float32 if widen else function))
        return function

    return register
