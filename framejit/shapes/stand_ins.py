"""Stand-ins for functions whose C++ would fix a symbolic float at its present value, or wants a bool from data.

Each returns NotImplemented for a call that it does not cover, which torch then gets.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from framejit.operators import has_size_from_data
from framejit.support.dtypes import FLOATS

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


def _equal(input: torch.Tensor, other: torch.Tensor) -> Any:
    if input.device != other.device:
        return NotImplemented
    return input.shape == other.shape and input.eq(other).all().item()


def _all_close(*args: Any, **kwargs: Any) -> Any:
    return torch.isclose(*args, **kwargs).all().item()


def _covariance(input: torch.Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Any:
    """Eager asks whether any degrees of freedom are left, which without weights follows from the sizes."""
    if fweights is not None or aweights is not None or input.dtype not in FLOATS or input.dim() not in (1, 2):
        return NotImplemented
    count = input.shape[-1]
    if count <= correction or not input.numel():
        return NotImplemented
    rows = input if input.dim() == 2 else input.unsqueeze(0)
    centred = rows - (rows.sum(1) / count).unsqueeze(1)
    return (centred @ centred.T / (count - correction)).squeeze()


def _correlation(input: torch.Tensor) -> Any:
    if (covariance := _covariance(input)) is NotImplemented:
        return NotImplemented
    if not covariance.dim():
        return covariance / covariance
    deviation = covariance.diagonal().sqrt()
    return (covariance / deviation.view(-1, 1) / deviation.view(1, -1)).clamp(-1, 1)


def _dropout_of_any_size(input: torch.Tensor, p: Any, train: bool) -> Any:
    """Eager asks whether the tensor is empty, which makes no difference to the result."""
    if not (has_size_from_data(input) and input.is_cpu and train and type(p) is float and 0 < p < 1):
        return NotImplemented
    return input * torch.empty_like(input).bernoulli_(1 - p).div_(1 - p)


_FOR_SYMBOLIC_FLOATS: dict[Callable[..., Any], Callable[..., Any]] = {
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
_BY_NAME = {"allclose": _all_close, "corrcoef": _correlation, "cov": _covariance, "equal": _equal}
_FOR_DATA: dict[Any, Any] = {getattr(home, name): _BY_NAME[name] for name in _BY_NAME for home in (torch, torch.Tensor)}
_FOR_DATA[torch.dropout] = _dropout_of_any_size


def stand_in_for(function: Callable[..., Any], arguments: Sequence[Any]) -> Callable[..., Any] | None:
    return (torch.SymFloat in map(type, arguments) and _FOR_SYMBOLIC_FLOATS.get(function)) or _FOR_DATA.get(function)
