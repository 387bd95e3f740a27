"""Generated matrix products, convolutions and attention. docs/matmul-conv-attention.md describes them."""

from typing import Any

from framejit.compiler.cpu.templates.kernels import invocations_by_step
from framejit.compiler.cpu.templates.lowering import LOWERINGS, PASSES

__all__ = ["LOWERINGS", "PASSES", "invocations_by_step"]


def invocations(step: Any, target: Any) -> list[Any]:
    return list(invocations_by_step([step]).values())
