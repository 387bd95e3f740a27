"""The private parts of a tensor, and tensors that have metadata but no data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

TensorBase: Any = torch._C.TensorBase  # the C class that has a tensor's methods
FunctionContext: Any = torch._C._FunctionBase  # and the one that has the fields of a custom Function's `ctx`


class Wrapper(torch.Tensor):
    """A tensor without data. Its operators go to the `__torch_dispatch__` of a subclass."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


def make_wrapper(
    kind: type[Wrapper], sizes: Sequence[Any], strides: Sequence[Any], offset: Any, dtype: torch.dtype, device: Any
) -> Any:
    return torch.Tensor._make_wrapper_subclass(kind, sizes, strides, offset, dtype=dtype, device=device, storage_size=0)


def share_storage(wrapper: Wrapper, base: torch.Tensor) -> None:
    torch._functionalize_unsafe_set(wrapper, base)


def set_geometry(wrapper: Wrapper, sizes: Sequence[Any], strides: Sequence[Any], offset: Any) -> None:
    with torch._C._DisableTorchDispatch():
        set_storage = torch.ops.aten.set_.source_Storage_storage_offset
        set_storage._op_dk(torch._C.DispatchKey.Meta, wrapper, wrapper.untyped_storage(), offset, sizes, strides)


def set_lazy_bits(tensor: torch.Tensor, conjugate: bool, negative: bool) -> None:
    torch._C._set_conj(tensor, conjugate)
    torch._C._set_neg(tensor, negative)


def has_symbolic_sizes(tensor: torch.Tensor) -> bool:
    return tensor._has_symbolic_sizes_strides


def is_from_data(size: Any) -> bool:
    """Whether it is a symbolic integer that has no value until the graph runs."""
    return isinstance(size, torch.SymInt) and size.node.hint is None
