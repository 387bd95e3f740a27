"""The public functions that compile, mark and count."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable
from typing import Any, TypedDict, TypeVar, Unpack, get_args, overload

import torch

from framejit import jitted, sessions
from framejit.backends import native, resolve_backend
from framejit.frames.options import MOST_VERSIONS, OnMiss, Request
from framejit.module import OptimizedModule, wrap_module
from framejit.sessions import Session
from framejit.support import marks
from framejit.support.backend_contract import Backend, CompileFn
from framejit.support.records import Counters
from framejit.torch_internals import dynamo

Target = TypeVar("Target", bound=Callable[..., Any])

_NO_TARGET: Any = object()


class JitOptions(TypedDict, total=False):
    backend: str | CompileFn | Backend
    fullgraph: bool
    dynamic: bool | None
    verify: bool
    cuda_graphs: bool
    on_miss: OnMiss
    max_versions: int | None


@overload
def jit(target: Target, **options: Unpack[JitOptions]) -> Target: ...
@overload
def jit(**options: Unpack[JitOptions]) -> Callable[[Target], Target]: ...
def jit(
    target: Any = _NO_TARGET,
    *,
    backend: str | CompileFn | Backend = "native",
    fullgraph: bool = False,
    dynamic: bool | None = None,
    verify: bool = False,
    cuda_graphs: bool = False,
    on_miss: OnMiss = "compile",
    max_versions: int | None = None,
) -> Any:
    """Compile a function, method, `nn.Module` or other callable as it is called. Without a target, give a decorator.

    backend: a name from `list_backends()`, or `compile_fn(graph_module, example_inputs) -> callable`.
    fullgraph: raise `GraphBreakError` rather than run any part in CPython.
    dynamic: None makes a size or number symbolic once it changes; True does so from the start; False never does.
    verify: check each new graph against eager, and raise `VerificationError` if they differ.
    cuda_graphs: replay static graphs on CUDA tensors as CUDA graphs.
    on_miss: what a call with no compiled version does. "compile" waits for one. "background" runs in CPython while
        another thread compiles. "eager" runs in CPython and compiles nothing. "raise" raises `NotCompiledError`.
    max_versions: the most versions of one stretch of code. None allows more, the more of them are used again.
    """
    flags = {"fullgraph": fullgraph, "dynamic": dynamic, "verify": verify, "cuda_graphs": cuda_graphs}
    for name, value in flags.items():
        if not isinstance(value, bool) and (name, value) != ("dynamic", None):
            raise TypeError(f"{name} must be True or False{', or None' * (name == 'dynamic')}, not {value!r}")
    if cuda_graphs and backend != "native":
        raise ValueError("cuda_graphs is an option of the native backend: use backends.native(cuda_graphs=True)")
    _check_on_miss(on_miss)
    if max_versions is not None and type(max_versions) is not int:
        raise TypeError(f"max_versions must be an int or None, not {max_versions!r}")
    if max_versions is not None and not 1 <= max_versions <= MOST_VERSIONS:
        raise ValueError(f"max_versions must be between 1 and {MOST_VERSIONS}, not {max_versions}")
    resolve_backend(backend)  # an unknown name is an error now, not at the first call
    backend = _native_with_cuda_graphs() if cuda_graphs else backend
    request = Request(backend, fullgraph, dynamic, verify, on_miss, max_versions)
    return functools.partial(_jit, request=request) if target is _NO_TARGET else _jit(target, request)


def _check_on_miss(on_miss: object) -> None:
    if not isinstance(on_miss, str) or on_miss not in get_args(OnMiss):
        raise ValueError(f"on_miss must be one of {', '.join(map(repr, get_args(OnMiss)))}, not {on_miss!r}")


@functools.cache
def _native_with_cuda_graphs() -> Backend:
    """One object, since sessions are found by their backend's identity."""
    return native(cuda_graphs=True)


def _jit(target: Any, request: Request) -> Any:
    if isinstance(target, staticmethod | classmethod):
        return type(target)(_jit(target.__func__, request))
    target = unwrap(target, "jit")
    return wrap_module(target, request) if isinstance(target, torch.nn.Module) else jitted.jit_callable(target, request)


def unwrap(target: Any, caller: str) -> Callable[..., Any]:
    """The callable without its jit, if it has one."""
    if isinstance(target, OptimizedModule):
        return target._framejit_original
    if isinstance(target, jitted.JittedCallable):
        target = target.__wrapped__
    if isinstance(target, types.MethodType) and isinstance(target.__func__, jitted.JittedCallable):
        return types.MethodType(target.__func__.__wrapped__, target.__self__)
    if not callable(target):
        accepted = "a function, a method, an nn.Module or another callable"
        raise TypeError(f"framejit.{caller} takes {accepted}, not {type(target).__name__}")
    plain: Callable[..., Any] = target
    return plain


def session_of(target: Any) -> Session | None:
    if isinstance(target, OptimizedModule):
        return target._framejit_session
    if isinstance(target, types.MethodType):
        is_of_module = isinstance(target.__self__, OptimizedModule)
        return session_of(target.__func__) or (session_of(target.__self__) if is_of_module else None)
    if isinstance(target, torch.nn.Module):
        return session_of(target.forward)
    session: Session | None = target._framejit_runner if isinstance(target, jitted.JittedCallable) else None
    return session


def require_session(target: Any, caller: str) -> Session:
    if (session := session_of(target)) is None:
        raise TypeError(f"framejit.{caller} takes what framejit.jit returned; {sessions.name_of(target)} is not jitted")
    return session


@overload
def disable(target: Target) -> Target: ...
@overload
def disable() -> Callable[[Target], Target]: ...
def disable(target: Any = _NO_TARGET) -> Any:
    """A version of the callable or module that always runs in CPython, with all that it calls."""
    if target is _NO_TARGET:
        return disable
    if isinstance(target, staticmethod | classmethod):
        return type(target)(disable(target.__func__))
    target = unwrap(target, "disable")
    return wrap_module(target, None) if isinstance(target, torch.nn.Module) else marks.disabled(target)


def mark_dynamic(x: torch.Tensor, dim: int) -> None:
    """Compile for any size of this dimension, from the first call that gets `x`."""
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"framejit.mark_dynamic takes a tensor, not {type(x).__name__}")
    if not -x.ndim <= operator.index(dim) < x.ndim:
        raise IndexError(f"dimension {dim} is out of range for a tensor with {x.ndim} dimensions")
    vars(x)[marks.DYNAMIC_DIMS] = tuple(sorted({*dynamo.dynamic_dims(x), dim % x.ndim}))


def set_on_miss(target: Callable[..., Any], on_miss: OnMiss) -> None:
    """Change what a jitted callable does with a call that has no compiled version, as after a warm-up."""
    _check_on_miss(on_miss)
    require_session(target, "set_on_miss").set_on_miss(on_miss)


def wait(target: Callable[..., Any], timeout: float | None = None) -> bool:
    """Wait until the background has compiled what this callable's calls so far have missed.

    Gives False if `timeout` seconds pass first. Raises what the compile would have raised in the call itself.
    """
    return require_session(target, "wait").wait(timeout)


def stats(target: Callable[..., Any] | None = None) -> Counters:
    """The counts so far for one jitted callable, or for the whole process."""
    return sessions.totals() if target is None else require_session(target, "stats").counters()


def reset() -> None:
    """Forget all compiled code, counts and reports in this process. The disk cache stays."""
    sessions.reset_all()
