"""Lets a graph free each layer's old KV cache as it goes. `torch_internals/lending.py` explains how."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import fx

from framejit.compiler.memory_plan import lifetimes
from framejit.compiler.program import viewed
from framejit.compiler.schedule import Buffer, Call, Enter, Schedule, View
from framejit.torch_internals.lending import FEWEST_TENSORS, hand_over

_MOST_CALLS = 16  # each ends a run of kernels


def add_hand_overs(graph: fx.Graph, schedule: Schedule) -> None:
    """Call `hand_over` once an input has been copied to the start of an output, and neither is used any more."""
    pairs = list(_grown_inputs(graph, schedule))
    if len(pairs) < FEWEST_TENSORS or any(isinstance(step, Enter) for step in schedule.steps):
        return
    last = lifetimes(schedule)[1]

    def last_use(pair: tuple[View, View]) -> int:
        return max(last.get(view.buffer, len(schedule.steps)) for view in pair)

    pairs.sort(key=last_use)
    count = -(-len(pairs) // _MOST_CALLS)
    for start in reversed(range(0, len(pairs) - count, count)):  # the last ones are about to be freed anyway
        batch = pairs[start : start + count]
        schedule.steps.insert(last_use(batch[-1]) + 1, Call(hand_over, tuple(zip(*batch, strict=True)), {}, None))


def _grown_inputs(graph: fx.Graph, schedule: Schedule) -> Iterator[tuple[View, View]]:
    inputs = dict(zip(graph.find_nodes(op="placeholder"), schedule.inputs, strict=True))
    # Their strides must not change.
    fixed = {*viewed(schedule.outputs), *(binding.buffer for binding in schedule.bindings if binding.part == "stride")}
    for node, new in zip(graph.output_node().args[0], schedule.outputs, strict=True):  # type: ignore[arg-type]
        if isinstance(node, fx.Node) and node.target is torch.ops.aten.cat.default and isinstance(new, View):
            old = inputs.get(node.args[0][0])  # type: ignore[index]
            if isinstance(old, Buffer) and old not in fixed and _can_lie_in(old, new):
                yield old.whole, new


def _can_lie_in(old: Buffer, new: View) -> bool:
    is_alike = (old.dtype, len(old.sizes)) == (new.buffer.dtype, len(new.sizes))
    return is_alike and old.device.type == "cpu" and old.sizes != (0,)
