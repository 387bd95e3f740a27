"""Chooses which of the forward's values to save for the backward, which computes the others again.

The choice is a minimum cut: of the bytes saved, plus a little for each operator that runs twice.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Sequence

import torch
from torch._ops import OpOverload

from framejit.aten.record import layouts
from framejit.aten.record.values import TapeValue, ancestry
from framejit.operators import Cost, traits

# Running a fused pointwise operator again costs about this share of saving its result.
_RECOMPUTE_SHARE = 16
# Without a limit, the backward of a long chain of cheap operators would run the whole chain for each stage.
_LONGEST_RECOMPUTED_CHAIN = 16
_ORIGIN = "origin"


def choose_saved(
    backward: Sequence[TapeValue],
    in_forward: Collection[TapeValue],
    free: Collection[TapeValue],
    copied: Collection[TapeValue],
    is_fused: Callable[[OpOverload], bool],
    given: Collection[TapeValue] = (),
) -> set[TapeValue]:
    """`copied` values stay in memory anyway, but may be overwritten before the backward runs.

    `free` ones are read as they are by then, as in eager, so nothing is computed from them again. The forward has no
    way to compute the `given` ones.
    """
    read = {operand for value in backward if value not in in_forward for operand in value.operands}
    needed = {value for value in (*read, *backward) if value in in_forward}
    computed = [value for value in backward if not (value in in_forward or value.is_view)]
    unfused = [value for value in computed if _reads_memory(value, is_fused)]
    in_memory = {operand.base for value in unfused for operand in value.operands}

    network = _Network()
    depth: dict[TapeValue, int] = {}  # of the values that may be computed again
    forward = ancestry(needed, given)
    for value in forward:
        length = max((depth.get(operand, 0) for operand in value.operands), default=0)
        if value in given:
            recompute_cost = math.inf
        elif value.is_view or _is_checkpointed(value, depth):
            depth[value], recompute_cost = length, 0.0
        elif any(operand.base in free for operand in value.operands):
            recompute_cost = math.inf
        elif _is_cheap(value, is_fused) and value not in in_memory and length < _LONGEST_RECOMPUTED_CHAIN:
            depth[value], recompute_cost = length + 1, saved_bytes(value) // _RECOMPUTE_SHARE
        else:
            recompute_cost = math.inf
        if value in free or value.constant is not None or (value in given and value not in copied):
            save_cost = 0.0
        elif value in depth and (value.is_view or value.origin.checkpoint is not None):
            save_cost = math.inf
        else:
            save_cost = saved_bytes(value) * (2 if value in copied else 1)
        network.connect(value, ("computed", value), save_cost)
        network.connect(("computed", value), _ORIGIN, recompute_cost)
        if value in depth:
            for operand in value.operands:
                network.connect(("computed", value), operand, math.inf)
    wanted = network.cut(sorted(needed, key=lambda value: value.position))
    return {value for value in forward if value in wanted and ("computed", value) not in wanted}


def _reads_memory(value: TapeValue, is_fused: Callable[[OpOverload], bool]) -> bool:
    return value.is_heavy or not (isinstance(value.target, OpOverload) and is_fused(value.target))


def _is_checkpointed(value: TapeValue, recomputable: Collection[TapeValue]) -> bool:
    if value.origin.checkpoint is None or value.effect or value.target is None:
        return False
    return value.args[0] in recomputable if value.is_item else isinstance(value.example, torch.Tensor | tuple | list)


def _is_cheap(value: TapeValue, is_fused: Callable[[OpOverload], bool]) -> bool:
    op = value.target
    if not isinstance(op, OpOverload) or value.fallible or value.origin.should_fallback:
        return False
    is_cheap = traits(op).facts.cost in (Cost.FILL, Cost.ELEMENTWISE)
    return is_cheap and isinstance(value.example, torch.Tensor) and is_fused(op)


def saved_bytes(value: TapeValue) -> float:
    example = value.example
    if isinstance(example, torch.Tensor):
        return 1 + layouts.estimate_bytes(example.shape, example.dtype)
    return math.inf if isinstance(example, tuple | list) else 0


class _Network:
    """A flow network whose sink is `_ORIGIN`."""

    def __init__(self) -> None:
        self._capacity: defaultdict[Hashable, dict[Hashable, float]] = defaultdict(dict)

    def connect(self, start: Hashable, end: Hashable, capacity: float) -> None:
        self._capacity[start][end] = capacity
        self._capacity[end].setdefault(start, 0)

    def cut(self, sources: Sequence[Hashable]) -> set[Hashable]:
        """The sources' side of the minimum cut that is nearest to them."""
        cut_off: set[Hashable] = set()  # no path leads from these to the sink, and none ever will
        for source in sources:
            while source not in cut_off:
                parents = self._search(source, cut_off)
                if _ORIGIN in parents:
                    self._augment(parents)
                else:
                    cut_off.update(parents)
        return cut_off

    def _search(self, source: Hashable, cut_off: set[Hashable]) -> dict[Hashable, Hashable]:
        parents: dict[Hashable, Hashable] = {source: None}
        queue = deque([source])
        while queue and _ORIGIN not in parents:
            vertex = queue.popleft()
            for other, capacity in self._capacity[vertex].items():
                if capacity > 0 and other not in parents and other not in cut_off:
                    parents[other] = vertex
                    queue.append(other)
        return parents

    def _augment(self, parents: dict[Hashable, Hashable]) -> None:
        path: list[tuple[Hashable, Hashable]] = []
        end: Hashable = _ORIGIN
        while (start := parents[end]) is not None:
            path.append((start, end))
            end = start
        flow = min(self._capacity[start][end] for start, end in path)
        assert flow < math.inf, "a value can be neither saved nor computed again"
        for start, end in path:
            self._capacity[start][end] -= flow
            self._capacity[end][start] += flow
