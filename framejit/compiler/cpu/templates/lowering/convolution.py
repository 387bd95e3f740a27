"""Convolutions. Results are planar whatever eager's layout is: only then can weights be read where they lie."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from framejit.compiler import ops
from framejit.compiler.cpu.templates import winograd
from framejit.compiler.cpu.templates.convolution import Convolution, Window
from framejit.compiler.cpu.templates.lowering.matmul import product, require_floats, with_dim
from framejit.compiler.index import Index, at_most, hint
from framejit.compiler.index import product as product_of
from framejit.compiler.ir import Value
from framejit.compiler.layout import Layout, dense_strides, same_strides
from framejit.compiler.lowering.context import Context, Position, require
from framejit.compiler.lowering.operand import Operand

_MOST_UNROLLED_TAPS = 49
_FEWEST_PIXELS_ALONE = 128  # images with fewer are multiplied together
_FEWEST_WINOGRAD_CHANNELS, _FEWEST_WINOGRAD_PIXELS = 32, 49


def _each_axis(numbers: Sequence[Index], axes: int, least: int) -> tuple[int, ...]:
    checked = tuple(number for number in numbers if isinstance(number, int) and least <= number < 1 << 20)
    require(len(checked) == len(numbers) and len(numbers) in (1, axes))
    return checked * (axes // len(numbers))


def window_of(
    axes: int, stride: Sequence[Index], padding: Sequence[Index], dilation: Sequence[Index], groups: Index
) -> Window:
    (count,) = _each_axis([groups], 1, 1)
    return Window(_each_axis(stride, axes, 1), _each_axis(padding, axes, 0), _each_axis(dilation, axes, 1), count)


def convolution(
    cx: Context,
    images: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Sequence[Index],
    padding: Sequence[Index],
    dilation: Sequence[Index],
    transposed: bool,
    output_padding: Sequence[Index],
    groups: Index,
) -> Operand:
    require_floats(images, weight, bias)
    require(not transposed and images.rank == weight.rank and 3 <= images.rank <= 5 and set(output_padding) <= {0})
    window = window_of(images.rank - 2, stride, padding, dilation, groups)
    require(images.sizes[1] == weight.sizes[1] * groups and weight.sizes[0] % groups == 0)
    require(bias is None or bias.sizes == weight.sizes[:1])
    result = convolve(cx, images, weight, window, cx.result.sizes)
    if bias is None:
        return result
    return cx.pointwise(lambda index: ops.apply("add", result.load(index), bias.load(index[1:2])))


def convolve(cx: Context, images: Operand, weight: Operand, window: Window, sizes: Sequence[Index]) -> Operand:
    require(all(isinstance(size, int) for size in weight.sizes))
    (count, filters), pixels, taps = sizes[:2], product_of(sizes[2:]), product_of(weight.sizes[2:])
    if weight.sizes[1] == 1 and (window.groups > 1 or filters == 1) and hint(taps) <= _MOST_UNROLLED_TAPS:
        return _depthwise(cx, images, weight, window, sizes)
    is_pointwise = taps == 1 and window.groups == 1 and set(window.stride) == {1} and not any(window.padding)
    if is_pointwise and (count == 1 or hint(pixels) >= _FEWEST_PIXELS_ALONE):
        left = with_dim(cx.reshape(weight, weight.sizes[:2]), 0, count)
        return cx.reshape(product(cx, left, cx.reshape(images, (*images.sizes[:2], pixels))), sizes)
    planar, last = tuple(range(images.rank)), (0, *range(2, images.rank), 1)
    channels_last = taps != 1 and weight.sizes[1] != 1 and _is_dense(weight, last)
    template = Convolution(window, channels_last, _suits_winograd(weight, window, count * pixels))
    inputs = [cx.view(images, planar), cx.view(weight, last if channels_last else planar)]
    return cx.reshape(cx.template(template, inputs, [((count, filters, pixels), images.dtype)])[0], sizes)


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


def _depthwise(cx: Context, images: Operand, weight: Operand, window: Window, sizes: Sequence[Index]) -> Operand:
    """With one channel in each group, a pixel is a short formula."""
    images, weight = cx.reused(images), cx.reused(weight)

    def element(index: Position) -> Value:
        image, channel, *pixel = index
        total = ops.constant(0, images.dtype)
        for tap in itertools.product(*(range(hint(size)) for size in weight.sizes[2:])):
            inside, source = ops.TRUE, [image, channel // (sizes[1] // window.groups)]
            for at, step, size, stride, padding, dilation in zip(
                pixel, tap, images.sizes[2:], *window[:3], strict=True
            ):
                source.append(at * stride + step * dilation - padding)
                inside = ops.apply("and", inside, ops.in_range(source[-1], size))
            value = images.load(source, inside)
            value = value if images.storage.buffer else ops.where(inside, value, 0)
            total = ops.apply("fma", value, weight.load((channel, 0, *tap)), total)
        return total

    return cx.pointwise(element, Layout.dense(sizes, images.dtype))
