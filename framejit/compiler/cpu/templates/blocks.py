"""Blocks of matrices in memory, the register tile that they are laid out for, and copies between layouts."""

from __future__ import annotations

from typing import NamedTuple

from framejit.compiler.cpu.builder import F32, I64, Int, LlvmValue, Type
from framejit.compiler.cpu.elements import stored_type, widen
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.nest import CACHE_LINE, round_up
from framejit.compiler.cpu.templates.routine import routine
from framejit.support.dtypes import HALVES

_ROWS_PREFETCHED = 8
_HALVES = {stored_type(dtype): dtype for dtype in HALVES}


def computed(element: Type) -> Type:
    """Half precision is widened as it is loaded; scratch memory never holds it."""
    return F32 if element in _HALVES else element


def load(pointer: LlvmValue, element: Type, lanes: int, index: Int = 0, mask: LlvmValue | None = None) -> LlvmValue:
    loaded = pointer.builder.load(pointer, element.of(lanes), index, mask)
    return widen(loaded, _HALVES[element]) if element in _HALVES else loaded


class Tile(NamedTuple):
    """The part of a product that is held in registers: `rows` by `vectors` accumulators."""

    vector: Type
    rows: int
    vectors: int

    @staticmethod
    def of(f: KernelFunction, element: Type) -> Tile:
        # Beside the accumulators there must be room for a row of vectors and a broadcast value.
        rows, vectors = (8, 3) if f.target.registers >= 32 else (6, 2)
        element = computed(element)
        return Tile(element.of(f.target.lanes(element.bytes)), rows, vectors)

    @property
    def lanes(self) -> int:
        return self.vector.lanes

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


class Matrix(NamedTuple):
    """A strided matrix. Its size is passed beside it."""

    element: Type
    pointer: LlvmValue
    row_stride: Int
    column_stride: Int = 1

    def address(self, row: Int, column: Int = 0) -> LlvmValue:
        f = self.pointer.builder
        return f.offset(self.pointer, row * self.row_stride + column * self.column_stride, self.element)

    def at(self, row: Int, column: Int = 0) -> Matrix:
        return self._replace(pointer=self.address(row, column))

    def transposed(self) -> Matrix:
        return self._replace(row_stride=self.column_stride, column_stride=self.row_stride)


class Panels(NamedTuple):
    """A matrix in scratch memory, cut into panels as wide as a tile. Both of its sizes are padded to whole vectors."""

    element: Type
    pointer: LlvmValue
    row_stride: Int
    panel_stride: Int

    @staticmethod
    def over(f: KernelFunction, matrix: Matrix) -> Panels:
        """A row-major matrix, in which the panels lie side by side."""
        return Panels(matrix.element, matrix.pointer, matrix.row_stride, Tile.of(f, matrix.element).columns)

    def from_row(self, f: KernelFunction, row: Int) -> Panels:
        return self._replace(pointer=f.offset(self.pointer, row * self.row_stride, self.element))

    def from_column(self, f: KernelFunction, column: Int) -> Matrix:
        """The rest of the panel that holds this column."""
        width = Tile.of(f, self.element).columns
        start = f.offset(self.pointer, column // width * self.panel_stride + column % width, self.element)
        return Matrix(self.element, start, self.row_stride)


def scratch_bytes(element: Type, *counts: Int) -> Int:
    """The memory that `carve` needs for arrays of these lengths."""
    total: Int = 0
    for count in counts:
        total += round_up(count * element.bytes, CACHE_LINE)
    return total


def carve(f: KernelFunction, scratch: LlvmValue, element: Type, *counts: Int) -> list[LlvmValue]:
    return [f.offset(scratch, scratch_bytes(element, *counts[:position])) for position in range(len(counts))]


def copy_matrix(f: KernelFunction, source: Matrix, target: Matrix, rows: Int, columns: Int) -> None:
    """Copy into row-major scratch memory, which is padded as `Panels` are."""
    copy_block(f, source, Panels.over(f, target), rows, columns)


@routine
def copy_block(f: KernelFunction, source: Matrix, target: Panels, rows: Int, columns: Int) -> None:
    """Nothing outside the source is read. The padding gets zeros or repeats of the last column."""
    for applies, copy in ((source.column_stride, _copy_rows), (source.row_stride, _copy_transposing)):
        is_contiguous = f.value(applies).eq(1)
        with f.when(is_contiguous):
            copy(f, source, target, rows, columns)
        f.return_if(is_contiguous)
    _copy_gathering(f, source, target, rows, columns)


def _copy_rows(f: KernelFunction, source: Matrix, target: Panels, rows: Int, columns: Int) -> None:
    tile = Tile.of(f, source.element)
    whole_panels = columns // tile.columns
    with f.loop(0, rows) as row:
        start, later = source.address(row.index), source.address(row.index + _ROWS_PREFETCHED)
        row_target = target.from_row(f, row.index)
        with f.loop(0, whole_panels) as panel:
            into = f.offset(row_target.pointer, panel.index * target.panel_stride, target.element)
            for lane in range(0, tile.columns, tile.lanes):
                column = panel.index * tile.columns + lane
                if lane * source.element.bytes % CACHE_LINE == 0:
                    f.prefetch(f.offset(later, column, source.element))
                f.store(load(start, source.element, tile.lanes, column), into, lane)
        with f.loop(whole_panels * tile.columns, columns, tile.lanes) as rest:
            value = load(start, source.element, tile.lanes, rest.index, f.first_lanes(columns - rest.index, tile.lanes))
            f.store(value, row_target.from_column(f, rest.index).pointer)


def _copy_transposing(f: KernelFunction, source: Matrix, target: Panels, rows: Int, columns: Int) -> None:
    tile = Tile.of(f, source.element)
    with f.loop(0, columns, tile.lanes) as column:
        into = target.from_column(f, column.index)
        starts = [source.address(0, f.minimum(column.index + lane, columns - 1)) for lane in range(tile.lanes)]
        for row, mask in f.vector_steps(0, rows, tile.lanes):
            address = into.address(row)
            for value in f.transpose([load(start, source.element, tile.lanes, row, mask) for start in starts]):
                f.store(value, address)
                address = f.offset(address, into.row_stride, into.element)


def _copy_gathering(f: KernelFunction, source: Matrix, target: Panels, rows: Int, columns: Int) -> None:
    tile = Tile.of(f, source.element)
    with f.loop(0, columns, tile.lanes) as column:
        into = target.from_column(f, column.index)
        offsets = f.minimum(f.vector(range(tile.lanes), I64) + column.index, columns - 1) * source.column_stride
        with f.loop(0, rows) as row:
            f.store(load(source.address(row.index), source.element, tile.lanes, offsets), into.address(row.index))
