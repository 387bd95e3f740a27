"""Attention over sequences that lie end to end, as in a jagged tensor. ATen's own makes strided nested tensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _spans(rows: Tensor, columns: Tensor) -> Iterator[tuple[slice, slice]]:
    """Each sequence's queries and keys, unless it has none."""
    for queries, keys in zip(itertools.pairwise(rows.tolist()), itertools.pairwise(columns.tolist()), strict=True):
        if queries[0] < queries[1] and keys[0] < keys[1]:
            yield slice(*queries), slice(*keys)


def _batched(*tensors: Tensor) -> list[Tensor]:
    """From [position, head, ...] to a batch of one, heads first."""
    return [tensor.contiguous().transpose(0, 1)[None] for tensor in tensors]


def _results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    precision = torch.promote_types(query.dtype, torch.float32)
    return query.new_zeros(query.shape), query.new_zeros(query.shape[:2], dtype=precision)


def _forward(query: Tensor, key: Tensor, value: Tensor, rows: Tensor, columns: Tensor, scale: Any) -> Any:
    if [int(offsets[end]) for offsets in (rows, columns) for end in (0, -1)] != [0, len(query), 0, len(key)]:
        raise RuntimeError("the offsets of a jagged tensor do not cover its values")
    results = _results(query)
    q, k, v, output, log_sums = _batched(query, key, value, *results)
    for i, j in _spans(rows, columns):
        own = q[:, :, i], k[:, :, j], v[:, :, j]
        output[:, :, i], log_sums[:, :, i] = aten._scaled_dot_product_flash_attention_for_cpu(*own, scale=scale)
    return results


def _gradients(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_zeros(tensor.shape) for tensor in (query, key, value))


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, rows, columns, scale = arguments
    results = _gradients(*tensors)
    gradient, q, k, v, output, log_sums, dq, dk, dv = _batched(*tensors, *results)
    for i, j in _spans(rows, columns):
        given = gradient[:, :, i], q[:, :, i], k[:, :, j], v[:, :, j], output[:, :, i], log_sums[:, :, i]
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(*given, 0.0, False, scale=scale)
        dq[:, :, i], dk[:, :, j], dv[:, :, j] = gradients
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])
    ctx.mark_non_differentiable(output[1])
    ctx.scale = inputs[5]


def _differentiate(ctx: Any, gradient: Tensor, _: Any) -> tuple[Any, ...]:
    return *_BACKWARD(gradient, *ctx.saved_tensors, ctx.scale), None, None, None


_library = torch.library.Library("framejit_held", "FRAGMENT")
_QKV, _LAYOUT = "Tensor query, Tensor key, Tensor value", "Tensor rows, Tensor columns, float? scale"
_library.define(f"jagged_attention({_QKV}, {_LAYOUT}) -> (Tensor, Tensor)")
_library.define(
    f"jagged_attention_backward(Tensor gradient, {_QKV}, Tensor output, Tensor log_sums, {_LAYOUT})"
    " -> (Tensor, Tensor, Tensor)"
)
for _name, _kernel, _meta in (
    ("jagged_attention", _forward, _results),
    ("jagged_attention_backward", _backward, _gradients),
):
    _library.impl(_name, _kernel, "CPU")
    _library.impl(_name, _meta, "Meta")
FORWARD, _BACKWARD = (
    torch.ops.framejit_held.jagged_attention.default,
    torch.ops.framejit_held.jagged_attention_backward.default,
)
torch.library.register_autograd(FORWARD, _differentiate, setup_context=_save, lib=_library)
