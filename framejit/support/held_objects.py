"""Operators through which a graph uses an object that is no dense tensor: a generator, packed weights, a sparse matrix.

The graph's input is a small tensor whose storage keeps the object alive, and whose one element finds it.
"""

from __future__ import annotations

import enum
import sys
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from framejit.support import weak
from framejit.support.nested import map_leaves, tensors_in


class _Holder(bytearray):
    held: Any


_holders: weakref.WeakValueDictionary[int, _Holder] = weak.table(weakref.WeakValueDictionary())


def hold(value: object) -> torch.Tensor:
    holder = _Holder(8)
    holder[:], holder.held = id(holder).to_bytes(8, sys.byteorder), value
    _holders[id(holder)] = holder
    return torch.frombuffer(holder, dtype=torch.int64)


def _held(handle: torch.Tensor) -> Any:
    return _holders[handle.tolist()[0]].held


class Hole(enum.Enum):
    """What stands in a recorded call for the next of the operator's arguments."""

    OBJECT = enum.auto()
    TENSOR = enum.auto()
    NUMBER = enum.auto()
    RESULT = enum.auto()  # an empty tensor, which the call fills


class HeldCall(NamedTuple):
    function: Any
    args: Any
    kwargs: Any
    results: tuple[tuple[int, torch.dtype, torch.device], ...]  # the rank, dtype and device of each


_calls: dict[str, HeldCall] = {}


def register(name: str, call: HeldCall) -> str:
    """The key by which the operators know the call. It is the same in every process, as the disk cache needs."""
    _calls[key := f"{name}{call[1:]!r}"] = call
    return key


def _empty_results(key: str, handles: Any, tensors: Any, numbers: Any, layouts: Sequence[Any]) -> list[torch.Tensor]:
    """`layouts` has the sizes and then the strides of each result."""
    results = []
    for rank, dtype, device in _calls[key].results:
        device = torch.device("meta") if handles[0].is_meta else device
        results.append(torch.empty_strided(layouts[:rank], layouts[rank : 2 * rank], dtype=dtype, device=device))
        layouts = layouts[2 * rank :]
    return results


def _run(key: str, handles: Any, tensors: Any, numbers: Any, layouts: Sequence[int]) -> list[torch.Tensor]:
    call = _calls[key]
    given = {Hole.OBJECT: map(_held, handles), Hole.TENSOR: iter(tensors), Hole.NUMBER: iter(numbers)}
    if call.args and call.args[0] is Hole.RESULT:
        given[Hole.RESULT] = iter(_empty_results(key, handles, tensors, numbers, layouts))
    args, kwargs = map_leaves(lambda leaf: next(given[leaf]) if type(leaf) is Hole else leaf, [call.args, call.kwargs])
    return tensors_in(call.function(*args, **kwargs))


def _sparse_product(handle: torch.Tensor, dense: torch.Tensor, rows: int, transposed: bool) -> torch.Tensor:
    matrix = _held(handle)
    return torch.matmul(matrix.t() if transposed else matrix, dense).contiguous()


def _save_matrix(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.rows, ctx.transposed = inputs[1].shape[0], inputs[3]


def _product_gradient(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    return None, SPARSE_PRODUCT(*ctx.saved_tensors, gradient, ctx.rows, not ctx.transposed), None, None


# Any operator of the first is taken to draw random numbers. `operators/table.py` says that those of the second do not.
_drawing, _pure = torch.library.Library("framejit", "FRAGMENT"), torch.library.Library("framejit_held", "DEF")
for _library in (_drawing, _pure):
    _library.define("call(str key, Tensor[] handles, Tensor[] tensors, SymInt[] numbers, SymInt[] layouts) -> Tensor[]")
    _library.impl("call", _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_library.ns}::call", _empty_results, lib=_library)
_pure.define("sparse_product(Tensor handle, Tensor dense, SymInt rows, bool transposed) -> Tensor")
_pure.impl("sparse_product", _sparse_product, "CompositeExplicitAutograd")
_pure.impl("sparse_product", lambda handle, dense, rows, transposed: dense.new_empty(rows, *dense.shape[1:]), "Meta")
DRAW, CALL = torch.ops.framejit.call.default, torch.ops.framejit_held.call.default
SPARSE_PRODUCT = torch.ops.framejit_held.sparse_product.default
torch.library.register_autograd(SPARSE_PRODUCT, _product_gradient, setup_context=_save_matrix, lib=_pure)
