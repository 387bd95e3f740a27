"""Frees a tensor that has grown, as by `self.keys = torch.cat([self.keys, new], -2)`, before its graph has finished.

A segment's effects follow its graph, so the old keys and values of every layer would live beside the new ones. But an
old tensor is the start of its successor. Once that is written, the old one becomes a view of it, and its own memory is
freed. Its values are the same, so the graph can still fail and be replayed.

The front end calls `lend` on tensors that its effects will drop, and the back end calls `hand_over`.
"""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Sequence
from typing import Any

import torch

FEWEST_TENSORS = 3  # with fewer, eager holds as much
_LEAST_BYTES = 1 << 20
_ORIGINAL = "framejit_original"
# Its dict, the tuple given to `lend`, its alias, `compress` and the call that counts; and one owner in C++.
_OUR_REFERENCES = (6,)
_TensorBase: Any = torch._C.TensorBase


def lend(originals: tuple[torch.Tensor, ...]) -> Sequence[torch.Tensor]:
    """Aliases for the graph to take. The frames on the way hold those, so the originals' references can be counted."""
    if originals[0].nbytes * len(originals) < _LEAST_BYTES or not getattr(sys, "_is_gil_enabled", lambda: True)():
        return originals
    aliases = [original.data for original in originals]
    for alias, original in zip(aliases, originals, strict=True):
        alias.__dict__[_ORIGINAL] = (original,)
    return aliases


def hand_over(inputs: Sequence[torch.Tensor], successors: Sequence[torch.Tensor]) -> None:
    """Each input is the start of its successor, and the graph has finished reading it."""
    for alias, successor in zip(inputs, successors, strict=True):
        if original := alias.__dict__.get(_ORIGINAL):
            alias.data = successor.as_strided(alias.shape, successor.stride())
            # Only functions written in C run from the count to the write, so no other thread takes it in between.
            references = map(operator.add, map(sys.getrefcount, original), map(_TensorBase._use_count, original))
            unshared = itertools.compress(original, map(operator.eq, references, _OUR_REFERENCES))
            any(map(setattr, unshared, ("data",), (alias,)))
