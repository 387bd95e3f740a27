"""What `aten` and `native` share: both record the captured graph as functional ATen graphs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from framejit.aten.pipeline import plan_graph
from framejit.aten.record.graphs import Consumer
from framejit.shapes import CannotInfer, ShapeContext
from framejit.support.backend_contract import CannotUndo, CompiledGraph
from framejit.support.log import log
from framejit.support.records import GraphRecord, Location, Record


def record_of(module: fx.GraphModule) -> GraphRecord:
    """A graph that another tracer captured has no record yet."""
    if "record" not in module.meta:
        module.meta["record"] = GraphRecord(Record("graph"), Location("<graph>", 0, "forward"))
    return module.meta["record"]  # type: ignore[no-any-return]


def compile_functional(module: fx.GraphModule, inputs: Sequence[Any], consumer: Consumer) -> CompiledGraph:
    record, shapes = record_of(module), module.meta.get("shapes") or ShapeContext()
    try:
        with record.owner.phase("record"):
            finish = plan_graph(module, inputs, shapes, consumer)
    except CannotInfer as refusal:
        reason = str(refusal)
    else:
        return finish()
    if module.meta.get("needs_transaction"):
        raise CannotUndo(reason)
    log("graphs", lambda: f"{record.location}: runs as captured, because {reason}")
    for node in module.graph.nodes:
        if node.op in ("call_function", "call_method") and isinstance(node.meta.get("example_value"), torch.Tensor):
            record.add_fallback(getattr(node.target, "__name__", str(node.target)))
    return module.forward
