"""framejit: a JIT compiler for PyTorch that behaves as eager does, only faster."""

import importlib
from typing import TYPE_CHECKING, Any

from framejit.support import collector

# Traced code names this one, and must not run into an import.
from framejit.support.marks import graph_break as graph_break

__version__ = "0.1.0"

if TYPE_CHECKING:
    from framejit import backends as backends
    from framejit.api import disable as disable
    from framejit.api import jit as jit
    from framejit.api import mark_dynamic as mark_dynamic
    from framejit.api import reset as reset
    from framejit.api import set_on_miss as set_on_miss
    from framejit.api import stats as stats
    from framejit.api import wait as wait
    from framejit.backends import list_backends as list_backends
    from framejit.backends import register_backend as register_backend
    from framejit.cache_archive import load_cache as load_cache
    from framejit.cache_archive import save_cache as save_cache
    from framejit.inspection import bench as bench
    from framejit.inspection import explain as explain
    from framejit.inspection import profile as profile
    from framejit.inspection import report as report
    from framejit.module import OptimizedModule as OptimizedModule
    from framejit.support.errors import FramejitError as FramejitError
    from framejit.support.errors import FramejitWarning as FramejitWarning
    from framejit.support.errors import GraphBreakError as GraphBreakError
    from framejit.support.errors import InternalError as InternalError
    from framejit.support.errors import NotCompiledError as NotCompiledError
    from framejit.support.errors import VerificationError as VerificationError

# Each name is imported when it is first used, so that importing framejit costs next to nothing.
_NAMES_BY_MODULE = {
    "api": ("disable", "jit", "mark_dynamic", "reset", "set_on_miss", "stats", "wait"),
    "backends": ("list_backends", "register_backend"),
    "inspection": ("bench", "explain", "profile", "report"),
    "module": ("OptimizedModule",),
    "cache_archive": ("load_cache", "save_cache"),
    "support.errors": (
        "FramejitError",
        "FramejitWarning",
        "GraphBreakError",
        "InternalError",
        "NotCompiledError",
        "VerificationError",
    ),
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = sorted([*_MODULE_OF, "graph_break"])


def __getattr__(name: str) -> Any:
    if name == "backends":
        return importlib.import_module("framejit.backends")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'framejit' has no attribute {name!r}")
    with collector.paused():
        value = globals()[name] = getattr(importlib.import_module(f"framejit.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
