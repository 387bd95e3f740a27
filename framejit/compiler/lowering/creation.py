"""Operators that make a tensor from numbers. They stay formulas, and so usually take no memory."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from framejit.compiler import ops
from framejit.compiler.index import Expr, Index, at_most
from framejit.compiler.lowering.context import Context, Number, Position, require
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.registry import lowering
from framejit.compiler.ops import Scalar
from framejit.support.dtypes import FLOATS, INTEGERS
from framejit.torch_internals.switches import fills_empty_tensors


def _filled(number: Number, cx: Context, *shape: Any, **options: Any) -> Operand:
    value = cx.number(number, cx.result.dtype, checked=True)
    return cx.pointwise(lambda _: value)


lowering("zeros zeros_like new_zeros zero")(functools.partial(_filled, 0))
lowering("ones ones_like new_ones")(functools.partial(_filled, 1))


@lowering("empty.memory_format empty_like empty_strided new_empty new_empty_strided")
def empty(cx: Context, *shape: Any, **options: Any) -> Operand:
    dtype = cx.result.dtype
    if not fills_empty_tensors():
        result = _filled(0, cx)
        result.storage.is_undefined = True
        return result
    return _filled(math.nan if dtype.is_floating_point else dtype == torch.bool or torch.iinfo(dtype).max, cx)


@lowering("full full_like new_full scalar_tensor fill.Scalar")
def full(cx: Context, *shape_then_value: Any, **options: Any) -> Operand:
    return _filled(shape_then_value[-1], cx)


@lowering("fill.Tensor")
def fill(cx: Context, x: Operand, value: Operand) -> Operand:
    require(value.rank == 0)
    return cx.pointwise(cx.reused(value).load)


@lowering("arange")
def count_up(cx: Context, end: Number, **options: Any) -> Operand:
    return arange(cx, 0, end, **options)


@lowering("arange.start arange.start_step")
def arange(cx: Context, start: Any, end: Any, step: Any = 1, **options: Any) -> Operand:
    dtype = cx.result.dtype
    whole = all(isinstance(number, (int, Expr)) for number in (start, end, step))
    require(dtype in FLOATS or (whole and dtype in INTEGERS))

    def element(index: Position) -> Scalar:
        if whole:
            return ops.index(start + index[0] * step)
        position = ops.cast(ops.index(index[0]), torch.float64)
        return cx.number(start, torch.float64) + position * cx.number(step, torch.float64)

    return cx.pointwise(element)


@lowering("linspace")
def linspace(cx: Context, start: Number, end: Number, steps: Index, **options: Any) -> Operand:
    dtype = cx.result.dtype
    require(dtype in FLOATS and at_most(2, steps))
    first, last = cx.number(start, dtype, checked=True), cx.number(end, dtype, checked=True)
    return cx.pointwise(lambda index: evenly_spaced(cx, first, last, steps, index[0]))


def evenly_spaced(cx: Context, first: Scalar, last: Scalar, steps: Index, at: Index) -> Scalar:
    """Each half counts from its own end, so both ends are exact."""
    step = (last - first) / cx.number(steps - 1, first.dtype)
    rising = ops.apply("fma", step, cx.number(at, first.dtype), first)
    falling = ops.apply("fma", -step, cx.number(steps - 1 - at, first.dtype), last)
    return ops.where(ops.nonnegative(at - steps // 2), falling, rising)


@lowering("eye eye.m")
def eye(cx: Context, *shape: Any, **options: Any) -> Operand:
    return cx.pointwise(lambda index: ops.in_range(index[0] - index[1], 1))
