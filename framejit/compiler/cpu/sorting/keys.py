"""The keys of one row, which a template's inlined function computes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from framejit.compiler.cpu.builder import I1, I32, I64, Int, LlvmValue, Type
from framejit.compiler.cpu.elements import held_type
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.templates.call import TemplateCall

_WORK_PER_KEY = 8  # in elements of a pointwise operator


class Keys(NamedTuple):
    element: Type
    pointer: LlvmValue  # two whole vectors may be read at the end
    length: Int


class Entries(NamedTuple):
    """Keys, each with the position that it came from."""

    element: Type
    keys: LlvmValue
    positions: LlvmValue

    def get(self, f: KernelFunction, at: Int) -> tuple[LlvmValue, LlvmValue]:
        return f.load(self.keys, self.element, at), f.load(self.positions, I32, at)

    def put(self, f: KernelFunction, at: Int, key: LlvmValue, position: LlvmValue) -> None:
        f.store(key, self.keys, at)
        f.store(position, self.positions, at)

    def swap(self, f: KernelFunction, one: Int, other: Int) -> None:
        first, second = self.get(f, one), self.get(f, other)
        self.put(f, one, *second)
        self.put(f, other, *first)

    def from_place(self, f: KernelFunction, at: Int) -> Entries:
        return self._replace(keys=f.offset(self.keys, at, self.element), positions=f.offset(self.positions, at, I32))


def floor_log2(f: KernelFunction, number: Int) -> LlvmValue:
    return 63 - f.call("llvm.ctlz.i64", I64, f.value(number), f.constant(0, I1))


@contextlib.contextmanager
def rows_of_keys(
    f: KernelFunction, call: TemplateCall, spare_per_key: int
) -> Iterator[tuple[Keys, LlvmValue, LlvmValue]]:
    """Loop over this thread's rows: the keys, where their order goes, and that many more bytes for each key."""
    key, (row_variable, position), (order,) = call.inlined.result, call.inlined.parallel, call.outputs(f)
    assert key is not None
    root, element = call.scope(f), held_type(key.dtype)
    rows, count, lanes = f.value(order.sizes[0]), root.index(position.size), f.target.lanes(element.bytes)
    room = (count // 16 + 3) * 16
    work = f.select(rows > 1, rows * count * _WORK_PER_KEY, 1)
    scratch, _ = f.reserve(work, room * (element.bytes + spare_per_key))
    with f.loop(*f.share(rows)) as row:
        scope = root.at({row_variable: row.index}).hoist()
        for start, mask in f.vector_steps(0, count, lanes):
            f.store(scope.along(position, start, lanes, mask).vector(key), scratch, start)
        yield Keys(element, scratch, count), order.address(row.index), f.offset(scratch, room, element)
