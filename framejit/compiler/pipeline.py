"""The passes of the kernel compiler, in order."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import fx

from framejit.compiler.fusion import fuse
from framejit.compiler.growth import add_hand_overs
from framejit.compiler.inplace import share_memory
from framejit.compiler.kernels import KernelBuilder
from framejit.compiler.lowering.graph import lower_graph
from framejit.compiler.memory_plan import plan_memory
from framejit.compiler.program import Program, RegionNode, viewed
from framejit.compiler.schedule import Buffer, Launch, Leave, Schedule, Step
from framejit.compiler.target import DeviceTarget
from framejit.compiler.verifier import verify
from framejit.support.records import GraphRecord, KernelRecord
from framejit.support.regions import graphs_in


def schedule_graph(graph: fx.Graph, record: GraphRecord, targets: Mapping[str, DeviceTarget]) -> Schedule:
    """Generate kernels for the device types in `targets`; operators on other devices call ATen."""
    with record.owner.phase("lower"):
        for target in targets.values():
            for rewrite, part in itertools.product(target.passes, graphs_in(graph)):
                rewrite(part)
        for node in (node for part in graphs_in(graph) for node in part.nodes):
            node.meta["line_label"] = record.owner.line_label(node.meta.get("location"))
        program = lower_graph(graph, targets, record.add_fallback)
    with record.owner.phase("fuse"):
        builder = _write_steps(program)
        builder.share_lengths(program.steps)
        add_hand_overs(graph, program)
        plan_memory(program, targets)
        for kernel, operators in builder.operators.items():
            verify(kernel)
            record.add_kernel(KernelRecord(kernel.name, operators, kernel.text))
    return program


def _write_steps(
    program: Program, outer: KernelBuilder | None = None, state: Mapping[Any, Buffer] | None = None
) -> KernelBuilder:
    """For a region's program, `state` has the outer buffer that each input stands for."""
    groups, homes = share_memory(program, fuse(program), must_undo=outer is None)
    needed = {buffer for group in groups for part in (group, group.undo) if part for buffer in part.reads}
    needed.update(viewed(program.outputs), program.written, homes, homes.values())

    def home(buffer: Buffer) -> Buffer:
        buffer = homes.get(buffer, buffer)
        return outer.home(state.get(buffer, buffer)) if outer and state is not None else buffer

    builder = KernelBuilder(home, needed, outer)
    for group in groups:
        if isinstance(group.anchor, RegionNode):
            program.steps += _region_steps(group.anchor, builder)
            continue
        program.steps.append(step := builder.step(group))
        if isinstance(step, Launch) and group.undo and group.undo.body:
            step.undo = builder.launch(group.undo.body)
    program.outputs = builder.rehomed(program.outputs)
    return builder


def _region_steps(node: RegionNode, builder: KernelBuilder) -> Iterator[Step]:
    condition = node.enter.condition
    condition = builder.home(condition) if isinstance(condition, Buffer) else condition
    yield (enter := replace(node.enter, buffers=tuple(map(builder.home, node.enter.buffers)), condition=condition))
    for way in node.ways:
        _write_steps(way, builder, dict(zip(way.inputs, node.state, strict=True)))
        yield from way.steps
        yield Leave(enter, is_last=way is node.ways[-1])
