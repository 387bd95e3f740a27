"""The C and C++ functions that torch's libraries export: its thread pool and its allocator."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

import torch

# In the order of the launcher's structs. Without the first group kernels run on one thread; without the second,
# tensors come from `torch.empty_strided`.
THREADING = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")
ALLOCATION = ("aoti_torch_empty_strided", "_Z16THPVariable_WrapRKN2at10TensorBaseE", "aoti_torch_delete_tensor_object")


@functools.cache
def _torch_library() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)


def torch_function_address(mangled_name: str) -> int | None:
    """The address of a C++ function that torch's libraries export, if they do."""
    function = getattr(_torch_library(), mangled_name, None)
    return None if function is None else ctypes.cast(function, ctypes.c_void_p).value


def addresses(names: tuple[str, ...]) -> list[int]:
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
    usable = all(addresses(ALLOCATION)) and _c_constant("aoti_torch_device_type_cpu") == 0
    return code if usable and code is not None else -1


def raw_stream_getter(device: torch.device) -> Callable[[], int]:
    """Gives the handle of the device's current CUDA stream, without making a `Stream` of it."""
    return functools.partial(torch._C._cuda_getCurrentRawStream, device.index)
