"""Convolutions that would fill no tile of a product, or would copy too much, as sums over their taps."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence

from framejit.compiler import ops
from framejit.compiler.cpu.convolution.patches import Window
from framejit.compiler.cpu.matmul.lowering import product, widened, with_dim
from framejit.compiler.index import Index, dot, hint
from framejit.compiler.index import product as product_of
from framejit.compiler.layout import Layout, Sizes, dense_strides, dim_order
from framejit.compiler.lowering.context import Context, Position
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.rows import Rows
from framejit.compiler.ops import Scalar

FEWEST_PIXELS_ALONE = 128  # images with fewer are multiplied together
_FEWEST_CHANNELS_LAST = 16
_MOST_SUMS_TOGETHER = 9


def _under_tap(
    images: Operand, plane: Position, pixel: Sequence[Index], tap: Sequence[Index], window: Window
) -> tuple[Scalar, Scalar]:
    """The element that a tap meets at a pixel of the result, and whether it is inside the image."""
    steps = zip(pixel, tap, *window[:3], strict=True)
    source = [at * stride + step * dilation - padding for at, step, stride, padding, dilation in steps]
    inside = functools.reduce(Scalar.__and__, map(ops.in_range, source, images.sizes[len(plane) :]))
    return images.load((*plane, *source), inside), inside


def channel_order(images: Operand) -> tuple[int, ...] | None:
    """The order of the dims if many channels lie side by side in memory, so that vectors should run along them."""
    is_last = [strides[1] == 1 for _, strides in images.strides_read(images.strides)]
    has_many = hint(images.sizes[1]) >= _FEWEST_CHANNELS_LAST and product_of(images.sizes[2:]) != 1
    return (0, *range(2, images.rank), 1) if has_many and is_last and all(is_last) else None


def depthwise(cx: Context, images: Operand, weight: Operand, window: Window, sizes: Sizes) -> Operand:
    """With one channel and one filter in each group, a pixel is a short formula."""
    images, weight = cx.reused(widened(cx, images)), widened(cx, weight)
    order = channel_order(images)
    weight = cx.shown_by(cx.view(weight, (*range(1, weight.rank), 0))) if order else cx.reused(weight)

    def element(index: Position) -> Scalar:
        image, channel, *pixel = index
        total = ops.constant(0, images.dtype)
        for tap in itertools.product(*(range(hint(size)) for size in weight.sizes[2:])):
            value, inside = _under_tap(images, (image, channel), pixel, tap, window)
            value = value if images.storage.buffer else ops.where(inside, value, 0)
            total = ops.apply("fma", value, weight.load((channel, 0, *tap)), total)
        return total

    result = cx.pointwise(element, Layout.dense(sizes, images.dtype, order))
    if order:  # a reader that wants planar images would gather each tap
        cx.realize(result.storage)
    return result


def depthwise_weight_gradient(cx: Context, upstream: Operand, images: Operand, window: Window, sizes: Sizes) -> Operand:
    """It would fill no tile of a product, so each tap is a sum over the pixels. Several share one pass."""
    upstream, images = (cx.reused(widened(cx, x)) for x in (upstream, images))
    if order := channel_order(images):
        return _weight_gradient_by_channel(cx, cx.shown_by(cx.view(upstream, order)), images, window, sizes)
    rank = len(sizes)
    split = next(dim for dim in range(2, rank + 1) if hint(product_of(sizes[dim:])) <= _MOST_SUMS_TOGETHER)
    rows = Rows(cx, (*sizes[:split], upstream.sizes[0], *upstream.sizes[2:]), range(split, split + rank - 1))
    (filter, _, *outer), (image, *pixel) = rows.index[:split], rows.index[split:]
    plane, factor = (image, filter // (sizes[0] // window.groups)), upstream.load((image, filter, *pixel))
    sums = []
    for inner in itertools.product(*(range(hint(size)) for size in sizes[split:])):
        value, inside = _under_tap(images, plane, pixel, (*outer, *inner), window)
        sums.append(rows.keep(rows.reduce("add", ops.where(inside, value * factor, 0))))

    def element(index: Position) -> Scalar:
        number, kept = dot(index[split:], dense_strides(sizes[split:])), (*index[:split], *[0] * (rank - 1))
        result = sums[0].load(kept)
        for place, total in enumerate(sums[1:], 1):
            result = ops.where(ops.nonnegative(number - place), total.load(kept), result)
        return result

    return cx.pointwise(element, Layout.dense(sizes, images.dtype))


def _weight_gradient_by_channel(
    cx: Context, upstream: Operand, images: Operand, window: Window, sizes: Sizes
) -> Operand:
    """Each row of pixels is summed first, in registers."""
    rank = len(sizes)
    order = (*range(rank, 2 * rank - 1), *range(1, rank), 0)
    rows = Rows(cx, (*sizes, upstream.sizes[0], *upstream.sizes[2:]), [2 * rank - 2], order)
    (filter, _, *tap), (image, *pixel) = rows.index[:rank], rows.index[rank:]
    value, inside = _under_tap(images, (image, filter // (sizes[0] // window.groups)), pixel, tap, window)
    parts = rows.keep(rows.reduce("add", ops.where(inside, value * upstream.load((image, filter, *pixel)), 0)))
    rows = Rows.of(cx, parts, range(rank, 2 * rank - 1))
    return cx.reshape(rows.keep(rows.reduce("add", parts.load(rows.index))), sizes)


def shares_of_taps(cx: Context, images: Operand, weight: Operand) -> Operand:
    """What each pixel adds to the result through each tap, as `[image, filter, *tap, *pixel]`: one plain product.

    `weight` is `[channel, filter, *tap]`.
    """
    rank, (count, channels, *pixel) = images.rank, images.sizes
    order = (0, *filter(None, dim_order(weight.strides)))  # so that the matrix is a view
    weight = weight.permute(order)
    matrix = cx.reshape(weight, (channels, product_of(weight.sizes[1:]))).permute((1, 0))
    if hint(product_of(pixel)) >= FEWEST_PIXELS_ALONE:
        shares = product(cx, with_dim(matrix, 0, count), cx.reshape(images, (count, channels, product_of(pixel))))
        shares = cx.reshape(shares, (count, *weight.sizes[1:], *pixel))
    else:
        columns = cx.reshape(images.permute((1, 0, *range(2, rank))), (1, channels, count * product_of(pixel)))
        shares = cx.reshape(product(cx, with_dim(matrix, 0), columns), (*weight.sizes[1:], count, *pixel))
        shares = shares.permute((rank - 1, *range(rank - 1), *range(rank, shares.rank)))
    return shares.permute((*map(order.index, range(rank)), *range(rank, shares.rank)))


def sum_of_shares(
    cx: Context, shares: Operand, taps: Mapping[Position, Position], window: Window, sizes: Sizes
) -> Operand:
    """`taps` gives, for each place in the window, the tap whose shares are read there."""

    def element(index: Position) -> Scalar:
        terms = (_under_tap(shares, (*index[:2], *tap), index[2:], place, window) for place, tap in taps.items())
        return functools.reduce(operator.add, (ops.where(inside, term, 0) for term, inside in terms))

    return cx.pointwise(element, Layout.dense(sizes, shares.dtype))
