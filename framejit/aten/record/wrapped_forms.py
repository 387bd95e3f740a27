"""The form in which a gradient that is a wrapper subclass passes from stage to stage: as the plain tensors inside it.

Autograd only fixes a gradient's shape. Its class, or its placement on a mesh, is known once it arrives.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from framejit.aten.record import layouts
from framejit.torch_internals import wrappers
from framejit.torch_internals.tensor_layout import is_plain_gradient


class WrappedForm(NamedTuple):
    structure: wrappers.Structure
    parts: tuple[tuple[Any, ...], ...]  # the sizes, strides, dtype and device of each


def is_wrapped(gradient: torch.Tensor) -> bool:
    """A jagged gradient has the rows of its tensor, so only its values are passed, in a plain tensor's form."""
    return wrappers.has_parts(gradient) and not wrappers.is_jagged(type(gradient))


def parts_of(gradient: torch.Tensor) -> list[torch.Tensor]:
    return wrappers.plain_parts(wrappers.values_of(gradient))


def form_of(gradient: torch.Tensor) -> Any:
    if not is_wrapped(gradient):
        return layouts.form_of(wrappers.values_of(gradient))
    structure, parts = wrappers.take_apart(gradient)
    return WrappedForm(structure, tuple((part.shape, part.stride(), part.dtype, part.device) for part in parts))


def can_take(gradient: torch.Tensor) -> bool:
    """Whether compiled code can read a real gradient."""
    return all(map(is_plain_gradient, parts_of(wrappers.arrived(gradient))))


def form_of_real(gradient: torch.Tensor, usual: Any) -> Any:
    if is_wrapped(gradient):
        return form_of(gradient)
    return layouts.form_if_dense(wrappers.values_of(gradient), () if type(usual) is WrappedForm else usual)


def suits(given: Any, expected: Any) -> bool:
    """A plain gradient can be copied into any order."""
    return expected is None or given == expected or type(given) is type(expected) is tuple


def laid_out(gradient: torch.Tensor, form: Any) -> Sequence[torch.Tensor]:
    parts = parts_of(gradient)
    return parts if type(form) is WrappedForm else [layouts.in_order(parts[0], list(form))]
