"""Watches CPython run a segment's code in the place of a graph that did not finish.

A `Landing` raises a signal's exception at the line where eager would most likely have been. A `Judge` sees whether an
operator raises, as it must if the graph failed on bad data. Both use `sys.settrace`, and cost nothing otherwise.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from types import FrameType
from typing import Any

import torch

from framejit.frames import resume
from framejit.frames.hook import call_users
from framejit.frames.private_draws import drawing_again
from framejit.support.interrupts import is_from_signal
from framejit.tracer.exits import Lines
from framejit.tracer.frame import Position
from framejit.tracer.origins import CodeOwner, is_users, origin_of

RandomStates = Mapping[torch.Generator, torch.Tensor]  # from before the graph

_SPARE_LINES = 20


class Replay:
    def __init__(self, work: int, random_states: RandomStates) -> None:
        self._random_states = random_states
        self.is_over = self._is_in_prologue = False
        self._lines_left = 2 * work + _SPARE_LINES  # after these, CPython is past the segment's end
        self._cleanup = contextlib.ExitStack()

    @contextlib.contextmanager
    def under_way(self) -> Iterator[None]:
        """Put this around the whole replay."""
        with self._cleanup:
            self._cleanup.enter_context(drawing_again(self._random_states))
            yield

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        earlier = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            return call_users(function, *args)
        finally:
            if sys.gettrace() in (None, self._on_call):  # else a debugger has been started
                sys.settrace(earlier)
            del args

    def resume_at(self, position: Position) -> None:
        """CPython is about to go on in the innermost of these frames."""

    def note_escaped(self, error: BaseException) -> None:
        """An exception has left a frame."""

    def conclude(self) -> None:
        """CPython has left the segment's code."""

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        frame.f_trace_lines = is_users(frame.f_code.co_filename)
        self._is_in_prologue = resume.is_remainder(frame.f_code)  # which no handler covers
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception":
            self._on_exception(frame)
        elif event == "line" and self._is_in_prologue:
            self._is_in_prologue = False
        elif event == "line":
            self._lines_left -= 1
            self._on_line(frame)
        return self._on_event

    def _on_line(self, frame: FrameType) -> None: ...

    def _on_exception(self, frame: FrameType) -> None: ...

    def _stop(self) -> None:
        self.is_over = True
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        self._cleanup.close()


class Landing(Replay):
    def __init__(
        self, targets: Collection[Lines], work: int, random_states: RandomStates, error: BaseException
    ) -> None:
        super().__init__(work, random_states)
        self._targets, self._error = targets, error

    def resume_at(self, position: Position) -> None:
        if self._is_target([frame.location[:2] for frame in position]):
            self.conclude()

    def conclude(self) -> None:
        if not self.is_over:
            self._stop()
            try:
                raise self._error
            finally:
                del self._error  # its traceback leads back here

    def _on_line(self, frame: FrameType) -> None:
        lines, outer = [], frame.f_back
        if any(target[-1] == (frame.f_code.co_filename, frame.f_lineno) for target in self._targets):
            lines.append((frame.f_code.co_filename, frame.f_lineno))
            while outer is not None:
                lines.append((outer.f_code.co_filename, outer.f_lineno))
                outer = outer.f_back
        if self._lines_left < 0 or self._is_target(lines[::-1]):
            self.conclude()

    def _is_target(self, lines: list[tuple[str, int]]) -> bool:
        own = tuple(line for line in lines if origin_of(line[0]) is CodeOwner.USER)
        return any(own[-len(target) :] == target for target in self._targets)


class Judge(Replay):
    def __init__(
        self,
        operator_lines: Collection[tuple[str, int]],
        work: int,
        random_states: RandomStates,
        on_success: Callable[[], None],
    ) -> None:
        super().__init__(work, random_states)
        self._operator_lines, self._on_success = operator_lines, on_success
        self._has_failed = False

    def note_escaped(self, error: BaseException) -> None:
        if is_from_signal(error):  # so no verdict can be had
            self._has_failed = True
            self._stop()

    def conclude(self) -> None:
        if not self._has_failed:
            self._on_success()

    def _on_line(self, frame: FrameType) -> None:
        if self._lines_left < 0:
            self._stop()

    def _on_exception(self, frame: FrameType) -> None:
        if (frame.f_code.co_filename, frame.f_lineno) in self._operator_lines:
            self._has_failed = True
            self._stop()
