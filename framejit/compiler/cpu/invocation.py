"""What the runtime needs to know to call one generated function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.index import Index
from framejit.compiler.ops import ScalarArgument
from framejit.compiler.schedule import Launch, Pointer

Argument: TypeAlias = "Pointer | Index | ScalarArgument"  # read in the kernel as PTR, I64 and F64


class Invocation(NamedTuple):
    name: str  # for the profiler
    key: str  # everything that `write` depends on, besides the target
    write: Callable[[KernelFunction], None]  # called only if no code is cached under the key
    arguments: Sequence[Argument]


def launch_arguments(launch: Launch) -> list[Argument]:
    """In the order in which a `Scope` reads them."""
    return [*launch.pointers, *launch.sizes, *launch.scalars]
