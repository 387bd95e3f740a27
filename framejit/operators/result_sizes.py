"""The sizes of results, for operators on whose symbolic sizes FakeTensor would guard although no result changes.

For a convolution it asks which of ATen's kernels will run, and for resizing it fixes the sizes outright. The commonest
operators have a rule too, because FakeTensor takes milliseconds over each call with symbolic sizes. A rule takes
the operator's arguments, and gives the sizes of each result, or None to leave the call to FakeTensor. Dtypes, errors
and the order of strides come from eager's kernel. Every symbolic size involved is then guarded to be above 1.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from framejit.support.nested import tensors_in

Sizes = list[Sequence[Any]]
Ints = Sequence[int]


def _is_row_major(tensor: Tensor) -> bool:
    """Unlike `is_contiguous`, it looks at dims of size 1, which can ask for channels last."""
    spans = [*(size * stride for size, stride in zip(tensor.shape[1:], tensor.stride()[1:], strict=True)), 1]
    return all(stride == span for stride, span in zip(tensor.stride(), spans, strict=True))


def _all_kernels_agree(input: Tensor, weight: Tensor, *options: Any) -> bool:
    """Whether ATen's convolution kernels all give the result one layout. Some of them know no channels last."""
    numbers = [input.shape[1], *weight.shape, *(number for option in options for number in option)]
    if not (input.is_cpu and input.dim() == weight.dim() and all(type(number) is int for number in numbers)):
        return False
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if input.dim() <= 4 and input.dtype is torch.float32 and has_onednn:
        return True
    return _is_row_major(input) and _is_row_major(weight)


def _convolution(
    input: Tensor, weight: Tensor, bias: Any, stride: Ints, padding: Ints, dilation: Ints, *rest: Any
) -> Sizes | None:
    transposed, extra, groups = rest
    if input.dim() < 3 or not _all_kernels_agree(input, weight, stride, padding, dilation, extra, [groups]):
        return None
    sizes = [input.shape[0], weight.shape[1] * groups if transposed else weight.shape[0]]
    for dim, (size, taps) in enumerate(zip(input.shape[2:], weight.shape[2:], strict=True)):
        step, border, spacing, more = (option[dim % len(option)] for option in (stride, padding, dilation, extra))
        reach = spacing * (taps - 1) + 1 - 2 * border
        sizes.append((size - 1) * step + reach + more if transposed else (size - reach) // step + 1)
    return [sizes]


def _convolution_backward(gradient: Tensor, input: Tensor, weight: Tensor, bias_sizes: Any, *rest: Any) -> Sizes | None:
    return [input.shape, weight.shape, gradient.shape[1:2]] if _all_kernels_agree(input, weight) else None


def _resized(input: Tensor, output_size: Sequence[Any], *options: Any) -> Sizes | None:
    return [(*input.shape[:2], *output_size)]


def _resized_backward(gradient: Tensor, output_size: Any, input_size: Sequence[Any], *options: Any) -> Sizes | None:
    return [input_size]


def _grouped_product(left: Tensor, right: Tensor, offsets: Tensor | None = None, *options: Any) -> Sizes | None:
    """Its meta rule knows only bfloat16. The kernel pads rows to 16 bytes, so only whole ones have plain strides."""
    if not left.is_cpu or offsets is None or right.shape[-1] * right.element_size() % 16 or left.dim() != 2:
        return None
    return [(*offsets.shape[: right.dim() == 2], left.shape[0], right.shape[-1])]


def _is_same(first: Any, second: Any) -> bool:
    """Whether two sizes are written alike. It adds no guard."""
    one, other = (size if type(size) is int else size.node.expr for size in (first, second))
    return bool(one == other)


def _has_steady_order(tensor: Tensor) -> bool:
    """Whether its strides compare with one another in the same way for all sizes above 1."""
    dims = list(zip(tensor.shape, tensor.stride(), strict=True))
    spans = [size * stride for size, stride in dims if not _is_same(size, 1)]
    # A stride that is an int must lie inside every dim that grows.
    growing = [stride for size, stride in dims if type(size) is not int and type(stride) is int and stride]
    return all(
        stride <= min(growing, default=stride) if type(stride) is int else any(_is_same(stride, span) for span in spans)
        for _, stride in dims
    )


def broadcast(*arguments: Any) -> Sizes | None:
    """The rule of every pointwise operator that makes one new tensor."""
    tensors, sizes = tensors_in(arguments), []
    for column in itertools.zip_longest(*(reversed(tensor.shape) for tensor in tensors), fillvalue=1):
        size, *others = [size for size in column if not _is_same(size, 1)] or [1]
        if not all(_is_same(size, other) for other in others):
            return None
        sizes.append(size)
    return [sizes[::-1]] if all(map(_has_steady_order, tensors)) else None


def _product(left: Tensor, right: Tensor, *options: Any) -> Sizes | None:
    return [(left.shape[0], right.shape[1])] if _is_same(left.shape[1], right.shape[0]) else None


def _product_with_bias(bias: Tensor, left: Tensor, right: Tensor, *options: Any) -> Sizes | None:
    return _product(left, right) if bias.dim() == 1 and _is_same(bias.shape[0], right.shape[1]) else None


def _joined(tensors: Sequence[Tensor], dim: int = 0) -> Sizes | None:
    """An empty vector may stand among tensors of any shape, and is left out."""
    first, *others = [tensor for tensor in tensors if tensor.dim() > 1 or not _is_same(tensor.shape[0], 0)]
    sizes, dim = list(first.shape), dim % first.dim()
    for other in others:
        if not all(_is_same(*pair) for at, pair in enumerate(zip(sizes, other.shape, strict=True)) if at != dim):
            return None
        sizes[dim] += other.shape[dim]
    return [sizes] if all(map(_has_steady_order, tensors)) else None


RESIZING = frozenset(
    [
        *(f"{name}{rank}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
        *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
        *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa"),
    ]
)
# By the operator's name. They are for its default overload.
RULES: dict[str, Callable[..., Sizes | None]] = {
    "_grouped_mm": _grouped_product,
    "addmm": _product_with_bias,
    "cat": _joined,
    "mm": _product,
    "hardshrink_backward": broadcast,  # these two lack the tag of pointwise operators
    "softshrink_backward": broadcast,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    **dict.fromkeys(RESIZING, _resized),
    **{f"{name}_backward": _resized_backward for name in RESIZING},
}
