"""The backwards of activation functions."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from framejit.aten.record.decompositions.table import decomposes

aten = torch.ops.aten

_SIXTH = 0.1666666716337204  # eager rounds it to float32, even for float64


@decomposes(aten.threshold_backward.default)
def _threshold_backward(gradient: Tensor, x: Tensor, threshold: Any) -> Tensor:
    return torch.where(x <= threshold, 0, gradient)


@decomposes(aten.hardtanh_backward.default)
def _hardtanh_backward(gradient: Tensor, x: Tensor, low: Any, high: Any) -> Tensor:
    return torch.where((x <= low) | (x >= high), 0, gradient)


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
