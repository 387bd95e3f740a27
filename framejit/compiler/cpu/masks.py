"""Operators that select by a boolean mask, so that the size of something depends on data.

A loop counts the mask's true elements, and the count becomes a size. A template then lists their positions, and the
operator is a gather or a scatter, which fuses as any other. Operators with the same mask share the count and the list.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from framejit.compiler import ops
from framejit.compiler.cpu.builder import I1, I8, I32, I64, Carried, Int, LlvmValue
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.templates.call import TemplateCall, Tensor
from framejit.compiler.cpu.templates.routine import routine
from framejit.compiler.index import Index, at_most, dot, hint, minimum, product
from framejit.compiler.ir import Mode
from framejit.compiler.layout import Layout, Sizes, dense_strides, dim_order, positions, unravel
from framejit.compiler.lowering import indexing
from framejit.compiler.lowering.context import Context, Position, require
from framejit.compiler.lowering.elements import equal
from framejit.compiler.lowering.movement import replaced
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.rows import Rows
from framejit.compiler.schedule import View

_AT_ONCE = 32  # elements of a mask, which become the bits of one word
_AT_THE_COST_OF_ONE = 4  # elements of a mask, against one of a pointwise kernel


@dataclass(frozen=True)
class TruePositions:
    """Lists the positions of a flat mask's true elements."""

    name: str = "nonzero"

    def write(self, f: KernelFunction, call: TemplateCall) -> None:
        (mask,), (found,) = call.inputs(f), call.outputs(f)
        _, counts = f.reserve(mask.sizes[0] // _AT_THE_COST_OF_ONE + 1, shared_bytes=f.threads * I64.bytes)
        _list_true(f, mask.pointer, mask.sizes[0], found, counts)


@routine
def _list_true(f: KernelFunction, mask: LlvmValue, length: Int, found: Tensor, counts: LlvmValue) -> None:
    """Each thread starts where the lists of those before it end. Another thread of the user's may change the mask."""

    def bits(at: LlvmValue, lanes: LlvmValue | None) -> LlvmValue:
        return f.resize(f.reinterpret(f.load(mask, I8.of(_AT_ONCE), at, lanes).ne(0), I32), I64, signed=False)

    start, stop = f.share(length)
    with f.when(f.threads > 1):
        total = Carried([f.constant(0)])
        for at, lanes in f.vector_steps(start, stop, _AT_ONCE, total):
            total.values = [total.values[0] + f.intrinsic("ctpop", bits(at, lanes))]
        f.store(total.values[0], counts, f.thread)
    f.barrier()
    with f.loop(0, f.thread, carried=[f.constant(0)]) as listed:
        listed.values = [listed.values[0] + f.load(counts, I64, listed.index)]
    for at, lanes in f.vector_steps(start, stop, _AT_ONCE, listed):
        (first,), word = listed.values, bits(at, lanes)
        end = f.minimum(first + f.intrinsic("ctpop", word), found.sizes[0])
        with f.loop(first, end, carried=[word]) as place:
            (left,) = place.values
            position = at + f.call("llvm.cttz.i64", I64, left, f.constant(True, I1))
            f.store(f.resize(position, found.element), found.pointer, place.index)
            place.values = [left & (left - 1)]
        listed.values = [end]


class _Selection:
    """The elements at which a mask, broadcast to `sizes`, is not zero. They are numbered in row-major order."""

    def __init__(self, cx: Context, mask: Operand, sizes: Sizes) -> None:
        self._cx, self._sizes, length = cx, sizes, product(sizes)
        if (mask.sizes, mask.dtype) != (sizes, torch.bool):
            order = dim_order(mask.strides) if mask.sizes == sizes else None
            mask = cx.pointwise(mask.load, Layout.dense(sizes, torch.bool, order))
        # The count goes in the order of memory, and the list in row-major order.
        stored = cx.view(mask)
        rows, view = Rows.of(cx, mask, None), cx.view(mask, range(len(sizes)))
        self._flat = View(view.buffer, (length,), (1,), view.offset)
        self._dtype = torch.int32 if at_most(length, (1 << 31) - 1) else torch.int64
        is_true = ops.load(stored.buffer, dot(rows.index, stored.strides) + stored.offset)
        total = rows.reduce("add", ops.cast(is_true, self._dtype))
        self.count = cx.read_size(cx.realize(rows.keep(total).storage), max(hint(length) // 2, 2))

    def along(self, dim: int) -> _Selection:
        """Inference may have equated this size of the result with another. The call to ATen then checks that."""
        require(self._cx.result.sizes[dim] == self.count)
        return self

    def listed(self, dtype: torch.dtype) -> Operand:
        return self._cx.template(TruePositions(), [self._flat], [((self.count,), dtype)], epilogue=False)[0]

    def position(self, number: Index) -> Position:
        flat = ops.indirect(self.listed(self._dtype).load([number]), self._flat.sizes[0])
        return unravel(flat, self._sizes, dense_strides(self._sizes))

    def place(self, index: Position, dim: int) -> Position:
        """Where an element comes from, if the selected elements lie along this dim."""
        return (*index[:dim], *self.position(index[dim]), *index[dim + 1 :])


def _of_nonzero(cx: Context, x: Operand) -> _Selection:
    require(x.rank)
    return _Selection(cx, x, x.sizes)


def nonzero(cx: Context, x: Operand) -> Operand:
    selection = _of_nonzero(cx, x).along(0)
    (number,) = positions((selection.count,))
    if x.rank == 1:
        return selection.listed(torch.int64).unsqueeze(1)
    buffer = cx.buffer(cx.result)
    for dim, at in enumerate(selection.position(number)):
        cx.write(buffer, [number], dot((number, dim), buffer.strides), ops.index(at), is_piece=True)
    return cx.stored(buffer)


def _of_masked_select(cx: Context, x: Operand, mask: Operand) -> _Selection:
    require(mask.dtype == torch.bool)
    return _Selection(cx, mask, indexing.broadcast([x.sizes, mask.sizes]))


def masked_select(cx: Context, x: Operand, mask: Operand) -> Operand:
    selection = _of_masked_select(cx, x, mask).along(0)
    return cx.pointwise(lambda index: x.load(selection.position(index[0])))


def _of_subscript(cx: Context, x: Operand, indices: Sequence[Operand | None]) -> _Selection:
    mask = indexing.only_mask(x, indices)
    require(mask is not None and mask.rank)
    assert mask is not None
    return _Selection(cx, mask, mask.sizes)


def subscript(cx: Context, x: Operand, indices: Sequence[Operand | None]) -> Operand:
    if indexing.only_mask(x, indices) is None:
        return indexing.subscript(cx, x, indices)
    selection = _of_subscript(cx, x, indices).along(len(indices) - 1)
    return cx.pointwise(lambda index: x.load(selection.place(index, len(indices) - 1)))


def index_put(
    cx: Context, x: Operand, indices: Sequence[Operand | None], values: Operand, accumulate: bool = False
) -> Operand:
    mask, dim = indexing.only_mask(x, indices), len(indices) - 1
    rest = x.sizes[dim + mask.rank :] if mask else ()
    if mask is None or values.rank <= len(rest):  # the same values go everywhere
        return indexing.index_put(cx, x, indices, values, accumulate)
    given = values.sizes[-len(rest) - 1]
    require(indexing.broadcast([(*x.sizes[:dim], given, *rest), values.sizes]) == (*x.sizes[:dim], given, *rest))
    selection = _of_subscript(cx, x, indices)
    count = selection.count
    cx.check((), lambda _: equal(ops.index(given - count), 0) | equal(ops.index(given), 1))

    def repeating_last(index: Position) -> ops.Scalar:
        return values.load(replaced(index, dim, minimum(index[dim], given - 1)), ops.nonnegative(given - 1))

    # The check may run later, so no more values are read than there are.
    is_one_each = given == count or at_most(2, given)
    sizes = (*x.sizes[:dim], minimum(count, given) if is_one_each else count, *rest)
    source = values if is_one_each else cx.pointwise(repeating_last, Layout.dense(sizes, values.dtype))
    mode = Mode.SCATTER_ADD if accumulate else Mode.SCATTER
    return indexing.scatter_into(cx, x, source, sizes, slice(0), lambda index: selection.place(index, dim), mode)


def masked_scatter(cx: Context, x: Operand, mask: Operand, source: Operand) -> Operand:
    require(x.sizes == cx.result.sizes)
    selection, flat = _of_masked_select(cx, x, mask), cx.reshape(source, [source.numel])
    cx.check_size(flat.numel - selection.count)
    sizes = (minimum(selection.count, flat.numel),)
    return indexing.scatter_into(cx, x, flat, sizes, slice(0), lambda index: selection.place(index, 0), Mode.SCATTER)


SIZES_BY_NAME: dict[str, Callable[..., Index]] = {
    "nonzero": lambda *arguments: _of_nonzero(*arguments).count,
    "masked_select": lambda *arguments: _of_masked_select(*arguments).count,
    "index.Tensor": lambda *arguments: _of_subscript(*arguments).count,
}
