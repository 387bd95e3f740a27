"""The arithmetic of optimisers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from framejit.aten.record.decompositions.table import decomposes

aten = torch.ops.aten


def _scaled(x: Tensor, factor: Any) -> Tensor:
    return x if type(factor) in (int, float) and factor == 1 else factor * x


@decomposes(aten.addcmul.default)
def _addcmul(base: Tensor, first: Tensor, second: Tensor, value: Any = 1) -> Any:
    if not base.dtype is first.dtype is second.dtype or not base.is_floating_point():
        return NotImplemented
    return base + _scaled(first, value) * second


@decomposes(aten.addcdiv.default)
def _addcdiv(base: Tensor, first: Tensor, second: Tensor, value: Any = 1) -> Any:
    if not base.dtype is first.dtype is second.dtype:
        return NotImplemented
    return base + _scaled(first, value) / second


@decomposes(aten.lerp.Scalar, aten.lerp.Tensor)
def _lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    # Measuring from the nearer end makes weights of 0 and 1 exact.
    if isinstance(weight, int | float):
        return start + weight * (end - start) if abs(weight) < 0.5 else end - (end - start) * (1 - weight)
    if not isinstance(weight, Tensor):
        weight = start.new_full((), weight)
    return torch.where(weight.abs() < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


def _is_plain_update(weights: Sequence[Tensor], options: dict[str, Any]) -> bool:
    is_scaled = options.get("grad_scale") is not None or options.get("found_inf") is not None
    return not is_scaled and all(weight.dtype in (torch.float32, torch.float64) for weight in weights)


def _fused_adam(is_decoupled: bool, *lists: Sequence[Tensor], **options: Any) -> Any:
    rate, first_decay, second_decay, weight_decay = (options[name] for name in ("lr", "beta1", "beta2", "weight_decay"))
    if not _is_plain_update(lists[0], options):
        return NotImplemented
    for index, (weight, gradient, mean, square) in enumerate(zip(*lists[:4], strict=True)):
        gradient, step = -gradient if options["maximize"] else gradient, lists[5][index].double()
        if weight_decay and is_decoupled:
            weight.mul_(1 - rate * weight_decay)
        elif weight_decay:
            gradient = gradient + weight * weight_decay
        mean.lerp_(gradient, 1 - first_decay)
        square.mul_(second_decay).addcmul_(gradient, gradient, value=1 - second_decay)
        if options["amsgrad"]:
            square = lists[4][index].clamp_min_(square)
        spread = square.sqrt() / (1 - second_decay**step).sqrt() + options["eps"]
        weight.sub_(rate / (1 - first_decay**step) * mean / spread)
    return None


for _packet in (aten._fused_adam_, aten._fused_adamw_):
    decomposes(_packet.default, _packet.tensor_lr, widen=False)(
        functools.partial(_fused_adam, _packet is aten._fused_adamw_)
    )


@decomposes(aten._fused_sgd_.default, aten._fused_sgd_.tensor_lr, widen=False)
def _fused_sgd(
    weights: Sequence[Tensor], gradients: Sequence[Tensor], velocities: Sequence[Tensor], **options: Any
) -> Any:
    if not _is_plain_update(weights, options):
        return NotImplemented
    momentum = options["momentum"]
    for index, (weight, gradient) in enumerate(zip(weights, gradients, strict=True)):
        gradient = -gradient if options["maximize"] else gradient
        if options["weight_decay"]:
            gradient = gradient + weight * options["weight_decay"]
        if momentum:
            velocity = velocities[index]
            velocity.copy_(
                gradient if options["is_first_step"] else velocity * momentum + gradient * (1 - options["dampening"])
            )
            gradient = gradient + velocity * momentum if options["nesterov"] else velocity
        weight.sub_(options["lr"] * gradient)
    return None
