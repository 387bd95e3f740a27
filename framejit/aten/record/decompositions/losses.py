"""Losses and their backwards."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from framejit.aten.record import layouts
from framejit.aten.record.decompositions.table import decomposes
from framejit.support.dtypes import FLOATS

aten = torch.ops.aten

_MEAN, _SUM = 1, 2  # a loss's reduction
_LEAST_LOG, _LEAST_VARIANCE = -100, 9.999999960041972e-13  # eager rounds the second to float32, even for float64


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses.mean() if reduction == _MEAN else losses.sum() if reduction == _SUM else losses


def _are_alike(x: Tensor, target: Tensor) -> bool:
    return x.dtype is target.dtype and x.dtype in FLOATS and layouts.same(x.shape, target.shape)


@decomposes(aten.mse_loss.default)
def _mse_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    difference = x - target
    return _reduced(difference * difference, reduction)


@decomposes(aten.mse_loss_backward.default)
def _mse_loss_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    difference = (x - target) * 2
    return (difference / x.numel() if reduction == _MEAN else difference) * gradient


@decomposes(aten.smooth_l1_loss_backward.default)
def _smooth_l1_loss_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Any:
    if beta <= 0:
        return NotImplemented
    slope = ((x - target) / beta).clamp(-1, 1)
    return (slope / x.numel() if reduction == _MEAN else slope) * gradient


@decomposes(aten.soft_margin_loss.default)
def _soft_margin_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Any:
    return _reduced((-x * target).exp().log1p(), reduction) if _are_alike(x, target) else NotImplemented


@decomposes(aten.soft_margin_loss_backward.default)
def _soft_margin_loss_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int) -> Any:
    odds = (-target * x).exp()
    slope = -(target * odds) / (odds + 1)
    return (slope / x.numel() if reduction == _MEAN else slope) * gradient if _are_alike(x, target) else NotImplemented


@decomposes(aten.binary_cross_entropy.default, widen=False)
def _binary_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN) -> Any:
    if not (_are_alike(x, target) and x.is_cpu):
        return NotImplemented
    torch._assert_async(((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)).all())
    losses = (target - 1) * (-x).log1p().clamp_min(_LEAST_LOG) - target * x.log().clamp_min(_LEAST_LOG)
    return _reduced(losses if weight is None else losses * weight, reduction)


@decomposes(aten.binary_cross_entropy_backward.default, widen=False)
def _binary_cross_entropy_backward(
    gradient: Tensor, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Any:
    if not _are_alike(x, target):
        return NotImplemented
    slope = gradient * (x - target) / ((1 - x) * x).clamp_min(_LEAST_VARIANCE)
    slope = slope if weight is None else slope * weight
    return slope / x.numel() if reduction == _MEAN else slope


@decomposes(aten.binary_cross_entropy_with_logits.default)
def _binary_cross_entropy_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    positive_weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    log_sigmoid = x.clamp_max(0) - (-x.abs()).exp().log1p()
    if positive_weight is not None:
        log_sigmoid = log_sigmoid * ((positive_weight - 1) * target + 1)
    losses = (1 - target) * x - log_sigmoid
    return _reduced(losses if weight is None else losses * weight, reduction)


@decomposes(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _nll_loss_backward(
    gradient: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    dim = min(1, x.dim() - 1)
    along_classes = [-1 if other == dim else 1 for other in range(x.dim())]
    if reduction == _MEAN:
        gradient = gradient / total
    if x.dim() > 1:
        target, gradient = target.unsqueeze(1), gradient.unsqueeze(1) if gradient.dim() else gradient
    if weight is not None:
        gradient = gradient * weight.reshape(along_classes)
    classes = torch.arange(x.shape[dim], device=x.device).view(along_classes)
    return torch.where((classes == target) & (target.long() != ignored), -gradient, 0)
