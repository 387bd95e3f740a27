"""Lowers a loop or a branch. Its state lives in buffers, which its graphs overwrite as a graph does its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from framejit.compiler.index import Index, Size, hint, symbol
from framejit.compiler.lowering.calls import Calls
from framejit.compiler.lowering.context import Context
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.results import Results
from framejit.compiler.program import Program, RegionNode
from framejit.compiler.schedule import Buffer, Enter, Kind
from framejit.support.regions import Region

_UNSET = torch.ops.aten.empty_strided.default

# Lowers a region's graph into a program, from the counter of a loop and what the graph's other inputs stand for.
LowerWay = Callable[[fx.Graph, Program, "Index | None", Sequence[Any]], None]


def lower_region(
    cx: Context, calls: Calls, results: Results, node: fx.Node, args: Sequence[Any], lower_way: LowerWay
) -> list[Operand]:
    region = node.target
    assert isinstance(region, Region)
    control, first, captured = args[0], args[1 : 1 + region.state_count], args[1 + region.state_count :]
    state = [
        results.state(x, calls.symbols.layout(example), is_set=source.target is not _UNSET)  # type: ignore[union-attr]
        for x, example, source in zip(first, node.meta["val"], node.args[1:], strict=False)
    ]
    if isinstance(control, Operand):
        control = results.state(control, control.layout, is_set=True)
    views = [calls.in_memory(x) for x in captured]
    read = [view.buffer for x, view in zip(captured, views, strict=True) if isinstance(x, Operand)]
    if region.is_loop:
        flag = None if region.flag is None else state[region.flag]
        enter = Enter((*state, *read), flag, _counter(calls, control), control)
    else:
        enter = Enter((*state, *read, *([control] if isinstance(control, Buffer) else [])), control)

    ways, trip = [], control - 1 - enter.counter if region.is_reversed else enter.counter
    for graph in region.graphs:
        program = Program(pinned=set(read))
        program.inputs = [Buffer(b.name, Kind.INPUT, b.dtype, b.device, b.sizes, b.strides) for b in state]
        inside = [cx.shown_by(view) if isinstance(x, Operand) else x for x, view in zip(captured, views, strict=True)]
        lower_way(graph, program, trip, [*map(cx.stored, program.inputs), *inside])  # type: ignore[arg-type]
        ways.append(program)
    cx.program.nodes.append(RegionNode(enter, state, ways))
    return [cx.stored(buffer) for buffer in state]


def _counter(calls: Calls, trips: Index | None) -> Size:
    return symbol(calls.symbols.new_name(), 0, 2 if trips is None else max(hint(trips) // 2, 2), trips)
