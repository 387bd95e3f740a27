"""The one list of torch's switches that can change a result. Guards check them all, and caches are keyed by them.

A switch is read through its C++ getter if torch exports one that agrees with the Python getter.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import struct
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._C._autograd import DeviceType
from torch.autograd import forward_ad

from framejit.torch_internals import _switch_reader
from framejit.torch_internals.native import torch_function_address
from framejit.torch_internals.tensor_layout import dtype_code

_C: Any = torch._C
_PRECISIONS = ("none", "ieee", "tf32", "bf16")
_find_context = torch_function_address("_ZN2at13globalContextEv")
_CONTEXT = ctypes.CFUNCTYPE(ctypes.c_void_p)(_find_context)() if _find_context else 0


class Returns(enum.IntEnum):
    """What a C++ getter gives."""

    BYTE = 0
    COUNT = 1  # only whether it is above 1 matters
    ORDER = 2  # an array of attention backends
    FLUSHING = 3  # there is no getter: the processor is asked


class Switch(NamedTuple):
    name: str
    read: Callable[[], Any]
    getter: str = ""  # a mangled C++ name
    arguments: tuple[int, ...] = ()
    returns: Returns = Returns.BYTE
    write: Callable[[Any], Any] | None = None  # for those that a rerun of a graph puts back
    is_obstacle: bool = False  # nothing is traced while it is true

    def native_getter(self) -> bytes | None:
        """A `Getter` of switch_reader.h, if one works."""
        address = torch_function_address(self.getter) if self.getter and _CONTEXT else None
        if address is None and self.returns is not Returns.FLUSHING:
            return None
        getter = struct.pack("5P", self.returns, address or 0, *(*self.arguments, 0, 0, 0)[:3])
        return getter if struct.unpack("I", _switch_reader.read(getter, ())) == (_native_code(self.read()),) else None


def _native_code(value: Any) -> int | None:
    if isinstance(value, torch.dtype):
        return dtype_code(value)
    if isinstance(value, str):
        return _PRECISIONS.index(value) if value in _PRECISIONS else None
    if isinstance(value, list):
        return sum(backend << 4 * place for place, backend in enumerate(value)) if len(value) == 5 else None
    return value.count(False) if isinstance(value, tuple) else int(value)


def _python_code(switch: Switch) -> int:
    value = switch.read()
    return value if isinstance(value, int) else zlib.crc32(repr(value).encode())


class Reader(NamedTuple):
    """Reads some switches at once, as bytes that are equal if and only if the switches are."""

    getters: bytes
    readers: tuple[tuple[Callable[[Any], int], Any], ...]

    @staticmethod
    def of(switches: Iterable[Switch]) -> Reader:
        getters = {switch: switch.native_getter() for switch in switches}
        readers = [_DIRECT.get(switch, (_python_code, switch)) for switch in getters if getters[switch] is None]
        return Reader(b"".join(filter(None, getters.values())), tuple(readers))

    def __call__(self) -> bytes:
        return _switch_reader.read(*self)


def flushes_subnormals() -> bool:
    """`torch.set_flush_denormal`. It holds for the thread's own arithmetic too, and so for folded constants."""
    return sys.float_info.min / 2 == 0


def fills_empty_tensors() -> bool:
    return bool(_C._get_deterministic_algorithms() and _C._get_deterministic_fill_uninitialized_memory())


def _dispatch_key(name: str, key: str, *, excluded: bool = False, is_obstacle: bool = True) -> Switch:
    query, parsed = f"tls_is_dispatch_key_{'ex' if excluded else 'in'}cluded", _C._parse_dispatch_key(key)
    read, getter = partial(getattr(_C, f"_dispatch_{query}"), parsed), f"_ZN3c104impl28{query}ENS_11DispatchKeyE"
    return Switch(name, read, getter, (parsed.value,), is_obstacle=is_obstacle)


def _of_context(name: str, read: Callable[[], Any], method: str, write: Any = None) -> Switch:
    return Switch(name, read, f"_ZNK2at7Context{len(method)}{method}Ev", (_CONTEXT,), write=write)


def _precision(backend: str, operator: str) -> Switch:
    """`set_float32_matmul_precision` and `allow_tf32` set these, but their own getters raise once one is set alone."""
    getter = "_ZNK2at7Context16float32PrecisionENS_14Float32BackendENS_9Float32OpE"
    backends, operators = ("generic", "cuda", "mkldnn"), ("all", "conv", "rnn", "matmul")
    arguments = _CONTEXT, backends.index(backend), operators.index(operator)
    read = partial(_C._get_fp32_precision_getter, backend, operator)
    return Switch(f"the {backend} {operator} precision", read, getter, arguments)


def _autocast(kind: str) -> Iterator[Switch]:
    device = (getattr(DeviceType, kind.upper(), DeviceType.PrivateUse1).value,)
    for name, read, write, method in (
        ("autocast", torch.is_autocast_enabled, torch.set_autocast_enabled, "19is_autocast_enabled"),
        ("the autocast dtype", torch.get_autocast_dtype, torch.set_autocast_dtype, "18get_autocast_dtype"),
    ):
        getter = f"_ZN2at8autocast{method}EN3c1010DeviceTypeE"
        yield Switch(f"{name} on {kind}", partial(read, kind), getter, device, write=partial(write, kind))


def _attention(name: str, key: str, method: str) -> Switch:
    read, write = getattr(_C, f"_get_{key}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{key}")
    return _of_context(f"{name} attention", read, f"userEnabled{method}SDP", write)


def _current_gpu() -> int:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def gpu_switches(count: int) -> Iterator[Switch]:
    """ATen reads these on each call, but a CUDA graph keeps the kernels that they chose."""
    if count > 1:  # a graph names the device that "cuda" meant when it was traced
        yield Switch("the current CUDA device", _current_gpu)
    if count:
        yield from (_precision("cuda", "conv"), _precision("cuda", "rnn"))
        for name, key, method in (
            ("deterministic cuDNN", "cudnn_deterministic", "deterministicCuDNN"),
            ("cuDNN's benchmark mode", "cudnn_benchmark", "benchmarkCuDNN"),
            ("float16 sums in cuBLAS", "cublas_allow_fp16_reduced_precision_reduction", "allowFP16ReductionCuBLAS"),
            ("bfloat16 sums in cuBLAS", "cublas_allow_bf16_reduced_precision_reduction", "allowBF16ReductionCuBLAS"),
            ("float16 accumulation in cuBLAS", "cublas_allow_fp16_accumulation", "allowFP16AccumulationCuBLAS"),
            ("FlashAttention 3", "fa3_sdp_enabled", "userEnabledFA3SDP"),
            ("FlashAttention 4", "fa4_sdp_enabled", "userEnabledFA4SDP"),
        ):
            if (read := getattr(_C, f"_get_{key}", None)) is not None:
                yield _of_context(name, read, method)


GRAD_MODE = Switch("grad mode", torch.is_grad_enabled, "_ZN3c108GradMode10is_enabledEv")
_FUNCTION_STATE = "_ZN2at4impl22PythonTorchFunctionTLS"
FUNCTION_MODE = Switch(
    "a torch function mode", _C._len_torch_function_stack, f"{_FUNCTION_STATE}9stack_lenEv", is_obstacle=True
)
_FORWARD_AD = Switch("forward-mode AD", lambda: forward_ad._current_level >= 0, is_obstacle=True)
_DIRECT = {_FORWARD_AD: (vars(forward_ad).__getitem__, "_current_level")}  # with no Python frame
_accelerator = torch.accelerator.current_accelerator()
_DEVICES = dict.fromkeys(["cpu", "cuda", _accelerator.type if _accelerator else "cpu"])

AUTOCAST = [switch for kind in _DEVICES for switch in _autocast(kind)]
ATTENTION_BACKENDS = [
    _attention("flash", "flash", "Flash"),
    _attention("math", "math", "Math"),
    _attention("memory-efficient", "mem_efficient", "MemEfficient"),
    _attention("cuDNN", "cudnn", "CuDNN"),
    _attention("overrideable", "overrideable", "Overrideable"),
]
# What decides the operators that a call turns into.
_MODES = [
    Switch("inference mode", torch.is_inference_mode_enabled, "_ZN3c1013InferenceMode10is_enabledEv"),
    _dispatch_key("running below autograd", "AutogradCPU", excluded=True, is_obstacle=False),
    FUNCTION_MODE,
    Switch("`__torch_function__`", _C._get_torch_function_state, f"{_FUNCTION_STATE}18get_disabled_stateEv"),
    _dispatch_key("a torch dispatch mode", "Python"),
    _dispatch_key("a torch.func transform", "FuncTorchDynamicLayerFrontMode"),
    _dispatch_key("torch.jit.trace", "Tracer"),
    _FORWARD_AD,
    *AUTOCAST,
    Switch("the autocast cache", torch.is_autocast_cache_enabled, "_ZN2at8autocast25is_autocast_cache_enabledEv"),
]
# What decides the kernel that an operator runs, and so its result's dtype, strides or values.
_KERNELS = [
    GRAD_MODE,
    Switch(
        "the default dtype",
        torch.get_default_dtype,
        "_ZN3c1031get_default_dtype_as_scalartypeEv",
        write=torch.set_default_dtype,
    ),
    Switch(
        "use of several threads", lambda: torch.get_num_threads() > 1, "_ZN2at15get_num_threadsEv", (), Returns.COUNT
    ),
    Switch("flushing of subnormal numbers", flushes_subnormals, "", (), Returns.FLUSHING, torch.set_flush_denormal),
    _of_context("deterministic algorithms", _C._get_deterministic_algorithms, "deterministicAlgorithms"),
    _of_context(
        "determinism's warn_only", _C._get_deterministic_algorithms_warn_only, "deterministicAlgorithmsWarnOnly"
    ),
    _of_context(
        "fill_uninitialized_memory",
        _C._get_deterministic_fill_uninitialized_memory,
        "deterministicFillUninitializedMemory",
    ),
    _of_context("torch.backends.mkldnn.enabled", _C._get_mkldnn_enabled, "userEnabledMkldnn", _C._set_mkldnn_enabled),
    _of_context("torch.backends.cudnn.enabled", _C._get_cudnn_enabled, "userEnabledCuDNN", _C._set_cudnn_enabled),
    _of_context("NNPACK", _C._get_nnpack_enabled, "userEnabledNNPACK", _C._set_nnpack_enabled),
    *ATTENTION_BACKENDS,
    _of_context(
        "half precision in math attention",
        _C._get_math_sdp_allow_fp16_bf16_reduction,
        "allowFP16BF16ReductionMathSDP",
        _C._set_math_sdp_allow_fp16_bf16_reduction,
    ),
    Switch(
        "the order of attention backends",
        _C._get_sdp_priority_order,
        "_ZN2at7Context16sDPPriorityOrderEv",
        (_CONTEXT,),
        Returns.ORDER,
        _C._set_sdp_priority_order,
    ),
    _precision("cuda", "matmul"),
    _precision("mkldnn", "matmul"),
    *gpu_switches(torch.cuda.device_count()),
]
ALL = [*_KERNELS, *_MODES]
WRITABLE = [switch for switch in ALL if switch.write is not None]

all_codes = Reader.of(ALL)
kernel_codes = Reader.of(_KERNELS)


def all_are_native() -> bool:
    return all(switch.native_getter() for switch in ALL if switch.getter)


def read(switches: Sequence[Switch]) -> list[Any]:
    return [switch.read() for switch in switches]


@contextlib.contextmanager
def applied(switches: Sequence[Switch], values: Sequence[Any]) -> Iterator[None]:
    """Most are shared by all threads, so only those that differ are touched."""
    with contextlib.ExitStack() as undo:
        for switch, value in zip(switches, values, strict=True):
            if (before := switch.read()) != value:
                assert switch.write is not None
                undo.callback(switch.write, before)
                switch.write(value)
        yield


@contextlib.contextmanager
def keeping_autocast() -> Iterator[None]:
    """For a graph that may stop halfway, before it has set autocast back."""
    with contextlib.ExitStack() as undo:
        for switch in AUTOCAST:
            assert switch.write is not None
            undo.callback(switch.write, switch.read())
        yield
