"""Guard programs, and the cache that picks a compiled segment by them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import torch

from framejit.guards import _evaluator, wording
from framejit.guards._evaluator import SegmentCache
from framejit.guards.instructions import Assembler, pack
from framejit.guards.kinds import Guard
from framejit.guards.sources import Source

__all__ = ["GuardProgram", "SegmentCache", "memory_overlaps"]


class GuardProgram(_evaluator.Program):
    """`program(*slots)` gives the values of `outputs`, or None if a guard fails.

    It keeps neither guards nor sources, and holds objects weakly where it can. Once one dies, it `is_dead`.
    """

    __slots__ = ("_labels",)
    _labels: list[str | None]

    def __new__(cls, guards: Sequence[Guard], outputs: Sequence[Source]) -> Self:
        assembler = Assembler()
        # The assembler knows sources by their ids, so all must stay alive until it is done.
        guards, outputs = list(guards), list(outputs)
        for guard in guards:
            assembler.add(guard)
        registers = pack(map(assembler.register, outputs))
        program = super().__new__(cls, tuple(assembler.instructions), registers, assembler.deaths)
        program._labels = assembler.labels
        return program

    def describe(self) -> list[str]:
        """Each guard, as a condition in the user's names."""
        return wording.Wording(self.instructions, self._labels).conditions()

    def progress(self, slots: Sequence[Any], copies: dict[int, Any]) -> float:
        """The share of the instructions that pass. `copies` stand in for the objects with those ids."""
        passed, _ = self.run_to_failure(copies, *slots)
        return 0 if self.is_dead else (passed + 1) / (len(self.instructions) + 1)

    def explain(self, *slots: Any, copies: dict[int, Any] | None = None) -> str:
        """Why these slots fail, in the user's names."""
        passed, registers = self.run_to_failure(copies or {}, *slots)
        if passed < len(self.instructions):
            return wording.Wording(self.instructions[: passed + 1], self._labels).failure(passed, registers)
        return "an object that it was compiled for has been freed" if self.is_dead else "no guard fails"


def memory_overlaps(written: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> bool:
    """What `MemoryOverlapIs` checks, for plain tensors. Each should be given once."""
    return _evaluator.tensors_meet((*written, *others), len(written))
