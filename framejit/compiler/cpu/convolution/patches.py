"""The patches of images, as an operand of a product that is packed a block at a time."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from framejit.compiler.cpu.builder import F64, I64, Int, LlvmValue, Type
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.matmul.microkernels import WORD
from framejit.compiler.cpu.matmul.product import Span
from framejit.compiler.cpu.nest import ceil_div
from framejit.compiler.cpu.templates.blocks import Matrix, Panels, Tile
from framejit.compiler.cpu.templates.call import Tensor
from framejit.compiler.cpu.templates.routine import routine

_PIXELS_PREFETCHED = 48
_SHORTEST_RUN = 4
_FEW_CHANNELS = 8


class Axis(NamedTuple):
    """One spatial dim."""

    size: Int
    memory_stride: Int
    outputs: Int
    taps: Int
    stride: Int
    padding: Int
    dilation: Int

    @property
    def halo(self) -> Int:
        """How many strides a patch reaches past its first pixel."""
        return (self.taps - 1) * self.dilation // self.stride


class Window(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    extra: tuple[int, ...]  # more padding after the last pixel. Any padding may be negative.

    @property
    def is_padded(self) -> bool:
        return any((*self.padding, *self.extra))

    def patches(self, images: Tensor, extents: tuple[Int, ...], channels_last: bool) -> Patches:
        axes = [Axis(images.sizes[0], images.strides[0], images.sizes[0], 1, 1, 0, 1)]
        for size, step, taps, stride, padding, dilation, extra in zip(
            images.sizes[2:], images.strides[2:], extents, *self[:3], self.extra, strict=True
        ):
            outputs = (size + 2 * padding + extra - dilation * (taps - 1) - 1) // stride + 1
            axes.append(Axis(size, step, outputs, taps, stride, padding, dilation))
        channels = images.sizes[1] // self.groups
        channel_step, tap_step = (1, channels) if channels_last else (math.prod(extents), 1)
        return Patches(images.element, images.pointer, images.strides[1], channels, channel_step, tap_step, tuple(axes))


def as_words(pairs: Tensor) -> Tensor:
    """A tensor whose last dim holds two halves, as one without that dim."""
    return Tensor(WORD, pairs.pointer, pairs.sizes[:-1], tuple(stride // 2 for stride in pairs.strides[:-1]))


class Patches(NamedTuple):
    """Images as a matrix for each group: a row for each channel and tap, a column for each image and output pixel."""

    element: Type
    pointer: LlvmValue
    channel_stride: Int
    channels: Int  # in a group
    # The row of a channel and a tap is `channel * channel_step + tap * tap_step`, as in the weights' memory.
    channel_step: Int
    tap_step: Int
    axes: tuple[Axis, ...]  # the first runs over the images

    def of_channels(self, f: KernelFunction, first: Int, count: Int) -> Patches:
        return self._replace(pointer=f.offset(self.pointer, first * self.channel_stride, self.element), channels=count)

    def pack(self, f: KernelFunction, target: Panels, batch: Int, rows: Span, columns: Span) -> None:
        _pack_patches(f, self.of_channels(f, batch * self.channels, self.channels), target, rows, columns)


@routine
def _pack_patches(f: KernelFunction, patches: Patches, target: Panels, rows: Span, columns: Span) -> None:
    lanes, across = Tile.of(f, patches.element).lanes, patches.axes[-1]
    is_part = f.value(rows.size) < patches.channels * math.prod(axis.taps for axis in patches.axes)
    with f.loop(0, columns.size, lanes) as column:
        into = target.from_column(f, column.index)
        corners = _corners(f, patches.axes, columns.start + column.index, lanes)
        distances = [corner * _real(f, axis.memory_stride) for corner, axis in zip(corners, patches.axes, strict=True)]
        offsets = f.cast("fptosi", sum(distances[1:], distances[0]), I64)
        pixels = _Pixels.at(f, offsets, across, columns.start + column.index)
        inside = is_clear = f.first_lanes(columns.size - column.index, lanes)
        for axis, corner in zip(patches.axes, corners, strict=True):
            is_clear &= (corner >= 0) & (corner < _real(f, axis.size - (axis.taps - 1) * axis.dilation))
        is_clear = ~f.any(~is_clear) & ~is_part
        has_few = f.value(patches.channels) <= _FEW_CHANNELS
        by_runs = is_clear & has_few & (pixels.gap <= 2) & (pixels.gap > 0) & pixels.are_one_run
        has_rows = f.value(across.dilation * across.memory_stride).eq(1) & (f.value(across.taps) >= lanes // 2)
        by_rows = is_clear & has_rows & (pixels.gap > 2)
        with f.when(by_runs):
            _copy_clear_runs(f, patches, into, pixels)
        with f.when(by_rows):
            _copy_clear_rows(f, patches, into, pixels)
        with f.when(~(by_runs | by_rows)), contextlib.ExitStack() as tap_loops:
            source, tap = Matrix(patches.element, patches.pointer, patches.channel_stride), f.constant(0)
            for axis, corner in zip(patches.axes, corners, strict=True):
                step = tap_loops.enter_context(f.loop(0, axis.taps)).index
                position = corner + _real(f, step * axis.dilation)
                inside &= (position >= 0) & (position < _real(f, axis.size))
                source, tap = source.at(0, step * axis.dilation * axis.memory_stride), tap * axis.taps + step
            first_row = tap * patches.tap_step
            with f.when(is_part, [f.constant(0), f.value(patches.channels)]) as channels:
                starts = (f.maximum(row - first_row, 0) for row in (rows.start, rows.stop))
                channels.values = [f.minimum(ceil_div(row, patches.channel_step), patches.channels) for row in starts]
            into = into.at(first_row - rows.start)._replace(row_stride=into.row_stride * patches.channel_step)
            _copy_tap(f, source, into, pixels, inside, *channels.values)


@contextlib.contextmanager
def _rows_of_taps(f: KernelFunction, patches: Patches, into: Matrix) -> Iterator[tuple[LlvmValue, Matrix]]:
    """Loop over the channels and all axes but the last. Gives the first tap's address, and a row for each tap."""
    with f.loop(0, patches.channels) as channel, contextlib.ExitStack() as tap_loops:
        distance, tap = channel.index * patches.channel_stride, f.constant(0)
        for axis in patches.axes[1:-1]:
            step = tap_loops.enter_context(f.loop(0, axis.taps)).index
            distance, tap = distance + step * axis.dilation * axis.memory_stride, tap * axis.taps + step
        first = into.at(channel.index * patches.channel_step + tap * patches.axes[-1].taps * patches.tap_step)
        source = f.offset(patches.pointer, distance, patches.element)
        yield source, first._replace(row_stride=first.row_stride * patches.tap_step)


def _copy_clear_runs(f: KernelFunction, patches: Patches, into: Matrix, pixels: _Pixels) -> None:
    """Patches that touch no padding need no masks. With few channels, those would cost more than the copies."""
    vector, across, start = Tile.of(f, patches.element).vector, patches.axes[-1], f.extract(pixels.offsets, 0)
    taps, step = across.taps, across.dilation * across.memory_stride
    for gap in (1, 2):
        with f.when(pixels.gap.eq(gap)), _rows_of_taps(f, patches, into) as (source, rows), f.loop(0, taps) as tap:
            address = f.offset(source, start + tap.index * step, vector)
            f.store(_load_run(f, address, vector, gap, None), rows.address(tap.index))


def _copy_clear_rows(f: KernelFunction, patches: Patches, into: Matrix, pixels: _Pixels) -> None:
    """With a wide stride the pixels are far apart, but the taps of each are side by side: load those, and transpose."""
    vector, taps = Tile.of(f, patches.element).vector, patches.axes[-1].taps
    starts = [f.extract(pixels.offsets, lane) for lane in range(vector.lanes)]
    with _rows_of_taps(f, patches, into) as (source, rows), f.loop(0, taps, vector.lanes) as first:
        mask, block = f.first_lanes(taps - first.index, vector.lanes), f.offset(source, first.index, vector)
        columns = f.transpose([f.load(block, vector, start, mask) for start in starts])
        for number in reversed(range(vector.lanes)):  # those past the last tap go to its row first
            f.store(columns[number], rows.address(f.minimum(first.index + number, taps - 1)))


def _real(f: KernelFunction, number: Int) -> LlvmValue:
    """Positions are doubles, which hold them exactly: processors cannot divide vectors of integers."""
    return f.cast("sitofp", f.value(number), F64)


def _corners(f: KernelFunction, axes: Sequence[Axis], first_pixel: Int, lanes: int) -> list[LlvmValue]:
    """Where the patches of consecutive output pixels start, along each axis."""
    pixels, positions = f.vector(range(lanes), F64) + _real(f, first_pixel), []
    for axis in reversed(axes[1:]):
        outer = f.intrinsic("floor", pixels / _real(f, axis.outputs))
        positions.append(pixels - outer * _real(f, axis.outputs))
        pixels = outer
    steps = zip(axes, [pixels, *reversed(positions)], strict=True)
    return [position * _real(f, axis.stride) - _real(f, axis.padding) for axis, position in steps]


class _Pixels(NamedTuple):
    """Where a vector's pixels lie in a channel. They come in runs, one for each row, of equally spaced elements."""

    offsets: LlvmValue
    gap: LlvmValue
    first_run: LlvmValue  # the lane at which the first run would start
    run: LlvmValue  # the length of a run

    @property
    def are_one_run(self) -> LlvmValue:
        return self.first_run.eq(0) & (self.run >= self.offsets.type.lanes)

    @staticmethod
    def at(f: KernelFunction, offsets: LlvmValue, across: Axis, first_pixel: LlvmValue) -> _Pixels:
        lanes, gap = offsets.type.lanes, f.value(across.stride * across.memory_stride)
        is_one_run = ~f.any(offsets.ne(f.vector(range(lanes), I64) * gap + f.extract(offsets, 0)))
        first_run = f.select(is_one_run, 0, -(first_pixel % across.outputs))
        return _Pixels(offsets, gap, first_run, f.select(is_one_run, lanes, across.outputs))


def _copy_tap(
    f: KernelFunction, source: Matrix, into: Matrix, pixels: _Pixels, inside: LlvmValue, first: Int, stop: Int
) -> None:
    """Copy the same pixels of each channel. Gathers are slow, so they serve only for wide gaps and very short runs."""
    vector = Tile.of(f, source.element).vector
    lanes = vector.lanes

    def copy(start: LlvmValue, load: Callable[[LlvmValue, LlvmValue], LlvmValue]) -> None:
        with f.loop(first, stop) as channel:
            plane, target = source.address(channel.index), into.address(channel.index)
            f.prefetch(f.offset(plane, start + _PIXELS_PREFETCHED, vector), level=2)
            f.store(load(plane, target), target)

    def copy_run(gap: int, lane: LlvmValue, mask: LlvmValue | None) -> None:
        start = f.extract(pixels.offsets, lane) - gap * lane
        kept = f.first_lanes(lane, lanes)

        def load(plane: LlvmValue, target: LlvmValue) -> LlvmValue:
            loaded = _load_run(f, f.offset(plane, start, vector), vector, gap, mask)
            return loaded if mask is None else f.select(kept, f.load(target, vector), loaded)

        copy(start, load)

    is_whole = ~f.any(~inside) & pixels.are_one_run
    has_runs = (pixels.gap > 0) & (pixels.gap <= 2) & (pixels.run >= _SHORTEST_RUN)
    for gap in (1, 2):
        with f.when(pixels.gap.eq(gap) & is_whole):
            copy_run(gap, f.constant(0), None)
        with f.when(pixels.gap.eq(gap) & has_runs & ~is_whole), f.loop(pixels.first_run, lanes, pixels.run) as run:
            in_run = f.first_lanes(run.index + pixels.run, lanes) & ~f.first_lanes(run.index, lanes)
            copy_run(gap, f.maximum(run.index, 0), inside & in_run)
    with f.when(~has_runs):
        copy(f.extract(pixels.offsets, 0), lambda plane, _: f.load(plane, vector, pixels.offsets, inside))


def _load_run(f: KernelFunction, start: LlvmValue, vector: Type, gap: int, mask: LlvmValue | None) -> LlvmValue:
    """Every element or every second one, touching nothing after the last."""
    lanes = vector.lanes
    if gap == 1:
        return f.load(start, vector, 0, mask)
    halves = []
    for skip in (0, lanes - 1):
        owners = [lanes if (skip + lane) % 2 else (skip + lane) // 2 for lane in range(lanes)]
        half_mask = None if mask is None else f.shuffle(mask, f.constant(0, mask.type), owners)
        halves.append(f.load(start, vector, skip, half_mask))
    return f.shuffle(halves[0], halves[1], [2 * lane + (2 * lane >= lanes) for lane in range(lanes)])


def load_spaced(
    f: KernelFunction, row: LlvmValue, first: LlvmValue, width: Int, vector: Type, stride: int
) -> list[LlvmValue]:
    """Pixels from `first` on, a vector for each phase of a stride of 1 or 2. Outside `range(width)` they are 0."""
    lanes, integers = vector.lanes, vector.as_integer
    loaded = []
    for shift in range(0, stride * lanes, lanes):
        positions = f.vector(range(shift, shift + lanes), integers) + f.resize(first, integers)
        inside = f.compare("ult", positions, f.resize(f.value(width), integers))
        loaded.append(f.load(f.offset(row, first, vector), vector, shift, inside))
    return loaded if stride == 1 else [f.shuffle(loaded[0], loaded[1], range(odd, 2 * lanes, 2)) for odd in (0, 1)]
