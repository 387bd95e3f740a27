"""Divides a kernel's scratch memory among its uses and its threads."""

from __future__ import annotations

from typing import NamedTuple

from framejit.compiler.cpu.builder import Int, LlvmValue
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.nest import CACHE_LINE, round_up

# Between parts, or a core that prefetches past the end of its own would take lines from the core that is writing them.
_GAP = 4096 + 4 * CACHE_LINE


class ScratchParts(NamedTuple):
    """Equal parts of scratch memory, usually one for each thread, which all threads can read."""

    scratch: Scratch
    start: LlvmValue
    part_bytes: LlvmValue

    def of(self, part: LlvmValue) -> LlvmValue:
        return part.builder.offset(self.scratch.memory, self.start + part * self.part_bytes)


class Scratch:
    def __init__(self, k: KernelFunction) -> None:
        self._k = k
        self._bytes = k.constant(0)

    def add(self, part_bytes: Int, parts: LlvmValue | None = None) -> ScratchParts:
        added = ScratchParts(self, self._bytes, round_up(self._k.value(part_bytes), CACHE_LINE) + _GAP)
        self._bytes += added.part_bytes * (self._k.threads if parts is None else parts)
        return added

    def reserve(self, work: LlvmValue) -> None:
        """Call this once all parts are added, before any is used."""
        _, self.memory = self._k.reserve(work, shared_bytes=self._bytes)
