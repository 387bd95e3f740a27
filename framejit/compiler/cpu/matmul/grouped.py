"""The products of a mixture of experts: consecutive runs of rows, each times a matrix of its own."""

from __future__ import annotations

from dataclasses import dataclass

from framejit.compiler.cpu.builder import I32, I64, Int
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.matmul.product import Blocking, Matrices, Resources, Shape, multiply_in_blocks
from framejit.compiler.cpu.matmul.template import Problem, matrices_of, streamed_bytes, streamed_product
from framejit.compiler.cpu.templates.blocks import Matrix, computed, scratch_bytes
from framejit.compiler.cpu.templates.call import TemplateCall


@dataclass(frozen=True)
class GroupedMatmul:
    """Of `[1, rows, depth]`, `[group, depth, columns]`, and the row at which each group stops.

    Rows after the last group, which eager leaves unwritten, are zero.
    """

    transposed: bool  # the weights are contiguous along the depth, so it is the rows that are packed
    name: str = "grouped_matmul"

    def write(self, f: KernelFunction, call: TemplateCall) -> None:
        x, weights, stops = call.inputs(f)
        (groups, depth, columns), all_rows, element = weights.sizes, x.sizes[1], computed(x.element)

        def problem(first: Int, rows: Int, group: Int, depth: Int) -> Problem:
            left = Matrices(Matrix(x.element, x.address(0, first), x.strides[1]), 0)
            right = Matrices(matrices_of(f, weights).matrix(group), 0)
            direct = Problem(left, right, Shape(1, rows, columns, depth))
            return direct.transposed() if self.transposed else direct

        # The groups' sizes are data, so scratch memory is laid out for the largest that there could be.
        largest = problem(0, all_rows, 0, depth)
        blocking = Blocking.choose(f, element, largest.shape, largest.copies_left(f) | int(x.element != element))
        private_bytes = scratch_bytes(element, *blocking.arrays(f, element))
        private_bytes = f.maximum(private_bytes, streamed_bytes(f, element, all_rows))
        resources = Resources.reserve(f, call, element, largest.shape.work, private_bytes)
        with f.loop(0, groups + 1, carried=[f.constant(0)]) as group:
            (first,), is_rest = group.values, group.index.eq(groups)
            number = f.minimum(group.index, groups - 1)
            stop = f.select(is_rest, all_rows, f.resize(f.load(stops.address(number), I32), I64))
            stop = f.maximum(f.minimum(stop, all_rows), first)
            with f.when(stop > first):
                part = problem(first, stop - first, number, f.select(is_rest, 0, depth))
                given = resources._replace(first_row=first)
                streams = part.can_stream(f) & (not self.transposed)
                if streams.constant != 0:
                    with f.when(streams):
                        streamed_product(f, part, given, 0)
                with f.when(~streams):
                    narrowed = blocking.narrowed(f, element, part.shape.columns)
                    multiply_in_blocks(f, *part, narrowed, given, int(self.transposed))
                f.barrier()  # the next group shares out its work with the same counters
            group.values = [stop]
