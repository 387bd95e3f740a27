"""Convolutions, forward, transposed and backward.

Templates read and write planar images, whatever eager's layout is: only then can they read weights where they lie.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace

from framejit.compiler import ops
from framejit.compiler.cpu.convolution import winograd
from framejit.compiler.cpu.convolution.patches import Window
from framejit.compiler.cpu.convolution.stencil import Stencil
from framejit.compiler.cpu.convolution.tap_sums import (
    FEWEST_PIXELS_ALONE,
    channel_order,
    depthwise,
    depthwise_weight_gradient,
    shares_of_taps,
    sum_of_shares,
)
from framejit.compiler.cpu.convolution.template import Convolution
from framejit.compiler.cpu.convolution.weight_gradient import WeightGradient
from framejit.compiler.cpu.matmul.lowering import product, require_floats, widened, with_dim
from framejit.compiler.cpu.matmul.narrow_lowering import pairs_for
from framejit.compiler.index import Index, at_most, dot, hint
from framejit.compiler.index import product as product_of
from framejit.compiler.layout import Layout, Sizes, dense_strides, is_dense, positions
from framejit.compiler.lowering.context import Context, Position, require
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.rows import Rows
from framejit.compiler.ops import Scalar
from framejit.compiler.schedule import Template, View

_MOST_UNROLLED_TAPS, _MOST_SUMMED_TAPS, _MOST_SUMMED_FILTERS = 9, 49, 4
_MOST_UNROLLED_TAPS_BY_CHANNEL = 25
_MOST_STENCIL_FILTERS, _MOST_STENCIL_CHANNELS, _FEWEST_STENCIL_PIXELS = 8, 16, 25
_MOST_PHASES, _MOST_CHANNELS_PER_PIXEL = 8, 2
_FEWEST_WINOGRAD_CHANNELS, _FEWEST_WINOGRAD_PIXELS = 16, 49
_FEWEST_WINOGRAD_GRADIENT_CHANNELS, _FEWEST_WINOGRAD_GRADIENT_PIXELS = 2, 100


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
        return depthwise_weight_gradient(cx, upstream, images, window, sizes)
    require(0 not in sizes)
    count, filters, *pixel = upstream.sizes
    pixels = hint(count * product_of(pixel))
    is_winograd = _suits_winograd_gradient(sizes, window, min(map(hint, pixel)), pixels)
    template = WeightGradient.choose(window, tuple(map(hint, sizes)), pixels, is_winograd)
    if not is_winograd and (pairs := pairs_for(images.dtype, count)):
        template, inputs = replace(template, kernel=pairs), [_paired(cx, x, 0) for x in (upstream, images)]
    else:
        inputs = [cx.view(widened(cx, x), range(x.rank)) for x in (upstream, images)]
    flat = (*inputs[0].sizes[:2], product_of(pixel), *inputs[0].sizes[upstream.rank :])
    inputs[0] = inputs[0]._replace(sizes=flat, strides=dense_strides(flat))
    space = (template.parts * window.groups, filters // window.groups, product_of(sizes[1:]))
    parts = cx.reshape(cx.template(template, inputs, [(space, require_floats(images))])[0], (template.parts, *sizes))
    rows = Rows.of(cx, parts, [0])
    return cx.reshape(parts if template.parts == 1 else rows.keep(rows.reduce("add", parts.load(rows.index))), sizes)


def _paired(cx: Context, x: Operand, dim: int) -> View:
    """Planar, with each two neighbours along `dim` side by side in a new last dim."""
    sizes = (*x.sizes[:dim], x.sizes[dim] // 2, *x.sizes[dim + 1 :], 2)
    strides = (*x.strides[:dim], 2 * x.strides[dim], *x.strides[dim + 1 :], x.strides[dim])
    return cx.view(replace(x, sizes=sizes, strides=strides), range(len(sizes)))


def _convolve_transposed(cx: Context, images: Operand, weight: Operand, window: Window, sizes: Sizes) -> Operand:
    """Each phase of the stride has pixels and taps of its own, and is a plain convolution with those taps reversed."""
    is_strided = set(window.stride) != {1}
    require(not is_strided or (set(window.dilation) == {1} and math.prod(window.stride) <= _MOST_PHASES))
    require(not is_strided or all(map(at_most, window.stride, sizes[2:])))
    pixels = hint(product_of([images.sizes[0], *images.sizes[2:]]))
    # So few pixels do not repay rearranging the weights, and only a single group can do without that.
    require(window.groups == 1 or pixels >= hint(weight.sizes[0]) // window.groups // _MOST_CHANNELS_PER_PIXEL)
    images = cx.reused(images) if is_strided else images
    shares = shares_of_taps(cx, images, weight) if _suits_shares(images, weight, window) else None
    if not is_strided:
        return _phase(cx, images, weight, window, sizes, (0,) * len(window.stride), shares)
    order = channel_order(images) if weight.sizes[0] == window.groups else None
    whole = cx.buffer(Layout.dense(sizes, require_floats(images), order))
    for phase in itertools.product(*map(range, window.stride)):
        part = _phase(cx, images, weight, window, _covered(images, weight, window, sizes), phase, shares)
        counts = (
            (size - at + step - 1) // step for size, at, step in zip(sizes[2:], phase, window.stride, strict=True)
        )
        index = positions((*sizes[:2], *counts))
        pixel = (at * stride + first for at, stride, first in zip(index[2:], window.stride, phase, strict=True))
        cx.write(whole, index, dot((*index[:2], *pixel), whole.strides), part.load(index))
    return cx.stored(whole)


def _covered(images: Operand, weight: Operand, window: Window, sizes: Sizes) -> Sizes:
    """The sizes of a transposed convolution's result, or the most that they can be if that depends on a remainder."""
    axes = zip(images.sizes[2:], weight.sizes[2:], window.stride, window.padding, strict=True)
    most = [source * stride + taps - 2 * padding - 1 for source, taps, stride, padding in axes]
    return *sizes[:2], *(
        size if isinstance(top - size, int) else top for size, top in zip(sizes[2:], most, strict=True)
    )


def _suits_shares(images: Operand, weight: Operand, window: Window) -> bool:
    """Whether the shares are smaller than a rearranged copy of the weights, or hardly larger than the images."""
    channels, filters, *extents = map(hint, weight.sizes)
    taps, pixels = math.prod(extents), product_of([images.sizes[0], *images.sizes[2:]])
    is_small = at_most(2 * pixels, channels) or filters * taps <= 3 * channels
    return window.groups == 1 and 1 < taps <= _MOST_SUMMED_TAPS and is_small


def _phase(
    cx: Context,
    images: Operand,
    weight: Operand,
    window: Window,
    sizes: Sizes,
    phase: Sequence[int],
    shares: Operand | None,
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

    plain = window._replace(stride=(1,) * len(phase), padding=tuple(paddings), extra=tuple(map(hint, extras)))

    def original(tap: Sequence[Index]) -> Position:
        return tuple(last - at * stride for last, at, stride in zip(last_taps, tap, window.stride, strict=True))

    def reversed_weight(index: Position) -> Scalar:
        return weight.load((index[0] // filters * channels + index[1], index[0] % filters, *original(index[2:])))

    if shares is not None:
        places = itertools.product(*map(range, extents))
        return sum_of_shares(cx, shares, {place: original(place) for place in places}, plain, tuple(outputs))
    layout = Layout.dense((sizes[1], channels, *extents), weight.dtype, (0, *range(2, weight.rank), 1))
    return _convolve(cx, images, cx.pointwise(reversed_weight, layout), plain, tuple(outputs))


def _convolve(cx: Context, images: Operand, weight: Operand, window: Window, sizes: Sizes) -> Operand:
    (count, filters), pixels, taps = sizes[:2], product_of(sizes[2:]), hint(product_of(weight.sizes[2:]))
    is_depthwise = weight.sizes[1] == 1 and filters == window.groups
    if is_depthwise and taps <= (_MOST_UNROLLED_TAPS_BY_CHANNEL if channel_order(images) else _MOST_UNROLLED_TAPS):
        return depthwise(cx, images, weight, window, sizes)
    if taps == 1 and window.groups == 1 and set(window.stride) == {1} and not window.is_padded:
        matrix, last = cx.reshape(weight, weight.sizes[:2]), (0, *range(2, images.rank), 1)
        if images.strides[1] == 1 and pixels != 1:
            rows = cx.reshape(images.permute(last), (1, count * pixels, images.sizes[1]))
            result = product(cx, rows, with_dim(matrix.permute((1, 0)), 0))
            return cx.reshape(result, [sizes[dim] for dim in last]).permute((0, -1, *range(1, images.rank - 1)))
        if count == 1 or hint(pixels) >= FEWEST_PIXELS_ALONE:
            columns = cx.reshape(images, (*images.sizes[:2], pixels))
            return cx.reshape(product(cx, with_dim(matrix, 0, count), columns), sizes)
    is_narrow = hint(filters) <= _MOST_SUMMED_FILTERS and hint(weight.sizes[1]) > _MOST_STENCIL_CHANNELS
    require(not is_narrow or taps <= _MOST_SUMMED_TAPS)  # so few filters do not repay packing the patches
    by_channel = weight.permute((1, 0, *range(2, weight.rank)))
    if is_narrow and set(window.stride) == {1} and _suits_shares(images, by_channel, window):
        places = itertools.product(*(range(hint(size)) for size in weight.sizes[2:]))
        return sum_of_shares(cx, shares_of_taps(cx, images, by_channel), {at: at for at in places}, window, sizes)
    choose = _stencil if _suits_stencil(images, weight, window, pixels) else _patch_product
    template, inputs = choose(cx, images, weight, window, count * pixels)
    return cx.reshape(cx.template(template, inputs, [((count, filters, pixels), require_floats(images))])[0], sizes)


def _patch_product(
    cx: Context, images: Operand, weight: Operand, window: Window, pixels: Index
) -> tuple[Template, list[View]]:
    planar, last = tuple(range(images.rank)), (0, *range(2, images.rank), 1)
    is_winograd = _suits_winograd(weight, window, pixels)  # it saves more multiplications than pairs do
    if not is_winograd and (pairs := pairs_for(images.dtype, weight.sizes[1])):
        return Convolution(window, True, False, pairs), [_paired(cx, images, 1), cx.view(weight, last)]
    channels_last = is_dense(weight.sizes, weight.strides, last) and not is_dense(weight.sizes, weight.strides, planar)
    template = Convolution(window, channels_last, is_winograd)
    return template, [cx.view(widened(cx, images), planar), cx.view(weight, last if channels_last else planar)]


def _suits_stencil(images: Operand, weight: Operand, window: Window, pixels: Index) -> bool:
    filters, channels = hint(weight.sizes[0] // window.groups), hint(weight.sizes[1])
    depth = hint(product_of(weight.sizes[1:]))
    is_small = depth <= _MOST_UNROLLED_TAPS or (filters <= _MOST_STENCIL_FILTERS and channels <= _MOST_STENCIL_CHANNELS)
    return is_small and images.rank <= 4 and max(window.stride) <= 2 and hint(pixels) >= _FEWEST_STENCIL_PIXELS


def _stencil(
    cx: Context, images: Operand, weight: Operand, window: Window, pixels: Index
) -> tuple[Template, list[View]]:
    images, weight = widened(cx, images), widened(cx, weight)
    if images.rank == 3:
        images, weight = with_dim(images, 2), with_dim(weight, 2)
        stride, padding, dilation, groups, extra = window
        window = Window((1, *stride), (0, *padding), (1, *dilation), groups, (0, *extra))
    return Stencil(window), [cx.view(x, range(4)) for x in (images, weight)]


def _suits_winograd(weight: Operand, window: Window, pixels: Index) -> bool:
    """Transforming the weights on every call pays only if enough pixels use them."""
    filters, channels = weight.sizes[:2]
    return (
        _is_plain_3x3(weight.sizes, window)
        and window.groups == 1
        and channels % winograd.CHANNEL_MULTIPLE == 0
        and all(at_most(_FEWEST_WINOGRAD_CHANNELS, size) for size in (filters, channels))
        and hint(pixels) >= _FEWEST_WINOGRAD_PIXELS
    )


def _suits_winograd_gradient(sizes: Sizes, window: Window, side: int, pixels: int) -> bool:
    """In a tiny image some taps meet only padding, so too many sums would have to be computed again."""
    is_wide = min(hint(sizes[0]) // window.groups, hint(sizes[1])) >= _FEWEST_WINOGRAD_GRADIENT_CHANNELS
    is_large = side >= 4 and pixels >= _FEWEST_WINOGRAD_GRADIENT_PIXELS
    return _is_plain_3x3(sizes, window) and is_wide and is_large


def _is_plain_3x3(sizes: Sizes, window: Window) -> bool:
    return (tuple(sizes[2:]), window.stride, window.dilation) == ((3, 3), (1, 1), (1, 1))
