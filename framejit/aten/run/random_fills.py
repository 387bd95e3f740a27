"""Run time: fills new tensors with the very random numbers that eager draws."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from framejit.aten.run import _twister
from framejit.operators import traits

_LEAST_OWN_DRAWS = 3000  # fewer do not repay copying the generator's state
_STATE_BYTES = 5056


class RandomFill:
    """Calls an operator such as `normal_` on a new tensor. Which element gets which draw depends on its strides."""

    def __init__(self, op: OpOverload, options: Any, is_dense: bool) -> None:
        options = dict(options)
        self.stored_arguments = op, list(options.items()), is_dense  # for the disk cache
        self._op = op
        self._options = options
        self._is_dense = is_dense
        self._is_mask = op is torch.ops.aten.bernoulli_.float and is_dense and options["device"].type == "cpu"
        self.__name__ = traits(op).name
        # The kernel compiler allocates the tensor and calls this itself, if that is all there is to do.
        self.only_calls = op if is_dense and not self._is_mask and options["device"].type == "cpu" else None

    def __call__(self, sizes: Sequence[int], strides: Sequence[int], *args: Any, **kwargs: Any) -> torch.Tensor:
        tensor = torch.empty_strided(sizes, strides, **self._options)
        if not (self._is_mask and _draw_mask(tensor, *args)):
            self._op(tensor, *args, **kwargs)
        return tensor if self._is_dense else tensor.clone()


def _draw_mask(mask: torch.Tensor, probability: float = 0.5) -> bool:
    """Dropout's masks take ATen a sixth of a training step, one word at a time."""
    if mask.numel() < _LEAST_OWN_DRAWS or not 0 <= probability <= 1 or not _agrees_with_aten():
        return False
    return _twister.bernoulli(torch.default_generator, mask, mask.numel(), probability)


@functools.cache
def _agrees_with_aten() -> bool:
    """Another build of torch may draw in another way, as with MKL, or keep its state in another form."""
    ours, theirs = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    if len(ours.get_state()) != _STATE_BYTES:
        return False
    mask = torch.empty(_LEAST_OWN_DRAWS, dtype=torch.bool, device="cpu")
    expected = torch.empty_like(mask).bernoulli_(0.3, generator=theirs)
    _twister.bernoulli(ours, mask, len(mask), 0.3)
    return torch.equal(mask, expected) and torch.equal(ours.get_state(), theirs.get_state())
