"""The few smallest keys of a long row. A heap holds the best so far, and whole vectors of worse keys are skipped.

Which of several equal keys are kept, and in what order, follows from how the heap is repaired. It is repaired as in
`std::partial_sort` of GCC's library, which eager calls.
"""

from __future__ import annotations

from dataclasses import dataclass

from framejit.compiler.cpu.builder import I32, Int, LlvmValue
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.sorting.keys import Entries, floor_log2, rows_of_keys
from framejit.compiler.cpu.templates.call import TemplateCall
from framejit.compiler.cpu.templates.routine import routine


@dataclass(frozen=True)
class SmallestKeys:
    """Its function gives the key at `(row, position)`. The result holds the places of each row's smallest."""

    name: str = "topk"

    def write(self, f: KernelFunction, call: TemplateCall) -> None:
        with rows_of_keys(f, call, 0) as (keys, order, _):
            size = call.outputs(f)[0].sizes[1]
            with f.loop(0, size) as at:
                f.store(f.resize(at.index, I32), order, at.index)
            keep_smallest(f, Entries(keys.element, keys.pointer, order), size, keys.length)


@routine
def keep_smallest(f: KernelFunction, heap: Entries, size: Int, count: Int) -> None:
    """The first `size` entries become a heap, greatest key first, and in the end the smallest of `count`, in order."""
    vector = heap.element.of(2 * f.target.lanes(heap.element.bytes))
    with f.loop(0, size // 2) as back:
        parent = size // 2 - 1 - back.index
        _fill_hole(f, heap, size, parent, *heap.get(f, parent))
    with f.loop(size, count, vector.lanes) as start:
        lanes = f.minimum(count - start.index, vector.lanes)
        better = f.load(heap.keys, vector, start.index) < f.load(heap.keys, heap.element)
        with f.when(f.any(better)), f.loop(start.index, start.index + lanes) as at:
            key = f.load(heap.keys, heap.element, at.index)
            with f.when(key < f.load(heap.keys, heap.element), rare=True):
                _fill_hole(f, heap, size, 0, key, f.resize(at.index, I32))
    with f.loop(1, size) as taken:
        last = size - taken.index
        displaced = heap.get(f, last)
        heap.put(f, last, *heap.get(f, 0))
        _fill_hole(f, heap, last, 0, *displaced)


@routine
def _fill_hole(f: KernelFunction, heap: Entries, size: Int, top: Int, key: LlvmValue, position: LlvmValue) -> None:
    """The hole sinks to a leaf along the greater children, and then the new entry rises from there."""
    levels = floor_log2(f, size)
    with f.loop(0, levels, carried=[f.value(top)]) as sinking:
        (hole,) = sinking.values
        left = 2 * hole + 1
        with f.when(left < size, [hole]) as moved:
            right = f.minimum(left + 1, size - 1)
            child = f.select(heap.get(f, right)[0] < heap.get(f, left)[0], left, right)
            heap.put(f, hole, *heap.get(f, child))
            moved.values = [child]
        sinking.values = moved.values
    with f.loop(0, levels + 1, carried=sinking.values) as rising:
        (hole,) = rising.values
        parent = f.maximum(hole - 1, 0) // 2
        above = heap.get(f, parent)
        rises = (hole > top) & (above[0] < key)
        heap.put(f, hole, f.select(rises, above[0], key), f.select(rises, above[1], position))
        f.return_if(~rises)
        rising.values = [parent]
