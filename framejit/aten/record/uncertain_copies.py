"""`contiguous` and `reshape` are recorded for sizes above 1. Where data makes a size 1, eager may give a view."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import torch

from framejit.aten.record import layouts
from framejit.aten.record.functionalization import Alias, TapeStorage
from framejit.aten.record.tape import Tape
from framejit.aten.record.values import TapeValue, Unrecordable
from framejit.operators import has_size_from_data


class UncertainCopy(NamedTuple):
    source: TapeStorage
    copied: TapeValue  # what the source held
    copy: TapeStorage

    def require_unobservable(self, tape: Tape, visible: Collection[TapeStorage]) -> None:
        """Raises if a write to one of the two could show through the other."""
        later = tape.values[self.copy.initial.position + 1 :]
        is_read = any(operand.base is self.copied.base for value in later for operand in value.operands)
        is_shown = self.source in visible
        is_source_written = self.source.value is not self.copied
        if is_source_written or (self.copy.is_written and (is_read or is_shown)) or (is_shown and self.copy in visible):
            raise Unrecordable("whether a tensor is a copy or a view depends on data")


def may_be_a_view(source: Alias, memory_format: torch.memory_format | None) -> bool:
    """Whether eager may give a view in place of this `clone`, which is what `contiguous` and `reshape` call."""
    if memory_format in (None, torch.preserve_format) or not has_size_from_data(source.tensor):
        return False
    if memory_format is not torch.contiguous_format:
        return True
    return not layouts.is_dense(source.tensor) or bool(layouts.form_of(source.tensor))
