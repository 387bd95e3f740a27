"""Orders a backward graph so that each checkpointed block is computed again only when its turn comes."""

from __future__ import annotations

from collections.abc import Sequence

from framejit.aten.record.values import TapeValue
from framejit.support.nested import reachable, tensors_in


def recomputed_late(body: list[TapeValue], inputs: Sequence[TapeValue]) -> list[TapeValue]:
    """In program order all blocks would come first, and hold at once the memory that the checkpoints are to save."""
    newest = max((value.position for value in inputs), default=0)  # in a backward, that of a gradient
    blocks = (value for value in body if value.position < newest and value.origin.checkpoint is not None)
    if not (waiting := {value for value in blocks if tensors_in(value.example) and not value.effect}):
        return body
    ordered = []
    for value in [value for value in body if value not in waiting]:
        needed = sorted(reachable([value], lambda x: waiting.intersection(x.operands)), key=lambda x: x.position)
        waiting.difference_update(needed)
        ordered += needed
    return ordered + sorted(waiting, key=lambda value: value.position)
