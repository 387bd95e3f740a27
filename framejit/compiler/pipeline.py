"""The passes of the kernel compiler, in order."""

from __future__ import annotations

from collections.abc import Mapping

from torch import fx

from framejit.compiler.fusion import fuse
from framejit.compiler.inplace import share_memory
from framejit.compiler.ir import Kernel
from framejit.compiler.kernels import KernelBuilder
from framejit.compiler.lowering.graph import lower_graph
from framejit.compiler.memory_plan import plan_memory
from framejit.compiler.program import Program, viewed
from framejit.compiler.schedule import Launch, Schedule
from framejit.compiler.target import Target
from framejit.compiler.verifier import verify
from framejit.support.records import GraphRecord, KernelRecord


def schedule_graph(graph: fx.Graph, record: GraphRecord, targets: Mapping[str, Target]) -> Schedule:
    """Generate kernels for the device types in `targets`; operators on other devices call ATen."""
    with record.owner.phase("lower"):
        for target in targets.values():
            for rewrite in target.passes:
                rewrite(graph)
        program = lower_graph(graph, targets, record.add_fallback)
    with record.owner.phase("fuse"):
        kernels = _write_steps(program)
        plan_memory(program, targets)
        for kernel, operators in kernels.items():
            verify(kernel)
            record.add_kernel(KernelRecord(kernel.name, operators, kernel.text))
    return program


def _write_steps(program: Program) -> dict[Kernel, tuple[str, ...]]:
    plan = share_memory(program, fuse(program))
    needed = {buffer for group in (*plan.steps, *plan.undo.values()) for buffer in group.reads}
    needed.update(viewed(program.outputs), program.written, plan.homes, plan.homes.values())
    builder = KernelBuilder(plan.home, needed)
    for group in plan.steps:
        program.steps.append(step := builder.step(group))
        if isinstance(step, Launch) and group in plan.undo and (body := plan.undo[group].body):
            step.undo = builder.launch(body)
    builder.share_lengths(program.steps)
    program.outputs = builder.rehomed(program.outputs)
    return builder.operators
