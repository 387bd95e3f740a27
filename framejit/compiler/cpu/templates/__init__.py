"""Generated matrix products, convolutions and attention. docs/matmul-conv-attention.md describes them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import Graph

from framejit.compiler.cpu.templates.call import invocations
from framejit.compiler.cpu.templates.lowering import attention, convolution, matmul
from framejit.compiler.lowering.registry import overloads

__all__ = ["LOWERINGS", "PASSES", "invocations"]

_BY_NAME: dict[str, Callable[..., Any]] = {
    "mm bmm mv dot": matmul.multiply,
    "addmm baddbmm addmv": matmul.multiply_add,
    "convolution": convolution.convolution,
    "_scaled_dot_product_flash_attention_for_cpu": attention.flash_attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": attention.flash_attention_backward,
}
LOWERINGS = {operator: lower for names, lower in _BY_NAME.items() for operator in overloads(names)}
PASSES: list[Callable[[Graph], None]] = []
