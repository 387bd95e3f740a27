"""The gradient of a convolution's weights: the patches of the images, times the gradient of the result.

The sum runs over pixels, along which patches are contiguous, so they are the left operand and need no transposing.
A task is a block of channels and filters, over one part of the pixels. Small weights get their parallelism from the
parts, which a later kernel adds up.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from framejit.compiler.cpu.builder import I64, Int, LlvmValue
from framejit.compiler.cpu.convolution import winograd
from framejit.compiler.cpu.convolution.patches import Patches, Window, as_words
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.matmul.microkernels import FLOAT, Microkernel
from framejit.compiler.cpu.matmul.multiply import clear, multiply_block
from framejit.compiler.cpu.matmul.product import Matrices, Resources, Shape, Span, finish
from framejit.compiler.cpu.nest import ceil_div, round_up
from framejit.compiler.cpu.templates.blocks import Matrix, Panels, Tile, carve, copy_block, copy_matrix, scratch_bytes
from framejit.compiler.cpu.templates.call import TemplateCall
from framejit.compiler.cpu.templates.routine import routine
from framejit.compiler.cpu.templates.work_sharing import Work, claims

_PIXEL_STEP = 256
_MOST_FILTERS, _MOST_WINOGRAD_CHANNELS, _MOST_PATCH_ROWS = 128, 64, 288  # in a block
_LEAST_PRODUCTS, _AMPLE_PRODUCTS = 1 << 21, 1 << 25  # in a task
_FEW_TASKS, _MOST_TASKS = 8, 64


@dataclass(frozen=True)
class WeightGradient:
    """From the result's gradient as `[image, filter, pixel]` and the images, `[part and group, filter, patch]`.

    For dot products of pairs, both inputs have half as many images, and a last dim that holds two of them.
    """

    window: Window
    extents: tuple[int, ...]
    channels: int  # in a block
    filters: int
    parts: int
    winograd: bool
    kernel: Microkernel = FLOAT
    name: str = "convolution_weight_gradient"

    @staticmethod
    def choose(window: Window, sizes: tuple[int, ...], pixels: int, is_winograd: bool) -> WeightGradient:
        """`sizes` are the weight's, and `pixels` counts those of all the results."""
        filters, channels, extents = sizes[0] // window.groups, sizes[1], sizes[2:]
        most_channels = _MOST_WINOGRAD_CHANNELS if is_winograd else max(_MOST_PATCH_ROWS // math.prod(extents), 1)
        channel_blocks, filter_blocks = -(-channels // most_channels), -(-filters // _MOST_FILTERS)
        products = math.prod(sizes) * pixels
        tasks = min(max(products // _AMPLE_PRODUCTS, _FEW_TASKS), products // _LEAST_PRODUCTS, _MOST_TASKS)
        parts = max(min(tasks // (window.groups * channel_blocks * filter_blocks), pixels // _PIXEL_STEP), 1)
        block = -(-channels // channel_blocks), -(-filters // filter_blocks)
        return WeightGradient(window, extents, *block, parts, is_winograd)

    def write(self, f: KernelFunction, call: TemplateCall) -> None:
        upstream, images = map(as_words, call.inputs(f)) if self.kernel.per_word > 1 else call.inputs(f)
        element, (_, filters, patch), groups = images.element, call.space(f), self.window.groups
        tile, taps = Tile.of(f, element), math.prod(self.extents)
        patches = self.window.patches(images, self.extents, channels_last=False)
        pixels = upstream.sizes[0] * upstream.sizes[2]
        rows, width = self.channels * taps, round_up(self.filters, tile.columns)
        plan = winograd.Plan.choose(f, patches, width)._replace(channels=self.channels) if self.winograd else None
        spare_bytes = scratch_bytes(element, *_direct_arrays(tile, rows, width))
        if plan is not None:
            spare_bytes = f.maximum(spare_bytes, scratch_bytes(element, *_winograd_arrays(tile, plan)))
        arrays = rows * width, width * round_up(rows, tile.columns)
        needs = Shape(groups, filters, patch, pixels).work + 1, scratch_bytes(element, *arrays) + spare_bytes
        given = Resources.reserve(f, call, element, *needs)
        sums_start, flipped_start, spare = carve(f, given.private, element, *arrays, 0)
        sums = Matrix(element, sums_start, width)
        flipped = Matrix(element, flipped_start, round_up(rows, tile.columns))
        filter_blocks, channel_blocks = ceil_div(filters, self.filters), ceil_div(patches.channels, self.channels)
        with claims(f, given.shared, Work(self.parts * groups * filter_blocks, channel_blocks)) as claim:
            batch, first_filter = claim.block // filter_blocks, claim.block % filter_blocks * self.filters
            part, group, first_channel = batch // groups, batch % groups, claim.start * self.channels
            channels = f.minimum(patches.channels - first_channel, self.channels)
            own = patches.of_channels(f, group * patches.channels + first_channel, channels)
            start = upstream.address(0, group * filters + first_filter)
            by_image = Matrices(Matrix(element, start, 1, upstream.strides[1]), upstream.strides[0])
            gradients = Gradients(by_image, upstream.sizes[2], f.minimum(filters - first_filter, self.filters))
            span, is_left = self._part_of(pixels, part), f.variable(1)
            if plan is not None:
                strips = self._part_of(plan.strips, part)
                _by_winograd(f, own, gradients, plan, strips, sums, spare, is_left)
                span = winograd.pixels_of(patches, plan, strips)
            with f.when(f.load(is_left, I64).ne(0)):
                _directly(f, own, gradients, span, sums, spare, kernel=self.kernel)
            copy_matrix(f, sums.transposed(), flipped, gradients.filters, channels * taps)
            columns = Span(first_channel * taps, channels * taps)
            finish(f, given, flipped, batch, Span(first_filter, gradients.filters), columns)

    def _part_of(self, count: Int, part: Int) -> Span:
        start = part * count // self.parts
        return Span(start, (part + 1) * count // self.parts - start)


class Gradients(NamedTuple):
    """The gradient of a block of filters' results: for each image, a row for each pixel."""

    images: Matrices
    pixels: Int  # in an image
    filters: Int

    def pack(self, f: KernelFunction, target: Panels, span: Span) -> None:
        with f.loop(span.start // self.pixels, ceil_div(span.stop, self.pixels)) as image:
            origin = image.index * self.pixels
            first, stop = f.maximum(span.start - origin, 0), f.minimum(span.stop - origin, self.pixels)
            source = self.images.matrix(image.index).at(first)
            copy_block(f, source, target.from_row(f, origin + first - span.start), stop - first, self.filters)


def _direct_arrays(tile: Tile, rows: Int, width: Int) -> list[Int]:
    """The lengths of the packed patches and gradients."""
    return [rows * (_PIXEL_STEP + tile.columns), width * (_PIXEL_STEP + tile.lanes + 1)]


@routine
def _directly(
    f: KernelFunction,
    patches: Patches,
    gradients: Gradients,
    span: Span,
    sums: Matrix,
    spare: LlvmValue,
    *,
    kernel: Microkernel,
) -> None:
    element, tile = sums.element, Tile.of(f, sums.element)
    rows = patches.channels * patches.channel_step
    left_start, right_start = carve(f, spare, element, *_direct_arrays(tile, rows, sums.row_stride))
    left = Matrix(element, left_start, _PIXEL_STEP + tile.columns)
    right = Panels(element, right_start, tile.columns, (_PIXEL_STEP + tile.lanes + 1) * tile.columns)
    with f.when(f.value(span.size).eq(0)):
        clear(f, sums, rows)
    with f.loop(0, span.size, _PIXEL_STEP) as step:
        pixels = Span(span.start + step.index, f.minimum(span.size - step.index, _PIXEL_STEP))
        patches.pack(f, Panels.over(f, left), 0, Span(0, rows), pixels)
        gradients.pack(f, right, pixels)
        multiply_block(f, left, right, sums, rows, gradients.filters, pixels.size, step.index, kernel=kernel)


def _point_lengths(tile: Tile, plan: winograd.Plan) -> list[Int]:
    """The lengths of one point's transformed patches, gradients and sums. An extra row keeps points out of step."""
    row = plan.row_length(tile)
    return [(plan.channels + 1) * row, plan.filters * (row + 1) + tile.columns, (plan.channels + 1) * plan.filters]


def _winograd_arrays(tile: Tile, plan: winograd.Plan) -> list[Int]:
    pixels = 4 * plan.row_length(tile) * plan.filters
    return [*(winograd.POINTS * length for length in _point_lengths(tile, plan)), pixels]


@routine
def _by_winograd(
    f: KernelFunction,
    patches: Patches,
    gradients: Gradients,
    plan: winograd.Plan,
    strips: Span,
    sums: Matrix,
    spare: LlvmValue,
    is_left: LlvmValue,
) -> None:
    """The forward's steps in reverse, with its transform of the patches. Too many doubtful sums leave it undone."""
    f.return_if(f.value(strips.size).eq(0))
    element, tile = sums.element, Tile.of(f, sums.element)
    *starts, pixel_start = carve(f, spare, element, *_winograd_arrays(tile, plan))
    row, pixels = plan.row_length(tile), Matrix(element, pixel_start, plan.filters)
    layouts = zip(starts, (row, tile.columns, plan.filters), _point_lengths(tile, plan), strict=True)
    inputs, outputs, totals = (Matrices(Matrix(element, start, stride), length) for start, stride, length in layouts)

    def panels(point: Int) -> Panels:
        return Panels(element, outputs.matrix(point).pointer, tile.columns, (row + 1) * tile.columns)

    plan = plan._replace(channels=patches.channels)
    step = ceil_div(strips.size, ceil_div(strips.size, plan.strips_in_block))
    with f.loop(0, ceil_div(strips.size, step)) as block:
        taken = Span(strips.start + block.index * step, f.minimum(strips.size - block.index * step, step))
        winograd.transform_patches(f, patches, plan, taken, inputs)
        gradients.pack(f, Panels.over(f, pixels), winograd.pixels_of(patches, plan, taken))
        winograd.transform_gradients(
            f, pixels, patches, plan, taken, gradients.filters, panels(0), outputs.batch_stride
        )
        with f.loop(0, winograd.POINTS) as point:
            operands = inputs.matrix(point.index), panels(point.index), totals.matrix(point.index)
            squares = taken.size * plan.squares_in_strip
            multiply_block(f, *operands, plan.channels, gradients.filters, squares, block.index)
    f.store(f.constant(0), is_left)
    span, width = winograd.pixels_of(patches, plan, strips), patches.axes[-1].outputs
    pixel_rows = Span(span.start // width, span.size // width)
    winograd.transform_sums(f, totals, patches, gradients.images, pixel_rows, gradients.filters, sums, is_left)
