"""Calls that do not simply run their segment: under function modes, inside an import, or with nothing to gain."""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Callable
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any

from framejit.frames import trampoline
from framejit.frames.hook import RUN_ORIGINAL, Entry, call_users
from framejit.frames.sites import Site
from framejit.guards import torch_state
from framejit.guards.kinds import Guard, Is, TorchStateIs
from framejit.guards.program import GuardProgram
from framejit.guards.sources import Computed, Slot
from framejit.support import original_builtins
from framejit.support.records import Record
from framejit.torch_internals import switches
from framejit.torch_internals.dispatch import default_device, function_mode_count
from framejit.torch_internals.overrides import pop_mode, push_mode

globals()["__builtins__"] = original_builtins.BUILTINS

PATIENCE = 64  # calls without a graph, after which most run in CPython alone
LOOK_AGAIN_EVERY = 1024  # calls
CHECK_EVERY = 32  # calls: the others skip the guards too
_NOW_AND_THEN = (*[False] * (LOOK_AGAIN_EVERY // CHECK_EVERY - 1), True)


def is_importing() -> bool:
    """Such a thread holds a module's lock, for which a thread that is compiling may be waiting."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def while_worthwhile(segment: Callable[..., Any], record: Record, rest: bytearray) -> Callable[..., Any]:
    """The first segment of a call, which has no graph. Breaks cost time, and gain nothing unless there is one."""
    turns = itertools.chain(itertools.repeat(True, PATIENCE), itertools.cycle(_NOW_AND_THEN))

    def start(*inputs: Any) -> Any:
        if next(turns) or record.counters.graphs:
            return segment(*inputs)
        rest[0] = CHECK_EVERY - 1
        return RUN_ORIGINAL

    return start


def as_arguments(function: FunctionType, /, *parameters: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a call that gives a frame these parameters."""
    code = function.__code__
    named = code.co_argcount + code.co_kwonlyargcount
    args, rest = parameters[: code.co_argcount], [*parameters[named:]]
    kwargs = dict(zip(code.co_varnames[code.co_argcount : named], parameters[code.co_argcount :], strict=False))
    args += rest.pop(0) if code.co_flags & inspect.CO_VARARGS else ()
    kwargs |= rest[0] if code.co_flags & inspect.CO_VARKEYWORDS else {}
    return args, kwargs


def without_function_modes(runner: Any, site: Site, guard: Guard) -> tuple[GuardProgram, Callable[..., Any]] | None:
    """Guards and the compiler must not meet the user's modes. So traced code enters them, and they are traced too."""
    state = torch_state.snapshot()
    if state.obstacle != switches.FUNCTION_MODE.name:
        return None
    stand_in = SimpleNamespace(entry=runner.entry, finish=runner.finish, after_first_call=tuple)
    enter = Entry(stand_in, trampoline.call_under)

    def call(function: FunctionType, /, *parameters: Any) -> Any:
        args, kwargs = as_arguments(function, *parameters)
        modes = [pop_mode() for _ in range(function_mode_count())][::-1]
        try:
            return call_users(enter, modes, function, args, kwargs)
        finally:
            for mode in modes:
                push_mode(mode)

    guards = [TorchStateIs(state), Is(Computed(default_device), None), guard]
    slots = [Slot(number, "") for number in range(1 + site.position[0].listing.parameter_count)]
    return GuardProgram(guards, slots), call
