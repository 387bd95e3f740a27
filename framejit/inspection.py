"""The public functions that say what the JIT does with a callable."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from framejit import api, jitted
from framejit.backends import resolve_backend
from framejit.diagnostics.census import Census
from framejit.diagnostics.profile import Profile, take_profile
from framejit.diagnostics.report import Report
from framejit.diagnostics.timing import Timing, compare_speed
from framejit.frames.options import Request
from framejit.sessions import Session, name_of, suspended
from framejit.support.records import Record
from framejit.torch_internals import profiler


def _request_of(target: Callable[..., Any]) -> Request:
    session = api.session_of(target)
    return Request() if session is None else session.request


def _compile_afresh(target: Callable[..., Any], session: Session) -> Callable[..., Any]:
    session.is_quiet = True
    return jitted.JittedCallable(target, session)


def explain(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Call `target` once, compiling it afresh, and report on that call.

    It need not be jitted. If it is, its options apply, except that breaks are listed rather than raised.
    """
    plain, request = api.unwrap(target, "explain"), _request_of(target)
    census = Census(name_of(plain))
    backend = census.counting(resolve_backend(request.backend))
    session = Session(plain, dataclasses.replace(request, backend=backend, fullgraph=False, on_miss="compile"), census)
    with census.taking():
        _compile_afresh(plain, session)(*args, **kwargs)
    counted = Report.of(census, session.counters(), census.compiled_operators, census.eager_operators)
    loses = bool(counted.breaks and counted.graphs) and session.runner.balance.total() < 0
    gains = not loses and census.expects_gain()
    return dataclasses.replace(counted, aten_shares=census.aten_shares(), expects_gain=gains, loses_to_breaks=loses)


def report(target: Callable[..., Any]) -> Report:
    """Describe the calls that a jitted callable has had so far. It runs nothing."""
    session = api.require_session(target, "report")
    return Report.of(session.record, session.counters())


def bench(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Timing:
    """Time `target` with and without the JIT, calling it many times with these arguments. It need not be jitted."""
    plain, session = api.unwrap(target, "bench"), api.session_of(target)
    if session is None:
        session = Session(plain, Request())
        target = _compile_afresh(plain, session)
    return compare_speed(lambda: plain(*args, **kwargs), lambda: target(*args, **kwargs), session.record, suspended)


def profile(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Compile `target` afresh, call it many times, and list its time by source line and by kernel, beside eager's."""
    plain = api.unwrap(target, "profile")
    if profiler.is_running():
        raise RuntimeError("framejit.profile needs torch's profiler, which is running already")
    record = Record(name_of(plain), labelled_lines=[])
    request = dataclasses.replace(_request_of(target), on_miss="compile")
    compiled = _compile_afresh(plain, Session(plain, request, record))
    eager, fast = (functools.partial(function, *args, **kwargs) for function in (plain, compiled))
    return take_profile(suspended()(eager), fast, record, compare_speed(eager, fast, record, suspended))
