"""The backends that come with framejit. Each imports what it needs when it first compiles."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from framejit.backends.contract import Backend, CompiledGraph

if TYPE_CHECKING:
    from torch.fx import GraphModule


def _run_as_captured(graph_module: GraphModule, example_inputs: list[Any]) -> CompiledGraph:
    return graph_module.forward


def native(*, fallback: Iterable[str] = ()) -> Backend:
    return Backend("native", _run_as_captured, symbolic_sizes=True)


BUNDLED = (
    Backend("eager", _run_as_captured, symbolic_sizes=True),
    Backend("aten", _run_as_captured, symbolic_sizes=True),
    native(),
)
