"""Stand-ins for functions whose C++ wants a Python bool from a tensor's data, which an example does not have."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from framejit.operators import has_size_from_data
from framejit.support.dtypes import FLOATS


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


def _dropout(input: torch.Tensor, p: Any, train: bool) -> Any:
    """Eager asks whether the tensor is empty, which makes no difference to the result."""
    if not (has_size_from_data(input) and input.is_cpu and train and type(p) is float and 0 < p < 1):
        return NotImplemented
    return input * torch.empty_like(input).bernoulli_(1 - p).div_(1 - p)


_BY_NAME: dict[str, Callable[..., Any]] = {
    "allclose": _all_close,
    "corrcoef": _correlation,
    "cov": _covariance,
    "equal": _equal,
}
# Each returns NotImplemented for a call that it does not cover.
COMPARISONS = {getattr(home, name): stand_in for name, stand_in in _BY_NAME.items() for home in (torch, torch.Tensor)}
COMPARISONS[torch.dropout] = _dropout
