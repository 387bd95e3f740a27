"""Loads cubins and launches them through the CUDA driver's C API, so nothing of Triton's runs in a call."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any

import torch

from framejit.compiler.gpu import toolchain
from framejit.compiler.gpu.contract import TritonSource, too_large
from framejit.torch_internals.native import raw_stream_getter

_LIBRARY = "libcuda.so.1"
_MOST_PARAMETERS = 512  # CUDA allows a kernel 4 KB of them
_CONFIGURATION = "7IQ16x"  # a CUlaunchConfig: the grid, the block, shared bytes, the stream, and no attributes
_HIDDEN_PARAMETERS = "16x"  # Triton appends two pointers to scratch memory, which these kernels never use
_DEFAULT_SHARED_BYTES = 48 << 10
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # a CUfunction_attribute
_STREAM_NON_BLOCKING = 1
# The two functions that each launch calls get only pointers, which ctypes passes faster without a signature.
_SIGNATURES = {
    "cuInit": (c_uint,),
    "cuGetErrorString": (c_int, c_void_p),
    "cuDeviceGet": (c_void_p, c_int),
    "cuDevicePrimaryCtxRetain": (c_void_p, c_int),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (c_void_p,),
    "cuModuleLoadData": (c_void_p, c_char_p),
    "cuModuleGetFunction": (c_void_p, c_void_p, c_char_p),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuDriverGetVersion": (c_void_p,),
    "cuStreamCreate": (c_void_p, c_uint),
}


class _PerThread(threading.local):
    def __init__(self) -> None:
        """`values` holds a launch's configuration and then its parameters, to which `pointers` point."""
        values = ctypes.create_string_buffer(struct.calcsize(_CONFIGURATION) + 8 * _MOST_PARAMETERS)
        first = ctypes.addressof(values) + struct.calcsize(_CONFIGURATION)
        pointers = (c_void_p * _MOST_PARAMETERS)(*range(first, first + 8 * _MOST_PARAMETERS, 8))
        context = c_void_p()
        self.buffers = values, byref(values), byref(pointers), context, byref(context)


_thread = _PerThread()


class CudaGpu:
    """Modules stay loaded: a queued launch or somebody's CUDA graph may still need one."""

    def __init__(self, device: torch.device) -> None:
        properties: Any = torch.cuda.get_device_properties(device)
        self.device = device
        self.processors: int = properties.multi_processor_count
        self._capability = 10 * properties.major + properties.minor
        self._most_shared_bytes = properties.shared_memory_per_block_optin
        self._functions: dict[TritonSource, Callable[..., None]] = {}
        self._cuda = ctypes.CDLL(_LIBRARY)
        for name, signature in _SIGNATURES.items():
            getattr(self._cuda, name).argtypes = signature
        handle, context, version = c_int(), c_void_p(), c_int()
        self._check(self._cuda.cuInit(0))
        self._check(self._cuda.cuDeviceGet(byref(handle), device.index))
        self._check(self._cuda.cuDevicePrimaryCtxRetain(byref(context), handle))  # the context that torch uses
        self._context = context.value
        self._check(self._cuda.cuDriverGetVersion(byref(version)))
        self.kind = f"{properties.name}, driver {version.value}, {toolchain.VERSION}"

    def new_stream(self) -> torch.cuda.Stream:
        """One that nobody else has. torch hands out the same few in turn."""
        stream = c_void_p()
        self._call(self._cuda.cuStreamCreate, byref(stream), _STREAM_NON_BLOCKING)
        return torch.cuda.ExternalStream(stream.value, self.device)

    def load(self, sources: Sequence[TritonSource]) -> list[Callable[..., None]]:
        if missing := [source for source in dict.fromkeys(sources) if source not in self._functions]:
            for source, binary in zip(missing, toolchain.binaries(missing, self._capability), strict=True):
                self._functions[source] = self._load(source, binary)
        return [self._functions[source] for source in sources]

    def _load(self, source: TritonSource, binary: toolchain.Binary) -> Callable[..., None]:
        if binary.shared_bytes > self._most_shared_bytes:
            return too_large
        cuda, module, function = self._cuda, c_void_p(), c_void_p()
        self._call(cuda.cuModuleLoadData, byref(module), binary.cubin)
        self._call(cuda.cuModuleGetFunction, byref(function), module, source.name.encode())
        if binary.shared_bytes > _DEFAULT_SHARED_BYTES:
            self._call(cuda.cuFuncSetAttribute, function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.shared_bytes)
        codes = "".join("d" if parameter.type == "fp64" else "q" for parameter in source.parameters)
        pack, threads = struct.Struct(_CONFIGURATION + codes + _HIDDEN_PARAMETERS).pack_into, 32 * source.warps
        stream = raw_stream_getter(self.device)
        launch_kernel, read_context = cuda.cuLaunchKernelEx, cuda.cuCtxGetCurrent
        shared_bytes, context = binary.shared_bytes, self._context

        def launch(programs: int, *arguments: float) -> None:
            values, configuration, pointers, current, reference = _thread.buffers
            pack(values, 0, programs, 1, 1, threads, 1, 1, shared_bytes, stream(), *arguments)
            read_context(reference)
            if current.value != context:
                self._call(launch_kernel, configuration, function, pointers, None)
            elif status := launch_kernel(configuration, function, pointers, None):
                self._check(status)

        return launch

    def _call(self, function: Callable[..., int], *arguments: Any) -> None:
        """Call the driver in this device's context. The thread may have another device's, or none yet."""
        self._check(self._cuda.cuCtxPushCurrent_v2(self._context))
        try:
            self._check(function(*arguments))
        finally:
            self._cuda.cuCtxPopCurrent_v2(byref(c_void_p()))

    def _check(self, status: int) -> None:
        if status:
            message = c_char_p()
            self._cuda.cuGetErrorString(status, byref(message))
            raise RuntimeError(f"CUDA error: {message.value.decode() if message.value else status}")
