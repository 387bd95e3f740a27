"""A stable sort of each row's keys: by counting smaller keys in a short row, and by digits in a long one."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from framejit.compiler.cpu.builder import I32, I64, Int, LlvmValue
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.sorting import ties
from framejit.compiler.cpu.sorting.keys import Keys, rows_of_keys
from framejit.compiler.cpu.templates.call import TemplateCall
from framejit.compiler.cpu.templates.routine import routine

_LONGEST_COUNTED = 128
_LONGEST_BY_BYTES = 4096  # longer rows repay the larger tables of wider digits


@dataclass(frozen=True)
class Argsort:
    """Its function gives the key at `(row, position)`. The result holds each row's positions, smallest key first."""

    stable: bool
    name: str = "sort"

    def write(self, f: KernelFunction, call: TemplateCall) -> None:
        with rows_of_keys(f, call, max(2 * I64.bytes, ties.SPARE_PER_KEY)) as (keys, order, spare):
            count = f.value(keys.length)
            by_bytes, by_wide_digits = (partial(_by_digits, f, keys, order, spare, bits=bits) for bits in (8, 11))
            by_digits = partial(f.branch, count <= _LONGEST_BY_BYTES, by_bytes, by_wide_digits)
            f.branch(count <= _LONGEST_COUNTED, partial(_by_counting, f, keys, order), by_digits)
            if not self.stable:
                with f.when(count > ties.LONGEST_UNPARTITIONED):
                    ties.reorder_ties(f, keys, order, spare)


@routine
def _by_counting(f: KernelFunction, keys: Keys, order: LlvmValue) -> None:
    """A key's place is the number of keys that are smaller, or equal and earlier."""
    vector = keys.element.of(f.target.lanes(keys.element.bytes))
    with f.loop(0, keys.length, vector.lanes) as start:
        own = f.load(keys.pointer, vector, start.index)
        positions = f.vector(range(vector.lanes), vector) + f.resize(start.index, vector)
        with f.loop(0, keys.length, carried=[f.constant(0, vector)]) as other:
            key = f.load(keys.pointer, keys.element, other.index)
            precedes = (own > key) | own.eq(key) & (positions > f.resize(other.index, vector))
            other.values = [other.values[0] - f.resize(precedes, vector)]
        inside = f.first_lanes(keys.length - start.index, vector.lanes)
        f.store(f.resize(positions, I32), order, other.values[0], inside)


@routine
def _by_digits(f: KernelFunction, keys: Keys, order: LlvmValue, spare: LlvmValue, *, bits: int) -> None:
    """An item is 32 bits of a key above its position. Wider keys are sorted a word at a time, the low one first."""
    shifts, words = range(32, 64, bits), keys.element.bytes // 4
    tables = [f.stack(I32.bytes << bits) for _ in shifts]
    items, others = spare, f.offset(spare, keys.length, I64)

    def digit(item: LlvmValue, shift: int) -> LlvmValue:
        return f.binary("lshr", item, shift) & (1 << bits) - 1

    for word in range(words):
        with f.loop(0, 1 << bits, f.target.lanes()) as at:
            for table in tables:
                f.store(f.constant(0, I32.of(f.target.lanes())), table, at.index)
        with f.loop(0, keys.length) as at:
            position = f.load(items, I64, at.index) & 0xFFFFFFFF if word else at.index
            key = f.resize(f.load(keys.pointer, keys.element, position), I64) >> 32 * word << 32
            item = (key ^ 1 << 63 if word == words - 1 else key) | position
            f.store(item, items, at.index)
            for table, shift in zip(tables, shifts, strict=True):
                f.store(f.load(table, I32, digit(item, shift)) + 1, table, digit(item, shift))
        for table, shift in zip(tables, shifts, strict=True):
            first_count = f.resize(f.load(table, I32, digit(f.load(items, I64), shift)), I64)
            with f.when(first_count.ne(keys.length), [items, others]) as moved:
                _distribute(f, items, others, keys.length, table, shift, 1 << bits)
                moved.values = [others, items]
            items, others = moved.values
    for start, mask in f.vector_steps(0, keys.length, f.target.lanes()):
        f.store(f.resize(f.load(items, I64.of(f.target.lanes()), start, mask), I32), order, start, mask)


@routine
def _distribute(
    f: KernelFunction, items: LlvmValue, target: LlvmValue, count: Int, table: LlvmValue, shift: Int, digits: Int
) -> None:
    """Move the items into the order of one digit, given how many have each."""
    with f.loop(0, digits, carried=[f.constant(0, I32)]) as at:
        following = at.values[0] + f.load(table, I32, at.index)
        f.store(at.values[0], table, at.index)
        at.values = [following]
    with f.loop(0, count) as at:
        item = f.load(items, I64, at.index)
        digit = f.binary("lshr", item, shift) & digits - 1
        place = f.load(table, I32, digit)
        f.store(place + 1, table, digit)
        f.store(item, target, f.resize(place, I64, signed=False))
