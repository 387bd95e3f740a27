"""Finds machine code: in memory, else in the disk cache, else by generating it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping

from framejit.compiler.cpu.engine import LLVM_VERSION, LoadedCode, compile_object
from framejit.compiler.cpu.function import ENTRY, KernelFunction, Routine
from framejit.compiler.cpu.target import Target
from framejit.support import cache, weak

# Code lives as long as some compiled graph uses it.
_loaded: weakref.WeakValueDictionary[tuple[Target, str], LoadedCode] = weak.table(weakref.WeakValueDictionary())


def load_kernel(key: str, write: Callable[[KernelFunction], None], target: Target) -> LoadedCode:
    """The key holds all that `write` depends on, besides the target."""
    return _load(key, Routine(ENTRY, (), write), target)


def find_kernel(key: str, target: Target) -> LoadedCode | None:
    return _find(key, ENTRY, target)


def _load_routines(function: KernelFunction) -> Mapping[str, LoadedCode]:
    return {name: _load(name, routine, function.target) for name, routine in function.routines().items()}


def _load(key: str, routine: Routine, target: Target) -> LoadedCode:
    if (code := _find(key, routine.name, target)) is not None:
        return code
    function = KernelFunction(target, routine.name, routine.parameters)
    routine.write(function)
    object_code, routines = compile_object(function.module(), target.machine), _load_routines(function)
    cache.put("cpu", _disk_key(key, target), "\n".join(routines).encode() + b"\0" + object_code)
    return _loaded.setdefault((target, key), LoadedCode(key, routine.name, object_code, routines))


def _find(key: str, symbol: str, target: Target) -> LoadedCode | None:
    """An entry on disk names the routines that it calls, and is of no use if one of them has been evicted."""
    if (code := _loaded.get((target, key))) is not None:
        return code
    if (entry := cache.get("cpu", _disk_key(key, target))) is None:
        return None
    names, _, object_code = entry.partition(b"\0")
    routines = {}
    for name in names.decode().splitlines():
        if (routine := _find(name, name, target)) is None:
            return None
        routines[name] = routine
    return _loaded.setdefault((target, key), LoadedCode(key, symbol, object_code, routines))


def _disk_key(key: str, target: Target) -> str:
    return f"LLVM {LLVM_VERSION}\n{target}\n{key}"
