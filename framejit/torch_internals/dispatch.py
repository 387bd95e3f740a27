"""The adapter to torch's dispatcher, for modes that see each operator of a call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

_COMPOSITE_KEY = torch._C.DispatchKey.CompositeImplicitAutograd

function_mode_count = torch._C._len_torch_function_stack
function_modes_apply = torch._C._is_torch_function_mode_enabled  # there are some, and they are not switched off
without_torch_function = torch._C.DisableTorchFunction
python_dispatcher = torch._C._EnablePythonDispatcher  # has torch use its Python versions of operators


class active:
    """Send this thread's operators to `mode.__torch_dispatch__`, and keep the user's saved-tensor hooks from examples.

    A mode need not be a TorchDispatchMode, which is slow to enter, sets process-wide flags and imports Dynamo.
    """

    def __init__(self, mode: Any) -> None:
        self._mode = mode

    def __enter__(self) -> None:
        self._was_tracing = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
        torch._C._push_on_torch_dispatch_stack(self._mode)

    def __exit__(self, *exception: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)
        torch._C._autograd._saved_tensors_hooks_set_tracing(self._was_tracing)


@contextlib.contextmanager
def paused(mode: Any) -> Iterator[None]:
    """Takes the innermost mode off for a while."""
    torch._C._pop_torch_dispatch_stack(None)
    try:
        yield
    finally:
        torch._C._push_on_torch_dispatch_stack(mode)


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Takes off the user's dispatch and function modes."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(without_torch_function())
        while torch._C._len_torch_dispatch_stack():
            stack.callback(torch._C._push_on_torch_dispatch_stack, torch._C._pop_torch_dispatch_stack(None))
        yield


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    was_tracing = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(was_tracing)


@contextlib.contextmanager
def only_kernels() -> Iterator[None]:
    """No transform, mode, autocast or autograd comes between a call and its kernel."""
    with (
        temporarily_clear_interpreter_stack(),
        _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext(),
        torch._C.DisableTorchFunction(),
        torch._C._DisablePythonDispatcher(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


def is_composite(op: OpOverload) -> bool:
    """Whether it is defined by other operators, and has no kernel of its own."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    is_registered = torch._C._dispatch_has_kernel(op.name())
    return is_registered and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")


def decompose(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Call the operators that a composite one is made of, as eager does."""
    try:
        return op._op_dk(_COMPOSITE_KEY, *args, **kwargs)
    except RuntimeError as error:
        has_python_version = _COMPOSITE_KEY in op.py_kernels
        if not (has_python_version and needs_static_sizes(error) and has_exact_python_version(op, args)):
            raise
    return op.py_kernels[_COMPOSITE_KEY](*args, **kwargs)


def needs_static_sizes(error: BaseException | None) -> bool:
    """Whether torch's C++ has refused a symbolic size."""
    return "symbolic sizes/strides" in str(error) or "expected to contain only concrete integers" in str(error)


def has_exact_python_version(function: Any, args: Sequence[Any]) -> bool:
    """torch's Python versions of the resizing operators round integers in another way, and accept empty images."""
    resizes = getattr(function, "__name__", "").lstrip("_").startswith(("upsample_", "interpolate"))
    if not (resizes and args):
        return True
    return args[0].is_floating_point() and all(type(size) is not int or size for size in args[0].shape)


def default_device() -> torch.device | None:
    """The device of `torch.set_default_device`, if that is the only function mode."""
    mode = torch._C._get_function_stack_at(0) if function_mode_count() == 1 and function_modes_apply() else None
    return mode.device if mode is not None and type(mode).__module__ == "torch.utils._device" else None


def takes_default_device(function: Any) -> bool:
    from torch.utils._device import _device_constructors  # which `set_default_device` has imported

    return function in _device_constructors()


@contextlib.contextmanager
def intercepting(mode: Any) -> Iterator[None]:
    """Like `active`, for real tensors. Modes that were entered in the block may outlast it."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        later = []
        while (top := torch._C._pop_torch_dispatch_stack(None)) is not mode:
            later.append(top)
        for top in reversed(later):
            torch._C._push_on_torch_dispatch_stack(top)
