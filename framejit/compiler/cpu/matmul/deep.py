"""Products with a small result and a long depth, such as the weight gradients of narrow layers.

Packing would cost as much as multiplying, and the result has too few blocks to share among threads. So both operands
are read where they lie, and each thread takes a part of the depth.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from framejit.compiler.cpu.builder import Int
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.nest import ceil_div
from framejit.compiler.cpu.templates.blocks import Matrix, Tile
from framejit.compiler.cpu.templates.call import TemplateCall
from framejit.compiler.index import hint
from framejit.compiler.layout import Layout
from framejit.compiler.lowering.context import Context
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.rows import Rows

_LONGEST_SIDE, _LONGEST_BY_A_VECTOR = 64, 32
_LEAST_DEPTH_OF_A_PART, _MOST_PARTS = 512, 32
_STEPS_AT_ONCE = 64  # of the depth: all the tiles find those in the first cache
_TYPICAL_VECTOR_BYTES = 32


def deep_product(cx: Context, left: Operand, right: Operand) -> Operand | None:
    """`[1, rows, depth] @ [1, depth, columns]`, if it is of this kind."""
    (batches, rows, depth), columns = left.sizes, right.sizes[2]
    if batches != 1 or not (isinstance(rows, int) and isinstance(columns, int)):
        return None
    parts = min(hint(depth) // max(_LEAST_DEPTH_OF_A_PART, 4 * min(rows, columns)), _MOST_PARTS)
    ways = [(a, b) for a, b in ((left, right), (right.transposed, left.transposed)) if b.strides[2] == 1 != b.sizes[2]]
    if parts < 2 or not ways or max(rows, columns) > (_LONGEST_BY_A_VECTOR if 1 in (rows, columns) else _LONGEST_SIDE):
        return None
    lanes = _TYPICAL_VECTOR_BYTES // left.dtype.itemsize  # they run along the side that fills them best
    scalars, vectors = min(ways, key=lambda way: hint(way[0].sizes[1]) * ceil_div(hint(way[1].sizes[2]), lanes))
    sizes = (1 << parts.bit_length() - 1, scalars.sizes[1], vectors.sizes[2])
    views = [cx.view(scalars), cx.view(vectors, unit=[2])]
    (partial,) = cx.template(DeepMatmul(), views, [(sizes, left.dtype)], epilogue=False)
    partial = partial if scalars is left else partial.transposed
    sums = Rows.of(cx, partial, [0])
    return sums.result(sums.reduce("add", partial.load(sums.index)), Layout.dense((1, rows, columns), left.dtype))


@dataclass(frozen=True)
class DeepMatmul:
    """Gives the product over each part of the depth."""

    name: str = "matmul"

    def write(self, f: KernelFunction, call: TemplateCall) -> None:
        (left, right), (partial,) = call.inputs(f), call.outputs(f)
        (parts, rows, columns), depth, element = partial.sizes, left.sizes[2], left.element
        assert isinstance(rows, int) and isinstance(columns, int)
        f.reserve(rows * ceil_div(columns, 4) * depth + 1)
        scalars, vectors = (Matrix(element, x.pointer, *x.strides[1:]) for x in (left, right))
        with f.loop(*f.share(parts)) as part:
            out = Matrix(element, partial.address(part.index), columns)
            with f.loop(0, rows * columns) as position:
                f.store(f.constant(0, element), out.pointer, position.index)
            stop = (part.index + 1) * depth // parts
            with f.loop(part.index * depth // parts, stop, _STEPS_AT_ONCE) as step:
                steps = f.minimum(stop - step.index, _STEPS_AT_ONCE)
                for row, height, column, width in _tiles(f, Tile.of(f, element), rows, columns):
                    operands = scalars.at(row, step.index), vectors.at(step.index, column), out.at(row, column)
                    _add_products(f, *operands, height, width, steps)


def _tiles(f: KernelFunction, tile: Tile, rows: int, columns: int) -> Iterator[tuple[Int, int, Int, int]]:
    """Inside loops over the result: each tile's first row, height, first column and width."""
    most_vectors = tile.vectors + (ceil_div(columns, tile.lanes) == tile.vectors + 1)
    for column, width in _runs(f, columns, most_vectors * tile.lanes):
        tallest = tile.rows * tile.vectors // ceil_div(width, tile.lanes)
        for row, height in _runs(f, rows, ceil_div(rows, ceil_div(rows, tallest))):
            yield row, height, column, width


def _runs(f: KernelFunction, count: int, length: int) -> Iterator[tuple[Int, int]]:
    whole = count - count % length
    if whole:
        with f.loop(0, whole, length) as run:
            yield run.index, length
    if whole < count:
        yield whole, count - whole


def _add_products(
    f: KernelFunction, left: Matrix, right: Matrix, out: Matrix, height: int, width: int, steps: Int
) -> None:
    vector = Tile.of(f, out.element).vector
    masks = {column: f.first_lanes(width - column, vector.lanes) for column in range(0, width, vector.lanes)}
    places = [(row, column) for row in range(height) for column in masks]
    with f.loop(0, steps, carried=[f.constant(0, vector)] * len(places)) as step:
        scalars, line = left.at(0, step.index), right.address(step.index)
        f.prefetch(scalars.address(0, steps), level=2)
        f.prefetch(right.address(step.index + steps), level=2)
        loaded = [f.load(line, vector, column, mask) for column, mask in masks.items()]
        factors = (f.load(scalars.address(row), out.element) for row in range(height))
        pairs = ((factor, value) for factor in factors for value in loaded)
        step.values = [f.fma(*pair, total) for pair, total in zip(pairs, step.values, strict=True)]
    for (row, column), total in zip(places, step.values, strict=True):
        address = out.address(row, column)
        f.store(total + f.load(address, vector, 0, masks[column]), address, 0, masks[column])
