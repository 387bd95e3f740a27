"""Tells apart the causes for which a graph does not finish, and says what follows from each."""

from __future__ import annotations

import enum
import functools
import inspect
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import Any

import torch

from framejit.frames.replay import Judge, Landing, Replay
from framejit.support import interrupts, settings
from framejit.support.backend_contract import NotUndone, UnusualData
from framejit.support.errors import FramejitError, FramejitWarning, InternalError
from framejit.support.records import Location, Record
from framejit.torch_internals import accelerators, autograd_state, functions
from framejit.torch_internals.native import is_out_of_memory
from framejit.tracer.decoder import Listing
from framejit.tracer.exits import Lines
from framejit.tracer.origins import is_users

Retire = Callable[["Recovery", bool], None]  # takes a graph out of use, and is told whether to trace again


def report_bug(record: Record, error: BaseException) -> None:
    """A fault of ours or of a backend. The caller goes on to run the code in CPython."""
    text = f"{type(error).__name__}: {error}"
    if settings.is_strict():
        raise InternalError(f"framejit failed on {record.name}: {text}") from error
    if not record.internal_errors:
        warnings.warn(f"framejit failed on {record.name}, which runs uncompiled instead. {text}", FramejitWarning, 2)
    record.internal_errors.append(text)


class Cause(enum.Enum):
    SIGNAL = enum.auto()
    CALLBACK = enum.auto()  # a custom operator, a collective, a saved-tensor hook, or the check of `verify`
    MEMORY = enum.auto()
    OTHER = enum.auto()  # bad data, or else a fault: the replay tells


@dataclass
class Recovery:
    """What is known of one graph. It holds no value of the user's."""

    record: Record
    operator_lines: frozenset[tuple[str, int]]
    work: int  # the instructions traced, which bounds the lines that a replay runs
    is_fallible: bool
    writes: bool
    has_gradients: bool
    is_users_code: bool  # the graph runs as it was captured, so its errors are eager's
    once: dict[str, tuple[Location, ...]]  # the operators that must not run twice, and the frames that call each
    landing: Lines | None  # where a signal's exception is raised, if not at the segment's start
    told_compiling: frozenset[Listing]  # the code for which `is_compiling()` was true
    draws: Draws | None = None
    program: Any = None  # the guards of its segment

    def plan(self, error: BaseException, retire: Retire) -> Replay | BaseException:
        """How CPython runs the segment's code instead, or the exception to raise where that starts."""
        states = self.draws.take_states() if self.draws else {}
        is_undone = not isinstance(error, NotUndone)
        error = error if is_undone else error.__cause__ or error
        is_undone &= not (self.writes and isinstance(error, torch.OutOfMemoryError))  # a GPU allocates between writes
        is_undone &= not (self.writes and interrupts.is_from_another_thread(error))  # it may come as the graph returns
        match self._cause_of(error):
            case Cause.SIGNAL if self.landing is not None and is_undone:
                return Landing({self.landing}, self.work, states, _without_our_frames(error))
            case Cause.SIGNAL | Cause.CALLBACK:
                return error
            case Cause.MEMORY if is_undone and not self.once:
                error.__traceback__ = None  # whose frames hold memory
                return Judge(self.operator_lines, self.work, states, lambda: None)
            case Cause.MEMORY:
                return RuntimeError(f"can't allocate memory: {error}") if isinstance(error, MemoryError) else error
        if is_undone and (self.is_fallible or not self.once):
            # Its frames would keep tensors and generators alive through the replay.
            stack = traceback.StackSummary.extract(traceback.walk_tb(error.__traceback__), lookup_lines=False)
            on_success = functools.partial(self._eager_succeeded, error.with_traceback(None), stack, retire)
            return Judge(self.operator_lines, self.work, states, on_success)
        if not (self.is_users_code or self.has_gradients):  # which autograd may refuse only now
            retire(self, False)
            report_bug(self.record, error)
        return error

    def _cause_of(self, error: BaseException) -> Cause:
        if interrupts.is_from_signal(error):
            return Cause.SIGNAL
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        for name in filter(None, map(functions.operator_called_in, frames)):
            if self.once and (name in self.once or name.startswith(functions.COLLECTIVES)):
                error.__traceback__ = _under(self.once.get(name) or next(iter(self.once.values())), error)
                return Cause.CALLBACK
        has_hooks = autograd_state.has_saved_tensor_hooks_installed()
        in_hook = has_hooks and any(map(_is_users, frames[1:]))
        if isinstance(error, FramejitError) or autograd_state.stops_recomputation(error) or in_hook:
            return Cause.CALLBACK
        return Cause.MEMORY if is_out_of_memory(error) else Cause.OTHER

    def _eager_succeeded(self, error: BaseException, stack: traceback.StackSummary, retire: Retire) -> None:
        """Either the code took another path because it was being compiled, or the graph is at fault."""
        if isinstance(error, UnusualData):
            return
        retire(self, bool(self.told_compiling))
        if not self.told_compiling:
            error.add_note("".join(["It was raised here:\n", *stack.format()]))
            report_bug(self.record, error)


def _without_our_frames(error: BaseException) -> BaseException:
    """They would keep the graph's tensors alive."""
    entry = error.__traceback__
    while entry is not None and not _is_users(entry.tb_frame):
        entry = entry.tb_next
    return error.with_traceback(entry)


def _is_users(frame: FrameType) -> bool:
    filename = frame.f_code.co_filename
    return is_users(filename) and not filename.startswith("<framejit")


def _under(stack: Sequence[Location], error: BaseException) -> TracebackType | None:
    """The traceback of an operator's error, below frames that stand for the traced calls that led to it."""
    entry = error.__traceback__
    while entry is not None and not functions.operator_called_in(entry.tb_frame):
        entry = entry.tb_next
    for filename, lineno, function in reversed(stack):
        code = compile("current_frame()", filename, "eval")
        code = code.replace(co_name=function.rpartition(".")[2], co_qualname=function, co_firstlineno=lineno)
        entry = TracebackType(entry, eval(code, {"current_frame": inspect.currentframe}), -1, lineno)
    return entry


class Draws(threading.local):
    """Keeps the generators' states from before a graph that has failed, so that its replay draws the same numbers."""

    def __init__(self, devices: set[torch.device]) -> None:
        self._generators = accelerators.generators(devices)
        self._states: dict[torch.Generator, torch.Tensor] = {}

    def around(self, run: Callable[..., Any]) -> Callable[..., Any]:
        generators = self._generators

        def remembering(*inputs: Any) -> Any:
            states = [generator.get_state() for generator in generators]
            try:
                return run(*inputs)
            except BaseException:
                self._states = dict(zip(generators, states, strict=True))
                raise

        return remembering

    def take_states(self) -> dict[torch.Generator, torch.Tensor]:
        states, self._states = self._states, {}
        return states


def noticing_writes(run: Callable[..., Any], written: Sequence[int]) -> Callable[..., Any]:
    """A failure after a write must not lead to a replay. Even a transactional backend adds history after writing."""

    def noticing(*inputs: Any) -> Any:
        versions = [autograd_state.version(inputs[position]) for position in written]
        try:
            return run(*inputs)
        except Exception as error:
            is_counted = not any(inputs[position].is_inference() for position in written)
            has_changed = versions != [autograd_state.version(inputs[position]) for position in written]
            if has_changed or (not is_counted and is_out_of_memory(error)):
                raise NotUndone from error
            raise

    return noticing
