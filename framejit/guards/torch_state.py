"""torch's thread and process settings that a trace depends on.

The evaluator calls a setting's C++ getter if torch exports it and it agrees with the Python one; otherwise the latter.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._C import DispatchKey
from torch._C._autograd import DeviceType
from torch.autograd import forward_ad

from framejit.guards import _evaluator
from framejit.torch_internals.dispatch import default_device
from framejit.torch_internals.native import torch_function_address
from framejit.torch_internals.tensor_layout import dtype_code

_FUNCTION_MODE = "a torch function mode"
_PRECISIONS = ("none", "ieee", "tf32", "bf16")


class _Setting(NamedTuple):
    name: str
    read: Callable[[], Any]
    getter: str = ""  # a mangled C++ name
    arguments: tuple[int, ...] = ()
    is_obstacle: bool = False  # nothing is traced while it is true

    def code(self) -> int:
        """The byte that the C++ getter should give."""
        value = self.read()
        if isinstance(value, torch.dtype):
            return dtype_code(value)
        return _PRECISIONS.index(value) if isinstance(value, str) else int(value)


def _key_setting(name: str, key: DispatchKey, *, excluded: bool = False, is_obstacle: bool = True) -> _Setting:
    read = (
        torch._C._dispatch_tls_is_dispatch_key_excluded if excluded else torch._C._dispatch_tls_is_dispatch_key_included
    )
    getter = f"_ZN3c104impl28tls_is_dispatch_key_{'ex' if excluded else 'in'}cludedENS_11DispatchKeyE"
    return _Setting(name, partial(read, key), getter, (key.value,), is_obstacle)


def _thread_settings() -> Iterator[_Setting]:
    yield _Setting("grad mode", torch.is_grad_enabled, "_ZN3c108GradMode10is_enabledEv")
    yield _Setting("inference mode", torch.is_inference_mode_enabled, "_ZN3c1013InferenceMode10is_enabledEv")
    yield _key_setting("running below autograd", DispatchKey.AutogradCPU, excluded=True, is_obstacle=False)
    modes = "_ZN2at4impl22PythonTorchFunctionTLS9stack_lenEv"
    yield _Setting(_FUNCTION_MODE, torch._C._len_torch_function_stack, modes, is_obstacle=True)
    yield _key_setting("a torch dispatch mode", DispatchKey.Python)
    yield _key_setting("a torch.func transform", DispatchKey.FuncTorchDynamicLayerFrontMode)
    yield _key_setting("torch.jit.trace", torch._C._parse_dispatch_key("Tracer"))  # type: ignore[arg-type]
    if torch.cuda.device_count() > 1:  # a graph names the device that "cuda" meant when it was traced
        yield _Setting(
            "the current CUDA device", lambda: torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        )


def _autocast_settings() -> Iterator[_Setting]:
    accelerator = torch.accelerator.current_accelerator()
    for kind in dict.fromkeys(["cpu", "cuda", accelerator.type if accelerator else "cpu"]):
        device = (getattr(DeviceType, kind.upper(), DeviceType.PrivateUse1).value,)
        enabled = "_ZN2at8autocast19is_autocast_enabledEN3c1010DeviceTypeE"
        dtype = "_ZN2at8autocast18get_autocast_dtypeEN3c1010DeviceTypeE"
        yield _Setting(f"autocast on {kind}", partial(torch.is_autocast_enabled, kind), enabled, device)
        yield _Setting(f"the autocast dtype on {kind}", partial(torch.get_autocast_dtype, kind), dtype, device)
    cache = "_ZN2at8autocast25is_autocast_cache_enabledEv"
    yield _Setting("the autocast cache", torch.is_autocast_cache_enabled, cache)


def _process_settings() -> Iterator[_Setting]:
    yield _Setting("the default dtype", torch.get_default_dtype, "_ZN3c1031get_default_dtype_as_scalartypeEv")
    find_context = torch_function_address("_ZN2at13globalContextEv")
    context = ctypes.CFUNCTYPE(ctypes.c_void_p)(find_context)() if find_context else None

    def of_context(name: str, read: Callable[[], Any], method: str, *arguments: int, types: str = "v") -> _Setting:
        getter = f"_ZNK2at7Context{len(method)}{method}E{types}" if context else ""
        return _Setting(name, read, getter, (context or 0, *arguments))

    yield of_context("deterministic algorithms", torch.are_deterministic_algorithms_enabled, "deterministicAlgorithms")
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled
    yield of_context("determinism's warn_only", warn_only, "deterministicAlgorithmsWarnOnly")
    yield of_context("torch.backends.mkldnn.enabled", torch._C._get_mkldnn_enabled, "userEnabledMkldnn")
    yield of_context("torch.backends.cudnn.enabled", torch._C._get_cudnn_enabled, "userEnabledCuDNN")
    cuda = torch.backends.cuda
    yield of_context("flash attention", cuda.flash_sdp_enabled, "userEnabledFlashSDP")
    yield of_context("math attention", cuda.math_sdp_enabled, "userEnabledMathSDP")
    yield of_context("memory-efficient attention", cuda.mem_efficient_sdp_enabled, "userEnabledMemEfficientSDP")
    yield of_context("cuDNN attention", cuda.cudnn_sdp_enabled, "userEnabledCuDNNSDP")
    yield of_context("overrideable attention", torch._C._get_overrideable_sdp_enabled, "userEnabledOverrideableSDP")
    # set_float32_matmul_precision sets both, but its own getter raises once either has been set alone.
    for backend, number in (("cuda", 1), ("mkldnn", 2)):
        read = partial(torch._C._get_fp32_precision_getter, backend, "matmul")
        types = "NS_14Float32BackendENS_9Float32OpE"
        yield of_context(f"the {backend} matmul precision", read, "float32Precision", number, 3, types=types)


def _getter(setting: _Setting) -> bytes | None:
    """A `Getter` of checks.h, if one works."""
    address = torch_function_address(setting.getter) if setting.getter else None
    arguments = (*setting.arguments, 0, 0, 0)[:3]
    if (
        address is None
        or ctypes.CFUNCTYPE(ctypes.c_uint8, *[ctypes.c_size_t] * 3)(address)(*arguments) != setting.code()
    ):
        return None
    return struct.pack("4P", address, *arguments)


def _install(settings: list[_Setting]) -> None:
    getters = [_getter(setting) for setting in settings]
    readers = [(_Setting.code, setting) for setting, getter in zip(settings, getters, strict=True) if getter is None]
    _evaluator.set_settings(
        b"".join(filter(None, getters)), (*readers, (vars(forward_ad).__getitem__, "_current_level"))
    )


_SETTINGS = [*_thread_settings(), *_autocast_settings(), *_process_settings()]
_install(_SETTINGS)
_SETTINGS.append(_Setting("forward-mode AD", lambda: forward_ad._current_level >= 0, is_obstacle=True))


class Snapshot(NamedTuple):
    codes: bytes  # what the evaluator compares
    values: tuple[Any, ...]
    default_device: torch.device | None  # not among the codes: it needs a guard of its own

    @property
    def obstacle(self) -> str | None:
        """What is active that keeps code from being traced."""
        active = [s.name for s, value in zip(_SETTINGS, self.values, strict=True) if s.is_obstacle and value]
        return next((name for name in active if name != _FUNCTION_MODE or self.default_device is None), None)

    def change_since(self, earlier: Snapshot) -> str:
        for setting, before, after in zip(_SETTINGS, earlier.values, self.values, strict=True):
            if before != after and setting.is_obstacle:
                return f"{setting.name} is {'now' if after > before else 'no longer'} active"
            if before != after:
                return f"{setting.name} changed from {before} to {after}"
        return "torch's settings changed"

    def __str__(self) -> str:
        return f"grad mode is {'on' if self.values[0] else 'off'}, and torch's other settings are unchanged"


def snapshot() -> Snapshot:
    return Snapshot(_evaluator.current_settings(), tuple(setting.read() for setting in _SETTINGS), default_device())
