"""The kernel compiler: from a functional ATen graph to fused kernels. docs/kernel-compiler.md describes it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import fx

    from framejit.compiler.runtime.blueprint import Blueprint
    from framejit.compiler.target import DeviceTarget
    from framejit.shapes import ShapeContext
    from framejit.support.backend_contract import CompiledGraph
    from framejit.support.records import GraphRecord


def _targets() -> dict[str, DeviceTarget]:
    from framejit.compiler.cpu.lowering import TARGET

    return {"cpu": TARGET}


def is_lowered(operator: Any) -> bool:
    """Whether an ATen operator usually becomes generated code, so that decomposing it would gain nothing."""
    from framejit.compiler.lowering.registry import LOWERINGS
    from framejit.compiler.lowering.views import VIEWS

    return operator in LOWERINGS or operator in VIEWS or any(operator in t.lowerings for t in _targets().values())


def compile_graph(
    graph: fx.Graph, record: GraphRecord, shapes: ShapeContext, replay: bool
) -> tuple[CompiledGraph, Blueprint | None]:
    """Compile a functional ATen graph, whose only writes are trailing `copy_` nodes. The graph may be edited.

    Gives the program, and for the CPU its blueprint. With `replay`, a GPU replays its launches as one recorded graph.
    """
    from framejit.compiler.program_cache import CachedProgram

    with record.owner.phase("load"):
        cached = CachedProgram.of_functional(graph, record, shapes)
        if (known := cached.read()) is not None:
            return known[0][0].link(), known[0][0]

    from framejit.compiler.cpu.loader import compile_schedule
    from framejit.compiler.gpu.devices import devices_of, find_gpus
    from framejit.compiler.pipeline import schedule_graph

    if devices := devices_of(graph):
        from framejit.compiler.gpu.loader import compile_with_gpus

        return compile_with_gpus(graph, record, _targets(), find_gpus(devices), replay), None
    blueprint = compile_schedule(schedule_graph(graph, record, _targets()), record, {})
    cached.write([blueprint])
    return blueprint.link(), blueprint
