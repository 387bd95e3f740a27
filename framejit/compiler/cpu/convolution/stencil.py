"""Convolution with too few filters in a group to pay for packing patches, as in depthwise convolution.

A band of the image is copied once, with its padding, and split by the phases of the stride. In that copy each tap is
one fixed distance from its output pixel, so all the band's rows are computed as a single line.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from framejit.compiler.cpu.builder import I64, Int, LlvmValue, Type
from framejit.compiler.cpu.convolution.patches import Patches, Window, load_spaced
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.matmul.product import Resources, Shape, Span, finish
from framejit.compiler.cpu.nest import ceil_div
from framejit.compiler.cpu.templates.blocks import Matrix, Tile, carve, scratch_bytes
from framejit.compiler.cpu.templates.call import TemplateCall
from framejit.compiler.cpu.templates.routine import routine
from framejit.compiler.cpu.templates.work_sharing import Work, claims

_BAND_PIXELS = 2048
_ACCUMULATORS = 8
_PRODUCTS_IN_CLAIM = 1 << 17


class Band(NamedTuple):
    rows: Int  # of output
    pitch: Int  # from one row to the next, in the copy and in the line of results
    plane: Int  # the length of the copy of one phase of one channel

    @staticmethod
    def choose(f: KernelFunction, patches: Patches) -> Band:
        _, down, across = patches.axes
        pitch = across.outputs + across.halo
        bands = f.maximum(ceil_div(down.outputs * pitch, _BAND_PIXELS), 1)
        rows = ceil_div(down.outputs, bands)
        return Band(rows, pitch, (rows + down.halo + 1) * pitch + _overrun(f, patches.element))

    def arrays(self, f: KernelFunction, patches: Patches) -> list[Int]:
        """The lengths of the copy, the line, its pixels without the gaps, and the taps' distances."""
        _, down, across = patches.axes
        line, taps = self.rows * self.pitch + _overrun(f, patches.element), patches.channels * down.taps * across.taps
        copy = patches.channels * down.stride * across.stride * self.plane
        return [copy, line, line, taps * (I64.bytes // patches.element.bytes)]


def _overrun(f: KernelFunction, element: Type) -> int:
    return _ACCUMULATORS * Tile.of(f, element).lanes


@dataclass(frozen=True)
class Stencil:
    """As `Convolution`, in two dims, with contiguous filters and contiguous rows of pixels."""

    window: Window
    name: str = "stencil"

    def write(self, f: KernelFunction, call: TemplateCall) -> None:
        images, weight = call.inputs(f)
        element, patches = images.element, self.window.patches(images, weight.sizes[2:], channels_last=False)
        shape, band = Shape(*call.space(f), math.prod(weight.sizes[1:])), Band.choose(f, patches)
        given = Resources.reserve(f, call, element, shape.work, scratch_bytes(element, *band.arrays(f, patches)))
        filters = Matrix(element, weight.pointer, shape.depth)
        _convolve(f, filters, patches, self.window.groups, shape, band, given, stride=self.window.stride[1])


@routine
def _convolve(
    f: KernelFunction,
    filters: Matrix,
    patches: Patches,
    groups: Int,
    shape: Shape,
    band: Band,
    given: Resources,
    *,
    stride: int,
) -> None:
    (images, down, across), element = patches.axes, patches.element
    copy, line, pixels, distances = carve(f, given.private, element, *band.arrays(f, patches))
    vector, in_group, bands = Tile.of(f, element).vector, shape.rows // groups, ceil_div(down.outputs, band.rows)
    _write_distances(f, patches, band, distances)
    with f.loop(0, band.arrays(f, patches)[0], vector.lanes) as position:  # stale bits could be slow subnormals
        f.store(f.constant(0, vector), copy, position.index)
    claimed = ceil_div(_PRODUCTS_IN_CLAIM, in_group * band.rows * band.pitch * shape.depth)
    with claims(f, given.shared, Work(images.size * bands, groups, claimed, claimed)) as claim:
        image, top = claim.block // bands, claim.block % bands * band.rows
        rows = Span(top, f.minimum(down.outputs - top, band.rows))
        with f.loop(claim.start, claim.stop) as group:
            start = image * images.memory_stride + group.index * patches.channels * patches.channel_stride
            _copy_band(f, patches._replace(pointer=f.offset(patches.pointer, start, element)), band, rows, copy, stride)
            with f.loop(group.index * in_group, (group.index + 1) * in_group) as row:
                _sum_taps(f, filters.at(row.index), shape.depth, copy, distances, line, rows.size * band.pitch)
                with f.loop(0, rows.size) as y, f.loop(0, across.outputs, vector.lanes) as x:
                    sums = f.load(line, vector, y.index * band.pitch + x.index)
                    f.store(sums, pixels, y.index * across.outputs + x.index)
                columns = Span(top * across.outputs, rows.size * across.outputs)
                finish(f, given, Matrix(element, pixels, 0), image, Span(row.index, 1), columns)


def _write_distances(f: KernelFunction, patches: Patches, band: Band, distances: LlvmValue) -> None:
    _, down, across = patches.axes
    with f.loop(0, patches.channels) as channel, f.loop(0, down.taps) as row, f.loop(0, across.taps) as column:
        y, x = row.index * down.dilation, column.index * across.dilation
        plane = (channel.index * down.stride + y % down.stride) * across.stride + x % across.stride
        distance = plane * band.plane + y // down.stride * band.pitch + x // across.stride
        f.store(distance, distances, (channel.index * down.taps + row.index) * across.taps + column.index)


def _copy_band(f: KernelFunction, patches: Patches, band: Band, rows: Span, copy: LlvmValue, stride: int) -> None:
    """A vector may run past the end of its row. What it stores there, the next row overwrites."""
    (_, down, across), vector = patches.axes, Tile.of(f, patches.element).vector
    with (
        f.loop(0, patches.channels) as channel,
        f.loop(0, down.stride) as phase,
        f.loop(0, rows.size + down.halo) as row,
    ):
        y = (rows.start + row.index) * down.stride + phase.index - down.padding
        source = f.offset(patches.pointer, channel.index * patches.channel_stride + y * down.memory_stride, vector)
        width = f.select((y >= 0) & (y < down.size), across.size, 0)
        first_plane = (channel.index * down.stride + phase.index) * stride
        target = f.offset(copy, first_plane * band.plane + row.index * band.pitch, vector)
        with f.loop(0, band.pitch, vector.lanes) as x:
            phases = load_spaced(f, source, x.index * stride - across.padding, width, vector, stride)
            for number, value in enumerate(phases):
                f.store(value, target, number * band.plane + x.index)


def _sum_taps(
    f: KernelFunction, weights: Matrix, taps: Int, copy: LlvmValue, distances: LlvmValue, line: LlvmValue, length: Int
) -> None:
    vector = Tile.of(f, weights.element).vector
    with f.loop(0, length, _ACCUMULATORS * vector.lanes) as start:
        origin = f.offset(copy, start.index, vector)
        with f.loop(0, taps, carried=[f.constant(0, vector)] * _ACCUMULATORS) as tap:
            weight = f.load(weights.pointer, weights.element, tap.index)
            source = f.offset(origin, f.load(distances, I64, tap.index), vector)
            tap.values = [
                f.fma(weight, f.load(source, vector, n * vector.lanes), total) for n, total in enumerate(tap.values)
            ]
        for n, total in enumerate(tap.values):
            f.store(total, f.offset(line, start.index, vector), n * vector.lanes)
