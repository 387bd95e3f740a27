"""The innermost loops of every product.

The left operand is read where it lies, a scalar at a time, so weights need no packing. The rows of a tile are far
apart in it, and the next tile takes the row after each: memory sees a few long streams, which it serves at full speed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from framejit.compiler.cpu.builder import I8, Int, LlvmValue
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.matmul.microkernels import FLOAT, Microkernel
from framejit.compiler.cpu.nest import CACHE_LINE, ceil_div
from framejit.compiler.cpu.templates.blocks import Matrix, Panels, Tile, load
from framejit.compiler.cpu.templates.routine import routine

_SHORT_TILE_ROWS = 4
_UNROLLED_PRODUCTS = 48
_ROWS_COMBINED = 8
_COLUMNS_TOGETHER = 4


@contextlib.contextmanager
def _row_groups(f: KernelFunction, left: Matrix, out: Matrix, rows: Int) -> Iterator[tuple[Matrix, Matrix, LlvmValue]]:
    """Loop over groups of at most a tile's rows: far-apart ones, then those left over."""
    height = Tile.of(f, left.element).rows
    whole = rows // height
    with f.loop(0, ceil_div(rows, height)) as group:
        is_whole = group.index < whole
        first, step = f.select(is_whole, group.index, whole * height), f.select(is_whole, whole, 1)
        left, out = (matrix.at(first)._replace(row_stride=matrix.row_stride * step) for matrix in (left, out))
        yield left, out, f.minimum(rows - first, height)


def _row_addresses(f: KernelFunction, matrix: Matrix, rows: Int, height: int) -> list[LlvmValue]:
    """Rows past the last repeat it, so that they are computed and stored twice instead of being tested for."""
    return [matrix.address(f.minimum(row, rows - 1) if row else 0) for row in range(height)]


def _store(f: KernelFunction, sums: Sequence[LlvmValue], addresses: Sequence[LlvmValue], accumulate: Int) -> None:
    with f.when(f.value(accumulate) > 0, sums) as totals:
        totals.values = [part + f.load(address, part.type) for part, address in zip(sums, addresses, strict=True)]
    for total, address in zip(totals.values, addresses, strict=True):
        f.store(total, address)


@routine
def multiply_block(
    f: KernelFunction,
    left: Matrix,
    right: Panels,
    out: Matrix,
    rows: Int,
    columns: Int,
    depth: Int,
    accumulate: Int,
    spare: Matrix | None = None,
    *,
    kernel: Microkernel = FLOAT,
) -> None:
    """`out = left @ right`, or `+=`. The rows of `left` and `out` are contiguous, and `out` is padded to vectors.

    A `left` in half precision is widened into `spare`, so few rows at a time that they stay in the nearest cache.
    """
    tile = Tile.of(f, left.element)
    vectors, panels = ceil_div(columns, tile.lanes), ceil_div(columns, tile.columns)
    tile_line = CACHE_LINE // right.element.bytes
    with _row_groups(f, left, out, rows) as (group, group_out, count), contextlib.ExitStack() as stack:
        if spare is not None:
            _widen_rows(f, group, spare, count, depth)
        panel = stack.enter_context(f.loop(0, panels))
        # While a group of rows is multiplied, each panel prefetches its share of the next group.
        ahead = f.offset(group.address(0, left.row_stride), panel.index * (depth * left.element.bytes // panels))
        prefetched = Matrix(I8, ahead, group.row_stride * left.element.bytes, tile_line * left.element.bytes // panels)
        columns_in = f.offset(right.pointer, panel.index * right.panel_stride, right.element)
        right_panel = Matrix(right.element, columns_in, right.row_stride)
        out_panel = group_out.at(0, panel.index * tile.columns)
        operands = spare or group, right_panel, out_panel, count, depth, accumulate, prefetched
        width = f.minimum(vectors - panel.index * tile.vectors, tile.vectors)
        for height, fits in ((tile.rows, count > _SHORT_TILE_ROWS), (_SHORT_TILE_ROWS, count <= _SHORT_TILE_ROWS)):
            for candidate in range(1, tile.vectors + 1):
                with f.when(fits & width.eq(candidate)):
                    _multiply_tile(f, *operands, height=height, vectors=candidate, kernel=kernel)


def _widen_rows(f: KernelFunction, source: Matrix, target: Matrix, rows: Int, columns: Int) -> None:
    lanes, line = f.target.lanes(), CACHE_LINE // source.element.bytes
    whole = columns - columns % line
    with f.loop(0, rows) as row:
        start, into = source.address(row.index), target.address(row.index)
        with f.loop(0, whole, line) as first:
            for column in (first.index + lane for lane in range(0, line, lanes)):
                f.store(load(start, source.element, lanes, column), into, column)
        for column, mask in f.vector_steps(whole, columns, lanes):
            f.store(load(start, source.element, lanes, column, mask), into, column)


@routine
def _multiply_tile(
    f: KernelFunction,
    left: Matrix,
    right: Matrix,
    out: Matrix,
    rows: Int,
    depth: Int,
    accumulate: Int,
    prefetched: Matrix,  # with a column for each cache line's worth of the depth
    *,
    height: int,
    vectors: int,
    kernel: Microkernel,
) -> None:
    tile, element = Tile.of(f, left.element), left.element
    starts = _row_addresses(f, left, rows, height)
    unroll = 4 if 4 * tile.rows * tile.vectors <= _UNROLLED_PRODUCTS else 2

    def add_products(position: LlvmValue, steps: int, row: LlvmValue, sums: list[LlvmValue]) -> list[LlvmValue]:
        for step in range(steps):
            loaded = [f.load(row, tile.vector, vector * tile.lanes) for vector in range(vectors)]
            for number, start in enumerate(starts):
                factor = f.load(f.offset(start, position, element), element, step)
                span = slice(number * vectors, (number + 1) * vectors)
                sums[span] = [kernel.multiply_add(f, factor, *pair) for pair in zip(loaded, sums[span], strict=True)]
            row = f.offset(row, right.row_stride, element)
        return [row, *sums]

    unrolled = depth - depth % unroll
    zeros = [kernel.zeros(f, tile.vector)] * (height * vectors)
    with f.loop(0, unrolled, unroll, [right.pointer, *zeros]) as main:
        line = CACHE_LINE // element.bytes
        with f.when((main.index % line).eq(0)):
            address = prefetched.address(0, main.index // line)
            for _ in starts:
                f.prefetch(address, level=2)
                address = f.offset(address, prefetched.row_stride)
        main.values = add_products(main.index, unroll, main.values[0], main.values[1:])
    with f.loop(unrolled, depth, 1, main.values) as rest:
        rest.values = add_products(rest.index, 1, rest.values[0], rest.values[1:])
    targets = _row_addresses(f, out, rows, height)
    addresses = [f.offset(target, vector * tile.lanes, element) for target in targets for vector in range(vectors)]
    _store(f, rest.values[1:], addresses, accumulate)


Reader = Callable[[LlvmValue, LlvmValue | None], Iterable[LlvmValue]]


class LeftRows(Protocol):
    """The rows of a left operand, as vectors along the depth."""

    @property
    def vectors_at_once(self) -> int: ...

    def reader(self, f: KernelFunction, row: LlvmValue) -> Reader:
        """A function of a position in the row, and of a mask if the row ends within the vector."""

    def prefetch_next(self, f: KernelFunction, row: LlvmValue, position: LlvmValue) -> None:
        """Ask for this position of the row after `row`."""


class _StoredRows(NamedTuple):
    matrix: Matrix
    vectors_at_once: int

    def reader(self, f: KernelFunction, row: LlvmValue) -> Reader:
        start, element = self.matrix.address(row), self.matrix.element
        lanes = Tile.of(f, element).lanes
        offsets = range(0, self.vectors_at_once * lanes, lanes)
        return lambda at, mask: (load(f.offset(start, at, element), element, lanes, n, mask) for n in offsets)

    def prefetch_next(self, f: KernelFunction, row: LlvmValue, position: LlvmValue) -> None:
        f.prefetch(f.offset(self.matrix.address(row), position + self.matrix.row_stride, self.matrix.element), level=2)


@routine
def dot_block(
    f: KernelFunction,
    left: Matrix,
    right: Matrix,
    out: Matrix,
    rows: Int,
    columns: Int,
    depth: Int,
    accumulate: Int,
    *,
    kernel: Microkernel = FLOAT,
) -> None:
    """`out = left @ right`, or `+=`, for few columns. Both operands are contiguous in depth."""
    lines = _StoredRows(left, CACHE_LINE // left.element.bytes // Tile.of(f, left.element).lanes)
    write_dots(f, lines, right, out, (rows, columns, depth), accumulate, kernel, _StoredRows(left, 1))


def write_dots(
    f: KernelFunction,
    left: LeftRows,
    right: Matrix,
    out: Matrix,
    sizes: tuple[Int, Int, Int],
    accumulate: Int,
    kernel: Microkernel,
    ends: LeftRows | None = None,
) -> None:
    """Several columns at once share the work of reading a row. Rows and columns past the last repeat it.

    `ends` reads what is left of a row, a vector at a time, if the depth may be no multiple of what `left` reads.
    """
    tile, (rows, columns, depth) = Tile.of(f, out.element), sizes
    step = left.vectors_at_once * tile.lanes
    whole = depth - depth % step if ends else depth
    # With one column and nothing to decode, the processor's own prefetching is faster alone.
    is_plain = isinstance(left, _StoredRows) and left.matrix.element == out.element

    def write_tile(chosen_rows: Sequence[LlvmValue], chosen_columns: Sequence[LlvmValue], halved: Int = 0) -> None:
        starts = [right.address(0, column) for column in chosen_columns]

        def add_products(
            readers: Sequence[Reader], position: LlvmValue, mask: LlvmValue | None, sums: list[LlvmValue]
        ) -> list[LlvmValue]:
            for number, parts in enumerate(zip(*(read(position, mask) for read in readers), strict=True)):
                places = (f.offset(start, position, right.element) for start in starts)
                factors = (f.load(place, tile.vector, number * tile.lanes, mask) for place in places)
                pairs = ((part, factor) for factor in factors for part in parts)
                sums = [kernel.multiply_add(f, *pair, total) for pair, total in zip(pairs, sums, strict=True)]
            return sums

        addresses = [out.address(row, column) for column in chosen_columns for row in chosen_rows]
        readers = [left.reader(f, row) for row in chosen_rows]
        # If there are two passes over these rows, each fetches half of the rows that come next.
        fetched = f.select(chosen_columns[0] > 0, depth * halved, 0)
        with f.loop(0, whole, step, [kernel.zeros(f, tile.vector)] * len(addresses)) as main:
            for row in () if is_plain and len(chosen_columns) == 1 else chosen_rows:
                left.prefetch_next(f, row, (main.index + fetched) >> halved)
            main.values = add_products(readers, main.index, None, main.values)
        if ends:
            readers = [ends.reader(f, row) for row in chosen_rows]
            for position, mask in f.vector_steps(whole, depth, tile.lanes, main):
                main.values = add_products(readers, position, mask, main.values)
        _store(f, [f.reduce(total) for total in main.values], addresses, accumulate)

    apart, half = ceil_div(rows, tile.rows), tile.rows // 2
    together = f.minimum((columns + 1) // _COLUMNS_TOGETHER * _COLUMNS_TOGETHER, columns)
    halved = f.select(together > _COLUMNS_TOGETHER, 1, 0)
    with f.loop(0, apart) as group:
        count = ceil_div(rows - group.index, apart)

        def row(number: Int) -> LlvmValue:
            return group.index + f.minimum(number, count - 1) * apart

        with f.loop(0, together, _COLUMNS_TOGETHER) as first, f.loop(0, count, half) as top:
            chosen = [f.minimum(first.index + number, together - 1) for number in range(_COLUMNS_TOGETHER)]
            write_tile([row(top.index + number) for number in range(half)], chosen, halved)
        with f.loop(together, columns) as single:
            write_tile([row(number) for number in range(tile.rows)], [single.index])


@routine
def combine_block(
    f: KernelFunction, left: Matrix, right: Matrix, out: Matrix, rows: Int, columns: Int, depth: Int
) -> None:
    """`out += left @ right` for a few rows, streaming through the contiguous rows of `right` where they lie."""
    vector = Tile.of(f, left.element).vector

    def add_rows(first: LlvmValue, count: int) -> None:
        starts = [right.address(first + step) for step in range(count)]
        ahead = right.row_stride * count
        with f.loop(0, rows) as row:
            loaded = [load(left.address(row.index, first + step), left.element, 1) for step in range(count)]
            factors, target = [f.splat(factor, vector.lanes) for factor in loaded], out.address(row.index)
            for column, mask in f.vector_steps(0, columns, vector.lanes):
                total = f.constant(0, vector)
                for factor, start in zip(factors, starts, strict=True):
                    f.prefetch(f.offset(start, column + ahead, right.element), level=2)
                    total = f.fma(factor, load(start, right.element, vector.lanes, column, mask), total)
                f.store(total + f.load(target, vector, column), target, column)

    whole = depth - depth % _ROWS_COMBINED
    with f.loop(0, whole, _ROWS_COMBINED) as main:
        add_rows(main.index, _ROWS_COMBINED)
    with f.loop(whole, depth) as rest:
        add_rows(rest.index, 1)


def clear(f: KernelFunction, matrix: Matrix, rows: Int) -> None:
    """Fill rows of scratch memory with zeros."""
    vector = Tile.of(f, matrix.element).vector
    with f.loop(0, rows * matrix.row_stride, vector.lanes) as position:
        f.store(f.constant(0, vector), matrix.pointer, position.index)
