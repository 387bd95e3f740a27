"""Functional collectives: each starts as early as it can, and is waited for as late as it can be."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from framejit.aten.record import layouts
from framejit.aten.record.tape import Tape
from framejit.aten.record.values import TapeValue
from framejit.operators import traits
from framejit.support.nested import leaves, map_leaves
from framejit.torch_internals.tensors import has_symbolic_sizes

_SMALL_BYTES = 1 << 20


class Start:
    """Starts a collective, on copies: the graph may reuse its arguments' memory before it ends."""

    def __init__(self, op: OpOverload) -> None:
        self.op = op
        self.__name__ = traits(op).name

    def __call__(self, *args: Any) -> Any:
        if "all_reduce" not in self.__name__:  # which copies by itself
            args = map_leaves(lambda item: item.clone() if isinstance(item, torch.Tensor) else item, args)
        return self.op(*args)


def wait(pending: torch.Tensor) -> torch.Tensor:
    return torch.ops._c10d_functional.wait_tensor(pending)  # type: ignore[no-any-return]


def start_bucket(tensors: Sequence[torch.Tensor], *options: Any) -> torch.Tensor:
    """One all-reduce of several tensors, end to end."""
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    return torch.ops._c10d_functional.all_reduce_(flat, *options)  # type: ignore[no-any-return]


def is_under_way(value: TapeValue) -> bool:
    return isinstance((value.args[0] if value.is_item else value).target, Start)


def overlap_collectives(tape: Tape, body: list[TapeValue]) -> list[TapeValue]:
    """The values in an order that computes the most while collectives are under way."""
    if not any(isinstance(value.target, Start) for value in body):
        return body
    return _bucketed(tape, _reordered(body))


def _reordered(body: list[TapeValue]) -> list[TapeValue]:
    """Run what a collective needs first, and what needs a collective's result only once nothing else is left.

    Collectives keep their order, which all ranks share, and other effects keep theirs. None starts before an earlier
    operator that can fail, since the graph's code would then run again, on this rank alone.
    """
    members, needs = set(body), {value: list(value.operands) for value in body}
    starts = [value for value in body if isinstance(value.target, Start)]
    effects = [value for value in body if value.fallible and value.target is not wait and value not in starts]
    for chain in (starts, effects):
        for earlier, later in itertools.pairwise(chain):
            needs[later].append(earlier)
    for start in starts:
        if earlier_count := bisect.bisect(effects, start.position, key=lambda value: value.position):
            needs[start].append(effects[earlier_count - 1])
    waits: dict[TapeValue, int] = {}  # how many waits in a row it comes after
    for value in body:
        waits[value] = max((waits.get(need, 0) for need in needs[value]), default=0) + (value.target is wait)
    # A symbol's value is needed by whatever has it in its sizes, so numbers stay as early as they were.
    urgency = dict.fromkeys(body, len(body))
    for value in reversed(body):
        if isinstance(value.target, Start) or not any(isinstance(item, torch.Tensor) for item in leaves(value.example)):
            urgency[value] = min(urgency[value], value.position - body[-1].position)
        for need in members.intersection(needs[value]):
            urgency[need] = min(urgency[need], urgency[value])
    return sorted(body, key=lambda value: (waits[value], urgency[value], value.position))


def _bucketed(tape: Tape, body: list[TapeValue]) -> list[TapeValue]:
    """Merge small all-reduces that start with no matrix product, and no other collective, between them."""
    waits = defaultdict(list)
    for value in body:
        for operand in value.operands:
            waits[operand].append(value)
    buckets: list[list[TapeValue]] = []
    open_key = None
    for value in body:
        if isinstance(value.target, Start):
            key = _bucket_key(value) if [user.target for user in waits[value]] == [wait] else None
            if key is None or key != open_key:
                buckets.append([])
            buckets[-1].append(value)
            open_key = key
        elif value.target is wait or value.is_heavy:
            open_key = None
    replacements: dict[TapeValue, list[TapeValue]] = {}
    for bucket in buckets:
        if len(bucket) > 1:
            replacements.update(_merge(tape, bucket, [waits[start][0] for start in bucket], body))
    return [new for value in body for new in replacements.get(value, [value])]


def _bucket_key(start: TapeValue) -> Hashable:
    example = start.example
    if start.target.__name__ != "all_reduce" or has_symbolic_sizes(example) or not example.is_contiguous():  # type: ignore[union-attr]
        return None
    is_small = layouts.estimate_bytes(example.shape, example.dtype) <= _SMALL_BYTES
    return (example.dtype, example.device, *start.args[1:]) if is_small else None


def _merge(
    tape: Tape, starts: list[TapeValue], waits: list[TapeValue], body: list[TapeValue]
) -> dict[TapeValue, list[TapeValue]]:
    """What takes the place of each start and wait. A wait becomes a copy of its part of the bucket."""
    aten, first = torch.ops.aten, starts[0].example
    total = sum(start.example.numel() for start in starts)
    flat = tape.shapes.empty_strided([total], [1], first.dtype, first.device)
    started = tape.add(start_bucket, ([start.args[0] for start in starts], *starts[0].args[1:]), {}, flat, True)
    finished = tape.add(wait, (started,), {}, tape.shapes.fresh_like(flat), True)
    replacements: dict[TapeValue, list[TapeValue]] = {start: [] for start in starts} | {starts[-1]: [started]}
    offset = 0
    for value in waits:
        part = tape.call(aten.slice.Tensor, finished, 0, offset, offset := offset + value.example.numel())
        shaped = tape.call(aten.view.default, part, list(value.example.shape))
        value.target, value.args, value.operands = aten.clone.default, (shaped,), [shaped]
        value.effect = value.fallible = False
        replacements[value] = [part, shaped, value]
    replacements[min(waits, key=body.index)].insert(0, finished)
    return replacements
