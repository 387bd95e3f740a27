"""Operators that stand for a whole layer."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from framejit.aten.record import layouts
from framejit.aten.record.decompositions.table import decomposes

aten = torch.ops.aten

_PADDING_MASK = 1  # the kind of attention mask that has a row for each sequence


@decomposes(aten.upsample_nearest2d_backward.default)
def _upsample_nearest_backward(gradient: Tensor, sizes: Sequence[Any], shape: Sequence[Any], *scales: Any) -> Any:
    """Where sizes are multiplied by powers of two. Otherwise eager finds the source pixel with a rounded float."""
    down, across = (layouts.estimate(sizes[dim]) // layouts.estimate(shape[2 + dim]) for dim in range(2))
    agree = all(scale in (None, factor) for scale, factor in zip(scales, (down, across), strict=False))
    if not (agree and (down * across).bit_count() == 1 and layouts.same([shape[2] * down, shape[3] * across], sizes)):
        return NotImplemented
    return gradient.reshape(*shape[:3], down, shape[3], across).sum((3, 5))


def _self_attention(
    x: Tensor, heads: int, weights: Sequence[Tensor], mask: Tensor | None, mask_kind: int | None
) -> Tensor:
    projected = F.linear(x, weights[0], weights[1]).view(*x.shape[:2], 3, heads, x.shape[2] // heads)
    query, key, value = projected.permute(2, 0, 3, 1, 4).unbind()
    if mask is None:
        mixed = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)[0]
    else:  # unlike in the fused operator, a row that is all masked comes out as NaN
        hidden = (mask[:, None, None] if mask_kind == _PADDING_MASK else mask).bool()
        mixed = (query * query.shape[-1] ** -0.5 @ key.mT).masked_fill(hidden, -math.inf).softmax(-1) @ value
    return F.linear(mixed.transpose(1, 2).reshape(x.shape), weights[2], weights[3])


@decomposes(aten._native_multi_head_attention.default, widen=False)
def _multi_head_attention(query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, *rest: Any) -> Any:
    """What `nn.MultiheadAttention` calls in inference."""
    defaults = (None, True, True, None)
    weights, (mask, needs_weights, _, mask_kind) = rest[:4], rest[4:] + defaults[len(rest) - 4 :]
    if needs_weights or not query is key is value or query.device.type != "cpu" or 0 in query.shape:
        return NotImplemented
    return _self_attention(query, heads, weights, mask, mask_kind), None


@decomposes(aten._transformer_encoder_layer_fwd.default, widen=False)
def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Any:
    """What `nn.TransformerEncoderLayer` calls in inference."""
    attention, (uses_gelu, norms_first, epsilon), norms, linears = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_kind = (*rest[15:], None, None)[:2]
    if x.device.type != "cpu" or 0 in x.shape:
        return NotImplemented
    blocks: tuple[Callable[[Tensor], Tensor], ...] = (
        lambda y: _self_attention(y, heads, attention, mask, mask_kind),
        lambda y: F.linear((F.gelu if uses_gelu else F.relu)(F.linear(y, *linears[:2])), *linears[2:]),
    )
    for block, (weight, bias) in zip(blocks, (norms[:2], norms[2:]), strict=True):
        norm = functools.partial(F.layer_norm, normalized_shape=(width,), weight=weight, bias=bias, eps=epsilon)
        x = x + block(norm(x)) if norms_first else norm(x + block(x))
    return x
