"""Signals and forks wait for a safe point, so that neither meets half-done work of ours.

Python's signal handlers are held back from the moment that jitted code is entered. They run at `safe_point()`, and
inside code that is not ours: the user's own, a backend, a graph that can be abandoned at any moment.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import opcode
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from framejit.support._signals import deliver, held, interruptible, unheld

__all__ = ["Interrupted", "deliver", "interruptible", "unheld"]

Result = TypeVar("Result")

_LONGEST_WAIT_TO_FORK = 60  # seconds: the compile may need a lock that the forking thread holds

cancelled: set[int | None] = set()  # threads whose compile is to end at its next safe point
_without_safe_points: list[int] = []  # threads


class Interrupted(BaseException):
    """Carries a signal handler's exception out of a compile, past every `except Exception` on the way."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def safe_point() -> None:
    """Let signals and forks in. Call it often during a compile, where no dispatch mode of ours is active."""
    if threading.get_ident() in _without_safe_points:
        return
    if threading.get_ident() in cancelled:
        raise Interrupted(InterruptedError("the compile was cancelled"))
    if _gate.forks:
        with with_forks():
            pass
    try:
        deliver()
    except Exception as error:
        raise Interrupted(error) from None


def uninterrupted(function: Callable[..., Result], /, *args: Any) -> Result:
    """Run a short compile that could not start again after a signal, nor in a forked child. Both wait for its end."""

    def run() -> Result:
        _without_safe_points.append(threading.get_ident())
        try:
            with without_forks():
                return function(*args)
        finally:
            _without_safe_points.remove(threading.get_ident())

    return held(run)


def call_foreign(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """During a compile, call code that is not ours. It may take any time, and may set signal handlers."""
    try:
        return unheld(function, *args, **kwargs)
    except Exception as error:
        if is_from_signal(error):
            raise Interrupted(error) from None
        raise


def is_from_signal(error: BaseException) -> bool:
    """Whether a signal handler raised it. What is no `Exception`, such as KeyboardInterrupt, is never ours either."""
    if not isinstance(error, Exception) or is_from_another_thread(error):
        return True
    handlers = [_code_of(signal.getsignal(number)) for number in signal.valid_signals()]
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(frame.f_code in handlers or _was_given(frame, caller) for caller, frame in itertools.pairwise(frames))


def is_from_another_thread(error: BaseException) -> bool:
    """Whether it looks like the work of `PyThreadState_SetAsyncExc`, with which time-outs for threads are built.

    That cannot be held back. It raises a bare class, between two instructions.
    """
    kind, entry = type(error), error.__traceback__
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
    is_ordinary = kind is not TimeoutError and kind.__module__.partition(".")[0] in ("builtins", "framejit", "torch")
    if entry is None or entry.tb_lasti < 0 or error.args or is_ordinary:
        return False
    return opcode.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] not in ("RAISE_VARARGS", "RERAISE")


def _code_of(handler: Any) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _was_given(frame: FrameType, caller: FrameType) -> bool:
    """A handler may have uninstalled itself. It is then known by its argument: the frame that it interrupted."""
    variables = list(frame.f_locals.values())
    return any(value is caller or (type(value) is tuple and value and value[-1] is caller) for value in variables)


class _ForkGate:
    """A child must not inherit another thread's half-imported module, or a lock that it holds."""

    def __init__(self) -> None:
        self.forks = 0  # waiting or under way
        self._changed = threading.Condition()
        self._inside: set[int] = set()  # threads

    @contextlib.contextmanager
    def staying(self, inside: bool) -> Iterator[None]:
        """While a thread is inside, other threads' forks wait for it to leave or to reach a safe point."""
        was_inside = self._move(inside)
        try:
            yield
        finally:
            self._move(was_inside)

    def _move(self, inside: bool) -> bool:
        thread = threading.get_ident()
        with self._changed:
            was_inside = thread in self._inside
            if not inside:
                self._inside.discard(thread)
                self._changed.notify_all()
            elif not was_inside:
                self._changed.wait_for(lambda: not self.forks)
                self._inside.add(thread)
        return was_inside

    def before_fork(self) -> None:
        with self._changed:
            self.forks += 1
            self._changed.wait_for(lambda: self._inside <= {threading.get_ident()}, _LONGEST_WAIT_TO_FORK)

    def after_fork_in_parent(self) -> None:
        with self._changed:
            self.forks -= 1
            self._changed.notify_all()

    def after_fork_in_child(self) -> None:
        self.forks, self._changed = 0, threading.Condition()
        self._inside &= {threading.get_ident()}


_gate = _ForkGate()
without_forks, with_forks = functools.partial(_gate.staying, True), functools.partial(_gate.staying, False)

os.register_at_fork(
    before=_gate.before_fork, after_in_parent=_gate.after_fork_in_parent, after_in_child=_gate.after_fork_in_child
)
