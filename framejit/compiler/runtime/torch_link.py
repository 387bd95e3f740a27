"""The private parts of torch that the runtime uses: its thread pool, allocator, profiler and dispatch keys."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

import torch

from framejit.compiler.runtime import _launcher
from framejit.torch_internals.tensor_layout import torch_function_address

# In the order of the launcher's structs. Without the first group kernels run on one thread; without the second,
# tensors come from `torch.empty_strided`.
_THREADING = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")
_ALLOCATION = ("aoti_torch_empty_strided", "_Z16THPVariable_WrapRKN2at10TensorBaseE", "aoti_torch_delete_tensor_object")


def _addresses(names: tuple[str, ...]) -> list[int]:
    """All of them, or zeros."""
    found = [torch_function_address(name) or 0 for name in names]
    return found if all(found) else [0] * len(names)


def _c_constant(name: str) -> int | None:
    address = torch_function_address(name)
    return None if address is None else int(ctypes.CFUNCTYPE(ctypes.c_int32)(address)())


@functools.cache
def allocator_code(dtype: torch.dtype) -> int:
    """The number by which the launcher allocates a CPU tensor of this dtype directly, or -1 if it cannot."""
    code = _c_constant("aoti_torch_dtype_" + str(dtype).removeprefix("torch."))
    usable = all(_addresses(_ALLOCATION)) and _c_constant("aoti_torch_device_type_cpu") == 0
    return code if usable and code is not None else -1


_AUTOCAST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
for _device in ("CUDA", "XPU", "MPS", "HPU", "PrivateUse1"):
    _AUTOCAST_KEYS = _AUTOCAST_KEYS.add(getattr(torch._C.DispatchKey, f"Autocast{_device}"))


def below_autograd(function: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """The operators that it calls record no history, bump no version counter and are not autocast."""
    without_autograd, without = torch._C._AutoDispatchBelowADInplaceOrView, torch._C._ExcludeDispatchKeyGuard

    def run(*inputs: Any) -> tuple[Any, ...]:
        with without_autograd(), without(_AUTOCAST_KEYS):
            return function(*inputs)

    return run


_launcher.connect(
    struct.pack("4P", *_addresses(_THREADING)),
    struct.pack("3P", *_addresses(_ALLOCATION)),
    torch.get_num_threads,
    vars(torch.autograd.profiler),
    "_is_profiler_enabled",
    torch._C._profiler._RecordFunctionFast,
)
