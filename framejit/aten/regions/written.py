"""The operands that a region writes to. Each is one more state of the region, which is copied back at its end.

A branch may leave one alone, and so may a loop. If that is an input of the graph, it must then keep its memory and its
version untouched. So the region also gives a flag for each such input, which tells whether it was written to.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import torch

from framejit.aten.record.functionalization import TapeStorage
from framejit.aten.record.recorder import Recorder
from framejit.support.higher_order import Subgraph
from framejit.torch_internals import autograd_state


class Written:
    def __init__(self, recorder: Recorder, operands: Sequence[Any], positions: Sequence[int]) -> None:
        self._memory, self._operands, self._positions = recorder.memory, operands, positions
        self._watched = [at for at in positions if self._storage(operands[at]).written_if is not True]
        self._counted: set[int] = set()  # a write through `.data` leaves the version as it is
        self.flag_count = len(self._watched)

    def run(self, subgraph: Subgraph, operands: Sequence[Any]) -> tuple[Sequence[Any], list[torch.Tensor]]:
        """The results of a subgraph on stand-ins for the operands, and its flags."""
        storages = [self._storage(operands[at]) for at in self._watched]
        for storage in storages:
            storage.written_if = False
        results = subgraph(*operands)
        self._counted.update(at for at in self._positions if autograd_state.version(operands[at]))
        return results, [as_flag(storage.written_if) for storage in storages]

    def copy_back(self, lasts: Sequence[torch.Tensor], flags: Sequence[torch.Tensor]) -> None:
        storages = [self._storage(self._operands[at]) for at in self._watched]
        earlier = [storage.written_if for storage in storages]
        for at, last in zip(self._positions, lasts, strict=True):
            tensor = self._operands[at]
            with contextlib.nullcontext() if at in self._counted else autograd_state.keeping_version(tensor):
                tensor.copy_(last)
        for storage, flag in zip(storages, map(operator.or_, flags, earlier), strict=True):
            storage.written_if = flag

    def _storage(self, tensor: torch.Tensor) -> TapeStorage:
        return self._memory.alias(tensor).storage


def as_flag(condition: torch.Tensor | bool) -> torch.Tensor:
    return torch.full((), condition, dtype=torch.bool, device="cpu") if isinstance(condition, bool) else condition
