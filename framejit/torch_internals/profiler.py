"""torch's profiler: its labelled ranges, and the legacy interface, which starts quickly and loads no Kineto."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C import _autograd, _profiler

ENABLED_FLAG = "_is_profiler_enabled"  # a global variable of `torch.autograd.profiler`
FastRange = _profiler._RecordFunctionFast

Result = TypeVar("Result")

_current_thread = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
is_running = _autograd._profiler_enabled
record_operators = _autograd._enable_record_function


def start() -> None:
    no_extras = (False,) * 5
    config = _profiler.ProfilerConfig(_profiler.ProfilerState.CPU, *no_extras, _profiler._ExperimentalConfig())
    _autograd._enable_profiler_legacy(config)
    setattr(torch.autograd.profiler, ENABLED_FLAG, True)


def stop() -> list[list[Any]]:
    """The events of each thread."""
    setattr(torch.autograd.profiler, ENABLED_FLAG, False)
    return _autograd._disable_profiler_legacy()


def unobserved(function: Callable[..., Result], /, *args: Any) -> Result:
    """Call `function` out of sight of the profiler's tracer of Python stacks.

    That keeps pointers into the names of the code that it sees, and a compile makes code that does not last.
    """
    if not getattr(torch.autograd.profiler, ENABLED_FLAG):
        return function(*args)
    thread = ctypes.c_void_p(_current_thread())
    ctypes.pythonapi.PyThreadState_EnterTracing(thread)
    try:
        return function(*args)
    finally:
        ctypes.pythonapi.PyThreadState_LeaveTracing(thread)


def is_builtin(event: Any) -> bool:
    """Whether the dispatcher or a `FastRange` opened it."""
    return bool(event.scope() == _profiler.RecordScope.FUNCTION.value)


def in_range(name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with FastRange(name):
        return function(*args, **kwargs)


@functools.cache
def ended_range() -> Any:
    """A record of `record_function` that may be ended again at no cost."""
    record = torch.ops.profiler._record_function_enter_new("")
    torch.ops.profiler._record_function_exit._RecordFunction(record)
    return record
