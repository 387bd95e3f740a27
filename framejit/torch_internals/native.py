"""The C and C++ functions that torch's libraries export: its thread pool and its allocator."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable

import torch

# In the order of the launcher's structs. Without the first group kernels run on one thread; without the second,
# tensors come from `torch.empty_strided`; without the third, a Python function keeps autograd out of ATen's calls.
_THREADING = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")
_ALLOCATION = ("aoti_torch_empty_strided", "_Z16THPVariable_WrapRKN2at10TensorBaseE", "aoti_torch_delete_tensor_object")
_KEY_GUARD = tuple(f"_ZN3c104impl23ExcludeDispatchKeyGuard{name}" for name in ("C1ENS_14DispatchKeySetE", "D1Ev"))
_ALLOCATOR_MESSAGES = ("DefaultCPUAllocator", "std::bad_alloc", "could not allocate memory")
_SOFT_PAUSE = 1


@functools.cache
def _torch_library() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)


def torch_function_address(mangled_name: str) -> int | None:
    """The address of a C++ function that torch's libraries export, if they do."""
    return _address(_torch_library(), mangled_name)


def _address(library: ctypes.CDLL | None, name: str) -> int | None:
    function = getattr(library, name, None)
    return None if function is None else ctypes.cast(function, ctypes.c_void_p).value


def openmp_function_address(name: str) -> int | None:
    return _address(_openmp_library(), name)


def threading_addresses() -> list[int]:
    return _all_or_zeros([*map(openmp_function_address, _THREADING)])


def allocation_addresses() -> list[int]:
    return _all_or_zeros([*map(torch_function_address, _ALLOCATION)])


@functools.cache
def key_guard_addresses() -> list[int]:
    return _all_or_zeros([*map(torch_function_address, _KEY_GUARD)])


def _all_or_zeros(addresses: list[int | None]) -> list[int]:
    return [address if address and all(addresses) else 0 for address in addresses]


@functools.cache
def lapack_routines() -> dict[str, int]:
    """The addresses of those that eager factors matrices with, or none if this build of torch hides one."""
    found = {name: _address(_torch_library(), name) for name in ("sgetrf_", "dgetrf_", "spotrf_", "dpotrf_")}
    return {name: address for name, address in found.items() if address and all(found.values())}


@functools.cache
def _openmp_library() -> ctypes.CDLL | None:
    """The runtime whose thread count is torch's. A preloaded one takes the place of the one that torch comes with."""
    threads = torch.get_num_threads()
    for library in (ctypes.CDLL(None), _torch_library()):
        if hasattr(library, "omp_set_num_threads") and library.omp_get_max_threads() == threads:
            library.omp_set_num_threads(threads + 1)  # for this thread only
            is_torchs = torch.get_num_threads() != threads
            library.omp_set_num_threads(threads)
            if is_torchs:
                return library
    return None


def _c_constant(name: str) -> int | None:
    address = torch_function_address(name)
    return None if address is None else int(ctypes.CFUNCTYPE(ctypes.c_int32)(address)())


@functools.cache
def allocator_code(dtype: torch.dtype) -> int:
    """The number by which the launcher allocates a CPU tensor of this dtype directly, or -1 if it cannot."""
    code = _c_constant("aoti_torch_dtype_" + str(dtype).removeprefix("torch."))
    usable = all(allocation_addresses()) and _c_constant("aoti_torch_device_type_cpu") == 0
    return code if usable and code is not None else -1


def raw_stream_getter(device: torch.device) -> Callable[[], int]:
    """Gives the handle of the device's current CUDA stream, without making a `Stream` of it."""
    return functools.partial(torch._C._cuda_getCurrentRawStream, device.index)


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU torch raises a plain RuntimeError."""
    is_allocators = type(error) is RuntimeError and any(text in str(error) for text in _ALLOCATOR_MESSAGES)
    return is_allocators or isinstance(error, MemoryError | torch.OutOfMemoryError)


def pool_ender() -> int:
    """The address of the function that ends the calling thread's pool, or 0. Only GNU OpenMP has or needs one."""
    is_gnu = torch_function_address("__kmpc_fork_call") is None
    return (is_gnu and openmp_function_address("omp_pause_resource_all")) or 0


def _end_thread_pool() -> None:
    """GNU OpenMP hangs in a child whose parent has used threads, and kernels use them for more than ATen does.

    The next parallel region starts them again.
    """
    if torch.get_num_threads() > 1 and (address := pool_ender()):
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(address)(_SOFT_PAUSE)


os.register_at_fork(before=_end_thread_pool)
