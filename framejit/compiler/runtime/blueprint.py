"""A program for the launcher as data, with nothing in it that holds only for one process."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from framejit.compiler.runtime import _launcher
from framejit.torch_internals import autograd_state, native
from framejit.torch_internals.bindings import NativeFunction
from framejit.torch_internals.tensor_layout import dtype_code


class Code(Protocol):
    """Machine code, which stays loaded while something refers to it."""

    key: str  # in the disk cache
    address: int


class Allocator(NamedTuple):
    dtype: torch.dtype
    device: torch.device


class Prediction(NamedTuple):
    """The dtype that a call's result is expected to have."""

    dtype: torch.dtype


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
        for slot, loaded in self.code.items():
            slots[slot] = loaded.address
        code, arguments, launches = (array("i", table) for table in (self.instructions, self.arguments, self.launches))
        tables = code.tobytes(), arguments.tobytes(), launches.tobytes(), slots.tobytes()
        constants = (*map(_linked, self.constants), *self.code.values())
        skipped_keys = autograd_state.SKIPPED_KEYS if self.calls_torch and all(native.key_guard_addresses()) else 0
        program = _launcher.Program(*tables, constants, self.input_count, self.object_count, skipped_keys)
        return autograd_state.below_autograd(program) if self.calls_torch and not skipped_keys else program


def _linked(constant: object) -> object:
    if isinstance(constant, Allocator):
        return functools.partial(torch.empty_strided, dtype=constant.dtype, device=constant.device)
    if isinstance(constant, Prediction):
        return dtype_code(constant.dtype), functools.partial(_conformed, constant.dtype)
    return constant.find() if isinstance(constant, NativeFunction) else constant


def _conformed(dtype: torch.dtype, tensor: torch.Tensor, sizes: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """For a result that is unlike its prediction: puts its elements where kernels will look for them."""
    if tensor.dtype is not dtype or tensor.shape != sizes:
        raise RuntimeError(f"an operator gave {tensor.dtype} {list(tensor.shape)}, not {dtype} {list(sizes)}")
    if all(a == b or size < 2 for a, b, size in zip(tensor.stride(), strides, sizes, strict=False)):
        return tensor.resolve_neg()
    return tensor.new_empty_strided(sizes, strides).copy_(tensor)
