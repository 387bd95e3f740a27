"""Batch norm in training, and the backwards of normalisations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from framejit.aten.record.decompositions.table import decomposes, widened

aten = torch.ops.aten


def _sum(x: Tensor, dims: Sequence[int]) -> Tensor:
    """An empty list of dimensions would mean all of them."""
    return x.sum(list(dims)) if dims else x


def _normalisation_gradient(gradient: Tensor, normalised: Tensor, inverse_deviation: Tensor, dims: list[int]) -> Tensor:
    """The gradient of x, given that of `(x - mean) * inverse_deviation`, whose statistics are over `dims`."""
    count = math.prod(normalised.shape[dim] for dim in dims)
    mean = gradient.sum(dims, keepdim=True) / count
    slope = (gradient * normalised).sum(dims, keepdim=True) / count
    return (gradient - mean - normalised * slope) * inverse_deviation


@decomposes(aten.native_layer_norm_backward.default)
def _layer_norm_backward(
    gradient: Tensor, x: Tensor, shape: Sequence[int], mean: Tensor, inverse_deviation: Tensor, *rest: Any
) -> Any:
    weight, _, _ = rest
    rows, columns = range(x.dim() - len(shape)), list(range(x.dim() - len(shape), x.dim()))
    normalised = (x - mean) * inverse_deviation
    weighted = gradient if weight is None else gradient * weight
    x_gradient = _normalisation_gradient(weighted, normalised, inverse_deviation, columns)
    return x_gradient, _sum(gradient * normalised, rows), _sum(gradient, rows)


@decomposes(aten._fused_rms_norm_backward.default)
def _rms_norm_backward(gradient: Tensor, x: Tensor, shape: Sequence[int], scale: Tensor, *rest: Any) -> Any:
    weight, _ = rest
    rows, columns = range(x.dim() - len(shape)), list(range(x.dim() - len(shape), x.dim()))
    normalised = x * scale
    weighted = gradient if weight is None else gradient * weight
    slope = (weighted * normalised).sum(columns, keepdim=True) / math.prod(shape)
    return (weighted - normalised * slope) * scale, _sum(gradient * normalised, rows)


@decomposes(aten.native_group_norm_backward.default)
def _group_norm_backward(
    gradient: Tensor, x: Tensor, mean: Tensor, inverse_deviation: Tensor, weight: Tensor | None, *rest: Any
) -> Any:
    batch, channels, area, groups, _ = rest
    grouped = (batch, groups, channels // groups, area)
    gradient, inverse_deviation = gradient.reshape(grouped), inverse_deviation.view(batch, groups, 1, 1)
    normalised = (x.reshape(grouped) - mean.view(batch, groups, 1, 1)) * inverse_deviation
    scale = 1 if weight is None else weight.reshape(groups, -1, 1)
    totals = (gradient * normalised).sum(3, keepdim=True), gradient.sum(3, keepdim=True)
    slope, shift = ((total * scale).sum(2, keepdim=True) / (grouped[2] * area) for total in totals)
    x_gradient = (gradient * scale - shift - normalised * slope) * inverse_deviation
    return x_gradient.reshape(x.shape), *(total.sum(0).flatten() for total in totals)


def _along_channels(vector: Tensor, x: Tensor) -> Tensor:
    return widened(vector).reshape(-1, *[1] * (x.dim() - 2))  # type: ignore[no-any-return]


@decomposes(aten.native_batch_norm.default, widen=False)
def _batch_norm_training(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
    running_mean, running_variance, _, momentum, epsilon = rest
    x, dims = widened(x), [0, *range(2, x.dim())]
    count = math.prod(x.shape[dim] for dim in dims)
    variance, mean = torch.var_mean(x, dims, correction=0)
    inverse_deviation = (variance + epsilon).rsqrt()
    scale = inverse_deviation if weight is None else inverse_deviation * widened(weight)
    result = (x - _along_channels(mean, x)) * _along_channels(scale, x)
    for running, current in ((running_mean, mean), (running_variance, variance * count / (count - 1))):
        if running is not None:
            running.copy_(momentum * current + (1 - momentum) * widened(running))
    return result if bias is None else result + _along_channels(bias, x), mean, inverse_deviation


@decomposes(aten.native_batch_norm_backward.default)
def _batch_norm_backward(gradient: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    running_mean, running_variance, mean, inverse_deviation, training, epsilon, _ = rest
    if not training:
        mean, inverse_deviation = running_mean, (running_variance + epsilon).rsqrt()
    dims = [0, *range(2, x.dim())]
    centred = x - _along_channels(mean, x)
    bias_gradient, weight_gradient = gradient.sum(dims), (gradient * centred).sum(dims) * inverse_deviation
    if training:
        count = math.prod(x.shape[dim] for dim in dims)
        slope = weight_gradient * inverse_deviation / count
        gradient = gradient - _along_channels(bias_gradient / count, x) - centred * _along_channels(slope, x)
    scale = inverse_deviation if weight is None else inverse_deviation * weight
    return gradient * _along_channels(scale, x), weight_gradient, bias_gradient


def _other_dims(v: Tensor, dim: int) -> list[int]:
    return [other for other in range(v.dim()) if other != dim]


@decomposes(aten._weight_norm_interface.default)
def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Any:
    if v.dim() < 2 or g.dim() != v.dim() or not (v.is_contiguous() and g.is_contiguous()):
        return NotImplemented
    norm = v.square().sum(_other_dims(v, dim), keepdim=True).sqrt()
    return v * (g / norm), norm


@decomposes(aten._weight_norm_interface_backward.default)
def _weight_norm_backward(gradient: Tensor, v: Tensor, g: Tensor, norm: Tensor, dim: int) -> Any:
    if v.dim() < 2 or g.dim() != v.dim():
        return NotImplemented
    along = (gradient * v).sum(_other_dims(v, dim), keepdim=True) / norm
    return g / norm * (gradient - v * (along / norm)), along
