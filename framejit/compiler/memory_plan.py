"""Decides where each temporary lives, and for how long."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping

from framejit.compiler.index import Index, Size, at_most, atoms, hint
from framejit.compiler.layout import extent
from framejit.compiler.program import viewed
from framejit.compiler.schedule import ALIGNMENT, Buffer, Call, Enter, Kind, Launch, Leave, Schedule, Step, View
from framejit.compiler.target import DeviceTarget
from framejit.support.nested import leaves

_MOST_PACKED_AT_ONCE = 256  # packing takes time for each pair of buffers that are live together


def plan_memory(schedule: Schedule, targets: Mapping[str, DeviceTarget]) -> None:
    """Fill in the buffers' kinds and offsets, and the schedule's `arena_bytes` and `releases`."""
    first, last = lifetimes(schedule)
    returned = set(viewed(schedule.outputs))
    seen_by_calls = {buffer for step in schedule.steps if isinstance(step, Call) for buffer in _buffers(step)}
    given = {*schedule.inputs, *(binding.symbol for binding in schedule.bindings)}
    in_arena = []
    for buffer in first:
        if buffer.kind is Kind.ARENA:
            known_early = all(atom in given for atom in atoms(_bytes(buffer)) if isinstance(atom, Size))
            target = targets.get(buffer.device.type)
            if buffer in returned or buffer in seen_by_calls or not (known_early and target and target.arena):
                buffer.kind = Kind.OWNED
            else:
                in_arena.append(buffer)
        if buffer.kind in (Kind.OWNED, Kind.RESULT) and buffer not in returned:
            schedule.releases.setdefault(last[buffer], []).append(buffer)
    schedule.arena_bytes = _place(in_arena, first, last)
    _shape_outputs(schedule)


def _buffers(step: Step) -> Iterator[Buffer]:
    if isinstance(step, Call):
        yield from viewed((step.args, step.kwargs))
        yield from (leaf for leaf in leaves(step.result) if isinstance(leaf, Buffer))
    elif isinstance(step, (Enter, Leave)):  # so what a region uses from outside lives all through it
        yield from (step.region if isinstance(step, Leave) else step).buffers
    elif isinstance(step, Launch):
        yield from (pointer.buffer for pointer in step.pointers)
    else:
        yield from viewed((step.inputs, step.outputs[1:] if step.epilogue else step.outputs))
        for launch in (*step.functions, *([step.epilogue] if step.epilogue else [])):
            yield from _buffers(launch)


def lifetimes(schedule: Schedule) -> tuple[dict[Buffer, int], dict[Buffer, int]]:
    """The first and last step that touches each buffer."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for number, step in enumerate(schedule.steps):
        for buffer in _buffers(step):
            first.setdefault(buffer, number)
            last[buffer] = number
    for step in schedule.steps:
        if isinstance(step, Launch) and step.undo:
            last.update(dict.fromkeys(_buffers(step.undo), len(schedule.steps) - 1))
    for buffer in viewed(schedule.outputs):  # no step writes an empty output
        first.setdefault(buffer, 0)
    return first, last


def _bytes(buffer: Buffer) -> Index:
    size = extent(buffer.sizes, buffer.strides) * buffer.dtype.itemsize
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def _place(buffers: list[Buffer], first: Mapping[Buffer, int], last: Mapping[Buffer, int]) -> Index:
    """Give offsets to buffers, which come in the order of their first use. Returns the arena's size."""
    sizes = {buffer: size for buffer in buffers if isinstance(size := _bytes(buffer), int)}
    changes = sorted(
        (step, sign * size) for b, size in sizes.items() for step, sign in ((first[b], 1), (last[b] + 1, -1))
    )
    peak = max(itertools.accumulate(change for _, change in changes), default=0)
    large = {buffer: size for buffer, size in sizes.items() if size * _MOST_PACKED_AT_ONCE > peak}
    slots = _Slots()
    expiring: defaultdict[int, list[Buffer]] = defaultdict(list)
    now = 0
    for buffer in (buffer for buffer in buffers if buffer not in large):
        for number in range(now, first[buffer]):
            for dead in expiring.pop(number, ()):
                slots.free(dead)
        now = first[buffer]
        slots.allocate(buffer)
        expiring[last[buffer]].append(buffer)
    return slots.finish(_pack(large, first, last))


def _pack(sizes: Mapping[Buffer, int], first: Mapping[Buffer, int], last: Mapping[Buffer, int]) -> int:
    """Largest first, each at the lowest offset that is free for all its life. Returns where they end."""
    contemporaries: dict[Buffer, list[Buffer]] = {}
    live: list[Buffer] = []
    for buffer in sizes:
        live = [other for other in live if last[other] >= first[buffer]]
        for other in live:
            contemporaries[other].append(buffer)
        contemporaries[buffer], live = live, [*live, buffer]
    spans: dict[Buffer, tuple[int, int]] = {}
    for buffer in sorted(sizes, key=sizes.__getitem__, reverse=True):
        offset = 0
        for start, end in sorted(spans[other] for other in contemporaries[buffer] if other in spans):
            if start < offset + sizes[buffer]:
                offset = max(offset, end)
        buffer.arena_offset, spans[buffer] = offset, (offset, offset + sizes[buffer])
    return max((end for _, end in spans.values()), default=0)


class _Slots:
    """For small buffers and symbolic sizes: one takes over a dead one's slot if that is certain to be large enough."""

    def __init__(self) -> None:
        self._sizes: list[Index] = []
        self._slot_of: dict[Buffer, int] = {}
        self._free: defaultdict[Index, list[int]] = defaultdict(list)  # by size

    def allocate(self, buffer: Buffer) -> None:
        size = _bytes(buffer)
        fitting = [other for other, slots in self._free.items() if slots and at_most(size, other)]
        if fitting:
            self._slot_of[buffer] = self._free[min(fitting, key=hint)].pop()
        else:
            self._slot_of[buffer] = len(self._sizes)
            self._sizes.append(size)

    def free(self, buffer: Buffer) -> None:
        slot = self._slot_of[buffer]
        self._free[self._sizes[slot]].append(slot)

    def finish(self, start: Index) -> Index:
        """Lay the slots out from `start`, and return where they end."""
        offsets = [start]
        for size in self._sizes:
            offsets.append(offsets[-1] + size)
        for buffer, slot in self._slot_of.items():
            buffer.arena_offset = offsets[slot]
        return offsets[-1]


def _shape_outputs(schedule: Schedule) -> None:
    """Allocate each output in its final shape, so that it need not be a view of another tensor."""
    for view in leaves(schedule.outputs):
        if isinstance(view, View) and view.buffer.kind is Kind.OWNED and view.offset == 0:
            buffer = view.buffer
            if extent(view.sizes, view.strides) == extent(buffer.sizes, buffer.strides):
                buffer.sizes, buffer.strides = view.sizes, view.strides
