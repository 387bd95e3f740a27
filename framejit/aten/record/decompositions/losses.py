"""Losses and their backwards."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from framejit.aten.record.decompositions.table import decomposes

aten = torch.ops.aten

_MEAN, _SUM = 1, 2  # a loss's reduction


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses.mean() if reduction == _MEAN else losses.sum() if reduction == _SUM else losses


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
