"""Puts equal keys in the order that eager's unstable sort leaves them in.

Eager calls `std::sort` of GCC's library. That partitions a row down to runs of 16, and ends with a stable sort. So the
same partitions are made here, but only of the ranges that hold equal keys, and without branches on the data.
"""

from __future__ import annotations

from typing import NamedTuple

from framejit.compiler.cpu.builder import I32, I64, Int, LlvmValue
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.sorting.keys import Entries, Keys, floor_log2
from framejit.compiler.cpu.sorting.selection import keep_smallest
from framejit.compiler.cpu.templates.routine import routine

LONGEST_UNPARTITIONED = 16
SPARE_PER_KEY = 5 * I32.bytes
_MOST_PENDING = 66  # ranges: one for each level of partitions, which number at most twice the bits of a position


class _Work(NamedTuple):
    """A key is replaced by its rank: the first place that it has in the sorted row."""

    entries: Entries
    ties: LlvmValue  # for each place in the sorted row, how many keys up to it equal their predecessor
    large: LlvmValue  # the places of keys that are not below the pivot
    small: LlvmValue  # and of those not above it


def _at(f: KernelFunction, array: LlvmValue, place: Int) -> LlvmValue:
    return f.resize(f.load(array, I32, place), I64, signed=False)


def _put(f: KernelFunction, array: LlvmValue, place: Int, value: LlvmValue) -> None:
    f.store(f.resize(value, I32), array, place)


@routine
def reorder_ties(f: KernelFunction, keys: Keys, order: LlvmValue, spare: LlvmValue) -> None:
    """`order` comes as that of a stable sort."""
    ranks, positions, ties, large, small = (f.offset(spare, n * (keys.length + 1), I32) for n in range(5))
    start = [f.constant(0), f.constant(-1), ~f.load(keys.pointer, keys.element, _at(f, order, 0))]
    with f.loop(0, keys.length, carried=start) as place:
        position, (count, rank, previous) = _at(f, order, place.index), place.values
        key = f.load(keys.pointer, keys.element, position)
        is_tie = key.eq(previous)
        count, rank = count + f.resize(is_tie, I64, signed=False), f.select(is_tie, rank, place.index)
        _put(f, ties, place.index, count)
        _put(f, ranks, position, rank)
        _put(f, positions, place.index, place.index)
        place.values = [count, rank, key]
    f.return_if(place.values[0].eq(0))
    _partition_all(f, _Work(Entries(I32, ranks, positions), ties, large, small), keys.length)
    with f.loop(0, keys.length) as place:
        _put(f, ties, place.index, place.index)  # now the next free place for each rank
    with f.loop(0, keys.length) as place:
        rank = _at(f, ranks, place.index)
        free = _at(f, ties, rank)
        _put(f, ties, rank, free + 1)
        _put(f, order, free, _at(f, positions, place.index))


@routine
def _partition_all(f: KernelFunction, work: _Work, count: Int) -> None:
    pending, cut = f.stack(3 * _MOST_PENDING * I64.bytes), f.stack(I64.bytes)

    def push(height: Int, *fields: Int) -> None:
        for field, value in enumerate(fields):
            f.store(f.value(value), pending, 3 * height + field)

    push(0, 0, count, 2 * floor_log2(f, count))
    with f.loop(0, 2 * count, carried=[f.constant(1)]) as step:
        height = step.values[0] - 1
        f.return_if(height < 0)
        first, stop, levels = (f.load(pending, I64, 3 * height + field) for field in range(3))
        is_open = (stop - first > LONGEST_UNPARTITIONED) & (_at(f, work.ties, stop - 1) > _at(f, work.ties, first))
        with f.when(is_open & levels.eq(0), rare=True):
            keep_smallest(f, work.entries.from_place(f, first), stop - first, stop - first)
        with f.when(is_open & (levels > 0), [height]) as split:
            _partition(f, work, first, stop, cut)
            push(height, first, f.load(cut, I64), levels - 1)
            push(height + 1, f.load(cut, I64), stop, levels - 1)
            split.values = [height + 2]
        step.values = split.values


@routine
def _partition(f: KernelFunction, work: _Work, first: Int, stop: Int, cut: LlvmValue) -> None:
    """Hoare's scheme, around a median of three. The nth large key from the left swaps with the nth last small one."""
    entries, places = work.entries, (first + 1, first + (stop - first) // 2, stop - 1)
    a, b, c = (entries.get(f, place)[0] for place in places)
    if_rising = f.select(b < c, places[1], f.select(a < c, places[2], places[0]))
    otherwise = f.select(a < c, places[0], f.select(b < c, places[2], places[1]))
    entries.swap(f, first, f.select(a < b, if_rising, otherwise))
    pivot = entries.get(f, first)[0]
    _put(f, work.small, 0, f.value(first))
    with f.loop(first + 1, stop, carried=[f.constant(0), f.constant(1)]) as place:
        key = entries.get(f, place.index)[0]
        for array, length in zip((work.large, work.small), place.values, strict=True):
            _put(f, array, length, place.index)
        belongs = (f.resize(flag, I64, signed=False) for flag in (key >= pivot, key <= pivot))
        place.values = [length + one for length, one in zip(place.values, belongs, strict=True)]
    large_count, small_count = place.values
    _put(f, work.large, large_count, f.value(stop))
    with f.loop(0, small_count, carried=[f.value(stop)]) as pair:
        left, right = _at(f, work.large, pair.index), _at(f, work.small, small_count - 1 - pair.index)
        f.store(f.minimum(left, pair.values[0]), cut)
        f.return_if(left >= right)
        entries.swap(f, left, right)
        pair.values = [right]
