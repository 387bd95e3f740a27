"""The segments of one jitted callable: compiling them on a miss, and the loop that runs one after another."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

from framejit.frames import trampoline
from framejit.frames.compile import compile_segment
from framejit.frames.hook import RUN_ORIGINAL, Failure, Suspension, call_intercepting
from framejit.frames.options import Options
from framejit.frames.recovery import Recovery, report_bug
from framejit.frames.replay import Landing, Replay
from framejit.frames.sites import Site
from framejit.guards.program import GuardProgram, SegmentCache
from framejit.support import cache, collector, interrupts, original_builtins, progress, settings
from framejit.support.backend_contract import CannotUndo
from framejit.support.errors import FramejitError, FramejitWarning, GraphBreakError
from framejit.support.interrupts import deliver as deliver_signals
from framejit.support.records import Break, Location, Recompile, Record
from framejit.torch_internals.autograd_state import has_saved_tensor_hooks_installed
from framejit.torch_internals.native import is_out_of_memory
from framejit.tracer import breaks
from framejit.tracer.decoder import decode
from framejit.tracer.exits import lines_in_blocks_ahead
from framejit.tracer.frame import FramePosition, Position
from framejit.tracer.origins import is_users
from framejit.tracer.policy import Policy
from framejit.tracer.segment import Action, describe, stack_headroom, trace_segment

globals()["__builtins__"] = original_builtins.BUILTINS

RECOMPILE_LIMIT = 16  # live segments at one site
SEGMENT_LIMIT = 2000  # compiles of one jitted callable, at all sites and over its whole life
IDLE_WORK_LIMIT = 400_000  # instructions traced since the last graph, after which nothing more is compiled
_SEGMENT_WORK = 1000  # what assembling a segment costs, in those units
_LEAST_STACK, _AMPLE_STACK = 50, 700  # frames
IDLE_LIMIT = 2000  # segments in a row without a graph, after which CPython finishes the frame

_compile_lock = threading.RLock()


def _renew_lock() -> None:
    global _compile_lock
    _compile_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)  # the thread that held it does not exist there


@dataclass(frozen=True)
class _Stop:
    site: Site
    for_signals: Site  # where an exception that a signal handler raises at this point is thrown
    action: Action
    idle: bool  # the segment that stops here has no graph
    complaint: Break | None  # raised if the frame finishes without an error of its own


class _Paused(Suspension):
    __slots__ = ("stop", "values")

    def __init__(self, stop: _Stop, values: list[Any]) -> None:
        self.stop = stop
        self.values = values


class _Callees:
    """What the hook asks about the functions that a breaking instruction calls."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.finish = runner.finish

    def entry(self, code: CodeType) -> SegmentCache | None:
        # Checkpointing runs its function again in the backward pass, uncompiled, and must see the same saved tensors.
        if not is_users(code.co_filename) or has_saved_tensor_hooks_installed():
            return None
        return self._runner.entry(code)


class Runner:
    def __init__(self, options: Options, record: Record) -> None:
        self.options = options
        self.record = record
        self._sites: dict[Position, Site] = {}
        self._intercept = (call_intercepting, (_Callees(self),))
        self.reset()

    def reset(self) -> None:
        options, backend = self.options, self.options.backend
        self._policy = Policy(
            options.fullgraph, options.dynamic, backend.symbolic_sizes, backend.transactional, backend.regions
        )
        for site in self._sites.values():
            site.cache.clear()
        self._sites = {}
        self._foreseen: set[Break] = set()
        self._compiles = self._idle_work = 0
        self._has_warned = False

    @property
    def cache_hits(self) -> int:
        """Calls that found a compiled segment at their start."""
        return sum(site.cache.hits for site in list(self._sites.values()) if site.position[-1].offset == 0)

    def entry(self, code: CodeType) -> SegmentCache | None:
        with original_builtins.restored():
            return self._site((FramePosition(decode(code), 0, ()),)).cache

    def _site(self, position: Position) -> Site:
        return self._sites.get(position) or self._sites.setdefault(position, Site(position, self._site, self._on_miss))

    def finish(self, paused: _Paused | Failure) -> Any:
        """Run a frame on from a pause. However many breaks follow, the stack gets no deeper."""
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
                    if type(result) is _Paused:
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
                    site = site.step(values, self._intercept if action is Action.STEP_INTO else None)
                    action = Action.TRACE
            except BaseException as error:
                assert site is not None
                site, action = _throw(site, values, error, action is Action.FINISH_FRAME), Action.TRACE
                if site is None:
                    raise
        if stop.complaint is not None:
            raise GraphBreakError(stop.complaint)
        return values[-1]

    def _on_failure(self, site: Site, recovery: Recovery, error: BaseException, values: list[Any]) -> Any:
        try:
            return _go_on(site, values, recovery.plan(error, functools.partial(self._retire, site)))
        finally:
            del error

    def _retire(self, site: Site, recovery: Recovery, retraces: bool) -> None:
        if retraces and self.options.fullgraph:
            return  # the other path may have a break
        site.cache.remove(recovery.program)
        if retraces:
            self._policy.eager_frames.update(recovery.told_compiling)
        else:
            site.compiles = -1

    def _on_miss(self, site: Site, *slots: Any) -> Any:
        lock = _compile_lock
        interrupts.unheld(lock.acquire)
        try:
            found = site.cache.find(*slots)  # another thread may just have compiled it
            if found is None and self._may_compile(site, slots):
                found = self._compile(site, slots)
                interrupts.safe_point()
        except Exception:
            raise
        except BaseException as error:
            carried = error.error if isinstance(error, interrupts.Interrupted) else error
            return Failure(functools.partial(_after_interrupted_compile, site), carried)
        finally:
            lock.release()
        return RUN_ORIGINAL if found is None else found[0](*found[1])

    def _may_compile(self, site: Site, slots: Sequence[Any]) -> bool:
        if site.compiles < 0:
            return False
        if names := original_builtins.replaced():
            with original_builtins.restored():
                self._give_up(breaks.REPLACED_BUILTIN(names[0]), site, slots)
            return False
        reason = site.cache.entries[-1][0].explain(*slots) if site.cache.entries else ""
        site.cache.prune()
        # Segments of objects that have been freed count for less, but a stream of new objects must end too.
        is_full = len(site.cache.entries) >= RECOMPILE_LIMIT or site.compiles >= 4 * RECOMPILE_LIMIT
        if not is_full and self._compiles < SEGMENT_LIMIT and self._idle_work < IDLE_WORK_LIMIT:
            if site.compiles:
                self.record.add_recompile(Recompile(_place(site, slots), reason))
            return True
        why = breaks.RECOMPILE_LIMIT(reason if is_full else "its many breaks leave little to compile")
        cause = self._give_up(why, site, slots)
        site.compiles = -1
        self._warn_once(f"calls that miss run uncompiled.\n{cause}")
        return False

    def _warn_once(self, consequence: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"framejit stops recompiling {self.record.name}: {consequence}", FramejitWarning, 4)

    def _give_up(self, why: breaks.GraphBreak, site: Site, slots: Sequence[Any]) -> Break:
        cause = describe(why, [_place(site, slots)])
        if self.options.fullgraph:
            raise GraphBreakError(cause)
        if cause not in self.record.breaks:
            self.record.add_break(cause)
        return cause

    def _compile(self, site: Site, slots: Sequence[Any]) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
        if stack_headroom() < _LEAST_STACK:  # an overflow would pass for a graph break, and be remembered
            return None
        # Further in, so would a bad setting.
        settings.log_topics()
        cache.check()
        try:
            with progress.compiling(self.record), interrupts.without_forks(), collector.paused():
                built = None
                with contextlib.suppress(CannotUndo):
                    built = self._build(site, slots, self._policy)
                program, function = built or self._build(site, slots, replace(self._policy, transactional=False))
        except FramejitError:
            raise
        except RecursionError:
            if stack_headroom() > _AMPLE_STACK:  # else it is nearly full now, and may not be next time
                site.compiles = -1
                self._give_up(breaks.LIMIT("its code or data nests too deeply"), site, slots)
            return None
        except Exception as error:
            if interrupts.is_from_signal(error):
                raise interrupts.Interrupted(error) from None
            if not is_out_of_memory(error):  # else there may be more next time
                report_bug(self.record, error)
                site.compiles = -1
            return None
        if cause := next((cause for cause in self.record.breaks if cause.kind == breaks.KEEPS_CHANGING.name), None):
            last = "".join(f" ({recompile.reason})" for recompile in self.record.recompiles[-1:])
            self._warn_once(f"one line runs uncompiled{last}.\n{cause}")
        site.compiles += 1
        self._compiles += 1
        site.cache.add(program, function)
        inputs = program(*slots)  # another thread, or compiling itself, may have changed what the trace read
        return None if inputs is None else (function, inputs)

    def _build(self, site: Site, slots: Sequence[Any], policy: Policy) -> tuple[GuardProgram, Callable[..., Any]]:
        with self.record.phase("trace"):
            segment = trace_segment(site.position, slots, policy, site.history)
        self._idle_work = 0 if segment.tx.graph.operator_count else self._idle_work + segment.idle_work + _SEGMENT_WORK
        ending = segment.ending
        pause: Callable[[list[Any]], Any] | None = None
        if ending is not None:
            complaint = ending.cause if ending.unless_it_raises else None
            *outer, last = segment.position
            interrupted = last._replace(offset=ending.after) if ending.after == last.offset - 1 else last
            sites = self._site(segment.position), self._site((*outer, interrupted))
            stop = _Stop(*sites, ending.action, not segment.tx.graph.operator_count, complaint)
            pause = functools.partial(_Paused, stop)
            if ending.step == 0 and ending.action is Action.FINISH_FRAME and complaint is None:
                pause = _run_original
            if ending.cause is not None and complaint is None:
                self._report(ending.cause, _place(site, slots), ending.is_early)
        on_failure = functools.partial(self._on_failure, site)
        return compile_segment(segment, self.options.backend, self.record, _place(site, slots), pause, on_failure)

    def _report(self, cause: Break, place: Location, is_early: bool) -> None:
        """A break in a loop first moves the end of a segment to before the loop, then is met again. It counts once."""
        if cause.filename == trampoline.__file__:
            cause = replace(cause, filename=place.filename, lineno=place.lineno, function=place.function)
        if cause in self._foreseen and not is_early:
            self._foreseen.remove(cause)
        elif not is_early or cause not in self.record.breaks:
            self.record.add_break(cause)
            if is_early:
                self._foreseen.add(cause)


def _throw(site: Site, values: list[Any], error: BaseException, skip_innermost: bool = False) -> Site | None:
    if (landing := site.throw(values, error, skip_innermost)) is None:
        values.clear()  # the traceback keeps the frames that hold them alive
    return landing


def _go_on(site: Site | None, values: list[Any], plan: Replay | BaseException) -> Any:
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
    return values[-1] if site is None else _Paused(_Stop(site, site, Action.TRACE, False, None), values)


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


def _after_interrupted_compile(site: Site, error: BaseException, values: list[Any]) -> Any:
    """Eager would by now have entered a `try` block that is just ahead."""
    listing, offset, _ = site.position[-1]
    ahead = lines_in_blocks_ahead(listing, offset)
    return _go_on(site, values, Landing(ahead, 0, error) if ahead else error)


def _run_original(values: list[Any]) -> Any:
    return RUN_ORIGINAL


def _place(site: Site, slots: Sequence[Any]) -> Location:
    """Where a site is in the user's code."""
    places = [frame.location for frame in site.position]
    if site.position[0].listing.code is trampoline.call.__code__ and len(places) == 1:
        target = getattr(type(slots[1]), "forward", slots[1])
        if code := getattr(inspect.unwrap(target), "__code__", None):
            return Location(code.co_filename, code.co_firstlineno, code.co_qualname)
    return next((place for place in reversed(places) if is_users(place.filename)), places[-1])
