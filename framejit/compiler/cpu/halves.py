"""Leaves large half-precision operators to ATen where it has instructions that the templates lack, such as AMX."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from framejit.compiler.cpu.target import current_target
from framejit.compiler.lowering.registry import overloads
from framejit.torch_internals.tensors import is_from_data

_BEYOND_TEMPLATES = {torch.bfloat16: ["amx-bf16"], torch.float16: ["avx512fp16", "amx-fp16"]}
_PAIRS = {torch.bfloat16: ["avx512bf16", "bf16"]}  # which the template for grouped products lacks too
_MOST_REUSE = 16
_GROUPED = torch.ops.aten._grouped_mm.default


def _product(*args: Any) -> list[Any]:
    left, right = args[-2:]
    return [*left.shape[-2:], right.shape[-1]]


def _grouped(x: Any, weights: Any, offsets: Any = None, *_: Any) -> list[Any]:
    return [x.shape[-2 if weights.dim() == 3 else -1] // (1 if offsets is None else max(offsets.shape[0], 1))]


def _convolution(images: Any, groups: int) -> list[Any]:
    return [images.shape[0] * math.prod(images.shape[2:]) if groups == 1 else 1]


def _attention(first: Any, *_: Any) -> list[Any]:
    return [first.shape[-2]]


# From an operator's arguments, how many times it uses each element of its operands.
_BY_NAME: dict[str, Callable[..., list[Any]]] = {
    "mm bmm addmm baddbmm": _product,
    "_grouped_mm": _grouped,
    "convolution": lambda *args: _convolution(args[0], args[8]),
    "convolution_backward": lambda *args: _convolution(args[0], args[9]),
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward": _attention,
}
_REUSE = {operator: reuse for names, reuse in _BY_NAME.items() for operator in overloads(names)}


def leave_to_aten(graph: fx.Graph) -> None:
    """Comparing a symbolic size adds a guard, so calls on each side of the limit get a version of their own."""
    for node in (node for node in graph.nodes if node.target in _REUSE):
        first = node.all_input_nodes[0].meta["val"]
        if first.is_cpu and _has_faster_library(node.target, first.dtype):
            examples: Any = fx.node.map_arg(node.args, lambda source: source.meta.get("val"))
            if all(map(_is_large, _REUSE[node.target](*examples))):
                node.meta["should_fallback"] = True


def _has_faster_library(operator: Any, dtype: torch.dtype) -> bool:
    features = _BEYOND_TEMPLATES.get(dtype, []) + (_PAIRS.get(dtype, []) if operator is _GROUPED else [])
    return any(map(current_target().machine.has, features))


def _is_large(size: Any) -> bool:
    return is_from_data(size) or bool(size > _MOST_REUSE)
