"""Sums, extremes, variances, norms and scans."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from framejit.compiler import ops
from framejit.compiler.index import at_most, dot, minimum
from framejit.compiler.lowering.context import Context, Number, require
from framejit.compiler.lowering.elements import arithmetic_dtype, common_dtype, equal, exp, is_nan, log, widen, wrap_dim
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.registry import lowering
from framejit.compiler.lowering.rows import Rows
from framejit.compiler.ops import Scalar
from framejit.support.dtypes import BOOLS, FLOATS, NUMBERS, REALS

Dims = Sequence[int] | int | None

_MOST_COMPARED = 128


def _terms(cx: Context, rows: Rows, x: Operand) -> Scalar:
    """Eager converts the elements to the result's dtype before it combines them."""
    return widen(ops.cast(x.load(rows.index), cx.result.dtype))


def _accumulate(
    combiner: str, cx: Context, x: Operand, dims: Dims = None, keepdim: bool = False, *, dtype: object = None
) -> Operand:
    require(cx.result.dtype not in BOOLS)
    rows = Rows.of(cx, x, dims)
    return rows.result(rows.reduce(combiner, _terms(cx, rows, x)))


lowering("sum sum.dim_IntList")(functools.partial(_accumulate, "add"))
lowering("prod prod.dim_int")(functools.partial(_accumulate, "mul"))


@lowering("mean mean.dim")
def mean(cx: Context, x: Operand, dims: Dims = None, keepdim: bool = False, *, dtype: object = None) -> Operand:
    require(cx.result.dtype in REALS and (dtype or x.dtype in REALS))
    rows = Rows.of(cx, x, dims)
    total = rows.reduce("add", ops.cast(x.load(rows.index), arithmetic_dtype(cx.result.dtype)))
    return rows.result(total, then=lambda total: total / ops.cast(ops.index(rows.count), total.dtype))


@lowering("nansum")
def nansum(cx: Context, x: Operand, dims: Dims = None, keepdim: bool = False, *, dtype: object = None) -> Operand:
    require(x.dtype in REALS and cx.result.dtype in REALS)
    rows = Rows.of(cx, x, dims)
    value = _terms(cx, rows, x)
    return rows.result(rows.reduce("add", ops.where(is_nan(value), 0, value)))


@lowering("count_nonzero count_nonzero.dim_IntList")
def count_nonzero(cx: Context, x: Operand, dims: Dims = None) -> Operand:
    rows = Rows.of(cx, x, dims)
    return rows.result(rows.reduce("add", ops.cast(ops.cast(x.load(rows.index), torch.bool), torch.int64)))


def _logical(combiner: str, cx: Context, x: Operand, dims: Dims = None, keepdim: bool = False) -> Operand:
    require(dims != [])  # these two take an empty list to mean no dims
    rows = Rows.of(cx, x, dims)
    return rows.result(rows.reduce(combiner, ops.cast(x.load(rows.index), torch.bool)))


lowering("any any.dim any.dims _is_any_true")(functools.partial(_logical, "or"))
lowering("all all.dim all.dims _is_all_true")(functools.partial(_logical, "and"))


@lowering("isin.Tensor_Tensor")
def is_among(cx: Context, x: Operand, among: Operand, *, assume_unique: bool = False, invert: bool = False) -> Operand:
    """It compares all pairs, so one side must be short. Eager sorts long ones, and then relies on `assume_unique`."""
    require(not assume_unique and {x.dtype, among.dtype} <= NUMBERS)
    require(any(at_most(side.numel, _MOST_COMPARED) for side in (x, among)))
    dtype, rows = common_dtype((x, among)), Rows(cx, (*x.sizes, among.numel), [x.rank])
    left = cx.reused(x).load(rows.index[:-1])
    right = cx.reused(cx.reshape(among, [among.numel])).load(rows.index[-1:])
    found = rows.reduce("or", equal(ops.cast(left, dtype), ops.cast(right, dtype)))
    return rows.result(~found if invert else found)


@lowering("trace")
def trace(cx: Context, x: Operand) -> Operand:
    require(x.rank == 2 and x.dtype in NUMBERS)
    return _accumulate("add", cx, replace(x, sizes=(minimum(*x.sizes),), strides=(sum(x.strides),)))


def _nonempty_rows(cx: Context, x: Operand, dims: Dims) -> Rows:
    rows = Rows.of(cx, x, dims)
    require(at_most(1, rows.count))
    return rows


def _extreme(combiner: str, cx: Context, x: Operand, dims: Dims = None, keepdim: bool = False) -> Operand:
    rows = _nonempty_rows(cx, x, dims)
    return rows.result(rows.reduce(combiner, widen(x.load(rows.index))))


@lowering("aminmax")
def extremes(cx: Context, x: Operand, *, dim: int | None = None, keepdim: bool = False) -> tuple[Operand, Operand]:
    return _extreme("minimum", cx, x, dim), _extreme("maximum", cx, x, dim)


def _extreme_and_place(
    combiner: str, cx: Context, x: Operand, dim: int | None = None, keepdim: bool = False
) -> tuple[Operand, Operand]:
    """A second pass finds the first element that equals the extreme. A NaN is the extreme wherever there is one."""
    rows = _nonempty_rows(cx, x, dim)
    value = widen(x.load(rows.index))
    extreme = rows.reduce(combiner, value)
    dtype = torch.int32 if at_most(rows.count, (1 << 31) - 1) else torch.int64
    position = ops.cast(ops.index(rows.position), dtype)
    place = rows.reduce("minimum", ops.where(equal(value, extreme) | is_nan(value), position, torch.iinfo(dtype).max))
    return rows.result(extreme), rows.result(ops.cast(place, torch.int64), cx.results[-1])


def _place(combiner: str, cx: Context, x: Operand, dim: int | None = None, keepdim: bool = False) -> Operand:
    require(x.dtype != torch.bool)
    return _extreme_and_place(combiner, cx, x, dim)[1]


for _name, _combiner in (("max", "maximum"), ("min", "minimum")):
    lowering(f"{_name} a{_name}")(functools.partial(_extreme, _combiner))
    lowering(f"{_name}.dim")(functools.partial(_extreme_and_place, _combiner))
    lowering(f"arg{_name}")(functools.partial(_place, _combiner))


def _wide_moments(rows: Rows, value: Scalar) -> tuple[Scalar, Scalar]:
    """Eager on the CPU keeps a running mean in float64, so no sum may overflow here that would not there."""
    wide = ops.cast(value, torch.float64)
    share = 1 / ops.cast(ops.index(rows.count), torch.float64)
    if value.dtype == torch.float64:
        average = rows.reduce("add", wide * share)
        average += rows.reduce("add", (wide - average) * share)
    else:
        average = rows.mean(wide)
        average += average * 0  # an infinity gives NaN
    return average, rows.mean((wide - average) * (wide - average))


def _spread(
    root: bool, cx: Context, x: Operand, dims: Dims = None, *, correction: Number | None = None, keepdim: bool = False
) -> Operand | tuple[Operand, Operand]:
    rows = Rows.of(cx, x, dims)
    correction = 1 if correction is None else correction
    # With no degrees of freedom left, eager warns.
    require(
        x.dtype in REALS and isinstance(correction, (int, float)) and at_most(math.floor(correction) + 1, rows.count)
    )
    value = x.load(rows.index)
    average, variance = _wide_moments(rows, value) if cx.device.type == "cpu" else rows.moments(widen(value))
    if correction != 0:
        count = ops.cast(ops.index(rows.count), variance.dtype)
        variance = variance * (count / (count - cx.number(correction, variance.dtype)))
    spread = rows.result(ops.apply("sqrt", variance) if root else variance)
    return spread if len(cx.results) == 1 else (spread, rows.result(average, cx.results[1]))


lowering("var.correction var_mean.correction")(functools.partial(_spread, False))
lowering("std.correction std_mean.correction")(functools.partial(_spread, True))


@lowering("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim")
def vector_norm(
    cx: Context, x: Operand, order: Number = 2, dims: Dims = None, keepdim: bool = False, *, dtype: object = None
) -> Operand:
    require(x.dtype in REALS and torch.promote_types(x.dtype, cx.result.dtype) == cx.result.dtype)
    require(order in (1, 2, math.inf))
    rows = _nonempty_rows(cx, x, dims) if order == math.inf else Rows.of(cx, x, dims)
    value = _terms(cx, rows, x)
    if order == 2 and rows.count != 1:
        return rows.result(ops.apply("sqrt", rows.reduce("add", value * value)))
    return rows.result(rows.reduce("add" if order == 1 else "maximum", ops.apply("abs", value)))


@lowering("logsumexp")
def logsumexp(cx: Context, x: Operand, dims: Dims, keepdim: bool = False) -> Operand:
    require(cx.result.dtype in FLOATS and dims)
    rows = Rows.of(cx, x, dims)
    value = _terms(cx, rows, x)
    peak = rows.reduce("maximum", value)
    shift = ops.where(equal(ops.apply("abs", peak), math.inf), 0, peak)
    return rows.result(log(rows.reduce("add", exp(value - shift))) + shift)


def _scan(combiner: str, cx: Context, x: Operand, dim: int, *, dtype: object = None) -> Operand:
    require(cx.result.dtype not in BOOLS)
    rows = Rows(cx, x.sizes, [wrap_dim(dim, x.rank)])
    value = _terms(cx, rows, x)
    if not rows.reduced:
        return cx.pointwise(lambda _: rows.reduce(combiner, value) if x.rank else value)
    if x.strides[dim] == 1 != cx.result.strides[dim]:  # it would scatter its results
        require(not cx.is_worth_a_call)
    running = ops.cast(ops.scan(combiner, value), cx.result.dtype)
    return cx.stored(cx.compute(cx.result, rows.parallel, rows.reduced, dot(rows.index, cx.result.strides), running))


lowering("cumsum")(functools.partial(_scan, "add"))
lowering("cumprod")(functools.partial(_scan, "mul"))
