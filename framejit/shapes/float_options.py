"""Stand-ins for functions with a float option that torch's argument parser would fix at its present value.

Each returns NotImplemented for a call that it does not cover, and the value is then guarded.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

# Its options are Scalars, which stay symbolic. It runs eager's own kernel, so the random stream is eager's.
_library = torch.library.Library("framejit", "FRAGMENT")
_library.define("draw(Tensor like, str method, Scalar[] options) -> Tensor", tags=torch.Tag.nondeterministic_seeded)
_library.impl("draw", lambda like, method, options: getattr(torch.empty_like(like), method)(*options), "CPU")
_library.impl("draw", lambda like, method, options: torch.empty_like(like), "Meta")


def _draw(like: torch.Tensor, method: str, *options: Any) -> torch.Tensor:
    return torch.ops.framejit.draw(like.detach(), method, options)  # type: ignore[no-any-return]


def _random_fill(method: str, tensor: torch.Tensor, *options: Any, **named: Any) -> Any:
    if named or tensor.device.type != "cpu" or tensor.requires_grad or not tensor.is_contiguous():
        return NotImplemented
    return tensor.copy_(_draw(tensor, method, *options))


def _dropout(multiply: Callable[..., torch.Tensor], input: torch.Tensor, p: Any, train: bool) -> Any:
    if not 0 <= p <= 1:
        return NotImplemented
    if not train:
        return input
    if input.device.type != "cpu" or p == 0 or p == 1 or input.numel() == 0:
        return NotImplemented
    return multiply(input, _draw(input, "bernoulli_", 1 - p).div_(1 - p))


def _layer_norm(
    input: torch.Tensor,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    factors = [tensor for tensor in (weight, bias) if tensor is not None]
    shape, rank = tuple(normalized_shape), len(normalized_shape)
    is_valid = input.shape[-rank:] == shape and all((t.shape, t.dtype) == (shape, input.dtype) for t in factors)
    if not is_valid or not _is_full_precision(input):
        return NotImplemented
    variance, mean = torch.var_mean(input, list(range(-rank, 0)), correction=0, keepdim=True)
    result = (input - mean) * torch.rsqrt(variance + eps)
    result = result if weight is None else result * weight
    return (result if bias is None else result + bias).contiguous()


def _attention(query: torch.Tensor, *args: Any, scale: Any = None, **kwargs: Any) -> Any:
    if isinstance(scale, int | float | None) or not _is_full_precision(query):
        return NotImplemented
    kwargs["scale"] = 1.0
    return functional.scaled_dot_product_attention(query * scale, *args, **kwargs)


def _is_full_precision(tensor: torch.Tensor) -> bool:
    """In half precision, the stand-ins would round where eager does not."""
    return tensor.dtype in (torch.float32, torch.float64) and not torch.is_autocast_enabled(tensor.device.type)


def _fused_optimiser(step: Callable[..., None], *args: Any, lr: Any, **kwargs: Any) -> Any:
    if isinstance(lr, int | float | torch.Tensor):
        return NotImplemented
    return step(*args, lr=torch.scalar_tensor(lr, dtype=torch.float64, device="cpu"), **kwargs)


STAND_INS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.dropout: functools.partial(_dropout, torch.Tensor.mul),
    torch.dropout_: functools.partial(_dropout, torch.Tensor.mul_),
    torch.layer_norm: _layer_norm,
    functional.scaled_dot_product_attention: _attention,
    **{
        getattr(torch.Tensor, method): functools.partial(_random_fill, method)
        for method in ("bernoulli_", "exponential_", "normal_", "uniform_")
    },
    **{
        step: functools.partial(_fused_optimiser, step)
        for step in (torch._fused_adagrad_, torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_)
    },
}
