"""Hands out a kernel's work to its threads as they become free.

Each thread starts on a range of its own, and then helps its neighbours, which matters wherever cores differ in speed
or are shared. What a unit of work computes never depends on who claims it, so results are the same from run to run.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from framejit.compiler.cpu.builder import I1, I64, Int, LlvmValue
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.templates.routine import routine

NO_BLOCK = -1
_COUNTER_BYTES = 128  # apart, so that threads do not share cache lines
_RANGES_VISITED = 3


class Work(NamedTuple):
    """Blocks of `units` units each. The units of a block share some preparation, so a claim stays within one block."""

    blocks: Int
    units: Int
    fewest: Int = 1  # claims are multiples of this where they can be
    most: Int = 1


class Claim(NamedTuple):
    block: LlvmValue
    start: LlvmValue
    stop: LlvmValue
    is_new_block: LlvmValue  # false if this thread's last claim was in the same block


def counter_bytes(f: KernelFunction) -> LlvmValue:
    """The shared scratch memory that `claims` needs."""
    return f.threads * _COUNTER_BYTES


@contextlib.contextmanager
def claims(f: KernelFunction, counters: LlvmValue, work: Work, last_block: LlvmValue | None = None) -> Iterator[Claim]:
    """A loop over this thread's claims, which returns from the function at the end. All threads must get here.

    `last_block` is memory that keeps the block of this thread's last claim from one such loop to the next.
    """
    last_block = f.variable(NO_BLOCK) if last_block is None else last_block
    total = work.blocks * work.units
    f.store(f.share(total)[0], f.offset(counters, f.thread * _COUNTER_BYTES))
    f.barrier()
    claimed = f.stack(16)
    with f.loop(0, total):
        _claim(f, counters, work, claimed)
        first, count = f.load(claimed, I64, 0), f.load(claimed, I64, 1)
        f.return_if(count.eq(0))
        block, start = first // work.units, first % work.units
        yield Claim(block, start, start + count, block.ne(f.load(last_block, I64)))
        f.store(block, last_block)


@routine
def _claim(f: KernelFunction, counters: LlvmValue, work: Work, claimed: LlvmValue) -> None:
    """Write the first unit and the number of units to `claimed`.

    A thread that loses a race for a range may leave it: the winner comes back for the rest.
    """
    with f.loop(0, f.minimum(f.threads, _RANGES_VISITED)) as distance:
        owner = (f.thread + distance.index) % f.threads
        counter = f.offset(counters, owner * _COUNTER_BYTES)
        first = f.emit(I64, f"load atomic i64, {counter} monotonic, align 8")
        left = (owner + 1) * work.blocks * work.units // f.threads - first
        with f.when(left > 0):
            # Claims shrink towards the end of a range, so that the threads finish together.
            wanted = f.select(f.threads > 1, f.maximum(left // 2 // work.fewest, 1) * work.fewest, left)
            count = f.minimum(f.minimum(wanted, work.most), f.minimum(left, work.units - first % work.units))
            exchange = f.emit(I64, f"cmpxchg {counter}, {first}, {first + count} monotonic monotonic")
            f.store(first, claimed, 0)
            f.store(count, claimed, 1)
            f.return_if(f.emit(I1, f"extractvalue {{i64, i1}} {exchange.name}, 1"))
    f.store(f.constant(0), claimed, 1)
