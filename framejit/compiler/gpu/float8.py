"""Casts to and from float8, as arithmetic on bytes. So they fuse, also on GPUs that have no instruction for them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from framejit.compiler.gpu.rewriting import insert_call
from framejit.compiler.lowering.context import Context
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.ops import Scalar, apply, bitcast, cast, constant, where
from framejit.support.dtypes import REALS

_CAST, _VIEW = torch.ops.aten._to_copy.default, torch.ops.aten.view.dtype
_SIGN, _NAN = 0x80, 0x7F


class _Encoding(NamedTuple):
    shift: int  # how many bits fewer than float32 its fraction has
    bias: int
    largest: int  # the code of the largest finite number


_FORMATS = {torch.float8_e4m3fn: _Encoding(20, 7, 0x7E), torch.float8_e5m2: _Encoding(21, 15, 0x7B)}


def to_float8(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype).view(torch.uint8)


def from_float8(codes: torch.Tensor, source: torch.dtype, dtype: torch.dtype) -> torch.Tensor:
    return codes.view(source).to(dtype)


def convert_as_bytes(graph: fx.Graph) -> None:
    """Kernels see only bytes. A view between the two dtypes is left for those that need the float8 tensor."""
    for node in graph.find_nodes(op="call_function", target=_CAST):
        source = node.all_input_nodes[0]
        before, after = source.meta["val"], node.meta["val"]
        if node.meta.get("should_fallback") or before.device != after.device or node.kwargs.get("pin_memory"):
            continue
        if before.dtype in REALS and after.dtype in _FORMATS:
            codes = insert_call(node, to_float8, (source, after.dtype), after.view(torch.uint8))
            node.target, node.args, node.kwargs = _VIEW, (codes, after.dtype), {}
        elif before.dtype in _FORMATS and after.dtype in REALS:
            is_made_here = source.target is _VIEW and source.all_input_nodes[0].target is to_float8
            view = (source, torch.uint8), before.view(torch.uint8)
            codes = source.all_input_nodes[0] if is_made_here else insert_call(node, _VIEW, *view)
            node.target, node.args, node.kwargs = from_float8, (codes, before.dtype, after.dtype), {}
            if not source.users:
                graph.erase_node(source)


def _encoded(x: Scalar, dtype: torch.dtype) -> Scalar:
    shift, bias, largest = _FORMATS[dtype]
    magnitude = apply("abs", x)
    bits = bitcast(magnitude, torch.int32)
    half_up = (1 << shift - 1) - 1 + (apply("shift_right", bits, shift) & 1)  # but ties go to even
    normal = apply("shift_right", bits + half_up + (bias - 127 << 23), shift)
    # Floats near this one are as far apart as the subnormal numbers are, so adding it rounds.
    pivot = constant(2.0 ** (shift + 1 - bias), torch.float32)
    subnormal = bitcast(magnitude + pivot, torch.int32) - (127 + shift + 1 - bias << 23)
    # Whether e4m3 saturates depends on the version of torch.
    overflow, infinity = to_float8(torch.tensor([1e30, math.inf], device="cpu"), dtype).tolist()
    code = where(magnitude < 2.0 ** (1 - bias), subnormal, where(normal > largest, overflow, normal))
    special = where(apply("eq", magnitude, math.inf), constant(infinity, torch.int32), _NAN)
    sign = apply("shift_right", bitcast(x, torch.int32), 24) & _SIGN
    return cast(where(magnitude < math.inf, code, special) | sign, torch.uint8)


def _decoded(code: Scalar, dtype: torch.dtype) -> Scalar:
    shift, bias, largest = _FORMATS[dtype]
    code = cast(code, torch.int32)
    bits = code & ~_SIGN
    finite = bitcast(apply("shift_left", bits, shift), torch.float32) * 2.0 ** (127 - bias)
    magnitude = where(bits > largest, math.nan, finite)
    if largest + 1 < _NAN:
        magnitude = where(apply("eq", bits, largest + 1), math.inf, magnitude)
    return bitcast(bitcast(magnitude, torch.int32) | apply("shift_left", code & _SIGN, 24), torch.float32)


def _lower_to(cx: Context, x: Operand, dtype: torch.dtype) -> Operand:
    return cx.pointwise(lambda index: _encoded(cast(x.load(index), torch.float32), dtype))


def _lower_from(cx: Context, codes: Operand, source: torch.dtype, dtype: torch.dtype) -> Operand:
    return cx.pointwise(lambda index: _decoded(codes.load(index), source))


LOWERINGS: dict[Any, Callable[..., Any]] = {to_float8: _lower_to, from_float8: _lower_from}
