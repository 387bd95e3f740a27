"""Operators written as simpler ones, for a consumer that generates code for those.

The recorder casts each result to the dtype and strides that eager gives it. A decomposition returns NotImplemented to
leave a call as it is. The common ones are written here, because torch's own import sympy when they run.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

from framejit.aten import layouts
from framejit.aten.values import map_nested

aten = torch.ops.aten

Decomposition = Callable[..., Any]
_decompositions: dict[OpOverload, Decomposition] = {}

# Those of torch's decompositions that give eager's values.
_BORROWED = (
    "_prelu_kernel_backward elu_backward glu glu_backward "
    "hardshrink_backward hardsigmoid_backward hardswish_backward huber_loss huber_loss_backward log_sigmoid_backward "
    "logit_backward mish_backward native_dropout_backward smooth_l1_loss smooth_l1_loss_backward soft_margin_loss "
    "soft_margin_loss_backward softplus_backward softshrink_backward"
)
_MEAN, _SUM = 1, 2  # a loss's reduction
_PADDING_MASK = 1  # the kind of attention mask that has a row for each sequence


@functools.cache
def decomposition_of(op: OpOverload) -> Decomposition | None:
    if op.namespace == "aten" and op._overloadname == "default" and op.overloadpacket.__name__ in _BORROWED.split():
        return torch._decomp.decomposition_table.get(op)
    return _decompositions.get(op)


def _widen(item: Any) -> Any:
    return item.float() if isinstance(item, Tensor) and item.dtype in (torch.float16, torch.bfloat16) else item


def _decomposes(*ops: OpOverload, widen: bool = True) -> Callable[[Decomposition], Decomposition]:
    """Like eager's kernels, the function computes half precision in float32, and its result is rounded once."""

    def register(function: Decomposition) -> Decomposition:
        @functools.wraps(function)
        def widened(*args: Any, **kwargs: Any) -> Any:
            return function(*map_nested(_widen, args), **kwargs)

        _decompositions.update(dict.fromkeys(ops, widened if widen else function))
        return function

    return register


def _sum(x: Tensor, dims: Sequence[int]) -> Tensor:
    """An empty list of dimensions would mean all of them."""
    return x.sum(list(dims)) if dims else x


def _scaled(x: Tensor, factor: Any) -> Tensor:
    return x if type(factor) in (int, float) and factor == 1 else factor * x


@_decomposes(aten.addcmul.default)
def _addcmul(base: Tensor, first: Tensor, second: Tensor, value: Any = 1) -> Any:
    if not base.dtype is first.dtype is second.dtype or not base.is_floating_point():
        return NotImplemented
    return base + _scaled(first, value) * second


@_decomposes(aten.addcdiv.default)
def _addcdiv(base: Tensor, first: Tensor, second: Tensor, value: Any = 1) -> Any:
    if not base.dtype is first.dtype is second.dtype:
        return NotImplemented
    return base + _scaled(first, value) / second


@_decomposes(aten.lerp.Scalar, aten.lerp.Tensor)
def _lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    # Measuring from the nearer end makes weights of 0 and 1 exact.
    if isinstance(weight, int | float):
        return start + weight * (end - start) if abs(weight) < 0.5 else end - (end - start) * (1 - weight)
    if not isinstance(weight, Tensor):
        weight = start.new_full((), weight)
    return torch.where(weight.abs() < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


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


def _is_plain_update(weights: Sequence[Tensor], options: dict[str, Any]) -> bool:
    is_scaled = options.get("grad_scale") is not None or options.get("found_inf") is not None
    return not is_scaled and all(weight.dtype in (torch.float32, torch.float64) for weight in weights)


for _packet in (aten._fused_adam_, aten._fused_adamw_):
    _decomposes(_packet.default, _packet.tensor_lr, widen=False)(
        functools.partial(_fused_adam, _packet is aten._fused_adamw_)
    )


@_decomposes(aten._fused_sgd_.default, aten._fused_sgd_.tensor_lr, widen=False)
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


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses.mean() if reduction == _MEAN else losses.sum() if reduction == _SUM else losses


@_decomposes(aten.mse_loss.default)
def _mse_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    difference = x - target
    return _reduced(difference * difference, reduction)


@_decomposes(aten.mse_loss_backward.default)
def _mse_loss_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    difference = (x - target) * 2
    return (difference / x.numel() if reduction == _MEAN else difference) * gradient


@_decomposes(aten.binary_cross_entropy_with_logits.default)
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


@_decomposes(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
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
    return torch.where((classes == target) & (target != ignored), -gradient, 0)


@_decomposes(aten.threshold_backward.default)
def _threshold_backward(gradient: Tensor, x: Tensor, threshold: Any) -> Tensor:
    return torch.where(x <= threshold, 0, gradient)


@_decomposes(aten.hardtanh_backward.default)
def _hardtanh_backward(gradient: Tensor, x: Tensor, low: Any, high: Any) -> Tensor:
    return torch.where((x <= low) | (x >= high), 0, gradient)


@_decomposes(aten.leaky_relu_backward.default)
def _leaky_relu_backward(gradient: Tensor, x: Tensor, slope: Any, x_is_result: bool) -> Tensor:
    return torch.where(x > 0, gradient, gradient * slope)


@_decomposes(aten.sigmoid_backward.default)
def _sigmoid_backward(gradient: Tensor, result: Tensor) -> Tensor:
    return gradient * (1 - result) * result


@_decomposes(aten.tanh_backward.default)
def _tanh_backward(gradient: Tensor, result: Tensor) -> Tensor:
    return gradient * (1 - result * result)


@_decomposes(aten.silu_backward.default)
def _silu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    sigmoid = x.sigmoid()
    return gradient * sigmoid * (1 + x * (1 - sigmoid))


@_decomposes(aten.gelu_backward.default)
def _gelu_backward(gradient: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    square = x * x
    if approximate == "none":
        cumulative = 0.5 * (1 + (x * math.sqrt(0.5)).erf())
        return gradient * (cumulative + x * ((square * -0.5).exp() * (1 / math.sqrt(2 * math.pi))))
    scale, cubic = math.sqrt(2 / math.pi), 0.044715
    tanh = (scale * (x + cubic * (square * x))).tanh()
    return gradient * (0.5 * (1 + tanh) + 0.5 * x * (1 - tanh * tanh) * (scale * (1 + 3 * cubic * square)))


@_decomposes(aten._softmax_backward_data.default)
def _softmax_backward(gradient: Tensor, result: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    return result * (gradient - (gradient * result).sum(dim, keepdim=True))


@_decomposes(aten._log_softmax_backward_data.default)
def _log_softmax_backward(gradient: Tensor, result: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    return gradient - result.exp() * gradient.sum(dim, keepdim=True)


def _normalisation_gradient(gradient: Tensor, normalised: Tensor, inverse_deviation: Tensor, dims: list[int]) -> Tensor:
    """The gradient of x, given that of `(x - mean) * inverse_deviation`, whose statistics are over `dims`."""
    count = math.prod(normalised.shape[dim] for dim in dims)
    mean = gradient.sum(dims, keepdim=True) / count
    slope = (gradient * normalised).sum(dims, keepdim=True) / count
    return (gradient - mean - normalised * slope) * inverse_deviation


@_decomposes(aten.native_layer_norm_backward.default)
def _layer_norm_backward(
    gradient: Tensor, x: Tensor, shape: Sequence[int], mean: Tensor, inverse_deviation: Tensor, *rest: Any
) -> Any:
    weight, _, _ = rest
    rows, columns = range(x.dim() - len(shape)), list(range(x.dim() - len(shape), x.dim()))
    normalised = (x - mean) * inverse_deviation
    weighted = gradient if weight is None else gradient * weight
    x_gradient = _normalisation_gradient(weighted, normalised, inverse_deviation, columns)
    return x_gradient, _sum(gradient * normalised, rows), _sum(gradient, rows)


@_decomposes(aten._fused_rms_norm_backward.default)
def _rms_norm_backward(gradient: Tensor, x: Tensor, shape: Sequence[int], scale: Tensor, *rest: Any) -> Any:
    weight, _ = rest
    rows, columns = range(x.dim() - len(shape)), list(range(x.dim() - len(shape), x.dim()))
    normalised = x * scale
    weighted = gradient if weight is None else gradient * weight
    slope = (weighted * normalised).sum(columns, keepdim=True) / math.prod(shape)
    return (weighted - normalised * slope) * scale, _sum(gradient * normalised, rows)


@_decomposes(aten.native_group_norm_backward.default)
def _group_norm_backward(
    gradient: Tensor, x: Tensor, mean: Tensor, inverse_deviation: Tensor, weight: Tensor | None, *rest: Any
) -> Any:
    batch, channels, area, groups, _ = rest
    grouped = (batch, groups, channels // groups, area)
    gradient, inverse_deviation = gradient.reshape(grouped), inverse_deviation.view(batch, groups, 1, 1)
    normalised = (x.reshape(grouped) - mean.view(batch, groups, 1, 1)) * inverse_deviation
    weighted = gradient if weight is None else gradient * weight.reshape(groups, -1, 1)
    x_gradient = _normalisation_gradient(weighted, normalised, inverse_deviation, [2, 3]).reshape(x.shape)
    return x_gradient, (gradient * normalised).sum((0, 3)).flatten(), gradient.sum((0, 3)).flatten()


def _along_channels(vector: Tensor, x: Tensor) -> Tensor:
    return _widen(vector).reshape(-1, *[1] * (x.dim() - 2))  # type: ignore[no-any-return]


@_decomposes(aten.native_batch_norm.default, widen=False)
def _batch_norm_training(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
    running_mean, running_variance, _, momentum, epsilon = rest
    x, dims = _widen(x), [0, *range(2, x.dim())]
    count = math.prod(x.shape[dim] for dim in dims)
    variance, mean = torch.var_mean(x, dims, correction=0)
    inverse_deviation = (variance + epsilon).rsqrt()
    scale = inverse_deviation if weight is None else inverse_deviation * _widen(weight)
    result = (x - _along_channels(mean, x)) * _along_channels(scale, x)
    for running, current in ((running_mean, mean), (running_variance, variance * count / (count - 1))):
        if running is not None:
            running.copy_(momentum * current + (1 - momentum) * _widen(running))
    return result if bias is None else result + _along_channels(bias, x), mean, inverse_deviation


@_decomposes(aten.native_batch_norm_backward.default)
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


def _whole_factors(small: Sequence[Any], large: Sequence[Any], scales: Sequence[float | None]) -> list[int] | None:
    """How many times each size is repeated, if that is a fixed whole number."""
    factors = [layouts.estimate(after) // layouts.estimate(before) for before, after in zip(small, large, strict=True)]
    are_whole = layouts.same([size * factor for size, factor in zip(small, factors, strict=True)], large)
    return (
        factors
        if are_whole and all(scale in (None, factor) for scale, factor in zip(scales, factors, strict=False))
        else None
    )


@_decomposes(aten.upsample_nearest2d.default, widen=False)
def _upsample_nearest(x: Tensor, sizes: Sequence[Any], *scales: float | None) -> Any:
    if (factors := _whole_factors(x.shape[2:], sizes, scales)) is None:
        return NotImplemented
    return x[:, :, :, None, :, None].expand(-1, -1, -1, factors[0], -1, factors[1]).reshape(*x.shape[:2], *sizes)


@_decomposes(aten.upsample_nearest2d_backward.default)
def _upsample_nearest_backward(gradient: Tensor, sizes: Sequence[Any], shape: Sequence[Any], *scales: Any) -> Any:
    if (factors := _whole_factors(shape[2:], sizes, scales)) is None:
        return NotImplemented
    return gradient.reshape(*shape[:3], factors[0], shape[3], factors[1]).sum((3, 5))


def _self_attention(
    x: Tensor, heads: int, weights: Sequence[Tensor], mask: Tensor | None, mask_kind: int | None
) -> Tensor:
    projected = F.linear(x, weights[0], weights[1]).view(*x.shape[:2], 3, heads, x.shape[2] // heads)
    query, key, value = projected.permute(2, 0, 3, 1, 4).unbind()
    if mask is None:
        mixed = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)[0]
    else:  # unlike in the fused operator, a row that is all masked comes out as NaN
        hidden = (mask[:, None, None] if mask_kind == _PADDING_MASK else mask).bool()
        mixed = (query * query.shape[-1] ** -0.5 @ key.mT).masked_fill(hidden, -math.inf).softmax(-1) @ value
    return F.linear(mixed.transpose(1, 2).reshape(x.shape), weights[2], weights[3])


@_decomposes(aten._native_multi_head_attention.default, widen=False)
def _multi_head_attention(query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, *rest: Any) -> Any:
    """What `nn.MultiheadAttention` calls in inference."""
    *weights, mask, needs_weights, _, mask_kind = (*rest, *(None, True, True, None)[len(rest) - 4 :])
    if needs_weights or not query is key is value or query.device.type != "cpu" or 0 in query.shape:
        return NotImplemented
    return _self_attention(query, heads, weights, mask, mask_kind), None


@_decomposes(aten._transformer_encoder_layer_fwd.default, widen=False)
def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Any:
    """What `nn.TransformerEncoderLayer` calls in inference."""
    attention, (uses_gelu, norms_first, epsilon), norms, linears = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_kind = (*rest[15:], None, None)[:2]
    if x.device.type != "cpu" or 0 in x.shape:
        return NotImplemented
    blocks: tuple[Callable[[Tensor], Tensor], ...] = (
        lambda y: _self_attention(y, heads, attention, mask, mask_kind),
        lambda y: F.linear((F.gelu if uses_gelu else F.relu)(F.linear(y, *linears[:2])), *linears[2:]),
    )
    for block, (weight, bias) in zip(blocks, (norms[:2], norms[2:]), strict=True):
        norm = functools.partial(F.layer_norm, normalized_shape=(width,), weight=weight, bias=bias, eps=epsilon)
        x = x + block(norm(x)) if norms_first else norm(x + block(x))
    return x
