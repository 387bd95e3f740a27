"""A session is the compiled code and the history of one jitted callable. Jitting it again finds the same one."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import sys
import types
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from framejit.backends import resolve_backend
from framejit.frames import hook
from framejit.frames.background import worker
from framejit.frames.options import OnMiss, Request
from framejit.frames.reached import Helpers
from framejit.frames.runner import Runner
from framejit.guards.program import SegmentCache
from framejit.support import marks, settings, weak
from framejit.support.errors import FramejitWarning
from framejit.support.records import Counters, Record, process_counters
from framejit.torch_internals import dynamo

# A runner holds code objects, so a function's death goes unnoticed. This many sessions outlive their jitted callables.
KEPT_SESSIONS = 256


class Session:
    def __init__(self, target: Callable[..., Any], request: Request, record: Record | None = None) -> None:
        self.request = request
        self.record = record or Record(name_of(target))
        backend = resolve_backend(request.backend)
        if request.verify or settings.repro_folder():
            from framejit.diagnostics.verify import supervised

            backend = supervised(backend, verify=request.verify)
        self.runner = Runner(dataclasses.replace(request, backend=backend), self.record)
        has_methods = issubclass(type(target), torch.nn.Module)
        self.helpers = Helpers(self.runner) if has_methods and backend is resolve_backend("native") else None
        self._runners = [self.runner, self.helpers] if self.helpers else [self.runner]
        self.finish, self.rest = self.runner.finish, self.runner.rest
        self.key: Hashable = None
        self.owners: list[weakref.ref[Any]] = []
        self.is_quiet = dynamo.is_disabled(target)
        self._why_nothing = " Generator and async functions run in CPython." * _is_resumable(target)
        self._hits_at_reset = 0
        _sessions[id(self)] = self
        for collected in _collectors:
            collected.append(self)

    def entry(self, code: types.CodeType) -> SegmentCache | None:
        return self.runner.entry(code) if is_enabled() else None

    def after_first_call(self) -> None:
        was_quiet, self.is_quiet = self.is_quiet, True
        if was_quiet or self.record.counters.graphs or not is_enabled() or self.runner.on_miss != "compile":
            return
        cause = next((f"\n{cause}" for cause in self.record.breaks), self._why_nothing)
        message = f"framejit compiled nothing in the first call of {self.record.name}.{cause}"
        caller = sys._getframe().f_back
        is_through_module = caller is not None and caller.f_globals.get("__package__") == __package__
        warnings.warn(message, FramejitWarning, stacklevel=3 if is_through_module else 2)

    def set_on_miss(self, on_miss: OnMiss) -> None:
        """It no longer has the options that it is found by, so a later `jit` starts afresh."""
        for runner in self._runners:
            runner.on_miss = on_miss
        if _by_key.get(self.key) is self:
            _forgetter(self.key)(None)

    def wait(self, timeout: float | None) -> bool:
        is_done = worker.wait(self._runners, timeout)
        for runner in self._runners:
            runner.raise_from_background()
        return is_done

    def counters(self) -> Counters:
        return dataclasses.replace(self.record.counters, cache_hits=self.runner.cache_hits - self._hits_at_reset)

    def reset(self) -> None:
        for runner in self._runners:
            runner.reset()
            runner.record.clear()
        self._hits_at_reset = self.runner.cache_hits

    @weak.finalizer
    def __del__(self, process: Counters = process_counters) -> None:  # globals may be gone at shutdown
        if hasattr(self, "_hits_at_reset"):
            process.cache_hits += self.runner.cache_hits - self._hits_at_reset


_sessions: weakref.WeakValueDictionary[int, Session] = weak.table(weakref.WeakValueDictionary())
_by_key: weakref.WeakValueDictionary[Hashable, Session] = weak.table(weakref.WeakValueDictionary())
_recent: OrderedDict[Hashable, Session] = OrderedDict()
_collectors: list[list[Session]] = []
_suspensions: list[None] = []


def is_enabled() -> bool:
    return not (_suspensions or settings.is_disabled())


def name_of(target: Any) -> str:
    if isinstance(target, functools.partial):
        return name_of(target.func)
    is_named = isinstance(target, types.FunctionType | types.MethodType | types.BuiltinFunctionType | type)
    return str(getattr(target, "__qualname__", "method") if is_named else type(target).__qualname__)


def _is_resumable(target: object) -> bool:
    flags = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    return isinstance(target, types.FunctionType) and bool(target.__code__.co_flags & flags)


def _owners(target: Any) -> list[object]:
    """What makes `target` the same program: code, and the callable objects that it is bound to or closes over."""
    owners: list[object] = []
    pending, seen = [target], {}
    while pending:
        part = pending.pop()
        if id(part) in seen:
            continue
        seen[id(part)] = part
        if type(part) is types.FunctionType:
            owners.append(part.__code__)
            pending += filter(callable, _cell_contents(part))
        elif type(part) is types.MethodType:
            pending += part.__self__, part.__func__
        elif (inner := marks.jitted_target(part)) is not None:
            pending.append(inner)
        else:
            owners.append(part)
    return owners


def _cell_contents(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            yield cell.cell_contents


def find(target: Callable[..., Any], request: Request) -> Session:
    """The session of `target` under these options, which ends when one of its owners is freed."""
    owners = _owners(target)
    if not all(type(owner).__weakrefoffset__ for owner in owners):
        return Session(target, request)
    backend = resolve_backend(request.backend)
    key = (id(backend.compile_fn), dataclasses.replace(request, backend=""), *map(id, owners))
    session = _by_key.get(key)
    if session is None:
        session = _by_key[key] = Session(target, request)
        session.key = key
        session.owners = [weakref.ref(owner, _forgetter(key)) for owner in owners]
    _recent.pop(key, None)
    _recent[key] = session
    if len(_recent) > KEPT_SESSIONS:
        _recent.popitem(last=False)
    return session


def _forgetter(key: Hashable) -> Callable[[object], object]:
    tables = _by_key, _recent
    return weak.finalizer(lambda _: [table.pop(key, None) for table in tables])


def collect() -> list[Session]:
    """A list that keeps every session that starts from now on."""
    _collectors.append([])
    return _collectors[-1]


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Meanwhile every jitted callable runs as plain Python."""
    _suspensions.append(None)
    hook.forget_caches()
    try:
        yield
    finally:
        _suspensions.pop()
        hook.forget_caches()


def _live_sessions() -> list[Session]:
    """Unlike iteration, `valuerefs` is safe while other threads add sessions."""
    return [session for reference in _sessions.valuerefs() if (session := reference()) is not None]


def totals() -> Counters:
    hits = sum(session.counters().cache_hits for session in _live_sessions())
    return dataclasses.replace(process_counters, cache_hits=process_counters.cache_hits + hits)


def reset_all() -> None:
    worker.cancel()
    for session in _live_sessions():
        session.reset()
    _recent.clear()
    hook.forget_caches()
    vars(process_counters).update(vars(Counters()))
