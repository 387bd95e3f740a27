"""The loop that runs one segment after another, with CPython's pieces between them."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from framejit.frames.hook import RUN_ORIGINAL, Failure, Suspension, call_intercepting
from framejit.frames.replay import Landing, Replay
from framejit.frames.sites import Site
from framejit.support import original_builtins
from framejit.support.errors import GraphBreakError
from framejit.support.interrupts import deliver as deliver_signals
from framejit.support.records import Break
from framejit.tracer.exits import lines_in_blocks_ahead
from framejit.tracer.segment import Action

globals()["__builtins__"] = original_builtins.BUILTINS

IDLE_LIMIT = 2000  # segments in a row without a graph, after which CPython finishes the frame


@dataclass(frozen=True)
class Stop:
    site: Site
    for_signals: Site  # where an exception that a signal handler raises at this point is thrown
    action: Action
    idle: bool  # the segment that stops here has no graph
    complaint: Break | None  # raised if the frame finishes without an error of its own


class Paused(Suspension):
    __slots__ = ("stop", "values")

    def __init__(self, stop: Stop, values: list[Any]) -> None:
        self.stop = stop
        self.values = values


def finish(callees: object, paused: Paused | Failure) -> Any:
    """Run a frame on from a pause. However many breaks follow, the stack gets no deeper.

    The hook asks `callees` about the functions that a breaking instruction calls.
    """
    if isinstance(paused, Failure):
        return paused.resolve(paused.take_error(), paused.values)
    stop, values = paused.stop, paused.values
    site: Site | None = stop.site
    action, idle = stop.action, 0
    while site is not None:
        try:
            deliver_signals()
        except BaseException as error:
            if (site := _throw(stop.for_signals if site is stop.site else site, values, error)) is None:
                raise
            action = Action.TRACE
        try:
            if action is Action.TRACE:
                result = site.cache(*values) if idle < IDLE_LIMIT else RUN_ORIGINAL
                if type(result) is Paused:
                    stop, values[:] = result.stop, result.values
                    site, action, idle = stop.site, stop.action, (idle + 1) * stop.idle
                elif result is RUN_ORIGINAL:
                    action = Action.FINISH_FRAME
                elif type(result) is Failure:
                    result.at(*values)
                    values.clear()
                    return result
                else:
                    return result
                del result
            elif action is Action.FINISH_FRAME:
                site, action, idle = site.finish_frame(values), Action.TRACE, 0
                if stop.complaint is not None:
                    break
            else:
                site = site.step(values, (call_intercepting, (callees,)) if action is Action.STEP_INTO else None)
                action = Action.TRACE
        except BaseException as error:
            assert site is not None
            site, action = _throw(site, values, error, action is Action.FINISH_FRAME), Action.TRACE
            if site is None:
                raise
    if stop.complaint is not None:
        raise GraphBreakError(stop.complaint)
    return values[-1]


def _throw(site: Site, values: list[Any], error: BaseException, skip_innermost: bool = False) -> Site | None:
    if (landing := site.throw(values, error, skip_innermost)) is None:
        values.clear()  # the traceback keeps the frames that hold them alive
    return landing


def go_on(site: Site | None, values: list[Any], plan: Replay | BaseException) -> Any:
    """After a segment that has done nothing: raise an exception at its start, or let CPython run its code."""
    assert site is not None
    site.complete(values)
    try:
        if isinstance(plan, Replay):
            site = _replay(site, values, plan)
        elif (site := _throw(site, values, plan)) is None:
            raise plan
    finally:
        del plan
    return values[-1] if site is None else Paused(Stop(site, site, Action.TRACE, False, None), values)


def start_again(site: Site) -> Failure:
    """For a segment that has done nothing, because another thread has changed what it read."""
    return Failure(functools.partial(_at_start, site), InterruptedError())


def _at_start(site: Site, error: BaseException, values: list[Any]) -> Paused:
    site.complete(values)
    return Paused(Stop(site, site, Action.TRACE, False, None), values)


def _replay(site: Site | None, values: list[Any], replay: Replay) -> Site | None:
    try:
        with replay.under_way():
            while site is not None and not replay.is_over:
                has_started = False
                try:
                    deliver_signals()
                    replay.resume_at(site.position)
                    has_started = True
                    site = site.finish_frame(values, replay.call)
                except BaseException as error:
                    assert site is not None
                    replay.note_escaped(error)
                    if (site := _throw(site, values, error, has_started)) is None:
                        raise
    finally:
        replay.conclude()
    return site


def after_interrupted_compile(site: Site, error: BaseException, values: list[Any]) -> Any:
    """Eager would by now have entered a `try` block that is just ahead."""
    listing, offset, _ = site.position[-1]
    ahead = lines_in_blocks_ahead(listing, offset)
    return go_on(site, values, Landing(ahead, 0, {}, error) if ahead else error)
