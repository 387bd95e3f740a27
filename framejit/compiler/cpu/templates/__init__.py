"""Generated matrix products, convolutions and attention. docs/matmul-conv-attention.md describes them."""

from framejit.compiler.cpu.templates.kernels import invocations_by_step
from framejit.compiler.cpu.templates.lowering import LOWERINGS, PASSES

__all__ = ["LOWERINGS", "PASSES", "invocations_by_step"]
