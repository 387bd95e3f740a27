"""The products of a mixture of experts, whose groups are runs of rows or, for the weights' gradient, of the depth.

As in eager, a group is the Python slice from the previous offset to its own, whatever the offsets are.
"""

from __future__ import annotations

from dataclasses import dataclass

from framejit.compiler.cpu.builder import I32, I64, Int, LlvmValue
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.matmul.product import Blocking, Matrices, Resources, Shape, multiply_in_blocks
from framejit.compiler.cpu.matmul.template import Problem, matrices_of, streamed_bytes, streamed_product
from framejit.compiler.cpu.templates.blocks import computed, scratch_bytes
from framejit.compiler.cpu.templates.call import TemplateCall, Tensor

_NO_GROUP = -1


@dataclass(frozen=True)
class GroupedMatmul:
    """Takes `[1, rows, depth]`, `[group, depth, columns]`, and the row at which each group stops.

    A row belongs to the last group that has it. Rows of no group, which eager leaves unwritten, are zero.
    """

    transposed: bool  # the weights are contiguous along the depth, so it is the rows that are packed
    name: str = "grouped_matmul"

    def write(self, f: KernelFunction, call: TemplateCall) -> None:
        x, weights, offsets = call.inputs(f)
        (groups, depth, columns), all_rows, element = weights.sizes, x.sizes[1], computed(x.element)

        def problem(first: Int, rows: Int, group: Int, depth: Int) -> Problem:
            left = Matrices(matrices_of(f, x).first.at(first)._replace(column_stride=1), 0)
            right = Matrices(matrices_of(f, weights).matrix(group), 0)
            direct = Problem(left, right, Shape(1, rows, columns, depth))
            return direct.transposed() if self.transposed else direct

        # The groups' sizes are data, so scratch memory is laid out for the largest that there could be.
        largest = problem(0, all_rows, 0, depth)
        blocking = Blocking.choose(f, element, largest.shape, largest.copies_left(f) | int(x.element != element))
        private_bytes = scratch_bytes(element, *blocking.arrays(f, element))
        private_bytes = f.maximum(private_bytes, streamed_bytes(f, element, all_rows))
        resources = Resources.reserve(f, call, element, largest.shape.work, private_bytes)
        with f.loop(0, groups + 1, carried=[f.constant(0)]) as run:
            (first,) = run.values
            f.return_if(first.eq(all_rows))
            group, stop = _run_from(f, first, offsets, all_rows)
            part = problem(first, stop - first, f.maximum(group, 0), f.select(group.eq(_NO_GROUP), 0, depth))
            given = resources._replace(first_row=first)
            streams = part.can_stream(f) & (not self.transposed)
            if streams.constant != 0:
                with f.when(streams):
                    streamed_product(f, part, given, 0)
            with f.when(~streams):
                narrowed = blocking.narrowed(f, element, part.shape.columns)
                multiply_in_blocks(f, *part, narrowed, given, int(self.transposed))
            f.barrier()  # the next group shares out its work with the same counters
            run.values = [stop]


@dataclass(frozen=True)
class GroupedSums:
    """Takes `[1, rows, depth]`, `[1, depth, columns]` and the step where each group stops. Each gives a matrix."""

    name: str = "grouped_sums"

    def write(self, f: KernelFunction, call: TemplateCall) -> None:
        left, right, offsets = call.inputs(f)
        (groups, rows, columns), depth, element = call.space(f), left.sizes[2], computed(left.element)
        blocking = Blocking.choose(f, element, Shape(1, rows, columns, depth), copies_left=1)
        work = Shape(1, rows, columns, depth).work + groups * rows * columns
        given = Resources.reserve(f, call, element, work, scratch_bytes(element, *blocking.arrays(f, element)))
        with f.loop(0, groups, carried=[f.constant(0)]) as group:
            (start,), stop = group.values, _offset(f, offsets, group.index, depth)
            one, other = matrices_of(f, left).first.at(0, start), matrices_of(f, right).first.at(start)
            shape = Shape(1, rows, columns, f.maximum(stop - start, 0))
            placed = given._replace(first_batch=group.index)
            multiply_in_blocks(f, Matrices(one, 0), Matrices(other, 0), shape, blocking, placed)
            f.barrier()
            group.values = [stop]


def _offset(f: KernelFunction, offsets: Tensor, group: Int, size: Int) -> LlvmValue:
    offset = f.resize(f.load(offsets.address(group), I32), I64)
    return f.select(offset < 0, f.maximum(offset + size, 0), f.minimum(offset, size))


def _run_from(f: KernelFunction, row: LlvmValue, offsets: Tensor, rows: Int) -> list[LlvmValue]:
    """The last group that has this row, and the next row at which any group stops."""
    with f.loop(0, offsets.sizes[0], carried=[f.constant(0), f.constant(_NO_GROUP), f.value(rows)]) as group:
        (start, owner, nearest), stop = group.values, _offset(f, offsets, group.index, rows)
        owner = f.select((start <= row) & (row < stop), group.index, owner)
        group.values = [stop, owner, f.select(row < stop, f.minimum(stop, nearest), nearest)]
    return group.values[1:]
