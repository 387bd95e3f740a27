"""Cuts a product into blocks that fit the caches, shares them among threads, and passes each to the epilogue."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from framejit.compiler.cpu.builder import Int, LlvmValue, Type
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.matmul.microkernels import FLOAT, Microkernel
from framejit.compiler.cpu.matmul.multiply import dot_block, multiply_block
from framejit.compiler.cpu.nest import ceil_div, round_up
from framejit.compiler.cpu.templates.blocks import Matrix, Panels, Tile, carve, computed, copy_block, copy_matrix
from framejit.compiler.cpu.templates.call import TemplateCall
from framejit.compiler.cpu.templates.routine import routine
from framejit.compiler.cpu.templates.work_sharing import Claim, Work, claims, counter_bytes

_NARROWEST_BLOCK, _WIDEST_BLOCK = 128, 512
_DEEPEST_STEP = 4096
_FEW_COLUMNS, _DEEP = 8, 256
_LEAST_PRODUCTS = 1 << 20  # in a claim: shorter streams of weights come from memory more slowly
_RESULT_BYTES = 64 << 10
_KEPT_BYTES = 4 << 20  # of packed columns; a deeper block is packed again for each claim
_PRODUCTS_PER_ELEMENT = 4  # how many multiply-adds take as long as one element of a pointwise operator


class Shape(NamedTuple):
    batches: Int
    rows: Int
    columns: Int
    depth: Int

    def transposed(self) -> Shape:
        return self._replace(rows=self.columns, columns=self.rows)

    @property
    def work(self) -> Int:
        return self.batches * self.rows * self.columns * (self.depth // _PRODUCTS_PER_ELEMENT + 1)


class Left(Protocol):
    @property
    def element(self) -> Type: ...

    def multiply(
        self, f: KernelFunction, block: Columns, spare: Matrix, out: Matrix, batch: Int, rows: Span, depth: Span
    ) -> None:
        """Multiply a part of it by the block. `spare` has room for a copy of the part."""


class Right(Protocol):
    def pack(self, f: KernelFunction, target: Panels, batch: Int, rows: Span, columns: Span) -> None: ...


class Span(NamedTuple):
    start: Int
    size: Int

    @property
    def stop(self) -> Int:
        return self.start + self.size


class Matrices(NamedTuple):
    """A strided matrix for each batch."""

    first: Matrix
    batch_stride: Int

    @property
    def element(self) -> Type:
        return self.first.element

    def transposed(self) -> Matrices:
        return self._replace(first=self.first.transposed())

    def matrix(self, batch: Int) -> Matrix:
        start = self.first.pointer
        return self.first._replace(pointer=start.builder.offset(start, batch * self.batch_stride, self.element))

    def multiply(
        self, f: KernelFunction, block: Columns, spare: Matrix, out: Matrix, batch: Int, rows: Span, depth: Span
    ) -> None:
        part = self.matrix(batch).at(rows.start, depth.start)
        is_copied = f.value(part.column_stride).ne(1)
        with f.when(is_copied):
            copy_matrix(f, part, spare, rows.size, depth.size)
            block.multiply(f, spare, out, rows.size, depth)
        with f.when(~is_copied):
            block.multiply(f, part._replace(column_stride=1), out, rows.size, depth, spare)

    def pack(self, f: KernelFunction, target: Panels, batch: Int, rows: Span, columns: Span) -> None:
        copy_block(f, self.matrix(batch).at(rows.start, columns.start), target, rows.size, columns.size)


class Blocking(NamedTuple):
    column_blocks: Int
    width: Int  # the most columns in a block, padded to vectors
    least_height: Int  # claims have multiples of this many rows
    height: Int  # the most rows in a claim
    step: Int  # how much of the depth is multiplied at a time
    kept_steps: Int  # all of them, or 1
    copies_left: Int  # 1 if the left operand may have to be copied

    @staticmethod
    def choose(
        f: KernelFunction, element: Type, shape: Shape, copies_left: Int = 0, step_multiple: int = 1
    ) -> Blocking:
        tile, cached = Tile.of(f, element), f.target.l2_bytes // element.bytes
        depth, columns = f.maximum(shape.depth, 1), f.maximum(shape.columns, 1)
        panels = ceil_div(columns, tile.columns)
        widest = f.minimum(f.maximum(cached // 8 // depth, _NARROWEST_BLOCK), _WIDEST_BLOCK)
        blocks = ceil_div(panels, ceil_div(widest, tile.columns))
        width = f.minimum(ceil_div(panels, blocks) * tile.columns, round_up(columns, tile.lanes))
        steps = ceil_div(depth, f.minimum(cached // 2 // width, _DEEPEST_STEP))
        step = round_up(ceil_div(depth, steps), max(tile.lanes, step_multiple))
        kept_steps = f.select(depth * width * element.bytes <= _KEPT_BYTES, steps, 1)
        tallest = f.select(f.value(copies_left) > 0, cached // 4 // step, _WIDEST_BLOCK)
        height = round_up(f.minimum(_RESULT_BYTES // element.bytes // width, tallest + 1), _row_multiple(tile))
        enough = round_up(_LEAST_PRODUCTS // (depth * f.minimum(width, columns)) + 1, _row_multiple(tile))
        least_height = f.select(kept_steps.eq(steps), f.minimum(enough, height), height)
        return Blocking(blocks, width, least_height, height, step, kept_steps, copies_left)

    def narrowed(self, f: KernelFunction, element: Type, columns: Int) -> Blocking:
        """The same scratch memory, for a product with no more columns than this was chosen for."""
        panel = Tile.of(f, element).columns
        return self._replace(column_blocks=ceil_div(ceil_div(columns, panel), ceil_div(self.width, panel)))

    def _panel_stride(self, f: KernelFunction, tile: Tile) -> Int:
        # The extra row keeps the panels out of each other's cache sets.
        return (self.step + 1) * f.minimum(self.width, tile.columns)

    def _step_length(self, f: KernelFunction, tile: Tile) -> Int:
        return ceil_div(self.width, tile.columns) * self._panel_stride(f, tile) + tile.lanes * self.step

    def packed(self, f: KernelFunction, element: Type, start: LlvmValue, step: Int) -> tuple[Panels, Matrix]:
        """Where one step's panels and thin columns are kept."""
        tile = Tile.of(f, element)
        thin_rows = Matrix(element, f.offset(start, step * self._step_length(f, tile), element), self.step)
        strides = f.minimum(self.width, tile.columns), self._panel_stride(f, tile)
        return Panels(element, thin_rows.address(tile.lanes), *strides), thin_rows

    def arrays(self, f: KernelFunction, element: Type) -> list[Int]:
        """The lengths of a thread's packed columns, its result, the result's transpose, and its copy of rows."""
        tile, result = Tile.of(f, element), self.height * self.width
        left_copy = self.copies_left * self.height * (self.step + tile.columns)
        return [self.kept_steps * self._step_length(f, tile), result, result, left_copy]


def _row_multiple(tile: Tile) -> int:
    """Claims of this many rows fill both whole tiles and whole vectors."""
    return next(rows for rows in range(tile.rows, tile.rows * tile.lanes + 1, tile.rows) if rows % tile.lanes == 0)


def thin_columns(f: KernelFunction, tile: Tile, columns: Int, depth: Int) -> LlvmValue:
    """How many of the last columns are cheaper as dot products than padded to a vector."""
    odd = f.value(columns % tile.lanes)
    last = f.select((odd <= min(tile.lanes * 3 // 8, 4)) & (odd * 3 * tile.lanes <= depth), odd, 0)
    # One vector of columns gives too few sums to keep the processor busy.
    return f.select((f.value(columns) <= min(tile.lanes, _FEW_COLUMNS)) & (f.value(depth) >= _DEEP), columns, last)


def has_panels(f: KernelFunction, element: Type, shape: Shape) -> LlvmValue:
    """1 unless all columns are thin. Only panels need a narrow left operand to be widened in memory."""
    return f.select(thin_columns(f, Tile.of(f, element), shape.columns, shape.depth) < shape.columns, 1, 0)


class Columns(NamedTuple):
    """A block of the right operand: `wide` columns in panels, then `thin` more, each as a row."""

    panels: Panels
    wide: LlvmValue
    thin_rows: Matrix
    thin: LlvmValue
    kernel: Microkernel = FLOAT

    def pack(self, f: KernelFunction, right: Right, batch: Int, depth: Span, first: Int) -> None:
        with f.when(self.thin > 0):
            if isinstance(right, Matrices):
                source = right.matrix(batch).at(depth.start, first + self.wide)
            else:  # by way of the panels, which are still free
                right.pack(f, self.panels, batch, depth, Span(first + self.wide, self.thin))
                source = self.panels.from_column(f, 0)
            copy_matrix(f, source.transposed(), self.thin_rows, self.thin, depth.size)
        with f.when(self.wide > 0):
            right.pack(f, self.panels, batch, depth, Span(first, self.wide))

    def multiply(
        self, f: KernelFunction, left: Matrix, out: Matrix, rows: Int, depth: Span, spare: Matrix | None = None
    ) -> None:
        """Parts of the depth after the first add to `out`. A `left` in half precision needs `spare`."""
        with f.when(self.wide > 0):
            sizes, spare = (rows, self.wide, depth.size), None if left.element == out.element else spare
            multiply_block(f, left, self.panels, out, *sizes, depth.start, spare, kernel=self.kernel)
        with f.when(self.thin > 0):
            operands = left, self.thin_rows.transposed(), out.at(0, self.wide)
            dot_block(f, *operands, rows, self.thin, depth.size, depth.start, kernel=self.kernel)


class Resources(NamedTuple):
    private: LlvmValue
    shared: LlvmValue
    epilogue: LlvmValue
    # Where the product starts, if it gives only a part of what the epilogue runs over.
    first_batch: Int = 0
    first_row: Int = 0

    @staticmethod
    def reserve(f: KernelFunction, call: TemplateCall, element: Type, work: Int, private_bytes: Int) -> Resources:
        return Resources(*f.reserve(work, private_bytes, counter_bytes(f)), call.epilogue(f, element))


@routine
def multiply_in_blocks(
    f: KernelFunction,
    left: Left,
    right: Right,
    shape: Shape,
    blocking: Blocking,
    given: Resources,
    transposed: Int = 0,
    packed_block: LlvmValue | None = None,
    *,
    kernel: Microkernel = FLOAT,
) -> None:
    """Give the epilogue `left @ right`, or its transpose."""
    element, tile = computed(left.element), Tile.of(f, left.element)
    packed, result_start, flipped_start, copy_start = carve(f, given.private, element, *blocking.arrays(f, element))
    # One thin column is written as the row that its transpose is.
    is_vector = (f.value(transposed) > 0) & f.value(shape.columns).eq(1) & has_panels(f, element, shape).eq(0)
    result = Matrix(element, f.select(is_vector, flipped_start, result_start), f.select(is_vector, 1, blocking.width))
    flipped = Matrix(element, flipped_start, blocking.height)
    copy = Matrix(element, copy_start, blocking.step + tile.columns)
    row_counts = (shape.rows, blocking.least_height, blocking.height)
    work = Work(shape.batches * blocking.column_blocks, *(ceil_div(rows, tile.lanes) for rows in row_counts))
    with claims(f, given.shared, work, packed_block) as claim:
        batch, rows, columns = _place(f, tile, shape, blocking, claim)
        thin = thin_columns(f, tile, columns.size, shape.depth)
        is_kept = blocking.kept_steps * f.value(blocking.step) >= shape.depth
        with f.loop(0, f.maximum(ceil_div(shape.depth, blocking.step), 1)) as step:
            start = step.index * blocking.step
            depth = Span(start, f.minimum(shape.depth - start, blocking.step))
            panels, thin_rows = blocking.packed(f, element, packed, f.select(is_kept, step.index, 0))
            block = Columns(panels, columns.size - thin, thin_rows, thin, kernel)
            with f.when(claim.is_new_block | ~is_kept):
                block.pack(f, right, batch, depth, columns.start)
            left.multiply(f, block, copy, result, batch, rows, depth)
        with f.when(f.value(transposed) > 0):
            with f.when(~is_vector):
                copy_matrix(f, result.transposed(), flipped, columns.size, rows.size)
            finish(f, given, flipped, batch, columns, rows)
        with f.when(f.value(transposed).eq(0)):
            finish(f, given, result, batch, rows, columns)


def _place(
    f: KernelFunction, tile: Tile, shape: Shape, blocking: Blocking, claim: Claim
) -> tuple[LlvmValue, Span, Span]:
    batch, block = claim.block // blocking.column_blocks, claim.block % blocking.column_blocks
    panels = ceil_div(shape.columns, tile.columns)
    first, stop = ((block + side) * panels // blocking.column_blocks * tile.columns for side in (0, 1))
    top = claim.start * tile.lanes
    rows = Span(top, f.minimum(claim.stop * tile.lanes, shape.rows) - top)
    return batch, rows, Span(first, f.minimum(stop, shape.columns) - first)


def finish(f: KernelFunction, given: Resources, result: Matrix, batch: Int, rows: Span, columns: Span) -> None:
    bounds = given.first_row + rows.start, given.first_row + rows.stop, columns.start, columns.stop
    f.invoke(given.epilogue, result.pointer, result.row_stride, given.first_batch + batch, *bounds)
