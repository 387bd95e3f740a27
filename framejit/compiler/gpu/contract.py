"""Where generated source meets what runs it: a GPU, or Triton's interpreter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch

# Triton can be told that an address, in bytes, or a size is a multiple of this. Only then are accesses vectorised.
MULTIPLE = 16


class Parameter(NamedTuple):
    name: str
    type: str  # as Triton spells it: "*fp32", "i64" or "fp64", so each takes eight bytes
    is_multiple: bool = False


class Source(NamedTuple):
    """Python functions over `tl` and `libdevice`. The one called `name` is the kernel."""

    name: str
    text: str
    parameters: tuple[Parameter, ...]
    warps: int


class Gpu(Protocol):
    @property
    def device(self) -> torch.device: ...

    @property
    def processors(self) -> int:
        """How many streaming multiprocessors there are to keep busy."""

    def load(self, sources: Sequence[Source]) -> list[Callable[..., None]]:
        """For each source, `function(programs, *arguments)`, which takes addresses as ints."""
