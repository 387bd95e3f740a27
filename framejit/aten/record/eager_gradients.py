"""Under a dispatch mode, some of autograd's formulas take a path for tensor subclasses. These give eager's result.

Eager's paths look at the data, and so treat zeros, infinities and NaNs in another way.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from framejit.aten.record import layouts
from framejit.aten.record.builder import Builder
from framejit.aten.record.values import Unrecordable
from framejit.torch_internals import autograd_state

# Takes the recorder, what the node saved by name, the gradient that it has given, and those that it was given.
Correction = Callable[..., Tensor]
_corrections: dict[str, Correction] = {}  # by the name of an autograd node


@contextlib.contextmanager
def following_eager(recorder: Builder, nodes: Iterable[Any]) -> Iterator[None]:
    """Corrects what these nodes give while a backward is recorded."""
    with contextlib.ExitStack() as hooks:
        for node in nodes:
            if (correction := _corrections.get(node.name())) is not None:
                hooks.enter_context(node.register_hook(functools.partial(_correct, correction, recorder, node)))
        yield


def _correct(correction: Correction, recorder: Builder, node: Any, given: Any, taken: Any) -> tuple[Any]:
    saved = functools.partial(autograd_state.saved_argument, node)
    return (None if given[0] is None else correction(recorder, saved, given[0], *taken).to(given[0].dtype),)


def _corrects(names: str) -> Callable[[Correction], Correction]:
    def register(correction: Correction) -> Correction:
        _corrections.update(dict.fromkeys(names.split(), correction))
        return correction

    return register


def _attains(x: Tensor, value: Tensor) -> Tensor:
    return (x == value) | (x.isnan() & value.isnan())


@_corrects("MaxBackward1 MinBackward1 MedianBackward0 NanmedianBackward0")
def _selected(recorder: Builder, saved: Any, given: Tensor, gradient: Tensor) -> Tensor:
    """On the CPU, eager fills in the selected elements. A product with a mask would spread an infinity as NaN."""
    return torch.where(_attains(saved("self"), saved("result")), given, 0) if given.is_cpu else given


@_corrects("ProdBackward0 ProdBackward1")
def _product(recorder: Builder, saved: Any, given: Tensor, gradient: Tensor) -> Tensor:
    """With no zero anywhere, eager divides the result by each element."""
    x, result, dim = saved("self").to(gradient.dtype), saved("result"), saved("dim")
    if x.dim() == 0:
        return given
    if dim is not None and not saved("keepdim"):
        dim -= 2**64 * (dim >= 2**63)  # autograd shows it unsigned
        gradient, result = gradient.unsqueeze(dim), result.unsqueeze(dim)
    zeros = (x == 0).sum()
    if dim is None and not torch.is_grad_enabled():
        given = torch.where(zeros > 1, 0, given)
    return torch.where(zeros == 0, gradient * (result / torch.where(zeros == 0, x, 1)).conj(), given)


@_corrects("CumprodBackward0")
def _running_product(recorder: Builder, saved: Any, given: Tensor, gradient: Tensor) -> Tensor:
    """The path for subclasses also takes quadratic time."""
    if torch.is_grad_enabled():
        return given
    x, dim = saved("self").to(gradient.dtype), saved("dim")
    values = [recorder.value_of(item) for item in (gradient, x, dim - 2**64 * (dim >= 2**63), saved("result"))]
    example = layouts.dense(recorder.shapes, x, range(x.dim()))
    return recorder.allocate_results(recorder.tape.add(cumprod_backward, values, {}, example))  # type: ignore[no-any-return]


@torch.no_grad()
def cumprod_backward(*arguments: Any) -> Tensor:
    return torch.ops.aten.cumprod_backward(*arguments).clone(memory_format=torch.contiguous_format)  # type: ignore[no-any-return]


@_corrects("LinalgDetBackward0")
def _determinant(recorder: Builder, saved: Any, given: Tensor, *gradients: Any) -> Tensor:
    if torch.is_grad_enabled():
        raise Unrecordable("eager chooses the second derivative of a determinant by whether the matrix is singular")
    return given
