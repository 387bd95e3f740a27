"""Convolutions, forward, transposed and backward.

Templates read and write planar images, whatever eager's layout is: only then can they read weights where they lie.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence

from framejit.compiler import ops
from framejit.compiler.cpu.templates import winograd
from framejit.compiler.cpu.templates.convolution import Convolution, WeightGradient
from framejit.compiler.cpu.templates.lowering.matmul import (
    product,
    require_floats,
    require_no_faster_library,
    widened,
    with_dim,
)
from framejit.compiler.cpu.templates.patches import Window
from framejit.compiler.cpu.templates.stencil import Stencil
from framejit.compiler.index import Index, at_most, dot, hint
from framejit.compiler.index import product as product_of
from framejit.compiler.ir import Value
from framejit.compiler.layout import Layout, Sizes, dense_strides, positions, same_strides
from framejit.compiler.lowering.context import Context, Position, require
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.rows import Rows
from framejit.compiler.schedule import Template, View

_MOST_UNROLLED_TAPS = 9
_MOST_STENCIL_FILTERS, _MOST_STENCIL_CHANNELS, _FEWEST_STENCIL_PIXELS = 8, 16, 25
_MOST_PHASES = 8
_FEWEST_PIXELS_ALONE = 128  # images with fewer are multiplied together
_FEWEST_WINOGRAD_CHANNELS, _FEWEST_WINOGRAD_PIXELS = 16, 49


def _each_axis(numbers: Sizes, axes: int, least: int) -> tuple[int, ...]:
    checked = tuple(number for number in numbers if isinstance(number, int) and least <= number < 1 << 20)
    require(len(checked) == len(numbers) and len(numbers) in (1, axes))
    return checked * (axes // len(numbers))


def _window(axes: int, stride: Sizes, padding: Sizes, dilation: Sizes, groups: Index) -> Window:
    (count,) = _each_axis((groups,), 1, 1)
    numbers = _each_axis(stride, axes, 1), _each_axis(padding, axes, 0), _each_axis(dilation, axes, 1)
    return Window(*numbers, count, (0,) * axes)


def _require_images(images: Operand, weight: Operand, window: Window, transposed: bool, output_padding: Sizes) -> None:
    # With more padding than this, convolving the output would give more pixels than the input has.
    require(all(map(operator.lt, _each_axis(output_padding, len(window.stride), 0), window.stride)))
    require(images.rank == weight.rank and 3 <= images.rank <= 5 and weight.sizes[0] % window.groups == 0)
    require(images.sizes[1] == (weight.sizes[0] if transposed else weight.sizes[1] * window.groups))
    require(all(isinstance(size, int) for size in weight.sizes))


def convolution(
    cx: Context,
    images: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: Index,
) -> Operand:
    dtype = require_floats(images, weight, bias)
    window = _window(max(images.rank - 2, 1), stride, padding, dilation, groups)
    _require_images(images, weight, window, transposed, output_padding)
    require(bias is None or bias.sizes == cx.result.sizes[1:2])
    result = (_convolve_transposed if transposed else _convolve)(cx, images, weight, window, cx.result.sizes)
    if bias is None:
        return result
    return cx.pointwise(lambda index: ops.apply("add", result.load(index), ops.cast(bias.load(index[1:2]), dtype)))


def convolution_backward(
    cx: Context,
    upstream: Operand,
    images: Operand,
    weight: Operand,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: Index,
    wanted: Sequence[bool],
) -> list[Operand | None]:
    dtype = require_floats(upstream, images, weight)
    window = _window(max(images.rank - 2, 1), stride, padding, dilation, groups)
    _require_images(images, weight, window, transposed, output_padding)
    require(len(cx.results) == sum(wanted) and upstream.rank == images.rank)
    upstream = cx.reused(upstream)
    gradients: list[Operand | None] = [None, None, None]
    if wanted[0]:
        gradients[0] = (_convolve if transposed else _convolve_transposed)(cx, upstream, weight, window, images.sizes)
    if wanted[1]:
        pair = (images, upstream) if transposed else (upstream, images)
        gradients[1] = _weight_gradient(cx, *pair, window, weight.sizes)
    if wanted[2]:
        rows = Rows.of(cx, upstream, [0, *range(2, upstream.rank)])
        gradients[2] = rows.result(rows.reduce("add", ops.cast(upstream.load(rows.index), dtype)), cx.results[-1])
    return gradients


def _weight_gradient(cx: Context, upstream: Operand, images: Operand, window: Window, sizes: Sizes) -> Operand:
    if window.groups > 1 and sizes[1] == 1:
        return _depthwise_weight_gradient(cx, upstream, images, window, sizes)
    require_no_faster_library(images.dtype, upstream.numel)
    upstream, images = widened(cx, upstream).permute((1, 0, *range(2, images.rank))), widened(cx, images)
    filters, patch = sizes[0] // window.groups, product_of(sizes[1:])
    left = cx.view(upstream, range(images.rank))
    left_sizes = (window.groups, filters, product_of(upstream.sizes[1:]))
    inputs = [left._replace(sizes=left_sizes, strides=dense_strides(left_sizes)), cx.view(images, range(images.rank))]
    template = WeightGradient(window, tuple(map(hint, sizes[2:])))
    return cx.reshape(cx.template(template, inputs, [((window.groups, filters, patch), images.dtype)])[0], sizes)


def _depthwise_weight_gradient(
    cx: Context, upstream: Operand, images: Operand, window: Window, sizes: Sizes
) -> Operand:
    """It would fill no tile of a product, so each tap is a sum over the pixels."""
    upstream, images = (cx.reused(widened(cx, x)) for x in (upstream, images))
    rank = len(sizes)
    rows = Rows(cx, (*sizes, upstream.sizes[0], *upstream.sizes[2:]), range(rank, 2 * rank - 1))
    (filter, _, *tap), (image, *pixel) = rows.index[:rank], rows.index[rank:]
    value, inside = _under_tap(images, (image, filter // (sizes[0] // window.groups)), pixel, tap, window)
    total = rows.reduce("add", ops.where(inside, value * upstream.load((image, filter, *pixel)), 0))
    return cx.reshape(rows.keep(total), sizes)


def _under_tap(
    images: Operand, plane: Position, pixel: Sequence[Index], tap: Sequence[Index], window: Window
) -> tuple[Value, Value]:
    """The element that a tap meets at a pixel of the result, and whether it is inside the image."""
    steps = zip(pixel, tap, *window[:3], strict=True)
    source = [at * stride + step * dilation - padding for at, step, stride, padding, dilation in steps]
    inside = functools.reduce(Value.__and__, map(ops.in_range, source, images.sizes[2:]))
    return images.load((*plane, *source), inside), inside


def _convolve_transposed(cx: Context, images: Operand, weight: Operand, window: Window, sizes: Sizes) -> Operand:
    """Each phase of the stride has pixels and taps of its own, and is a plain convolution with those taps reversed."""
    if set(window.stride) == {1}:
        return _phase(cx, images, weight, window, sizes, (0,) * len(window.stride))
    require(set(window.dilation) == {1} and math.prod(window.stride) <= _MOST_PHASES)
    require(all(map(at_most, window.stride, sizes[2:])))
    images = cx.reused(images)
    whole = cx.buffer(Layout.dense(sizes, require_floats(images)))
    for phase in itertools.product(*map(range, window.stride)):
        part = _phase(cx, images, weight, window, sizes, phase)
        index = positions(part.sizes)
        pixel = (at * stride + first for at, stride, first in zip(index[2:], window.stride, phase, strict=True))
        cx.write(whole, index, dot((*index[:2], *pixel), whole.strides), part.load(index))
    return cx.stored(whole)


def _phase(
    cx: Context, images: Operand, weight: Operand, window: Window, sizes: Sizes, phase: Sequence[int]
) -> Operand:
    outputs, extents, last_taps, paddings, extras = list(sizes[:2]), [], [], [], []
    for first, size, source, taps, stride, padding, dilation in zip(
        phase, sizes[2:], images.sizes[2:], weight.sizes[2:], *window[:3], strict=True
    ):
        own_taps = range((first + padding) % stride, hint(taps), stride)
        reach = dilation * (len(own_taps) - 1)
        outputs.append((size - first + stride - 1) // stride)
        extents.append(len(own_taps))
        last_taps.append(own_taps[-1] if own_taps else 0)
        paddings.append(reach - (first + padding) // stride)
        extras.append(outputs[-1] + reach - source - 2 * paddings[-1])
    require(all(isinstance(extra, int) for extra in extras))
    dtype, channels, filters = require_floats(images), weight.sizes[0] // window.groups, weight.sizes[1]
    if 0 in extents:
        return cx.pointwise(lambda _: ops.constant(0, dtype), Layout.dense(outputs, dtype))

    def element(index: Position) -> Value:
        tap = (last - at * stride for last, at, stride in zip(last_taps, index[2:], window.stride, strict=True))
        return weight.load((index[0] // filters * channels + index[1], index[0] % filters, *tap))

    layout = Layout.dense((sizes[1], channels, *extents), weight.dtype, (0, *range(2, weight.rank), 1))
    plain = window._replace(stride=(1,) * len(phase), padding=tuple(paddings), extra=tuple(map(hint, extras)))
    return _convolve(cx, images, cx.pointwise(element, layout), plain, tuple(outputs))


def _convolve(cx: Context, images: Operand, weight: Operand, window: Window, sizes: Sizes) -> Operand:
    (count, filters), pixels, taps = sizes[:2], product_of(sizes[2:]), hint(product_of(weight.sizes[2:]))
    if weight.sizes[1] == 1 and filters == window.groups and taps <= _MOST_UNROLLED_TAPS:
        return _depthwise(cx, images, weight, window, sizes)
    if taps == 1 and window.groups == 1 and set(window.stride) == {1} and not window.is_padded:
        matrix, last = cx.reshape(weight, weight.sizes[:2]), (0, *range(2, images.rank), 1)
        if images.strides[1] == 1 and pixels != 1:
            rows = cx.reshape(images.permute(last), (1, count * pixels, images.sizes[1]))
            result = product(cx, rows, with_dim(matrix.permute((1, 0)), 0))
            return cx.reshape(result, [sizes[dim] for dim in last]).permute((0, -1, *range(1, images.rank - 1)))
        if count == 1 or hint(pixels) >= _FEWEST_PIXELS_ALONE:
            columns = cx.reshape(images, (*images.sizes[:2], pixels))
            return cx.reshape(product(cx, with_dim(matrix, 0, count), columns), sizes)
    require_no_faster_library(images.dtype, count * pixels if window.groups == 1 else 1)
    images, weight = widened(cx, images), widened(cx, weight)
    choose = _stencil if _suits_stencil(images, weight, window, pixels) else _patch_product
    template, inputs = choose(cx, images, weight, window, count * pixels)
    return cx.reshape(cx.template(template, inputs, [((count, filters, pixels), images.dtype)])[0], sizes)


def _patch_product(
    cx: Context, images: Operand, weight: Operand, window: Window, pixels: Index
) -> tuple[Template, list[View]]:
    planar, last = tuple(range(images.rank)), (0, *range(2, images.rank), 1)
    channels_last = _is_dense(weight, last) and not _is_dense(weight, planar)
    template = Convolution(window, channels_last, _suits_winograd(weight, window, pixels))
    return template, [cx.view(images, planar), cx.view(weight, last if channels_last else planar)]


def _suits_stencil(images: Operand, weight: Operand, window: Window, pixels: Index) -> bool:
    filters, channels, depth = map(
        hint, (weight.sizes[0] // window.groups, weight.sizes[1], product_of(weight.sizes[1:]))
    )
    is_small = depth <= _MOST_UNROLLED_TAPS or (filters <= _MOST_STENCIL_FILTERS and channels <= _MOST_STENCIL_CHANNELS)
    return is_small and images.rank <= 4 and max(window.stride) <= 2 and hint(pixels) >= _FEWEST_STENCIL_PIXELS


def _stencil(
    cx: Context, images: Operand, weight: Operand, window: Window, pixels: Index
) -> tuple[Template, list[View]]:
    if images.rank == 3:
        images, weight = with_dim(images, 2), with_dim(weight, 2)
        window = Window(
            (1, *window.stride), (0, *window.padding), (1, *window.dilation), window.groups, (0, *window.extra)
        )
    return Stencil(window), [cx.view(x, range(4)) for x in (images, weight)]


def _is_dense(x: Operand, order: tuple[int, ...]) -> bool:
    return same_strides(x.sizes, x.strides, dense_strides(x.sizes, order))


def _suits_winograd(weight: Operand, window: Window, pixels: Index) -> bool:
    """Transforming the weights on every call pays only if enough pixels use them."""
    filters, channels, *taps = weight.sizes
    return (
        taps == [3, 3]
        and (window.stride, window.dilation, window.groups) == ((1, 1), (1, 1), 1)
        and channels % winograd.CHANNEL_MULTIPLE == 0
        and all(at_most(_FEWEST_WINOGRAD_CHANNELS, size) for size in (filters, channels))
        and hint(pixels) >= _FEWEST_WINOGRAD_PIXELS
    )


def _depthwise(cx: Context, images: Operand, weight: Operand, window: Window, sizes: Sizes) -> Operand:
    """With one channel and one filter in each group, a pixel is a short formula."""
    images, weight = cx.reused(widened(cx, images)), cx.reused(widened(cx, weight))

    def element(index: Position) -> Value:
        image, channel, *pixel = index
        total = ops.constant(0, images.dtype)
        for tap in itertools.product(*(range(hint(size)) for size in weight.sizes[2:])):
            value, inside = _under_tap(images, (image, channel), pixel, tap, window)
            value = value if images.storage.buffer else ops.where(inside, value, 0)
            total = ops.apply("fma", value, weight.load((channel, 0, *tap)), total)
        return total

    return cx.pointwise(element, Layout.dense(sizes, images.dtype))
