"""Sorting works on integer keys in the order of the elements. The templates give positions, and formulas the rest."""

from __future__ import annotations

import functools

import torch

from framejit.compiler import ops
from framejit.compiler.cpu.sorting.radix import Argsort
from framejit.compiler.cpu.sorting.selection import SmallestKeys
from framejit.compiler.index import Index, at_most, dot, hint, product, var
from framejit.compiler.layout import dense_strides, unravel
from framejit.compiler.lowering.context import Context, Position, require
from framejit.compiler.lowering.elements import is_nan, widen, wrap_dim
from framejit.compiler.lowering.movement import replaced
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.ops import Scalar
from framejit.compiler.program import Function
from framejit.compiler.schedule import Template
from framejit.support.dtypes import INTEGERS

_ELEMENTS_PER_HEAP_ENTRY = 64  # with fewer, eager selects in another way, which orders equal elements differently
_LONGEST_COMPARED = 32767


@functools.cache
def _eager_uses_gccs_library() -> bool:
    """Another C++ library leaves equal elements in another order."""
    x = torch.tensor([0, 1, 2] * 44, dtype=torch.float32, device="cpu")
    return (x[:20].sort().indices[:7].tolist(), x.topk(2).indices.tolist()) == ([18, 3, 15, 6, 12, 9, 0], [5, 2])


def _key(value: Scalar, descending: bool) -> Scalar:
    """All NaNs are equal and greatest, and so are the two zeros to each other."""
    value = widen(value)
    integer = torch.int64 if value.dtype.itemsize == 8 else torch.int32
    if value.dtype.is_floating_point:
        bits, greatest = ops.bitcast(value + 0, integer), torch.iinfo(integer).max
        value = ops.where(is_nan(value), greatest, ops.where(bits < 0, bits ^ ops.constant(greatest, integer), bits))
    return ~ops.cast(value, integer) if descending else ops.cast(value, integer)


def _ordered(
    cx: Context, template: Template, x: Operand, dim: int, descending: bool, count: Index
) -> tuple[Operand, Operand]:
    """The first `count` elements of each row in order, and their positions."""
    length, others = x.sizes[dim], replaced(x.sizes, dim)
    if not at_most(length, (1 << 31) - 1):
        cx.check_size((1 << 31) - 1 - length)
    cx.reused(x)
    row, position = var("row", product(others)), var("position", length)
    outer = unravel(row, others, dense_strides(others))
    key = Function((row, position), _key(x.load((*outer[:dim], position, *outer[dim:])), descending))
    (order,) = cx.template(template, [], [((row.size, count), torch.int32)], functions=[key], epilogue=False)

    def place(index: Position) -> Scalar:
        return order.load((dot(replaced(index, dim), dense_strides(others)), index[dim]))

    values = cx.pointwise(lambda index: x.load(replaced(index, dim, ops.indirect(place(index), length))))
    return values, cx.pointwise(place, cx.results[1])


def _sorted_dim(x: Operand, dim: int) -> int:
    require(x.rank and all(at_most(1, size) for size in x.sizes))
    dim = wrap_dim(dim, x.rank)
    require(1 < hint(x.sizes[dim]) < 1 << 30)
    return dim


def sort(
    cx: Context, x: Operand, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Operand, Operand]:
    dim = _sorted_dim(x, dim)
    if not stable:
        is_by_digits = x.rank == 1 and x.dtype in INTEGERS and not descending  # in eager, if it is long enough
        require(_eager_uses_gccs_library() and (not is_by_digits or at_most(x.numel, _LONGEST_COMPARED)))
    return _ordered(cx, Argsort(bool(stable)), x, dim, descending, x.sizes[dim])


def topk(
    cx: Context, x: Operand, count: Index, dim: int = -1, largest: bool = True, is_sorted: bool = True
) -> tuple[Operand, Operand]:
    dim = _sorted_dim(x, dim)
    require(isinstance(count, int) and count > 0 and x.dtype != torch.bool and _eager_uses_gccs_library())
    require(at_most(count * _ELEMENTS_PER_HEAP_ENTRY, x.sizes[dim]))
    return _ordered(cx, SmallestKeys(), x, dim, largest, count)
