"""A program for the launcher as data, with nothing in it that holds only for one process."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from framejit.compiler.runtime import _launcher
from framejit.torch_internals.autograd_state import below_autograd


class Code(Protocol):
    """Machine code, which stays loaded while something refers to it."""

    key: str  # in the disk cache
    address: int


class Allocator(NamedTuple):
    dtype: torch.dtype
    device: torch.device


class Snippet(NamedTuple):
    """A step that runs in Python. Its source defines `make(*constants)`, which returns the step."""

    source: str
    constants: tuple[Any, ...]


class Blueprint(NamedTuple):
    instructions: Sequence[int]
    arguments: Sequence[int]  # the slots that the launches read
    launches: Sequence[int]
    slots: Sequence[int]  # their first values
    code: Mapping[int, Code]  # by the slot for its address
    constants: Sequence[Any]
    input_count: int
    object_count: int
    calls_torch: bool

    def link(self) -> Callable[..., tuple[Any, ...]]:
        slots = array("q", self.slots)
        for slot, code in self.code.items():
            slots[slot] = code.address
        tables = [array("i", table).tobytes() for table in (self.instructions, self.arguments, self.launches)]
        constants = (*map(_linked, self.constants), *self.code.values())
        instructions, arguments, launches = tables
        program = _launcher.Program(
            instructions, arguments, launches, slots.tobytes(), constants, self.input_count, self.object_count
        )
        return below_autograd(program) if self.calls_torch else program


def _linked(constant: object) -> object:
    if isinstance(constant, Allocator):
        return functools.partial(torch.empty_strided, dtype=constant.dtype, device=constant.device)
    return _maker(constant.source)(*constant.constants) if isinstance(constant, Snippet) else constant


@functools.lru_cache(maxsize=1024)
def _maker(source: str) -> Callable[..., object]:
    namespace: dict[str, Any] = {"view": _view, "check": _check, "laid_out": _laid_out}
    exec(compile(source, "<framejit call>", "exec"), namespace)
    return namespace["make"]  # type: ignore[no-any-return]


def _view(base: torch.Tensor, sizes: tuple[int, ...], strides: tuple[int, ...], offset: int) -> torch.Tensor:
    return torch.as_strided(base, sizes, strides, base.storage_offset() + offset)


def _check(tensor: torch.Tensor, dtype: torch.dtype, sizes: tuple[int, ...]) -> None:
    """Inferred metadata is only a prediction."""
    if tensor.dtype is not dtype or tensor.shape != sizes:
        raise RuntimeError(f"an operator gave {tensor.dtype} {list(tensor.shape)}, not {dtype} {list(sizes)}")


def _laid_out(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """The tensor, with its elements where kernels will look for them."""
    tensor = tensor.resolve_neg()
    actual = tensor.stride()
    if actual == strides or all(a == b or size < 2 for a, b, size in zip(actual, strides, tensor.shape, strict=True)):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
