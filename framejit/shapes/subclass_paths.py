"""A few composite functions take another path for tensor subclasses, which examples are, and then accept more.

Each check here refuses a call whose result would not be eager's. `aten/record/eager_gradients.py` has the backwards.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from framejit.shapes.contract import CannotInfer
from framejit.torch_internals.functions import is_custom_operator


def require_eagers_path(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    name = getattr(function, "__name__", "").partition(".")[0]
    if (check := _CHECKS.get(name)) is not None and not is_custom_operator(function):
        check(*args, **kwargs)


def _require_fit(addend: Tensor, *shapes: Sequence[Any]) -> None:
    """Eager adds it in place to a tensor whose shape is that of these, broadcast together."""
    for dim in range(-addend.dim(), 0):
        sizes = [shape[dim] for shape in shapes if len(shape) >= -dim]
        if not sizes or (all(map(_is_one, sizes)) and not _is_one(addend.shape[dim])):
            raise CannotInfer(f"a tensor of shape {list(addend.shape)} is added in place to a smaller one")


def _is_one(size: Any) -> bool:
    return type(size) is int and size == 1


def _attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **__: Any) -> None:
    if attn_mask is not None and min(query.dim(), key.dim()) >= 2:
        _require_fit(attn_mask, (*query.shape[:-1], 1), (*key.shape[:-2], 1, key.shape[-2]))


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, **_: Any) -> None:
    if bias is not None:
        _require_fit(bias, (*input.shape[:-1], *weight.shape[:-1]))
        if bias.dtype is not input.dtype and not torch.is_autocast_enabled(input.device.type):
            raise CannotInfer("the bias has another dtype than the input")


def _quantile(input: Tensor, q: Any, *_: Any, **__: Any) -> None:
    if isinstance(q, Tensor):
        torch._assert_async(((q >= 0) & (q <= 1)).all())


_CHECKS: dict[str, Callable[..., None]] = {
    "attention_by": lambda enabled, *args, **kwargs: _attention(*args, **kwargs),
    "linear": _linear,
    "nanquantile": _quantile,
    "quantile": _quantile,
    "scaled_dot_product_attention": _attention,
}
