"""Stand-ins for composite functions whose C++ would fix symbolic sizes, so that each new length would compile again.

Each returns NotImplemented for a call that it does not cover, or that eager would refuse.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from framejit.support.dtypes import FLOATS, REALS
from framejit.support.nested import tensors_in
from framejit.torch_internals import functions, transforms
from framejit.torch_internals.tensors import has_symbolic_sizes

aten = torch.ops.aten


def _one(option: Any) -> Any:
    return option[0] if isinstance(option, list | tuple) and len(option) == 1 else option


_AVERAGE_OPTIONS = ((0,), (False, True), (False, True))  # padding, ceil_mode, count_include_pad
_MAX_OPTIONS = ((0,), (1,), (False, True))  # padding, dilation, ceil_mode


def _global_pool(
    adaptive: Callable[..., Tensor],
    count: int,
    harmless: tuple[tuple[int, ...], ...],
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    *options: Any,
) -> Any:
    """As in `avg_pool2d(x, x.shape[2:])`, whose window would be fixed. `harmless` lists what each option may be."""
    window = list(kernel_size) if isinstance(kernel_size, list | tuple) else [kernel_size] * count
    if torch.SymInt not in map(type, window) or stride or len(window) != count or input.dim() - count not in (1, 2):
        return NotImplemented
    if len(options) > len(harmless) or not all(
        type(option) is type(values[0]) and option in values for option, values in zip(options, harmless, strict=False)
    ):
        return NotImplemented
    is_whole = input.dtype in REALS and input.numel() > 0 and list(input.shape[-count:]) == window
    return adaptive(input, (1,) * count) if is_whole else NotImplemented


def _average_of_rows(input: Tensor, sizes: Sequence[int]) -> Any:
    """`adaptive_avg_pool1d` would take a mean, whose gradient has other strides."""
    return aten._adaptive_avg_pool2d(input.unsqueeze(-2), (1, *sizes)).squeeze(-2)


def _max_pool1d(
    input: Tensor, kernel_size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Any:
    """It serves fixed sizes too: eager has a kernel with contiguous results, which it never uses for an example."""
    whole = _global_pool(functional.adaptive_max_pool1d, 1, _MAX_OPTIONS, input, kernel_size, stride, padding, dilation)
    if whole is not NotImplemented:
        return whole
    window, step, margin, gap = options = [*map(_one, (kernel_size, stride or kernel_size, padding, dilation))]
    if input.dim() not in (2, 3) or input.dtype not in REALS or any(type(option) is not int for option in options):
        return NotImplemented
    if min(window, step, gap) < 1 or not 0 <= margin <= window // 2:
        return NotImplemented
    if 0 in input.shape[-2:] or input.shape[-1] + 2 * margin <= gap * (window - 1):
        return NotImplemented
    pooled = torch.max_pool2d(input.unsqueeze(-2), (1, window), (1, step), (0, margin), (1, gap), ceil_mode).squeeze(-2)
    has_derivative = (input.requires_grad and torch.is_grad_enabled()) or transforms.is_forward_mode_open()
    return pooled.contiguous() if input.is_cpu and not has_derivative else pooled


def _take_along_dim(input: Tensor, indices: Tensor, dim: Any = None) -> Any:
    rank = input.dim()
    if type(dim) is not int or not -rank <= dim < rank or (indices.dim(), indices.dtype) != (rank, torch.int64):
        return NotImplemented
    sizes = [-1] * rank
    for at, (own, other) in enumerate(zip(input.shape, indices.shape, strict=True)):
        if at != dim % rank and own != other:
            if own != 1 and other != 1:
                return NotImplemented
            sizes[at] = own * other
    input, indices = input.expand(sizes), indices.expand(sizes)
    return input.gather(dim, indices % input.shape[dim])


def _masked_select(input: Tensor, mask: Tensor) -> Any:
    """Only its backward fixes the sizes."""
    if mask.dtype is not torch.bool or not (input.requires_grad and torch.is_grad_enabled()) or input.dim() == 0:
        return NotImplemented
    input, mask = torch.broadcast_tensors(input, mask)
    return input[mask]


def _stft(input: Tensor, length: Any, hop: Any, width: Any, window: Any, normalized: bool, *options: Any) -> Any:
    """Its wrapper in Python has padded the input, and gives every argument."""
    is_one_sided, is_complex, *alignment = options
    if is_one_sided is False or not is_complex or any(alignment) or type(length) is not int or window is None:
        return NotImplemented
    hop, width = length // 4 if hop is None else hop, length if width is None else width
    if input.dim() not in (1, 2) or input.dtype not in FLOATS or window.dtype != input.dtype:
        return NotImplemented
    if not (hop > 0 and 0 < width <= length <= input.shape[-1]) or window.shape != (width,):
        return NotImplemented
    left = (length - width) // 2
    window = functional.pad(window, (left, length - width - left)) if width < length else window
    return torch.fft.rfft(input.unfold(-1, length, hop) * window, norm="ortho" if normalized else None).mT


_STAND_INS: dict[Any, Callable[..., Any]] = {
    torch.avg_pool1d: functools.partial(_global_pool, _average_of_rows, 1, _AVERAGE_OPTIONS),
    functional.avg_pool2d: functools.partial(_global_pool, aten._adaptive_avg_pool2d, 2, _AVERAGE_OPTIONS),
    functional.avg_pool3d: functools.partial(_global_pool, aten._adaptive_avg_pool3d, 3, _AVERAGE_OPTIONS),
    torch.max_pool2d: functools.partial(_global_pool, functional.adaptive_max_pool2d, 2, _MAX_OPTIONS),
    torch.masked_select: _masked_select,
    torch.Tensor.masked_select: _masked_select,
    torch.max_pool1d: _max_pool1d,
    torch.take_along_dim: _take_along_dim,
    torch.Tensor.take_along_dim: _take_along_dim,
    functions.STFT: _stft,
}


def call_for_any_size(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if (stand_in := _STAND_INS.get(function)) is None:
        return NotImplemented
    is_needed = stand_in is _max_pool1d or any(map(has_symbolic_sizes, tensors_in((args, kwargs))))
    try:
        inspect.signature(stand_in).bind(*args, **kwargs)
    except TypeError:  # as for `out=`
        return NotImplemented
    return stand_in(*args, **kwargs) if is_needed else NotImplemented
