"""What shape inference gives back, and how it refuses."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import torch

# A guard keeps an int input below this in magnitude if it starts so.
SMALL_INT = 1 << 31

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool


class CannotInfer(Exception):
    """The call's result cannot be predicted, perhaps because eager would raise. `__cause__` has the detail."""


class NeedsData(CannotInfer):
    """The answer depends on the contents of a tensor."""


class Inferred(NamedTuple):
    """What one call on example values does."""

    value: Any  # where eager returns an argument itself, so does this
    written: tuple[torch.Tensor, ...] = ()  # example tensors whose data it overwrites, declared or not
    reshaped: tuple[torch.Tensor, ...] = ()  # example tensors whose sizes or strides it changes, as `t_` does
    fallible: bool = False  # it can raise, depending on the data
    random: bool = False  # it draws from a global generator
    data_dependent: bool = False  # a size or number in `value` is known only once it runs
    heavy: bool = False  # it has a matrix product or the like
    irreversible: bool = False  # it has an effect outside its arguments and results, as an in-place collective does
    collective: Any = None  # the first functional collective among its operators


class SymbolSource(NamedTuple):
    """Where a symbol's value is found when guards are checked."""

    key: Hashable  # as given to `ShapeContext.tensor` or `ShapeContext.number`
    part: Literal["size", "stride", "value"]
    dim: int = 0
