"""Softmax, the norm layers and the loss that follows them.

Each keeps its statistics per row and returns a formula. Fusion makes one kernel of the two, and a reader that needs
only a few elements, as the loss does, never computes the rest.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from framejit.compiler import ops
from framejit.compiler.index import Index, at_most, exact_quotient
from framejit.compiler.layout import Layout, Sizes, positions
from framejit.compiler.lowering.context import Context, Number, require
from framejit.compiler.lowering.elements import arithmetic_dtype, differs, equal, exp, log, rsqrt, widen
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.registry import lowering
from framejit.compiler.lowering.rows import Rows
from framejit.compiler.ops import Scalar
from framejit.support.dtypes import FLOATS, HALVES, REALS

_NO_REDUCTION, _MEAN = 0, 1


def _softmax_parts(cx: Context, x: Operand, dim: int, widens: bool = False) -> tuple[Rows, Scalar, Scalar, Scalar]:
    """The rows, an element, its row's maximum, and the sum of exponentials."""
    require(cx.result.dtype in REALS and (not widens or (cx.device.type != "cpu" and x.dtype == torch.float16)))
    rows = Rows.of(cx, x, dim)
    value = widen(ops.cast(cx.read_again(x).load(rows.index), cx.result.dtype))
    peak = rows.reduce("maximum", value)
    return rows, value, rows.shared(peak), rows.reduce("add", exp(value - peak))


@lowering("_softmax")
def softmax(cx: Context, x: Operand, dim: int, half_to_float: bool) -> Operand:
    rows, value, peak, total = _softmax_parts(cx, x, dim, half_to_float)
    return cx.pointwise(lambda _: exp(value - peak) * rows.shared(1 / total))


@lowering("_safe_softmax")
def safe_softmax(cx: Context, x: Operand, dim: int, dtype: object = None) -> Operand:
    rows, value, peak, total = _softmax_parts(cx, x, dim)
    return cx.pointwise(lambda _: ops.where(equal(peak, -math.inf), 0, exp(value - peak) * rows.shared(1 / total)))


@lowering("_log_softmax")
def log_softmax(cx: Context, x: Operand, dim: int, half_to_float: bool) -> Operand:
    rows, value, peak, total = _softmax_parts(cx, x, dim, half_to_float)
    return cx.pointwise(lambda _: value - peak - rows.shared(log(total)))


def _require_parameters(
    cx: Context, x: Operand, sizes: Sequence[Index], *parameters: Operand | None, mixes_on_gpu: bool = False
) -> None:
    """They share one dtype: the input's, or float32 beside a half-precision input where eager takes that."""
    given = [parameter for parameter in parameters if parameter]
    dtypes = {parameter.dtype for parameter in given}
    mixed = x.dtype in HALVES and dtypes == {torch.float32} and (mixes_on_gpu or cx.device.type == "cpu")
    require(x.dtype in REALS and (dtypes <= {x.dtype} or mixed))
    require(all(cx.reused(parameter).sizes == tuple(sizes) for parameter in given))


def _affine(value: Scalar, weight: Operand | None, bias: Operand | None, index: Sequence[Index]) -> Scalar:
    if weight and bias:
        return ops.apply("fma", value, widen(weight.load(index)), widen(bias.load(index)))
    if weight:
        return value * widen(weight.load(index))
    return value + widen(bias.load(index)) if bias else value


def _standardized(cx: Context, x: Operand, dims: range, eps: Number) -> tuple[Rows, Scalar, Scalar, Scalar]:
    """The rows; an element less its row's mean, over the spread; that mean; and the reciprocal of the spread."""
    rows = Rows.of(cx, cx.read_again(x), dims)
    require(at_most(1, rows.count))
    value = widen(x.load(rows.index))
    mean, variance = rows.moments(value)
    scale = rsqrt(variance + cx.number(eps, value.dtype))
    return rows, (value - rows.shared(mean)) * rows.shared(scale), mean, scale


def _standardized_by_channel(cx: Context, x: Operand, eps: Number) -> tuple[Rows, Scalar, Scalar, Scalar]:
    """In channels-last images a group is too narrow for a vector, so this works on each channel instead."""
    channels = Rows.of(cx, cx.read_again(x), range(3, x.rank))
    require(at_most(1, channels.count))
    per_channel = Layout.dense((*x.sizes[:3], *[1] * (x.rank - 3)), arithmetic_dtype(x.dtype))
    rows = Rows(cx, per_channel.sizes, [2])
    value = widen(x.load(channels.index))
    means, variances = map(channels.shared, channels.moments(value))
    mean, between_channels = rows.moments(means)
    scale = rsqrt(between_channels + rows.mean(variances) + cx.number(eps, value.dtype))

    def repeated(statistic: Scalar) -> Scalar:
        storage = cx.pointwise(lambda _: rows.shared(statistic), per_channel).storage
        return cx.stored(cx.realize(storage)).load(channels.index)

    return rows, (value - repeated(mean)) * repeated(scale), mean, scale


@lowering("native_layer_norm")
def layer_norm(
    cx: Context, x: Operand, shape: Sizes, weight: Operand | None, bias: Operand | None, eps: Number
) -> tuple[Operand, ...]:
    require(shape and x.sizes[-len(shape) :] == tuple(shape))
    _require_parameters(cx, x, shape, weight, bias)
    rows, value, mean, scale = _standardized(cx, x, range(x.rank - len(shape), x.rank), eps)
    result = cx.pointwise(lambda index: _affine(value, weight, bias, index))
    return result, rows.result(mean, cx.results[1]), rows.result(scale, cx.results[2])


@lowering("native_group_norm")
def group_norm(
    cx: Context,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    batch: Index,
    channels: Index,
    pixels: Index,
    groups: int,
    eps: Number,
) -> tuple[Operand, ...]:
    members = exact_quotient(channels, groups) if groups > 0 else None
    require(members and x.sizes[:2] == (batch, channels) and x.numel == batch * channels * pixels)
    assert members
    _require_parameters(cx, x, (channels,), weight, bias)
    sizes = (batch, groups, members, *x.sizes[2:])
    grouped = Operand(x.storage, sizes, (x.strides[0], x.strides[1] * members, *x.strides[1:]), x.offset)
    if x.strides[1] == 1 and pixels != 1:
        rows, value, mean, scale = _standardized_by_channel(cx, grouped, eps)
    else:
        rows, value, mean, scale = _standardized(cx, grouped, range(2, len(sizes)), eps)
    strides = cx.result.strides
    layout = Layout(sizes, (strides[0], strides[1] * members, *strides[1:]), x.dtype)
    result = cx.pointwise(lambda index: _affine(value, weight, bias, [index[1] * members + index[2]]), layout)
    statistics = rows.result(mean, cx.results[1]), rows.result(scale, cx.results[2])
    return Operand(result.storage, x.sizes, strides), *statistics


@lowering("_native_batch_norm_legit_no_training")
def batch_norm(
    cx: Context,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    mean: Operand,
    variance: Operand,
    momentum: Number,
    eps: Number,
) -> tuple[Operand, ...]:
    require(x.rank >= 2)
    _require_parameters(cx, x, x.sizes[1:2], weight, bias, mean, variance, mixes_on_gpu=True)
    per_channel = Layout.dense(mean.sizes, arithmetic_dtype(x.dtype))
    channel = positions(mean.sizes)
    inverse = rsqrt(widen(variance.load(channel)) + cx.number(eps, per_channel.dtype))
    factor = _affine(inverse, weight, None, channel)
    offset = _affine(-(widen(mean.load(channel)) * factor), None, bias, channel)
    scale, shift = (cx.reused(cx.pointwise(lambda _, v=v: v, per_channel)) for v in (factor, offset))  # type: ignore[misc]
    result = cx.pointwise(lambda index: _affine(widen(x.load(index)), scale, shift, index[1:2]))
    # The CPU returns empty statistics, whose formulas are never evaluated.
    return result, cx.pointwise(mean.load, cx.results[1]), cx.pointwise(lambda _: inverse, cx.results[2])


@lowering("nll_loss_forward nll_loss2d_forward")
def nll_loss(
    cx: Context, x: Operand, target: Operand, weight: Operand | None, reduction: int, ignored: Index
) -> tuple[Operand, Operand]:
    require(x.dtype in FLOATS and target.dtype == torch.int64 and x.rank in (2, 4))
    classes = x.sizes[1]
    require(target.sizes == (x.sizes[0], *x.sizes[2:]) and at_most(1, classes))
    require(not weight or (weight.sizes == (classes,) and weight.dtype == x.dtype))
    rows = Rows.of(cx, cx.reused(target), None)
    label = target.load(rows.index)
    counts = differs(label, ops.index(ignored))
    cx.check(target.sizes, lambda _: ~counts | ((label >= 0) & (label < ops.index(classes))))
    chosen = ops.indirect(label, classes)
    share = ops.where(counts, weight.load([chosen]) if weight else ops.constant(1, x.dtype), 0)
    loss = ops.where(counts, -x.load((rows.index[0], chosen, *rows.index[1:])) * share, 0)
    if reduction == _NO_REDUCTION:
        return cx.pointwise(lambda _: loss), cx.pointwise(lambda _: ops.constant(0, x.dtype), cx.results[1])
    total, total_weight = rows.reduce("add", loss), rows.reduce("add", share)
    return rows.result(total / total_weight if reduction == _MEAN else total), rows.result(total_weight, cx.results[1])
