"""The backwards of activation functions."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from framejit.aten.record import layouts
from framejit.aten.record.decompositions.table import decomposes
from framejit.torch_internals import dispatch

aten = torch.ops.aten

_VECTOR_STEP_BYTES = 64
_SIXTH = 0.1666666716337204  # eager rounds it to float32, even for float64


@decomposes(aten.threshold_backward.default)
def _threshold_backward(gradient: Tensor, x: Tensor, threshold: Any) -> Tensor:
    return torch.where(x <= threshold, 0, gradient)


def _is_vectorised(x: Tensor, backward: Any, *options: Any) -> bool:
    """At NaN, the vector code of some of eager's CPU kernels disagrees with the scalar code that short tensors get."""
    is_long = layouts.estimate_bytes(x.shape, x.dtype) >= _VECTOR_STEP_BYTES
    return x.device.type == "cpu" and (is_long or _agrees_at_nan(backward, *options))


@functools.cache
def _agrees_at_nan(backward: Any, *options: Any) -> bool:
    """Newer releases of torch have mended that. Among the options, None stands for the input."""
    with dispatch.only_kernels():
        nans = [torch.full((size,), math.nan, dtype=torch.float32, device="cpu") for size in (1, _VECTOR_STEP_BYTES)]
        firsts = [backward(torch.ones_like(x), *(x if item is None else item for item in options))[0] for x in nans]
        return str(firsts[0].item()) == str(firsts[1].item())


@decomposes(aten.hardtanh_backward.default)
def _hardtanh_backward(gradient: Tensor, x: Tensor, low: Any, high: Any) -> Tensor:
    if _is_vectorised(x, aten.hardtanh_backward, None, 0, 1):
        return torch.where((x > low) & (x < high), gradient, 0)
    return torch.where((x <= low) | (x >= high), 0, gradient)


@decomposes(aten.hardshrink_backward.default, aten.softshrink_backward.default)
def _shrink_backward(gradient: Tensor, x: Tensor, bound: Any) -> Tensor:
    if _is_vectorised(x, aten.hardshrink_backward, None, 1):
        return torch.where((x < -bound) | (x > bound), gradient, 0)
    return torch.where((x >= -bound) & (x <= bound), 0, gradient)


@decomposes(aten.hardswish_backward.default)
def _hardswish_backward(gradient: Tensor, x: Tensor) -> Tensor:
    is_linear = x >= 3 if _is_vectorised(x, aten.hardswish_backward, None) else ~(x < 3)
    return torch.where(x <= -3, 0, torch.where(is_linear, gradient, gradient * (x / 3 + 0.5)))


@decomposes(aten.elu_backward.default)
def _elu_backward(gradient: Tensor, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Tensor) -> Any:
    if is_result and not (isinstance(alpha, int | float) and alpha >= 0):
        return NotImplemented  # eager refuses a negative one
    slope = x + alpha * scale if is_result else (x * input_scale).exp() * (alpha * scale)
    is_linear = x > 0 if _is_vectorised(x, aten.elu_backward, 1, 1, 1, False, None) else ~(x <= 0)
    return torch.where(is_linear, gradient * scale, gradient * input_scale * slope)


@decomposes(aten.hardsigmoid_backward.default)
def _hardsigmoid_backward(gradient: Tensor, x: Tensor) -> Tensor:
    return torch.where((x > -3) & (x < 3), gradient * _SIXTH, 0)


@decomposes(aten.leaky_relu_backward.default)
def _leaky_relu_backward(gradient: Tensor, x: Tensor, slope: Any, x_is_result: bool) -> Tensor:
    return torch.where(x > 0, gradient, gradient * slope)


@decomposes(aten.sigmoid_backward.default)
def _sigmoid_backward(gradient: Tensor, result: Tensor) -> Tensor:
    return gradient * (1 - result) * result


@decomposes(aten.tanh_backward.default)
def _tanh_backward(gradient: Tensor, result: Tensor) -> Tensor:
    return gradient * (1 - result * result)


@decomposes(aten.silu_backward.default)
def _silu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    sigmoid = x.sigmoid()
    return gradient * sigmoid * (1 + x * (1 - sigmoid))


@decomposes(aten.gelu_backward.default)
def _gelu_backward(gradient: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    square = x * x
    if approximate == "none":
        cumulative = 0.5 * (1 + (x * math.sqrt(0.5)).erf())
        return gradient * (cumulative + x * ((square * -0.5).exp() * (1 / math.sqrt(2 * math.pi))))
    scale, cubic = math.sqrt(2 / math.pi), 0.044715
    tanh = (scale * (x + cubic * (square * x))).tanh()
    return gradient * (0.5 * (1 + tanh) + 0.5 * x * (1 - tanh * tanh) * (scale * (1 + 3 * cubic * square)))


@decomposes(aten._softmax_backward_data.default)
def _softmax_backward(gradient: Tensor, result: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    return result * (gradient - (gradient * result).sum(dim, keepdim=True))


@decomposes(aten._log_softmax_backward_data.default)
def _log_softmax_backward(gradient: Tensor, result: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    return gradient - result.exp() * gradient.sum(dim, keepdim=True)
