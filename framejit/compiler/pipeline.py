"""The passes of the kernel compiler, in order."""

from __future__ import annotations

from collections.abc import Mapping

from torch import fx

from framejit.compiler.fusion import fuse
from framejit.compiler.inplace import share_memory
from framejit.compiler.kernels import KernelBuilder
from framejit.compiler.lowering.graph import lower_graph
from framejit.compiler.memory import plan_memory, shape_outputs
from framejit.compiler.program import CallNode, viewed, writes
from framejit.compiler.schedule import Launch, Schedule, Step
from framejit.compiler.target import Target
from framejit.compiler.verifier import verify
from framejit.support.log import log
from framejit.support.records import GraphRecord, KernelRecord


def schedule_graph(graph: fx.Graph, record: GraphRecord, targets: Mapping[str, Target]) -> Schedule:
    """Generate kernels for the device types in `targets`; operators on other devices call ATen."""
    with record.owner.phase("lower"):
        for target in targets.values():
            for rewrite in target.passes:
                rewrite(graph)
        program = lower_graph(graph, targets, record.add_fallback)
    with record.owner.phase("fuse"):
        plan = share_memory(program, fuse(program))
        needed = {buffer for group in (*plan.steps, *plan.undo.values()) for buffer in group.reads}
        needed.update(viewed(program.outputs), plan.homes, plan.homes.values())
        written = [
            viewed(node.call.args)[0] if isinstance(node, CallNode) else writes(node)[0]
            for node in program.write_backs
            if not isinstance(node, CallNode) or viewed(node.call.args[:1])
        ]
        builder = KernelBuilder(plan.home, needed.union(written))
        steps: list[Step] = list(program.prologue)
        for group in plan.steps:
            step = builder.step(group)
            if isinstance(step, Launch) and group in plan.undo and (body := plan.undo[group].body):
                step.undo = builder.launch(body)
            steps.append(step)
        schedule = Schedule(program.inputs, program.bindings, steps, builder.rehomed(program.outputs), written=written)
        plan_memory(schedule, targets)
        shape_outputs(schedule)
        for kernel, operators in builder.operators.items():
            verify(kernel)
            record.add_kernel(KernelRecord(kernel.name, operators, kernel.text))
            log("kernels", lambda: f"{kernel.name}\n{kernel.text}")  # noqa: B023
    return schedule
