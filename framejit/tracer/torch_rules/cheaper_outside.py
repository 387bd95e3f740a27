"""Calls that would cost far more in a graph than in eager. Unless `fullgraph` forbids it, CPython makes them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from framejit.shapes import Inferred, usual_elements
from framejit.support.strides import has_no_gaps
from framejit.torch_internals.tensors import has_symbolic_sizes
from framejit.tracer import breaks
from framejit.tracer.state import Tracer
from framejit.variables import TensorValue, Value

_MOST_LISTED = 128
_LEAST_COSTLY_TO_COPY = 1 << 16  # elements


def leave_long_list(tx: Tracer, args: Sequence[Value]) -> None:
    """A graph reads the numbers for `tolist` one by one, and would have to be compiled again for each length."""
    if args and isinstance(args[0], TensorValue):
        example = tx.graph.example(args[0])
        if usual_elements(example) > _MOST_LISTED or _has_changing_size(example):
            _leave(tx)


def _has_changing_size(example: torch.Tensor) -> bool:
    sizes = example.shape if has_symbolic_sizes(example) else ()
    return any(isinstance(size, torch.SymInt) and size.node.hint is not None for size in sizes)


def leave_small_write(tx: Tracer, inferred: Inferred) -> None:
    """A graph updates part of an input in place only if that has no gaps, and is seen in its own dtype."""
    part = inferred.written[0]
    if (whole := tx.graph.input_holding(part)) is None or (size := whole.real.numel()) < _LEAST_COSTLY_TO_COPY:
        return
    sizes, strides = whole.real.shape, whole.real.stride()
    is_dense = has_no_gaps(sizes, strides, sorted(range(len(sizes)), key=strides.__getitem__, reverse=True))
    is_small = inferred.fallible or 8 * usual_elements(part) < size  # what can fail takes indices
    if is_small and not (is_dense and part.dtype is whole.real.dtype):
        _leave(tx)


def _leave(tx: Tracer) -> None:
    if not (tx.policy.fullgraph or tx.graph.derivatives.levels.kinds):
        raise breaks.Cut(tx.step, runs_instruction=True)
