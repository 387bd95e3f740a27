"""A site is a position at which a segment can start or pause. It knows how CPython moves on from there.

The state of the frames is one flat list of values, outermost frame first, which these methods update in place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from framejit.frames import resume
from framejit.frames.hook import call_users
from framejit.guards.program import SegmentCache
from framejit.guards.sources import MISSING
from framejit.support import original_builtins
from framejit.tracer.frame import FramePosition, Position
from framejit.tracer.policy import History

globals()["__builtins__"] = original_builtins.BUILTINS

Call = tuple[Callable[..., Any], tuple[Any, ...]]
Caller = Callable[..., Any]  # calls its first argument on the others, and lets signals in meanwhile

_UNUSED_VERSIONS, _USUAL_VERSIONS = 16, 128
_COMPILES_PER_VERSION = 4  # versions for objects that have been freed count for less, but a stream of those must end


class Site:
    def __init__(self, position: Position, find: Callable[[Position], Site], on_miss: Callable[..., Any]) -> None:
        self.position = position
        self.cache = SegmentCache(functools.partial(on_miss, self))
        self.history = History()
        self.compiles = 0  # or -1 after a fault
        self.is_full = False  # the user has been told so
        self.is_start = len(position) == 1 and position[0].offset == 0
        self._find = find
        self._frame = position[-1]
        self._starts = [sum(frame.size for frame in position[:depth]) for depth in range(len(position))]
        self._after_step: dict[bool, Site] = {}

    def has_most_versions(self, limit: int | None) -> bool:
        """Unless the user sets a limit, it depends on how many versions have been of use to a later call.

        A server's kinds of request come again. A value that is new on every call never does, and is soon given up.
        """
        versions = self.cache.entries
        if limit is None:
            limit = min(_UNUSED_VERSIONS + 3 * sum(program.hits > 0 for program, _ in versions), _USUAL_VERSIONS)
        return len(versions) >= limit or self.compiles >= _COMPILES_PER_VERSION * max(limit, _UNUSED_VERSIONS)

    @functools.cached_property
    def _callers(self) -> list[tuple[CodeType, int, int]]:
        """For each outer frame, innermost first: its stand-in, and the range of its function and locals."""
        outer = zip(self.position[:-1], self._starts, strict=False)
        return [(resume.caller_code(f.listing, f.offset), start, start + f.stack_start) for f, start in outer][::-1]

    @functools.cached_property
    def _step(self) -> tuple[CodeType, int]:
        operands = self._frame.operands
        return resume.step_code(self._frame.listing, self._frame.offset, operands), operands.count(False)

    @functools.cached_property
    def _remainder(self) -> CodeType:
        return resume.remainder_code(*self._frame)

    def _run(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        values: list[Any],
        wrap: Call | None,
        call: Caller = call_users,
    ) -> Any:
        """Run a piece of the innermost frame, under frames that stand for the outer ones."""
        if wrap is not None:
            function, args = wrap[0], (*wrap[1], function, *args)
        for caller, start, end in self._callers:
            function, args = _like(values[start], caller), (*values[start + 1 : end], args, function)
        try:
            return call(function, *args)
        finally:
            del args  # a traceback would keep the stack alive, which CPython frees as it unwinds

    def step(self, values: list[Any], wrap: Call | None) -> Site:
        code, count = self._step
        start, stack_from = self._starts[-1], len(values) - count
        *values[stack_from:], jumped = self._run(
            _like(values[start], code),
            (*values[start + 1 : start + self._frame.stack_start], *values[stack_from:]),
            values,
            wrap,
        )
        site = self._after_step.get(jumped)
        if site is None:
            listing, offset, nulls = frame = self._frame
            nulls = nulls[: len(nulls) - len(frame.operands)] + (False,) * (len(values) - stack_from)
            offset = frame.instruction.target if jumped else offset + 1
            site = self._after_step[jumped] = self._find((*self.position[:-1], FramePosition(listing, offset, nulls)))
        return site

    def complete(self, values: list[Any]) -> None:
        """The hook gives only a new frame's parameters. Add its other variables."""
        values += [MISSING] * (self._starts[-1] + self._frame.size - len(values))

    def finish_frame(self, values: list[Any], call: Caller = call_users) -> Site | None:
        """Run the innermost frame to its end. Its result is left as the last value."""
        start = self._starts[-1]
        function, own = _like(values[start], self._remainder), values[start + 1 :]
        del values[start:]
        values.append(self._run(function, (*[None] * len(own), own), values, None, call))
        if len(self.position) == 1:
            return None
        *outer, (listing, offset, nulls), _ = self.position
        return self._find((*outer, FramePosition(listing, offset + 1, (*nulls, False))))

    def throw(self, values: list[Any], error: BaseException, skip_innermost: bool) -> Site | None:
        """Unwind to the nearest handler, or give None if there is none."""
        for depth in reversed(range(len(self.position) - skip_innermost)):
            frame = self.position[depth]
            if (handler := frame.instruction.handler) is not None:
                nulls = frame.nulls[: handler.depth]
                pushed = [0, error] if handler.push_lasti else [error]
                values[self._starts[depth] + frame.stack_start + nulls.count(False) :] = pushed
                _start_traceback_at(error, self.position[: depth + 1])
                landing = FramePosition(frame.listing, handler.target, nulls + (False,) * len(pushed))
                return self._find((*self.position[:depth], landing))
        return None


def _like(function: FunctionType, code: CodeType) -> FunctionType:
    return FunctionType(code, function.__globals__, None, None, function.__closure__)


def _start_traceback_at(error: BaseException, frames: Position) -> None:
    """A handler sees the traceback from its own frame down, so drop our frames and the outer ones."""
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_globals.get("__package__") == __package__:
        entry = entry.tb_next
    for frame in frames[:-1]:
        if entry is not None and entry.tb_frame.f_code.co_qualname == frame.listing.code.co_qualname:
            entry = entry.tb_next
    error.__traceback__ = entry
