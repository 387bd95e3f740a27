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


class TritonSource(NamedTuple):
    """Python functions over `tl` and `libdevice`. The one called `name` is the kernel."""

    name: str
    text: str
    parameters: tuple[Parameter, ...]
    warps: int
    stages: int = 1  # how many iterations of a loop have their loads in flight


def too_large(programs: int, *arguments: float) -> None:
    """What a kernel is loaded as, if it needs more shared memory than the GPU has."""
    raise RuntimeError("a generated kernel needs more shared memory than this GPU has")


class Gpu(Protocol):
    @property
    def device(self) -> torch.device: ...

    @property
    def processors(self) -> int:
        """How many streaming multiprocessors there are to keep busy."""

    @property
    def kind(self) -> str:
        """Names the model and the software that runs it."""

    def new_stream(self) -> torch.cuda.Stream: ...

    def load(self, sources: Sequence[TritonSource]) -> list[Callable[..., None]]:
        """For each source, `function(programs, *arguments)`, which takes addresses as ints."""
