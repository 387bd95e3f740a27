"""Gives a template its tensors, epilogue and inlined function, as arguments of its kernel."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from framejit.compiler.cpu.builder import I64, PTR, Int, LlvmValue, Type
from framejit.compiler.cpu.elements import stored_type
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.scope import Scope
from framejit.compiler.cpu.templates.blocks import Matrix
from framejit.compiler.index import Index
from framejit.compiler.ir import Kernel
from framejit.compiler.schedule import Argument, Pointer, TemplateLaunch, View

# A block of finished elements and its row stride; its batch; the start and stop of its rows, and of its columns.
EPILOGUE_PARAMETERS = (PTR, *[I64] * 6)


class Tensor(NamedTuple):
    element: Type
    pointer: LlvmValue
    sizes: tuple[Int, ...]
    strides: tuple[Int, ...]

    def address(self, *position: Int) -> LlvmValue:
        """The address of the element at this position in the leading dims."""
        offset: Int = 0
        for index, stride in zip(position, self.strides, strict=False):
            offset += index * stride
        return self.pointer.builder.offset(self.pointer, offset, self.element)


class TemplateCall:
    """Its arguments are the views' pointers, their symbolic sizes, and then those of the inlined kernels."""

    def __init__(self, step: TemplateLaunch, first_argument: int) -> None:
        self._step, self._first = step, first_argument
        self._views = (*step.inputs, *step.outputs[step.epilogue is not None :])
        numbers = (number for view in (*step.inputs, *step.outputs) for number in (*view.sizes, *view.strides))
        symbolic = dict.fromkeys(number for number in numbers if not isinstance(number, int))
        self._positions = {number: position for position, number in enumerate(symbolic, len(self._views))}
        self._launches = (*step.functions, *filter(None, [step.epilogue]))

    @property
    def inlined(self) -> Kernel:
        """Attention's score function, or a weight's decoder."""
        return self._launches[0].kernel

    def arguments(self) -> list[Argument]:
        pointers = [Pointer(view.buffer, view.offset) for view in self._views]
        return [*pointers, *self._positions, *(each for launch in self._launches for each in launch.arguments)]

    def key(self) -> str:
        def spell(numbers: Iterable[Index]) -> list[int | str]:
            return [number if isinstance(number, int) else f"#{self._positions[number]}" for number in numbers]

        views = (*self._step.inputs, *self._step.outputs)
        layouts = [(view.buffer.dtype, spell(view.sizes), spell(view.strides)) for view in views]
        return "\n".join([repr(self._step.template), str(layouts), *(launch.kernel.text for launch in self._launches)])

    def _numbers(self, f: KernelFunction, numbers: Iterable[Index]) -> tuple[Int, ...]:
        return tuple(n if isinstance(n, int) else f.argument(self._first + self._positions[n], I64) for n in numbers)

    def _tensor(self, f: KernelFunction, position: int, view: View) -> Tensor:
        sizes, strides = self._numbers(f, view.sizes), self._numbers(f, view.strides)
        return Tensor(stored_type(view.buffer.dtype), f.argument(self._first + position), sizes, strides)

    def inputs(self, f: KernelFunction) -> list[Tensor]:
        return [self._tensor(f, *numbered) for numbered in enumerate(self._step.inputs)]

    def outputs(self, f: KernelFunction) -> list[Tensor]:
        """The outputs that the template writes itself, and not through its epilogue."""
        first = len(self._step.inputs)
        return [self._tensor(f, *numbered) for numbered in enumerate(self._views[first:], first)]

    def space(self, f: KernelFunction) -> tuple[Int, Int, Int]:
        """The batches, rows and columns that the epilogue runs over."""
        batches, rows, columns = self._numbers(f, self._step.outputs[0].sizes)
        return batches, rows, columns

    def scope(self, f: KernelFunction, number: int = 0) -> Scope:
        """The outermost scope of an inlined kernel. The epilogue is the last."""
        earlier = sum(len(launch.arguments) for launch in self._launches[:number])
        return Scope(f, self._launches[number].kernel, self._first + len(self._views) + len(self._positions) + earlier)

    def epilogue(self, f: KernelFunction, element: Type) -> LlvmValue:
        """The address of a helper with `EPILOGUE_PARAMETERS`."""
        helper = f.helper(EPILOGUE_PARAMETERS)
        start, row_stride, *bounds = helper.parameters
        self.write_epilogue(helper, Matrix(element, start, row_stride), *bounds)
        return helper.address

    def write_epilogue(
        self, f: KernelFunction, block: Matrix, batch: Int, first_row: Int, row_stop: Int, first: Int, stop: Int
    ) -> None:
        """The block is scratch memory, so a whole vector may be read at the end of a row."""
        outer, vector = self.scope(f, -1), block.element.of(f.target.lanes(block.element.bytes))
        batch_variable, row_variable, column_variable = outer.kernel.parallel
        outer = outer.at({batch_variable: batch}).hoist()
        with f.loop(first_row, row_stop) as row:
            inner, elements = outer.at({row_variable: row.index}).hoist(), block.address(row.index - first_row, -first)
            for column, mask in f.vector_steps(first, stop, vector.lanes):
                scope = inner.along(column_variable, column, vector.lanes, mask)
                scope.supply(f.load(elements, vector, column)).finish(scope.kernel.stores)
