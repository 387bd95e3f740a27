"""The segments of one jitted callable: where they start, and what happens when a call finds none."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from types import CodeType
from typing import Any

import torch

from framejit.backends.registry import resolve_backend
from framejit.frames import checkpointed, detours, loop, snapshot, trampoline
from framejit.frames.background import Job, worker
from framejit.frames.balance import Balance
from framejit.frames.compile import compile_segment
from framejit.frames.hook import RUN_ORIGINAL, Failure, hurrying
from framejit.frames.options import Request
from framejit.frames.recovery import Recovery, report_bug
from framejit.frames.sites import Call, Site
from framejit.guards import torch_state
from framejit.guards.program import GuardProgram, SegmentCache
from framejit.support import cache, collector, interrupts, original_builtins, progress, settings
from framejit.support.backend_contract import CannotUndo
from framejit.support.errors import FramejitError, FramejitWarning, GraphBreakError, NotCompiledError
from framejit.support.records import Break, Location, Recompile, Record
from framejit.torch_internals import checkpoints, profiler
from framejit.torch_internals.autograd_state import has_saved_tensor_hooks_installed
from framejit.torch_internals.native import is_out_of_memory
from framejit.tracer import breaks
from framejit.tracer.commit import START_AGAIN
from framejit.tracer.decoder import decode
from framejit.tracer.explanations import describe
from framejit.tracer.frame import FramePosition, Position
from framejit.tracer.origins import is_users
from framejit.tracer.policy import Policy
from framejit.tracer.segment import Action, Segment, stack_headroom, trace_segment

globals()["__builtins__"] = original_builtins.BUILTINS

SEGMENT_LIMIT = 2000  # compiles of one jitted callable, at all sites and over its whole life
IDLE_WORK_LIMIT = 400_000  # instructions traced since the last graph, after which nothing more is compiled
_SEGMENT_WORK = 1000  # what assembling a segment costs, in those units
_LEAST_STACK, _AMPLE_STACK = 50, 700  # frames
_MODULE_CALL = torch.nn.Module.__call__.__code__

Copies = dict[int, Any] | None

_compile_lock = threading.RLock()


def _renew_lock() -> None:
    global _compile_lock
    _compile_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)  # the thread that held it does not exist there


class _Callees:
    """What the hook asks about the functions that a breaking instruction calls."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.finish = functools.partial(loop.finish, self)

    def entry(self, code: CodeType) -> SegmentCache | None:
        # Checkpointing runs its function again in the backward pass, uncompiled, and must see the same saved tensors.
        if not is_users(code.co_filename) or has_saved_tensor_hooks_installed():
            return None
        return self._runner.entry(code)


class Runner:
    def __init__(self, options: Request, record: Record) -> None:
        self.options, self._backend = options, resolve_backend(options.backend)
        self.record = record
        self.on_miss = options.on_miss
        self._sites: dict[Hashable, Site] = {}
        self._background_errors: list[Exception] = []
        self.finish = _Callees(self).finish
        self.rest = bytearray(1)  # how many of the next calls the hook leaves to CPython at once
        self.reset()

    def reset(self) -> None:
        worker.cancel(self)
        self._background_errors.clear()
        options, backend = self.options, self._backend
        self._policy = Policy(
            options.fullgraph, options.dynamic, backend.symbolic_sizes, backend.transactional, backend.regions
        )
        for site in self._sites.values():
            site.cache.clear()
        self._sites = {}
        self.balance = Balance(self._sites, self.record, self.rest)
        self._foreseen: set[Break] = set()
        self._compiles = self._idle_work = self.rest[0] = 0
        self._has_warned = False

    @property
    def cache_hits(self) -> int:
        """Calls that found a compiled segment at their start."""
        return sum(site.cache.hits for site in list(self._sites.values()) if site.position[-1].offset == 0)

    def entry(self, code: CodeType) -> SegmentCache | None:
        return self._start_of(code).cache

    def _start_of(self, code: CodeType) -> Site:
        with original_builtins.restored():
            return self._site((FramePosition(decode(code), 0, ()),))

    def module_entry(self, code: CodeType, kind: type) -> SegmentCache:
        """All modules are called through the same code, but each type has versions of its own."""
        if (site := self._sites.get((id(code), kind))) is None:
            with original_builtins.restored():
                position = (FramePosition(decode(code), 0, ()),)
                site = self._sites.setdefault((id(code), kind), Site(position, self._site, self._on_miss))
        return site.cache

    def _site(self, position: Position) -> Site:
        return self._sites.get(position) or self._sites.setdefault(position, Site(position, self._site, self._on_miss))

    def _on_failure(self, site: Site, recovery: Recovery, error: BaseException, values: list[Any]) -> Any:
        try:
            return loop.go_on(site, values, recovery.plan(error, functools.partial(self._retire, site)))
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
        compile_version = functools.partial(self._compile_on_miss, site, slots)
        if (now := checkpoints.current_pass()) is not None:
            return checkpointed.run(now, site, slots, compile_version, lambda: self._report_checkpointed(site, slots))
        return RUN_ORIGINAL if (found := compile_version()) is None else found[0](*found[1])

    def _report_checkpointed(self, site: Site, slots: Sequence[Any]) -> None:
        cause = describe(breaks.SUBGRAPH("`checkpoint` has a break or an effect"), [_place(site, slots)])
        if cause not in self.record.breaks:
            self.record.add_break(cause)

    def _compile_on_miss(self, site: Site, slots: Sequence[Any]) -> Call | None:
        if self.on_miss == "eager":
            return None
        if self.on_miss == "background":
            self.raise_from_background()
            self._submit(site, slots)
            return None
        if self.on_miss == "raise" and not site.history.expects_miss():
            raise NotCompiledError(self.record.name, _place(site, slots), _why_missed(site, slots, {}))
        lock = _compile_lock
        if not lock.acquire(blocking=False):
            if detours.is_importing():
                return None
            interrupts.unheld(hurrying, lock.acquire)
        try:
            found = site.cache.find(*slots)  # another thread may just have compiled it
            if found is None and self._may_compile(site, slots, {}):
                with progress.compiling(self.record), collector.paused():
                    found = profiler.unobserved(self._compile, site, slots, None)
                interrupts.safe_point()
        except Exception:
            raise
        except BaseException as error:
            carried = error.error if isinstance(error, interrupts.Interrupted) else error
            return Failure, (functools.partial(loop.after_interrupted_compile, site), carried)
        finally:
            lock.release()
        return found

    def _submit(self, site: Site, slots: Sequence[Any]) -> None:
        if site.compiles < 0 or original_builtins.replaced() or (site.is_full and self._is_full(site)):
            return
        if worker.has_room(site, signature := snapshot.signature(slots)):
            compile_later = functools.partial(self._compile_later, site, slots, snapshot.take(slots))
            worker.submit(Job(self, site, signature, compile_later, self._background_errors.append))

    def _compile_later(self, site: Site, slots: Sequence[Any], state: snapshot.Snapshot) -> None:
        with _compile_lock:
            is_known = any(program.progress(slots, state.copies) == 1 for program, _ in site.cache.entries)
            if not is_known and self._may_compile(site, slots, state.copies):
                self._compile(site, slots, state.copies)

    def raise_from_background(self) -> None:
        if errors := list(self._background_errors):
            self._background_errors.clear()
            raise errors[0]

    def _is_full(self, site: Site) -> bool:
        has_budget = self._compiles < SEGMENT_LIMIT and self._idle_work < IDLE_WORK_LIMIT
        return not has_budget or site.has_most_versions(self.options.max_versions)

    def _may_compile(self, site: Site, slots: Sequence[Any], copies: dict[int, Any]) -> bool:
        if site.compiles < 0 or (site.is_full and self._is_full(site)):
            return False
        if names := original_builtins.replaced():
            with original_builtins.restored():
                self._give_up(breaks.REPLACED_BUILTIN(names[0]), site, slots)
            return False
        reason = _why_missed(site, slots, copies) if site.cache.entries else ""
        site.cache.prune()
        if not self._is_full(site):
            if site.compiles:
                self.record.add_recompile(Recompile(_place(site, slots), reason))
            return True
        has_many = site.has_most_versions(self.options.max_versions)
        why = breaks.RECOMPILE_LIMIT(reason if has_many else "its many breaks leave little to compile")
        cause = self._give_up(why, site, slots)
        site.is_full = True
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

    def _compile(self, site: Site, slots: Sequence[Any], copies: Copies) -> Call | None:
        """`copies` are given in the background, where the call that missed has already gone on."""
        if stack_headroom() < _LEAST_STACK:  # an overflow would pass for a graph break, and be remembered
            return None
        # Further in, so would a bad setting.
        settings.log_topics()
        cache.check()
        switches = torch_state.snapshot().codes
        try:
            with interrupts.without_forks():
                built = None
                with contextlib.suppress(CannotUndo):
                    built = self._build(site, slots, self._policy, copies)
                program, function = built or self._build(
                    site, slots, replace(self._policy, transactional=False), copies
                )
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
        if copies is not None and torch_state.snapshot().codes != switches:  # a call has changed one meanwhile
            return None
        site.compiles += 1
        self._compiles += 1
        site.cache.add(program, function)
        inputs = program(*slots)  # another thread, or compiling itself, may have changed what the trace read
        return None if inputs is None else (function, inputs)

    def _build(
        self, site: Site, slots: Sequence[Any], policy: Policy, copies: Copies
    ) -> tuple[GuardProgram, Callable[..., Any]]:
        if site.is_start and (detour := detours.without_function_modes(self, site, checkpointed.OUTSIDE)):
            checkpointed.note_guarded(detour[1])
            return detour
        segment = self._trace(site, slots, policy, copies)
        self._idle_work = 0 if segment.tx.graph.operator_count else self._idle_work + segment.idle_work + _SEGMENT_WORK
        ending = segment.ending
        pause: Callable[[list[Any]], Any] | None = None
        if ending is not None:
            complaint = ending.cause if ending.unless_it_raises else None
            *outer, last = segment.position
            interrupted = last._replace(offset=ending.after) if ending.after == last.offset - 1 else last
            sites = self._site(segment.position), self._site((*outer, interrupted))
            stop = loop.Stop(*sites, ending.action, not segment.tx.graph.operator_count, complaint)
            pause = functools.partial(loop.Paused, stop)
            if ending.step == 0 and ending.action is Action.FINISH_FRAME and complaint is None:
                pause = _run_original
            if ending.cause is not None and complaint is None:
                self._report(ending.cause, _place(site, slots), ending.is_early)
        on_failure = functools.partial(self._on_failure, site)
        segment.code.namespace[START_AGAIN] = functools.partial(loop.start_again, site)
        backend, place = self._backend, _place(site, slots)
        guards = checkpointed.guards_for(site, segment)
        program, function = compile_segment(segment, backend, self.record, place, pause, on_failure, guards)
        is_idle_start = site.is_start and ending is not None and not segment.tx.graph.operator_count
        if is_idle_start and not self.options.fullgraph:
            function = detours.while_worthwhile(function, self.record, self.rest)
        if backend.name == "native" and not self.options.fullgraph:
            function = self.balance.add(site, segment, function)
        if guards:
            checkpointed.note_guarded(function, segment)
        segment.tx.dissolve()
        return program, function

    def _trace(self, site: Site, slots: Sequence[Any], policy: Policy, copies: Copies) -> Segment:
        with self.record.phase("trace"):
            return trace_segment(site.position, slots, policy, site.history, copies)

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


def _run_original(values: list[Any]) -> Any:
    return RUN_ORIGINAL


def _why_missed(site: Site, slots: Sequence[Any], copies: dict[int, Any]) -> str:
    """The guard that fails in the version that gets furthest, or in the newest of those."""
    programs = [program for program, _ in reversed(site.cache.entries)]
    nearest = max(programs, key=lambda program: program.progress(slots, copies), default=None)
    return "nothing has been compiled there" if nearest is None else nearest.explain(*slots, copies=copies)


def _place(site: Site, slots: Sequence[Any]) -> Location:
    """Where a site is in the user's code."""
    places = [frame.location for frame in site.position]
    if site.position[0].listing.code in (trampoline.call.__code__, _MODULE_CALL) and len(places) == 1:
        target = getattr(type(slots[1]), "forward", slots[1])
        if code := getattr(inspect.unwrap(target), "__code__", None):
            return Location(code.co_filename, code.co_firstlineno, code.co_qualname)
    return next((place for place in reversed(places) if is_users(place.filename)), places[-1])
