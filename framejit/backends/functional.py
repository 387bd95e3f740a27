"""What `aten` and `native` share: both record the captured graph as functional ATen graphs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from framejit.aten.pipeline import TooSmall, plan_graph
from framejit.aten.record.graphs import Consumer
from framejit.aten.run.as_captured import with_ready_constants
from framejit.shapes import CannotInfer, ShapeContext
from framejit.support.backend_contract import CannotUndo, CompiledGraph, record_of
from framejit.support.log import log


def compile_functional(module: fx.GraphModule, inputs: Sequence[Any], consumer: Consumer) -> CompiledGraph:
    record, shapes = record_of(module), module.meta.get("shapes") or ShapeContext()
    try:
        with record.owner.phase("record"):
            plan = plan_graph(module, inputs, shapes, consumer)
    except CannotInfer as refusal:
        reason, is_small = str(refusal), isinstance(refusal, TooSmall)
    else:
        return plan.finish()
    if module.meta.get("needs_transaction"):
        raise CannotUndo(reason)
    log("graphs", lambda: f"{record.location}: runs as captured, because {reason}")
    for node in module.graph.nodes:
        if node.op in ("call_function", "call_method") and isinstance(node.meta.get("example_value"), torch.Tensor):
            record.add_fallback(getattr(node.target, "__name__", str(node.target)))
    return with_ready_constants(module) if is_small else module.forward
