"""Backends by name: the bundled ones, registered ones, and those of installed packages."""

from __future__ import annotations

from typing import TYPE_CHECKING

from framejit.backends.bundled import BUNDLED
from framejit.support.backend_contract import Backend, CompileFn

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints

ENTRY_POINT_GROUP = "framejit.backends"

_backends = {backend.name: backend for backend in BUNDLED}


def register_backend(
    name: str, compile_fn: CompileFn, *, symbolic_sizes: bool = False, transactional: bool = False
) -> None:
    """Make `compile_fn(graph_module, example_inputs) -> callable` available as `jit(..., backend=name)`.

    Registering a name again replaces the earlier backend for callables jitted from then on.
    """
    if not isinstance(name, str):
        raise TypeError(f"a backend's name must be a str, not {type(name).__name__}")
    if not callable(compile_fn):
        raise TypeError(f"backend {name!r} must be a callable of (graph_module, example_inputs), not {compile_fn!r}")
    if any(name == backend.name for backend in BUNDLED):
        raise ValueError(f"{name!r} is a bundled backend and cannot be replaced; choose another name")
    _backends[name] = Backend(name, compile_fn, symbolic_sizes, transactional)


def list_backends() -> list[str]:
    """The names that `jit(..., backend=name)` accepts."""
    return sorted({*_backends, *_installed().names})


def is_bundled(backend: Backend) -> bool:
    return any(backend.name == bundled.name for bundled in BUNDLED)


def resolve_backend(backend: str | CompileFn | Backend) -> Backend:
    if isinstance(backend, str):
        if backend not in _backends:
            _backends[backend] = _load_installed(backend)
        return _backends[backend]
    return _as_backend(getattr(backend, "__name__", type(backend).__name__), backend)


def _as_backend(name: str, backend: object) -> Backend:
    if isinstance(backend, Backend):
        return backend
    if not callable(backend):
        raise TypeError(f"a backend is a name or a callable of (graph_module, example_inputs), not {backend!r}")
    return Backend(name, backend)


def _load_installed(name: str) -> Backend:
    installed = _installed()
    if name not in installed.names:
        raise ValueError(f"unknown backend {name!r}; the known ones are {', '.join(list_backends())}")
    return _as_backend(name, installed[name].load())


def _installed() -> EntryPoints:
    from importlib.metadata import entry_points

    return entry_points(group=ENTRY_POINT_GROUP)
