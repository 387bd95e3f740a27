"""Finds machine code: in memory, else by generating it."""

from __future__ import annotations

import weakref

from framejit.compiler.cpu.engine import LoadedCode, compile_object
from framejit.compiler.cpu.function import ENTRY, KernelFunction, Routine
from framejit.compiler.cpu.target import Target

_routines: weakref.WeakValueDictionary[tuple[str, Target], LoadedCode] = weakref.WeakValueDictionary()


def load_function(function: KernelFunction, name: str = ENTRY) -> LoadedCode:
    routines = {name: _load_routine(routine, function.target) for name, routine in function.routines().items()}
    return LoadedCode(name, compile_object(function.module(), function.target.machine), routines)


def _load_routine(routine: Routine, target: Target) -> LoadedCode:
    code = _routines.get((routine.name, target))
    if code is None:
        function = KernelFunction(target, routine.name, routine.parameters)
        routine.write(function)
        code = _routines[routine.name, target] = load_function(function, routine.name)
    return code
